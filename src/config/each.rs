//! A job's `for_each`, which makes several jobs of one table.

use std::borrow::Cow;

use sqlparser::tokenizer::Token;
use toml::Spanned;
use toml::de::DeTable;

use super::file::File;
use super::problem::Problems;
use super::section::{Section, Value};
use super::{Level, check_name};
use crate::model::{Dialect, Error, Result, with_variables};

const MOST_JOBS: usize = 10_000;
const FORM: &str = "write it as in { tenant = [\"a\", \"b\"] }";
/// SQL has braces of its own, so there a variable is `:name`.
const SQL: [&str; 2] = ["query", "lookup"];

/// One value of each variable.
type Choice<'a> = Vec<(Spanned<Cow<'a, str>>, Spanned<Value<'a>>)>;

/// Puts a table for each choice in place of every job with `for_each`. It has its values in place
/// of each `{name}`, and as its `for_each`.
pub(super) fn expand<'a>(file: &File, document: &mut DeTable<'a>, problems: &Problems) {
    let Some(Value::Table(jobs)) = document.get_mut("jobs").map(Spanned::get_mut) else { return };
    for (name, mut job) in std::mem::take(jobs) {
        // Taken out, or each of its jobs would copy the whole list.
        let listed = match job.get_mut() {
            Value::Table(table) => table.get_mut("for_each"),
            _ => None,
        };
        let listed = listed.map(|listed| {
            Spanned::new(
                listed.span(),
                std::mem::replace(listed.get_mut(), Value::Table(DeTable::new())),
            )
        });
        let refuse = |error: Error, at: usize| {
            problems.error(
                error.within(format_args!("job `{}`", name.get_ref())),
                Some(file.location(at)),
            )
        };
        let all = listed.map_or(Ok(vec![Vec::new()]), |listed| {
            choices(listed.get_ref())
                .map_err(|error| refuse(error.after("`for_each`"), listed.span().start))
        });
        for choice in all.unwrap_or_default() {
            let parts = choice.iter().map(|(_, value)| word(value.get_ref()));
            let whole =
                parts.fold(name.get_ref().to_string(), |whole, part| format!("{whole}.{part}"));
            let (mut job, whole) = (job.clone(), Spanned::new(name.span(), Cow::from(whole)));
            if let (Value::Table(table), false) = (job.get_mut(), choice.is_empty()) {
                for (key, value) in table.iter_mut() {
                    match &**key.get_ref() {
                        "for_each" => {
                            *value.get_mut() = Value::Table(choice.iter().cloned().collect())
                        }
                        key if SQL.contains(&key) => {}
                        _ => fill(value.get_mut(), &choice),
                    }
                }
            }
            if jobs.insert(whole.clone(), job).is_some() {
                refuse(
                    Error::permanent(format!("`{}` is defined twice", whole.get_ref())),
                    name.span().start,
                );
            }
        }
    }
}

fn choices<'a>(listed: &Value<'a>) -> Result<Vec<Choice<'a>>> {
    let wrong = |why: &str| Error::permanent(why).help(FORM);
    let table = listed.as_table().filter(|table| !table.is_empty());
    let mut all = vec![Choice::new()];
    for (name, values) in table.ok_or_else(|| wrong("is not a table of lists"))? {
        let values = values.get_ref().as_array().map_or(std::slice::from_ref(values), |all| all);
        if !name.get_ref().chars().all(|letter| letter.is_alphanumeric() || letter == '_') {
            return Err(wrong(&format!(
                "has `{}`, which is no name for a variable",
                name.get_ref()
            )));
        } else if values.is_empty() {
            return Err(wrong(&format!("has no value for `{}`", name.get_ref())));
        } else if all.len() * values.len() > MOST_JOBS {
            return Err(Error::permanent(format!("would make more than {MOST_JOBS} jobs")));
        }
        for value in values {
            check_name(word(value.get_ref()), "_-.").map_err(|error| Error {
                message: format!(
                    "has a value for `{}` that cannot be part of a job's name{}",
                    name.get_ref(),
                    value
                        .get_ref()
                        .as_str()
                        .map(|text| format!(": {text:.60}"))
                        .unwrap_or_default()
                ),
                ..error
            })?;
        }
        let longer = |choice: &Choice<'a>| {
            Vec::from_iter(
                values.iter().map(|value| [&choice[..], &[(name.clone(), value.clone())]].concat()),
            )
        };
        all = all.iter().flat_map(longer).collect();
    }
    Ok(all)
}

