//! Narrowed reads: purged keys are read again at once, so that deleting a hot key starts no stampede.
//!
//! The purge log is their queue. Whichever process holds the job's lease serves it, a round at a
//! time, and each round takes all that has gathered.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use chrono::Utc;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::Engine;
use super::guard::{Guard, Lane, Want};
use super::refresh::{Effect, Known, Refresh};
use super::session::Session;
use crate::cache::{Stroke, Survey};
use crate::model::{Entries, Job, Result};
use crate::source::Narrowing;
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
            let (guard, _) = session.open(false).await?;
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
        let mut changes = self.state.changes(REST);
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
                let keys: Vec<_> =
                    round.unrecorded.iter().map(|(version, key)| (*version, &key[..])).collect();
                writer.cache.record(&keys).await?;
            }
            let is_anothers = self.engine.catalog.is_anothers(self.job);
            for (_, want) in round.keys.iter_mut().filter(|(key, _)| is_anothers(key)) {
                // That this job has no row for it says nothing.
                *want = Want::Load;
            }
            let outcome = self.read_again(guard, &round.keys).await;
            let mut stale = round.keys;
            stale.retain(|key, want| {
                *want == Want::Replace && (outcome.is_err() || guard.is_wanted(key))
            });
            if let Err(error) = &outcome {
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

    async fn read_again(&self, guard: &Guard<'_>, keys: &HashMap<Vec<u8>, Want>) -> Result<()> {
        let (began, writer, counts) =
            (Instant::now(), self.writer(guard, Lane::Narrowed), watch::Sender::default());
        let known =
            self.refresh(Effect::Write(writer), &counts).load_only(self.engine, keys).await?;
        let rowless =
            keys.iter().filter(|(key, want)| **want > Want::Load && !known.keys.contains(key));
        for rowless in
            rowless.map(|(key, _)| &key[..]).collect::<Vec<_>>().chunks(Entries::MAX_KEYS)
        {
            let there = writer.cache.exist(rowless).await?;
            let there: Vec<_> = rowless
                .iter()
                .zip(there)
                .filter_map(|(key, there)| there.then_some(*key))
                .collect();
            writer.remove(&there).await?;
        }
        tracing::debug!(job = self.job.name, keys = keys.len(), took = ?began.elapsed(), "read purged keys again");
        Ok(())
    }
}

impl<'a> Refresh<'a> {
    /// Loads just `keys`, from the latest rows. Returns those that have any.
    pub async fn load_only(
        self,
        engine: &Engine,
        keys: &'a HashMap<Vec<u8>, Want>,
    ) -> Result<Known> {
        let narrowing = Narrowing::to_keys(self.job, keys.keys().map(Vec::as_slice));
        let mut reading = engine.source(self.job).read_narrowed(&self.job.query, narrowing);
        let (refresh, mut known) =
            (Refresh { only: Some(keys), force: true, ..self }, Known::nothing());
        refresh.load(&mut reading, &mut known, &Survey::UNKNOWN).await.map(|()| known)
    }
}
