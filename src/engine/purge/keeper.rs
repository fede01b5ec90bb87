//! Seeing to it that no answered purge is lost (promise 4).
//!
//! A purge that is logged and not applied, after a crash or an outage, is applied when its cache
//! answers. A primary that restarts or fails over may come back with older data, and with it an
//! older mark. Every purge above that mark is then made again, as a new purge.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::convert::Infallible;
use std::time::Duration;

use chrono::Utc;
use futures_util::future::{join, join_all};

use super::replace::Patience;
use super::{BATCH, Purger, is_batchable, lock};
use crate::cache::NodeId;
use crate::engine::Tail;
use crate::model::{Actor, Error, Mode, Purge, Reach, Result, Role, Selector};
use crate::state::Logged;

const PERIOD: Duration = Duration::from_millis(250);
/// How long a cache that is away may hold up a start or a stop.
const SETTLE: Duration = Duration::from_secs(2);

/// What the keeper of one cache has learned.
#[derive(Clone, Default)]
pub(super) struct Watch {
    answers: Option<bool>,
    /// The mark that it left on each primary.
    marks: HashMap<NodeId, i64>,
}

impl Purger {
    pub async fn keep(&self) -> Infallible {
        // A long scan for a pending purge must not hide a restart.
        let caches = self.engine.catalog.caches.keys();
        join_all(Vec::from_iter(
            caches.map(|cache| join(self.watch_marks(cache), self.watch_pending(cache))),
        ))
        .await;
        std::future::pending().await
    }

    /// Looks at the marks once. Before the first purge, that keeps new purges from passing for
    /// lost ones; after the last, it leaves the next daemon nothing to make again.
    pub async fn settle_marks(&self) {
        let hopeful =
            self.engine.catalog.caches.keys().filter(|cache| self.answers(cache) != Some(false));
        let looks = join_all(hopeful.map(|cache| self.check_marks(cache)).collect::<Vec<_>>());
        _ = tokio::time::timeout(SETTLE, looks).await;
    }

    /// Whether every cache answered when it was last looked at.
    pub fn caches_answer(&self) -> bool {
        self.engine.caches.keys().all(|cache| self.answers(cache) == Some(true))
    }

    fn answers(&self, cache: &str) -> Option<bool> {
        lock(&self.watches).get(cache)?.answers
    }

    async fn watch_pending(&self, cache: &str) {
        // A purge that is newer than the last look is likely still in the hands of whoever logged it.
        let (mut last_look, mut was_fine) = (None, true);
        loop {
            if self.answers(cache) == Some(true) {
                let looking = async {
                    let latest = self.state.position().await?.latest;
                    self.apply_pending(cache, last_look.replace(latest).unwrap_or(latest)).await
                };
                let outcome = looking.await;
                if let (true, Err(error)) =
                    (std::mem::replace(&mut was_fine, outcome.is_ok()), outcome)
                {
                    tracing::warn!(%error, "cannot apply a pending purge");
                }
            }
            tokio::time::sleep(PERIOD).await;
        }
    }

    async fn watch_marks(&self, cache: &str) {
        loop {
            let outcome = self.check_marks(cache).await;
            let answered = lock(&self.watches)
                .entry(cache.to_owned())
                .or_default()
                .answers
                .replace(outcome.is_ok());
            match (answered, outcome) {
                (Some(true) | None, Err(error)) => tracing::warn!(%error, "purges will wait"),
                (Some(false), Ok(())) => tracing::info!(cache, "the cache answers again"),
                _ => {}
            }
            tokio::time::sleep(PERIOD).await;
        }
    }

    async fn check_marks(&self, name: &str) -> Result<()> {
        let (cache, applied) = (&self.engine.caches[name], self.state.applied_up_to(name).await?);
        let marks = cache.marks().await?;
        let left = lock(&self.watches).get(name).cloned().unwrap_or_default().marks;
        // Over a connection that has lasted, data can only have gone back if the mark has.
        let doubtful = marks
            .iter()
            .filter(|mark| left.get(&mark.node).is_none_or(|left| mark.version < *left));
        if let Some(lowest) = doubtful.map(|mark| mark.version).min() {
            self.make_again(name, lowest).await?;
        }
        cache.move_marks(&marks, applied).await?;
        lock(&self.watches).entry(name.to_owned()).or_default().marks =
            marks.iter().map(|mark| (mark.node, applied)).collect();
        Ok(())
    }

    async fn apply_pending(&self, cache: &str, up_to: i64) -> Result<()> {
        let mut after = 0;
        loop {
            let mut page = self.state.pending_between(after, up_to).await?;
            let Some(last) = page.last() else { return Ok(()) };
            after = last.version;
            // A cache that has left the configuration has no keeper of its own.
            let is_mine = |name: &String| name == cache || !self.engine.caches.contains_key(name);
            page.retain(|logged| {
                logged.pending.iter().any(is_mine) && !lock(&self.in_hand).contains(&logged.version)
            });
            let together = |a: &Logged, b: &Logged| {
                [a, b].iter().all(|one| is_batchable(one.purge.mode, &one.purge.selector))
            };
            let batches: Vec<_> =
                page.chunk_by(together).flat_map(|run| run.chunks(BATCH)).collect();
            for batch in batches {
                let receipts = self.apply(batch, &[cache.to_owned()], Patience::None).await?;
                if let Some(error) = receipts.into_iter().find_map(|receipt| receipt.error) {
                    return Err(Error::passing(error));
                }
            }
        }
    }

    /// Logs, for `cache` alone, as few purges as cover all that it has had above `mark`.
    async fn make_again(&self, cache: &str, mark: i64) -> Result<()> {
        let (mut keys, mut tags, mut others) = (BTreeSet::new(), BTreeSet::new(), BTreeMap::new());
        let mut coming = BTreeSet::new();
        for logged in Tail::after(mark, Vec::new()).advance(&self.state).await?.logged {
            if logged.pending.iter().any(|name| name == cache)
                && !lock(&self.in_hand).contains(&logged.version)
            {
                coming.insert(logged.purge.selector.clone());
                continue;
            }
            let Purge { selector, template, taken, .. } = logged.purge.clone();
            match selector {
                Selector::Keys(named) => keys.extend(named),
                Selector::Tags(named) => {
                    tags.extend(named);
                    // They may have lost the tag since.
                    for reach in taken.into_values() {
                        keys.extend(if let Reach::Keys(named) = reach {
                            named
                        } else {
                            Vec::new()
                        });
                    }
                }
                selector => _ = others.insert(selector, template),
            }
        }
        for (words, selector) in [(keys, Selector::Keys as fn(_) -> _), (tags, Selector::Tags)] {
            others.extend(
                Vec::from_iter(words)
                    .chunks(Selector::LIMIT)
                    .map(|some| (selector(some.to_vec()), None)),
            );
        }
        // A cache that answers reads and refuses writes must not make the log grow at each look.
        others.retain(|selector, _| !coming.contains(selector));
        if others.is_empty() {
            return Ok(());
        }
        tracing::warn!(
            cache,
            purges = others.len(),
            "the cache may have gone back to older data; purging again"
        );
        for (selector, template) in others {
            let actor = Actor { at: Utc::now(), role: Role::Recovery, address: None };
            let purge =
                Purge { selector, mode: Mode::Delete, actor, template, taken: BTreeMap::new() };
            self.execute(vec![self.with_reach(purge).await?], vec![cache.to_owned()]).await?;
        }
        Ok(())
    }
}
