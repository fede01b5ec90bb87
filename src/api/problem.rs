//! Errors as `application/problem+json`.

use axum::Json;
use axum::http::StatusCode;
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::Error;

const MEDIA_TYPE: &str = "application/problem+json";

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Problem {
    pub title: String,
    pub status: u16,
    pub detail: String,
    /// What to do about it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub help: Option<String>,
}

impl Problem {
    pub(super) fn new(status: StatusCode, detail: impl Into<String>) -> Self {
        let title = status.canonical_reason().unwrap_or_default().to_owned();
        Self { title, status: status.as_u16(), detail: detail.into(), help: None }
    }

    pub(super) fn of(status: StatusCode, error: Error) -> Self {
        Self { help: error.help, ..Self::new(status, error.message) }
    }
}

/// Whatever fails behind a valid request is a server that is away.
impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        Self::of(StatusCode::SERVICE_UNAVAILABLE, error)
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status).unwrap_or_default();
        (status, [(CONTENT_TYPE, MEDIA_TYPE)], Json(self)).into_response()
    }
}

/// Turns axum's own refusals, such as of an unknown path or a bad parameter, into problems.
pub(super) async fn dress(response: Response) -> Response {
    let status = response.status();
    if !status.is_client_error()
        || response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind == MEDIA_TYPE)
    {
        return response;
    }
    let (mut head, body) = response.into_parts();
    let text = axum::body::to_bytes(body, 4096).await.unwrap_or_default();
    let detail = if text.is_empty() {
        "see /openapi.json for the routes".into()
    } else {
        String::from_utf8_lossy(&text)
    };
    head.headers.remove(CONTENT_TYPE);
    head.headers.remove(CONTENT_LENGTH);
    (head, Problem::new(status, detail)).into_response()
}
