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
use crate::model::{Entries, Entry, Error, KeyType, Renderer, Result, Words, json};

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

/// One row of a collection.
#[derive(Clone, Copy)]
struct Member<'a> {
    /// The number of its key.
    owner: usize,
    score: f64,
    text: &'a [u8],
}

fn assemble(key_type: KeyType, tagged: bool, rows: &[u8]) -> Result<VecDeque<Entries>> {
    let (mut owners, mut keys, mut members) = (HashMap::new(), Vec::new(), Vec::new());
    let mut tags: HashMap<usize, HashSet<&[u8]>> = HashMap::new();
    let mut words = unframe(rows);
    while let Some(key) = words.next() {
        let owner = *owners.entry(key).or_insert_with(|| {
            keys.push(key);
            keys.len() - 1
        });
        let mut next = || words.next().unwrap_or_default();
        let score = if key_type == KeyType::Zset { Entry::score(next()) } else { 0.0 };
        members.push(Member { owner, score, text: next() });
        if tagged {
            tags.entry(owner).or_default().extend(unframe(next()));
        }
    }
    // It keeps the query's order within each key.
    members.sort_by_key(|member| member.owner);
    let (mut batches, mut filling) = (VecDeque::new(), Entries::default());
    for members in members.chunk_by_mut(|a, b| a.owner == b.owner) {
        let key = keys[members[0].owner];
        tags.get(&members[0].owner).into_iter().flatten().for_each(|pair| filling.tags.push(pair));
        filling.push(|words| {
            words.push(key);
            write_value(key_type, members, words);
        });
        Renderer::check_size(filling.get(filling.len() - 1).size()).map_err(|error| {
            error.within(format_args!("key `{}`", String::from_utf8_lossy(key)))
        })?;
        if filling.is_full(key_type.stored_as()) {
            batches.push_back(std::mem::take(&mut filling));
        }
    }
    batches.extend(Some(filling).filter(|last| !last.is_empty()));
    Ok(batches)
}

/// Writes all of a key's `members`, given in the query's order, as one value.
fn write_value(key_type: KeyType, members: &mut [Member], words: &mut Words) {
    match key_type {
        KeyType::Array => words.write(|out| {
            for (index, element) in members.iter().enumerate() {
                out.push(if index == 0 { b'[' } else { b',' });
                out.extend_from_slice(element.text);
            }
            out.push(b']');
        }),
        KeyType::Set => {
            members.sort_unstable_by_key(|member| member.text);
            members.chunk_by(|a, b| a.text == b.text).for_each(|same| words.push(same[0].text));
        }
        KeyType::Zset => {
            // A member that comes twice keeps its last score, as with ZADD.
            members.sort_by_key(|member| member.text);
            for same in members.chunk_by_mut(|a, b| a.text == b.text) {
                same.fill(same[same.len() - 1]);
            }
            members.sort_by(|a, b| a.score.total_cmp(&b.score));
            for same in members.chunk_by(|a, b| a.text == b.text) {
                words.write(|out| json::write_float(same[0].score, out));
                words.push(same[0].text);
            }
        }
        KeyType::List | KeyType::String | KeyType::Hash => {
            members.iter().for_each(|member| words.push(member.text));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn rows_in_any_order_make_what_redis_would(
            key_type in select(&[KeyType::Array, KeyType::Set, KeyType::Zset, KeyType::List]),
            rows in vec(("[ab]{0,2}", select(&["-Infinity", "-1.5", "0.0", "2.0", "10.0"]), "[12]{1,2}"), 0..40),
        ) {
            let (mut framed, mut by_key) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
            for (key, score, member) in &rows {
                let score_word = Some(*score).filter(|_| key_type == KeyType::Zset);
                [Some(&**key), score_word, Some(member)].into_iter().flatten().for_each(|word| frame(word.as_bytes(), &mut framed));
                by_key.entry(key.as_bytes()).or_default().push((&**member, *score));
            }
            let batches = assemble(key_type, false, &framed).unwrap();
            let entries = Vec::from_iter(batches.iter().flat_map(Entries::iter));
            prop_assert_eq!(entries.len(), by_key.len());
            for entry in entries {
                let rows = &by_key[entry.key()];
                let in_order = Vec::from_iter(rows.iter().map(|row| row.0));
                let mut distinct = Vec::from_iter(BTreeMap::from_iter(rows.iter().copied()));
                let expected = match key_type {
                    KeyType::Array => format!("[{}]", in_order.join(",")),
                    KeyType::Set => Vec::from_iter(distinct.iter().map(|row| row.0)).join(" "),
                    KeyType::Zset => {
                        distinct.sort_by(|a, b| a.1.parse::<f64>().unwrap().total_cmp(&b.1.parse().unwrap()));
                        Vec::from_iter(distinct.iter().flat_map(|row| [row.1, row.0])).join(" ")
                    }
                    _ => in_order.join(" "),
                };
                prop_assert_eq!(Vec::from_iter(entry.parts()).join(&b' '), expected.into_bytes());
            }
        }
    }
}
