//! One job's place in the scheduler: what it has to do next, and what it is doing.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{oneshot, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{Due, Outlook, next_due};
use crate::model::{Counts, Job, Reach, Report, Result, Time, Trigger};
use crate::state::{JobRecord, Tenure};

/// It may be busy, or have another configuration.
const FIRST_CLAIM: Duration = Duration::from_secs(3);

/// Someone who asked for a run, and gets its report.
pub(super) struct Asker {
    pub at: Time,
    pub force: bool,
    pub reply: oneshot::Sender<Result<Report>>,
}

/// A session of this daemon.
pub(super) struct Active {
    pub began: Time,
    /// `None` for narrowed reads alone.
    pub counts: Option<watch::Receiver<Counts>>,
    pub cancel: CancellationToken,
    /// Tells narrowed reads that keep coming to make way.
    pub is_wanted: CancellationToken,
    pub askers: Vec<Asker>,
    /// What it took on, to be given back if it fails.
    pub purges: Purges,
}

/// The latest purges that want something read again, and that no session has taken on.
#[derive(Clone, Copy, Default)]
pub(super) struct Purges {
    by_keys: i64,
    by_run: i64,
}

impl Purges {
    pub fn note(&mut self, version: i64, reach: &Reach) {
        let latest = if *reach == Reach::Most { &mut self.by_run } else { &mut self.by_keys };
        *latest = version.max(*latest);
    }

    pub fn merge(&mut self, other: Self) {
        *self = Self {
            by_keys: self.by_keys.max(other.by_keys),
            by_run: self.by_run.max(other.by_run),
        };
    }

    /// Takes those that narrowed reads deal with, and with `by_run` the others too.
    pub fn take(&mut self, by_run: bool) -> Self {
        let taken = Self { by_keys: self.by_keys, by_run: if by_run { self.by_run } else { 0 } };
        *self = Self { by_keys: 0, by_run: self.by_run - taken.by_run };
        taken
    }
}

/// How far `stale_if_error` has kept a job's keys.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Extended {
    #[default]
    Never,
    UnderWay,
    Until(Time),
}

pub(super) struct Slot {
    pub job: Arc<Job>,
    /// Its place in the configuration. `None` once a reload has taken it out, until its run ends.
    pub position: Option<usize>,
    pub record: JobRecord,
    pub outlook: Outlook,
    pub askers: Vec<Asker>,
    pub purges: Purges,
    pub active: Option<Active>,
    pub extended: Extended,
    /// What the record calls for. Working it out for a cron job is too dear to do at each look.
    scheduled: Option<Due>,
    not_before: Instant,
    /// Since when a run has been due, and the epoch of the one before it.
    due_since: Option<(Instant, i64)>,
}

impl Slot {
    pub fn new(job: Arc<Job>, outlook: Outlook) -> Self {
        let (record, askers, purges, extended) = Default::default();
        Self {
            job,
            position: None,
            record,
            outlook,
            askers,
            purges,
            active: None,
            extended,
            scheduled: None,
            not_before: Instant::now(),
            due_since: None,
        }
    }

    /// Call when the job, its record or its outlook has changed, or the clock was set back.
    pub fn replan(&mut self, now: Time) {
        if self.rereading().is_some() && self.record.tenure == Tenure::Held {
            // That lease is this daemon's, and is given up when a run falls due.
            self.record.tenure = Tenure::Free;
        }
        self.scheduled = next_due(&self.job, &self.record, &self.outlook, now);
    }

    pub fn note_due(&mut self, now: Time) {
        let (is_due, epoch) = (
            self.next_run(now).is_some_and(|due| due.at <= now),
            self.record.history.last.map_or(0, |last| last.epoch),
        );
        let since =
            self.due_since.filter(|(_, then)| *then == epoch).unwrap_or((Instant::now(), epoch));
        self.due_since = is_due.then_some(since);
    }

    /// Whether the daemon that has the first claim to a due run has not taken it.
    pub fn was_left(&self) -> bool {
        self.due_since.is_some_and(|(since, _)| since.elapsed() >= FIRST_CLAIM)
    }

    /// Starts nothing for a while.
    pub fn rest(&mut self, time: Duration) {
        self.not_before = Instant::now() + time;
    }

