//! What a narrowed read does with keys whose rows have changed.

use std::sync::atomic::Ordering;

use crate::engine::guard::{Keys, Want};
use crate::engine::session::Session;
use crate::engine::writer::Writer;
use crate::model::{Entries, Lookup, Result, Span};

/// So many keys may always go at once, however few the job has.
const FEW: usize = 100;

impl Session<'_> {
    /// Adds to a bloom job's filter. Its journal carries them into a rebuild that is under way.
    pub(in crate::engine) async fn add_items(
        &self,
        writer: Writer<'_>,
        items: &Keys,
    ) -> Result<()> {
        let key = self.job.key.prefix();
        writer.unannounced.note([key.as_bytes()].into_iter());
        writer
            .cache
            .only_redis()?
            .filter_add(key, &Vec::from_iter(items.keys().map(Vec::as_slice)))
            .await
    }

    /// Takes out the changed keys that the cache knows nothing of, and returns those that the
    /// job's query may call for. By its `lookup`, every row that ever changes would be cached.
    pub(in crate::engine) async fn take_uncached(
        &self,
        writer: Writer<'_>,
        lookup: &Lookup,
        keys: &mut Keys,
    ) -> Result<Keys> {
        let changed = Vec::from_iter(
            keys.iter().filter(|(_, want)| **want == Want::Change).map(|(key, _)| key.clone()),
        );
        let mut uncached = Keys::new();
        for changed in changed.chunks(Entries::MAX_KEYS) {
            let names = Vec::from_iter(changed.iter().map(Vec::as_slice));
            let mut is_cached = vec![false; names.len()];
            for twin in self.job.backup_key().into_iter().chain([&lookup.missing]) {
                let there = writer.cache.exist_or_twin(&names, Some(twin)).await?;
                is_cached
                    .iter_mut()
                    .zip(there)
                    .for_each(|(is_cached, there)| *is_cached |= there.contains(&true));
            }
            let absent = names.into_iter().zip(is_cached).filter(|(_, is_cached)| !is_cached);
            uncached.extend(absent.filter_map(|(key, _)| keys.remove_entry(key)));
        }
        uncached.retain(|_, _| self.job.span() == Some(Span::Key));
        Ok(uncached)
    }

    /// Removes the job's own among these keys, which have no row any more. A mass removal is left
    /// to a full run, which holds it (promise 2).
    pub(in crate::engine) async fn remove_deleted(
        &self,
        writer: Writer<'_>,
        rowless: &[&[u8]],
    ) -> Result<()> {
        let Some(ledger) = self.mirror().await?.filter(|_| self.job.prune) else { return Ok(()) };
        let is_anothers = self.engine.catalog.is_anothers(self.job);
        let ours = Vec::from_iter(
            rowless.iter().copied().filter(|key| ledger.contains(key) && !is_anothers(key)),
        );
        if ours.len() > FEW.max(ledger.len() as usize / 2) {
            self.incomplete.store(true, Ordering::Relaxed);
            return Ok(());
        }
        let mut removed = Vec::new();
        for keys in ours.chunks(Entries::MAX_KEYS) {
            removed.extend(writer.remove(keys).await?);
        }
        writer.keys.drop_all(removed.into_iter()).await
    }
}
