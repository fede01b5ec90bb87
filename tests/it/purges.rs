//! What each kind of purge takes, and how its keys come back.

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::json;

use crate::caches::all_types;
use crate::faults::record;
use crate::promises::Gate;
use crate::support::api::Api;
use crate::support::database::{Database, Kind};
use crate::support::project::{Project, Running, counts};
use crate::support::redis::{Redis, Setup, programs};
use crate::support::wait_for;
use crate::{item, items};

/// Warms `project`, and starts its daemon.
pub fn serve(project: &Project) -> (Running, Api) {
    project.warm();
    (project.daemon(), Api::of(project))
}

const TAGGED: &str = "
    [jobs.items]\nquery = 'select id, name, id % 3 as g from items'\nkey = 'item:{id}'\nomit = 'g'\nttl = 'never'
    tags = ['group:{g}', 'name:{name}']
    [jobs.groups]\ntype = 'set'\nquery = 'select id % 3 as g, id, name from items'\nkey = 'group:{g}'\nvalue = '{id}'\nttl = 'never'
    tags = ['group:{g}', 'name:{name}']\n";

#[test]
fn each_selector_takes_its_keys_and_no_others() {
    let nodes = programs().into_iter().map(|program| Setup { program, ..Setup::node() });
    for setup in nodes.chain([Setup::cluster()]) {
        let (database, redis) = (Database::with_items(Kind::Sqlite, 999), setup.start());
        let project = Project::new(&database, &redis, TAGGED);
        let (_daemon, api) = serve(&project);
        project.run(&["pause"]).expect(0);
        let others = ["item:app", "item:7:views", "items", "it*m[1]?\\:x", "item[1]"];
        let purge = |selector: serde_json::Value, taken: &dyn Fn(&str) -> bool| {
            project.warm();
            others.iter().for_each(|key| redis.run(&["SET", key, "the application's"]));
            let (gone, kept): (Vec<_>, Vec<_>) =
                redis.keys().into_iter().partition(|key| taken(key));
            let mut dry = selector.clone();
            dry["dry_run"] = true.into();
            let dry = api.purge(dry);
            assert_eq!(
                (&dry["removed"], &dry["version"]),
                (&json!(gone.len()), &json!(null)),
                "{selector}"
            );
            assert_eq!(redis.keys().len(), gone.len() + kept.len());
            let receipt = api.purge(selector.clone());
            assert_eq!(
                (&receipt["removed"], redis.keys()),
                (&json!(gone.len()), kept),
                "{selector}"
            );
            receipt
        };
        let id = |key: &str| key.strip_prefix("item:").and_then(|id| id.parse::<u32>().ok());
        purge(json!({"keys": ["item:1", "item:1", "item:app", "absent", "group:2"]}), &|key| {
            ["item:1", "item:app", "group:2"].contains(&key)
        });
        purge(json!({"prefix": "item:"}), &|key| key.starts_with("item:"));
        purge(json!({"prefix": "it*m[1]?\\"}), &|key| key.starts_with("it*"));
        purge(json!({"job": "items"}), &|key| id(key).is_some() || key == "item:app");
        let tags = purge(json!({"tags": ["group:1", "name:item 3", "name:item 4"]}), &|key| {
            id(key).is_some_and(|id| id % 3 == 1 || id == 3)
                || ["group:0", "group:1"].contains(&key)
        });
        assert!(tags["note"].as_str().unwrap().contains("keys that preheat wrote"));

        let own = || {
            redis
                .nodes
                .iter()
                .flat_map(|node| node.call::<Vec<String>>(&["KEYS", "preheat:[fi]*"]))
                .collect::<Vec<_>>()
        };
        let before = own();
        purge(json!({"prefix": "pre"}), &|_| false);
        purge(json!({"keys": before}), &|_| false);
        assert!(before.len() > 2 && own().len() == before.len());
    }
}

#[test]
fn a_job_whose_template_starts_with_a_column_is_purged_by_its_ledger_alone() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 9), Redis::start());
    let project = Project::new(&database, &redis, &items().replace("item:{id}", "{id}:item"));
    project.warm();
    redis.run(&["SET", "app:item", "x"]);
    project.run(&["purge", "--direct", "--job", "items"]).expect(0).says("9 keys removed");
    assert_eq!(redis.keys(), ["app:item"]);
    project.run(&["purge", "--direct", "--job", "absent"]).expect(2);
}

