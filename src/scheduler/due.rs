//! When a job runs next, and why. A pure function of the job, its record and the time.

use std::time::Duration;

use super::{Outlook, peaks};
use crate::model::{Beat, Job, LastRun, Loss, Schedule, Time, Trigger};
use crate::state::{JobRecord, Tenure};

/// Retries wait one second, then twice as long each time, up to this.
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);
/// How long a job may be behind, beside its run time, before it counts as stale.
const GRACE: Duration = Duration::from_secs(60);

/// `at` may lie in the past. However many runs were missed, one makes up for them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Due {
    pub at: Time,
    pub trigger: Trigger,
}

/// The next run of `job`, if there is to be one.
pub fn next_due(job: &Job, record: &JobRecord, outlook: &Outlook, now: Time) -> Option<Due> {
    let resumes = outlook.pause(record).map_or(Some(Time::MIN_UTC), |pause| pause.end())?;
    let due = unless_paused(job, record, outlook, now.max(resumes))?;
    Some(Due { at: due.at.max(resumes), ..due })
}

fn unless_paused(job: &Job, record: &JobRecord, outlook: &Outlook, now: Time) -> Option<Due> {
    let due = |at, trigger| Some(Due { at, trigger });
    let (history, (since, at_start)) = (&record.history, outlook.since);
    let last = match (record.tenure, history.last) {
        (Tenure::Held, _) => return None,
        (Tenure::Abandoned, _) => return due(now, Trigger::Retry),
        (Tenure::Free, None) => return due(now, at_start),
        // A clock that was set back must not push the next run out by as much.
        (Tenure::Free, Some(last)) if last.ended > now => {
            LastRun { started: now - (last.ended - last.started), ended: now, ..last }
        }
        (Tenure::Free, Some(last)) => last,
    };
    let finished = last.status.is_complete();
    if last.started < since && (!finished || last.fingerprint != job.fingerprint()) {
        return due(now, at_start);
    }

    let scheduled = scheduled(job, last)
        .and_then(|at| due(at, if at < since { at_start } else { Trigger::Schedule }));
    let peak = peaks::due(job, history.filled, last, outlook.lead, now)
        .and_then(|at| due(at, Trigger::Peak));
    let retry = history.failures.checked_sub(1).map(|doublings| {
        let backoff = Duration::from_secs(1 << doublings.min(16)).min(LONGEST_BACKOFF);
        let recovered = outlook.recovered.filter(|recovered| *recovered > last.ended);
        let at = recovered.unwrap_or(Time::MAX_UTC).min(last.ended + backoff);
        // Another try would only push the other jobs' keys out again.
        if history.overflowed { at.max(history.next_refill(Loss::Evicted, now)) } else { at }
    });
    // While the job is failing, its backoff decides.
    let is_tracked = job.tracking.is_some();
    let purge =
        due(now, Trigger::Purge).filter(|_| history.incomplete && !is_tracked && retry.is_none());
    // A run that fails for a lasting reason is tried again only after more has changed.
    let is_outdated =
        record.is_outdated() && (finished || last.started.timestamp_micros() < record.outdated);
    let change = due(last.ended + rest_after(last), Trigger::Change)
        .filter(|_| (is_outdated || history.incomplete && is_tracked) && retry.is_none());
    let mending = match record.loss(now) {
        Some(loss) => {
            // A run that the loss itself cut off is no attempt to mend it.
            let was_hit =
                last.trigger != Trigger::CacheLost && history.failures == 1 && !history.overflowed;
            let untried = was_hit || record.lost.is_some_and(|(epoch, _)| last.epoch <= epoch);
            let at = if untried { Some(now) } else { retry };
            at.and_then(|at| due(at.max(history.next_refill(loss, now)), Trigger::CacheLost))
        }
        None => retry.and_then(|at| due(at, Trigger::Retry)),
    };
    let hold = history.hold.as_ref().and_then(|hold| hold.ends(job.hold));
    let hold = hold.filter(|end| last.started < *end).and_then(|end| due(end, Trigger::Hold));
    // One run does for all that are due together, and is named after the first here.
    [mending, peak, scheduled, hold, purge, change]
        .into_iter()
        .flatten()
        .min_by_key(|due| due.at.max(now))
}

