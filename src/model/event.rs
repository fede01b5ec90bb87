//! Invalidation events: what an application's local copy has to drop (promise 5).

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Event {
    pub version: i64,
    /// The version of the event before, or 0. If a reader has not seen it, it has missed one.
    pub previous: i64,
    #[serde(flatten)]
    pub notice: Notice,
}

/// An event that has no version yet.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Notice {
    pub reason: Reason,
    /// The job that the keys belong to, if there is exactly one.
    pub job: Option<String>,
    #[serde(flatten)]
    pub scope: Scope,
}

impl Notice {
    /// For a reader whose copy may be stale in ways that nobody knows any more.
    pub fn everything() -> Self {
        Self { reason: Reason::Purge, job: None, scope: Scope::Prefix(String::new()) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Purge,
    Refresh,
    /// Rows changed.
    Change,
    /// A filter was rebuilt.
    Bloom,
}

impl std::fmt::Display for Reason {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    Keys(Vec<String>),
    /// Every key that starts with it. An empty one means all.
    Prefix(String),
}

/// Gathers changed keys for an event, and falls back to a prefix when they are very many.
#[derive(Debug)]
pub struct Changed {
    /// `None` once they no longer fit.
    keys: Option<BTreeSet<String>>,
    bytes: usize,
    /// What all of them start with.
    prefix: String,
}

impl Changed {
    const MAX_KEYS: usize = 1000;
    const MAX_BYTES: usize = 48 * 1024;

    /// `prefix` is what the keys are expected to start with. It shortens if one does not.
    pub fn under(prefix: &str) -> Self {
        Self { keys: Some(BTreeSet::new()), bytes: 0, prefix: prefix.to_owned() }
    }

    pub fn all_under(prefix: &str) -> Self {
        Self { keys: None, ..Self::under(prefix) }
    }

    pub fn note(&mut self, key: &[u8]) {
        while !key.starts_with(self.prefix.as_bytes()) {
            self.prefix.pop();
        }
        let Some(keys) = &mut self.keys else { return };
        self.bytes += key.len();
        match str::from_utf8(key) {
            Ok(key) if keys.len() < Self::MAX_KEYS && self.bytes <= Self::MAX_BYTES => {
                keys.insert(key.to_owned());
            }
            _ => self.keys = None,
        }
    }

    /// What every key so far starts with.
    pub fn prefix(&self) -> &str {
        &self.prefix
    }

    pub fn is_empty(&self) -> bool {
        self.keys.as_ref().is_some_and(BTreeSet::is_empty)
    }

    pub fn scope(&self) -> Scope {
        match &self.keys {
            Some(keys) => Scope::Keys(keys.iter().cloned().collect()),
            None => Scope::Prefix(self.prefix.clone()),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, ..crate::seeded() })]

        #[test]
        fn the_scope_covers_every_changed_key(
            many in 0..1500_u32,
            odd in vec(prop_oneof!["é[aè]{0,3}".prop_map(String::into_bytes), vec(any::<u8>(), 0..3)], 0..3),
        ) {
            let keys: Vec<_> = (0..many).map(|n| format!("éa:{n}").into_bytes()).chain(odd).collect();
            let mut changed = Changed::under("éa:");
            keys.iter().for_each(|key| changed.note(key));
            let covered = match changed.scope() {
                Scope::Keys(named) => keys.iter().all(|key| named.iter().any(|name| name.as_bytes() == key)),
                Scope::Prefix(prefix) => keys.iter().all(|key| key.starts_with(prefix.as_bytes())),
            };
            prop_assert!(covered);
        }
    }
}
