//! Jobs as the state database knows them, whether or not they are still defined.

use sqlx::any::AnyRow;
use sqlx::{Row, query, query_scalar};

use super::write::Write;
use super::{State, decode, pauses};
use crate::model::{History, Loss, Pause, Result, Time};

pub(super) const COLUMNS: &str =
    "name, epoch, lease_until, {now}, paused_until, owes_event, version, reread,
    reloaded, history, lost_epoch, loss, outdated";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct JobRecord {
    /// That of the job's latest lease, or 0.
    pub epoch: i64,
    pub tenure: Tenure,

    pub pause: Option<Pause>,
    pub owes_event: bool,
    /// That of the last event about the job's keys.
    pub version: Option<i64>,
    /// The purges up to these versions need no more reading, by keys and by a full run.
    pub reread: i64,
    pub reloaded: i64,
    /// The version of the last change that takes a full run.
    pub outdated: i64,
    /// The last loss, and the last epoch whose writes it may have taken.
    pub lost: Option<(i64, Loss)>,
    pub history: History,
}

impl JobRecord {
    /// Whether the job has a pause of its own then.
    pub fn is_paused_at(&self, time: Time) -> bool {
        self.pause.is_some_and(|pause| pause.holds_at(time))
    }

    /// Whether rows have changed that only a full run of the primary can catch up with.
    pub fn is_outdated(&self) -> bool {
        self.outdated > self.reloaded
    }

    /// The loss that the job's keys are yet to be put back after. Keys that would have expired by
    /// `now` anyway are no loss.
    pub fn loss(&self, now: Time) -> Option<Loss> {
        let ((epoch, loss), filled) = self.lost.zip(self.history.filled)?;
        (epoch >= filled.epoch && filled.lives_at(now)).then_some(loss)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Tenure {
    #[default]
    Free,
    Held,
    /// The lease ran out: its holder died.
    Abandoned,
}

impl State {
    pub async fn record(&self, job: &str) -> Result<JobRecord> {
        let select = self.sql(&format!("select {COLUMNS} from preheat_jobs where name = $1"));
        let row = query(select).bind(job).fetch_optional(&self.pool).await?;
        Ok(row.as_ref().map(record).transpose()?.unwrap_or_default().1)
    }

    pub async fn records(&self) -> Result<Vec<(String, JobRecord)>> {
        self.changed_records(&mut 0).await
    }

    /// The jobs that are leased or have changed `since` the last call, whose mark it moves on.
    pub async fn changed_records(&self, since: &mut i64) -> Result<Vec<(String, JobRecord)>> {
        /// A change is stamped a moment before it can be seen.
        const LATE_COMMIT_MS: i64 = 6000;
        let now: i64 = query_scalar(self.sql("select {now}")).fetch_one(&self.pool).await?;
        let select = self.sql(&format!(
            "select {COLUMNS} from preheat_jobs where changed_at >= $1
             union all select {COLUMNS} from preheat_jobs where lease_until > 0 and changed_at + 0 < $1"
        ));
        let rows = query(select).bind(*since).fetch_all(&self.pool).await?;
        *since = now - LATE_COMMIT_MS;
        rows.iter().map(record).collect()
    }

    /// Removes every trace of a job, unless a process that still has it is running it.
    pub async fn forget_job(&self, job: &str) -> Result<()> {
        let mut write = self.write().await?;
        let forget = self.sql("delete from preheat_jobs where name = $1 and lease_until < {now}");
        if query(forget).bind(job).execute(&mut write).await?.rows_affected() == 1 {
            for (table, column) in super::copies::TABLES {
                query(sqlx::AssertSqlSafe(format!("delete from {table} where {column} = $1")))
                    .bind(job)
                    .execute(&mut write)
                    .await?;
            }
        }
        write.commit().await
    }

    /// Gives a new job its row. Purges from before it are not its concern.
    pub(super) async fn ensure_job(&self, write: &mut Write<'_>, job: &str) -> Result<()> {
        let insert = self.sql(
            "insert into preheat_jobs (name, changed_at, reread, reloaded)
             select $1, {now}, version, version from preheat_clock where true on conflict (name) do nothing",
        );
        query(insert).bind(job).execute(write).await?;
        Ok(())
    }
}

pub(super) fn record(row: &AnyRow) -> Result<(String, JobRecord)> {
    let number = |column: usize| row.try_get::<i64, _>(column);
    let tenure = match number(2)? {
        0 => Tenure::Free,
        until if until < number(3)? => Tenure::Abandoned,
        _ => Tenure::Held,
    };
    let loss = if number(11)? == Loss::Evicted as i64 { Loss::Evicted } else { Loss::Wiped };
    let record = JobRecord {
        epoch: number(1)?,
        tenure,
        pause: pauses::from_millis(number(4)?),
        lost: Some((number(10)?, loss)).filter(|(epoch, _)| *epoch > 0),
        owes_event: number(5)? != 0,
        version: Some(number(6)?).filter(|version| *version > 0),
        reread: number(7)?,
        reloaded: number(8)?,
        outdated: number(12)?,
        history: decode(&row.try_get::<String, _>(9)?)?,
    };
    Ok((row.try_get(0)?, record))
}
