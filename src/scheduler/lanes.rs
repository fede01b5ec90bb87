//! How many runs may be under way, so that a slow source keeps no other waiting.

use std::collections::{HashMap, HashSet};

use crate::config::Catalog;
use crate::model::Job;

pub struct Lanes<'a> {
    catalog: &'a Catalog,
    /// How many runs each source has, if it has any.
    busy: HashMap<String, usize>,
    /// The jobs that are running. The copies of one share a query, and so a lane.
    running: HashSet<String>,
    /// No other job can start. With thousands waiting, that is all that most need to hear.
    is_full: bool,
}

impl<'a> Lanes<'a> {
    pub fn new<'j>(catalog: &'a Catalog, running: impl Iterator<Item = &'j Job>) -> Self {
        let mut lanes =
            Self { catalog, busy: HashMap::new(), running: HashSet::new(), is_full: false };
        running.for_each(|job| lanes.count(job));
        lanes
    }

    /// Counts `job` as running, if there is room for it. No run starts only to wait for a permit,
    /// and the last lane is kept for a source that has none.
    pub fn admit(&mut self, job: &Job) -> bool {
        let fits = job.copies > 1 && self.running.contains(&job.family)
            || !self.is_full && self.has_room_for(&job.source);
        if fits {
            self.count(job);
        }
        fits
    }

    fn has_room_for(&self, source: &str) -> bool {
        let busy = self.busy.get(source).copied().unwrap_or(0);
        let kept = usize::from(busy > 0 && self.busy.len() < self.catalog.sources.len());
        let permits = self.catalog.sources.get(source).map_or(0, |it| it.limits.max_concurrent);
        busy < permits && self.running.len() + kept < self.catalog.max_concurrent_runs
    }

    fn count(&mut self, job: &Job) {
        if self.running.insert(job.family.clone()) {
            *self.busy.entry(job.source.clone()).or_default() += 1;
            self.is_full = !self.catalog.sources.keys().any(|source| self.has_room_for(source));
        }
    }
}
