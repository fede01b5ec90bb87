//! Read-through.

use std::io::{Read, Write};
use std::net::TcpStream;

use reqwest::Method;
use serde_json::json;

use crate::item;
use crate::promises::Gate;
use crate::purges::serve;
use crate::support::api::Api;
use crate::support::database::{Database, Kind};
use crate::support::process::output;
use crate::support::project::{Project, counts};
use crate::support::redis::{Redis, Setup};
use crate::support::wait_for;

/// A job that warms the first three items, and reads any through from `table`.
fn through(table: &str, more: &str) -> String {
    format!(
        "[jobs.items]\nquery = 'select id, name from items where id <= 3'\nkey = 'item:{{id}}'\nttl = '1h'\n\
         lookup = 'select id, name from {table} where id = :id'\n{more}\n"
    )
}

const BACKUP: &str = "backup = { key = 'stale:item:{id}', ttl = '7d' }";
const GUARD: &str = "guard = 'ids'\n[jobs.ids]\ntype = 'bloom'\nquery = 'select id from items'\nkey = 'ids'\ngrace = '0s'";

/// The status, where the value is from, and the value.
fn read(api: &Api, key: &str) -> (u16, String, Option<String>) {
    let key = percent_encoding::utf8_percent_encode(key, percent_encoding::NON_ALPHANUMERIC);
    let answer = api.request(Method::GET, &format!("/v1/keys/{key}")).send().unwrap();
    let (status, origin) =
        (answer.status().as_u16(), answer.headers().get("preheat-cache").cloned());
    assert_eq!(status == 503, answer.headers().contains_key("retry-after"));
    let origin = origin.map_or_else(String::new, |origin| origin.to_str().unwrap().to_owned());
    (status, origin, Some(answer.text().unwrap()).filter(|_| status == 200))
}

fn found(origin: &str, value: Option<String>) -> (u16, String, Option<String>) {
    (200, origin.to_owned(), value)
}

#[test]
fn a_miss_is_loaded_and_stored_and_a_missing_row_remembered_on_every_database() {
    for (kind, nodes) in [(Kind::Postgres, 1), (Kind::Mysql, 3), (Kind::Sqlite, 1)] {
        let (database, redis) =
            (Database::with_items(kind, 100), Setup { nodes, ..Setup::node() }.start());
        let project =
            Project::new(&database, &redis, &through("items", "ranges = { id = { min = 1 } }"));
        project.run(&["check", "--connect"]).expect(0);
        let (_daemon, api) = serve(&project);
        assert_eq!(read(&api, "item:1"), found("hit", item(1)));
        assert_eq!(
            [(); 2].map(|()| read(&api, "item:50")),
            [found("miss", item(50)), found("hit", item(50))]
        );
        assert!((3590..=3960).contains(&redis.call::<i64>(&["TTL", "item:50"])));

        assert_eq!(read(&api, "item:101").0, 404);
        database.sql("insert into items values (101, 'item 101'), (0, 'item 0')");
        assert_eq!(["item:101", "item:0", "other:1"].map(|key| read(&api, key).0), [404; 3]);
        assert!((1..=60).contains(&redis.call::<i64>(&["TTL", "preheat:missing:item:101"])));
        api.purge(json!({"keys": ["item:101"]}));
        assert_eq!(read(&api, "item:101").2, item(101));
        assert_eq!(api.get("/v1/purges").as_array().unwrap().len(), 1, "a load is no purge");
    }
}

