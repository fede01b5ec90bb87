//! Finding the primaries, and noticing when they change.
//!
//! A primary that was failed over need not say so: it may be frozen, or not have heard yet. So
//! where there can be failovers, a task keeps asking others, and ends all waiting for such a one.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use redis::{Value, cmd};
use tokio::time::{Instant, sleep, timeout};

use super::carry::{Primaries, Resharding};
use super::cluster::Slots;
use super::dialer::Dialer;
use super::fault::Fault;
use super::node::{Node, Seat};
use super::sentinel::Electorate;
use super::slot;
use super::topology::{Layout, Topology};
use crate::config::{HostPort, Sentinels, Server};
use crate::model::Error;

/// How often the layout is asked for, and how long a server may take over that before another is.
const PERIOD: Duration = Duration::from_millis(400);
const BRIEFLY: Duration = Duration::from_millis(1500);
/// With no word from a Sentinel for this long, the primary may have been replaced unseen.
const UNCONFIRMED: Duration = Duration::from_secs(2);

/// One look for the primaries, which everyone who needs them meanwhile waits for.
type Discovery = Shared<BoxFuture<'static, Result<Arc<Topology>, Fault>>>;

pub(super) struct Locator {
    server: Server,
    sentinels: Option<(Sentinels, Electorate)>,
    namespace: String,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    discovery: Option<Discovery>,
    /// The primaries whose connections are good, so that what was learned over them still holds.
    kept: Primaries,
    /// How many there were when they were last found.
    count: usize,
    /// A Cluster's nodes, with the one to ask first at the front.
    members: Vec<HostPort>,
    /// The servers that are asked for the layout, each until it fails.
    scouts: HashMap<HostPort, Arc<Node>>,
    is_watched: bool,
}

impl Locator {
    pub fn new(
        server: &Server,
        others: &[HostPort],
        sentinels: Option<&Sentinels>,
        namespace: &str,
    ) -> Arc<Self> {
        let sentinels =
            sentinels.map(|sentinels| (sentinels.clone(), Electorate::new(&sentinels.primary)));
        Arc::new(Self {
            server: server.clone(),
            sentinels,
            namespace: namespace.to_owned(),
            known: Known { members: others.to_vec(), ..Known::default() }.into(),
        })
    }

    pub fn discovery(self: &Arc<Self>) -> Discovery {
        let locator = Arc::downgrade(self);
        let discover =
            async move { locator.upgrade().ok_or_else(Fault::garbled)?.discover().await };
        self.known.lock().discovery.get_or_insert_with(|| discover.boxed().shared()).clone()
    }

    /// Gives up the layout that `discovery` found, unless someone has already.
    pub fn look_again(&self, discovery: &Discovery) {
        self.known.lock().discovery.take_if(|current| current.ptr_eq(discovery));
    }

    /// As [`Self::look_again`], and drops the connections too.
    pub fn start_afresh(&self, discovery: &Discovery) {
        let mut known = self.known.lock();
        if known.discovery.take_if(|current| current.ptr_eq(discovery)).is_some() {
            known.kept.clear();
        }
    }

    /// Whether it is known to be a deployment whose keys can come to be on another server.
    pub fn can_move(&self) -> bool {
        self.known.lock().is_watched
    }

    /// Fails if the layout is known not to be that of `topology` any more, or to be about to change.
    pub async fn confirm(&self, topology: &Topology) -> Result<(), Fault> {
        if topology.layout == Layout::Single {
            return Ok(());
        }
        match self.layout().await {
            Ok(layout) if layout != topology.layout => {
                Err(Fault::moving("the primaries keep changing".into()))
            }
            Err(undecided @ Fault::Moved(_)) => Err(undecided),
            _ => Ok(()),
        }
    }

    pub fn slotless(&self, address: HostPort) -> Result<Node, Fault> {
        node(&self.server, Some(&address), Seat::Slotless)
    }

    async fn discover(self: Arc<Self>) -> Result<Arc<Topology>, Fault> {
        if let Some(sentinels) = &self.sentinels {
            let address = self.choice_of(sentinels).await?;
            let nodes = HashMap::from([(address.clone(), self.elected(&address).await?)]);
            return Ok(self.adopt(Layout::Elected(address), nodes));
        }
        let slots = match self.members_slots().await {
            Some(slots) => slots,
            None => {
                let seed = node(&self.server, None, Seat::Single)?;
                if hello(&seed, "mode").await?.is_none_or(|mode| mode != "cluster") {
                    return Ok(
                        Topology::new(Layout::Single, vec![with_commands(seed).await?]).into()
                    );
                }
                let host = self.server.address.expose().host_str().unwrap_or_default();
                Slots::ask(&seed, host.trim_matches(['[', ']'])).await?
            }
        };
        let (before, count_before) = {
            let known = self.known.lock();
            (known.kept.clone(), known.count)
        };
        let now = self.primaries(&slots)?;
        Resharding {
            namespace: &self.namespace,
            before: &before,
            count_before,
            now: &now,
            slots: &slots,
        }
        .carry_over()
        .await?;
        Ok(self.adopt(Layout::Cluster(slots), now))
    }

    fn adopt(self: &Arc<Self>, layout: Layout, nodes: Primaries) -> Arc<Topology> {
        let mut in_order = Vec::from_iter(nodes.clone());
        in_order.sort_by(|a, b| a.0.cmp(&b.0));
        let mut known = self.known.lock();
        (known.count, known.kept) = (nodes.len(), nodes);
        if !std::mem::replace(&mut known.is_watched, true) {
            tokio::spawn(watch(Arc::downgrade(self)));
        }
        Topology::new(layout, in_order.into_iter().map(|(_, node)| node).collect()).into()
    }

