//! From a value in the binary log to the text that a query returns for it.

use std::io::Write;

use mysql_async::Value;
use mysql_async::binlog::value::BinlogValue;

use crate::source::changes::tap::Datum;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Column {
    pub place: usize,
    form: Form,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Form {
    /// The log need not say whether it has a sign.
    Integer {
        bits: u32,
        is_unsigned: bool,
    },
    Decimal,
    /// UTF-8, or bytes.
    Verbatim,
    /// In a character set that has ASCII where UTF-8 has it.
    Legacy,
    /// The log leaves out its final zeros.
    Binary(usize),
    /// MariaDB's, which is logged as a `Binary` of 16.
    Uuid,
    Date,
    Enum(Vec<String>),
}

impl Column {
    /// `None` for a type that keys cannot be told or narrowed by. `kind` is as in `int(11) unsigned`.
    pub fn of(place: usize, kind: &str, charset: &str) -> Option<Self> {
        let (name, rest) = kind.split_once(['(', ' ']).unwrap_or((kind, ""));
        let integer = |bits| Form::Integer { bits, is_unsigned: rest.contains("unsigned") };
        let form = match name {
            "tinyint" => integer(8),
            "smallint" => integer(16),
            "mediumint" => integer(24),
            "int" => integer(32),
            "bigint" => integer(64),
            "decimal" => Form::Decimal,
            "date" => Form::Date,
            "uuid" => Form::Uuid,
            "binary" => Form::Binary(rest.trim_end_matches(')').parse().ok()?),
            "varbinary" => Form::Verbatim,
            "enum" => Form::Enum(labels(rest)?),
            "char" | "varchar" | "tinytext" | "text" | "mediumtext" | "longtext" => match charset {
                "utf8" | "utf8mb3" | "utf8mb4" => Form::Verbatim,
                "ucs2" | "utf16" | "utf16le" | "utf32" | "swe7" => return None,
                _ => Form::Legacy,
            },
            _ => return None,
        };
        Some(Self { place, form })
    }

    pub fn write(&self, value: &BinlogValue<'_>, out: &mut Vec<u8>) -> Datum {
        let BinlogValue::Value(value) = value else { return Datum::Opaque };
        let padded = |bytes: &[u8], length: usize| {
            Vec::from_iter(bytes.iter().copied().chain(std::iter::repeat(0)).take(length))
        };
        match (&self.form, value) {
            (_, Value::NULL) => return Datum::Null,
            (Form::Integer { bits, is_unsigned }, Value::Int(number)) => {
                let high = number << (64 - bits);
                _ = if *is_unsigned {
                    write!(out, "{}", high as u64 >> (64 - bits))
                } else {
                    write!(out, "{}", high >> (64 - bits))
                };
            }
            (Form::Integer { .. }, Value::UInt(number)) => _ = write!(out, "{number}"),
            (Form::Decimal | Form::Verbatim, Value::Bytes(bytes)) => out.extend_from_slice(bytes),
            (Form::Legacy, Value::Bytes(bytes)) if bytes.is_ascii() => out.extend_from_slice(bytes),
            (Form::Binary(length), Value::Bytes(bytes)) => out.extend(padded(bytes, *length)),
            (Form::Uuid, Value::Bytes(bytes)) => out.extend(uuid(&padded(bytes, 16)).bytes()),
            (Form::Date, Value::Date(year, month, day, ..)) => {
                _ = write!(out, "{year:04}-{month:02}-{day:02}")
            }
            (Form::Enum(labels), Value::Int(number)) => match labels.get(*number as usize) {
                Some(label) => out.extend_from_slice(label.as_bytes()),
                None => return Datum::Opaque,
            },
            _ => return Datum::Opaque,
        }
        Datum::Written
    }
}

/// Of 16 `bytes`.
pub(super) fn uuid(bytes: &[u8]) -> String {
    [0..4, 4..6, 6..8, 8..10, 10..16].map(|part| hex::encode(&bytes[part])).join("-")
}

/// Those of `'a','it''s')`, by their numbers. The catalog has no room for emoji, and writes `?`.
fn labels(list: &str) -> Option<Vec<String>> {
    let list = list
        .strip_prefix('\'')?
        .strip_suffix("')")
        .filter(|list| !list.contains(['\\', '?', '\0']))?;
    let mut labels = vec![String::new(); 2];
    let mut letters = list.chars();
    while let Some(letter) = letters.next() {
        match letter {
            '\'' if letters.next() == Some(',') => {
                labels.extend(letters.next().map(|_| String::new()))
            }
            letter => labels.last_mut()?.push(letter),
        }
    }
    Some(labels)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::labels;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_labels_of_an_enum_read_back(typed in prop::collection::vec("[aé',)]{0,4}", 1..5)) {
            let quoted = typed.iter().map(|label| format!("'{}'", label.replace('\'', "''")));
            let read = labels(&(Vec::from_iter(quoted).join(",") + ")")).unwrap();
            prop_assert_eq!(&read[1..], typed);
        }
    }
}
