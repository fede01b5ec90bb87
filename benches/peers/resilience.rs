//! Several caches, and how soon a failover or a lost daemon is made good.

use std::time::Duration;

use serde_json::json;

use crate::support::api::Api;
use crate::support::database::{Database, Kind};
use crate::support::project::{Project, counts};
use crate::support::redis::{Redis, Setup, programs, version};
use crate::support::sentinel::Watched;
use crate::support::wait_for;
use crate::{medians, timed};

const PRODUCTS: &str =
    "[jobs.products]\nquery = 'select * from products'\nkey = 'product:{id}'\nttl = 'never'\n";
const ITEMS: &str =
    "[jobs.items]\nquery = 'select * from items'\nkey = 'item:{id}'\nttl = 'never'\n";

pub fn run(database: &Database, rows: u64) {
    let setup = Setup { program: programs().pop().unwrap(), ..Setup::node() };
    println!("\n{}, {rows} rows\n\n| What | |\n|---|---|", version(&setup.program));
    two_caches(database, rows, [(); 2].map(|()| setup.clone().start()));
    let slowest = |round: &dyn Fn() -> f64| (0..crate::ROUNDS).map(|_| round()).fold(0.0, f64::max);
    println!(
        "| From a promotion until a purge is applied again | {:.2} s |",
        slowest(&|| promotion(setup.clone()))
    );
    for signal in ["KILL", "STOP"] {
        println!(
            "| Takeover after SIG{signal} | {:.1} s |",
            slowest(&|| takeover(setup.clone().start(), signal))
        );
    }
}

fn project_on(database: &Database, cache: &str, jobs: &str) -> Project {
    let project = Project::empty();
    project.connect(&format!("url = '{}'", crate::url(database)), &format!("url = '{cache}'"));
    project.jobs(jobs);
    project
}

/// The seconds of a cold load, which must create every key in every cache.
fn load(project: &Project, rows: u64) -> f64 {
    let (seconds, outcome) = timed(|| project.run(&["warm", "--json"]));
    assert!(outcome.expect(0).reports().iter().all(|report| counts(report) == [rows, 0, 0, 0]));
    seconds
}

fn two_caches(database: &Database, rows: u64, [main, other]: [Redis; 2]) {
    let queries = database.count_queries("products", 0.0);
    let job = format!(
        "caches.other.url = '{}'\n{}",
        other.url(),
        PRODUCTS.replace("from products", "from counted")
    );
    let [one, two] = medians(|| {
        ["'main'", "'main', 'other'"].map(|caches| {
            [&main, &other].iter().for_each(|redis| redis.run(&["FLUSHALL"]));
            let before = queries();
            let seconds = load(
                &project_on(database, &main.url(), &format!("{job}caches = [{caches}]")),
                rows,
            );
            assert_eq!(queries() - before, 1);
            seconds
        })
    });
    println!("| One cache, two caches, by one query each | {one:.2} s, {two:.2} s |");
}

fn promotion(setup: Setup) -> f64 {
    let (database, mut watched) =
        (Database::with_items(Kind::Postgres, 1000), Watched::start(setup));
    let project = project_on(&database, &watched.url(), ITEMS);
    watched.redis.run(&["SET", "session:1", "stale"]);
    let daemon = project.daemon();
    daemon.report("items", |report| report["status"] == "ok");
    watched.strand_replica();
    Api::of(&project).purge(json!({"keys": ["session:1"]}));
    assert!(watched.replica.call::<bool>(&["EXISTS", "session:1"]));
    watched.fail_over();
    timed(|| wait_for("the purge", || watched.redis.get("session:1").is_none())).0
}

/// Until the other daemon has taken the slot and a job whose run was under way, and relayed an event.
fn takeover(redis: Redis, signal: &str) -> f64 {
    let (database, state) =
        (Database::private(Kind::Postgres, &[]).and_items(10), Database::new(Kind::Postgres));
    database.publish("items");
    database.sql("create table delay as select 60 as seconds");
    let slow = "[jobs.slow]\nquery = 'select 1 as n from delay, pg_sleep(seconds)'\nkey = 'slow'\nttl = 'never'\n";
    let projects = [(); 2]
        .map(|()| project_on(&database, &redis.url(), &format!("{slow}{ITEMS}follow = ['items']")));
    projects.iter().for_each(|project| project.set(&format!("state = '{}'", state.url())));
    let first = projects[0].daemon();
    first.report("items", |report| report["status"] == "ok");
    let _second = projects[1].daemon();
    std::thread::sleep(Duration::from_millis(fastrand::u64(2000..4000)));
    let events = || redis.call::<u64>(&["XLEN", "preheat:invalidations"]);
    let (seconds, ()) = timed(|| {
        first.signal(signal);
        let before = events();
        database.sql("update delay set seconds = 0; update items set name = 'changed'");
        wait_for("the takeover", || {
            redis.get("slow").is_some()
                && redis.get("item:1").is_some_and(|value| value.contains("changed"))
                && events() > before
        });
    });
    seconds
}
