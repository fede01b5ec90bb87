//! All of the daemon that is built from one reading of the configuration.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::api::{Api, Live, Metrics, Server, Tls, Tokens};
use crate::cache::Heartbeat;
use crate::config::{Catalog, Level, Problem};
use crate::engine::{Engine, Feed, Lookups, Purger, Relay};
use crate::model::Result;
use crate::scheduler::Handle;
use crate::state::State;

const TRIM_EVERY: Duration = Duration::from_secs(60);
/// How long the last events get to reach the caches.
const LAST_WORDS: Duration = Duration::from_secs(3);

pub(super) struct Generation {
    api: watch::Sender<Arc<Api>>,
    tasks: JoinSet<Infallible>,
}

impl Generation {
    pub async fn first(
        engine: Arc<Engine>,
        state: State,
        scheduler: Handle,
        closing: &CancellationToken,
    ) -> Result<Self> {
        let api = Arc::new(Api {
            purger: Purger::start(engine.clone(), state.clone()),
            lookups: Lookups::new(engine.clone(), &state),
            feed: Arc::new(Feed::open(state.clone()).await?),
            relay: Relay::to_all(engine.clone(), state.clone()).await?,
            metrics: Arc::new(Metrics::default()),
            tokens: Tokens::load(&engine.catalog().admin)?,
            closing: closing.child_token(),
            streams: Arc::new(Semaphore::new(Api::STREAMS)),
            engine,
            state,
            scheduler,
        });
        api.engine.settle(&api.purger, Heartbeat::Beat).await;
        Ok(Self { tasks: start_tasks(&api), api: watch::Sender::new(api) })
    }

    pub fn api(&self) -> Arc<Api> {
        self.api.borrow().clone()
    }

    pub fn live(&self) -> Live {
        Live(self.api.subscribe())
    }

    /// Returns only by a panic of one of the tasks: without it, the daemon would break its promises.
    pub async fn crash(&mut self) -> Infallible {
        match self.tasks.join_next().await {
            Some(Err(crash)) => std::panic::resume_unwind(crash.into_panic()),
            _ => std::future::pending().await,
        }
    }

    /// Reads the configuration again, and goes by it. If anything is wrong with it, nothing changes.
    pub async fn reload(&mut self, server: &Server, closing: &CancellationToken) {
        let old = self.api();
        let outcome = self.succeed(&old, server, closing).await;
        old.metrics.note_reload(outcome.is_ok());
        let Err(problems) = outcome else {
            let api = self.api();
            api.engine.catalog().warnings.iter().for_each(log);
            return tracing::info!(jobs = api.engine.catalog().first_copies().count(), "reloaded");
        };
        problems.iter().for_each(log);
        tracing::error!("the configuration was not reloaded; the old one stays");
    }

    async fn succeed(
        &mut self,
        old: &Api,
        server: &Server,
        closing: &CancellationToken,
    ) -> Result<(), Vec<Problem>> {
        let catalog = Catalog::load(&old.engine.catalog().path, Utc::now())?;
        let fixed = catalog.needs_restart(old.engine.catalog());
        if !fixed.is_empty() {
            return Err(fixed);
        }
        let engine = old.engine.successor(catalog.compact());
        let building = async {
            let admin = &engine.catalog().admin;
            let (tls, tokens) = (Tls::load(admin)?, Tokens::load(admin)?);
            let relay = old.relay.successor(engine.clone()).await?;
            old.scheduler.reload(engine.clone()).await.map(|()| (tls, tokens, relay))
        };
        let (tls, tokens, relay) =
            building.await.map_err(|error| vec![Problem::new(Level::Error, error, None)])?;

        // An event stream must not outlast the token that it was opened with.
        let keeps_streams = tokens == old.tokens;
        let api = Arc::new(Api {
            purger: old.purger.successor(engine.clone()),
            closing: if keeps_streams { old.closing.clone() } else { closing.child_token() },
            lookups: Lookups::new(engine.clone(), &old.state),
            state: old.state.clone(),
            scheduler: old.scheduler.clone(),
            feed: old.feed.clone(),
            metrics: old.metrics.clone(),
            streams: old.streams.clone(),
            engine,
            relay,
            tokens,
        });
        self.tasks.shutdown().await;
        self.tasks = start_tasks(&api);
        self.api.send_replace(api);
        server.renew(tls);
        if !keeps_streams {
            old.closing.cancel();
        }
        Ok(())
    }

    pub async fn close(mut self) {
        self.tasks.shutdown().await;
        let api = self.api();
        let last_words = async {
            let heartbeat =
                if api.state.roster().size() > 1 { Heartbeat::Keep } else { Heartbeat::Stop };
            let handing_over = async {
                _ = api.relay.flush().await;
                api.state.resign().await
            };
            _ = tokio::join!(handing_over, api.engine.settle(&api.purger, heartbeat));
            tokio::join!(api.engine.close(), api.state.close());
        };
        _ = tokio::time::timeout(LAST_WORDS, last_words).await;
    }
}

fn start_tasks(api: &Arc<Api>) -> JoinSet<Infallible> {
    let (mut tasks, [watcher, sampler, follower, relay, trimmer, poller, tracker, attendant]) =
        (JoinSet::new(), [(); 8].map(|()| api.clone()));
    tasks.spawn(async move { watcher.engine.watch(&watcher.purger).await });
    tasks.spawn(async move { sampler.engine.watch_evictions(&sampler.state).await });
    tasks.spawn(async move { poller.state.poll().await });
    tasks.spawn(async move { tracker.engine.track(&tracker.state).await });
    tasks.spawn(async move { attendant.state.attend().await });
    tasks.spawn(async move { follower.feed.follow().await });
    tasks.spawn(async move { relay.relay.run(&relay.feed).await });
    tasks.spawn(async move {
        loop {
            if let Err(error) = trimmer.state.trim(Utc::now()).await {
                tracing::warn!("cannot forget old purges and events: {error}");
            }
            tokio::time::sleep(TRIM_EVERY).await;
        }
    });
    tasks
}

fn log(Problem { level, message, location, help, .. }: &Problem) {
    let place = location.as_ref().map_or_else(String::new, |location| format!("{location}: "));
    match level {
        Level::Error => tracing::error!(help, "{place}{message}"),
        Level::Warning => tracing::warn!(help, "{place}{message}"),
    }
}
