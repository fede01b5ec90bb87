//! Gathering a collection's rows, which come in any order, by key.
//!
//! Members go into partitions by the hash of their key, and past a budget to a temporary file.
//! When the read is complete, a few partitions at a time become entries. So memory holds the
//! budget, a 256th of the job, and its largest key.

use std::collections::VecDeque;

use hashbrown::{HashMap, HashSet};
use xxhash_rust::xxh3::xxh3_64;

use super::scratch::{Scratch, Stretch};
use crate::model::words::{frame, unframe};
use crate::model::{Entries, Entry, Error, KeyType, Renderer, Result, Words};

const PARTITIONS: usize = 256;
/// Bytes held in memory before all go to the file.
const BUDGET: usize = 24 * 1024 * 1024;
/// Bytes turned into entries at once, unless one partition has more.
const STEP: usize = 2 * 1024 * 1024;
/// A partition this large holds a key that no cache takes, or a job of 256 GiB.
const LARGEST_PARTITION: u64 = 1024 * 1024 * 1024;

pub(super) struct Groups {
    key_type: KeyType,
    tagged: bool,
    partitions: Vec<Partition>,
    in_memory: usize,
    file: Scratch,
}

/// Framed words: for each row its key, its score if it has one, its member, and in a job with
/// tags one word of all its tags, each framed.
#[derive(Clone, Default)]
struct Partition {
    /// Where its earlier rows are in the file.
    spilled: Vec<Stretch>,
    tail: Vec<u8>,
    size: u64,
}

impl Groups {
    pub fn new(key_type: KeyType, tagged: bool) -> Self {
        Self {
            key_type,
            tagged,
            partitions: vec![Partition::default(); PARTITIONS],
            in_memory: 0,
            file: Scratch::default(),
        }
    }

    /// Adds one row's key, member and tags.
    pub fn add(&mut self, row: Entry<'_>, tags: &Words) -> Result<()> {
        let partition = &mut self.partitions[xxh3_64(row.key()) as usize % PARTITIONS];
        let before = partition.tail.len();
        frame(row.key(), &mut partition.tail);
        row.parts().for_each(|part| frame(part, &mut partition.tail));
        if self.tagged {
            let mut all = Vec::new();
            tags.iter().for_each(|pair| frame(pair, &mut all));
            frame(&all, &mut partition.tail);
        }
        self.in_memory += partition.tail.len() - before;
        partition.size += (partition.tail.len() - before) as u64;
        if partition.size > LARGEST_PARTITION {
            let key = String::from_utf8_lossy(row.key());
            return Err(Error::permanent(format!("the rows of key `{key}` come to over 1 GiB"))
                .help("spread them over several keys"));
        }
        if self.in_memory > BUDGET {
            self.spill()?;
        }
        Ok(())
    }

    /// Turns some partitions into batches. Returns itself too, if there are more.
    pub async fn assemble_some(mut self) -> Result<(VecDeque<Entries>, Option<Self>)> {
        // Sorting one huge key takes seconds, which the runtime's threads cannot spare.
        let assembling = tokio::task::spawn_blocking(move || {
            let mut rows = Vec::new();
            while rows.len() < STEP
                && let Some(partition) = self.partitions.pop()
            {
                self.read(&partition, &mut rows)?;
            }
            let batches = assemble(self.key_type, self.tagged, &rows)?;
            Ok((batches, Some(self).filter(|groups| !groups.partitions.is_empty())))
        });
        assembling.await.map_err(Error::permanent)?
    }

    fn spill(&mut self) -> Result<()> {
        for partition in self.partitions.iter_mut().filter(|partition| !partition.tail.is_empty()) {
            partition.spilled.push(self.file.write(&std::mem::take(&mut partition.tail))?);
        }
        self.in_memory = 0;
        Ok(())
    }

    fn read(&self, partition: &Partition, rows: &mut Vec<u8>) -> Result<()> {
        rows.reserve(partition.size as usize);
        partition.spilled.iter().try_for_each(|stretch| self.file.read(*stretch, rows))?;
        rows.extend_from_slice(&partition.tail);
        Ok(())
    }
}

fn assemble(key_type: KeyType, tagged: bool, rows: &[u8]) -> Result<VecDeque<Entries>> {
    let mut by_key: HashMap<&[u8], Vec<&[u8]>> = HashMap::new();
    let mut tags_by_key: HashMap<&[u8], HashSet<&[u8]>> = HashMap::new();
    let mut words = unframe(rows);
    while let Some(key) = words.next() {
        by_key.entry(key).or_default().extend(words.by_ref().take(key_type.stored_as().stride()));
        if tagged {
            tags_by_key.entry(key).or_default().extend(words.next().into_iter().flat_map(unframe));
        }
    }
    let (mut batches, mut filling) = (VecDeque::new(), Entries::default());
    for (key, parts) in by_key {
        tags_by_key.get(key).into_iter().flatten().for_each(|pair| filling.tags.push(pair));
        filling.push(|words| {
            words.push(key);
            write_value(key_type, parts, words);
        });
        Renderer::check_size(filling.get(filling.len() - 1).size()).map_err(|error| {
            error.within(format_args!("key `{}`", String::from_utf8_lossy(key)))
        })?;
        if filling.is_full() {
            batches.push_back(std::mem::take(&mut filling));
        }
    }
    batches.extend(Some(filling).filter(|last| !last.is_empty()));
    Ok(batches)
}

/// Writes the parts of all of a key's rows, given in the query's order, as one value.
fn write_value(key_type: KeyType, mut parts: Vec<&[u8]>, words: &mut Words) {
    match key_type {
        KeyType::Array => {
            return words.write(|out| {
                for (index, element) in parts.iter().enumerate() {
                    out.push(if index == 0 { b'[' } else { b',' });
                    out.extend_from_slice(element);
                }
                out.push(b']');
            });
        }
        KeyType::Set => {
            parts.sort_unstable();
            parts.dedup();
        }
        KeyType::Zset => {
            // A member that comes twice keeps its last score, as with ZADD.
            let scores: HashMap<&[u8], &[u8]> =
                parts.chunks_exact(2).map(|pair| (pair[1], pair[0])).collect();
            let mut ranked: Vec<_> = scores
                .into_iter()
                .map(|(member, text)| (Entry::score(text), member, text))
                .collect();
            ranked.sort_unstable_by(|a, b| a.0.total_cmp(&b.0).then_with(|| a.1.cmp(b.1)));
            parts.clear();
            parts.extend(ranked.into_iter().flat_map(|(_, member, score)| [score, member]));
        }
        KeyType::List | KeyType::String | KeyType::Hash => {}
    }
    parts.into_iter().for_each(|part| words.push(part));
}
