//! A filter as applications use it through the daemon, and the watch on its server.

use std::ops::Deref;

use futures_util::stream::{self, BoxStream, Stream, StreamExt};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::cache::{Cache, Occupant};
use crate::engine::Engine;
use crate::model::{Error, Format, Job, Loss, Result};
use crate::state::State;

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
        self.caches[&job.cache].only_redis()?.filter_has(job.key.prefix(), items).await
    }

    pub async fn filter_add(&self, job: &Job, items: &[&[u8]]) -> Result<()> {
        if job.copies > 1 && self.is_slow(&job.cache) {
            return Err(Error::passing(format!(
                "cache `{}` does not answer, and lacks the items",
                job.cache
            )));
        }
        self.caches[&job.cache].only_redis()?.filter_add(job.key.prefix(), items).await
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
