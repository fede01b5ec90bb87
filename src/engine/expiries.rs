//! When a job's keys will expire, by the cache's own word on a sample of them.

use serde::Serialize;
use utoipa::ToSchema;

use super::Engine;
use super::ledger::Log;
use crate::model::{Entries, Job, Result, Sample, Ttl};
use crate::state::{Book, State};

const SAMPLED: usize = 2048;

#[derive(Debug, Default, Serialize, ToSchema)]
pub struct Expiries {
    /// Of several, the first that answers.
    pub cache: String,
    /// In the job's ledger. The other fields are of those that were `sampled`.
    pub keys: u64,
    pub sampled: usize,
    pub missing: usize,
    pub never: usize,
    /// How long each of the others has left, shortest first.
    pub ttls_ms: Vec<u64>,
}

impl Engine {
    pub async fn expiries(&self, state: &State, job: &Job) -> Result<Expiries> {
        let log = Log {
            state: Some(state).filter(|_| job.has_cache()),
            job: &job.name,
            book: Book::Keys,
        };
        let (mut index, mut sample) = (log.load().await?, Sample::of(SAMPLED));
        let mut listing = log.unseen(&index);
        while let Some(keys) = listing.next(&mut index).await? {
            keys.iter().for_each(|key| sample.offer(key));
        }
        let keys = Vec::from_iter(sample.keys().iter());
        let mut expiries = Expiries {
            cache: job.cache.clone(),
            keys: sample.offered(),
            sampled: keys.len(),
            ..Expiries::default()
        };
        for keys in keys.chunks(Entries::MAX_KEYS) {
            for ttl in self.cache(job).ttls(keys).await? {
                match ttl {
                    None => expiries.missing += 1,
                    Some(Ttl::Never) => expiries.never += 1,
                    Some(Ttl::Millis(millis)) => expiries.ttls_ms.push(millis),
                }
            }
        }
        expiries.ttls_ms.sort_unstable();
        Ok(expiries)
    }
}
