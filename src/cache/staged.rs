//! Replacing a large collection: build it aside in pieces, then swap it in.
//!
//! Building needs no fence, so a swap that is refused can be repeated without building again.

use redis::{cmd, pipe};

use super::commit::{Write, add, expire};
use super::fault::Fault;
use super::fence::{Pass, Passage};
use super::pieces::{is_large, length_command, pieces};
use super::{Cache, slot};
use crate::model::{Entry, RedisType, Result, Ttl};

const SWAP: &str = concat!(include_str!("fence.lua"), include_str!("swap.lua"));
/// How long a staged key outlives the process that was building it.
const ABANDONED: Ttl = Ttl::Millis(60_000);

impl Cache {
    /// Makes `entry` ready to be committed.
    pub async fn prepare<'a>(
        &self,
        kind: RedisType,
        entry: Entry<'a>,
        ttl: Ttl,
    ) -> Result<Write<'a>> {
        let staged = if is_large(kind, entry) {
            Box::pin(self.stage(kind, entry)).await?.pop()
        } else {
            None
        };
        Ok(Write { entry, ttl, staged })
    }

    async fn stage(&self, kind: RedisType, entry: Entry<'_>) -> Result<Vec<String>> {
        self.scatter(&[entry.key()], |node, _| async move {
            // Each attempt has its own key, or a late piece of the last could land in it.
            let tag =
                if node.is_single() { String::new() } else { slot::tag_for(slot::of(entry.key())) };
            let staged = format!("{}:staged:{:016x}{tag}", self.namespace, fastrand::u64(..));
            for range in pieces(kind, entry) {
                let mut piece = pipe();
                piece.cmd("MULTI").add_command(add(kind, staged.as_bytes(), entry.piece(range)));
                piece.add_command(expire(staged.as_bytes(), ABANDONED)).cmd("EXEC");
                if let Err(fault) = node.ask_all::<()>(&piece).await {
                    if matches!(fault, Fault::Busy(_)) {
                        _ = node.ask_one::<()>(cmd("UNLINK").arg(&staged).take()).await;
                    }
                    return Err(fault);
                }
            }
            Ok(vec![staged])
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
        let passages = self
            .scatter(&[entry.key()], |node, _| async move {
                let Some(gate) = self.gate(&node, pass) else { return Ok(vec![Passage::Behind]) };
                let mut swap = gate.script(SWAP, &[staged.as_bytes(), entry.key()], (0, 0));
                swap.arg(staged).arg(entry.key());
                swap.arg(length_command(kind)).arg(entry.parts().len() / kind.stride());
                swap.arg(if let Ttl::Millis(millis) = ttl { millis } else { 0 });
                let verdict = gate.verdict(swap).await;
                if matches!(verdict, Err(Fault::Final(_))) {
                    _ = node.ask_one::<()>(cmd("UNLINK").arg(staged).take()).await;
                }
                Ok(vec![verdict?])
            })
            .await?;
        Ok(passages[0])
    }
}
