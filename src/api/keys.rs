//! `/v1/keys`

use axum::extract::{Path, State};
use axum::http::header::{
    CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER, WARNING, X_CONTENT_TYPE_OPTIONS,
};
use axum::http::{HeaderName, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};

use super::{Problem, Shared};
use crate::engine::Answer;
use crate::model::KeyType;

const ORIGIN: HeaderName = HeaderName::from_static("preheat-cache");

/// A key's value, loaded from the source if the cache lacks it. `Preheat-Cache` is `hit`, `miss` or `stale`.
#[utoipa::path(get, path = "/v1/keys/{*key}", operation_id = "read_through", params(("key" = String, Path)), responses(
    (status = OK, body = String),
    (status = NOT_FOUND, body = Problem, description = "The key has no row"),
    (status = SERVICE_UNAVAILABLE, body = Problem, description = "The source cannot be read now, and there is no backup"),
))]
pub(super) async fn read(State(api): Shared, Path(key): Path<String>) -> Response {
    let no_row = |why: &str| Problem::new(StatusCode::NOT_FOUND, why).into_response();
    let Some(job) = api.lookups.job(&key) else {
        return no_row("the key belongs to no job that has a `lookup`");
    };
    let value = |body: Vec<u8>, origin: &'static str| {
        let is_json = job.key_type != KeyType::String || job.value.is_none();
        let headers = [
            (CONTENT_TYPE, if is_json { "application/json" } else { "application/octet-stream" }),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (CACHE_CONTROL, "no-store"),
            (ORIGIN, origin),
        ];
        (headers.map(|(name, text)| (name, HeaderValue::from_static(text))), body).into_response()
    };
    let (outcome, response) = match api.lookups.read(job, &key).await {
        Ok(Answer::Hit(body)) => ("hit", value(body, "hit")),
        Ok(Answer::Loaded(body)) => ("loaded", value(body, "miss")),
        Ok(Answer::Stale(body)) => (
            "stale",
            ([(WARNING, "110 - \"Response is Stale\"")], value(body, "stale")).into_response(),
        ),
        Ok(Answer::OutOfRange) => ("out_of_range", no_row("the key is outside the job's `ranges`")),
        Ok(Answer::Denied) => ("denied", no_row("the job's `guard` knows of no such row")),
        Ok(Answer::KnownMissing) => ("known_missing", no_row("the key has no row")),
        Ok(Answer::Missing) => ("missing", no_row("the key has no row")),
        Err(error) => ("refused", ([(RETRY_AFTER, "1")], Problem::from(error)).into_response()),
    };
    api.metrics.note_lookup(&job.family, outcome);
    response
}
