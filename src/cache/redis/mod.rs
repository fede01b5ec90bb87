//! Redis and Valkey, as one node, behind Sentinel or as a Cluster.
//!
//! Every operation takes a batch of keys, splits it by primary, and asks the primaries in
//! parallel. Each is safe to repeat, and is repeated a few times after a passing fault. The client
//! library never reconnects or resends by itself.

mod carry;
mod cluster;
mod commit;
mod compare;
mod connection;
mod dialer;
mod fault;
mod fence;
mod filter;
mod locator;
mod node;
mod permissions;
mod pieces;
mod publish;
mod purge;
mod read;
mod sentinel;
mod slot;
mod staged;
mod stamp;
mod survey;
mod topology;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use tokio::time::{Instant, sleep};

pub use compare::{Care, Pace};
pub use filter::{ADD, Anchor, CHECK, Loading, Occupant, Staged};
pub use purge::Mark;
pub use survey::{Memory, Survey};

use super::{BACKOFF, PATIENCE};
use crate::config::{HostPort, Sentinels, Server};
use crate::model::Result;
use fault::Fault;
use locator::Locator;
use node::Node;
use topology::Topology;

/// The longest wait between two attempts while a slot is moving.
const WHILE_MOVING: Duration = Duration::from_millis(100);

pub struct Redis {
    name: String,
    namespace: String,
    locator: Arc<Locator>,
}

impl Redis {
    /// Connects only when first used. With `sentinels`, they say where the `server` is.
    /// `others` are further nodes of its Cluster.
    pub fn new(
        name: &str,
        server: &Server,
        others: &[HostPort],
        sentinels: Option<&Sentinels>,
        namespace: &str,
    ) -> Self {
        let locator = Locator::new(server, others, sentinels, namespace);
        Self { name: name.to_owned(), namespace: namespace.to_owned(), locator }
    }

    /// Makes sure that the primaries are still those that are known.
    pub async fn confirm(&self) -> Result<()> {
        self.retrying(|topology| async move { self.locator.confirm(&topology).await }).await
    }

    /// Whether keys may have gone from one primary to another since the topology was as `before`.
    async fn has_moved_since(&self, before: &Topology) -> Result<bool> {
        self.confirm().await?;
        self.retrying(
            |now| async move { Ok(now.is_migrating().await? || now.layout != before.layout) },
        )
        .await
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
        let (mut began, mut backoff, mut last) =
            (Instant::now(), backoff.iter().copied(), None::<Arc<Topology>>);
        loop {
            let discovery = self.locator.discovery();
            let (fault, is_known) = match discovery.clone().await {
                Ok(topology) => match attempt(topology.clone()).await {
                    Ok(outcome) => return Ok(outcome),
                    Err(fault) => {
                        let has_changed = last
                            .replace(topology.clone())
                            .is_some_and(|last| last.layout != topology.layout);
                        if has_changed && matches!(fault, Fault::Moved(_)) {
                            // A resharding that gets on is waited for, however many slots it has.
                            began = Instant::now();
                        }
                        (fault, true)
                    }
                },
                Err(fault) => (fault, false),
            };
            let wait = match fault {
                Fault::Moved(_) => Some((began.elapsed() / 4).min(WHILE_MOVING)),
                Fault::Link(_) | Fault::Busy(_) => backoff.next(),
                Fault::Final(_) => None,
            };
            match fault {
                Fault::Moved(_) => self.locator.look_again(&discovery),
                Fault::Busy(_) | Fault::Final(_) if is_known => {}
                _ => self.locator.start_afresh(&discovery),
            }
            match wait.filter(|_| began.elapsed() < PATIENCE) {
                Some(wait) => sleep(wait).await,
                None => {
                    return Err(fault.into_error().within(format_args!("cache `{}`", self.name)));
                }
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
        let answers = self
            .scatter(&[key], |node, _| async move { work(node).await.map(|answer| vec![answer]) })
            .await;
        answers.map(|mut only| only.swap_remove(0))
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
        let (work, is_moving) = (&work, &AtomicBool::new(false));
        self.retrying_after(backoff, |topology| async move {
            let shares = match is_moving.load(Ordering::Relaxed) {
                true => topology.locate(keys, &self.locator).await?,
                false => topology.split(keys)?,
            };
            let order: Vec<usize> = shares.iter().flat_map(|(_, share)| share).copied().collect();
            let answers =
                try_join_all(shares.into_iter().map(|(node, share)| work(node, share))).await;
            is_moving.store(matches!(answers, Err(Fault::Moved(_))), Ordering::Relaxed);
            let mut answers: Vec<_> =
                order.into_iter().zip(answers?.into_iter().flatten()).collect();
            if answers.len() != keys.len() {
                return Err(Fault::garbled());
            }
            answers.sort_by_key(|(index, _)| *index);
            Ok(answers.into_iter().map(|(_, answer)| answer).collect())
        })
        .await
    }
}

/// Waits for every one of `attempts`, so that a primary that is away keeps no other from its part.
async fn all_of<T>(attempts: Vec<impl Future<Output = Result<T, Fault>>>) -> Result<Vec<T>, Fault> {
    join_all(attempts).await.into_iter().collect()
}
