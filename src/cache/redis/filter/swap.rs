//! Putting a new filter in place without denying a member (promise 6).
//!
//! An item is added at most `grace` before its row is committed. So a snapshot can lack only items
//! that were added from `grace` before it on, and the journal has those: a snapshot waits until the
//! journal is that old. The last script replays what is left of them and renames, in one step.

use std::time::Duration;

use redis::{Value, cmd, pipe};

use super::{PIECE, beside};

use crate::cache::redis::fault::Fault;

use crate::cache::redis::Redis;
use crate::cache::redis::staged::build;
use crate::cache::redis::survey::info;
use crate::cache::{Pass, Passage};
use crate::model::{Entries, Error, Format, Result, Ttl};

const ANCHOR: &str = include_str!("anchor.lua");
const VET: &str = include_str!("vet.lua");
const REPLAY: &str =
    concat!(include_str!("../fence.lua"), include_str!("open.lua"), include_str!("replay.lua"));

/// An entry of a journal from at least `grace` before a snapshot.
pub struct Anchor(String);

/// A new filter under a temporary key.
pub struct Staged {
    pub key: String,
}

/// How a server takes a filter.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Loading {
    Bits,
    Items,
}

impl Redis {
    /// Fails if the server cannot hold the filter `key` in this `format`.
    pub async fn loading(&self, key: &str, format: Format) -> Result<Loading> {
        if format == Format::Bitmap {
            return Ok(Loading::Bits);
        }
        self.at_home(key.as_bytes(), |node| async move {
            let replies = node.ask(pipe().cmd("BF.RESERVE").cmd("BF.LOADCHUNK").arg(key).arg("none").arg("")).await?;
            let lacks = |reply: &Value| matches!(reply, Value::ServerError(error)
                if error.code() == "NOPERM" || error.details().is_some_and(|text| text.contains("unknown command")));
            match Vec::from_iter(replies.iter().map(lacks))[..] {
                [false, false] => Ok(Loading::Bits),
                [false, true] => Ok(Loading::Items),
                _ => Err(Fault::Final(
                    Error::permanent(format!("{} has no Bloom module that this user may use, so only format = \"bitmap\" works there", node.address))
                        .help("take `format` out, or load RedisBloom or valkey-bloom"),
                )),
            }
        })
        .await
    }

    /// Deletes the filter `key` and its journal if their server has restarted or failed over, and so
    /// may have lost adds. Returns whether that took a filter. A module's filter is only taken if it
    /// `is_ours`. Without `INFO` there is no telling, but for a connection that `was_lost`.
    pub async fn vet_filter(&self, key: &str, is_ours: bool, was_lost: bool) -> Result<bool> {
        self.at_home(key.as_bytes(), |node| async move {
            let process = info(&node, "server").await?.and_then(|mut info| info.remove("run_id"));
            let Some(process) = process.or_else(|| was_lost.then(|| fastrand::u64(..).to_string()))
            else {
                return Ok(false);
            };
            let keys = [key.to_owned(), beside("journal", key), beside("server", key)];
            node.ask_one(cmd("EVAL").arg(VET).arg(3).arg(&keys).arg(process).arg(is_ours).take())
                .await
        })
        .await
    }

    /// Removes what goes with a filter that is no more.
    pub async fn remove_journal(&self, key: &str) -> Result<()> {
        let remove = || cmd("UNLINK").arg(beside("journal", key)).arg(beside("server", key)).take();
        self.at_home(key.as_bytes(), |node| async move { node.ask_one(remove()).await }).await
    }

