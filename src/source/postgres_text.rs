//! From PostgreSQL's text for a value to a cell.

use crate::model::{Cell, Error, Kind, Result, Rows, json};

/// Adds one line of `COPY`'s text format, whose columns have these `forms`.
#[inline]
pub(super) fn push_row(line: &[u8], forms: &[Form], rows: &mut Rows) -> Result<()> {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    let is_plain = memchr::memchr(b'\\', line).is_none();
    let (mut ends, mut start) = (memchr::memchr_iter(b'\t', line).chain([line.len()]), 0);
    for form in forms {
        let end = ends.next().ok_or_else(|| Error::passing("a row has too few columns"))?;
        let text = &line[start..end];
        rows.push(|out| match text {
            br"\N" => Kind::Null,
            _ if is_plain || !text.contains(&b'\\') => form.write(text, out),
            _ => form.write(&unescape(text), out),
        });
        start = end + 1;
    }
    Ok(())
}

/// `COPY` escapes backslashes and these control characters, and nothing else.
fn unescape(mut text: &[u8]) -> Vec<u8> {
    let mut plain = Vec::with_capacity(text.len());
    while let Some(at) = memchr::memchr(b'\\', text).filter(|at| at + 1 < text.len()) {
        plain.extend_from_slice(&text[..at]);
        plain.push(match text[at + 1] {
            b'b' => 0x08,
            b't' => b'\t',
            b'n' => b'\n',
            b'v' => 0x0b,
            b'f' => 0x0c,
            b'r' => b'\r',
            other => other,
        });
        text = &text[at + 2..];
    }
    plain.extend_from_slice(text);
    plain
}

/// How PostgreSQL writes a type, as far as it matters here.
#[derive(Clone, Debug)]
pub(super) enum Form {
    Bool,
    Number,
    Json,
    Bytes,
    Date,
    /// A date and a time, with an offset of `+00` if it is an instant.
    Timestamp,
    Text,
    /// Text that may have an equality of its own, as `citext` does.
    String,
    Array {
        element: Box<Form>,
        delimiter: u8,
    },
}

impl Form {
    /// The form of a built-in type that is not an array. The catalog knows the rest.
    pub fn of(oid: u32) -> Option<Self> {
        Some(match oid {
            16 => Self::Bool,
            17 => Self::Bytes,
            // int8, int2, int4, oid, float4, float8, numeric
            20 | 21 | 23 | 26 | 700 | 701 | 1700 => Self::Number,
            114 | 3802 => Self::Json,
            1082 => Self::Date,
            1114 | 1184 => Self::Timestamp,
            // name, text, char, varchar, time, interval, uuid
            19 | 25 | 1042 | 1043 | 1083 | 1186 | 2950 => Self::Text,
            _ => return None,
        })
    }

    #[inline]
    pub fn write(&self, text: &[u8], out: &mut Vec<u8>) -> Kind {
        let (bytes, kind): (&[u8], _) = match self {
            Self::Bool => (if text == b"t" { b"true" } else { b"false" }, Kind::Json),
            // The others are NaN and the infinities.
            Self::Number if text.last().is_some_and(u8::is_ascii_digit) => (text, Kind::Json),
            Self::Number | Self::Text | Self::String => (text, Kind::Text),
            Self::Json => (text, Kind::Json),
            Self::Bytes => return write_bytes(text, out),
            Self::Date | Self::Timestamp => return self.write_time(text, out),
            Self::Array { element, delimiter } => {
                return element.write_array(*delimiter, text, out);
            }
        };
        out.extend_from_slice(bytes);
        kind
    }

    fn write_time(&self, mut text: &[u8], out: &mut Vec<u8>) -> Kind {
        if let Some(rest) = text.strip_suffix(b" BC") {
            // ISO 8601 has a year 0, which is 1 BC.
            let digits = rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
            let year =
                rest[..digits].iter().fold(0, |year, digit| year * 10 + i32::from(digit - b'0'));
            let sign = if year > 1 { "-" } else { "" };
            out.extend_from_slice(format!("{sign}{:04}", year - 1).as_bytes());
            text = &rest[digits..];
        }
        let start = out.len();
        out.extend_from_slice(text);
        if matches!(self, Self::Timestamp) {
            if let Some(space) = out[start..].iter_mut().find(|byte| **byte == b' ') {
                *space = b'T';
            }
            if text.ends_with(b"+00") {
                out.extend_from_slice(b":00");
            }
        }
        Kind::Text
    }

