//! Leases: at most one process runs a job at a time.
//!
//! A lease is one conditional write, timed by the database's clock alone. Its epoch goes into
//! every later write, so a holder that was frozen past its lease changes nothing.

use std::time::Duration;

use sqlx::any::AnyRow;
use sqlx::{Row, query, query_scalar};

use super::{State, decode};
use crate::model::{Error, History, Report, Result};

/// The right to run a job.
#[derive(Clone, Debug)]
pub struct Lease {
    pub job: String,
    pub epoch: i64,
}

impl Lease {
    /// How long a lease lasts without renewal, and so how long a dead holder blocks its job.
    pub const TERM: Duration = Duration::from_secs(10);

    pub fn lost() -> Error {
        Error::passing("the run lost its lease: it stalled, or the state database was away")
    }
}

/// On what terms a lease is asked for.
#[derive(Clone, Copy, Debug)]
pub enum Claim {
    /// Someone is waiting. If the lease is taken, they get it next.
    Urgent,
    /// A run is due, unless another began after the one with this epoch.
    After(i64),
}

/// A job as the state database knows it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct JobRecord {
    /// That of the job's latest lease, or 0.
    pub epoch: i64,
    pub tenure: Tenure,
    pub history: History,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Tenure {
    #[default]
    Free,
    Held,
    /// The lease ran out: its holder died in a run.
    Abandoned,
}

impl State {
    /// Takes the job's lease, if it can be had, and records `report` as its running run.
    pub async fn begin_run(
        &self,
        report: &Report,
        claim: Claim,
    ) -> Result<Option<(Lease, History)>> {
        let after = if let Claim::After(epoch) = claim { epoch } else { -1 };
        let mut transaction = self.pool.begin().await?;
        let take = self.sql(
            "insert into preheat_jobs as job (name, epoch, lease_until, changed_at)
             values ($1, 1, {now} + $2, {now})
             on conflict (name) do update
             set epoch = job.epoch + 1, lease_until = {now} + $2, wanted_until = 0, changed_at = {now}
             where job.lease_until < {now} and ($3 < 0 or job.epoch = $3 and job.wanted_until < {now})
             returning epoch, history",
        );
        let taken = query(take)
            .bind(&report.job)
            .bind(term())
            .bind(after)
            .fetch_all(&mut *transaction)
            .await?;
        let Some(row) = taken.first() else {
            if matches!(claim, Claim::Urgent) {
                let want = self.sql(
                    "update preheat_jobs set wanted_until = {now} + 2000
                     where name = $1 and wanted_until < {now} + 1000",
                );
                query(want).bind(&report.job).execute(&mut *transaction).await?;
            }
            transaction.commit().await?;
            return Ok(None);
        };
        let lease = Lease { job: report.job.clone(), epoch: row.try_get(0)? };
        let history = decode(&row.try_get::<String, _>(1)?)?;
        Self::record_start(&mut transaction, &lease, report).await?;
        transaction.commit().await?;
        Ok(Some((lease, history)))
    }

    /// Extends the lease. Returns `false` if another process has taken it.
    pub async fn renew(&self, lease: &Lease) -> Result<bool> {
        let renew = self.sql(
            "update preheat_jobs set lease_until = {now} + $3
             where name = $1 and epoch = $2 and lease_until > 0",
        );
        let renewed = query(renew)
            .bind(&lease.job)
            .bind(lease.epoch)
            .bind(term())
            .execute(&self.pool)
            .await?;
        Ok(renewed.rows_affected() == 1)
    }

    /// Fails if another process has taken the lease.
    pub async fn confirm(&self, lease: &Lease) -> Result<()> {
        if self.record(&lease.job).await?.epoch == lease.epoch {
            Ok(())
        } else {
            Err(Lease::lost())
        }
    }

    pub async fn record(&self, job: &str) -> Result<JobRecord> {
        let select =
            self.sql("select epoch, lease_until, history, {now} from preheat_jobs where name = $1");
        let row = query(select).bind(job).fetch_optional(&self.pool).await?;
        row.as_ref().map_or_else(|| Ok(JobRecord::default()), record)
    }

    /// The jobs that are leased or have changed `since` the last call, whose mark it moves on.
    pub async fn changed_records(&self, since: &mut i64) -> Result<Vec<(String, JobRecord)>> {
        /// A change is stamped a moment before it can be seen.
        const LATE_COMMIT_MS: i64 = 6000;
        let now: i64 = query_scalar(self.sql("select {now}")).fetch_one(&self.pool).await?;
        let select = self.sql(
            "select epoch, lease_until, history, {now}, name from preheat_jobs
             where changed_at >= $1 or lease_until > 0",
        );
        let rows = query(select).bind(*since).fetch_all(&self.pool).await?;
        *since = now - LATE_COMMIT_MS;
        rows.iter().map(|row| Ok((row.try_get(4)?, record(row)?))).collect()
    }
}

fn term() -> i64 {
    Lease::TERM.as_millis() as i64
}

fn record(row: &AnyRow) -> Result<JobRecord> {
    let (until, now): (i64, i64) = (row.try_get(1)?, row.try_get(3)?);
    let tenure = match until {
        0 => Tenure::Free,
        _ if until < now => Tenure::Abandoned,
        _ => Tenure::Held,
    };
    Ok(JobRecord {
        epoch: row.try_get(0)?,
        tenure,
        history: decode(&row.try_get::<String, _>(2)?)?,
    })
}