    fn primaries(&self, slots: &Slots) -> Result<Primaries, Fault> {
        let mut known = self.known.lock();
        let first = known.members.first().filter(|first| slots.members.contains(first)).cloned();
        let others = slots.members.iter().filter(|member| Some(*member) != first.as_ref());
        known.members = first.iter().chain(others).cloned().collect();
        let primary = |(index, address): (usize, &HostPort)| {
            let seat = Seat::anchored(
                &self.namespace,
                slot::first_number(|slot| slots.owner(slot) == Some(index)),
            );
            let node = match known.kept.get(address).filter(|kept| kept.seat == seat) {
                Some(kept) => kept.clone(),
                None => node(&self.server, Some(address), seat)?.into(),
            };
            Ok((address.clone(), node))
        };
        slots.primaries().iter().enumerate().map(primary).collect()
    }

    async fn elected(&self, address: &HostPort) -> Result<Arc<Node>, Fault> {
        let primary = node(&self.server, Some(address), Seat::Single)?;
        match briefly(&primary, hello(&primary, "role")).await? {
            Some(role) if role != "master" => Err(Fault::Link(Error::passing(format!(
                "the Sentinels name {}, which is a {role}",
                primary.address
            )))),
            _ => with_commands(primary).await,
        }
    }

    /// What the Sentinels or the Cluster say now.
    async fn layout(&self) -> Result<Layout, Fault> {
        match &self.sentinels {
            Some(sentinels) => self.choice_of(sentinels).await.map(Layout::Elected),
            None => self.members_slots().await.map(Layout::Cluster).ok_or_else(Fault::garbled),
        }
    }

    async fn choice_of(&self, sentinels: &(Sentinels, Electorate)) -> Result<HostPort, Fault> {
        let (Sentinels { server, addresses, .. }, electorate) = sentinels;
        let scouts: Vec<_> = addresses
            .iter()
            .map(|address| self.scout(server, address))
            .collect::<Result<_, _>>()?;
        electorate.primary(&scouts).await
    }

    /// From the first of the Cluster's known nodes that answers.
    async fn members_slots(&self) -> Option<Slots> {
        let members = self.known.lock().members.clone();
        for address in members {
            let scout = self.scout(&self.server, &address).ok()?;
            if let Ok(slots) = briefly(&scout, Slots::ask(&scout, &address.0)).await {
                return Some(slots);
            }
            let mut known = self.known.lock();
            known.scouts.remove(&address);
            known.members.sort_by_key(|member| *member == address);
        }
        None
    }

    fn scout(&self, server: &Server, address: &HostPort) -> Result<Arc<Node>, Fault> {
        let mut known = self.known.lock();
        let scout = known
            .scouts
            .get(address)
            .cloned()
            .map_or_else(|| node(server, Some(address), Seat::Single).map(Arc::new), Ok)?;
        known.scouts.insert(address.clone(), scout.clone());
        Ok(scout)
    }
}

/// Keeps the layout up to date, for as long as the cache is in use.
async fn watch(locator: Weak<Locator>) {
    let mut confirmed = Instant::now();
    while let Some(locator) = sleep(PERIOD).map(|()| locator.upgrade()).await {
        let Some(discovery) = locator.known.lock().discovery.clone() else { continue };
        let Some(Ok(topology)) = discovery.peek() else { continue };
        let layout = match locator.layout().await {
            Err(Fault::Link(_) | Fault::Final(_))
                if locator.sentinels.is_some()
                    && confirmed.max(topology.found).elapsed() > UNCONFIRMED =>
            {
                None
            }
            Err(_) => continue,
            Ok(layout) => Some(layout),
        };
        confirmed = Instant::now();
        if layout.as_ref() == Some(&topology.layout) {
            continue;
        }
        let is_primary = |address: &HostPort| match &layout {
            Some(Layout::Cluster(slots)) => slots.primaries().contains(address),
            Some(Layout::Elected(primary)) => primary == address,
            Some(Layout::Single) | None => false,
        };
        locator.look_again(&discovery);
        for (_, demoted) in locator.known.lock().kept.extract_if(|address, _| !is_primary(address))
        {
            tracing::warn!("{} is no longer known to be a primary", demoted.address);
            demoted.retired.cancel();
        }
    }
}

/// For a question that another server can answer as well.
pub(super) async fn briefly<T>(
    node: &Node,
    question: impl Future<Output = Result<T, Fault>>,
) -> Result<T, Fault> {
    let silent = |_| Fault::Link(Error::passing(format!("{} does not answer", node.address)));
    timeout(BRIEFLY, question).await.map_err(silent)?
}

/// A field of `HELLO`, which every user may call, unless a proxy refuses it.
async fn hello(node: &Node, field: &str) -> Result<Option<String>, Fault> {
    let fields = node.ask_if_allowed::<HashMap<String, Value>>(cmd("HELLO").arg(2).take()).await?;
    fields.and_then(|mut fields| fields.remove(field)).map(|value| node.parse(value)).transpose()
}

async fn with_commands(mut node: Node) -> Result<Arc<Node>, Fault> {
    let known = node.ask_if_allowed::<Vec<Value>>(cmd("COMMAND").arg("INFO").arg("MSETEX").take());
    node.has_msetex = matches!(known.await?.as_deref(), Some([Value::Array(_)]));
    Ok(node.into())
}

/// `server`, or one with its settings `at` another address.
fn node(server: &Server, at: Option<&HostPort>, seat: Seat) -> Result<Node, Fault> {
    Dialer::new(server, at).map(|dialer| Node::new(dialer, seat))
}
