//! Replacing a large collection: build it aside in pieces, then swap it in.
//!
//! Building needs no fence, so a swap that is refused can be repeated without building again.

use redis::{Cmd, Value, cmd, pipe};

use super::commit::{add, expire};
use super::fault::Fault;
use super::fence::evicted;
use super::node::Node;
use super::pieces::{is_large, length_command, pieces};
use super::{Redis, slot};
use crate::cache::{Pass, Passage, Write};
use crate::model::{Entry, RedisType, Result, Ttl};

const SWAP: &str = concat!(include_str!("fence.lua"), include_str!("swap.lua"));
/// How long a staged key outlives the process that was building it.
pub(super) const ABANDONED: Ttl = Ttl::Millis(60_000);

impl Redis {
    /// Makes `entry` ready to be committed.
    pub async fn prepare<'a>(
        &self,
        kind: RedisType,
        entry: Entry<'a>,
        ttl: Ttl,
    ) -> Result<Write<'a>> {
        let staged = if is_large(kind, entry) {
            Some(Box::pin(self.stage(kind, entry)).await?)
        } else {
            None
        };
        Ok(Write { entry, ttl, staged })
    }

    /// A new key in the slot of `key`. Each attempt has its own, or a late piece of the last could land in it.
    pub(super) fn staged_key(&self, node: &Node, key: &[u8]) -> String {
        let tag = if node.is_single() { String::new() } else { slot::tag_for(slot::of(key)) };
        format!("{}:staged:{:016x}{tag}", self.namespace, fastrand::u64(..))
    }

    async fn stage(&self, kind: RedisType, entry: Entry<'_>) -> Result<String> {
        self.at_home(entry.key(), |node| async move {
            let staged = self.staged_key(&node, entry.key());
            for (index, range) in pieces(kind, entry).into_iter().enumerate() {
                build(&node, &staged, index > 0, add(kind, staged.as_bytes(), entry.piece(range)))
                    .await?;
            }
            Ok(staged)
        })
        .await
    }

    pub(super) async fn swap(
        &self,
        pass: &Pass,
        kind: RedisType,
        write: &Write<'_>,
        staged: &str,
    ) -> Result<Passage> {
        let Write { entry, ttl, .. } = *write;
        self.at_home(entry.key(), |node| async move {
            let Some(gate) = self.gate(&node, pass)? else { return Ok(Passage::Behind) };
            let mut swap = gate.script(SWAP, &[staged.as_bytes(), entry.key()], (0, 0));
            swap.arg(staged).arg(entry.key());
            swap.arg(length_command(kind))
                .arg(entry.parts().len() / kind.stride())
                .arg(ttl.millis());
            let verdict = gate.verdict(swap).await;
            if matches!(verdict, Err(Fault::Final(_))) {
                _ = node.ask_one::<()>(cmd("UNLINK").arg(staged).take()).await;
            }
            verdict
        })
        .await
    }
}

/// One step of building under the key `staged`, which is there already if it `has_begun`.
pub(super) async fn build(
    node: &Node,
    staged: &str,
    has_begun: bool,
    write: Cmd,
) -> Result<(), Fault> {
    let mut step = pipe();
    step.cmd("MULTI").cmd("EXISTS").arg(staged).add_command(write);
    step.add_command(expire(staged.as_bytes(), ABANDONED)).cmd("EXEC");
    let replies = node.ask(&step).await?;
    let outcome = match replies.last() {
        Some(Value::Array(done)) if has_begun && done.first() == Some(&Value::Int(0)) => {
            Err(evicted(node))
        }
        _ => replies.iter().try_for_each(|reply| node.check(reply)),
    };
    if outcome.is_err() {
        _ = node.ask_one::<()>(cmd("UNLINK").arg(staged).take()).await;
    }
    outcome
}
