//! Which jobs' keys a cache has lost.
//!
//! A loss is dated by the job's lease epoch, and holds until a run under a later lease completes.

use sqlx::{query, query_scalar};

use super::State;
use super::write::Write;
use crate::model::{Loss, Result, Words, words};

impl State {
    /// The highest stamp that a session has left in the cache at `address`, or 0.
    pub async fn last_stamp(&self, address: &str) -> Result<i64> {
        let select =
            query_scalar("select coalesce(max(stamp), 0) from preheat_jobs where cache = $1");
        Ok(select.bind(address).fetch_one(&self.pool).await?)
    }

    /// Notes that the cache at `address` has gone back to `stamp`. Returns how many jobs that hits.
    /// A session under way finds out for itself whether it has lost anything.
    pub async fn note_wipe(&self, address: &str, stamp: i64) -> Result<u64> {
        let note = self.sql(
            "update preheat_jobs
             set lost_epoch = case when lease_until > 0 then epoch - 1 else epoch end,
                 loss = $3, stamp = 0, changed_at = {now}
             where cache = $1 and stamp > $2",
        );
        let hit =
            self.execute(query(note).bind(address).bind(stamp).bind(Loss::Wiped as i64)).await;
        self.stir();
        hit
    }

    /// Notes that keys of `job` are gone, unless it has had a lease after the one with `epoch`.
    pub async fn note_loss(&self, job: &str, epoch: i64, loss: Loss) -> Result<bool> {
        let note = self.sql(
            "update preheat_jobs set lost_epoch = epoch, loss = $3, changed_at = {now}
             where name = $1 and epoch = $2 and lost_epoch < epoch",
        );
        let hit = self.execute(query(note).bind(job).bind(epoch).bind(loss as i64)).await;
        self.stir();
        Ok(hit? == 1)
    }

    /// Tells the scheduler that jobs may have fallen due.
    pub fn stir(&self) {
        self.stirring.notify_one();
    }

    /// One task may wait for that.
    pub async fn stirred(&self) {
        self.stirring.notified().await;
    }

    /// Notes that the cache at `address` has evicted its stamp, which says nothing of any job.
    pub async fn forget_stamps(&self, address: &str) -> Result<()> {
        self.execute(query("update preheat_jobs set stamp = 0 where cache = $1").bind(address))
            .await
            .map(drop)
    }

    /// Takes the keys that `have_no_row` out of the job's sample, so that nobody misses them.
    pub async fn unsample(&self, job: &str, have_no_row: impl Fn(&[u8]) -> bool) -> Result<()> {
        let sample = self.sample(job).await?;
        let left: Words = sample.iter().filter(|key| !have_no_row(key)).collect();
        if left.len() == sample.len() {
            return Ok(());
        }
        let mut write = self.write().await?;
        store_sample(&mut write, job, &left).await?;
        write.commit().await
    }

    /// Some of the keys that the job's last complete run wrote.
    pub async fn sample(&self, job: &str) -> Result<Words> {
        let select = query_scalar("select sample from preheat_samples where job = $1");
        let framed: Option<Vec<u8>> = select.bind(job).fetch_optional(&self.pool).await?;
        Ok(words::unframe(&framed.unwrap_or_default()).collect())
    }
}

pub(super) async fn store_sample(write: &mut Write<'_>, job: &str, sample: &Words) -> Result<()> {
    let mut framed = Vec::new();
    sample.iter().for_each(|key| words::frame(key, &mut framed));
    let store = query(
        "insert into preheat_samples as known (job, sample) values ($1, $2)
         on conflict (job) do update set sample = $2 where known.sample <> $2",
    );
    store.bind(job).bind(framed).execute(write).await?;
    Ok(())
}
