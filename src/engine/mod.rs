//! What a run does. Start at [`refresh`], which is the whole of it on one screen.

mod batches;
mod groups;
mod index;
mod ledger;
mod plan;
mod prune;
mod refresh;
mod run;
mod verify;

use std::collections::HashMap;
use std::sync::Arc;

pub use plan::{Action, Difference, Need, Plan};
pub use run::Request;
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
