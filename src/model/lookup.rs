//! Read-through, and the second keys that go with a job's own.

use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Entry, Error, Expiry, KeyQuery, RedisType, Result, Template, json};

#[derive(Clone, Debug)]
pub struct Lookup {
    pub query: KeyQuery,
    /// Where it is remembered that a key has no row.
    pub missing: Twin,
    pub missing_ttl: Duration,
    /// What such a key itself holds meanwhile.
    pub missing_value: Option<String>,
    /// The bloom job to ask first.
    pub guard: Option<String>,
    /// The whole numbers that some of the key's columns are among, by their place in it.
    pub ranges: Vec<(usize, RangeInclusive<i64>)>,
}

impl Lookup {
    /// Whether `key`, which fits `template`, is within the ranges.
    pub fn admits(&self, template: &Template, key: &[u8]) -> bool {
        let fits = |way: &Vec<&[u8]>| {
            self.ranges.iter().all(|(column, range)| {
                str::from_utf8(way[*column])
                    .is_ok_and(|text| text.parse().is_ok_and(|number| range.contains(&number)))
            })
        };
        self.ranges.is_empty() || template.split(key).is_some_and(|ways| ways.iter().any(fits))
    }
}

/// Fails unless a lookup's columns are those of its job's query. Otherwise a key's value would
/// depend on which of them wrote it.
pub fn same_columns(query: &[String], lookup: &[String]) -> Result<()> {
    let [query, lookup] = [query, lookup].map(|columns| columns.join(", "));
    if query.eq_ignore_ascii_case(&lookup) {
        return Ok(());
    }
    Err(Error::permanent(format!("`lookup` returns {lookup}, and `query` {query}"))
        .help("select the same columns in both, in the same order"))
}

/// A job's long-lived second copy of each key.
#[derive(Clone, Debug)]
pub struct Backup {
    pub key: Twin,
    pub expiry: Expiry,
}

/// A second key for each of a job's: the same middle between another beginning and end. So either
/// can be told from the other, without the row.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Twin {
    origin: Template,
    twin: Template,
}

impl Twin {
    /// `None` unless the two differ only before their first column and after their last.
    pub fn new(origin: &Template, twin: Template) -> Option<Self> {
        let middle = |template: &Template| {
            let literals = template.literals();
            (template.columns().to_vec(), literals.get(1..literals.len() - 1).map(<[_]>::to_vec))
        };
        (middle(origin) == middle(&twin)).then(|| Self { origin: origin.clone(), twin })
    }

    /// The same keys behind `prefix`.
    pub fn behind(prefix: &str, origin: &Template) -> Self {
        Self { origin: origin.clone(), twin: origin.behind(prefix) }
    }

    pub fn template(&self) -> &Template {
        &self.twin
    }

    pub fn origins(&self) -> &Template {
        &self.origin
    }

    /// The twin of `key`, if that is of the job's template.
    pub fn of(&self, key: &[u8]) -> Option<Vec<u8>> {
        self.origin.middle(key).map(|middle| self.twin.around(middle))
    }

    pub fn origin_of(&self, twin: &[u8]) -> Option<Vec<u8>> {
        self.twin.middle(twin).map(|middle| self.origin.around(middle))
    }
}

/// An entry's `parts` as the body of an answer: a string as it is, and anything else as JSON.
pub fn body(kind: RedisType, mut parts: Vec<Vec<u8>>) -> Result<Vec<u8>> {
    if kind == RedisType::String {
        return Ok(parts.pop().unwrap_or_default());
    }
    if parts.iter().any(|part| str::from_utf8(part).is_err()) {
        return Err(Error::permanent("the key holds bytes that are not text")
            .help("read it from the cache itself"));
    }
    let mut out = vec![if kind == RedisType::Hash { b'{' } else { b'[' }];
    for (index, member) in parts.chunks_exact(kind.stride()).enumerate() {
        out.extend((index > 0).then_some(b','));
        match (kind, member) {
            (RedisType::Hash, [field, value]) => {
                json::write_text(field, &mut out);
                out.push(b':');
                json::write_text(value, &mut out);
            }
            (_, [score, member]) => {
                let score = Entry::score(score);
                let score = if score.is_finite() {
                    score.into()
                } else {
                    serde_json::Value::from(score.to_string())
                };
                out.extend(serde_json::json!({ "member": String::from_utf8_lossy(member), "score": score }).to_string().bytes());
            }
            _ => json::write_text(&member[0], &mut out),
        }
    }
    out.push(if kind == RedisType::Hash { b'}' } else { b']' });
    Ok(out)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_key_and_its_twin_lead_to_each_other(ends in ["[a:]{0,3}", "[a:]{0,3}", "[a:]{0,3}", "[a:]{0,3}"], x in "[a:]{0,3}", y in "[a:]{0,3}") {
            let [origin, twin] = [0, 2].map(|at| format!("{}{{x}}:{{y}}{}", ends[at], ends[at + 1]).parse::<Template>().unwrap());
            let [key, expected] = [0, 2].map(|at| format!("{}{x}:{y}{}", ends[at], ends[at + 1]).into_bytes());
            let twin = Twin::new(&origin, twin).unwrap();
            prop_assert_eq!(twin.of(&key), Some(expected.clone()));
            prop_assert_eq!(twin.origin_of(&expected), Some(key));
        }
    }
}
