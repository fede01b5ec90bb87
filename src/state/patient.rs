//! A time limit on every statement. A connection that was cut without a word would otherwise keep
//! whoever asked waiting for good.

use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use sqlx::any::{AnyQueryResult, AnyRow, AnyStatement, AnyTypeInfo};
use sqlx::{Any, AnyPool, Either, Execute, Executor, SqlStr};

use super::write::Write;

/// Longer than a statement waits for a lock.
const LIMIT: Duration = Duration::from_secs(12);

#[derive(Clone, Debug)]
pub(super) struct Pool(pub AnyPool);

pub(super) async fn patiently<T>(work: impl Future<Output = sqlx::Result<T>>) -> sqlx::Result<T> {
    let silent = |_| std::io::Error::new(std::io::ErrorKind::TimedOut, "no answer within 12s");
    tokio::time::timeout(LIMIT, work).await.map_err(silent)?
}

macro_rules! limit {
    ($executor:ty, $this:ident => $inner:expr) => {
        impl<'c> Executor<'c> for $executor {
            type Database = Any;

            fn fetch_many<'e, 'q: 'e, E: 'q + Execute<'q, Any>>($this, query: E) -> BoxStream<'e, sqlx::Result<Either<AnyQueryResult, AnyRow>>>
            where
                'c: 'e,
            {
                let next = |mut rows: BoxStream<'e, _>| async move {
                    Ok(patiently(rows.next().map(Option::transpose)).await?.map(|row| (row, rows)))
                };
                stream::try_unfold($inner.fetch_many(query), next).boxed()
            }

            fn fetch_optional<'e, 'q: 'e, E: 'q + Execute<'q, Any>>($this, query: E) -> BoxFuture<'e, sqlx::Result<Option<AnyRow>>>
            where
                'c: 'e,
            {
                patiently($inner.fetch_optional(query)).boxed()
            }

            fn prepare_with<'e>($this, sql: SqlStr, types: &'e [AnyTypeInfo]) -> BoxFuture<'e, sqlx::Result<AnyStatement>>
            where
                'c: 'e,
            {
                patiently($inner.prepare_with(sql, types)).boxed()
            }

            fn describe<'e>($this, sql: SqlStr) -> BoxFuture<'e, sqlx::Result<sqlx::Describe<Any>>>
            where
                'c: 'e,
            {
                patiently($inner.describe(sql)).boxed()
            }
        }
    };
}

limit!(&'c Pool, self => (&self.0));
limit!(&'c mut Write<'_>, self => self.connection());
