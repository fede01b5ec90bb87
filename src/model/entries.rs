//! What the cache should hold, a batch at a time.

use std::ops::Range;

use super::{RedisType, Words};

/// A batch of entries. It is the unit of comparing and of committing, so its bounds are what
/// keeps each command to Redis short.
#[derive(Debug, Default)]
pub struct Entries {
    words: Words,
    /// For each entry, the index of the word after its last.
    ends: Vec<usize>,
    /// Each of the keys with each of its tags, in the form of [`super::tagging`].
    pub tags: Words,
}

impl Entries {
    /// Redis takes under a millisecond for this many strings, and four times that in Lua.
    pub const MAX_KEYS: usize = 750;
    /// Members and scores cost Redis about as much as keys do.
    pub const MAX_WORDS: usize = 1500;
    /// Copying this much holds Redis for well under a millisecond.
    pub const MAX_BYTES: usize = 256 * 1024;

    /// Adds the entry that `write` appends, key first, unless it returns `Ok(false)` or fails.
    #[inline]
    pub fn try_push<E>(
        &mut self,
        write: impl FnOnce(&mut Words) -> Result<bool, E>,
    ) -> Result<bool, E> {
        let before = self.words.len();
        let outcome = write(&mut self.words);
        match outcome {
            Ok(true) => self.ends.push(self.words.len()),
            _ => self.words.truncate(before),
        }
        outcome
    }

    /// Adds the entry that `write` appends, key first.
    pub fn push(&mut self, write: impl FnOnce(&mut Words)) {
        write(&mut self.words);
        self.ends.push(self.words.len());
    }

    /// An entry with over [`Self::MAX_WORDS`] parts is the last of its batch.
    #[inline]
    pub fn is_full(&self, kind: RedisType) -> bool {
        let has_its_words = match kind {
            // Fields cost Redis half as much. Each key adds five words of commands.
            RedisType::Hash => {
                self.words.len() + 5 * self.len() >= 2 * Self::MAX_WORDS + 500
                    || self
                        .iter()
                        .next_back()
                        .is_some_and(|last| last.parts().len() > Self::MAX_WORDS)
            }
            _ => self.words.len() >= Self::MAX_WORDS,
        };
        has_its_words || self.len() >= Self::MAX_KEYS || self.words.size() >= Self::MAX_BYTES
    }

    /// Moves the entries out, and leaves room for as many again.
    #[must_use]
    pub fn take(&mut self) -> Self {
        let next = Self {
            words: self.words.like(),
            ends: Vec::with_capacity(self.len()),
            tags: self.tags.like(),
        };
        std::mem::replace(self, next)
    }

    pub fn clear(&mut self) {
        self.words.truncate(0);
        self.ends.clear();
        self.tags.truncate(0);
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    #[inline]
    pub fn get(&self, index: usize) -> Entry<'_> {
        let key = index.checked_sub(1).map_or(0, |before| self.ends[before]);
        Entry { words: &self.words, key, first: key + 1, end: self.ends[index] }
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Entry<'_>> + DoubleEndedIterator {
        (0..self.len()).map(|index| self.get(index))
    }
}

/// A key and its value, the latter as the arguments that Redis takes for it: one for a string,
/// members for a set or a list, field and value for a hash, score and member for a sorted set.
///
/// A set's members are distinct, and a sorted set's stand in Redis's own order.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    words: &'a Words,
    key: usize,
    first: usize,
    end: usize,
}

impl<'a> Entry<'a> {
    #[inline]
    pub fn key(&self) -> &'a [u8] {
        self.words.get(self.key)
    }

    #[inline]
    pub fn part(&self, index: usize) -> &'a [u8] {
        self.words.get(self.first + index)
    }

    pub fn parts(&self) -> impl ExactSizeIterator<Item = &'a [u8]> + Clone + use<'a> {
        self.words.slice(self.first..self.end)
    }

    /// The bytes in all parts.
    pub fn size(&self) -> usize {
        self.words.size_of(self.first..self.end)
    }

    /// The number that a sorted set's score stands for.
    pub fn score(part: &[u8]) -> f64 {
        str::from_utf8(part).ok().and_then(|text| text.parse().ok()).unwrap_or(f64::NAN)
    }

    /// The same key with some of the parts.
    #[must_use]
    pub fn piece(&self, parts: Range<usize>) -> Self {
        Self { first: self.first + parts.start, end: self.first + parts.end, ..*self }
    }
}

/// What the cache holds under an entry's key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Found {
    Nothing,
    Same,
    /// Another value of the same Redis type, as an entry's parts. Of a collection, only as much
    /// as it took to see the difference.
    Other(Vec<Vec<u8>>),
    /// A value of another Redis type.
    OtherType,
}
