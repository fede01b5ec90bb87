//! Collections that are too large for one command (promise 8).

use std::ops::Range;

use crate::model::{Entries, Entry, RedisType};

/// Whether `entry` has to be read and written in pieces.
pub(super) fn is_large(kind: RedisType, entry: Entry<'_>) -> bool {
    kind != RedisType::String
        && (entry.parts().len() > Entries::MAX_WORDS || entry.size() > Entries::MAX_BYTES)
}

/// Cuts `entry`'s parts into runs of whole members, none much larger than a batch.
pub(super) fn pieces(kind: RedisType, entry: Entry<'_>) -> Vec<Range<usize>> {
    let (mut all, mut start) = (Vec::new(), 0);
    let parts = entry.parts().len();
    for end in (kind.stride()..=parts).step_by(kind.stride()) {
        let full = end - start >= Entries::MAX_WORDS
            || entry.piece(start..end).size() >= Entries::MAX_BYTES;
        if full || end == parts {
            all.push(start..end);
            start = end;
        }
    }
    all
}

/// The command that counts the members of a collection.
pub(super) fn length_command(kind: RedisType) -> &'static str {
    match kind {
        RedisType::String => "STRLEN",
        RedisType::Hash => "HLEN",
        RedisType::Set => "SCARD",
        RedisType::Zset => "ZCARD",
        RedisType::List => "LLEN",
    }
}
