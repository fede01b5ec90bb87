//! Versions, the outbox of events, and how far each receiver has got (promise 5).

use std::collections::HashMap;
use std::sync::Arc;

use sqlx::{query, query_as, query_scalar};

use super::write::Write;
use super::{State, encode};
use crate::model::{Event, Notice, Result, Time};

const LAST_EVENT: &str = "select coalesce(max(version), 0) from preheat_events";

/// An event, ready to be sent.
#[derive(Clone, Debug)]
pub struct Stored {
    pub version: i64,
    pub previous: i64,
    pub json: Arc<str>,
}

impl Stored {
    pub fn of(event: &Event) -> Result<Self> {
        Ok(Self { version: event.version, previous: event.previous, json: encode(event)?.into() })
    }
}

impl State {
    /// Events read at once.
    pub const EVENT_PAGE: usize = 256;

    /// The next events, in order.
    pub async fn events_after(&self, version: i64) -> Result<Vec<Stored>> {
        let select = query_as(
            "select version, previous, event from preheat_events where version > $1 order by version limit $2",
        );
        let rows: Vec<(i64, i64, String)> =
            select.bind(version).bind(Self::EVENT_PAGE as i64).fetch_all(&self.pool).await?;
        Ok(rows
            .into_iter()
            .map(|(version, previous, json)| Stored { version, previous, json: json.into() })
            .collect())
    }

    /// The version of the latest event, or 0.
    pub async fn last_event(&self) -> Result<i64> {
        Ok(query_scalar(LAST_EVENT).fetch_one(&self.pool).await?)
    }

    /// Goes on above `version`, if that is from the life of a state database that was lost, and
    /// tells readers that they may have missed anything.
    pub async fn rise_above(&self, version: i64, now: Time) -> Result<()> {
        let mut write = self.write().await?;
        let rise = query("update preheat_clock set version = $1 where version < $1");
        if rise.bind(version).execute(&mut write).await?.rows_affected() > 0 {
            append(&mut write, vec![Notice::everything()], now).await?;
        }
        self.publish(write).await
    }

    /// Up to which version the receiver has had the events, if it is known.
    pub async fn delivered(&self, receiver: &str) -> Result<Option<i64>> {
        let select = query_scalar("select version from preheat_receivers where name = $1");
        Ok(select.bind(receiver).fetch_optional(&self.pool).await?)
    }

    pub async fn note_delivered(&self, receiver: &str, version: i64) -> Result<()> {
        let note = query(
            "insert into preheat_receivers as known (name, version) values ($1, $2)
             on conflict (name) do update set version = $2 where known.version < $2",
        );
        self.execute(note.bind(receiver).bind(version)).await.map(drop)
    }
}

/// Takes `count` versions in a row, and returns the first: above every earlier one, and close to
/// `now` in microseconds. The clock stays locked until the transaction ends.
pub(super) async fn tick(write: &mut Write<'_>, count: usize, now: Time) -> Result<i64> {
    let tick = query_scalar(
        "update preheat_clock set version = case when version < $1 then $1 else version + 1 end + $2
         returning version - $2",
    );
    let first: Vec<i64> =
        tick.bind(now.timestamp_micros()).bind(count as i64 - 1).fetch_all(write).await?;
    first.into_iter().next().ok_or_else(|| super::damaged("the clock has no row"))
}

/// Appends an event for each notice, and returns their versions.
pub(super) async fn append(
    write: &mut Write<'_>,
    notices: Vec<Notice>,
    now: Time,
) -> Result<Vec<i64>> {
    if notices.is_empty() {
        return Ok(Vec::new());
    }
    let first = tick(write, notices.len(), now).await?;
    let (mut previous, mut jobs, mut rows) =
        (query_scalar(LAST_EVENT).fetch_one(&mut *write).await?, HashMap::new(), Vec::new());
    for (version, notice) in (first..).zip(notices) {
        jobs.extend(notice.job.clone().map(|job| (job, version)));
        rows.push((version, previous, encode(&Event { version, previous, notice })?));
        previous = version;
    }
    super::insert(write, "preheat_events (version, previous, event)", &rows).await?;
    for (job, version) in jobs {
        // Its copies for further caches too, by a range that the index serves. `A` comes after `@`.
        let note = write.dialect.sql(
            "update preheat_jobs set version = $2
             where name = $1 or name {bytewise} > $1 || '@' and name {bytewise} < $1 || 'A'",
        );
        query(note).bind(job).bind(version).execute(&mut *write).await?;
    }
    Ok((first..=previous).collect())
}
