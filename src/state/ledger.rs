//! Storing each job's ledger: an append-only log of compressed chunks of keys.

use sqlx::{Row, query};

use super::{Lease, State, damaged};
use crate::model::{Result, words};

/// Chunks read at once.
const PAGE: i64 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Added,
    Dropped,
}

pub struct Chunk {
    /// Rises along the log.
    pub id: i64,
    pub change: Change,
    framed: Vec<u8>,
}

impl Chunk {
    pub fn keys(&self) -> impl Iterator<Item = &[u8]> {
        words::unframe(&self.framed)
    }
}

impl Lease {
    /// The id of the `count`th chunk under this lease: above all of earlier leases.
    pub fn chunk_id(&self, count: u32) -> i64 {
        self.epoch << 32 | i64::from(count)
    }
}

impl State {
    /// The next chunks of `job`'s ledger, in order. None are left when this returns none.
    pub async fn ledger_after(&self, job: &str, id: i64) -> Result<Vec<Chunk>> {
        let select = query(
            "select id, dropped, keys from preheat_ledger where job = $1 and id > $2 order by id limit $3",
        );
        let rows = select.bind(job).bind(id).bind(PAGE).fetch_all(&self.pool).await?;
        let chunk = |row: &sqlx::any::AnyRow| {
            let change =
                if row.try_get::<i64, _>(1)? == 0 { Change::Added } else { Change::Dropped };
            let framed =
                lz4_flex::block::decompress_size_prepended(row.try_get(2)?).map_err(damaged)?;
            Ok(Chunk { id: row.try_get(0)?, change, framed })
        };
        rows.iter().map(chunk).collect()
    }

    /// Appends keys, as [`words::frame`] wrote them, as the `count`th chunk under this lease.
    pub async fn append_to_ledger(
        &self,
        lease: &Lease,
        count: u32,
        change: Change,
        framed: &[u8],
    ) -> Result<()> {
        let append = self.sql(
            "insert into preheat_ledger (job, id, dropped, keys)
             select name, $3, $4, $5 from preheat_jobs where name = $1 and epoch = $2 {locked}",
        );
        let appended = query(append)
            .bind(&lease.job)
            .bind(lease.epoch)
            .bind(lease.chunk_id(count))
            .bind(i64::from(change == Change::Dropped))
            .bind(lz4_flex::block::compress_prepend_size(framed))
            .execute(&self.pool)
            .await?;
        if appended.rows_affected() == 1 { Ok(()) } else { Err(Lease::lost()) }
    }

    /// Deletes the chunks before `id`, once later ones hold all that they said.
    pub async fn trim_ledger(&self, lease: &Lease, id: i64) -> Result<()> {
        let trim = self.sql(
            "delete from preheat_ledger where job = $1 and id < $3
             and exists (select 1 from preheat_jobs where name = $1 and epoch = $2 {locked})",
        );
        query(trim).bind(&lease.job).bind(lease.epoch).bind(id).execute(&self.pool).await?;
        Ok(())
    }
}
