//! The databases that jobs read. They are only ever read.
//!
//! A read is a task that sends [`Rows`] down a short queue, so a slow consumer slows the query.
//! When the consumer leaves, the task stops the query on the server.

mod mysql;
mod narrow;
mod postgres;
mod postgres_text;
mod server;
mod sink;
mod sqlite;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::task::JoinHandle;

use crate::config::{Database, SourceConfig};
use crate::model::{Dialect, Error, Query, Result, Rows};
pub use narrow::Narrowing;
use server::Pool;
use sink::{Extent, Sink};

/// Bytes of rows between the database and the renderer. That is enough for the database to go on
/// while the ledger is loaded, or while the processors are busy with the cache.
const QUEUE: usize = 12 * 1024 * 1024;
/// How long stopping a query may take. It needs a new connection.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Source {
    name: String,
    dialect: Dialect,
    usual: Backend,
    primary: Option<Backend>,
    permits: Arc<Semaphore>,
}

#[derive(Clone)]
enum Backend {
    Postgres(Arc<Pool<postgres::Session>>),
    Mysql(Arc<Pool<mysql::Session>>),
    Sqlite(PathBuf),
}

/// How new the rows have to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freshness {
    /// A replica will do.
    MayLag,
    Latest,
}

impl Source {
    pub fn new(name: &str, config: &SourceConfig) -> Self {
        let backend = |database: &Database| match database {
            Database::Postgres(server) => Backend::Postgres(Pool::new(server)),
            Database::Mysql(server) => Backend::Mysql(Pool::new(server)),
            Database::Sqlite(path) => Backend::Sqlite(path.clone()),
        };
        Self {
            name: name.to_owned(),
            dialect: config.database.dialect(),
            usual: backend(&config.database),
            primary: config.primary.as_ref().map(backend),
            permits: Arc::new(Semaphore::new(config.max_concurrent)),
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
        let query = Query::parse("select 1", self.dialect)?;
        if self.may_lag() {
            self.prepare(&query, Freshness::Latest, Extent::Columns).only_columns().await?;
        }
        self.describe(&query).await.map(drop)
    }

    fn prepare(&self, query: &Query, freshness: Freshness, extent: Extent) -> Reading {
        let ((start, started), (announce, columns)) = (oneshot::channel(), oneshot::channel());
        let (queue, rows) = mpsc::unbounded_channel();
        let primary = self.primary.as_ref().filter(|_| freshness == Freshness::Latest);
        let (backend, query) = (primary.unwrap_or(&self.usual).clone(), query.clone());
        let (place, permits) = (format!("source `{}`", self.name), self.permits.clone());
        let task = tokio::spawn(async move {
            let Ok(()) = started.await else { return Ok(()) };
            let sink = Sink::new(extent, announce, queue);
            let _permit = tokio::select! {
                permit = permits.acquire() => permit,
                () = sink.abandoned() => return Ok(()),
            };
            let outcome = match backend {
                Backend::Postgres(pool) => pool.read(&query, sink).await,
                Backend::Mysql(pool) => pool.read(&query, sink).await,
                Backend::Sqlite(path) => sqlite::read(path, query, sink).await,
            };
            outcome.map_err(|error| error.within(place))
        });
        Reading { start: Some(start), rows, columns, task: Some(task) }
    }
}

/// One query, under way.
pub struct Reading {
    start: Option<oneshot::Sender<()>>,
    rows: mpsc::UnboundedReceiver<(Rows, OwnedSemaphorePermit)>,
    columns: oneshot::Receiver<Vec<String>>,
    task: Option<JoinHandle<Result<()>>>,
}

impl Reading {
    /// Starts the query, unless it has been.
    pub fn start(&mut self) {
        if let Some(start) = self.start.take() {
            _ = start.send(());
        }
    }

    /// Starts the query, and returns the names of its columns. Call it once.
    pub async fn columns(&mut self) -> Result<Vec<String>> {
        self.start();
        match (&mut self.columns).await {
            Ok(columns) => Ok(columns),
            Err(_) => self.outcome().await.and(Err(Error::permanent("the query has no columns"))),
        }
    }

    /// The next rows. `None` means that the database confirmed the end: a read that is cut off is
    /// an error, never a short result.
    pub async fn next(&mut self) -> Result<Option<Rows>> {
        match self.rows.recv().await {
            Some((rows, _room)) => Ok(Some(rows)),
            None => self.outcome().await.map(|()| None),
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
