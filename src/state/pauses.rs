//! Pauses of jobs and of sources.

use std::collections::HashMap;

use sqlx::{query, query_as};

use super::State;
use crate::model::{Pause, Result, Time};

impl State {
    /// Pauses the job, or with `None` resumes it.
    pub async fn pause(&self, job: &str, pause: Option<Pause>) -> Result<()> {
        let mut write = self.write().await?;
        self.ensure_job(&mut write, job).await?;
        let update = self
            .sql("update preheat_jobs set paused_until = $2, changed_at = {now} where name = $1");
        query(update).bind(job).bind(to_millis(pause)).execute(&mut write).await?;
        write.commit().await
    }

    pub async fn pause_source(&self, source: &str, pause: Option<Pause>) -> Result<()> {
        let store = query(
            "insert into preheat_sources (name, paused_until) values ($1, $2)
             on conflict (name) do update set paused_until = $2",
        );
        self.execute(store.bind(source).bind(to_millis(pause))).await.map(drop)
    }

    pub async fn source_pauses(&self) -> Result<HashMap<String, Pause>> {
        let select = query_as("select name, paused_until from preheat_sources");
        let rows: Vec<(String, i64)> = select.fetch_all(&self.pool).await?;
        Ok(rows.into_iter().filter_map(|(name, until)| Some((name, from_millis(until)?))).collect())
    }
}

pub(super) fn to_millis(pause: Option<Pause>) -> i64 {
    pause.map_or(0, |pause| pause.end().map_or(i64::MAX, |end| end.timestamp_millis()))
}

pub(super) fn from_millis(until: i64) -> Option<Pause> {
    (until != 0)
        .then(|| Time::from_timestamp_millis(until).map_or(Pause::UntilResumed, Pause::Until))
}
