//! The waiting of a purge in `refresh` mode, while the jobs replace its keys in place.

use std::time::Duration;

use chrono::Utc;
use futures_util::future::try_join_all;
use tokio::time::Instant;

use super::Purger;
use crate::engine::index::Index;
use crate::model::{Actor, Job, Mode, Purge, Reach, Result, Role, Time};
use crate::state::{Book, Logged};

/// How long a narrowed read, and a full run, may take before the keys are deleted instead.
const FOR_KEYS: Duration = Duration::from_secs(5);
const FOR_A_RUN: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Patience {
    Usual,
    /// For a purge that is late already: what has not been replaced by now is deleted.
    None,
}

/// The keys that a purge need not delete, because their jobs have dealt with them since.
#[derive(Default)]
pub(super) struct Replaced {
    keys: Vec<Index>,
    /// Whether a job was still at it. What it has written by then is deleted with the rest.
    pub cut_short: bool,
}

impl Replaced {
    pub fn contains(&self, key: &[u8]) -> bool {
        self.keys.iter().any(|keys| keys.contains(key))
    }
}

enum Outcome {
    Replaced(Index),
    Failed,
    TooSlow,
}

impl Purger {
    /// Waits until each job of `cache` has replaced its keys, or has failed to.
    pub(super) async fn replaced(
        &self,
        logged: &Logged,
        cache: &str,
        patience: Patience,
    ) -> Result<Replaced> {
        let mut replaced = Replaced::default();
        if logged.purge.mode == Mode::Delete {
            return Ok(replaced);
        }
        self.engine.caches[cache].probe().await?;
        let jobs = self.engine.catalog.jobs.iter().filter(|job| job.cache == cache);
        let waits = jobs.filter_map(|job| {
            Some(self.replaced_by(job, logged, logged.purge.reach(job)?, patience))
        });
        for outcome in try_join_all(waits.collect::<Vec<_>>()).await? {
            match outcome {
                Outcome::Replaced(keys) => replaced.keys.push(keys),
                Outcome::Failed => {}
                Outcome::TooSlow => replaced.cut_short = true,
            }
        }
        Ok(replaced)
    }

    /// Has the jobs read the keys of `purge` once more, now that they have been deleted.
    pub(super) async fn log_as_deleted(&self, purge: &Purge) -> Result<()> {
        let actor = Actor { at: Utc::now(), role: Role::Recovery, address: None };
        let deleted = Purge { mode: Mode::Delete, actor, ..purge.clone() };
        self.state.log_purges(vec![(deleted, Vec::new())], Utc::now()).await.map(drop)
    }

    async fn replaced_by(
        &self,
        job: &Job,
        logged: &Logged,
        reach: Reach,
        patience: Patience,
    ) -> Result<Outcome> {
        let deadline = Instant::now() + if reach == Reach::Most { FOR_A_RUN } else { FOR_KEYS };
        let logged_at =
            Time::from_timestamp_micros(logged.version).unwrap_or_default().min(Utc::now());
        let mut changes = self.state.changes(Duration::from_millis(2));
        loop {
            let record = self.state.record(&job.name).await?;
            let history = &record.history;
            match &reach {
                _ if history.settled.is_none() => return Ok(Outcome::Failed),
                Reach::Keys(keys) if record.reread >= logged.version => {
                    let mut index = Index::new();
                    let keys = keys.iter().map(String::as_bytes);
                    let is_anothers = self.engine.catalog.is_anothers(job);
                    keys.filter(|key| !is_anothers(key)).for_each(|key| _ = index.insert(key));
                    return Ok(Outcome::Replaced(index));
                }
                Reach::Most if record.reloaded >= logged.version => {
                    return self.log(&job.name, Book::Keys).load().await.map(Outcome::Replaced);
                }
                Reach::Most
                    if history.failures > 0
                        || history.last.is_some_and(|last| last.started >= logged_at) =>
                {
                    return Ok(Outcome::Failed);
                }
                _ if self.engine.is_paused(job, &record) => {
                    return Ok(Outcome::Failed);
                }
                _ if patience == Patience::None || Instant::now() > deadline => {
                    return Ok(Outcome::TooSlow);
                }
                _ => changes.next().await,
            }
        }
    }
}
