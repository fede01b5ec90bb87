//! Leases: at most one process writes a job's keys at a time.
//!
//! A lease is one conditional write, timed by the database's clock alone. Its epoch goes into
//! every later write, so a holder that was frozen past its lease changes nothing.

use std::time::Duration;

use sqlx::query;

use super::record::{COLUMNS, record};
use super::write::Write;
use super::{JobRecord, State, encode, events, losses, runs};
use crate::model::{Error, History, Loss, Notice, Report, Result, Time, Words};

/// The right to write a job's keys.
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Renewal {
    Granted,
    /// Granted, and its run is to stop.
    Cancelled,
    /// Another process has taken the lease.
    Lost,
}

/// On what terms a lease is asked for.
#[derive(Clone, Copy, Debug)]
pub enum Claim {
    /// Someone is waiting. If the lease is taken, they get it next.
    Urgent,
    /// Work is due, unless the job is paused or has had a lease after the one with this epoch.
    After(i64),
}

/// What a lease holder has got done.
#[derive(Debug, Default)]
pub struct Progress {
    /// For the keys that it has changed.
    pub notice: Option<Notice>,
    /// The purges up to these versions need no more reading, by keys and by a full run.
    pub reread: i64,
    pub reloaded: i64,
    /// Whether the loads up to `reread` can leave the log.
    pub forgets_loads: bool,
    /// With the address of the cache. `None` if its writes have not been stamped.
    pub stamp: Option<(Stamp, String)>,
}

/// How a lease ends.
pub struct Release<'a> {
    pub progress: Progress,
    pub history: &'a History,
    /// Whether keys may have changed, or may still, without an event.
    pub owes_event: bool,
    /// That of the lease's run, if it had one. It gets its version here.
    pub report: Option<&'a mut Report>,
    /// Of a run that was complete.
    pub sample: Option<&'a Words>,
}

/// What a session knows of whether the cache has its writes.
#[derive(Clone, Copy, Debug)]
pub enum Stamp {
    /// Any primary with this stamp has them.
    At(i64),
    Doubtful,
}

impl State {
    /// Takes the job's lease, if it can be had, and records `run` as running.
    pub async fn lease(
        &self,
        job: &str,
        claim: Claim,
        run: Option<&Report>,
    ) -> Result<Option<(Lease, JobRecord)>> {
        let after = if let Claim::After(epoch) = claim { epoch } else { -1 };
        let mut write = self.write().await?;
        self.ensure_job(&mut write, job).await?;
        let take = self.sql(&format!(
            "update preheat_jobs
             set epoch = epoch + 1, lease_until = {{now}} + $2, wanted_until = 0, changed_at = {{now}},
                 owes_event = case when lease_until > 0 then 1 else owes_event end
             where name = $1 and lease_until < {{now}}
               and ($3 < 0 or epoch = $3 and wanted_until < {{now}} and paused_until < {{now}})
             returning {COLUMNS}"
        ));
        let taken = query(take).bind(job).bind(term()).bind(after).fetch_all(&mut write).await?;
        let Some((_, record)) = taken.first().map(record).transpose()? else {
            if matches!(claim, Claim::Urgent) {
                let want = self.sql(
                    "update preheat_jobs set wanted_until = {now} + 2000
                     where name = $1 and wanted_until < {now} + 1000",
                );
                query(want).bind(job).execute(&mut write).await?;
            }
            return write.commit().await.map(|()| None);
        };
        let lease = Lease { job: job.to_owned(), epoch: record.epoch };
        if record.owes_event {
            runs::close_interrupted(&mut write, job).await?;
        }
        if let Some(report) = run {
            runs::begin(&mut write, &lease, report).await?;
        }
        write.commit().await?;
        Ok(Some((lease, record)))
    }

    pub async fn renew(&self, lease: &Lease) -> Result<Renewal> {
        let renew = self.sql(
            "update preheat_jobs set lease_until = {now} + $3 where name = $1 and epoch = $2 and lease_until > 0
             returning cancelled",
        );
        let mut write = self.write().await?;
        let renew = sqlx::query_scalar(renew).bind(&lease.job).bind(lease.epoch).bind(term());
        let cancelled: Vec<i64> = renew.fetch_all(&mut write).await?;
        write.commit().await?;
        Ok(match cancelled[..] {
            [] => Renewal::Lost,
            [epoch] if epoch == lease.epoch => Renewal::Cancelled,
            _ => Renewal::Granted,
        })
    }

