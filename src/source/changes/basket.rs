//! Where a log's reader leaves whole transactions, for whoever takes them next.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Position;
use crate::model::{Time, Touched};

/// Far more than can be waiting to show at once. Any before them show already.
const MOST_COMMITS: usize = 5000;

/// Some transactions in a row.
pub struct Haul {
    /// For each of the jobs.
    pub touched: Vec<Touched>,
    /// Where the last of them ends.
    pub position: Position,
    /// When the first that touched anything was committed, by the database's clock.
    pub since: Option<Time>,
}

/// By what a database can be asked whether a transaction shows.
pub(super) enum Commit {
    Xid(u32),
    Gtids(String),
    EndsAt(Position),
}

pub(super) struct Basket {
    jobs: usize,
    content: Mutex<Option<(Haul, Vec<Commit>)>>,
    news: Notify,
    doubt: AtomicBool,
}

impl Basket {
    pub fn new(jobs: usize) -> Arc<Self> {
        let (content, news, doubt) = Default::default();
        Arc::new(Self { jobs, content, news, doubt })
    }

    /// What a transaction has touched before its first row.
    pub fn untouched(&self) -> Vec<Touched> {
        std::iter::repeat_with(Touched::default).take(self.jobs).collect()
    }

    /// Moves in all that a transaction has `touched`.
    pub fn commit(&self, touched: &mut [Touched], commit: Commit, at: Time, end: &Position) {
        if touched.iter().all(Touched::is_empty) {
            return self.pass(end);
        }
        // A full run can wait for the taker's next look.
        let has_keys = touched.iter().any(|one| one.keys().is_some_and(|keys| !keys.is_empty()));
        self.fill(end, |haul, commits| {
            haul.touched
                .iter_mut()
                .zip(touched)
                .for_each(|(all, one)| all.merge(std::mem::take(one)));
            haul.since.get_or_insert(at);
            if commits.len() >= 2 * MOST_COMMITS {
                commits.drain(..MOST_COMMITS);
            }
            commits.push(commit);
        });
        if has_keys {
            self.news.notify_one();
        }
    }

    /// Notes that the log has nothing more up to `position`.
    pub fn pass(&self, position: &Position) {
        self.fill(position, |_, _| {});
    }

    pub async fn news(&self) {
        self.news.notified().await;
    }

    pub fn take(&self) -> Option<(Haul, Vec<Commit>)> {
        self.content.lock().take()
    }

    pub fn doubt(&self) {
        self.doubt.store(true, Ordering::Relaxed);
    }

    pub fn take_doubt(&self) -> bool {
        self.doubt.swap(false, Ordering::Relaxed)
    }

    fn fill(&self, position: &Position, fill: impl FnOnce(&mut Haul, &mut Vec<Commit>)) {
        let mut content = self.content.lock();
        let (haul, commits) = content.get_or_insert_with(|| {
            (
                Haul { touched: self.untouched(), position: Position::default(), since: None },
                Vec::new(),
            )
        });
        haul.position.clone_from(position);
        fill(haul, commits);
    }
}
