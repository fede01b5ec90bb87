//! Writing, renewing and removing keys.
//!
//! Redis's one thread is the limit of a load, so each batch asks as little of it as it can: the
//! widest commands that the server and the topology allow.

use redis::{Cmd, Pipeline};

use super::fence::Growth;
use super::node::{Node, command, command_over, push};
use super::{BACKOFF, Redis, slot};
use crate::cache::{Pass, Passage, Urgency, Write};
use crate::model::{Entry, RedisType, Result, Ttl};

const EXTEND: &str = include_str!("extend.lua");

impl Redis {
    /// Writes each entry in one step, so that readers see the old value or the new (promise 1).
    pub async fn commit(
        &self,
        pass: &Pass,
        kind: RedisType,
        writes: &[&Write<'_>],
        urgency: Urgency,
    ) -> Result<Passage> {
        let small = &Vec::from_iter(writes.iter().copied().filter(|write| write.staged.is_none()));
        let keys: Vec<_> = small.iter().map(|write| write.entry.key()).collect();
        let passage = self.through(pass, Growth::Grows, urgency, &keys, |node, share, keys| {
            let writes: Vec<_> = share.iter().map(|&index| small[index]).collect();
            match kind {
                RedisType::String => set_strings(node, &writes),
                _ => replace_collections(node, &self.namespace, kind, keys, &writes),
            }
        });
        let mut passage = passage.await?;
        // A batch ends with its first large entry. So a swap is done last, and never repeated.
        for write in writes {
            if let (Some(staged), Passage::Done) = (&write.staged, passage) {
                passage = self.swap(pass, kind, write, staged).await?;
            }
        }
        Ok(passage)
    }

    /// Gives each key its TTL. Returns `false` for a key that turns out to be gone.
    ///
    /// This needs no fence, as it cannot put a value back.
    pub async fn renew(&self, keys: &[&[u8]], ttls: &[Ttl]) -> Result<Vec<bool>> {
        self.scatter(keys, |node, share| async move {
            let mut commands = Pipeline::with_capacity(share.len());
            for &index in &share {
                commands.add_command(expire(keys[index], ttls[index]));
            }
            let changed: Vec<bool> = node.ask_all(&commands).await?;
            // PERSIST answers alike for a missing key and for one that had no TTL.
            Ok(share
                .iter()
                .zip(changed)
                .map(|(&index, changed)| changed || ttls[index] == Ttl::Never)
                .collect())
        })
        .await
    }

    /// Lengthens the TTLs of those `keys` that have shorter ones. That needs no lease either.
    pub async fn extend(&self, keys: &[&[u8]], millis: &[u64]) -> Result<()> {
        let extending = self.scatter(keys, |node, share| async move {
            let declared = if node.is_single() { &share[..] } else { &[] };
            let mut script = redis::cmd("EVAL");
            script.arg(EXTEND).arg(declared.len());
            declared.iter().for_each(|&index| push(&mut script, keys[index]));
            share.iter().for_each(|&index| _ = script.arg(keys[index]).arg(millis[index]));
            node.ask_one::<()>(script).await.map(|()| share)
        });
        extending.await.map(drop)
    }

    pub async fn remove(&self, pass: &Pass, keys: &[&[u8]]) -> Result<Passage> {
        self.through(pass, Growth::Shrinks, Urgency::Usual, keys, |node, _, keys| {
            widest(node, "UNLINK", keys)
        })
        .await
    }

    /// Passes through each primary's fences the `commands` for its share of `keys`.
    async fn through(
        &self,
        pass: &Pass,
        growth: Growth,
        urgency: Urgency,
        keys: &[&[u8]],
        commands: impl Fn(&Node, &[usize], &[&[u8]]) -> Vec<Cmd>,
    ) -> Result<Passage> {
        let commands = &commands;
        let backoff = if urgency == Urgency::ReadersWait { &BACKOFF[..1] } else { &BACKOFF };
        let passages = self.scatter_after(backoff, keys, |node, share| async move {
            let keys: Vec<_> = share.iter().map(|&index| keys[index]).collect();
            let passage = match self.gate(&node, pass)? {
                Some(gate) => gate.run(growth, &keys, commands(&node, &share, &keys)).await?,
                None => Passage::Behind,
            };
            Ok(vec![passage; share.len()])
        });
        Ok(passages.await?.into_iter().max().unwrap_or(Passage::Done))
    }
}

fn set_strings(node: &Node, writes: &[&Write<'_>]) -> Vec<Cmd> {
    let mut commands = Vec::new();
    for group in writes.chunk_by(|a, b| a.ttl == b.ttl) {
        let ttl = group[0].ttl;
        let (name, width) = match ttl {
            Ttl::Never if node.is_single() => ("MSET", group.len()),
            Ttl::Millis(_) if node.has_msetex => ("MSETEX", group.len()),
            _ => ("SET", 1),
        };
        for writes in group.chunks(width) {
            let bytes = writes.iter().map(|write| write.entry.key().len() + write.entry.size());
            let mut set = command(name, 2 * width, bytes.sum());
            if name == "MSETEX" {
                set.arg(width);
            }
            for write in writes {
                push(&mut set, write.entry.key());
                push(&mut set, write.entry.part(0));
            }
            if let Ttl::Millis(millis) = ttl {
                set.arg("PX").arg(millis);
            }
            commands.push(set);
        }
    }
    commands
}

fn replace_collections(
    node: &Node,
    namespace: &str,
    kind: RedisType,
    keys: &[&[u8]],
    writes: &[&Write<'_>],
) -> Vec<Cmd> {
    let mut commands = if node.is_single() { widest(node, "UNLINK", keys) } else { Vec::new() };
    for write in writes {
        let key = write.entry.key();
        if !node.is_single() {
            // A script that fails midway keeps what it did, so no key waits for its members.
            // While a slot is moving away, a key that is missing cannot be made. That has to show
            // before the old value is gone.
            let absent = slot::beside(&format!("{namespace}:absent:"), key);
            commands.extend(absent.map(|absent| command_over("EXISTS", [&absent[..]].into_iter())));
            commands.extend(widest(node, "UNLINK", &[key]));
        }
        commands.push(add(kind, key, write.entry));
        if write.ttl != Ttl::Never {
            commands.push(expire(key, write.ttl));
        }
    }
    commands
}

/// Adds `entry`'s parts to the collection under `key`.
pub(super) fn add(kind: RedisType, key: &[u8], entry: Entry<'_>) -> Cmd {
    let name = match kind {
        RedisType::String => "APPEND",
        RedisType::Hash => "HSET",
        RedisType::Set => "SADD",
        RedisType::Zset => "ZADD",
        RedisType::List => "RPUSH",
    };
    let mut add = command(name, entry.parts().len(), key.len() + entry.size());
    push(&mut add, key);
    entry.parts().for_each(|part| push(&mut add, part));
    add
}

pub(super) fn expire(key: &[u8], ttl: Ttl) -> Cmd {
    match ttl {
        Ttl::Never => command_over("PERSIST", [key].into_iter()),
        Ttl::Millis(millis) => command_over("PEXPIRE", [key].into_iter()).arg(millis).take(),
    }
}

/// The command `name` for all `keys` at once, or on a Cluster for each.
pub(super) fn widest(node: &Node, name: &str, keys: &[&[u8]]) -> Vec<Cmd> {
    let width = if node.is_single() { keys.len().max(1) } else { 1 };
    keys.chunks(width).map(|keys| command_over(name, keys.iter().copied())).collect()
}
