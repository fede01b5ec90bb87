//! Purges: log the intent, fence the writers, delete, announce (promises 3, 4 and 5).
//!
//! The order is the guarantee. A purge is in the log before any cache hears of it, so it outlives
//! a crash and an outage. It is in a primary's fence before its keys are deleted there, so no
//! older write lands afterwards. Its event is appended last.

mod apply;
mod keeper;
mod proxy;
mod replace;
mod resolve;
mod strike;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use chrono::Utc;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, mpsc, oneshot};
use utoipa::ToSchema;

use super::Engine;
use crate::model::{Actor, Error, Mode, Proxy, Purge, Result, Selector};
use crate::state::{Logged, State};
use replace::Patience;

/// Purges by key that share one write to the log and one round trip to each primary.
const BATCH: usize = 256;
/// Those that may wait for that. Further requests wait to be let in.
const QUEUE: usize = 1024;
/// Purges that scan a cache or a ledger, at once.
const SCANS: usize = 4;

pub struct Order {
    pub selector: Selector,
    pub mode: Mode,
    pub actor: Actor,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Receipt {
    /// That of the purge's event; of its log entry while no cache has had it; `null` for a dry run.
    pub version: Option<i64>,
    /// How many keys it deleted and URLs it purged, or would.
    pub removed: u64,
    /// The caches and proxies that it is yet to be applied to. Until there is none, it is not complete.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pending: Vec<String>,
    /// Why not.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// Of a dry run: some of the keys that it names.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sample: Option<Vec<String>>,
    /// What the purge cannot know.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

type Waiting = (Purge, oneshot::Sender<Result<Receipt>>);

pub struct Purger {
    engine: Arc<Engine>,
    state: State,
    queue: mpsc::Sender<Waiting>,
    scans: Semaphore,
    /// The versions of the purges that this process is applying now.
    in_hand: Arc<Mutex<HashSet<i64>>>,
    done: proxy::Done,
    /// Why the last attempt at each proxy failed, if it did.
    refusals: Mutex<HashMap<String, Error>>,
}

impl Purger {
    pub fn start(engine: Arc<Engine>, state: State) -> Arc<Self> {
        Self::with(engine, state, Arc::default())
    }

    /// The purger for a reload. It leaves the purges under way to this one.
    pub fn successor(&self, engine: Arc<Engine>) -> Arc<Self> {
        Self::with(engine, self.state.clone(), self.in_hand.clone())
    }

    pub(super) fn state(&self) -> &State {
        &self.state
    }

    fn with(engine: Arc<Engine>, state: State, in_hand: Arc<Mutex<HashSet<i64>>>) -> Arc<Self> {
        let (queue, mut waiting) = mpsc::channel::<Waiting>(QUEUE);

        let purger = Arc::new(Self {
            engine,
            state,
            queue,
            scans: Semaphore::new(SCANS),
            in_hand,
            done: Mutex::default(),
            refusals: Mutex::default(),
        });
        let weak = Arc::downgrade(&purger);
        tokio::spawn(async move {
            let mut batch = Vec::new();
            while waiting.recv_many(&mut batch, BATCH).await > 0
                && let Some(purger) = weak.upgrade()
            {
                let (purges, replies): (Vec<_>, Vec<_>) = batch.drain(..).unzip();
                let receipts = purger.execute(purges, purger.all_caches()).await;
                for (index, reply) in replies.into_iter().enumerate() {
                    _ = reply.send(
                        receipts.as_ref().map(|all| all[index].clone()).map_err(Error::clone),
                    );
                }
            }
        });
        purger
    }

    /// Whether there is a job of this name to purge, defined or orphaned.
    pub async fn knows_job(&self, name: &str) -> Result<bool> {
        Ok(self.engine.catalog.job(name).is_some() || self.state.record(name).await?.epoch > 0)
    }

    /// Once it is logged, the purge is applied even if this is dropped or the process dies.
    pub async fn purge(self: &Arc<Self>, order: Order) -> Result<Receipt> {
        let purger = self.clone();
        let purging = async move {
            let purge = purger.resolve(order).await?;
            let caveat = purger.caveat(&purge).await?;
            let receipt = purger.carry_out(purge).await?;
            Ok(Receipt { note: caveat.or(receipt.note.clone()), ..receipt })
        };
        tokio::spawn(purging).await.map_err(|_| stopped())?
    }

    async fn carry_out(&self, purge: Purge) -> Result<Receipt> {
        let proxies = Vec::from_iter(self.proxies_for(&purge).into_iter().map(Proxy::name));
        if !proxies.is_empty() {
            return Box::pin(self.execute_with(proxies, purge)).await;
        }
        if !is_batchable(purge.mode, &purge.selector) {
            let caches = self.caches_for(&purge);
            return Box::pin(self.execute(vec![purge], caches)).await?.pop().ok_or_else(stopped);
        }
        let (reply, receipt) = oneshot::channel();
        self.queue.send((purge, reply)).await.map_err(|_| stopped())?;
        receipt.await.map_err(|_| stopped())?
    }

    async fn execute(&self, purges: Vec<Purge>, caches: Vec<String>) -> Result<Vec<Receipt>> {
        let logged = self.put_on_record(purges, &caches).await?;
        let _in_hand = InHand::take(&self.in_hand, &logged);
        self.apply_to_ready(&logged, caches, Patience::Usual).await
    }

    async fn execute_with(&self, proxies: Vec<String>, purge: Purge) -> Result<Receipt> {
        let caches = self.caches_for(&purge);
        let logged = self.put_on_record(vec![purge], &[proxies, caches.clone()].concat()).await?;
        let (_in_hand, mut logged) = (InHand::take(&self.in_hand, &logged), logged.clone());
        let first = self.apply_to_proxies(&mut logged[0]).await?;
        if caches.is_empty() {
            return Ok(first);
        }
        // No key is replaced while a proxy is pending.
        let patience = if first.error.is_some() { Patience::None } else { Patience::Usual };
        let then = self.apply_to_ready(&logged, caches, patience).await?.pop().unwrap_or_default();
        Ok(Receipt {
            removed: first.removed + then.removed,
            error: first.error.or(then.error),
            ..then
        })
    }

    async fn put_on_record(&self, purges: Vec<Purge>, pending: &[String]) -> Result<Vec<Logged>> {
        let daemon = self.state.roster().own();
        let purges = purges.into_iter().map(|purge| (Purge { daemon, ..purge }, pending.to_vec()));
        self.state.log_purges(purges.collect(), Utc::now()).await
    }

    /// One cache that is away must not hold up the others. Its keeper applies the purges later.
    async fn apply_to_ready(
        &self,
        logged: &[Logged],
        caches: Vec<String>,
        patience: Patience,
    ) -> Result<Vec<Receipt>> {
        let [ready, _] = self.engine.by_readiness(caches);
        let mut receipts = self.apply(logged, &ready, patience).await?;
        for receipt in receipts.iter_mut().filter(|receipt| receipt.error.is_none()) {
            receipt.error =
                receipt.pending.first().map(|cache| format!("cache `{cache}` does not answer"));
        }
        Ok(receipts)
    }

    /// All, unless `purge` is only about pages that no job stores.
    fn caches_for(&self, purge: &Purge) -> Vec<String> {
        let catalog = &self.engine.catalog;
        let has_keys = match &purge.selector {
            Selector::Job(name) => catalog.job(name).is_none_or(|job| job.has_cache()),
            Selector::Urls(_) => catalog.jobs.iter().any(|job| job.stores_pages()),
            Selector::Keys(_) | Selector::Prefix(_) | Selector::Tags(_) => true,
        };
        if has_keys { self.all_caches() } else { Vec::new() }
    }

    fn all_caches(&self) -> Vec<String> {
        self.engine.catalog.caches.keys().cloned().collect()
    }
}

/// Keeps the keeper away from some purges, until applying them ends or is dropped.
struct InHand<'a>(&'a Mutex<HashSet<i64>>, &'a [Logged]);

impl<'a> InHand<'a> {
    fn take(versions: &'a Mutex<HashSet<i64>>, purges: &'a [Logged]) -> Self {
        versions.lock().extend(purges.iter().map(|logged| logged.version));
        Self(versions, purges)
    }
}

impl Drop for InHand<'_> {
    fn drop(&mut self) {
        let mut versions = self.0.lock();
        self.1.iter().for_each(|logged| _ = versions.remove(&logged.version));
    }
}

/// Whether a purge can share a batch with others.
fn is_batchable(mode: Mode, selector: &Selector) -> bool {
    mode == Mode::Delete && matches!(selector, Selector::Keys(_))
}

fn stopped() -> Error {
    Error::passing("preheat is shutting down")
}
