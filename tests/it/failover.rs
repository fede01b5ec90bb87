//! Sentinel and Cluster: a primary is replaced, or its slots move, while preheat works.

use std::process::Command;

use reqwest::Method;
use serde_json::json;

use crate::promises::Gate;
use crate::support::api::{Api, expect};
use crate::support::database::{Database, Kind};
use crate::support::process::{folder, output, program, signal};
use crate::support::project::{Project, Running};
use crate::support::redis::{Redis, Setup};
use crate::support::sentinel::Watched;
use crate::support::wait_for;
use crate::{item, items};

const ROWS: usize = 8000;

/// Starts a load, does something `midway` when part of it is written, and expects it to end well.
fn load_through(
    database: &Database,
    cache: &str,
    has_begun: impl Fn() -> bool,
    midway: impl FnOnce(),
) -> Project {
    let gate = Gate::close(database);
    let job = items()
        .replace("from items", "from items where case when id < 5000 then true else pass() end");
    let project = Project::on(database, &format!("url = '{cache}'"), &job);
    let warm = project.start(&["warm"]);
    wait_for("the first keys", has_begun);
    midway();
    gate.open();
    warm.wait().expect(0);
    assert!(project.is_in_step());
    project
}

fn load_through_sentinel(midway: impl FnOnce(&mut Watched)) -> Watched {
    let (database, mut watched) =
        (Database::with_items(Kind::Postgres, ROWS), Watched::start(Setup::node()));
    let client = redis::Client::open(watched.redis.url()).unwrap();
    let has_begun = || redis::cmd("EXISTS").arg("item:1").query(&mut client.clone()).unwrap();
    load_through(&database, &watched.url(), has_begun, || midway(&mut watched));
    assert_eq!(watched.redis.job_keys(), ROWS as u64);
    watched
}

#[test]
fn a_load_goes_on_when_its_primary_is_demoted_with_sockets_open() {
    load_through_sentinel(|watched| {
        watched.strand_replica();
        watched.fail_over();
        watched.replica.call::<()>(&[
            "REPLICAOF",
            "127.0.0.1",
            &watched.redis.nodes[0].port.to_string(),
        ]);
    });
}

#[test]
fn a_load_leaves_a_replaced_primary_that_still_takes_writes() {
    load_through_sentinel(Watched::fail_over);
}

#[test]
fn a_load_leaves_a_frozen_primary() {
    load_through_sentinel(|watched| {
        signal(watched.redis.nodes[0].server.pid, "STOP");
        watched.await_promotion();
    });
}

#[test]
fn sentinels_have_their_own_login_and_tls() {
    let (database, watched) = (
        Database::with_items(Kind::Sqlite, 3),
        Watched::start(Setup { tls: true, ..Setup::node() }),
    );
    let cache = format!(
        "url = '{}'\nca_file = '{}'\nsentinel_username = 'scout'\nsentinel_password = 'watchword'",
        watched.url(),
        watched.redis.ca_file().display()
    );
    let run = |cache: &str| Project::on(&database, cache, &items()).run(&["warm"]);
    run(&cache.replace("watchword", "s3cret")).expect(1).says("Sentinel").hides("s3cret");
    run(&cache.replace("/shop", "/other")).expect(1).says("`other`");
    run(&cache).expect(0);
    assert_eq!(watched.redis.get("item:3"), item(3));
}

#[test]
fn what_the_promoted_replica_missed_is_mended() {
    let (database, mut watched) =
        (Database::with_items(Kind::Postgres, 100), Watched::start(Setup::node()));
    let jobs = format!(
        "{}[jobs.ids]\ntype = 'bloom'\nquery = 'select id from items'\nkey = 'ids'",
        items()
    );
    let project = Project::on(&database, &format!("url = '{}'", watched.url()), &jobs);
    watched.redis.run(&["SET", "session:1", "stale"]);
    let (daemon, api) = (project.daemon(), Api::of(&project));
    for job in ["items", "ids"] {
        daemon.report(job, |report| report["status"] == "ok");
    }

    watched.strand_replica();
    database.sql(
        "update items set name = 'changed' where id = 1; insert into items values (777, 'new')",
    );
    project.run(&["trigger", "*", "--wait"]).expect(0);
    api.purge(json!({"keys": ["session:1"]}));
    assert_eq!(
        (watched.replica.call(&["GET", "item:1"]), watched.replica.call(&["EXISTS", "session:1"])),
        (item(1), 1)
    );

    watched.fail_over();
    wait_for("the purge to be made again", || watched.redis.get("session:1").is_none());
    for job in ["items", "ids"] {
        daemon.report(job, |report| report["trigger"] == "cache_lost" && report["status"] == "ok");
    }
    assert!(watched.redis.get("item:1").unwrap().contains("changed"));
    let check =
        api.request(Method::POST, "/v1/jobs/ids/bloom/check").json(&json!({"items": [777, 778]}));
    assert_eq!(expect(200, check.send().unwrap())["present"], json!([true, false]));
    assert!(project.is_in_step());
}

