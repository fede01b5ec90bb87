//! The integration tests, linked as one binary. Each runs the real `preheat` against real servers.

mod api;
mod bloom;
mod caches;
mod check;
mod chinook;
mod churn;
mod commands;
mod copies;
mod cursors;
mod daemon;
mod dashboard;
mod events;
mod failover;
mod faults;
mod fleet;
mod following;
mod healing;
mod init;
mod json;
mod logs;
mod lookups;
mod memcached;
mod packaging;
mod pages;
mod promises;
mod protection;
mod proxies;
mod purges;
mod race;
mod recipes;
mod reload;
mod schedules;
mod sources;
mod state;
mod storm;
mod support;
mod values;

/// The job that most tests use, for `Database::with_items`. Settings can follow it.
const ITEMS: &str = "[jobs.items]\nquery = 'select id, name from items'\nkey = 'item:{id}'\n";

/// The item job with keys that never expire.
fn items() -> String {
    format!("{ITEMS}ttl = 'never'\n")
}

/// The value of `item:{id}` as `Database::with_items` made it.
fn item(id: usize) -> Option<String> {
    Some(format!(r#"{{"id":{id},"name":"item {id}"}}"#))
}
