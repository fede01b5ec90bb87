//! The circuit breaker: a database that keeps failing is left alone, and then tried by one query.

use std::sync::Arc;
use std::time::Duration;

use crate::model::{Error, Result, Retry, Time};

/// Queries in a row that must fail for a passing reason.
const THRESHOLD: u32 = 5;
/// The rest doubles from one second, each time that the trial fails.
const LONGEST_REST: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Breaker {
    /// For the log.
    source: Arc<str>,
    failures: u32,
    pub open: Option<Open>,
    /// When a query last succeeded after one had failed.
    pub recovered: Option<Time>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Open {
    /// From when on one query is let through.
    pub trial: Time,
    rest: Duration,
    pub cause: String,
}

impl Open {
    pub fn rests_at(&self, now: Time) -> bool {
        // A clock that was set back must not lengthen the rest.
        now < self.trial && self.trial <= now + self.rest
    }
}

impl Breaker {
    pub(super) fn of(source: &str) -> Self {
        Self { source: source.into(), ..Self::default() }
    }

    /// Fails if no query may begin now.
    pub(super) fn admit(&mut self, now: Time) -> Result<()> {
        match &mut self.open {
            Some(open) if open.rests_at(now) => {
                let message = format!("its circuit breaker is open, after: {}", open.cause);
                Err(Error::passing(message).help("the daemon tries it again within 30s"))
            }
            // This is the trial. Another follows if it hangs.
            Some(open) => {
                open.rest = (2 * open.rest).min(LONGEST_REST);
                open.trial = now + open.rest;
                Ok(())
            }
            None => Ok(()),
        }
    }

    /// Notes how a query went. One that the database refuses for good shows that it is up.
    pub(super) fn note(&mut self, error: Option<&Error>, now: Time) {
        let Some(error) = error.filter(|error| error.retry == Retry::Passing) else {
            self.note_rows(now);
            self.recovered =
                if std::mem::take(&mut self.failures) > 0 { Some(now) } else { self.recovered };
            return;
        };
        self.failures = self.failures.saturating_add(1);
        if self.failures >= THRESHOLD {
            if self.open.is_none() {
                let source = &*self.source;
                tracing::warn!(
                    source,
                    "the circuit breaker of source `{source}` has opened: {error}"
                );
            }
            let rest = self.open.as_ref().map_or(Duration::from_secs(1), |open| open.rest);
            self.open = Some(Open { trial: now + rest, rest, cause: error.message.clone() });
        }
    }

    /// Notes that a query delivers. That closes the breaker, but the failures count until one ends well.
    pub(super) fn note_rows(&mut self, now: Time) {
        if self.open.take().is_some() {
            self.recovered = Some(now);
            tracing::info!(
                source = &*self.source,
                "the circuit breaker of source `{}` has closed",
                self.source
            );
        }
    }

    /// Lets the next query through, for someone who asks for a run.
    pub(super) fn allow_trial(&mut self, now: Time) {
        if let Some(open) = &mut self.open {
            open.trial = now;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_opens_after_five_failures_and_lets_one_trial_through_ever_more_rarely() {
        let at = |second| Time::from_timestamp(second, 0).unwrap();
        let (mut breaker, down) = (Breaker::default(), Error::passing("down"));
        let mut tried = Vec::new();
        for second in (0..100).flat_map(|second| [second; 3]) {
            if breaker.admit(at(second)).is_ok() {
                breaker.note(Some(&down), at(second));
                tried.push(second);
            }
        }
        assert_eq!(tried, [0, 0, 0, 1, 1, 2, 4, 8, 16, 32, 62, 92]);
        assert!(breaker.clone().admit(at(-3600)).is_ok(), "the clock was set back");

        assert!(breaker.admit(at(122)).is_ok() && breaker.admit(at(122)).is_err());
        breaker.note(Some(&Error::permanent("bad SQL")), at(123));
        assert_eq!(breaker, Breaker { recovered: Some(at(123)), ..Breaker::default() });
    }
}
