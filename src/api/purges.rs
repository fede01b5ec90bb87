//! `/v1/purge` and `/v1/explain`

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::{Extension, Json};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use utoipa::{IntoParams, ToSchema};

use super::jobs::no_such_job;

use super::{Problem, Shared};
use crate::engine::{Explanation, Order, PurgeRecord, Receipt};
use crate::model::{Actor, Mode, Result, Selector, Time};

/// Exactly one of `keys`, `prefix`, `job`, `tags` and `urls`.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PurgeRequest {
    pub keys: Option<Vec<String>>,
    /// Literal text, not a pattern.
    pub prefix: Option<String>,
    pub job: Option<String>,
    pub tags: Option<Vec<String>>,
    /// Pages of URL jobs.
    pub urls: Option<Vec<String>>,
    #[serde(default)]
    pub mode: Mode,
    /// Count, and change nothing.
    #[serde(default)]
    pub dry_run: bool,
}

impl PurgeRequest {
    pub fn selector(&self) -> Result<Selector> {
        Selector::one_of([
            self.keys.clone().map(Selector::Keys),
            self.prefix.clone().map(Selector::Prefix),
            self.job.clone().map(Selector::Job),
            self.tags.clone().map(Selector::Tags),
            self.urls.clone().map(Selector::Urls),
        ])
    }
}

/// Purges keys. After a 200, no value that preheat read before the request is in any cache, or ever will be.
#[utoipa::path(post, path = "/v1/purge", request_body = PurgeRequest, responses(
    (status = OK, body = Receipt),
    (status = ACCEPTED, body = Receipt, description = "Logged, and yet to be applied to the `pending` caches"),
    (status = BAD_REQUEST, body = Problem),
))]
pub(super) async fn purge(
    State(api): Shared,
    Extension(actor): Extension<Actor>,
    body: Body,
) -> Result<(StatusCode, Json<Receipt>), Problem> {
    let request: PurgeRequest = super::body::json(body, "a purge").await?;
    let selector = request
        .selector()
        .and_then(|selector| api.purger.check(&selector).map(|()| selector))
        .map_err(|error| Problem::of(StatusCode::BAD_REQUEST, error))?;
    if let Selector::Job(name) = &selector
        && !api.purger.knows_job(name).await?
    {
        return Err(no_such_job(name));
    }
    let (began, kind) = (Instant::now(), selector.kind());
    let order = Order { selector, mode: request.mode, actor };
    if request.dry_run {
        return Ok((StatusCode::OK, Json(api.purger.dry_run(order).await?)));
    }
    let receipt = api.purger.purge(order).await?;
    api.metrics.note_purge(kind, &receipt, began.elapsed());
    Ok((
        if receipt.pending.is_empty() { StatusCode::OK } else { StatusCode::ACCEPTED },
        Json(receipt),
    ))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Page {
    /// Only purges below this version.
    before: Option<i64>,
}

/// Who purged what: up to 100, newest first.
#[utoipa::path(get, path = "/v1/purges", operation_id = "purges", params(Page), responses((status = OK, body = Vec<PurgeRecord>)))]
pub(super) async fn list(
    State(api): Shared,
    Query(page): Query<Page>,
) -> Result<Json<Vec<PurgeRecord>>, Problem> {
    let purges = api.state.purges_before(page.before.unwrap_or(i64::MAX), 100).await?;
    Ok(Json(purges.into_iter().map(Into::into).collect()))
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct KeyView {
    #[serde(flatten)]
    pub explanation: Explanation,
    /// When its job runs next.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub next_refresh: Option<Time>,
}

/// A key's job, TTL, last purge and next refresh, and whether it matches the source.
#[utoipa::path(get, path = "/v1/explain/{*key}", params(("key" = String, Path)), responses((status = OK, body = KeyView)))]
pub(super) async fn explain(
    State(api): Shared,
    Path(key): Path<String>,
) -> Result<Json<KeyView>, Problem> {
    let explanation = api.engine.explain(&api.state, &key).await?;
    let next_refresh = match &explanation.job {
        Some(job) => api.job_view(job).await?.next_run,
        None => None,
    };
    Ok(Json(KeyView { explanation, next_refresh }))
}
