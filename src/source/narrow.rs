//! Narrowing a job's query to the rows of some keys.
//!
//! The SQL is only a hint. It may let through more rows than asked for, never fewer, and the key
//! that each row renders as decides. Where no safe condition is known, there is none.
//!
//! Text from a key never becomes SQL. A literal is either checked to be digits, or written as
//! escapes or hex, so that no setting of the server changes how it is read.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use super::lookup::{Statement, Wanted};
use crate::model::{Dialect, Input, Job, KeyType, Lookup, Query, columns_named};

/// With more values than this, reading all is about as cheap.
const MOST_VALUES: usize = 20_000;

/// How to read only the rows of some keys.
#[derive(Debug)]
pub enum Narrowing {
    /// By conditions around the job's query.
    Around(Values),
    Lookup(Wanted),
}

impl Narrowing {
    /// By the `lookup`, or else by the job's query. Returns that whose columns the rows have.
    pub fn to_keys<'a>(
        job: &Job,
        lookup: Option<&Lookup>,
        keys: impl Iterator<Item = &'a [u8]>,
    ) -> (Input, Self) {
        match lookup {
            Some(Lookup { query, .. }) => (
                Input::Sql(query.blank().clone()),
                Self::Lookup(Wanted::new(query, &job.key, keys)),
            ),
            None => (job.input.clone(), Self::Around(Values::of(job, keys))),
        }
    }
}

/// The values that each of a key's columns can have in the wanted rows.
#[derive(Debug)]
pub struct Values {
    values: BTreeMap<String, BTreeSet<Vec<u8>>>,
    key_type: KeyType,
}

impl Values {
    fn of<'a>(job: &Job, keys: impl Iterator<Item = &'a [u8]>) -> Self {
        let columns = job.key.columns();
        let mut values: BTreeMap<_, _> =
            columns.iter().map(|name| (name.clone(), BTreeSet::new())).collect();
        for key in keys {
            let Some(ways) = job.key.split(key) else {
                return Self { values: BTreeMap::new(), key_type: job.key_type };
            };
            for (name, value) in ways.iter().flat_map(|way| columns.iter().zip(way)) {
                values.entry(name.clone()).or_default().insert(value.to_vec());
            }
        }
        values.retain(|_, values| values.len() <= MOST_VALUES);
        Self { values, key_type: job.key_type }
    }
}

/// What a column is, as far as comparing it with a part of a key goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    /// One of PostgreSQL's.
    Integer {
        bits: u8,
    },
    /// Any other integer, or a decimal.
    Exact,
    Text,
    Bytes,
    Uuid,
    Date,
    /// A PostgreSQL type that renders as it prints, such as an enum.
    Printed,
    /// A SQLite column, whose values can be of any type.
    Dynamic,
    Other,
}

/// The statements to run for `query`, whose `columns` are each of some `class`.
pub(super) fn statements(
    dialect: Dialect,
    query: &Query,
    narrowing: Option<&Narrowing>,
    columns: &[String],
    class: impl Fn(usize) -> Class,
) -> Vec<Statement> {
    let values = match narrowing {
        Some(Narrowing::Lookup(wanted)) => return wanted.statements(dialect, columns, class),
        Some(Narrowing::Around(values)) => Some(values),
        None => None,
    };
    vec![Statement::Plain(around(dialect, query, values, columns, class))]
}

fn around(
    dialect: Dialect,
    query: &Query,
    narrowing: Option<&Values>,
    columns: &[String],
    class: impl Fn(usize) -> Class,
) -> String {
    let distinct: BTreeSet<_> = columns.iter().map(|name| name.to_lowercase()).collect();
    let narrowing = narrowing.filter(|narrowing| {
        query.can_narrow(dialect, narrowing.key_type) && distinct.len() == columns.len()
    });
    let conditions =
        narrowing.iter().flat_map(|narrowing| &narrowing.values).filter_map(|(name, values)| {
            let column = *columns_named(columns, name).first()?;
            condition(dialect, &columns[column], class(column), values)
        });
    match conditions.collect::<Vec<_>>().join(" and ").as_str() {
        "" => query.sql().to_owned(),
        conditions => format!("select * from ({}\n) q where {conditions}", query.sql()),
    }
}

