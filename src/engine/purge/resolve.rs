//! What a purge takes from each job, by the ledgers.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Order, Purger};
use crate::engine::ledger::Log;
use crate::model::{
    Error, Job, Place, Purge, Reach, Result, Selector, tagged_url, tagging, url_starts_with,
};
use crate::state::Book;

impl Purger {
    /// The purge to log for `order`.
    pub(super) async fn resolve(
        &self,
        Order { mut selector, mode, actor }: Order,
    ) -> Result<Purge> {
        let mut template = None;
        match &mut selector {
            Selector::Keys(keys) => {
                let (own, mut seen) = (self.engine.catalog.own_prefix(), BTreeSet::new());
                keys.retain(|key| !key.starts_with(&own) && seen.insert(key.clone()));
            }
            Selector::Job(name) => {
                let place = self.place(name).await?.filter(|place| !Job::is_proxy(&place.cache));
                template = place.map(|place| place.key);
            }
            Selector::Urls(urls) => {
                // A visitor's spelling and the job's are two pages to a proxy.
                let templates = self
                    .engine
                    .catalog
                    .first_copies()
                    .filter_map(|job| Some(&job.pages.as_ref()?.url));
                let ours = Vec::from_iter(
                    templates
                        .flat_map(|template| urls.iter().filter_map(|url| template.respell(url))),
                );
                *urls = BTreeSet::from_iter(urls.drain(..).chain(ours)).into_iter().collect();
            }
            Selector::Prefix(_) | Selector::Tags(_) => {}
        }
        self.with_reach(Purge::new(selector, mode, actor, template)).await
    }

    /// Fails if `selector` names a URL that no job has, as it would purge nothing.
    pub fn check(&self, selector: &Selector) -> Result<()> {
        let Selector::Urls(urls) = selector else { return Ok(()) };
        let all = || self.engine.catalog.jobs.iter().filter_map(|job| job.pages.as_ref());
        urls.iter().find(|url| !all().any(|pages| pages.could_make(url))).map_or(Ok(()), |url| {
            Err(Error::permanent(format!("{url:.200} is no page of any URL job"))
                .help("write it as the job's `url` makes it, or as its sitemap lists it"))
        })
    }

    /// Why a proxy that may have pages of `purge` is left as it is.
    pub(super) async fn caveat(&self, purge: &Purge) -> Result<Option<String>> {
        let catalog = &self.engine.catalog;
        if let Selector::Job(name) = &purge.selector
            && catalog.job(name).is_none()
            && self.place(name).await?.is_some_and(|place| Job::is_proxy(&place.cache))
        {
            return Ok(Some(format!("`{name}` is no longer defined, so its proxy is not purged")));
        }
        let is_left = |job: &&Arc<Job>| {
            !job.has_cache()
                && job.pages.as_ref().is_some_and(|pages| pages.purge.is_none())
                && purge.reach(job).is_some()
        };
        Ok(catalog.jobs.iter().find(is_left).map(|job| {
            format!("`{}` has `purge = false`, so its pages are only requested again", job.name)
        }))
    }

    /// Fills in what `purge` takes from each job as things stand.
    pub(super) async fn with_reach(&self, mut purge: Purge) -> Result<Purge> {
        if matches!(purge.selector, Selector::Keys(_)) {
            return Ok(purge);
        }
        let _scan = self.scans.acquire().await;
        for job in &self.engine.catalog.jobs {
            let reach = match (&purge.selector, &purge.template) {
                (Selector::Job(name), _) if job.answers_to(name) => Some(Reach::Most),
                (Selector::Job(_), _) if !job.has_cache() => None,
                (Selector::Prefix(prefix), _)
                    if job.pages.is_some() && purge.selector.url_prefix().is_some() =>
                {
                    match job.has_cache() {
                        true => {
                            self.reach(&job.name, Book::Tags, &has_any_of(&purge.selector)).await?
                        }
                        false => {
                            self.reach(&job.name, Book::Keys, &|url| url_starts_with(url, prefix))
                                .await?
                        }
                    }
                }
                (Selector::Prefix(_), _) if !job.has_cache() => None,
                (Selector::Job(_), Some(template)) if job.key.overlaps(template.prefix()) => {
                    self.reach(&job.name, Book::Keys, &|key| template.could_make(key)).await?
                }
                (Selector::Prefix(prefix), _) if job.key.overlaps(prefix) => {
                    self.reach(&job.name, Book::Keys, &|key| key.starts_with(prefix.as_bytes()))
                        .await?
                }
                (Selector::Tags(_), _) if job.tags.is_empty() => None,
                (Selector::Urls(_), _) if !job.stores_pages() => None,
                (Selector::Tags(_) | Selector::Urls(_), _) => {
                    self.reach(&job.name, Book::Tags, &has_any_of(&purge.selector)).await?
                }
                _ => None,
            };
            purge.taken.extend(reach.map(|reach| (job.name.clone(), reach)));
        }
        Ok(purge)
    }

    /// Where a job's keys are, whether it is defined or orphaned.
    pub(super) async fn place(&self, name: &str) -> Result<Option<Place>> {
        Ok(match self.engine.catalog.job(name) {
            Some(job) => Some(job.place()),
            None => self.state.record(name).await?.history.place,
        })
    }

    pub(super) fn log<'a>(&'a self, job: &'a str, book: Book) -> Log<'a> {
        Log { state: Some(&self.state), job, book }
    }

    async fn reach(
        &self,
        job: &str,
        book: Book,
        wanted: &(dyn Fn(&[u8]) -> bool + Sync),
    ) -> Result<Option<Reach>> {
        let (mut index, mut listing) =
            self.log(job, book).select(wanted, Selector::LIMIT as u64).await?;
        if index.len() > Selector::LIMIT as u64 {
            return Ok(Some(Reach::Most));
        }
        let mut keys = BTreeSet::new();
        while let Some(records) = listing.next(&mut index).await? {
            for record in records.iter() {
                let Ok(key) = str::from_utf8(key_of(book, record)) else {
                    return Ok(Some(Reach::Most));
                };
                keys.insert(key.to_owned());
            }
        }
        Ok((!keys.is_empty()).then(|| Reach::Keys(keys.into_iter().collect())))
    }
}

/// Tells the records of a ledger's tags that `selector` names.
pub(super) fn has_any_of(selector: &Selector) -> impl Fn(&[u8]) -> bool + Sync + use<> {
    let tags = hashbrown::HashSet::<_>::from_iter(selector.tags());
    let prefix = selector.url_prefix().map(str::to_owned);
    move |pair| {
        let tag = tagging::split(pair).0;
        let url = tagged_url(tag).zip(prefix.as_ref());
        tags.contains(tag) || url.is_some_and(|(url, prefix)| url_starts_with(url, prefix))
    }
}

pub(super) fn key_of(book: Book, record: &[u8]) -> &[u8] {
    match book {
        Book::Keys => record,
        Book::Tags => tagging::split(record).1,
    }
}
