//! The consumer's end of a read.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};
use tokio::task::JoinHandle;

use super::Breaker;
use crate::model::{Error, Result, Rows};

/// How long stopping a query may take. It needs a new connection.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

/// One query, under way.
pub struct Reading {
    pub(super) start: Option<oneshot::Sender<()>>,
    pub(super) rows: mpsc::UnboundedReceiver<(Rows, OwnedSemaphorePermit)>,
    pub(super) columns: oneshot::Receiver<Vec<String>>,
    pub(super) task: Option<JoinHandle<Result<()>>>,
    pub(super) breaker: Arc<Mutex<Breaker>>,
    pub(super) has_rows: bool,
    pub(super) names: Option<Vec<String>>,
    pub(super) gathered: VecDeque<Rows>,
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

    pub(super) async fn only_columns(mut self) -> Result<Vec<String>> {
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
