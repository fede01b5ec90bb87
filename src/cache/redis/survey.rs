//! What can be learned of a cache as a whole, cheaply.

use std::collections::HashMap;
use std::sync::Arc;

use hashbrown::HashSet;
use redis::{Value, cmd};
use serde::Serialize;

use super::Redis;
use super::fault::Fault;
use super::node::Node;
use crate::model::{Entries, Result, Ttl};

/// How many keys one `SCAN` may look at: well under a millisecond's worth.
const GLANCE: usize = 500;

/// What a run need not ask key by key.
#[derive(Debug)]
pub struct Survey {
    /// All keys that start with the job's prefix, if one glance showed them.
    keys: Option<HashSet<Vec<u8>>>,
    /// Whether any key may have a TTL. If none does, no key that should never expire has one.
    pub expiring: bool,
}

impl Survey {
    pub const UNKNOWN: Self = Self { keys: None, expiring: true };

    /// If not, there is nothing to compare `entries` with.
    pub fn may_hold_any(&self, entries: &Entries) -> bool {
        self.keys.as_ref().is_none_or(|keys| entries.iter().any(|entry| keys.contains(entry.key())))
    }
}

/// Summed over the primaries.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Memory {
    pub used_memory: u64,
    /// `None` where there is no limit.
    pub maxmemory: Option<u64>,
}

impl Redis {
    pub async fn survey(&self, prefix: &str) -> Result<Survey> {
        let nodes = self.everywhere(|node| async move {
            let glance = cmd("SCAN")
                .arg(0)
                .arg("MATCH")
                .arg(glob_of(prefix))
                .arg("COUNT")
                .arg(GLANCE)
                .take();
            let seen: Option<(u64, Vec<Vec<u8>>)> = node.ask_if_allowed(glance).await?;
            let keyspace = info(&node, "keyspace").await?;
            let expiring = keyspace.is_none_or(|all| {
                all.get(&format!("db{}", node.database()))
                    .is_some_and(|line| !line.contains("expires=0,"))
            });
            Ok((seen.filter(|(cursor, _)| *cursor == 0).map(|(_, keys)| keys), expiring))
        });
        let (keys, expiring): (Vec<_>, Vec<_>) = nodes.await?.into_iter().unzip();
        let keys = keys
            .into_iter()
            .collect::<Option<Vec<_>>>()
            .map(|keys| keys.into_iter().flatten().collect());
        Ok(Survey { keys, expiring: expiring.contains(&true) })
    }

    /// `None` if the user may not ask.
    pub async fn memory(&self) -> Result<Option<Memory>> {
        let nodes = self.everywhere(|node| async move { info(&node, "memory").await }).await?;
        let sum = |field: &str, valid: fn(&u64) -> bool| -> Option<u64> {
            nodes.iter().map(|info| info.as_ref()?.get(field)?.parse().ok().filter(valid)).sum()
        };
        let maxmemory = sum("maxmemory", |limit| *limit > 0);
        Ok(sum("used_memory", |_| true).map(|used_memory| Memory { used_memory, maxmemory }))
    }

    /// Whether a primary is full and evicts, as far as the user may ask.
    pub async fn is_crowded(&self) -> Result<bool> {
        let nodes = self.everywhere(|node| async move { info(&node, "memory").await }).await?;
        Ok(nodes.into_iter().flatten().any(|info| {
            let [used, limit] =
                ["used_memory", "maxmemory"].map(|field| info.get(field)?.parse::<u64>().ok());
            info.get("maxmemory_policy").is_some_and(|policy| policy != "noeviction")
                && used.zip(limit).is_some_and(|(used, limit)| limit > 0 && used >= limit / 4 * 3)
        }))
    }

    /// The eviction policy of a primary that may evict keys without a TTL, if the user may ask.
    pub async fn policy_that_evicts_all(&self) -> Result<Option<String>> {
        let nodes = self.everywhere(|node| async move { info(&node, "memory").await }).await?;
        let mut policies = nodes.into_iter().filter_map(|info| info?.remove("maxmemory_policy"));
        Ok(policies.find(|policy| policy.starts_with("allkeys")))
    }

    /// The TTL of each of `keys`, or `None` if there is no such key.
    pub async fn ttls(&self, keys: &[&[u8]]) -> Result<Vec<Option<Ttl>>> {
        let ask = |node: Arc<Node>, share: Vec<usize>| async move {
            let mut questions = redis::pipe();
            share.iter().for_each(|&index| _ = questions.cmd("PTTL").arg(keys[index]));
            node.ask_all::<i64>(&questions).await
        };
        let ttl = |millis| {
            if millis == -1 {
                Some(Ttl::Never)
            } else {
                u64::try_from(millis).ok().map(Ttl::Millis)
            }
        };
        Ok(self.scatter(keys, ask).await?.into_iter().map(ttl).collect())
    }

    /// Fails if `key` may not be written, or its primary takes no writes. It changes nothing.
    pub async fn probe_write(&self, key: &[u8]) -> Result<()> {
        // It would insert before a member that no list has.
        let absent = &format!("{:032x}", fastrand::u128(..));
        self.scatter(&[key], |node, share| async move {
            match node
                .ask(redis::pipe().cmd("LINSERT").arg(key).arg("BEFORE").arg(absent).arg(""))
                .await?
                .pop()
            {
                Some(Value::ServerError(error)) if error.code() == "WRONGTYPE" => Ok(share),
                reply => node.check(&reply.unwrap_or_default()).map(|()| share),
            }
        })
        .await
        .map(drop)
    }

    pub async fn probe(&self) -> Result<()> {
        let nodes = self.everywhere(|node| async move { node.ask_one::<()>(cmd("PING")).await });
        nodes.await.map(drop)
    }
}

pub(super) async fn info(
    node: &Node,
    section: &str,
) -> Result<Option<HashMap<String, String>>, Fault> {
    let text: Option<String> = node.ask_if_allowed(cmd("INFO").arg(section).take()).await?;
    let field = |line: &str| line.split_once(':').map(|(name, value)| (name.into(), value.into()));
    Ok(text.map(|text| text.lines().filter_map(field).collect()))
}

/// The pattern for keys that start with exactly `prefix`.
pub(super) fn glob_of(prefix: &str) -> String {
    let mut glob = String::new();
    for letter in prefix.chars() {
        glob.extend("*?[]\\".contains(letter).then_some('\\'));
        glob.push(letter);
    }
    glob + "*"
}
