//! Changed rows: from a log or a cursor to keys, which the job's one writer then reads.
//!
//! ```text
//! follow ─┐
//!         ├─▶ queue ─▶ purge log ─▶ narrowed read, in whichever process has the job's lease
//! poll ───┘       └──▶ a full run, where keys are unknown, too many, or left waiting
//! ```
//!
//! Keys are stored with the position that they were found up to, in one transaction. So a restart
//! loses none, and wherever there is no position to go on from, a full run follows.

mod apply;
mod follow;
mod poll;
mod queue;
mod slots;

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::Engine;
use super::ledger::Mirror;
use crate::config::Catalog;
use crate::model::{Error, Job, Time};
use crate::source::changes::Usage;
use crate::state::State;

/// How long a job's runs wait for its log or cursor to be opened. A run before that is repeated.
const OPENING: Duration = Duration::from_secs(5);

/// How well this daemon keeps up with one job's changes.
#[derive(Clone, Debug, Default)]
pub struct Track {
    /// Why changes are being missed or put off.
    pub error: Option<Error>,
    /// Since when the cache may lack a change.
    pub behind_since: Option<Time>,
    /// How many keys and items changes have touched.
    pub touched: u64,
    pub phase: Phase,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Opening,
    Open,
    /// Another daemon has the duty.
    Elsewhere,
}

/// What an engine keeps for its jobs that have `follow` or `cursor`.
pub(super) struct Tracked {
    began: Instant,
    tracks: Mutex<HashMap<String, Track>>,
    /// By source.
    usage: Mutex<HashMap<String, Usage>>,
    pub mirrors: HashMap<String, tokio::sync::Mutex<Mirror>>,
}

impl Tracked {
    pub fn new(catalog: &Catalog, before: Option<&Self>) -> Self {
        let names =
            || catalog.jobs.iter().filter(|job| job.tracking.is_some()).map(|job| job.name.clone());
        let track = |name: String| {
            let old = before.and_then(|before| before.tracks.lock().get(&name).cloned());
            (name, Track { phase: Phase::Opening, ..old.unwrap_or_default() })
        };
        Self {
            began: Instant::now(),
            tracks: Mutex::new(names().map(track).collect()),
            usage: Mutex::default(),
            mirrors: names().map(|name| (name, Default::default())).collect(),
        }
    }

    fn update(&self, job: &Job, update: impl FnOnce(&mut Track)) {
        self.tracks.lock().get_mut(&job.name).map(update);
    }

    /// Notes how the last attempt to learn of the job's changes went, and logs what is new in that.
    fn report(&self, job: &Job, error: Option<&Error>) {
        self.update(job, |track| {
            let job = &job.name;
            match (&track.error, error) {
                (old, Some(error)) if old.as_ref() != Some(error) => {
                    tracing::warn!(
                        job,
                        help = error.help,
                        "cannot follow the changes of `{job}`: {error}"
                    );
                }
                (Some(_), None) => tracing::info!(job, "following the changes of `{job}` again"),
                _ => {}
            }
            track.behind_since = track.behind_since.or(error.map(|_| Utc::now()));
            (track.phase, track.error) = (Phase::Open, error.cloned());
        });
    }
}

impl Engine {
    /// Follows and polls for every job, whenever this daemon has the duty, and watches the slots.
    pub async fn track(&self, state: &State) -> Infallible {
        let on_duty = async {
            while !self.tracked.mirrors.is_empty() {
                match state.take_duty().await {
                    Ok(true) => self.track_while_on_duty(state).await,
                    Ok(false) => {
                        let elsewhere = |track: &mut Track| {
                            *track = Track {
                                phase: Phase::Elsewhere,
                                touched: track.touched,
                                ..Track::default()
                            };
                        };
                        self.tracked.tracks.lock().values_mut().for_each(elsewhere);
                    }
                    Err(_) => {}
                }
                sleep(Duration::from_millis(500)).await;
            }
        };
        tokio::join!(on_duty, self.watch_slots(state));
        std::future::pending().await
    }

    async fn track_while_on_duty(&self, state: &State) {
        let logs = self.followers().map(|(source, jobs)| self.follow(state, source, jobs));
        let cursors =
            self.catalog.jobs.iter().filter_map(|job| Some(self.poll(state, job, job.cursor()?)));
        let renewing = async {
            loop {
                sleep(State::DUTY / 3).await;
                if state.take_duty().await == Ok(false) {
                    return;
                }
            }
        };
        let (logs, cursors) = (join_all(Vec::from_iter(logs)), join_all(Vec::from_iter(cursors)));
        tokio::select! {
            () = renewing => {}
            _ = async { tokio::join!(logs, cursors) } => {}
        }
    }

    /// Each source whose log is followed, with the jobs that do.
    pub(super) fn followers(&self) -> impl Iterator<Item = (&str, Vec<Arc<Job>>)> {
        self.sources.keys().filter_map(|source| {
            let jobs = self
                .catalog
                .jobs
                .iter()
                .filter(|job| job.source == *source && !job.followed().is_empty());
            Some((&**source, Vec::from_iter(jobs.cloned()))).filter(|(_, jobs)| !jobs.is_empty())
        })
    }

    /// `None` for a job without `follow` or `cursor`.
    pub fn track_of(&self, job: &Job) -> Option<Track> {
        self.tracked.tracks.lock().get(&job.name).cloned()
    }

    /// Whether the daemon should put a run off for a moment, so that no change can fall before it
    /// is followed and after it was read.
    pub fn is_opening(&self, job: &Job) -> bool {
        self.tracked.began.elapsed() < OPENING
            && self.track_of(job).is_some_and(|track| track.phase == Phase::Opening)
    }

    /// That of the source's replication slot, as last seen.
    pub fn slot_usage(&self, source: &str) -> Option<Usage> {
        self.tracked.usage.lock().get(source).cloned()
    }
}
