//! `/v1/caches`

use axum::Json;
use axum::extract::State;
use serde::Serialize;
use utoipa::ToSchema;

use super::{Problem, Shared};
use crate::model::Time;

/// A cache, or under the name `proxy:JOB` the proxy that a URL job purges.
#[derive(Serialize, ToSchema)]
pub(super) struct CacheHealth {
    name: String,
    /// Why it is away, or why its purges fail.
    error: Option<String>,
    help: Option<String>,
    pending_purges: usize,
    /// When the oldest of those was logged.
    #[schema(value_type = Option<String>, format = DateTime)]
    pending_since: Option<Time>,
}

/// Every cache and proxy.
#[utoipa::path(get, path = "/v1/caches", operation_id = "caches", responses((status = OK, body = Vec<CacheHealth>)))]
pub(super) async fn list(State(api): Shared) -> Result<Json<Vec<CacheHealth>>, Problem> {
    let pending = api.state.pending().await?;
    let health = |name: String| {
        let (pending_purges, oldest) = (pending.at(&name).count(), pending.at(&name).min());
        let refusal = || api.purger.proxy_error(&name).filter(|_| pending_purges > 0);
        let (error, help) = api
            .engine
            .watched(&name)
            .error
            .or_else(refusal)
            .map(|error| (error.message, error.help))
            .unzip();
        let pending_since = oldest.and_then(Time::from_timestamp_micros);
        CacheHealth { error, help: help.flatten(), pending_purges, pending_since, name }
    };
    Ok(Json(api.engine.catalog().purged_at().map(health).collect()))
}
