//! What the cache holds where entries belong.
//!
//! A batch is bounded by its new values, and what is in the cache may be far larger. So no command
//! reads more members than its entry has, and how many keys are read at once follows the replies.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use redis::{Cmd, Pipeline, Value, cmd, pipe};

use super::Redis;
use super::connection::Reply;
use super::fault::Fault;
use super::node::{Node, command, command_over, push};
use super::pieces::{is_large, length_command, pieces};
use crate::model::{Entries, Entry, Found, RedisType, Result};

/// How exact a comparison has to be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Care {
    /// Where a string belongs, a value of another type may pass for nothing. That is cheaper.
    Values,
    ValuesAndTypes,
}

/// How many keys one run reads at once. It starts low, and at most doubles.
#[derive(Clone)]
pub struct Pace(Arc<AtomicUsize>);

impl Default for Pace {
    fn default() -> Self {
        Self(AtomicUsize::new(2).into())
    }
}

impl Pace {
    fn learn(&self, entries: &[Entry<'_>], found: &[Found]) {
        let size = |(entry, found): (&Entry<'_>, &Found)| match found {
            Found::Same => entry.size(),
            Found::Other(parts) => parts.iter().map(Vec::len).sum(),
            Found::Nothing | Found::OtherType => 0,
        };
        let bytes: usize = entries.iter().zip(found).map(size).sum();
        let fitting = 2 * Entries::MAX_BYTES * entries.len() / bytes.max(1);
        let most = (2 * self.0.load(Ordering::Relaxed)).min(Entries::MAX_KEYS);
        self.0.store(fitting.clamp(1, most), Ordering::Relaxed);
    }
}

impl Redis {
    pub async fn compare(
        &self,
        kind: RedisType,
        entries: &Entries,
        care: Care,
        pace: &Pace,
    ) -> Result<Vec<Found>> {
        let keys: Vec<_> = entries.iter().map(|entry| entry.key()).collect();
        self.scatter(&keys, |node, share| async move {
            let entries: Vec<_> = share.into_iter().map(|index| entries.get(index)).collect();
            if care == Care::ValuesAndTypes && node.is_single() {
                // A first run mostly finds nothing, and that is quickly asked.
                let existing: usize =
                    node.ask_one(command_over("EXISTS", entries.iter().map(Entry::key))).await?;
                if existing == 0 {
                    return Ok(vec![Found::Nothing; entries.len()]);
                }
            }
            let mut all = Vec::with_capacity(entries.len());
            while all.len() < entries.len() {
                let some = &entries
                    [all.len()..entries.len().min(all.len() + pace.0.load(Ordering::Relaxed))];
                let found = match kind {
                    RedisType::String if care == Care::Values && node.is_single() => {
                        all_at_once(&node, some).await?
                    }
                    _ => one_by_one(&node, kind, some).await?,
                };
                if found.len() != some.len() {
                    return Err(Fault::garbled());
                }
                pace.learn(some, &found);
                all.extend(found);
            }
            Ok(all)
        })
        .await
    }

