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

pub(super) enum Sighting {
    /// The ledger has the key.
    Known,
    New,
    /// This run has made the key before.
    Again,
}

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
    pub keys: u64,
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

    /// Notes a key of the ledger.
    pub fn insert(&mut self, key: &[u8]) {
        let (hash, entry) = self.entry(key);
        entry.or_insert(hash);
    }

    /// Returns whether the key was there.
    pub fn remove(&mut self, key: &[u8]) -> bool {
        match self.entry(key).1 {
            Entry::Occupied(slot) => _ = slot.remove(),
            Entry::Vacant(_) => return false,
        }
        true
    }

    /// Notes that the source calls for `key`.
    #[inline]
    pub fn sight(&mut self, key: &[u8]) -> Sighting {
        let sighting = match self.entry(key) {
            (_, Entry::Occupied(slot)) if slot.get() & SEEN != 0 => return Sighting::Again,
            (_, Entry::Occupied(slot)) => {
                *slot.into_mut() |= SEEN;
                Sighting::Known
            }
            (hash, Entry::Vacant(slot)) => {
                slot.insert(hash | SEEN);
                self.new += 1;
                Sighting::New
            }
        };
        self.seen += 1;
        sighting
    }

    /// Whether `key` is in the ledger and the source did not call for it. It says so only once.
    pub fn claim_gone(&mut self, key: &[u8]) -> bool {
        match self.entry(key).1 {
            Entry::Occupied(slot) if slot.get() & SEEN == 0 => *slot.into_mut() |= SEEN,
            _ => return false,
        }
        true
    }

    #[inline]
    fn entry(&mut self, key: &[u8]) -> (u64, Entry<'_, u64>) {
        let hash = xxh3_64_with_seed(key, self.seed) & !SEEN;
        // The table goes by the lowest and the highest bits, so the shard takes from the middle.
        let spread = |slot: &u64| slot & !SEEN | slot >> 31 & 1;
        let shard = &mut self.shards[(hash >> 32) as usize % SHARDS];
        (hash, shard.entry(spread(&hash), |slot| slot & !SEEN == hash, spread))
    }
}
