//! The daemon's HTTP interface.

use axum::Router;
use axum::routing::get;
use tokio::net::TcpListener;

/// Answers requests until it is dropped.
pub async fn serve(listener: TcpListener) -> std::io::Result<()> {
    axum::serve(listener, Router::new().route("/healthz", get(|| async { "ok\n" }))).await
}
