//! `/v1/jobs/{name}/bloom`

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE, ETAG, IF_NONE_MATCH};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{AppendHeaders, IntoResponse, Response};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::jobs::no_such_job;
use super::{Api, Problem, Shared, body};
use crate::model::{Format, Job};

const MOST_ITEMS: usize = 10_000;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Items {
    /// Texts. A number stands for its digits.
    #[schema(value_type = Vec<String>)]
    items: Vec<Box<RawValue>>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Presence {
    /// `false` for each item that is surely no member.
    present: Vec<bool>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Added {
    added: usize,
    /// The caches that do not answer, and get the items when they do.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pending: Vec<String>,
}

impl Api {
    fn bloom_job(&self, name: &str) -> Result<&Job, Problem> {
        let job = self.engine.readiest(name).ok_or_else(|| no_such_job(name))?;
        let other = || Problem::new(StatusCode::NOT_FOUND, format!("`{name}` is no bloom job"));
        job.filter.map(|_| job).ok_or_else(other)
    }
}

async fn items(request: Body) -> Result<Vec<String>, Problem> {
    let bad = |detail: String| Problem::new(StatusCode::BAD_REQUEST, detail);
    let Items { items } = body::json(request, "a list of items").await?;
    if items.len() > MOST_ITEMS {
        return Err(bad(format!("a request takes at most {MOST_ITEMS} items")));
    }
    let text = |item: &RawValue| match item.get().as_bytes().first() {
        Some(b'-' | b'0'..=b'9') => Ok(item.get().to_owned()),
        _ => serde_json::from_str(item.get())
            .map_err(|_| bad("an item is neither text nor a number".into())),
    };
    items.iter().map(|item| text(item)).collect()
}

/// Adds items to a filter. Call it before their rows are committed.
#[utoipa::path(post, path = "/v1/jobs/{name}/bloom/add", operation_id = "bloom_add", params(("name" = String, Path)), request_body = Items, responses((status = OK, body = Added), (status = ACCEPTED, body = Added), (status = NOT_FOUND, body = Problem)))]
pub(super) async fn add(
    State(api): Shared,
    Path(name): Path<String>,
    request: Body,
) -> Result<(StatusCode, Json<Added>), Problem> {
    let (job, items) = (api.bloom_job(&name)?, items(request).await?);
    let pending = api.engine.filter_add(&api.state, job, &items).await?;
    let status = if pending.is_empty() { StatusCode::OK } else { StatusCode::ACCEPTED };
    Ok((status, Json(Added { added: items.len(), pending })))
}

/// Asks a filter about items. A missing filter denies none.
#[utoipa::path(post, path = "/v1/jobs/{name}/bloom/check", operation_id = "bloom_check", params(("name" = String, Path)), request_body = Items, responses((status = OK, body = Presence), (status = NOT_FOUND, body = Problem)))]
pub(super) async fn check(
    State(api): Shared,
    Path(name): Path<String>,
    request: Body,
) -> Result<Json<Presence>, Problem> {
    let (job, items) = (api.bloom_job(&name)?, items(request).await?);
    let present =
        api.engine.filter_has(job, &Vec::from_iter(items.iter().map(String::as_bytes))).await?;
    Ok(Json(Presence { present }))
}

/// A filter's bytes, for a local copy.
#[utoipa::path(get, path = "/v1/jobs/{name}/bloom", operation_id = "bloom_download", params(("name" = String, Path)), responses(
    (status = OK, content_type = "application/octet-stream", body = Vec<u8>),
    (status = NOT_MODIFIED),
    (status = NOT_FOUND, body = Problem, description = "Also while the cache has no filter"),
))]
pub(super) async fn download(
    State(api): Shared,
    Path(name): Path<String>,
    request: HeaderMap,
) -> Result<Response, Problem> {
    let missing = || {
        Problem::new(
            StatusCode::NOT_FOUND,
            "the cache has no filter now, so any item may be a member",
        )
    };
    let download =
        api.engine.download(&api.state, api.bloom_job(&name)?).await?.ok_or_else(missing)?;
    let tag = format!("\"{:016x}\"", download.tag);
    let is_known = request
        .get_all(IF_NONE_MATCH)
        .iter()
        .any(|known| known.to_str().is_ok_and(|known| known.contains(&tag)));
    let headers = [(ETAG, tag), (CACHE_CONTROL, "no-cache".into())];
    if is_known {
        return Ok((StatusCode::NOT_MODIFIED, headers).into_response());
    }
    let format = if download.format == Format::Bitmap { "bitmap" } else { "redisbloom" };
    let journal = AppendHeaders(download.journal.map(|id| ("preheat-journal", id)));
    let form = [(CONTENT_TYPE.as_str(), "application/octet-stream"), ("preheat-format", format)];
    Ok((headers, form, journal, Body::from_stream(download.bytes)).into_response())
}
