//! The contract that every source keeps.

use serde_json::json;

use crate::purges::serve;
use crate::support::database::{Database, Kind, PASSWORD};
use crate::support::project::{Project, counts};
use crate::support::redis::Redis;
use crate::support::{tls, wait_for};
use crate::{item, items};

/// Makes each function a test of each of the kinds.
macro_rules! contract {
    ($($module:ident: $kind:ident),* => $tests:tt) => { $(contract!(@ $module $kind $tests);)* };
    (@ $module:ident $kind:ident [$($test:ident),* $(,)?]) => {
        mod $module {
            $(#[test] fn $test() { super::$test(super::Kind::$kind) })*
        }
    };
}

contract!(postgres: Postgres, mysql: Mysql, sqlite: Sqlite => [
    every_row_arrives_and_changes_follow,
    null_and_empty_and_the_word_stay_distinct,
    any_text_survives,
    a_missing_column_fails_in_the_databases_words,
    a_template_is_checked_even_without_rows,
    a_query_may_end_in_a_semicolon_or_a_comment,
    the_source_is_only_read,
    an_error_amid_the_rows_removes_nothing,
    a_timeout_stops_the_query,
    an_unreachable_source_is_named,
    a_narrowed_read_finds_each_key_and_takes_no_text_for_sql,
    a_narrowed_read_keeps_a_collections_order,
]);

contract!(postgres_server: Postgres, mysql_server: Mysql => [
    a_cancel_stops_the_query,
    a_narrowed_read_touches_only_its_rows,
    a_killed_session_removes_nothing,
    a_wrong_password_is_named_and_not_shown,
    tls_trusts_the_given_authority_and_no_other,
]);

fn job(query: &str, more: &str) -> String {
    format!("[jobs.items]\nquery = '''{query}'''\nkey = 'item:{{id}}'\nttl = 'never'\n{more}\n")
}

/// A query that would take far longer than any test.
fn endless(kind: Kind) -> &'static str {
    match kind {
        Kind::Postgres => "select 1 as id, pg_sleep(600) as endless",
        Kind::Mysql => "select 1 as id, sleep(600) as endless",
        Kind::Sqlite => {
            "with recursive n (i) as (select 1 union all select i + 1 from n) select max(i) as id from n"
        }
    }
}

