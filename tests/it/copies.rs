//! One job in several caches.

use reqwest::Method;
use serde_json::json;

use crate::support::api::{Api, expect};
use crate::support::database::{Database, Kind};
use crate::support::memcached::Memcached;
use crate::support::process::{free_port, signal};
use crate::support::project::{Project, counts};
use crate::support::redis::Redis;
use crate::support::wait_for;
use crate::{item, items};

/// With the caches `main` and `other`, and a `job` that writes to both.
fn project_on(database: &Database, main: &Redis, other: &str, job: &str) -> Project {
    Project::new(
        database,
        main,
        &format!("[caches.other]\nurl = '{other}'\n{job}\ncaches = ['main', 'other']"),
    )
}

#[test]
fn one_query_feeds_every_cache() {
    let (database, redis, memcached) =
        (Database::with_items(Kind::Postgres, 5000), Redis::start(), Memcached::start());
    let queries = database.count_queries("items", 0.0);
    let job = items().replace("from items", "from counted");
    let project =
        project_on(&database, &redis, &format!("memcached://{}", memcached.address), &job);
    let warm = || {
        let mut reports = project.run(&["warm", "--json"]).expect(0).reports_of("items");
        reports.sort_by_key(|report| report["cache"].to_string());
        assert!(reports.iter().all(|report| report["version"].is_i64()));
        Vec::from_iter(reports.iter().map(counts))
    };
    assert_eq!((warm(), queries()), (vec![[5000, 0, 0, 0]; 2], 1));

    database.sql("delete from items where id = 1");
    redis.run(&["SET", "item:2", "{}"]);
    assert_eq!((warm(), queries()), (vec![[0, 1, 4998, 1], [0, 0, 4999, 1]], 2));
    assert_eq!(
        [redis.get("item:2"), memcached.get("item:2"), memcached.get("item:1")],
        [item(2), item(2), None]
    );
}

#[test]
fn a_frozen_cache_holds_up_no_other_and_catches_up() {
    let (database, main, other) =
        (Database::private(Kind::Postgres, &[]).and_items(100), Redis::start(), Redis::start());
    database
        .sql("create table notes as select * from items; alter table notes add primary key (id)");
    database.publish("notes");
    let notes =
        items().replace("item", "note") + "follow = ['notes']\ncaches = ['main', 'other']\n";
    let project = project_on(&database, &main, &other.url(), &(notes + &items()));
    let (daemon, api) = (project.daemon(), Api::of(&project));
    wait_for("the first runs", || daemon.so_far().reports().len() >= 4 && project.is_in_step());
    other.run(&["SET", "session:1", "stale"]);

    signal(other.nodes[0].server.pid, "STOP");
    database.sql("update items set name = 'changed' where id < 3; update notes set name = 'changed' where id = 1");
    assert_eq!(
        api.purge_to(202, json!({"keys": ["item:1", "session:1"]}))["pending"],
        json!(["other"])
    );
    api.post("/v1/jobs/items/run", 202);
    let dry = api.purge(json!({"prefix": "item:9", "dry_run": true}));
    assert_eq!(
        (&dry["removed"], &dry["note"]),
        (&json!(11), &json!("cache `other` does not answer, and is not counted"))
    );
    let has_changes = |redis: &Redis| {
        ["item:1", "item:2", "note:1"]
            .iter()
            .all(|key| redis.get(key).is_some_and(|value| value.contains("changed")))
    };
    wait_for("the cache that lives to be right", || has_changes(&main));
    wait_for("the outage to show", || {
        let job = api.get("/v1/jobs/items");
        job["healthy"] == false
            && job["caches"][0]["concerns"] == json!([])
            && job["caches"][1]["concerns"] != json!([])
    });

    signal(other.nodes[0].server.pid, "CONT");
    wait_for("the other to catch up", || has_changes(&other) && other.get("session:1").is_none());
    assert!(project.is_in_step());
}

