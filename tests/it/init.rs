//! `preheat init`, and the schema that goes with it.

use crate::support::database::{Database, Kind};
use crate::support::project::{Project, Running};
use crate::support::redis::Redis;

fn from_a_url_to_a_warm_cache(kind: Kind) {
    let (database, redis, project) = (Database::new(kind), Redis::start(), Project::empty());
    let tables = "create table users (id integer primary key, email text, password_hash text, `apiKey` text);
        insert into users values (1, 'a@b', 'hidden', 'hidden');
        create table `order` (`group` integer, `user` integer, `it's {odd}` text, primary key (`user`, `group`));
        insert into `order` values (2, 1, 'x');
        create table `Prix d'été` (code varchar(9) not null unique, updated_at integer);
        insert into `Prix d'été` values ('a', 5);
        create table wide (id integer primary key, WIDE);
        insert into wide (id) values (1);
        create table logs (line text);
        create table api_tokens (id integer primary key);
        create table schema_migrations (version integer primary key);
        create view everyone as select * from users;";
    let wide = Vec::from_iter((0..30).map(|number| format!("column_{number} integer"))).join(", ");
    database.sql(
        &tables
            .replace("WIDE", &wide)
            .replace('`', if kind == Kind::Postgres { "\"" } else { "`" }),
    );

    let url = url::Url::parse(&database.url()).unwrap();
    let password = percent_encoding::percent_decode_str(url.password().unwrap_or("none"))
        .decode_utf8()
        .unwrap();
    let run = |arguments: &[&str]| {
        Running::start(
            project
                .command(&[&["--config", "new/main.toml"], arguments].concat())
                .env("DB_PASSWORD", &*password),
        )
        .wait()
    };
    let outcome =
        run(&["init", &database.url(), "--cache", &redis.url()]).expect(0).says("4 of 7 tables");
    let written = std::fs::read_to_string(project.path("new/main.toml")).unwrap();
    assert_eq!(
        [
            written.contains("password = \"${DB_PASSWORD}\""),
            outcome.stdout.contains("export DB_PASSWORD")
        ],
        [kind != Kind::Sqlite; 2]
    );
    assert!(
        url.password().is_none_or(|password| !written.contains(&format!("{password}@"))),
        "{written}"
    );
    for words in [
        "secrets: password_hash, apiKey",
        "logs: it has no primary",
        "api_tokens: it or its key",
        "# cursor = \"updated_at\"",
    ] {
        assert!(written.contains(words), "{words}:\n{written}");
    }
    run(&["check", "--connect"]).expect(0).hides("warning");
    run(&["warm"]).expect(0);
    assert_eq!(
        ["users:1", "order:1:2", "Prix_d_été:a"].map(|key| redis.get(key).unwrap_or_default()),
        [
            r#"{"id":1,"email":"a@b"}"#,
            r#"{"group":2,"user":1,"it's {odd}":"x"}"#,
            r#"{"code":"a","updated_at":5}"#
        ]
    );
    assert!(redis.get("wide:1").unwrap().ends_with("\"column_29\":null}"));

    run(&["init", &database.url()]).expect(1).says("exists already");
    assert_eq!(std::fs::read_to_string(project.path("new/main.toml")).unwrap(), written);
    assert_eq!(
        std::fs::read_to_string(project.path("new/preheat.schema.json")).unwrap(),
        run(&["schema"]).stdout
    );
}

#[test]
fn postgresql_goes_from_a_url_to_a_warm_cache() {
    from_a_url_to_a_warm_cache(Kind::Postgres);
}

#[test]
fn mysql_goes_from_a_url_to_a_warm_cache() {
    from_a_url_to_a_warm_cache(Kind::Mysql);
}

#[test]
fn sqlite_goes_from_a_url_to_a_warm_cache() {
    from_a_url_to_a_warm_cache(Kind::Sqlite);
}

#[test]
fn a_large_table_is_not_turned_on_and_a_failure_leaves_no_file() {
    let (database, project) = (Database::with_items(Kind::Postgres, 1), Project::empty());
    project.run(&["init", "https://api.invalid"]).expect(2).says("postgres://");
    project.run(&["init", "sqlite://absent.db"]).expect(1).says("absent.db");
    project.run(&["init", &Database::new(Kind::Postgres).url()]).expect(1).says("no table");
    assert_eq!(std::fs::read_dir(project.path("")).unwrap().count(), 0);

    database.sql("update pg_class set reltuples = 5e8 where relname = 'items'");
    project.write("preheat.schema.json", "mine");
    project.run(&["init", &database.url()]).expect(0).says("0 of 1 tables");
    let read = |name| std::fs::read_to_string(project.path(name)).unwrap();
    assert!(
        read("preheat.toml").contains("\n# [jobs.items]\n")
            && read("preheat.schema.json") == "mine"
    );
}
