//! Running chosen jobs in the foreground, as `warm` and `plan` do: which, how many at once, with
//! what on the terminal meanwhile, and until which signal.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use globset::Glob;
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::output::Output;
use super::{Exit, Stop};
use crate::config::Catalog;
use crate::daemon::Signals;
use crate::engine::Request;
use crate::model::{Counts, Error, Job, Trigger, closest};
use crate::state::{Claim, State};

/// The jobs that match any of `patterns`, or all of them if there is none.
pub(super) fn choose(catalog: &Catalog, patterns: &[String]) -> Result<Vec<Arc<Job>>, Stop> {
    matching(catalog.jobs.clone(), |job| &job.name, patterns)
}

/// As [`choose`], for whatever stands for the jobs.
pub(super) fn matching<T>(
    mut jobs: Vec<T>,
    name: fn(&T) -> &str,
    patterns: &[String],
) -> Result<Vec<T>, Stop> {
    let names = || jobs.iter().map(name);
    let mut globs = Vec::new();
    for pattern in patterns {
        let glob = Glob::new(pattern)
            .map_err(|error| Stop::With(Exit::BadArguments, Error::permanent(error)))?;
        let glob = glob.compile_matcher();
        if !names().any(|name| glob.is_match(name)) {
            let help = match closest(pattern, names()) {
                Some(name) => format!("did you mean `{name}`?"),
                None => format!("the jobs are {}", names().take(50).collect::<Vec<_>>().join(", ")),
            };
            let error = Error::permanent(format!("no job matches `{pattern}`")).help(help);
            return Err(Stop::With(Exit::BadArguments, error));
        }
        globs.push(glob);
    }
    jobs.retain(|job| globs.is_empty() || globs.iter().any(|glob| glob.is_match(name(job))));
    Ok(jobs)
}

pub(super) struct Foreground<'a> {
    pub catalog: &'a Catalog,
    /// Knows how many keys to expect.
    pub state: Option<&'a State>,
    pub output: Output,
    pub trigger: Trigger,
    pub force: bool,
}

impl Foreground<'_> {
    /// Does `work` for each job, and has `show` print the outcomes in the jobs' order. The exit
    /// status is `Done` if `show` returns `true` for all.
    pub async fn each<T>(
        &self,
        jobs: &[Arc<Job>],
        work: impl AsyncFn(&Job, &Request) -> T,
        mut show: impl FnMut(T) -> bool,
    ) -> Result<Exit, Stop> {
        let (mut signals, cancel) = (Signals::catch()?, CancellationToken::new());
        let bars = MultiProgress::with_draw_target(match self.output.shows_progress() {
            true => ProgressDrawTarget::stderr(),
            false => ProgressDrawTarget::hidden(),
        });
        let permits = tokio::sync::Semaphore::new(self.catalog.max_concurrent_runs);
        let one = async |job: &Arc<Job>| {
            let _permit = permits.acquire().await.ok().filter(|_| !cancel.is_cancelled())?;
            let request = Request {
                trigger: self.trigger,
                claim: Claim::Urgent,
                force: self.force,
                cancel: cancel.clone(),
                counts: watch::Sender::default(),
            };
            tokio::select! {
                outcome = work(job, &request) => Some(outcome),
                never = self.draw(&bars, job, &request.counts) => match never {},
            }
        };
        let mut outcomes = stream::iter(jobs).map(one).buffered(jobs.len().max(1));
        let mut exit = Exit::Done;
        loop {
            tokio::select! {
                () = signals.next() => cancel.cancel(),
                outcome = outcomes.next() => {
                    let Some(outcome) = outcome else { return Ok(exit) };
                    if !bars.suspend(|| outcome.is_some_and(&mut show)) {
                        exit = Exit::Failed;
                    }
                }
            }
        }
    }

    /// Shows a job's progress until it is dropped: a bar if its size is known, else a count.
    async fn draw(
        &self,
        bars: &MultiProgress,
        job: &Job,
        counts: &watch::Sender<Counts>,
    ) -> std::convert::Infallible {
        if bars.is_hidden() {
            return std::future::pending().await;
        }
        let record = match self.state {
            Some(state) => state.record(&job.name).await.ok(),
            None => None,
        };
        let expected =
            record.and_then(|record| record.history.settled).map_or(0, |settled| settled.keys);
        let template = match expected {
            0 => "{spinner} {prefix:.bold} {human_pos} keys {msg} {elapsed}",
            _ => "{spinner} {prefix:.bold} {bar:30} {human_pos}/{human_len} keys {msg} {elapsed}",
        };
        let style =
            ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar =
            bars.add(ProgressBar::new(expected).with_style(style).with_prefix(job.name.clone()));
        loop {
            let counts = *counts.borrow();
            bar.set_length(expected.max(counts.keys()));
            bar.set_position(counts.keys());
            bar.set_message(format!("from {} rows", indicatif::HumanCount(counts.rows)));
            bar.tick();
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}
