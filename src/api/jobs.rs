//! `/v1/jobs`

use std::time::Duration;

use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use chrono::Utc;
use futures_util::FutureExt;
use futures_util::future::try_join_all;
use serde::Deserialize;
use utoipa::IntoParams;

use super::{Api, JobView, Problem, Shared};
use crate::config::parse_duration;
use crate::model::{Actor, Error, Pause, Report, Result, Status};
use crate::state::{Control, Target};

impl Api {
    pub(super) async fn job_view(&self, name: &str) -> Result<JobView, Problem> {
        self.job_views(Some(name)).await?.pop().ok_or_else(|| no_such_job(name))
    }

    /// Records a control of a defined job, before it takes effect.
    async fn control(&self, action: &str, job: &str, actor: Actor) -> Result<(), Problem> {
        self.engine.catalog().job(job).ok_or_else(|| no_such_job(job))?;
        Ok(self.note_control(action, Target::Job(job.to_owned()), actor).await?)
    }

    pub(super) async fn note_control(
        &self,
        action: &str,
        target: Target,
        actor: Actor,
    ) -> Result<()> {
        let (job, source) = match &target {
            Target::Job(job) => (Some(job), None),
            Target::Source(source) => (None, Some(source)),
        };
        let name = job.or(source).map_or("", String::as_str);
        tracing::info!(action, job, source, address = actor.address, "{action} of `{name}`");
        self.state.note_control(&Control { action: action.to_owned(), target, actor }).await
    }

    async fn set_pause(&self, name: &str, pause: Option<Pause>) -> Result<Json<JobView>, Problem> {
        for copy in self.engine.catalog().copies(name) {
            self.state.pause(&copy.name, pause).await?;
        }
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
    Ok(Json(api.job_views(None).await?))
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
    let mut runs = api.state.runs(&name).await?;
    for copy in api.engine.catalog().copies(&name).filter(|copy| copy.name != name) {
        runs.extend(api.state.runs(&copy.name).await?);
    }
    if runs.iter().any(|run| run.cache.is_some()) {
        runs.sort_by_key(|run| std::cmp::Reverse(run.started_at));
    }
    Ok(Json(runs))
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

/// Runs a job as soon as it can, even if it is paused; but not if its source is.
#[utoipa::path(post, path = "/v1/jobs/{name}/run", params(("name" = String, Path), RunOptions), responses((status = OK, body = Report), (status = ACCEPTED, body = JobView), (status = CONFLICT, body = Problem), (status = NOT_FOUND, body = Problem)))]
pub(super) async fn run(
    State(api): Shared,
    Extension(actor): Extension<Actor>,
    Path(name): Path<String>,
    Query(options): Query<RunOptions>,
) -> Result<Response, Problem> {
    let source = api.engine.catalog().job(&name).map(|job| api.engine.source(job));
    if let Some(paused) = source.and_then(|source| source.paused().now_or_never()) {
        return Err(Problem::of(StatusCode::CONFLICT, paused));
    }
    api.control(if options.force { "forced run" } else { "run" }, &name, actor).await?;
    let mut reports = Vec::new();
    for copy in api.engine.catalog().copies(&name) {
        reports.push(api.scheduler.run(&copy.name, options.force).await?);
    }
    Ok(match options.wait {
        // Of several caches, it is that of the first whose run did not end `ok`.
        true => Json(
            try_join_all(reports)
                .await?
                .into_iter()
                .min_by_key(|report| report.status == Status::Ok),
        )
        .into_response(),
        false => (StatusCode::ACCEPTED, Json(api.job_view(&name).await?)).into_response(),
    })
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct PauseOptions {
    /// A duration, such as `30m`. Without it, until it is resumed.
    #[serde(rename = "for")]
    duration: Option<String>,
}

impl PauseOptions {
    pub fn pause(&self) -> Result<Pause, Problem> {
        let duration = parse_for(self.duration.as_deref())?;
        Ok(duration.map_or(Pause::UntilResumed, |duration| Pause::Until(Utc::now() + duration)))
    }
}

/// The parameter `for`.
pub(super) fn parse_for(text: Option<&str>) -> Result<Option<Duration>, Problem> {
    let invalid = |error: Error| Problem::of(StatusCode::BAD_REQUEST, error.after("`for`"));
    text.map(parse_duration).transpose().map_err(invalid)
}

/// Keeps the daemon from reading a job's source. A run under way goes on.
#[utoipa::path(post, path = "/v1/jobs/{name}/pause", params(("name" = String, Path), PauseOptions), responses((status = OK, body = JobView), (status = NOT_FOUND, body = Problem)))]
pub(super) async fn pause(
    State(api): Shared,
    Extension(actor): Extension<Actor>,
    Path(name): Path<String>,
    Query(options): Query<PauseOptions>,
) -> Result<Json<JobView>, Problem> {
    let pause = options.pause()?;
    api.control("pause", &name, actor).await?;
    api.set_pause(&name, Some(pause)).await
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

/// Cancels a job's run, in whichever process, and stops its query.
#[utoipa::path(post, path = "/v1/jobs/{name}/cancel", params(("name" = String, Path)), responses((status = OK, body = JobView), (status = CONFLICT, body = Problem), (status = NOT_FOUND, body = Problem)))]
pub(super) async fn cancel(
    State(api): Shared,
    Extension(actor): Extension<Actor>,
    Path(name): Path<String>,
) -> Result<Json<JobView>, Problem> {
    api.control("cancel", &name, actor).await?;
    let mut was_running = false;
    for copy in api.engine.catalog().copies(&name) {
        was_running |=
            api.scheduler.cancel(&copy.name).await? || api.state.cancel(&copy.name).await?;
    }
    if !was_running {
        return Err(Problem::new(StatusCode::CONFLICT, format!("`{name}` is not running")));
    }
    api.job_view(&name).await.map(Json)
}

/// Who last ran, paused, resumed or cancelled what: up to 1,000, newest first.
#[utoipa::path(get, path = "/v1/controls", responses((status = OK, body = Vec<Control>)))]
pub(super) async fn controls(State(api): Shared) -> Result<Json<Vec<Control>>, Problem> {
    Ok(Json(api.state.controls(1000).await?))
}
