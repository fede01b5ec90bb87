//! The daemon as operators meet it: a thousand jobs, a flush, and a source's limits.

use std::process::Command;
use std::time::Duration;

use chrono::{DateTime, Utc};
use serde_json::Value;

use crate::support::api::Api;
use crate::support::database::Database;
use crate::support::process::output;
use crate::support::project::{Project, Running};
use crate::support::redis::Redis;
use crate::support::wait_for;
use crate::timed;

const JOBS: usize = 1000;

pub fn run(database: &Database) {
    println!("\nThe daemon\n");
    many_jobs(database);
    ten_times_as_many(database);
    flush(database);
    for (rate, rows) in [(2000, 2500), (200_000, 250_000)] {
        limits(database, rate, rows);
    }
}

/// Jobs of ten rows each, on the schedule that their number gives.
fn jobs(schedule: impl Fn(usize) -> String) -> String {
    let job = |n| {
        format!(
            "[jobs.j{n}]\nquery = 'select id, name, price from products where id between {n}1 and {n}9 + 1'\n\
             key = 'j{n}:{{id}}'\nttl = '2d'\n{}\n",
            schedule(n)
        )
    };
    (0..JOBS).map(job).collect()
}

fn many_jobs(database: &Database) {
    let redis = Redis::start();
    let project = crate::project(database, &redis, "never");
    // All fire half a day from now, each cron job at a time of its own.
    let hour = (chrono::Timelike::hour(&Utc::now()) + 12) % 24;
    let zones = ["UTC", "Europe/Berlin", "Europe/London", "Africa/Cairo", "Europe/Helsinki"];
    project.jobs(&jobs(|n| match n % 2 {
        0 => format!("cron = '{} {} {hour} * * *'\ntimezone = '{}'", n / 60, n % 60, zones[n % 5]),
        _ => format!("every = '1d'\npeaks = [{{ cron = '0 {hour} * * *', lasts = '1h' }}]"),
    }));
    let [check] = crate::medians(|| [timed(|| project.run(&["check"]).expect(0)).0]);
    println!("`check` of {JOBS} jobs: {:.0} ms", check * 1e3);

    let daemon = project.daemon();
    let (first, ()) =
        timed(|| wait_for("the first runs", || daemon.so_far().stdout.lines().count() >= JOBS));
    std::thread::sleep(Duration::from_secs(10));
    let ((before, _), idle) = (usage(&daemon), Duration::from_secs(30));
    std::thread::sleep(idle);
    let (after, megabytes) = usage(&daemon);
    println!(
        "Their first runs: {first:.1} s. Idle afterwards: {:.2}% of a core, {megabytes:.1} MB",
        (after - before) / idle.as_secs_f64() * 100.0
    );
    with_a_full_history(&project);
    daemon.stop();

    lateness(&project, "every minute, spread", "every = '1m'");
    lateness(&project, "all at the same second", "cron = '* * * * *'");
}

fn ten_times_as_many(database: &Database) {
    let redis = Redis::start();
    let project = crate::project(database, &redis, "never");
    let tenants = Vec::from_iter((0..10 * JOBS).map(|number| format!("t{number}")));
    project.jobs(&format!(
        "[jobs.j]\nquery = \"select id, name, price from products where id <= 10 and :tenant <> ''\"\n\
         key = '{{tenant}}:{{id}}'\nttl = '2d'\nevery = '1d'\nfor_each.tenant = {tenants:?}"
    ));
    let (check, _) = timed(|| project.run(&["check"]).expect(0));
    let daemon = project.daemon();
    let (first, ()) = timed(|| {
        while redis.call::<usize>(&["DBSIZE"]) < 11 * tenants.len() {
            std::thread::sleep(Duration::from_millis(100));
        }
    });
    daemon.stop();
    println!(
        "{} jobs: `check` {:.0} ms, their first runs {first:.1} s",
        tenants.len(),
        check * 1e3
    );
}

/// What `status` and the dashboard's pages ask for, when every job has its 100 runs on record.
fn with_a_full_history(project: &Project) {
    let more = "with recursive earlier (by) as (select 1 union all select by + 1 from earlier where by < 99)
                insert into preheat_runs select job, epoch - by, report from preheat_runs, earlier";
    rusqlite::Connection::open(project.path("state/preheat.db"))
        .unwrap()
        .execute(more, [])
        .unwrap();
    let api = crate::support::api::Api::of(project);
    let ask = |paths: Vec<String>| {
        let fetch = |path: &String| {
            api.request(reqwest::Method::GET, path)
                .send()
                .unwrap()
                .error_for_status()
                .unwrap()
                .bytes()
        };
        timed(|| paths.iter().for_each(|path| _ = fetch(path).unwrap())).0 * 1e3
    };
    assert_eq!(api.get("/v1/jobs/j1/runs").as_array().unwrap().len(), 100);
    let [status, first, one] = crate::medians(|| {
        let lanes = (0..12).map(|job| format!("/v1/jobs/j{job}/schedule?for=7d"));
        [
            timed(|| project.run(&["status"]).expect(0)).0 * 1e3,
            ask(["/", "/v1/token", "/v1/jobs", "/v1/sources", "/v1/caches"]
                .map(str::to_owned)
                .into_iter()
                .chain(lanes)
                .collect()),
            ask(["", "/runs", "/schedule", "/expiries"]
                .map(|part| format!("/v1/jobs/j1{part}"))
                .into()),
        ]
    });
    println!(
        "With a full history: `status` {status:.0} ms, the dashboard's first page {first:.0} ms, a job's {one:.0} ms"
    );
}

