//! How a job learns of changed rows, and what some changes come to.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use hashbrown::HashSet;

use super::{Error, Template, closest, columns_named};

#[derive(Clone, Debug)]
pub struct Tracking {
    pub method: Method,
    pub span: Span,
}

/// What a changed row of the query calls for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Span {
    /// A read of its own key.
    Key,
    /// The same by `lookup`, if the key is cached. Which keys the query has is left to full runs.
    CachedKey,
    /// A full run.
    Job,
}

#[derive(Clone, Debug)]
pub enum Method {
    /// By the database's log.
    Follow {
        tables: Vec<Followed>,
        /// What else the query reads.
        others: Vec<TableName>,
    },
    Cursor(Cursor),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cursor {
    pub column: String,
    pub poll: Duration,
    /// The longest time from when a row gets its value until it is committed.
    pub overlap: Duration,
}

impl Cursor {
    /// Where it is among a query's `columns`.
    pub fn place(&self, columns: &[String]) -> Result<usize, Error> {
        columns_named(columns, &self.column).first().copied().ok_or_else(|| {
            let help = match closest(&self.column, columns.iter().map(String::as_str)) {
                Some(column) => format!("did you mean `{column}`?"),
                None => {
                    format!("select it; omit = [\"{}\"] keeps it out of the value", self.column)
                }
            };
            Error::permanent(format!(
                "`cursor` is `{}`, which the query does not return",
                self.column
            ))
            .help(help)
        })
    }
}

/// One of the tables in a job's `follow`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Followed {
    pub table: TableName,
    pub route: Route,
}

/// How a row of a table leads to a key, or to an item of a filter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Route {
    /// By a template over the table's own columns, which the job's `columns` names.
    Given(Template),
    /// By one that the query suggests. The table may turn out to lack its columns.
    Inferred(Template),
    /// As `Inferred`, in a filter that has an item for every row of the table.
    EveryRow(Template),
    /// Nothing says which key it is.
    Unknown,
    /// It may bear on any key.
    Whole,
}

impl Route {
    pub fn template(&self) -> Option<&Template> {
        match self {
            Self::Given(template) | Self::Inferred(template) | Self::EveryRow(template) => {
                Some(template)
            }
            Self::Unknown | Self::Whole => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TableName {
    pub schema: Option<String>,
    pub name: String,
}

impl FromStr for TableName {
    type Err = Error;

    /// Takes `table` or `schema.table`, each part bare or in either database's quotes.
    fn from_str(text: &str) -> Result<Self, Error> {
        let mut is_quoted = false;
        let parts = text.split(|letter| {
            is_quoted ^= matches!(letter, '"' | '`');
            letter == '.' && !is_quoted
        });
        let mut parts = Vec::from_iter(parts.map(|part| part.trim().replace(['"', '`'], "")));
        let is_valid = parts.iter().all(|part| !part.is_empty() && !part.contains(['\0', ',']));
        match (parts.pop(), parts.pop()) {
            (Some(name), schema) if is_valid && parts.is_empty() => Ok(Self { schema, name }),
            _ => Err(Error::permanent(format!("has `{text}`, which is not the name of one table"))
                .help("list each as \"table\" or \"schema.table\"")),
        }
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.schema.iter().try_for_each(|schema| write!(f, "{schema}."))?;
        f.write_str(&self.name)
    }
}

/// What some changes mean for one job. However many they are, it takes bounded memory.
#[derive(Clone, Debug, Default)]
pub struct Touched {
    /// Keys, or a filter's items.
    keys: HashSet<String>,
    bytes: usize,
    is_whole: bool,
}

impl Touched {
    /// Past either, only a full run will do.
    pub const MOST_KEYS: usize = 250_000;
    const MOST_BYTES: usize = 16 * 1024 * 1024;

    pub fn note(&mut self, key: &[u8]) {
        match str::from_utf8(key) {
            _ if self.is_whole => {}
            Ok(key) => self.insert(key.to_owned()),
            Err(_) => self.note_whole(),
        }
    }

    /// Notes that any of the job's keys may have changed.
    pub fn note_whole(&mut self) {
        *self = Self { is_whole: true, ..Self::default() };
    }

    pub fn merge(&mut self, mut other: Self) {
        if other.is_whole || other.keys.len() > self.keys.len() && !self.is_whole {
            std::mem::swap(self, &mut other);
        }
        other.keys.into_iter().for_each(|key| self.insert(key));
    }

    /// `None` if it takes a full run.
    pub fn keys(&self) -> Option<&HashSet<String>> {
        (!self.is_whole).then_some(&self.keys)
    }

    pub fn is_empty(&self) -> bool {
        self.keys().is_some_and(HashSet::is_empty)
    }

    fn insert(&mut self, key: String) {
        let length = key.len();
        if !self.is_whole && self.keys.insert(key) {
            self.bytes += length;
        }
        if self.keys.len() > Self::MOST_KEYS || self.bytes > Self::MOST_BYTES {
            self.note_whole();
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_table_may_be_named_in_several_ways() {
        let parse = |text: &str| text.parse().map(|TableName { schema, name }| (schema, name));
        assert_eq!(parse(" shop . \"Order.Line\""), Ok((Some("shop".into()), "Order.Line".into())));
        assert_eq!(parse("`order`"), Ok((None, "order".into())));
        assert!(["", "a.", "a.b.c", "a, b"].into_iter().all(|text| parse(text).is_err()));
    }

    #[test]
    fn too_many_keys_become_the_whole_job() {
        let mut touched = Touched::default();
        (0..2 * Touched::MOST_KEYS).for_each(|key| touched.note((key / 2).to_string().as_bytes()));
        assert_eq!(touched.keys().map(HashSet::len), Some(Touched::MOST_KEYS));
        touched.note(b"one more");
        assert!(touched.keys().is_none() && touched.keys.capacity() == 0);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn merging_loses_no_key(batches in vec(vec(0..130_u8, 0..9), 0..9)) {
            let mut all = Touched::default();
            for batch in &batches {
                let mut touched = Touched::default();
                batch.iter().for_each(|key| touched.note(&[*key]));
                all.merge(touched);
            }
            let keys = batches.concat().into_iter().map(|key| String::from_utf8(vec![key]).ok());
            prop_assert_eq!(all.keys().cloned(), keys.collect::<Option<HashSet<_>>>());
        }
    }
}