/// How long changes gather after a run, so that runs for them take a third of the time at most.
fn rest_after(last: LastRun) -> Duration {
    let least =
        if last.status.is_complete() { Duration::from_secs(1) } else { Duration::from_secs(10) };
    (2 * (last.ended - last.started).to_std().unwrap_or_default()).max(least)
}

fn scheduled(job: &Job, last: LastRun) -> Option<Time> {
    if let Schedule::Cron(cron) = &job.schedule {
        return cron.next_after(last.started);
    }
    let beat = Beat::of(&job.family, job.interval()?);
    let next = match last.trigger {
        Trigger::Peak | Trigger::Retry => beat.next_after(last.started),
        _ => beat.rejoin(last.started),
    };
    match (&job.schedule, job.expiry.shortest()) {
        (Schedule::AsNeeded, Some(ttl)) => {
            // The first key written may be the last one renewed, by a run that is slower.
            let took = (last.ended - last.started).to_std().unwrap_or_default();
            Some(next.min(last.started + (ttl - (2 * took).min(ttl * 3 / 4))))
        }
        _ => Some(next),
    }
}

/// Whether a refresh that the job's schedule calls for is well overdue, or its keys have expired.
pub fn is_stale(job: &Job, record: &JobRecord, now: Time) -> bool {
    let Some(filled) = record.history.filled else { return false };
    let next = match &job.schedule {
        Schedule::Cron(cron) => cron.next_after(filled.started),
        _ => job.interval().map(|interval| filled.started + interval),
    };
    next.is_some_and(|next| now > next + 2 * filled.takes + GRACE || !filled.lives_at(now))
}

#[cfg(test)]
mod tests {
    use super::super::{NextPeak, Outage, Risk};
    use super::*;
    use crate::model::{Begins, Cron, Expiry, Hold, Pause, Peak, Status};

    const MINUTE: Duration = Duration::from_secs(60);

    /// Second 0 is on the beat of a minute, and of an hour.
    fn at(second: i64) -> Time {
        let zero = Time::from_timestamp(1_800_000_000, 0).unwrap();
        Beat::of("job", 60 * MINUTE).next_after(zero) + chrono::TimeDelta::seconds(second)
    }

    fn run(job: &Job, record: &mut JobRecord, (from, to): (i64, i64), status: Status) {
        record.epoch += 1;
        let (epoch, trigger, fingerprint) = (record.epoch, Trigger::Schedule, job.fingerprint());
        let run = LastRun { epoch, trigger, started: at(from), ended: at(to), status, fingerprint };
        record.history.note(job, run, MINUTE, false);
    }

    /// After a run from second 0 to `ended`.
    fn after(job: &Job, ended: i64, status: Status) -> JobRecord {
        let mut record = JobRecord::default();
        run(job, &mut record, (0, ended), status);
        record
    }

    fn next(job: &Job, record: &JobRecord, since: i64, now: i64) -> Option<(i64, Trigger)> {
        let due = next_due(job, record, &Outlook::starting(at(since), MINUTE), at(now))?;
        Some(((due.at - at(0)).num_seconds(), due.trigger))
    }

    fn with_peak(second: i64, lead: Duration) -> Job {
        let peak = Peak { begins: Begins::At(at(second)), lasts: 10 * MINUTE, lead: Some(lead) };
        let expiry = Expiry::After { ttl: MINUTE, jitter: MINUTE };
        Job { peaks: vec![peak], ..Job::example(Schedule::Peaks, expiry) }
    }

