//! preheat keeps a cache warm from a database.
//!
//! It is a reconciler. A job says what the cache should hold; a run reads the source, compares
//! with what the cache does hold, and writes the difference.
//!
//! ```text
//! trigger ─▶ scheduler ─▶ read rows ─▶ render entries ─▶ compare ─▶ commit ─▶ prune ─▶ announce
//! ```
//!
//! # The map
//!
//! Each module imports only from those below it.
//!
//! | Module | Its job |
//! |---|---|
//! | [`cli`] | Arguments in, exit status out; one file a command |
//! | [`daemon`] | Wiring, signals, reloads and systemd |
//! | [`api`] | Routes, tokens, metrics and the dashboard |
//! | [`scheduler`] | When jobs run |
//! | [`engine`] | What runs and purges do, and the relay of events |
//! | [`source`], [`cache`], [`state`], [`http`] | The outside world |
//! | [`config`] | From TOML to a validated catalog |
//! | [`model`] | Types and decisions, with no I/O |
//!
//! # The words
//!
//! | Word | Meaning |
//! |---|---|
//! | job | A query, the keys to make from its rows, and when to |
//! | run | One pass of a job, which ends in a report |
//! | source | A database, an API or a sitemap's host that jobs read |
//! | proxy | What keeps a URL job's pages: Varnish, nginx or a CDN |
//! | cache | A Redis node, primary or Cluster, or some Memcached servers, that jobs write |
//! | copy | A job in one of its caches, which has a lease, a ledger and runs of its own |
//! | entry | A key, and the value that it should have |
//! | ledger | The keys that a job may have in its cache, and so the only ones that it removes |
//! | lease | The right to write a job's keys, which one process has at a time |
//! | session | All that a process does for a job under one lease |
//! | fence | What makes a cache refuse a write that a later lease or a purge has overtaken |
//! | purge | An order that some keys' values be gone, logged before it is applied |
//! | event | What applications must drop from their own copies, with a version |
//! | peak | A time of traffic, which a job's keys are to be ready for and to outlive |
//! | lead | How long before a peak its job runs |
//! | stamp | What a session leaves in a cache, and by whose absence a loss shows |
//! | filter | A Bloom filter: one key that denies ids without a row |
//! | load | A narrowed read for readers who have missed keys |
//! | change | A changed row, as the keys that it touches, from a database's log or a cursor |
//! | errand | A load or a change, in the purge log |
//! | twin | A key's backup, or the marker that it has no row |
//! | hold | A mass removal that waits for a later run to agree |
//!
//! The library exists for the binary and its tests. The stable interface is the command line.

// The futures of a purge nest deeper than the compiler follows by default.
#![recursion_limit = "256"]

pub mod api;
pub mod cache;
pub mod cli;
pub mod config;
pub mod daemon;
pub mod engine;
pub mod http;
pub mod model;
pub mod scheduler;
pub mod source;
pub mod state;

/// Property tests try the same cases on every machine, unless `PROPTEST_RNG_SEED` says otherwise.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    let mut config = Config { failure_persistence: None, ..Config::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}
