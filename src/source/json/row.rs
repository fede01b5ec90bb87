//! From a row of JSON to cells.

use std::borrow::Cow;

use super::document::members;
use crate::model::{
    Error, Field, JsonInput, Kind, Result, Rows, Whole, closest, json, without_query, words,
};

/// What a row that is no object is called in a template.
const BARE: &str = "value";

type Members<'a> = Vec<(Cow<'a, str>, &'a str)>;

pub(super) struct Cutter<'a> {
    input: &'a JsonInput,
    /// For each of the input's fields, whether any row has had it.
    was_found: Vec<bool>,
    /// The fields of the first row.
    example: Option<Vec<String>>,
}

impl<'a> Cutter<'a> {
    pub fn new(input: &'a JsonInput) -> Self {
        Self { input, was_found: vec![false; input.fields.len()], example: None }
    }

    /// Adds the cells of `row`, which is valid JSON.
    pub fn cut(&mut self, row: &str, rows: &mut Rows) -> serde_json::Result<()> {
        let is_object = row.starts_with('{');
        let members = if is_object { members(row)? } else { vec![(BARE.into(), row)] };
        let names = || members.iter().map(|(name, _)| name.to_string()).collect();
        // Other rows may have their fields in another order.
        let first_field = self.example.get_or_insert_with(names).first();
        let kept = members.iter().filter(|(name, _)| !self.input.omit.iter().any(|it| it == name));
        match self.input.whole {
            Whole::Nothing => push(rows, None)?,
            Whole::FirstField => push(rows, first_field.and_then(|name| find(&members, name)))?,
            Whole::Json if !is_object || self.input.omit.is_empty() => rows.push(|out| {
                compact(row, out);
                Kind::Json
            }),
            Whole::Json => rows.push(|out| {
                out.push(b'{');
                for (index, (name, value)) in kept.enumerate() {
                    out.extend((index > 0).then_some(b','));
                    json::write_text(name.as_bytes(), out);
                    out.push(b':');
                    compact(value, out);
                }
                out.push(b'}');
                Kind::Json
            }),
            Whole::Pairs => {
                let mut outcome = Ok(Kind::Null);
                rows.push(|out| {
                    for (name, value) in kept.filter(|(_, value)| *value != "null") {
                        words::frame(name.as_bytes(), out);
                        words::frame_with(out, |out| {
                            outcome = std::mem::replace(&mut outcome, Ok(Kind::Null))
                                .and(write(value, out));
                            true
                        });
                    }
                    Kind::Bytes
                });
                outcome?;
            }
        }
        for (field, was_found) in self.input.fields.iter().zip(&mut self.was_found) {
            let value = find(&members, &field.name);
            *was_found |= value.is_some();
            push(rows, value)?;
        }
        Ok(())
    }

    /// Fails if there were rows, and all of them lacked a field that the job needs.
    pub fn check(&self) -> Result<()> {
        let Some(example) = &self.example else { return Ok(()) };
        let missing =
            self.input.fields.iter().zip(&self.was_found).filter(|(_, was_found)| !**was_found);
        let (needed, for_tags): (Vec<_>, Vec<_>) =
            missing.map(|(field, _)| field).partition(|field| field.is_needed);
        for Field { name, .. } in for_tags {
            tracing::warn!(
                "no row of {} has the field `{name}`, so no key gets its tag",
                without_query(&self.input.first)
            );
        }
        let Some(field) = needed.first() else { return Ok(()) };
        let all = format!("the first has {:.400}", example.join(", "));
        let help = match closest(&field.name, example.iter().map(String::as_str)) {
            Some(name) => format!("did you mean `{name}`? {all}"),
            None => format!("{all}; if the rows are inside that, set `rows`"),
        };
        Err(Error::permanent(format!("no row has the field `{}`", field.name)).help(help))
    }
}

/// The member of that `name`, or else the one that its dots lead to.
fn find<'a>(all: &Members<'a>, name: &str) -> Option<&'a str> {
    let member =
        |wanted: &str| all.iter().rfind(|(name, _)| name == wanted).map(|(_, value)| *value);
    member(name).or_else(|| {
        let (outer, inner) = name.split_once('.')?;
        find(&members(member(outer)?).ok()?, inner)
    })
}

fn push(rows: &mut Rows, value: Option<&str>) -> serde_json::Result<()> {
    let mut outcome = Ok(());
    rows.push(|out| {
        write(value.unwrap_or("null"), out)
            .map_err(|error| outcome = Err(error))
            .unwrap_or(Kind::Null)
    });
    outcome
}

/// Appends `value` as it goes into a template.
fn write(value: &str, out: &mut Vec<u8>) -> serde_json::Result<Kind> {
    match value.as_bytes() {
        b"null" => return Ok(Kind::Null),
        [b'"', text @ .., _] if !text.contains(&b'\\') => out.extend_from_slice(text),
        [b'"', ..] => out.extend_from_slice(serde_json::from_str::<String>(value)?.as_bytes()),
        _ => {
            compact(value, out);
            return Ok(Kind::Json);
        }
    }
    Ok(Kind::Text)
}

/// Appends valid JSON without the white space between its tokens.
fn compact(json: &str, out: &mut Vec<u8>) {
    let (bytes, mut copied, mut at) = (json.as_bytes(), 0, 0);
    while let Some(byte) = bytes.get(at) {
        at += 1;
        if *byte == b'"' {
            while let Some(found) = memchr::memchr2(b'"', b'\\', &bytes[at..]) {
                let is_escape = bytes[at + found] == b'\\';
                at += found + 1 + usize::from(is_escape);
                if !is_escape {
                    break;
                }
            }
        } else if byte.is_ascii_whitespace() {
            out.extend_from_slice(&bytes[copied..at - 1]);
            copied = at;
        }
    }
    out.extend_from_slice(&bytes[copied..]);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::Value;

    fn any_json() -> impl Strategy<Value = Value> {
        let text = "[a \"\\\\\n\té]{0,5}";
        let leaf = prop_oneof![
            text.prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            Just(Value::Null)
        ];
        leaf.prop_recursive(3, 20, 4, move |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                prop::collection::vec((text, inner), 0..4).prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn indented_json_comes_out_as_compact_json_does(value in any_json()) {
            let mut out = Vec::new();
            super::compact(&format!("{value:#}"), &mut out);
            prop_assert_eq!(String::from_utf8(out).unwrap(), value.to_string());
        }
    }
}
