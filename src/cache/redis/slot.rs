//! Which of a Cluster's slots a key is in.

use crc::{CRC_16_XMODEM, Crc};

pub(super) const SLOTS: u16 = 16384;

static CRC: Crc<u16> = Crc::<u16>::new(&CRC_16_XMODEM);

pub(super) fn of(key: &[u8]) -> u16 {
    CRC.checksum(hashed(key)) % SLOTS
}

/// A key's hash tag, if it has one, decides alone.
fn hashed(key: &[u8]) -> &[u8] {
    let tag = memchr::memchr(b'{', key).and_then(|open| {
        let after = &key[open + 1..];
        Some(&after[..memchr::memchr(b'}', after)?]).filter(|tag| !tag.is_empty())
    });
    tag.unwrap_or(key)
}

/// A key that starts with `prefix`, in the slot of `key`, unless that has a stray brace.
pub(super) fn beside(prefix: &str, key: &[u8]) -> Option<Vec<u8>> {
    let tag = Some(hashed(key)).filter(|tag| !tag.contains(&b'}'))?;
    Some([prefix.as_bytes(), b"{", tag, b"}"].concat())
}

/// The lowest number that is in one of the slots that `fit`. Each slot has one below 110,000.
pub(super) fn first_number(fits: impl Fn(u16) -> bool) -> u32 {
    (0..110_000)
        .find(|number| fits(of(itoa::Buffer::new().format(*number).as_bytes())))
        .unwrap_or_default()
}

/// A hash tag, braces included, that puts a key into `slot`.
pub(super) fn tag_for(slot: u16) -> String {
    format!("{{{}}}", first_number(|other| other == slot))
}
