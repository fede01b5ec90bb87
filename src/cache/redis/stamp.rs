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

use super::Redis;
use super::fault::Fault;
use super::node::Node;
use crate::cache::{Claimed, Fence, Heartbeat, Stamped};
use crate::model::Result;

const CLAIM: &str = include_str!("claim.lua");
const STAMP: &str = include_str!("stamp.lua");

impl Redis {
    pub async fn claim(&self, backoff: &[Duration], id: &str, new: Heartbeat) -> Result<Claimed> {
        let new = &match new {
            Heartbeat::Beat => fastrand::u64(..).to_string(),
            Heartbeat::Keep => "keep".into(),
            Heartbeat::Stop => "stop".into(),
        };
        let claim = |node: Arc<Node>| async move {
            let ask = |stale: &str| {
                let mut claim = cmd("EVAL");
                claim
                    .arg(CLAIM)
                    .arg(1)
                    .arg(node.stamp_key(&self.namespace))
                    .arg(id)
                    .arg(stale)
                    .arg(new);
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
        let lowest = stamps.await?.into_iter().min().flatten();
        Ok(lowest.map_or_else(|| Claimed::taken(&self.name, &self.namespace), Claimed::Ours))
    }

    /// Raises every primary's stamp to `new` or above. `floor` is the highest that is on record.
    pub async fn stamp(&self, id: &str, fence: &Fence, floor: i64, new: i64) -> Result<Stamped> {
        let stamps = self.everywhere(|node| async move {
            let mut stamp = cmd("EVAL");
            stamp
                .arg(STAMP)
                .arg(2)
                .arg(node.stamp_key(&self.namespace))
                .arg(node.local(&fence.key));
            stamp.arg(id).arg(&fence.epoch).arg(floor).arg(new);
            match node.ask_one::<Option<i64>>(stamp).await? {
                Some(stamp) => Ok(Some(stamp).filter(|_| fence.nodes.contains(&node.id))),
                None => Err(super::fence::fallen(&node).await),
            }
        });
        Ok(Stamped::of(stamps.await?, floor))
    }
}
