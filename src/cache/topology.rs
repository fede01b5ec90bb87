//! Finding the primaries, from the address of any one node.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use redis::io::tcp::TcpSettings;
use redis::{Client, ConnectionAddr, IntoConnectionInfo, RedisResult, TlsCertificates, Value, cmd};
use secrecy::ExposeSecret;

use super::fault::Fault;
use super::node::Node;
use super::slot;
use crate::config::Server;
use crate::model::Error;

type HostPort = (String, u16);

/// Slots from the first to the last, and their primary.
type SlotRange = (u16, u16, HostPort);

/// A primary, and the indices of the keys that are its own.
type Share = (Arc<Node>, Vec<usize>);

/// Where to ask: the configured node, and then the primaries that were last seen.
pub(super) struct Seeds {
    server: Server,
    seen: Mutex<Vec<HostPort>>,
}

impl Seeds {
    pub fn new(server: Server) -> Self {
        Self { server, seen: Mutex::default() }
    }

    pub async fn discover(self: Arc<Self>) -> Result<Arc<Topology>, Fault> {
        let first = self.discover_at(None).await;
        if matches!(first, Err(Fault::Link(_))) {
            let seen = self.seen.lock().clone();
            for other in seen {
                if let Ok(topology) = self.discover_at(Some(other)).await {
                    return Ok(topology);
                }
            }
        }
        first
    }

    async fn discover_at(&self, at: Option<HostPort>) -> Result<Arc<Topology>, Fault> {
        let host =
            at.as_ref().map_or(self.server.address.expose().host_str(), |(host, _)| Some(host));
        let host = host.unwrap_or_default().trim_matches(['[', ']']).to_owned();
        let mut seed = self.node(at)?;
        let hello =
            seed.ask_if_allowed::<HashMap<String, Value>>(cmd("HELLO").arg(2).take()).await?;
        let mode = hello.and_then(|mut hello| hello.remove("mode"));
        if mode != Some(Value::BulkString(b"cluster".into())) {
            let known =
                seed.ask_if_allowed::<Vec<Value>>(cmd("COMMAND").arg("INFO").arg("MSETEX").take());
            seed.has_msetex = matches!(known.await?.as_deref(), Some([Value::Array(_)]));
            return Ok(Arc::new(Topology { nodes: vec![Arc::new(seed)], cluster: None }));
        }

        let ranges = slot_ranges(&seed, &host).await?;
        let (mut nodes, mut addresses) = (Vec::new(), Vec::new());
        let mut owners = vec![None; usize::from(slot::SLOTS)];
        for (first, last, address) in &ranges {
            let owner = addresses.iter().position(|known| known == address).unwrap_or(nodes.len());
            if owner == nodes.len() {
                let mut node = self.node(Some(address.clone()))?;
                node.tag = Some(slot::tag_for(*first));
                nodes.push(Arc::new(node));
                addresses.push(address.clone());
            }
            owners[usize::from(*first)..=usize::from(*last)].fill(Some(owner));
        }
        *self.seen.lock() = addresses;
        Ok(Arc::new(Topology { nodes, cluster: Some(Cluster { seed, host, ranges, owners }) }))
    }

    fn node(&self, at: Option<HostPort>) -> Result<Node, Fault> {
        let address = self.server.address.to_string();
        self.client(at).map(Node::new).map_err(|error| Fault::of_client(&address, &error))
    }

    fn client(&self, at: Option<HostPort>) -> RedisResult<Client> {
        let info = self.server.address.expose().clone().into_connection_info()?;
        let mut address = info.addr().clone();
        if let (
            Some(at),
            ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. },
        ) = (at, &mut address)
        {
            (*host, *port) = at;
        }
        let mut settings =
            info.redis_settings().clone().set_protocol(redis::ProtocolVersion::RESP2);
        if let Some(username) = &self.server.login.username {
            settings = settings.set_username(username);
        }
        if let Some(password) = &self.server.login.password {
            settings = settings.set_password(password.expose_secret());
        }
        let info = info
            .set_addr(address)
            .set_redis_settings(settings.set_skip_set_lib_name())
            .set_tcp_settings(TcpSettings::default().set_nodelay(true));
        match &self.server.login.ca_file {
            None => Client::open(info),
            Some(path) => {
                let root_cert = Some(std::fs::read(path)?);
                Client::build_with_tls(info, TlsCertificates { client_tls: None, root_cert })
            }
        }
    }
}

pub(super) struct Topology {
    nodes: Vec<Arc<Node>>,
    cluster: Option<Cluster>,
}

struct Cluster {
    /// The node that was asked, and its host.
    seed: Node,
    host: String,
    ranges: Vec<SlotRange>,
    /// For each slot, the index of its primary.
    owners: Vec<Option<usize>>,
}

impl Topology {
    pub fn nodes(&self) -> &[Arc<Node>] {
        &self.nodes
    }

    /// The indices of `keys`, by primary.
    pub fn split(&self, keys: &[&[u8]]) -> Result<Vec<Share>, Fault> {
        let mut shares = vec![Vec::new(); self.nodes.len()];
        for (index, key) in keys.iter().enumerate() {
            let owner =
                self.cluster.as_ref().map_or(Some(0), |all| all.owners[usize::from(slot::of(key))]);
            let unserved = || {
                let error = Error::passing(format!("no node serves slot {}", slot::of(key)));
                Fault::Link(error.help("see `redis-cli --cluster check`"))
            };
            shares[owner.ok_or_else(unserved)?].push(index);
        }
        Ok(self.nodes.iter().cloned().zip(shares).filter(|(_, share)| !share.is_empty()).collect())
    }

    /// Fails if slots have moved since the primaries were found.
    pub async fn confirm(&self) -> Result<(), Fault> {
        match &self.cluster {
            Some(known) if slot_ranges(&known.seed, &known.host).await? != known.ranges => {
                Err(Fault::Link(Error::passing("the Cluster's slots are moving")))
            }
            _ => Ok(()),
        }
    }
}

/// The Cluster's slots in order, as `node`, which is on `host`, sees them.
async fn slot_ranges(node: &Node, host: &str) -> Result<Vec<SlotRange>, Fault> {
    let reply: Vec<Vec<Value>> = node.ask_one(cmd("CLUSTER").arg("SLOTS").take()).await?;
    let range = |range: &Vec<Value>| {
        let [Value::Int(first), Value::Int(last), Value::Array(primary), ..] = &range[..] else {
            return None;
        };
        let [named, Value::Int(port), ..] = &primary[..] else { return None };
        // A node that does not know its address means the one that it was reached at.
        let host = match named {
            Value::BulkString(name) if !matches!(&name[..], b"" | b"?") => {
                str::from_utf8(name).ok()?
            }
            _ => host,
        };
        let [first, last, port] = [first, last, port].map(|number| u16::try_from(*number).ok());
        Some((first?, last?, (host.to_owned(), port?)))
            .filter(|(first, last, _)| first <= last && *last < slot::SLOTS)
    };
    let mut ranges: Vec<_> =
        reply.iter().map(range).collect::<Option<_>>().ok_or_else(Fault::garbled)?;
    ranges.sort();
    if ranges.is_empty() {
        let error = Error::passing(format!("{} is in a Cluster that has no slots", node.address));
        return Err(Fault::Link(error.help("see `redis-cli --cluster create`")));
    }
    Ok(ranges)
}
