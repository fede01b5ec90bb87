//! The text of a first configuration.

use std::collections::HashSet;
use std::fmt::Write;

use indicatif::HumanCount;
use toml_writer::{ToTomlKey, ToTomlValue, TomlStringBuilder};

use crate::cli::output::printable;
use crate::model::{Dialect, Table, looks_secret};

const WIDTH: usize = 96;
/// Columns that are likely to rise with each change.
const CURSORS: [&str; 5] = ["updatedat", "modifiedat", "lastmodified", "lastupdate", "lastupdated"];
/// Tables of frameworks' own.
const BOOKKEEPING: &str = "migrations schema_migrations django_migrations knex_migrations _prisma_migrations _sqlx_migrations \
    __efmigrationshistory flyway_schema_history alembic_version ar_internal_metadata databasechangelog";

const OPENING: &str =
    "# Made by `preheat init`. After an edit, `preheat check --connect` names any mistake.
# Relative paths count from this file. More jobs can go into jobs/*.toml beside it.
";
const ABOUT_JOBS: &str = "
# A job keeps one key for each row of its query, with the row as JSON.
#
# Each run renews the keys' `ttl`, writes those that differ, and removes those whose rows are gone.
# Without a schedule, a job runs before its keys expire. These say more:
#   every = \"5m\"
#   peaks = [{ cron = \"0 9 * * MON-FRI\", lasts = \"2h\" }]   # be ready by 9:00 UTC
";

pub(super) struct Connection {
    pub url: String,
    /// That which is to hold its password.
    pub variable: Option<&'static str>,
}

pub(super) struct Draft {
    pub text: String,
    pub jobs: usize,
    /// Those of the jobs.
    names: HashSet<String>,
}

impl Draft {
    pub fn new(
        [database, cache]: &[Connection; 2],
        dialect: Option<Dialect>,
        tables: &[Table],
    ) -> Self {
        let mut draft = Self { text: OPENING.into(), jobs: 0, names: HashSet::new() };
        draft.connection("sources.db", database);
        draft.text += "# max_rows_per_second = 50_000   # to spare a busy database\n";
        draft.connection("caches.main", cache);
        draft.text += ABOUT_JOBS;
        let mut notes = String::new();
        for table in tables {
            match unfit(table) {
                Some(why) => _ = writeln!(notes, "#   {}: {why}", printable(&table.name)),
                None => draft.job(table, dialect),
            }
        }
        if !notes.is_empty() {
            draft.text += &format!("\n# Views have no job, nor do these tables:\n{notes}");
        }
        draft
    }

    fn connection(&mut self, table: &str, Connection { url, variable }: &Connection) {
        _ = write!(self.text, "\n[{table}]\nurl = {}\n", quoted(url));
        self.text.extend(variable.map(|name| format!("password = \"${{{name}}}\"\n")));
    }

    fn job(&mut self, table: &Table, dialect: Option<Dialect>) {
        let name = self.name_for(table);
        let (secrets, kept): (Vec<_>, Vec<_>) =
            table.columns.iter().partition(|(name, _)| looks_secret(name));
        let key = table.key.iter().fold(name.clone(), |key, column| format!("{key}:{{{column}}}"));
        let mut job = format!(
            "[jobs.{}]\nquery = {}\nkey = {}\nttl = \"1h\"\n",
            name.to_toml_key(),
            select(kept.iter().map(|(_, sql)| &**sql), &table.sql),
            quoted(&key)
        );
        let is_cursor = |name: &&String| CURSORS.contains(&&*name.replace('_', "").to_lowercase());
        if let Some(cursor) = kept.iter().map(|(name, _)| name).find(is_cursor) {
            _ = writeln!(job, "# cursor = {}   # changed rows within seconds", quoted(cursor));
        } else if dialect != Some(Dialect::Sqlite) {
            _ = writeln!(
                job,
                "# follow = [{}]   # changed rows within milliseconds",
                quoted(&table.name)
            );
        }

        self.text.push('\n');
        if !secrets.is_empty() {
            let names = Vec::from_iter(secrets.iter().map(|(name, _)| printable(name))).join(", ");
            _ = writeln!(self.text, "# Left out, as they look like secrets: {names}");
        }
        if table.rows > Table::LARGE {
            _ = writeln!(
                self.text,
                "# Over {} rows. Add a `where` that picks the hot ones, and turn it on.",
                HumanCount(Table::LARGE)
            );
            self.text.extend(job.lines().map(|line| format!("# {line}\n")));
        } else {
            self.text += &job;
            self.jobs += 1;
        }
    }

    /// It starts the keys too.
    fn name_for(&mut self, table: &Table) -> String {
        let plain = |letter: char| if letter.is_alphanumeric() { letter } else { '_' };
        let stem = String::from_iter(table.name.chars().map(plain).take(45));
        let mut numbered = (2..).map(|number| format!("{stem}_{number}"));
        let mut is_free =
            |name: &String| !["", "preheat"].contains(&&**name) && self.names.insert(name.clone());
        Some(stem.clone())
            .filter(&mut is_free)
            .or_else(|| numbered.find(is_free))
            .unwrap_or_default()
    }
}

/// Why `table` gets no job, if it does not.
fn unfit(table: &Table) -> Option<&'static str> {
    let name = table.name.to_lowercase();
    let is_odd = |column: &String| column.contains(['{', '}']) || column.trim() != column;
    let is_readable = |column: &String| table.columns.iter().any(|(name, _)| name == column);
    if name.starts_with("preheat_") || BOOKKEEPING.split(' ').any(|known| name == known) {
        Some("it is a tool's own")
    } else if looks_secret(&table.name) || table.key.iter().any(|column| looks_secret(column)) {
        Some("it or its key looks like a secret")
    } else if table.key.is_empty() || !table.key.iter().all(is_readable) {
        Some("it has no primary or unique key that this user may read")
    } else {
        table.key.iter().any(is_odd).then_some("its key's columns need other names, by AS")
    }
}

/// The statement as a TOML string, over several lines if it is long.
fn select<'a>(columns: impl Iterator<Item = &'a str>, table: &str) -> String {
    let columns = Vec::from_iter(columns);
    let whole = format!("select {} from {table}", columns.join(", "));
    if whole.len() < WIDTH - 10 || whole.contains("'''") || whole.contains(char::is_control) {
        return quoted(&whole);
    }
    let (mut text, mut width) = (String::from("'''\nselect"), 6);
    for (index, column) in columns.iter().enumerate() {
        text += if index > 0 { "," } else { "" };
        if index > 0 && width + column.len() > WIDTH {
            (text, width) = (text + "\n      ", 6);
        }
        (text, width) = (text + " " + column, width + column.len() + 2);
    }
    format!("{text}\nfrom {table}\n'''")
}

/// On one line, and with as few escapes as can be.
fn quoted(text: &str) -> String {
    let string = TomlStringBuilder::new(text);
    string.as_basic_pretty().or(string.as_literal()).unwrap_or(string.as_basic()).to_toml_value()
}
