//! What is said to and by every kind of cache.

use std::collections::HashMap;
use std::time::Duration;

use crate::model::{Entry, Error, Ttl};

/// Tells a primary as it is connected now from the same address after a reconnect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId(u64);

impl NodeId {
    pub(super) fn new() -> Self {
        Self(fastrand::u64(..))
    }
}

/// One lease's right to write a job's keys.
#[derive(Clone, Default)]
pub struct Fence {
    pub(super) key: String,
    pub(super) epoch: String,
    /// The connections that it was raised over.
    pub(super) nodes: Vec<NodeId>,
}

/// The purge fence's epoch on each primary, as read over the present connections. After a
/// reconnect the server may be another, with an older fence, so they count no longer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Epochs(pub(super) HashMap<NodeId, String>);

impl Epochs {
    /// Whether one of the `earlier` epochs still stands on a primary that was reconnected since.
    pub fn outlasts_a_connection_of(&self, earlier: &Self) -> bool {
        self.0.iter().any(|(node, epoch)| {
            !earlier.0.contains_key(node) && earlier.0.values().any(|old| old == epoch)
        })
    }
}

/// All that a batch has to show.
#[derive(Clone)]
pub struct Pass {
    pub fence: Fence,
    pub epochs: Epochs,
    /// The writer has left out what every purge up to this version covers.
    pub version: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[must_use]
pub enum Passage {
    Done,
    /// Some of the batch was refused. Read the epochs and the log again, and repeat it.
    Behind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Urgency {
    Usual,
    /// A server that is full or away is not waited for.
    ReadersWait,
}

/// An entry to write, and for how long. [`Redis::prepare`] makes it.
pub struct Write<'a> {
    pub entry: Entry<'a>,
    pub(super) ttl: Ttl,
    /// The key that holds its value already, if that is a large collection.
    pub(super) staged: Option<String>,
}

/// A key, and the version of the purge that takes it.
pub type Doomed<'a> = (i64, &'a [u8]);

/// Whether keys are deleted, or only counted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stroke {
    Delete,
    Count,
}

/// What becomes of the heartbeat.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Heartbeat {
    Beat,
    Keep,
    Stop,
}

impl Heartbeat {
    pub const PERIOD: Duration = Duration::from_secs(1);
    /// One that stands still this long is that of a daemon that has died.
    pub(super) const SILENCE: Duration = Duration::from_secs(3);
}

pub enum Claimed {
    /// With the lowest stamp of any primary.
    Ours(i64),
    /// Another installation's daemon is at work there.
    Taken(Error),
}

pub enum Stamped {
    At(i64),
    /// A primary has this stamp, which is below the floor. Note that loss, and try again.
    Behind(i64),
    /// A primary was reconnected during the session, and may lack some of its writes.
    Doubtful,
}

impl Claimed {
    pub(super) fn taken(cache: &str, namespace: &str) -> Self {
        let message = format!(
            "cache `{cache}`: a daemon with another state database uses the namespace `{namespace}` here"
        );
        let help = "give both the same `state`, or each its own `namespace`, or stop that daemon";
        Self::Taken(Error::passing(message).help(help))
    }
}

impl Stamped {
    /// From each server's new stamp. One that was reconnected has none.
    pub(super) fn of(stamps: Vec<Option<i64>>, floor: i64) -> Self {
        match stamps.into_iter().min().flatten() {
            None => Self::Doubtful,
            Some(lowest) if lowest < floor => Self::Behind(lowest),
            Some(lowest) => Self::At(lowest),
        }
    }
}

pub(super) fn random_epoch() -> String {
    format!("{:032x}", fastrand::u128(..))
}
