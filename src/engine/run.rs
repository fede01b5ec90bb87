//! A run: one refresh of the whole job under its lease, within its time limit, and on record.

use std::sync::atomic::Ordering;
use std::time::Duration;

use chrono::Utc;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::Engine;
use super::guard::Lane;
use super::refresh::{Effect, Known, Refresh, Refreshed};
use super::session::{Ending, Session};
use crate::model::{
    Counts, Error, History, Hold, Job, LastRun, Refills, Report, Result, Retry, Settled, Status,
    Time, Trigger,
};
use crate::source::{Freshness, Reading};
use crate::state::{Claim, Stamp, State};

/// Who wants a run, and how.
pub struct Request {
    pub trigger: Trigger,
    pub claim: Claim,
    /// Overwrite values of another shape, and remove any number of keys at once.
    pub force: bool,
    /// For peaks that have none of their own.
    pub lead: Duration,
    pub cancel: CancellationToken,
    /// Kept up to date while the run goes on.
    pub counts: watch::Sender<Counts>,
}

impl Engine {
    /// Runs `job`, unless its lease is not to be had. It fails only if the run could not begin.
    pub async fn run(&self, state: &State, job: &Job, request: &Request) -> Result<Option<Report>> {
        let began = Instant::now();
        let mut report = Report::running(&job.name, request.trigger, Utc::now());
        let Some((lease, record)) = state.lease(&job.name, request.claim, Some(&report)).await?
        else {
            return Ok(None);
        };
        let (session, mut reading) =
            (Session::begin(self, state, job, &lease, record, request.lead).await?, None);
        let ending = session
            .keep(&request.cancel, session.run(request, report.started_at, &mut reading))
            .await;
        if let Some(reading) = reading {
            if let (Err((_, error)), true) = (&ending, began.elapsed() >= job.timeout) {
                reading.note_timeout(error);
            }
            reading.close().await;
        }
        let (sample, stamp) =
            ending.as_ref().ok().map(|(all, stamp)| (all.sample.keys(), *stamp)).unzip();
        let hold = ending.as_ref().map(|(all, _)| all.hold.clone()).map_err(Clone::clone);
        conclude(job, &mut report, &hold, *request.counts.borrow(), began);

        let history = session.remember(&report, &hold);
        if let Err(error) = session.close(history, Some(&mut report), sample, stamp).await {
            report.end_with(Status::Interrupted, error);
        }
        Ok(Some(report))
    }
}

impl Session<'_> {
    /// The caller keeps `reading`, to see its query stopped even if this is dropped.
    async fn run(
        &self,
        request: &Request,
        started: Time,
        reading: &mut Option<Reading>,
    ) -> Result<(Refreshed, Stamp)> {
        let (guard, backlog) = self.open(request.trigger == Trigger::Manual).await?;
        let source = self.engine.source(self.job);
        let after_purge = backlog.any || self.record.history.incomplete;
        if source.may_lag() && !after_purge {
            guard.distrust_replica().await?;
        }
        let freshness = if after_purge { Freshness::Latest } else { Freshness::MayLag };
        let reading = reading.insert(source.read(&self.job.query, freshness));
        reading.start();
        let known = Known {
            keys: self.keys.load_and_tidy().await?,
            tags: self.tags.load_and_tidy().await?,
            ..Known::nothing()
        };
        let refresh = Refresh {
            started,

            force: request.force,
            replaced: backlog.replaced.as_ref(),
            ..self.refresh(Effect::Write(self.writer(&guard, Lane::Full)), &request.counts)
        };

        let read = CancellationToken::new();
        let full = async {
            let _ended = read.clone().drop_guard();
            refresh.perform(reading, known).await
        };
        let (refreshed, narrowed) = tokio::join!(full, self.reread_until(&guard, &read));
        let refreshed = refreshed.and_then(|refreshed| narrowed.map(|()| refreshed))?;
        let stamp = self.stamp(&guard).await?;

        self.incomplete.fetch_or(guard.overflowed(), Ordering::Relaxed);
        let left_stale = self.incomplete.load(Ordering::Relaxed) || guard.wants_any();
        if backlog.replaced.is_none() || !left_stale {
            self.reloaded.store(backlog.reloaded, Ordering::Relaxed);
        }
        Ok((refreshed, stamp))
    }

    /// A refresh of the whole job that begins now.
    pub fn refresh<'r>(
        &'r self,
        effect: Effect<'r>,
        counts: &'r watch::Sender<Counts>,
    ) -> Refresh<'r> {
        let history = &self.record.history;
        Refresh {
            outlive: self.job.end_to_outlive(Utc::now(), self.lead),
            ..Refresh::of(self.engine, self.job, Some(self.state), history, effect, counts)
        }
    }

    /// The job's history after its run.
    fn remember(&self, report: &Report, ending: &Ending<Option<Hold>>) -> History {
        let (job, mut history) = (self.job, self.record.history.clone());
        let Report { trigger, started_at: started, status, .. } = *report;
        let (epoch, ended, fingerprint) = (self.lease.epoch, Utc::now(), job.fingerprint());
        if self.record.loss(started).is_some() && report.counts.created > 0 {
            history.refills = Some(Refills::after(history.refills, started, ended));
        }
        let passing = ending.as_ref().is_err_and(|(_, error)| error.retry == Retry::Passing);
        history.note(
            job,
            LastRun { epoch, trigger, started, ended, status, fingerprint },
            self.lead,
            passing,
        );
        if let Ok(hold) = ending {
            history.hold = hold.clone();
        }
        if status == Status::Ok {
            history.settled = Some(Settled { key: job.key.clone(), keys: report.counts.keys() });
        }
        history
    }
}

/// Completes the report.
pub(super) fn conclude(
    job: &Job,
    report: &mut Report,
    ending: &Ending<Option<Hold>>,
    counts: Counts,
    began: Instant,
) {
    report.counts = counts;
    report.duration_ms = began.elapsed().as_millis() as u64;
    match ending {
        Ok(None) => report.status = Status::Ok,
        Ok(Some(hold)) => {
            let message = format!(
                "over half of its keys have no row any more: {} of {}",
                counts.held,
                counts.held + counts.keys()
            );
            let now = format!("remove them now with `preheat warm --force {}`", job.name);
            let help = match hold.ends(job.hold) {
                Some(end) => {
                    format!("they go if a run after {} agrees; or {now}", end.format("%F %T UTC"))
                }
                None => now,
            };
            report.end_with(Status::Held, Error::permanent(message).help(help));
        }
        Err((status, error)) => report.end_with(*status, error.clone()),
    }
}
