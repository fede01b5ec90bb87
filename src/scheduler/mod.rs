//! When jobs run. [`next_due`] decides, and the loop here acts on it.
//!
//! A run is claimed against the record that made it due. So a job never overlaps itself, and a
//! run that another process has done meanwhile is not done again.

mod alarm;
mod dispatch;
mod due;
mod forecast;
mod handle;
mod lanes;
mod outlook;
mod peaks;
mod slot;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use tokio::sync::mpsc;
use tokio::task::{Id, JoinSet};
use tokio::time::{MissedTickBehavior, interval, sleep};
use tokio_util::sync::CancellationToken;

pub use due::{Due, is_stale, next_due};
pub use forecast::{forecast, forecast_after};
pub use handle::{Handle, Insight};
pub use lanes::Lanes;
pub use outlook::{Leads, Outlook};
pub use peaks::{NextPeak, Outage, Risk};

use crate::engine::{Engine, Tail};
use crate::model::{Error, Job, Pause, Report, Result, Status, Time, Trigger};
use crate::state::{Loads, State};
use alarm::Alarm;
use dispatch::Outcome;
use handle::Command;
use slot::{Extended, Slot};

/// How long a job rests after a session that failed, and after one that could not begin.
const REST: Duration = Duration::from_secs(1);
const SHORT_REST: Duration = Duration::from_millis(100);
/// The least time between two looks at the purge log.
const PURGE_REST: Duration = Duration::from_millis(10);

/// The two steps of shutting down.
#[derive(Clone, Default)]
pub struct Shutdown {
    /// Start no more runs.
    pub drain: CancellationToken,
    /// End those under way.
    pub cancel: CancellationToken,
}

/// How many jobs there are, and in what state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Census {
    pub jobs: usize,
    pub running: usize,
    pub failing: usize,
    pub paused: usize,
}

pub struct Scheduler {
    engine: Arc<Engine>,
    state: State,
    slots: HashMap<String, Slot>,
    sessions: JoinSet<Result<Outcome>>,
    /// The job of each task in `sessions`.
    tasks: HashMap<Id, String>,
    extensions: JoinSet<(String, Extended)>,
    /// For a source whose breaker is open, the trial that a run has been started for.
    trials: HashMap<String, Time>,
    commands: mpsc::Receiver<Command>,
    tail: Tail,
    since: (Time, Trigger),
    /// Up to when changes in the state database have been read.
    mark: i64,
    /// When there may be something to start. `None` if that is to be worked out now.
    next_look: Option<Time>,
    /// As of the last look.
    census: Census,
    /// A run has ended since the leads were worked out.
    has_new_times: bool,
    /// What the outlooks were worked out from, beside the records.
    surroundings: Vec<(Option<Pause>, Option<Time>)>,
}

impl Scheduler {
    pub async fn new(engine: Arc<Engine>, state: State) -> Result<(Self, Handle)> {
        let (sender, commands) = mpsc::channel(256);
        let (slots, sessions, tasks, extensions, trials) = Default::default();
        let (tail, since) = (Tail::after(0, Vec::new()), (Utc::now(), Trigger::Startup));
        let mut scheduler = Self {
            engine: engine.clone(),
            state,
            slots,
            sessions,
            tasks,
            extensions,
            trials,
            commands,
            tail,
            since,
            mark: 0,
            has_new_times: false,
            next_look: None,
            census: Census::default(),
            surroundings: Vec::new(),
        };
        scheduler.adopt(engine, Trigger::Startup).await?;
        Ok((scheduler, Handle { commands: sender }))
    }

