//! What can be learned of a cache as a whole, cheaply.

use std::collections::HashMap;

use redis::cmd;
use serde::Serialize;

use super::Cache;
use super::fault::Fault;
use super::node::Node;
use crate::model::Result;

/// How many keys one `SCAN` may look at: well under a millisecond's worth.
const GLANCE: usize = 500;

/// What a run need not ask key by key. Where in doubt, both are `true`.
#[derive(Clone, Copy, Debug)]
pub struct Survey {
    /// Whether any key starts with the job's prefix. If none does, there is nothing to compare.
    pub occupied: bool,
    /// Whether any key has a TTL. If none does, no key that should never expire has one.
    pub expiring: bool,
}

/// Summed over the primaries.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Memory {
    pub used_memory: u64,
    /// `None` where there is no limit.
    pub maxmemory: Option<u64>,
}

impl Cache {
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
            Ok(Survey { occupied: seen != Some((0, Vec::new())), expiring })
        });
        let nodes = nodes.await?;
        Ok(Survey {
            occupied: nodes.iter().any(|node| node.occupied),
            expiring: nodes.iter().any(|node| node.expiring),
        })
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

    /// Connects to every primary, and returns how many there are.
    pub async fn probe(&self) -> Result<usize> {
        let nodes = self.everywhere(|node| async move { node.ask_one::<()>(cmd("PING")).await });
        Ok(nodes.await?.len())
    }
}

async fn info(node: &Node, section: &str) -> Result<Option<HashMap<String, String>>, Fault> {
    let text: Option<String> = node.ask_if_allowed(cmd("INFO").arg(section).take()).await?;
    let field = |line: &str| line.split_once(':').map(|(name, value)| (name.into(), value.into()));
    Ok(text.map(|text| text.lines().filter_map(field).collect()))
}

/// The pattern for keys that start with exactly `prefix`.
fn glob_of(prefix: &str) -> String {
    let mut glob = String::new();
    for letter in prefix.chars() {
        glob.extend("*?[]\\".contains(letter).then_some('\\'));
        glob.push(letter);
    }
    glob + "*"
}
