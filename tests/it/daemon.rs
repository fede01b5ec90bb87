//! `preheat run`

use std::io::{Read, Write};

use chrono::{DateTime, TimeDelta, Timelike, Utc};
use serde_json::Value;

use crate::promises::Gate;
use crate::support::database::{Database, Kind, PASSWORD};
use crate::support::process::free_port;
use crate::support::project::{Project, counts};
use crate::support::redis::Redis;
use crate::support::wait_for;
use crate::{ITEMS, item, items};

pub fn started(report: &Value) -> DateTime<Utc> {
    report["started_at"].as_str().unwrap().parse().unwrap()
}

/// A job of one key, named as the job is.
pub fn small(name: &str, more: &str) -> String {
    format!("[jobs.{name}]\nquery = 'select 1 as id'\nkey = '{name}'\n{more}\n")
}

#[test]
fn it_loads_at_start_keeps_keys_fresh_and_answers_healthz() {
    let (database, redis) = (Database::with_items(Kind::Postgres, 100), Redis::start());
    let project = Project::new(&database, &redis, &format!("{ITEMS}ttl = '1h'\nevery = '300ms'"));
    let daemon = project.daemon();
    let first = daemon.report("items", |_| true);
    assert_eq!((&first["trigger"], counts(&first)), (&"startup".into(), [100, 0, 0, 0]));

    database.sql("update items set name = 'new' where id = 1");
    let changed = daemon.report("items", |report| report["updated"] == 1);
    assert_eq!(changed["trigger"], "schedule");
    assert!(changed["version"].as_i64() > first["version"].as_i64());
    redis.run(&["DEL", "item:2"]);
    wait_for("the key to be mended", || redis.get("item:2") == item(2));

    let (mut http, mut answer) =
        (std::net::TcpStream::connect(("127.0.0.1", project.port)).unwrap(), String::new());
    http.write_all(b"GET /healthz HTTP/1.0\r\n\r\n").unwrap();
    http.read_to_string(&mut answer).unwrap();
    assert!(answer.starts_with("HTTP/1.0 200"), "{answer}");
    daemon.stop();
}

#[test]
fn cron_and_a_bare_ttl_start_runs() {
    let (database, redis) = (Database::new(Kind::Sqlite), Redis::start());
    let jobs = small("cron", "ttl = 'never'\ncron = '*/2 * * * * *'\ntimezone = 'Asia/Kathmandu'")
        + &small("bare", "ttl = '2s'");
    let project = Project::new(&database, &redis, &jobs);
    let daemon = project.daemon();
    let (first, second) = (
        daemon.report("cron", |_| true),
        daemon.report("cron", |report| report["trigger"] == "schedule"),
    );
    let next_even_second = started(&first).with_nanosecond(0).unwrap()
        + TimeDelta::seconds(2 - i64::from(started(&first).second() % 2));
    assert!(started(&second) >= next_even_second);
    daemon.report("bare", |report| report["trigger"] == "schedule");
}

#[test]
fn at_start_only_new_edited_and_overdue_jobs_run() {
    let (database, redis) = (Database::new(Kind::Sqlite), Redis::start());
    let fresh = small("fresh", "ttl = '2h'\nevery = '1h'") + &small("once", "ttl = 'never'");
    let overdue = small("overdue", "ttl = 'never'\nevery = '100ms'");
    let project = Project::new(
        &database,
        &redis,
        &format!("{fresh}{overdue}{}", small("edited", "ttl = 'never'")),
    );
    project.warm();
    project.jobs(&format!(
        "{fresh}{overdue}{}{}",
        small("edited", "ttl = '1h'"),
        small("new", "ttl = 'never'")
    ));
    let daemon = project.daemon();
    for job in ["edited", "new"] {
        assert_eq!(daemon.report(job, |_| true)["trigger"], "startup");
    }
    wait_for("several runs", || daemon.so_far().reports_of("overdue").len() > 3);
    let outcome = daemon.stop();
    assert_eq!(
        ["fresh", "once", "edited", "new"].map(|job| outcome.reports_of(job).len()),
        [0, 0, 1, 1]
    );
}

