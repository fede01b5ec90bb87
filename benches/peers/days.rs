//! Three days of schedules in a few minutes, by a wall clock that jumps: what does the daemon keep?

use std::process::Command;

use serde_json::json;

use crate::support::api::Api;
use crate::support::database::Database;
use crate::support::process::output;
use crate::support::project::Running;
use crate::support::redis::Redis;
use crate::support::wait_for;

const DAYS: u64 = 3;
const STEP_MINUTES: u64 = 15;
/// Of each key type, one that runs at every step and one on the hour.
const TYPES: [&str; 6] = ["string", "hash", "array", "set", "list", "bloom"];

fn job(kind: &str, name: &str, schedule: &str) -> String {
    let key = match kind {
        "bloom" => format!("key = '{kind}_{name}'"),
        _ => format!("key = '{kind}_{name}:{{id}}'\nttl = '3h'\ntags = ['stock:{{stock}}']"),
    };
    format!(
        "[jobs.{kind}_{name}]\ntype = '{kind}'\nquery = 'select * from churn'\n{key}\n{schedule}\n"
    )
}

pub fn run(database: &Database) {
    database.sql("create table churn as select * from products where id <= 1000");
    let redis = Redis::start();
    let project = crate::project(database, &redis, "never");
    let often = format!("every = '{STEP_MINUTES}m'");
    let jobs =
        TYPES.map(|kind| job(kind, "often", &often) + &job(kind, "hourly", "cron = '0 * * * *'"));
    let peak = "every = '1h'\npeaks = [{ cron = '0 9 * * *', lasts = '2h' }]";
    project.jobs(&(jobs.concat() + &job("string", "peak", peak)));
    let set_clock = |minutes| {
        project.write("clock.new", format!("+{minutes}m"));
        std::fs::rename(project.path("clock.new"), project.path("clock")).unwrap();
    };
    set_clock(0);
    let library = output(Command::new("faketime").args(["-m", "now", "printenv", "LD_PRELOAD"]));
    let daemon = Running::start(
        project
            .command(&["run", "--json"])
            .env("LD_PRELOAD", library)
            .env("FAKETIME_TIMESTAMP_FILE", project.path("clock"))
            .envs([("FAKETIME_NO_CACHE", "1"), ("FAKETIME_DONT_FAKE_MONOTONIC", "1")]),
    );
    daemon.report("string_often", |_| true);
    let api = Api::of(&project);
    let is_idle =
        || api.get("/v1/jobs").as_array().unwrap().iter().all(|job| job["state"] == "idle");

    println!(
        "\n| After day | Runs | Memory | Open files | Connections to Redis | State database |"
    );
    println!("|---|---|---|---|---|---|");
    let steps_a_day = 24 * 60 / STEP_MINUTES;
    for step in 1..=DAYS * steps_a_day {
        // Ten rows go, ten come, and ten change.
        database.sql(&format!(
            "update churn set id = id + 1000 where id <= 10 * {step};
             update churn set stock = stock + 1 where id % 100 = {step} % 100"
        ));
        let last_run = || api.get("/v1/jobs/string_often")["last_run"]["started_at"].clone();
        let before = last_run();
        wait_for("the runs to end", is_idle);
        set_clock(step * STEP_MINUTES);
        wait_for("the next runs", || last_run() != before && is_idle());
        api.purge(json!({"keys": [format!("string_often:{}", 10 * step + 500)]}));
        api.purge(json!({"tags": [format!("stock:{}", step % 500)]}));
        std::thread::sleep(std::time::Duration::from_millis(400));
        if step % steps_a_day == 0 {
            let reports = daemon.so_far().reports();
            assert!(reports.iter().all(|report| report["status"] == "ok"));
            let state = rusqlite::Connection::open(project.path("state/preheat.db")).unwrap();
            let size =
                "select page_count * page_size / 1e6 from pragma_page_count, pragma_page_size";
            println!(
                "| {} | {} | {:.1} MB | {} | {} | {:.1} MB |",
                step / steps_a_day,
                reports.len(),
                crate::daemon::usage(&daemon).1,
                std::fs::read_dir(format!("/proc/{}/fd", daemon.id())).unwrap().count(),
                redis.nodes[0].info("connected_clients").parse::<u32>().unwrap() - 1,
                state.query_row(size, [], |row| row.get::<_, f64>(0)).unwrap(),
            );
        }
    }
}
