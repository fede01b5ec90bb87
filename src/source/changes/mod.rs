//! A database's log of changes, as the keys that they touch. No value is ever taken from it.
//!
//! A task decodes the log into a basket, which is bounded however far its taker is behind. A
//! database logs a transaction before it shows it, so a haul is handed out only when it shows.

mod basket;
mod mysql;
mod postgres;
mod survey;
mod tap;

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

pub use basket::Haul;
pub use postgres::{Slot, Usage};
pub use survey::{Finding, Gravity, Survey};

use super::Source;
use crate::config::Endpoint;
use crate::model::{Error, Job, Result};
use basket::{Basket, Commit};

/// For any question about the catalog or the log.
const PATIENCE: Duration = Duration::from_secs(15);

/// A place in a log, between two transactions.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// Tells this log from any other that the source's URL may lead to.
    origin: String,
    /// Empty where offsets run through all files.
    file: String,
    /// When the file was begun, or 0. After a reset, another has its name.
    begun: u32,
    offset: u64,
}

impl Position {
    /// For comparing two in one log. The number in a file's name can outgrow its digits.
    fn order(&self) -> (usize, &str, u64) {
        (self.file.len(), &self.file, self.offset)
    }
}

/// Why a log is no longer read.
enum Break {
    /// What came after the last haul cannot be had.
    Lost(Error),
    Failed(Error),
}

/// What following needs of a database.
enum Log {
    Postgres(postgres::Wal),
    Mysql(mysql::Binlog),
}

/// Where the reading of a log has begun.
struct Start {
    position: Position,
    /// What has to show before a full read has all that came before `position`.
    after: Option<Commit>,
    reader: AbortOnDropHandle<Break>,
}

impl Log {
    async fn survey(&mut self, jobs: &[Arc<Job>]) -> Result<Survey> {
        match self {
            Self::Postgres(wal) => patiently(wal.survey(jobs)).await,
            Self::Mysql(binlog) => patiently(binlog.survey(jobs)).await,
        }
    }

    /// Fails unless the user may read the log.
    async fn probe(&mut self) -> Result<()> {
        match self {
            Self::Postgres(wal) => patiently(wal.probe()).await,
            Self::Mysql(binlog) => patiently(binlog.probe()).await,
        }
    }

    /// Reads the tables of the last survey: from `stored` if it can, and otherwise from now.
    async fn start(&mut self, stored: &Position, id: &str, basket: Arc<Basket>) -> Result<Start> {
        match self {
            Self::Postgres(wal) => wal.start(stored, id, basket).await,
            Self::Mysql(binlog) => patiently(binlog.start(stored, id, basket)).await,
        }
    }

    /// Returns when a query that begins now sees `commits`.
    async fn show(&mut self, commits: &[Commit]) -> Result<()> {
        let mut wait = Duration::from_millis(1);
        while !commits.is_empty()
            && !match self {
                Self::Postgres(wal) => patiently(wal.shows(commits)).await?,
                Self::Mysql(binlog) => patiently(binlog.shows(commits)).await?,
            }
        {
            sleep(wait).await;
            wait = (2 * wait).min(Duration::from_millis(200));
        }
        Ok(())
    }

    async fn close(self) {
        match self {
            Self::Postgres(wal) => wal.close().await,
            Self::Mysql(binlog) => binlog.close().await,
        }
    }
}

/// The changes to the tables that some jobs follow.
pub struct Stream {
    /// As it was when the stream was opened.
    pub survey: Survey,
    /// If that is not the position that was stored, changes have been missed.
    pub start: Position,
    log: Log,
    jobs: Vec<Arc<Job>>,
    basket: Arc<Basket>,
    reader: AbortOnDropHandle<Break>,
    is_lost: bool,
}

impl Source {
    /// What keeps `jobs` from following their tables, or slows them. It changes nothing.
    pub async fn examine(&self, namespace: &str, jobs: &[Arc<Job>]) -> Result<Vec<Finding>> {
        let mut log = self.log(namespace).await?;
        let mut findings = log.survey(jobs).await?.findings;
        findings.extend(log.probe().await.err().map(Finding::of_server));
        log.close().await;
        Ok(findings)
    }

