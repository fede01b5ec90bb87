//! Seeing to it that no answered purge is lost (promise 4).
//!
//! A purge that is logged and not applied, after a crash or an outage, is applied when its cache
//! answers. A primary that restarts or fails over may come back with older data, and with it an
//! older mark. Every purge above that mark is then made again, as a new purge.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use chrono::{TimeDelta, Utc};

use super::replace::Patience;
use super::{BATCH, Purger, is_batchable};
use crate::engine::watch::PERIOD;
use crate::engine::{Standing, Tail, Watch};
use crate::model::{Actor, Error, Mode, Purge, Reach, Result, Role, Selector};
use crate::state::Logged;

/// Longer than a `refresh` waits for a run.
const ANOTHERS: TimeDelta = TimeDelta::seconds(90);

impl Purger {
    /// Applies the purges that are pending for `cache`, whenever it answers.
    pub(in crate::engine) async fn keep(&self, cache: &str) {
        // A purge that is newer than the last look is likely still in the hands of whoever logged it.
        let (mut last_look, mut was_fine) = (None, true);
        let (mut news, mut is_clear) = (self.state.news(Duration::ZERO), false);
        loop {
            let Watch { standing, is_slow, lacks_purges, .. } = self.engine.watched(cache);
            if standing == Standing::Fine && (news.any() || !is_clear || lacks_purges) {
                let looking = async {
                    let latest = self.state.position().await?.latest;
                    self.apply_pending(cache, last_look.replace(latest).unwrap_or(latest)).await?;
                    let pending = self.state.pending().await?;
                    let mut watch = self.engine.watches[cache].lock();
                    watch.lacks_purges &=
                        is_slow || watch.is_slow || pending.at(cache).next().is_some();
                    Ok::<_, Error>(pending.is_empty())
                };
                let outcome = looking.await;
                is_clear = outcome == Ok(true);
                if let (true, Err(error)) =
                    (std::mem::replace(&mut was_fine, outcome.is_ok()), outcome)
                {
                    tracing::warn!("cannot apply a pending purge: {error}");
                }
            }
            tokio::time::sleep(PERIOD).await;
        }
    }

    /// Makes the purges again that the cache has gone back behind. All up to the version
    /// `applied` had been applied before this call.
    pub(in crate::engine) async fn check_marks(&self, name: &str, applied: i64) -> Result<()> {
        // Memcached loses data, and never goes back to older.
        let Some(cache) = self.engine.caches[name].redis() else { return Ok(()) };
        let marks = cache.marks().await?;
        let Watch { marks: mut left, was_wiped, .. } = self.engine.watched(name);
        let was_connected = !left.is_empty();
        left.retain(|_, _| !was_wiped);
        if marks.iter().any(|mark| !left.contains_key(&mark.node)) {
            self.engine.vet_filters(&self.state, name, was_connected || was_wiped).await?;
        }
        // Over a connection that has lasted, data can only have gone back if the mark has.
        let doubtful = marks
            .iter()
            .filter(|mark| left.get(&mark.node).is_none_or(|left| mark.version < *left));
        if let Some(lowest) = doubtful.map(|mark| mark.version).min() {
            self.make_again(name, lowest).await?;
        }
        cache.move_marks(&marks, applied).await?;
        let mut watch = self.engine.watches[name].lock();
        watch.was_wiped &= !was_wiped;
        watch.marks = marks.iter().map(|mark| (mark.node, applied)).collect();
        Ok(())
    }

    /// Whether a process is likely to be applying it now. Another daemon sees to its own.
    pub(super) fn is_in_hand(&self, logged: &Logged) -> bool {
        let is_recent = Utc::now() - logged.purge.actor.at < ANOTHERS;
        self.in_hand.lock().contains(&logged.version)
            || is_recent
                && logged.purge.daemon.is_some_and(|daemon| self.state.roster().has_other(daemon))
    }

    async fn apply_pending(&self, cache: &str, up_to: i64) -> Result<()> {
        let mut after = 0;
        loop {
            let mut page = self.state.pending_between(after, up_to).await?;
            let Some(last) = page.last() else { return Ok(()) };
            after = last.version;
            // A cache that has left the configuration has no keeper of its own.
            let is_mine = |name: &String| name == cache || !self.engine.catalog.is_purged_at(name);
            page.retain(|logged| logged.pending.iter().any(is_mine) && !self.is_in_hand(logged));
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
            if logged.pending.iter().any(|name| name == cache) && !self.is_in_hand(&logged) {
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
                // Proxies are no part of this.
                Selector::Job(_) if template.is_none() => {}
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
            let purge = Purge::new(selector, Mode::Delete, actor, template);
            self.execute(vec![self.with_reach(purge).await?], vec![cache.to_owned()]).await?;
        }
        Ok(())
    }
}
