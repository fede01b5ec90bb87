//! The databases that jobs read. They are only ever read.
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
mod lookup;
mod mysql;
mod narrow;
mod postgres;
mod postgres_text;
mod server;
mod sink;
mod sqlite;
mod throttle;

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch};
use tokio::task::JoinHandle;

use crate::config::{Database, SourceConfig};
use crate::model::{Error, Pause, Query, Result, Rows};
pub use breaker::Breaker;
pub use convoy::Company;
pub use cursor::Polling;
pub use narrow::Narrowing;
use server::Pool;
use sink::{Extent, Sink};
use throttle::Throttle;

/// Bytes of rows between the database and the renderer. That is enough for the database to go on
/// while the ledger is loaded, or while the processors are busy with the cache.
const QUEUE: usize = 12 * 1024 * 1024;
/// How long stopping a query may take. It needs a new connection.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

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
}

impl Server {
    fn new(name: &str, database: &Database) -> Self {
        let backend = match database {
            Database::Postgres(server) => Backend::Postgres(Pool::new(server)),
            Database::Mysql(server) => Backend::Mysql(Pool::new(server)),
            Database::Sqlite(path) => Backend::Sqlite(path.clone()),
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
    pub fn new(name: &str, config: &SourceConfig, before: Option<&Self>) -> Self {
        let (servers, limits) = ((&config.database, &config.primary), config.limits);
        let (usual, primary) = match before {
            Some(old) if (&old.config.database, &old.config.primary) == servers => {
                (old.usual.clone(), old.primary.clone())
            }
            _ => (
                Server::new(name, &config.database),
                config.primary.as_ref().map(|primary| Server::new(name, primary)),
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
                Backend::Sqlite(_) => {}
            }
        }
    }

    /// Whether [`Freshness::MayLag`] reads a replica.
    pub fn may_lag(&self) -> bool {
        self.primary.is_some()
    }

    /// The rows of `query`. Nothing happens until it is started.
    pub fn read(&self, query: &Query, freshness: Freshness) -> Reading {
        self.prepare(query, freshness, Extent::Rows)
    }

    /// As [`Self::read`], by one query for all of the `company` that start at about the same time.
    pub fn read_with(&self, company: Company, query: &Query, freshness: Freshness) -> Reading {
        if company.copies < 2 {
            return self.read(query, freshness);
        }
        let (convoys, readings) = (
            self.convoys.clone(),
            [Freshness::MayLag, Freshness::Latest].map(|it| self.read(query, it)),
        );
        self.spawn(freshness, Extent::Rows, move |sink, _| async move {
            convoys.join(company, sink, freshness, readings).await
        })
    }

    /// At least the latest rows of `query` that `narrowing` describes, and maybe others.
    pub fn read_narrowed(&self, query: &Query, narrowing: Narrowing) -> Reading {
        self.prepare(query, Freshness::Latest, Extent::Narrowed(narrowing))
    }

    /// The columns of `query`, which the database checks but does not run.
    pub async fn describe(&self, query: &Query) -> Result<Vec<String>> {
        self.prepare(query, Freshness::MayLag, Extent::Columns).only_columns().await
    }

    /// Connects, to the primary too, and does no more.
    pub async fn probe(&self) -> Result<()> {
        let query = Query::parse("select 1", self.config.database.dialect())?;
        if self.may_lag() {
            self.prepare(&query, Freshness::Latest, Extent::Columns).only_columns().await?;
        }
        self.describe(&query).await.map(drop)
    }

    fn prepare(&self, query: &Query, freshness: Freshness, extent: Extent) -> Reading {
        let (place, permits, query) =
            (format!("source `{}`", self.name), self.permits.clone(), query.clone());
        self.spawn(freshness, extent, |sink, Server { backend, breaker }| async move {
            let _permit = tokio::select! {
                permit = permits.acquire() => permit,
                () = sink.abandoned() => return Ok(()),
            };
            breaker.lock().admit(Utc::now()).map_err(|error| error.within(&place))?;
            let outcome = match backend {
                Backend::Postgres(pool) => pool.read(&query, sink).await,
                Backend::Mysql(pool) => pool.read(&query, sink).await,
                Backend::Sqlite(path) => sqlite::read(path, query, sink).await,
            };
            if outcome != Err(Sink::unwanted()) {
                breaker.lock().note(outcome.as_ref().err(), Utc::now());
            }
            outcome.map_err(|error| error.within(place))
        })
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

/// One query, under way.
pub struct Reading {
    start: Option<oneshot::Sender<()>>,
    rows: mpsc::UnboundedReceiver<(Rows, OwnedSemaphorePermit)>,
    columns: oneshot::Receiver<Vec<String>>,
    task: Option<JoinHandle<Result<()>>>,
    breaker: Arc<Mutex<Breaker>>,
    has_rows: bool,
    names: Option<Vec<String>>,
    gathered: VecDeque<Rows>,
}

impl Reading {
    /// Starts the query, unless it has been.
    pub fn start(&mut self) {
        if let Some(start) = self.start.take() {
            _ = start.send(());
        }
    }

    /// Starts the query, and returns the names of its columns.
    pub async fn columns(&mut self) -> Result<Vec<String>> {
        self.start();
        if let Some(names) = &self.names {
            return Ok(names.clone());
        }
        match (&mut self.columns).await {
            Ok(names) => Ok(self.names.insert(names).clone()),
            Err(_) => self.outcome().await.and(Err(Error::permanent("the query has no columns"))),
        }
    }

    /// The next rows. `None` means that the database confirmed the end: a read that is cut off is
    /// an error, never a short result.
    pub async fn next(&mut self) -> Result<Option<Rows>> {
        match self.gathered.pop_front() {
            Some(rows) => Ok(Some(rows)),
            None => self.receive().await,
        }
    }

    /// Reads all rows into memory, so that [`Self::next`] cannot fail.
    pub async fn gather(&mut self) -> Result<()> {
        while let Some(rows) = self.receive().await? {
            self.gathered.push_back(rows);
        }
        Ok(())
    }

    async fn receive(&mut self) -> Result<Option<Rows>> {
        match self.rows.recv().await {
            Some((rows, _room)) => {
                self.has_rows = true;
                Ok(Some(rows))
            }
            None => self.outcome().await.map(|()| None),
        }
    }

    /// Holds a run's `timeout` against the database, if that has not sent a row in all that time.
    pub fn note_timeout(&self, timeout: &Error) {
        if !self.has_rows && self.rows.is_empty() {
            self.breaker.lock().note(Some(timeout), Utc::now());
        }
    }

    /// Waits until the query, if it still runs, has been stopped on the server.
    pub async fn close(mut self) {
        self.start = None;
        self.rows.close();
        _ = tokio::time::timeout(STOP_TIMEOUT, self.outcome()).await;
    }

    async fn only_columns(mut self) -> Result<Vec<String>> {
        let columns = self.columns().await?;
        self.next().await.map(|_| columns)
    }

    async fn outcome(&mut self) -> Result<()> {
        let Some(task) = &mut self.task else { return Ok(()) };
        let outcome = task.await;
        self.task = None;
        outcome.map_err(Error::permanent)?
    }
}
