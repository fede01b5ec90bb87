//! Writing: transactions, and waking those who follow the logs.

use std::convert::Infallible;
use std::time::Duration;

use sqlx::any::AnyArguments;
use sqlx::query::Query;
use sqlx::{Any, AnyConnection, AssertSqlSafe, Encode, Transaction, Type};
use tokio::sync::{MutexGuard, watch};
use tokio::time::Instant;

use super::patient::Pool;
use super::{Dialect, State};
use crate::model::Result;

/// How often followers look for what other processes have written.
const POLL: Duration = Duration::from_millis(250);
const RARELY: Duration = Duration::from_secs(10);

/// A transaction that writes.
#[derive(Debug)]
pub(super) struct Write<'a> {
    pub pool: &'a Pool,
    pub dialect: &'static Dialect,
    transaction: Transaction<'static, Any>,
    _turn: Option<MutexGuard<'a, ()>>,
}

impl Write<'_> {
    pub async fn commit(self) -> Result<()> {
        Ok(self.pool.patiently(self.transaction.commit()).await?)
    }

    pub fn connection(&mut self) -> &mut AnyConnection {
        &mut self.transaction
    }
}

/// Wakes a follower of the purges or the events when there may be more.
pub struct Changes {
    written: watch::Receiver<()>,
    rest: Duration,
    rested_at: Instant,
    /// How long it waits at most.
    poll: Duration,
}

impl Changes {
    /// Whether there has been a write since it was last asked.
    pub fn any(&mut self) -> bool {
        self.written.borrow_and_update().has_changed()
    }

    /// Returns at once for a write of this process, and soon for one of another.
    pub async fn next(&mut self) {
        if Instant::now() < self.rested_at {
            tokio::time::sleep_until(self.rested_at).await;
        }
        _ = tokio::time::timeout_at(self.rested_at + self.poll, self.written.changed()).await;
        self.rested_at = Instant::now() + self.rest;
    }
}

impl State {
    /// The follower has at least `rest` between two wakings, so that bursts cost it little.
    pub fn changes(&self, rest: Duration) -> Changes {
        Changes { written: self.written.subscribe(), rest, rested_at: Instant::now(), poll: POLL }
    }

    /// As [`Self::changes`], while readers are waiting.
    pub fn urgent_changes(&self) -> Changes {
        Changes { poll: Duration::from_millis(20), ..self.changes(Duration::ZERO) }
    }

    /// As [`Self::changes`], for a follower that lasts. It relies on [`Self::poll`], so that an
    /// idle daemon asks the database once and not once a follower. Its first wait ends at once.
    pub fn news(&self, rest: Duration) -> Changes {
        let mut changes = Changes { poll: RARELY, ..self.changes(rest) };
        changes.written.mark_changed();
        changes
    }

    /// Wakes the followers whenever any process has taken a version.
    pub async fn poll(&self) -> Infallible {
        let mut known = None;
        loop {
            let latest = self.position().await.ok().map(|position| position.latest);
            if std::mem::replace(&mut known, latest) != latest {
                self.written.send_replace(());
            }
            tokio::time::sleep(POLL).await;
        }
    }

    /// Its first statement must write, or SQLite may refuse it without waiting.
    pub(super) async fn write(&self) -> Result<Write<'_>> {
        let turn = self.turn().await;
        let transaction = self.pool.patiently(self.pool.current().begin()).await?;
        Ok(Write { pool: &self.pool, dialect: self.dialect, transaction, _turn: turn })
    }

    /// Commits, and wakes the followers in this process.
    pub(super) async fn publish(&self, write: Write<'_>) -> Result<()> {
        write.commit().await?;
        self.written.send_replace(());
        Ok(())
    }

    /// Runs one statement that writes, and returns how many rows it did.
    pub(super) async fn execute(&self, statement: Query<'_, Any, AnyArguments>) -> Result<u64> {
        let _turn = self.turn().await;
        Ok(statement.execute(&self.pool).await?.rows_affected())
    }

    /// SQLite has one writer, and the others poll for their turn. A queue is fairer and quicker.
    async fn turn(&self) -> Option<MutexGuard<'_, ()>> {
        Some(self.turns.as_ref()?.lock().await)
    }
}

/// Inserts `rows` into a table's three columns, in statements of few different sizes.
pub(super) async fn insert<T>(
    write: &mut Write<'_>,
    into: &str,
    mut rows: &[(i64, T, String)],
) -> Result<()>
where
    T: for<'q> Encode<'q, Any> + Type<Any> + Sync,
{
    while !rows.is_empty() {
        let (some, rest) = rows.split_at(1 << rows.len().min(64).ilog2());
        let values = (0..some.len())
            .map(|row| format!("(${}, ${}, ${})", 3 * row + 1, 3 * row + 2, 3 * row + 3));
        let sql = format!("insert into {into} values {}", values.collect::<Vec<_>>().join(", "));
        let mut insert = sqlx::query(AssertSqlSafe(sql));
        for (first, second, third) in some {
            insert = insert.bind(first).bind(second).bind(third);
        }
        insert.execute(&mut *write).await?;
        rows = rest;
    }
    Ok(())
}
