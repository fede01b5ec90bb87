//! Whether a removal goes ahead or waits (promise 2).
//!
//! A table that is being reloaded, or a query with a mistake, looks just like rows that are gone.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{History, Time};

/// A job's `hold`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HoldFor {
    Time(Duration),
    /// Until someone forces a run.
    Manual,
}

/// A mass removal that waits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    pub since: Time,
    /// In hex, a sample of the keys that the source still called for at that time.
    witnesses: Vec<String>,
}

impl Hold {
    pub fn new<'a>(since: Time, witnesses: impl Iterator<Item = &'a [u8]>) -> Self {
        Self { since, witnesses: witnesses.map(hex::encode).collect() }
    }

    /// From when on a run that agrees may remove the keys.
    pub fn ends(&self, hold: HoldFor) -> Option<Time> {
        match hold {
            HoldFor::Time(wait) => Some(self.since + wait),
            HoldFor::Manual => None,
        }
    }
}

/// What a complete read of the source found.
#[derive(Clone, Copy, Debug)]
pub struct Removal {
    /// Keys in the ledger before the run.
    pub had: u64,
    /// Those of them that the source no longer calls for.
    pub gone: u64,
    /// When the run began.
    pub started: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Proceed,
    BeginWaiting,
    KeepWaiting,
}

impl Removal {
    /// `is_kept` tells the keys that the source calls for.
    pub fn verdict(
        self,
        wait: HoldFor,
        history: &History,
        is_kept: impl Fn(&[u8]) -> bool,
    ) -> Verdict {
        // Held and failed runs add keys. Counting those would let a second run slip under half.
        let had = history.settled.as_ref().map_or(self.had, |settled| settled.keys.min(self.had));
        if self.gone * 2 <= had {
            return Verdict::Proceed;
        }
        // Losing over half of what was left is a new mass removal, not an agreement.
        let agrees = |hold: &&Hold| {
            let kept =
                hold.witnesses.iter().filter(|key| hex::decode(key).is_ok_and(|key| is_kept(&key)));
            kept.count() * 2 >= hold.witnesses.len()
        };
        match history.hold.as_ref().filter(agrees) {
            None => Verdict::BeginWaiting,
            Some(hold) if hold.ends(wait).is_some_and(|end| end <= self.started) => {
                Verdict::Proceed
            }
            Some(_) => Verdict::KeepWaiting,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    #[test]
    fn a_mass_removal_waits_for_a_later_run_that_agrees() {
        let at = |minute: i64| Time::from_timestamp(minute * 60, 0).unwrap();
        let wait = HoldFor::Time(Duration::from_secs(5 * 60));
        let run = |minute, kept: Range<u8>, wait, hold: Option<&Hold>| {
            let removal = Removal { had: 100, gone: 100 - kept.len() as u64, started: at(minute) };
            removal.verdict(wait, &History { hold: hold.cloned(), ..History::default() }, |key| {
                kept.contains(&key[0])
            })
        };
        assert_eq!(run(0, 0..50, wait, None), Verdict::Proceed);
        assert_eq!(run(0, 0..40, wait, None), Verdict::BeginWaiting);
        let hold = Hold::new(at(1), Vec::from_iter(0..40).chunks(1));
        assert_eq!(run(5, 0..40, wait, Some(&hold)), Verdict::KeepWaiting);
        assert_eq!(run(6, 0..35, wait, Some(&hold)), Verdict::Proceed);
        assert_eq!(run(2, 0..100, wait, Some(&hold)), Verdict::Proceed, "the rows came back");
        assert_eq!(run(6, 0..0, wait, Some(&hold)), Verdict::BeginWaiting, "the rest went too");
        assert_eq!(
            run(6, 70..100, wait, Some(&hold)),
            Verdict::BeginWaiting,
            "other rows are left"
        );
        assert_eq!(run(9999, 0..40, HoldFor::Manual, Some(&hold)), Verdict::KeepWaiting);
    }
}
