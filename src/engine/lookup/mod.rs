//! Read-through: the ranges, the cache, the guard, and then one load for all who are waiting.

mod desk;
mod missing;
mod revisit;
mod sound;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

pub(super) use revisit::revisit;

use super::Engine;
use crate::model::{Error, Job, Result};
use crate::state::State;
use desk::Desk;

/// How long a reader waits for a load before it gets the backup, and before it gets nothing.
const BEFORE_BACKUP: Duration = Duration::from_secs(1);
const BEFORE_REFUSAL: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    Hit(Vec<u8>),
    Loaded(Vec<u8>),
    /// The backup, since the source could not be read in time.
    Stale(Vec<u8>),
    OutOfRange,
    /// By the guard.
    Denied,
    /// As was found a while ago.
    KnownMissing,
    Missing,
}

/// The daemon's read-through, for every job that has a `lookup`.
pub struct Lookups {
    engine: Arc<Engine>,
    desks: HashMap<String, Arc<Desk>>,
}

impl Lookups {
    pub fn new(engine: Arc<Engine>, state: &State) -> Self {
        let desk = |job: &Arc<Job>| {
            Some((job.name.clone(), Desk::new(engine.clone(), state.clone(), job.clone())?))
        };
        Self { desks: engine.catalog.jobs.iter().filter_map(desk).collect(), engine }
    }

    /// The job that reads `key` through, if the one that it belongs to does.
    pub fn job(&self, key: &str) -> Option<&Job> {
        let fitting = self.desks.values().filter(|desk| desk.job.key.could_make(key.as_bytes()));
        let best = &fitting
            .max_by_key(|desk| desk.job.key.fixed_length())
            .filter(|desk| desk.owns(key))?
            .job;
        if best.copies == 1 {
            return Some(best);
        }
        self.engine.readiest(&best.family)
    }

    /// `job` is what [`Self::job`] says of `key`.
    pub async fn read(&self, job: &Job, key: &str) -> Result<Answer> {
        let desk = &self.desks[&job.name];
        if !desk.lookup.admits(&job.key, key.as_bytes()) {
            return Ok(Answer::OutOfRange);
        }
        // No step is skipped for being slow: a flood makes all of them so.
        timeout(BEFORE_REFUSAL, self.find(desk, key)).await.unwrap_or_else(|_| {
            Err(Error::passing(
                "the key could not be read within 5s: its source or its cache is slow",
            ))
        })
    }

    async fn find(&self, desk: &Arc<Desk>, key: &str) -> Result<Answer> {
        let is_vouched = desk.try_vouch(key).await;
        if let Ok(Some(answer)) = desk.look(&[key]).await.map(|mut all| all.remove(0)) {
            return answer;
        }
        if self.is_denied(desk, key).await {
            return Ok(Answer::Denied);
        }

        let mut loading = std::pin::pin!(desk.load(key));
        let early = timeout(BEFORE_BACKUP, &mut loading).await;
        if !matches!(early, Ok(Ok(_)))
            && is_vouched
            && let Some(stale) = desk.backup(key).await
        {
            return Ok(Answer::Stale(stale));
        }
        match early {
            Ok(outcome) => outcome,
            Err(_) => loading.await,
        }
    }

    /// A guard whose cache is away denies nothing.
    async fn is_denied(&self, desk: &Desk, key: &str) -> bool {
        let Some((guard, item)) = desk.guard.as_ref().zip(desk.job.key.middle(key.as_bytes()))
        else {
            return false;
        };
        !self.engine.standing(&guard.cache).is_down()
            && self.engine.filter_has(guard, &[item]).await.is_ok_and(|present| present == [false])
    }
}
