//! The daemon: the scheduler, the API, the keeper of purges and the relay of events, until a signal
//! stops them.

mod signals;

use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

pub use signals::Signals;

use crate::api::{Api, Metrics, Server, Tokens};
use crate::engine::{Engine, Feed, Purger, Relay};
use crate::model::{Report, Result};
use crate::scheduler::{Scheduler, Shutdown};
use crate::state::State;

const TRIM_EVERY: Duration = Duration::from_secs(60);
/// How long the last events get to reach the caches.
const LAST_WORDS: Duration = Duration::from_secs(3);

/// Returns after a signal, once the runs under way have ended. `announce` hears of every run.
pub async fn run(
    engine: Arc<Engine>,
    signals: &mut Signals,
    mut announce: impl FnMut(&Report),
) -> Result<()> {
    let catalog = engine.catalog();
    let server = Server::bind(&catalog.admin).await?;
    let state = State::open(&catalog.state).await?;
    let (scheduler, handle) = Scheduler::new(engine.clone(), state.clone());
    let api = Arc::new(Api {
        engine: engine.clone(),
        state: state.clone(),
        scheduler: handle,
        purger: Purger::start(engine.clone(), state.clone()),
        feed: Feed::open(state.clone()).await?,
        relay: Relay::to_all(engine.clone(), state.clone()).await?,
        metrics: Metrics::default(),
        tokens: Tokens::load(&catalog.admin)?,
        closing: CancellationToken::new(),
        streams: Arc::new(Semaphore::new(Api::STREAMS)),
    });
    api.purger.settle_marks().await;
    tracing::info!(listen = %server.address, jobs = catalog.jobs.len(), "started");

    let serving = tokio::spawn(server.serve(api.clone()));
    let mut background = start_background(&api);
    let shutdown = Shutdown::default();
    let scheduling = scheduler.run(&shutdown, |report| {
        api.metrics.note_run(report);
        announce(report);
    });
    let outcome = tokio::select! {
        outcome = scheduling => outcome,
        never = signals.shut_down(&shutdown) => match never {},
        // They end only by a panic, and a daemon without one of them would break its promises.
        Some(Err(crash)) = background.join_next() => std::panic::resume_unwind(crash.into_panic()),
    };

    api.closing.cancel();
    _ = serving.await;
    background.shutdown().await;
    _ = tokio::time::timeout(LAST_WORDS, async {
        _ = tokio::join!(api.relay.flush(), api.purger.settle_marks());
        state.close().await;
    })
    .await;
    tracing::info!("stopped");
    outcome
}

fn start_background(api: &Arc<Api>) -> JoinSet<std::convert::Infallible> {
    let (mut tasks, [keeper, follower, relay, trimmer]) =
        (JoinSet::new(), [(); 4].map(|()| api.clone()));
    tasks.spawn(async move { keeper.purger.keep().await });
    tasks.spawn(async move { follower.feed.follow().await });
    tasks.spawn(async move { relay.relay.run(&relay.feed).await });
    tasks.spawn(async move {
        loop {
            if let Err(error) = trimmer.state.trim(Utc::now()).await {
                tracing::warn!(%error, "cannot forget old purges and events");
            }
            tokio::time::sleep(TRIM_EVERY).await;
        }
    });
    tasks
}
