//! Bloom filters in the cache: asking, adding and downloading. `swap` puts a new one in place.

mod swap;

use redis::{Value, cmd, pipe};

pub use swap::{Anchor, Loading, Staged};

use super::Redis;
use super::fault::Fault;
use crate::model::{Error, Format, Result};

/// The scripts that applications use too.
pub const CHECK: &str = concat!(include_str!("open.lua"), include_str!("check.lua"));
pub const ADD: &str = concat!(include_str!("open.lua"), include_str!("add.lua"));

/// Items in one call of a script: each is a dozen commands.
const ITEMS: usize = 200;
/// Bytes of a filter in one command.
const PIECE: usize = 1024 * 1024;

/// What is under a filter's key.
#[derive(Debug, PartialEq, Eq)]
pub enum Occupant {
    Nothing,
    /// With its header, unless the server has no way to show it.
    Filter(Format, Option<Vec<u8>>),
    Other,
}

impl Redis {
    /// `false` for each of `items` that is surely no member.
    pub async fn filter_has(&self, key: &str, items: &[&[u8]]) -> Result<Vec<bool>> {
        let mut answers = Vec::with_capacity(items.len());
        for items in items.chunks(ITEMS) {
            let ask = |node: std::sync::Arc<super::Node>| async move {
                let mut replies = node
                    .ask_shared(pipe().cmd("EVAL").arg(CHECK).arg(1).arg(key).arg(items))
                    .await?;
                let present: Vec<bool> = node.parse(replies.pop().unwrap_or_default())?;
                Some(present).filter(|all| all.len() == items.len()).ok_or_else(Fault::garbled)
            };
            answers.extend(self.at_home(key.as_bytes(), ask).await?);
        }
        Ok(answers)
    }

    pub async fn filter_add(&self, key: &str, items: &[&[u8]]) -> Result<()> {
        for items in items.chunks(ITEMS) {
            let add = || cmd("EVAL").arg(ADD).arg(1).arg(key).arg(items).take();
            self.at_home(key.as_bytes(), |node| async move { node.ask_one::<()>(add()).await })
                .await?;
        }
        Ok(())
    }

    pub async fn occupant(&self, key: &str) -> Result<Occupant> {
        self.at_home(key.as_bytes(), |node| async move {
            Ok(match &*node.ask_one::<String>(cmd("TYPE").arg(key).take()).await? {
                "none" => Occupant::Nothing,
                "MBbloom--" | "bloomfltr" => {
                    let dump = node.ask_if_allowed::<(u64, Vec<u8>)>(
                        cmd("BF.SCANDUMP").arg(key).arg(0).take(),
                    );
                    Occupant::Filter(Format::RedisBloom, dump.await?.map(|(_, header)| header))
                }
                "string" => {
                    let read =
                        cmd("GETRANGE").arg(key).arg(0).arg(Format::BITMAP_HEADER - 1).take();
                    match node.ask_one::<Vec<u8>>(read).await? {
                        header if header.starts_with(b"PHBF") => {
                            Occupant::Filter(Format::Bitmap, Some(header))
                        }
                        _ => Occupant::Other,
                    }
                }
                _ => Occupant::Other,
            })
        })
        .await
    }

    /// The next of a filter's bits after `offset` bytes; none at their end. It fails if the filter
    /// is no longer laid out as `header` says. A rebuild of the same size does no harm: an item
    /// that is in both filters is in any mixture of them.
    pub async fn filter_piece(
        &self,
        key: &str,
        format: Format,
        header: &[u8],
        offset: usize,
    ) -> Result<Vec<u8>> {
        self.at_home(key.as_bytes(), |node| async move {
            let (mut both, start) = (pipe(), Format::BITMAP_HEADER + offset);
            both.cmd("MULTI");
            match format {
                Format::Bitmap => {
                    both.cmd("GETRANGE").arg(key).arg(0).arg(Format::BITMAP_HEADER - 1);
                    both.cmd("GETRANGE").arg(key).arg(start).arg(start + PIECE - 1)
                }
                Format::RedisBloom => both
                    .cmd("BF.SCANDUMP")
                    .arg(key)
                    .arg(0)
                    .cmd("BF.SCANDUMP")
                    .arg(key)
                    .arg(offset + 1),
            };
            let replies: Vec<Value> =
                node.parse(node.ask(both.cmd("EXEC")).await?.pop().unwrap_or_default())?;
            let mut bytes = replies.into_iter().map(|reply| match format {
                Format::Bitmap => node.parse::<Vec<u8>>(reply),
                Format::RedisBloom => node
                    .parse::<(u64, Option<Vec<u8>>)>(reply)
                    .map(|(_, bytes)| bytes.unwrap_or_default()),
            });
            let (now, piece) = bytes.next().zip(bytes.next()).ok_or_else(Fault::garbled)?;
            let layout = |header: &[u8]| match format {
                Format::Bitmap => header.get(..16).map(<[u8]>::to_vec),
                // Without the counts of items, in the chain's header and in that of each filter.
                Format::RedisBloom => header.get(20..).map(|all| {
                    all.chunks(53)
                        .flat_map(|one| one.iter().take(16).chain(one.iter().skip(24)))
                        .copied()
                        .collect()
                }),
            };
            if layout(&now?) != layout(header) {
                return Err(Fault::Final(Error::passing(
                    "the filter was replaced while it was being read",
                )));
            }
            piece
        })
        .await
    }

    /// The id of the last entry in the filter's journal, if it has one.
    pub async fn journal_end(&self, key: &str) -> Result<Option<String>> {
        self.at_home(key.as_bytes(), |node| async move {
            let last = cmd("XREVRANGE")
                .arg(beside("journal", key))
                .arg("+")
                .arg("-")
                .arg("COUNT")
                .arg(1)
                .take();
            let last: Vec<Value> = node.ask_one(last).await?;
            last.into_iter()
                .next()
                .map(|entry| node.parse::<(String, Value)>(entry).map(|(id, _)| id))
                .transpose()
        })
        .await
    }
}

/// A key in the slot of the filter `key`. Applications' scripts know no namespace, so it has none.
fn beside(kind: &str, key: &str) -> String {
    if key.contains('{') {
        format!("preheat:{kind}:{key}")
    } else {
        format!("preheat:{kind}:{{{key}}}")
    }
}
