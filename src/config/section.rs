//! One TOML table, read a setting at a time. What nobody asked for by the end is an unknown key.

use std::ops::RangeInclusive;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::file::File;
use super::problem::{Level, Location, Problem, Problems};
use crate::model::{Error, Result, closest};

pub(super) type Value<'a> = DeValue<'a>;

pub(super) struct Section<'a> {
    file: &'a File,
    table: &'a DeTable<'a>,
    problems: &'a Problems,
    /// Where the table begins.
    offset: usize,
    /// What its settings' paths start with: `jobs.products.`, or nothing.
    path: String,
    /// What messages about it start with: ``job `products`: ``, or nothing.
    subject: String,
    asked: Vec<&'static str>,
}

impl<'a> Section<'a> {
    pub fn top(file: &'a File, table: &'a DeTable<'a>, problems: &'a Problems) -> Self {
        let (path, subject) = Default::default();
        Self { file, table, problems, offset: 0, path, subject, asked: Vec::new() }
    }

    /// Reads every `[plural.NAME]` table of every file. One with a mistake yields `None`.
    pub fn each<T>(
        tops: &mut [Self],
        plural: &'static str,
        mut read: impl FnMut(&str, &mut Self) -> Option<T>,
    ) -> Vec<(String, Option<T>)> {
        let noun = plural.trim_end_matches('s');
        let form = format!("give each {noun} a table with its name, as in [{plural}.NAME]");
        let mut all = Vec::new();
        for top in tops {
            let Some(named) = top.ask(plural) else { continue };
            let Some(named) = named
                .get_ref()
                .as_table()
                .filter(|named| named.values().all(|table| table.get_ref().is_table()))
            else {
                top.error(plural, Error::permanent("does not hold named tables").help(&form));
                continue;
            };
            for (name, table) in named {
                let (at, name) = (top.file.location(name.span().start), name.get_ref().as_ref());
                let (path, subject) = (format!("{plural}.{name}"), format!("{noun} `{name}`"));
                let mistake = match top.problems.locate(path.clone(), at.clone()) {
                    Some(first) => Some(
                        Error::permanent("is defined twice")
                            .help(format!("the other is at {first}")),
                    ),
                    None => super::check_name(name, "_-.").err(),
                };
                if let Some(error) = mistake {
                    top.problems.error(error.after(subject), Some(at));
                    continue;
                }
                let item = top.enter(table, &path, &subject, |section| read(name, section));
                all.push((name.to_owned(), item.flatten()));
            }
        }
        all
    }

    /// Reads the table under `key`, if there is one.
    pub fn child<T>(&mut self, key: &'static str, read: impl FnOnce(&mut Self) -> T) -> Option<T> {
        let (table, path) = (self.ask(key)?, format!("{}{key}", self.path));
        let name = if self.path.is_empty() { format!("[{key}]") } else { format!("`{key}`") };
        let item = self.enter(table, &path, &format!("{}{name}", self.subject), read);
        if item.is_none() {
            self.error(
                key,
                Error::permanent("is not a table")
                    .help(format!("write its settings below [{path}]")),
            );
        }
        item
    }

    /// Reads each table in the list under `key`. One table stands for a list of one.
    pub fn list<T>(
        &mut self,
        key: &'static str,
        example: &str,
        mut read: impl FnMut(&mut Self) -> Option<T>,
    ) -> Vec<T> {
        let Some(value) = self.ask(key) else { return Vec::new() };
        let tables = value.get_ref().as_array().map_or(std::slice::from_ref(value), |all| all);
        let (path, subject) = (format!("{}{key}", self.path), format!("{}`{key}`", self.subject));
        let items: Option<Vec<_>> =
            tables.iter().map(|table| self.enter(table, &path, &subject, &mut read)).collect();
        if items.is_none() {
            let error = Error::permanent("is not a list of tables");
            self.error(key, error.help(format!("write {key} = {example}")));
        }
        items.into_iter().flatten().flatten().collect()
    }

    fn enter<T>(
        &self,
        table: &'a Spanned<Value<'a>>,
        path: &str,
        subject: &str,
        read: impl FnOnce(&mut Self) -> T,
    ) -> Option<T> {
        let mut section = Self {
            offset: table.span().start,
            path: format!("{path}."),
            subject: format!("{subject}: "),
            ..Self::top(self.file, table.get_ref().as_table()?, self.problems)
        };
        let item = read(&mut section);
        section.finish();
        Some(item)
    }

