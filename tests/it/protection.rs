//! What keeps a source from harm, and its jobs' keys alive while it cannot be read.

use chrono::{DateTime, TimeDelta, Utc};
use serde_json::{Value, json};

use crate::daemon::{small, started};
use crate::promises::Gate;
use crate::purges::serve;
use crate::support::api::Api;
use crate::support::database::{Database, Kind};
use crate::support::forward::Forward;
use crate::support::project::{Project, counts};
use crate::support::redis::Redis;
use crate::support::wait_for;
use crate::{ITEMS, item, items};

/// `count` jobs of the source `db`, which has these `limits`. Each reads `columns` from `items`.
fn limited(
    database: &Database,
    redis: &Redis,
    limits: &str,
    count: usize,
    columns: &str,
) -> Project {
    let job = |n| {
        format!(
            "[jobs.j{n}]\nquery = \"select id, {columns} from items\"\nkey = 'j{n}:{{id}}'\nttl = 'never'\n"
        )
    };
    let project = Project::new(database, redis, &String::from_iter((0..count).map(job)));
    project.connect(
        &format!("url = '{}'\n{limits}", database.url()),
        &format!("url = '{}'", redis.url()),
    );
    project
}

/// A column of each key's row that holds a time of the database's clock.
fn times(redis: &Redis, column: &str) -> Vec<DateTime<Utc>> {
    let row = |json: String| serde_json::from_str::<Value>(&json).unwrap();
    redis
        .each(&["GET"])
        .into_values()
        .map(|json| row(json)[column].as_str().unwrap().parse().unwrap())
        .collect()
}

#[test]
fn the_database_never_has_more_queries_than_permits() {
    let (database, redis) = (Database::with_items(Kind::Postgres, 1), Redis::start());
    let columns = "now() as began, pg_sleep(0.3), clock_timestamp() as ended";
    limited(&database, &redis, "max_concurrent = 3", 9, columns).warm();
    let spans: Vec<_> = times(&redis, "began").into_iter().zip(times(&redis, "ended")).collect();
    let at_once = spans
        .iter()
        .map(|(at, _)| spans.iter().filter(|(from, to)| (from..to).contains(&at)).count());
    assert!(matches!(at_once.max(), Some(2 | 3)), "{spans:?}");
}

#[test]
fn in_no_two_seconds_does_the_database_make_five_per_cent_more_rows_than_the_limit() {
    // MySQL cannot be asked for a row at a time, so there each query is small.
    let cases = [
        (Kind::Postgres, 3, 5000, "clock_timestamp() as at"),
        (Kind::Sqlite, 3, 5000, "strftime('%Y-%m-%dT%H:%M:%fZ', 'now') as at"),
        (Kind::Mysql, 100, 120, "date_format(sysdate(6), '%Y-%m-%dT%T.%fZ') as at"),
    ];
    for (kind, jobs, rows, column) in cases {
        let (database, redis) = (Database::with_items(kind, rows), Redis::start());
        // SQLite's clock stands still for a row that does not refer to it anew.
        let column = column.replace("'now'", "iif(id, 'now', '')");
        limited(&database, &redis, "max_rows_per_second = 4000\nmax_concurrent = 2", jobs, &column)
            .warm();
        let mut times = times(&redis, "at");
        times.sort();
        assert_eq!(times.len(), jobs * rows);
        let closest = times.windows(2 * 4200).map(|span| span[span.len() - 1] - span[0]).min();
        assert!(closest >= Some(TimeDelta::seconds(2)), "{kind:?}: {closest:?}");
    }
}

#[test]
fn a_rate_limit_changes_no_value() {
    let (database, redis) = (Database::with_items(Kind::Postgres, 250), Redis::start());
    let columns = r"null as n, '' as e, e'a\\tb\\\\N' as t, '\\x00ff'::bytea as b, array[1, null] as a, true as y,
        '2027-01-01Z'::timestamptz as at, jsonb_build_array(id) as j, 1.50 as d".replace('\n', " ");
    let project = limited(&database, &redis, "", 1, &columns);
    project.warm();
    project.connect(
        &format!("url = '{}'\nmax_rows_per_second = 5000", database.url()),
        &format!("url = '{}'", redis.url()),
    );
    assert_eq!(counts(&project.warm()), [0, 0, 250, 0]);
}

