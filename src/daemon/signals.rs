//! Being asked to stop.

use std::convert::Infallible;
use std::time::Duration;

use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::model::{Error, Result};
use crate::scheduler::Shutdown;

/// How long runs may go on after the first signal. systemd waits 90 s before it kills.
const DRAIN: Duration = Duration::from_secs(60);

/// SIGTERM, SIGINT and SIGHUP, which from its making on no longer end the process by themselves.
pub struct Signals([Signal; 3]);

impl Signals {
    pub fn catch() -> Result<Self> {
        let catch = |kind| {
            signal(kind).map_err(|error| Error::permanent(error).within("cannot catch signals"))
        };
        Ok(Self([
            catch(SignalKind::terminate())?,
            catch(SignalKind::interrupt())?,
            catch(SignalKind::hangup())?,
        ]))
    }

    pub async fn next(&mut self) {
        let [terminate, interrupt, hangup] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
            _ = hangup.recv() => {}
        }
    }

    /// Drains at the first signal, and cancels at the second or when the time is up.
    pub(super) async fn shut_down(&mut self, shutdown: &Shutdown) -> Infallible {
        self.next().await;
        tracing::info!("finishing the runs under way; another signal cancels them");
        shutdown.drain.cancel();
        _ = tokio::time::timeout(DRAIN, self.next()).await;
        shutdown.cancel.cancel();
        std::future::pending().await
    }
}
