//! A time limit on every statement. A connection that was cut without a word would otherwise keep
//! whoever asked waiting for good.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use sqlx::any::{AnyQueryResult, AnyRow, AnyStatement, AnyTypeInfo};
use sqlx::{Any, AnyPool, Either, Execute, Executor, SqlStr};
use tokio::time::{Instant, timeout};

use super::write::Write;

/// Longer than a statement waits for a lock.
const LIMIT: Duration = Duration::from_secs(12);

/// The connections, and since when they have been in use.
#[derive(Clone, Debug)]
pub(super) struct Pool(Arc<Mutex<(AnyPool, Instant)>>);

impl Pool {
    pub fn new(pool: AnyPool) -> Self {
        Self(Arc::new(Mutex::new((pool, Instant::now()))))
    }

    pub fn current(&self) -> AnyPool {
        self.0.lock().0.clone()
    }

    /// After a silence it starts over with new connections. sqlx waits without limit for one that
    /// it takes back, so each silent one would keep its place in the pool.
    pub async fn patiently<T>(
        &self,
        work: impl Future<Output = sqlx::Result<T>>,
    ) -> sqlx::Result<T> {
        let (began, outcome) = (Instant::now(), timeout(LIMIT, work).await);
        if matches!(outcome, Err(_) | Ok(Err(sqlx::Error::PoolTimedOut))) {
            let (pool, since) = &mut *self.0.lock();
            if *since <= began {
                let fresh =
                    pool.options().clone().connect_lazy_with((*pool.connect_options()).clone());
                (*pool, *since) = (fresh, Instant::now());
            }
        }
        outcome.map_err(|_| {
            std::io::Error::new(std::io::ErrorKind::TimedOut, "no answer within 12s")
        })?
    }
}

macro_rules! limit {
    ($executor:ty, $this:ident => $pool:expr, $inner:expr) => {
        impl<'c> Executor<'c> for $executor {
            type Database = Any;

            fn fetch_many<'e, 'q: 'e, E: 'q + Execute<'q, Any>>($this, query: E) -> BoxStream<'e, sqlx::Result<Either<AnyQueryResult, AnyRow>>>
            where
                'c: 'e,
            {
                let pool: &'c Pool = $pool;
                let next = move |mut rows: BoxStream<'e, _>| async move {
                    Ok(pool.patiently(rows.next().map(Option::transpose)).await?.map(|row| (row, rows)))
                };
                stream::try_unfold($inner.fetch_many(query), next).boxed()
            }

            fn fetch_optional<'e, 'q: 'e, E: 'q + Execute<'q, Any>>($this, query: E) -> BoxFuture<'e, sqlx::Result<Option<AnyRow>>>
            where
                'c: 'e,
            {
                $pool.patiently($inner.fetch_optional(query)).boxed()
            }

            fn prepare_with<'e>($this, sql: SqlStr, types: &'e [AnyTypeInfo]) -> BoxFuture<'e, sqlx::Result<AnyStatement>>
            where
                'c: 'e,
            {
                $pool.patiently($inner.prepare_with(sql, types)).boxed()
            }

            fn describe<'e>($this, sql: SqlStr) -> BoxFuture<'e, sqlx::Result<sqlx::Describe<Any>>>
            where
                'c: 'e,
            {
                $pool.patiently($inner.describe(sql)).boxed()
            }
        }
    };
}

limit!(&'c Pool, self => self, (&self.current()));
limit!(&'c mut Write<'_>, self => self.pool, self.connection());