    /// `id` tells this installation from others.
    pub async fn follow(
        &self,
        namespace: &str,
        id: &str,
        jobs: &[Arc<Job>],
        stored: &Position,
    ) -> Result<Stream> {
        let mut log = self.log(namespace).await?;
        let basket = Basket::new(jobs.len());
        let starting = async {
            let survey = log.survey(jobs).await?;
            survey.obstacle().map_or(Ok(()), Err)?;
            let start = log.start(stored, id, basket.clone()).await?;
            log.show(start.after.as_slice()).await.map(|()| (survey, start))
        };
        match starting.await {
            Ok((survey, Start { position: start, reader, .. })) => Ok(Stream {
                survey,
                start,
                log,
                jobs: jobs.to_vec(),
                basket,
                reader,
                is_lost: false,
            }),
            Err(error) => {
                log.close().await;
                Err(error)
            }
        }
    }

    /// Its replication slot, whether that exists or not, if it is a database that has any.
    pub fn slot(&self, namespace: &str) -> Option<Slot> {
        let Endpoint::Postgres(server) = self.writable() else { return None };
        Some(Slot::new(server, namespace, &self.name))
    }

    /// That of the database whose log is followed, without any secret.
    pub fn address(&self) -> String {
        self.writable().identity()
    }

    async fn log(&self, namespace: &str) -> Result<Log> {
        match (self.slot(namespace), self.writable()) {
            (Some(slot), _) => Ok(Log::Postgres(postgres::Wal::new(slot, namespace))),
            (_, Endpoint::Mysql(server)) => {
                mysql::Binlog::connect(server, &self.name).await.map(Log::Mysql)
            }
            _ => Err(Error::permanent("it has no log of changes")),
        }
    }

    fn writable(&self) -> &Endpoint {
        self.config.primary.as_ref().unwrap_or(&self.config.endpoint)
    }
}

impl Stream {
    /// Returns when there are keys to take. After an error the stream is of no more use.
    pub async fn news(&mut self) -> Result<()> {
        let ended = tokio::select! {
            biased;
            ended = &mut self.reader => ended,
            () = self.basket.news() => return Ok(()),
        };
        // What made the decoder crash would do so again.
        match ended.unwrap_or_else(|crash| Break::Lost(Error::passing(crash))) {
            Break::Failed(error) => Err(error),
            Break::Lost(error) => {
                self.is_lost = true;
                Err(error)
            }
        }
    }

    /// Whether it has ended in a way that no stream can go on from.
    pub fn is_lost(&self) -> bool {
        self.is_lost
    }

    /// All that has been committed since the last haul, if anything. Any later read sees it.
    pub async fn take(&mut self) -> Result<Option<Haul>> {
        let Some((haul, commits)) = self.basket.take() else { return Ok(None) };
        self.log.show(&commits).await.map(|()| Some(haul))
    }

    /// Lets the database forget what came before `position`.
    pub fn confirm(&self, position: &Position) {
        if let Log::Postgres(wal) = &self.log {
            wal.confirm(position);
        }
    }

    /// Whether the log has shown a sign that the tables are no longer as surveyed.
    pub fn has_doubts(&self) -> bool {
        self.basket.take_doubt()
    }

    /// Whether the tables and the server's settings are still as surveyed, and the log still has
    /// the `position` of the last haul.
    pub async fn is_current(&mut self, position: &Position) -> Result<bool> {
        if let Log::Mysql(binlog) = &mut self.log {
            self.is_lost = !patiently(binlog.reaches(position)).await?;
        }
        Ok(!self.is_lost && self.log.survey(&self.jobs).await? == self.survey)
    }

    pub async fn close(self) {
        drop(self.reader);
        self.log.close().await;
    }
}

async fn patiently<T>(question: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(PATIENCE, question).await.map_err(|_| Error::passing("no answer within 15s"))?
}
