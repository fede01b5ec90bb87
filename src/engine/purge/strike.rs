//! Finding a purge's keys in one cache, to delete them or, in a dry run, to count them.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::TryStreamExt;
use parking_lot::Mutex;

use super::replace::Replaced;
use super::resolve::{has_any_of, key_of};
use super::{Order, Purger, Receipt};
use crate::cache::{Cache, Stroke};
use crate::engine::Engine;
use crate::engine::index::Index;
use crate::model::{Changed, Purge, Reach, Result, Selector, Twin};
use crate::state::Book;

/// Chunks of a ledger that are being deleted at once.
const LANES: usize = 3;
const TAGS_NOTE: &str =
    "a tag purge covers the keys that preheat wrote with that tag, and no others";
const MEMCACHED_NOTE: &str =
    "in Memcached, this covers the keys that preheat wrote from rows, and their backups";
/// How many keys a dry run names.
const SAMPLE: usize = 20;

/// What one purge has met so far, over all caches.
pub(super) struct Tally {
    pub existing: AtomicU64,
    /// The keys that it named.
    pub changed: Mutex<Changed>,
    sample: Mutex<Vec<Vec<u8>>>,
}

impl Tally {
    pub fn new(prefix: &str) -> Self {
        Self {
            existing: 0.into(),
            changed: Changed::under(prefix).into(),
            sample: Mutex::default(),
        }
    }

    fn note(&self, key: &[u8]) {
        self.changed.lock().note(key);
        let mut sample = self.sample.lock();
        if sample.len() < SAMPLE {
            sample.push(key.into());
        }
    }

    pub fn note_existing(&self, key: &[u8]) {
        self.note(key);
        self.existing.fetch_add(1, Ordering::Relaxed);
    }

    pub fn receipt(&self, purge: &Purge, engine: &Engine) -> Receipt {
        let note = match &purge.selector {
            Selector::Prefix(_) | Selector::Job(_)
                if engine.caches.values().any(|cache| cache.redis().is_none()) =>
            {
                Some(MEMCACHED_NOTE.into())
            }
            Selector::Tags(_) => Some(TAGS_NOTE.into()),
            Selector::Keys(keys) if keys.is_empty() => {
                Some("preheat's own keys are never purged".into())
            }
            _ => None,
        };
        Receipt { removed: self.existing.load(Ordering::Relaxed), note, ..Receipt::default() }
    }
}

type Filter<'a> = &'a (dyn Fn(&[u8]) -> bool + Sync);

/// One purge at one cache.
struct Strike<'a> {
    purger: &'a Purger,
    stroke: Stroke,
    purge: &'a Purge,
    name: &'a str,
    cache: &'a Cache,
    /// Has the last word on each key that the selector names.
    takes: Filter<'a>,
    existing: &'a AtomicU64,
    /// They go with the keys, and are not counted.
    twins: Vec<&'a Twin>,
}

impl Purger {
    /// What the purge would delete. Nothing is logged.
    pub async fn dry_run(&self, order: Order) -> Result<Receipt> {
        let (purge, tally) = (self.resolve(order).await?, Tally::new(""));
        let [asked, away] = self.engine.by_readiness(self.caches_for(&purge));
        for cache in &asked {
            self.strike(Stroke::Count, &purge, cache, &Replaced::default(), &tally).await?;
        }
        let (named, mut sample) = (tally.sample.lock().clone(), BTreeSet::new());
        for cache in &asked {
            let there = self.engine.caches[cache]
                .exist(&Vec::from_iter(named.iter().map(Vec::as_slice)))
                .await?;
            sample.extend(
                named.iter().zip(there).filter(|(_, there)| *there).map(|(key, _)| key.clone()),
            );
        }
        tally.sample.lock().clear();
        self.count_urls(&purge, &tally).await?;
        sample.extend(tally.sample.lock().drain(..));
        let (receipt, caveat) = (tally.receipt(&purge, &self.engine), self.caveat(&purge).await?);
        let paused = self.paused_owner(&purge).await?.map(|job| {
            format!(
                "`{job}` or its source is paused, so its keys would stay deleted until that ends"
            )
        });
        let uncounted =
            away.iter().map(|cache| format!("cache `{cache}` does not answer, and is not counted"));
        let note = uncounted
            .chain(receipt.note)
            .chain(caveat)
            .chain(paused)
            .reduce(|all, next| format!("{all}; {next}"));
        let sample = sample.iter().map(|key| String::from_utf8_lossy(key).into());
        Ok(Receipt { sample: Some(sample.collect()), note, ..receipt })
    }

    async fn paused_owner(&self, purge: &Purge) -> Result<Option<&str>> {
        for job in Vec::from_iter(
            self.engine.catalog.first_copies().filter(|job| purge.reach(job).is_some()),
        ) {
            if self.engine.is_paused(job, &self.state.record(&job.name).await?) {
                return Ok(Some(&job.name));
            }
        }
        Ok(None)
    }

    /// Whether it is by a prefix of URLs, whose bodies some job has in keys with other names.
    pub(super) fn takes_stored_pages(&self, purge: &Purge) -> bool {
        let stores =
            |name: &String| self.engine.catalog.job(name).is_some_and(|job| job.stores_pages());
        purge.selector.url_prefix().is_some() && purge.taken.keys().any(stores)
    }

