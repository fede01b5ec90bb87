//! How long an application's `GET` takes while the cache is being loaded.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::support::database::Database;
use crate::support::process::output;
use crate::support::redis::{Redis, Setup, programs, version};
use crate::support::shared;
use crate::{medians, timed};

const PAUSE: Duration = Duration::from_micros(500);

pub fn run(database: &Database) {
    let redis = Setup { program: programs().pop().unwrap(), ..Setup::node() }.start();
    println!("\n{}: a reader's p99 in milliseconds\n", version(&redis.setup.program));
    println!(
        "| TTL | Idle | The pipe | A cold load | A refresh | A cold load at 100,000 rows a second |\n|---|---|---|---|---|---|"
    );
    for ttl in ["never", "1h"] {
        let figures = medians(|| {
            redis.run(&["FLUSHALL"]);
            let idle = p99_during(&redis, || std::thread::sleep(Duration::from_secs(1)));
            let mut pipe = Command::new(shared("bench/pipe").unwrap());
            pipe.args([crate::url(database), redis.nodes[0].port.to_string()]);
            let pipe = p99_during(&redis, || output(pipe.args((ttl != "never").then_some("ttl"))));
            redis.run(&["FLUSHALL"]);
            let project = crate::project(database, &redis, ttl);
            let cold = p99_during(&redis, || project.warm());
            database.sql(crate::CHANGE_ONE_PER_CENT);
            let refresh = p99_during(&redis, || project.warm());
            redis.run(&["FLUSHALL"]);
            let source = format!("url = '{}'\nmax_rows_per_second = 100_000", crate::url(database));
            project.connect(&source, &format!("url = '{}'", redis.url()));
            [idle, pipe, cold, refresh, p99_during(&redis, || project.warm())]
        });
        println!("| {ttl} | {} |", figures.map(|millis| format!("{millis:.2}")).join(" | "));
    }
}

fn p99_during<T>(redis: &Redis, work: impl FnOnce() -> T) -> f64 {
    let (mut connection, done) = (redis.nodes[0].connect(), AtomicBool::new(false));
    let mut waits = std::thread::scope(|scope| {
        let reader = scope.spawn(|| {
            let mut waits = Vec::new();
            while !done.load(Ordering::Relaxed) {
                std::thread::sleep(PAUSE);
                waits.push(
                    timed(|| redis::cmd("GET").arg("product:1").exec(&mut connection).unwrap()).0,
                );
            }
            waits
        });
        work();
        done.store(true, Ordering::Relaxed);
        reader.join().unwrap()
    });
    waits.sort_by(f64::total_cmp);
    waits[waits.len() * 99 / 100] * 1e3
}
