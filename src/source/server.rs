//! What reading PostgreSQL and reading MySQL have in common: connecting, stopping, and errors.

use std::time::Duration;

use sqlx::error::DatabaseError;

use super::sink::Sink;
use crate::config::Server;
use crate::model::{Error, Query, Result, Retry};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// One connection to a database server.
pub(super) trait Session: Sized {
    /// Tells a session from every other, even behind a load balancer.
    type Id;

    async fn connect(server: &Server) -> sqlx::Result<Self>;

    /// Begins a read-only transaction.
    async fn begin(&mut self) -> sqlx::Result<Self::Id>;

    async fn stream(&mut self, query: &Query, sink: &mut Sink) -> Result<()>;

    /// Stops the query of another session.
    async fn stop(&mut self, other: Self::Id) -> sqlx::Result<()>;

    async fn close(self) -> sqlx::Result<()>;

    fn retry(error: &dyn DatabaseError) -> Retry;

    /// The failure in the database's own words.
    fn explain(error: sqlx::Error) -> Error {
        match error {
            sqlx::Error::Database(error) => Error::new(Self::retry(&*error), error.message()),
            sqlx::Error::Io(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => {
                Error::passing("the server closed the connection")
            }
            sqlx::Error::Io(error) => Error::passing(error),
            sqlx::Error::Tls(_) | sqlx::Error::Configuration(_) => Error::permanent(error),
            error => Error::passing(error),
        }
    }
}

pub(super) async fn read<S: Session>(server: &Server, query: &Query, mut sink: Sink) -> Result<()> {
    let opening = async {
        let mut session = connect::<S>(server).await?;
        let id = session.begin().await.map_err(S::explain)?;
        Ok::<_, Error>((session, id))
    };
    let (mut session, id) = tokio::select! {
        opened = opening => opened?,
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
        let stopping = async {
            let mut other = connect::<S>(server).await?;
            other.stop(id).await.and(other.close().await).map_err(S::explain)
        };
        if let Err(error) = stopping.await {
            tracing::warn!(%error, "a query that is no longer wanted may still be running");
        }
    } else {
        _ = tokio::time::timeout(CONNECT_TIMEOUT, session.close()).await;
    }
    outcome
}

async fn connect<S: Session>(server: &Server) -> Result<S> {
    let error = match tokio::time::timeout(CONNECT_TIMEOUT, S::connect(server)).await {
        Ok(Ok(session)) => return Ok(session),
        Ok(Err(error)) => S::explain(error),
        Err(_) => Error::passing("no answer within 10s"),
    };
    Err(error
        .within(format_args!("cannot connect to {}", server.address))
        .help("check that the database is up, and the source's `url`, `password` and `ca_file`"))
}
