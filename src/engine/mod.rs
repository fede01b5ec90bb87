//! What runs and purges do. Start at `refresh`, which is the whole of a run, and at `purge`.

mod batches;
mod changes;
mod eviction;
mod expiries;
mod explain;
mod extend;
mod filter;
mod groups;
mod guard;
mod index;
mod ledger;
mod lookup;
mod pages;
mod plan;
mod prune;
mod purge;
mod refresh;
mod relay;
mod reread;
mod run;
mod scratch;
mod session;
mod tail;
mod verify;
mod visit;
mod watch;
mod writer;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

pub use changes::Track;
pub use expiries::Expiries;
pub use explain::{Comparison, Explanation, PurgeRecord};
pub use filter::Download;
pub use lookup::{Answer, Lookups};
pub use plan::{Action, Difference, Need, Plan};
pub use purge::{Order, Purger, Receipt};
pub use relay::{Feed, Relay};
pub use run::Request;
pub use tail::Tail;
pub use verify::Verdict;
pub use watch::{Standing, Watch};

use crate::cache::Cache;
use crate::config::Catalog;
use crate::http::Web;
use crate::model::{Job, Pause, Time};
use crate::source::{Company, Source};
use crate::state::JobRecord;

/// A catalog, with a handle on each of its sources and caches. Nothing connects until it is used.
pub struct Engine {
    catalog: Catalog,
    sources: BTreeMap<String, Source>,
    caches: HashMap<String, Arc<Cache>>,
    watches: HashMap<String, Arc<Mutex<Watch>>>,
    tracked: changes::Tracked,
    web: Arc<Web>,
}

impl Engine {
    pub fn new(catalog: Catalog) -> Arc<Self> {
        Self::after(None, catalog)
    }

    /// The engine for a reload. It keeps the connections and budgets that are still called for.
    pub fn successor(&self, catalog: Catalog) -> Arc<Self> {
        Self::after(Some(self), catalog)
    }

    fn after(old: Option<&Self>, catalog: Catalog) -> Arc<Self> {
        let (mut sources, mut caches, mut watches) =
            (BTreeMap::new(), HashMap::new(), HashMap::new());
        let web = old.map_or_else(Arc::default, |old| old.web.clone());
        Web::configure(&web, &catalog.hosts);
        for (name, config) in &catalog.sources {
            let before = old.and_then(|old| old.sources.get(name));
            sources.insert(name.clone(), Source::new(name, config, &web, before));
        }
        for (name, config) in &catalog.caches {
            let (cache, watch) =
                match old.filter(|old| old.catalog.caches.get(name) == Some(config)) {
                    Some(old) => (old.caches[name].clone(), old.watches[name].clone()),
                    None => (Cache::new(name, config, &catalog.namespace).into(), Arc::default()),
                };
            caches.insert(name.clone(), cache);
            watches.insert(name.clone(), watch);
        }
        let tracked = changes::Tracked::new(&catalog, old.map(|old| &old.tracked));
        Arc::new(Self { catalog, sources, caches, watches, tracked, web })
    }

    /// Call before the process ends.
    pub async fn close(&self) {
        futures_util::future::join_all(self.sources.values().map(Source::close)).await;
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    pub fn sources(&self) -> &BTreeMap<String, Source> {
        &self.sources
    }

    /// That of one of the catalog's jobs.
    pub fn source(&self, job: &Job) -> &Source {
        &self.sources[&job.source]
    }

    /// That of one of the catalog's jobs.
    fn cache(&self, job: &Job) -> &Cache {
        self.caches.get(&job.cache).map_or(&Cache::Absent, |cache| cache)
    }

    /// Whether the job, which has this `record`, or its source is paused now.
    fn is_paused(&self, job: &Job, record: &JobRecord) -> bool {
        record
            .pause
            .max(self.source(job).pause())
            .is_some_and(|pause| pause.holds_at(chrono::Utc::now()))
    }

    /// Whether one of the catalog's caches is known not to answer, or not in good time.
    fn is_slow(&self, cache: &str) -> bool {
        self.watch_on(cache).is_some_and(|watch| watch.standing.is_down() || watch.is_slow)
    }

    /// A proxy has none.
    fn watch_on(&self, cache: &str) -> Option<MutexGuard<'_, Watch>> {
        self.watches.get(cache).map(|watch| watch.lock())
    }

    /// Of the copies that `name` stands for, the first whose cache answers and is up to date, or
    /// else the nearest to that.
    pub fn readiest(&self, name: &str) -> Option<&Job> {
        let is_behind = |job: &Job| {
            self.watch_on(&job.cache).is_some_and(|watch| watch.lacks_purges || watch.lacks_writes)
        };
        let copies = self.catalog.jobs.iter().filter(|job| job.answers_to(name));
        copies.min_by_key(|job| (self.is_slow(&job.cache), is_behind(job))).map(|job| &**job)
    }

    /// Notes the caches where jobs have yet to make up for something, and that the others are whole.
    pub fn set_lacking(&self, caches: &[&str]) {
        self.watches
            .iter()
            .for_each(|(name, watch)| watch.lock().lacks_writes = caches.contains(&&**name));
    }

    /// Those of `caches` that are worth waiting for, and the others. If none answers, all are tried.
    fn by_readiness(&self, caches: impl IntoIterator<Item = String>) -> [Vec<String>; 2] {
        let (slow, ready): (Vec<_>, Vec<_>) =
            caches.into_iter().partition(|cache| self.is_slow(cache));
        if ready.is_empty() { [slow, ready] } else { [ready, slow] }
    }

    /// The copies of `job` that may run along with it.
    fn company(&self, job: &Job) -> Company {
        let is_there = |copy: &&Arc<Job>| copy.name == job.name || !self.is_slow(&copy.cache);
        let copies = if job.copies > 1 {
            self.catalog.copies(&job.family).filter(is_there).count()
        } else {
            1
        };
        Company { job: job.family.clone(), copies }
    }

    /// Tells each source of its pause.
    pub fn set_pauses(&self, pauses: &HashMap<String, Pause>) {
        self.sources.iter().for_each(|(name, source)| source.set_pause(pauses.get(name).copied()));
    }

    /// What is known of one of the catalog's caches.
    pub fn watched(&self, cache: &str) -> Watch {
        self.watch_on(cache).map(|watch| watch.clone()).unwrap_or_default()
    }

    pub fn standing(&self, cache: &str) -> Standing {
        self.watch_on(cache).map_or(Standing::Unknown, |watch| watch.standing)
    }

    /// Each source's and cache's pause and last recovery, for telling whether any has changed.
    pub fn surroundings(&self) -> Vec<(Option<Pause>, Option<Time>)> {
        let sources =
            self.sources.values().map(|source| (source.pause(), source.breaker().recovered));
        sources.chain(self.watches.values().map(|watch| (None, watch.lock().recovered))).collect()
    }

    /// When the job's source or cache last came back.
    pub fn recovered(&self, job: &Job) -> Option<Time> {
        self.source(job)
            .breaker()
            .recovered
            .max(self.watch_on(&job.cache).and_then(|watch| watch.recovered))
    }
}
