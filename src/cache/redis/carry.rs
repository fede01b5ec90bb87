//! Keeping a resharding from looking like a flush.
//!
//! A primary's stamp and mark leave with the slot that they are in, and a new primary has none.
//! Where no data can have been lost meanwhile, they are copied to where they are looked for now.

use std::collections::HashMap;
use std::sync::Arc;

use redis::{Value, cmd, pipe};

use super::cluster::Slots;
use super::fault::Fault;
use super::locator::briefly;
use super::node::Node;
use super::slot;
use crate::config::HostPort;

const CARRY: &str = include_str!("carry.lua");

pub(super) type Primaries = HashMap<HostPort, Arc<Node>>;

/// A stamp, the installation that it is of, and a mark.
type Record = (i64, String, i64);

pub(super) struct Resharding<'a> {
    pub namespace: &'a str,
    /// The earlier primaries whose connections have lasted, and how many there were in all.
    pub before: &'a Primaries,
    pub count_before: usize,
    pub now: &'a Primaries,
    pub slots: &'a Slots,
}

impl Resharding<'_> {
    pub async fn carry_over(&self) -> Result<(), Fault> {
        // Otherwise a newcomer may be a replica that was promoted.
        let none_has_left = self.before.len() == self.count_before
            && self.before.keys().all(|address| self.now.contains_key(address));
        for (address, node) in self.now {
            let givers = match self.before.get(address) {
                Some(old) if old.id != node.id => vec![old],
                None if none_has_left => self.before.values().collect(),
                _ => continue,
            };
            let mut records = Vec::new();
            for giver in givers {
                records.push(self.record_of(giver).await?);
            }
            let mark = records.iter().map(|(_, _, mark)| *mark).min();
            if let Some(((stamp, id, _), mark)) = records.into_iter().min().zip(mark) {
                let mut carry = cmd("EVAL");
                carry.arg(CARRY).arg(2).arg(&self.keys_of(node)).arg(id).arg(stamp).arg(mark);
                briefly(node, node.ask_one::<()>(carry)).await?;
            }
        }
        Ok(())
    }

    async fn record_of(&self, old: &Node) -> Result<Record, Fault> {
        // This fails if it has restarted.
        briefly(old, old.ask_one::<()>(cmd("PING"))).await?;
        let [state, applied] = self.keys_of(old);
        let owner = self.slots.owner(slot::of(state.as_bytes()));
        let Some(holder) = owner.and_then(|owner| self.now.get(&self.slots.primaries()[owner]))
        else {
            return Ok(Record::default());
        };
        let mut read = pipe();
        read.hget(&state, "stamp").hget(&state, "id").get(&applied);
        let (stamp, id, mark): (Option<_>, Option<_>, Option<_>) =
            holder.parse(Value::Array(briefly(holder, holder.ask(&read)).await?))?;
        Ok((stamp.unwrap_or(0), id.unwrap_or_default(), mark.unwrap_or(0)))
    }

    fn keys_of(&self, node: &Node) -> [String; 2] {
        [node.stamp_key(self.namespace), node.mark_key(self.namespace)]
    }
}
