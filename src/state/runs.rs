//! The history of runs.

use sqlx::{AnyConnection, query, query_scalar};

use super::{Lease, State, decode, encode};
use crate::model::{Error, History, Report, Result, Status, Time};

/// How many runs of each job are kept.
const KEPT: i64 = 100;

impl State {
    /// Records a new run, closes the one before if its process died, and forgets the oldest.
    pub(super) async fn record_start(
        connection: &mut AnyConnection,
        lease: &Lease,
        report: &Report,
    ) -> Result<()> {
        let before = Lease { epoch: lease.epoch - 1, ..lease.clone() };
        let select = query_scalar("select report from preheat_runs where job = $1 and epoch = $2");
        let last: Option<String> =
            select.bind(&before.job).bind(before.epoch).fetch_optional(&mut *connection).await?;
        if let Some(mut last) = last.as_deref().map(decode::<Report>).transpose()?
            && last.status == Status::Running
        {
            last.end_with(
                Status::Interrupted,
                Error::passing("its process died, or stalled past its lease"),
            );
            store(connection, &before, &last).await?;
        }
        store(connection, lease, report).await?;
        let forget = query("delete from preheat_runs where job = $1 and epoch <= $2");
        forget.bind(&lease.job).bind(lease.epoch - KEPT).execute(connection).await?;
        Ok(())
    }

    /// Records the end of a run and releases its lease. Where the run changed keys, it gets a
    /// version: above every earlier one, and close to `now` in microseconds.
    pub async fn end_run(
        &self,
        lease: &Lease,
        report: &mut Report,
        mut history: History,
        now: Time,
    ) -> Result<()> {
        let mut transaction = self.pool.begin().await?;
        if report.counts.changed() > 0 {
            let tick = query_scalar(
                "update preheat_clock set version = case when version < $1 then $1 else version + 1 end
                 returning version",
            );
            history.version =
                tick.bind(now.timestamp_micros()).fetch_all(&mut *transaction).await?.pop();
        }
        let release = self.sql(
            "update preheat_jobs set lease_until = 0, changed_at = {now}, history = $3
             where name = $1 and epoch = $2",
        );
        let release = query(release).bind(&lease.job).bind(lease.epoch).bind(encode(&history)?);
        if release.execute(&mut *transaction).await?.rows_affected() == 0 {
            return Err(Lease::lost());
        }
        report.version = history.version;
        store(&mut transaction, lease, report).await?;
        Ok(transaction.commit().await?)
    }

    /// The job's latest runs, newest first.
    pub async fn runs(&self, job: &str) -> Result<Vec<Report>> {
        let select =
            query_scalar("select report from preheat_runs where job = $1 order by epoch desc");
        let reports: Vec<String> = select.bind(job).fetch_all(&self.pool).await?;
        reports.iter().map(|report| decode(report)).collect()
    }
}

async fn store(connection: &mut AnyConnection, lease: &Lease, report: &Report) -> Result<()> {
    let store = query(
        "insert into preheat_runs (job, epoch, report) values ($1, $2, $3)
         on conflict (job, epoch) do update set report = excluded.report",
    );
    store.bind(&lease.job).bind(lease.epoch).bind(encode(report)?).execute(connection).await?;
    Ok(())
}
