//! Many byte strings in one buffer, so that a batch costs two allocations and not one a string.

use std::ops::Range;

/// A list of byte strings: keys, cells or the arguments of a command.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Words {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Words {
    /// An empty list with room for what `self` holds, since batches of a job are much alike.
    #[must_use]
    pub fn like(&self) -> Self {
        // One huge word says nothing of the next.
        let size = self.bytes.len().min(1024 * 1024);
        Self {
            bytes: Vec::with_capacity(size + size / 8),
            ends: Vec::with_capacity(self.ends.len()),
        }
    }

    pub fn push(&mut self, word: &[u8]) {
        self.write(|out| out.extend_from_slice(word));
    }

    /// Adds the word that `write` appends to the buffer.
    pub fn write<T>(&mut self, write: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let outcome = write(&mut self.bytes);
        self.ends.push(self.bytes.len());
        outcome
    }

    pub fn truncate(&mut self, len: usize) {
        self.ends.truncate(len);
        self.bytes.truncate(self.ends.last().copied().unwrap_or(0));
    }

    #[inline]
    pub fn get(&self, index: usize) -> &[u8] {
        &self.bytes[self.start(index)..self.ends[index]]
    }

    pub fn slice(&self, range: Range<usize>) -> impl ExactSizeIterator<Item = &[u8]> + Clone {
        range.map(|index| self.get(index))
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> + Clone {
        self.slice(0..self.len())
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// The bytes in all words.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// The bytes in the words of `range`.
    pub fn size_of(&self, range: Range<usize>) -> usize {
        self.start(range.end) - self.start(range.start)
    }

    #[inline]
    fn start(&self, index: usize) -> usize {
        index.checked_sub(1).map_or(0, |before| self.ends[before])
    }
}

impl<'a> FromIterator<&'a [u8]> for Words {
    fn from_iter<I: IntoIterator<Item = &'a [u8]>>(words: I) -> Self {
        let mut all = Self::default();
        words.into_iter().for_each(|word| all.push(word));
        all
    }
}

/// Appends `word` in the stored form: its length as a little-endian `u32`, then its bytes.
///
/// The renderer refuses keys and values long before their length could overflow.
pub fn frame(word: &[u8], out: &mut Vec<u8>) {
    out.extend_from_slice(&(word.len() as u32).to_le_bytes());
    out.extend_from_slice(word);
}

/// As [`frame`], for the word that `write` appends. If that returns `false`, there is none.
#[inline]
pub fn frame_with(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>) -> bool) -> Option<&[u8]> {
    let start = out.len();
    out.extend_from_slice(&[0; 4]);
    if !write(out) {
        out.truncate(start);
        return None;
    }
    let (length, word) = out[start..].split_at_mut(4);
    length.copy_from_slice(&(word.len() as u32).to_le_bytes());
    Some(word)
}

/// The words that [`frame`] wrote to `bytes`.
pub fn unframe(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (length, rest) = bytes.split_first_chunk()?;
        let (word, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        bytes = rest;
        Some(word)
    })
}
