//! Reading a request's JSON.

use axum::body::Body;
use axum::http::StatusCode;
use serde::de::DeserializeOwned;

use super::Problem;
use super::server::CLIENT_TIMEOUT;

/// Room for the most keys or items that a request takes, at 200 bytes each.
const LARGEST: usize = 2 * 1024 * 1024;

/// Takes any content type, since `curl -d` sends a wrong one. `what` is what it should be.
pub(super) async fn json<T: DeserializeOwned>(body: Body, what: &str) -> Result<T, Problem> {
    let bytes = tokio::time::timeout(CLIENT_TIMEOUT, axum::body::to_bytes(body, LARGEST)).await;
    let bytes = bytes
        .map_err(|_| Problem::new(StatusCode::REQUEST_TIMEOUT, "the body took more than 10s"))?;
    let bytes = bytes.map_err(|_| {
        Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "the body is cut off, or larger than 2 MiB")
    })?;
    let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    serde_json::from_slice(json).map_err(|error| {
        Problem::new(StatusCode::BAD_REQUEST, format!("the body is not {what}: {error}"))
    })
}