    /// Writes an array of this form, such as `{{1,NULL},{"a \"b\"",c}}`, as JSON.
    fn write_array(&self, delimiter: u8, text: &[u8], out: &mut Vec<u8>) -> Kind {
        // Bounds other than the usual come first, as in `[0:1]={a,b}`.
        let mut rest = &text[memchr::memchr(b'{', text).unwrap_or(text.len())..];
        let (mut unquoted, mut cell) = (Vec::new(), Vec::with_capacity(text.len()));
        while let [first, after @ ..] = rest {
            let whole = std::mem::replace(&mut rest, after);
            match *first {
                b'{' => out.push(b'['),
                b'}' => out.push(b']'),
                _ if *first == delimiter => out.push(b','),
                b'"' => {
                    rest = unquote(rest, &mut unquoted);
                    self.write_element(&unquoted, &mut cell, out);
                }
                _ => {
                    let end = memchr::memchr2(delimiter, b'}', whole).unwrap_or(whole.len());
                    match &whole[..end] {
                        b"NULL" => out.extend_from_slice(b"null"),
                        element => self.write_element(element, &mut cell, out),
                    }
                    rest = &whole[end..];
                }
            }
        }
        Kind::Json
    }

    fn write_element(&self, text: &[u8], cell: &mut Vec<u8>, out: &mut Vec<u8>) {
        cell.clear();
        let kind = self.write(text, cell);
        json::write_cell(Cell { kind, bytes: cell }, out);
    }
}

/// Makes `element` what `text` has before its closing quote, and returns what follows that.
fn unquote<'a>(mut text: &'a [u8], element: &mut Vec<u8>) -> &'a [u8] {
    element.clear();
    while let Some(at) = memchr::memchr2(b'"', b'\\', text) {
        element.extend_from_slice(&text[..at]);
        let [b'\\', escaped, rest @ ..] = &text[at..] else { return &text[at + 1..] };
        element.push(*escaped);
        text = rest;
    }
    &[]
}

fn write_bytes(text: &[u8], out: &mut Vec<u8>) -> Kind {
    let bytes = text.strip_prefix(b"\\x").and_then(|digits| hex::decode(digits).ok());
    out.extend_from_slice(bytes.as_deref().unwrap_or(text));
    Kind::Bytes
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// An array as PostgreSQL writes it.
    fn array(elements: &[Option<String>]) -> String {
        let write = |element: &Option<String>| match element {
            None => "NULL".to_owned(),
            Some(text)
                if text.is_empty()
                    || text == "NULL"
                    || text.contains([',', '{', '}', '"', '\\', ' ']) =>
            {
                format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\""))
            }
            Some(text) => text.clone(),
        };
        format!("{{{}}}", elements.iter().map(write).collect::<Vec<_>>().join(","))
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_line_of_any_texts_becomes_those_cells(cells in prop::collection::vec(prop::option::of("[aNt\\\\\t\n\r\x08\x0b\x0cé]{0,5}"), 1..5)) {
            let escapes = [("\\", r"\\"), ("\t", r"\t"), ("\n", r"\n"), ("\r", r"\r"), ("\x08", r"\b"), ("\x0b", r"\v"), ("\x0c", r"\f")];
            let escape = |text: String| escapes.iter().fold(text, |text, (plain, escaped)| text.replace(plain, escaped));
            let line = Vec::from_iter(cells.iter().map(|cell| cell.clone().map_or(r"\N".into(), escape))).join("\t") + "\n";
            let mut rows = Rows::new(cells.len(), 1);
            push_row(line.as_bytes(), &vec![Form::Text; cells.len()], &mut rows).unwrap();
            let row = rows.iter().next().unwrap();
            for (column, text) in cells.iter().enumerate() {
                let Cell { kind, bytes } = row.cell(column);
                prop_assert_eq!((kind != Kind::Null).then_some(bytes), text.as_deref().map(str::as_bytes));
            }
        }

        #[test]
        fn an_array_of_any_texts_becomes_that_json(
            rows in prop::collection::vec(prop::collection::vec(prop::option::of("NULL|[aé,{}\"\\\\ =]{0,5}"), 0..4), 0..3),
        ) {
            let text = format!("{{{}}}", rows.iter().map(|row| array(row)).collect::<Vec<_>>().join(","));
            let mut out = Vec::new();
            Form::Text.write_array(b',', text.as_bytes(), &mut out);
            prop_assert_eq!(out, serde_json::to_vec(&rows).unwrap());
        }
    }
}
