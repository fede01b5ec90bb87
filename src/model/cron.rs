//! Cron expressions.
//!
//! Across a change of the clocks they follow Vixie cron: a fixed time in the gap fires just after
//! it, and once in the repeated hour; a time with a wildcard fires by the clock as it runs.

use std::hash::{Hash, Hasher};
use std::time::Duration;

use chrono::{DateTime, Offset, TimeDelta, TimeZone, Timelike};
use chrono_tz::Tz;
use croner::parser::{CronParser, FixedTimeRule, Year};

use super::{Error, Result, Time};

/// A cron expression in a time zone.
#[derive(Clone, Debug)]
pub struct Cron {
    pattern: croner::Cron,
    zone: Tz,
}

impl PartialEq for Cron {
    fn eq(&self, other: &Self) -> bool {
        (self.pattern.as_str(), self.zone) == (other.pattern.as_str(), other.zone)
    }
}

impl Eq for Cron {}

impl Hash for Cron {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.pattern.as_str().hash(state);
    }
}

impl Cron {
    pub fn parse(expression: &str, zone: Tz) -> Result<Self> {
        let parser = CronParser::builder()
            .year(Year::Disallowed)
            .sloppy_ranges(true)
            .fixed_time_rule(FixedTimeRule::NoWildcard)
            .build();
        // Sunday is both 0 and 7, but the parser lets only the former begin a range.
        let (rest, weekdays) =
            expression.trim().rsplit_once(char::is_whitespace).unwrap_or((expression, ""));
        let weekdays = weekdays.split(',').map(|range| match range.strip_prefix("7-") {
            Some(end) if !end.starts_with('7') && !end.eq_ignore_ascii_case("sun") => {
                format!("0-{end}")
            }
            _ => range.to_owned(),
        });
        match parser.parse(format!("{rest} {}", Vec::from_iter(weekdays).join(",")).trim()) {
            Ok(pattern) => Ok(Self { pattern, zone }),
            Err(error) => Err(Error::permanent(format!("is not a cron expression: {error}")).help(
                "write five fields, as in \"30 8 * * MON-FRI\", or six with seconds first; \
                     a range may not wrap around, so 22-2 is 22-23,0-2",
            )),
        }
    }

    /// The first firing after `time`, if there is one.
    pub fn next_after(&self, time: Time) -> Option<Time> {
        let time = time.with_nanosecond(0)?.with_timezone(&self.zone);
        self.pattern.find_next_occurrence(&time, false).ok().map(|next| next.to_utc())
    }

    /// The longest wait between two firings from `now` on, or `None` if it never fires.
    ///
    /// Every minute that fires does so at the same seconds, and likewise for hours and days. So
    /// it is enough to look within one minute, one hour and one day, between the days of a
    /// calendar's cycle, and at the clock changes.
    pub fn longest_gap(&self, now: Time) -> Option<Duration> {
        const MINUTE: u32 = 60;
        const HOUR: u32 = 60 * MINUTE;
        const DAY: u32 = 24 * HOUR;
        let first = self.next_after(self.end_of(DAY, self.next_after(now)?))?;
        let days = if self.follows_the_week() { 8 } else { 4 * 366 };
        let walks = [
            (1, self.end_of(MINUTE, first)),
            (MINUTE, self.end_of(HOUR, first)),
            (HOUR, self.end_of(DAY, first)),
            (DAY, first + TimeDelta::days(days)),
        ];
        let mut longest = TimeDelta::zero();
        for (unit, until) in walks {
            let mut firing = first;
            while firing <= until {
                let (last, next) = self.around(self.end_of(unit, firing))?;
                longest = longest.max(next - last);
                firing = next;
            }
        }
        for change in clock_changes(self.zone, now) {
            for hours in [-1, 0, 1] {
                let (last, next) = self.around(change + TimeDelta::hours(hours))?;
                longest = longest.max(next - last);
            }
        }
        longest.to_std().ok()
    }

    pub fn last_up_to(&self, time: Time) -> Option<Time> {
        let time = time.with_nanosecond(0)?.with_timezone(&self.zone);
        self.pattern.find_previous_occurrence(&time, true).ok().map(|last| last.to_utc())
    }

    /// The last firing up to `time`, and the first after it.
    fn around(&self, time: Time) -> Option<(Time, Time)> {
        Some((self.last_up_to(time)?, self.next_after(time)?))
    }

    /// The last second of the local minute, hour or day that `time` is in; `unit` is its length.
    fn end_of(&self, unit: u32, time: Time) -> Time {
        let into = time.with_timezone(&self.zone).num_seconds_from_midnight() % unit;
        time + TimeDelta::seconds(i64::from(unit - 1 - into))
    }

    /// Whether the days that fire are the same in every week.
    fn follows_the_week(&self) -> bool {
        let fields: Vec<_> = self.pattern.as_str().split_whitespace().collect();
        matches!(fields[..], [.., "*" | "?", "*", weekday] if !weekday.contains(['#', 'L', 'l']))
    }
}

/// The last second before each change of `zone`'s offset in the year after `now`.
fn clock_changes(zone: Tz, now: Time) -> impl Iterator<Item = Time> {
    const FORTNIGHT: i64 = 14 * 86_400;
    let at = |second| DateTime::from_timestamp(second, 0).unwrap_or_default();
    let offset = move |second| zone.offset_from_utc_datetime(&at(second).naive_utc()).fix();
    (0..27).filter_map(move |fortnight| {
        let mut before = now.timestamp() + fortnight * FORTNIGHT;
        let mut after = before + FORTNIGHT;
        if offset(before) == offset(after) {
            return None;
        }
        while after - before > 1 {
            let middle = before.midpoint(after);
            if offset(middle) == offset(before) { before = middle } else { after = middle }
        }
        Some(at(before))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 48, ..crate::seeded() })]

        #[test]
        fn the_longest_gap_is_the_one_that_listing_the_firings_finds(
            time in select(&["0 30 2", "0 0 0", "5,50 0 9-10", "0 10,20 1,23", "0 0 */5"]),
            days in select(&["* * *", "* * MON-FRI", "1,15 * *", "31 * *", "* 1-3 SUN", "L * *"]),
            zone in select(&[Tz::UTC, Tz::Europe__Berlin, Tz::Asia__Kathmandu]),
            now in 1_800_000_000..1_830_000_000_i64,
        ) {
            let cron = Cron::parse(&format!("{time} {days}"), zone).unwrap();
            let now = Time::from_timestamp(now, 0).unwrap();
            let firings = std::iter::successors(cron.next_after(now), |last| cron.next_after(*last));
            let firings: Vec<_> = firings.take_while(|at| *at < now + TimeDelta::days(5 * 366)).collect();
            let listed = firings.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap();
            prop_assert_eq!(cron.longest_gap(now), listed.to_std().ok());
        }
    }

    #[test]
    fn the_gaps_of_frequent_schedules() {
        for (expression, seconds) in
            [("* * * * * *", 1), ("0,10 * * * * *", 50), ("*/7 * * * *", 420), ("@hourly", 3600)]
        {
            let now = Time::from_timestamp(1_800_000_000, 0).unwrap();
            let gap = Cron::parse(expression, Tz::Europe__Berlin).unwrap().longest_gap(now);
            assert_eq!(gap, Some(Duration::from_secs(seconds)), "{expression}");
        }
    }
}