    /// The setting `key`, if it is there and valid. `parse` words its error to follow the key.
    pub fn optional<T>(
        &mut self,
        key: &'static str,
        parse: impl FnOnce(&'a Value<'a>) -> Result<T>,
    ) -> Option<T> {
        let value = self.ask(key)?;
        self.problems.locate(format!("{}{key}", self.path), self.location(key));
        parse(value.get_ref()).map_err(|error| self.error(key, error)).ok()
    }

    /// As [`Self::optional`], but its absence is a problem, which `example` shows how to mend.
    pub fn required<T>(
        &mut self,
        key: &'static str,
        example: &str,
        parse: impl FnOnce(&'a Value<'a>) -> Result<T>,
    ) -> Option<T> {
        self.demand(key, example);
        self.optional(key, parse)
    }

    /// Reports the absence of `key`, unless a misspelling of it will be reported as unknown.
    pub fn demand(&self, key: &str, example: &str) {
        if self.table.keys().all(|typed| closest(typed.get_ref(), [key]).is_none()) {
            self.error(key, Error::permanent("is missing").help(format!("add {key} = {example}")));
        }
    }

    pub fn has(&self, key: &str) -> bool {
        self.table.contains_key(key)
    }

    /// As it is typed, for a setting that is read elsewhere.
    pub fn text_of(&self, key: &str) -> Option<&'a str> {
        self.table.get(key)?.get_ref().as_str()
    }

    pub fn has_table(&self, key: &str) -> bool {
        self.table.get(key).is_some_and(|value| value.get_ref().is_table())
    }

    /// Has `keys` count as known, where another mistake is reported in their place.
    pub fn pass_over(&mut self, keys: &[&'static str]) {
        self.asked.extend(keys);
    }

    /// Reports `error`, whose message follows the name `key`.
    pub fn error(&self, key: &str, error: Error) {
        self.report(Level::Error, key, error.after(format_args!("`{key}`")));
    }

    /// Reports `error`, whose message stands by itself, at `key`.
    pub fn report(&self, level: Level, key: &str, mut error: Error) {
        error.message.insert_str(0, &self.subject);
        self.problems.add(Problem::new(level, error, Some(self.location(key))));
    }

    /// Where `key`'s value stands, or else the table.
    pub fn location(&self, key: &str) -> Location {
        self.file.location(self.table.get(key).map_or(self.offset, |value| value.span().start))
    }

    pub fn finish(self) {
        for key in self.table.keys().filter(|key| !self.asked.contains(&key.get_ref().as_ref())) {
            let help = match closest(key.get_ref(), self.asked.iter().copied()) {
                Some(known) => format!("did you mean `{known}`?"),
                None if self.path.is_empty() && !self.table[key].get_ref().is_table() => {
                    "a setting of a job goes below a [jobs.NAME] line; the others, at the top of the main file".into()
                }
                None => format!("the keys here are {}", self.asked.join(", ")),
            };
            let message = format!("{}unknown key `{}`", self.subject, key.get_ref());
            let location = self.file.location(key.span().start);
            self.problems.error(Error::permanent(message).help(help), Some(location));
        }
    }

    fn ask(&mut self, key: &'static str) -> Option<&'a Spanned<Value<'a>>> {
        self.asked.push(key);
        self.table.get(key)
    }
}

pub(super) fn text<'a>(value: &'a Value) -> Result<&'a str> {
    value.as_str().ok_or_else(|| Error::permanent("must be text").help("put it in quotes"))
}

/// A list of texts, or one text for a list of one.
pub(super) fn texts(value: &Value) -> Result<Vec<String>> {
    match value.as_array() {
        Some(items) => items.iter().map(|item| Ok(text(item.get_ref())?.to_owned())).collect(),
        None => Ok(vec![text(value)?.to_owned()]),
    }
}

pub(super) fn flag(value: &Value) -> Result<bool> {
    let wrong = || Error::permanent("must be true or false").help("write it without quotes");
    value.as_bool().ok_or_else(wrong)
}

/// How many of something may happen at once.
pub(super) fn count(value: &Value) -> Result<usize> {
    whole(value, 1..=10_000).map(|number| number as usize)
}

pub(super) fn whole(value: &Value, range: RangeInclusive<i64>) -> Result<i64> {
    let number = value.as_integer().and_then(|n| i64::from_str_radix(n.as_str(), n.radix()).ok());
    number.filter(|number| range.contains(number)).ok_or_else(|| {
        Error::permanent(format!(
            "must be a whole number from {} to {}",
            range.start(),
            range.end()
        ))
        .help("write it without quotes")
    })
}
