//! The databases that jobs read. They are only ever read.
//!
//! A read is a task that sends [`Rows`] down a short queue, so a slow consumer slows the query.
//! When the consumer leaves, the task stops the query on the server.

mod mysql;
mod postgres;
mod postgres_text;
mod server;
mod sink;
mod sqlite;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::JoinHandle;

use crate::config::{Database, SourceConfig};
use crate::model::{Error, Query, Result, Rows};
use sink::{Extent, Sink};

/// Chunks of rows between the database and the renderer.
const QUEUE: usize = 4;
/// How long stopping a query may take. It needs a new connection.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Source {
    name: String,
    database: Database,
    permits: Arc<Semaphore>,
}

impl Source {
    pub fn new(name: &str, config: &SourceConfig) -> Self {
        let permits = Arc::new(Semaphore::new(config.max_concurrent));
        Self { name: name.to_owned(), database: config.database.clone(), permits }
    }

    /// The rows of `query`. Nothing happens until its columns are asked for.
    pub fn read(&self, query: &Query) -> Reading {
        self.prepare(query, Extent::Rows)
    }

    /// The columns of `query`, which the database checks but does not run.
    pub async fn describe(&self, query: &Query) -> Result<Vec<String>> {
        let mut reading = self.prepare(query, Extent::Columns);
        let columns = reading.columns().await?;
        reading.next().await.map(|_| columns)
    }

    /// Connects, and does no more.
    pub async fn probe(&self) -> Result<()> {
        self.describe(&Query::parse("select 1", self.database.dialect())?).await.map(drop)
    }

    fn prepare(&self, query: &Query, extent: Extent) -> Reading {
        let (start, started) = oneshot::channel();
        let (queue, rows) = mpsc::channel(QUEUE);
        let (database, query) = (self.database.clone(), query.clone());
        let (place, permits) = (format!("source `{}`", self.name), self.permits.clone());
        let task = tokio::spawn(async move {
            let Ok(columns) = started.await else { return Ok(()) };
            let sink = Sink::new(extent, columns, queue);
            let _permit = tokio::select! {
                permit = permits.acquire() => permit,
                () = sink.abandoned() => return Ok(()),
            };
            let outcome = match database {
                Database::Postgres(at) => {
                    server::read::<postgres::Session>(&at, &query, sink).await
                }
                Database::Mysql(at) => server::read::<mysql::Session>(&at, &query, sink).await,
                Database::Sqlite(path) => sqlite::read(path, query, sink).await,
            };
            outcome.map_err(|error| error.within(place))
        });
        Reading { start: Some(start), rows, task: Some(task) }
    }
}

/// One query, under way.
pub struct Reading {
    start: Option<oneshot::Sender<oneshot::Sender<Vec<String>>>>,
    rows: mpsc::Receiver<Rows>,
    task: Option<JoinHandle<Result<()>>>,
}

impl Reading {
    /// Starts the query, and returns the names of its columns.
    pub async fn columns(&mut self) -> Result<Vec<String>> {
        let (sender, columns) = oneshot::channel();
        if let Some(start) = self.start.take() {
            _ = start.send(sender);
        }
        match columns.await {
            Ok(columns) => Ok(columns),
            Err(_) => self.outcome().await.and(Err(Error::permanent("the query has no columns"))),
        }
    }

    /// The next rows. `None` means that the database confirmed the end: a read that is cut off is
    /// an error, never a short result.
    pub async fn next(&mut self) -> Result<Option<Rows>> {
        match self.rows.recv().await {
            Some(rows) => Ok(Some(rows)),
            None => self.outcome().await.map(|()| None),
        }
    }

    /// Waits until the query, if it still runs, has been stopped on the server.
    pub async fn close(mut self) {
        self.start = None;
        self.rows.close();
        _ = tokio::time::timeout(STOP_TIMEOUT, self.outcome()).await;
    }

    async fn outcome(&mut self) -> Result<()> {
        let Some(task) = &mut self.task else { return Ok(()) };
        let outcome = task.await;
        self.task = None;
        outcome.map_err(Error::permanent)?
    }
}
