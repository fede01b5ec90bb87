//! The daemon's HTTP interface. Each route is declared once, for the router and for OpenAPI.

mod auth;
mod bloom;
mod body;
mod caches;
mod dashboard;
mod events;
mod future;
mod jobs;
mod keys;
mod metrics;
mod problem;
mod purges;
mod server;
mod sources;
mod view;

use std::sync::Arc;

use axum::extract::{FromRef, State};
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router, middleware};
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

pub use auth::{Tokens, read_token};

pub use metrics::Metrics;
pub use problem::Problem;
pub use purges::{KeyView, PurgeRequest};
pub use server::{Server, Tls};
pub use sources::SourceView;
pub use view::{Concern, JobState, JobView};

use crate::engine::{Engine, Feed, Lookups, Purger, Relay, Standing};
use crate::scheduler::Handle;
use crate::state;

/// All that the routes work with.
pub struct Api {
    pub engine: Arc<Engine>,
    pub state: state::State,
    pub scheduler: Handle,
    pub purger: Arc<Purger>,
    pub lookups: Lookups,
    pub feed: Arc<Feed>,
    pub relay: Relay,
    pub metrics: Arc<Metrics>,
    pub tokens: Tokens,
    /// Ends the event streams.
    pub closing: CancellationToken,
    /// For event streams, which must never take all connections.
    pub streams: Arc<Semaphore>,
}

impl Api {
    pub const STREAMS: usize = 256;
}

/// The [`Api`] of the configuration in force. A request keeps the one that it began with.
#[derive(Clone)]
pub struct Live(pub watch::Receiver<Arc<Api>>);

impl FromRef<Live> for Arc<Api> {
    fn from_ref(live: &Live) -> Self {
        live.0.borrow().clone()
    }
}

type Shared = State<Arc<Api>>;

#[derive(OpenApi)]
#[openapi(info(title = "preheat"), security(("token" = [])))]
struct Document;

fn router(api: Live) -> Router {
    let guarded = OpenApiRouter::new()
        .routes(routes!(jobs::list))
        .routes(routes!(jobs::show))
        .routes(routes!(jobs::runs))
        .routes(routes!(jobs::run))
        .routes(routes!(jobs::pause))
        .routes(routes!(jobs::resume))
        .routes(routes!(jobs::cancel))
        .routes(routes!(jobs::controls))
        .routes(routes!(future::schedule))
        .routes(routes!(future::expiries))
        .routes(routes!(auth::whose))
        .routes(routes!(bloom::add))
        .routes(routes!(bloom::check))
        .routes(routes!(bloom::download))
        .routes(routes!(keys::read))
        .routes(routes!(caches::list))
        .routes(routes!(sources::list))
        .routes(routes!(sources::pause))
        .routes(routes!(sources::resume))
        .routes(routes!(purges::purge))
        .routes(routes!(purges::list))
        .routes(routes!(purges::explain))
        .routes(routes!(events::stream));
    let (router, mut document) = OpenApiRouter::with_openapi(Document::openapi())
        .routes(routes!(healthz))
        .routes(routes!(readyz))
        .routes(routes!(metrics::scrape))
        .merge(guarded)
        .split_for_parts();
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", bearer);
    // axum marks a parameter that may hold slashes with a star, which OpenAPI does not know.
    document.paths.paths = document
        .paths
        .paths
        .into_iter()
        .map(|(path, item)| (path.replace("{*", "{"), item))
        .collect();
    let document = Json(serde_json::to_value(document).unwrap_or_default());
    router
        .route("/openapi.json", get(move || std::future::ready(document.clone())))
        .merge(dashboard::routes())
        .layer(middleware::from_fn_with_state(api.clone(), auth::admit))
        .layer(middleware::map_response(problem::dress))
        .with_state(api)
}

/// For the time before the state database is up.
fn unready_router() -> Router {
    let unready = async || {
        Problem::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "the daemon is waiting for its state database",
        )
    };
    Router::new().route("/healthz", get(healthz)).fallback(unready)
}

/// Whether the process is alive.
#[utoipa::path(get, path = "/healthz", security(()), responses((status = OK, body = String)))]
async fn healthz() -> &'static str {
    "ok\n"
}

/// Whether the state database and every cache answer.
#[utoipa::path(get, path = "/readyz", security(()), responses((status = OK, body = String), (status = SERVICE_UNAVAILABLE, body = Problem)))]
async fn readyz(State(api): Shared) -> Result<&'static str, Problem> {
    let unready =
        |what| Problem::new(StatusCode::SERVICE_UNAVAILABLE, format!("{what} does not answer"));
    api.state.position().await.map_err(|_| unready("the state database"))?;
    let mut standings = api.engine.catalog().caches.keys().map(|cache| api.engine.standing(cache));
    if standings.all(Standing::is_up) { Ok("ok\n") } else { Err(unready("a cache")) }
}
