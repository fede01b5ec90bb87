//! Times preheat beside its peers. `scripts/bench` runs it, and docs/performance.md has its figures.

mod bloom;
mod changes;
mod daemon;
mod days;
mod features;
mod limits;
mod load;
mod purge;
mod readers;
mod resilience;
mod shapes;
#[expect(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/it/support/mod.rs"]
mod support;
mod web;

use std::process::Command;

use support::database::{Database, Kind};
use support::project::Project;
use support::redis::Redis;

/// PostgreSQL moves updated rows to the end of a table, where they would share a few batches. The
/// second update moves them back into their gaps, so that every batch has some.
const CHANGE_ONE_PER_CENT: &str = "
    update products set stock = stock + 1 where id % 100 = 0; vacuum products;
    update products set stock = stock + 1 where id % 100 = 0; vacuum products; checkpoint";

const ROUNDS: usize = 3;

/// Runs its arguments, and prints after their output their seconds and peak memory in KiB.
const METER: &str = "
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(time.perf_counter() - began, peak // 1024 if sys.platform == 'darwin' else peak)";

fn main() {
    let parts = [
        "load",
        "shapes",
        "features",
        "limits",
        "readers",
        "purge",
        "daemon",
        "days",
        "bloom",
        "resilience",
        "web",
        "changes",
    ];
    let words = Vec::from_iter(std::env::args().skip(1).filter(|word| word != "--bench"));
    let has = |part| words.iter().any(|word| word == part);
    let wants = |part| has(part) || !parts.into_iter().any(has);
    let rows =
        words.iter().find_map(|word| word.replace('_', "").parse().ok()).unwrap_or(1_000_000);
    let table =
        support::shared("bench/products.sql").expect("the benchmark needs its table and peers");
    let database = Database::new(Kind::Postgres);
    let (name, table) = (&database.name, table.display());
    database.sql(&format!(
        "alter database {name} set timezone = 'UTC'; alter database {name} set datestyle = 'ISO';
         \\set rows {rows}
         \\i {table}"
    ));
    if wants("load") {
        load::run(&database, rows);
    }
    if wants("shapes") {
        let only = words.iter().filter_map(|word| Some(word.strip_prefix("--only=")?.to_owned()));
        shapes::run(&database, rows, &Vec::from_iter(only));
    }
    if wants("features") {
        features::run(&database, rows);
    }
    if wants("limits") {
        limits::run();
    }
    if wants("readers") {
        readers::run(&database);
    }
    if wants("purge") {
        purge::run(&database, rows);
    }
    if wants("daemon") {
        daemon::run(&database);
    }
    if wants("days") {
        days::run(&database);
    }
    if wants("bloom") {
        bloom::run(&database, rows);
    }
    if wants("resilience") {
        resilience::run(&database, rows);
    }
    if wants("web") {
        web::run(&database, rows);
    }
    if wants("changes") {
        changes::run(database, rows);
    }
}

/// How many seconds `work` takes, and its outcome.
fn timed<T>(work: impl FnOnce() -> T) -> (f64, T) {
    let began = std::time::Instant::now();
    let outcome = work();
    (began.elapsed().as_secs_f64(), outcome)
}

/// The seconds and the peak memory in MB of `command`, and what it prints.
fn metered(command: &Command) -> (f64, f64, String) {
    let mut meter = Command::new("python3");
    meter.args(["-c", METER]).arg(command.get_program()).args(command.get_args());
    let printed = support::process::output(meter.current_dir(command.get_current_dir().unwrap()));
    let (printed, last) = printed.rsplit_once('\n').unwrap_or(("", &printed));
    let (seconds, peak_kib) = last.split_once(' ').unwrap();
    (seconds.parse().unwrap(), peak_kib.parse::<f64>().unwrap() * 1024.0 / 1e6, printed.to_owned())
}

/// Of each figure, over some rounds.
fn medians<const N: usize>(round: impl FnMut() -> [f64; N]) -> [f64; N] {
    medians_of(ROUNDS, round)
}

fn medians_of<const N: usize>(rounds: usize, round: impl FnMut() -> [f64; N]) -> [f64; N] {
    let mut rounds = Vec::from_iter(std::iter::repeat_with(round).take(rounds));
    std::array::from_fn(|figure| {
        rounds.sort_by(|a, b| a[figure].total_cmp(&b[figure]));
        rounds[rounds.len() / 2][figure]
    })
}

/// Without TLS, for preheat and its peers alike.
fn url(database: &Database) -> String {
    database.url()
        + match database.kind {
            Kind::Postgres => "?sslmode=disable",
            Kind::Mysql => "?ssl-mode=disabled",
            Kind::Sqlite => "",
        }
}

/// The whole table as one job, with default settings.
fn project(database: &Database, redis: &Redis, ttl: &str) -> Project {
    let project = Project::empty();
    project.connect(&format!("url = '{}'", url(database)), &format!("url = '{}'", redis.url()));
    project.jobs(&format!(
        "[jobs.products]\nquery = 'select * from products'\nkey = 'product:{{id}}'\nttl = '{ttl}'"
    ));
    project
}