    pub fn next_run(&self, now: Time) -> Option<Due> {
        if let Some(asker) = self.askers.first() {
            return Some(Due { at: asker.at.min(now), trigger: Trigger::Manual });
        }
        // While the job is failing, its backoff decides.
        let reload = self.purges.by_run > self.record.reloaded
            && self.record.history.failures == 0
            && self.can_start(now);
        let purged = Time::from_timestamp_micros(self.purges.by_run).unwrap_or(now).min(now);
        let reload = reload.then_some(Due { at: purged, trigger: Trigger::Purge });
        [self.scheduled, reload].into_iter().flatten().min_by_key(|due| due.at.max(now))
    }

    /// The run that this daemon has under way.
    pub fn run(&self) -> Option<&Active> {
        self.active.as_ref().filter(|active| active.counts.is_some())
    }

    /// This daemon's session for narrowed reads alone.
    pub fn rereading(&self) -> Option<&Active> {
        self.active.as_ref().filter(|active| active.counts.is_none())
    }

    /// Whether a job that comes `after` this one, and has been due `since` then, has to wait. One
    /// run that began since is enough, or a job that is always due would hold the other up for good.
    pub fn holds_up(&self, since: Time, now: Time) -> bool {
        let is_busy = self.run().is_some()
            || self.record.tenure == Tenure::Held
            || self.next_run(now).is_some_and(|due| due.at <= now);
        is_busy && self.record.history.last.is_none_or(|last| last.started < since)
    }

    /// Whether its cache has lost keys of it or never had any, or its filter is owed items.
    pub fn lacks_writes(&self, now: Time) -> bool {
        let taken_on = self.active.as_ref().map_or(0, |active| active.purges.by_keys);
        self.record.loss(now).is_some()
            || !self.record.history.is_about(&self.job)
            || self.job.filter.is_some() && self.purges.by_keys.max(taken_on) > self.record.reread
    }

    pub fn wants_reread(&self, now: Time) -> bool {
        self.purges.by_keys > self.record.reread && self.is_free() && self.can_start(now)
    }

    /// When it may have something to do that [`Self::next_run`] does not show.
    pub fn other_work(&self, now: Time) -> impl Iterator<Item = Time> {
        let owed =
            self.purges.by_keys > self.record.reread || self.purges.by_run > self.record.reloaded;
        let resumes = self.outlook.pause(&self.record).map_or(Some(now), |pause| pause.end());
        resumes.filter(|_| owed).into_iter().chain(self.next_extension(now).map(|(at, _)| at))
    }

    /// From when on its keys are to be kept if it cannot run, and until when.
    fn next_extension(&self, now: Time) -> Option<(Time, Time)> {
        let (allowed, ttl) = self.job.stale_if_error.zip(self.job.expiry.shortest())?;
        let history = &self.record.history;
        let planned = history.filled.filter(|_| history.is_about(&self.job))?.expires?;
        let expires = match self.extended {
            Extended::Never => planned,
            Extended::UnderWay => return None,
            Extended::Until(until) => planned.max(until),
        };
        let limit = planned + allowed;
        (expires.max(now) < limit).then(|| (expires - ttl / 2, limit.min(now + ttl)))
    }

    /// Until when to keep its keys, if they are due for that. `source_is_down` is asked last.
    pub fn wants_extension(&self, now: Time, source_is_down: impl Fn() -> bool) -> Option<Time> {
        let (_, until) = self.next_extension(now).filter(|(at, _)| *at <= now)?;
        let history = &self.record.history;
        let (filled, ttl) = history.filled.zip(self.job.expiry.shortest())?;
        let cannot_run = self.outlook.is_paused(&self.record, now)
                || history.last.is_some_and(|last| last.epoch > filled.epoch)
                || self.run().is_some_and(|run| now > run.began + 2 * filled.takes)
                // It is waiting for a lane, or for a job that it comes after.
                || self.next_run(now).is_some_and(|due| now > due.at + ttl / 8)
                || source_is_down();
        cannot_run.then_some(until)
    }

    pub fn is_free(&self) -> bool {
        self.active.is_none() && self.not_before <= Instant::now()
    }

    fn can_start(&self, now: Time) -> bool {
        !self.outlook.is_paused(&self.record, now) && self.record.tenure != Tenure::Held
    }
}