#[test]
fn a_load_goes_on_through_a_cluster_failover() {
    let (database, mut redis) =
        (Database::with_items(Kind::Postgres, ROWS), Setup::cluster().start());
    let replica = redis.spare(folder());
    let id: String = redis.nodes[1].call(&["CLUSTER", "MYID"]);
    redis
        .nodes
        .iter()
        .for_each(|node| replica.call(&["CLUSTER", "MEET", "127.0.0.1", &node.port.to_string()]));
    wait_for("the replica to join", || {
        replica.try_call::<()>(&["CLUSTER", "REPLICATE", &id]).is_ok()
    });
    wait_for("the replica to catch up", || replica.info("master_link_status") == "up");
    load_through(
        &database,
        &format!("redis://127.0.0.1:{},127.0.0.1:{}", redis.nodes[1].port, redis.nodes[0].port),
        || redis.get("item:1").is_some(),
        || {
            signal(redis.nodes[1].server.pid, "KILL");
            replica.call::<()>(&["CLUSTER", "FAILOVER", "TAKEOVER"]);
        },
    );
    redis.nodes[1] = replica;
    assert_eq!(redis.keys().len(), ROWS);
}

/// Moves a slot as `redis-cli --cluster reshard` does, and does something when one key has moved.
/// It goes `to` that node, or to the next.
fn move_slot_of(redis: &Redis, key: &str, to: Option<usize>, midway: impl FnOnce()) {
    let slot = redis.nodes[0].call::<u16>(&["CLUSTER", "KEYSLOT", key]).to_string();
    let owner =
        redis.nodes.iter().position(|node| node.try_call::<u8>(&["EXISTS", key]).is_ok()).unwrap();
    let [from, to] = [owner, to.unwrap_or((owner + 1) % 3)].map(|at| &redis.nodes[at]);
    let [from_id, to_id] = [from, to].map(|node| node.call::<String>(&["CLUSTER", "MYID"]));
    to.call::<()>(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &from_id]);
    from.call::<()>(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &to_id]);
    let migrate = |key: &str| {
        from.call::<()>(&[
            "MIGRATE",
            "127.0.0.1",
            &to.port.to_string(),
            key,
            "0",
            "5000",
            "REPLACE",
        ])
    };
    migrate(key);
    midway();
    while let Some(key) = from.call::<Vec<String>>(&["CLUSTER", "GETKEYSINSLOT", &slot, "1"]).pop()
    {
        migrate(&key);
    }
    let settle = ["CLUSTER", "SETSLOT", &slot, "NODE", &to_id];
    [to, from].iter().for_each(|node| node.call(&settle));
    // The others are told too. One that has yet to meet the new owner learns it by gossip.
    redis.nodes.iter().for_each(|node| _ = node.try_call::<()>(&settle));
}

fn triggers(daemon: Running) -> Vec<serde_json::Value> {
    daemon.stop().reports().iter().map(|report| report["trigger"].clone()).collect()
}

#[test]
fn runs_and_purges_reach_keys_whose_slot_is_moving() {
    let (database, redis) = (Database::with_items(Kind::Postgres, ROWS), Setup::cluster().start());
    let project = load_through(
        &database,
        &redis.url(),
        || redis.get("item:1").is_some(),
        || {
            ["item:1", "item:7000", "item:7001"]
                .iter()
                .for_each(|key| move_slot_of(&redis, key, None, || {}));
        },
    );
    let (daemon, api) = (project.daemon(), Api::of(&project));
    redis.run(&["MSET", "other:{a}1", "x", "other:{a}2", "x", "other:{a}3", "x"]);
    move_slot_of(&redis, "other:{a}1", None, || {
        assert_eq!(api.purge(json!({"keys": ["other:{a}1", "other:{a}2"]}))["removed"], 2);
    });
    redis.run(&["MSET", "other:{a}1", "x", "other:{a}2", "x"]);
    move_slot_of(&redis, "other:{a}1", None, || {
        assert_eq!(api.purge(json!({"prefix": "other:"}))["removed"], 3)
    });
    database.sql("update items set name = 'changed'");
    move_slot_of(&redis, "item:2", None, || {
        drop(project.run(&["trigger", "items", "--wait"]).expect(0))
    });
    assert!(project.is_in_step());
    assert_eq!(redis.keys().len(), ROWS);
    assert!(!triggers(daemon).contains(&json!("cache_lost")));
}

