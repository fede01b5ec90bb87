//! The scheduler's alarm clock.
//!
//! Timers stand still while a machine is suspended and ignore a clock that is set. This rings by
//! the wall clock, each second. It only wakes the scheduler, and decides nothing.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio_cron_scheduler::{Job, JobScheduler, JobSchedulerError};

use crate::model::{Error, Result};

/// The library can lose a repeating job, as when the clock is set back.
const LONGEST_SILENCE: Duration = Duration::from_secs(3);

pub(super) struct Alarm {
    bell: Arc<Notify>,
    deadline: tokio::time::Instant,
    _clock: JobScheduler,
}

impl Alarm {
    pub async fn start() -> Result<Self> {
        let bell = Arc::new(Notify::new());
        let ring = bell.clone();
        let starting = async {
            let clock = JobScheduler::new().await?;
            clock.add(Job::new("* * * * * *", move |_, _| ring.notify_one())?).await?;
            clock.start().await?;
            Ok::<_, JobSchedulerError>(clock)
        };
        let clock = starting
            .await
            .map_err(|error| Error::permanent(error).within("cannot start the clock"))?;
        Ok(Self { bell, deadline: tokio::time::Instant::now() + LONGEST_SILENCE, _clock: clock })
    }

    pub async fn rung(&mut self) {
        _ = tokio::time::timeout_at(self.deadline, self.bell.notified()).await;
        self.deadline = tokio::time::Instant::now() + LONGEST_SILENCE;
    }
}