    /// Has the run that is under way stop, in whichever process. Returns whether there is one.
    pub async fn cancel(&self, job: &str) -> Result<bool> {
        let cancel = self.sql(
            "update preheat_jobs set cancelled = epoch where name = $1 and lease_until >= {now}
             and exists (select 1 from preheat_runs run where job = $1 and run.epoch = preheat_jobs.epoch)",
        );
        Ok(self.execute(query(cancel).bind(job)).await? == 1)
    }

    /// Fails if another process has taken the lease.
    pub async fn confirm(&self, lease: &Lease) -> Result<()> {
        if self.record(&lease.job).await?.epoch == lease.epoch {
            Ok(())
        } else {
            Err(Lease::lost())
        }
    }

    /// Empties the job's ledger, and replaces its history.
    pub async fn start_afresh(&self, lease: &Lease, history: &History) -> Result<()> {
        let mut write = self.write().await?;
        let replace =
            query("update preheat_jobs set history = $3, stamp = 0 where name = $1 and epoch = $2");
        if replace
            .bind(&lease.job)
            .bind(lease.epoch)
            .bind(encode(history)?)
            .execute(&mut write)
            .await?
            .rows_affected()
            == 0
        {
            return Err(Lease::lost());
        }
        query("delete from preheat_ledger where job = $1")
            .bind(&lease.job)
            .execute(&mut write)
            .await?;
        write.commit().await
    }

    /// Returns whether someone is waiting for the lease.
    pub async fn advance(&self, lease: &Lease, progress: Progress, now: Time) -> Result<bool> {
        let mut write = self.write().await?;
        let is_wanted = self.note_progress(&mut write, lease, progress, now).await?;
        self.publish(write).await.map(|()| is_wanted)
    }

    pub async fn release(&self, lease: &Lease, release: Release<'_>, now: Time) -> Result<()> {
        let mut write = self.write().await?;
        self.note_progress(&mut write, lease, release.progress, now).await?;
        let free = self.sql(
            "update preheat_jobs set lease_until = 0, changed_at = {now}, history = $2, owes_event = $3
             where name = $1 returning version",
        );
        let free = sqlx::query_scalar(free).bind(&lease.job).bind(encode(release.history)?);
        let version: Vec<i64> =
            free.bind(i64::from(release.owes_event)).fetch_all(&mut write).await?;
        if let Some(sample) = release.sample {
            losses::store_sample(&mut write, &lease.job, sample).await?;
        }
        if let Some(report) = release.report {
            report.version = version.into_iter().find(|version| *version > 0);
            runs::store(&mut write, lease, report).await?;
        }
        self.publish(write).await
    }

    async fn note_progress(
        &self,
        write: &mut Write<'_>,
        lease: &Lease,
        progress: Progress,
        now: Time,
    ) -> Result<bool> {
        // The clock is locked before the job, as everywhere.
        events::append(write, Vec::from_iter(progress.notice), now).await?;
        if progress.forgets_loads {
            let forget = query(
                "delete from preheat_purges where load_by <> '' and load_by = $1 and version <= $2",
            );
            forget.bind(&lease.job).bind(progress.reread).execute(&mut *write).await?;
        }
        let advance = self.sql(&format!(
            "update preheat_jobs set reread = case when reread < $3 then $3 else reread end,
                                     reloaded = case when reloaded < $4 then $4 else reloaded end {}
             where name = $1 and epoch = $2 returning wanted_until - {{now}}",
            match progress.stamp {
                Some((Stamp::At(_), _)) => ", stamp = $5, cache = $6",
                Some((Stamp::Doubtful, _)) => ", lost_epoch = epoch, loss = $5, cache = $6",
                None => "",
            }
        ));
        let mut advance = sqlx::query_scalar(advance)
            .bind(&lease.job)
            .bind(lease.epoch)
            .bind(progress.reread)
            .bind(progress.reloaded);
        if let Some((stamp, address)) = progress.stamp {
            let number = if let Stamp::At(stamp) = stamp { stamp } else { Loss::Wiped as i64 };
            advance = advance.bind(number).bind(address);
        }
        let wanted_for: Vec<i64> = advance.fetch_all(write).await?;
        wanted_for.first().map(|millis| *millis > 0).ok_or_else(Lease::lost)
    }
}

fn term() -> i64 {
    Lease::TERM.as_millis() as i64
}
