//! Delivering the events to caches and webhooks: in order, at least once, each at its own pace.

mod feed;

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use chrono::Utc;
use futures_util::future::join_all;
use tokio::time::sleep;

pub use feed::Feed;

use super::{Engine, Standing};
use crate::http::Webhook;
use crate::model::{Entries, Result};
use crate::state::{State, Stored};

const FIRST_BACKOFF: Duration = Duration::from_millis(100);
/// How often it is stored how far each receiver has got. After a crash, that much is sent again.
const SAVE: Duration = Duration::from_secs(1);

pub struct Relay {
    engine: Arc<Engine>,
    state: State,
    receivers: Vec<Receiver>,
}

struct Receiver {
    /// Such as `cache:main`.
    name: String,
    target: Target,
    /// The version of the last event that it has had, and what the state database knows of that.
    delivered: Arc<AtomicI64>,
    saved: AtomicI64,
}

enum Target {
    Cache(String),
    Webhook(Webhook),
}

impl Relay {
    /// For the daemon: to every cache and webhook. A new webhook starts with the next event.
    pub async fn to_all(engine: Arc<Engine>, state: State) -> Result<Self> {
        let caches: Vec<_> = engine.catalog.caches.keys().cloned().collect();
        let mut relay = Self::to_caches(engine.clone(), state, caches).await?;
        for (name, config) in &engine.catalog.webhooks {
            let target = Target::Webhook(Webhook::new(name, config)?);
            relay.add(format!("webhook:{name}"), target, relay.state.last_event().await?).await?;
        }
        relay.save().await.map(|()| relay)
    }

    /// The relay for a reload. Each receiver that stays goes on from where this one leaves off.
    pub async fn successor(&self, engine: Arc<Engine>) -> Result<Self> {
        let mut relay = Self::to_all(engine, self.state.clone()).await?;
        for receiver in &mut relay.receivers {
            if let Some(old) = self.receivers.iter().find(|old| old.name == receiver.name) {
                receiver.delivered = old.delivered.clone();
            }
        }
        Ok(relay)
    }

    /// For a command, which announces what it did without a daemon. A stream takes each version
    /// only once, so it does no harm if a daemon is delivering too.
    pub async fn to_caches(engine: Arc<Engine>, state: State, caches: Vec<String>) -> Result<Self> {
        let mut relay = Self { engine: engine.clone(), state, receivers: Vec::new() };
        let has_stream = |cache: &String| engine.caches[cache].redis().is_some();
        for cache in caches.into_iter().filter(has_stream) {
            relay.add(format!("cache:{cache}"), Target::Cache(cache), 0).await?;
        }
        Ok(relay)
    }

    async fn add(&mut self, name: String, target: Target, if_new: i64) -> Result<()> {
        let saved = self.state.delivered(&name).await?;
        let (delivered, saved) =
            (Arc::new(saved.unwrap_or(if_new).into()), saved.unwrap_or(-1).into());
        self.receivers.push(Receiver { name, target, delivered, saved });
        Ok(())
    }

    /// Each receiver, and the version of the last event that it has had.
    pub fn progress(&self) -> impl Iterator<Item = (&str, i64)> {
        self.receivers
            .iter()
            .map(|receiver| (&*receiver.name, receiver.delivered.load(Ordering::Relaxed)))
    }

    /// Delivers events as they come, whenever this daemon leads.
    pub async fn run(&self, feed: &Feed) -> Infallible {
        self.state.while_leading(|| self.lead(feed)).await
    }

    async fn lead(&self, feed: &Feed) {
        // Another daemon may have got further meanwhile.
        for receiver in &self.receivers {
            let Ok(saved) = self.state.delivered(&receiver.name).await else { return };
            receiver.delivered.fetch_max(saved.unwrap_or(0), Ordering::Relaxed);
        }
        let saving = async {
            loop {
                sleep(SAVE).await;
                _ = self.save().await;
            }
        };
        tokio::join!(
            join_all(self.receivers.iter().map(|receiver| self.serve(receiver, feed))),
            saving
        );
    }

    /// Delivers to the caches what is there now, and stores how far everyone has got.
    pub async fn flush(&self) -> Result<()> {
        let (last, mut outcome) = (self.state.last_event().await?, Ok(()));
        for receiver in
            self.receivers.iter().filter(|receiver| matches!(receiver.target, Target::Cache(_)))
        {
            while outcome.is_ok() && receiver.delivered.load(Ordering::Relaxed) < last {
                let events =
                    feed::stored_after(&self.state, receiver.delivered.load(Ordering::Relaxed))
                        .await?;
                outcome = self.deliver(receiver, &events).await;
            }
        }
        self.save().await.and(outcome)
    }

    async fn serve(&self, receiver: &Receiver, feed: &Feed) {
        let longest =
            Duration::from_secs(if matches!(receiver.target, Target::Cache(_)) { 1 } else { 60 });
        let mut backoff = FIRST_BACKOFF;
        loop {
            let delivering = async {
                self.deliver(
                    receiver,
                    &feed.after(receiver.delivered.load(Ordering::Relaxed)).await?,
                )
                .await
            };
            let Err(error) = delivering.await else {
                backoff = FIRST_BACKOFF;
                continue;
            };
            if backoff == FIRST_BACKOFF {
                tracing::warn!("cannot deliver events; they are kept, and sent again: {error}");
            }
            sleep(backoff).await;
            backoff = (2 * backoff).min(longest);
        }
    }

    /// Delivers the first of `events`, and as many more as go with it.
    async fn deliver(&self, receiver: &Receiver, events: &[Stored]) -> Result<()> {
        let Some(first) = events.first() else { return Ok(()) };
        let last = match &receiver.target {
            Target::Webhook(webhook) => webhook
                .send(first.version, &first.json, Utc::now())
                .await
                .map(|()| first.version)?,
            Target::Cache(cache) => {
                // Another installation's versions in one stream would hide its events, or ours.
                if self.engine.standing(cache) != Standing::Fine {
                    self.engine.caches[cache].claim(self.state.id()).await?;
                }
                let mut bytes = 0;
                let fit = events.iter().take(Entries::MAX_KEYS).take_while(|event| {
                    bytes += event.json.len();
                    bytes - event.json.len() < Entries::MAX_BYTES
                });
                let batch: Vec<_> = fit.map(|event| (event.version, &*event.json)).collect();
                let top = self.engine.caches[cache].only_redis()?.publish(&batch).await?;
                if top > first.version {
                    self.state.rise_above(top, Utc::now()).await?;
                }
                batch[batch.len() - 1].0
            }
        };
        receiver.delivered.store(last, Ordering::Relaxed);
        Ok(())
    }

    async fn save(&self) -> Result<()> {
        for receiver in &self.receivers {
            let delivered = receiver.delivered.load(Ordering::Relaxed);
            if delivered > receiver.saved.load(Ordering::Relaxed) {
                self.state.note_delivered(&receiver.name, delivered).await?;
                receiver.saved.store(delivered, Ordering::Relaxed);
            }
        }
        Ok(())
    }
}
