//! What is to come for a job: its runs and peaks, and the expiry of its keys.

use std::time::Duration;

use axum::Json;
use axum::extract::{Path, Query, State};
use chrono::Utc;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::jobs::{no_such_job, parse_for};
use super::{Problem, Shared};
use crate::engine::Expiries;
use crate::model::{Peak, Time, Trigger};
use crate::scheduler::forecast;

/// Of runs, and of each peak's occasions.
const MOST: usize = 200;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Reach {
    /// How far to look ahead. The default is `1h`.
    #[serde(rename = "for")]
    duration: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Schedule {
    runs: Vec<ComingRun>,
    /// Whether there are more runs in that time than it lists.
    has_more: bool,
    peaks: Vec<ComingPeak>,
}

#[derive(Serialize, ToSchema)]
struct ComingRun {
    #[schema(value_type = String, format = DateTime)]
    at: Time,
    reason: Trigger,
}

#[derive(Serialize, ToSchema)]
struct ComingPeak {
    #[schema(value_type = String, format = DateTime)]
    begins: Time,
    #[schema(value_type = String, format = DateTime)]
    ends: Time,
}

/// A job's next runs, up to 200, as if each succeeded at once; and its peaks.
#[utoipa::path(get, path = "/v1/jobs/{name}/schedule", params(("name" = String, Path), Reach), responses((status = OK, body = Schedule), (status = NOT_FOUND, body = Problem)))]
pub(super) async fn schedule(
    State(api): Shared,
    Path(name): Path<String>,
    Query(reach): Query<Reach>,
) -> Result<Json<Schedule>, Problem> {
    let duration = parse_for(reach.duration.as_deref())?;
    let insight = api.scheduler.inspect(Some(&name)).await?.remove(&name);
    let (job, insight) =
        api.engine.catalog().job(&name).zip(insight).ok_or_else(|| no_such_job(&name))?;
    let (record, now, lead) = (api.state.record(&name).await?, Utc::now(), insight.outlook.lead);
    let end = now + duration.unwrap_or(Duration::from_secs(60 * 60));

    let mut coming = forecast(job, record, insight.outlook, now).take_while(|due| due.at <= end);
    let runs = coming
        .by_ref()
        .take(MOST)
        .map(|due| ComingRun { at: due.at, reason: due.trigger })
        .collect();
    let occasions = |peak: &Peak| {
        let all = std::iter::successors(peak.first_after(now - peak.lasts, lead), |last| {
            peak.first_after(last.begins, lead)
        });
        let soon = all.take_while(|occasion| occasion.begins <= end).take(MOST);
        Vec::from_iter(
            soon.map(|occasion| ComingPeak { begins: occasion.begins, ends: occasion.ends }),
        )
    };
    Ok(Json(Schedule {
        runs,
        has_more: coming.next().is_some(),
        peaks: job.peaks.iter().flat_map(occasions).collect(),
    }))
}

/// The TTLs that the cache has for a sample of a job's keys.
#[utoipa::path(get, path = "/v1/jobs/{name}/expiries", params(("name" = String, Path)), responses((status = OK, body = Expiries), (status = NOT_FOUND, body = Problem)))]
pub(super) async fn expiries(
    State(api): Shared,
    Path(name): Path<String>,
) -> Result<Json<Expiries>, Problem> {
    let job = api.engine.readiest(&name).ok_or_else(|| no_such_job(&name))?;
    Ok(Json(api.engine.expiries(&api.state, job).await?))
}
