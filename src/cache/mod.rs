//! The caches that jobs write: Redis in its forms, and Memcached.
//!
//! [`Cache`] has what both can do. What only Redis can is behind [`Cache::redis`], and the
//! configuration refuses a job that would need it of Memcached.

mod memcached;
mod redis;
mod terms;

use std::sync::atomic::AtomicU64;
use std::time::Duration;

pub use self::redis::{
    ADD, Anchor, CHECK, Care, Loading, Mark, Memory, Occupant, Pace, Redis, Staged, Survey,
};
pub use memcached::Memcached;
pub use terms::{
    Claimed, Doomed, Epochs, Fence, Heartbeat, NodeId, Pass, Passage, Stamped, Stroke, Urgency,
    Write,
};

use crate::config::CacheConfig;
use crate::model::{Entries, Entry, Error, Found, RedisType, Result, Ttl, Twin};

/// The waits between attempts. The first is for a connection that broke while it was idle.
const BACKOFF: [Duration; 4] = [
    Duration::ZERO,
    Duration::from_millis(100),
    Duration::from_millis(400),
    Duration::from_millis(1000),
];
/// No attempt starts later than this after the first: a frozen server uses up a timeout each time.
const PATIENCE: Duration = Duration::from_secs(8);

pub enum Cache {
    Redis(Redis),
    Memcached(Memcached),
    /// That of a job that only warms a proxy. It holds nothing, and has nothing to fence.
    Absent,
}

impl Cache {
    /// Connects only when first used.
    pub fn new(name: &str, config: &CacheConfig, namespace: &str) -> Self {
        match config {
            CacheConfig::Redis(server, others) => {
                Self::Redis(Redis::new(name, server, others, None, namespace))
            }
            CacheConfig::Sentinel(server, sentinels) => {
                Self::Redis(Redis::new(name, server, &[], Some(sentinels), namespace))
            }
            CacheConfig::Memcached(pool) => Self::Memcached(Memcached::new(name, pool, namespace)),
        }
    }

    /// With it there are scans, filters and events, and a purge fence that refuses a stale write.
    pub fn redis(&self) -> Option<&Redis> {
        if let Self::Redis(redis) = self { Some(redis) } else { None }
    }

    /// For a job that the configuration allows only on Redis.
    pub fn only_redis(&self) -> Result<&Redis> {
        self.redis().ok_or_else(|| Error::permanent("Memcached cannot do that"))
    }

    /// Connects to every server.
    pub async fn probe(&self) -> Result<()> {
        match self {
            Self::Redis(redis) => redis.probe().await,
            Self::Memcached(memcached) => memcached.probe().await,
            Self::Absent => Ok(()),
        }
    }

    /// Marks the cache as that of the state database `id`. It gives up soon on a server that is
    /// away, so that whoever keeps calling notices its return at once.
    pub async fn claim_soon(&self, id: &str, heartbeat: Heartbeat) -> Result<Claimed> {
        self.claim_with(&BACKOFF[..1], id, heartbeat).await
    }

    /// Fails unless the cache is, or can be made, that of the state database `id`.
    pub async fn claim(&self, id: &str) -> Result<()> {
        match self.claim_with(&BACKOFF, id, Heartbeat::Keep).await? {
            Claimed::Ours(_) => Ok(()),
            Claimed::Taken(error) => Err(error),
        }
    }

    async fn claim_with(
        &self,
        backoff: &[Duration],
        id: &str,
        heartbeat: Heartbeat,
    ) -> Result<Claimed> {
        match self {
            Self::Redis(redis) => redis.claim(backoff, id, heartbeat).await,
            Self::Memcached(memcached) => memcached.claim(backoff, id, heartbeat).await,
            Self::Absent => Ok(Claimed::Ours(0)),
        }
    }

