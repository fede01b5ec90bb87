//! Keeping a job's keys alive while it cannot run (`stale_if_error`).
//!
//! This takes no lease, as a run that hangs on its source may be holding that. It needs none: it
//! writes no value and shortens no TTL.

use chrono::Utc;

use super::Engine;
use super::ledger::Log;
use crate::model::{Entries, Expiry, Job, Result, Time};
use crate::state::{Book, State};

/// Each key takes a script two commands.
const BATCH: usize = Entries::MAX_KEYS / 2;

impl Engine {
    /// Has every key in the job's ledger live `until` then, and for its share of the jitter.
    pub async fn extend(&self, state: &State, job: &Job, until: Time) -> Result<()> {
        let Expiry::After { jitter, .. } = job.expiry else { return Ok(()) };
        let log = Log { state: Some(state), job: &job.name, book: Book::Keys };
        let (mut index, is_anothers) = (log.load().await?, self.catalog.is_anothers(job));
        let (mut listing, mut ordinals, seed) = (log.unseen(&index), 0.., fastrand::u64(..));
        while let Some(keys) = listing.next(&mut index).await? {
            for keys in Vec::from_iter(keys.iter().filter(|key| !is_anothers(key))).chunks(BATCH) {
                let ttl = (until - Utc::now()).to_std().unwrap_or_default();
                let millis = |ordinal| Expiry::After { ttl, jitter }.ttl(ordinal, seed).millis();
                let ttls: Vec<_> = ordinals.by_ref().take(keys.len()).map(millis).collect();
                self.cache(job).only_redis()?.extend(keys, &ttls).await?;
            }
        }
        Ok(())
    }
}
