//! The history of runs.

use sqlx::{query, query_as, query_scalar};

use super::write::Write;
use super::{Lease, State, decode, encode};
use crate::model::{Error, Report, Result, Status};

/// How many runs of each job are kept.
const KEPT: i64 = 100;

impl State {
    /// The job's latest runs, newest first.
    pub async fn runs(&self, job: &str) -> Result<Vec<Report>> {
        let select =
            query_scalar("select report from preheat_runs where job = $1 order by epoch desc");
        let reports: Vec<String> = select.bind(job).fetch_all(&self.pool).await?;
        reports.iter().map(|report| decode(report)).collect()
    }

    /// The last two runs of each job, or of `only` one, oldest first. At most the later one is still
    /// running.
    pub async fn latest_runs(&self, only: Option<&str>) -> Result<Vec<(String, Report)>> {
        let select = self.sql(&format!(
            "select job.name, run.report from preheat_jobs job, preheat_runs run
             where job.name {} $1 and run.job = job.name and run.epoch in
                 (select epoch from preheat_runs where job = job.name order by epoch desc limit 2)
             order by run.epoch",
            if only.is_some() { "=" } else { "<>" }
        ));
        let reports: Vec<(String, String)> =
            query_as(select).bind(only.unwrap_or_default()).fetch_all(&self.pool).await?;
        reports.into_iter().map(|(job, report)| Ok((job, decode(&report)?))).collect()
    }
}

/// Records a new run, and forgets the oldest.
pub(super) async fn begin(write: &mut Write<'_>, lease: &Lease, report: &Report) -> Result<()> {
    store(write, lease, report).await?;
    let forget = query(
        "delete from preheat_runs where job = $1 and epoch <=
             (select epoch from preheat_runs where job = $1 order by epoch desc limit 1 offset $2)",
    );
    forget.bind(&lease.job).bind(KEPT).execute(write).await?;
    Ok(())
}

/// Ends the job's last run, if its process died in it.
pub(super) async fn close_interrupted(write: &mut Write<'_>, job: &str) -> Result<()> {
    let select = query_as(
        "select epoch, report from preheat_runs where job = $1 order by epoch desc limit 1",
    );
    let last: Option<(i64, String)> = select.bind(job).fetch_optional(&mut *write).await?;
    let Some((epoch, report)) = last else { return Ok(()) };
    let mut report: Report = decode(&report)?;
    if report.status != Status::Running {
        return Ok(());
    }
    report.end_with(
        Status::Interrupted,
        Error::passing("its process died, or stalled past its lease"),
    );
    store(write, &Lease { job: job.to_owned(), epoch }, &report).await
}

pub(super) async fn store(write: &mut Write<'_>, lease: &Lease, report: &Report) -> Result<()> {
    let store = query(
        "insert into preheat_runs (job, epoch, report) values ($1, $2, $3)
         on conflict (job, epoch) do update set report = excluded.report",
    );
    store.bind(&lease.job).bind(lease.epoch).bind(encode(report)?).execute(write).await?;
    Ok(())
}
