//! JSON that stays the text that it came as, so that numbers keep their digits. It is taken apart
//! only as far as a JSONPath looks into it.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::fmt;

use jsonpath_rust::parser::model::JpQuery;
use jsonpath_rust::query::js_path_process;
use jsonpath_rust::query::queryable::Queryable;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Number;
use serde_json::value::RawValue;

use crate::model::{Error, Result};

/// A JSONPath sees nothing below this, which keeps `..` from overflowing the stack.
const DEEPEST: u8 = 64;

#[derive(Clone, Debug, Default)]
pub(super) struct Node<'a> {
    /// Valid JSON. A literal of a JSONPath has none.
    pub text: &'a str,
    depth: u8,
    inside: OnceCell<Inside<'a>>,
}

#[derive(Clone, Debug, PartialEq)]
enum Inside<'a> {
    Null,
    Bool(bool),
    Number(Number),
    Text(String),
    Array(Vec<Node<'a>>),
    Object(Vec<(Cow<'a, str>, Node<'a>)>),
}

impl<'a> Node<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, ..Self::default() }
    }

    pub fn select(&self, query: &JpQuery) -> Result<Vec<&Self>> {
        let found = js_path_process(query, self).map_err(Error::permanent)?;
        Ok(found.into_iter().map(|found| found.val).collect())
    }

    fn inside(&self) -> &Inside<'a> {
        let child = |text| Self { depth: self.depth + 1, ..Self::new(text) };
        self.inside.get_or_init(|| {
            let inside = match self.text.as_bytes().first() {
                Some(b'{' | b'[') if self.depth == DEEPEST => None,
                Some(b'{') => members(self.text).ok().map(|all| {
                    Inside::Object(
                        all.into_iter().map(|(name, text)| (name, child(text))).collect(),
                    )
                }),
                Some(b'[') => serde_json::from_str::<Vec<&RawValue>>(self.text).ok().map(|all| {
                    Inside::Array(all.into_iter().map(|raw| child(raw.get())).collect())
                }),
                Some(b'"') => serde_json::from_str(self.text).ok().map(Inside::Text),
                Some(b't' | b'f') => Some(Inside::Bool(self.text == "true")),
                _ => self.text.parse().ok().map(Inside::Number),
            };
            inside.unwrap_or(Inside::Null)
        })
    }
}

/// The names and values of an object, in their order.
pub(super) fn members(object: &str) -> serde_json::Result<Vec<(Cow<'_, str>, &str)>> {
    #[derive(Deserialize)]
    struct Name<'a>(#[serde(borrow)] Cow<'a, str>);
    struct Members;
    impl<'a> Visitor<'a> for Members {
        type Value = Vec<(Cow<'a, str>, &'a str)>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<Self::Value, M::Error> {
            let mut all = Vec::with_capacity(16);
            while let Some((Name(name), value)) = map.next_entry::<Name, &RawValue>()? {
                all.push((name, value.get()));
            }
            Ok(all)
        }
    }
    serde_json::Deserializer::from_str(object).deserialize_map(Members)
}

impl Queryable for Node<'_> {
    fn get(&self, key: &str) -> Option<&Self> {
        let Inside::Object(members) = self.inside() else { return None };
        members.iter().rfind(|(name, _)| name == key).map(|(_, value)| value)
    }

    fn as_array(&self) -> Option<&Vec<Self>> {
        if let Inside::Array(all) = self.inside() { Some(all) } else { None }
    }

    fn as_object(&self) -> Option<Vec<(&str, &Self)>> {
        let Inside::Object(members) = self.inside() else { return None };
        Some(members.iter().map(|(name, value)| (&**name, value)).collect())
    }

    fn as_str(&self) -> Option<&str> {
        if let Inside::Text(text) = self.inside() { Some(text) } else { None }
    }

    fn as_i64(&self) -> Option<i64> {
        if let Inside::Number(number) = self.inside() { number.as_i64() } else { None }
    }

    fn as_f64(&self) -> Option<f64> {
        if let Inside::Number(number) = self.inside() { number.as_f64() } else { None }
    }

    fn as_bool(&self) -> Option<bool> {
        if let Inside::Bool(truth) = self.inside() { Some(*truth) } else { None }
    }

    fn null() -> Self {
        Self::default()
    }
}

impl PartialEq for Node<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.inside() == other.inside()
    }
}

impl<'a> From<Inside<'a>> for Node<'a> {
    fn from(inside: Inside<'a>) -> Self {
        Self { inside: inside.into(), ..Self::default() }
    }
}

impl From<&str> for Node<'_> {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<String> for Node<'_> {
    fn from(text: String) -> Self {
        Inside::Text(text).into()
    }
}

impl From<bool> for Node<'_> {
    fn from(truth: bool) -> Self {
        Inside::Bool(truth).into()
    }
}

impl From<i64> for Node<'_> {
    fn from(number: i64) -> Self {
        Inside::Number(number.into()).into()
    }
}

impl From<f64> for Node<'_> {
    fn from(number: f64) -> Self {
        Number::from_f64(number).map_or(Inside::Null, Inside::Number).into()
    }
}

impl From<Vec<Self>> for Node<'_> {
    fn from(all: Vec<Self>) -> Self {
        Inside::Array(all).into()
    }
}

#[cfg(test)]
mod tests {
    use jsonpath_rust::JsonPath as _;
    use serde_json::Value;

    use super::*;
    use crate::model::JsonPath;

    #[test]
    fn a_path_finds_what_it_finds_in_a_parsed_document() {
        let text = r#"{"a": {"b-c": [{"n": 1, "t": "x\u00e9"}, {"n": 2.5, "on": true}, {"n": null}]}, "n": [3]}"#;
        let parsed: Value = serde_json::from_str(text).unwrap();
        for path in [
            "$.a['b-c'][*]",
            "$.a.*[?@.n > 1]",
            "$..[?@.t == 'xé']",
            "$..[?@.on == true].n",
            "$..[?@.n == null]",
            "$.n[-1]",
        ] {
            let (root, query) = (Node::new(text), path.parse::<JsonPath>().unwrap().query);
            let found = root.select(&query).unwrap();
            let found: Vec<Value> =
                found.iter().map(|node| serde_json::from_str(node.text).unwrap()).collect();
            assert!(!found.is_empty(), "{path}");
            assert_eq!(Vec::from_iter(&found), parsed.query(path).unwrap(), "{path}");
        }
    }
}