#[test]
fn ledgers_and_a_pause_stay_with_their_caches_when_the_list_is_edited() {
    let (database, main, other) =
        (Database::with_items(Kind::Sqlite, 20), Redis::start(), Redis::start());
    let project = project_on(&database, &main, &other.url(), &items());
    let list = |caches: &str| {
        project.jobs(&format!(
            "[caches.other]\nurl = '{}'\n{}caches = [{caches}]",
            other.url(),
            items()
        ))
    };
    project.warm();
    for (id, caches, keys) in [
        (1, "'other', 'main'", [19, 19]),
        (2, "'main'", [18, 19]),
        (3, "'other'", [18, 17]),
        (4, "'main', 'other'", [16, 16]),
    ] {
        list(caches);
        database.sql(&format!("delete from items where id = {id}"));
        project.warm();
        assert_eq!([main.job_keys(), other.job_keys()], keys, "with {caches}");
    }

    let (daemon, api) = (project.daemon(), Api::of(&project));
    let names = || {
        Vec::from_iter(
            api.get("/v1/jobs").as_array().unwrap().iter().map(|job| job["name"].clone()),
        )
    };
    project.run(&["trigger", "items", "--wait"]).expect(0);
    list("'other'");
    daemon.reload();
    assert_eq!(names(), ["items", "items@main"]);
    project.run(&["purge", "--job", "items@main"]).expect(0);
    assert_eq!([main.job_keys(), other.job_keys()], [0, 16]);

    project.run(&["pause", "items"]).expect(0);
    for caches in ["'other', 'main'", "'main', 'other'"] {
        list(caches);
        daemon.reload();
        wait_for("both to be paused, with no orphan", || {
            let job = api.get("/v1/jobs/items");
            [0, 1].iter().all(|at| job["caches"][at]["state"] == "paused") && names() == ["items"]
        });
    }
    assert_eq!(main.job_keys(), 0);
    project.run(&["resume", "items"]).expect(0);
    wait_for("the added cache to fill", || main.job_keys() == 16);
}

#[test]
fn a_ledger_outlasts_a_cache_that_came_first_and_never_ran() {
    let (database, main) = (Database::with_items(Kind::Sqlite, 20), Redis::start());
    let project = Project::new(&database, &main, &items());
    let list = |caches: &str| {
        let other = format!("[caches.other]\nurl = 'redis://127.0.0.1:{}'", free_port());
        project.jobs(&format!("{other}\n{}caches = [{caches}]", items()))
    };
    let daemon = project.daemon();
    daemon.report("items", |report| report["status"] == "ok");
    project.run(&["pause", "items"]).expect(0);
    for caches in ["'other', 'main'", "'main'"] {
        list(caches);
        daemon.reload();
    }
    daemon.stop();
    database.sql("delete from items where id = 1");
    assert_eq!(counts(&project.warm()), [0, 0, 19, 1]);
}

#[test]
fn items_reach_the_filter_in_a_cache_that_was_away() {
    let (database, main, other) =
        (Database::with_items(Kind::Sqlite, 20), Redis::start(), Redis::start());
    let job =
        "[jobs.ids]\ntype = 'bloom'\nquery = 'select id from items'\nkey = 'ids'\ngrace = '0s'";
    let project = project_on(&database, &main, &other.url(), job);
    let (daemon, api) = (project.daemon(), Api::of(&project));
    for cache in ["main", "other"] {
        daemon.report("ids", |report| report["cache"] == cache && report["status"] == "ok");
    }
    let script = project.run(&["bloom", "script", "check"]).stdout;
    let has = |redis: &Redis, item: &str| {
        redis.nodes[0].call::<[bool; 1]>(&["EVAL", &script, "1", "ids", item])[0]
    };
    assert!(!has(&other, "777"));

    signal(other.nodes[0].server.pid, "STOP");
    assert_eq!(api.purge_to(202, json!({"keys": ["nothing"]}))["pending"], json!(["other"]));
    let add = api.request(Method::POST, "/v1/jobs/ids/bloom/add").json(&json!({"items": [777]}));
    assert_eq!(expect(202, add.send().unwrap())["pending"], json!(["other"]));
    assert!(has(&main, "777"));
    signal(other.nodes[0].server.pid, "CONT");
    wait_for("the item to be added", || has(&other, "777"));

    let list = |caches: &str| {
        project
            .jobs(&format!("[caches.other]\nurl = '{}'\n{job}\ncaches = [{caches}]", other.url()));
        daemon.reload();
    };
    list("'other'");
    database.sql("insert into items values (888, 'new')");
    project.run(&["trigger", "ids", "--wait"]).expect(0);
    assert!(!has(&main, "888"));
    list("'main', 'other'");
    let check =
        api.request(Method::POST, "/v1/jobs/ids/bloom/check").json(&json!({"items": [888]}));
    assert_eq!(expect(200, check.send().unwrap())["present"], json!([true]));
    wait_for("the cache that was put back to have a run", || has(&main, "888"));
}
