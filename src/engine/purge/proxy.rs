//! Purging the proxies in front of URL jobs' pages.
//!
//! A proxy is pending for a purge as a cache is. It comes first, and no job reads a purged page
//! again before it is done, or the job would get the old one from it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use futures_util::future::join_all;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::resolve::has_any_of;
use super::strike::Tally;
use super::{Purger, Receipt};
use crate::engine::index::Index;
use crate::engine::watch::PERIOD;
use crate::http::Web;
use crate::model::{
    Changed, Error, Notice, Proxy, Purge, Purged, Reason, Result, Selector, Words, tagged_url,
    tagging, url_starts_with, web_url,
};
use crate::state::{Applied, Book, Chunk, Logged};

/// Whoever asks for a purge is answered after this, and the keeper goes on with it.
const ANSWER_WITHIN: Duration = Duration::from_secs(10);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);
/// An attempt goes on past so many URLs that fail.
const MOST_FAILURES: usize = 20;

/// For each pending purge and proxy, the URLs that are done. A further attempt leaves those out.
pub(super) type Done = Mutex<HashMap<(i64, String), Arc<Mutex<Index>>>>;

async fn purge_url(proxy: Proxy<'_>, web: &Web, url: String, done: &Mutex<Index>) -> Result<()> {
    if !proxy.request.is_for_all() || done.lock().len() == 0 {
        let place = || format!("{}: {} for {url:.200}", proxy.name(), proxy.request.method);
        let outcome = web.purge(proxy.pages, proxy.request, &web_url(&url, None)?).await;
        outcome.map_err(|error| error.within(place()))?;
    }
    done.lock().insert(url.as_bytes());
    Ok(())
}

