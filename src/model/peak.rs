//! Peaks: the times when traffic arrives, which a job's keys are to be ready for and to outlive.

use std::time::Duration;

use super::{Cron, Time};

#[derive(Clone, Debug)]
pub struct Peak {
    pub begins: Begins,
    pub lasts: Duration,
    /// How long before it the job runs. Without it, past runs decide.
    pub lead: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Begins {
    At(Time),
    Cron(Box<Cron>),
}

/// One coming of a peak.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Occasion {
    /// When the job is to run for it.
    pub warms: Time,
    pub begins: Time,
    pub ends: Time,
}

impl Peak {
    /// The first occasion that begins after `time`. `usual` is the lead by past runs.
    pub fn first_after(&self, time: Time, usual: Duration) -> Option<Occasion> {
        let begins = match &self.begins {
            Begins::At(at) => Some(*at).filter(|at| *at > time)?,
            Begins::Cron(cron) => cron.next_after(time)?,
        };
        Some(Occasion { warms: begins - self.lead(usual), begins, ends: begins + self.lasts })
    }

    /// The end of the last occasion that is being warmed for, or is under way, at `now`.
    pub fn end_to_outlive(&self, now: Time, usual: Duration) -> Option<Time> {
        let horizon = now + self.lead(usual);
        let begins = match &self.begins {
            Begins::At(at) => Some(*at).filter(|at| *at <= horizon)?,
            Begins::Cron(cron) => cron.last_up_to(horizon)?,
        };
        Some(begins + self.lasts).filter(|ends| *ends > now)
    }

    pub fn lead(&self, usual: Duration) -> Duration {
        self.lead.unwrap_or(usual)
    }
}
