//! A job's ledger: every key that it may have in the cache (promise 7), and their tags.
//!
//! Records are added before keys are written and dropped after they are removed, so whatever
//! happens, the ledger holds too many and never too few.

use std::collections::VecDeque;

use futures_util::{Stream, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::{MappedMutexGuard, MutexGuard};

use super::index::Index;
use crate::model::{Result, Words, words};
use crate::state::{Book, Change, Chunk, ChunkId, Lease, State};

/// How many records a listing yields at once.
const PAGE: usize = 12_800;
/// A selection of up to so many bytes is listed from memory, and not by a second read of the log.
const MOST_KEPT: usize = 4 * 1024 * 1024;

/// One of a job's logs, to read. Only a plan can be without a state database.
#[derive(Clone, Copy)]
pub(super) struct Log<'a> {
    pub state: Option<&'a State>,
    pub job: &'a str,
    pub book: Book,
}

impl<'a> Log<'a> {
    pub async fn load(self) -> Result<Index> {
        let (mut index, mut replay) = (Index::new(), self.replay());
        while let Some(chunk) = replay.next().await? {
            apply(&mut index, &chunk);
        }
        Ok(index)
    }

    /// The records that are `wanted`, and their listing. It stops early once there are more than `limit`.
    pub async fn select(
        self,
        wanted: impl Fn(&[u8]) -> bool,
        limit: u64,
    ) -> Result<(Index, Unseen<'a>)> {
        let (mut index, mut replay, mut kept, mut size) =
            (Index::new(), self.replay(), VecDeque::new(), 0);
        while index.len() <= limit
            && let Some(chunk) = replay.next().await?
        {
            let chunk = chunk.only(&wanted);
            apply(&mut index, &chunk);
            size += chunk.size();
            kept.extend(Some(chunk).filter(|chunk| chunk.size() > 0 && size <= MOST_KEPT));
        }
        let mut listing = self.unseen(&index);
        if size <= MOST_KEPT {
            listing.replay = Replay { page: kept, ..Self { state: None, ..self }.replay() };
        }
        Ok((index, listing))
    }

    /// Lists the records of `index` that have not been sighted: it holds only their hashes.
    pub fn unseen(self, index: &Index) -> Unseen<'a> {
        Unseen { replay: self.replay(), left: index.len() - index.seen() }
    }

    /// Every chunk of records that were ever added, which is quicker to get than what is left.
    pub fn ever_added(self) -> impl Stream<Item = Result<Chunk>> + use<'a> {
        let chunks = stream::try_unfold(self.replay(), |mut replay| async {
            Ok(replay.next().await?.map(|chunk| (chunk, replay)))
        });
        chunks.try_filter(|chunk| std::future::ready(chunk.change == Change::Added))
    }

    fn replay(self) -> Replay<'a> {
        Replay { log: self, page: VecDeque::new(), last: (0, 0) }
    }
}

fn apply(index: &mut Index, chunk: &Chunk) {
    let mut count = 0;
    let records = chunk.records().inspect(|_| count += 1);
    match chunk.change {
        Change::Added => index.insert_all(records),
        Change::Dropped => records.for_each(|record| _ = index.remove(record)),
    }
    index.logged.chunks += 1;
    index.logged.records += count;
}

struct Replay<'a> {
    log: Log<'a>,
    page: VecDeque<Chunk>,
    last: ChunkId,
}

impl Replay<'_> {
    async fn next(&mut self) -> Result<Option<Chunk>> {
        if let Some(state) = self.log.state.filter(|_| self.page.is_empty()) {
            self.page = state.ledger_after(self.log.job, self.log.book, self.last).await?.into();
            self.last = self.page.back().map_or(self.last, |chunk| chunk.id);
        }
        Ok(self.page.pop_front())
    }
}

pub(super) struct Unseen<'a> {
    replay: Replay<'a>,
    left: u64,
}

impl Unseen<'_> {
    /// The next records, each once.
    pub async fn next(&mut self, index: &mut Index) -> Result<Option<Words>> {
        let mut page = Words::default();
        while self.left > 0
            && page.len() < PAGE
            && let Some(chunk) = self.replay.next().await?
        {
            for record in chunk.records().filter(|record| index.claim_unseen(record)) {
                page.push(record);
                self.left -= 1;
            }
        }
        Ok(Some(page).filter(|page| !page.is_empty()))
    }
}

