//! Handing touched keys to their jobs, and knowing which are yet to be committed.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use serde::Serialize;
use tokio::time::Instant;

use crate::engine::Engine;
use crate::model::{Job, Result, Selector, Time, Touched};
use crate::state::{JobRecord, State};

/// Keys that wait longer, as for a cache that is away or a job that is paused, are given up for a
/// full run. So neither the purge log nor the database's own grows meanwhile.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

pub(super) struct Queue<'a> {
    engine: &'a Engine,
    state: &'a State,
    /// That of its position.
    name: String,
    lines: Vec<Line>,
    /// The scheduler is yet to be told of a full run.
    must_stir: bool,
}

/// What one job has been handed.
struct Line {
    job: Arc<Job>,
    waiting: VecDeque<Batch>,
    /// The version that a full run has to reach, and since when one is needed.
    outdated: Option<(i64, Time)>,
    /// With more keys waiting, a full run is about as quick. It also holds a mass removal.
    room: usize,
}

struct Batch {
    version: i64,
    keys: usize,
    since: Time,
    logged: Instant,
}

impl<'a> Queue<'a> {
    /// It takes on what was handed to `jobs` before.
    pub async fn open(
        engine: &'a Engine,
        state: &'a State,
        name: String,
        jobs: &[Arc<Job>],
    ) -> Result<Self> {
        let mut lines = Vec::new();
        for job in jobs {
            let since =
                engine.track_of(job).and_then(|track| track.behind_since).unwrap_or_else(Utc::now);
            let batch = |version| Batch { version, keys: 0, since, logged: Instant::now() };
            let waiting = state.last_errand(&job.name).await?.map(batch).into_iter().collect();
            let record = state.record(&job.name).await?;
            let mut line = Line {
                job: job.clone(),
                waiting,
                outdated: Some((record.outdated, since)),
                room: 0,
            };
            line.note(&record);
            lines.push(line);
        }
        Ok(Self { engine, state, name, lines, must_stir: false })
    }

    /// Stores what was `touched` for each job, `since` some time and up to `position`.
    pub async fn hand_over(
        &mut self,
        touched: &mut [Touched],
        since: Time,
        position: &(impl Serialize + Sync),
    ) -> Result<()> {
        for (line, touched) in self.lines.iter_mut().zip(&mut *touched) {
            let new = touched.keys().map_or(0, |keys| keys.len());
            if new > 0 && !line.has_room(new) {
                line.note(&self.state.record(&line.job.name).await?);
                if !line.has_room(new) {
                    touched.note_whole();
                }
            }
        }
        let work = self.lines.iter().zip(&*touched).filter(|(_, touched)| !touched.is_empty());
        let work = Vec::from_iter(work.map(|(line, touched)| (&*line.job.name, touched)));
        let version = self.state.log_changes(&work, (&self.name, position), Utc::now()).await?;
        for (line, touched) in self.lines.iter_mut().zip(touched) {
            match std::mem::take(touched).keys().map(|keys| keys.len()) {
                Some(0) => {}
                Some(keys) => {
                    line.waiting.push_back(Batch { version, keys, since, logged: Instant::now() });
                    self.engine.tracked.update(&line.job, |track| track.touched += keys as u64);
                }
                None => self.must_stir |= line.outdate(version, since),
            }
        }
        Ok(())
    }

    /// Looks at what the jobs have done since, and keeps their tracks up to date.
    pub async fn settle(&mut self) -> Result<()> {
        for line in &mut self.lines {
            if line.behind_since().is_some() {
                line.note(&self.state.record(&line.job.name).await?);
            }
            if let (Some(first), Some(last)) = (line.waiting.front(), line.waiting.back())
                && first.logged.elapsed() > LONGEST_WAIT
            {
                self.state.give_up_errands(Some(&line.job.name), last.version).await?;
                self.must_stir |= line.outdate(last.version, first.since);
                line.waiting.clear();
            }
            self.engine.tracked.update(&line.job, |track| {
                track.behind_since =
                    line.behind_since().or(track.behind_since.filter(|_| track.error.is_some()));
            });
        }
        if std::mem::take(&mut self.must_stir) {
            self.state.stir();
        }
        Ok(())
    }

    /// Whether every key up to `version` is committed, or has a full run on record.
    pub fn has_served(&self, version: i64) -> bool {
        self.lines
            .iter()
            .all(|line| line.waiting.front().is_none_or(|first| first.version > version))
    }

    /// The version of the last keys that are still waiting, or 0.
    pub fn last_waiting(&self) -> i64 {
        self.lines.iter().filter_map(|line| Some(line.waiting.back()?.version)).max().unwrap_or(0)
    }

    pub fn is_idle(&self) -> bool {
        self.lines.iter().all(|line| line.behind_since().is_none())
    }
}

impl Line {
    fn note(&mut self, record: &JobRecord) {
        self.waiting.retain(|batch| batch.version > record.reread);
        self.outdated.take_if(|(version, _)| *version <= record.reloaded);
        let size =
            record.history.settled.as_ref().map_or(0, |last| last.members.unwrap_or(last.keys));
        self.room = (size as usize / 4).clamp(Selector::LIMIT, Touched::MOST_KEYS);
    }

    fn has_room(&self, keys: usize) -> bool {
        keys + self.waiting.iter().map(|batch| batch.keys).sum::<usize>() <= self.room
    }

    /// Returns whether no full run was wanted yet.
    fn outdate(&mut self, version: i64, since: Time) -> bool {
        let is_first = self.outdated.is_none();
        // The first is remembered until it is served, or a busy job would never seem to catch up.
        self.outdated.get_or_insert((version, since));
        is_first
    }

    fn behind_since(&self) -> Option<Time> {
        let waiting = self.waiting.front().map(|batch| batch.since);
        waiting.into_iter().chain(self.outdated.map(|(_, since)| since)).min()
    }
}