#[test]
fn a_part_that_its_column_cannot_hold_is_a_missing_row() {
    let hostile = [
        "x",
        "07",
        "1.5",
        "99999999999999999999999",
        "1' or '1'='1",
        "1;--",
        "\\",
        "\0",
        "漢😀",
        "-0",
        " 7",
        "2027-02-30",
    ];
    let postgres = [
        ("int2", "7"),
        ("numeric", "7.50"),
        ("uuid", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"),
        ("date", "2027-02-03"),
        ("mood", "calm"),
        ("bool", "true"),
        ("inet", "10.0.0.1"),
        ("text", "o'é"),
    ];
    let mysql = [
        ("tinyint", "7"),
        ("date", "2027-02-03"),
        ("enum('calm')", "calm"),
        ("varchar(9) charset latin1", "o'é"),
    ];
    let cases = [
        (Kind::Postgres, &postgres[..]),
        (Kind::Mysql, &mysql),
        (Kind::Sqlite, &[("integer", "7"), ("text", "7"), ("", "7")]),
    ];
    for (kind, columns) in cases {
        let (database, redis, mut jobs) = (Database::new(kind), Redis::start(), String::new());
        if kind == Kind::Postgres {
            database.sql("create type mood as enum ('calm')");
        }
        for (n, (column, value)) in columns.iter().enumerate() {
            database.sql(&format!(
                "create table t{n} (id {column}); insert into t{n} values ('{}')",
                value.replace('\'', "''")
            ));
            jobs += &format!(
                "[jobs.t{n}]\nquery = 'select id from t{n} where 1 = 0'\nlookup = 'select id from t{n} where id = :id'\n\
                 key = 't{n}:{{id}}'\nvalue = '{{id}}'\nttl = '1h'\n"
            );
        }
        let project = Project::new(&database, &redis, &jobs);
        let (_daemon, api) = serve(&project);
        for (n, (column, value)) in columns.iter().enumerate() {
            // All at once, so that they share batches.
            std::thread::scope(|scope| {
                for part in hostile.iter().chain([value]) {
                    let (api, expected) = (&api, if part == value { 200 } else { 404 });
                    scope.spawn(move || {
                        assert_eq!(
                            read(api, &format!("t{n}:{part}")).0,
                            expected,
                            "{kind:?} {column} {part}"
                        )
                    });
                }
            });
        }
    }
}

#[test]
fn collections_are_answered_as_json_and_keys_that_differ_in_case_stay_apart() {
    let (database, redis) = (Database::new(Kind::Mysql), Redis::start());
    database.sql(
        "create table t (id varchar(9), n int); insert into t values ('a', 2), ('a', 1), ('A', 3)",
    );
    let cases = [
        ("array", "value = '{n}'", " order by n limit 9", "[1,2]"),
        ("list", "value = '{n}'", " order by n", r#"["1","2"]"#),
        ("set", "value = '{id}'", "", r#"["a"]"#),
        ("zset", "value = '{id}'\nscore = 'n'", " and n = 1", r#"[{"member":"a","score":1.0}]"#),
        ("hash", "omit = ['id']", " and n = 1", r#"{"n":"1"}"#),
    ];
    let job = |(kind, more, rest, _)| {
        format!(
            "[jobs.{kind}]\ntype = '{kind}'\nquery = 'select id, n from t where false'\nkey = '{kind}:{{id}}'\nttl = '1h'\n\
             lookup = 'select id, n from t where id = :id{rest}'\n{more}\n"
        )
    };
    let project = Project::new(&database, &redis, &cases.map(job).concat());
    let (_daemon, api) = serve(&project);
    for (kind, .., body) in cases {
        let key = format!("{kind}:a");
        assert_eq!(
            [(); 2].map(|()| read(&api, &key)),
            ["miss", "hit"].map(|origin| found(origin, Some(body.into())))
        );
    }
    api.purge(json!({"keys": ["array:a", "array:A"], "mode": "refresh"}));
    assert_eq!(["array:a", "array:A"].map(|key| redis.get(key).unwrap()), ["[1,2]", "[3]"]);
}

/// Sends a request for each of `keys` before it reads any answer, to the daemons in turn. One that
/// is told to try again does. Returns the statuses.
fn stampede(apis: &[Api], keys: &[String]) -> Vec<u16> {
    rlimit::increase_nofile_limit(32_768).unwrap();
    let send = |(key, api): (&String, &Api)| {
        let mut stream = TcpStream::connect(api.base.trim_start_matches("http://")).unwrap();
        let request =
            format!("GET /v1/keys/{key} HTTP/1.0\r\nAuthorization: Bearer {}\r\n\r\n", api.token);
        stream.write_all(request.as_bytes()).map(|()| stream).unwrap()
    };
    let streams: Vec<_> = keys.iter().zip(apis.iter().cycle()).map(send).collect();
    let status = |(mut stream, key): (TcpStream, &String)| {
        let mut answer = String::new();
        stream.read_to_string(&mut answer).unwrap();
        match answer[9..12].parse().unwrap() {
            503 => (0..20).map(|_| read(&apis[0], key).0).find(|status| *status != 503).unwrap(),
            status => status,
        }
    };
    streams.into_iter().zip(keys).map(status).collect()
}

#[test]
fn ten_thousand_readers_of_a_cold_key_cost_one_query_also_over_two_daemons() {
    let (database, state, redis) =
        (Database::with_items(Kind::Postgres, 100), Database::new(Kind::Postgres), Redis::start());
    let queries = database.count_queries("items", 0.5);
    let projects = [(); 2].map(|()| Project::new(&database, &redis, &through("counted", "")));
    projects.iter().for_each(|project| project.set(&format!("state = '{}'", state.url())));
    let (_daemons, apis): (Vec<_>, Vec<_>) = projects.iter().map(serve).unzip();
    for (count, apis, key) in [(1, &apis[..1], "item:50"), (2, &apis[..], "item:60")] {
        assert_eq!(stampede(apis, &vec![key.to_owned(); 10_000]), [200; 10_000]);
        assert_eq!(queries(), count);
    }
}

#[test]
fn made_up_ids_stop_at_the_guard_and_real_ones_share_queries() {
    let (database, redis) = (Database::with_items(Kind::Postgres, 1000), Redis::start());
    let queries = database.count_queries("items", 0.1);
    let project = Project::new(
        &database,
        &redis,
        &through("counted", &format!("{GUARD}\nerror_rate = 0.02")),
    );
    let (_daemon, api) = serve(&project);
    let apis = [api];
    let keys = |ids: std::ops::Range<u32>| Vec::from_iter(ids.map(|id| format!("item:{id}")));
    assert_eq!(stampede(&apis, &keys(1..1001)), [200; 1000]);
    assert!(queries() < 100, "{}", queries());
    assert_eq!(stampede(&apis, &keys(2000..6000)), [404; 4000]);
    assert!((1..=80).contains(&redis.call::<Vec<String>>(&["KEYS", "preheat:missing:*"]).len()));
}

#[test]
fn a_purge_wins_over_a_load_that_began_before_it() {
    let (database, redis) = (Database::with_items(Kind::Postgres, 100), Redis::start());
    let gate = Gate::close(&database);
    let project = Project::new(&database, &redis, &through("gated", BACKUP));
    let (_daemon, api) = serve(&project);
    std::thread::scope(|scope| {
        scope.spawn(|| read(&api, "item:50"));
        gate.wait_until_reached();
        database.sql("update items set name = 'new' where id = 50");
        api.purge(json!({"keys": ["item:50"]}));
        let later = scope.spawn(|| read(&api, "item:50"));
        gate.open();
        assert!(later.join().unwrap().2.unwrap().contains("new"));
    });
    wait_for("the backup", || redis.get("stale:item:50").is_some());
    assert!(["item:50", "stale:item:50"].iter().all(|key| redis.get(key).unwrap().contains("new")));
}

#[test]
fn a_purge_wins_nor_does_an_older_full_read_overwrite_a_load() {
    let (database, redis) = (Database::with_items(Kind::Postgres, 10), Redis::start());
    let gate = Gate::close(&database);
    let project = Project::new(
        &database,
        &redis,
        &through("items", "").replace("items where id <=", "gated where id <="),
    );
    let (daemon, api) = (project.daemon(), Api::of(&project));
    gate.wait_until_reached();
    database.sql("update items set name = 'new' where id = 2");
    let loaded = read(&api, "item:2").2;
    gate.open();
    daemon.report("items", |report| report["status"] == "ok");
    assert!(redis.get("item:2") == loaded && loaded.unwrap().contains("new"));
}

#[test]
fn a_run_refreshes_what_only_the_lookup_covers_and_prunes_it_only_without_a_row() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 100), Redis::start());
    let project = Project::new(
        &database,
        &redis,
        &through("items", &format!("{BACKUP}\nmissing_value = 'none'")),
    );
    let (_daemon, api) = serve(&project);
    (50..70).for_each(|id| assert_eq!(read(&api, &format!("item:{id}")).0, 200));
    assert_eq!((read(&api, "item:0").0, redis.get("item:0").unwrap()), (404, "none".into()));
    assert_eq!(read(&api, "item:0").0, 404);
    database.sql("update items set name = 'new' where id = 50; delete from items where id = 51; insert into items values (0, 'item 0')");
    redis.run(&["EXPIRE", "item:52", "100"]);
    // Most have expired, which is no mass removal.
    (53..70).for_each(|id| redis.run(&["DEL", &format!("item:{id}")]));

    let report = api.post("/v1/jobs/items/run?wait=true", 200);
    assert_eq!((&report["status"], counts(&report)), (&json!("ok"), [0, 2, 4, 1]));
    assert!(["item:50", "stale:item:50"].iter().all(|key| redis.get(key).unwrap().contains("new")));
    assert_eq!(
        ["item:51", "stale:item:51", "item:53", "preheat:missing:item:0"].map(|key| redis.get(key)),
        [const { None }; 4]
    );
    assert!(redis.call::<i64>(&["TTL", "item:52"]) <= 100, "it is not kept for good");
    assert_eq!((read(&api, "item:0").2, redis.get("stale:item:53")), (item(0), item(53)));
}

#[test]
fn every_kind_of_purge_takes_the_backup_too() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 100), Setup::cluster().start());
    let project = Project::new(
        &database,
        &redis,
        &through("items", &format!("{BACKUP}\ntags = ['t{{id}}']")),
    );
    let (_daemon, api) = serve(&project);
    for (first, mode) in [(10, "delete"), (20, "refresh")] {
        let selectors = |id| {
            [
                ("keys", json!([format!("item:{id}")])),
                ("prefix", json!(format!("item:{id}"))),
                ("tags", json!([format!("t{id}")])),
                ("job", json!("items")),
            ]
        };
        for (id, (selector, value)) in (0..4).map(|n| (first + n, selectors(first + n)[n].clone()))
        {
            let (key, backup) = (format!("item:{id}"), format!("stale:item:{id}"));
            read(&api, &key);
            wait_for("the backup", || redis.get(&backup) == item(id));
            redis.run(&["DEL", &key]);
            database.sql(&format!("delete from items where id = {id}"));
            api.purge(json!({selector: value, "mode": mode}));
            assert_eq!(redis.get(&backup), None, "{selector} {mode}");
        }
    }
}