    /// Deletes or counts the keys of `purge` in the cache of that `name`, but for the `replaced` ones.
    pub(super) async fn strike(
        &self,
        stroke: Stroke,
        purge: &Purge,
        name: &str,
        replaced: &Replaced,
        tally: &Tally,
    ) -> Result<()> {
        let (cache, own) = (&self.engine.caches[name], self.engine.catalog.own_prefix());
        let takes = &|key: &[u8]| {
            if key.starts_with(own.as_bytes()) {
                return false;
            }
            tally.note(key);
            !replaced.contains(key)
        };
        let orphan = match &purge.selector {
            Selector::Job(job) if self.engine.catalog.job(job).is_none() => self.place(job).await?,
            _ => None,
        };
        let mut twins = self.engine.catalog.twins(name);
        twins.extend(orphan.iter().flat_map(|place| &place.backup));
        twins.retain(|_| stroke == Stroke::Delete);
        let strike = Strike {
            purger: self,
            stroke,
            purge,
            name,
            cache,
            takes,
            existing: &tally.existing,
            twins,
        };
        let _scan = self.scans.acquire().await;
        match &purge.selector {
            Selector::Keys(keys) => strike.these(keys.iter().map(String::as_bytes).collect()).await,
            Selector::Prefix(prefix) => {
                if self.takes_stored_pages(purge) {
                    strike.shut_out_writers().await?;
                    strike.in_every_ledger(Book::Tags, &has_any_of(&purge.selector)).await?;
                }
                strike.under(prefix, &|key| key.starts_with(prefix.as_bytes())).await
            }
            Selector::Job(job) => {
                let here = self.engine.catalog.copies(job).find(|copy| copy.cache == name);
                strike.job(here.map_or(job, |copy| &copy.name)).await
            }
            Selector::Tags(_) | Selector::Urls(_) => {
                strike.shut_out_writers().await?;
                strike.in_every_ledger(Book::Tags, &has_any_of(&purge.selector)).await
            }
        }
    }
}

impl Strike<'_> {
    async fn these(&self, mut keys: Vec<&[u8]>) -> Result<()> {
        keys.retain(|key| (self.takes)(key));
        self.cache.strike(self.stroke, &keys, self.existing).await?;
        self.cache.strike_twins(&self.twins, &keys).await
    }

    async fn job(&self, job: &str) -> Result<()> {
        self.shut_out_writers().await?;
        let template =
            self.purge.template.as_ref().filter(|template| !template.prefix().is_empty());
        let claims = &|key: &[u8]| template.is_some_and(|template| template.claims(key));
        self.listed(job, Book::Keys, &|key| !claims(key)).await?;
        match template {
            Some(template) if self.is_home_of(job).await? => {
                self.under(template.prefix(), claims).await
            }
            _ => Ok(()),
        }
    }

    /// The keys that `fit`, all of which start with `prefix`, whoever wrote them. Memcached cannot
    /// be asked for them, so there it is those that preheat wrote.
    async fn under(&self, prefix: &str, fit: Filter<'_>) -> Result<()> {
        let Some(redis) = self.cache.redis() else {
            return self.in_every_ledger(Book::Keys, fit).await;
        };
        if self.stroke == Stroke::Delete {
            // It only saves time, so the scan gets its chance at the primaries that answer.
            _ = self.clear_the_way(fit).await;
        }
        let wanted = |key: &[u8]| fit(key) && (self.takes)(key);
        let mut outcome = redis.strike_under(self.stroke, prefix, &wanted, self.existing).await;
        // A twin may have outlived its key.
        for twin in self.twins.iter().filter(|twin| twin.origins().overlaps(prefix)) {
            let wanted = |key: &[u8]| twin.origin_of(key).is_some_and(|key| wanted(&key));
            let (prefix, uncounted) = (twin.template().prefix(), AtomicU64::new(0));
            outcome =
                outcome.and(redis.strike_under(self.stroke, prefix, &wanted, &uncounted).await);
        }
        outcome
    }

    /// Finding a key costs Redis about as much as deleting it, and the ledgers know most of them.
    async fn clear_the_way(&self, fit: Filter<'_>) -> Result<()> {
        for (job, reach) in &self.purge.taken {
            if *reach == Reach::Most && self.is_home_of(job).await? {
                self.shut_out_writers().await?;
                let chunks = self.purger.log(job, Book::Keys).ever_added();
                chunks
                    .try_for_each_concurrent(LANES, |chunk| async move {
                        self.these(chunk.records().filter(|key| fit(key)).collect()).await
                    })
                    .await?;
            }
        }
        Ok(())
    }

    async fn in_every_ledger(&self, book: Book, wanted: Filter<'_>) -> Result<()> {
        for (job, _) in self.purger.state.records().await? {
            self.listed(&job, book, wanted).await?;
        }
        Ok(())
    }

    /// The keys of those records of a job's ledger that are `wanted`.
    async fn listed(&self, job: &str, book: Book, wanted: Filter<'_>) -> Result<()> {
        if !self.is_home_of(job).await? {
            return Ok(());
        }
        let (mut index, mut listing) = self.purger.log(job, book).select(wanted, u64::MAX).await?;
        // A key may have several of the tags.
        let mut met = Index::new();
        while let Some(records) = listing.next(&mut index).await? {
            self.these(
                records
                    .iter()
                    .map(|record| key_of(book, record))
                    .filter(|key| met.insert(key))
                    .collect(),
            )
            .await?;
        }
        Ok(())
    }

    /// After this no older read is written, and all that was is in a ledger.
    async fn shut_out_writers(&self) -> Result<()> {
        if self.stroke == Stroke::Delete { self.cache.drop_purge_fence().await } else { Ok(()) }
    }

    async fn is_home_of(&self, job: &str) -> Result<bool> {
        Ok(self.purger.place(job).await?.is_none_or(|place| place.cache == self.name))
    }
}
