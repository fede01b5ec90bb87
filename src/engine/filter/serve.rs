//! A filter as applications use it through the daemon, and the watch on its server.

use std::ops::Deref;
use std::time::Duration;

use chrono::Utc;
use futures_util::future::join_all;
use futures_util::stream::{self, BoxStream, Stream, StreamExt};
use tokio::time::timeout;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::cache::{Cache, Occupant};
use crate::engine::Engine;
use crate::model::{Errand, Error, Format, Job, Loss, Purge, Result};
use crate::state::State;

/// How long an add waits for one of several caches.
const BESIDE_OTHERS: Duration = Duration::from_secs(1);

/// A filter's bytes, yet to be read.
pub struct Download {
    pub format: Format,
    /// It changes with every rebuild and every add.
    pub tag: u64,
    /// The last entry of its journal that the bytes are sure to have.
    pub journal: Option<String>,
    pub bytes: BoxStream<'static, Result<Vec<u8>>>,
}

impl Engine {
    /// `false` for each of `items` that is surely no member of the bloom job's filter.
    pub async fn filter_has(&self, job: &Job, items: &[&[u8]]) -> Result<Vec<bool>> {
        self.cache(job).only_redis()?.filter_has(job.key.prefix(), items).await
    }

    /// Adds `items` in each of the job's caches. Returns those that do not answer while another
    /// does. They get the items from the log, once they are back.
    pub async fn filter_add(
        &self,
        state: &State,
        job: &Job,
        items: &[String],
    ) -> Result<Vec<String>> {
        let copies = Vec::from_iter(self.catalog.copies(&job.family));
        let [ready, _] = self.by_readiness(copies.iter().map(|copy| copy.cache.clone()));
        let bytes = Vec::from_iter(items.iter().map(String::as_bytes));
        let add = async |cache: &String| {
            self.caches[cache].only_redis()?.filter_add(job.key.prefix(), &bytes).await
        };
        let patience = if copies.len() > 1 { BESIDE_OTHERS } else { Duration::MAX };
        let add = async |cache| {
            timeout(patience, add(cache))
                .await
                .unwrap_or_else(|_| Err(Error::passing(format!("cache `{cache}` does not answer"))))
        };
        let outcomes = join_all(Vec::from_iter(ready.iter().map(add))).await;
        if let Some(Err(error)) = outcomes.first().filter(|_| outcomes.iter().all(Result::is_err)) {
            return Err(error.clone());
        }
        let has_them = |cache: &String| {
            ready.iter().zip(&outcomes).any(|(tried, outcome)| tried == cache && outcome.is_ok())
        };
        let mut pending = Vec::new();
        for copy in copies.into_iter().filter(|copy| !has_them(&copy.cache)) {
            let errand = Purge::errand(Errand::Change, &copy.name, items.to_vec(), Utc::now());
            state.log_errand(&errand, Utc::now()).await?;
            pending.push(copy.cache.clone());
        }
        Ok(pending)
    }

    /// `None` if the cache has no filter of the job now.
    pub async fn download(&self, state: &State, job: &Job) -> Result<Option<Download>> {
        let (cache, key) = (self.caches[&job.cache].clone(), job.key.prefix());
        let (version, journal) =
            (state.record(&job.name).await?.version, cache.only_redis()?.journal_end(key).await?);
        let Occupant::Filter(format, header) = cache.only_redis()?.occupant(key).await? else {
            return Ok(None);
        };
        let header = header.ok_or_else(|| {
            Error::permanent("this server's Bloom module cannot show a filter's bytes")
                .help("use format = \"bitmap\"")
        })?;
        let tag = xxh3_64_with_seed(&header, version.unwrap_or(0) as u64);
        let bytes = stream::iter([Ok(header.clone())]).chain(pieces(cache, key, format, header));
        Ok(Some(Download { format, tag, journal, bytes: bytes.boxed() }))
    }

    /// Deletes the filters in `cache` whose server has restarted or failed over, and has them rebuilt.
    pub(in crate::engine) async fn vet_filters(
        &self,
        state: &State,
        cache: &str,
        was_lost: bool,
    ) -> Result<()> {
        for job in self.catalog.jobs.iter().filter(|job| job.cache == cache && job.filter.is_some())
        {
            let record = state.record(&job.name).await?;
            let is_ours = record.history.is_settled(job);
            if self.caches[cache]
                .only_redis()?
                .vet_filter(job.key.prefix(), is_ours, was_lost)
                .await?
            {
                tracing::warn!(
                    job = job.name,
                    "the filter of `{}` may have lost adds, and was deleted",
                    job.name
                );
                state.note_loss(&job.name, record.epoch, Loss::Wiped).await?;
            }
        }
        Ok(())
    }
}

/// The bits of the filter at `key`, which has this `header`.
pub(super) fn pieces<C: Deref<Target = Cache>>(
    cache: C,
    key: &str,
    format: Format,
    header: Vec<u8>,
) -> impl Stream<Item = Result<Vec<u8>>> + use<C> {
    stream::try_unfold(
        (cache, key.to_owned(), header, 0),
        move |(cache, key, header, offset)| async move {
            let piece = cache.only_redis()?.filter_piece(&key, format, &header, offset).await?;
            let offset = offset + piece.len();
            Ok((!piece.is_empty()).then_some((piece, (cache, key, header, offset))))
        },
    )
}
