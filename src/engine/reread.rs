//! Narrowed reads: purged keys are read again at once, so that deleting a hot key starts no stampede.
//!
//! The purge log is their queue, and that of readers' misses and of changed rows. Whichever
//! process holds the job's lease serves it, a round at a time, and each round takes all that has gathered.

use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use chrono::Utc;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::Engine;
use super::guard::{Guard, Keys, Lane, Purpose, Round, Want};
use super::refresh::{Effect, Known, Refresh};
use super::session::Session;
use super::writer::Writer;
use crate::cache::{Stroke, Survey};
use crate::model::{Entries, Errand, Job, LastRun, Lookup, Purge, Reason, Result, Span, Trigger};
use crate::state::{Claim, State};

/// The least time between two rounds, so that a storm of purges costs the source few queries.
const REST: Duration = Duration::from_millis(50);
/// A lease that was taken for narrowed reads alone is kept this long, for the rest of a burst.
/// A run that falls due waits for it.
const STAY: Duration = Duration::from_millis(250);
/// While rows keep changing it is kept for up to this long, unless it is wanted.
const LONGEST_STAY: Duration = Duration::from_secs(60);
/// The keys of one query, and how many queries are under way at once.
const PIECE: usize = 5000;
const PIECES: usize = 3;
/// How often a key that is purged again and again is read, before it is deleted instead.
const ATTEMPTS: usize = 3;
/// Every so many leases, one without a run also sees to the ledger, which each round adds to.
const TIDY_EVERY: i64 = 256;

