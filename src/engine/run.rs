//! A run: one refresh of the whole job under its lease, within its time limit, and on record.

use std::sync::atomic::Ordering;
use std::time::Duration;

use chrono::Utc;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::Engine;
use super::guard::{Lane, Purpose};
use super::refresh::{Effect, Known, Refresh, Refreshed};
use super::session::Session;
use crate::model::{
    Counts, Error, History, Job, LastRun, Loss, Report, Result, Retry, Settled, Status, Time,
    Trigger,
};
use crate::source::{Company, Freshness, Reading};
use crate::state::{Claim, Stamp, State};

/// How often a run may begin, and how long it waits each time for a new primary.
const PASSES: usize = 6;
const FAILOVER: Duration = Duration::from_secs(60);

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
        let mut report = Report::running(job, request.trigger, Utc::now());
        if !state.arrange(&self.catalog, job).await? {
            return Ok(None);
        }
        let Some((lease, record)) = state.lease(&job.name, request.claim, Some(&report)).await?
        else {
            return Ok(None);
        };
        let (session, mut reading) =
            (Session::begin(self, state, job, &lease, record, request.lead).await?, None);
        let ending = session
            .keep(
                &request.cancel,
                session.run_through_failovers(request, report.started_at, &mut reading),
            )
            .await;
        if let Some(reading) = reading {
            // A job that keeps timing out says more about itself than about its source.
            let is_news = began.elapsed() >= job.timeout && session.record.history.failures == 0;
            if let (Err((_, error)), true) = (&ending, is_news) {
                reading.note_timeout(error);
            }
            reading.close().await;
        }
        let (outcome, stamp) =
            (ending.as_ref().map(|(all, _)| all), ending.as_ref().ok().map(|it| it.1));
        conclude(job, &mut report, outcome, *request.counts.borrow(), began);

        report.pages = job.pages.as_ref().map(|_| session.visits.lock().clone());
        let was_cut_off = report.status == Status::Failed && report.counts.created > 0;
        let overflowed = was_cut_off && self.cache(job).is_crowded().await == Ok(true);
        let history = session.remember(&report, outcome, overflowed);
        let sample = outcome.ok().and_then(|all| Some(all.sample.as_ref()?.keys()));
        if let Err(error) = session.close(history, Some(&mut report), sample, stamp).await {
            report.end_with(Status::Interrupted, error);
        }
        Ok(Some(report))
    }
}