/// How long after its time each job's second run starts.
fn lateness(project: &Project, what: &str, schedule: &str) {
    project.jobs(&jobs(|_| schedule.into()));
    let daemon = project.daemon();
    let time = |value: &Value| value.as_str().unwrap().parse::<DateTime<Utc>>().unwrap();
    let ahead = || {
        let (jobs, now) = (Api::of(project).get("/v1/jobs"), Utc::now());
        let next =
            |job: &Value| Some(time(Some(&job["next_run"]).filter(|next| next.is_string())?));
        let next: Vec<_> = jobs.as_array().unwrap().iter().map(next).collect();
        (next, now)
    };
    wait_for("the runs that were overdue", || {
        std::thread::sleep(Duration::from_millis(500));
        let (next, now) = ahead();
        next.iter().filter(|next| next.is_none_or(|next| next <= now)).count() < JOBS / 100
    });
    let (next, now) = ahead();
    let last = next.iter().flatten().max().unwrap();
    std::thread::sleep((*last - now).to_std().unwrap() + Duration::from_secs(15));
    let reports = daemon.stop().reports();
    let late = next.iter().enumerate().filter_map(|(n, due)| {
        let (job, due) = (format!("j{n}"), due.filter(|due| *due > now)?);
        let starts =
            reports.iter().filter(|report| report["job"] == job && report["status"] == "ok");
        let started =
            starts.map(|report| time(&report["started_at"])).find(|started| *started >= due);
        Some((started.expect("no run is lost") - due).num_milliseconds())
    });
    let mut late: Vec<_> = late.collect();
    late.sort_unstable();
    let (median, most) = (late[late.len() / 2], late[late.len() - 1]);
    println!(
        "{} runs, {what}, start late by {median} ms in the median and {most} ms at most",
        late.len()
    );
}

fn flush(database: &Database) {
    let redis = Redis::start();
    let project = crate::project(database, &redis, "never");
    project.jobs("[jobs.products]\nquery = 'select * from products limit 50000'\nkey = 'product:{id}'\nttl = '1h'");
    project.warm();
    let daemon = project.daemon();
    let slowest = (1..=3).map(|round| {
        redis.run(&["FLUSHALL"]);
        timed(|| wait_for("the refill", || daemon.so_far().reports().len() == round)).0
    });
    println!("50,000 keys are back after FLUSHALL in {:.2} s at most", slowest.fold(0.0, f64::max));
    assert_eq!(redis.job_keys(), 50_000);
}

/// Eight jobs share a source of four permits, and each row has the database's clock in it.
fn limits(database: &Database, rate: u64, rows: u64) {
    let redis = Redis::start();
    let project = Project::empty();
    let source = format!("url = '{}'\nmax_rows_per_second = {rate}", crate::url(database));
    project.connect(&source, &format!("url = '{}'", redis.url()));
    let job = |n| {
        format!(
            "[jobs.j{n}]\nquery = 'select id, extract(epoch from clock_timestamp()) as at from products limit {rows}'\n\
             key = '{n}:{{id}}'\nvalue = '{{at}}'\nttl = 'never'\n"
        )
    };
    project.jobs(&String::from_iter((0..8).map(job)));
    project.warm();
    let mut spans = [(f64::MAX, 0.0_f64); 8];
    let mut times = Vec::new();
    for (key, at) in redis.each::<f64>(&["GET"]) {
        let span = &mut spans[key[..1].parse::<usize>().unwrap()];
        *span = (span.0.min(at), span.1.max(at));
        times.push(at);
    }
    times.sort_by(f64::total_cmp);
    let at_once = spans
        .iter()
        .map(|(at, _)| spans.iter().filter(|(from, to)| (from..to).contains(&at)).count());
    println!(
        "With a limit of {rate} rows a second and 4 queries, the database makes {:.0} in at most {}",
        times.len() as f64 / (times[times.len() - 1] - times[0]),
        at_once.max().unwrap()
    );
}

/// The seconds of processor time that a process has used, and its resident megabytes. Linux only.
pub fn usage(process: &Running) -> (f64, f64) {
    let read = |name| std::fs::read_to_string(format!("/proc/{}/{name}", process.id())).unwrap();
    let ticks: f64 =
        read("stat").split(' ').skip(13).take(2).map(|field| field.parse::<f64>().unwrap()).sum();
    let status = read("status");
    let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
    let per_second: f64 = output(Command::new("getconf").arg("CLK_TCK")).parse().unwrap();
    (ticks / per_second, resident.unwrap().trim().parse::<f64>().unwrap() * 1024.0 / 1e6)
}
