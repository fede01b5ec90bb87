//! Whose cache it is, and whether it still has all that was written to it.
//!
//! Each primary holds the state database's id, a daemon's heartbeat, and a stamp. Each session
//! raises the stamp after its last write, and *then* records it in the state database. Redis saves
//! and replicates writes in order. So a primary whose stamp is below a job's has lost writes of
//! that job, whether it was flushed, restarted from a snapshot, or replaced by a replica or by
//! another server. That takes no `INFO`, and shows a loss that happened while nobody was looking.

use std::sync::Arc;
use std::time::Duration;

use redis::cmd;

use super::fault::Fault;
use super::node::Node;
use super::{Cache, Fence};
use crate::model::{Error, Result};

const CLAIM: &str = include_str!("claim.lua");
const STAMP: &str = include_str!("stamp.lua");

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
    const SILENCE: Duration = Duration::from_secs(3);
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

impl Cache {
    /// Marks the cache as that of the state database `id`. It gives up soon on a server that is
    /// away, so that whoever keeps calling notices its return at once.
    pub async fn claim_soon(&self, id: &str, heartbeat: Heartbeat) -> Result<Claimed> {
        self.claim_with(&super::BACKOFF[..1], id, heartbeat).await
    }

    /// Fails unless the cache is, or can be made, that of the state database `id`.
    pub async fn claim(&self, id: &str) -> Result<()> {
        match self.claim_with(&super::BACKOFF, id, Heartbeat::Keep).await? {
            Claimed::Ours(_) => Ok(()),
            Claimed::Taken(error) => Err(error),
        }
    }

    async fn claim_with(&self, backoff: &[Duration], id: &str, new: Heartbeat) -> Result<Claimed> {
        let new = &match new {
            Heartbeat::Beat => fastrand::u64(..).to_string(),
            Heartbeat::Keep => "keep".into(),
            Heartbeat::Stop => "stop".into(),
        };
        let claim = |node: Arc<Node>| async move {
            let ask = |stale: &str| {
                let mut claim = cmd("EVAL");
                claim.arg(CLAIM).arg(1).arg(self.stamp_key(&node)).arg(id).arg(stale).arg(new);
                node.ask_one::<(bool, String)>(claim)
            };
            let mut answer = ask("").await?;
            if let (false, beat) = &answer {
                tokio::time::sleep(Heartbeat::SILENCE).await;
                answer = ask(beat).await?;
            }
            Ok::<_, Fault>(answer.0.then(|| answer.1.parse().unwrap_or(0)))
        };
        let stamps = self.retrying_after(backoff, |topology| {
            super::all_of(topology.nodes().iter().cloned().map(claim).collect())
        });
        Ok(match stamps.await?.into_iter().min().flatten() {
            Some(lowest) => Claimed::Ours(lowest),
            None => Claimed::Taken(
                Error::passing(format!(
                    "cache `{}`: a daemon with another state database uses the namespace `{}` here",
                    self.name, self.namespace
                ))
                .help(
                    "give both the same `state`, or each its own `namespace`, or stop that daemon",
                ),
            ),
        })
    }

    /// Raises every primary's stamp to `new` or above. `floor` is the highest that is on record.
    pub async fn stamp(&self, id: &str, fence: &Fence, floor: i64, new: i64) -> Result<Stamped> {
        let stamps = self.everywhere(|node| async move {
            let mut stamp = cmd("EVAL");
            stamp.arg(STAMP).arg(2).arg(self.stamp_key(&node)).arg(node.local(&fence.key));
            stamp.arg(id).arg(&fence.epoch).arg(floor).arg(new);
            match node.ask_one::<Option<i64>>(stamp).await? {
                Some(stamp) => Ok(Some(stamp).filter(|_| fence.nodes.contains(&node.id))),
                None => Err(super::fence::fallen(&node).await),
            }
        });
        Ok(match stamps.await?.into_iter().min().flatten() {
            None => Stamped::Doubtful,
            Some(lowest) if lowest < floor => Stamped::Behind(lowest),
            Some(lowest) => Stamped::At(lowest),
        })
    }

    fn stamp_key(&self, node: &Node) -> String {
        node.local(&format!("{}:state", self.namespace))
    }
}