    /// Runs jobs as they fall due until `shutdown` drains, and then waits for those under way.
    /// For as long as the loop turns, it calls `pulse` every `period`.
    pub async fn run(
        mut self,
        shutdown: &Shutdown,
        mut announce: impl FnMut(&Report),
        (period, mut pulse): (Duration, impl FnMut(Census)),
    ) -> Result<()> {
        let (mut alarm, mut purges) = (Alarm::start().await?, self.state.news(PURGE_REST));
        let (mut last_look, mut pulses, mut was_fine) = (Utc::now(), interval(period), true);
        pulses.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let state = self.state.clone();
        loop {
            let draining = shutdown.drain.is_cancelled();
            if draining && self.sessions.is_empty() {
                return Ok(());
            }
            // With a thousand jobs, looking at each whenever the loop wakes would be most of its work.
            if !draining && self.next_look.is_none_or(|next| next <= Utc::now()) {
                self.next_look = Some(self.start_what_is_due(shutdown));
                self.census = self.count();
                self.note_lacking();
            }
            let next_look = self.next_look.filter(|_| !draining);
            let wait = next_look
                .map_or(Duration::MAX, |next| (next - Utc::now()).to_std().unwrap_or_default());
            let mut looked = tokio::select! {
                biased;
                _ = pulses.tick() => {
                    pulse(self.census);
                    continue;
                }
                () = shutdown.drain.cancelled(), if !draining => continue,
                Some(Ok((job, extended))) = self.extensions.join_next() => {
                    self.slots.entry(job).and_modify(|slot| slot.extended = extended);
                    self.next_look = None;
                    continue;
                }
                () = state.stirred() => self.read_records().await,
                () = alarm.rung() => {
                    if Utc::now() < std::mem::replace(&mut last_look, Utc::now()) {
                        self.since.0 = self.since.0.min(last_look);
                        self.slots.values_mut().for_each(|slot| slot.replan(last_look));
                        self.look_out(last_look);
                    }
                    self.read_records().await
                }
                () = purges.next() => self.read_purges().await,
                Some(ended) = self.sessions.join_next_with_id() => self.finish(ended, &mut announce).await,
                Some(command) = self.commands.recv() => self.obey(command).await,
                () = sleep(wait) => continue,
            };
            // One look at what is due serves all the sessions that have ended.
            while let Some(ended) = self.sessions.try_join_next_with_id() {
                looked = looked.and(self.finish(ended, &mut announce).await);
            }
            if let (true, Err(error)) = (std::mem::replace(&mut was_fine, looked.is_ok()), &looked)
            {
                tracing::warn!("cannot see what is due: {error}");
            }
            if looked.is_err() {
                // The alarm will have rung again, and would come before these for as long as this lasts.
                for _ in 0..self.commands.len() {
                    if let Ok(command) = self.commands.try_recv() {
                        _ = self.obey(command).await;
                    }
                }
                sleep(REST.min(period)).await;
            }
        }
    }

    /// Goes by the catalog of `engine` from now on. Sessions under way keep the one that they have.
    async fn adopt(&mut self, engine: Arc<Engine>, cause: Trigger) -> Result<()> {
        let mut records = HashMap::<_, _>::from_iter(self.state.records().await?);
        let may_have_moved = |job: &&Arc<Job>| {
            job.copies > 1
                || records.get(&job.name).is_some_and(|record| !record.history.is_about(job))
        };
        let moved = Vec::from_iter(engine.catalog().jobs.iter().filter(may_have_moved));
        for job in &moved {
            // If it has to wait, the job's next session sees to it.
            self.state.arrange(engine.catalog(), job).await?;
        }
        if !moved.is_empty() {
            records = HashMap::from_iter(self.state.records().await?);
        }
        let now = Utc::now();
        let pauses = self.state.source_pauses().await?;
        engine.set_pauses(&pauses);
        for slot in self.slots.values_mut() {
            slot.position = None;
            slot.rereading().inspect(|session| session.is_wanted.cancel());
        }
        for (position, job) in engine.catalog().jobs.iter().enumerate() {
            let new = || Slot::new(job.clone(), Outlook::starting(now, Duration::ZERO));
            let slot = self.slots.entry(job.name.clone()).or_insert_with(new);
            (slot.job, slot.position) = (job.clone(), Some(position));
            slot.record = records.remove(&job.name).unwrap_or_default();
        }
        for (name, record) in &records {
            self.state.note_if_left_out(engine.catalog(), name, record).await?;
        }
        let removed =
            self.slots.extract_if(|_, slot| slot.position.is_none() && slot.active.is_none());
        removed.for_each(|(_, slot)| Self::dismiss(slot));
        let caches = BTreeSet::from_iter(engine.catalog().jobs.iter().map(|job| job.cache.clone()));
        self.tail = Tail::after(0, caches.into_iter().collect()).with(Loads::All);
        (self.engine, self.since) = (engine, (now, cause));
        self.look_out(now);
        self.slots.values_mut().for_each(|slot| slot.replan(now));
        self.note_lacking();
        Ok(())
    }

