//! Which of a Cluster's slots a key is in.

use crc::{CRC_16_XMODEM, Crc};

pub(super) const SLOTS: u16 = 16384;

static CRC: Crc<u16> = Crc::<u16>::new(&CRC_16_XMODEM);

/// A key's hash tag, if it has one, decides alone.
pub(super) fn of(key: &[u8]) -> u16 {
    let tag = memchr::memchr(b'{', key).and_then(|open| {
        let after = &key[open + 1..];
        Some(&after[..memchr::memchr(b'}', after)?]).filter(|tag| !tag.is_empty())
    });
    CRC.checksum(tag.unwrap_or(key)) % SLOTS
}

/// A hash tag, braces included, that puts a key into `slot`. Each slot has one below 110,000.
pub(super) fn tag_for(slot: u16) -> String {
    let fits = |number: &u32| of(itoa::Buffer::new().format(*number).as_bytes()) == slot;
    format!("{{{}}}", (0..u32::MAX).find(fits).unwrap_or_default())
}
