//! One job's place in the scheduler: what it has to do next, and what it is doing.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{oneshot, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::due::{Due, after_pause, next_due};
use crate::model::{Counts, Job, Reach, Report, Result, Time, Trigger};
use crate::state::{JobRecord, Tenure};

/// Someone who asked for a run, and gets its report.
pub(super) struct Asker {
    pub force: bool,
    pub reply: oneshot::Sender<Result<Report>>,
}

/// A session of this daemon.
pub(super) struct Active {
    /// `None` for narrowed reads alone.
    pub counts: Option<watch::Receiver<Counts>>,
    pub cancel: CancellationToken,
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

pub(super) struct Slot {
    pub job: Arc<Job>,
    pub record: JobRecord,
    pub askers: Vec<Asker>,
    pub purges: Purges,
    pub active: Option<Active>,
    /// What the record calls for. Working it out for a cron job is too dear to do at each look.
    scheduled: Option<Due>,
    not_before: Instant,
}

impl Slot {
    pub fn new(job: Arc<Job>) -> Self {
        let (record, askers, purges) = Default::default();
        Self {
            job,
            record,
            askers,
            purges,
            active: None,
            scheduled: None,
            not_before: Instant::now(),
        }
    }

    /// Call when the record has changed, or the clock was set back.
    pub fn replan(&mut self, since: Time, now: Time) {
        self.scheduled = next_due(&self.job, &self.record, since, now);
    }

    /// Starts nothing for a while.
    pub fn rest(&mut self, time: Duration) {
        self.not_before = Instant::now() + time;
    }

    pub fn next_run(&self, now: Time) -> Option<Due> {
        if !self.askers.is_empty() {
            // Before every other job's.
            return self
                .is_free()
                .then_some(Due { at: Time::UNIX_EPOCH, trigger: Trigger::Manual });
        }
        // While the job is failing, its backoff decides.
        let reload = self.purges.by_run > self.record.reloaded && self.record.history.failures == 0;
        let reload =
            self.can_start(now).filter(|_| reload).map(|at| Due { at, trigger: Trigger::Purge });
        [self.scheduled, reload]
            .into_iter()
            .flatten()
            .min_by_key(|due| due.at)
            .filter(|_| self.is_free())
    }

    pub fn wants_reread(&self, now: Time) -> bool {
        self.purges.by_keys > self.record.reread
            && self.is_free()
            && self.can_start(now) == Some(now)
    }

    fn can_start(&self, now: Time) -> Option<Time> {
        after_pause(&self.record, now).filter(|_| self.record.tenure != Tenure::Held)
    }

    fn is_free(&self) -> bool {
        self.active.is_none() && self.not_before <= Instant::now()
    }
}
