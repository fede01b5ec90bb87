//! When a job asks to run.

use std::time::Duration;

use chrono::TimeDelta;
use xxhash_rust::xxh3::xxh3_64;

use super::{Cron, Time};

#[derive(Clone, Debug)]
pub enum Schedule {
    Every(Duration),
    Cron(Box<Cron>),
    /// Only its peaks are given. Between them its keys may expire.
    Peaks,
    /// Nothing is given: before the keys expire, or just once if they never do.
    AsNeeded,
}

/// The times of an interval job. Its name decides where in the interval they fall, so jobs are
/// spread, and each keeps its times through restarts and on every machine.
#[derive(Clone, Copy, Debug)]
pub struct Beat {
    /// Both in milliseconds.
    period: i64,
    offset: i64,
}

impl Beat {
    pub fn of(job: &str, period: Duration) -> Self {
        let period = (period.as_millis() as u64).max(1);
        Self { period: period as i64, offset: (xxh3_64(job.as_bytes()) % period) as i64 }
    }

    /// The last of its times up to `time`.
    pub fn last_up_to(self, time: Time) -> Time {
        let millis = time.timestamp_millis();
        let last = millis - (millis - self.offset).rem_euclid(self.period);
        Time::from_timestamp_millis(last).unwrap_or(time)
    }

    pub fn next_after(self, time: Time) -> Time {
        self.last_up_to(time) + TimeDelta::milliseconds(self.period)
    }

    /// When to run after a run at `time`, which may be off the beat. The wait is between half a
    /// period and a whole one, and the second run at the latest is on the beat.
    pub fn rejoin(self, time: Time) -> Time {
        let (next, period) = (self.next_after(time), TimeDelta::milliseconds(self.period));
        if next - time >= period / 2 { next } else { time + (next - time + period) / 2 }
    }
}

/// A time in which a job, or a whole source, is not read. It may lie in the past.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pause {
    Until(Time),
    UntilResumed,
}

impl Pause {
    pub fn holds_at(self, time: Time) -> bool {
        self > Self::Until(time)
    }

    pub fn end(self) -> Option<Time> {
        match self {
            Self::Until(end) => Some(end),
            Self::UntilResumed => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_job_is_back_on_its_beat_within_two_waits_of_half_to_one_period(
            name in "[a-z]{1,8}", millis in 100..100_000_000_i64, start in 0..4_000_000_000_000_i64,
        ) {
            let (beat, period) = (Beat::of(&name, Duration::from_millis(millis as u64)), TimeDelta::milliseconds(millis));
            let start = Time::from_timestamp_millis(start).unwrap();
            let first = beat.rejoin(start);
            let second = beat.rejoin(first);
            prop_assert!([first - start, second - first].iter().all(|wait| (period / 2..=period).contains(wait)));
            prop_assert_eq!((beat.last_up_to(second), beat.rejoin(second)), (second, second + period));
        }
    }

    #[test]
    fn jobs_of_one_interval_are_spread_over_it() {
        let mut tenths = [0; 10];
        for number in 0..1000 {
            let beat = Beat::of(&format!("job{number}"), Duration::from_secs(100));
            tenths[beat.next_after(Time::UNIX_EPOCH).timestamp() as usize % 100 / 10] += 1;
        }
        assert!(tenths.iter().all(|count| (70..=130).contains(count)), "{tenths:?}");
    }
}
