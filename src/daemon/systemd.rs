//! What the daemon tells systemd. Without `NOTIFY_SOCKET`, nothing is sent.

use std::time::Duration;

use parking_lot::Mutex;
use sd_notify::NotifyState;

use crate::scheduler::Census;

pub(super) struct Systemd {
    watchdog: Option<Duration>,
    /// The status text that it has.
    shown: Mutex<String>,
}

impl Systemd {
    pub fn new() -> Self {
        Self { watchdog: sd_notify::watchdog_enabled(), shown: Mutex::default() }
    }

    /// How often [`Self::pulse`] is to be called.
    pub fn period(&self) -> Duration {
        let usual = Duration::from_secs(1);
        self.watchdog.map_or(usual, |limit| (limit / 4).clamp(Duration::from_millis(10), usual))
    }

    /// Feeds the watchdog, and shows `status`.
    pub fn pulse(&self, status: &str) {
        let (status, mut shown) = (status.replace('\n', " "), self.shown.lock());
        let news = (*shown != status).then_some(NotifyState::Status(&status));
        tell(news.into_iter().chain(self.watchdog.map(|_| NotifyState::Watchdog)));
        *shown = status;
    }

    pub fn ready(&self) {
        tell([NotifyState::Ready]);
    }

    pub fn reloading(&self) {
        tell([NotifyState::Reloading].into_iter().chain(NotifyState::monotonic_usec_now()));
    }

    pub fn stopping(&self) {
        tell([NotifyState::Stopping]);
    }
}

/// The status text of a daemon at work.
pub(super) fn status(
    Census { jobs, running, failing, paused }: Census,
    is_current: bool,
) -> String {
    let mut text = format!("{jobs} {}", if jobs == 1 { "job" } else { "jobs" });
    for (count, state) in [(running, "running"), (failing, "failing"), (paused, "paused")] {
        text.extend((count > 0).then(|| format!(", {count} {state}")));
    }
    text + if is_current { "" } else { "; the last reload was refused" }
}

fn tell<'a>(states: impl IntoIterator<Item = NotifyState<'a>>) {
    let states = Vec::from_iter(states);
    if !states.is_empty()
        && let Err(error) = sd_notify::notify(&states)
    {
        tracing::debug!("cannot reach systemd: {error}");
    }
}
