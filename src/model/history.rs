//! What one run of a job leaves for the next, and for the scheduler.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Hold, Job, Status, Template, Time, Trigger, Twin};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    pub last: Option<LastRun>,
    /// How many runs in a row have ended for a passing reason.
    pub failures: u32,
    pub filled: Option<Filled>,
    /// By the kind of [`Loss`].
    pub refills: [Option<Refills>; 2],
    /// The last run failed amid its writes to a cache that is full and evicts.
    pub overflowed: bool,
    pub settled: Option<Settled>,
    pub hold: Option<Hold>,
    /// Purged keys were left unread, so a full run is due.
    pub incomplete: bool,
    /// Where its keys are, and their template: all that is known of a job that is no longer defined.
    pub place: Option<Place>,
}

impl History {
    /// Notes a run that went by the `lead` of past runs, and may have ended for a `passing` reason.
    pub fn note(&mut self, job: &Job, run: LastRun, lead: Duration, passing: bool) {
        let LastRun { epoch, started, ended, status, .. } = run;
        if status.is_complete() {
            let lead = self.lead(job, started, lead);
            let outlives = job.end_to_outlive(started, lead).unwrap_or(started);
            let expires = job.expiry.shortest().map(|ttl| outlives.max(started + ttl));
            let before = self.filled.map_or(Duration::ZERO, |filled| filled.takes * 9 / 10);
            let takes = (ended - started).to_std().unwrap_or_default().max(before);
            self.filled = Some(Filled { epoch, started, lead, expires, takes });
        }
        self.failures = if passing { self.failures.saturating_add(1) } else { 0 };
        (self.last, self.incomplete) = (Some(run), false);
    }

    pub fn note_refill(&mut self, loss: Loss, started: Time, ended: Time) {
        let refills = &mut self.refills[loss as usize];
        *refills = Some(Refills::after(*refills, started, ended));
    }

    /// When keys that were lost in this way may be put back.
    pub fn next_refill(&self, loss: Loss, now: Time) -> Time {
        self.refills[loss as usize].map_or(now, |refills| refills.next(loss, now).max(now))
    }

    /// The lead for writes at `now`. Once the keys are ready for a peak, a `usual` lead that has
    /// shrunk since must not take that back.
    pub fn lead(&self, job: &Job, now: Time, usual: Duration) -> Duration {
        let is_for_a_peak =
            |filled: &Filled| job.end_to_outlive(filled.started, filled.lead) > Some(now);
        self.filled.filter(is_for_a_peak).map_or(usual, |filled| filled.lead.max(usual))
    }

    /// Whether a run has ended `ok` with the key template that `job` has now.
    pub fn is_settled(&self, job: &Job) -> bool {
        self.settled.as_ref().is_some_and(|settled| settled.key == job.key)
    }

    /// Whether the ledger, and all else here, is about the server that `job` now writes to.
    pub fn is_about(&self, job: &Job) -> bool {
        self.place.as_ref().is_some_and(|place| place.address == job.cache_address)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastRun {
    /// That of its lease.
    pub epoch: i64,
    pub trigger: Trigger,
    pub started: Time,
    pub ended: Time,
    pub status: Status,
    /// Of the job as it was defined then.
    pub fingerprint: u64,
}

/// The last run that wrote all of the job's keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filled {
    pub epoch: i64,
    pub started: Time,
    /// The lead by past runs that it went by.
    pub lead: Duration,
    /// Its keys live at least until then. `None` if they never expire.
    pub expires: Option<Time>,
    /// How long to allow for a run: the longest so far, of which each run forgets a little.
    pub takes: Duration,
}

impl Filled {
    pub fn lives_at(&self, time: Time) -> bool {
        self.expires.is_none_or(|expires| expires > time)
    }
}

/// How a cache came to lack a job's keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// It was flushed or replaced, or went back to older data.
    Wiped = 0,
    /// Some of the keys are gone.
    Evicted = 1,
}

/// The runs that have had to put lost keys back, each within an hour of the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refills {
    count: u32,
    ended: Time,
}

impl Refills {
    const STREAK: Duration = Duration::from_secs(60 * 60);

    /// Those `before`, and one more.
    fn after(before: Option<Self>, started: Time, ended: Time) -> Self {
        let streak = before.filter(|before| started < before.ended + Self::STREAK);
        Self { count: streak.map_or(1, |before| before.count.saturating_add(1)), ended }
    }

    /// When the next may begin. A cache that is too small would lose the keys again at once.
    /// Without `INFO`, a stamp that it evicts passes for a wipe, so after the fifth a wipe has to wait too.
    fn next(self, loss: Loss, now: Time) -> Time {
        let seconds = match loss {
            Loss::Wiped => self.count.checked_sub(5).map_or(0, |extra| (1 << extra.min(6)).min(60)),
            Loss::Evicted => (5_u64 << self.count.min(9)).min(30 * 60),
        };
        self.ended.min(now) + Duration::from_secs(seconds)
    }
}

/// How the last run that ended `ok` left things.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settled {
    /// The key template. Under another, the job meets keys that it has never met.
    pub key: Template,
    pub fingerprint: u64,
    /// How many keys the job had.
    pub keys: u64,
    /// And how many members its filter.
    pub members: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub cache: String,
    /// The server behind that name. The ledger is about this one, and no other.
    pub address: String,
    pub key: Template,
    pub backup: Option<Twin>,
}
