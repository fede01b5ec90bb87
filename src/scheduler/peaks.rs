//! Which peak a job has to run for next, and whether it will be ready in time.

use std::time::Duration;

use chrono::TimeDelta;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Outlook;
use crate::model::{Filled, Job, LastRun, Occasion, Peak, Status, Time};
use crate::state::JobRecord;

/// When the job next has to run for a peak.
pub(super) fn due(
    job: &Job,
    filled: Option<Filled>,
    last: LastRun,
    lead: Duration,
    now: Time,
) -> Option<Time> {
    let due = |peak: &Peak| {
        let mut occasion = unserved(peak, filled, lead, now)?;
        if last.started < occasion.warms || last.status.is_complete() {
            return Some(occasion.warms);
        }
        // It has been tried. Each wait is as long as all before it, and ends ahead of the peak.
        let wait = (last.ended - occasion.warms).min((occasion.begins - last.ended) / 2);
        let retry = last.ended + wait.clamp(TimeDelta::seconds(1), TimeDelta::minutes(1));
        if last.status != Status::Cancelled && retry < occasion.begins {
            return Some(retry);
        }
        occasion = peak.first_after(last.started + peak.lead(lead), lead)?;
        Some(occasion.warms)
    };
    job.peaks.iter().filter_map(due).min()
}

/// The first occasion of `peak` that has not ended, and that no complete run has been for.
fn unserved(peak: &Peak, filled: Option<Filled>, lead: Duration, now: Time) -> Option<Occasion> {
    let first = peak.first_after(now - peak.lasts, lead)?;
    match filled.filter(|filled| serves(peak, filled, first, now)) {
        Some(filled) => peak.first_after(horizon(peak, &filled, now), lead),
        None => Some(first),
    }
}

fn serves(peak: &Peak, filled: &Filled, occasion: Occasion, now: Time) -> bool {
    occasion.begins <= horizon(peak, filled, now)
        && filled.expires.is_none_or(|expires| expires >= occasion.ends)
}

/// A run is for every occasion that begins by then. It goes by the lead that the run had, since
/// the next one is shorter if it was quick.
fn horizon(peak: &Peak, filled: &Filled, now: Time) -> Time {
    filled.started.min(now) + peak.lead(filled.lead)
}

/// The peak that is under way, or else comes next.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct NextPeak {
    /// When the job runs for it.
    #[schema(value_type = String, format = DateTime)]
    pub warms: Time,
    #[schema(value_type = String, format = DateTime)]
    pub begins: Time,
    #[schema(value_type = String, format = DateTime)]
    pub ends: Time,
    /// Whether the keys are there, and outlive it.
    pub ready: bool,
    /// Why they may not be in time.
    pub risk: Option<Risk>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Risk {
    /// It has begun.
    Missed,
    Paused,
    /// The last run did not finish, or the source or the cache is away.
    Failing,
    /// Past runs took longer than the time that is left, alone or with those for the same peak.
    TooSlow,
}

/// Which of a job's servers are down.
#[derive(Clone, Copy, Default)]
pub struct Outage {
    pub source: bool,
    pub cache: bool,
}

impl NextPeak {
    /// Of the next occasions of the job's peaks, the first that is at risk, or else the first.
    /// `running` is when the run under way began.
    pub fn of(
        job: &Job,
        record: &JobRecord,
        outlook: &Outlook,
        running: Option<Time>,
        outage: Outage,
        now: Time,
    ) -> Option<Self> {
        let (history, filled) = (&record.history, record.history.filled);
        let takes = filled.map_or(Duration::ZERO, |filled| filled.takes);
        let is_failing = outage.cache
            || outage.source
            || history.last.is_some_and(|last| !last.status.is_complete());
        let assess = |peak: &Peak| {
            let occasion = peak.first_after(now - peak.lasts, outlook.lead)?;
            let Occasion { warms, begins, ends } = occasion;
            let ready = !outage.cache
                && record.loss(now).is_none()
                && filled.is_some_and(|filled| serves(peak, &filled, occasion, now));
            let under_way = running.filter(|started| *started >= warms);
            let risk = match under_way.unwrap_or(warms.max(now)) {
                _ if ready => None,
                _ if begins <= now => Some(Risk::Missed),
                _ if under_way.is_none() && outlook.is_paused(record, begins - takes) => {
                    Some(Risk::Paused)
                }
                _ if is_failing => Some(Risk::Failing),
                start if start + takes > begins => Some(Risk::TooSlow),
                _ if now < warms && warms + outlook.queue > begins => Some(Risk::TooSlow),
                _ => None,
            };
            Some(Self { warms, begins, ends, ready, risk })
        };
        job.peaks.iter().filter_map(assess).min_by_key(|next| (next.risk.is_none(), next.begins))
    }
}
