//! Asking things of the scheduler from outside its loop.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};

use super::Outlook;
use super::slot::Asker;
use crate::engine::Engine;
use crate::model::{Counts, Error, Report, Result};

pub(super) enum Command {
    Run(String, Asker),
    Cancel(String, oneshot::Sender<bool>),
    /// A job's record or a source's pause has changed.
    Look(oneshot::Sender<Result<()>>),
    Reload(Arc<Engine>, oneshot::Sender<Result<()>>),
    Inspect(Option<String>, oneshot::Sender<HashMap<String, Insight>>),
}

/// What only the scheduler knows of a job.
pub struct Insight {
    pub outlook: Outlook,
    /// So far, of this daemon's run.
    pub counts: Option<Counts>,
}

#[derive(Clone)]
pub struct Handle {
    pub(super) commands: mpsc::Sender<Command>,
}

impl Handle {
    /// Has `job` run as soon as it can, paused or not. The report is of a run that begins after
    /// this call, and the run happens whether or not anyone waits for it.
    pub async fn run(
        &self,
        job: &str,
        force: bool,
    ) -> Result<impl Future<Output = Result<Report>> + use<>> {
        let (reply, report) = oneshot::channel();
        self.commands
            .send(Command::Run(job.to_owned(), Asker { at: chrono::Utc::now(), force, reply }))
            .await
            .map_err(|_| stopping())?;
        Ok(async { report.await.map_err(|_| stopping())? })
    }

    /// Cancels this daemon's run of `job`, and any that was asked for. Returns whether there was one.
    pub async fn cancel(&self, job: &str) -> Result<bool> {
        self.ask(|reply| Command::Cancel(job.to_owned(), reply)).await
    }

    /// Returns when the scheduler has seen the jobs' records as they are now.
    pub async fn look(&self) -> Result<()> {
        self.ask(Command::Look).await?
    }

    /// Has it go by the catalog of `engine`. If this fails, it keeps the one that it has.
    pub async fn reload(&self, engine: Arc<Engine>) -> Result<()> {
        self.ask(|reply| Command::Reload(engine, reply)).await?
    }

    /// For every job, or for `only` one.
    pub async fn inspect(&self, only: Option<&str>) -> Result<HashMap<String, Insight>> {
        self.ask(|reply| Command::Inspect(only.map(str::to_owned), reply)).await
    }

    async fn ask<T>(&self, command: impl FnOnce(oneshot::Sender<T>) -> Command) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        self.commands.send(command(reply)).await.map_err(|_| stopping())?;
        answer.await.map_err(|_| stopping())
    }
}

fn stopping() -> Error {
    Error::passing("the daemon is shutting down")
}
