//! Applying logged purges to caches, and announcing them. It is safe to repeat.

use std::sync::atomic::AtomicU64;
use std::time::Duration;

use chrono::Utc;
use futures_util::future::join_all;

use super::replace::{Patience, Replaced};
use super::strike::Tally;
use super::{Purger, Receipt};
use crate::cache::Stroke;
use crate::model::{Error, Job, Notice, Purge, Reach, Reason, Result, Scope, Selector};
use crate::state::{Applied, Logged};

/// Purges by key take turns, so a frozen cache must not keep one for long. It is then pending.
const KEYS_TIMEOUT: Duration = Duration::from_secs(3);

impl Purger {
    /// Applies `purges` to `caches`. They are either one purge, or all deletions by key.
    pub(super) async fn apply(
        &self,
        purges: &[Logged],
        caches: &[String],
        patience: Patience,
    ) -> Result<Vec<Receipt>> {
        let tallies: Vec<_> =
            purges.iter().map(|logged| Tally::new(self.prefix_of(&logged.purge))).collect();
        let outcomes =
            join_all(caches.iter().map(|cache| self.apply_to(cache, purges, &tallies, patience)))
                .await;
        let is_done = |cache: &String| match caches.iter().position(|tried| tried == cache) {
            Some(tried) => outcomes[tried].is_ok(),
            None => !self.engine.catalog.is_purged_at(cache),
        };
        let error = outcomes
            .iter()
            .find_map(|outcome| outcome.as_ref().err())
            .map(|error| error.message.clone());
        let mut receipts: Vec<_> = purges
            .iter()
            .zip(&tallies)
            .map(|(logged, tally)| Receipt {
                version: Some(logged.version),
                pending: logged.pending.iter().filter(|cache| !is_done(cache)).cloned().collect(),
                error: error.clone(),
                ..tally.receipt(&logged.purge, &self.engine)
            })
            .collect();
        // Some primaries of a Cluster may have had it, and their keys' readers must hear of that.
        let any_removed = receipts.iter().any(|receipt| receipt.removed > 0);
        if !caches.is_empty() && outcomes.iter().all(Result::is_err) && !any_removed {
            return Ok(receipts);
        }

        let applied =
            purges.iter().zip(&tallies).zip(&receipts).map(|((logged, tally), receipt)| Applied {
                version: logged.version,
                pending: receipt.pending.clone(),
                notice: self.notice(&logged.purge, tally),
            });
        let versions = self.state.note_applied(applied.collect(), Utc::now()).await?;
        for ((receipt, version), logged) in receipts.iter_mut().zip(versions).zip(purges) {
            receipt.version = Some(version);
            if let Selector::Job(name) = &logged.purge.selector
                && receipt.pending.is_empty()
            {
                self.forget_if_orphaned(name).await?;
            }
        }
        Ok(receipts)
    }

    async fn apply_to(
        &self,
        cache: &str,
        purges: &[Logged],
        tallies: &[Tally],
        patience: Patience,
    ) -> Result<()> {
        let ([only], [tally]) = (purges, tallies) else {
            return self.delete_by_key(cache, purges, tallies, &Replaced::default()).await;
        };
        let replaced = self.replaced(only, cache, patience).await?;
        match only.purge.selector {
            Selector::Keys(_) => self.delete_by_key(cache, purges, tallies, &replaced).await?,
            _ => self.strike(Stroke::Delete, &only.purge, cache, &replaced, tally).await?,
        }
        if replaced.cut_short { self.log_as_deleted(&only.purge).await } else { Ok(()) }
    }

    async fn delete_by_key(
        &self,
        cache: &str,
        purges: &[Logged],
        tallies: &[Tally],
        replaced: &Replaced,
    ) -> Result<()> {
        let (mut keys, mut owners) = (Vec::new(), Vec::new());
        for (logged, tally) in purges.iter().zip(tallies) {
            let named = logged.purge.selector.words().iter().map(String::as_bytes);
            for key in named.filter(|key| !replaced.contains(key)) {
                keys.push((logged.version, key));
                owners.push(&tally.existing);
            }
        }
        let twins = self.engine.catalog.twins(cache);
        let twins = twins.iter().flat_map(|twin| {
            keys.iter().filter_map(|(version, key)| Some((*version, twin.of(key)?)))
        });
        let (twins, uncounted) = (Vec::from_iter(twins), AtomicU64::new(0));
        keys.extend(twins.iter().map(|(version, twin)| (*version, &twin[..])));
        owners.resize(keys.len(), &uncounted);
        let deleting = tokio::time::timeout(
            KEYS_TIMEOUT,
            self.engine.caches[cache].purge_keys(&keys, &owners),
        );
        deleting
            .await
            .map_err(|_| Error::passing(format!("cache `{cache}`: no answer within 3s")))?
    }

    /// What a purge's keys are expected to start with.
    fn prefix_of<'a>(&'a self, purge: &'a Purge) -> &'a str {
        let owners = purge.taken.keys().filter_map(|name| self.engine.catalog.job(name));
        let owner = owners.min_by_key(|job| !job.has_cache());
        purge.template.as_ref().or(owner.map(|job| &job.key)).map_or("", |key| key.prefix())
    }

    fn notice(&self, purge: &Purge, tally: &Tally) -> Notice {
        let mut changed = tally.changed.lock();
        let scope = match &purge.selector {
            Selector::Keys(keys) => Scope::Keys(keys.clone()),
            Selector::Prefix(prefix) if !self.takes_stored_pages(purge) => {
                Scope::Prefix(prefix.clone())
            }
            // An application may hold a copy of a key that the cache had lost.
            Selector::Job(_) => Scope::Prefix(changed.prefix().to_owned()),
            Selector::Urls(urls) if purge.taken.is_empty() => Scope::Keys(urls.clone()),
            Selector::Prefix(_) | Selector::Tags(_) | Selector::Urls(_) => {
                let taken = purge.taken.values().filter_map(|reach| {
                    if let Reach::Keys(keys) = reach { Some(keys) } else { None }
                });
                taken.flatten().for_each(|key| changed.note(key.as_bytes()));
                changed.scope()
            }
        };
        let mut owners = self.engine.catalog.jobs.iter().filter(|job| purge.reach(job).is_some());
        let job = match (&purge.selector, owners.next()) {
            (Selector::Job(name), _) => Some(Job::family_of(name).to_owned()),
            (_, Some(first)) if owners.all(|other| other.family == first.family) => {
                Some(first.family.clone())
            }
            _ => None,
        };
        Notice { reason: Reason::Purge, job, scope }
    }

    async fn forget_if_orphaned(&self, job: &str) -> Result<()> {
        if self.engine.catalog.job(job).is_some() {
            return Ok(());
        }
        let history = self.state.record(job).await?.history;
        if let Some(place) = history.place
            && let Some(cache) =
                self.engine.caches.get(&place.cache).and_then(|cache| cache.redis())
        {
            cache.remove_fence(job).await?;
            if history.settled.is_some_and(|settled| settled.members.is_some()) {
                cache.remove_journal(place.key.prefix()).await?;
            }
        }
        _ = std::fs::remove_dir_all(self.engine.catalog.copies_folder(job));
        self.state.forget_job(job).await
    }
}
