//! Narrowed reads: purged keys are read again at once, so that deleting a hot key starts no stampede.
//!
//! The purge log is their queue, and that of readers' misses. Whichever process holds the job's
//! lease serves it, a round at a time, and each round takes all that has gathered.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use chrono::Utc;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::Engine;
use super::guard::{Guard, Lane, Purpose, Round, Want};
use super::refresh::{Effect, Known, Refresh};
use super::session::Session;
use crate::cache::{Stroke, Survey};
use crate::model::{Entries, Job, Result};
use crate::state::{Claim, State};

/// The least time between two rounds, so that a storm of purges costs the source few queries.
const REST: Duration = Duration::from_millis(50);
/// A lease that was taken for narrowed reads alone is kept this long, for the rest of a burst.
/// A run that falls due waits for it.
const STAY: Duration = Duration::from_millis(250);
/// How often a key that is purged again and again is read, before it is deleted instead.
const ATTEMPTS: usize = 3;
/// Every so many leases, one without a run also sees to the ledger, which each round adds to.
const TIDY_EVERY: i64 = 256;

impl Engine {
    /// Reads the job's purged keys again. Returns `false` if its lease is not to be had.
    pub async fn reread(
        &self,
        state: &State,
        job: &Job,
        claim: Claim,
        cancel: &CancellationToken,
    ) -> Result<bool> {
        let Some((lease, record)) = state.lease(&job.name, claim, None).await? else {
            return Ok(false);
        };
        let session = Session::begin(self, state, job, &lease, record, Duration::ZERO).await?;
        let rereading = async {
            let (guard, _) = session.open(Purpose::NarrowedReads).await?;
            if lease.epoch % TIDY_EVERY == 0 {
                session.keys.load_and_tidy().await?;
                session.tags.load_and_tidy().await?;
            }
            let enough = CancellationToken::new();
            let stay = async {
                sleep(STAY).await;
                enough.cancel();
                Ok(())
            };
            tokio::try_join!(session.reread_until(&guard, &enough), stay)?;
            session.stamp(&guard).await
        };
        let ending = session.keep(cancel, rereading).await;
        let stamp = ending.as_ref().ok().copied();
        session.close(session.record.history.clone(), None, None, stamp).await?;
        ending.map(|_| true).map_err(|(_, error)| error)
    }
}

impl Session<'_> {
    /// Serves the purges as they come, and once more after `enough`.
    pub async fn reread_until(&self, guard: &Guard<'_>, enough: &CancellationToken) -> Result<()> {
        let mut changes = match self.job.lookup {
            Some(_) => self.state.urgent_changes(),
            None => self.state.changes(REST),
        };
        loop {
            let is_last = enough.is_cancelled();
            guard.follow().await?;
            self.round(guard).await?;
            if is_last {
                return Ok(());
            }
            enough.run_until_cancelled(changes.next()).await;
        }
    }

    async fn round(&self, guard: &Guard<'_>) -> Result<()> {
        let writer = self.writer(guard, Lane::Narrowed);
        let mut round = guard.begin_round();
        let (reread, had_work) = (round.reread, !round.keys.is_empty());
        for attempt in (1..=ATTEMPTS).take_while(|_| had_work) {
            if !round.unrecorded.is_empty() {
                // No older batch may land on these after this read's.
                let twins = round.unrecorded.iter().flat_map(|(version, key)| {
                    self.job.twins().filter_map(|twin| Some((*version, twin.of(key)?)))
                });
                let twins: Vec<_> = twins.collect();
                let keys: Vec<_> = round
                    .unrecorded
                    .iter()
                    .chain(&twins)
                    .map(|(version, key)| (*version, &key[..]))
                    .collect();
                writer.cache.record(&keys).await?;
            }
            let is_anothers = self.engine.catalog.is_anothers(self.job);
            for (_, want) in round.keys.iter_mut().filter(|(key, _)| is_anothers(key)) {
                // That this job has no row for it says nothing.
                *want = Want::Load.min(*want);
            }
            let outcome = self.read_again(guard, &mut round).await;
            let were_purged = round.keys.values().any(|want| *want > Want::Serve);
            let mut stale = round.keys;
            stale.retain(|key, want| {
                *want == Want::Replace && (outcome.is_err() || guard.is_wanted(key))
            });
            // Readers are told of their own failure.
            if let (Err(error), true) = (&outcome, were_purged) {
                tracing::warn!(
                    job = self.job.name,
                    "cannot read purged keys of `{}` again: {error}",
                    self.job.name
                );
                self.incomplete.store(true, Ordering::Relaxed);
            }
            if stale.is_empty() || outcome.is_err() || attempt == ATTEMPTS {
                let stale: Vec<_> = stale.keys().map(Vec::as_slice).collect();
                writer.unannounced.note(stale.iter().copied());
                writer.cache.strike(Stroke::Delete, &stale, &AtomicU64::new(0)).await?;
                writer.cache.strike_twins(&Vec::from_iter(self.job.twins()), &stale).await?;
                break;
            }
            round = guard.begin_round();
            round.keys.extend(stale);
        }
        self.reread.fetch_max(reread, Ordering::Relaxed);
        if had_work {
            self.state
                .advance(self.lease, self.progress(writer.unannounced.notice(self.job)), Utc::now())
                .await?;
            writer.unannounced.clear(self.job);
        }
        Ok(())
    }

    async fn read_again(
        &self,
        guard: &Guard<'_>,
        Round { keys, asked, .. }: &mut Round,
    ) -> Result<()> {
        let (began, writer, counts) =
            (Instant::now(), self.writer(guard, Lane::Narrowed), watch::Sender::default());
        if let Some(lookup) = &self.job.lookup {
            writer.drop_served(lookup, keys).await?;
        }
        if keys.is_empty() {
            return Ok(());
        }
        let known = self.refresh(Effect::Write(writer), &counts).load_only(keys).await?;
        let has_no_row = |key: &[u8]| keys.contains_key(key) && !known.keys.contains(key);
        if keys.iter().any(|(key, want)| *want > Want::Serve && has_no_row(key)) {
            self.state.unsample(&self.job.name, has_no_row).await?;
        }
        let rowless = keys
            .iter()
            .filter(|(key, want)| (**want > Want::Load || asked.contains(*key)) && has_no_row(key));
        for rowless in Vec::from_iter(rowless.map(|(key, _)| &key[..])).chunks(Entries::MAX_KEYS) {
            let there = writer.cache.exist_or_twin(rowless, self.job.backup_key()).await?;
            let there = rowless.iter().zip(there).filter_map(|(key, there)| {
                (there[1] || there[0] && keys[*key] > Want::Serve).then_some(*key)
            });
            writer.remove(&Vec::from_iter(there)).await?;
            if let Some(lookup) = &self.job.lookup {
                let missing = rowless.iter().copied().filter(|key| asked.contains(*key));
                writer.remember_missing(lookup, &Vec::from_iter(missing)).await?;
            }
        }
        tracing::debug!(job = self.job.name, keys = keys.len(), took = ?began.elapsed(), "read keys again");
        Ok(())
    }
}

impl<'a> Refresh<'a> {
    /// Loads just `keys`, from the latest rows. Returns those that have any.
    pub async fn load_only(self, keys: &'a HashMap<Vec<u8>, Want>) -> Result<Known> {
        let (refresh, mut known) =
            (Refresh { only: Some(keys), force: true, ..self }, Known::nothing());
        refresh
            .load(&mut refresh.read_only(keys), &mut known, &Survey::UNKNOWN)
            .await
            .map(|()| known)
    }
}
