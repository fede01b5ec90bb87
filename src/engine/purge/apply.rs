//! Applying logged purges to caches, and announcing them. It is safe to repeat.

use std::sync::atomic::Ordering;

use chrono::Utc;
use futures_util::future::join_all;

use super::replace::Replaced;
use super::strike::Tally;
use super::{Purger, Receipt, lock};
use crate::cache::Stroke;
use crate::model::{Mode, Notice, Purge, Reach, Reason, Result, Scope, Selector};
use crate::state::{Applied, Logged};

impl Purger {
    /// Applies `purges` to `caches`. They are either one purge, or all deletions by key.
    pub(super) async fn apply(&self, purges: &[Logged], caches: &[String]) -> Result<Vec<Receipt>> {
        let tallies: Vec<_> =
            purges.iter().map(|logged| Tally::new(self.prefix_of(&logged.purge))).collect();
        let outcomes =
            join_all(caches.iter().map(|cache| self.apply_to(cache, purges, &tallies))).await;
        let is_done = |cache: &String| match caches.iter().position(|tried| tried == cache) {
            Some(tried) => outcomes[tried].is_ok(),
            None => !self.engine.caches.contains_key(cache),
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
                ..tally.receipt(&logged.purge)
            })
            .collect();
        if !caches.is_empty() && outcomes.iter().all(Result::is_err) {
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

    async fn apply_to(&self, cache: &str, purges: &[Logged], tallies: &[Tally]) -> Result<()> {
        let replaced = match purges {
            [only] => self.replaced(only, cache).await?,
            _ => Replaced::default(),
        };
        let (mut keys, mut owners) = (Vec::new(), Vec::new());
        for (logged, tally) in purges.iter().zip(tallies) {
            let Selector::Keys(named) = &logged.purge.selector else {
                return self.strike(Stroke::Delete, &logged.purge, cache, &replaced, tally).await;
            };
            for key in named.iter().map(String::as_bytes).filter(|key| !replaced.contains(key)) {
                keys.push((logged.version, key));
                owners.push(tally);
            }
        }
        for (existed, tally) in
            self.engine.caches[cache].purge_keys(&keys).await?.into_iter().zip(owners)
        {
            tally.existing.fetch_add(existed.into(), Ordering::Relaxed);
        }
        Ok(())
    }

    /// What a purge's keys are expected to start with.
    fn prefix_of<'a>(&'a self, purge: &'a Purge) -> &'a str {
        let owner = purge.taken.keys().find_map(|name| self.engine.catalog.job(name));
        purge.template.as_ref().or(owner.map(|job| &job.key)).map_or("", |key| key.prefix())
    }

    fn notice(&self, purge: &Purge, tally: &Tally) -> Notice {
        let mut changed = lock(&tally.changed);
        let scope = match &purge.selector {
            Selector::Keys(keys) => Scope::Keys(keys.clone()),
            Selector::Prefix(prefix) => Scope::Prefix(prefix.clone()),
            // An application may hold a copy of a key that the cache had lost.
            Selector::Job(_) => Scope::Prefix(changed.prefix().to_owned()),
            Selector::Tags(_) => {
                let taken = purge.taken.values().filter_map(|reach| {
                    if let Reach::Keys(keys) = reach { Some(keys) } else { None }
                });
                taken.flatten().for_each(|key| changed.note(key.as_bytes()));
                changed.scope()
            }
        };
        let mut owners = self.engine.catalog.jobs.iter().filter(|job| purge.reach(job).is_some());
        let job = match (&purge.selector, owners.next(), owners.next()) {
            (Selector::Job(name), ..) => Some(name.clone()),
            (_, Some(only), None) => Some(only.name.clone()),
            _ => None,
        };
        Notice { reason: Reason::Purge, job, scope }
    }

    async fn forget_if_orphaned(&self, job: &str) -> Result<()> {
        if self.engine.catalog.job(job).is_some() {
            return Ok(());
        }
        if let Some(cache) =
            self.place(job).await?.and_then(|place| self.engine.caches.get(&place.cache))
        {
            cache.remove_fence(job).await?;
        }
        self.state.forget_job(job).await
    }
}

/// Whether `purge` can share a batch with others.
pub(super) fn is_batchable(purge: &Purge) -> bool {
    purge.mode == Mode::Delete && matches!(purge.selector, Selector::Keys(_))
}
