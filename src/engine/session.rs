//! A session: all that a process does for a job under one lease. That is a run with narrowed
//! reads beside it, or narrowed reads alone.

use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::Duration;

use chrono::Utc;
use futures_util::TryStreamExt;
use humantime::format_duration;
use parking_lot::Mutex;
use tokio::sync::MappedMutexGuard;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::Engine;
use super::guard::{Backlog, Guard, Lane, Purpose};
use super::index::Index;
use super::ledger::{Ledger, Log};
use super::writer::{Unannounced, Writer};
use crate::cache::{Fence, Pace, Stamped};
use crate::model::{
    Changed, Error, History, Job, Notice, PageReport, Reason, Report, Result, Scope, Status,
    Trigger, Words,
};
use crate::state::{Book, JobRecord, Lease, Progress, Release, Renewal, Stamp, State};

/// How some work ended: with its outcome, or early.
pub(super) type Ending<T> = Result<T, (Status, Error)>;

pub(super) struct Session<'a> {
    pub engine: &'a Engine,
    pub state: &'a State,
    pub job: &'a Job,
    pub lease: &'a Lease,
    /// As it was when the lease was taken.
    pub record: JobRecord,
    /// The lead by past runs, for the peaks that its writes have to outlive.
    pub lead: Duration,
    pub keys: Ledger<'a>,
    pub tags: Ledger<'a>,
    /// Of the full read, and of the narrowed ones.
    pub unannounced: [Unannounced; 2],
    /// The purges up to these versions need no more reading, by keys and by a full run.
    pub reread: AtomicI64,
    pub reloaded: AtomicI64,
    /// Purged keys were left unread.
    pub incomplete: AtomicBool,
    /// A narrowed read has had work since this was last cleared, and nobody is waiting for the lease.
    pub is_busy: AtomicBool,
    /// That of the narrowed reads.
    pub pace: Pace,
    /// The full read's requests, if it is a URL job.
    pub visits: Mutex<PageReport>,
    /// The last that was raised.
    pub fence: Mutex<Option<Fence>>,
    owes_event: AtomicBool,
    /// Whether all that the job has in the cache is where its present settings say.
    has_moved_in: AtomicBool,
}

impl<'a> Session<'a> {
    pub async fn begin(
        engine: &'a Engine,
        state: &'a State,
        job: &'a Job,
        lease: &'a Lease,
        mut record: JobRecord,
        lead: Duration,
    ) -> Result<Self> {
        if !record.history.is_about(job) {
            // On another server, none of the ledger's keys is the job's, and this is a first run.
            record.history = History { place: Some(job.place()), ..History::default() };
            state.start_afresh(lease, &record.history).await?;
        }
        Ok(Self {
            engine,
            state,
            job,
            lease,
            lead: record.history.lead(job, Utc::now(), lead),
            keys: Ledger::new(state, lease, Book::Keys),
            tags: Ledger::new(state, lease, Book::Tags),
            unannounced: [Unannounced::new(job), Unannounced::new(job)],
            reread: record.reread.into(),
            reloaded: record.reloaded.into(),
            incomplete: false.into(),
            is_busy: false.into(),
            pace: Pace::default(),
            visits: Mutex::default(),
            fence: None.into(),
            has_moved_in: false.into(),
            owes_event: record.owes_event.into(),
            record,
        })
    }

    /// Shuts out earlier leases, and learns of the purges. Nothing may be read before this.
    pub async fn open(&self, purpose: Purpose) -> Result<(Guard<'a>, Backlog)> {
        let cache = self.engine.cache(self.job);
        cache.claim(self.state.id()).await?;
        let fence = loop {
            let raised = cache.raise_fence(&self.job.name, self.lease.epoch).await?;
            self.fence.lock().clone_from(&raised);
            self.state.confirm(self.lease).await?;
            match raised {
                Some(fence) => break fence,
                // There is no later lease, so that fence is from a state database that was replaced.
                None => cache.only_redis()?.remove_fence(&self.job.name).await?,
            }
        };
        if self.owes_event.load(Ordering::Relaxed) {
            // What the last holder wrote is not known, but now no more of it can land.
            let mut changed = Changed::under(self.job.key.prefix());
            if let Some(old) = &self.record.history.place {
                changed.note(old.key.prefix().as_bytes());
            }
            let notice = Notice {
                reason: Reason::Refresh,
                job: Some(self.job.family.clone()),
                scope: Scope::Prefix(changed.prefix().to_owned()),
            };
            self.state.advance(self.lease, self.progress(Some(notice), None), Utc::now()).await?;
            self.owes_event.store(false, Ordering::Relaxed);
        }
        self.drop_old_backups().await?;
        Guard::open(self.state, cache, self.job, fence, &self.record, purpose).await
    }

