//! A job's coming runs: [`next_due`], over and over, as if each run succeeded.

use std::time::Duration;

use super::{Due, Outlook, next_due};
use crate::model::{Beat, Job, LastRun, Status, Time, Trigger};
use crate::state::{JobRecord, Tenure};

/// The runs from `now` on, of a job that has this `record`.
pub fn forecast(
    job: &Job,
    mut record: JobRecord,
    outlook: Outlook,
    mut now: Time,
) -> impl Iterator<Item = Due> {
    if record.tenure == Tenure::Held {
        pretend(job, &mut record, Due { at: now, trigger: Trigger::Manual }, outlook.lead);
    }
    std::iter::from_fn(move || {
        let due = next_due(job, &record, &outlook, now)?;
        now = due.at.max(now);
        pretend(job, &mut record, Due { at: now, ..due }, outlook.lead);
        Some(Due { at: now, ..due })
    })
}

/// The runs after `time`, of a job that has been on time until then.
pub fn forecast_after(job: &Job, lead: Duration, time: Time) -> impl Iterator<Item = Due> {
    let last = job.interval().map_or(time, |period| Beat::of(&job.family, period).last_up_to(time));
    let mut record = JobRecord::default();
    pretend(job, &mut record, Due { at: last, trigger: Trigger::Schedule }, lead);
    forecast(job, record, Outlook::starting(last, lead), last).skip_while(move |due| due.at <= time)
}

