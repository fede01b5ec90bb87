//! The Chinook sample database, by Luis Rocha, from all three databases.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::support::database::{Database, Kind};
use crate::support::project::Project;
use crate::support::redis::Redis;
use crate::support::shared;

const TABLES: [&str; 11] = [
    "Album",
    "Artist",
    "Customer",
    "Employee",
    "Genre",
    "Invoice",
    "Invoice_Line",
    "Media_Type",
    "Playlist",
    "Playlist_Track",
    "Track",
];
const ROWS: usize = 15_607;

/// A table's name and key columns, as that database's script spells them.
fn spelling(kind: Kind, table: &str) -> (String, Vec<String>) {
    let spell = |name: String| {
        if kind == Kind::Postgres { name.to_lowercase() } else { name.replace('_', "") }
    };
    let keys = if table == "Playlist_Track" { vec!["Playlist", "Track"] } else { vec![table] };
    (spell(table.into()), keys.into_iter().map(|key| spell(format!("{key}_Id"))).collect())
}

/// Loads every table, and returns the database and all that the cache then holds.
fn load(kind: Kind, script: &str) -> Option<(Database, BTreeMap<String, String>)> {
    let script =
        std::fs::read_to_string(shared(&format!("data/chinook/Chinook_{script}.sql"))?).unwrap();
    let (database, redis) = (Database::new(kind), Redis::start());
    // What comes before would make a database of its own.
    database.sql(&script[script.find("CREATE TABLE").unwrap()..]);
    let jobs = TABLES.map(|table| {
        let (name, keys) = spelling(kind, table);
        format!(
            "[jobs.{table}]\nquery = 'select * from {name}'\nkey = '{table}:{{{}}}'\nttl = '1h'\n",
            keys.join("}:{")
        )
    });
    Project::new(&database, &redis, &jobs.concat()).warm();
    let cached = redis.each(&["GET"]);
    assert_eq!(cached.len(), ROWS);
    Some((database, cached))
}

#[test]
fn from_postgres_it_equals_row_to_json() {
    let Some((database, cached)) = load(Kind::Postgres, "PostgreSql") else { return };
    let mut expected = BTreeMap::new();
    for table in TABLES {
        let (name, keys) = spelling(Kind::Postgres, table);
        let rows = database.sql(&format!(
            "select concat_ws(':', '{table}', {}), row_to_json(t) from {name} t",
            keys.join(",")
        ));
        expected.extend(
            rows.lines()
                .map(|row| row.split_once('|').unwrap())
                .map(|(key, json)| (key.to_owned(), json.to_owned())),
        );
    }
    assert_eq!(expected.len(), ROWS);
    for (key, json) in expected {
        assert_eq!(cached[&key], json);
    }
}

#[test]
fn mysql_and_sqlite_give_the_same_values() {
    let Some((_, mysql)) = load(Kind::Mysql, "MySql") else { return };
    let Some((_, sqlite)) = load(Kind::Sqlite, "Sqlite") else { return };
    assert!(mysql["Invoice:1"].contains(
        r#""InvoiceDate":"2021-01-01T00:00:00","BillingAddress":"Theodor-Heuss-Straße 34""#
    ));
    // MySQL's parser eats the backslashes in the script's track names.
    let parse = |json: &str| serde_json::from_str::<Value>(&json.replace(r"\\", "")).unwrap();
    for (key, json) in &mysql {
        assert_eq!(parse(json), parse(&sqlite[key]), "{key}");
    }
}