    /// Which of `keys` exist.
    pub async fn exist(&self, keys: &[&[u8]]) -> Result<Vec<bool>> {
        self.scatter(keys, |node, share| async move {
            let mut commands = Pipeline::with_capacity(share.len());
            for index in share {
                commands.cmd("EXISTS").arg(keys[index]);
            }
            node.ask_all(&commands).await
        })
        .await
    }
}

/// Compares strings by one `MGET`, to which a value of another type is nothing.
async fn all_at_once(node: &Node, entries: &[Entry<'_>]) -> Result<Vec<Found>, Fault> {
    let read = command_over("MGET", entries.iter().map(Entry::key));
    let replies = node.ask_in_place(pipe().add_command(read)).await?;
    let reply = replies.iter().next().ok_or_else(Fault::garbled)?;
    let Some(values) = reply.elements() else {
        return node.check(&reply.to_value()).and(Err(Fault::garbled()));
    };
    let judge = |(entry, value): (&Entry, _)| judge(node, RedisType::String, *entry, value);
    entries.iter().zip(values).map(judge).collect()
}

async fn one_by_one(
    node: &Node,
    kind: RedisType,
    entries: &[Entry<'_>],
) -> Result<Vec<Found>, Fault> {
    // A hash has no more fields than a table has columns, so one command can read it.
    let in_pieces = |entry: Entry<'_>| kind != RedisType::Hash && is_large(kind, entry);
    let mut commands = Pipeline::with_capacity(entries.len());
    for &entry in entries {
        let members = if in_pieces(entry) { 0 } else { entry.parts().len() / kind.stride() };
        commands.add_command(read(kind, entry.key(), 0, members + 1));
    }
    let (replies, mut all) =
        (node.ask_in_place(&commands).await?, Vec::with_capacity(entries.len()));
    for (&entry, reply) in entries.iter().zip(replies.iter()) {
        all.push(match judge(node, kind, entry, reply)? {
            Found::Other(_) | Found::Same
                if in_pieces(entry) && same_in_pieces(node, kind, entry).await? =>
            {
                Found::Same
            }
            Found::Same if in_pieces(entry) => Found::Other(Vec::new()),
            found => found,
        });
    }
    Ok(all)
}

async fn same_in_pieces(node: &Node, kind: RedisType, entry: Entry<'_>) -> Result<bool, Fault> {
    let length: usize = node.ask_one(cmd(length_command(kind)).arg(entry.key()).take()).await?;
    if length * kind.stride() != entry.parts().len() {
        return Ok(false);
    }
    for range in pieces(kind, entry) {
        let piece = entry.piece(range.clone());
        let same = if kind == RedisType::Set {
            let question =
                command_over("SMISMEMBER", [entry.key()].into_iter().chain(piece.parts()));
            !node.ask_one::<Vec<bool>>(question).await?.contains(&false)
        } else {
            let window =
                read(kind, entry.key(), range.start / kind.stride(), range.len() / kind.stride());
            let replies = node.ask_in_place(pipe().add_command(window)).await?;
            judge(node, kind, piece, replies.iter().next().ok_or_else(Fault::garbled)?)?
                == Found::Same
        };
        if !same {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Reads up to `count` members. Only lists and sorted sets can start `from` other than 0.
fn read(kind: RedisType, key: &[u8], from: usize, count: usize) -> Cmd {
    let name = match kind {
        RedisType::String => "GET",
        RedisType::Hash => "HRANDFIELD",
        RedisType::Set => "SRANDMEMBER",
        RedisType::Zset => "ZRANGE",
        RedisType::List => "LRANGE",
    };
    let mut read = command(name, 1, key.len());
    push(&mut read, key);
    match kind {
        RedisType::String => &mut read,
        RedisType::Hash => read.arg(count).arg("WITHVALUES"),
        RedisType::Set => read.arg(count),
        RedisType::Zset => read.arg(from).arg(from + count - 1).arg("WITHSCORES"),
        RedisType::List => read.arg(from).arg(from + count - 1),
    };
    read
}

/// Holds the reply to [`read`] against `entry`.
fn judge(node: &Node, kind: RedisType, entry: Entry<'_>, reply: Reply<'_>) -> Result<Found, Fault> {
    if let Some(value) = reply.word() {
        return Ok(if value == entry.part(0) {
            Found::Same
        } else {
            Found::Other(vec![value.into()])
        });
    }
    let Some(elements) = reply.elements() else {
        return match reply.to_value() {
            Value::Nil => Ok(Found::Nothing),
            Value::ServerError(error) if error.code() == "WRONGTYPE" => Ok(Found::OtherType),
            other => node.check(&other).and(Err(Fault::garbled())),
        };
    };
    let mut theirs = Vec::from_iter(elements.map(|element| element.word().unwrap_or_default()));
    match kind {
        _ if theirs.is_empty() => return Ok(Found::Nothing),
        RedisType::Set => theirs.sort_unstable(),
        RedisType::Zset => theirs.chunks_exact_mut(2).for_each(<[_]>::reverse),
        _ => {}
    }
    let ours = entry.parts();
    let same = theirs.len() == ours.len()
        && (ours.clone().eq(theirs.iter().copied())
            || match kind {
                RedisType::Hash => sorted_pairs(ours) == sorted_pairs(theirs.iter().copied()),
                // The same score can be written in several ways.
                RedisType::Zset => ours.zip(&theirs).enumerate().all(|(index, (ours, theirs))| {
                    ours == *theirs || index % 2 == 0 && Entry::score(ours) == Entry::score(theirs)
                }),
                _ => false,
            });
    Ok(if same { Found::Same } else { Found::Other(theirs.into_iter().map(Vec::from).collect()) })
}

fn sorted_pairs<'a>(
    mut parts: impl ExactSizeIterator<Item = &'a [u8]>,
) -> Vec<(&'a [u8], &'a [u8])> {
    let mut pairs = Vec::with_capacity(parts.len() / 2);
    pairs.extend(std::iter::from_fn(|| parts.next().zip(parts.next())));
    // Lengths tell most names apart, and cost no call.
    pairs.sort_unstable_by_key(|(field, _)| (field.len(), *field));
    pairs
}
