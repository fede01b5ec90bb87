//! What runs and purges do. Start at `refresh`, which is the whole of a run, and at `purge`.

mod batches;
mod explain;
mod groups;
mod guard;
mod index;
mod ledger;
mod plan;
mod prune;
mod purge;
mod refresh;
mod relay;
mod reread;
mod run;
mod session;
mod tail;
mod verify;
mod writer;

use std::collections::HashMap;
use std::sync::Arc;

pub use explain::{Comparison, Explanation, PurgeRecord};
pub use plan::{Action, Difference, Need, Plan};
pub use purge::{Order, Purger, Receipt};
pub use relay::{Feed, Relay};
pub use run::Request;
pub use tail::Tail;
pub use verify::Verdict;

use crate::cache::Cache;
use crate::config::Catalog;
use crate::source::Source;

/// A catalog, with a handle on each of its sources and caches. Nothing connects until it is used.
pub struct Engine {
    catalog: Catalog,
    sources: HashMap<String, Source>,
    caches: HashMap<String, Cache>,
}

impl Engine {
    pub fn new(catalog: Catalog) -> Arc<Self> {
        let sources =
            catalog.sources.iter().map(|(name, source)| (name.clone(), Source::new(name, source)));
        let caches = catalog
            .caches
            .iter()
            .map(|(name, cache)| (name.clone(), Cache::new(name, cache, &catalog.namespace)));
        Arc::new(Self { sources: sources.collect(), caches: caches.collect(), catalog })
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }
}
