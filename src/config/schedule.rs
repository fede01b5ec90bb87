//! A job's `every`, `cron`, `timezone` and `peaks`.

use std::collections::HashMap;
use std::time::Duration;

use chrono::{DateTime, NaiveDateTime, TimeZone};
use chrono_tz::{TZ_VARIANTS, Tz};
use humantime::format_duration;

use super::section::{Section, Value, text};
use super::{Level, duration};
use crate::model::{Begins, Cron, Error, Expiry, Peak, Result, Schedule, Time, closest};

pub(super) struct Reader {
    now: Time,
    /// The longest gap of each expression. That is dear to find, and many jobs share a few.
    gaps: HashMap<(String, Tz), Option<Duration>>,
}

impl Reader {
    pub fn new(now: Time) -> Self {
        Self { now, gaps: HashMap::new() }
    }

    pub fn read(
        &mut self,
        section: &mut Section,
        expiry: Option<Expiry>,
    ) -> (Schedule, Vec<Peak>, Tz) {
        let every = section.optional("every", duration::positive);
        let zone = section.optional("timezone", timezone).unwrap_or(Tz::UTC);
        let cron = section.optional("cron", |value| Ok((self.cron(value, zone)?, text(value)?)));
        if section.has("every") && section.has("cron") {
            section.error("cron", Error::permanent("and `every` are both set").help("keep one"));
        }
        let form = "[{ cron = \"0 9 * * MON-FRI\", lasts = \"2h\" }]";
        let peaks = section.list("peaks", form, |peak| self.peak(peak, zone));
        let ttl = expiry.and_then(Expiry::shortest);
        let (schedule, gap) = match (every, cron) {
            (Some(every), _) => (Schedule::Every(every), Some(every)),
            (_, Some((cron, expression))) => {
                let gap = ttl.and_then(|_| {
                    let known = self.gaps.entry((expression.to_owned(), zone));
                    *known.or_insert_with(|| cron.longest_gap(self.now))
                });
                (Schedule::Cron(Box::new(cron)), gap)
            }
            _ if peaks.is_empty() => (Schedule::AsNeeded, None),
            _ => (Schedule::Peaks, None),
        };
        if let Some((ttl, gap)) = ttl.zip(gap).filter(|(ttl, gap)| ttl <= gap) {
            report_gap(section, ttl, gap);
        }
        (schedule, peaks, zone)
    }

    fn peak(&self, section: &mut Section, zone: Tz) -> Option<Peak> {
        let cron = section.optional("cron", |value| self.cron(value, zone));
        let at = section.optional("at", |value| match value.as_datetime() {
            Some(bare) => parse_time(&bare.to_string(), zone),
            None => parse_time(text(value)?, zone),
        });
        match (section.has("cron"), section.has("at")) {
            (true, true) => {
                section.error("at", Error::permanent("and `cron` are both set").help("keep one"));
            }
            (false, false) => {
                let help = "add cron = \"0 9 * * *\", or at = \"2027-11-11T00:00:00+08:00\"";
                section.error("cron", Error::permanent("or `at` is missing").help(help));
            }
            _ => {}
        }
        let lasts = section.required("lasts", "\"2h\"", duration::positive);
        let lead = section.optional("lead", duration::any);
        let begins = cron.map(|cron| Begins::Cron(Box::new(cron))).or(at.map(Begins::At));
        Some(Peak { begins: begins?, lasts: lasts?, lead })
    }

    fn cron(&self, value: &Value, zone: Tz) -> Result<Cron> {
        let cron = Cron::parse(text(value)?, zone)?;
        let never = || Error::permanent("never fires").help("check its day and month");
        cron.next_after(self.now).map(|_| cron).ok_or_else(never)
    }
}

fn report_gap(section: &Section, ttl: Duration, gap: Duration) {
    let (level, comparison, outcome) = if ttl < gap {
        (Level::Error, "shorter than", "would")
    } else {
        (Level::Warning, "no longer than", "may")
    };
    let message = format!(
        "`ttl` ({}) is {comparison} the longest gap between runs ({}), \
         so keys {outcome} expire before they are refreshed",
        format_duration(ttl),
        format_duration(gap),
    );
    let help = "lengthen `ttl`, run more often, or leave the schedule out for preheat to choose";
    section.report(level, "ttl", Error::permanent(message).help(help));
}

/// A time as in RFC 3339, whose seconds, offset or whole time of day may be left out. Without an
/// offset it is in `zone`. Its errors are worded to follow a setting's name.
pub fn parse_time(text: &str, zone: Tz) -> Result<Time> {
    let text = text.trim().to_uppercase().replacen(' ', "T", 1);
    let forms = ["%FT%T%.f", "%FT%R"];
    let exact =
        forms.iter().find_map(|form| DateTime::parse_from_str(&text, &format!("{form}%#z")).ok());
    let local = || {
        let whole = if text.contains('T') { text.clone() } else { format!("{text}T00:00") };
        forms.iter().find_map(|form| NaiveDateTime::parse_from_str(&whole, form).ok())
    };
    let time = match (exact, local()) {
        (Some(exact), _) => exact.to_utc(),
        (_, Some(local)) => {
            let unclear = || {
                Error::permanent(format!("falls into a change of the clocks in {zone}"))
                    .help("add its offset, as in +02:00")
            };
            zone.from_local_datetime(&local).single().ok_or_else(unclear)?.to_utc()
        }
        _ => Time::MIN_UTC,
    };
    // Far years would overflow the sums, and `27-11-11` is not meant to be the year 27.
    Some(time).filter(|time| (1970..=9999).contains(&chrono::Datelike::year(time))).ok_or_else(
        || Error::permanent("is not a time").help("write it as in \"2027-11-11T09:00:00+08:00\""),
    )
}

fn timezone(value: &Value) -> Result<Tz> {
    let typed = text(value)?.trim();
    TZ_VARIANTS.into_iter().find(|zone| zone.name().eq_ignore_ascii_case(typed)).ok_or_else(|| {
        let help = match closest(typed, TZ_VARIANTS.iter().map(|zone| zone.name())) {
            Some(zone) => format!("did you mean `{zone}`?"),
            None => "write an IANA name, as in \"Europe/Berlin\"".into(),
        };
        Error::permanent(format!("is `{typed}`, which is no time zone")).help(help)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_may_be_typed_in_several_ways_but_not_be_unclear() {
        let parse = |text| parse_time(text, Tz::Europe__Berlin).map(|time| time.to_rfc3339());
        let same = [
            "2027-11-11T07:00:00+08:00",
            "2027-11-10t23:00:00.000z",
            "2027-11-10 23:00Z",
            "2027-11-11 00:00:00 +01:00",
            "2027-11-11T00:00",
            " 2027-11-11 ",
        ];
        for text in same {
            assert_eq!(parse(text).as_deref(), Ok("2027-11-10T23:00:00+00:00"), "{text}");
        }
        for text in ["2027-03-28 02:30", "2027-10-31 02:30", "27-11-11", "11/11/2027", "09:00", ""]
        {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