#[test]
fn runs_never_overlap_nor_exceed_their_limit() {
    let (database, redis) = (Database::new(Kind::Postgres), Redis::start());
    let slow = |name| {
        small(name, "ttl = 'never'\nevery = '100ms'")
            .replace("select 1", "select pg_sleep(0.15), 1")
    };
    for (jobs, limit) in [(slow("a"), 8), (slow("a") + &slow("b"), 1)] {
        let project = Project::new(&database, &redis, &jobs);
        project.set(&format!("max_concurrent_runs = {limit}"));
        let daemon = project.daemon();
        wait_for("several runs", || daemon.so_far().reports().len() > 4);
        let outcome = daemon.stop();
        for pair in outcome.reports().windows(2) {
            assert!(started(&pair[0]) + TimeDelta::milliseconds(150) <= started(&pair[1]));
        }
        assert_eq!(outcome.reports_of("b").len() > 1, limit == 1, "each job gets its turn");
    }
}

#[test]
fn sigterm_drains_and_a_second_signal_cancels() {
    let (database, redis) = (Database::with_items(Kind::Postgres, 10), Redis::start());
    for signals in [1, 2] {
        let gate = Gate::close(&database);
        let project = Project::new(
            &database,
            &redis,
            &format!("{}every = '100ms'", items().replace("from items", "from gated")),
        );
        let mut daemon = project.daemon();
        gate.wait_until_reached();
        daemon.signal("TERM");
        wait_for("the drain", || daemon.so_far().stderr.contains("finishing the runs"));
        assert!(!daemon.has_ended());
        if signals == 1 {
            gate.open()
        } else {
            daemon.signal("TERM")
        }
        let statuses: Vec<_> = daemon
            .wait()
            .expect(0)
            .reports()
            .iter()
            .map(|report| report["status"].clone())
            .collect();
        assert_eq!(statuses, [if signals == 1 { "ok" } else { "cancelled" }]);
    }
    wait_for("the query to end", || database.sessions_running("gated").is_empty());
}

#[test]
fn failing_jobs_stop_no_other_and_only_passing_failures_are_retried() {
    let (database, redis, full) =
        (Database::with_items(Kind::Postgres, 10), Redis::start(), Redis::start());
    full.run(&["CONFIG", "SET", "maxmemory", "1"]);
    let project = Project::new(&database, &redis, "");
    let job = |name, source, cache| {
        small(name, &format!("ttl = 'never'\nsource = '{source}'\ncaches = ['{cache}']"))
    };
    project.jobs(
        &[
            format!("[sources.locked]\nurl = '{}'\n", database.url().replace(PASSWORD, "wr0ng")),
            format!("[caches.full]\nurl = '{}'\n[caches.away]\nurl = 'redis://:{PASSWORD}@127.0.0.1:{}'\n", full.url(), free_port()),
            job("good", "db", "main") + "every = '200ms'\n",
            job("bad_sql", "db", "main").replace("select", "selct"),
            job("wrong_password", "locked", "main"),
            job("unreachable", "db", "away"),
            job("full", "db", "full"),
        ]
        .concat(),
    );
    let daemon = project.daemon();
    for (job, cause) in [
        ("bad_sql", "syntax error at or near \"selct\""),
        ("wrong_password", "password"),
        ("unreachable", "refused"),
        ("full", "out of memory"),
    ] {
        let report = daemon.report(job, |report| report["status"] == "failed");
        assert!(report["error"].as_str().unwrap().contains(cause), "{report}");
    }
    full.run(&["CONFIG", "SET", "maxmemory", "0"]);
    let recovered = daemon.report("full", |report| report["status"] == "ok");
    daemon.report("unreachable", |report| report["trigger"] == "retry");
    daemon.report("good", |report| started(report) > started(&recovered));

    let outcome = daemon.stop().hides(PASSWORD).hides("wr0ng");
    assert!(outcome.reports_of("good").iter().all(|report| report["status"] == "ok"));
    assert_eq!(["bad_sql", "wrong_password"].map(|job| outcome.reports_of(job).len()), [1, 1]);
}

#[test]
fn a_taken_port_is_named() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let project = Project::empty();
    project.write("preheat.toml", format!("[admin]\nlisten = '{}'", taken.local_addr().unwrap()));
    project
        .run(&["run"])
        .expect(1)
        .says("cannot listen on 127.0.0.1:")
        .says("set another `listen`");
}
