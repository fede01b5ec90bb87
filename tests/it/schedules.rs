//! `preheat schedule`, peaks, and the order of runs.

use chrono::{DateTime, TimeDelta, Utc};
use serde_json::{Value, json};

use crate::daemon::{small, started};
use crate::purges::serve;
use crate::support::api::Api;
use crate::support::database::{Database, Kind};
use crate::support::project::Project;
use crate::support::redis::Redis;
use crate::support::{shared, wait_for};
use crate::{ITEMS, item};

/// With a source and a cache that are never asked.
fn offline(jobs: &str) -> Project {
    let project = Project::empty();
    project.connect("url = 'sqlite://none.db'", "url = 'unix:///none'");
    project.jobs(jobs);
    project
}

fn time(value: &Value) -> DateTime<Utc> {
    value.as_str().unwrap().parse().unwrap()
}

/// Each coming run's `at` and `reason`.
fn coming(project: &Project, after: &str, count: usize) -> Vec<String> {
    let runs =
        project.run(&["schedule", "--json", "--after", after, "--count", &count.to_string()]);
    let text =
        |run: Value| format!("{} {}", run["at"].as_str().unwrap(), run["reason"].as_str().unwrap());
    runs.expect(0).reports().into_iter().map(text).collect()
}

fn cron(expression: &str, zone: &str) -> Project {
    offline(&small("job", &format!("ttl = 'never'\ncron = '{expression}'\ntimezone = '{zone}'")))
}

#[test]
fn the_published_cron_cases() {
    let Some(path) = shared("data/cron-cases.tsv") else { return };
    let cases = std::fs::read_to_string(path).unwrap();
    for case in cases.lines().skip(1) {
        let [expression, zone, after, next, _] = case.split('\t').collect::<Vec<_>>()[..] else {
            panic!("{case}")
        };
        let outcome =
            cron(expression, zone).run(&["schedule", "--json", "--after", after, "--count", "1"]);
        match next {
            "never" => _ = outcome.expect(78).says("never fires"),
            _ => assert_eq!(
                time(&outcome.expect(0).reports()[0]["at"]),
                time(&next.into()),
                "{case}"
            ),
        }
    }
    assert!(cases.lines().count() > 40);
}

#[test]
fn cron_is_right_across_changes_of_the_clocks() {
    let cases = [
        (
            "0 18 * * *",
            "Europe/Dublin",
            "2025-03-29T18:00:01Z",
            "03-30T18:00:00+01:00 03-31T18:00:00+01:00",
        ),
        (
            "0 2 * * *",
            "America/Los_Angeles",
            "2025-03-09T00:00-08:00",
            "03-09T03:00:00-07:00 03-10T02:00:00-07:00",
        ),
        (
            "*/30 * * * *",
            "Australia/Melbourne",
            "2024-04-07 01:45",
            "04-07T02:00:00+11:00 04-07T02:30:00+11:00 04-07T02:00:00+10:00 04-07T02:30:00+10:00 04-07T03:00:00+10:00",
        ),
        (
            "30 2 * * *",
            "Australia/Melbourne",
            "2024-04-07 01:00",
            "04-07T02:30:00+11:00 04-08T02:30:00+10:00",
        ),
        ("@weekly", "UTC", "2027-01-01", "01-03T00:00:00Z 01-10T00:00:00Z"),
    ];
    for (expression, zone, after, times) in cases {
        let expected: Vec<_> =
            times.split(' ').map(|at| format!("{}-{at} schedule", &after[..4])).collect();
        assert_eq!(coming(&cron(expression, zone), after, expected.len()), expected);
    }
}

#[test]
fn peaks_are_listed_by_their_lead_and_one_that_has_passed_is_no_error() {
    let project = offline(&small(
        "sale",
        "ttl = '10m'\ntimezone = 'Asia/Shanghai'\npeaks = [
            { cron = '0 9 * * MON', lasts = '2h', lead = '5m' },
            { at = '2027-11-11T00:00:00+08:00', lasts = '6h', lead = '15m' },
            { at = 2027-11-12T20:00:00, lasts = '1h', lead = '0s' },
            { at = '2001-01-01T00:00:00Z', lasts = '6h' },
        ]",
    ));
    let expected = ["08T08:55", "10T23:45", "12T20:00", "15T08:55"];
    assert_eq!(
        coming(&project, "2027-11-07", 4),
        expected.map(|at| format!("2027-11-{at}:00+08:00 peak"))
    );
    let from_now = project.run(&["schedule", "--json"]).expect(0).reports();
    assert_eq!((from_now.len(), &from_now[0]["reason"]), (10, &json!("startup")));
    project.run(&["schedule", "--after", "soon"]).expect(2).says("--after is not a time");
    assert!(!project.path("state").exists());
}

