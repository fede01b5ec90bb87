//! When a job runs next, and why. A pure function of the job, its record and the time.

use std::time::Duration;

use crate::model::{Expiry, Job, LastRun, Schedule, Status, Time, Trigger};
use crate::state::{JobRecord, Tenure};

/// Retries wait one second, then twice as long each time, up to this.
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);

/// `at` may lie in the past. However many runs were missed, one makes up for them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Due {
    pub at: Time,
    pub trigger: Trigger,
}

/// The next run of `job` for a daemon that has been up `since` then, if there is to be one.
pub fn next_due(job: &Job, record: &JobRecord, since: Time, now: Time) -> Option<Due> {
    let due = |at, trigger| Some(Due { at, trigger });
    let history = &record.history;
    let last = match (record.tenure, history.last) {
        (Tenure::Held, _) => return None,
        (Tenure::Abandoned, _) => return due(now, Trigger::Retry),
        (Tenure::Free, None) => return due(now, Trigger::Startup),
        // A clock that was set back must not push the next run out by as much.
        (Tenure::Free, Some(last)) if last.ended > now => {
            LastRun { started: now - (last.ended - last.started), ended: now, ..last }
        }
        (Tenure::Free, Some(last)) => last,
    };
    let finished = matches!(last.status, Status::Ok | Status::Held);
    if last.ended < since && (!finished || last.fingerprint != job.fingerprint()) {
        return due(now, Trigger::Startup);
    }

    let scheduled = scheduled(job, last)
        .and_then(|at| due(at, if at < since { Trigger::Startup } else { Trigger::Schedule }));
    let retry = history.failures.checked_sub(1).and_then(|doublings| {
        let backoff = Duration::from_secs(1 << doublings.min(16)).min(LONGEST_BACKOFF);
        due(last.ended + backoff, Trigger::Retry)
    });
    let hold = history.hold.and_then(|hold| hold.ends(job.hold)).filter(|end| last.started < *end);
    let hold = hold.and_then(|end| due(end, Trigger::Hold));
    [scheduled, retry, hold].into_iter().flatten().min_by_key(|due| due.at)
}

fn scheduled(job: &Job, last: LastRun) -> Option<Time> {
    match (&job.schedule, job.expiry) {
        (Schedule::Every(every), _) => Some(last.started + *every),
        (Schedule::Cron(cron), _) => cron.next_after(last.started),
        (Schedule::AsNeeded, Expiry::Never) => None,
        (Schedule::AsNeeded, Expiry::After { ttl, .. }) => {
            // The first key written may be the last one renewed, by a run that is slower.
            let took = (last.ended - last.started).to_std().unwrap_or_default();
            Some(last.started + (ttl - (2 * took).clamp(ttl / 4, ttl * 3 / 4)))
        }
    }
}
