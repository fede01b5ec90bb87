//! Asking PostgreSQL whether it publishes what the jobs follow, and what to run if it does not.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use serde::Deserialize;

use super::slot::Slot;
use crate::model::{Error, Job, Result, TableName};
use crate::source::changes::survey::Column;
use crate::source::changes::tap::{Effect, Tap};
use crate::source::changes::{Finding, Gravity, Survey};
use crate::source::narrow::{Class, escaped};
use crate::source::postgres::class;
use crate::source::postgres_text::Form;

/// What a survey has found that reading the log needs.
#[derive(Clone, Default)]
pub(super) struct Layout {
    /// By the id of each table and partition. They tell a column by its name.
    pub taps: HashMap<u32, Vec<Tap<(String, Form)>>>,
    /// A slot cannot read past the dropping of its publication, so another id is another log.
    pub publication: u32,
    /// As SQL.
    pub user: String,
}

#[derive(Deserialize)]
struct Settings {
    user: String,
    is_standby: bool,
    wal_level: String,
    wal_senders: u32,
    slots: u32,
    other_slots: u32,
    keep_size: Option<String>,
    standbys: String,
    publication_name: String,
    publication: Option<Publication>,
}

#[derive(Deserialize)]
struct Publication {
    oid: u32,
    has_every_action: bool,
}

#[derive(Deserialize)]
struct Table {
    oid: u32,
    /// As SQL.
    name: String,
    kind: char,
    is_logged: bool,
    is_published: bool,
    row_filter: Option<String>,
    /// The columns that are published, where the server tells.
    listed: Option<Vec<String>>,
    /// Whether any publication has a list of its columns, which must cover its replica identity.
    has_list: bool,
    /// They change when it is rewritten, and when it is taken out of the publication and put back.
    file: u32,
    membership: Option<u32>,
    /// Those of its columns' enums.
    labels: Vec<String>,
    /// The columns that the log has of an old row.
    identity: Vec<String>,
    /// Each with its type, and whether it is generated.
    columns: Vec<(String, u32, bool)>,
}

pub(super) async fn survey(
    slot: &mut Slot,
    publication: &str,
    jobs: &[Arc<Job>],
) -> Result<(Survey, Layout)> {
    let publication = escaped(publication);
    let sql = include_str!("server.sql").replace("$slot", &escaped(slot.name()));
    let settings: Settings = slot.ask(sql.replace("$publication", &publication)).await?;
    let (mut survey, mut layout, mut wanted) =
        (Survey::new(jobs.len()), Layout::default(), Vec::new());
    // What has to come before a publication, or the applications' updates would fail in between.
    let mut first = BTreeSet::new();
    for (place, job) in jobs.iter().enumerate() {
        let mut has_view = false;
        for name in job.unfollowed() {
            let is_view =
                tree(slot, &publication, name).await?.first().is_some_and(|root| root.kind == 'v');
            survey.unfollowed(place, name, is_view);
            has_view |= is_view;
        }
        for followed in job.followed() {
            let tree = tree(slot, &publication, &followed.table).await?;
            let Some(root) = tree.first().filter(|root| matches!(root.kind, 'r' | 'p')) else {
                survey.no_table(place, &followed.table, !tree.is_empty());
                continue;
            };
            let tap = survey.tap((place, job), followed, &columns(slot, root).await?, has_view);
            survey.depends_on(place, &serde_json::json!([root.columns, root.labels]).to_string());
            for table in &tree {
                survey.depends_on(
                    place,
                    &serde_json::json!([
                        table.oid,
                        table.is_published,
                        table.row_filter,
                        table.listed,
                        table.file,
                        table.membership
                    ])
                    .to_string(),
                );
                layout.taps.entry(table.oid).or_default().push(tap.clone());
            }
            for leaf in tree.iter().filter(|table| table.kind != 'p') {
                check_table(&mut survey, &settings, &tap, root, leaf);
                first.extend(leaf.identity.is_empty().then(|| full_identity(leaf) + "; "));
            }
            wanted.extend((!wanted.contains(&root.name)).then(|| root.name.clone()));
        }
        // What it has not published meanwhile is missed.
        survey.depends_on(
            place,
            &settings.publication.as_ref().is_some_and(|it| it.has_every_action).to_string(),
        );
    }
    check_server(&mut survey, &settings, &String::from_iter(first), &wanted);
    (layout.publication, layout.user) =
        (settings.publication.map_or(0, |it| it.oid), settings.user);
    Ok((survey, layout))
}

async fn tree(slot: &mut Slot, publication: &str, table: &TableName) -> Result<Vec<Table>> {
    let parts = table.schema.iter().chain([&table.name]).map(|part| format!("\"{part}\""));
    let name = Vec::from_iter(parts).join(".");
    let sql = include_str!("table.sql")
        .replace("$publication", publication)
        .replace("$exact", &escaped(&name))
        .replace("$folded", &escaped(&name.to_ascii_lowercase()));
    slot.ask(sql).await
}

async fn columns(slot: &mut Slot, table: &Table) -> Result<Vec<Column<(String, Form)>>> {
    let mut columns = Vec::new();
    for (name, oid, is_generated) in &table.columns {
        let form = slot.form(*oid).await?;
        let is_usable = !is_generated && class(*oid, &form) != Class::Other;
        columns.push((name.clone(), is_usable.then(|| (name.clone(), form))));
    }
    Ok(columns)
}

