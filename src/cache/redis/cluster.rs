//! What a Cluster's nodes say of its slots.

use redis::{ServerError, Value, cmd};

use super::fault::Fault;
use super::node::Node;
use super::slot;
use crate::config::HostPort;
use crate::model::Error;

#[derive(Clone)]
pub(super) struct Slots {
    /// Sorted.
    primaries: Vec<HostPort>,
    /// For each slot, the index of its primary.
    owners: Vec<Option<u16>>,
    /// Replicas too.
    pub members: Vec<HostPort>,
    /// That of the node which was asked. One that does not know its own means that.
    host: String,
}

impl PartialEq for Slots {
    fn eq(&self, other: &Self) -> bool {
        (&self.primaries, &self.owners) == (&other.primaries, &other.owners)
    }
}

impl Eq for Slots {}

impl Slots {
    /// As `node`, which is on `host`, sees them.
    pub async fn ask(node: &Node, host: &str) -> Result<Self, Fault> {
        let reply: Vec<Vec<Value>> = node.ask_one(cmd("CLUSTER").arg("SLOTS").take()).await?;
        let member = |member: &Value| {
            let [named, Value::Int(port), ..] = member.as_sequence()? else { return None };
            let named =
                if let Value::BulkString(name) = named { str::from_utf8(name).ok()? } else { "" };
            Some((host_or(named, host), u16::try_from(*port).ok()?))
        };
        let range = |range: &Vec<Value>| {
            let [Value::Int(first), Value::Int(last), members @ ..] = &range[..] else {
                return None;
            };
            let members: Vec<_> = members.iter().map(member).collect::<Option<_>>()?;
            let is_sound =
                0 <= *first && first <= last && *last < slot::SLOTS.into() && !members.is_empty();
            is_sound.then_some((*first as usize..=*last as usize, members))
        };
        let ranges: Vec<_> =
            reply.iter().map(range).collect::<Option<_>>().ok_or_else(Fault::garbled)?;
        if ranges.is_empty() {
            let error =
                Error::passing(format!("{} is in a Cluster that has no slots", node.address));
            return Err(Fault::Link(error.help("see `redis-cli --cluster create`")));
        }
        let distinct = |most| {
            let all = ranges.iter().flat_map(|(_, members)| members.iter().take(most).cloned());
            Vec::from_iter(std::collections::BTreeSet::from_iter(all))
        };
        let (primaries, mut owners) = (distinct(1), vec![None; slot::SLOTS.into()]);
        for (range, members) in &ranges {
            owners[range.clone()]
                .fill(primaries.binary_search(&members[0]).ok().map(|index| index as u16));
        }
        Ok(Self { members: distinct(usize::MAX), primaries, owners, host: host.to_owned() })
    }

    pub fn primaries(&self) -> &[HostPort] {
        &self.primaries
    }

    pub fn owner(&self, slot: u16) -> Option<usize> {
        self.owners[usize::from(slot)].map(usize::from)
    }

    /// Where `error` says that a key is.
    pub fn redirect(&self, error: &ServerError) -> Option<HostPort> {
        let (_, address) =
            error.details().filter(|_| matches!(error.code(), "ASK" | "MOVED"))?.split_once(' ')?;
        let (host, port) = address.rsplit_once(':')?;
        Some((host_or(host, &self.host), port.parse().ok()?))
    }
}

fn host_or(named: &str, asked: &str) -> String {
    if matches!(named, "" | "?") { asked } else { named }.to_owned()
}

/// Whether `primary` may be handing a slot on. It fails while that is to a node which has no slot
/// yet, since no scan would come by there.
pub(super) async fn is_exporting(primary: &Node) -> Result<bool, Fault> {
    let Some(nodes) = primary.ask_if_allowed::<String>(cmd("CLUSTER").arg("NODES").take()).await?
    else {
        return Ok(true);
    };
    let heirs =
        Vec::from_iter(nodes.split("->-").skip(1).filter_map(|rest| Some(rest.split_once(']')?.0)));
    // A node's slots come after eight other fields.
    let is_slotless = |line: &str| {
        heirs.iter().any(|id| line.starts_with(id)) && line.split_whitespace().count() <= 8
    };
    if nodes.lines().any(is_slotless) {
        return Err(Fault::moving(format!(
            "{} is handing a new node its first slot",
            primary.address
        )));
    }
    Ok(!heirs.is_empty())
}