#[test]
fn a_key_that_changed_its_tag_is_purged_by_the_new_one() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 9), Redis::start());
    let project = Project::new(&database, &redis, TAGGED);
    project.warm();
    database.sql("update items set name = 'new' where id = 1");
    project.warm();
    project.run(&["purge", "--direct", "--tag", "name:item 1"]).expect(0).says("0 keys removed");
    project.run(&["purge", "--direct", "--tag", "name:new"]).expect(0).says("2 keys removed");
    assert_eq!(counts(&project.warm()), [1, 0, 8, 0]);
}

#[test]
fn deleted_keys_of_every_type_are_read_again_at_once() {
    for setup in [Setup::node(), Setup::cluster()] {
        let (database, redis) = (Database::with_items(Kind::Sqlite, 4000), setup.start());
        let project = Project::new(&database, &redis, &all_types(2, "1h"));
        let (daemon, api) = serve(&project);
        database.sql(
            "update items set name = 'new' where id in (1, 2); delete from items where id = 3",
        );
        let keys = ["string:1", "hash:1", "array:1", "set:1", "zset:1", "list:1"];
        api.purge(json!({"keys": ([&keys[..], &["string:3", "string:01"]].concat())}));
        wait_for("the keys to be back", || {
            keys.iter().all(|key| redis.call::<i64>(&["TTL", key]) > 3000)
        });
        assert!(
            redis.get("string:1").unwrap().contains("new")
                && redis.call::<bool>(&["SISMEMBER", "set:1", "new"])
        );
        assert_eq!(redis.call::<Vec<String>>(&["LRANGE", "list:1", "-2", "-1"]), ["item 5", "new"]);
        assert_eq!(
            ["string:2", "string:3", "string:01"].map(|key| redis.get(key)),
            [item(2), None, None]
        );
        assert_eq!(daemon.stop().reports().len(), 0, "no job had a full run");
    }
}

/// Each key goes back to its columns, and those into a literal that the database has to read as it was meant.
#[test]
fn keys_of_any_text_are_read_again_by_their_columns() {
    let (mut random, letters) =
        (fastrand::Rng::with_seed(1), Vec::from_iter("aZ7'\"`\\%_;:-$? \n\té𝄞".chars()));
    let mut text =
        || String::from_iter((0..random.usize(1..6)).map(|_| random.choice(&letters).unwrap()));
    let pairs = Vec::from_iter((0..200).map(|id| [format!("{id}{}", text()), text()]));
    let keys = Vec::from_iter(pairs.iter().map(|[a, b]| format!("x:{a}:{b}")));
    for kind in [Kind::Postgres, Kind::Mysql, Kind::Sqlite] {
        let literal = |text: &String| match kind {
            Kind::Postgres => format!("convert_from('\\x{}', 'UTF8')", hex::encode(text)),
            Kind::Mysql => format!("convert(x'{}' using utf8mb4)", hex::encode(text)),
            Kind::Sqlite => format!("cast(x'{}' as text)", hex::encode(text)),
        };
        let rows = pairs.iter().map(|[a, b]| format!("({}, {}, 'old')", literal(a), literal(b)));
        let (database, redis) = (Database::new(kind), Redis::start());
        database.sql(&format!(
            "create table x (a text, b text, v text); insert into x values {}",
            Vec::from_iter(rows).join(", ")
        ));
        let job =
            "[jobs.x]\nquery = 'select * from x'\nkey = 'x:{a}:{b}'\nvalue = '{v}'\nttl = 'never'";
        let project = Project::new(&database, &redis, job);
        let (daemon, api) = serve(&project);
        database.sql("update x set v = 'new'");
        api.purge(json!({"keys": keys[..150]}));
        let has = |keys: &[String], value| {
            keys.iter().all(|key| redis.get(key).as_deref() == Some(value))
        };
        wait_for("the keys to be back", || has(&keys[..150], "new"));
        assert!(has(&keys[150..], "old") && daemon.stop().reports().is_empty(), "{kind:?}");
    }
}

#[test]
fn a_wide_purge_is_followed_by_a_full_run() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 12_000), Redis::start());
    let project = Project::new(&database, &redis, &items());
    let (daemon, api) = serve(&project);
    assert_eq!(api.purge(json!({"prefix": "item:12"}))["removed"], 112);
    wait_for("the few keys to be back", || redis.get("item:1299").is_some());
    assert_eq!(api.purge(json!({"prefix": "item"}))["removed"], 12_000);
    let run = daemon.report("items", |_| true);
    assert_eq!((&run["trigger"], counts(&run)), (&"purge".into(), [12_000, 0, 0, 0]));
    assert_eq!(daemon.stop().reports().len(), 1);
}

