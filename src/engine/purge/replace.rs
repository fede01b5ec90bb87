//! The waiting of a purge in `refresh` mode, while the jobs replace its keys in place.

use std::time::Duration;

use chrono::Utc;
use futures_util::future::try_join_all;
use tokio::time::Instant;

use super::Purger;
use crate::engine::index::Index;
use crate::model::{Job, Mode, Reach, Result, Time};
use crate::state::{Book, Logged};

/// How long a narrowed read may take before its keys are deleted instead.
const PATIENCE: Duration = Duration::from_secs(5);

/// The keys that a purge need not delete, because their jobs have dealt with them since.
#[derive(Default)]
pub(super) struct Replaced(Vec<Index>);

impl Replaced {
    pub fn contains(&self, key: &[u8]) -> bool {
        self.0.iter().any(|keys| keys.contains(key))
    }
}

impl Purger {
    /// Waits until each job of `cache` has replaced its keys, or has failed to.
    pub(super) async fn replaced(&self, logged: &Logged, cache: &str) -> Result<Replaced> {
        if logged.purge.mode == Mode::Delete {
            return Ok(Replaced::default());
        }
        self.engine.caches[cache].probe().await?;
        let jobs = self.engine.catalog.jobs.iter().filter(|job| job.cache == cache);
        let waits: Vec<_> = jobs
            .filter_map(|job| Some(self.replaced_by(job, logged, logged.purge.reach(job)?)))
            .collect();
        Ok(Replaced(try_join_all(waits).await?.into_iter().flatten().collect()))
    }

    async fn replaced_by(&self, job: &Job, logged: &Logged, reach: Reach) -> Result<Option<Index>> {
        let began = Instant::now();
        let logged_at =
            Time::from_timestamp_micros(logged.version).unwrap_or_default().min(Utc::now());
        let mut changes = self.state.changes(Duration::from_millis(2));
        loop {
            let record = self.state.record(&job.name).await?;
            if record.history.settled.is_none() {
                return Ok(None);
            }
            let has_failed = match &reach {
                Reach::Keys(keys) if record.reread >= logged.version => {
                    let mut index = Index::new();
                    keys.iter().for_each(|key| _ = index.insert(key.as_bytes()));
                    return Ok(Some(index));
                }
                Reach::Most if record.reloaded >= logged.version => {
                    return self.log(&job.name, Book::Keys).load().await.map(Some);
                }
                Reach::Keys(_) => began.elapsed() > PATIENCE,
                // One run may have to end before the next can begin.
                Reach::Most => {
                    record.history.last.is_some_and(|last| last.started >= logged_at)
                        || record.history.failures > 0
                        || began.elapsed() > 2 * job.timeout
                }
            };
            if has_failed || record.is_paused(Utc::now()) {
                return Ok(None);
            }
            changes.next().await;
        }
    }
}
