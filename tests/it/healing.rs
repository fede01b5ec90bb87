//! A cache that loses keys gets them back, unasked.

use serde_json::{Value, json};

use crate::daemon::{small, started};
use crate::promises::Gate;
use crate::purges::serve;
use crate::support::database::{Database, Kind};
use crate::support::project::{Project, counts};
use crate::support::redis::{Redis, Setup, programs};
use crate::support::wait_for;
use crate::{ITEMS, item, items};

fn is_refill(report: &Value) -> bool {
    report["trigger"] == "cache_lost" && report["status"] == "ok"
}

#[test]
fn after_a_flush_purges_are_made_again_and_then_jobs_refill_by_priority() {
    let (database, redis) = (Database::with_items(Kind::Postgres, 50_000), Redis::start());
    let jobs = items()
        + &small("first", "ttl = '1h'\npriority = 1")
        + &small("last", "ttl = '1h'\npriority = -1");
    let project = Project::new(&database, &redis, &jobs);
    project.set("max_concurrent_runs = 1");
    let (daemon, api) = serve(&project);
    api.purge(json!({"prefix": "session:"}));
    let runs = daemon.so_far().reports().len();
    redis.run(&["FLUSHALL"]);
    daemon.report("last", is_refill);

    let refills = daemon.so_far().reports().split_off(runs);
    assert_eq!(Vec::from_iter(refills.iter().map(|run| &run["job"])), ["first", "items", "last"]);
    assert_eq!((redis.job_keys(), counts(&refills[1])), (50_002, [50_000, 0, 0, 0]));
    let again = &api.get("/v1/purges")[0];
    assert_eq!((&again["role"], &again["prefix"]), (&json!("recovery"), &json!("session:")));
    assert!(
        again["at"].as_str().unwrap().parse::<chrono::DateTime<chrono::Utc>>().unwrap()
            < started(&refills[0])
    );
    assert!(api.metrics().contains("preheat_cache_losses_total{cache=\"main\"} 1\n"));
    project.run(&["status", "--check"]).expect(0);
}

#[test]
fn every_server_is_refilled_as_a_node_and_when_one_primary_of_a_cluster_is_flushed() {
    let database = Database::with_items(Kind::Sqlite, 300);
    for (program, nodes) in programs().into_iter().flat_map(|it| [(it.clone(), 1), (it, 3)]) {
        let redis = Setup { program, nodes, tls: false, ..Setup::node() }.start();
        let project = Project::new(&database, &redis, &items());
        let (daemon, _) = serve(&project);
        redis.nodes[nodes - 1].call::<()>(&["FLUSHALL"]);
        daemon.report("items", is_refill);
        assert_eq!(redis.keys().len(), 300);
    }
}

#[test]
fn a_restart_from_a_snapshot_refills_only_the_jobs_that_ran_since_even_if_no_daemon_saw_it() {
    let (database, mut redis) = (Database::with_items(Kind::Sqlite, 10), Redis::start());
    let project = Project::new(&database, &redis, &(items() + &small("other", "ttl = 'never'")));
    project.warm();
    let snapshot = redis.snapshot();
    database.sql("update items set name = 'new' where id = 1");
    project.run(&["warm", "items"]).expect(0);
    redis.restart_from(&snapshot);
    assert_eq!(redis.get("item:1"), item(1));

    let daemon = project.daemon();
    assert_eq!(counts(&daemon.report("items", is_refill)), [0, 1, 9, 0]);
    assert!(daemon.so_far().reports_of("other").is_empty());
    redis.restart();
    daemon.report("other", is_refill);
    wait_for("every key", || redis.job_keys() == 11);
}

#[test]
fn warming_one_job_after_a_flush_does_not_hide_the_loss_of_the_others() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 10), Redis::start());
    let project = Project::new(&database, &redis, &(items() + &small("other", "ttl = 'never'")));
    project.warm();
    redis.run(&["FLUSHALL"]);
    project.run(&["warm", "items"]).expect(0);
    let coming = project.run(&["schedule", "--json"]).expect(0).reports();
    assert_eq!(
        (coming.len(), &coming[0]["job"], &coming[0]["reason"]),
        (1, &json!("other"), &json!("cache_lost"))
    );
}