    /// Raises every server's stamp to `new` or above. `floor` is the highest that is on record.
    pub async fn stamp(&self, id: &str, fence: &Fence, floor: i64, new: i64) -> Result<Stamped> {
        match self {
            Self::Redis(redis) => redis.stamp(id, fence, floor, new).await,
            Self::Memcached(memcached) => memcached.stamp(fence, floor, new).await,
            Self::Absent => Ok(Stamped::At(floor)),
        }
    }

    /// Shuts out every lease of `job` before the one with this number. The caller must confirm its
    /// lease *after* this. It is `None` if the cache knows of a later one, which it leaves standing.
    pub async fn raise_fence(&self, job: &str, lease: i64) -> Result<Option<Fence>> {
        match self {
            Self::Redis(redis) => redis.raise_fence(job, lease).await,
            Self::Memcached(memcached) => memcached.raise_fence(job).await.map(Some),
            Self::Absent => Ok(Some(Fence::default())),
        }
    }

    /// The caller must read the purge log *after* this.
    pub async fn epochs(&self) -> Result<Epochs> {
        match self {
            Self::Redis(redis) => redis.epochs().await,
            Self::Memcached(_) | Self::Absent => Ok(Epochs::default()),
        }
    }

    /// Has every writer read the purge log again before it writes. That is always safe.
    pub async fn drop_purge_fence(&self) -> Result<()> {
        match self {
            Self::Redis(redis) => redis.drop_purge_fence().await,
            Self::Memcached(_) | Self::Absent => Ok(()),
        }
    }

    pub async fn survey(&self, prefix: &str) -> Result<Survey> {
        match self {
            Self::Redis(redis) => redis.survey(prefix).await,
            Self::Memcached(_) | Self::Absent => Ok(Survey::UNKNOWN),
        }
    }

    /// Whether it is known to be full and evicting.
    pub async fn is_crowded(&self) -> Result<bool> {
        match self {
            Self::Redis(redis) => redis.is_crowded().await,
            Self::Memcached(_) | Self::Absent => Ok(false),
        }
    }

    pub async fn memory(&self) -> Result<Option<Memory>> {
        match self {
            Self::Redis(redis) => redis.memory().await,
            Self::Memcached(memcached) => memcached.memory().await,
            Self::Absent => Ok(None),
        }
    }

    pub async fn compare(
        &self,
        kind: RedisType,
        entries: &Entries,
        care: Care,
        pace: &Pace,
    ) -> Result<Vec<Found>> {
        match self {
            Self::Redis(redis) => redis.compare(kind, entries, care, pace).await,
            Self::Memcached(memcached) => memcached.compare(entries).await,
            Self::Absent => Ok(vec![Found::Nothing; entries.len()]),
        }
    }

