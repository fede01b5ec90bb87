//! One query for a job that has several caches.
//!
//! Each copy of the job runs by itself, and asks for the rows when it is ready for them. The query
//! begins after the last has asked, so for each it is as if it had its own. A copy that comes too
//! late does have its own, and one that holds the others up is left behind.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout_at};

use super::sink::Sink;
use super::{Freshness, Reading};
use crate::model::{Error, Result, Rows};

/// How long the first copy waits for the others.
const GATHERING: Duration = Duration::from_secs(1);
/// How long the others wait for one whose queue is full.
const LAGGING: Duration = Duration::from_secs(2);

/// Who else may want a query's rows.
#[derive(Clone)]
pub struct Company {
    /// The name that the copies have in common.
    pub job: String,
    /// How many are expected, with this one.
    pub copies: usize,
}

/// The convoys that are gathering, by job.
#[derive(Clone, Default)]
pub(super) struct Convoys(Arc<Mutex<HashMap<String, Convoy>>>);

struct Convoy {
    id: u64,
    members: Vec<Member>,
    /// For each [`Freshness`], not started.
    may_lag: Reading,
    latest: Reading,
}

struct Member {
    sink: Sink,
    freshness: Freshness,
    outcome: oneshot::Sender<Result<()>>,
}

impl Convoys {
    /// Has `sink` filled from one of two `readings`: one that may lag, and one that does not.
    pub async fn join(
        &self,
        company: Company,
        sink: Sink,
        freshness: Freshness,
        [may_lag, latest]: [Reading; 2],
    ) -> Result<()> {
        let (outcome, ended) = oneshot::channel();
        let (id, is_whole) = {
            let mut all = self.0.lock();
            let new = || Convoy { id: fastrand::u64(..), members: Vec::new(), may_lag, latest };
            let convoy = all.entry(company.job.clone()).or_insert_with(new);
            convoy.members.push(Member { sink, freshness, outcome });
            (convoy.id, convoy.members.len() >= company.copies)
        };
        let all = self.0.clone();
        tokio::spawn(async move {
            sleep(if is_whole { Duration::ZERO } else { GATHERING }).await;
            let convoy = all.lock().extract_if(|_, convoy| convoy.id == id).next();
            if let Some((_, convoy)) = convoy {
                convoy.drive().await;
            }
        });
        ended.await.unwrap_or_else(|_| Err(Sink::unwanted()))
    }
}

impl Convoy {
    async fn drive(self) {
        let Self { mut members, may_lag, latest, .. } = self;
        let mut reading = if members.iter().all(|it| it.freshness == Freshness::MayLag) {
            may_lag
        } else {
            latest
        };
        let abandoned =
            futures_util::future::join_all(members.iter().map(|member| member.sink.abandoned()));
        let reading_all = async {
            let columns = reading.columns().await?;
            members
                .iter_mut()
                .try_for_each(|member| member.sink.begin(columns.clone()).map(drop))?;
            while let Some(rows) = reading.next().await? {
                share(&rows, &mut members).await;
            }
            Ok(())
        };
        let outcome = tokio::select! {
            outcome = reading_all => outcome,
            _ = abandoned => Err(Sink::unwanted()),
        };
        reading.close().await;
        members.into_iter().for_each(|member| _ = member.outcome.send(outcome.clone()));
    }
}

/// Hands `rows` to each of `members`, and takes out those that do not have them soon after the first.
async fn share(rows: &Rows, members: &mut Vec<Member>) {
    let (mut has_them, mut deadline) = (vec![false; members.len()], None);
    let sends = members.iter().enumerate().map(|(index, member)| {
        let sending = member.sink.hand_over(rows.clone());
        async move { sending.await.map(|()| index) }
    });
    let mut sends = FuturesUnordered::from_iter(sends);
    while let Some(sent) = match deadline {
        Some(deadline) => timeout_at(deadline, sends.next()).await.ok().flatten(),
        None => sends.next().await,
    } {
        if let Ok(index) = sent {
            has_them[index] = true;
            deadline.get_or_insert(Instant::now() + LAGGING);
        }
    }
    let mut has_them = has_them.into_iter();
    for member in members.extract_if(.., |_| has_them.next() == Some(false)) {
        let error = Error::passing(
            "its cache fell behind the job's other caches, which went on with the rows",
        );
        _ = member.outcome.send(Err(error.help("run the job again; the daemon does so by itself")));
    }
}
