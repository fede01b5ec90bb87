//! The daemon's watch on each cache: does it answer, is it ours, and has it lost anything?

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use chrono::Utc;
use futures_util::future::{join, join_all};
use tokio::time::{Instant, sleep, timeout};

use super::{Engine, Purger};
use crate::cache::{Claimed, Heartbeat, NodeId};
use crate::model::{Error, Result, Time};
use crate::state::State;

pub(super) const PERIOD: Duration = Duration::from_millis(250);
const SLOW: Duration = Duration::from_secs(1);
/// How long a cache that is away may hold up a start or a stop.
const SETTLE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Standing {
    /// No daemon has looked.
    #[default]
    Unknown,
    Away,
    /// It is another installation's.
    Taken,
    /// It has lost data, and purges are being made again. Runs wait for that.
    Mending,
    Fine,
}

impl Standing {
    pub fn is_up(self) -> bool {
        matches!(self, Self::Mending | Self::Fine)
    }

    pub fn is_down(self) -> bool {
        matches!(self, Self::Away | Self::Taken)
    }
}

/// What has been learned of one cache.
#[derive(Clone, Debug, Default)]
pub struct Watch {
    pub standing: Standing,
    /// Why it is down.
    pub error: Option<Error>,
    /// The look under way is taking long, as at a frozen server.
    pub is_slow: bool,
    /// It was slow or away, and may still lack purges.
    pub(super) lacks_purges: bool,
    /// A job has yet to put back keys, or a filter to get its items.
    pub(super) lacks_writes: bool,
    /// When it last came back.
    pub recovered: Option<Time>,
    /// How often it was found wiped.
    pub losses: u64,
    /// The mark of applied purges that was left on each primary.
    pub(super) marks: HashMap<NodeId, i64>,
    /// Since those were left, so that none of them is to be trusted.
    pub(super) was_wiped: bool,
}

/// What a cache must have at least. Both are there before they are on record, so the record is
/// read first, and an old reading does no harm.
#[derive(Clone, Copy)]
struct Expected {
    stamp: i64,
    mark: i64,
}

impl Engine {
    /// Watches every cache, and sees to the purges that are pending there.
    pub async fn watch(&self, purger: &Purger) -> Infallible {
        let watch = async |cache: &str| {
            let (mut next_beat, mut news) = (Instant::now(), purger.state().news(Duration::ZERO));
            let mut expected = None;
            loop {
                let mut heartbeat = Heartbeat::Keep;
                if next_beat <= Instant::now() {
                    (heartbeat, next_beat) = (Heartbeat::Beat, Instant::now() + Heartbeat::PERIOD);
                }
                // Another process's run that changed nothing is no news, and yet raises the stamp.
                if news.any() || heartbeat == Heartbeat::Beat {
                    expected = None;
                }
                self.look(purger, cache, heartbeat, &mut expected).await;
                sleep(PERIOD).await;
            }
        };
        // A long scan for a pending purge must not hide a restart.
        let caches = self.catalog.caches.keys();
        let caches = Vec::from_iter(caches.map(|cache| join(watch(cache), purger.keep(cache))));
        join(join_all(caches), purger.keep_proxies()).await;
        std::future::pending().await
    }

    /// Looks at each cache once. Before the first purge, that keeps new purges from passing for
    /// lost ones; after the last, it leaves the next daemon nothing to make again or to wait for.
    pub async fn settle(&self, purger: &Purger, heartbeat: Heartbeat) {
        let hopeful = self.catalog.caches.keys().filter(|cache| !self.standing(cache).is_down());
        let looks = Vec::from_iter(
            hopeful.map(async |cache| self.look(purger, cache, heartbeat, &mut None).await),
        );
        _ = timeout(SETTLE, join_all(looks)).await;
    }

    async fn look(
        &self,
        purger: &Purger,
        cache: &str,
        heartbeat: Heartbeat,
        expected: &mut Option<Expected>,
    ) {
        let before = self.standing(cache);
        let outcome = self.mend(purger, cache, heartbeat, expected).await;
        let (standing, error) = match outcome {
            Ok(Claimed::Ours(_)) => (Standing::Fine, None),
            Ok(Claimed::Taken(error)) => (Standing::Taken, Some(error)),
            Err(error) => (Standing::Away, Some(error)),
        };
        let mut watch = self.watches[cache].lock();
        (watch.standing, watch.error) = (standing, error.clone());
        match error {
            Some(error) if standing != before => {
                tracing::warn!(cache, help = error.help, "runs and purges will wait: {error}");
            }
            None if before.is_down() => {
                watch.recovered = Some(Utc::now());
                purger.state().stir();
                tracing::info!(cache, "cache `{cache}` answers again");
            }
            _ => {}
        }
    }

    async fn mend(
        &self,
        purger: &Purger,
        cache: &str,
        heartbeat: Heartbeat,
        known: &mut Option<Expected>,
    ) -> Result<Claimed> {
        let (state, address) = (purger.state(), self.catalog.cache_address(cache));
        let expected = match *known {
            Some(expected) => expected,
            None => *known.insert(Expected {
                stamp: state.last_stamp(&address).await?,
                mark: state.applied_up_to(cache).await?,
            }),
        };
        let mut claiming = std::pin::pin!(self.caches[cache].claim_soon(state.id(), heartbeat));
        let early = timeout(SLOW, &mut claiming).await;
        {
            let mut watch = self.watches[cache].lock();
            watch.is_slow = early.is_err();
            watch.lacks_purges |= !matches!(early, Ok(Ok(_)));
        }
        let claimed = match early {
            Ok(claimed) => claimed?,
            Err(_) => claiming.await?,
        };
        let Claimed::Ours(stamp) = claimed else { return Ok(claimed) };
        if stamp < expected.stamp {
            *known = None;
            self.watches[cache].lock().standing = Standing::Mending;
            self.note_wipe(state, cache, stamp).await?;
        }
        purger.check_marks(cache, expected.mark).await.map(|()| claimed)
    }

    /// Notes that `cache` has gone back to `stamp`.
    pub(super) async fn note_wipe(&self, state: &State, cache: &str, stamp: i64) -> Result<()> {
        let address = self.catalog.cache_address(cache);
        if stamp == 0 && self.caches[cache].is_crowded().await? {
            // That was no flush. Sampling shows whose keys went with the stamp.
            return state.forget_stamps(&address).await;
        }
        let jobs = state.note_wipe(&address, stamp).await?;
        if jobs > 0 {
            let mut watch = self.watches[cache].lock();
            watch.losses += 1;
            watch.was_wiped = true;
            tracing::warn!(cache, jobs, "cache `{cache}` has lost what jobs had written");
        }
        Ok(())
    }
}
