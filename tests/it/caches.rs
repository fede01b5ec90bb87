//! The contract that every cache keeps: each server that is installed, as a node and as a Cluster.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::support::database::{Database, Kind};
use crate::support::project::{Project, counts};
use crate::support::redis::{Redis, Setup, programs, version};
use crate::support::tls;
use crate::{ITEMS, item, items};

type Clause = fn(&Redis);

const CONTRACT: [(&str, Clause); 11] = [
    ("every type is written, left alone and mended", every_type_is_written_left_alone_and_mended),
    ("large collections", large_collections_are_compared_and_swapped_whole),
    ("TTLs are spread and renewed", ttls_are_spread_and_renewed),
    ("never means never", a_key_that_should_never_expire_loses_its_ttl),
    ("hash tags", hash_tags_are_kept),
    ("other shapes", a_first_run_refuses_values_of_another_shape),
    ("a full server", a_full_server_keeps_its_data_and_can_still_be_pruned),
    ("the least ACL", the_documented_acl_is_enough),
    ("a missing permission", a_missing_permission_is_named),
    ("the fence", a_run_that_lost_its_fence_writes_nothing),
    ("the memory estimate", the_memory_estimate_is_close),
];

fn keeps_the_contract(nodes: usize) {
    for program in programs() {
        let redis = Setup { program, nodes, tls: false, ..Setup::node() }.start();
        for (name, clause) in CONTRACT {
            eprintln!("{}: {name}", version(&redis.setup.program));
            redis.everywhere(&["FLUSHALL"]);
            clause(&redis);
        }
    }
}

#[test]
fn a_node_keeps_the_contract() {
    keeps_the_contract(1);
}

#[test]
fn a_cluster_keeps_the_contract() {
    keeps_the_contract(3);
}

/// One job of each type over `items`, whose collections are by `id % groups` in no order of key.
pub fn all_types(groups: usize, ttl: &str) -> String {
    let job = |name: &str, column: &str, more: &str| {
        format!(
            "[jobs.{name}]\ntype = '{name}'\nkey = '{name}:{{{column}}}'\nttl = '{ttl}'\n{more}
             query = 'select id % {groups} as g, id, name from items order by id desc'\n"
        )
    };
    [
        job("string", "id", "omit = ['g']"),
        job("hash", "id", "omit = ['g']"),
        job("array", "g", "omit = ['g', 'id']"),
        job("set", "g", "value = '{name}'"),
        job("zset", "g", "value = '{name}'\nscore = 'id'"),
        job("list", "g", "value = '{name}'"),
    ]
    .concat()
}

fn warm_all(project: &Project) -> BTreeMap<String, [u64; 4]> {
    let reports = project.run(&["warm", "--json"]).expect(0).reports();
    reports
        .iter()
        .map(|report: &Value| (report["job"].as_str().unwrap().into(), counts(report)))
        .collect()
}

