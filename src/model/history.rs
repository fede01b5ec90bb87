//! What one run of a job leaves for the next, and for the scheduler.

use serde::{Deserialize, Serialize};

use super::{Hold, Job, Status, Template, Time};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    pub last: Option<LastRun>,
    /// How many runs in a row have ended for a passing reason.
    pub failures: u32,
    pub settled: Option<Settled>,
    pub hold: Option<Hold>,
    /// Purged keys were left unread, so a full run is due.
    pub incomplete: bool,
    /// Where its keys are, and their template: all that is known of a job that is no longer defined.
    pub place: Option<Place>,
}

impl History {
    /// Whether the ledger, and all else here, is about the server that `job` now writes to.
    pub fn is_about(&self, job: &Job) -> bool {
        self.place.as_ref().is_some_and(|place| place.address == job.cache_address)
    }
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
    pub key: Template,
    /// How many keys the job had.
    pub keys: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub cache: String,
    /// The server behind that name. The ledger is about this one, and no other.
    pub address: String,
    pub key: Template,
}