    /// Waits until the journal of `key` is `grace` old. The snapshot must begin after this.
    pub async fn anchor(&self, key: &str, grace: Duration) -> Result<Anchor> {
        let journal = &beside("journal", key);
        loop {
            let (anchor, wait) = self
                .at_home(key.as_bytes(), |node| async move {
                    let find = cmd("EVAL")
                        .arg(ANCHOR)
                        .arg(1)
                        .arg(journal)
                        .arg(grace.as_millis() as u64)
                        .take();
                    let (anchor, wait): (Option<String>, u64) = node.ask_one(find).await?;
                    // Each call trims a bounded piece.
                    while let Some(anchor) = &anchor
                        && node
                            .ask_one::<u64>(
                                cmd("XTRIM").arg(journal).arg("MINID").arg("~").arg(anchor).take(),
                            )
                            .await?
                            > 0
                    {}
                    Ok((anchor, wait))
                })
                .await?;
            match anchor {
                Some(anchor) => return Ok(Anchor(anchor)),
                None => tokio::time::sleep(Duration::from_millis(wait + 1)).await,
            }
        }
    }

    /// Uploads a filter beside `key`, a piece at a time.
    pub async fn stage_bits(
        &self,
        key: &str,
        format: Format,
        header: &[u8],
        bits: &[u8],
    ) -> Result<Staged> {
        self.at_home(key.as_bytes(), |node| async move {
            let (staged, mut sent) = (self.staged_key(&node, key.as_bytes()), 0);
            for piece in [header].into_iter().chain(bits.chunks(PIECE)) {
                sent += piece.len();
                let write = match format {
                    Format::Bitmap => cmd("APPEND").arg(&staged).arg(piece).take(),
                    Format::RedisBloom => cmd("BF.LOADCHUNK")
                        .arg(&staged)
                        .arg(1 + sent - header.len())
                        .arg(piece)
                        .take(),
                };
                build(&node, &staged, sent > header.len(), write).await?;
            }
            Ok(Staged { key: staged })
        })
        .await
    }

    /// Makes an empty filter of the server's module beside `key`.
    pub async fn stage_empty(&self, key: &str, error_rate: f64, capacity: u64) -> Result<Staged> {
        self.at_home(key.as_bytes(), |node| async move {
            let staged = self.staged_key(&node, key.as_bytes());
            build(
                &node,
                &staged,
                false,
                cmd("BF.RESERVE").arg(&staged).arg(error_rate).arg(capacity).take(),
            )
            .await?;
            Ok(Staged { key: staged })
        })
        .await
    }

    pub async fn stage_items(&self, Staged { key }: &Staged, items: &[&[u8]]) -> Result<()> {
        for items in items.chunks(Entries::MAX_WORDS) {
            let add = || cmd("BF.MADD").arg(key).arg(items).take();
            self.at_home(
                key.as_bytes(),
                |node| async move { build(&node, key, true, add()).await },
            )
            .await?;
        }
        Ok(())
    }

    /// Adds to `staged` all that the journal has after `anchor`, and puts it in place of `key`.
    pub async fn swap_filter(
        &self,
        pass: &Pass,
        key: &str,
        staged: &Staged,
        Anchor(anchor): &Anchor,
        ttl: Ttl,
    ) -> Result<Passage> {
        let (journal, staged) = (&beside("journal", key), &staged.key);
        self.at_home(key.as_bytes(), |node| async move {
            let Some(gate) = self.gate(&node, pass)? else { return Ok(Passage::Behind) };
            let mut verdict = anchor.clone();
            while verdict.starts_with(|first: char| first.is_ascii_digit()) {
                let mut replay = gate.script(
                    REPLAY,
                    &[staged.as_bytes(), journal.as_bytes(), key.as_bytes()],
                    (0, 0),
                );
                replay
                    .arg(staged)
                    .arg(journal)
                    .arg(&verdict)
                    .arg(key)
                    .arg(ttl.millis())
                    .arg(anchor);
                verdict = node.ask_one(replay).await?;
            }
            if verdict == "unanchored" {
                let message =
                    "the filter's journal was lost during the rebuild, or had over a million adds";
                return Err(Fault::Final(
                    Error::passing(message).help("run the job again; the daemon does so by itself"),
                ));
            }
            gate.read(&verdict).await
        })
        .await
    }
}