#[test]
fn a_refresh_replaces_keys_with_no_miss_and_removes_the_rest() {
    for setup in [Setup::node(), Setup::cluster()] {
        let (database, redis) = (Database::with_items(Kind::Sqlite, 20), setup.start());
        let project =
            Project::new(&database, &redis, &format!("{}prune = false\ntags = 'all'", items()));
        let (_daemon, api) = serve(&project);
        let done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Ordering::Relaxed) {
                    assert!(redis.get("item:1").is_some(), "a reader missed");
                }
            });
            let _done = crate::race::SetOnDrop(&done);
            let selectors = [
                json!({"keys": ["item:1", "item:2", "item:app"]}),
                json!({"prefix": "item:"}),
                json!({"job": "items"}),
                json!({"tags": ["all"]}),
            ];
            for (gone, mut selector) in (2..).zip(selectors) {
                redis.run(&["SET", "item:app", "x"]);
                database.sql(&format!("update items set name = 'v{gone}' where id = 1; delete from items where id = {gone}"));
                selector["mode"] = "refresh".into();
                api.purge(selector.clone());
                assert!(redis.get("item:1").unwrap().contains(&format!("v{gone}")), "{selector}");
                assert_eq!(redis.get(&format!("item:{gone}")), None, "{selector}");
                assert_eq!(
                    redis.get("item:app").is_some(),
                    selector.get("tags").is_some(),
                    "{selector}"
                );
            }
        });
    }
}

#[test]
fn a_refresh_deletes_what_it_cannot_read_and_a_run_follows() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 5), Redis::start());
    let project = Project::new(&database, &redis, &items());
    let (daemon, api) = serve(&project);
    database.sql("alter table items rename to away");
    api.purge(json!({"keys": ["item:1"], "mode": "refresh"}));
    assert_eq!((redis.get("item:1"), redis.get("item:2")), (None, item(2)));
    assert_eq!(daemon.report("items", |_| true)["trigger"], "purge");
    api.purge(json!({"job": "items", "mode": "refresh"}));
    assert_eq!(redis.keys(), [""; 0]);
}

#[test]
fn a_paused_jobs_keys_stay_deleted_until_it_is_resumed() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 5), Redis::start());
    let project = Project::new(&database, &redis, &items());
    let (_daemon, api) = serve(&project);
    api.post("/v1/jobs/items/pause", 200);
    assert_eq!(api.purge(json!({"keys": ["item:1"], "mode": "refresh"}))["removed"], 1);
    api.post("/v1/jobs/items/resume", 200);
    wait_for("the key to be back", || redis.get("item:1") == item(1));
}

