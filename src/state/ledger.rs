//! Storing each job's ledger: append-only logs of compressed chunks of records.

use sqlx::{Row, query};

use super::{Lease, State, damaged};
use crate::model::{Result, words};

/// Chunks read at once.
const PAGE: i64 = 16;

/// One of a job's two logs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Book {
    Keys = 0,
    /// Pairs in the form of [`crate::model::tagging`].
    Tags = 1,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Added = 0,
    Dropped = 1,
}

/// A chunk's place in its log: its lease's epoch, and a count within that lease.
pub type ChunkId = (i64, i64);

pub struct Chunk {
    pub id: ChunkId,
    pub change: Change,
    framed: Vec<u8>,
}

impl Chunk {
    pub fn records(&self) -> impl Iterator<Item = &[u8]> {
        words::unframe(&self.framed)
    }

    pub fn size(&self) -> usize {
        self.framed.len()
    }

    /// With just the records that are `wanted`.
    #[must_use]
    pub fn only(&self, wanted: impl Fn(&[u8]) -> bool) -> Self {
        let mut framed = Vec::new();
        self.records()
            .filter(|record| wanted(record))
            .for_each(|record| words::frame(record, &mut framed));
        Self { framed, ..*self }
    }
}

impl State {
    /// The next chunks of a log, in order. None are left when this returns none.
    pub async fn ledger_after(
        &self,
        job: &str,
        book: Book,
        (epoch, number): ChunkId,
    ) -> Result<Vec<Chunk>> {
        let select = query(
            "select epoch, number, dropped, records from preheat_ledger
             where job = $1 and book = $2 and (epoch, number) > ($3, $4) order by epoch, number limit $5",
        );
        let rows = select
            .bind(job)
            .bind(book as i64)
            .bind(epoch)
            .bind(number)
            .bind(PAGE)
            .fetch_all(&self.pool)
            .await?;
        let chunk = |row: &sqlx::any::AnyRow| {
            let change =
                if row.try_get::<i64, _>(2)? == 0 { Change::Added } else { Change::Dropped };
            let framed =
                lz4_flex::block::decompress_size_prepended(row.try_get(3)?).map_err(damaged)?;
            Ok(Chunk { id: (row.try_get(0)?, row.try_get(1)?), change, framed })
        };
        rows.iter().map(chunk).collect()
    }

    /// Appends records, as [`words::frame`] wrote them, as chunk `number` of this lease.
    pub async fn append_to_ledger(
        &self,
        lease: &Lease,
        book: Book,
        number: i64,
        change: Change,
        framed: &[u8],
    ) -> Result<()> {
        let append = self.sql(
            "insert into preheat_ledger (job, book, epoch, number, dropped, records)
             select name, $3, epoch, $4, $5, $6 from preheat_jobs where name = $1 and epoch = $2 {locked}",
        );
        let append =
            query(append).bind(&lease.job).bind(lease.epoch).bind(book as i64).bind(number);
        let append =
            append.bind(change as i64).bind(lz4_flex::block::compress_prepend_size(framed));
        if self.execute(append).await? == 1 { Ok(()) } else { Err(Lease::lost()) }
    }

    /// Deletes the chunks of earlier leases, once this one's hold all that they said.
    pub async fn trim_ledger(&self, lease: &Lease, book: Book) -> Result<()> {
        let trim = self.sql(
            "delete from preheat_ledger where job = $1 and book = $3 and epoch < $2
             and exists (select 1 from preheat_jobs where name = $1 and epoch = $2 {locked})",
        );
        self.execute(query(trim).bind(&lease.job).bind(lease.epoch).bind(book as i64))
            .await
            .map(drop)
    }
}
