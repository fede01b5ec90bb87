//! The primaries as they were last found, and which of them has a key.

use std::sync::Arc;

use futures_util::future::try_join_all;
use redis::{Pipeline, Value};
use tokio::time::Instant;

use super::cluster::{self, Slots};
use super::fault::Fault;
use super::locator::Locator;
use super::node::Node;
use super::slot;
use crate::config::HostPort;
use crate::model::Error;

/// A primary, and the indices of the keys that are its own.
type Share = (Arc<Node>, Vec<usize>);

/// What a deployment says of itself.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum Layout {
    Single,
    /// The primary that the Sentinels name.
    Elected(HostPort),
    Cluster(Slots),
}

pub(super) struct Topology {
    pub layout: Layout,
    pub found: Instant,
    /// On a Cluster, in the order of its primaries.
    nodes: Vec<Arc<Node>>,
}

impl Topology {
    pub fn new(layout: Layout, nodes: Vec<Arc<Node>>) -> Self {
        Self { layout, found: Instant::now(), nodes }
    }

    pub fn nodes(&self) -> &[Arc<Node>] {
        &self.nodes
    }

    /// The indices of `keys`, by primary.
    pub fn split(&self, keys: &[&[u8]]) -> Result<Vec<Share>, Fault> {
        let Layout::Cluster(slots) = &self.layout else {
            return Ok(vec![(self.nodes[0].clone(), (0..keys.len()).collect())]);
        };
        let mut shares = vec![Vec::new(); self.nodes.len()];
        for (index, key) in keys.iter().enumerate() {
            let unserved = || {
                let error = Error::passing(format!("no node serves slot {}", slot::of(key)));
                Fault::Link(error.help("see `redis-cli --cluster check`"))
            };
            shares[slots.owner(slot::of(key)).ok_or_else(unserved)?].push(index);
        }
        Ok(self.nodes.iter().cloned().zip(shares).filter(|(_, share)| !share.is_empty()).collect())
    }

    /// As [`Self::split`], after asking each primary which of its keys it has handed on.
    pub async fn locate(&self, keys: &[&[u8]], locator: &Locator) -> Result<Vec<Share>, Fault> {
        let Layout::Cluster(slots) = &self.layout else { return self.split(keys) };
        let asking = self.split(keys)?.into_iter().map(|(node, share)| async move {
            let mut questions = Pipeline::with_capacity(share.len());
            share.iter().for_each(|&index| _ = questions.cmd("EXISTS").arg(keys[index]));
            node.ask(&questions).await.map(|replies| (node, share, replies))
        });
        let (mut shares, mut handed_on) = (Vec::new(), Vec::<(HostPort, Vec<usize>)>::new());
        for (node, share, replies) in try_join_all(asking).await? {
            let mut kept = Vec::new();
            for (index, reply) in share.into_iter().zip(replies) {
                let redirect = if let Value::ServerError(error) = reply {
                    slots.redirect(&error)
                } else {
                    None
                };
                match redirect.map(|to| (handed_on.iter().position(|(known, _)| *known == to), to))
                {
                    None => kept.push(index),
                    Some((Some(known), _)) => handed_on[known].1.push(index),
                    Some((None, to)) => handed_on.push((to, vec![index])),
                }
            }
            shares.extend((!kept.is_empty()).then_some((node, kept)));
        }
        for (address, share) in handed_on {
            let node = match slots.primaries().iter().position(|primary| *primary == address) {
                Some(known) => self.nodes[known].importing(),
                None => locator.slotless(address)?.importing(),
            };
            shares.push((node.into(), share));
        }
        Ok(shares)
    }

    /// Whether a slot may be on its way between two primaries.
    pub async fn is_migrating(&self) -> Result<bool, Fault> {
        let primaries = self.nodes.iter().filter(|node| !node.is_single());
        Ok(try_join_all(Vec::from_iter(primaries.map(|node| cluster::is_exporting(node))))
            .await?
            .contains(&true))
    }
}
