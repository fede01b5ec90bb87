//! Several daemons on one PostgreSQL state database.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::events::stream;
use crate::items;
use crate::promises::Gate;
use crate::support::api::Api;
use crate::support::database::{Database, Kind};
use crate::support::forward::Forward;
use crate::support::project::{Project, Running};
use crate::support::redis::Redis;
use crate::support::wait_for;

struct Member {
    daemon: Running,
    api: Api,
    project: Project,
}

impl Member {
    fn start(database: &Database, redis: &Redis, state: &str, jobs: &str) -> Self {
        let project = Project::new(database, redis, jobs);
        project.set(&format!("state = '{state}'"));
        Self { daemon: project.daemon(), api: Api::of(&project), project }
    }

    fn gauge(&self, name: &str) -> f64 {
        let metrics = self.api.metrics();
        let line =
            metrics.lines().find(|line| line.starts_with(&format!("preheat_{name}"))).unwrap();
        line.rsplit(' ').next().unwrap().parse().unwrap()
    }

    fn reports(&self) -> Vec<Value> {
        self.daemon.so_far().reports()
    }
}

fn pair(database: &Database, redis: &Redis, jobs: &str) -> [Member; 2] {
    let state = Database::new(Kind::Postgres).url();
    let pair = [(); 2].map(|()| Member::start(database, redis, &state, jobs));
    wait_for("the daemons to meet", || pair.iter().all(|member| member.gauge("daemons") == 2.0));
    pair
}

#[test]
fn jobs_spread_and_each_due_run_happens_once() {
    let (database, redis) = (Database::with_items(Kind::Postgres, 3), Redis::start());
    let job = |n| {
        items().replace("jobs.items", &format!("jobs.j{n}")).replace("item:", &format!("j{n}:"))
            + "cron = '*/3 * * * * *'\n"
    };
    let pair = pair(&database, &redis, &String::from_iter((0..20).map(job)));
    let before = pair.each_ref().map(|member| member.reports().len());
    let since = || [0, 1].map(|at| pair[at].reports().split_off(before[at]));
    wait_for("some rounds", || since().concat().len() >= 80);
    assert!(since().iter().all(|reports| reports.len() >= 4));

    let mut rounds = BTreeSet::new();
    for report in since().concat().iter().filter(|report| report["trigger"] == "schedule") {
        let at: chrono::DateTime<chrono::Utc> =
            report["started_at"].as_str().unwrap().parse().unwrap();
        assert!(rounds.insert((report["job"].to_string(), at.timestamp() / 3)), "twice: {report}");
    }
}

#[test]
fn any_daemon_takes_any_call_and_events_keep_their_order() {
    let (database, redis) = (Database::with_items(Kind::Postgres, 10), Redis::start());
    let gate = Gate::close(&database);
    let pair = pair(&database, &redis, &items().replace("from items", "from gated"));
    gate.wait_until_reached();
    // The first began the run before there was a second.
    pair[1].project.run(&["cancel", "items"]).expect(0);
    pair[0].daemon.report("items", |report| report["status"] == "cancelled");
    gate.open();
    pair.iter()
        .for_each(|member| drop(member.project.run(&["trigger", "items", "--wait"]).expect(0)));

    let versions: BTreeSet<_> = std::thread::scope(|scope| {
        let purges = pair.each_ref().map(|Member { api, .. }| {
            scope.spawn(|| {
                [(); 30].map(|()| api.purge(json!({"keys": ["other"]}))["version"].as_i64())
            })
        });
        purges.into_iter().flat_map(|purges| purges.join().unwrap()).collect()
    });
    let announced =
        || BTreeSet::from_iter(stream(&redis).iter().map(|event| event["version"].as_i64()));
    wait_for("every event", || announced().is_superset(&versions));
    assert!(stream(&redis).windows(2).all(|pair| pair[1]["previous"] == pair[0]["version"]));
}

fn the_other_takes_over_after(signal: &str) {
    let (database, redis) = (Database::private(Kind::Postgres, &[]).and_items(10), Redis::start());
    database.publish("items");
    let gate = Gate::close(&database);
    let gated = "[jobs.gated]\nquery = 'select * from gated'\nkey = 'gated:{id}'\nttl = 'never'\n";
    let [first, second] = pair(&database, &redis, &format!("{gated}{}follow = ['items']", items()));
    gate.wait_until_reached();
    wait_for("the first keys", || redis.get("item:1").is_some());
    assert!(first.gauge("leader") == 1.0 && second.gauge("leader") == 0.0);

    first.daemon.signal(signal);
    database.sql("update items set name = 'changed'");
    gate.open();
    let has_changed = |key| redis.get(key).is_some_and(|value| value.contains("changed"));
    wait_for("the job and the slot to move", || has_changed("gated:1") && has_changed("item:1"));
    let version = second.api.purge(json!({"keys": ["other"]}))["version"].clone();
    wait_for("the relay to move", || {
        stream(&redis).iter().any(|event| event["version"] == version)
    });

    if signal == "STOP" {
        first.daemon.signal("CONT");
        first.daemon.report("gated", |report| report["status"] != "ok");
        wait_for("it to step down", || first.gauge("leader") == 0.0);
        assert!(second.project.is_in_step());
    }
}

#[test]
fn a_dead_daemons_job_slot_and_relay_move() {
    the_other_takes_over_after("KILL");
}

#[test]
fn a_frozen_daemons_job_slot_and_relay_move() {
    the_other_takes_over_after("STOP");
}

#[test]
fn a_daemon_without_its_state_database_stops_writing() {
    let (database, state, redis) =
        (Database::with_items(Kind::Postgres, 10), Database::new(Kind::Postgres), Redis::start());
    let (gate, way) = (Gate::close(&database), Forward::to(&state.url()));
    way.open();
    let member =
        Member::start(&database, &redis, &way.url, &items().replace("from items", "from gated"));
    gate.wait_until_reached();
    database.sql(&format!("alter database {} allow_connections false", state.name));
    way.mute();
    member.daemon.report("items", |report| report["status"] != "ok");
    gate.open();
    wait_for("its query to end", || database.sessions_running("gated").is_empty());
    assert_eq!(redis.job_keys(), 0);

    database.sql(&format!("alter database {} allow_connections true", state.name));
    member.daemon.report("items", |report| report["status"] == "ok");
    assert_eq!(redis.job_keys(), 10);
}
