//! A job as operators see it: its record, its runs and its prospects in one.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use chrono::{TimeDelta, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Api;

use crate::engine::Track;
use crate::model::{Job, Report, Result, Status, Time};
use crate::scheduler::{Insight, NextPeak, Outage, is_stale, next_due};
use crate::state::{JobRecord, Tenure};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct JobView {
    pub name: String,
    pub state: JobState,
    /// Whether there are no `concerns`.
    pub healthy: bool,
    pub concerns: Vec<Concern>,
    /// Purges that its cache has lacked for over five seconds.
    pub pending_purges: usize,
    /// With `follow` or `cursor`, unless another daemon sees to that.
    pub changes: Option<ChangesView>,
    /// The last run that has ended.
    pub last_run: Option<Report>,
    /// The run under way, with its counts so far.
    pub current_run: Option<Report>,
    /// When the last run that wrote all of its keys began.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub last_success: Option<Time>,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub next_run: Option<Time>,
    pub next_peak: Option<NextPeak>,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub paused_until: Option<Time>,
    /// That of the last event about its keys.
    pub version: Option<i64>,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    /// Its key template.
    pub key: Option<String>,
    pub source: Option<String>,
    /// Where it has several. The fields above are then those of the one that is worst off.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub caches: Vec<CacheView>,
}

/// A job in one of its caches.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct CacheView {
    pub name: String,
    pub state: JobState,
    pub concerns: Vec<Concern>,
    pub last_run: Option<Report>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ChangesView {
    /// The age of the oldest change that the cache may lack.
    pub lag_seconds: f64,
    /// Why changes are not being followed.
    pub error: Option<String>,
    pub help: Option<String>,
}

impl ChangesView {
    fn of(Track { error, behind_since, .. }: Track, now: Time) -> Self {
        let lag = behind_since.map_or(0.0, |since| (now - since).as_seconds_f64().max(0.0));
        let (error, help) = error.map_or((None, None), |error| (Some(error.message), error.help));
        Self { lag_seconds: lag, error, help }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    Idle,
    Running,
    Paused,
    /// A mass removal waits.
    Held,
    /// Its last run failed or was interrupted.
    Failing,
    /// It is no longer in the configuration, and its keys have not been purged.
    Orphaned,
}

/// A reason why a job is not healthy. Unlike its state, each lasts through a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Concern {
    Orphaned,
    Paused,
    Held,
    Failing,
    /// Its last run could not get some pages or sitemaps.
    PagesFailed,
    /// Its last run was.
    Cancelled,
    /// A refresh is well overdue, or its keys have expired.
    Stale,
    /// The cache has lost keys of it, and they are not back yet.
    CacheLost,
    /// Its cache does not answer, or is another installation's.
    CacheDown,
    /// Its source's circuit breaker is open.
    SourceDown,
    /// Its log or its cursor cannot be read.
    NotFollowing,
    /// Its cache has lacked a change for over a minute.
    Behind,
    PeakAtRisk,
    PendingPurges,
}

impl fmt::Display for JobState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for Concern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Api {
    /// The defined jobs in their order, and then the orphaned ones; or `only` that one.
    pub(super) async fn job_views(&self, only: Option<&str>) -> Result<Vec<JobView>> {
        let catalog = self.engine.catalog();
        let jobs = Vec::from_iter(
            catalog.jobs.iter().filter(|job| only.is_none_or(|name| job.answers_to(name))),
        );
        // The copies of one job are among all.
        let single = only.filter(|_| jobs.len() < 2);
        let mut records = match single {
            Some(name) => BTreeMap::from([(name.to_owned(), self.state.record(name).await?)]),
            None => self.state.records().await?.into_iter().collect(),
        };
        let (insights, mut runs) =
            (self.scheduler.inspect(single).await?, HashMap::<_, Vec<_>>::new());
        for (job, run) in self.state.latest_runs(single).await? {
            runs.entry(job).or_default().push(run);
        }
        let (mut views, mut late) = (Vec::new(), HashMap::<String, usize>::new());
        let overdue = (Utc::now() - TimeDelta::seconds(5)).timestamp_micros();
        let pending = self.state.pending().await?;
        for cache in self.engine.catalog().purged_at() {
            let count = pending.at(&cache).filter(|version| *version < overdue).count();
            late.insert(cache, count);
        }
        for copies in jobs.chunk_by(|a, b| a.family == b.family) {
            // During a reload the scheduler may be a moment ahead.
            let copies = copies.iter().filter_map(|job| Some((job, insights.get(&job.name)?)));
            let copies = copies.map(|(job, insight)| {
                let record = records.remove(&job.name).unwrap_or_default();
                let mut view =
                    recorded(&job.family, &record, runs.remove(&job.name).unwrap_or_default());
                let pending =
                    [&job.cache, &Job::proxy_of(&job.family)].map(|name| late.get(name).copied());
                view.pending_purges = pending.into_iter().flatten().max().unwrap_or(0);
                (&*job.cache, self.defined(view, job, record, insight))
            });
            views.extend(merged(copies.collect()));
        }
        let is_orphan = |(name, record): &(String, JobRecord)| {
            record.epoch > 0 && only.is_none_or(|only| only == name)
        };
        for (name, record) in records.into_iter().filter(is_orphan) {
            let view = recorded(&name, &record, runs.remove(&name).unwrap_or_default());
            views.push(JobView {
                state: JobState::Orphaned,
                concerns: vec![Concern::Orphaned],
                ..view
            });
        }
        Ok(views)
    }

