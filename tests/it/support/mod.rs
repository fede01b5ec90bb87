//! Real servers on loopback, and the real binary. The benchmark uses these too.

pub mod api;
pub mod database;
pub mod forward;
pub mod memcached;
pub mod process;
pub mod project;
pub mod proxy;
pub mod redis;
pub mod scene;
pub mod sentinel;
pub mod site;
pub mod tls;

use std::path::PathBuf;
use std::time::{Duration, Instant};

/// Waits until `condition` holds. The limit is there to end a broken test, not to time anything.
#[track_caller]
pub fn wait_for(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(90);
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A file of the data kept beside the checkout. Without that, a test skips, except in CI.
pub fn shared(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../shared").join(name);
    if !path.exists() {
        assert!(std::env::var_os("CI").is_none(), "{} is missing", path.display());
        // Unlike `eprintln!`, this shows although the test passes.
        let note = format!("skipped: there is no {}\n", path.display());
        std::io::Write::write_all(&mut std::io::stderr(), note.as_bytes()).unwrap();
        return None;
    }
    Some(path)
}
