//! One read's writes: past the purges, through the fences, and noted for an event.

use hashbrown::HashSet;
use parking_lot::{Mutex, MutexGuard};

use super::guard::{Guard, Lane, Want};
use super::ledger::Ledger;
use crate::cache::{Cache, Passage, Write};
use crate::model::{Changed, Job, Notice, Reason, Result, Words, tagging};

#[derive(Clone, Copy)]
pub(super) struct Writer<'a> {
    pub job: &'a Job,
    pub cache: &'a Cache,
    pub guard: &'a Guard<'a>,
    pub lane: Lane,
    pub keys: &'a Ledger<'a>,
    pub tags: &'a Ledger<'a>,
    pub unannounced: &'a Unannounced,
}

impl Writer<'_> {
    /// Commits those of `writes` that no purge has overtaken, by their keys or by their `tags`.
    /// Returns the keys of the others.
    pub async fn commit<'e>(
        &self,
        writes: &[Write<'e>],
        tags: &Words,
    ) -> Result<HashSet<&'e [u8]>> {
        let (mut writes, mut left) = (Vec::from_iter(writes), HashSet::new());
        while !writes.is_empty() {
            let pass = self.guard.screen(self.lane, Want::Load, |purged| {
                let pairs =
                    tags.iter().map(tagging::split).filter(|(tag, _)| purged.covers_tag(tag));
                let tagged: HashSet<_> = pairs.map(|(_, key)| key).collect();
                let is_purged = |write: &mut &Write| {
                    purged.covers(write.entry.key()) || tagged.contains(write.entry.key())
                };
                let keys: Vec<_> =
                    writes.extract_if(.., is_purged).map(|write| write.entry.key()).collect();
                left.extend(&keys);
                keys
            });
            self.unannounced.note(writes.iter().map(|write| write.entry.key()));
            match self.cache.commit(&pass, self.job.key_type.stored_as(), &writes).await? {
                Passage::Done => break,
                Passage::Behind => self.guard.renew(&pass).await?,
            }
        }
        Ok(left)
    }

    /// Removes those of `keys` that no purge has overtaken, and returns them.
    pub async fn remove<'k>(&self, keys: &[&'k [u8]]) -> Result<Vec<&'k [u8]>> {
        let mut keys = keys.to_vec();
        loop {
            let pass = self.guard.screen(self.lane, Want::Prune, |purged| {
                keys.extract_if(.., |key| purged.covers(key)).collect()
            });
            self.unannounced.note(keys.iter().copied());
            match self.cache.remove(&pass, &keys).await? {
                Passage::Done => return Ok(keys),
                Passage::Behind => self.guard.renew(&pass).await?,
            }
        }
    }
}

/// Keys that may have changed since the last event. Each is noted before its write, so that an
/// event covers it even if the write's answer never comes.
pub(super) struct Unannounced(Mutex<Changed>);

impl Unannounced {
    pub fn new(job: &Job) -> Self {
        Self(Changed::under(job.key.prefix()).into())
    }

    pub fn note<'k>(&self, keys: impl Iterator<Item = &'k [u8]>) {
        let mut changed = self.lock();
        keys.for_each(|key| changed.note(key));
    }

    pub fn notice(&self, job: &Job) -> Option<Notice> {
        let changed = self.lock();
        (!changed.is_empty()).then(|| Notice {
            reason: Reason::Refresh,
            job: Some(job.name.clone()),
            scope: changed.scope(),
        })
    }

    /// Call once the notice is stored.
    pub fn clear(&self, job: &Job) {
        *self.lock() = Changed::under(job.key.prefix());
    }

    fn lock(&self) -> MutexGuard<'_, Changed> {
        self.0.lock()
    }
}