fn every_type_is_written_left_alone_and_mended(redis: &Redis) {
    let database = Database::with_items(Kind::Sqlite, 6);
    let project = Project::new(&database, redis, &all_types(3, "1h"));
    let list = |words: &[&str]| redis.call::<Vec<String>>(words);
    let assert_right = || {
        assert_eq!(redis.get("string:1"), item(1));
        assert_eq!(
            redis.call::<BTreeMap<String, String>>(&["HGETALL", "hash:1"]),
            [("id".into(), "1".into()), ("name".into(), "item 1".into())].into()
        );
        assert_eq!(redis.get("array:1").unwrap(), r#"[{"name":"item 4"},{"name":"item 1"}]"#);
        assert_eq!(list(&["SORT", "set:1", "ALPHA"]), ["item 1", "item 4"]);
        assert_eq!(
            list(&["ZRANGE", "zset:1", "0", "-1", "WITHSCORES"]),
            ["item 1", "1", "item 4", "4"]
        );
        assert_eq!(list(&["LRANGE", "list:1", "0", "-1"]), ["item 4", "item 1"]);
        assert!(redis.each::<i64>(&["TTL"]).values().all(|ttl| (3500..=3960).contains(ttl)));
    };
    warm_all(&project);
    assert_right();
    assert!(warm_all(&project).values().all(|counts| matches!(counts, [0, 0, 3 | 6, 0])));

    for words in [
        &["APPEND", "string:1", " "][..],
        &["HSET", "hash:1", "extra", "x"],
        &["SET", "array:1", "[]"],
        &["SADD", "set:1", "extra"],
        &["ZINCRBY", "zset:1", "0.5", "item 1"],
        &["RPUSH", "list:1", "extra"],
    ] {
        redis.run(words);
    }
    for name in ["string", "hash", "array", "set", "zset", "list"] {
        redis.run(&["DEL", &format!("{name}:2")]);
    }
    assert!(warm_all(&project).values().all(|counts| matches!(counts, [1, 1, 1 | 4, 0])));
    assert_right();

    for key in ["string:1", "hash:1", "array:1", "set:1", "zset:1", "list:1"] {
        redis.run(&["DEL", key]);
        redis.run(&["XADD", key, "*", "another", "type"]);
    }
    warm_all(&project);
    assert_right();

    database.sql("delete from items where id % 3 = 0");
    assert!(
        warm_all(&project).values().all(|counts| matches!(counts, [0, 0, 2, 1] | [0, 0, 4, 2]))
    );
    assert_eq!(redis.keys().len(), 16);
}

fn large_collections_are_compared_and_swapped_whole(redis: &Redis) {
    let database = Database::with_items(Kind::Sqlite, 8000);
    let project = Project::new(&database, redis, &all_types(2, "never"));
    let warm = || counts_of_collections(&project);
    assert_eq!(warm(), [[2, 0, 0, 0]; 3]);
    assert_eq!(warm(), [[0, 0, 2, 0]; 3]);
    database.sql("update items set name = 'changed' where id = 4001");
    assert_eq!(warm(), [[0, 1, 1, 0]; 3]);
    redis.run(&["SADD", "set:0", "extra"]);
    redis.run(&["ZINCRBY", "zset:0", "0.5", "item 7998"]);
    redis.run(&["RPOP", "list:0"]);
    assert_eq!(warm(), [[0, 1, 1, 0]; 3]);

    let names: Vec<_> = (1..=4000).map(|half| format!("item {}", 2 * half)).collect();
    assert_eq!(redis.call::<Vec<String>>(&["ZRANGE", "zset:0", "0", "-1"]), names);
    assert!(
        redis.call::<Vec<String>>(&["LRANGE", "list:0", "0", "-1"]).iter().eq(names.iter().rev())
    );
    assert_eq!(redis.call::<u64>(&["SCARD", "set:0"]), 4000);
    assert!(redis.call::<bool>(&["SISMEMBER", "set:1", "changed"]));
    assert_eq!(redis.each::<i64>(&["TTL"]).into_values().collect::<Vec<_>>(), [-1; 6]);
}

fn counts_of_collections(project: &Project) -> Vec<[u64; 4]> {
    project
        .run(&["warm", "--json", "*set", "list"])
        .expect(0)
        .reports()
        .iter()
        .map(counts)
        .collect()
}

fn ttls_are_spread_and_renewed(redis: &Redis) {
    let database = Database::with_items(Kind::Sqlite, 5000);
    let project =
        Project::new(&database, redis, &format!("{ITEMS}ttl = '1000h'\njitter = '1000h'"));
    let assert_spread = || {
        let (mut tenths, mut minutes) = ([0; 10], BTreeMap::new());
        for ttl in redis.each::<usize>(&["TTL"]).into_values() {
            assert!((3_599_900..=7_200_000).contains(&ttl));
            tenths[(ttl.saturating_sub(3_600_000) / 360_000).min(9)] += 1;
            *minutes.entry(ttl / 60).or_insert(0) += 1;
        }
        assert!(tenths.iter().all(|keys| (400..=600).contains(keys)), "{tenths:?}");
        assert!(minutes.values().all(|keys| *keys <= 50));
    };
    project.warm();
    assert_spread();
    redis.run(&["EXPIRE", "item:1", "500"]);
    redis.run(&["PERSIST", "item:2"]);
    assert_eq!(counts(&project.warm()), [0, 0, 5000, 0]);
    assert_spread();
}

fn a_key_that_should_never_expire_loses_its_ttl(redis: &Redis) {
    let database = Database::with_items(Kind::Sqlite, 5);
    let project = Project::new(&database, redis, &format!("{ITEMS}ttl = '1h'"));
    project.warm();
    project.jobs(&items());
    assert_eq!(counts(&project.warm()), [0, 0, 5, 0]);
    redis.run(&["EXPIRE", "item:1", "500"]);
    project.warm();
    assert_eq!(redis.each::<i64>(&["TTL"]).into_values().collect::<Vec<_>>(), [-1; 5]);
}

fn hash_tags_are_kept(redis: &Redis) {
    let database = Database::with_items(Kind::Sqlite, 2000);
    let jobs = "
        [jobs.carts]\nquery = 'select id from items'\nkey = '{{user:{id}}}:cart'\nttl = 'never'
        [jobs.odd]\ntype = 'list'\nquery = 'select id from items'\nkey = 'odd{{}}}}{{x}}'\nttl = 'never'
        [jobs.tagged]\ntype = 'list'\nquery = 'select id from items'\nkey = '{{user:7}}:all'\nttl = 'never'";
    Project::new(&database, redis, jobs).warm();
    assert_eq!(redis.keys().len(), 2002);
    assert_eq!(redis.call::<u64>(&["EXISTS", "{user:7}:cart", "{user:7}:all"]), 2);
    assert_eq!(redis.call::<u64>(&["LLEN", "odd{}}{x}"]), 2000);
}

fn a_first_run_refuses_values_of_another_shape(redis: &Redis) {
    let database = Database::with_items(Kind::Sqlite, 3);
    for (job, words, shape) in [
        (
            "string",
            &["SET", "string:2", "a:1:{i:0;i:1;}"][..],
            "something other than a JSON object",
        ),
        ("string", &["SET", "string:2", r#"{"id":2,"@class":"Item"}"#], "the field `@class`"),
        ("string", &["HSET", "string:2", "id", "2"], "another Redis type"),
        ("hash", &["HSET", "hash:2", "visits", "2"], "the field `visits`"),
        ("array", &["SET", "array:2", "{}"], "something other than a JSON array"),
        ("set", &["RPUSH", "set:2", "x"], "another Redis type"),
    ] {
        redis.everywhere(&["FLUSHALL"]);
        redis.run(words);
        let (project, dump) = (Project::new(&database, redis, &all_types(3, "never")), || {
            redis.call::<Vec<u8>>(&["DUMP", words[1]])
        });
        let before = dump();
        for _ in 0..2 {
            project.run(&["warm", job]).expect(1).says(words[1]).says(shape).says("--force");
        }
        assert_eq!(dump(), before);
        project.run(&["warm", job, "--force"]).expect(0);
        assert_ne!(dump(), before);
    }
    redis.run(&["SET", "item:2", r#"{"name":"stale"}"#]);
    assert_eq!(counts(&Project::new(&database, redis, &items()).warm()), [2, 1, 0, 0]);
}

fn a_full_server_keeps_its_data_and_can_still_be_pruned(redis: &Redis) {
    let database = Database::with_items(Kind::Sqlite, 9);
    let project = Project::new(&database, redis, &all_types(3, "1h"));
    project.warm();
    redis.everywhere(&["CONFIG", "SET", "maxmemory", "1"]);
    database.sql("delete from items where id % 3 = 0");
    assert!(
        warm_all(&project).values().all(|counts| matches!(counts, [0, 0, 2, 1] | [0, 0, 6, 3]))
    );

    let before = redis.each::<Vec<u8>>(&["DUMP"]);
    database.sql("update items set name = 'changed'");
    for report in project.run(&["warm", "--json"]).expect(1).says("maxmemory").reports() {
        assert!(report["error"].as_str().unwrap().contains("is out of memory"), "{report}");
    }
    assert_eq!(redis.each::<Vec<u8>>(&["DUMP"]), before);
    redis.everywhere(&["CONFIG", "SET", "maxmemory", "0"]);
}

/// Makes the user `preheat` as docs/caches.md does, with `changes`, and has `project` log in as it.
fn as_documented_user(redis: &Redis, database: &Database, project: &Project, changes: &[&str]) {
    let docs = include_str!("../../docs/caches.md");
    let rule = docs[docs.find("ACL SETUSER").unwrap()..].split("```").next().unwrap();
    redis.everywhere(&["ACL", "DELUSER", "preheat"]);
    redis.everywhere(&rule.split_whitespace().chain(changes.iter().copied()).collect::<Vec<_>>());
    let cache = format!("url = '{}'\nusername = 'preheat'\npassword = 'PASSWORD'", redis.url());
    project.connect(&format!("url = '{}'", database.url()), &cache);
}

fn the_documented_acl_is_enough(redis: &Redis) {
    let database = Database::with_items(Kind::Sqlite, 3200);
    let project = Project::new(&database, redis, &all_types(2, "1h"));
    as_documented_user(redis, &database, &project, &["allkeys"]);
    project.run(&["check", "--connect"]).expect(0);
    project.warm();
    database.sql("delete from items where id > 3100");
    project.jobs(&all_types(2, "never"));
    project.run(&["plan"]).expect(0);
    assert_eq!(counts(&project.warm()), [0, 0, 3100, 100]);
    assert!(redis.each::<i64>(&["TTL"]).values().all(|ttl| *ttl == -1));

    let daemon = project.daemon();
    project
        .run(&["purge", "--key", "list:1", "--refresh"])
        .expect(0)
        .says("refreshed")
        .hides("removed");
    project.run(&["purge", "--job", "set"]).expect(0);
    daemon.report("set", |report| report["status"] == "ok");
    daemon.stop().hides("WARN").hides("ERROR");
    assert!(crate::events::stream(redis).iter().any(|event| event["prefix"] == "set:"));
}

fn a_missing_permission_is_named(redis: &Redis) {
    let database = Database::with_items(Kind::Sqlite, 3);
    let project = Project::new(&database, redis, &format!("{}type = 'hash'", items()));
    project.warm();
    database.sql("update items set name = 'changed'");
    as_documented_user(redis, &database, &project, &["allkeys", "-hrandfield"]);
    project.run(&["warm"]).expect(1).says("hrandfield").says("grant the user");
    as_documented_user(redis, &database, &project, &[]);
    project.run(&["check", "--connect"]).expect(1).says("job `items`").says("NOPERM");
    as_documented_user(redis, &database, &project, &["allkeys"]);
    let last = redis.nodes.last().unwrap();
    last.call::<()>(&["ACL", "SETUSER", "preheat", "-hset"]);
    project
        .run(&["check", "--connect"])
        .expect(1)
        .says(&format!("{} answered NOPERM for +hset", last.port));
    as_documented_user(redis, &database, &project, &["resetpass", ">other"]);
    project.run(&["warm"]).expect(1).says("authentication failed").hides("PASSWORD");
    assert_eq!(redis.keys().len(), 3);
}

/// Holds a run in its query while the fence is replaced, as a run of another process would.
fn a_run_that_lost_its_fence_writes_nothing(redis: &Redis) {
    let database = Database::with_items(Kind::Postgres, 4000);
    for kind in ["string", "list"] {
        let gate = crate::promises::Gate::close(&database);
        let key = if kind == "list" { "all" } else { "item:{id}" };
        let job = format!(
            "[jobs.items]\ntype = '{kind}'\nquery = 'select * from gated'\nkey = '{key}'\nttl = 'never'"
        );
        let warm = Project::new(&database, redis, &job);
        let running = warm.start(&["warm"]);
        gate.wait_until_reached();
        for node in &redis.nodes {
            for fence in node.call::<Vec<String>>(&["KEYS", "preheat:fence:*"]) {
                node.call::<()>(&["DEL", &fence]);
                node.call::<()>(&["ZADD", &fence, "0", "another epoch"]);
            }
        }
        gate.open();
        running.wait().expect(1).says("fence");
        assert_eq!(redis.keys(), [""; 0]);
    }
}

fn the_memory_estimate_is_close(redis: &Redis) {
    let database = Database::with_items(Kind::Sqlite, 9000);
    let project = Project::new(&database, redis, &all_types(20, "never"));
    for plan in project.run(&["plan", "--json"]).expect(0).reports() {
        redis.everywhere(&["FLUSHALL"]);
        project.run(&["warm", plan["job"].as_str().unwrap()]).expect(0);
        let mut used = 0.0;
        for node in &redis.nodes {
            let keys: Vec<String> = node.call(&["KEYS", "[^p]*"]);
            let mut usage = redis::pipe();
            keys.iter().for_each(|key| {
                _ = usage.cmd("MEMORY").arg("USAGE").arg(key).arg("SAMPLES").arg(0)
            });
            used += usage
                .query::<Vec<f64>>(&mut node.connect())
                .unwrap_or_default()
                .iter()
                .sum::<f64>();
        }
        let ratio = plan["memory"]["needed"].as_f64().unwrap() / used;
        assert!((0.7..2.0).contains(&ratio), "{ratio} for {plan}");
    }
}

#[test]
fn tls_trusts_the_given_authority_and_no_other() {
    let database = Database::with_items(Kind::Sqlite, 100);
    for setup in [Setup::node(), Setup::cluster()] {
        let redis = Setup { tls: true, ..setup }.start();
        let project = Project::new(&database, &redis, &items());
        let trust = |ca: &std::path::Path| {
            project.connect(
                &format!("url = '{}'", database.url()),
                &format!("url = '{}'\nca_file = '{}'", redis.url(), ca.display()),
            );
        };
        project.run(&["warm"]).expect(1).says("certificate");
        trust(&tls::issue(&project.path(""))[0]);
        project.run(&["warm"]).expect(1).says("certificate");
        trust(&redis.ca_file());
        project.warm();
        assert_eq!(redis.keys().len(), 100);
    }
}

#[test]
fn the_widest_commands_that_the_server_has_are_used() {
    let database = Database::with_items(Kind::Sqlite, 20_000);
    for program in programs() {
        let redis = Setup { program, ..Setup::node() }.start();
        let project = Project::new(&database, &redis, &items());
        project.warm();
        assert!(redis.calls("mset") <= 100 && redis.calls("set") == 0 && redis.calls("mget") == 0);
        redis.run(&["CONFIG", "RESETSTAT"]);
        project.warm();
        assert_eq!(["mset", "set", "persist", "multi"].map(|command| redis.calls(command)), [0; 4]);

        redis.run(&["FLUSHALL"]);
        project.jobs(&format!("{ITEMS}ttl = '1h'"));
        project.warm();
        let has_msetex =
            redis.call::<Vec<redis::Value>>(&["COMMAND", "INFO", "MSETEX"]) != [redis::Value::Nil];
        assert_eq!(redis.calls("set"), if has_msetex { 0 } else { 20_000 });
    }
}

#[test]
fn the_database_number_in_the_url_is_used() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 3), Redis::start());
    let project = Project::new(&database, &redis, &items());
    project.connect(&format!("url = '{}'", database.url()), &format!("url = '{}/5'", redis.url()));
    project.warm();
    let mut fifth = redis.nodes[0].connect();
    let (value,): (Option<String>,) = redis::pipe()
        .cmd("SELECT")
        .arg(5)
        .ignore()
        .cmd("GET")
        .arg("item:1")
        .query(&mut fifth)
        .unwrap();
    assert_eq!((value, redis.call::<u64>(&["DBSIZE"])), (item(1), 0));
}
