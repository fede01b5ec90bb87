//! The log of purges (promise 4), and of who controlled what.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use sqlx::{query, query_as, query_scalar};
use utoipa::ToSchema;

use super::write::Write;
use super::{State, decode, encode, events};
use crate::model::{Actor, Mode, Notice, Purge, Result, Time};

#[derive(Clone, Debug)]
pub struct Logged {
    pub version: i64,
    pub purge: Purge,
    /// The caches that it was yet to be applied to when it was read.
    pub pending: Vec<String>,
}

/// Which of the loads in the log a reader of it is shown beside the purges.
#[derive(Clone, Debug)]
pub enum Loads {
    None,
    Of(String),
    All,
}

/// Where the log stands.
#[derive(Clone, Copy, Debug)]
pub struct Position {
    /// Every purge up to this version can be read.
    pub latest: i64,
    /// Those up to this one have been forgotten.
    pub trimmed: i64,
}

/// What an attempt to apply a purge achieved.
pub struct Applied {
    pub version: i64,
    pub pending: Vec<String>,
    pub notice: Notice,
}

/// A request to run, pause, resume or cancel a job, or to pause or resume a source.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Control {
    pub action: String,
    #[serde(flatten)]
    pub target: Target,
    #[serde(flatten)]
    pub actor: Actor,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    Job(String),
    Source(String),
}

/// For every purge that some cache or proxy still lacks, their names.
pub struct Pending(HashMap<i64, Vec<String>>);

impl Pending {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Who lacks the purge of this `version`.
    pub fn of(&self, version: i64) -> &[String] {
        self.0.get(&version).map_or(&[], Vec::as_slice)
    }

    /// The versions of the purges that the cache or proxy of this `name` lacks.
    pub fn at(&self, name: &str) -> impl Iterator<Item = i64> {
        let lacked =
            self.0.iter().filter(move |(_, names)| names.iter().any(|other| other == name));
        lacked.map(|(version, _)| *version)
    }
}

impl State {
    /// Purges read at once.
    pub const PURGE_PAGE: usize = 1000;

    /// Stores `purges`, each as yet to be applied to the caches beside it.
    pub async fn log_purges(
        &self,
        purges: Vec<(Purge, Vec<String>)>,
        now: Time,
    ) -> Result<Vec<Logged>> {
        let mut write = self.write().await?;
        let first = events::tick(&mut write, purges.len(), now).await?;
        let logged: Vec<_> = (first..)
            .zip(purges)
            .map(|(version, (purge, pending))| Logged { version, purge, pending })
            .collect();
        let rows =
            logged.iter().map(|one| Ok((one.version, one.pending.join(","), encode(&one.purge)?)));
        super::insert(
            &mut write,
            "preheat_purges (version, pending, purge)",
            &rows.collect::<Result<Vec<_>>>()?,
        )
        .await?;
        // Keys that are to be deleted cannot be read again yet, and the fence tells the writers.
        let is_ready =
            logged.iter().any(|one| one.purge.mode == Mode::Refresh || one.pending.is_empty());
        if is_ready { self.publish(write).await } else { write.commit().await }.map(|()| logged)
    }

    /// Stores a [`Purge::errand`], and returns its version.
    pub async fn log_errand(&self, errand: &Purge, now: Time) -> Result<i64> {
        let mut write = self.write().await?;
        let version = events::tick(&mut write, 1, now).await?;
        insert_errand(&mut write, version, errand).await?;
        self.publish(write).await.map(|()| version)
    }

    /// Records that purges have reached more caches, and announces each. Returns the events' versions.
    pub async fn note_applied(&self, applied: Vec<Applied>, now: Time) -> Result<Vec<i64>> {
        let mut write = self.write().await?;
        let versions =
            events::append(&mut write, applied.iter().map(|one| one.notice.clone()).collect(), now)
                .await?;
        for run in applied.chunk_by(|a, b| a.version + 1 == b.version && a.pending == b.pending) {
            let note = query(
                "update preheat_purges set pending = $3 where version between $1 and $2 and pending <> ''",
            );
            let note = note
                .bind(run[0].version)
                .bind(run[run.len() - 1].version)
                .bind(run[0].pending.join(","));
            note.execute(&mut write).await?;
        }
        self.publish(write).await.map(|()| versions)
    }