    /// Adds to `view` what the job's definition and the scheduler say.
    fn defined(
        &self,
        mut view: JobView,
        job: &Job,
        mut record: JobRecord,
        insight: &Insight,
    ) -> JobView {
        let (now, outlook) = (Utc::now(), &insight.outlook);
        match &mut view.current_run {
            Some(run) => run.counts = insight.counts.unwrap_or(run.counts),
            // Purged keys are being read, which takes a moment.
            None if record.tenure == Tenure::Held => record.tenure = Tenure::Free,
            None => {}
        }
        let is_paused = outlook.is_paused(&record, now);
        let cache_down = self.engine.standing(&job.cache).is_down();
        let source_down = self.engine.source(job).breaker().open.is_some();
        let running = view.current_run.as_ref().map(|run| run.started_at);
        let next_peak = NextPeak::of(
            job,
            &record,
            outlook,
            running,
            Outage { source: source_down, cache: cache_down },
            now,
        );
        let track = self.engine.track_of(job).filter(|_| self.state.roster().leads());
        view.changes = track.map(|track| ChangesView::of(track, now));
        let concerns = [
            (Concern::Paused, is_paused),
            (Concern::Stale, is_stale(job, &record, now)),
            (Concern::CacheLost, record.loss(now).is_some()),
            (Concern::CacheDown, cache_down),
            (Concern::SourceDown, source_down),
            (
                Concern::NotFollowing,
                view.changes.as_ref().is_some_and(|changes| changes.error.is_some()),
            ),
            (
                Concern::Behind,
                view.changes.as_ref().is_some_and(|changes| changes.lag_seconds > 60.0),
            ),
            (Concern::PeakAtRisk, next_peak.is_some_and(|peak| peak.risk.is_some())),
            (Concern::PendingPurges, view.pending_purges > 0),
        ];
        view.concerns
            .extend(concerns.into_iter().filter_map(|(concern, is_so)| is_so.then_some(concern)));
        JobView {
            state: if is_paused && running.is_none() { JobState::Paused } else { view.state },
            healthy: view.concerns.is_empty(),
            next_run: next_due(job, &record, outlook, now).map(|due| due.at.max(now)),
            next_peak,
            paused_until: outlook
                .pause(&record)
                .and_then(|pause| pause.end())
                .filter(|end| *end > now),
            key: job.has_cache().then(|| job.key.to_string()),
            kind: Some(job.type_name().into()),
            source: Some(job.source.clone()),
            ..view
        }
    }
}

/// One view from those of a job's `copies`, each with its cache.
fn merged(mut copies: Vec<(&str, JobView)>) -> Option<JobView> {
    let summary = |(cache, view): &(&str, JobView)| CacheView {
        name: cache.to_string(),
        state: view.state,
        concerns: view.concerns.clone(),
        last_run: view.last_run.clone(),
    };
    let caches = if copies.len() > 1 { copies.iter().map(summary).collect() } else { Vec::new() };
    copies.sort_by_key(|(_, view)| {
        (view.healthy, view.current_run.is_none(), view.last_run.is_some())
    });
    copies
        .into_iter()
        .map(|(_, view)| view)
        .reduce(|mut worst, other| {
            let new = Vec::from_iter(
                other.concerns.into_iter().filter(|concern| !worst.concerns.contains(concern)),
            );
            worst.concerns.extend(new);
            JobView { version: worst.version.max(other.version), ..worst }
        })
        .map(|view| JobView { caches, ..view })
}

/// What the state database alone says of a job, whose last two `runs` these are.
fn recorded(name: &str, record: &JobRecord, mut runs: Vec<Report>) -> JobView {
    let unended = runs.pop_if(|run| run.status == Status::Running);
    let has_died = unended.is_some() && record.tenure == Tenure::Abandoned;
    let (current_run, last_run) = (unended.filter(|_| !has_died), runs.pop());
    let status =
        if has_died { Some(Status::Interrupted) } else { last_run.as_ref().map(|run| run.status) };
    let (state, concern) = match status {
        Some(Status::Held) => (JobState::Held, Some(Concern::Held)),
        Some(Status::Failed | Status::Interrupted) => (JobState::Failing, Some(Concern::Failing)),
        Some(Status::Cancelled) => (JobState::Idle, Some(Concern::Cancelled)),
        Some(Status::Ok | Status::Running) | None => {
            let pages = last_run.as_ref().and_then(|run| run.pages.as_ref());
            (JobState::Idle, pages.filter(|pages| pages.failed > 0).map(|_| Concern::PagesFailed))
        }
    };
    JobView {
        name: name.to_owned(),
        state: if current_run.is_some() { JobState::Running } else { state },
        healthy: false,
        concerns: Vec::from_iter(concern),
        pending_purges: 0,
        changes: None,
        last_run,
        current_run,
        last_success: record.history.filled.map(|filled| filled.started),
        next_run: None,
        next_peak: None,
        paused_until: None,
        version: record.version,
        key: record.history.place.as_ref().map(|place| place.key.to_string()),
        kind: None,
        source: None,
        caches: Vec::new(),
    }
}
