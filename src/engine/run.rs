//! A run: one refresh under the job's lease, within its time limit, and on record.

use chrono::Utc;
use humantime::format_duration;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::Engine;
use super::ledger::Ledger;
use super::refresh::{Effect, Refresh};
use crate::model::{
    Counts, Error, History, Hold, Job, LastRun, Report, Result, Retry, Settled, Status, Trigger,
};
use crate::state::{Claim, Lease, State};

/// Who wants a run, and how.
pub struct Request {
    pub trigger: Trigger,
    pub claim: Claim,
    /// Overwrite values of another shape, and remove any number of keys at once.
    pub force: bool,
    pub cancel: CancellationToken,
    /// Kept up to date while the run goes on.
    pub counts: watch::Sender<Counts>,
}

/// How a refresh ended: with or without a hold, or early.
pub(super) type Ending = Result<Option<Hold>, (Status, Error)>;

impl Engine {
    /// Runs `job`, unless its lease is not to be had. It fails only if the run could not begin.
    pub async fn run(&self, state: &State, job: &Job, request: &Request) -> Result<Option<Report>> {
        let began = Instant::now();
        let mut report = Report::running(&job.name, request.trigger, Utc::now());
        let Some((lease, history)) = state.begin_run(&report, request.claim).await? else {
            return Ok(None);
        };
        let keeper = AbortOnDropHandle::new(tokio::spawn(keep(state.clone(), lease.clone())));
        let mut reading = self.sources[&job.source].read(&job.query);

        let writing = async {
            let cache = &self.caches[&job.cache];
            let fence = cache.raise_fence(&job.name).await?;
            state.confirm(&lease).await?;
            let refresh = Refresh {
                job,
                catalog: &self.catalog,
                cache,
                state: Some(state),
                history: &history,
                started: report.started_at,
                force: request.force,
                effect: Effect::Write { fence: &fence, ledger: &Ledger::new(state, &lease) },
                counts: &request.counts,
            };
            refresh.perform(&mut reading).await
        };
        let ending = tokio::select! {
            ending = bounded(job, &request.cancel, writing) => ending,
            _ = keeper => Err((Status::Interrupted, Lease::lost())),
        };
        reading.close().await;
        conclude(job, &mut report, &ending, *request.counts.borrow(), began);

        let history = remember(job, history, &report, &ending);
        if let Err(error) = state.end_run(&lease, &mut report, history, Utc::now()).await {
            report.end_with(Status::Interrupted, error);
        }
        Ok(Some(report))
    }
}

/// Does `work` unless it is cancelled or takes longer than the job may.
pub(super) async fn bounded(
    job: &Job,
    cancel: &CancellationToken,
    work: impl Future<Output = Result<Option<Hold>>>,
) -> Ending {
    tokio::select! {
        outcome = work => outcome.map_err(|error| (Status::Failed, error)),
        () = cancel.cancelled() => Err((Status::Cancelled, Error::passing("the run was cancelled"))),
        () = sleep(job.timeout) => {
            let error = Error::passing(format!("timed out after {}", format_duration(job.timeout)));
            Err((Status::Failed, error.help("speed the query up, or raise the job's `timeout`")))
        }
    }
}

/// Completes the report.
pub(super) fn conclude(
    job: &Job,
    report: &mut Report,
    ending: &Ending,
    counts: Counts,
    began: Instant,
) {
    report.counts = counts;
    report.duration_ms = began.elapsed().as_millis() as u64;
    match ending {
        Ok(None) => report.status = Status::Ok,
        Ok(Some(hold)) => {
            let message =
                format!("{} keys, over half of the job's, have no row any more", counts.held);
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

/// The job's history after this run.
fn remember(job: &Job, mut history: History, report: &Report, ending: &Ending) -> History {
    history.last = Some(LastRun {
        started: report.started_at,
        ended: Utc::now(),
        status: report.status,
        fingerprint: job.fingerprint(),
    });
    history.failures = match ending {
        Err((_, error)) if error.retry == Retry::Passing => history.failures.saturating_add(1),
        _ => 0,
    };
    if let Ok(hold) = ending {
        history.hold = *hold;
    }
    if report.status == Status::Ok {
        history.settled = Some(Settled { key: job.key.to_string(), keys: report.counts.keys() });
    }
    history
}

/// Renews `lease`, and returns only when it is lost or may be.
async fn keep(state: State, lease: Lease) {
    let mut safe_until = Instant::now() + Lease::TERM;
    loop {
        sleep(Lease::TERM / 5).await;
        let asked = Instant::now();
        // After a stall the lease may still be untaken, so there is always one more try.
        match timeout_at(safe_until.max(asked + Lease::TERM / 10), state.renew(&lease)).await {
            Ok(Ok(true)) => safe_until = asked + Lease::TERM,
            Ok(Err(_)) if Instant::now() < safe_until => {}
            _ => return,
        }
    }
}