#[test]
fn evicted_keys_come_back_and_the_next_time_not_at_once() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 5000), Redis::start());
    let project = Project::new(&database, &redis, &format!("{ITEMS}ttl = '1h'"));
    let (daemon, api) = serve(&project);
    let evict = || {
        redis.run(&["CONFIG", "SET", "maxmemory-policy", "volatile-random"]);
        while redis.job_keys() > 3000 {
            let used: u64 = redis.nodes[0].info("used_memory").parse().unwrap();
            redis.run(&["CONFIG", "SET", "maxmemory", &(used - 50_000).to_string()]);
        }
        redis.run(&["CONFIG", "SET", "maxmemory", "0"]);
    };
    evict();
    let refill = daemon.report("items", is_refill);
    assert_eq!(redis.job_keys(), 5000);

    evict();
    let again = daemon.report("items", |report| is_refill(report) && *report != refill);
    assert!(started(&again) >= started(&refill) + chrono::TimeDelta::seconds(10));
    assert!(api.metrics().contains("preheat_cache_losses_total{cache=\"main\"} 0\n"));
}

#[test]
fn check_warns_of_a_policy_that_evicts_keys_which_never_expire() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 1), Redis::start());
    for (policy, ttl, warns) in [
        ("allkeys-lru", "never", true),
        ("allkeys-lru", "1h", false),
        ("volatile-lru", "never", false),
    ] {
        redis.run(&["CONFIG", "SET", "maxmemory-policy", policy]);
        let project = Project::new(&database, &redis, &format!("{ITEMS}ttl = '{ttl}'"));
        let outcome = project.run(&["check", "--connect"]).expect(0);
        assert_eq!(
            outcome.stderr.contains("warning: cache `main` has the eviction policy allkeys-lru"),
            warns
        );
    }
}

#[test]
fn a_second_installation_is_refused_while_the_first_lives_and_takes_over_after() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 10), Redis::start());
    let [first, second] = [items(), small("other", "ttl = 'never'")]
        .map(|jobs| Project::new(&database, &redis, &jobs));
    let (daemon, _) = serve(&first);
    second
        .run(&["warm"])
        .expect(1)
        .says("a daemon with another state database")
        .says("its own `namespace`");
    assert_eq!(redis.get("other"), None);
    first.run(&["status", "--check"]).expect(0);
    daemon.signal("KILL");
    second.warm();
}

#[test]
fn a_job_that_a_flush_cuts_off_still_goes_before_the_one_after_it() {
    let (database, redis) = (Database::with_items(Kind::Postgres, 10), Redis::start());
    Gate::close(&database).open();
    let jobs = items().replace("from items", "from gated")
        + &small("next", "ttl = 'never'\nafter = 'items'");
    let project = Project::new(&database, &redis, &jobs);
    let (daemon, api) = serve(&project);
    let gate = Gate::close(&database);
    api.post("/v1/jobs/items/run", 202);
    gate.wait_until_reached();
    redis.run(&["FLUSHALL"]);
    wait_for("the loss to be seen", || daemon.so_far().stderr.contains("has lost what"));
    gate.open();
    assert!(
        started(&daemon.report("items", is_refill)) < started(&daemon.report("next", is_refill))
    );
}

#[test]
fn a_job_that_does_not_fit_is_not_retried_as_after_any_failure() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 200_000), Redis::start());
    redis.run(&["CONFIG", "SET", "maxmemory", "4mb", "maxmemory-policy", "allkeys-random"]);
    let project = Project::new(&database, &redis, &items());
    let (daemon, api) = (project.daemon(), crate::support::api::Api::of(&project));
    let failed = daemon.report("items", |report| report["status"] == "failed");
    let retry = daemon.report("items", |report| *report != failed);
    assert!(started(&retry) >= started(&failed) + chrono::TimeDelta::seconds(10));
    assert!(api.metrics().contains("preheat_cache_losses_total{cache=\"main\"} 0\n"));
}

#[test]
fn a_purged_key_without_a_row_is_not_missed() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 5), Redis::start());
    let project = Project::new(&database, &redis, &(items() + &small("witness", "ttl = 'never'")));
    let (daemon, api) = serve(&project);
    database.sql("delete from items where id = 1");
    api.purge(json!({"keys": ["item:1"], "mode": "refresh"}));
    redis.run(&["DEL", "witness"]);
    daemon.report("witness", is_refill);
    assert!(daemon.stop().reports_of("items").is_empty());
}
