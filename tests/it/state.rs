//! Leases, runs and ledgers, on both state databases.

use chrono::Utc;
use preheat::config::Catalog;
use preheat::model::{History, Notice, Report, Status, Trigger};
use preheat::state::{Book, Claim, Progress, Release, State};

use serde_json::json;

use crate::promises::Gate;
use crate::support::database::{Database, Kind};
use crate::support::project::{Project, counts};
use crate::support::redis::Redis;
use crate::support::wait_for;
use crate::{ITEMS, items};

pub fn with_state<T>(project: &Project, work: impl AsyncFnOnce(&State) -> T) -> T {
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let catalog = Catalog::load(&project.path("preheat.toml"), Utc::now()).unwrap();
        let state = State::open(&catalog.state).await.unwrap();
        let outcome = work(&state).await;
        state.close().await;
        outcome
    })
}

/// The job's runs on record, newest first.
pub fn runs(project: &Project, job: &str) -> Vec<Report> {
    with_state(project, async |state| state.runs(job).await.unwrap())
}

/// How many chunks the ledger of `items` has, and how many keys they name.
fn ledger_size(project: &Project) -> (usize, usize) {
    with_state(project, async |state| {
        let (mut chunks, mut keys, mut after) = (0, 0, (0, 0));
        loop {
            let page = state.ledger_after("items", Book::Keys, after).await.unwrap();
            let Some(last) = page.last() else { return (chunks, keys) };
            (chunks, after) = (chunks + page.len(), last.id);
            keys += page.iter().map(|chunk| chunk.records().count()).sum::<usize>();
        }
    })
}

/// Makes each function a test with the state in SQLite and in PostgreSQL.
macro_rules! on_both {
    ($($test:ident),* $(,)?) => {
        mod sqlite { $(#[test] fn $test() { super::$test(|_| {}) })* }
        mod postgres { $(#[test] fn $test() { super::$test(super::in_postgres) })* }
    };
}

fn in_postgres(project: &Project) {
    project.set(&format!("state = '{}'", Database::new(Kind::Postgres).url()));
}

on_both!(
    the_ledger_grows_only_with_changes_and_is_compacted,
    history_is_bounded_and_versions_rise,
    warm_waits_for_the_daemons_lease,
    a_frozen_run_cannot_overwrite_the_one_that_took_over,
    first_starts_at_the_same_time_all_succeed,
    the_daemon_keeps_purges_events_pauses_and_controls,
);

fn the_ledger_grows_only_with_changes_and_is_compacted(place_state: fn(&Project)) {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 2000), Redis::start());
    let project = Project::new(&database, &redis, &items());
    place_state(&project);
    project.warm();
    let first = ledger_size(&project);
    assert_eq!(first.1, 2000);
    database.sql("update items set name = 'changed'");
    project.warm();
    assert_eq!(ledger_size(&project), first);

    for _ in 0..10 {
        database.sql("update items set id = id + 2000 where id in (select id from items order by id limit 900)");
        assert_eq!(counts(&project.warm()), [900, 0, 1100, 900]);
        assert!(ledger_size(&project).1 <= 4 * 2000);
    }
    database.sql("delete from items");
    project.run(&["warm", "--force"]).expect(0);
    assert_eq!(redis.keys(), [""; 0]);
}

fn history_is_bounded_and_versions_rise(place_state: fn(&Project)) {
    let project = Project::empty();
    project.connect("url = 'sqlite:shop.db'", "url = 'redis://127.0.0.1:1'");
    project.jobs(&items().replace("jobs.items", "jobs.job"));
    place_state(&project);
    let catalog = Catalog::load(&project.path("preheat.toml"), Utc::now()).unwrap();
    with_state(&project, async |state| {
        let (start, mut versions) = (Utc::now(), Vec::new());
        for run in 0..120 {
            let mut report = Report::running(&catalog.jobs[0], Trigger::Manual, start);
            let (lease, _) =
                state.lease("job", Claim::After(run), Some(&report)).await.unwrap().unwrap();
            let is_refused = async |epoch| {
                state.lease("job", Claim::After(epoch), None).await.unwrap().is_none()
            };
            assert!(is_refused(run + 1).await, "the lease is taken");
            report.status = Status::Ok;
            let notice = Some(Notice { job: Some("job".into()), ..Notice::everything() });
            let (progress, history) =
                (Progress { notice, ..Progress::default() }, &History::default());
            let release = Release {
                progress,
                history,
                owes_event: false,
                report: Some(&mut report),
                sample: None,
            };
            let clock_set_back = start - chrono::TimeDelta::hours(run);
            state.release(&lease, release, clock_set_back).await.unwrap();
            assert!(is_refused(run).await, "that run has been done");
            versions.push(report.version.unwrap());
        }
        assert!(versions.is_sorted_by(|a, b| a < b) && versions[0] == start.timestamp_micros());
        let kept = state.runs("job").await.unwrap();
        assert_eq!((kept.len(), kept[0].version), (100, versions.pop()));
    });
}

fn warm_waits_for_the_daemons_lease(place_state: fn(&Project)) {
    let (database, redis) = (Database::with_items(Kind::Postgres, 10), Redis::start());
    let gate = Gate::close(&database);
    // The job is always overdue, so the daemon would take the lease again at once.
    let slow = "from gated where (select pg_sleep(0.2)) is not null";
    let project = Project::new(
        &database,
        &redis,
        &format!("{}every = '100ms'", items().replace("from items", slow)),
    );
    place_state(&project);
    let _daemon = project.daemon();
    gate.wait_until_reached();

    let mut warm = project.start(&["warm", "--json"]);
    wait_for("warm to wait", || warm.so_far().stderr.contains("waiting for another run"));
    assert!(!warm.has_ended() && database.sessions_running("gated").len() == 1);
    gate.open();
    assert_eq!(counts(&warm.wait().expect(0).reports()[0]), [0, 0, 10, 0]);
}

fn a_frozen_run_cannot_overwrite_the_one_that_took_over(place_state: fn(&Project)) {
    let (database, redis) = (Database::with_items(Kind::Postgres, 10), Redis::start());
    let project = Project::new(
        &database,
        &redis,
        &format!("{ITEMS}ttl = '1h'\nvalue = '{{name}}'").replace("from items", "from gated"),
    );
    place_state(&project);
    Gate::close(&database).open();
    project.warm();
    database.sql("update items set name = 'old'");

    let gate = Gate::close(&database);
    let frozen = project.start(&["warm", "--json"]);
    gate.wait_until_reached();
    frozen.signal("STOP");
    gate.open();
    database.sql("update items set name = 'new'");
    project.warm();
    frozen.signal("CONT");

    assert_eq!(frozen.wait().expect(1).reports()[0]["status"], "interrupted");
    assert!(redis.each::<String>(&["GET"]).values().all(|name| name == "new"));
    let statuses: Vec<_> = runs(&project, "items").iter().map(|run| run.status).collect();
    assert_eq!(statuses, [Status::Ok, Status::Interrupted, Status::Ok]);
}

fn first_starts_at_the_same_time_all_succeed(place_state: fn(&Project)) {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 10), Redis::start());
    let project = Project::new(&database, &redis, &items());
    place_state(&project);
    let reports = [(); 4]
        .map(|()| project.start(&["warm", "--json"]))
        .map(|warm| warm.wait().expect(0).reports().remove(0));
    assert_eq!(reports.iter().map(|report| counts(report)[0]).sum::<u64>(), 10);
}

