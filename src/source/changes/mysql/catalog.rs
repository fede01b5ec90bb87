//! Asking MySQL or MariaDB whether it logs rows, and how the followed tables are laid out.

use std::collections::HashMap;
use std::sync::Arc;

use super::column::Column;
use crate::model::{Dialect, Error, Job, Result};
use crate::source::changes::Survey;
use crate::source::changes::survey;
use crate::source::changes::tap::{Effect, Tap};
use crate::source::changes::{Finding, Gravity};
use crate::source::mysql::Session;
use crate::source::narrow::text_literal;
use crate::source::server::Session as _;

const SETTINGS: &str = "show global variables where variable_name in ('version', 'server_uuid', 'server_id',
    'hostname', 'log_bin', 'binlog_format', 'binlog_row_image', 'gtid_mode', 'log_bin_compress', 'read_only',
    'log_slave_updates', 'log_replica_updates', 'innodb_native_foreign_keys')";

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Flavour {
    #[default]
    MySql,
    MariaDb,
}

/// What a survey has found that reading the log needs.
#[derive(Clone, Default)]
pub(super) struct Layout {
    /// One for each tap, so a table can be here several times.
    pub tables: Vec<Table>,
    pub flavour: Flavour,
    /// Tells this server's log from another's.
    pub origin: String,
    pub status_statement: &'static str,
    /// As SQL.
    pub user: String,
}

#[derive(Clone)]
pub(super) struct Table {
    pub schema: String,
    pub name: String,
    /// How many columns it has. The log tells them only by their places.
    pub width: usize,
    pub tap: Tap<Column>,
}

/// A table as the catalog has it.
struct Described {
    schema: String,
    name: String,
    is_view: bool,
    columns: Vec<survey::Column<Column>>,
    /// Changes with any of that.
    text: String,
}

pub(super) async fn survey(session: &mut Session, jobs: &[Arc<Job>]) -> Result<(Survey, Layout)> {
    let rows = ask(session, SETTINGS.into()).await?;
    let settings: HashMap<_, _> = rows.into_iter().map(|[name, value]| (name, value)).collect();
    let setting = |name: &str| settings.get(name).map_or("", String::as_str);
    let flavour =
        if setting("version").contains("MariaDB") { Flavour::MariaDb } else { Flavour::MySql };
    let mut survey = Survey::new(jobs.len());
    check_server(&mut survey, flavour, setting);
    let mut tables = Vec::new();
    for (place, job) in jobs.iter().enumerate() {
        let (first, mut has_view) = (tables.len(), false);
        for name in job.unfollowed() {
            let is_view = describe(session, name.schema.as_deref(), &name.name)
                .await?
                .is_some_and(|it| it.is_view);
            survey.unfollowed(place, name, is_view);
            has_view |= is_view;
        }
        for followed in job.followed() {
            let found =
                describe(session, followed.table.schema.as_deref(), &followed.table.name).await?;
            let Some(table) = found.as_ref().filter(|table| !table.is_view) else {
                survey.no_table(place, &followed.table, found.is_some());
                continue;
            };
            survey.depends_on(place, &table.text);
            tables.push(table.with(survey.tap((place, job), followed, &table.columns, has_view)));
        }
        if setting("innodb_native_foreign_keys") != "OFF" {
            add_cascades(session, &mut survey, &mut tables, first).await?;
        }
    }
    let [[user]] =
        ask(session, "select current_user()".into()).await?.try_into().unwrap_or_default();
    let (name, host) = user.rsplit_once('@').unwrap_or((&user, "%"));
    let is_recent = !["5.", "8.0.", "8.1."].iter().any(|old| setting("version").starts_with(old));
    let layout = Layout {
        tables,
        flavour,
        origin: match flavour {
            Flavour::MySql => setting("server_uuid").to_owned(),
            Flavour::MariaDb => format!("{}:{}", setting("hostname"), setting("server_id")),
        },
        status_statement: match flavour {
            Flavour::MySql if is_recent => "show binary log status",
            _ => "show master status",
        },
        user: format!("'{}'@'{}'", name.replace('\'', "''"), host.replace('\'', "''")),
    };
    Ok((survey, layout))
}

fn check_server<'a>(survey: &mut Survey, flavour: Flavour, setting: impl Fn(&str) -> &'a str) {
    let restart =
        |options: &str| format!("put {options} into the server's options, and restart it");
    let set = |assignment: &str| match flavour {
        Flavour::MySql => {
            format!("run `set persist {assignment};`, and have the applications reconnect")
        }
        Flavour::MariaDb => format!(
            "run `set global {assignment};`, put that into the server's options too, and have the applications reconnect"
        ),
    };
    let lack = |name: &str, wanted: &str| {
        format!("`follow` needs {name} = {wanted}, and the server has {}", setting(name))
    };
    survey.demand(
        setting("log_bin") == "ON",
        lack("log_bin", "ON"),
        restart("log_bin and binlog_format = ROW"),
    );
    survey.demand(
        setting("binlog_format") == "ROW",
        lack("binlog_format", "ROW"),
        set("binlog_format = 'ROW'"),
    );
    survey.demand(
        setting("log_bin_compress") != "ON",
        lack("log_bin_compress", "OFF"),
        set("log_bin_compress = OFF"),
    );
    // Nothing else tells whether a transaction that MySQL has logged shows yet.
    survey.demand(
        flavour == Flavour::MariaDb || setting("gtid_mode") == "ON",
        lack("gtid_mode", "ON"),
        restart("gtid_mode = ON and enforce_gtid_consistency = ON"),
    );
    survey.demand(
        setting("read_only") == "OFF"
            || [setting("log_slave_updates"), setting("log_replica_updates")].contains(&"ON"),
        "the server is read-only, and does not log what it replicates",
        "name the primary in the source's `primary_url`",
    );
    if setting("binlog_row_image") == "MINIMAL" {
        let error = Error::permanent("with binlog_row_image = MINIMAL, a change takes a full run unless the key is made of the primary key")
            .help(set("binlog_row_image = 'FULL'"));
        survey.findings.push(Finding { job: None, gravity: Gravity::Advice, error });
    }
}

