//! Changed keys on their way to their jobs, and how far each log and cursor has been read.

use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::{query, query_scalar};

use super::{State, decode, encode, events, purges};
use crate::model::{Errand, Purge, Result, Selector, Time, Touched};

impl State {
    /// Asks each job to read what is `touched`, and stores under `name` the `position` up to which
    /// that is all. Returns a version that a job has to reach, by keys or by a full run.
    pub async fn log_changes(
        &self,
        touched: &[(&str, &Touched)],
        (name, position): (&str, &(impl Serialize + Sync)),
        now: Time,
    ) -> Result<i64> {
        let (mut write, mut version) = (self.write().await?, 0);
        let store = query(
            "insert into preheat_positions (name, position) values ($1, $2)
             on conflict (name) do update set position = $2",
        );
        store.bind(name).bind(encode(position)?).execute(&mut write).await?;
        if touched.is_empty() {
            return write.commit().await.map(|()| version);
        }
        let mut errands = Vec::new();
        for (job, keys) in touched.iter().filter_map(|(job, touched)| Some((job, touched.keys()?)))
        {
            for keys in Vec::from_iter(keys).chunks(Selector::LIMIT) {
                errands.push(Purge::errand(
                    Errand::Change,
                    job,
                    keys.iter().copied().cloned().collect(),
                    now,
                ));
            }
        }
        let first = events::tick(&mut write, errands.len().max(1), now).await?;
        version = first + errands.len().saturating_sub(1) as i64;
        for (version, errand) in (first..).zip(&errands) {
            purges::insert_errand(&mut write, version, errand).await?;
        }
        for (job, _) in touched.iter().filter(|(_, touched)| touched.keys().is_none()) {
            self.ensure_job(&mut write, job).await?;
            let outdate = self
                .sql("update preheat_jobs set outdated = $2, changed_at = {now} where name = $1");
            query(outdate).bind(*job).bind(version).execute(&mut write).await?;
        }
        self.publish(write).await.map(|()| version)
    }

    /// Has one full run take the place of the errands up to `version` that are still to be done:
    /// those of `job`, or of all.
    pub async fn give_up_errands(&self, job: Option<&str>, version: i64) -> Result<()> {
        let chosen = "load_by <> '' and (load_by = $1 or $1 = '') and version <= $2";
        let outdate = self.sql(&format!(
            "update preheat_jobs set outdated = case when outdated < last then last else outdated end, changed_at = {{now}}
             from (select load_by, max(version) as last from preheat_purges where {chosen} group by load_by) errands
             where name = load_by and reread < last"
        ));
        self.execute(query(outdate).bind(job.unwrap_or_default()).bind(version)).await?;
        let delete = format!(
            "delete from preheat_purges where version in (select version from preheat_purges where {chosen} limit 200)"
        );
        while self
            .execute(query(self.sql(&delete)).bind(job.unwrap_or_default()).bind(version))
            .await?
            > 0
        {}
        Ok(())
    }

    /// The version of the job's last errand that is still in the log.
    pub async fn last_errand(&self, job: &str) -> Result<Option<i64>> {
        let select = query_scalar(
            "select max(version) from preheat_purges where load_by <> '' and load_by = $1",
        );
        Ok(select.bind(job).fetch_one(&self.pool).await?)
    }

    pub async fn stored_position<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let select = query_scalar("select position from preheat_positions where name = $1");
        let json: Option<String> = select.bind(name).fetch_optional(&self.pool).await?;
        json.as_deref().map(decode).transpose()
    }

    pub async fn position_names(&self) -> Result<Vec<String>> {
        Ok(query_scalar("select name from preheat_positions").fetch_all(&self.pool).await?)
    }

    pub async fn forget_position(&self, name: &str) -> Result<()> {
        self.execute(query("delete from preheat_positions where name = $1").bind(name))
            .await
            .map(drop)
    }
}
