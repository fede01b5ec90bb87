//! `/v1/sources`

use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::{Extension, Json};
use chrono::Utc;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::jobs::PauseOptions;
use super::{Api, Problem, Shared};
use crate::engine::Engine;
use crate::model::{Actor, Pause, Time, closest};
use crate::source::changes::Usage;
use crate::state::Target;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct SourceView {
    pub name: String,
    pub paused: bool,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub paused_until: Option<Time>,
    pub breaker_open: bool,
    /// The failure that keeps the breaker open.
    pub error: Option<String>,
    /// This daemon's queries under way.
    pub queries: usize,
    /// Its replication slot, if it has one.
    pub slot: Option<Usage>,
}

impl SourceView {
    fn of(engine: &Engine, name: &str) -> Self {
        let source = &engine.sources()[name];
        let (pause, open) =
            (source.pause().filter(|pause| pause.holds_at(Utc::now())), source.breaker().open);
        Self {
            name: name.to_owned(),
            paused: pause.is_some(),
            paused_until: pause.and_then(Pause::end),
            breaker_open: open.is_some(),
            error: open.map(|open| open.cause),
            queries: source.queries(),
            slot: engine.slot_usage(name),
        }
    }
}

impl Api {
    pub(super) fn source_views(&self) -> Vec<SourceView> {
        self.engine.sources().keys().map(|name| SourceView::of(&self.engine, name)).collect()
    }

    async fn pause_source(
        &self,
        name: String,
        pause: Option<Pause>,
        actor: Actor,
    ) -> Result<Json<SourceView>, Problem> {
        let sources = self.engine.sources();
        sources.get(&name).ok_or_else(|| Problem {
            help: closest(&name, sources.keys().map(String::as_str))
                .map(|it| format!("did you mean `{it}`?")),
            ..Problem::new(StatusCode::NOT_FOUND, format!("there is no source `{name:.200}`"))
        })?;
        let action = if pause.is_some() { "pause" } else { "resume" };
        self.note_control(action, Target::Source(name.clone()), actor).await?;
        self.state.pause_source(&name, pause).await?;
        self.scheduler.look().await?;
        Ok(Json(SourceView::of(&self.engine, &name)))
    }
}

/// Every source.
#[utoipa::path(get, path = "/v1/sources", operation_id = "sources", responses((status = OK, body = Vec<SourceView>)))]
pub(super) async fn list(State(api): Shared) -> Json<Vec<SourceView>> {
    Json(api.source_views())
}

/// Cancels the daemon's queries of a source, and keeps it from making any.
#[utoipa::path(post, path = "/v1/sources/{name}/pause", operation_id = "pause_source", params(("name" = String, Path), PauseOptions), responses((status = OK, body = SourceView), (status = NOT_FOUND, body = Problem)))]
pub(super) async fn pause(
    State(api): Shared,
    Extension(actor): Extension<Actor>,
    Path(name): Path<String>,
    Query(options): Query<PauseOptions>,
) -> Result<Json<SourceView>, Problem> {
    api.pause_source(name, Some(options.pause()?), actor).await
}

/// Ends a source's pause.
#[utoipa::path(post, path = "/v1/sources/{name}/resume", operation_id = "resume_source", params(("name" = String, Path)), responses((status = OK, body = SourceView), (status = NOT_FOUND, body = Problem)))]
pub(super) async fn resume(
    State(api): Shared,
    Extension(actor): Extension<Actor>,
    Path(name): Path<String>,
) -> Result<Json<SourceView>, Problem> {
    api.pause_source(name, None, actor).await
}
