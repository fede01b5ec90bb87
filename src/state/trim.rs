//! Keeping the logs bounded.

use chrono::TimeDelta;
use sqlx::{query, query_scalar};

use super::State;
use crate::model::{Result, Time};

/// Purges and events are kept this long, unless there are more than [`MOST`].
const KEPT_FOR: TimeDelta = TimeDelta::days(1);
const MOST: i64 = 100_000;
/// However many there are, they are kept this long.
const AT_LEAST: TimeDelta = TimeDelta::minutes(10);
const CONTROLS: i64 = 10_000;
/// Rows deleted at once, so that a purge never waits long for the lock.
const STEP: i64 = 2000;

impl State {
    /// Forgets old purges, events and controls. It keeps every purge that is pending, and the last
    /// event, which the next one refers to.
    pub async fn trim(&self, now: Time) -> Result<()> {
        let [old, young] = [KEPT_FOR, AT_LEAST].map(|age| (now - age).timestamp_micros());
        let surplus = self.nth_newest("preheat_events", MOST).await?.min(young);
        self.delete_up_to("preheat_events", old.max(surplus).min(self.last_event().await? - 1))
            .await?;

        // A replica has had the time to catch up with what was loaded from its primary.
        self.give_up_errands(None, young).await?;

        let surplus = self.nth_newest("preheat_purges", MOST).await?.min(young);
        let last = query_scalar(
            "select coalesce(max(version), 0) from preheat_purges where version <= $1
             and version < coalesce((select min(version) from preheat_purges where pending <> ''), $1 + 1)",
        );
        let last: i64 = last.bind(old.max(surplus)).fetch_one(&self.pool).await?;
        self.execute(
            query("update preheat_clock set purges_trimmed = $1 where purges_trimmed < $1")
                .bind(last),
        )
        .await?;
        self.delete_up_to("preheat_purges", last).await?;

        self.delete_up_to("preheat_controls", self.nth_newest("preheat_controls", CONTROLS).await?)
            .await
    }

    /// The version that has `count` rows above it, or 0.
    async fn nth_newest(&self, table: &str, count: i64) -> Result<i64> {
        let select = self
            .sql(&format!("select version from {table} order by version desc limit 1 offset $1"));
        Ok(query_scalar(select).bind(count).fetch_optional(&self.pool).await?.unwrap_or(0))
    }

    async fn delete_up_to(&self, table: &str, version: i64) -> Result<()> {
        let delete = format!(
            "delete from {table} where version in
                 (select version from {table} where version <= $1 order by version limit $2)"
        );
        while self.execute(query(self.sql(&delete)).bind(version).bind(STEP)).await? == STEP as u64
        {
        }
        Ok(())
    }
}
