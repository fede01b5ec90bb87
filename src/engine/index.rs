//! A job's keys during a run, as hashes: nine to eighteen bytes a key, however long it is.
//!
//! Two keys with one hash would pass for duplicates and fail the run. With ten million keys that
//! happens once in 180,000 runs, and the next run has another seed.

use hashbrown::HashTable;
use hashbrown::hash_table::Entry;
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// A table that grows holds its old and its new self at once. With many, that is little.
const SHARDS: usize = 64;
/// The bit of a slot that is not hash.
const SEEN: u64 = 1;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Sighting {
    /// The ledger has the key.
    Known,
    New,
    /// This run has made the key before.
    Again,
}

#[derive(Clone)]
pub(super) struct Index {
    shards: Vec<HashTable<u64>>,
    seed: u64,
    seen: u64,
    new: u64,
    /// How long the ledger's log was when it was loaded.
    pub logged: Logged,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Logged {
    pub chunks: u64,
    pub records: u64,
}

impl Index {
    pub fn new() -> Self {
        let shards = vec![HashTable::new(); SHARDS];
        Self { shards, seed: fastrand::u64(..), seen: 0, new: 0, logged: Logged::default() }
    }

    pub fn len(&self) -> u64 {
        self.shards.iter().map(|shard| shard.len() as u64).sum()
    }

    /// How many keys this run has made.
    pub fn seen(&self) -> u64 {
        self.seen
    }

    /// How many of those the ledger lacked.
    pub fn new_keys(&self) -> u64 {
        self.new
    }

    /// Notes a key of the ledger. Returns whether it was new.
    pub fn insert(&mut self, key: &[u8]) -> bool {
        self.insert_hash(self.hash(key))
    }

    /// As [`Self::insert`] for each, but quicker for the reason that [`Self::sight`] gives.
    pub fn insert_all<'a>(&mut self, keys: impl Iterator<Item = &'a [u8]>) {
        let hashes: Vec<_> = keys.map(|key| self.hash(key)).collect();
        hashes.into_iter().for_each(|hash| _ = self.insert_hash(hash));
    }

    #[inline]
    fn insert_hash(&mut self, hash: u64) -> bool {
        let Entry::Vacant(slot) = self.entry(hash) else { return false };
        slot.insert(hash);
        true
    }

    pub fn contains(&self, key: &[u8]) -> bool {
        self.find(key).is_some()
    }

    pub fn has_seen(&self, key: &[u8]) -> bool {
        self.find(key).is_some_and(|slot| slot & SEEN != 0)
    }

    fn find(&self, key: &[u8]) -> Option<&u64> {
        let hash = self.hash(key);
        self.shards[shard(hash)].find(spread(&hash), |slot| slot & !SEEN == hash)
    }

    /// Returns whether the key was there.
    pub fn remove(&mut self, key: &[u8]) -> bool {
        match self.entry(self.hash(key)) {
            Entry::Occupied(slot) => _ = slot.remove(),
            Entry::Vacant(_) => return false,
        }
        true
    }

    /// Notes that the source calls for `keys`.
    pub fn sight<'a>(&mut self, keys: impl Iterator<Item = &'a [u8]>) -> Vec<Sighting> {
        // With the hashes at hand, the processor waits for several slots' memory at once.
        let hashes: Vec<_> = keys.map(|key| self.hash(key)).collect();
        hashes.into_iter().map(|hash| self.sight_one(hash)).collect()
    }

    #[inline]
    fn sight_one(&mut self, hash: u64) -> Sighting {
        let sighting = match self.entry(hash) {
            Entry::Occupied(slot) if slot.get() & SEEN != 0 => return Sighting::Again,
            Entry::Occupied(slot) => {
                *slot.into_mut() |= SEEN;
                Sighting::Known
            }
            Entry::Vacant(slot) => {
                slot.insert(hash | SEEN);
                self.new += 1;
                Sighting::New
            }
        };
        self.seen += 1;
        sighting
    }

    /// Takes back the sighting of a key that the ledger has.
    pub fn unsee(&mut self, key: &[u8]) {
        if let Entry::Occupied(slot) = self.entry(self.hash(key)) {
            *slot.into_mut() &= !SEEN;
            self.seen -= 1;
        }
    }

    /// Likewise of one that it lacks.
    pub fn forget_new(&mut self, key: &[u8]) {
        if self.remove(key) {
            (self.seen, self.new) = (self.seen - 1, self.new - 1);
        }
    }

    /// Whether `key` is in the ledger and the source did not call for it. It says so only once.
    pub fn claim_unseen(&mut self, key: &[u8]) -> bool {
        match self.entry(self.hash(key)) {
            Entry::Occupied(slot) if slot.get() & SEEN == 0 => *slot.into_mut() |= SEEN,
            _ => return false,
        }
        true
    }

    #[inline]
    fn hash(&self, key: &[u8]) -> u64 {
        xxh3_64_with_seed(key, self.seed) & !SEEN
    }

    #[inline]
    fn entry(&mut self, hash: u64) -> Entry<'_, u64> {
        self.shards[shard(hash)].entry(spread(&hash), |slot| slot & !SEEN == hash, spread)
    }
}

/// A table goes by the lowest and the highest bits, so this takes from the middle.
fn shard(hash: u64) -> usize {
    (hash >> 32) as usize % SHARDS
}

/// A slot's hash for its table, with another bit of hash in place of [`SEEN`].
fn spread(slot: &u64) -> u64 {
    slot & !SEEN | slot >> 31 & 1
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, ..crate::seeded() })]

        #[test]
        fn it_agrees_with_sets_of_the_keys(log in vec((0..999_u16, any::<bool>()), 0..3000), read in vec(0..999_u16, 0..999)) {
            let (mut index, mut ledger, mut seen) = (Index::new(), HashSet::new(), HashSet::new());
            for (key, added) in log {
                if added {
                    index.insert(&key.to_le_bytes());
                    ledger.insert(key);
                } else {
                    prop_assert_eq!(index.remove(&key.to_le_bytes()), ledger.remove(&key));
                }
            }
            for key in read {
                let expected = match (seen.insert(key), ledger.contains(&key)) {
                    (false, _) => Sighting::Again,
                    (true, true) => Sighting::Known,
                    (true, false) => Sighting::New,
                };
                prop_assert_eq!(index.sight([&key.to_le_bytes()[..]].into_iter()), [expected]);
            }
            prop_assert_eq!(index.new_keys() as usize, seen.difference(&ledger).count());
            let gone: Vec<_> = (0..999_u16).chain(0..999).filter(|key| index.claim_unseen(&key.to_le_bytes())).collect();
            prop_assert_eq!(gone.len() as u64, index.len() - index.seen());
            prop_assert_eq!(HashSet::from_iter(gone), &ledger - &seen);
        }
    }
}
