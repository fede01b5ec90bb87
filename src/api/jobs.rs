//! `/v1/jobs`

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use chrono::{TimeDelta, Utc};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{Api, Problem, Shared};
use crate::config::parse_duration;
use crate::model::{Actor, Error, Job, Report, Result, Status, Time};
use crate::scheduler::next_due;
use crate::state::{Control, JobRecord, Pause, Tenure};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct JobView {
    pub name: String,
    pub state: JobState,
    /// False if the job is paused or orphaned, its last run did not end `ok`, or purges are pending.
    pub healthy: bool,
    /// Purges that its cache has lacked for over five seconds.
    pub pending_purges: usize,
    /// The last run that has ended.
    pub last_run: Option<Report>,
    /// The run under way, with its counts so far.
    pub current_run: Option<Report>,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub next_run: Option<Time>,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub paused_until: Option<Time>,
    /// That of the last event about its keys.
    pub version: Option<i64>,
    /// Its key template.
    pub key: Option<String>,
    pub source: Option<String>,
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

impl fmt::Display for JobState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Api {
    /// The defined jobs in their order, and then the orphaned ones.
    pub(super) async fn job_views(&self) -> Result<Vec<JobView>> {
        let mut records: BTreeMap<_, _> = self.state.records().await?.into_iter().collect();
        let mut runs: HashMap<String, Vec<Report>> = HashMap::new();
        let progress = self.scheduler.progress().await?;
        for mut run in self.state.latest_runs().await? {
            if let Some(counts) = progress.get(&run.job).filter(|_| run.status == Status::Running) {
                run.counts = *counts;
            }
            runs.entry(run.job.clone()).or_default().push(run);
        }
        let (mut views, mut late) = (Vec::new(), HashMap::<String, usize>::new());
        let overdue = (Utc::now() - TimeDelta::seconds(5)).timestamp_micros();
        for (_, caches) in
            self.state.pending().await?.into_iter().filter(|(version, _)| *version < overdue)
        {
            caches.into_iter().for_each(|cache| *late.entry(cache).or_default() += 1);
        }
        for job in &self.engine.catalog().jobs {
            let record = records.remove(&job.name).unwrap_or_default();
            let mut view =
                self.view(&job.name, Some(job), record, runs.remove(&job.name).unwrap_or_default());
            view.pending_purges = late.get(&job.cache).copied().unwrap_or(0);
            view.healthy &= view.pending_purges == 0;
            views.push(view);
        }
        for (name, record) in records.into_iter().filter(|(_, record)| record.epoch > 0) {
            views.push(self.view(&name, None, record, runs.remove(&name).unwrap_or_default()));
        }
        Ok(views)
    }

    fn view(
        &self,
        name: &str,
        job: Option<&Job>,
        mut record: JobRecord,
        mut runs: Vec<Report>,
    ) -> JobView {
        let now = Utc::now();
        let unended = runs.pop_if(|run| run.status == Status::Running);
        let has_died = unended.is_some() && record.tenure == Tenure::Abandoned;
        let (current_run, last_run) = (unended.filter(|_| !has_died), runs.pop());
        let last_status = if has_died {
            Some(Status::Interrupted)
        } else {
            last_run.as_ref().map(|run| run.status)
        };
        let state = match last_status {
            _ if job.is_none() => JobState::Orphaned,
            _ if current_run.is_some() => JobState::Running,
            _ if record.is_paused(now) => JobState::Paused,
            Some(Status::Held) => JobState::Held,
            Some(Status::Failed | Status::Interrupted) => JobState::Failing,
            _ => JobState::Idle,
        };
        if record.tenure == Tenure::Held && current_run.is_none() {
            // Purged keys are being read, which takes a moment.
            record.tenure = Tenure::Free;
        }
        JobView {
            name: name.to_owned(),
            state,
            healthy: job.is_some()
                && !record.is_paused(now)
                && last_status.is_none_or(|status| status == Status::Ok),
            next_run: job
                .and_then(|job| next_due(job, &record, self.scheduler.since, now))
                .map(|due| due.at.max(now)),
            paused_until: record
                .pause
                .and_then(|pause| if let Pause::Until(end) = pause { Some(end) } else { None })
                .filter(|end| *end > now),
            pending_purges: 0,
            version: record.version,
            source: job.map(|job| job.source.clone()),
            key: job
                .map(|job| &job.key)
                .or(record.history.place.as_ref().map(|place| &place.key))
                .map(ToString::to_string),
            last_run,
            current_run,
        }
    }

    pub(super) async fn job_view(&self, name: &str) -> Result<JobView, Problem> {
        self.job_views()
            .await?
            .into_iter()
            .find(|view| view.name == name)
            .ok_or_else(|| no_such_job(name))
    }

    /// Records a control of a defined job, before it takes effect.
    async fn control(&self, action: &str, job: &str, actor: Actor) -> Result<(), Problem> {
        self.engine.catalog().job(job).ok_or_else(|| no_such_job(job))?;
        tracing::info!(action, job, address = actor.address, "control");
        Ok(self
            .state
            .note_control(&Control { action: action.to_owned(), job: job.to_owned(), actor })
            .await?)
    }

    async fn set_pause(&self, name: &str, pause: Option<Pause>) -> Result<Json<JobView>, Problem> {
        self.state.pause(name, pause).await?;
        self.scheduler.look().await?;
        self.job_view(name).await.map(Json)
    }
}

pub(super) fn no_such_job(name: &str) -> Problem {
    Problem::new(
        StatusCode::NOT_FOUND,
        format!("there is no job `{name:.200}` in the daemon's configuration"),
    )
}

/// Every job.
#[utoipa::path(get, path = "/v1/jobs", operation_id = "jobs", responses((status = OK, body = Vec<JobView>)))]
pub(super) async fn list(State(api): Shared) -> Result<Json<Vec<JobView>>, Problem> {
    Ok(Json(api.job_views().await?))
}

/// One job.
#[utoipa::path(get, path = "/v1/jobs/{name}", params(("name" = String, Path)), responses((status = OK, body = JobView), (status = NOT_FOUND, body = Problem)))]
pub(super) async fn show(
    State(api): Shared,
    Path(name): Path<String>,
) -> Result<Json<JobView>, Problem> {
    api.job_view(&name).await.map(Json)
}

/// A job's last 100 runs, newest first.
#[utoipa::path(get, path = "/v1/jobs/{name}/runs", params(("name" = String, Path)), responses((status = OK, body = Vec<Report>), (status = NOT_FOUND, body = Problem)))]
pub(super) async fn runs(
    State(api): Shared,
    Path(name): Path<String>,
) -> Result<Json<Vec<Report>>, Problem> {
    if !api.purger.knows_job(&name).await? {
        return Err(no_such_job(&name));
    }
    Ok(Json(api.state.runs(&name).await?))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct RunOptions {
    /// Answer with the report, when the run has ended.
    #[serde(default)]
    wait: bool,
    /// Carry out a mass removal at once, and overwrite values of another shape.
    #[serde(default)]
    force: bool,
}

/// Runs a job as soon as it can, even if it is paused.
#[utoipa::path(post, path = "/v1/jobs/{name}/run", params(("name" = String, Path), RunOptions), responses((status = OK, body = Report), (status = ACCEPTED, body = JobView), (status = NOT_FOUND, body = Problem)))]
pub(super) async fn run(
    State(api): Shared,
    Extension(actor): Extension<Actor>,
    Path(name): Path<String>,
    Query(options): Query<RunOptions>,
) -> Result<Response, Problem> {
    api.control(if options.force { "forced run" } else { "run" }, &name, actor).await?;
    let report = api.scheduler.run(&name, options.force).await?;
    Ok(match options.wait {
        true => Json(report.await?).into_response(),
        false => (StatusCode::ACCEPTED, Json(api.job_view(&name).await?)).into_response(),
    })
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct PauseOptions {
    /// A duration, such as `30m`. Without it, until the job is resumed.
    #[serde(rename = "for")]
    duration: Option<String>,
}

/// Keeps the daemon from reading a job's source. A run under way goes on.
#[utoipa::path(post, path = "/v1/jobs/{name}/pause", params(("name" = String, Path), PauseOptions), responses((status = OK, body = JobView), (status = NOT_FOUND, body = Problem)))]
pub(super) async fn pause(
    State(api): Shared,
    Extension(actor): Extension<Actor>,
    Path(name): Path<String>,
    Query(options): Query<PauseOptions>,
) -> Result<Json<JobView>, Problem> {
    let invalid = |error: Error| {
        Problem::of(StatusCode::BAD_REQUEST, Error { message: format!("`for` {error}"), ..error })
    };
    let duration = options.duration.as_deref().map(parse_duration).transpose().map_err(invalid)?;
    api.control("pause", &name, actor).await?;
    api.set_pause(
        &name,
        Some(duration.map_or(Pause::UntilResumed, |duration| Pause::Until(Utc::now() + duration))),
    )
    .await
}

/// Ends a job's pause.
#[utoipa::path(post, path = "/v1/jobs/{name}/resume", params(("name" = String, Path)), responses((status = OK, body = JobView), (status = NOT_FOUND, body = Problem)))]
pub(super) async fn resume(
    State(api): Shared,
    Extension(actor): Extension<Actor>,
    Path(name): Path<String>,
) -> Result<Json<JobView>, Problem> {
    api.control("resume", &name, actor).await?;
    api.set_pause(&name, None).await
}

/// Cancels the daemon's run of a job, and stops its query.
#[utoipa::path(post, path = "/v1/jobs/{name}/cancel", params(("name" = String, Path)), responses((status = OK, body = JobView), (status = CONFLICT, body = Problem), (status = NOT_FOUND, body = Problem)))]
pub(super) async fn cancel(
    State(api): Shared,
    Extension(actor): Extension<Actor>,
    Path(name): Path<String>,
) -> Result<Json<JobView>, Problem> {
    api.control("cancel", &name, actor).await?;
    if !api.scheduler.cancel(&name).await? {
        return Err(Problem::new(
            StatusCode::CONFLICT,
            format!("the daemon is not running `{name}`"),
        ));
    }
    api.job_view(&name).await.map(Json)
}

/// Who last ran, paused, resumed or cancelled what: up to 1,000, newest first.
#[utoipa::path(get, path = "/v1/controls", responses((status = OK, body = Vec<Control>)))]
pub(super) async fn controls(State(api): Shared) -> Result<Json<Vec<Control>>, Problem> {
    Ok(Json(api.state.controls(1000).await?))
}
