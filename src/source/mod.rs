//! The databases, APIs and sitemaps that jobs read. They are only ever read.
//!
//! A read is a task that sends [`Rows`] down a short queue, so a slow consumer slows the query.
//! When the consumer leaves, the task stops the query on the server.
//!
//! Each source has its own connections, permits, rate limit and breaker, so that a slow one
//! stalls no other.

mod breaker;
pub mod changes;
mod convoy;
mod cursor;
mod json;
mod lookup;
mod mysql;
mod narrow;
mod postgres;
mod postgres_text;
mod reading;
mod server;
mod sink;
mod sitemap;
mod sqlite;
mod tables;
mod throttle;

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;

use crate::config::{Endpoint, SourceConfig};
use crate::http::Web;
use crate::model::{Dialect, Error, Input, Pause, Query, Result};
pub use breaker::Breaker;
pub use convoy::Company;
pub use cursor::Polling;
pub use narrow::Narrowing;
pub use reading::Reading;
use server::Pool;
use sink::{Extent, Sink};
use throttle::Throttle;

/// Bytes of rows between the database and the renderer. That is enough for the database to go on
/// while the ledger is loaded, or while the processors are busy with the cache.
const QUEUE: usize = 12 * 1024 * 1024;

pub struct Source {
    name: String,
    config: SourceConfig,
    usual: Server,
    primary: Option<Server>,
    permits: Arc<Semaphore>,
    throttle: Arc<Throttle>,
    pause: watch::Sender<Option<Pause>>,
    convoys: convoy::Convoys,
}

/// A replica and its primary fail apart, so each has a breaker.
#[derive(Clone)]
struct Server {
    backend: Backend,
    breaker: Arc<Mutex<Breaker>>,
}

#[derive(Clone)]
enum Backend {
    Postgres(Arc<Pool<postgres::Session>>),
    Mysql(Arc<Pool<mysql::Session>>),
    Sqlite(PathBuf),
    Web(Arc<Web>),
}

impl Server {
    fn new(name: &str, endpoint: &Endpoint, web: &Arc<Web>) -> Self {
        let backend = match endpoint {
            Endpoint::Postgres(server) => Backend::Postgres(Pool::new(server)),
            Endpoint::Mysql(server) => Backend::Mysql(Pool::new(server)),
            Endpoint::Sqlite(path) => Backend::Sqlite(path.clone()),
            Endpoint::Web(_) => Backend::Web(web.clone()),
        };
        Self { backend, breaker: Arc::new(Breaker::of(name).into()) }
    }
}

/// How new the rows have to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freshness {
    /// A replica will do.
    MayLag,
    Latest,
}

impl Source {
    /// After a reload it shares with the source `before` it all that has not changed, so that old
    /// and new runs together keep to the limits.
    pub fn new(name: &str, config: &SourceConfig, web: &Arc<Web>, before: Option<&Self>) -> Self {
        let (servers, limits) = ((&config.endpoint, &config.primary), config.limits);
        let (usual, primary) = match before {
            Some(old) if (&old.config.endpoint, &old.config.primary) == servers => {
                (old.usual.clone(), old.primary.clone())
            }
            _ => (
                Server::new(name, &config.endpoint, web),
                config.primary.as_ref().map(|primary| Server::new(name, primary, web)),
            ),
        };
        let permits = before
            .filter(|old| old.config.limits.max_concurrent == limits.max_concurrent)
            .map_or_else(
                || Semaphore::new(limits.max_concurrent).into(),
                |old| old.permits.clone(),
            );
        let throttle = before.map_or_else(Arc::default, |old| old.throttle.clone());
        throttle.set(limits.max_rows_per_second);
        let pause = before.map(|old| old.pause.clone()).unwrap_or_default();
        Self {
            name: name.to_owned(),
            config: config.clone(),
            usual,
            primary,
            permits,
            throttle,
            pause,
            convoys: Default::default(),
        }
    }

    /// That of the server which full runs usually read.
    pub fn breaker(&self) -> Breaker {
        self.usual.breaker.lock().clone()
    }

    /// How many of its permits are in use.
    pub fn queries(&self) -> usize {
        self.config.limits.max_concurrent - self.permits.available_permits()
    }

    /// Fails if the breaker would let no narrowed read through now.
    pub fn check_breaker(&self) -> Result<()> {
        let mut breaker = self.primary.as_ref().unwrap_or(&self.usual).breaker.lock().clone();
        breaker
            .admit(Utc::now())
            .map_err(|error| error.within(format_args!("source `{}`", self.name)))
    }

    pub fn allow_trial(&self) {
        for server in self.primary.iter().chain([&self.usual]) {
            server.breaker.lock().allow_trial(Utc::now());
        }
    }

    pub fn pause(&self) -> Option<Pause> {
        *self.pause.borrow()
    }

    /// Tells this process of the pause that the state database has on record.
    pub fn set_pause(&self, pause: Option<Pause>) {
        self.pause.send_if_modified(|known| std::mem::replace(known, pause) != pause);
    }

    /// Returns when the source is paused. Whoever is reading it must then stop.
    pub async fn paused(&self) -> Error {
        let holds = |pause: &Option<Pause>| pause.is_some_and(|pause| pause.holds_at(Utc::now()));
        _ = self.pause.subscribe().wait_for(holds).await;
        Error::passing(format!("source `{}` is paused", self.name))
            .help(format!("end that with `preheat resume --source {}`", self.name))
    }

