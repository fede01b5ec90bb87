//! The one account of a run that logs, history and commands share.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Error, FilterReport, Found, Job, PageReport, Time};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Report {
    pub job: String,
    /// Where the job has several. Each has its own runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cache: Option<String>,
    pub status: Status,
    pub trigger: Trigger,
    #[serde(flatten)]
    pub counts: Counts,
    /// Of a bloom job whose read was complete.
    #[serde(flatten)]
    pub filter: Option<FilterReport>,
    /// Of a URL job.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pages: Option<PageReport>,
    /// The version of the job's keys: that of the last event about them.
    pub version: Option<i64>,
    #[schema(value_type = String, format = DateTime)]
    pub started_at: Time,
    pub duration_ms: u64,
    pub error: Option<String>,
    /// What to do about `error`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub help: Option<String>,
}

impl Report {
    pub fn running(job: &Job, trigger: Trigger, started_at: Time) -> Self {
        Self {
            job: job.family.clone(),
            cache: (job.copies > 1).then(|| job.cache.clone()),
            status: Status::Running,
            trigger,
            counts: Counts::default(),
            filter: None,
            pages: None,
            version: None,
            started_at,
            duration_ms: 0,
            error: None,
            help: None,
        }
    }

    /// The job, and the cache if it has several.
    pub fn subject(&self) -> String {
        self.cache
            .as_ref()
            .map_or_else(|| self.job.clone(), |cache| format!("{}@{cache}", self.job))
    }

    /// Ends the run other than `ok`.
    pub fn end_with(&mut self, status: Status, error: Error) {
        self.status = status;
        self.error = Some(error.message);
        self.help = error.help;
    }
}

/// `rows` and `skipped` count rows; the rest count keys, each once the cache has confirmed it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Counts {
    pub rows: u64,
    pub skipped: u64,
    pub created: u64,
    pub updated: u64,
    pub unchanged: u64,
    pub removed: u64,
    /// Keys whose removal waits.
    pub held: u64,
    /// Keys that were purged after the run had begun, and so were left to a later read.
    pub purged: u64,
}

impl Counts {
    /// Counts a key by what was there before the run.
    pub fn note(&mut self, found: &Found) {
        match found {
            Found::Nothing => self.created += 1,
            Found::Same => self.unchanged += 1,
            Found::Other(_) | Found::OtherType => self.updated += 1,
        }
    }

    /// The keys that the source called for and that have been dealt with.
    pub fn keys(&self) -> u64 {
        self.created + self.updated + self.unchanged + self.purged
    }

    pub fn changed(&self) -> u64 {
        self.created + self.updated + self.removed
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    Running,
    Ok,
    /// All was written, but a mass removal waits.
    Held,
    Failed,
    Cancelled,
    /// The process died, or lost its lease.
    Interrupted,
}

impl Status {
    /// Whether the run wrote all that its rows called for.
    pub fn is_complete(self) -> bool {
        matches!(self, Self::Ok | Self::Held)
    }
}

/// Why a run began.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Trigger {
    /// The daemon found the job new, edited, unfinished or overdue when it started.
    Startup,
    /// It found that when it read its configuration again.
    Reload,
    Schedule,
    Peak,
    /// The cache had lost some or all of the job's keys.
    CacheLost,
    /// The last run failed for a reason that may have passed.
    Retry,
    /// A held removal has waited long enough.
    Hold,
    /// A purge took more of the job than is worth reading key by key.
    Purge,
    /// Rows changed, in a way that no narrowed read can follow.
    Change,
    /// `preheat warm`, or a request to the daemon.
    Manual,
    /// `preheat plan`.
    Plan,
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for Trigger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
