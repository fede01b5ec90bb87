//! Starting the work that is due, and taking note of how it ended.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::Duration;

use chrono::Utc;
use tokio::sync::watch;
use tokio::task::{Id, JoinError};

use super::slot::{Active, Extended, Slot};
use super::{Due, Lanes, REST, SHORT_REST, Scheduler, Shutdown};
use crate::engine::{Request, Standing};
use crate::model::{Error, Report, Result, Time, Trigger};
use crate::state::Claim;

/// Jobs whose keys are being extended at once.
const EXTENSIONS: usize = 4;
const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// How a session ended.
pub(super) enum Outcome {
    Ran(Box<Report>),
    Reread,
    /// Another process has the lease, or has had it meanwhile.
    Taken,
}

impl Scheduler {
    /// Starts what is due and has room. Returns when to look again, if nothing happens before.
    pub(super) fn start_what_is_due(&mut self, shutdown: &Shutdown) -> Time {
        let (now, engine) = (Utc::now(), self.engine.clone());
        let (mut due, mut next_look) = (Vec::new(), now + LONGEST_WAIT);
        let roster = self.state.roster();
        for slot in self.slots.values_mut() {
            slot.note_due(now);
        }
        for slot in self.slots.values().filter(|slot| slot.position.is_some()) {
            let next = slot.next_run(now);
            let is_opening = roster.leads() && engine.is_opening(&slot.job);
            let is_anothers = slot.askers.is_empty()
                && !slot.was_left()
                && !roster.is_first_for(&slot.job.family);
            if next.is_some_and(|next| next.at <= now) {
                slot.rereading().inspect(|session| session.is_wanted.cancel());
            }
            due.extend(
                next.filter(|next| next.at <= now && slot.is_free() && !is_opening && !is_anothers)
                    .map(|next| (next, slot)),
            );
            // What has its time and cannot start yet is looked at again soon.
            for at in next.map(|next| next.at).into_iter().chain(slot.other_work(now)) {
                next_look = next_look.min(if at > now { at } else { now + SHORT_REST });
            }
        }
        due.sort_by_cached_key(|(due, slot)| {
            let is_not = |trigger| due.trigger != trigger;
            let priority = Reverse(slot.job.priority);
            (is_not(Trigger::Manual), priority, is_not(Trigger::Peak), due.at, slot.position)
        });

        let running = self.slots.values().filter(|slot| slot.run().is_some());
        let mut lanes = Lanes::new(engine.catalog(), running.map(|slot| &*slot.job));
        // A breaker's trial goes round the jobs, or one that cannot succeed would keep it open.
        let mut trialists = HashMap::<&str, &Slot>::new();
        for (_, slot) in
            due.iter().filter(|(_, slot)| engine.source(&slot.job).breaker().open.is_some())
        {
            let turn = |slot: &Slot| {
                let history = &slot.record.history;
                (
                    slot.askers.is_empty(),
                    history.failures > 0,
                    history.last.map(|last| last.started),
                )
            };
            let first = trialists.entry(&slot.job.source).or_insert(slot);
            *first = std::cmp::min_by_key(*first, *slot, |slot| turn(slot));
        }
        let mut starts = Vec::new();
        for (due, slot) in due {
            let (job, open) = (&slot.job, engine.source(&slot.job).breaker().open);
            let is_shut = open.as_ref().is_some_and(|open| {
                open.rests_at(now)
                    || self.trials.get(&job.source) == Some(&open.trial)
                    || trialists.get(&*job.source).is_some_and(|first| first.job.name != job.name)
            });
            if !is_shut
                && engine.standing(&job.cache) != Standing::Mending
                && !self.is_held_up(slot, due, now)
                && lanes.admit(job)
            {
                self.trials.extend(open.map(|open| (job.source.clone(), open.trial)));
                starts.push((job.name.clone(), Some(due.trigger)));
            }
        }
        starts.into_iter().for_each(|(name, trigger)| self.start(&name, trigger, shutdown));

        // Narrowed reads are short and urgent, so the limit on runs does not hold them up.
        let rereads = self.slots.values().filter(|slot| slot.wants_reread(now));
        for name in Vec::from_iter(rereads.map(|slot| slot.job.name.clone())) {
            self.start(&name, None, shutdown);
        }
        self.start_extensions(now);
        next_look
    }