    /// Closes the connections that are kept, or the server would log them as aborted.
    pub async fn close(&self) {
        for server in self.primary.iter().chain([&self.usual]) {
            match &server.backend {
                Backend::Postgres(pool) => pool.close_idle(Duration::ZERO).await,
                Backend::Mysql(pool) => pool.close_idle(Duration::ZERO).await,
                Backend::Sqlite(_) | Backend::Web(_) => {}
            }
        }
    }

    /// Whether [`Freshness::MayLag`] reads a replica.
    pub fn may_lag(&self) -> bool {
        self.primary.is_some()
    }

    /// The rows of `input`. Nothing happens until it is started.
    pub fn read(&self, input: &Input, freshness: Freshness) -> Reading {
        self.prepare(input, freshness, Extent::Rows)
    }

    /// As [`Self::read`], by one query for all of the `company` that start at about the same time.
    pub fn read_with(&self, company: Company, input: &Input, freshness: Freshness) -> Reading {
        if company.copies < 2 {
            return self.read(input, freshness);
        }
        let (convoys, readings) = (
            self.convoys.clone(),
            [Freshness::MayLag, Freshness::Latest].map(|it| self.read(input, it)),
        );
        self.spawn(freshness, Extent::Rows, move |sink, _| async move {
            convoys.join(company, sink, freshness, readings).await
        })
    }

    /// At least the latest rows of `input` that `narrowing` describes, and maybe others.
    pub fn read_narrowed(&self, input: &Input, narrowing: Narrowing) -> Reading {
        self.prepare(input, Freshness::Latest, Extent::Narrowed(narrowing))
    }

    /// The columns of `input`. A database checks a query and does not run it; a host is asked for one page.
    pub async fn describe(&self, input: &Input) -> Result<Vec<String>> {
        self.prepare(input, Freshness::MayLag, Extent::Columns).only_columns().await
    }

    /// Connects, to the primary too, and does no more.
    pub async fn probe(&self) -> Result<()> {
        let Some(dialect) = self.config.endpoint.dialect() else { return Ok(()) };
        let query = Input::Sql(Query::parse("select 1", dialect)?);
        if self.may_lag() {
            self.prepare(&query, Freshness::Latest, Extent::Columns).only_columns().await?;
        }
        self.describe(&query).await.map(drop)
    }

    fn prepare(&self, input: &Input, freshness: Freshness, extent: Extent) -> Reading {
        let (place, permits, input) =
            (format!("source `{}`", self.name), self.permits.clone(), input.clone());
        self.spawn(freshness, extent, |sink, Server { backend, breaker }| async move {
            let _permit = tokio::select! {
                permit = permits.acquire() => permit,
                () = sink.abandoned() => return Ok(()),
            };
            breaker.lock().admit(Utc::now()).map_err(|error| error.within(&place))?;
            let outcome = match (backend, input) {
                (Backend::Postgres(pool), Input::Sql(query)) => pool.read(&query, sink).await,
                (Backend::Mysql(pool), Input::Sql(query)) => pool.read(&query, sink).await,
                (Backend::Sqlite(path), Input::Sql(query)) => sqlite::read(path, query, sink).await,
                (Backend::Web(web), Input::Json(json)) => {
                    on_a_thread(sink, move |sink, cancel| json::read(&web, &json, sink, cancel))
                        .await
                }
                (Backend::Web(web), Input::Sitemap(map)) => {
                    on_a_thread(sink, move |sink, cancel| sitemap::read(&web, &map, sink, cancel))
                        .await
                }
                _ => Err(Self::of_another_kind()),
            };
            if outcome != Err(Sink::unwanted()) {
                breaker.lock().note(outcome.as_ref().err(), Utc::now());
            }
            outcome.map_err(|error| error.within(place))
        })
    }

    fn dialect(&self) -> Result<Dialect> {
        self.config.endpoint.dialect().ok_or_else(Self::of_another_kind)
    }

    /// The configuration allows no job that would meet this.
    fn of_another_kind() -> Error {
        Error::permanent("it is not the kind of source that the job needs")
    }

    /// A reading that has `fill` called when it is started.
    fn spawn<F>(
        &self,
        freshness: Freshness,
        extent: Extent,
        fill: impl FnOnce(Sink, Server) -> F + Send + 'static,
    ) -> Reading
    where
        F: Future<Output = Result<()>> + Send,
    {
        let ((start, started), (announce, columns)) = (oneshot::channel(), oneshot::channel());
        let (queue, rows) = mpsc::unbounded_channel();
        let primary = self.primary.as_ref().filter(|_| freshness == Freshness::Latest);
        let server = primary.unwrap_or(&self.usual).clone();
        let breaker = server.breaker.clone();
        let sink = Sink::new(extent, announce, queue, self.throttle.clone(), breaker.clone());
        let task = tokio::spawn(async move {
            let Ok(()) = started.await else { return Ok(()) };
            fill(sink, server).await
        });
        Reading {
            start: Some(start),
            rows,
            columns,
            task: Some(task),
            breaker,
            has_rows: false,
            names: None,
            gathered: VecDeque::new(),
        }
    }
}

/// Has `read` fill `sink`, and cancels it when the consumer leaves.
async fn on_a_thread(
    sink: Sink,
    read: impl FnOnce(Sink, CancellationToken) -> Result<()> + Send + 'static,
) -> Result<()> {
    let (cancel, abandoned) = (CancellationToken::new(), sink.abandoned());
    let _cancelling = cancel.clone().drop_guard();
    tokio::select! {
        outcome = tokio::task::spawn_blocking(|| read(sink, cancel)) => outcome.map_err(Error::permanent)?,
        () = abandoned => Err(Sink::unwanted()),
    }
}
