//! Redis and Valkey, as one node or as a Cluster.
//!
//! Every operation takes a batch of keys, splits it by primary, and asks the primaries in
//! parallel. Each is safe to repeat, and is repeated a few times after a passing fault. The client
//! library never reconnects or resends by itself.

mod commit;
mod compare;
mod fault;
mod fence;
mod filter;
mod node;
mod pieces;
mod publish;
mod purge;
mod read;
mod slot;
mod staged;
mod stamp;
mod survey;
mod topology;

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared, join_all, try_join_all};
use parking_lot::Mutex;

pub use commit::{Urgency, Write};
pub use compare::{Care, Pace};
pub use fence::{Epochs, Fence, Pass, Passage};
pub use filter::{ADD, Anchor, CHECK, Loading, Occupant, Staged};
pub use node::NodeId;
pub use purge::{Mark, Stroke};
pub use stamp::{Claimed, Heartbeat, Stamped};
pub use survey::{Memory, Survey};

use crate::config::CacheConfig;
use crate::model::Result;
use fault::Fault;
use node::Node;
use topology::{Seeds, Topology};

/// The waits between attempts. The first is for a connection that broke while it was idle.
const BACKOFF: [Duration; 4] = [
    Duration::ZERO,
    Duration::from_millis(100),
    Duration::from_millis(400),
    Duration::from_millis(1000),
];
/// No attempt starts later than this after the first: a frozen server uses up a timeout each time.
const PATIENCE: Duration = Duration::from_secs(8);

/// One look for the primaries, which everyone who needs them meanwhile waits for.
type Discovery = Shared<BoxFuture<'static, Result<Arc<Topology>, Fault>>>;

pub struct Cache {
    name: String,
    namespace: String,
    seeds: Arc<Seeds>,
    discovery: Mutex<Option<Discovery>>,
}

impl Cache {
    /// Connects only when first used.
    pub fn new(name: &str, config: &CacheConfig, namespace: &str) -> Self {
        Self {
            name: name.to_owned(),
            namespace: namespace.to_owned(),
            seeds: Arc::new(Seeds::new(config.server.clone())),
            discovery: Mutex::new(None),
        }
    }

    /// Runs `attempt` until it succeeds, fails for good, or has been tried often enough.
    async fn retrying<T, F>(&self, attempt: impl Fn(Arc<Topology>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, Fault>>,
    {
        self.retrying_after(&BACKOFF, attempt).await
    }

    async fn retrying_after<T, F>(
        &self,
        backoff: &[Duration],
        attempt: impl Fn(Arc<Topology>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T, Fault>>,
    {
        let (began, mut backoff) = (tokio::time::Instant::now(), backoff.iter().copied());
        loop {
            let discovery = self.discovery();
            let fault = match discovery.clone().await {
                Ok(topology) => match attempt(topology).await {
                    Ok(outcome) => return Ok(outcome),
                    Err(fault) => fault,
                },
                Err(fault) => {
                    self.forget(&discovery);
                    fault
                }
            };
            if matches!(fault, Fault::Link(_)) {
                self.forget(&discovery);
            }
            match backoff.next() {
                Some(wait) if !matches!(fault, Fault::Final(_)) && began.elapsed() < PATIENCE => {
                    tokio::time::sleep(wait).await;
                }
                _ => return Err(fault.into_error().within(format_args!("cache `{}`", self.name))),
            }
        }
    }

    /// Runs `work` on every primary.
    async fn everywhere<T, F>(&self, work: impl Fn(Arc<Node>) -> F) -> Result<Vec<T>>
    where
        F: Future<Output = Result<T, Fault>>,
    {
        self.retrying(|topology| all_of(topology.nodes().iter().cloned().map(&work).collect()))
            .await
    }

    /// Gives each primary the indices of its own `keys`. `work` has one answer for each index, and
    /// the answers come back in the order of `keys`.
    async fn scatter<T, F>(
        &self,
        keys: &[&[u8]],
        work: impl Fn(Arc<Node>, Vec<usize>) -> F,
    ) -> Result<Vec<T>>
    where
        F: Future<Output = Result<Vec<T>, Fault>>,
    {
        self.scatter_after(&BACKOFF, keys, work).await
    }

    /// Runs `work` on the primary of `key`.
    async fn at_home<T, F>(&self, key: &[u8], work: impl Fn(Arc<Node>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, Fault>>,
    {
        let work = &work;
        self.retrying(
            |topology| async move { work(topology.split(&[key])?.swap_remove(0).0).await },
        )
        .await
    }

    async fn scatter_after<T, F>(
        &self,
        backoff: &[Duration],
        keys: &[&[u8]],
        work: impl Fn(Arc<Node>, Vec<usize>) -> F,
    ) -> Result<Vec<T>>
    where
        F: Future<Output = Result<Vec<T>, Fault>>,
    {
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let work = &work;
        self.retrying_after(backoff, |topology| async move {
            let shares = topology.split(keys)?;
            let order: Vec<usize> = shares.iter().flat_map(|(_, share)| share).copied().collect();
            let answers = try_join_all(shares.into_iter().map(|(node, share)| work(node, share)));
            let mut answers: Vec<_> =
                order.into_iter().zip(answers.await?.into_iter().flatten()).collect();
            if answers.len() != keys.len() {
                return Err(Fault::garbled());
            }
            answers.sort_by_key(|(index, _)| *index);
            Ok(answers.into_iter().map(|(_, answer)| answer).collect())
        })
        .await
    }

    fn discovery(&self) -> Discovery {
        let mut current = self.discovery.lock();
        current.get_or_insert_with(|| self.seeds.clone().discover().boxed().shared()).clone()
    }

    /// Drops the connections that `discovery` led to, unless someone has already.
    fn forget(&self, discovery: &Discovery) {
        let mut current = self.discovery.lock();
        current.take_if(|current| current.ptr_eq(discovery));
    }
}

/// Waits for every one of `attempts`, so that a primary that is away keeps no other from its part.
async fn all_of<T>(attempts: Vec<impl Future<Output = Result<T, Fault>>>) -> Result<Vec<T>, Fault> {
    join_all(attempts).await.into_iter().collect()
}