#[test]
fn interval_jobs_keep_their_interval_and_do_not_start_together() {
    let jobs: String =
        (0..20).map(|n| small(&format!("j{n}"), "ttl = '1h'\nevery = '10m'")).collect();
    let arguments = ["schedule", "--json", "--after", "2027-01-01T00:00:00Z", "--count", "40"];
    let runs = offline(&jobs).run(&arguments).expect(0).reports();
    assert!(runs.windows(2).all(|pair| time(&pair[0]["at"]) < time(&pair[1]["at"])));
    for (first, second) in runs[..20].iter().zip(&runs[20..]) {
        assert_eq!(first["job"], second["job"]);
        assert_eq!(time(&second["at"]) - time(&first["at"]), TimeDelta::minutes(10));
    }
}

#[test]
fn mistakes_in_peaks_and_after_are_named() {
    let job = |name, more: &str| small(name, &format!("ttl = 'never'\n{more}"));
    let project = offline(
        &[
            job("a", "after = ['b']"),
            job("b", "after = ['c', 'lonely']"),
            job("c", "after = 'a'"),
            job("d", "after = ['lonley']"),
            job("lonely", "priority = 'high'"),
            job("p", "peaks = [{ lasts = '1h' }, { at = 'noon', last = '1h' }, { cron = '0 0 30 2 *', lasts = 5 }]"),
            job("q", "peaks = ['0 9 * * *']"),
        ]
        .concat(),
    );
    let mut outcome = project.run(&["check"]).expect(78).hides("lonely after");
    for words in [
        "`after` makes a cycle: a after b after c after a",
        "did you mean `lonely`?",
        "`priority` must be a whole number",
        "job `p`: `peaks`: `cron` or `at` is missing",
        "`at` is not a time",
        "did you mean `lasts`?",
        "`cron` never fires",
        "`lasts` needs a unit",
        "`peaks` is not a list of tables",
    ] {
        outcome = outcome.says(words);
    }
}

/// The item job, whose keys live ten seconds, with a peak that lasts an hour.
fn with_peak(begins: DateTime<Utc>, lead: &str) -> String {
    format!(
        "{ITEMS}ttl = '10s'\njitter = '10m'\npeaks = [{{ at = '{}', lasts = '1h' {lead} }}]\n",
        begins.to_rfc3339()
    )
}

#[track_caller]
fn assert_outlives(redis: &Redis, begins: DateTime<Utc>) {
    let (ends, before) = (begins + TimeDelta::hours(1), Utc::now());
    let (ttls, after) = (redis.each::<i64>(&["PTTL"]), Utc::now());
    let (least, most) = (*ttls.values().min().unwrap(), *ttls.values().max().unwrap());
    assert!(after + TimeDelta::milliseconds(least) >= ends, "{least}");
    assert!(before + TimeDelta::milliseconds(most) <= ends + TimeDelta::minutes(11), "{most}");
    assert!(most - least > 9 * 60_000, "the jitter comes after the peak");
}

#[test]
fn keys_are_warmed_ahead_of_a_peak_and_outlive_it_also_when_read_again() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 500), Redis::start());
    let begins = Utc::now() + TimeDelta::seconds(600 + 3);
    let project =
        Project::new(&database, &redis, &with_peak(begins + TimeDelta::days(1), ", lead = '10m'"));
    project.warm();
    assert!(redis.call::<i64>(&["TTL", "item:1"]) <= 610);
    project.jobs(&with_peak(begins, ", lead = '10m'"));
    let (daemon, api) = (project.daemon(), Api::of(&project));
    let report = daemon.report("items", |_| true);
    assert!(report["trigger"] == "peak" && started(&report) >= begins - TimeDelta::minutes(10));
    assert_outlives(&redis, begins);

    api.purge(json!({"keys": ["item:7"]}));
    wait_for("the key to be back", || redis.get("item:7") == item(7));
    assert_outlives(&redis, begins);
    let job = api.get("/v1/jobs/items");
    assert_eq!((&job["next_peak"]["ready"], &job["healthy"]), (&json!(true), &json!(true)));
    assert_eq!(daemon.stop().reports().len(), 1);
}