    pub async fn position(&self) -> Result<Position> {
        let (latest, trimmed) = query_as("select version, purges_trimmed from preheat_clock")
            .fetch_one(&self.pool)
            .await?;
        Ok(Position { latest, trimmed })
    }

    /// The next purges above `after`, up to `latest`, in order.
    pub async fn purges_between(
        &self,
        after: i64,
        latest: i64,
        loads: &Loads,
    ) -> Result<Vec<Logged>> {
        let numbers = [after, latest, Self::PURGE_PAGE as i64];
        self.purges("version > $1 and version <= $2 order by version", numbers, loads).await
    }

    /// The next purges above `after`, up to `latest`, that some cache still lacks, in order.
    pub async fn pending_between(&self, after: i64, latest: i64) -> Result<Vec<Logged>> {
        let numbers = [after, latest, Self::PURGE_PAGE as i64];
        self.purges(
            "pending <> '' and version > $1 and version <= $2 order by version",
            numbers,
            &Loads::None,
        )
        .await
    }

    /// Up to `count` purges below `version`, newest first.
    pub async fn purges_before(&self, version: i64, count: i64) -> Result<Vec<Logged>> {
        self.purges(
            "version > $1 and version < $2 order by version desc",
            [0, version, count],
            &Loads::None,
        )
        .await
    }

    async fn purges(
        &self,
        condition: &str,
        [first, second, limit]: [i64; 3],
        loads: &Loads,
    ) -> Result<Vec<Logged>> {
        let select = self.sql(&format!(
            "select version, purge, pending from preheat_purges
             where (load_by = '' or load_by = $4 or $4 = '*') and {condition} limit $3"
        ));
        let job = match loads {
            Loads::None => "",
            Loads::Of(job) => job,
            Loads::All => "*",
        };
        let rows: Vec<(i64, String, String)> = query_as(select)
            .bind(first)
            .bind(second)
            .bind(limit)
            .bind(job)
            .fetch_all(&self.pool)
            .await?;
        rows.into_iter()
            .map(|(version, purge, pending)| {
                Ok(Logged { version, purge: decode(&purge)?, pending: caches(&pending) })
            })
            .collect()
    }

    pub async fn pending(&self) -> Result<Pending> {
        let rows: Vec<(i64, String)> =
            query_as("select version, pending from preheat_purges where pending <> ''")
                .fetch_all(&self.pool)
                .await?;
        Ok(Pending(
            rows.into_iter().map(|(version, pending)| (version, caches(&pending))).collect(),
        ))
    }

    /// The version of the last purge before the first that `cache` still lacks, or 0.
    pub async fn applied_up_to(&self, cache: &str) -> Result<i64> {
        let select = query_scalar(
            "select coalesce(max(version), 0) from preheat_purges where load_by = '' and version < coalesce(
                 (select min(version) from preheat_purges
                  where pending <> '' and replace(',' || pending || ',', $1, '') <> ',' || pending || ','),
                 $2)",
        );
        Ok(select.bind(format!(",{cache},")).bind(i64::MAX).fetch_one(&self.pool).await?)
    }

    pub async fn note_control(&self, control: &Control) -> Result<()> {
        let mut write = self.write().await?;
        let version = events::tick(&mut write, 1, control.actor.at).await?;
        let note = query("insert into preheat_controls (version, control) values ($1, $2)");
        note.bind(version).bind(encode(control)?).execute(&mut write).await?;
        write.commit().await
    }

    /// The latest `count` controls, newest first.
    pub async fn controls(&self, count: i64) -> Result<Vec<Control>> {
        let select =
            query_scalar("select control from preheat_controls order by version desc limit $1");
        let rows: Vec<String> = select.bind(count).fetch_all(&self.pool).await?;
        rows.iter().map(|row| decode(row)).collect()
    }
}

pub(super) async fn insert_errand(
    write: &mut Write<'_>,
    version: i64,
    errand: &Purge,
) -> Result<()> {
    let insert = query(
        "insert into preheat_purges (version, pending, purge, load_by) values ($1, '', $2, $3)",
    );
    let job = errand.errand.as_ref().map_or("", |(job, _)| job);
    insert.bind(version).bind(encode(errand)?).bind(job).execute(write).await?;
    Ok(())
}

fn caches(list: &str) -> Vec<String> {
    list.split_terminator(',').map(str::to_owned).collect()
}