#[test]
fn a_source_that_is_slow_paused_or_broken_yields_the_backup_or_a_refusal() {
    let (database, redis) = (Database::with_items(Kind::Postgres, 100), Redis::start());
    let gate = Gate::close(&database);
    let project = Project::new(
        &database,
        &redis,
        &through("gated", BACKUP).replace("ttl = '1h'", "ttl = '1h'\nhold = 'manual'"),
    );
    let (_daemon, api) = serve(&project);
    assert!(redis.call::<i64>(&["TTL", "stale:item:1"]) > 600_000);
    // A key that the sampling does not know of.
    redis.run(&["COPY", "stale:item:1", "stale:item:40"]);
    let both = || {
        assert_eq!((read(&api, "item:40"), read(&api, "item:50").0), (found("stale", item(1)), 503))
    };
    both();
    api.post("/v1/sources/db/pause", 200);
    both();
    gate.open();
    database.sql("drop view gated");
    api.post("/v1/sources/db/resume", 200);
    both();
    Gate::close(&database).open();
    assert_eq!(read(&api, "item:40"), found("miss", item(40)));
}

#[test]
fn with_the_cache_down_readers_are_served_by_few_queries() {
    let (database, mut redis) = (Database::with_items(Kind::Postgres, 1000), Redis::start());
    let queries = database.count_queries("items", 0.1);
    let project = Project::new(&database, &redis, &through("counted", GUARD));
    let (_daemon, api) = serve(&project);
    redis.nodes[0].server.stop();
    let keys = Vec::from_iter((501..1501).map(|id| format!("item:{id}")));
    assert_eq!(stampede(&[api], &keys), [[200; 500], [404; 500]].concat());
    assert!(queries() < 100, "{}", queries());
}