fn condition(
    dialect: Dialect,
    name: &str,
    class: Class,
    values: &BTreeSet<Vec<u8>>,
) -> Option<String> {
    let mut column = inner_column(dialect, name);
    let mut literals = Vec::new();
    for value in values {
        let (text, hex) = (str::from_utf8(value).ok(), hex::encode(value));
        match (class, dialect) {
            (Class::Other, _) => return None,
            // NaN and the infinities have names, and far dates have other shapes.
            (Class::Integer { .. } | Class::Exact, _)
                if matches!(text, Some("NaN" | "Infinity" | "-Infinity")) =>
            {
                return None;
            }
            (Class::Integer { .. } | Class::Exact, _) => {
                literals.extend(text.filter(|text| is_decimal(text)).map(str::to_owned))
            }
            (Class::Date, _) => {
                let date = text.filter(|text| has_shape(text, "xxxx-xx-xx") && *text >= "0001")?;
                literals.push(format!("'{}'", date.parse::<chrono::NaiveDate>().ok()?));
            }
            (Class::Uuid, _) => {
                literals.extend(text.filter(|text| is_uuid(text)).map(|text| format!("'{text}'")));
            }
            (Class::Bytes, Dialect::Postgres) => literals.push(format!("decode('{hex}', 'hex')")),
            (Class::Bytes, _) => literals.push(format!("x'{hex}'")),
            (Class::Text | Class::Printed, Dialect::Postgres) => {
                literals.extend(text.filter(|text| !text.contains('\0')).map(escaped));
            }
            (Class::Text | Class::Printed, _) => {
                literals.extend(text.map(|text| text_literal(dialect, text)))
            }
            (Class::Dynamic, _) => {
                literals.extend([format!("x'{hex}'"), format!("cast(x'{hex}' as text)")]);
                match text.map(|text| (text.parse::<i64>(), text.parse::<f64>())) {
                    Some((Ok(number), _)) => literals.push(number.to_string()),
                    // SQLite may read a float's digits as its neighbour.
                    Some((_, Ok(_))) => return None,
                    _ => {}
                }
            }
        }
    }
    if class == Class::Printed {
        column = format!("format('%s', {column})");
    } else if (class, dialect) == (Class::Text, Dialect::Mysql)
        && !values.iter().all(|value| value.is_ascii())
    {
        // Comparing with a letter that the column's character set lacks is an error.
        column = format!("convert({column} using utf8mb4)");
    }
    Some(if literals.is_empty() {
        "1 = 0".into()
    } else {
        format!("{column} in ({})", literals.join(", "))
    })
}

/// The column of that `name` in a query that is nested as `q`.
pub(super) fn inner_column(dialect: Dialect, name: &str) -> String {
    format!("q.{}", dialect.quote(name))
}

/// Any `text` as a literal.
pub(super) fn text_literal(dialect: Dialect, text: &str) -> String {
    match dialect {
        Dialect::Postgres => escaped(text),
        Dialect::Mysql => format!("_utf8mb4 x'{}'", hex::encode(text)),
        Dialect::Sqlite => format!("cast(x'{}' as text)", hex::encode(text)),
    }
}

/// Whether `text` is `shape`, with a hex digit for each `x`.
fn has_shape(text: &str, shape: &str) -> bool {
    let fits = |(byte, wanted): (u8, u8)| {
        if wanted == b'x' { byte.is_ascii_hexdigit() } else { byte == wanted }
    };
    text.len() == shape.len() && text.bytes().zip(shape.bytes()).all(fits)
}

pub(super) fn is_uuid(text: &str) -> bool {
    has_shape(text, "xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx")
}

pub(super) fn is_decimal(text: &str) -> bool {
    let digits = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    text.strip_prefix('-').unwrap_or(text).splitn(2, '.').all(digits)
}

/// A PostgreSQL string in which all but letters and digits are escapes.
pub(super) fn escaped(text: &str) -> String {
    let mut literal = String::from("e'");
    for letter in text.chars() {
        match letter {
            'a'..='z' | 'A'..='Z' | '0'..='9' => literal.push(letter),
            _ => _ = write!(literal, "\\U{:08x}", u32::from(letter)),
        }
    }
    literal + "'"
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, ..crate::seeded() })]

        #[test]
        fn no_text_of_a_key_reaches_the_statement(
            before in "[0-9a-f.-]{0,10}",
            attack in select(&["'", "\"", "`", "\\", ";", "--", "/*", ")", " or ", "\n", "$$"]),
            class in select(&[Class::Exact, Class::Text, Class::Bytes, Class::Uuid, Class::Date, Class::Printed, Class::Dynamic]),
            dialect in select(&[Dialect::Postgres, Dialect::Mysql, Dialect::Sqlite]),
        ) {
            let value = format!("{before}{attack}1");
            let condition = condition(dialect, "id", class, &[value.clone().into_bytes()].into());
            let harmless = |sql: String| {
                let sql = sql.replace("\\U", "");
                sql.matches('\'').count().is_multiple_of(2) && [";", "--", "/*", " or ", "\n", "$", "\\"].iter().all(|word| !sql.contains(word))
            };
            prop_assert!(condition.is_none_or(harmless));
        }
    }
}