    /// Deletes the backups of an earlier `backup` setting, which no purge would find any more.
    async fn drop_old_backups(&self) -> Result<()> {
        let old = self.record.history.place.as_ref().and_then(|place| place.backup.as_ref());
        if let Some(old) = old.filter(|old| Some(*old) != self.job.backup_key()) {
            let log = Log { state: Some(self.state), job: &self.job.name, book: Book::Keys };
            let mut chunks = std::pin::pin!(log.ever_added());
            while let Some(chunk) = chunks.try_next().await? {
                self.engine
                    .cache(self.job)
                    .strike_twins(&[old], &Vec::from_iter(chunk.records()))
                    .await?;
            }
        }
        self.has_moved_in.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// Call after the last write. It leaves the stamp by which a loss of these writes will show.
    pub async fn stamp(&self, guard: &Guard<'_>) -> Result<Stamp> {
        let (cache, address) = (self.engine.cache(self.job), &self.job.cache_address);
        loop {
            let floor = self.state.last_stamp(address).await?;
            match cache
                .stamp(self.state.id(), &guard.fence(), floor, Utc::now().timestamp_millis())
                .await?
            {
                Stamped::At(stamp) => return Ok(Stamp::At(stamp)),
                Stamped::Doubtful => return Ok(Stamp::Doubtful),
                Stamped::Behind(stamp) => {
                    self.engine.note_wipe(self.state, &self.job.cache, stamp).await?;
                }
            }
        }
    }

    pub fn writer<'w>(&'w self, guard: &'w Guard<'w>, lane: Lane) -> Writer<'w> {
        Writer {
            job: self.job,
            cache: self.engine.cache(self.job),
            guard,
            lane,
            keys: &self.keys,
            tags: &self.tags,
            unannounced: &self.unannounced[lane as usize],
        }
    }

    /// Does `work` while the lease is kept, unless it is cancelled or takes too long.
    pub async fn keep<T>(
        &self,
        cancel: &CancellationToken,
        work: impl Future<Output = Result<T>>,
    ) -> Ending<T> {
        let cancel = &cancel.child_token();
        let keeper = AbortOnDropHandle::new(tokio::spawn(keep(
            self.state.clone(),
            self.lease.clone(),
            cancel.clone(),
        )));
        tokio::select! {
            biased;
            paused = self.engine.source(self.job).paused() => Err((Status::Cancelled, paused)),
            ending = bounded(self.job, cancel, work) => ending,
            _ = keeper => Err((Status::Interrupted, Lease::lost())),
        }
    }

    /// The keys in the ledger now, if the job has `follow` or `cursor`.
    pub async fn mirror(&self) -> Result<Option<MappedMutexGuard<'a, Index>>> {
        let Some(mirror) = self.engine.tracked.mirrors.get(&self.job.name) else { return Ok(None) };
        self.keys.reflect(mirror).await.map(Some)
    }

    pub fn progress(&self, notice: Option<Notice>, stamp: Option<Stamp>) -> Progress {
        let [reread, reloaded] =
            [&self.reread, &self.reloaded].map(|mark| mark.load(Ordering::Relaxed));
        // A run that reads a replica has to know what was loaded from the primary.
        let forgets_loads = self.job.tracking.is_some()
            || self.job.lookup.is_some() && !self.engine.source(self.job).may_lag();
        let stamp = stamp.map(|stamp| (stamp, self.job.cache_address.clone()));
        Progress { notice, reread, reloaded, forgets_loads, stamp }
    }

    /// Announces what the full read changed, and releases the lease. Work without a `stamp` was cut
    /// off. A batch of it may land even later, so the next lease announces the whole job.
    pub async fn close(
        &self,
        mut history: History,
        report: Option<&mut Report>,
        sample: Option<&Words>,
        stamp: Option<Stamp>,
    ) -> Result<()> {
        let reason = match report.as_ref().map(|report| report.trigger) {
            _ if self.job.filter.is_some() => Reason::Bloom,
            Some(Trigger::Change) => Reason::Change,
            _ => Reason::Refresh,
        };
        let [full, narrowed] =
            self.unannounced.each_ref().map(|keys| keys.notice(self.job, reason));
        let owes_event = self.owes_event.load(Ordering::Relaxed)
            || narrowed.is_some()
            || stamp.is_none() && full.is_some();
        history.incomplete |= self.incomplete.load(Ordering::Relaxed);
        history.place = history
            .place
            .filter(|_| !self.has_moved_in.load(Ordering::Relaxed))
            .or(Some(self.job.place()));
        let release = Release {
            progress: self.progress(full, stamp),
            history: &history,
            owes_event,
            report,
            sample,
        };
        self.state.release(self.lease, release, Utc::now()).await
    }
}

/// Does `work` unless it is cancelled or takes longer than the job may.
pub(super) async fn bounded<T>(
    job: &Job,
    cancel: &CancellationToken,
    work: impl Future<Output = Result<T>>,
) -> Ending<T> {
    tokio::select! {
        outcome = work => outcome.map_err(|error| (Status::Failed, error)),
        () = cancel.cancelled() => Err((Status::Cancelled, Error::permanent("the run was cancelled"))),
        () = sleep(job.timeout) => {
            let error = Error::passing(format!("timed out after {}", format_duration(job.timeout)));
            Err((Status::Failed, error.help("raise the job's `timeout`, or speed the query up; waiting for the source's `max_concurrent` counts too")))
        }
    }
}

/// Renews `lease`, and returns only when it is lost or may be.
async fn keep(state: State, lease: Lease, cancel: CancellationToken) {
    let mut safe_until = Instant::now() + Lease::TERM;
    loop {
        sleep(Lease::TERM / 5).await;
        let asked = Instant::now();
        // After a stall the lease may still be untaken, so there is always one more try.
        match timeout_at(safe_until.max(asked + Lease::TERM / 10), state.renew(&lease)).await {
            Ok(Ok(Renewal::Granted)) => safe_until = asked + Lease::TERM,
            Ok(Ok(Renewal::Cancelled)) => cancel.cancel(),
            Ok(Err(_)) if Instant::now() < safe_until => {}
            _ => return,
        }
    }
}