    #[test]
    fn downtime_costs_one_run_and_a_clock_set_back_no_long_wait() {
        let minutely = Cron::parse("* * * * *", chrono_tz::UTC).unwrap();
        for schedule in [Schedule::Every(MINUTE), Schedule::Cron(Box::new(minutely))] {
            let job = Job::example(schedule, Expiry::Never);
            let mut record = after(&job, 0, Status::Ok);
            assert!(matches!(next(&job, &record, 0, 0), Some((0..=60, Trigger::Schedule))));
            assert!(matches!(next(&job, &record, -3600, -3600), Some((-3600..=-3540, _))));
            assert!(matches!(next(&job, &record, 10_800, 10_800), Some((..=60, Trigger::Startup))));
            assert!(matches!(next(&job, &record, 0, 10_800), Some((..=60, Trigger::Schedule))));
            assert!(is_stale(&job, &record, at(121)) && !is_stale(&job, &record, at(59)));
            run(&job, &mut record, (10_800, 10_800), Status::Ok);
            let due = next_due(&job, &record, &Outlook::starting(at(0), MINUTE), at(10_800));
            assert!(
                (at(10_800)..=at(10_860)).contains(&due.unwrap().at)
                    && due.unwrap().at > at(10_800)
            );
        }
    }

    #[test]
    fn without_a_schedule_a_job_runs_before_its_keys_expire_and_earlier_if_it_is_slow() {
        let expiry = Expiry::After { ttl: 8 * MINUTE, jitter: MINUTE };
        let expiring = Job::example(Schedule::AsNeeded, expiry);
        for (took, second) in [(1, 360), (100, 280), (500, 120)] {
            let record = after(&expiring, took, Status::Ok);
            assert_eq!(next(&expiring, &record, 0, took), Some((second, Trigger::Schedule)));
        }
        let lasting = Job::example(Schedule::AsNeeded, Expiry::Never);
        assert_eq!(next(&lasting, &after(&lasting, 1, Status::Ok), 9, 9), None);
    }

    #[test]
    fn passing_failures_back_off_until_a_recovery_and_others_wait_for_a_restart() {
        let job = Job::example(Schedule::AsNeeded, Expiry::Never);
        let mut record = after(&job, 10, Status::Failed);
        assert_eq!(next(&job, &record, 0, 10), None);
        assert_eq!(next(&job, &record, 20, 20), Some((20, Trigger::Startup)));
        for (failures, second) in [(1, 11), (3, 14), (u32::MAX, 70)] {
            record.history.failures = failures;
            assert_eq!(next(&job, &record, 0, 10), Some((second, Trigger::Retry)));
        }
        for (recovered, second) in [(5, 70), (20, 20)] {
            let outlook =
                Outlook { recovered: Some(at(recovered)), ..Outlook::starting(at(0), MINUTE) };
            assert_eq!(next_due(&job, &record, &outlook, at(20)).unwrap().at, at(second));
        }
    }

    #[test]
    fn a_pause_puts_a_run_off() {
        let job = Job::example(Schedule::Every(MINUTE), Expiry::Never);
        let paused = |pause| JobRecord { pause: Some(pause), ..after(&job, 10, Status::Ok) };
        assert_eq!(next(&job, &paused(Pause::Until(at(30))), 0, 10), Some((60, Trigger::Schedule)));
        assert_eq!(next(&job, &paused(Pause::Until(at(90))), 0, 10), Some((90, Trigger::Schedule)));
        assert_eq!(next(&job, &paused(Pause::UntilResumed), 0, 10), None);
    }

