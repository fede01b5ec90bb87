//! A job's ledger: every key that it may have in the cache (promise 7).
//!
//! Keys are added before they are written and dropped after they are removed, so whatever
//! happens, the ledger holds too many keys and never too few.

use std::collections::VecDeque;
use std::sync::{Mutex, PoisonError};

use super::index::Index;
use crate::model::{Result, words};
use crate::state::{Change, Chunk, Lease, State};

/// The size of the chunks that compacting writes, before compression.
const CHUNK_BYTES: usize = 256 * 1024;

/// Reads the whole ledger into an index.
pub(super) async fn load(state: Option<&State>, job: &str) -> Result<Index> {
    let (mut index, mut replay) = (Index::new(), Replay::new(state, job));
    while let Some(chunk) = replay.next().await? {
        index.logged.chunks += 1;
        for key in chunk.keys() {
            index.logged.keys += 1;
            match chunk.change {
                Change::Added => index.insert(key),
                Change::Dropped => _ = index.remove(key),
            }
        }
    }
    Ok(index)
}

/// A ledger's chunks, from the first.
pub(super) struct Replay<'a> {
    state: Option<&'a State>,
    job: &'a str,
    page: VecDeque<Chunk>,
    last: i64,
}

impl<'a> Replay<'a> {
    pub fn new(state: Option<&'a State>, job: &'a str) -> Self {
        Self { state, job, page: VecDeque::new(), last: 0 }
    }

    pub async fn next(&mut self) -> Result<Option<Chunk>> {
        if let Some(state) = self.state.filter(|_| self.page.is_empty()) {
            self.page = state.ledger_after(self.job, self.last).await?.into();
            self.last = self.page.back().map_or(self.last, |chunk| chunk.id);
        }
        Ok(self.page.pop_front())
    }
}

/// The lease holder's pen.
pub(super) struct Ledger<'a> {
    state: &'a State,
    lease: &'a Lease,
    waiting: Mutex<Waiting>,
    /// How many chunks this run has written. Whoever holds it is writing the next.
    chunks: tokio::sync::Mutex<u32>,
}

/// Keys to be added, framed, and how many bytes of keys were stored before them.
#[derive(Default)]
struct Waiting {
    keys: Vec<u8>,
    stored: usize,
}

impl<'a> Ledger<'a> {
    pub fn new(state: &'a State, lease: &'a Lease) -> Self {
        Self { state, lease, waiting: Mutex::default(), chunks: tokio::sync::Mutex::new(0) }
    }

    /// Returns when `keys` are on disk. Callers that come during one write share the next.
    pub async fn add(&self, keys: impl Iterator<Item = &[u8]>) -> Result<()> {
        let waiting = || self.waiting.lock().unwrap_or_else(PoisonError::into_inner);
        let needed = {
            let mut waiting = waiting();
            let before = waiting.keys.len();
            keys.for_each(|key| words::frame(key, &mut waiting.keys));
            if waiting.keys.len() == before {
                return Ok(());
            }
            waiting.stored + waiting.keys.len()
        };
        let mut chunks = self.chunks.lock().await;
        if waiting().stored < needed {
            let keys = waiting().keys.clone();
            self.append(&mut chunks, Change::Added, &keys).await?;
            let mut waiting = waiting();
            waiting.keys.drain(..keys.len());
            waiting.stored += keys.len();
        }
        Ok(())
    }

    pub async fn drop_keys(&self, keys: impl Iterator<Item = &[u8]>) -> Result<()> {
        let mut framed = Vec::new();
        keys.for_each(|key| words::frame(key, &mut framed));
        self.append(&mut *self.chunks.lock().await, Change::Dropped, &framed).await
    }

    /// Rewrites the log as the keys of `index`, if it has grown well past them. The old chunks go
    /// last and all at once, so a crash leaves only repeats.
    pub async fn compact(&self, mut index: Index) -> Result<()> {
        let (live, logged) = (index.len(), index.logged);
        if logged.keys <= 2 * live + 1000 && logged.chunks <= live / 20 + 100 {
            return Ok(());
        }
        let mut chunks = self.chunks.lock().await;
        let end = self.lease.chunk_id(*chunks);
        let (mut replay, mut framed) = (Replay::new(Some(self.state), &self.lease.job), Vec::new());
        while let Some(chunk) = replay.next().await?.filter(|chunk| chunk.id < end) {
            chunk
                .keys()
                .filter(|key| index.remove(key))
                .for_each(|key| words::frame(key, &mut framed));
            if framed.len() >= CHUNK_BYTES {
                self.append(&mut chunks, Change::Added, &std::mem::take(&mut framed)).await?;
            }
        }
        self.append(&mut chunks, Change::Added, &framed).await?;
        self.state.trim_ledger(self.lease, end).await
    }

    async fn append(&self, chunks: &mut u32, change: Change, framed: &[u8]) -> Result<()> {
        if framed.is_empty() {
            return Ok(());
        }
        // An attempt that fails may have been stored all the same, so its id is spent.
        *chunks += 1;
        self.state.append_to_ledger(self.lease, *chunks - 1, change, framed).await
    }
}