#[test]
fn only_its_own_keys_are_shown_or_written_by_a_read() {
    let (database, redis) = (Database::new(Kind::Sqlite), Redis::start());
    database.sql("create table items (id text, name text); insert into items values ('a:b', 'x')");
    let project = Project::new(&database, &redis, &through("items", "missing_value = ''"));
    let (daemon, api) = serve(&project);
    redis.run(&["SET", "item:7:session", "secret"]);
    assert_eq!(["item:7:session", "item:8:session"].map(|key| read(&api, key).0), [404; 2]);
    assert_eq!(redis.keys(), ["item:7:session"]);
    assert_eq!([(); 3].map(|()| read(&api, "item:a:b").1), ["miss", "hit", "hit"]);
    assert!(redis.get("preheat:missing:item:8:session").is_some());
    // After a reload only the ledger knows the key.
    daemon.reload();
    api.post("/v1/jobs/items/pause", 200);
    assert_eq!(read(&api, "item:a:b").1, "hit");
}

#[test]
fn mistakes_in_read_through_are_named() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 1), Redis::start());
    for (job, words) in [
        (through("items", "").replace(":id'", "?'"), "`lookup` does not use :id"),
        (
            through("items", "").replace("name from items where id =", "* from nowhere where id ="),
            "no such table",
        ),
        (
            through("items", "")
                .replace("id, name from items where id =", "id from items where id ="),
            "select the same columns",
        ),
        (through("items", "guard = 'items'"), "no bloom job"),
        (
            through("items", &format!("{GUARD}\nvalue = 'item:{{id}}'")),
            "set value = \"{id}\" in that job",
        ),
        (through("items", "ranges = { di = { min = 1 } }"), "`di`, which is no column"),
        (through("items", "ranges = { id = { min = 2, max = 1 } }"), "`min` above its `max`"),
        (
            through("items", "backup = { key = 'old:{name}', ttl = '7d' }"),
            "write \"stale:item:{id}\"",
        ),
        (through("items", "backup = { key = 'old:{id}', ttl = '1m' }"), "no longer than the job's"),
        (crate::items() + "missing_ttl = '1m'", "only for jobs with a `lookup`"),
    ] {
        Project::new(&database, &redis, &job).run(&["check", "--connect"]).expect(78).says(words);
    }
}