#[test]
fn a_lagging_replica_never_brings_a_purged_value_back() {
    let (replica, primary) =
        (Database::with_items(Kind::Postgres, 5), Database::with_items(Kind::Postgres, 5));
    let redis = Redis::start();
    let project = Project::new(&replica, &redis, &items());
    project.connect(
        &format!("url = '{}'\nprimary_url = '{}'", replica.url(), primary.url()),
        &format!("url = '{}'", redis.url()),
    );
    let (_daemon, api) = serve(&project);
    primary.sql("update items set name = 'new' where id in (1, 2); delete from items where id = 3; insert into items values (6, 'item 6')");
    let expected =
        |second: Option<String>| [Some(r#"{"id":1,"name":"new"}"#.into()), second, None, item(6)];
    let cached = || ["item:1", "item:2", "item:3", "item:6"].map(|key| redis.get(key));

    api.purge(json!({"keys": ["item:1", "item:3", "item:6"]}));
    wait_for("the primary's rows", || cached() == expected(item(2)));
    let commands = record(&redis, || _ = api.post("/v1/jobs/items/run?wait=true", 200));
    assert!(
        commands.iter().all(|command| command.name != "MSET"),
        "nothing was written, even for a moment"
    );
    project.warm();
    assert_eq!(cached(), expected(item(2)));

    api.purge(json!({"job": "items", "mode": "refresh"}));
    project.warm();
    assert_eq!(cached(), expected(Some(r#"{"id":2,"name":"new"}"#.into())));
}

#[test]
fn keys_purged_during_a_run_come_back_before_it_ends_and_it_leaves_them_alone() {
    let (database, redis) = (Database::with_items(Kind::Postgres, 5), Redis::start());
    Gate::close(&database).open();
    // Only a read of the whole table reaches the row that waits at the gate.
    let query =
        "select id, name from items where case when id = 5 then pass() else true end /* gated */";
    let project =
        Project::new(&database, &redis, &items().replace("select id, name from items", query));
    let (_daemon, api) = serve(&project);

    let gate = Gate::close(&database);
    database.sql("alter function pass() stable cost 10000");
    let warm = project.start(&["warm", "--json"]);
    gate.wait_until_reached();
    database.sql("update items set name = 'new' where id = 1");
    api.purge(json!({"keys": ["item:1"]}));
    wait_for("the process with the lease to read the key", || redis.get("item:1").is_some());
    gate.open();
    assert_eq!(warm.wait().expect(0).reports()[0]["purged"], 1);
    assert!(redis.get("item:1").unwrap().contains("new"));
}

#[test]
fn a_scan_finds_a_few_keys_among_a_million_in_bounded_steps() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 10), Redis::start());
    let project = Project::new(&database, &redis, &items());
    project.warm();
    redis.run(&["EVAL", "for i = 1, 1000000 do redis.call('SET', 'other:' .. i, '') end", "0"]);
    let commands = record(&redis, || {
        _ = project.run(&["purge", "--direct", "--prefix", "item:"]).expect(0).says("10 keys")
    });
    assert!(commands.iter().filter(|command| command.name == "SCAN").count() > 1000);
    assert!(commands.iter().all(|command| command.name != "KEYS" && command.words < 1000));
    assert_eq!(redis.get("item:1"), None);
    assert!(redis.call::<u64>(&["DBSIZE"]) > 1_000_000);
}

#[test]
fn an_unreachable_primary_makes_a_purge_incomplete_and_it_says_so() {
    let (database, mut redis) =
        (Database::with_items(Kind::Sqlite, 1000), Setup::cluster().start());
    let project = Project::new(&database, &redis, &items());
    project.warm();
    let mut away = redis.nodes.pop().unwrap();
    away.server.stop();
    let outcome = project
        .run(&["purge", "--direct", "--json", "--prefix", "item:"])
        .expect(1)
        .says(&away.port.to_string());
    assert_eq!(outcome.reports()[0]["pending"], json!(["main"]));
    assert_eq!(redis.keys(), [""; 0], "the other primaries are purged");
    let events =
        crate::state::with_state(&project, async |state| state.events_after(0).await.unwrap());
    assert!(events.last().unwrap().json.contains(r#""reason":"purge""#), "and that is announced");
}

#[test]
fn a_full_cache_is_purged_and_tells_of_it() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 5), Redis::start());
    let project = Project::new(&database, &redis, &items());
    project.warm();
    redis.run(&["CONFIG", "SET", "maxmemory", "1"]);
    project.run(&["purge", "--direct", "--key", "item:1"]).expect(0).says("1 key removed");
    assert!(
        !redis.call::<bool>(&["EXISTS", "preheat:purges"]),
        "a fence that took no note is gone"
    );
    assert_eq!(crate::events::stream(&redis).last().unwrap()["keys"], json!(["item:1"]));
}

#[test]
fn a_removed_job_is_orphaned_until_its_keys_are_purged() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 5), Redis::start());
    let project = Project::new(&database, &redis, &items());
    project.warm();
    project.jobs("");
    let (_daemon, api) = (project.daemon(), Api::of(&project));
    assert_eq!(api.get("/v1/jobs/items")["state"], "orphaned");
    project.run(&["status", "--check"]).expect(1).says("orphaned");
    project.run(&["purge", "--job", "items"]).expect(0).says("5 keys removed");
    assert_eq!((api.get("/v1/jobs"), redis.keys().len()), (json!([]), 0));
    assert!(!redis.call::<bool>(&["EXISTS", "preheat:fence:items"]));
}

#[test]
fn a_key_that_two_templates_fit_is_refreshed_by_its_owner() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 20), Redis::start());
    let reviews = items().replace("jobs.items", "jobs.reviews").replace("{id}", "{id}:reviews");
    let project = Project::new(&database, &redis, &(items() + &reviews));
    let (daemon, api) = serve(&project);
    for id in 1..20 {
        api.purge(json!({"keys": [format!("item:{id}:reviews")], "mode": "refresh"}));
    }
    api.post("/v1/jobs/reviews/pause", 200);
    assert_eq!(api.purge(json!({"keys": ["item:20:reviews"], "mode": "refresh"}))["removed"], 1);
    daemon.stop();
    assert_eq!(redis.keys().len(), 39);
}

#[test]
fn a_refresh_that_takes_too_long_deletes_and_the_key_still_comes_back() {
    let (database, redis) = (Database::with_items(Kind::Postgres, 5), Redis::start());
    Gate::close(&database).open();
    let project = Project::new(&database, &redis, &items().replace("from items", "from gated"));
    let (_daemon, api) = serve(&project);
    let gate = Gate::close(&database);
    assert_eq!(api.purge(json!({"keys": ["item:1"], "mode": "refresh"}))["removed"], 1);
    gate.open();
    wait_for("the key to be back", || redis.get("item:1") == item(1));
}
