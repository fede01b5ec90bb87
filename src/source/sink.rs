//! The database's end of a read: where a back end puts the columns and then the rows.

use std::sync::Arc;

use chrono::Utc;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::Instant;

use super::lookup::{Found, Statement};
use super::throttle::Throttle;
use super::{Breaker, Narrowing, QUEUE};
use crate::model::{Error, Result, Row, Rows};

/// How much of a query's result is wanted.
pub(super) enum Extent {
    Columns,
    Rows,
    Narrowed(Narrowing),
}

type Sieve = Box<dyn Fn(Row<'_>) -> bool + Send + Sync>;

pub(super) struct Sink {
    /// Tells the rows of the present statement that count.
    sieve: Option<Sieve>,
    pub found: Found,
    /// A key that has no row costs the database something too. So the rate is charged for each key
    /// of a lookup, and then not for as many rows.
    keys: usize,
    prepaid: usize,
    extent: Extent,
    columns: Option<oneshot::Sender<Vec<String>>>,
    queue: mpsc::UnboundedSender<(Rows, OwnedSemaphorePermit)>,
    /// What bounds the queue: a permit for each byte.
    room: Arc<Semaphore>,
    throttle: Arc<Throttle>,
    breaker: Arc<Mutex<Breaker>>,
}

impl Sink {
    pub fn new(
        extent: Extent,
        columns: oneshot::Sender<Vec<String>>,
        queue: mpsc::UnboundedSender<(Rows, OwnedSemaphorePermit)>,
        throttle: Arc<Throttle>,
        breaker: Arc<Mutex<Breaker>>,
    ) -> Self {
        let room = Arc::new(Semaphore::new(QUEUE));
        Self {
            sieve: None,
            found: Found::default(),
            keys: 0,
            prepaid: 0,
            extent,
            columns: Some(columns),
            queue,
            room,
            throttle,
            breaker,
        }
    }

    /// With a limit on the rate, how many rows to ask the database for at once.
    pub fn step(&self) -> Option<usize> {
        self.throttle.step()
    }

    pub fn narrowing(&self) -> Option<&Narrowing> {
        if let Extent::Narrowed(narrowing) = &self.extent { Some(narrowing) } else { None }
    }

    /// Announces the columns. Returns a buffer for the rows, if they are wanted.
    pub fn begin(&mut self, columns: Vec<String>) -> Result<Option<Rows>> {
        if columns.is_empty() {
            return Err(Error::permanent("the query returns no columns").help("write a SELECT"));
        }
        let rows = (!matches!(self.extent, Extent::Columns))
            .then(|| Rows::new(columns.len(), self.step().unwrap_or(usize::MAX)));
        if let Some(sender) = self.columns.take() {
            _ = sender.send(columns);
        }
        Ok(rows)
    }

    /// The rows that follow are those of `statement`. Returns its SQL.
    pub fn next_statement(&mut self, statement: &Statement) -> String {
        self.sieve = statement.sieve(self.found.clone()).map(|sieve| Box::new(sieve) as Sieve);
        (self.keys, self.prepaid) = (self.keys + statement.keys(), statement.keys());
        statement.sql()
    }

    /// Passes `rows` on, and waits while the queue is full or the rate is used up.
    pub async fn send(&mut self, rows: &mut Rows) -> Result<()> {
        // A long query that delivers is proof enough.
        self.breaker.lock().note_rows(Utc::now());
        let covered = self.prepaid.min(rows.iter().len());
        self.prepaid -= covered;
        let owed = std::mem::take(&mut self.keys) + rows.iter().len() - covered;
        let paid_at = self.throttle.charge(owed, Instant::now());
        if let Some(sieve) = &self.sieve {
            rows.retain(sieve);
        }
        self.hand_over(rows.take()).await?;
        let Some(paid_at) = paid_at else { return Ok(()) };
        tokio::select! {
            () = tokio::time::sleep_until(paid_at) => Ok(()),
            () = self.queue.closed() => Err(Self::unwanted()),
        }
    }

    /// Puts `rows` into the queue, as soon as that has room.
    pub fn hand_over(&self, rows: Rows) -> impl Future<Output = Result<()>> + use<> {
        let (room, queue) = (self.room.clone(), self.queue.clone());
        async move {
            let room = tokio::select! {
                room = room.acquire_many_owned(rows.size().min(QUEUE) as u32) => room.ok(),
                () = queue.closed() => None,
            };
            room.and_then(|room| queue.send((rows, room)).ok()).ok_or_else(Self::unwanted)
        }
    }

    /// As [`Self::send`], from a thread outside the runtime.
    pub fn blocking_send(&mut self, rows: &mut Rows) -> Result<()> {
        tokio::runtime::Handle::current().block_on(self.send(rows))
    }

    /// Resolves when the consumer has left.
    pub fn abandoned(&self) -> impl Future<Output = ()> + use<> {
        let queue = self.queue.clone();
        async move { queue.closed().await }
    }

    /// Tells, from any thread, whether the consumer has left.
    pub fn watcher(&self) -> impl Fn() -> bool + Send + use<> {
        let queue = self.queue.downgrade();
        move || queue.upgrade().is_none_or(|queue| queue.is_closed())
    }

    pub fn unwanted() -> Error {
        Error::passing("the read was cancelled")
    }
}