    /// Whether the job has to wait for one that it comes `after`, and that can run.
    fn is_held_up(&self, slot: &Slot, due: Due, now: Time) -> bool {
        let since = due.at.max(slot.outlook.since.0);
        slot.job.after.iter().filter_map(|name| self.slots.get(name)).any(|other| {
            other.holds_up(since, now) && self.engine.source(&other.job).breaker().open.is_none()
        })
    }

    /// Starts a session: a run for a `trigger`, and otherwise narrowed reads alone.
    fn start(&mut self, name: &str, trigger: Option<Trigger>, shutdown: &Shutdown) {
        let Some(slot) = self.slots.get_mut(name) else { return };
        let askers = if trigger.is_some() { std::mem::take(&mut slot.askers) } else { Vec::new() };
        let claim = if askers.is_empty() { Claim::After(slot.record.epoch) } else { Claim::Urgent };
        let (cancel, is_wanted) = (shutdown.cancel.child_token(), shutdown.drain.child_token());
        let force = askers.iter().any(|asker| asker.force);
        let request = trigger.map(|trigger| Request {
            trigger,
            claim,
            force,
            lead: slot.outlook.lead,
            cancel: cancel.clone(),
            counts: watch::Sender::default(),
        });
        slot.active = Some(Active {
            began: Utc::now(),
            counts: request.as_ref().map(|request| request.counts.subscribe()),
            cancel: cancel.clone(),
            is_wanted: is_wanted.clone(),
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
                None => engine
                    .reread(&state, &job, claim, &cancel, &is_wanted)
                    .await?
                    .then_some(Outcome::Reread),
            }
            .unwrap_or(Outcome::Taken))
        });
        self.tasks.insert(task.id(), name.to_owned());
    }

    fn start_extensions(&mut self, now: Time) {
        for slot in self.slots.values_mut().filter(|slot| slot.position.is_some()) {
            let is_down = || self.engine.source(&slot.job).breaker().open.is_some();
            let until = slot.wants_extension(now, is_down);
            let Some(until) = until.filter(|_| self.extensions.len() < EXTENSIONS) else {
                continue;
            };
            let before = std::mem::replace(&mut slot.extended, Extended::UnderWay);
            let (engine, state, job) = (self.engine.clone(), self.state.clone(), slot.job.clone());
            self.extensions.spawn(async move {
let name = job.name.clone();
                let Err(error) = engine.extend(&state, &job, until).await else {
                    tracing::info!(job = name, %until, "kept the keys of `{name}`, which cannot run");
                    return (name, Extended::Until(until));
                };
                tracing::warn!(job = name, "cannot keep the keys of `{name}`: {error}");
                tokio::time::sleep(REST).await;
                (name, before)
            });
        }
    }

    pub(super) async fn finish(
        &mut self,
        ended: Result<(Id, Result<Outcome>), JoinError>,
        announce: &mut impl FnMut(&Report),
    ) -> Result<()> {
        self.next_look = None;
        let (id, outcome) =
            ended.unwrap_or_else(|crash| (crash.id(), Err(Error::permanent(crash))));
        let Some(name) = self.tasks.remove(&id) else { return Ok(()) };
        let Some(slot) = self.slots.get_mut(&name) else { return Ok(()) };
        let Some(Active { askers, mut purges, .. }) = slot.active.take() else { return Ok(()) };
        self.trials.remove(&slot.job.source);
        match outcome {
            Ok(Outcome::Reread) => {}
            Ok(Outcome::Ran(report)) => {
                announce(&report);
                if !report.status.is_complete() {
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
                tracing::error!(job = name, "cannot work on `{name}`: {error}");
                askers.into_iter().for_each(|asker| _ = asker.reply.send(Err(error.clone())));
                slot.purges.merge(purges);
                slot.rest(REST);
            }
        }
        if slot.position.is_none() {
            self.slots.remove(&name).into_iter().for_each(Self::dismiss);
            return Ok(());
        }
        slot.record = self.state.record(&name).await?;
        slot.replan(Utc::now());
        self.has_new_times = true;
        Ok(())
    }

    /// Answers whoever is waiting for a job that a reload has taken out.
    pub(super) fn dismiss(slot: Slot) {
        let gone = Error::permanent("the job is no longer in the configuration");
        slot.askers.into_iter().for_each(|asker| _ = asker.reply.send(Err(gone.clone())));
    }
}
