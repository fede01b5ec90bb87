//! What one run of a job leaves for the next, and for the scheduler.

use serde::{Deserialize, Serialize};

use super::{Hold, Status, Time};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    pub last: Option<LastRun>,
    /// How many runs in a row have ended for a passing reason.
    pub failures: u32,
    pub settled: Option<Settled>,
    pub hold: Option<Hold>,
    /// The version of the last run that changed a key.
    pub version: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastRun {
    pub started: Time,
    pub ended: Time,
    pub status: Status,
    /// Of the job as it was defined then.
    pub fingerprint: u64,
}

/// How the last run that ended `ok` left things.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settled {
    /// The key template. Under another, the job meets keys that it has never met.
    pub key: String,
    /// How many keys the job had.
    pub keys: u64,
}
