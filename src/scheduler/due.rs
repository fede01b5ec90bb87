//! When a job runs next, and why. A pure function of the job, its record and the time.

use std::time::Duration;

use crate::model::{Expiry, Job, LastRun, Schedule, Status, Time, Trigger};
use crate::state::{JobRecord, Pause, Tenure};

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
    let due = unless_paused(job, record, since, now)?;
    Some(Due { at: after_pause(record, due.at)?, ..due })
}

/// The first time from `at` on when the job is not paused, if there is one.
pub(super) fn after_pause(record: &JobRecord, at: Time) -> Option<Time> {
    match record.pause {
        Some(Pause::UntilResumed) => None,
        Some(Pause::Until(end)) => Some(at.max(end)),
        None => Some(at),
    }
}

fn unless_paused(job: &Job, record: &JobRecord, since: Time, now: Time) -> Option<Due> {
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
    let hold = history
        .hold
        .as_ref()
        .and_then(|hold| hold.ends(job.hold))
        .filter(|end| last.started < *end);
    let hold = hold.and_then(|end| due(end, Trigger::Hold));
    // While the job is failing, its backoff decides.
    let purge = due(now, Trigger::Purge).filter(|_| history.incomplete && retry.is_none());
    [scheduled, retry, hold, purge].into_iter().flatten().min_by_key(|due| due.at)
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Cron, Dialect, History, Hold, HoldFor, KeyType, Query};

    const MINUTE: Duration = Duration::from_secs(60);

    fn at(second: i64) -> Time {
        Time::from_timestamp(1_800_000_000 + second, 0).unwrap()
    }

    fn job(schedule: Schedule, expiry: Expiry) -> Job {
        Job {
            name: "job".into(),
            source: "source".into(),
            cache: "cache".into(),
            source_address: String::new(),
            cache_address: String::new(),
            query: Query::parse("select 1", Dialect::Sqlite).unwrap(),
            key: "key".parse().unwrap(),
            key_type: KeyType::String,
            value: None,
            score: None,
            omit: Vec::new(),
            tags: Vec::new(),
            expiry,
            schedule,
            timeout: MINUTE,
            prune: true,
            hold: HoldFor::Time(5 * MINUTE),
        }
    }

    /// After a run from second 0 to `ended`.
    fn after(job: &Job, ended: i64, status: Status) -> JobRecord {
        let last =
            LastRun { started: at(0), ended: at(ended), status, fingerprint: job.fingerprint() };
        JobRecord {
            epoch: 1,
            history: History { last: Some(last), ..History::default() },
            ..JobRecord::default()
        }
    }

    fn due(second: i64, trigger: Trigger) -> Option<Due> {
        Some(Due { at: at(second), trigger })
    }

    #[test]
    fn a_schedule_counts_from_the_last_start_and_downtime_costs_one_run() {
        let minutely = Cron::parse("* * * * *", chrono_tz::UTC).unwrap();
        for schedule in [Schedule::Every(MINUTE), Schedule::Cron(Box::new(minutely))] {
            let job = job(schedule, Expiry::Never);
            let record = after(&job, 10, Status::Ok);
            assert_eq!(next_due(&job, &record, at(0), at(10)), due(60, Trigger::Schedule));
            assert_eq!(next_due(&job, &record, at(10_800), at(10_800)), due(60, Trigger::Startup));
            let set_back = next_due(&job, &record, at(-3590), at(-3590));
            assert_eq!(set_back, due(-3540, Trigger::Schedule));
        }
    }

    #[test]
    fn without_a_schedule_a_job_runs_before_its_keys_expire_and_earlier_if_it_is_slow() {
        let expiring = job(Schedule::AsNeeded, Expiry::After { ttl: 10 * MINUTE, jitter: MINUTE });
        for (took, next) in [(1, 450), (100, 400), (500, 150)] {
            let record = after(&expiring, took, Status::Ok);
            assert_eq!(next_due(&expiring, &record, at(0), at(took)), due(next, Trigger::Schedule));
        }
        let lasting = job(Schedule::AsNeeded, Expiry::Never);
        assert_eq!(next_due(&lasting, &after(&lasting, 1, Status::Ok), at(9), at(9)), None);
    }

    #[test]
    fn passing_failures_back_off_and_others_wait_for_a_restart() {
        let job = job(Schedule::AsNeeded, Expiry::Never);
        let mut record = after(&job, 10, Status::Failed);
        assert_eq!(next_due(&job, &record, at(0), at(10)), None);
        assert_eq!(next_due(&job, &record, at(20), at(20)), due(20, Trigger::Startup));
        for (failures, next) in [(1, 11), (3, 14), (u32::MAX, 70)] {
            record.history.failures = failures;
            assert_eq!(next_due(&job, &record, at(0), at(10)), due(next, Trigger::Retry));
        }
    }

    #[test]
    fn a_pause_puts_a_run_off() {
        let job = job(Schedule::Every(MINUTE), Expiry::Never);
        let paused = |pause| JobRecord { pause: Some(pause), ..after(&job, 10, Status::Ok) };
        assert_eq!(
            next_due(&job, &paused(Pause::Until(at(30))), at(0), at(10)),
            due(60, Trigger::Schedule)
        );
        assert_eq!(
            next_due(&job, &paused(Pause::Until(at(90))), at(0), at(10)),
            due(90, Trigger::Schedule)
        );
        assert_eq!(next_due(&job, &paused(Pause::UntilResumed), at(0), at(10)), None);
    }

    #[test]
    fn a_hold_brings_one_run_and_a_lease_none_until_it_is_abandoned() {
        let job = job(Schedule::AsNeeded, Expiry::Never);
        let mut record = after(&job, 10, Status::Held);
        record.history.hold = Some(Hold::new(at(10), std::iter::empty()));
        assert_eq!(next_due(&job, &record, at(0), at(10)), due(310, Trigger::Hold));
        record.history.hold = Some(Hold::new(at(-300), std::iter::empty()));
        assert_eq!(next_due(&job, &record, at(0), at(10)), None);
        record.tenure = Tenure::Abandoned;
        assert_eq!(next_due(&job, &record, at(0), at(10)), due(10, Trigger::Retry));
        record.tenure = Tenure::Held;
        assert_eq!(next_due(&job, &record, at(20), at(20)), None);
    }
}
