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
use tokio::time::Instant;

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
    /// Whether the first attempt to open its log or its cursor has ended.
    was_tried: bool,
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
            (name, Track { was_tried: false, ..old.unwrap_or_default() })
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
            (track.was_tried, track.error) = (true, error.cloned());
        });
    }
}

impl Engine {
    /// Follows and polls for every job whenever this daemon leads, and watches the slots.
    pub async fn track(&self, state: &State) -> Infallible {
        let leading = state.while_leading(|| async {
            let logs = self.followers().map(|(source, jobs)| self.follow(state, source, jobs));
            let polled = self
                .catalog
                .first_copies()
                .filter_map(|job| Some(self.poll(state, job, job.cursor()?)));
            tokio::join!(join_all(Vec::from_iter(logs)), join_all(Vec::from_iter(polled)));
            std::future::pending().await
        });
        tokio::join!(leading, self.watch_slots(state)).0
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
            && self.track_of(job).is_some_and(|track| !track.was_tried)
    }

    /// That of the source's replication slot, as last seen.
    pub fn slot_usage(&self, source: &str) -> Option<Usage> {
        self.tracked.usage.lock().get(source).cloned()
    }
}
