//! `/v1/events`

use std::convert::Infallible;

use axum::extract::{Query, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::sse::{self, KeepAlive, Sse};
use futures_util::{Stream, StreamExt, stream};
use serde::Deserialize;
use utoipa::IntoParams;

use super::{Api, Problem, Shared};
use crate::model::Event;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(super) struct Start {
    /// The last version that the reader has. Without it, the stream starts with the next event.
    after: Option<i64>,
}

/// The invalidation events, as server-sent events whose id is their version. `Last-Event-ID` resumes.
#[utoipa::path(get, path = "/v1/events", params(Start), responses((status = OK, content_type = "text/event-stream", body = Event)))]
pub(super) async fn stream(
    State(api): Shared,
    headers: HeaderMap,
    Query(start): Query<Start>,
) -> Result<Sse<impl Stream<Item = Result<sse::Event, Infallible>>>, Problem> {
    let resumed = headers.get("last-event-id").filter(|id| !id.is_empty()).map(|id| {
        let version = id.to_str().ok().and_then(|id| id.trim().parse().ok());
        version
            .ok_or_else(|| Problem::new(StatusCode::BAD_REQUEST, "Last-Event-ID is not a version"))
    });
    let after = match resumed.transpose()?.or(start.after) {
        Some(version) => version.max(0),
        None => api.state.last_event().await?,
    };
    let permit = api.streams.clone().try_acquire_owned().map_err(|_| {
        let detail =
            format!("{} event streams are open; read the Redis stream instead", Api::STREAMS);
        Problem::new(StatusCode::SERVICE_UNAVAILABLE, detail)
    })?;
    let closing = api.closing.clone().cancelled_owned();
    // If the state database fails, the stream ends and the reader resumes.
    let batches =
        stream::unfold((api.feed.clone(), permit, after), |(feed, permit, after)| async move {
            let events = feed.after(after).await.ok()?;
            let last = events.last().map_or(after, |last| last.version);
            Some((stream::iter(events), (feed, permit, last)))
        });
    let events = batches
        .flatten()
        .map(|event| sse::Event::default().id(event.version.to_string()).data(&*event.json));
    // The comment gets the headers through proxies at once.
    let opening = stream::iter([sse::Event::default().comment(format!("after {after}"))]);
    Ok(Sse::new(opening.chain(events).map(Ok).take_until(closing)).keep_alive(KeepAlive::default()))
}
