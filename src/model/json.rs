//! Cells as JSON.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::{Cell, Kind};

#[inline]
pub fn write_cell(cell: Cell<'_>, out: &mut Vec<u8>) {
    match cell.kind {
        Kind::Null => out.extend_from_slice(b"null"),
        Kind::Json => out.extend_from_slice(cell.bytes),
        Kind::Text => write_text(cell.bytes, out),
        Kind::Bytes => write_text(BASE64_STANDARD.encode(cell.bytes).as_bytes(), out),
    }
}

/// Appends UTF-8 `text` as a JSON string.
#[inline]
pub fn write_text(text: &[u8], out: &mut Vec<u8>) {
    // Most text needs no escape. A fold without an early exit compiles to vector instructions.
    let special = |byte: &u8| (*byte < 0x20) | (*byte == b'"') | (*byte == b'\\');
    if text.iter().fold(false, |found, byte| found | special(byte)) {
        match str::from_utf8(text) {
            // Checking alone is many times as quick as mending.
            Ok(text) => write(&text, out),
            Err(_) => write(&String::from_utf8_lossy(text), out),
        }
    } else {
        out.push(b'"');
        out.extend_from_slice(text);
        out.push(b'"');
    }
}

/// Appends the shortest text that reads back as `number`. JSON has no infinities and no NaN, so
/// those are text, spelled as in PostgreSQL and JavaScript.
pub fn write_float(number: f64, out: &mut Vec<u8>) -> Kind {
    if number.is_finite() {
        write(&number, out);
        return Kind::Json;
    }
    out.extend_from_slice(match number {
        f64::INFINITY => b"Infinity",
        f64::NEG_INFINITY => b"-Infinity",
        _ => b"NaN",
    });
    Kind::Text
}

/// The kind of text that is meant to be JSON, from a database that does not enforce it.
pub fn kind_of_document(text: &[u8]) -> Kind {
    match serde_json::from_slice::<serde::de::IgnoredAny>(text) {
        Ok(_) => Kind::Json,
        Err(_) => Kind::Text,
    }
}

fn write(value: &impl serde::Serialize, out: &mut Vec<u8>) {
    serde_json::to_writer(out, value).expect("a string or a number always goes into a Vec");
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn text_is_written_as_serde_json_writes_it(text in "(?s).{0,8}|[a\"\\\\\\x00-\\x20]{0,80}") {
            let mut out = Vec::new();
            write_text(text.as_bytes(), &mut out);
            prop_assert_eq!(out, serde_json::to_vec(&text).unwrap());
        }

        #[test]
        fn a_float_reads_back(number in prop::num::f64::ANY) {
            let mut out = Vec::new();
            let kind = write_float(number, &mut out);
            let read: f64 = str::from_utf8(&out).unwrap().parse().unwrap();
            prop_assert!(read == number || read.is_nan() && number.is_nan());
            prop_assert_eq!(kind, kind_of_document(&out));
        }
    }
}
