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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    pub since: Time,
    /// How many keys the source still called for at that time.
    pub kept: u64,
}

impl Hold {
    /// From when on a run that agrees may remove the keys.
    pub fn ends(self, hold: HoldFor) -> Option<Time> {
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
    /// Keys that the source calls for, old and new.
    pub kept: u64,
    /// When the run began.
    pub started: Time,
}

impl Removal {
    /// The hold that this removal is under, or `None` if it may go ahead.
    pub fn hold(self, wait: HoldFor, history: &History, now: Time) -> Option<Hold> {
        // Held and failed runs add keys. Counting those would let a second run slip under half.
        let had = history.settled.as_ref().map_or(self.had, |settled| settled.keys.min(self.had));
        if self.gone * 2 <= had {
            return None;
        }
        match history.hold {
            // Losing over half of what was left is a new mass removal, not an agreement.
            Some(hold) if self.kept * 2 >= hold.kept => {
                hold.ends(wait).is_none_or(|end| self.started < end).then_some(hold)
            }
            _ => Some(Hold { since: now, kept: self.kept }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mass_removal_waits_for_a_later_run_that_agrees() {
        let at = |minute: i64| Time::from_timestamp(minute * 60, 0).unwrap();
        let wait = HoldFor::Time(Duration::from_secs(5 * 60));
        let run = |minute, kept: u64, wait, hold| {
            let removal = Removal { had: 100, gone: 100 - kept, kept, started: at(minute) };
            removal.hold(wait, &History { hold, ..History::default() }, at(minute + 1))
        };
        assert_eq!(run(0, 50, wait, None), None);
        let hold = run(0, 40, wait, None);
        assert_eq!(hold, Some(Hold { since: at(1), kept: 40 }));
        assert_eq!(run(5, 40, wait, hold), hold, "it began before the hold ended");
        assert_eq!(run(6, 35, wait, hold), None);
        assert_eq!(run(2, 100, wait, hold), None, "the rows came back");
        assert_eq!(
            run(6, 0, wait, hold),
            Some(Hold { since: at(7), kept: 0 }),
            "it is another loss"
        );
        assert_eq!(run(9999, 40, HoldFor::Manual, hold), hold);
    }
}