#[test]
fn without_a_lead_past_runs_and_the_other_jobs_of_the_source_set_it() {
    let (database, redis) = (Database::with_items(Kind::Postgres, 500), Redis::start());
    let slow = small("slow", "ttl = 'never'").replace("select 1", "select pg_sleep(3), 1");
    let begins = Utc::now() + TimeDelta::days(1);
    let project = Project::new(&database, &redis, &(with_peak(begins, "") + &slow));
    project.warm();
    let lead = |limit: &str| {
        project.connect(
            &format!("url = '{}'\n{limit}", database.url()),
            &format!("url = '{}'", redis.url()),
        );
        let runs = project.run(&["schedule", "items", "--json"]).expect(0).reports();
        assert_eq!((runs.len(), &runs[0]["reason"]), (1, &json!("peak")));
        (begins - time(&runs[0]["at"])).num_seconds()
    };
    let [shared, queued] = ["max_concurrent = 8", "max_concurrent = 1"].map(lead);
    assert!(shared >= 30 && queued >= shared + 4, "{shared} {queued}");

    // `warm` knows of peaks too.
    let soon = Utc::now() + TimeDelta::seconds(25);
    project.jobs(&with_peak(soon, ""));
    redis.run(&["DEL", "slow"]);
    project.warm();
    assert_outlives(&redis, soon);
}

#[test]
fn a_failing_run_is_tried_until_the_peak_which_shows_as_at_risk() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 500), Redis::start());
    let begins = Utc::now() + TimeDelta::minutes(10);
    let project = Project::new(&database, &redis, &with_peak(begins, ", lead = '10m'"));
    database.sql("alter table items rename to away");
    let (daemon, api) = (project.daemon(), Api::of(&project));
    daemon.report("items", |report| report["trigger"] == "peak" && report["status"] == "failed");
    project.run(&["status", "--check"]).expect(1).says("at risk: failing").says("peak_at_risk");
    assert!(api.metrics().contains("preheat_job_peak_at_risk{job=\"items\"} 1"));

    database.sql("alter table away rename to items");
    daemon.report("items", |report| report["trigger"] == "peak" && report["status"] == "ok");
    assert_outlives(&redis, begins);
    project.run(&["status", "--check"]).expect(0).says(", ready");

    project.jobs(&with_peak(begins + TimeDelta::days(1), ""));
    daemon.reload();
    project.run(&["pause"]).expect(0).says("at risk: paused");
}

#[test]
fn jobs_run_by_priority_and_after_those_that_they_name() {
    let (database, redis) = (Database::new(Kind::Postgres), Redis::start());
    let job = |name, more: &str| {
        small(name, &format!("ttl = 'never'\n{more}"))
            .replace("select 1", "select pg_sleep(0.1), 1")
    };
    let jobs = job("low", "priority = -1")
        + &job("usual", "")
        + &job("page", "priority = 9\nafter = ['part']")
        + &job("part", "priority = -5")
        + &job("high", "priority = 5");
    let order = |mut reports: Vec<Value>| {
        reports.sort_by_key(started);
        let find = |name: &str| reports.iter().find(|report| report["job"] == name).unwrap();
        let took = TimeDelta::milliseconds(find("part")["duration_ms"].as_i64().unwrap());
        assert!(started(find("page")) >= started(find("part")) + took - TimeDelta::milliseconds(1));
        Vec::from_iter(reports.iter().map(|report| report["job"].as_str().unwrap())).join(" ")
    };
    for limit in [1, 8] {
        let project = Project::new(&database, &redis, &jobs);
        project.set(&format!("max_concurrent_runs = {limit}"));
        let daemon = project.daemon();
        wait_for("all to run", || daemon.so_far().reports().len() == 5);
        let orders =
            [daemon.stop().reports(), project.run(&["warm", "--json"]).expect(0).reports()];
        assert!(
            orders.map(order).iter().all(|order| limit > 1 || order == "part page high usual low")
        );
    }
}

#[test]
fn a_job_that_is_always_due_holds_up_no_job_after_it_for_good() {
    let (database, redis) = (Database::new(Kind::Postgres), Redis::start());
    let busy = small("busy", "ttl = 'never'\nevery = '100ms'")
        .replace("select 1", "select pg_sleep(0.15), 1");
    let project = Project::new(
        &database,
        &redis,
        &(busy + &small("next", "ttl = 'never'\nevery = '100ms'\nafter = 'busy'")),
    );
    let (daemon, _) = serve(&project);
    wait_for("several runs", || daemon.so_far().reports_of("next").len() > 2);
}

#[test]
fn jobs_that_do_not_fit_into_their_lead_together_are_at_risk_long_before() {
    let (database, redis) = (Database::new(Kind::Postgres), Redis::start());
    let job = |name| {
        small(name, "ttl = 'never'\npeaks = [{ at = '2999-01-01', lasts = '1h', lead = '2500ms' }]")
            .replace("select 1", "select pg_sleep(1), 1")
    };
    let project = Project::new(&database, &redis, &["a", "b", "c"].map(job).concat());
    project.set("max_concurrent_runs = 1");
    let (_daemon, api) = serve(&project);
    assert_eq!(api.get("/v1/jobs/a")["next_peak"]["risk"], "too_slow");
}