fn check_server(survey: &mut Survey, settings: &Settings, first: &str, tables: &[String]) {
    let restart =
        |setting: String| format!("run `alter system set {setting};` and restart PostgreSQL");
    let Settings { wal_level, slots, publication_name: name, .. } = settings;
    survey.demand(
        !settings.is_standby,
        "the server is a standby, and changes are read from the primary",
        "name that in the source's `primary_url`",
    );
    survey.demand(
        wal_level == "logical",
        format_args!("`follow` needs wal_level = logical, and the server has {wal_level}"),
        restart("wal_level = logical".into()),
    );
    survey.demand(
        settings.wal_senders > 0,
        "the server allows no replication",
        restart("max_wal_senders = 10".into()),
    );
    survey.demand(
        settings.other_slots < *slots,
        format_args!("all of the server's {slots} replication slots are taken"),
        restart(format!("max_replication_slots = {}", slots + 4)),
    );
    survey.demand(
        !settings.standbys.contains('*'),
        "synchronous_standby_names has `*`, so commits would wait for preheat as for a standby",
        "name the standbys, as in `alter system set synchronous_standby_names = 'ANY 1 (a, b)';`",
    );
    let tables =
        if tables.is_empty() { String::new() } else { format!(" for table {}", tables.join(", ")) };
    survey.demand(
        settings.publication.is_some(),
        format_args!("the database has no publication {name}"),
        format_args!("run `{first}create publication {name}{tables};`"),
    );
    survey.demand(
        settings.publication.as_ref().is_none_or(|publication| publication.has_every_action),
        format_args!("the publication {name} leaves some kinds of change out"),
        format_args!(
            "run `alter publication {name} set (publish = 'insert, update, delete, truncate');`"
        ),
    );
    if settings.keep_size.as_deref() == Some("-1") {
        let error = Error::permanent(
            "while no daemon runs, nothing limits the WAL that its slot holds back",
        )
        .help("run `alter system set max_slot_wal_keep_size = '10GB'; select pg_reload_conf();`");
        survey.findings.push(Finding { job: None, gravity: Gravity::Advice, error });
    }
}

/// `leaf` holds rows of the table `root` that `tap` is on, and may be that table itself.
fn check_table(
    survey: &mut Survey,
    settings: &Settings,
    tap: &Tap<(String, Form)>,
    root: &Table,
    leaf: &Table,
) {
    let (publication, name) = (&settings.publication_name, &leaf.name);
    let mut report = |gravity, lack: String, sql: String| {
        survey.report(tap.job, gravity, lack, format!("run `{sql};`"))
    };
    let publish_whole = format!(
        "alter publication {publication} drop table {name}; alter publication {publication} add table {name}"
    );
    if !leaf.is_logged {
        report(
            Gravity::Blinding,
            format!("table {name} is not logged"),
            format!("alter table {name} set logged"),
        );
    } else if !leaf.is_published && settings.publication.is_some() {
        let name = if root.kind == 'p' { &root.name } else { name };
        let first =
            if leaf.identity.is_empty() { full_identity(leaf) + "; " } else { String::new() };
        report(
            Gravity::Blinding,
            format!("table {name} is not in the publication {publication}"),
            format!("{first}alter publication {publication} add table {name}"),
        );
    } else if let Some(filter) = &leaf.row_filter {
        report(
            Gravity::Blinding,
            format!("the publication {publication} has only the rows of {name} where {filter}"),
            publish_whole,
        );
    } else if let Some(column) =
        tap.columns.iter().map(|(name, _)| name).chain(&leaf.identity).find(|it| leaf.lacks(it))
    {
        report(
            Gravity::Slowing,
            format!("the publication {publication} leaves out the column `{column}` of {name}"),
            publish_whole,
        );
    }
    let needs_old_rows = matches!(tap.effect, Effect::Keys(_));
    let lacking =
        tap.columns.iter().find(|(column, _)| needs_old_rows && !leaf.identity.contains(column));
    let lack = match lacking {
        _ if leaf.identity.is_empty() => {
            format!(
                "table {name} has no replica identity, so once it is published its updates and deletes fail"
            )
        }
        Some((column, _)) => {
            format!(
                "the replica identity of table {name} lacks `{column}`, so each update or delete takes a full run"
            )
        }
        None => return,
    };
    if !leaf.has_list {
        return report(Gravity::Slowing, lack, full_identity(leaf));
    }
    let columns =
        BTreeSet::from_iter(tap.columns.iter().map(|(name, _)| name).chain(&leaf.identity));
    let columns =
        Vec::from_iter(columns.iter().map(|name| format!("\"{}\"", name.replace('"', "\"\""))))
            .join(", ");
    let index = format!("identity_{}", leaf.oid);
    let sql = format!(
        "create unique index {index} on {name} ({columns}); alter table {name} replica identity using index {index}"
    );
    report(
        Gravity::Slowing,
        lack + "; every publication's list of its columns has to have those of the new one",
        sql,
    );
}

fn full_identity(table: &Table) -> String {
    format!("alter table {} replica identity full", table.name)
}

impl Table {
    /// Whether a list in the publication leaves out this column, unless that is generated.
    fn lacks(&self, column: &String) -> bool {
        let is_generated =
            self.columns.iter().any(|(name, _, is_generated)| name == column && *is_generated);
        self.has_list
            && !is_generated
            && self.listed.as_ref().is_some_and(|listed| !listed.contains(column))
    }
}