impl Purger {
    /// Those that may have pages which `purge` covers.
    pub(super) fn proxies_for(&self, purge: &Purge) -> Vec<Proxy<'_>> {
        let is_reached = |proxy: &Proxy| match &purge.selector {
            Selector::Urls(urls) => urls.iter().any(|url| proxy.pages.could_make(url)),
            _ => purge.reach(proxy.job).is_some(),
        };
        self.engine.catalog.proxies().filter(is_reached).collect()
    }

    /// Applies the purge to the proxies that it is pending for, and takes them off that list.
    pub(super) async fn apply_to_proxies(&self, logged: &mut Logged) -> Result<Receipt> {
        let proxies = Vec::from_iter(
            self.engine.catalog.proxies().filter(|proxy| logged.pending.contains(&proxy.name())),
        );
        let attempts =
            proxies.iter().map(|proxy| timeout(ANSWER_WITHIN, self.apply_to_proxy(*proxy, logged)));
        let outcomes = join_all(Vec::from_iter(attempts)).await;
        let mut receipt = Receipt { version: Some(logged.version), ..Receipt::default() };
        for (proxy, outcome) in proxies.into_iter().zip(outcomes) {
            let done = self.done(proxy, logged).lock().len();
            receipt.removed += if proxy.pages.is_stored { 0 } else { done };
            match outcome {
                Ok(Ok(notice)) => {
                    receipt.version = self.note_proxy_done(proxy, logged, notice).await?
                }
                Ok(Err(error)) => receipt.error = Some(error.message),
                Err(_) => receipt.error = Some(format!("{} is still being purged", proxy.name())),
            }
        }
        Ok(Receipt { pending: logged.pending.clone(), ..receipt })
    }

    /// For a dry run. The keys of a job that stores its pages are counted in its cache.
    pub(super) async fn count_urls(&self, purge: &Purge, tally: &Tally) -> Result<()> {
        for proxy in self.proxies_for(purge).into_iter().filter(|proxy| !proxy.pages.is_stored) {
            let (mut met, mut listing) = (Index::new(), self.urls(proxy, purge).await?);
            while let Some(urls) = listing.try_next().await? {
                urls.iter().filter(|url| met.insert(url)).for_each(|url| tally.note_existing(url));
            }
        }
        Ok(())
    }

    /// Why the purges that are pending for the proxy of this `name` fail.
    pub fn proxy_error(&self, name: &str) -> Option<Error> {
        self.refusals.lock().get(name).cloned()
    }

    /// Goes on with the purges that are pending for each proxy, ever more rarely while they fail.
    pub(in crate::engine) async fn keep_proxies(&self) {
        join_all(Vec::from_iter(self.engine.catalog.proxies().map(|proxy| self.keep_proxy(proxy))))
            .await;
    }

    async fn keep_proxy(&self, proxy: Proxy<'_>) {
        let (mut news, mut backoff, mut last_look) = (self.state.news(Duration::ZERO), None, None);
        let mut is_clear = false;
        loop {
            if news.any() || !is_clear {
                let outcome = self.catch_up(proxy, &mut last_look).await;
                if let (Err(error), None) = (&outcome, backoff) {
                    tracing::warn!(
                        job = proxy.job.family,
                        help = error.help,
                        "cannot apply a pending purge: {error}"
                    );
                }
                match &outcome {
                    Ok(_) => self.refusals.lock().remove(&proxy.name()),
                    Err(error) => self.refusals.lock().insert(proxy.name(), error.clone()),
                };
                is_clear = outcome == Ok(true);
                backoff =
                    outcome.err().map(|_| (2 * backoff.unwrap_or(PERIOD)).min(LONGEST_BACKOFF));
            }
            sleep(backoff.unwrap_or(PERIOD)).await;
        }
    }

    /// Returns whether nothing is left. One purge that fails holds up no other.
    async fn catch_up(&self, proxy: Proxy<'_>, last_look: &mut Option<i64>) -> Result<bool> {
        let latest = self.state.position().await?.latest;
        // One that is newer than the last look is likely still in the hands of whoever logged it.
        let (up_to, name) = (last_look.replace(latest).unwrap_or(latest), proxy.name());
        let (mut after, mut failures) = (0, Vec::new());
        while failures.len() < MOST_FAILURES {
            let mut page = self.state.pending_between(after, up_to).await?;
            let Some(last) = page.last() else { break };
            after = last.version;
            for logged in page
                .iter_mut()
                .filter(|logged| logged.pending.contains(&name) && !self.is_in_hand(logged))
            {
                match self.apply_to_proxy(proxy, logged).await {
                    Ok(notice) => _ = self.note_proxy_done(proxy, logged, notice).await?,
                    Err(error) if failures.len() == MOST_FAILURES => return Err(error),
                    Err(error) => failures.push(error),
                }
            }
        }
        let pending = self.state.pending().await?;
        // Another daemon may have finished one.
        self.done.lock().retain(|(version, proxy), _| {
            *version > latest || pending.of(*version).contains(proxy)
        });
        let is_clear = pending.at(&name).next().is_none();
        failures.pop().map_or(Ok(is_clear), Err)
    }

    async fn apply_to_proxy(&self, proxy: Proxy<'_>, logged: &Logged) -> Result<Notice> {
        let (web, done, is_for_all) =
            (&self.engine.web, self.done(proxy, logged), proxy.request.is_for_all());
        let at_once = if is_for_all { 1 } else { web.concurrency(&proxy.pages.access) };
        let (mut changed, mut met, mut failures) =
            (Changed::under("http"), Index::new(), Vec::new());
        let mut listing = self.urls(proxy, &logged.purge).await?;
        while let Some(urls) = listing.try_next().await? {
            urls.iter().for_each(|url| changed.note(url));
            let left = urls.iter().filter(|url| met.insert(url) && !done.lock().contains(url));
            let left = Vec::from_iter(left.map(|url| String::from_utf8_lossy(url).into_owned()));
            let mut purges = stream::iter(left)
                .map(|url| purge_url(proxy, web, url, &done))
                .buffer_unordered(at_once);
            while let Some(outcome) = purges.next().await {
                failures.extend(outcome.err());
                if failures.len() == if is_for_all { 1 } else { MOST_FAILURES } {
                    return Err(failures.swap_remove(0));
                }
            }
        }
        if is_for_all && met.len() == 0 {
            let anywhere = web_url(proxy.request.url.prefix(), None)?;
            web.purge(proxy.pages, proxy.request, &anywhere)
                .await
                .map_err(|error| error.within(proxy.name()))?;
        }
        let notice = Notice {
            reason: Reason::Purge,
            job: Some(proxy.job.family.clone()),
            scope: changed.scope(),
        };
        failures.into_iter().next().map_or(Ok(notice), Err)
    }

    /// Returns the version of its event.
    async fn note_proxy_done(
        &self,
        proxy: Proxy<'_>,
        logged: &mut Logged,
        notice: Notice,
    ) -> Result<Option<i64>> {
        // The caches may have had it meanwhile.
        logged.pending = self.state.pending().await?.of(logged.version).to_vec();
        logged
            .pending
            .retain(|name| *name != proxy.name() && self.engine.catalog.is_purged_at(name));
        let applied = Applied { version: logged.version, pending: logged.pending.clone(), notice };
        let versions = self.state.note_applied(vec![applied], Utc::now()).await?;
        self.done.lock().remove(&(logged.version, proxy.name()));
        Ok(versions.first().copied())
    }

    fn done(&self, proxy: Proxy<'_>, logged: &Logged) -> Arc<Mutex<Index>> {
        let mut all = self.done.lock();
        all.entry((logged.version, proxy.name()))
            .or_insert_with(|| Arc::new(Index::new().into()))
            .clone()
    }

    /// The job's URLs that `purge` covers, some of them perhaps twice. It goes by all that the
    /// ledger ever had, since a proxy keeps a page that has left the list.
    async fn urls<'a>(
        &'a self,
        proxy: Proxy<'a>,
        purge: &Purge,
    ) -> Result<BoxStream<'a, Result<Words>>> {
        let Proxy { job, pages, .. } = proxy;
        if matches!(
            (&purge.selector, pages.is_stored),
            (Selector::Urls(_), _) | (Selector::Keys(_), false)
        ) {
            let named = purge.selector.words().iter().filter(|url| pages.could_make(url));
            return Ok(stream::iter([Ok(named.map(String::as_bytes).collect())]).boxed());
        }
        let prefix = purge.selector.url_prefix().map(str::to_owned);
        let (mut purged, mut tagged) = (Purged::default(), Index::new());
        if let Selector::Tags(_) = &purge.selector {
            let has_tag = has_any_of(&purge.selector);
            let mut chunks = self.log(&job.name, Book::Tags).ever_added().boxed();
            while let Some(chunk) = chunks.try_next().await? {
                tagged.insert_all(
                    chunk.records().filter(|pair| has_tag(pair)).map(|pair| tagging::split(pair).1),
                );
            }
        } else if prefix.is_none() {
            purged.add(purge, job);
        }
        let covered = move |chunk: Chunk| {
            let urls = chunk.records().filter_map(|record| {
                let (url, key) = match pages.is_stored {
                    true => (tagged_url(tagging::split(record).0)?, tagging::split(record).1),
                    false => (record, record),
                };
                let is_covered = purged.covers(key)
                    || tagged.contains(key)
                    || prefix.as_ref().is_some_and(|prefix| url_starts_with(url, prefix));
                // A host that the job has left is not to get its secrets, and may be gone.
                (is_covered && pages.access.admit(&String::from_utf8_lossy(url)).is_ok())
                    .then_some(url)
            });
            urls.collect()
        };
        let book = if pages.is_stored { Book::Tags } else { Book::Keys };
        Ok(self.log(&job.name, book).ever_added().map_ok(covered).boxed())
    }
}
