//! When jobs run. [`next_due`] decides, and the loop here acts on it.
//!
//! A run is claimed against the record that made it due. So a job never overlaps itself, and a
//! run that another process has done meanwhile is not done again.

mod alarm;
mod due;
mod handle;
mod slot;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use tokio::sync::{mpsc, watch};
use tokio::task::{Id, JoinError, JoinSet};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

pub use due::{Due, next_due};
pub use handle::Handle;

use crate::engine::{Engine, Request, Tail};
use crate::model::{Error, Report, Result, Status, Time, Trigger};
use crate::state::{Claim, State};
use alarm::Alarm;
use handle::Command;
use slot::{Active, Slot};

/// How long a job rests after a session that failed, and after one that could not begin.
const REST: Duration = Duration::from_secs(1);
const SHORT_REST: Duration = Duration::from_millis(100);
/// The least time between two looks at the purge log.
const PURGE_REST: Duration = Duration::from_millis(50);

/// The two steps of shutting down.
#[derive(Clone, Default)]
pub struct Shutdown {
    /// Start no more runs.
    pub drain: CancellationToken,
    /// End those under way.
    pub cancel: CancellationToken,
}

/// How a session ended.
enum Outcome {
    Ran(Box<Report>),
    Reread,
    /// Another process has the lease, or has had it meanwhile.
    Taken,
}

pub struct Scheduler {
    engine: Arc<Engine>,
    state: State,
    slots: HashMap<String, Slot>,
    sessions: JoinSet<Result<Outcome>>,
    /// The job of each task in `sessions`.
    tasks: HashMap<Id, String>,
    commands: mpsc::Receiver<Command>,
    tail: Tail,
    since: Time,
    /// Up to when changes in the state database have been read.
    mark: i64,
}

impl Scheduler {
    pub fn new(engine: Arc<Engine>, state: State) -> (Self, Handle) {
        let ((sender, commands), since) = (mpsc::channel(256), Utc::now());
        let slots = engine
            .catalog()
            .jobs
            .iter()
            .map(|job| (job.name.clone(), Slot::new(job.clone())))
            .collect();
        let tail = Tail::after(0, engine.catalog().caches.keys().cloned().collect());
        let (sessions, tasks) = Default::default();
        (
            Self { engine, state, slots, sessions, tasks, commands, tail, since, mark: 0 },
            Handle { commands: sender, since },
        )
    }

    /// Runs jobs as they fall due until `shutdown` drains, and then waits for those under way.
    pub async fn run(
        mut self,
        shutdown: &Shutdown,
        mut announce: impl FnMut(&Report),
    ) -> Result<()> {
        let (mut alarm, mut purges) = (Alarm::start().await?, self.state.changes(PURGE_REST));
        self.read_records().await?;
        self.replan_all();
        let mut last_look = Utc::now();
        loop {
            let draining = shutdown.drain.is_cancelled();
            if draining && self.sessions.is_empty() {
                return Ok(());
            }
            let wait =
                if draining { Duration::MAX } else { self.start_what_is_due(&shutdown.cancel) };
            let looked = tokio::select! {
                () = shutdown.drain.cancelled(), if !draining => Ok(()),
                () = sleep(wait) => Ok(()),
                Some(ended) = self.sessions.join_next_with_id() => self.finish(ended, &mut announce).await,
                Some(command) = self.commands.recv() => self.obey(command).await,
                () = purges.next() => self.read_purges().await,
                () = alarm.rung() => {
                    if Utc::now() < std::mem::replace(&mut last_look, Utc::now()) {
                        self.since = self.since.min(last_look);
                        self.replan_all();
                    }
                    self.read_records().await
                }
            };
            if let Err(error) = looked {
                tracing::warn!(%error, "cannot see what is due");
                sleep(REST).await;
            }
        }
    }

    /// Starts what is due, the longest overdue first. Returns how long until more will be.
    fn start_what_is_due(&mut self, cancel: &CancellationToken) -> Duration {
        let now = Utc::now();
        let running = self
            .slots
            .values()
            .filter(|slot| slot.active.as_ref().is_some_and(|it| it.counts.is_some()));
        let room = self.engine.catalog().max_concurrent_runs.saturating_sub(running.count());
        let (mut due, mut wait) = (Vec::new(), Duration::MAX);
        for (name, next) in
            self.slots.iter().filter_map(|(name, slot)| Some((name, slot.next_run(now)?)))
        {
            match (next.at - now).to_std() {
                Ok(until) if !until.is_zero() => wait = wait.min(until),
                _ => due.push((next, name.clone())),
            }
        }
        due.sort_by_key(|(due, _)| due.at);
        for (due, name) in due.into_iter().take(room) {
            self.start(&name, Some(due.trigger), cancel);
        }
        // Narrowed reads are short and urgent, so the limit on runs does not hold them up.
        let rereads: Vec<_> = self
            .slots
            .iter()
            .filter(|(_, slot)| slot.wants_reread(now))
            .map(|(name, _)| name.clone())
            .collect();
        rereads.iter().for_each(|name| self.start(name, None, cancel));
        wait
    }

