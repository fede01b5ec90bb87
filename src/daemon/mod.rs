//! The daemon: the scheduler, the API, the watch on the caches and the relay of events, until a
//! signal stops them.

mod generation;
mod memory;
mod signals;
mod systemd;

use std::cell::Cell;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

pub use memory::share_arenas;
pub use signals::Signals;

use crate::api::Server;
use crate::config::StateConfig;
use crate::engine::Engine;
use crate::model::{Report, Result, Retry};
use crate::scheduler::{Census, Scheduler, Shutdown};
use crate::state::State;
use generation::Generation;
use systemd::Systemd;

/// Returns after one of the `stops`, once the runs under way have ended. At each of the `reloads`
/// it reads the configuration again. `announce` hears of every run.
pub async fn run(
    engine: Arc<Engine>,
    stops: &mut Signals,
    reloads: &mut Signals,
    mut announce: impl FnMut(&Report),
) -> Result<()> {
    let (systemd, catalog) = (Systemd::new(), engine.catalog());
    let server = Arc::new(Server::bind(&catalog.admin).await?);
    let state = tokio::select! {
        state = open_state(&catalog.state, &server, &systemd) => state?,
        () = stops.next() => return Ok(()),
    };
    state.enlist(&server.address.to_string()).await?;
    let (closing, shutdown) = (CancellationToken::new(), Shutdown::default());
    let (scheduler, handle) = Scheduler::new(engine.clone(), state.clone()).await?;
    let mut generation = Generation::first(engine.clone(), state, handle, &closing).await?;
    let serving = tokio::spawn(server.clone().serve(generation.live(), closing.clone()));
    tracing::info!(listen = %server.address, jobs = catalog.first_copies().count(), "started");
    systemd.ready();
    drop(engine);

    let (metrics, has_worked) = (generation.api().metrics.clone(), Cell::new(true));
    let note = |report: &Report| {
        has_worked.set(true);
        metrics.note_run(report);
        announce(report);
    };
    let pulse = |census: Census| {
        systemd.pulse(&systemd::status(census, metrics.is_current()));
        if census.running == 0 && has_worked.take() {
            memory::give_back();
        }
    };
    let reloading = async {
        loop {
            tokio::select! {
                () = reloads.next(), if !shutdown.drain.is_cancelled() => {}
                never = generation.crash() => return never,
            }
            if !shutdown.drain.is_cancelled() {
                systemd.reloading();
                generation.reload(&server, &closing).await;
                systemd.ready();
                has_worked.set(true);
            }
        }
    };
    let outcome = tokio::select! {
        outcome = scheduler.run(&shutdown, note, (systemd.period(), pulse)) => outcome,
        never = stops.shut_down(&shutdown, || systemd.stopping()) => match never {},
        never = reloading => match never {},
    };

    closing.cancel();
    _ = serving.await;
    generation.close().await;
    tracing::info!("stopped");
    outcome
}

/// Waits for a state database that is not up yet. Meanwhile the daemon counts as started, so that
/// it holds up no boot, and the API says that it is not ready.
async fn open_state(config: &StateConfig, server: &Server, systemd: &Systemd) -> Result<State> {
    let error = match State::open(config).await {
        Err(error) if error.retry == Retry::Passing => error,
        outcome => return outcome,
    };
    tracing::warn!("waiting for the state database: {error}");
    systemd.ready();
    let retrying = async {
        loop {
            sleep(Duration::from_millis(500)).await;
            match State::open(config).await {
                Err(error) if error.retry == Retry::Passing => {}
                outcome => return outcome,
            }
        }
    };
    let pulsing = async {
        loop {
            systemd.pulse(&format!("waiting: {error}"));
            sleep(systemd.period()).await;
        }
    };
    let (_, never): ((), Infallible) = tokio::select! {
        outcome = retrying => return outcome,
        never = async { tokio::join!(server.serve_unready(), pulsing) } => never,
    };
    match never {}
}