#[test]
fn a_load_goes_on_through_a_resharding_by_redis_cli() {
    let (database, redis) =
        (Database::with_items(Kind::Postgres, 30_000), Setup::cluster().start());
    let project = Project::empty();
    project.connect(
        &format!("url = '{}'\nmax_rows_per_second = 10000", database.url()),
        &format!("url = '{}'", redis.url()),
    );
    project.jobs(&items());
    let warm = project.start(&["warm"]);
    wait_for("the first keys", || redis.get("item:1").is_some());
    let [from, to] = [0, 1].map(|at| redis.nodes[at].call::<String>(&["CLUSTER", "MYID"]));
    let mut reshard = Command::new(program(&["redis-cli", "valkey-cli"]));
    reshard.args([
        "--cluster",
        "reshard",
        &format!("127.0.0.1:{}", redis.nodes[0].port),
        "--cluster-yes",
    ]);
    output(reshard.args(["--cluster-from", &from, "--cluster-to", &to, "--cluster-slots", "4000"]));
    warm.wait().expect(0);
    assert!(project.is_in_step());
    assert_eq!(redis.keys().len(), 30_000);
}

#[test]
fn a_resharding_that_moves_preheats_own_keys_or_adds_a_primary_is_no_flush() {
    let (database, mut redis) = (Database::with_items(Kind::Sqlite, 500), Setup::cluster().start());
    let project = Project::new(&database, &redis, &items());
    let (daemon, api) = (project.daemon(), Api::of(&project));
    daemon.report("items", |report| report["status"] == "ok");
    let version = api.purge(json!({"keys": ["session:1"]}))["version"].as_i64().unwrap();
    redis.run(&["SET", "session:1", "fresh"]);
    let own_keys = |redis: &Redis, name: &str| -> Vec<Vec<String>> {
        let pattern = format!("preheat:{name}:*");
        redis.nodes.iter().map(|node| node.call(&["KEYS", &pattern])).collect()
    };
    let await_own_keys = |redis: &Redis| {
        wait_for("every primary to have a mark", || {
            own_keys(redis, "applied").iter().zip(&redis.nodes).all(|(keys, node)| {
                keys.iter().any(|key| node.call::<i64>(&["GET", key]) > version - 1_000_000)
            })
        })
    };
    await_own_keys(&redis);

    move_slot_of(&redis, "preheat:state:{0}", None, || {});
    await_own_keys(&redis);
    let newcomer = redis.spare(folder());
    for node in &redis.nodes {
        newcomer.call::<()>(&["CLUSTER", "MEET", "127.0.0.1", &node.port.to_string()]);
    }
    redis.nodes.push(newcomer);
    wait_for("all four to know each other", || {
        redis.nodes.iter().all(|node| {
            let nodes = node.call::<String>(&["CLUSTER", "NODES"]);
            nodes.matches("master").count() == 4
                && node.call::<String>(&["CLUSTER", "INFO"]).contains("cluster_state:ok")
        })
    });
    move_slot_of(&redis, "item:7", Some(3), || {});
    await_own_keys(&redis);
    project.run(&["trigger", "items", "--wait"]).expect(0);
    assert_eq!(redis.get("session:1").as_deref(), Some("fresh"));
    daemon.so_far().hides("has lost").hides("purging again");

    redis.nodes[3].call::<()>(&["FLUSHALL"]);
    daemon.report("items", |report| report["trigger"] == "cache_lost" && report["created"] == 1);
}

#[test]
fn without_a_sentinel_no_primary_is_trusted() {
    let (database, watched) =
        (Database::with_items(Kind::Sqlite, 3), Watched::start(Setup::node()));
    let project = Project::on(&database, &format!("url = '{}'", watched.url()), &items());
    let (daemon, api) = (project.daemon(), Api::of(&project));
    daemon.report("items", |report| report["status"] == "ok");
    signal(watched.sentinel.server.pid, "STOP");
    wait_for("the cache to count as away", || api.get("/v1/jobs/items")["healthy"] == false);
    watched.redis.run(&["SET", "session:1", "stale"]);
    api.purge_to(202, json!({"keys": ["session:1"]}));
    signal(watched.sentinel.server.pid, "CONT");
    wait_for("the purge", || watched.redis.get("session:1").is_none());
}