fn every_row_arrives_and_changes_follow(kind: Kind) {
    let (database, redis) = (Database::with_items(kind, 9000), Redis::start());
    let project = Project::new(&database, &redis, &items());
    assert_eq!(counts(&project.warm()), [9000, 0, 0, 0]);
    let all = redis.each::<Option<String>>(&["GET"]);
    assert_eq!(all.len(), 9000);
    assert!((1..=9000).all(|id| all[&format!("item:{id}")] == item(id)));

    database.sql("update items set name = 'new' where id = 2; delete from items where id = 3; insert into items values (0, 'zero')");
    assert_eq!(counts(&project.warm()), [1, 1, 8998, 1]);
    assert_eq!(redis.get("item:2").unwrap(), r#"{"id":2,"name":"new"}"#);
    assert_eq!(redis.get("item:3"), None);
}

fn null_and_empty_and_the_word_stay_distinct(kind: Kind) {
    let (database, redis) = (Database::new(kind), Redis::start());
    database.sql("create table items (id integer, nick text); insert into items values (1, 'a'), (2, ''), (3, 'null'), (null, 'x')");
    let others = "
        [jobs.json]\nquery = 'select * from items'\nkey = 'json:{id}'\nttl = 'never'
        [jobs.text]\nquery = 'select * from items'\nkey = 'text:{id}'\nvalue = '{nick}'\nttl = 'never'";
    let project = Project::new(
        &database,
        &redis,
        &job("select * from items", &format!("type = 'hash'{others}")),
    );
    assert_eq!(project.warm()["skipped"], 1);
    let hash = |key| redis.call::<Vec<String>>(&["HGETALL", key]);
    assert_eq!(hash("item:1"), ["id", "1", "nick", "a"]);

    database.sql("update items set nick = null where id = 1");
    assert_eq!(counts(&project.warm()), [0, 1, 2, 0]);
    assert_eq!(hash("item:1"), ["id", "1"]);
    assert_eq!(hash("item:2"), ["id", "2", "nick", ""]);
    assert_eq!(hash("item:3"), ["id", "3", "nick", "null"]);
    let json = ["json:1", "json:2", "json:3"].map(|key| redis.get(key).unwrap());
    assert_eq!(
        json,
        [r#"{"id":1,"nick":null}"#, r#"{"id":2,"nick":""}"#, r#"{"id":3,"nick":"null"}"#]
    );
    assert_eq!(
        ["text:1", "text:2", "text:3"].map(|key| redis.get(key)),
        [None, Some("".into()), Some("null".into())]
    );
}

fn any_text_survives(kind: Kind) {
    let text = "a \"b\" \\ {c} *? \\N \r\n\t\u{1}\u{8}\u{b}\u{c} é 漢 🦀";
    let literal =
        if kind == Kind::Mysql { format!("x'{}'", hex::encode(text)) } else { format!("'{text}'") };
    let (database, redis) = (Database::new(kind), Redis::start());
    database.sql(&format!("create table items (id text); insert into items values ({literal})"));
    Project::new(&database, &redis, &job("select id from items", "")).warm();
    let value = redis.get(&format!("item:{text}")).unwrap();
    assert_eq!(serde_json::from_str::<serde_json::Value>(&value).unwrap()["id"], text);
}

fn a_missing_column_fails_in_the_databases_words(kind: Kind) {
    let (database, redis) = (Database::with_items(kind, 3), Redis::start());
    let project = Project::new(&database, &redis, &items());
    project.warm();
    project.jobs(&job("select id, nmae from items", ""));
    project.run(&["warm"]).expect(1).says("source `db`").says("column").says("nmae");
    project.run(&["check", "--connect"]).expect(78).says("nmae").says("jobs/all.toml:2:9");
    assert_eq!(redis.get("item:1"), item(1));
}

fn a_template_is_checked_even_without_rows(kind: Kind) {
    let (database, redis) = (Database::with_items(kind, 0), Redis::start());
    let project = Project::new(&database, &redis, &job("select * from items", "value = '{title}'"));
    project.run(&["check"]).expect(0);
    project
        .run(&["check", "--connect"])
        .expect(78)
        .says("jobs/all.toml:5:9")
        .says("its columns are id, name");
    project.run(&["warm"]).expect(1).says("value uses {title}, which the query does not return");
}

fn a_query_may_end_in_a_semicolon_or_a_comment(kind: Kind) {
    let (database, redis) = (Database::with_items(kind, 2), Redis::start());
    let project = Project::new(&database, &redis, "");
    for query in [
        "select * from items where name <> ';é';\n",
        "-- all\nselect * from items -- of them",
        "select * from items; -- done",
    ] {
        project.jobs(&job(query, ""));
        assert_eq!(project.warm()["rows"], 2);
    }
}

fn the_source_is_only_read(kind: Kind) {
    let (database, redis) = (Database::with_items(kind, 3), Redis::start());
    // Writes that the configuration's own look at the SQL cannot see.
    database.sql(match kind {
        Kind::Postgres => "create function wipe() returns int language sql as 'delete from items returning 1'",
        Kind::Mysql => "delimiter //\ncreate function wipe() returns int deterministic begin delete from items; return 1; end//",
        Kind::Sqlite => "",
    });
    let query = if kind == Kind::Sqlite {
        "with a as (select 1) delete from items returning id"
    } else {
        "select wipe() as id"
    };
    let project = Project::new(&database, &redis, &job(query, ""));
    let error =
        project.warm_to("failed")["error"].to_string().to_lowercase().replace([' ', '-'], "");
    assert!(error.contains("readonly"), "{error}");
    project.jobs(&items());
    assert_eq!(project.warm()["rows"], 3);
}

fn an_error_amid_the_rows_removes_nothing(kind: Kind) {
    let (database, redis) = (Database::with_items(kind, 9000), Redis::start());
    let project = Project::new(&database, &redis, &items());
    project.warm();
    // The smallest integer has no absolute value.
    let breaking = "select id, name from items where abs(-9223372036854775807 - case when id = 8000 then 1 else 0 end) > 0";
    project.jobs(&job(breaking, ""));
    let report = project.warm_to("failed");
    assert!(report["rows"].as_u64().unwrap() < 8000);
    assert_eq!(redis.keys().len(), 9000);
}

fn a_timeout_stops_the_query(kind: Kind) {
    let (database, redis) = (Database::new(kind), Redis::start());
    let quick =
        "[jobs.quick]\nquery = 'select 1 as id'\nkey = 'quick'\nttl = 'never'\nevery = '200ms'";
    let project =
        Project::new(&database, &redis, &job(endless(kind), &format!("timeout = '1s'\n{quick}")));
    project.connect(
        &format!("url = '{}'\nmax_concurrent = 1", database.url()),
        &format!("url = '{}'", redis.url()),
    );
    let daemon = project.daemon();
    let failed = daemon.report("items", |report| report["status"] == "failed");
    assert_eq!(failed["error"], "timed out after 1s");
    // The only permit comes back when the query has stopped.
    daemon.report("quick", |report| {
        report["status"] == "ok" && report["started_at"].as_str() > failed["started_at"].as_str()
    });
    let runs = daemon.so_far().reports_of("quick").len();
    wait_for("another quick run", || daemon.so_far().reports_of("quick").len() > runs + 1);
    daemon.stop();
    if kind != Kind::Sqlite {
        wait_for("the query to end", || database.sessions_running("endless").is_empty());
    }
}

fn an_unreachable_source_is_named(kind: Kind) {
    let (redis, port) = (Redis::start(), crate::support::process::free_port());
    let (url, cause) = match kind {
        Kind::Postgres => (format!("postgresql://app:{PASSWORD}@127.0.0.1:{port}/shop"), "refused"),
        Kind::Mysql => (format!("mariadb://app:{PASSWORD}@127.0.0.1:{port}/shop"), "refused"),
        Kind::Sqlite => ("sqlite://absent.db".into(), "absent.db: No such file"),
    };
    let project = Project::empty();
    project.connect(&format!("url = '{url}'"), &format!("url = '{}'", redis.url()));
    project.jobs(&items());
    project.run(&["warm"]).expect(1).says("source `db`").says(cause).hides(PASSWORD);
    project.run(&["check", "--connect"]).expect(1).says(cause).hides(PASSWORD);
    assert!(!project.path("absent.db").exists());
}

fn a_cancel_stops_the_query(kind: Kind) {
    let (database, redis) = (Database::new(kind), Redis::start());
    let project = Project::new(&database, &redis, &job(endless(kind), ""));
    let warm = project.start(&["warm", "--json"]);
    wait_for("the query to start", || !database.sessions_running("endless").is_empty());
    warm.signal("INT");
    assert_eq!(
        warm.wait().expect(1).hides("may still be running").reports()[0]["status"],
        "cancelled"
    );
    wait_for("the query to end", || database.sessions_running("endless").is_empty());
}

fn a_killed_session_removes_nothing(kind: Kind) {
    let (database, redis) = (Database::with_items(kind, 100_000), Redis::start());
    let project = Project::new(&database, &redis, &items());
    project.warm();
    let sleep = if kind == Kind::Postgres { "pg_sleep(600)::text" } else { "sleep(600)" };
    let stalling = format!(
        "select id, case when id = 60000 then {sleep} else 'stalling' end as name from items"
    );
    project.jobs(&job(&stalling, ""));
    let warm = project.start(&["warm", "--json"]);
    wait_for("the first rows", || redis.get("item:1000") != item(1000));
    database.kill_session(&database.sessions_running("stalling")[0]);

    let report = warm.wait().expect(1).reports().remove(0);
    assert_eq!((&report["status"], &report["removed"]), (&"failed".into(), &0.into()));
    assert_eq!(redis.keys().len(), 100_000);
    assert_eq!(redis.get("item:99999"), item(99_999));
}

fn a_wrong_password_is_named_and_not_shown(kind: Kind) {
    let (database, redis) = (Database::with_items(kind, 3), Redis::start());
    let project = Project::new(&database, &redis, &items());
    project.warm();
    let (url, cache) =
        (database.url().replace(PASSWORD, "wr0ng"), format!("url = '{}'", redis.url()));
    project.connect(&format!("url = '{url}'"), &cache);
    let cause =
        if kind == Kind::Postgres { "password authentication failed" } else { "Access denied" };
    project.run(&["warm"]).expect(1).says(cause).hides("wr0ng");
    assert_eq!(redis.keys().len(), 3);

    project.write("secret", format!("{PASSWORD}\r\n"));
    project.connect(&format!("url = '{url}'\npassword_file = 'secret'"), &cache);
    project.warm();
}

fn tls_trusts_the_given_authority_and_no_other(kind: Kind) {
    let (database, redis) = (Database::new(kind), Redis::start());
    let cipher = match kind {
        Kind::Postgres => {
            "select 1 as id, version as tls from pg_stat_ssl where pid = pg_backend_pid()"
        }
        _ => "show session status like 'Ssl_version'",
    };
    let project = Project::new(
        &database,
        &redis,
        &format!("[jobs.tls]\nquery = \"{cipher}\"\nkey = 'tls'\nttl = '1h'"),
    );
    let trust = |ca: &std::path::Path| {
        project.connect(
            &format!("url = '{}'\nca_file = '{}'", database.url(), ca.display()),
            &format!("url = '{}'", redis.url()),
        );
    };
    trust(&database.ca_file());
    project.warm();
    assert!(redis.get("tls").unwrap().contains("TLSv1."));

    trust(&tls::issue(&project.path(""))[0]);
    project.run(&["warm"]).expect(1).says("certificate");
}

fn a_narrowed_read_finds_each_key_and_takes_no_text_for_sql(kind: Kind) {
    let texts = [
        "a:b",
        "'; drop table t; --",
        "\\",
        "\\' or 1=1 #",
        "é漢🦀",
        "",
        "07",
        "7",
        "A",
        "a",
        "a ",
        "%_",
    ];
    let (database, redis) = (Database::new(kind), Redis::start());
    let (columns, values): (&[&str], _) = match kind {
        Kind::Postgres => (
            &[
                "numeric(5,2)",
                "float8",
                "date",
                "timestamptz",
                "bool",
                "uuid",
                "char(3)",
                "inet",
                "bytea",
            ],
            "-1.5, 0.1, '2027-01-02', now(), true, gen_random_uuid(), 'x', '127.0.0.1', 'ab'",
        ),
        Kind::Mysql => (
            &[
                "decimal(5,2)",
                "float",
                "date",
                "datetime",
                "int(4) zerofill",
                "enum('x')",
                "char(3) character set latin1",
                "varbinary(3)",
            ],
            "-1.5, 0.1, '2027-01-02', now(), 7, 'x', 'é', 'ab'",
        ),
        Kind::Sqlite => {
            (&["", "real", "datetime", "blob", "text"], "7, 0.1, '2027-01-02 03:04:05', x'6162', 7")
        }
    };
    let declared: Vec<_> =
        columns.iter().enumerate().map(|(index, column)| format!("c{index} {column}")).collect();
    database.sql(&format!(
        "create table t (id int, word text, v int); create table typed (v int, {}); insert into typed values (1, {values})",
        declared.join(", ")
    ));
    for (id, text) in texts.iter().enumerate() {
        let literal = if kind == Kind::Mysql {
            format!("x'{}'", hex::encode(text))
        } else {
            format!("'{}'", text.replace('\'', "''"))
        };
        database.sql(&format!("insert into t values ({id}, {literal}, 1)"));
    }
    let job = |name: &str, table: &str, key: &str| {
        format!(
            "[jobs.{name}]\nquery = 'select * from {table}'\nkey = '{name}:{key}'\nvalue = '{{v}}'\nttl = '1h'\n"
        )
    };
    let typed = (0..columns.len())
        .map(|index| job(&format!("c{index}"), "typed", &format!("{{c{index}}}")));
    let jobs: String =
        typed.chain([job("word", "t", "{word}"), job("both", "t", "{word}:{id}")]).collect();
    let project = Project::new(&database, &redis, &jobs);
    let (daemon, api) = serve(&project);
    let keys = redis.keys();
    assert_eq!(keys.len(), columns.len() + 2 * texts.len());

    database.sql("update t set v = 2; update typed set v = 2");
    api.purge(json!({"keys": keys, "mode": "refresh"}));
    assert_eq!(
        redis.each::<u8>(&["GET"]).into_iter().collect::<Vec<_>>(),
        Vec::from_iter(keys.iter().map(|key| (key.clone(), 2)))
    );
    for odd in [
        "1 or 1=1",
        "'",
        "\0",
        "🦀",
        "2027-02-30",
        "0000-01-01",
        "1e999",
        "99999999999999999999999",
        "a:b:00",
    ] {
        let names = (0..columns.len())
            .map(|index| format!("c{index}"))
            .chain(["word".into(), "both".into()]);
        api.purge(json!({"keys": names.map(|name| format!("{name}:{odd}")).collect::<Vec<_>>(), "mode": "refresh"}));
    }
    assert_eq!(redis.keys(), keys);
    assert_eq!(daemon.stop().hides("WARN").reports().len(), 0);
}

fn a_narrowed_read_keeps_a_collections_order(kind: Kind) {
    let (database, redis) = (Database::with_items(kind, 9), Redis::start());
    let project = Project::new(&database, &redis, &crate::caches::all_types(2, "1h"));
    let (_daemon, api) = serve(&project);
    database.sql("delete from items where id = 5");
    api.purge(json!({"keys": ["list:1"], "mode": "refresh"}));
    assert_eq!(
        redis.call::<Vec<String>>(&["LRANGE", "list:1", "0", "-1"]),
        ["item 9", "item 7", "item 3", "item 1"]
    );
}

fn a_narrowed_read_touches_only_its_rows(kind: Kind) {
    let (database, redis) = (Database::with_items(kind, 9), Redis::start());
    database.sql("alter table items add n bigint default 0");
    let project =
        Project::new(&database, &redis, &job("select id, name, n + 1 as next from items", ""));
    let (_daemon, api) = serve(&project);
    // Reading the second row is now an overflow.
    database.sql(
        "update items set name = 'new'; update items set n = 9223372036854775807 where id = 2",
    );
    api.purge(json!({"keys": ["item:1"], "mode": "refresh"}));
    assert!(redis.get("item:1").unwrap().contains("new"));
    project.warm_to("failed");
}
