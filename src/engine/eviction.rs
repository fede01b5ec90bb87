//! Noticing that a job's keys are gone from a cache that is otherwise whole.

use std::convert::Infallible;
use std::time::Duration;

use chrono::Utc;
use tokio::time::sleep;

use super::{Engine, Standing};
use crate::model::{Job, Loss, Result, Words};
use crate::state::{State, Tenure};

const TICK: Duration = Duration::from_secs(1);
/// However many jobs there are, sampling costs the cache no more than this many looks a tick.
const JOBS_A_TICK: usize = 2;
const FEWEST_TICKS_A_ROUND: usize = 2;
/// Applications delete a key now and then. One in this many is more than that.
const TOLERATED: usize = 20;

impl Engine {
    /// Looks for each job's sample in turn, and has those refilled that lack keys twice in a row.
    /// Once is not enough, since purged keys are missing for a moment.
    pub async fn watch_evictions(&self, state: &State) -> Infallible {
        let mut turns: Vec<_> = self.catalog.jobs.chunks(JOBS_A_TICK).collect();
        turns.resize(turns.len().max(FEWEST_TICKS_A_ROUND), &[]);
        let mut suspects: Vec<(&Job, i64)> = Vec::new();
        loop {
            for jobs in &turns {
                sleep(TICK).await;
                // Servers that are away are reported by others.
                for (job, epoch) in std::mem::take(&mut suspects) {
                    if self.lacks_keys(state, job).await == Ok(Some(epoch))
                        && state.note_loss(&job.name, epoch, Loss::Evicted).await == Ok(true)
                    {
                        tracing::warn!(
                            job = job.name,
                            "keys of `{}` were evicted or deleted",
                            job.name
                        );
                    }
                }
                for job in *jobs {
                    if let Ok(Some(epoch)) = self.lacks_keys(state, job).await {
                        suspects.push((job, epoch));
                    }
                }
            }
        }
    }

    /// The job's epoch, if the cache lacks keys that should be there and nobody knows that yet.
    async fn lacks_keys(&self, state: &State, job: &Job) -> Result<Option<i64>> {
        if self.standing(&job.cache) != Standing::Fine {
            return Ok(None);
        }
        let record = state.record(&job.name).await?;
        // A job whose rows keep changing is never free.
        let should_be_there = (record.tenure == Tenure::Free || job.tracking.is_some())
            && !self.is_paused(job, &record)
            && record.history.is_about(job)
            && record.loss(Utc::now()).is_none()
            && record.history.filled.is_some_and(|filled| filled.lives_at(Utc::now() + TICK));
        if !should_be_there {
            return Ok(None);
        }
        let sample = match job.filter {
            Some(_) => Words::from_iter([job.key.prefix().as_bytes()]),
            None => state.sample(&job.name).await?,
        };
        let there = self.cache(job).exist(&Vec::from_iter(sample.iter())).await?;
        let missing = there.iter().filter(|there| !**there).count();
        Ok((missing * TOLERATED > there.len()).then_some(record.epoch))
    }
}
