//! Running chosen jobs in the foreground, as `warm` and `plan` do: which, how many at once, with
//! what on the terminal meanwhile, and until which signal.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::panic::resume_unwind;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use globset::Glob;
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::output::Output;
use super::{Exit, Stop};
use crate::config::Catalog;
use crate::daemon::Signals;
use crate::engine::Request;
use crate::model::{Counts, Error, Job, Pause, Trigger, closest};
use crate::scheduler::{Lanes, Leads};
use crate::state::{Claim, JobRecord, State};

/// The jobs that match any of `patterns`, or all of them if there is none.
pub(super) fn choose(catalog: &Catalog, patterns: &[String]) -> Result<Vec<Arc<Job>>, Stop> {
    matching(catalog.jobs.clone(), |job| &job.family, patterns)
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

/// What the state database knows, if there is one.
pub(super) struct Past<'a> {
    pub records: HashMap<String, JobRecord>,
    /// Of the sources.
    pub pauses: HashMap<String, Pause>,
    leads: Leads<'a>,
}

impl<'a> Past<'a> {
    pub async fn read(catalog: &'a Catalog, state: Option<&State>) -> Result<Self, Error> {
        let (records, pauses): (HashMap<_, _>, _) = match state {
            Some(state) => {
                (state.records().await?.into_iter().collect(), state.source_pauses().await?)
            }
            None => Default::default(),
        };
        let leads = Leads::new(catalog, |job| records.get(&job.name)?.history.filled);
        Ok(Self { records, pauses, leads })
    }

    pub fn lead(&self, job: &Job) -> Duration {
        self.leads.of(job, self.records.get(&job.name).and_then(|record| record.history.filled))
    }

    /// How many keys the job had, or 0.
    fn keys(&self, job: &Job) -> u64 {
        let settled =
            self.records.get(&job.name).and_then(|record| record.history.settled.as_ref());
        settled.map_or(0, |settled| settled.keys)
    }
}

pub(super) struct Foreground<'a> {
    pub catalog: &'a Catalog,
    pub state: Option<&'a State>,
    pub output: Output,
    pub trigger: Trigger,
    pub force: bool,
}

impl Foreground<'_> {
    /// Does `work` for each job, by `priority` and `after`, and has `show` print the outcomes in the
    /// order of `jobs`. The exit status is `Done` if `show` returns `true` for all.
    pub async fn each<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
        &self,
        jobs: &[Arc<Job>],
        work: impl Fn(Arc<Job>, Request) -> F,
        mut show: impl FnMut(T) -> bool,
    ) -> Result<Exit, Stop> {
        let (mut signals, cancel) = (Signals::catch()?, CancellationToken::new());
        let bars = MultiProgress::with_draw_target(match self.output.shows_progress() {
            true => ProgressDrawTarget::stderr(),
            false => ProgressDrawTarget::hidden(),
        });
        let past = Past::read(self.catalog, self.state).await?;
        for (source, _) in past.pauses.iter().filter(|(source, pause)| {
            pause.holds_at(chrono::Utc::now()) && jobs.iter().any(|job| job.source == **source)
        }) {
            self.output.note(format_args!(
                "source `{source}` is paused for the daemon; reading it all the same"
            ));
        }
        let one = async |index: usize| {
            let request = Request {
                trigger: self.trigger,
                claim: Claim::Urgent,
                force: self.force,
                lead: past.lead(&jobs[index]),
                cancel: cancel.clone(),
                counts: watch::Sender::default(),
            };
            let (job, counts) = (&jobs[index], request.counts.clone());
            // As tasks, jobs use all cores, and each wakes on the thread that sees its sockets.
            tokio::select! {
                outcome = tokio::spawn(work(job.clone(), request)) => {
                    (index, outcome.unwrap_or_else(|error| resume_unwind(error.into_panic())))
                }
                never = draw(&bars, job, past.keys(job), &counts) => match never {},
            }
        };

        let mut waiting = Vec::from_iter(0..jobs.len());
        waiting.sort_by_key(|&index| Reverse(jobs[index].priority));
        let mut unfinished: HashSet<_> = jobs.iter().map(|job| &job.name).collect();
        let (mut running, mut under_way) = (Vec::<usize>::new(), FuturesUnordered::new());
        let (mut outcomes, mut shown, mut exit) = (HashMap::new(), 0, Exit::Done);
        loop {
            let mut lanes = Lanes::new(self.catalog, running.iter().map(|&index| &*jobs[index]));
            let may_start = |&mut index: &mut usize| {
                !jobs[index].after.iter().any(|name| unfinished.contains(name))
                    && lanes.admit(&jobs[index])
            };
            for index in waiting.extract_if(.., may_start) {
                running.push(index);
                under_way.push(one(index));
            }
            tokio::select! {
                () = signals.next() => {
                    cancel.cancel();
                    if !waiting.is_empty() {
                        bars.suspend(|| self.output.note(format_args!("jobs not started: {}", waiting.len())));
                    }
                    outcomes.extend(waiting.drain(..).map(|index| (index, None)));
                }
                ended = under_way.next() => {
                    let Some((index, outcome)) = ended else { return Ok(exit) };
                    running.retain(|other| *other != index);
                    unfinished.remove(&jobs[index].name);
                    outcomes.insert(index, Some(outcome));
                }
            }
            while let Some(outcome) = outcomes.remove(&shown) {
                shown += 1;
                if !bars.suspend(|| outcome.is_some_and(&mut show)) {
                    exit = Exit::Failed;
                }
            }
        }
    }
}

/// Shows a job's progress until it is dropped: a bar if its size is known, else a count.
async fn draw(
    bars: &MultiProgress,
    job: &Job,
    expected: u64,
    counts: &watch::Sender<Counts>,
) -> std::convert::Infallible {
    if bars.is_hidden() {
        return std::future::pending().await;
    }
    let template = match expected {
        0 => "{spinner} {prefix:.bold} {human_pos} keys {msg} {elapsed}",
        _ => "{spinner} {prefix:.bold} {bar:30} {human_pos}/{human_len} keys {msg} {elapsed}",
    };
    let style =
        ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = bars.add(ProgressBar::new(expected).with_style(style).with_prefix(job.name.clone()));
    loop {
        let counts = *counts.borrow();
        bar.set_length(expected.max(counts.keys()));
        bar.set_position(counts.keys());
        bar.set_message(format!("from {} rows", indicatif::HumanCount(counts.rows)));
        bar.tick();
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}
