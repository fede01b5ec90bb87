//! Times preheat beside its peers. `scripts/bench` runs it, and docs/performance.md has its figures.

mod bloom;
mod changes;
mod daemon;
mod load;
mod purge;
mod resilience;
#[expect(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/it/support/mod.rs"]
mod support;

use support::database::{Database, Kind};
use support::project::Project;
use support::redis::Redis;

/// PostgreSQL moves updated rows to the end of a table, where they would share a few batches. The
/// second update moves them back into their gaps, so that every batch has some.
const CHANGE_ONE_PER_CENT: &str = "
    update products set stock = stock + 1 where id % 100 = 0; vacuum products;
    update products set stock = stock + 1 where id % 100 = 0; vacuum products; checkpoint";

const ROUNDS: usize = 3;

fn main() {
    let parts = ["load", "purge", "daemon", "bloom", "resilience", "changes"];
    let has = |word| std::env::args().any(|argument| argument == word);
    let wants = |part| has(part) || !parts.into_iter().any(has);
    let rows =
        std::env::args().find_map(|word| word.replace('_', "").parse().ok()).unwrap_or(1_000_000);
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
    if wants("purge") {
        purge::run(&database, rows);
    }
    if wants("daemon") {
        daemon::run(&database);
    }
    if wants("bloom") {
        bloom::run(&database, rows);
    }
    if wants("resilience") {
        resilience::run(&database, rows);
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

/// Of each figure, over some rounds.
fn medians<const N: usize>(round: impl FnMut() -> [f64; N]) -> [f64; N] {
    let mut rounds = Vec::from_iter(std::iter::repeat_with(round).take(ROUNDS));
    std::array::from_fn(|figure| {
        rounds.sort_by(|a, b| a[figure].total_cmp(&b[figure]));
        rounds[ROUNDS / 2][figure]
    })
}

/// Without TLS, for preheat and its peers alike.
fn url(database: &Database) -> String {
    database.url()
        + if database.kind == Kind::Postgres { "?sslmode=disable" } else { "?ssl-mode=disabled" }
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