impl Engine {
    /// Reads the job's purged, missed and changed keys. Once it `is_wanted`, it keeps the lease no
    /// longer than it must. Returns `false` if that is not to be had.
    pub async fn reread(
        &self,
        state: &State,
        job: &Job,
        claim: Claim,
        cancel: &CancellationToken,
        is_wanted: &CancellationToken,
    ) -> Result<bool> {
        if !state.arrange(&self.catalog, job).await? {
            return Ok(false);
        }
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
                let end = Instant::now() + LONGEST_STAY.min(job.timeout / 2);
                sleep(STAY).await;
                while job.tracking.is_some()
                    && session.is_busy.swap(false, Ordering::Relaxed)
                    && !session.incomplete.load(Ordering::Relaxed)
                    && Instant::now() < end
                    && !is_wanted.is_cancelled()
                {
                    is_wanted.run_until_cancelled(sleep(STAY)).await;
                }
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
        let mut changes = match (&self.job.lookup, &self.job.tracking) {
            (None, None) => self.state.changes(REST),
            _ => self.state.urgent_changes(),
        };
        loop {
            let is_last = enough.is_cancelled();
            guard.follow().await?;
            if guard.is_for_rounds_alone()
                && guard.wants_any()
                && self.state.record(&self.job.name).await?.is_paused_at(Utc::now())
            {
                return Ok(());
            }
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
        // The run that was to catch up with earlier changes has failed. These may have mended its cause.
        let has_failed =
            |last: LastRun| last.trigger == Trigger::Change && !last.status.is_complete();
        if round.has_changes
            && guard.is_for_rounds_alone()
            && self.record.history.last.is_some_and(has_failed)
        {
            self.incomplete.store(true, Ordering::Relaxed);
        }
        let reason = if round.has_changes { Reason::Change } else { Reason::Refresh };
        for attempt in (1..=ATTEMPTS).take_while(|_| had_work) {
            if let (Some(redis), false) = (writer.cache.redis(), round.unrecorded.is_empty()) {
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
                redis.record(&keys).await?;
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
                    "cannot read keys of `{}` again: {error}",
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
        // Nothing asks for a changed key twice, so a loss of its write has to show.
        let stamp = if had_work && self.job.tracking.is_some() {
            Some(self.stamp(guard).await?)
        } else {
            None
        };
        self.reread.fetch_max(reread, Ordering::Relaxed);
        if had_work {
            let progress = self.progress(writer.unannounced.notice(self.job, reason), stamp);
            let is_wanted = self.state.advance(self.lease, progress, Utc::now()).await?;
            self.is_busy.store(!is_wanted, Ordering::Relaxed);
            writer.unannounced.clear(self.job);
        }
        Ok(())
    }

    async fn read_again(
        &self,
        guard: &Guard<'_>,
        Round { keys, asked, .. }: &mut Round,
    ) -> Result<()> {
        let (began, writer) = (Instant::now(), self.writer(guard, Lane::Narrowed));
        let mut uncached = Keys::new();
        if self.job.filter.is_some() {
            return self.add_items(writer, keys).await;
        } else if let Some(pages) = self.job.pages.as_ref().filter(|pages| !pages.is_stored) {
            return self.warm_again(pages, keys).await;
        } else if let Some(lookup) = &self.job.lookup {
            writer.drop_served(lookup, keys).await?;
            for key in asked.iter() {
                if let Some(want @ Want::Change) = keys.get_mut(key) {
                    *want = Want::Load;
                }
            }
            uncached = self.take_uncached(writer, lookup, keys).await?;
        }
        self.load_keys(writer, &uncached, None).await?;
        let rowless = self.load_keys(writer, keys, self.job.lookup.as_ref()).await?;

        let were_there =
            HashSet::<_>::from_iter(rowless.iter().copied().filter(|key| keys[*key] > Want::Serve));
        if !were_there.is_empty() {
            self.state.unsample(&self.job.name, |key| were_there.contains(key)).await?;
            self.remove_deleted(writer, &Vec::from_iter(were_there)).await?;
        }
        let wanted_gone =
            rowless.into_iter().filter(|key| keys[*key] > Want::Load || asked.contains(*key));
        for rowless in Vec::from_iter(wanted_gone).chunks(Entries::MAX_KEYS) {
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

    /// Loads `keys` by the `lookup`, or else by the job's query. Returns those that have no row.
    async fn load_keys<'k>(
        &self,
        writer: Writer<'_>,
        keys: &'k Keys,
        lookup: Option<&Lookup>,
    ) -> Result<Vec<&'k [u8]>> {
        // Where the query cannot be narrowed, each piece would read all of it.
        let size =
            if lookup.is_some() || self.job.span() == Some(Span::Key) { PIECE } else { usize::MAX };
        let mut all = Vec::from_iter(keys);
        // In the order of their ids, a piece's rows mostly lie together in the table.
        all.sort_unstable_by_key(|(key, _)| (key.len(), *key));
        let pieces =
            Vec::from_iter(all.chunks(size).map(|piece| self.load_piece(writer, piece, lookup)));
        stream::iter(pieces).buffer_unordered(PIECES).try_concat().await
    }

    async fn load_piece<'k>(
        &self,
        writer: Writer<'_>,
        piece: &[(&'k Vec<u8>, &Want)],
        lookup: Option<&Lookup>,
    ) -> Result<Vec<&'k [u8]>> {
        let (names, mut known) = (|| piece.iter().map(|(key, _)| &key[..]), Known::nothing());
        if let Some(ledger) = self.mirror().await? {
            known.keys.insert_all(names().filter(|key| ledger.contains(key)));
        }
        let keys = Keys::from_iter(piece.iter().map(|(key, want)| (key.to_vec(), **want)));
        let (counts, are_changes) =
            (watch::Sender::default(), keys.values().all(|want| *want == Want::Change));
        let refresh = Refresh {
            // Nobody has asked for a changed key, so it gets the care of a first run.
            force: !are_changes,
            renews: !are_changes,
            pace: self.pace.clone(),
            ..self.refresh(Effect::Write(writer), &counts)
        };
        let known = refresh.load_only(&keys, lookup, known).await?;
        let rowless = Vec::from_iter(names().filter(|key| !known.keys.has_seen(key)));
        if self.job.span() == Some(Span::Key) && !rowless.is_empty() && !known.strays.is_empty() {
            // A database that ignores case may have counted the changed row under another spelling.
            let keys =
                known.strays.into_iter().filter_map(|key| String::from_utf8(key).ok()).collect();
            self.state
                .log_errand(
                    &Purge::errand(Errand::Change, &self.job.name, keys, Utc::now()),
                    Utc::now(),
                )
                .await?;
        }
        Ok(rowless)
    }
}

impl<'a> Refresh<'a> {
    /// Loads just `keys`, from the latest rows. What it returns has seen those that have any.
    pub async fn load_only(
        self,
        keys: &'a Keys,
        lookup: Option<&Lookup>,
        mut known: Known,
    ) -> Result<Known> {
        let mut reading = self.read_only(keys, lookup);
        Refresh { only: Some(keys), ..self }
            .load(&mut reading, &mut known, &Survey::UNKNOWN)
            .await
            .map(|()| known)
    }
}
