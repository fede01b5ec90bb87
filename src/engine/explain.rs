//! Everything that preheat knows of one key.

use std::collections::HashMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use utoipa::ToSchema;

use super::Engine;
use super::guard::Want;
use super::plan::Preview;
use super::refresh::{Effect, Known, Refresh};
use crate::model::{Actor, Counts, Error, History, Job, Mode, Purged, Result, Selector, Ttl};
use crate::state::{Logged, State};

const SOURCE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Explanation {
    pub key: String,
    /// The job whose template fits the key best.
    pub job: Option<String>,
    pub exists: bool,
    /// `null` for a key that is missing or never expires.
    pub ttl_ms: Option<u64>,
    pub last_purge: Option<PurgeRecord>,
    /// Whether the cache holds what the source calls for. `null` if that is not known.
    pub matches: Option<bool>,
    pub comparison: Option<Comparison>,
    /// Why the source could not be asked.
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Comparison {
    Same,
    Different,
    /// The source has a row for it, and the cache has no key.
    Missing,
    NoRow,
}

/// A purge, as far as people care.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct PurgeRecord {
    pub version: i64,
    #[serde(flatten)]
    pub selector: Selector,
    pub mode: Mode,
    #[serde(flatten)]
    pub actor: Actor,
    /// The caches that it is yet to be applied to.
    pub pending: Vec<String>,
}

impl From<Logged> for PurgeRecord {
    fn from(Logged { version, purge, pending }: Logged) -> Self {
        Self { version, selector: purge.selector, mode: purge.mode, actor: purge.actor, pending }
    }
}

impl Engine {
    pub async fn explain(&self, state: &State, key: &str) -> Result<Explanation> {
        let fitting = self.catalog.jobs.iter().filter(|job| job.could_make(key));
        let job = fitting.max_by_key(|job| job.key.fixed_length());
        let job = job.and_then(|job| self.readiest(&job.family));
        let mut ttl = self.ttl_of(job, key).await?;
        let comparison = match job.filter(|job| job.filter.is_none()) {
            Some(job) if !job.has_cache() => Some(Err(Error::permanent(
                "it is a page in a proxy, which cannot be asked what it has",
            ))),
            Some(job) => Some(self.compare_one(job, key).await),
            None => None,
        };
        let error = comparison.clone().and_then(Result::err).map(|error| error.message);
        let comparison = comparison.and_then(Result::ok);
        if ttl.is_none() && matches!(comparison, Some(Comparison::Same | Comparison::Different)) {
            // It has been written meanwhile, as just after a purge.
            ttl = self.ttl_of(job, key).await?;
        }
        Ok(Explanation {
            key: key.to_owned(),
            job: job.map(|job| job.family.clone()),
            exists: ttl.is_some(),
            ttl_ms: ttl
                .and_then(|ttl| if let Ttl::Millis(millis) = ttl { Some(millis) } else { None }),
            last_purge: last_purge(state, job, key).await?,
            matches: comparison.map(|found| {
                found == Comparison::Same || found == Comparison::NoRow && ttl.is_none()
            }),
            comparison,
            error,
        })
    }

    /// In the job's cache, or without a job in any.
    async fn ttl_of(&self, job: Option<&Job>, key: &str) -> Result<Option<Ttl>> {
        let mut ttl = None;
        for (_, cache) in
            self.caches.iter().filter(|(name, _)| job.is_none_or(|job| job.cache == **name))
        {
            ttl = ttl.or(cache.ttls(&[key.as_bytes()]).await?.pop().flatten());
        }
        Ok(ttl)
    }

    async fn compare_one(&self, job: &Job, key: &str) -> Result<Comparison> {
        let (history, preview, counts) =
            (History::default(), Preview::new(0), watch::Sender::default());
        let keys = HashMap::from([(key.into(), Want::Load)]);
        let refresh = Refresh::of(self, job, None, &history, Effect::Preview(&preview), &counts);
        let visits = parking_lot::Mutex::default();
        let loading = Refresh { force: true, visits: Some(&visits), ..refresh }.load_only(
            &keys,
            job.lookup.as_ref(),
            Known::nothing(),
        );
        let too_slow = |_| Error::passing("the source did not answer within 10s");
        tokio::select! {
            biased;
            paused = self.source(job).paused() => return Err(paused),
            loaded = tokio::time::timeout(SOURCE_TIMEOUT, loading) => loaded.map_err(too_slow)?.map(drop)?,
        }
        visits
            .into_inner()
            .problems
            .pop()
            .map_or(Ok(()), |problem| Err(Error::passing(problem)))?;
        Ok(match *counts.borrow() {
            Counts { unchanged: 1, .. } => Comparison::Same,
            Counts { updated: 1, .. } => Comparison::Different,
            Counts { created: 1, .. } => Comparison::Missing,
            _ => Comparison::NoRow,
        })
    }
}

async fn last_purge(state: &State, job: Option<&Job>, key: &str) -> Result<Option<PurgeRecord>> {
    let covers = |logged: &Logged| match (&logged.purge.selector, job) {
        (Selector::Keys(keys) | Selector::Urls(keys), _)
            if keys.iter().any(|purged| purged == key) =>
        {
            true
        }
        (Selector::Keys(_), _) => false,
        (Selector::Prefix(prefix), _) => key.starts_with(prefix),
        (_, None) => {
            logged.purge.template.as_ref().is_some_and(|template| template.claims(key.as_bytes()))
        }
        (_, Some(job)) => {
            let mut purged = Purged::default();
            purged.add(&logged.purge, job);
            purged.covers(key.as_bytes())
        }
    };
    let mut before = i64::MAX;
    loop {
        let page = state.purges_before(before, State::PURGE_PAGE as i64).await?;
        let Some(oldest) = page.last() else { return Ok(None) };
        before = oldest.version;
        if let Some(found) = page.into_iter().find(covers) {
            return Ok(Some(found.into()));
        }
    }
}