#[test]
fn a_slow_source_stalls_no_other_even_with_more_permits_than_there_are_lanes() {
    let (slow, quick, redis) =
        (Database::with_items(Kind::Postgres, 1), Database::new(Kind::Sqlite), Redis::start());
    let gate = Gate::close(&slow);
    let stuck = |n| {
        small(&format!("stuck{n}"), "ttl = 'never'\nsource = 'db'\npriority = 1")
            .replace("1 as id", "id from gated")
    };
    let other = format!("[sources.quick]\nurl = '{}'\n", quick.url())
        + &small("quick", "ttl = 'never'\nsource = 'quick'\nevery = '200ms'");
    let project = Project::new(&slow, &redis, &(String::from_iter((0..6).map(stuck)) + &other));
    project.set("max_concurrent_runs = 3");
    let daemon = project.daemon();
    gate.wait_until_reached();
    wait_for("several runs", || daemon.so_far().reports_of("quick").len() > 2);
    gate.open();
    wait_for("all keys", || redis.job_keys() == 7);
}

#[test]
fn the_breaker_spares_a_failing_database_and_all_jobs_run_once_it_is_back() {
    let (database, redis) = (Database::new(Kind::Postgres), Redis::start());
    // It fails as a server does that is out of connections. The sequence can be set from outside.
    database.sql(
        "create sequence up;
         create function answer() returns int language plpgsql as $$ begin
             if (select last_value from up) = 1 then raise too_many_connections; end if; return 1;
         end $$",
    );
    let job = |n| small(&format!("j{n}"), "ttl = 'never'").replace("select 1", "select answer()");
    let project = Project::new(&database, &redis, &String::from_iter((0..40).map(job)));
    let (daemon, api) = (project.daemon(), Api::of(&project));
    wait_for("the breaker to open", || api.get("/v1/sources")[0]["breaker_open"] == true);
    let opened = Utc::now();
    let trials =
        || Vec::from_iter(daemon.so_far().reports().iter().map(started).filter(|at| *at > opened));
    wait_for("two trials", || trials().len() >= 2);
    assert!(trials()[1] - trials()[0] >= TimeDelta::seconds(2));
    assert!(daemon.so_far().reports().len() < 15);
    assert!(api.metrics().contains("preheat_source_breaker_open{source=\"db\"} 1"));
    project.run(&["status", "--check"]).expect(1).says("source_down");

    database.sql("select setval('up', 2)");
    project.run(&["trigger", "j0", "--wait"]).expect(0);
    wait_for("every job", || redis.job_keys() == 40);
}

#[test]
fn pausing_a_source_stops_its_queries_and_the_run_is_made_up_for() {
    let (database, redis) = (Database::with_items(Kind::Postgres, 10), Redis::start());
    let gate = Gate::close(&database);
    let project = Project::new(&database, &redis, &items().replace("from items", "from gated"));
    let daemon = project.daemon();
    gate.wait_until_reached();
    project.run(&["pause", "--source", "bd"]).expect(2).says("did you mean `db`?");
    project.run(&["pause", "--source", "db", "--for", "1h"]).expect(0);
    assert_eq!(daemon.report("items", |_| true)["status"], "cancelled");
    wait_for("the query to end", || database.sessions_running("gated").is_empty());
    gate.open();

    daemon.stop();
    let (daemon, api) = (project.daemon(), Api::of(&project));
    project.run(&["status"]).expect(0).says("paused, ends in 59m");
    project.run(&["trigger", "items"]).expect(1).says("preheat resume --source db");
    assert_eq!(api.get("/v1/explain/item:1")["error"], "source `db` is paused");
    assert_eq!(api.get("/v1/controls")[0]["source"], "db");
    assert_eq!(redis.job_keys(), 0);
    project.run(&["pause", "--source", "db", "--for", "300ms"]).expect(0);
    daemon.report("items", |report| report["status"] == "ok");

    // The job's own pause is apart from its source's.
    project.run(&["pause", "items"]).expect(0);
    project.run(&["resume", "--source", "db"]).expect(0);
    assert_eq!(api.get("/v1/jobs/items")["state"], "paused");
    project.run(&["pause", "--source", "db"]).expect(0);
    project.run(&["resume"]).expect(0).hides("paused");
}