/// A log in memory, kept from one lease to the next. So a job whose rows keep changing knows its
/// own keys without loading its ledger each time.
pub(super) struct Mirror {
    index: Index,
    /// The last chunk that it has had.
    last: ChunkId,
    /// The lease, and how many chunks that had written, when it was last brought up to date.
    as_of: ChunkId,
}

impl Default for Mirror {
    fn default() -> Self {
        Self { index: Index::new(), last: (0, 0), as_of: (0, 0) }
    }
}

/// The lease holder's pen for one log.
pub(super) struct Ledger<'a> {
    state: &'a State,
    lease: &'a Lease,
    book: Book,
    waiting: Mutex<Waiting>,
    /// How many chunks this lease has written. Whoever holds it is writing the next.
    chunks: tokio::sync::Mutex<i64>,
}

/// Records to be added, framed, and how many bytes of records were stored before them.
#[derive(Default)]
struct Waiting {
    records: Vec<u8>,
    stored: usize,
}

impl<'a> Ledger<'a> {
    pub fn new(state: &'a State, lease: &'a Lease, book: Book) -> Self {
        Self { state, lease, book, waiting: Mutex::default(), chunks: tokio::sync::Mutex::new(0) }
    }

    /// Loads the log, and rewrites it if it has grown well past its records. Nothing else may
    /// write under this lease before or meanwhile. The old chunks go last and all at once, so a
    /// crash leaves only repeats.
    pub async fn load_and_tidy(&self) -> Result<Index> {
        let log = Log { state: Some(self.state), job: &self.lease.job, book: self.book };
        let mut index = log.load().await?;
        let (live, logged) = (index.len(), index.logged);
        if logged.records <= 2 * live + 1000 && logged.chunks <= live / 20 + 100 {
            return Ok(index);
        }
        let mut all = log.unseen(&index);
        while let Some(records) = all.next(&mut index).await? {
            self.add(records.iter()).await?;
        }
        self.state.trim_ledger(self.lease, self.book).await?;
        drop(index);
        log.load().await
    }

    /// Brings `mirror` up to date, and returns its records.
    pub async fn reflect<'m>(
        &self,
        mirror: &'m tokio::sync::Mutex<Mirror>,
    ) -> Result<MappedMutexGuard<'m, Index>> {
        let (mut mirror, chunks) = (mirror.lock().await, self.chunks.lock().await);
        while mirror.as_of != (self.lease.epoch, *chunks) {
            let log = Log { state: Some(self.state), job: &self.lease.job, book: self.book };
            let mut replay = Replay { last: (mirror.last.0, mirror.last.1 - 1), ..log.replay() };
            if mirror.last != (0, 0)
                && replay.next().await?.is_none_or(|chunk| chunk.id != mirror.last)
            {
                // The log has been rewritten.
                *mirror = Mirror::default();
                continue;
            }
            while let Some(chunk) = replay.next().await? {
                apply(&mut mirror.index, &chunk);
                mirror.last = chunk.id;
            }
            mirror.as_of = (self.lease.epoch, *chunks);
        }
        Ok(MutexGuard::map(mirror, |mirror| &mut mirror.index))
    }

    /// Returns when `records` are on disk. Callers that come during one write share the next.
    pub async fn add(&self, records: impl Iterator<Item = &[u8]>) -> Result<()> {
        let waiting = || self.waiting.lock();
        let needed = {
            let mut waiting = waiting();
            let before = waiting.records.len();
            records.for_each(|record| words::frame(record, &mut waiting.records));
            if waiting.records.len() == before {
                return Ok(());
            }
            waiting.stored + waiting.records.len()
        };
        let mut chunks = self.chunks.lock().await;
        if waiting().stored < needed {
            let records = waiting().records.clone();
            self.append(&mut chunks, Change::Added, &records).await?;
            let mut waiting = waiting();
            waiting.records.drain(..records.len());
            waiting.stored += records.len();
        }
        Ok(())
    }

    /// Drops `records`. An [`Self::add`] that begins after they were listed lands after this.
    pub async fn drop_all(&self, records: impl Iterator<Item = &[u8]>) -> Result<()> {
        let mut chunks = self.chunks.lock().await;
        let mut framed = Vec::new();
        records.for_each(|record| words::frame(record, &mut framed));
        if framed.is_empty() {
            Ok(())
        } else {
            self.append(&mut chunks, Change::Dropped, &framed).await
        }
    }

    async fn append(&self, chunks: &mut i64, change: Change, framed: &[u8]) -> Result<()> {
        // An attempt that fails may have been stored all the same, so its number is spent.
        *chunks += 1;
        self.state.append_to_ledger(self.lease, self.book, *chunks, change, framed).await
    }
}
