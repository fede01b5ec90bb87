//! What reading PostgreSQL and reading MySQL have in common: connecting, stopping, and errors.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use sqlx::error::DatabaseError;
use tokio::time::{Instant, timeout};

use super::sink::Sink;
use crate::config::Server;
use crate::model::{Error, Query, Result, Retry};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a connection is kept after a read. Reads come in bursts, and logging in costs the
/// server many times what a small one does.
const LINGER: Duration = Duration::from_secs(10);
/// How long a kept connection may take to show that it still works.
const REUSE_TIMEOUT: Duration = Duration::from_secs(2);

/// One connection to a database server.
pub(super) trait Session: Sized + Send + 'static {
    /// Tells a session from every other, even behind a load balancer.
    type Id;

    async fn connect(server: &Server) -> sqlx::Result<Self>;

    /// Begins a read-only transaction.
    async fn begin(&mut self) -> sqlx::Result<Self::Id>;

    async fn stream(&mut self, query: &Query, sink: &mut Sink) -> Result<()>;

    /// Stops the query of another session.
    async fn stop(&mut self, other: Self::Id) -> sqlx::Result<()>;

    /// Ends the transaction.
    async fn end(&mut self) -> sqlx::Result<()>;

    fn close(self) -> impl Future<Output = sqlx::Result<()>> + Send;

    fn retry(error: &dyn DatabaseError) -> Retry;

    /// The failure in the database's own words.
    fn explain(error: sqlx::Error) -> Error {
        match error {
            sqlx::Error::Database(error) => {
                let hint = error.try_downcast_ref().and_then(sqlx::postgres::PgDatabaseError::hint);
                Error {
                    help: hint.map(str::to_owned),
                    ..Error::new(Self::retry(&*error), error.message())
                }
            }
            sqlx::Error::Io(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => {
                Error::passing("the server closed the connection")
            }
            sqlx::Error::Io(error) => Error::passing(error),
            sqlx::Error::Tls(error) | sqlx::Error::Configuration(error) => Error::permanent(error),
            error => Error::passing(error),
        }
    }
}

/// A server, and the connections to it that are not in use.
pub(super) struct Pool<S> {
    server: Server,
    idle: Mutex<Vec<(S, Instant)>>,
}

impl<S: Session> Pool<S> {
    pub fn new(server: &Server) -> Arc<Self> {
        Arc::new(Self { server: server.clone(), idle: Mutex::default() })
    }

    pub async fn read(self: Arc<Self>, query: &Query, mut sink: Sink) -> Result<()> {
        let (mut session, id) = tokio::select! {
            opened = self.begin() => opened?,
            () = sink.abandoned() => return Err(Sink::unwanted()),
        };
        let (abandoned, is_abandoned) = (sink.abandoned(), sink.watcher());
        let outcome = tokio::select! {
            outcome = session.stream(query, &mut sink) => outcome,
            () = abandoned => Err(Sink::unwanted()),
        };
        if is_abandoned() && outcome.is_err() {
            // A server notices a closed connection only when it next has a row to send.
            drop(session);
            if let Err(error) = self.stop(id).await {
                tracing::warn!("a query that is no longer wanted may still be running: {error}");
            }
        } else if matches!(timeout(CONNECT_TIMEOUT, session.end()).await, Ok(Ok(()))) {
            match outcome {
                Ok(()) => self.keep(session),
                // After a `COPY` that fails at once, sqlx is out of step with the server.
                Err(_) => _ = timeout(CONNECT_TIMEOUT, session.close()).await,
            }
        }
        outcome
    }

    async fn begin(&self) -> Result<(S, S::Id)> {
        let kept = self.idle().pop();
        if let Some((mut session, _)) = kept
            && let Ok(Ok(id)) = timeout(REUSE_TIMEOUT, session.begin()).await
        {
            return Ok((session, id));
        }
        let mut session = connect::<S>(&self.server).await?;
        let id = session.begin().await.map_err(S::explain)?;
        Ok((session, id))
    }

    async fn stop(&self, id: S::Id) -> Result<()> {
        let mut other = connect::<S>(&self.server).await?;
        other.stop(id).await.and(other.close().await).map_err(S::explain)
    }

    fn keep(self: Arc<Self>, session: S) {
        self.idle().push((session, Instant::now()));
        tokio::spawn(async move {
            tokio::time::sleep(LINGER).await;
            self.close_idle(LINGER).await;
        });
    }

    /// Says goodbye on the connections that have not been used for `time`.
    pub async fn close_idle(&self, time: Duration) {
        let old: Vec<_> =
            self.idle().extract_if(.., |(_, since)| since.elapsed() >= time).collect();
        for (session, _) in old {
            _ = timeout(REUSE_TIMEOUT, session.close()).await;
        }
    }

    fn idle(&self) -> MutexGuard<'_, Vec<(S, Instant)>> {
        self.idle.lock()
    }
}

pub(super) async fn connect<S: Session>(server: &Server) -> Result<S> {
    let error = match tokio::time::timeout(CONNECT_TIMEOUT, S::connect(server)).await {
        Ok(Ok(session)) => return Ok(session),
        Ok(Err(error)) => S::explain(error),
        Err(_) => Error::passing("no answer within 10s"),
    };
    Err(error
        .within(format_args!("cannot connect to {}", server.address))
        .help("check that the database is up, and the source's `url`, `password` and `ca_file`"))
}
