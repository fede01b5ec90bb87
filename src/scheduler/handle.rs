//! Asking things of the scheduler from outside its loop.

use std::collections::HashMap;

use tokio::sync::{mpsc, oneshot};

use super::slot::Asker;
use crate::model::{Counts, Error, Report, Result, Time};

pub(super) enum Command {
    Run(String, Asker),
    Cancel(String, oneshot::Sender<bool>),
    /// A job's record has changed.
    Look(oneshot::Sender<()>),
    Progress(oneshot::Sender<HashMap<String, Counts>>),
}

#[derive(Clone)]
pub struct Handle {
    pub(super) commands: mpsc::Sender<Command>,
    /// Since when the daemon has been up.
    pub since: Time,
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
            .send(Command::Run(job.to_owned(), Asker { force, reply }))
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
        self.ask(Command::Look).await
    }

    /// The counts so far of this daemon's runs.
    pub async fn progress(&self) -> Result<HashMap<String, Counts>> {
        self.ask(Command::Progress).await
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
