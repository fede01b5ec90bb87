//! Deleting keys for a purge. A delete needs no fence; it is what the fence protects.

use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::{TryStreamExt, stream};
use redis::{Cmd, Pipeline, Value, cmd};

use super::Redis;
use super::commit::widest;
use super::fault::Fault;
use super::node::{Node, command_over};
use super::survey::glob_of;
use crate::cache::{Doomed, NodeId, Stroke};
use crate::model::{Entries, Result};

const RECORD: &str = include_str!("record.lua");
const MARK: &str = include_str!("mark.lua");
/// How many purged keys the purge fence keeps.
const RECENT: usize = 256;
/// Pages of a scan that are being deleted at once, while the next is fetched.
const PAGES: usize = 3;

/// Up to which version one primary's data has had every purge applied.
pub struct Mark {
    pub node: NodeId,
    /// 0 if the primary has no mark.
    pub version: i64,
}

impl Redis {
    /// Notes `keys` in every purge fence, and deletes them. For each that existed, it adds to the
    /// tally at the same index, even if it then fails at another primary.
    pub async fn purge_keys(&self, keys: &[Doomed<'_>], tallies: &[&AtomicU64]) -> Result<()> {
        let names = &Vec::from_iter(keys.iter().map(|(_, key)| *key));
        let delete = async |node: &Node, first: Option<Cmd>, share: &[usize]| {
            let mut commands = Pipeline::with_capacity(share.len() + 1);
            let deletes =
                share.iter().map(|&index| command_over("UNLINK", [names[index]].into_iter()));
            first.into_iter().chain(deletes).for_each(|command| _ = commands.add_command(command));
            let mut replies = node.ask(&commands).await?;
            let counts = replies.split_off(replies.len().saturating_sub(share.len()));
            for (&index, _) in
                share.iter().zip(&counts).filter(|(_, count)| **count == Value::Int(1))
            {
                tallies[index].fetch_add(1, Ordering::Relaxed);
            }
            node.check(&Value::Array(replies)).map(|()| node.check(&Value::Array(counts)))
        };
        let delete = &delete;
        let is_single = self.retrying(|topology| async move {
            let shares = &topology.split(names)?;
            let nodes = topology.nodes().iter().map(|node| async move {
                let share = shares
                    .iter()
                    .find(|(owner, _)| owner.id == node.id)
                    .map_or(&[][..], |(_, share)| share);
                match delete(node, Some(self.record_command(node, keys)), share).await? {
                    Ok(()) | Err(Fault::Moved(_)) => Ok(node.is_single()),
                    Err(fault) => Err(fault),
                }
            });
            super::all_of(nodes.collect()).await
        });
        if is_single.await? == [true] {
            return Ok(());
        }
        // A key whose slot is moving may have been written to a primary that had yet to take note.
        self.scatter(names, |node, share| async move {
            delete(&node, None, &share).await?.map(|()| share)
        })
        .await
        .map(drop)
    }

    /// Notes `keys` in every purge fence, and leaves them.
    pub async fn record(&self, keys: &[Doomed<'_>]) -> Result<()> {
        self.everywhere(
            |node| async move { node.ask_one::<()>(self.record_command(&node, keys)).await },
        )
        .await
        .map(drop)
    }

    fn record_command(&self, node: &Node, keys: &[Doomed<'_>]) -> Cmd {
        if keys.len() > RECENT {
            return node.unlink_own(self.purge_fence(node));
        }
        node.eval(RECORD).arg(1).arg(self.purge_fence(node)).arg(RECENT).arg(keys).take()
    }

    /// Deletes or counts `keys`, and adds to `tally` how many existed.
    pub async fn strike(&self, stroke: Stroke, keys: &[&[u8]], tally: &AtomicU64) -> Result<()> {
        for keys in keys.chunks(Entries::MAX_KEYS) {
            self.scatter(keys, |node, share| async move {
                let keys: Vec<_> = share.iter().map(|&index| keys[index]).collect();
                strike_at(&node, stroke, &keys, tally).await.map(|()| share)
            })
            .await?;
        }
        Ok(())
    }

    /// Does as [`Self::strike`] to every key that starts with `prefix` and is `wanted`, with one cursor on
    /// each primary. A purge first drops that primary's purge fence. A primary that is away stops
    /// no other, and makes this fail.
    pub async fn strike_under(
        &self,
        stroke: Stroke,
        prefix: &str,
        wanted: &(dyn Fn(&[u8]) -> bool + Sync),
        tally: &AtomicU64,
    ) -> Result<()> {
        let before = self.retrying(|topology| async { Ok(topology) }).await?;
        self.scan(stroke, prefix, wanted, tally).await?;
        // A key that moved from a primary yet to be scanned to one that had been is at rest by now.
        if stroke == Stroke::Delete && self.has_moved_since(&before).await? {
            self.scan(stroke, prefix, wanted, tally).await?;
        }
        Ok(())
    }

    async fn scan(
        &self,
        stroke: Stroke,
        prefix: &str,
        wanted: &(dyn Fn(&[u8]) -> bool + Sync),
        tally: &AtomicU64,
    ) -> Result<()> {
        let glob = &glob_of(prefix);
        self.everywhere(|node| async move {
            let node = &*node;
            if stroke == Stroke::Delete {
                node.ask_one::<()>(node.unlink_own(self.purge_fence(node))).await?;
            }
            // An empty page does not end a scan. Only the cursor does.
            let pages = stream::try_unfold(Some(0), |cursor: Option<u64>| async move {
                let Some(cursor) = cursor else { return Ok(None) };
                let scan = cmd("SCAN")
                    .arg(cursor)
                    .arg("MATCH")
                    .arg(glob)
                    .arg("COUNT")
                    .arg(Entries::MAX_KEYS)
                    .take();
                let (next, keys): (u64, Vec<Vec<u8>>) = node.ask_one(scan).await?;
                Ok(Some((keys, Some(next).filter(|next| *next != 0))))
            });
            let strike_page = |keys: Vec<Vec<u8>>| async move {
                let keys: Vec<_> =
                    keys.iter().map(Vec::as_slice).filter(|key| wanted(key)).collect();
                match strike_at(node, stroke, &keys, tally).await {
                    Err(Fault::Moved(_)) => {
                        self.strike(stroke, &keys, tally).await.map_err(Fault::Final)
                    }
                    outcome => outcome,
                }
            };
            pages.try_for_each_concurrent(PAGES, strike_page).await
        })
        .await
        .map(drop)
    }

    pub async fn marks(&self) -> Result<Vec<Mark>> {
        self.everywhere(|node| async move {
            node.ping_shared().await?;
            let version: Option<i64> =
                node.ask_one(cmd("GET").arg(node.mark_key(&self.namespace)).take()).await?;
            Ok(Mark { node: node.id, version: version.unwrap_or(0) })
        })
        .await
    }

    /// Moves the marks to `version`, but only over the connections that they were `read` over: a
    /// primary that was reconnected since may have gone back to older data.
    pub async fn move_marks(&self, read: &[Mark], version: i64) -> Result<()> {
        self.everywhere(|node| async move {
            if read.iter().any(|mark| mark.node == node.id && mark.version < version) {
                node.ask_one::<()>(
                    cmd("EVAL")
                        .arg(MARK)
                        .arg(1)
                        .arg(node.mark_key(&self.namespace))
                        .arg(version)
                        .take(),
                )
                .await?;
            }
            Ok(())
        })
        .await
        .map(drop)
    }
}

async fn strike_at(
    node: &Node,
    stroke: Stroke,
    keys: &[&[u8]],
    tally: &AtomicU64,
) -> Result<(), Fault> {
    let mut commands = redis::pipe();
    let name = if stroke == Stroke::Delete { "UNLINK" } else { "EXISTS" };
    widest(node, name, keys).into_iter().for_each(|command| _ = commands.add_command(command));
    let replies = node.ask(&commands).await?;
    let counts =
        replies.iter().map(|reply| if let Value::Int(count) = reply { *count as u64 } else { 0 });
    let (count, outcome) = (counts.sum(), replies.iter().try_for_each(|reply| node.check(reply)));
    // Another attempt would count the same keys again, but cannot delete them again.
    if outcome.is_ok() || stroke == Stroke::Delete {
        tally.fetch_add(count, Ordering::Relaxed);
    }
    outcome
}
