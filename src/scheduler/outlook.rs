//! All that bears on when a job runs, beside its settings and its own record.

use std::collections::HashMap;
use std::time::Duration;

use crate::config::Catalog;
use crate::model::{Begins, Filled, Job, Pause, Time, Trigger};
use crate::state::JobRecord;

/// What a job that has never run is thought to take.
const UNKNOWN: Duration = Duration::from_secs(10);
/// Added to every lead by past runs: time for a few retries.
const MARGIN: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outlook {
    /// When the daemon read its configuration, and whether that was at `Startup` or a `Reload`.
    pub since: (Time, Trigger),
    /// For peaks that have none of their own.
    pub lead: Duration,
    /// How long its source takes for all jobs that have one of its peaks.
    pub queue: Duration,
    pub source_pause: Option<Pause>,
    /// When its source or its cache last came back.
    pub recovered: Option<Time>,
}

impl Outlook {
    /// For a daemon that starts `now`, and finds nothing amiss.
    pub fn starting(now: Time, lead: Duration) -> Self {
        Self {
            since: (now, Trigger::Startup),
            lead,
            queue: Duration::ZERO,
            source_pause: None,
            recovered: None,
        }
    }

    /// The job's own pause or its source's, whichever ends later.
    pub fn pause(&self, record: &JobRecord) -> Option<Pause> {
        record.pause.max(self.source_pause)
    }

    pub fn is_paused(&self, record: &JobRecord, now: Time) -> bool {
        self.pause(record).is_some_and(|pause| pause.holds_at(now))
    }
}

/// How early jobs start for a peak that has no `lead`.
pub struct Leads<'a> {
    catalog: &'a Catalog,
    /// For each source, the time that all of its jobs take one after the other.
    totals: HashMap<&'a str, Duration>,
    /// The same for the jobs that have run and share a peak.
    crowds: HashMap<(&'a str, &'a Begins), Duration>,
}

impl<'a> Leads<'a> {
    pub fn new(catalog: &'a Catalog, filled: impl Fn(&Job) -> Option<Filled>) -> Self {
        let (mut totals, mut crowds) = (HashMap::new(), HashMap::new());
        for (job, filled) in catalog.jobs.iter().map(|job| (job, filled(job))) {
            *totals.entry(&*job.source).or_default() += takes(filled);
            for (peak, filled) in job.peaks.iter().filter_map(|peak| Some((peak, filled?))) {
                *crowds.entry((&*job.source, &peak.begins)).or_default() += filled.takes;
            }
        }
        Self { catalog, totals, crowds }
    }

    /// Twice the time that the job takes if all others of its source go first, and a margin.
    pub fn of(&self, job: &Job, filled: Option<Filled>) -> Duration {
        if job.peaks.iter().all(|peak| peak.lead.is_some()) {
            return Duration::ZERO;
        }
        let others = self.totals.get(&*job.source).copied().unwrap_or_default();
        let others = others.saturating_sub(takes(filled)) / self.lanes(job);
        // Whole seconds, so that it does not move with every run.
        Duration::from_secs((2 * (takes(filled) + others)).as_secs() + 1) + MARGIN
    }

    pub fn queue(&self, job: &Job) -> Duration {
        let crowds =
            job.peaks.iter().filter_map(|peak| self.crowds.get(&(&*job.source, &peak.begins)));
        crowds.min().map_or(Duration::ZERO, |total| {
            Duration::from_secs((*total / self.lanes(job)).as_secs())
        })
    }

    /// How many runs of the job's source make progress at once.
    fn lanes(&self, job: &Job) -> u32 {
        let limits = self.catalog.sources.get(&job.source).map(|source| source.limits);
        let unthrottled = limits.filter(|limits| limits.max_rows_per_second.is_none());
        unthrottled
            .map_or(1, |limits| limits.max_concurrent.min(self.catalog.max_concurrent_runs) as u32)
    }
}

fn takes(filled: Option<Filled>) -> Duration {
    filled.map_or(UNKNOWN, |filled| filled.takes)
}