    fn note_lacking(&self) {
        let now = Utc::now();
        let lacking =
            self.slots.values().filter(|slot| slot.job.copies > 1 && slot.lacks_writes(now));
        self.engine.set_lacking(&Vec::from_iter(lacking.map(|slot| &*slot.job.cache)));
    }

    async fn obey(&mut self, command: Command) -> Result<()> {
        self.next_look.take_if(|_| !matches!(command, Command::Inspect(..)));
        match command {
            Command::Run(name, asker) => {
                let slot = self.slots.get_mut(&name).filter(|slot| slot.position.is_some());
                let Some(slot) = slot else { return Ok(()) };
                self.engine.source(&slot.job).allow_trial();
                if !slot.job.after.is_empty() {
                    // The requests for the jobs that it comes after may be just behind.
                    slot.rest(SHORT_REST);
                }
                slot.askers.push(asker);
            }
            Command::Cancel(name, reply) => {
                let Some(slot) = self.slots.get_mut(&name) else { return Ok(()) };
                let run = slot.run().inspect(|run| run.cancel.cancel());
                _ = reply.send(run.is_some() || !slot.askers.is_empty());
                let cancelled = Error::permanent("the run was cancelled before it began");
                slot.askers
                    .drain(..)
                    .for_each(|asker| _ = asker.reply.send(Err(cancelled.clone())));
            }
            Command::Look(reply) => _ = reply.send(self.read_records().await),
            Command::Reload(engine, reply) => {
                _ = reply.send(self.adopt(engine, Trigger::Reload).await);
            }
            Command::Inspect(only, reply) => {
                let chosen = self
                    .slots
                    .iter()
                    .filter(|(name, _)| only.as_ref().is_none_or(|only| only == *name));
                let insight = |slot: &Slot| Insight {
                    outlook: slot.outlook,
                    counts: slot.run().and_then(|run| Some(*run.counts.as_ref()?.borrow())),
                };
                _ = reply.send(chosen.map(|(name, slot)| (name.clone(), insight(slot))).collect());
            }
        }
        Ok(())
    }

    async fn read_records(&mut self) -> Result<()> {
        self.engine.set_pauses(&self.state.source_pauses().await?);
        let (records, now) = (self.state.changed_records(&mut self.mark).await?, Utc::now());
        let mut has_changed = std::mem::take(&mut self.has_new_times);
        for (name, record) in records {
            if let Some(slot) = self.slots.get_mut(&name).filter(|slot| slot.record != record) {
                slot.record = record;
                slot.replan(now);
                has_changed = true;
            }
        }
        if has_changed || self.surroundings != self.engine.surroundings() {
            self.look_out(now);
        }
        Ok(())
    }

    /// Brings each job's outlook up to date.
    fn look_out(&mut self, now: Time) {
        let engine = &self.engine;
        (self.surroundings, self.next_look) = (engine.surroundings(), None);
        let leads =
            Leads::new(engine.catalog(), |job| self.slots.get(&job.name)?.record.history.filled);
        for slot in self.slots.values_mut().filter(|slot| slot.position.is_some()) {
            let outlook = Outlook {
                since: self.since,
                lead: leads.of(&slot.job, slot.record.history.filled),
                queue: leads.queue(&slot.job),
                source_pause: engine.source(&slot.job).pause(),
                recovered: engine.recovered(&slot.job),
            };
            if std::mem::replace(&mut slot.outlook, outlook) != outlook {
                slot.replan(now);
            }
        }
    }

    async fn read_purges(&mut self) -> Result<()> {
        let step =
            self.tail.advance(&self.state).await.inspect_err(|_| self.tail.forgive_gaps())?;
        for (logged, cache) in step.ready {
            self.next_look = None;
            for slot in self.slots.values_mut().filter(|slot| slot.job.cache == cache) {
                logged
                    .purge
                    .reach(&slot.job)
                    .inspect(|reach| slot.purges.note(logged.version, reach));
            }
        }
        Ok(())
    }

    fn count(&self) -> Census {
        let (mut census, now) = (Census::default(), Utc::now());
        for slot in self.slots.values().filter(|slot| slot.position.is_some()) {
            let status = slot.record.history.last.map(|last| last.status);
            census.jobs += usize::from(slot.job.is_first_copy());
            census.running += usize::from(slot.run().is_some());
            census.failing +=
                usize::from(matches!(status, Some(Status::Failed | Status::Interrupted)));
            census.paused += usize::from(slot.outlook.is_paused(&slot.record, now));
        }
        census
    }
}
