//! Being asked to stop, or to reload.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::future::select_all;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::model::{Error, Result};
use crate::scheduler::Shutdown;

/// How long runs may go on after the first signal. systemd waits 90 s before it kills.
const DRAIN: Duration = Duration::from_secs(60);

/// Signals that no longer end the process by themselves.
#[derive(Default)]
pub struct Signals(Vec<Signal>);

impl Signals {
    /// SIGTERM and SIGINT. SIGHUP is left as it was inherited, so that `nohup` works.
    pub fn catch() -> Result<Self> {
        Self::catch_all(&[SignalKind::terminate(), SignalKind::interrupt()])
    }

    pub fn catch_hangup() -> Result<Self> {
        Self::catch_all(&[SignalKind::hangup()])
    }

    /// For a command that has to clean up when its terminal closes.
    pub fn catch_with_hangup() -> Result<Self> {
        Self::catch_all(&[SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()])
    }

    fn catch_all(kinds: &[SignalKind]) -> Result<Self> {
        let signals: std::io::Result<_> = kinds.iter().map(|kind| signal(*kind)).collect();
        signals.map(Self).map_err(|error| Error::permanent(error).within("cannot catch signals"))
    }

    pub async fn next(&mut self) {
        if self.0.is_empty() {
            return std::future::pending().await;
        }
        select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }

    /// Drains at the first signal, and cancels at the second or when the time is up.
    pub(super) async fn shut_down(
        &mut self,
        shutdown: &Shutdown,
        on_drain: impl FnOnce(),
    ) -> Infallible {
        self.next().await;
        on_drain();
        tracing::info!("finishing the runs under way; another signal cancels them");
        shutdown.drain.cancel();
        _ = tokio::time::timeout(DRAIN, self.next()).await;
        shutdown.cancel.cancel();
        std::future::pending().await
    }
}