    /// Makes `entry` ready to be committed.
    pub async fn prepare<'a>(
        &self,
        kind: RedisType,
        entry: Entry<'a>,
        ttl: Ttl,
    ) -> Result<Write<'a>> {
        match self {
            Self::Redis(redis) => redis.prepare(kind, entry, ttl).await,
            Self::Memcached(_) | Self::Absent => Ok(Write { entry, ttl, staged: None }),
        }
    }

    /// Writes each entry in one step, so that readers see the old value or the new (promise 1).
    pub async fn commit(
        &self,
        pass: &Pass,
        kind: RedisType,
        writes: &[&Write<'_>],
        urgency: Urgency,
    ) -> Result<Passage> {
        match self {
            Self::Redis(redis) => redis.commit(pass, kind, writes, urgency).await,
            Self::Memcached(memcached) => {
                memcached.commit(&pass.fence, writes).await.map(|()| Passage::Done)
            }
            Self::Absent => Ok(Passage::Done),
        }
    }

    pub async fn remove(&self, pass: &Pass, keys: &[&[u8]]) -> Result<Passage> {
        match self {
            Self::Redis(redis) => redis.remove(pass, keys).await,
            Self::Memcached(memcached) => {
                memcached.remove(&pass.fence, keys).await.map(|()| Passage::Done)
            }
            Self::Absent => Ok(Passage::Done),
        }
    }

    /// Gives each key its TTL. Returns `false` for a key that turns out to be gone. This needs no
    /// fence, as it cannot put a value back.
    pub async fn renew(&self, keys: &[&[u8]], ttls: &[Ttl]) -> Result<Vec<bool>> {
        match self {
            Self::Redis(redis) => redis.renew(keys, ttls).await,
            Self::Memcached(memcached) => memcached.renew(keys, ttls).await,
            Self::Absent => Ok(vec![false; keys.len()]),
        }
    }

    /// What each of `keys` holds, as an entry's parts. A value of another type counts as nothing.
    /// It does not wait for a server that is away.
    pub async fn read(&self, kind: RedisType, keys: &[&[u8]]) -> Result<Vec<Option<Vec<Vec<u8>>>>> {
        match self {
            Self::Redis(redis) => redis.read(kind, keys).await,
            Self::Memcached(memcached) => memcached.read(keys).await,
            Self::Absent => Ok(vec![None; keys.len()]),
        }
    }

    /// Which of `keys` exist.
    pub async fn exist(&self, keys: &[&[u8]]) -> Result<Vec<bool>> {
        match self {
            Self::Redis(redis) => redis.exist(keys).await,
            Self::Memcached(memcached) => memcached.exist(keys).await,
            Self::Absent => Ok(vec![false; keys.len()]),
        }
    }

    /// For each of `keys`, whether it exists and whether its `twin` does.
    pub async fn exist_or_twin(
        &self,
        keys: &[&[u8]],
        twin: Option<&Twin>,
    ) -> Result<Vec<[bool; 2]>> {
        let mut both =
            Vec::from_iter(self.exist(keys).await?.into_iter().map(|there| [there, false]));
        let (places, twins): (Vec<_>, Vec<_>) =
            keys.iter().enumerate().filter_map(|(at, key)| Some((at, twin?.of(key)?))).unzip();
        let there = self.exist(&Vec::from_iter(twins.iter().map(Vec::as_slice))).await?;
        places.into_iter().zip(there).for_each(|(at, there)| both[at][1] = there);
        Ok(both)
    }

    /// The TTL of each of `keys`, or `None` if there is no such key.
    pub async fn ttls(&self, keys: &[&[u8]]) -> Result<Vec<Option<Ttl>>> {
        match self {
            Self::Redis(redis) => redis.ttls(keys).await,
            Self::Memcached(memcached) => memcached.ttls(keys).await,
            Self::Absent => Ok(vec![None; keys.len()]),
        }
    }

    /// Notes `keys` in every purge fence, and deletes them. For each that existed, it adds to the
    /// tally at the same index, even if it then fails at another server.
    pub async fn purge_keys(&self, keys: &[Doomed<'_>], tallies: &[&AtomicU64]) -> Result<()> {
        match self {
            Self::Redis(redis) => redis.purge_keys(keys, tallies).await,
            Self::Memcached(memcached) => {
                let keys = Vec::from_iter(keys.iter().map(|(_, key)| *key));
                memcached.strike(Stroke::Delete, &keys, |index| tallies[index]).await
            }
            Self::Absent => Ok(()),
        }
    }

    /// Deletes or counts `keys`, and adds to `tally` how many existed.
    pub async fn strike(&self, stroke: Stroke, keys: &[&[u8]], tally: &AtomicU64) -> Result<()> {
        match self {
            Self::Redis(redis) => redis.strike(stroke, keys, tally).await,
            Self::Memcached(memcached) => memcached.strike(stroke, keys, |_| tally).await,
            Self::Absent => Ok(()),
        }
    }

    /// Deletes what each of `twins` has for each of `keys`.
    pub async fn strike_twins(&self, twins: &[&Twin], keys: &[&[u8]]) -> Result<()> {
        let all: Vec<_> =
            twins.iter().flat_map(|twin| keys.iter().filter_map(|key| twin.of(key))).collect();
        self.strike(
            Stroke::Delete,
            &Vec::from_iter(all.iter().map(Vec::as_slice)),
            &AtomicU64::new(0),
        )
        .await
    }
}