#[test]
fn the_examples_in_python_and_node_work() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 100), Redis::start());
    let jobs = through("items", GUARD)
        .replace("item:", "product:")
        .replace("key = 'ids'", "key = 'products:filter'");
    let project = Project::new(&database, &redis, &jobs);
    let (_daemon, api) = serve(&project);
    project.write("check.lua", project.run(&["bloom", "script", "check"]).expect(0).stdout);
    database.sql("delete from items where id = 99");
    let checkout = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
    for (program, file, cold) in
        [("python3", "read_through.py", 50), ("node", "read_through.js", 60)]
    {
        let mut run = crate::support::process::client(program);
        run.arg(checkout.join("examples").join(file)).args([
            &redis.url(),
            &api.base,
            "1",
            &cold.to_string(),
            "99",
            "12345",
        ]);
        let printed = output(
            run.current_dir(project.path("")).env("PREHEAT_TOKEN", &api.token).env("no_proxy", "*"),
        );
        assert_eq!(printed, format!("{}\n{}\nnone\nnone", item(1).unwrap(), item(cold).unwrap()));
    }
    assert!(!api.metrics().contains("denied"), "they ask the filter themselves");
}

#[test]
fn a_row_that_the_lookup_fails_of_fails_no_other_key_and_no_run() {
    let (database, redis) = (Database::with_items(Kind::Postgres, 100), Redis::start());
    database.sql("update items set name = id");
    let jobs = through("items", "")
        .replace("id, name", "id, name::int")
        .replace("id = :id", "id::text = :id");
    let project = Project::new(&database, &redis, &jobs);
    let (_daemon, api) = serve(&project);
    (50..53).for_each(|id| assert_eq!(read(&api, &format!("item:{id}")).0, 200));
    database.sql("update items set name = 'n/a' where id in (50, 70); update items set name = '0' where id = 51; delete from items where id = 52");
    let report = api.post("/v1/jobs/items/run?wait=true", 200);
    assert_eq!((&report["status"], counts(&report)), (&json!("ok"), [0, 1, 3, 1]));
    assert!(redis.get("item:50").is_some());
    std::thread::scope(|scope| {
        for (id, api) in (60..100).map(|id| (id, &api)) {
            scope.spawn(move || {
                assert_eq!(read(api, &format!("item:{id}")).0, if id == 70 { 503 } else { 200 })
            });
        }
    });
}

#[test]
fn with_the_cache_full_readers_get_the_latest_row() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 100), Redis::start());
    let project = Project::new(&database, &redis, &through("items", ""));
    let (_daemon, api) = serve(&project);
    redis.run(&["CONFIG", "SET", "maxmemory", "1"]);
    assert_eq!(
        [read(&api, "item:50"), read(&api, "item:500")],
        [found("miss", item(50)), (404, String::new(), None)]
    );
}

#[test]
fn backups_do_not_outlive_an_edit() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 100), Redis::start());
    let project = Project::new(&database, &redis, &through("items", BACKUP));
    let (daemon, api) = serve(&project);
    read(&api, "item:50");
    wait_for("the backup", || redis.get("stale:item:50").is_some());
    daemon.stop();
    redis.run(&["DEL", "item:50"]);
    project.jobs(&through("items", BACKUP).replace("id, name", "id"));
    project.warm();
    assert_eq!(
        ["stale:item:1", "stale:item:50"].map(|key| redis.get(key)),
        [Some(r#"{"id":1}"#.into()), None]
    );
    project.jobs(&through("items", ""));
    project.warm();
    assert_eq!(redis.keys(), ["item:1", "item:2", "item:3"]);
}
