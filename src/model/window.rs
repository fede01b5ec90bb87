//! Which rows a cursor's next poll asks for, and which of them are news.
//!
//! A row gets its cursor value before it is committed, by at most `overlap`. So whatever one poll
//! has not seen has at least the highest value that was seen `overlap` before that poll. That
//! value is *settled*, and polls ask for every row from it on. Rows come again and again, and a
//! hash of each tells the news from the rest.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use chrono::{DateTime, Days, NaiveDate, NaiveDateTime, TimeDelta};
use hashbrown::HashMap;
use serde::{Deserialize, Serialize};

use super::Time;

/// The coarsest clock for which a higher value is sure to come with a later change.
const TICK: Duration = Duration::from_secs(1);
/// With more rows than this, as after a bulk load, the whole window is read only now and then.
const CROWD: u64 = 10_000;
/// It then takes one part in this many of the time.
const THRIFT: u32 = 50;

/// A value of a cursor column, as the database prints it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mark {
    Number(String),
    Text(String),
}

impl Mark {
    /// Whether it is a time that has not come in any zone that it could be in. One such row would
    /// otherwise hide every change until then.
    pub fn is_ahead_of(&self, now: Time) -> bool {
        let Self::Text(text) = self else { return false };
        let instant = DateTime::parse_from_str(&text.replacen('T', " ", 1), "%F %T%.f%#z");
        match (instant, self.time()) {
            (Ok(instant), _) => instant > now + TICK,
            (_, Some((local, _))) => local.and_utc() > now + TimeDelta::hours(14),
            _ => {
                text == "infinity"
                    || text
                        .parse()
                        .is_ok_and(|date: NaiveDate| date > now.date_naive() + Days::new(1))
            }
        }
    }

    /// A time that is at least `overlap` earlier, and any other value as it is.
    fn before(&self, overlap: Duration) -> Self {
        self.time().map_or_else(
            || self.clone(),
            |(time, form)| Self::Text((time - overlap - TICK).format(form).to_string()),
        )
    }

    /// Its whole seconds, and the form that they have. SQLite compares them as text.
    fn time(&self) -> Option<(NaiveDateTime, &'static str)> {
        let Self::Text(text) = self else { return None };
        ["%F %T", "%FT%T"].into_iter().find_map(|form| {
            NaiveDateTime::parse_and_remainder(text, form).ok().map(|(time, _)| (time, form))
        })
    }
}

/// The rows that a poll asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Bound {
    All,
    From(Mark),
    Above(Mark),
}

pub struct Window {
    overlap: Duration,
    /// What was settled at the last poll of the whole window.
    position: Option<Mark>,
    settled: Option<Mark>,
    /// The highest values of later polls, each with when it had been seen.
    rising: VecDeque<(Instant, Mark)>,
    /// The hashes of the rows that were seen, and of those that the poll under way has met. With a
    /// time, the row is news once more from then on.
    seen: HashMap<u64, Option<Instant>>,
    met: HashMap<u64, Option<Instant>>,
    crowded_until: Option<Instant>,
}

impl Window {
    pub fn new(position: Option<Mark>, overlap: Duration) -> Self {
        let (rising, seen, met) = Default::default();
        Self {
            overlap,
            settled: position.clone(),
            position,
            rising,
            seen,
            met,
            crowded_until: None,
        }
    }

    /// Where to go on from after a restart.
    pub fn position(&self) -> Option<&Mark> {
        self.position.as_ref()
    }

    /// Begins a poll.
    pub fn bound(&mut self, now: Instant) -> Bound {
        self.met.clear();
        match (&self.position, &self.settled) {
            (_, Some(settled)) if self.crowded_until.is_some_and(|until| now < until) => {
                Bound::Above(settled.clone())
            }
            (Some(position), _) => Bound::From(position.before(self.overlap)),
            (None, _) => Bound::All,
        }
    }

    /// Whether the row with this `hash` is news to the poll that `began` then. Within one tick of a
    /// cursor that `is_coarse`, a row can change and change back, so it is news twice.
    pub fn is_news(&mut self, hash: u64, is_coarse: bool, began: Instant) -> bool {
        let (is_news, again) = match self.seen.get(&hash) {
            None => (true, is_coarse.then(|| began + TICK)),
            Some(Some(again)) if *again <= began => (true, None),
            Some(again) => (false, *again),
        };
        self.met.insert(hash, again);
        is_news
    }

    /// Ends the poll for `bound`, once its news is on record. `top` is its highest value.
    pub fn close(&mut self, bound: &Bound, top: Option<Mark>, began: Instant, ended: Instant) {
        self.rising.extend(top.map(|top| (ended, top)));
        while let Some((_, top)) =
            self.rising.pop_front_if(|(seen, _)| *seen + self.overlap + TICK <= began)
        {
            self.settled = Some(top);
        }
        let met = std::mem::take(&mut self.met);
        if matches!(bound, Bound::Above(_)) {
            return self.seen.extend(met);
        }
        self.crowded_until = (met.len() as u64 > CROWD).then(|| ended + (ended - began) * THRIFT);
        (self.position, self.seen) = (self.settled.clone(), met);
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_a_time_is_looked_back_from_or_can_be_ahead() {
        let text = |text: &str| Mark::Text(text.into());
        let before = |mark: Mark| mark.before(Duration::from_secs(10));
        assert_eq!(before(text("2027-01-01 00:00:05.9+00")), text("2026-12-31 23:59:54"));
        assert_eq!(before(text("2027-01-01T00:01:00Z")), text("2027-01-01T00:00:49"));
        assert_eq!(before(Mark::Number("70".into())), Mark::Number("70".into()));
        let now = "2027-01-01T00:00:00Z".parse().unwrap();
        let ahead = ["2027-01-01 00:01:00+00", "2027-01-01 15:00:00", "infinity"];
        let not_ahead = ["2027-01-01T09:00:00+09:00", "2027-01-01 09:00:00.5", "z"];
        assert!(ahead.iter().all(|time| text(time).is_ahead_of(now)));
        assert!(!not_ahead.iter().any(|time| text(time).is_ahead_of(now)));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        /// Each row has the second in which it was written, and is committed up to 3 s later.
        #[test]
        fn no_late_or_equal_row_is_lost_through_restarts(
            rows in vec((0..30_000_u64, 0..=3000_u64), 1..60),
            polls in vec((1..2500_u64, 0..6_u8), 40),
        ) {
            let (start, overlap) = (Instant::now(), Duration::from_secs(3));
            let (mut window, mut now) = (Window::new(None, overlap), 0);
            let mut found = vec![false; rows.len()];
            for (wait, luck) in polls.into_iter().chain([(40_000, 1)]) {
                now += wait;
                let at = start + Duration::from_millis(now);
                match luck {
                    0 => window = Window::new(window.position().cloned(), overlap),
                    1 => window.crowded_until = None,
                    _ => window.crowded_until = Some(at + TICK),
                }
                let (bound, mut top) = (window.bound(at), None);
                for (index, (written, late)) in rows.iter().enumerate() {
                    let is_asked = match &bound {
                        Bound::From(Mark::Number(from)) => written / 1000 >= from.parse().unwrap(),
                        Bound::Above(Mark::Number(above)) => written / 1000 > above.parse().unwrap(),
                        _ => true,
                    };
                    if is_asked && written + late <= now {
                        found[index] |= window.is_news(index as u64, true, at);
                        top = top.max(Some(written / 1000));
                    }
                }
                window.close(&bound, top.map(|top| Mark::Number(top.to_string())), at, at);
            }
            prop_assert!(!found.contains(&false));
        }
    }
}
