//! A job's `follow`, or its `cursor`, `poll` and `overlap`.

use std::time::Duration;

use super::section::{Section, Value, text};
use super::{Level, duration};
use crate::model::{
    Cursor, Dialect, Error, Expiry, Followed, Job, Lineage, Method, Query, Result, Rivalry, Route,
    Schedule, Span, TableName, Template, Tracking, columns_named,
};

const DEFAULT_POLL: Duration = Duration::from_secs(5);
const DEFAULT_OVERLAP: Duration = Duration::from_secs(10);
const FORM: &str =
    "write follow = [\"products\", { table = \"prices\", columns = { id = \"product_id\" } }]";

/// The settings as they are typed.
pub(super) enum Typed {
    Follow(Vec<Entry>),
    Cursor(Cursor),
}

/// A table, and for some of the key's columns that table's.
pub(super) struct Entry(TableName, Vec<(String, String)>);

pub(super) fn read(section: &mut Section, dialect: Dialect) -> Option<Typed> {
    let follow = section.optional("follow", |value| match value.as_array() {
        _ if dialect == Dialect::Sqlite => {
            Err(Error::permanent("needs a log of changes, which SQLite does not have")
                .help("use `cursor`"))
        }
        Some(all) if all.is_empty() => Err(Error::permanent("names no table").help(FORM)),
        Some(all) => all.iter().map(|value| entry(value.get_ref())).collect(),
        None => entry(value).map(|only| vec![only]),
    });
    let column = section.optional("cursor", super::job::column);
    let poll = section.optional("poll", duration::positive).unwrap_or(DEFAULT_POLL);
    let overlap = section.optional("overlap", duration::any).unwrap_or(DEFAULT_OVERLAP);
    for key in
        ["poll", "overlap"].into_iter().filter(|key| section.has(key) && !section.has("cursor"))
    {
        let help = "add cursor = \"updated_at\", or remove it";
        section.error(key, Error::permanent("is only for jobs with a `cursor`").help(help));
    }
    if section.has("follow") && section.has("cursor") {
        section.error("cursor", Error::permanent("and `follow` are both set").help("keep one"));
    }
    follow
        .map(Typed::Follow)
        .or(column.map(|column| Typed::Cursor(Cursor { column, poll, overlap })))
}

fn entry(value: &Value) -> Result<Entry> {
    let wrong = |why: &str| Error::permanent(why).help(FORM);
    let Some(settings) = value.as_table() else {
        let name = value.as_str().ok_or_else(|| wrong("is not a list of tables"))?;
        return Ok(Entry(name.parse()?, Vec::new()));
    };
    let (mut table, mut columns) = (None, Vec::new());
    for (key, value) in settings {
        match (&**key.get_ref(), value.get_ref().as_table()) {
            ("table", _) => table = Some(text(value.get_ref())?.parse()?),
            ("columns", Some(pairs)) => {
                for (ours, theirs) in pairs {
                    columns
                        .push((ours.get_ref().to_string(), super::job::column(theirs.get_ref())?));
                }
            }
            ("columns", None) => return Err(wrong("has `columns` that are no table")),
            (other, _) => {
                return Err(wrong(&format!(
                    "has `{other}`, which is neither `table` nor `columns`"
                )));
            }
        }
    }
    Ok(Entry(table.ok_or_else(|| wrong("has an entry without `table`"))?, columns))
}

/// Works out from the rest of `job` how a changed row leads to a key.
pub(super) fn settle(
    section: &Section,
    typed: Typed,
    job: &Job,
    query: &Query,
    dialect: Dialect,
) -> Tracking {
    let lineage = Lineage::of(query, dialect);
    // What a row stands for: a key, or a filter's item.
    let name = match job.filter {
        Some(_) => job.value.clone().or_else(|| Some(Template::bare(query.columns()?.first()?))),
        None => Some(job.key.clone()),
    };
    let columns = name.as_ref().map_or(&[][..], Template::columns);
    let can_narrow =
        (job.filter.is_some() || !columns.is_empty()) && query.can_narrow(dialect, job.key_type);
    let span = match lineage.rivalry(columns) {
        Rivalry::None if can_narrow => Span::Key,
        Rivalry::None | Rivalry::ForPlaces if job.lookup.is_some() => Span::CachedKey,
        _ => Span::Job,
    };
    let entries = match typed {
        Typed::Follow(entries) => entries,
        Typed::Cursor(cursor) => {
            check_cursor(section, &cursor, job, query);
            return Tracking { method: Method::Cursor(cursor), span };
        }
    };
    let listed = |table: &TableName| {
        entries
            .iter()
            .filter(|Entry(other, _)| other.name.eq_ignore_ascii_case(&table.name))
            .count()
    };
    let others = lineage.tables().into_iter().filter(|table| listed(table) == 0).collect();
    let followed = entries.iter().map(|Entry(table, given)| {
        for (ours, _) in given.iter().filter(|(ours, _)| columns_named(columns, ours).is_empty()) {
            let error = Error::permanent(format!("maps `{ours}`, which is no column of the key"));
            section.error(
                "follow",
                error.help(format!(
                    "`columns` leads from the key's columns ({}) to those of `{table}`",
                    columns.join(", ")
                )),
            );
        }
        let rename = |column: &str| {
            let given = given.iter().find(|(ours, _)| ours.eq_ignore_ascii_case(column));
            given.map(|(_, theirs)| theirs.clone()).or_else(|| lineage.column(&table.name, column))
        };
        let route = match name.as_ref().and_then(|name| name.renamed(rename)) {
            _ if span == Span::Job => Route::Whole,
            _ if lineage.mentions(&table.name) > listed(table) => Route::Unknown,
            None => Route::Unknown,
            Some(template) if !given.is_empty() => Route::Given(template),
            Some(template) if job.filter.is_some() && lineage.is_all_of(&table.name) => {
                Route::EveryRow(template)
            }
            Some(template) => Route::Inferred(template),
        };
        Followed { table: table.clone(), route }
    });
    Tracking { method: Method::Follow { tables: followed.collect(), others }, span }
}

fn check_cursor(section: &Section, cursor: &Cursor, job: &Job, query: &Query) {
    if !query.can_nest() {
        section.error(
            "cursor",
            Error::permanent("needs a `query` that is a SELECT").help("write one"),
        );
    }
    if let Some(Err(error)) = query.columns().map(|all| cursor.place(all)) {
        section.report(Level::Error, "cursor", error);
    }
    if matches!(job.schedule, Schedule::AsNeeded)
        && job.expiry == Expiry::Never
        && job.filter.is_none()
        && job.prune
    {
        let error = Error::permanent(
            "a `cursor` sees no deleted row, and no full run is scheduled to find it",
        );
        section.report(
            Level::Warning,
            "cursor",
            error.help("add every = \"1h\", or set prune = false"),
        );
    }
}