fn the_daemon_keeps_purges_events_pauses_and_controls(place_state: fn(&Project)) {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 10), Redis::start());
    let project = Project::new(&database, &redis, &format!("{}tags = 'all'", items()));
    place_state(&project);
    let (daemon, api) = crate::purges::serve(&project);
    std::thread::scope(|scope| {
        for id in 1..=9 {
            let api = &api;
            scope.spawn(move || {
                assert_eq!(api.purge(json!({"keys": [format!("item:{id}")]}))["removed"], 1)
            });
        }
    });
    let last = api.purge(json!({"tags": ["all"], "mode": "refresh"}));
    assert_eq!(redis.keys().len(), 10);
    assert_eq!(api.post("/v1/jobs/items/pause", 200)["version"], last["version"]);
    assert_eq!(api.get("/v1/controls")[0]["action"], "pause");
    assert_eq!(
        api.events("?after=0").filter(|event| event["reason"] == "purge").nth(9).unwrap()["version"],
        last["version"]
    );
    daemon.stop().hides("WARN").hides("ERROR");
    with_state(&project, async |state| {
        state.trim(Utc::now() + chrono::TimeDelta::days(2)).await.unwrap();
        assert_eq!(state.events_after(0).await.unwrap().len(), 1);
        state.forget_job("items").await.unwrap();
        assert!(state.records().await.unwrap().is_empty());
    });
}

#[test]
fn without_pruning_keys_stay_and_the_ledger_forgets_those_that_expired() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 3), Redis::start());
    let project = Project::new(&database, &redis, &format!("{}prune = false", items()));
    project.warm();
    database.sql("delete from items");
    redis.run(&["DEL", "item:1"]);
    assert_eq!((counts(&project.warm()), redis.keys().len()), ([0; 4], 2));

    redis.run(&["SET", "item:1", "the application's"]);
    project.jobs(&items());
    project.run(&["warm", "--force"]).expect(0);
    assert_eq!(redis.keys(), ["item:1"]);
}

#[test]
fn a_lost_state_database_is_made_again_and_adopts_the_keys() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 10), Redis::start());
    let project = Project::new(&database, &redis, &items());
    project.warm();
    let mode =
        std::os::unix::fs::MetadataExt::mode(&project.path("state/preheat.db").metadata().unwrap());
    assert_eq!(mode & 0o777, 0o600);
    std::fs::remove_dir_all(project.path("state")).unwrap();
    assert_eq!(counts(&project.warm()), [0, 0, 10, 0]);
    database.sql("delete from items where id = 1");
    assert_eq!(project.warm()["removed"], 1);
}

#[test]
fn a_state_database_that_cannot_be_opened_is_named() {
    let (database, redis) = (Database::with_items(Kind::Postgres, 1), Redis::start());
    let project = Project::new(&database, &redis, &items());
    project.write(
        "state/preheat.db",
        "This file is no database, and must be left as it is. ".repeat(20),
    );
    project.run(&["warm"]).expect(1).says("state/preheat.db: file is not a database");
    project.set(&format!("state = '{}'", database.url().replace("tester:", "tester:wr0ng")));
    project.run(&["warm"]).expect(1).says("password authentication failed").hides("wr0ng");
}
