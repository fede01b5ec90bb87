//! Keeping each cache's record with that cache when a job's `caches` are edited.
//!
//! The record for the first cache has the job's name, and the others are called `JOB@CACHE`. So
//! when another cache comes first, records change names.

use sqlx::{AssertSqlSafe, query};

use super::record::{COLUMNS, record};
use super::{JobRecord, State, Tenure};
use crate::config::Catalog;
use crate::model::{Job, Loss, Result};

/// Each table that has rows of a job, with the column that names it.
pub(super) const TABLES: [(&str, &str); 4] = [
    ("preheat_jobs", "name"),
    ("preheat_ledger", "job"),
    ("preheat_runs", "job"),
    ("preheat_samples", "job"),
];

impl State {
    /// Makes the record of `job` the one about its cache, with the pause that its copies have.
    /// Returns `false` if that has to wait for a lease to end.
    pub async fn arrange(&self, catalog: &Catalog, job: &Job) -> Result<bool> {
        let Some(first) = catalog.job(&job.family) else { return Ok(true) };
        let main = self.record(&first.name).await?;
        let is_misplaced = match &main.history.place {
            Some(place) => place.address != first.cache_address,
            // The cache that had come first may never have had a run.
            None => self.record(&Job::name_in(&first.name, &first.cache)).await?.epoch > 0,
        };
        let former = main
            .history
            .place
            .map(|place| place.cache)
            .filter(|cache| *cache != first.cache && catalog.caches.contains_key(cache));
        if is_misplaced && !self.change_first(first, main.epoch, former.as_ref()).await? {
            return Ok(false);
        }
        if let Some(retired) =
            former.filter(|_| is_misplaced).map(|cache| Job::name_in(&first.name, &cache))
        {
            self.note_if_left_out(catalog, &retired, &self.record(&retired).await?).await?;
        }
        if job.name != first.name && self.record(&job.name).await?.pause != main.pause {
            let mut write = self.write().await?;
            self.ensure_job(&mut write, &job.name).await?;
            let share = self.sql(
                "update preheat_jobs set changed_at = {now},
                     paused_until = coalesce((select paused_until from preheat_jobs where name = $2), 0)
                 where name = $1",
            );
            query(share).bind(&job.name).bind(&first.name).execute(&mut write).await?;
            write.commit().await?;
        }
        Ok(true)
    }

    /// A cache that is taken out of a job's `caches` misses all that follows. In case it is put
    /// back, that counts as a loss.
    pub async fn note_if_left_out(
        &self,
        catalog: &Catalog,
        name: &str,
        record: &JobRecord,
    ) -> Result<()> {
        let mut copies = catalog.copies(Job::family_of(name)).peekable();
        if copies.peek().is_some() && !copies.any(|copy| record.history.is_about(copy)) {
            self.note_loss(name, record.epoch, Loss::Wiped).await?;
        }
        Ok(())
    }

    /// Gives the job's name to the record about the cache of `first`. The one that has had the name,
    /// as of `epoch`, goes on as that for the cache `former`.
    async fn change_first(&self, first: &Job, epoch: i64, former: Option<&String>) -> Result<bool> {
        let name_in = |cache: &String| Job::name_in(&first.name, cache);
        let (name, heir, retired) = (&first.name, &name_in(&first.cache), former.map(name_in));
        let mut write = self.write().await?;
        let lock = self.sql(&format!(
            "update preheat_jobs set epoch = epoch where name in ($1, $2, $3) returning {COLUMNS}"
        ));
        let third = retired.as_ref().unwrap_or(name);
        let rows = query(lock).bind(name).bind(heir).bind(third).fetch_all(&mut write).await?;
        let records: Vec<_> = rows.iter().map(record).collect::<Result<_>>()?;
        let find = |wanted: &String| {
            records.iter().find(|(name, _)| name == wanted).map(|(_, record)| record)
        };
        let moves =
            [retired.as_ref().map(|retired| (name, retired)), find(heir).map(|_| (heir, name))];
        if moves == [None, None] {
            return write.commit().await.map(|()| true);
        }
        let is_free = records.iter().all(|(_, record)| record.tenure != Tenure::Held);
        let Some(main) = find(name).filter(|main| main.epoch == epoch && is_free) else {
            return write.commit().await.map(|()| false);
        };
        for (from, to) in moves.into_iter().flatten() {
            for (table, column) in TABLES {
                query(AssertSqlSafe(format!("delete from {table} where {column} = $1")))
                    .bind(to)
                    .execute(&mut write)
                    .await?;
                let rename =
                    AssertSqlSafe(format!("update {table} set {column} = $2 where {column} = $1"));
                query(rename).bind(from).bind(to).execute(&mut write).await?;
            }
        }
        self.ensure_job(&mut write, name).await?;
        // No lease from before may fit a record under its new name.
        let epoch = records.iter().map(|(_, record)| record.epoch + 1).max();
        let settle = self.sql("update preheat_jobs set epoch = $3, paused_until = $4, changed_at = {now} where name in ($1, $2)");
        query(settle)
            .bind(name)
            .bind(third)
            .bind(epoch)
            .bind(super::pauses::to_millis(main.pause))
            .execute(&mut write)
            .await?;
        write.commit().await.map(|()| true)
    }
}
