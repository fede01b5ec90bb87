//! The daemon: the scheduler and the HTTP interface, until a signal stops them.

mod signals;

use std::sync::Arc;

use tokio::net::TcpListener;

pub use signals::Signals;

use crate::api;
use crate::engine::Engine;
use crate::model::{Error, Report, Result};
use crate::scheduler::{Scheduler, Shutdown};
use crate::state::State;

/// Returns after a signal, once the runs under way have ended. `announce` hears of every run.
pub async fn run(
    engine: Arc<Engine>,
    signals: &mut Signals,
    announce: impl FnMut(&Report),
) -> Result<()> {
    let catalog = engine.catalog();
    let cannot_listen = |error| {
        Error::permanent(format!("cannot listen on {}: {error}", catalog.listen))
            .help("stop the daemon that is running, or set another `listen` under [admin]")
    };
    let listener = TcpListener::bind(catalog.listen).await.map_err(cannot_listen)?;
    let listen = listener.local_addr().map_err(cannot_listen)?;
    let state = State::open(&catalog.state).await?;
    tracing::info!(%listen, jobs = catalog.jobs.len(), "started");

    let shutdown = Shutdown::default();
    let outcome = tokio::select! {
        outcome = Scheduler::new(engine.clone(), state.clone()).run(&shutdown, announce) => outcome,
        outcome = api::serve(listener) => outcome.map_err(cannot_listen),
        never = signals.shut_down(&shutdown) => match never {},
    };
    state.close().await;
    tracing::info!("stopped");
    outcome
}
