//! When jobs run. [`next_due`] decides, and the loop here acts on it.
//!
//! A run is claimed against the record that made it due. So a job never overlaps itself, and a
//! run that another process has done meanwhile is not done again.

mod alarm;
mod due;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use tokio::sync::watch;
use tokio::task::{Id, JoinError, JoinSet};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

pub use due::{Due, next_due};

use crate::engine::{Engine, Request};
use crate::model::{Job, Report, Result, Time};
use crate::state::{Claim, JobRecord, State};
use alarm::Alarm;

/// How long a job rests when its run could not begin.
const REST: Duration = Duration::from_secs(1);

/// The two steps of shutting down.
#[derive(Clone, Default)]
pub struct Shutdown {
    /// Start no more runs.
    pub drain: CancellationToken,
    /// End those under way.
    pub cancel: CancellationToken,
}

pub struct Scheduler {
    engine: Arc<Engine>,
    state: State,
    slots: HashMap<String, Slot>,
    runs: JoinSet<Result<Option<Report>>>,
    /// The job of each task in `runs`.
    running: HashMap<Id, String>,
    since: Time,
    /// Up to when changes in the state database have been read.
    mark: i64,
}

struct Slot {
    job: Arc<Job>,
    record: JobRecord,
    /// `None` while this daemon runs the job.
    due: Option<Due>,
    not_before: Instant,
}

impl Scheduler {
    pub fn new(engine: Arc<Engine>, state: State) -> Self {
        let slot = |job: &Arc<Job>| {
            let slot = Slot {
                job: job.clone(),
                record: JobRecord::default(),
                due: None,
                not_before: Instant::now(),
            };
            (job.name.clone(), slot)
        };
        let slots = engine.catalog().jobs.iter().map(slot).collect();
        Self {
            engine,
            state,
            slots,
            runs: JoinSet::new(),
            running: HashMap::new(),
            since: Utc::now(),
            mark: 0,
        }
    }

    /// Runs jobs as they fall due until `shutdown` drains, and then waits for those under way.
    pub async fn run(
        mut self,
        shutdown: &Shutdown,
        mut announce: impl FnMut(&Report),
    ) -> Result<()> {
        let mut alarm = Alarm::start().await?;
        self.read_changes().await?;
        self.replan_all();
        let mut last_look = Utc::now();
        while !shutdown.drain.is_cancelled() {
            let wait = self.start_due_runs(&shutdown.cancel);
            tokio::select! {
                () = shutdown.drain.cancelled() => {}
                () = sleep(wait) => {}
                Some(ended) = self.runs.join_next_with_id() => self.finish(ended, &mut announce).await,
                () = alarm.rung() => {
                    if let Err(error) = self.read_changes().await {
                        tracing::warn!(%error, "cannot see what other processes have run");
                    }
                    if Utc::now() < std::mem::replace(&mut last_look, Utc::now()) {
                        self.since = self.since.min(last_look);
                        self.replan_all();
                    }
                }
            }
        }
        while let Some(ended) = self.runs.join_next_with_id().await {
            self.finish(ended, &mut announce).await;
        }
        Ok(())
    }

    /// Starts what is due, the longest overdue first. Returns how long until more will be.
    fn start_due_runs(&mut self, cancel: &CancellationToken) -> Duration {
        let (now, instant) = (Utc::now(), Instant::now());
        while self.runs.len() < self.engine.catalog().max_concurrent_runs {
            let rested = self.slots.values_mut().filter(|slot| slot.not_before <= instant);
            let Some((due, slot)) =
                rested.filter_map(|slot| Some((slot.due?, slot))).min_by_key(|(due, _)| due.at)
            else {
                break;
            };
            if let Some(wait) = (due.at - now).to_std().ok().filter(|wait| !wait.is_zero()) {
                return wait;
            }
            slot.due = None;
            let request = Request {
                trigger: due.trigger,
                claim: Claim::After(slot.record.epoch),
                force: false,
                cancel: cancel.clone(),
                counts: watch::Sender::default(),
            };
            let (engine, state, job) = (self.engine.clone(), self.state.clone(), slot.job.clone());
            let task = self.runs.spawn(async move { engine.run(&state, &job, &request).await });
            self.running.insert(task.id(), slot.job.name.clone());
        }
        // Nothing can start until a run ends or the alarm rings.
        Duration::MAX
    }

    async fn finish(
        &mut self,
        ended: Result<(Id, Result<Option<Report>>), JoinError>,
        announce: &mut impl FnMut(&Report),
    ) {
        let id = ended.as_ref().map_or_else(JoinError::id, |(id, _)| *id);
        let Some(name) = self.running.remove(&id) else { return };
        match &ended {
            Ok((_, Ok(Some(report)))) => announce(report),
            Ok((_, Ok(None))) => tracing::debug!(job = name, "another process has the job"),
            Ok((_, Err(error))) => tracing::error!(job = name, %error, "cannot begin a run"),
            Err(error) => tracing::error!(job = name, %error, "a run crashed"),
        }
        let record = self.state.record(&name).await;
        let Some(slot) = self.slots.get_mut(&name) else { return };
        if record.is_err() || !matches!(ended, Ok((_, Ok(Some(_))))) {
            slot.not_before = Instant::now() + REST;
        }
        slot.record = record.unwrap_or_else(|_| slot.record.clone());
        self.replan(&name);
    }

    async fn read_changes(&mut self) -> Result<()> {
        for (name, record) in self.state.changed_records(&mut self.mark).await? {
            if let Some(slot) = self.slots.get_mut(&name)
                && slot.record != record
            {
                slot.record = record;
                self.replan(&name);
            }
        }
        Ok(())
    }

    fn replan_all(&mut self) {
        let engine = self.engine.clone();
        engine.catalog().jobs.iter().for_each(|job| self.replan(&job.name));
    }

    fn replan(&mut self, name: &str) {
        let is_running = self.running.values().any(|running| running == name);
        if let Some(slot) = self.slots.get_mut(name).filter(|_| !is_running) {
            slot.due = next_due(&slot.job, &slot.record, self.since, Utc::now());
        }
    }
}