/// Nothing, unless it is text or a number of plain digits.
fn word<'v>(value: &'v Value) -> &'v str {
    match value {
        Value::String(text) => text,
        Value::Integer(number)
            if number.radix() == 10 && !number.as_str().starts_with(['-', '+']) =>
        {
            number.as_str()
        }
        _ => "",
    }
}

fn fill(value: &mut Value, choice: &Choice) {
    match value {
        Value::String(text) => *text = filled(text, choice).into(),
        Value::Array(all) => all.iter_mut().for_each(|item| fill(item.get_mut(), choice)),
        Value::Table(table) => table.iter_mut().for_each(|(_, item)| fill(item.get_mut(), choice)),
        _ => {}
    }
}

/// It leaves doubled braces, columns and `${NAME}` as they are.
fn filled(mut rest: &str, choice: &Choice) -> String {
    let mut out = String::new();
    while let Some((before, after)) = rest.split_once('{') {
        let variable = after.split_once('}').and_then(|(typed, after)| {
            let (_, value) = choice.iter().find(|(name, _)| name.get_ref() == typed.trim())?;
            Some((word(value.get_ref()), after)).filter(|_| !before.ends_with('$'))
        });
        let (text, after) =
            variable.unwrap_or(after.strip_prefix('{').map_or(("{", after), |after| ("{{", after)));
        out.extend([before, text]);
        rest = after;
    }
    out + rest
}

/// The values of a job that [`expand`] has made, for its SQL.
#[derive(Default)]
pub(super) struct Variables(Vec<(String, String, bool)>);

impl Variables {
    pub fn read(section: &mut Section) -> Self {
        let chosen = section.optional("for_each", |value| Ok(value.as_table())).flatten();
        let variable = |(name, value): (&Spanned<Cow<str>>, &Spanned<Value>)| {
            (
                name.get_ref().to_string(),
                word(value.get_ref()).to_owned(),
                value.get_ref().is_integer(),
            )
        };
        Self(chosen.into_iter().flatten().map(variable).collect())
    }

    /// `sql` with a literal for each `:name`, and an identifier for each `:"name"`.
    pub fn fill(&self, sql: &str, dialect: Dialect) -> String {
        if self.0.is_empty() {
            return sql.to_owned();
        }
        with_variables(sql, dialect, |token| {
            let (typed, is_quoted) = match token {
                Token::Word(word) => (&word.value, word.quote_style.is_some()),
                Token::DoubleQuotedString(text) => (text, true),
                _ => return None,
            };
            let (_, value, is_number) = self.0.iter().find(|(name, ..)| name == typed)?;
            // A value is fit for a job's name, so it has no quote and no backslash.
            Some(match (is_quoted, is_number) {
                (true, _) => dialect.quote(value),
                (false, true) => value.clone(),
                (false, false) => format!("'{value}'"),
            })
        })
    }

    /// Keys that differ by tenant and rows that do not would show one tenant another's data.
    pub fn warn_if_unused(
        &self,
        section: &Section,
        dialect: Dialect,
        has_own_rows: impl Fn(&str) -> bool,
    ) {
        let Some(query) = section.text_of("query") else { return };
        for (name, value, _) in &self.0 {
            let alone = Self(vec![(name.clone(), value.clone(), false)]);
            if alone.fill(query, dialect) == query && !has_own_rows(value) {
                let error = Error::permanent(format!(
                    "neither `source` nor `query` uses `{name}`, so each gets the same rows"
                ));
                section.report(
                    Level::Warning,
                    "query",
                    error.help(format!("add a condition with :{name}, outside any quotes")),
                );
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_variable_is_filled() {
        let choice =
            vec![(Spanned::new(0..0, "t".into()), Spanned::new(0..0, Value::String("a".into())))];
        assert_eq!(
            filled("{t}:{{t}}:{{{t}}}:{id}:${t}:{ t }{", &choice),
            "a:{{t}}:{{a}}:{id}:${t}:a{"
        );
        let variables =
            Variables(vec![("t".into(), "a".into(), false), ("n".into(), "7".into(), true)]);
        let sql = "select ':t', x::t, :id, :tt /* :t */ from :\"t\".é where t = :t and n=:n";
        for (dialect, name) in
            [(Dialect::Postgres, "\"a\""), (Dialect::Mysql, "`a`"), (Dialect::Sqlite, "`a`")]
        {
            let expected =
                format!("select ':t', x::t, :id, :tt /* :t */ from {name}.é where t = 'a' and n=7");
            assert_eq!(variables.fill(sql, dialect), expected);
        }
    }
}
