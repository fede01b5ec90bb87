//! Replacing a large collection: build it aside in pieces, then swap it in.

use redis::{cmd, pipe};

use super::commit::{Write, add, expire};
use super::fault::Fault;
use super::fence::{Fence, fallen};
use super::node::Node;
use super::pieces::{length_command, pieces};
use super::{Cache, slot};
use crate::model::{Error, RedisType, Result, Ttl};

const SWAP: &str = concat!(include_str!("fence.lua"), include_str!("swap.lua"));
/// How long a staged key outlives the process that was building it.
const ABANDONED: Ttl = Ttl::Millis(60_000);

impl Cache {
    pub(super) async fn stage_and_swap(
        &self,
        fence: &Fence,
        kind: RedisType,
        write: Write<'_>,
    ) -> Result<()> {
        let key = write.entry.key();
        self.scatter(&[key], |node, share| async move {
            // Each attempt has its own key, or a late piece of the last could land in it.
            let tag = if node.is_single() { String::new() } else { slot::tag_for(slot::of(key)) };
            let staged = format!("{}:staged:{:016x}{tag}", self.namespace, fastrand::u64(..));
            let outcome = build_and_swap(&node, fence, kind, &staged, write).await;
            if matches!(outcome, Err(Fault::Busy(_) | Fault::Final(_))) {
                _ = node.ask_one::<()>(cmd("UNLINK").arg(&staged).take()).await;
            }
            outcome.map(|()| share)
        })
        .await
        .map(drop)
    }
}

async fn build_and_swap(
    node: &Node,
    fence: &Fence,
    kind: RedisType,
    staged: &str,
    Write { entry, ttl }: Write<'_>,
) -> Result<(), Fault> {
    for range in pieces(kind, entry) {
        let mut piece = pipe();
        piece.cmd("MULTI").add_command(add(kind, staged.as_bytes(), entry.piece(range)));
        piece.add_command(expire(staged.as_bytes(), ABANDONED)).cmd("EXEC");
        node.ask_all::<()>(&piece).await?;
    }
    let mut swap = cmd("EVAL");
    if node.is_single() {
        swap.arg(SWAP).arg(3).arg(fence.key(node)).arg(staged).arg(entry.key());
    } else {
        swap.arg(SWAP).arg(1).arg(fence.key(node));
    }
    swap.arg(&fence.epoch).arg(staged).arg(entry.key());
    swap.arg(length_command(kind)).arg(entry.parts().len() / kind.stride());
    swap.arg(if let Ttl::Millis(millis) = ttl { millis } else { 0 });
    match node.ask_one::<Option<bool>>(swap).await? {
        Some(true) => Ok(()),
        Some(false) => {
            let key = String::from_utf8_lossy(entry.key());
            let error = Error::passing(format!(
                "{} evicted the new `{key}` while it was being built",
                node.address
            ));
            Err(Fault::Busy(
                error.help("raise `maxmemory`: the old and the new value have to fit together"),
            ))
        }
        None => Err(fallen(node)),
    }
}
