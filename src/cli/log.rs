//! Where the log goes: to the journal under systemd, and otherwise to standard error.

use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use tracing_subscriber::EnvFilter;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

/// `PREHEAT_LOG` sets the level.
pub(super) fn start(json: bool) {
    let filter = EnvFilter::try_from_env("PREHEAT_LOG")
        .unwrap_or_else(|_| "error,pgwire_replication=off,preheat=info".into());
    let log = tracing_subscriber::registry().with(filter);
    let text = tracing_subscriber::fmt::layer()
        .with_target(false)
        .with_writer(std::io::stderr)
        .log_internal_errors(false);
    if json {
        log.with(text.json().flatten_event(true)).init();
    } else if is_journal().is_some()
        && let Ok(journal) = tracing_journald::layer()
    {
        log.with(journal.with_field_prefix(None)).init();
    } else {
        let choice = anstream::AutoStream::choice(&std::io::stderr());
        log.with(text.with_ansi(choice != anstream::ColorChoice::Never)).init();
    }
}

/// systemd names the stream that it gave. A child whose output is redirected inherits the name.
fn is_journal() -> Option<()> {
    let stderr = std::io::stderr().as_fd().try_clone_to_owned().ok()?;
    let stderr = std::fs::File::from(stderr).metadata().ok()?;
    let named = std::env::var("JOURNAL_STREAM").ok()?;
    (named == format!("{}:{}", stderr.dev(), stderr.ino())).then_some(())
}