#[test]
fn stale_if_error_keeps_keys_while_the_source_fails_hangs_or_is_paused_and_no_longer() {
    std::thread::scope(|scope| {
        for trouble in ["fails", "hangs", "is paused"] {
            scope.spawn(move || {
                let (database, redis) =
                    (Database::with_items(Kind::Postgres, 1000), Redis::start());
                Gate::close(&database).open();
                let kept = format!(
                    "{ITEMS}ttl = '6s'\nevery = '2s'\njitter = '0s'\nstale_if_error = '5s'\n"
                );
                let kept = kept.replace("from items", "from gated");
                let plain = kept.replace("stale_if_error = '5s'", "").replace("item", "plain");
                let project = Project::new(&database, &redis, &(kept + &plain));
                let (_daemon, api) = serve(&project);
                match trouble {
                    "fails" => _ = database.sql("drop view gated"),
                    "hangs" => _ = Gate::close(&database),
                    _ => _ = api.post("/v1/sources/db/pause", 200),
                }
                wait_for("the other job's keys to expire", || redis.get("plain:1000").is_none());
                assert_eq!(
                    [1, 1000].map(|id| redis.get(&format!("item:{id}"))),
                    [item(1), item(1000)],
                    "{trouble}"
                );
                wait_for("it to be stale", || {
                    api.get("/v1/jobs/items")["concerns"]
                        .as_array()
                        .unwrap()
                        .contains(&json!("stale"))
                });
                wait_for("the keys to expire", || redis.get("item:1").is_none());
            });
        }
    });
}

#[test]
fn the_daemon_waits_for_its_state_its_source_and_its_cache() {
    let (state, database, redis) =
        (Database::new(Kind::Postgres), Database::with_items(Kind::Postgres, 10), Redis::start());
    let [state, source, cache] =
        [state.url(), database.url(), redis.url()].map(|url| Forward::to(&url));
    let project = Project::empty();
    project.connect(&format!("url = '{}'", source.url), &format!("url = '{}'", cache.url));
    project.set(&format!("state = '{}'", state.url));
    project.jobs(&items());
    let daemon = project.start(&["run", "--json"]);
    wait_for("it to wait", || daemon.so_far().stderr.contains("waiting for the state database"));
    let status = |path| Api::of(&project).bare(reqwest::Method::GET, path).send().unwrap().status();
    assert_eq!(["/healthz", "/readyz", "/v1/jobs"].map(status), [200, 503, 503]);

    for (server, next) in [(state, "cache `main`"), (cache, "source `db`")] {
        server.open();
        daemon.report("items", |report| {
            report["error"].as_str().is_some_and(|error| error.contains(next))
        });
    }
    source.open();
    wait_for("the keys", || redis.job_keys() == 10);
    assert_eq!(status("/readyz"), 200);
}

#[test]
fn jobs_that_cannot_succeed_do_not_keep_the_breaker_open() {
    let (database, redis) = (Database::new(Kind::Postgres), Redis::start());
    let slow = |n| {
        small(
            &format!("slow{n}"),
            "ttl = 'never'\npriority = 1\ntimeout = '300ms'\nevery = '100ms'",
        )
        .replace("1 as id", "pg_sleep(5), 1")
    };
    let jobs = String::from_iter((0..8).map(slow)) + &small("good", "ttl = 'never'");
    let project = Project::new(&database, &redis, &jobs);
    let daemon = project.daemon();
    wait_for("the breaker to close", || daemon.so_far().stderr.contains("`db` has closed"));
    daemon.report("good", |report| report["status"] == "ok");
}
