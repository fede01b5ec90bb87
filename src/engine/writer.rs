//! One read's writes: past the purges, through the fences, and noted for an event.

use std::borrow::Cow;
use std::sync::atomic::AtomicU64;

use hashbrown::HashSet;
use parking_lot::{Mutex, MutexGuard};

use super::guard::{Guard, Lane, Want};
use super::ledger::Ledger;
use crate::cache::{Cache, Passage, Stroke, Urgency, Write};
use crate::model::{Changed, Job, Notice, Reason, RedisType, Result, Twin, Words, tagging};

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

/// What some writes are to the job.
#[derive(Clone, Copy)]
pub(super) enum Target<'a> {
    Keys,
    Backups(&'a Twin),
    /// That keys have no row: under the namespace, and as the `missing_value` in their own place.
    Markers(&'a Twin),
    StandIns,
}

impl<'a> Target<'a> {
    pub fn twin(self) -> Option<&'a Twin> {
        match self {
            Self::Backups(twin) | Self::Markers(twin) => Some(twin),
            Self::Keys | Self::StandIns => None,
        }
    }

    /// The job's key that `key` is written for. A purge of that one overtakes both.
    fn origin(self, key: &[u8]) -> Cow<'_, [u8]> {
        self.twin().and_then(|twin| twin.origin_of(key)).map_or(key.into(), Cow::Owned)
    }
}

impl Writer<'_> {
    /// Commits those of `writes` that no purge has overtaken, by their keys or by their `tags`.
    /// Returns the keys of the others.
    pub async fn commit<'e>(
        &self,
        target: Target<'_>,
        writes: &[Write<'e>],
        tags: &Words,
    ) -> Result<HashSet<&'e [u8]>> {
        let (mut writes, mut left) = (Vec::from_iter(writes), HashSet::new());
        let kind = match target {
            Target::Keys | Target::Backups(_) => self.job.key_type.stored_as(),
            Target::Markers(_) | Target::StandIns => RedisType::String,
        };
        let serves_readers = self.lane == Lane::Narrowed && self.job.lookup.is_some();
        let urgency = if serves_readers { Urgency::ReadersWait } else { Urgency::Usual };
        let mut screen = |writes: &mut Vec<&Write<'e>>| {
            let mut overtaken = Vec::new();
            let pass = self.guard.screen(self.lane, Want::Load, |purged| {
                let pairs =
                    tags.iter().map(tagging::split).filter(|(tag, _)| purged.covers_tag(tag));
                let tagged: HashSet<_> = pairs.map(|(_, key)| key).collect();
                let is_purged = |write: &mut &Write| {
                    let key = target.origin(write.entry.key());
                    purged.covers(&key) || tagged.contains(&*key)
                };
                overtaken.extend(writes.extract_if(.., is_purged).map(|write| write.entry.key()));
                overtaken.iter().map(|key| target.origin(key).into()).collect()
            });
            left.extend(overtaken.iter().copied());
            (pass, overtaken)
        };
        while !writes.is_empty() {
            let (pass, _) = screen(&mut writes);
            if matches!(target, Target::Keys) {
                self.unannounced.note(writes.iter().map(|write| write.entry.key()));
            }
            match self.cache.commit(&pass, kind, &writes, urgency).await? {
                Passage::Done => break,
                Passage::Behind => self.guard.renew(&pass).await?,
            }
        }
        if self.cache.redis().is_none() && !writes.is_empty() {
            // No fence has refused what a purge overtook on the way. A narrowed read may come before
            // the deleting, so it is asked for once more.
            self.guard.follow().await?;
            let (_, overtaken) = screen(&mut writes);
            self.cache.strike(Stroke::Delete, &overtaken, &AtomicU64::new(0)).await?;
            self.guard.screen(self.lane, Want::Load, |_| {
                overtaken.iter().map(|key| target.origin(key).into()).collect()
            });
        }
        Ok(left)
    }

    /// Drops from the ledger keys that are no longer in the cache.
    pub async fn forget(&self, keys: Vec<&[u8]>) -> Result<()> {
        // One that was purged meanwhile may have been written again.
        self.keys.drop_all(keys.into_iter().filter(|key| !self.guard.was_purged(key))).await
    }

    /// Removes those of `keys` that no purge has overtaken, with their backups, and returns them.
    pub async fn remove<'k>(&self, keys: &[&'k [u8]]) -> Result<Vec<&'k [u8]>> {
        let mut keys = keys.to_vec();
        let screen = |keys: &mut Vec<&[u8]>| {
            self.guard.screen(self.lane, Want::Prune, |purged| {
                keys.extract_if(.., |key| purged.covers(key)).map(<[u8]>::to_vec).collect()
            })
        };
        loop {
            let pass = screen(&mut keys);
            self.unannounced.note(keys.iter().copied());
            let backups = self
                .job
                .backup
                .iter()
                .flat_map(|backup| keys.iter().filter_map(|key| backup.key.of(key)));
            let backups: Vec<_> = backups.collect();
            let all: Vec<_> =
                keys.iter().copied().chain(backups.iter().map(Vec::as_slice)).collect();
            match self.cache.remove(&pass, &all).await? {
                Passage::Done if self.cache.redis().is_some() => return Ok(keys),
                Passage::Done => {
                    // A later read may just have written one of them.
                    self.guard.follow().await?;
                    screen(&mut keys);
                    return Ok(keys);
                }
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

    pub fn note_all(&self, job: &Job) {
        *self.lock() = Changed::all_under(job.key.prefix());
    }

    pub fn notice(&self, job: &Job, reason: Reason) -> Option<Notice> {
        let changed = self.lock();
        (!changed.is_empty()).then(|| Notice {
            reason,
            job: Some(job.family.clone()),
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