    #[test]
    fn a_hold_brings_one_run_and_a_lease_none_until_it_is_abandoned() {
        let job = Job::example(Schedule::AsNeeded, Expiry::Never);
        let mut record = after(&job, 10, Status::Held);
        record.history.hold = Some(Hold::new(at(10), std::iter::empty()));
        assert_eq!(next(&job, &record, 0, 10), Some((310, Trigger::Hold)));
        record.history.hold = Some(Hold::new(at(-300), std::iter::empty()));
        assert_eq!(next(&job, &record, 0, 10), None);
        record.tenure = Tenure::Abandoned;
        assert_eq!(next(&job, &record, 0, 10), Some((10, Trigger::Retry)));
        record.tenure = Tenure::Held;
        assert_eq!(next(&job, &record, 20, 20), None);
    }

    #[test]
    fn a_wipe_is_mended_at_once_and_evictions_ever_more_rarely() {
        let job = Job::example(Schedule::AsNeeded, Expiry::Never);
        let waits = |loss| {
            let (mut record, mut now) = (after(&job, 0, Status::Ok), 0);
            [(); 11].map(|()| {
                record.lost = Some((record.epoch, loss));
                let (second, trigger) = next(&job, &record, 0, now).unwrap();
                run(&job, &mut record, (second, second), Status::Ok);
                record.history.note_refill(loss, at(second), at(second));
                assert_eq!((trigger, next(&job, &record, 0, second)), (Trigger::CacheLost, None));
                second - std::mem::replace(&mut now, second)
            })
        };
        assert_eq!(waits(Loss::Wiped), [0, 0, 0, 0, 0, 1, 2, 4, 8, 16, 32]);
        assert_eq!(waits(Loss::Evicted), [0, 10, 20, 40, 80, 160, 320, 640, 1280, 1800, 1800]);
    }

    #[test]
    fn a_run_for_a_peak_is_tried_until_the_peak_whatever_it_fails_of() {
        let job = with_peak(1000, 5 * MINUTE);
        let (mut record, mut now, mut tries) = (after(&job, 1, Status::Ok), 1, Vec::new());
        while let Some((second, Trigger::Peak)) = next(&job, &record, 0, now) {
            run(&job, &mut record, (second, second), Status::Failed);
            tries.push(second);
            now = second;
        }
        assert_eq!(tries[..9], [700, 701, 702, 704, 708, 716, 732, 764, 824]);
        assert_eq!((tries.last(), next(&job, &record, 0, now)), (Some(&999), None));
    }

    #[test]
    fn a_peak_that_has_begun_is_still_warmed_for_and_one_that_has_ended_is_not() {
        let job = with_peak(1000, MINUTE);
        let record = after(&job, 1, Status::Ok);
        assert_eq!(next(&job, &record, 1300, 1300), Some((940, Trigger::Peak)));
        assert_eq!(next(&job, &record, 1600, 1600), None);
    }

    #[test]
    fn a_peak_that_will_be_missed_shows_beforehand() {
        let job = with_peak(1000, MINUTE);
        let risk = |record: &JobRecord, running: Option<i64>, now| {
            let outlook = Outlook::starting(at(0), MINUTE);
            NextPeak::of(&job, record, &outlook, running.map(at), Outage::default(), at(now))
                .unwrap()
                .risk
        };
        let mut record = after(&job, 20, Status::Ok);
        assert_eq!([100, 979].map(|now| risk(&record, None, now)), [None, None]);
        assert_eq!(
            [None, Some(940)].map(|run| risk(&record, run, 990)),
            [Some(Risk::TooSlow), None]
        );
        assert_eq!(risk(&record, Some(940), 1000), Some(Risk::Missed));
        assert_eq!(risk(&after(&job, 61, Status::Ok), None, 100), Some(Risk::TooSlow));
        assert_eq!(risk(&after(&job, 1, Status::Failed), None, 100), Some(Risk::Failing));
        for (end, expected) in [(970, None), (990, Some(Risk::Paused))] {
            record.pause = Some(Pause::Until(at(end)));
            assert_eq!(risk(&record, None, 100), expected);
        }
        run(&job, &mut record, (940, 960), Status::Ok);
        assert_eq!(risk(&record, None, 1500), None);
    }
}