impl Session<'_> {
    /// A replica that was promoted may lack any of the run's writes, and a slot that has moved may
    /// have taken the fence along. So the run then begins again, and writes what is missing.
    ///
    /// The caller keeps `reading`, to see its query stopped even if this is dropped.
    async fn run_through_failovers(
        &self,
        request: &Request,
        started: Time,
        reading: &mut Option<Reading>,
    ) -> Result<(Refreshed, Stamp)> {
        let cache = self.engine.cache(self.job);
        // If it tried until the cache is back, it would overtake the jobs that failed before it.
        if let (Some(error), false) =
            (self.engine.watched(&self.job.cache).error, request.trigger == Trigger::Manual)
        {
            return Err(Error { retry: Retry::Passing, ..error });
        }
        // One that makes up for a failure is alone in that.
        let mut company = self.engine.company(self.job);
        if matches!(request.trigger, Trigger::CacheLost | Trigger::Retry) {
            company.copies = 1;
        }
        let mut passes = 1..;
        loop {
            let outcome = self.run(request, started, company.clone(), reading).await;
            let is_whole = match &outcome {
                Ok((_, stamp)) => matches!(stamp, Stamp::At(_)),
                Err(error) => error.retry == Retry::Permanent,
            };
            let fence =
                self.fence.lock().take().filter(|_| !is_whole && passes.next() < Some(PASSES));
            let Some((redis, fence)) = cache.redis().zip(fence) else { return outcome };
            if !redis.may_have_moved(&fence).await {
                return outcome;
            }
            if let Some(reading) = reading.take() {
                reading.close().await;
            }
            let back = async {
                while cache.claim(self.state.id()).await.is_err() {
                    sleep(Duration::from_millis(200)).await;
                }
            };
            if timeout(FAILOVER, back).await.is_err() {
                return outcome;
            }
            tracing::warn!(
                job = self.job.name,
                "the primaries of cache `{}` have changed; `{}` begins again",
                self.job.cache,
                self.job.name
            );
            request.counts.send_replace(Counts::default());
            self.incomplete.store(false, Ordering::Relaxed);
            *self.visits.lock() = Default::default();
            company.copies = 1;
        }
    }

    async fn run(
        &self,
        request: &Request,
        started: Time,
        company: Company,
        reading: &mut Option<Reading>,
    ) -> Result<(Refreshed, Stamp)> {
        let purpose =
            if request.trigger == Trigger::Manual { Purpose::RunForAll } else { Purpose::Run };
        let (guard, backlog) = self.open(purpose).await?;
        let source = self.engine.source(self.job);
        // A filter from a replica that lags would deny the newest rows.
        let may_lag = !backlog.any
            && !self.record.history.incomplete
            && self.job.filter.is_none()
            && !self.needs_primary(started).await?;
        if source.may_lag() && may_lag {
            guard.distrust_replica().await?;
        }
        let freshness = if may_lag { Freshness::MayLag } else { Freshness::Latest };
        let reading = reading.insert(source.read_with(company, &self.job.input, freshness));
        if self.job.filter.is_none() {
            reading.start();
        }
        let known = Known {
            keys: self.keys.load_and_tidy().await?,
            tags: self.tags.load_and_tidy().await?,
            ..Known::nothing()
        };
        let refresh = Refresh {
            started,
            force: request.force,
            visits: Some(&self.visits),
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
        if let Some(redis) = self.engine.cache(self.job).redis() {
            // The primary that has had the writes may be the last to hear that it is none.
            redis.confirm().await?;
        }
        let stamp = self.stamp(&guard).await?;
        if !self.job.has_cache() && self.record.version.is_none() {
            // That gives it a first version. Only a purge raises it.
            self.unannounced[Lane::Full as usize].note_all(self.job);
        }

        self.incomplete.fetch_or(guard.overflowed(), Ordering::Relaxed);
        let left_stale = self.incomplete.load(Ordering::Relaxed) || guard.wants_any();
        if backlog.replaced.is_none() || !left_stale {
            self.reloaded.store(backlog.reloaded, Ordering::Relaxed);
        }
        if request.trigger != Trigger::Manual {
            // Now, or the next change would have to wait for it.
            self.mirror().await?;
        }
        Ok((refreshed, stamp))
    }

    /// Whether a job with `follow` or `cursor` is to find more than a few keys different. Call it
    /// after the purge log was read, as the run counts for every change up to there.
    async fn needs_primary(&self, now: Time) -> Result<bool> {
        if self.job.tracking.is_none() {
            return Ok(false);
        }
        let record = self.state.record(&self.job.name).await?;
        let is_kept_up = record
            .history
            .settled
            .as_ref()
            .is_some_and(|last| last.fingerprint == self.job.fingerprint())
            && record.history.filled.is_some_and(|filled| filled.lives_at(now));
        Ok(!is_kept_up || record.is_outdated() || record.loss(now).is_some())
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
    fn remember(
        &self,
        report: &Report,
        ending: Result<&Refreshed, &(Status, Error)>,
        overflowed: bool,
    ) -> History {
        let (job, mut history) = (self.job, self.record.history.clone());
        let Report { trigger, started_at: started, status, .. } = *report;
        let (epoch, ended, fingerprint) = (self.lease.epoch, Utc::now(), job.fingerprint());
        let loss = if overflowed { Some(Loss::Evicted) } else { self.record.loss(started) };
        if let Some(loss) = loss.filter(|_| report.counts.created > 0) {
            history.note_refill(loss, started, ended);
        }
        history.overflowed = overflowed;
        let passing = ending.is_err_and(|(_, error)| error.retry == Retry::Passing);
        history.note(
            job,
            LastRun { epoch, trigger, started, ended, status, fingerprint },
            self.lead,
            passing,
        );
        if let Ok(refreshed) = ending {
            history.hold = refreshed.hold.clone();
        }
        if status == Status::Ok {
            let members = report.filter.map(|filter| filter.members);
            history.settled = Some(Settled {
                key: job.key.clone(),
                fingerprint,
                keys: report.counts.keys(),
                members,
            });
        }
        history
    }
}

/// Completes the report.
pub(super) fn conclude(
    job: &Job,
    report: &mut Report,
    ending: Result<&Refreshed, &(Status, Error)>,
    counts: Counts,
    began: Instant,
) {
    report.counts = counts;
    report.duration_ms = began.elapsed().as_millis() as u64;
    report.filter = ending.ok().and_then(|refreshed| refreshed.filter);
    match ending.map(|refreshed| &refreshed.hold) {
        Ok(None) => report.status = Status::Ok,
        Ok(Some(hold)) => {
            let (held, keys) = (counts.held, counts.keys());
            let message = match report.filter {
                Some(_) if keys == 0 => format!(
                    "over half of its members have no row any more: about {held}; the old filter stays"
                ),
                _ if job.pages.is_some() => format!(
                    "over half of its pages are gone or no longer listed: {held} of {}",
                    held + keys
                ),
                _ => {
                    format!(
                        "over half of its keys have no row any more: {held} of {}",
                        held + counts.updated + counts.unchanged + counts.purged
                    )
                }
            };
            let now = format!("remove them now with `preheat warm --force {}`", job.family);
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