    /// Starts a session: a run for a `trigger`, and otherwise narrowed reads alone.
    fn start(&mut self, name: &str, trigger: Option<Trigger>, cancel: &CancellationToken) {
        let Some(slot) = self.slots.get_mut(name) else { return };
        let askers = if trigger.is_some() { std::mem::take(&mut slot.askers) } else { Vec::new() };
        let claim = if askers.is_empty() { Claim::After(slot.record.epoch) } else { Claim::Urgent };
        let (cancel, force) = (cancel.child_token(), askers.iter().any(|asker| asker.force));
        let request = trigger.map(|trigger| Request {
            trigger,
            claim,
            force,
            cancel: cancel.clone(),
            counts: watch::Sender::default(),
        });
        let counts = request.as_ref().map(|request| request.counts.subscribe());
        slot.active = Some(Active {
            counts,
            cancel: cancel.clone(),
            askers,
            purges: slot.purges.take(trigger.is_some()),
        });

        let (engine, state, job) = (self.engine.clone(), self.state.clone(), slot.job.clone());
        let task = self.sessions.spawn(async move {
            Ok(match request {
                Some(request) => engine
                    .run(&state, &job, &request)
                    .await?
                    .map(|report| Outcome::Ran(report.into())),
                None => {
                    engine.reread(&state, &job, claim, &cancel).await?.then_some(Outcome::Reread)
                }
            }
            .unwrap_or(Outcome::Taken))
        });
        self.tasks.insert(task.id(), name.to_owned());
    }

    async fn finish(
        &mut self,
        ended: Result<(Id, Result<Outcome>), JoinError>,
        announce: &mut impl FnMut(&Report),
    ) -> Result<()> {
        let (id, outcome) =
            ended.unwrap_or_else(|crash| (crash.id(), Err(Error::permanent(crash))));
        let Some(slot) = self.tasks.remove(&id).and_then(|name| self.slots.get_mut(&name)) else {
            return Ok(());
        };
        let Some(Active { askers, mut purges, .. }) = slot.active.take() else { return Ok(()) };
        match outcome {
            Ok(Outcome::Reread) => {}
            Ok(Outcome::Ran(report)) => {
                announce(&report);
                if !matches!(report.status, Status::Ok | Status::Held) {
                    slot.purges.merge(purges.take(false));
                }
                askers.into_iter().for_each(|asker| _ = asker.reply.send(Ok(*report.clone())));
            }
            Ok(Outcome::Taken) => {
                slot.askers.extend(askers);
                slot.purges.merge(purges);
                slot.rest(SHORT_REST);
            }
            Err(error) => {
                tracing::error!(job = slot.job.name, %error, "cannot work on the job");
                askers.into_iter().for_each(|asker| _ = asker.reply.send(Err(error.clone())));
                slot.purges.merge(purges);
                slot.rest(REST);
            }
        }
        slot.record = self.state.record(&slot.job.name).await?;
        slot.replan(self.since, Utc::now());
        Ok(())
    }

    async fn obey(&mut self, command: Command) -> Result<()> {
        match command {
            Command::Run(name, asker) => {
                let Some(slot) = self.slots.get_mut(&name) else { return Ok(()) };
                slot.askers.push(asker);
            }
            Command::Cancel(name, reply) => {
                let Some(slot) = self.slots.get_mut(&name) else { return Ok(()) };
                let run = slot.active.as_ref().filter(|active| active.counts.is_some());
                run.inspect(|run| run.cancel.cancel());
                _ = reply.send(run.is_some() || !slot.askers.is_empty());
                let cancelled = Error::permanent("the run was cancelled before it began");
                slot.askers
                    .drain(..)
                    .for_each(|asker| _ = asker.reply.send(Err(cancelled.clone())));
            }
            Command::Look(reply) => {
                self.read_records().await?;
                _ = reply.send(());
            }
            Command::Progress(reply) => {
                let counts = |slot: &Slot| {
                    Some((slot.job.name.clone(), *slot.active.as_ref()?.counts.as_ref()?.borrow()))
                };
                _ = reply.send(self.slots.values().filter_map(counts).collect());
            }
        }
        Ok(())
    }

    async fn read_records(&mut self) -> Result<()> {
        for (name, record) in self.state.changed_records(&mut self.mark).await? {
            if let Some(slot) = self.slots.get_mut(&name).filter(|slot| slot.record != record) {
                slot.record = record;
                slot.replan(self.since, Utc::now());
            }
        }
        Ok(())
    }

    async fn read_purges(&mut self) -> Result<()> {
        let step =
            self.tail.advance(&self.state).await.inspect_err(|_| self.tail.forgive_gaps())?;
        for (logged, cache) in step.ready {
            for slot in self.slots.values_mut().filter(|slot| slot.job.cache == cache) {
                logged
                    .purge
                    .reach(&slot.job)
                    .inspect(|reach| slot.purges.note(logged.version, reach));
            }
        }
        Ok(())
    }

    fn replan_all(&mut self) {
        self.slots.values_mut().for_each(|slot| slot.replan(self.since, Utc::now()));
    }
}
