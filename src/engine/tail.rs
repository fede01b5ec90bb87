//! Following the purge log.

use std::sync::Arc;

use crate::model::{Error, Job, Mode, Result};
use crate::state::{Loads, Logged, State};

/// A reader of the purge log, on behalf of some caches.
pub struct Tail {
    caches: Vec<String>,
    /// Every purge up to this version has been read.
    position: i64,
    /// Purges that were read, each with a cache where it is not yet ready.
    waiting: Vec<(Arc<Logged>, String)>,
    has_begun: bool,
    loads: Loads,
}

#[derive(Default)]
pub struct Step {
    /// Purges that are new in the log. Nothing read before one may be written to its keys.
    pub logged: Vec<Arc<Logged>>,
    /// Purges whose keys can now be read again for a cache: the deleting there is over, or the
    /// purge waits for the reading.
    pub ready: Vec<(Arc<Logged>, String)>,
}

impl Tail {
    pub fn after(version: i64, caches: Vec<String>) -> Self {
        Self {
            caches,
            position: version,
            waiting: Vec::new(),
            has_begun: false,
            loads: Loads::None,
        }
    }

    #[must_use]
    pub fn with(self, loads: Loads) -> Self {
        Self { loads, ..self }
    }

    pub fn position(&self) -> i64 {
        self.position
    }

    /// Lets the next step begin with whatever the log still has. That is not for a writer.
    pub fn forgive_gaps(&mut self) {
        self.has_begun = false;
    }

    /// The version up to which every purge that `matters` has been ready.
    pub fn ready_up_to(&self, matters: impl Fn(&Logged) -> bool) -> i64 {
        let first = self.waiting.iter().find(|(logged, _)| matters(logged));
        first.map_or(self.position, |(logged, _)| logged.version - 1)
    }

    /// The purges that are not ready, and were pending for a proxy.
    pub fn behind_a_proxy(&self) -> impl Iterator<Item = &Logged> {
        let waiting = self.waiting.iter().map(|(logged, _)| &**logged);
        waiting.filter(|logged| logged.pending.iter().any(|name| Job::is_proxy(name)))
    }

    /// Changes nothing if it fails or is dropped.
    pub async fn advance(&mut self, state: &State) -> Result<Step> {
        let log = state.position().await?;
        if self.has_begun && log.trimmed > self.position {
            return Err(Error::passing(
                "this process stalled for so long that it has missed purges",
            ));
        }
        let (mut step, mut after) = (Step::default(), self.position);
        while after < log.latest {
            let page = state.purges_between(after, log.latest, &self.loads).await?;
            after = page
                .last()
                .filter(|_| page.len() == State::PURGE_PAGE)
                .map_or(log.latest, |last| last.version);
            step.logged.extend(page.into_iter().map(Arc::new));
        }
        if !self.waiting.is_empty() {
            let pending = state.pending().await?;
            let has_got_ready = |(logged, cache): &mut (Arc<Logged>, String)| {
                is_ready(logged, pending.of(logged.version), cache)
            };
            step.ready.extend(self.waiting.extract_if(.., has_got_ready));
        }
        for logged in &step.logged {
            for cache in &self.caches {
                if is_ready(logged, &logged.pending, cache) {
                    &mut step.ready
                } else {
                    &mut self.waiting
                }
                .push((logged.clone(), cache.clone()));
            }
        }
        (self.position, self.has_begun) = (self.position.max(log.latest), true);
        Ok(step)
    }
}

/// While a proxy is `pending`, a page that is read again may be the old one.
fn is_ready(logged: &Logged, pending: &[String], cache: &String) -> bool {
    !pending.iter().any(|name| Job::is_proxy(name))
        && (logged.purge.mode == Mode::Refresh || !pending.contains(cache))
}