/// InnoDB does not log the rows that a foreign key deletes or updates. So one job's `tables`, from
/// the `first` on, are joined by those whose changes can cascade into them.
async fn add_cascades(
    session: &mut Session,
    survey: &mut Survey,
    tables: &mut Vec<Table>,
    first: usize,
) -> Result<()> {
    let mut next = first;
    while let Some(child) = tables.get(next).cloned() {
        next += 1;
        let [schema, name] =
            [&child.schema, &child.name].map(|text| text_literal(Dialect::Mysql, text));
        let sql = format!(
            "select k.referenced_table_schema, k.referenced_table_name, k.referenced_column_name, k.column_name
             from information_schema.key_column_usage k
             where k.table_schema = {schema} and k.table_name = {name} and k.referenced_table_name is not null
               and k.constraint_name not in (
                 select constraint_name from information_schema.referential_constraints
                 where constraint_schema = {schema} and table_name = {name}
                   and delete_rule in ('RESTRICT', 'NO ACTION') and update_rule in ('RESTRICT', 'NO ACTION'))
             order by 1, 2, 3"
        );
        let keys: Vec<[_; 4]> = ask(session, sql).await?;
        for key in keys.chunk_by(|a, b| a[..2] == b[..2]) {
            let [schema, name, ..] = &key[0];
            let is_parent = |table: &&Table| (&table.schema, &table.name) == (schema, name);
            let is_covered = tables[first..]
                .iter()
                .filter(is_parent)
                .any(|parent| has_keys_of(parent, &child, key));
            if let (false, Some(parent)) =
                (is_covered, describe(session, Some(schema), name).await?)
            {
                let referenced =
                    Tap { job: child.tap.job, effect: Effect::Cascade, columns: key.to_vec() };
                let tap = referenced.map(|[_, _, wanted, _]| {
                    parent.columns.iter().find(|(name, _)| name == wanted)?.1.clone()
                });
                survey.depends_on(tap.job, &parent.text);
                tables.push(parent.with(tap));
            }
        }
    }
    Ok(())
}

/// Whether a change to `parent` touches every key that it can cascade to in `child`, as that to an
/// order does for its lines. Each part of the foreign `key` ends in the columns of the two.
fn has_keys_of(parent: &Table, child: &Table, key: &[[String; 4]]) -> bool {
    match (&parent.tap.effect, &child.tap.effect) {
        (Effect::Cascade | Effect::Whole, _) => true,
        (Effect::Keys(above), Effect::Keys(below)) => {
            above.columns().iter().zip(below.columns()).all(|(above, below)| {
                key.iter().any(|[.., referenced, own]| {
                    referenced.eq_ignore_ascii_case(above) && own.eq_ignore_ascii_case(below)
                })
            })
        }
        _ => false,
    }
}

async fn describe(
    session: &mut Session,
    schema: Option<&str>,
    name: &str,
) -> Result<Option<Described>> {
    let schema = schema.map_or("database()".into(), |schema| text_literal(Dialect::Mysql, schema));
    let place =
        format!("table_schema = {schema} and table_name = {}", text_literal(Dialect::Mysql, name));
    let sql = format!(
        "select table_schema, table_name, table_type from information_schema.tables where {place}"
    );
    let Some([schema, name, kind]) = ask(session, sql).await?.pop() else { return Ok(None) };
    let sql = format!(
        "select column_name, column_type, character_set_name, extra from information_schema.columns
         where {place} order by ordinal_position"
    );
    let rows: Vec<[_; 4]> = ask(session, sql).await?;
    let columns = rows.iter().enumerate().map(|(place, [name, kind, charset, extra])| {
        (name.clone(), Column::of(place, kind, charset).filter(|_| !extra.contains("VIRTUAL")))
    });
    let text = format!("{schema}.{name} {}", rows.concat().join(" "));
    Ok(Some(Described { columns: columns.collect(), is_view: kind == "VIEW", schema, name, text }))
}

impl Described {
    fn with(&self, tap: Tap<Column>) -> Table {
        Table {
            schema: self.schema.clone(),
            name: self.name.clone(),
            width: self.columns.len(),
            tap,
        }
    }
}

async fn ask<const N: usize>(session: &mut Session, sql: String) -> Result<Vec<[String; N]>> {
    let rows = session.ask(sql).await.map_err(Session::explain)?;
    Ok(rows.into_iter().filter_map(|row| row.try_into().ok()).collect())
}
