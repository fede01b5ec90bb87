//! The statements that read some keys by a job's `lookup`.
//!
//! A part of a key becomes a literal of its column's type, by the same rule as in `narrow`: it is
//! checked to be digits, or written as escapes or hex. A part that the type cannot hold has no row.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hashbrown::HashSet;
use parking_lot::Mutex;

use super::narrow::{Class, is_decimal, is_uuid, text_literal};
use crate::model::{Dialect, KeyQuery, Row, Template, columns_named};

/// The keys of one statement, so that it stays short.
const MOST_KEYS: usize = 1000;

/// The parts of a key, in one of the ways that it can be cut.
type Parts = Vec<Vec<u8>>;

/// The keys that have had a row.
pub(super) type Found = Arc<Mutex<HashSet<Parts>>>;

#[derive(Debug)]
pub struct Wanted {
    query: Arc<KeyQuery>,
    columns: Vec<String>,
    keys: BTreeSet<Parts>,
}

impl Wanted {
    pub fn new<'a>(
        query: &KeyQuery,
        template: &Template,
        keys: impl Iterator<Item = &'a [u8]>,
    ) -> Self {
        let ways = keys.filter_map(|key| template.split(key)).flatten();
        let keys = ways.map(|way| way.into_iter().map(<[u8]>::to_vec).collect()).collect();
        Self { query: Arc::new(query.clone()), columns: template.columns().to_vec(), keys }
    }

    /// For a query whose `columns` are each of some `class`. There is none if it lacks a key's column.
    pub(super) fn statements(
        &self,
        dialect: Dialect,
        columns: &[String],
        class: impl Fn(usize) -> Class,
    ) -> Vec<Statement> {
        let places: Option<Vec<_>> =
            self.columns.iter().map(|name| columns_named(columns, name).first().copied()).collect();
        let Some(places) = places else { return Vec::new() };
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for parts in &self.keys {
            let literals = parts
                .iter()
                .zip(&places)
                .map(|(part, place)| literal(dialect, class(*place), part));
            let Some(literals) = literals.collect::<Option<Vec<_>>>() else { continue };
            let mut shared = literals.clone();
            if let Some(wide) = self.query.wide_column() {
                // Those that are respelled together have to be alike in that.
                shared[wide] = shared[wide].contains("x'").to_string();
            }
            groups.entry(shared).or_default().push((parts.clone(), literals));
        }
        let statement = |keys: &[_]| Statement::Lookup {
            query: self.query.clone(),
            places: places.clone(),
            keys: keys.to_vec(),
        };
        groups.values().flat_map(|keys| keys.chunks(MOST_KEYS)).map(statement).collect()
    }
}

pub(super) enum Statement {
    Plain(String),
    /// With where the key's columns are in a row, and each key as parts and as literals.
    Lookup {
        query: Arc<KeyQuery>,
        places: Vec<usize>,
        keys: Vec<(Parts, Vec<String>)>,
    },
}

impl Statement {
    pub fn sql(&self) -> String {
        match self {
            Self::Plain(sql) => sql.clone(),
            Self::Lookup { query, keys, .. } => {
                query.statement(&Vec::from_iter(keys.iter().map(|(_, literals)| &literals[..])))
            }
        }
    }

    /// How many keys it looks up.
    pub fn keys(&self) -> usize {
        if let Self::Lookup { keys, .. } = self { keys.len() } else { 0 }
    }

    /// Tells the rows that it was made for, and notes their keys as `found`. A database that ignores
    /// case finds the same row for several statements.
    pub fn sieve(&self, found: Found) -> Option<impl Fn(Row<'_>) -> bool + Send + Sync + use<>> {
        let Self::Lookup { places, keys, .. } = self else { return None };
        let (places, keys) = (
            places.clone(),
            HashSet::<Parts>::from_iter(keys.iter().map(|(parts, _)| parts.clone())),
        );
        Some(move |row: Row<'_>| {
            let parts = Vec::from_iter(places.iter().map(|place| row.cell(*place).bytes.to_vec()));
            let fits = keys.contains(&parts);
            found.lock().extend(fits.then_some(parts));
            fits
        })
    }

    /// In SQLite `7` may be a number or a text, and only a column with a type finds both. This is the
    /// same statement for the keys that were not `found`, with the next choice of which parts are text.
    pub fn respelled(self, found: &Found) -> Option<Self> {
        let Self::Lookup { query, places, mut keys } = self else { return None };
        let found = found.lock();
        // It counts in binary over the parts that are numbers, and ends after all were text.
        keys.retain_mut(|(parts, literals)| {
            let mut numbers = literals.iter_mut().filter(|literal| !literal.contains("x'"));
            !found.contains(parts)
                && numbers.any(|literal| {
                    let was_text = literal.starts_with('\'');
                    *literal =
                        if was_text { literal.replace('\'', "") } else { format!("'{literal}'") };
                    !was_text
                })
        });
        (!keys.is_empty()).then_some(Self::Lookup { query, places, keys })
    }

    /// What to run instead, after the database has refused one of its literals.
    pub fn halves(self) -> Vec<Self> {
        match self {
            Self::Lookup { query, places, keys } if keys.len() > 1 => {
                let half = |keys: &[_]| Self::Lookup {
                    query: query.clone(),
                    places: places.clone(),
                    keys: keys.to_vec(),
                };
                keys.chunks(keys.len().div_ceil(2)).map(half).collect()
            }
            _ => Vec::new(),
        }
    }
}

fn literal(dialect: Dialect, class: Class, part: &[u8]) -> Option<String> {
    let (text, hex) = (str::from_utf8(part).ok(), hex::encode(part));
    let integer =
        || text.filter(|text| text.parse::<i64>().is_ok_and(|number| number.to_string() == *text));
    match (class, dialect) {
        (Class::Bytes, Dialect::Postgres) => Some(format!("decode('{hex}', 'hex')")),
        (Class::Bytes, _) => Some(format!("x'{hex}'")),
        // In quotes it takes the type of whatever it is compared with, as the NULL did that was checked.
        (Class::Integer { bits }, _) => integer()
            .filter(|text| {
                text.parse::<i64>().is_ok_and(|number| matches!(number >> (bits - 1), 0 | -1))
            })
            .map(|text| format!("'{text}'")),
        (Class::Exact, Dialect::Mysql) => {
            text.filter(|text| is_decimal(text) && text.len() < 200).map(str::to_owned)
        }
        (Class::Uuid, _) => text.filter(|text| is_uuid(text)).map(|text| format!("'{text}'")),
        (_, Dialect::Postgres) if part.contains(&0) => None,
        (_, Dialect::Postgres | Dialect::Mysql) => text.map(|text| text_literal(dialect, text)),
        (_, Dialect::Sqlite) => {
            Some(integer().map_or_else(|| format!("cast(x'{hex}' as text)"), str::to_owned))
        }
    }
}