/// Puts a run that took no time on record.
fn pretend(job: &Job, record: &mut JobRecord, Due { at, trigger }: Due, lead: Duration) {
    (record.epoch, record.tenure) = (record.epoch + 1, Tenure::Free);
    let (epoch, fingerprint) = (record.epoch, job.fingerprint());
    let run = LastRun { epoch, trigger, started: at, ended: at, status: Status::Ok, fingerprint };
    record.history.note(job, run, lead, false);
    (record.history.hold, record.reloaded) = (None, record.outdated);
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use chrono::{Datelike, NaiveDate, TimeDelta, TimeZone, Weekday};
    use chrono_tz::Tz;

    use super::*;
    use crate::model::{Begins, Cron, Expiry, Peak, Schedule};

    const MINUTE: Duration = Duration::from_secs(60);
    const ZONES: [Tz; 7] = [
        Tz::UTC,
        Tz::Europe__Berlin,
        Tz::Europe__Dublin,
        Tz::America__Los_Angeles,
        Tz::America__Santiago,
        Tz::Australia__Lord_Howe,
        Tz::Asia__Kathmandu,
    ];

    /// When the clocks of `zone` first show `hour:minute` or later, on each day of 2027 that `fits`.
    fn daily(zone: Tz, hour: u32, minute: u32, fits: fn(Weekday) -> bool) -> Vec<Time> {
        let days = NaiveDate::from_ymd_opt(2027, 1, 2).unwrap().iter_days().take(365);
        let first = |day: NaiveDate| {
            let wanted = day.and_hms_opt(hour, minute, 0).unwrap();
            let at = |later| zone.from_local_datetime(&(wanted + TimeDelta::minutes(later)));
            (0..).find_map(|later| at(later).earliest()).unwrap().to_utc()
        };
        days.filter(|day| fits(day.weekday())).map(first).collect()
    }

    /// A daemon's runs until `end`. They take up to 20 seconds, some fail, the lead by past runs
    /// keeps changing, and now and then it restarts. Returns those that succeeded, each with the
    /// time until which its keys live.
    fn simulate(job: &Job, mut now: Time, end: Time, seed: u64) -> Vec<(Time, Option<Time>)> {
        let (mut random, mut record) = (fastrand::Rng::with_seed(seed), JobRecord::default());
        let (mut outlook, mut runs) = (Outlook::starting(now, 10 * MINUTE), Vec::new());
        while let Some(due) = next_due(job, &record, &outlook, now).filter(|due| due.at < end) {
            let started = due.at.max(now) + TimeDelta::milliseconds(random.i64(0..900));
            now = started + TimeDelta::milliseconds(random.i64(1..20_000));
            let fails = record.history.failures == 0 && random.u8(..10) == 0;
            let status = if fails { Status::Failed } else { Status::Ok };
            record.epoch += 1;
            let (epoch, trigger, fingerprint) = (record.epoch, due.trigger, job.fingerprint());
            let run = LastRun { epoch, trigger, started, ended: now, status, fingerprint };
            record.history.note(job, run, outlook.lead, fails);
            if !fails {
                runs.push((started, record.history.filled.unwrap().expires));
                outlook.lead = Duration::from_secs(random.u64(120..900));
            }
            if random.u8(..20) == 0 {
                outlook.since = (now, Trigger::Startup);
            }
        }
        runs
    }

    fn year(zone: Tz) -> (Time, Time) {
        let start = zone.with_ymd_and_hms(2027, 1, 1, 23, 0, 0).unwrap().to_utc();
        (start, zone.with_ymd_and_hms(2028, 1, 1, 23, 0, 0).unwrap().to_utc())
    }

    #[test]
    fn in_a_year_of_cron_no_run_is_lost_or_doubled() {
        for (seed, zone) in (0..).zip(ZONES) {
            let (start, end) = year(zone);
            let half_hours = (start.timestamp() + 1..end.timestamp())
                .step_by(60)
                .map(|second| Time::from_timestamp(second + 59, 0).unwrap())
                .filter(|at| {
                    chrono::Timelike::minute(&at.with_timezone(&zone)) % 30 == 0 && *at < end
                });
            let cases = [
                ("@daily", daily(zone, 0, 0, |_| true)),
                ("30 1 * * *", daily(zone, 1, 30, |_| true)),
                ("15 2 * * *", daily(zone, 2, 15, |_| true)),
                ("45 1 * * SUN", daily(zone, 1, 45, |day| day == Weekday::Sun)),
                ("*/30 * * * *", half_hours.collect()),
            ];
            for (expression, expected) in cases {
                let cron = Schedule::Cron(Box::new(Cron::parse(expression, zone).unwrap()));
                let runs = simulate(&Job::example(cron, Expiry::Never), start, end, seed);
                assert_eq!(runs.len(), 1 + expected.len(), "{expression} in {zone}");
                for ((started, _), at) in runs[1..].iter().zip(expected) {
                    assert!((at..at + MINUTE).contains(started), "{expression} in {zone}: {at}");
                }
            }
        }
    }

    #[test]
    fn in_a_year_of_peaks_each_gets_one_run_in_time_and_its_keys_outlive_it() {
        for (seed, zone) in (0..).zip(ZONES) {
            let (start, end) = year(zone);
            let peak = |expression, hours: u32, lead| Peak {
                begins: Begins::Cron(Box::new(Cron::parse(expression, zone).unwrap())),
                lasts: hours * 60 * MINUTE,
                lead,
            };
            let expiry = Expiry::After { ttl: 20 * MINUTE, jitter: MINUTE };
            // The second lies within the first.
            let peaks =
                vec![peak("30 2 * * *", 9, None), peak("0 9 * * MON-FRI", 1, Some(5 * MINUTE))];
            let job = Job { peaks, ..Job::example(Schedule::Peaks, expiry) };
            let nightly = daily(zone, 2, 30, |_| true).into_iter().map(|at| (at, 9));
            let workdays = daily(zone, 9, 0, |day| day.num_days_from_monday() < 5);
            let expected: BTreeSet<_> =
                nightly.chain(workdays.into_iter().map(|at| (at, 1))).collect();

            let runs = simulate(&job, start, end, seed);
            assert_eq!(runs.len(), 1 + expected.len(), "{zone}");
            for ((started, expires), (begins, hours)) in runs[1..].iter().zip(expected) {
                assert!(
                    (begins - 15 * MINUTE..begins - MINUTE).contains(started),
                    "{zone}: {begins}"
                );
                assert!(*expires >= Some(begins + TimeDelta::hours(hours)), "{zone}: {begins}");
            }
        }
    }

    #[test]
    fn in_a_year_of_an_interval_with_peaks_the_keys_never_expire_and_no_run_is_lost_or_doubled() {
        let (zone, hour) = (Tz::Europe__Berlin, 60 * MINUTE);
        let (start, end) = year(zone);
        let begins = Begins::Cron(Box::new(Cron::parse("30 2 * * *", zone).unwrap()));
        let job = Job {
            peaks: vec![Peak { begins, lasts: 3 * hour, lead: None }],
            ..Job::example(
                Schedule::Every(hour),
                Expiry::After { ttl: hour + MINUTE, jitter: MINUTE },
            )
        };
        let runs = simulate(&job, start, end, 1);
        assert!(runs.windows(2).all(|pair| Some(pair[1].0) < pair[0].1));
        assert!(runs.windows(2).all(|pair| pair[1].0 < pair[0].0 + hour + MINUTE));
        // The first run, and one that a restart takes off the beat, are followed by a half step.
        assert!((365 * 25 - 5..365 * 25 + 5).contains(&runs.len()), "{}", runs.len());
        for begins in daily(zone, 2, 30, |_| true) {
            let (_, expires) = runs[runs.partition_point(|(at, _)| *at < begins) - 1];
            assert!(expires >= Some(begins + 3 * hour), "{begins}");
        }
    }
}
