//! Memcached: one server, or several that share the keys.
//!
//! It cannot check and write in one step. A batch looks at its job's fence just before it is sent,
//! and its writer looks at the purge log just after.

mod marks;
mod ring;
mod server;

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use async_memcached::{AsciiProtocol, Client, MetaProtocol, MetaValue};
use chrono::Utc;
use futures_util::future::join_all;

use super::{BACKOFF, Fence, Memory, Stroke, Write};
use crate::config::MemcachedPool;
use crate::model::{Entries, Error, Found, Result, Ttl};
use ring::Ring;
use server::Server;

/// Keys that are asked for before any reply is read. That much fits into a socket's buffers.
const GET: usize = 256;
/// What to ask of an item: its value and flags, how long it has left, or only whether it is there.
const VALUE: &[&str] = &["v", "f"];
const TTL: &[&str] = &["t"];
const PRESENCE: &[&str] = &[];
/// A longer TTL has to be sent as the time at which it ends.
const LONGEST_RELATIVE: i64 = 30 * 24 * 60 * 60;

pub struct Memcached {
    name: String,
    namespace: String,
    servers: Vec<Server>,
    ring: Ring,
}

impl Memcached {
    pub fn new(name: &str, pool: &MemcachedPool, namespace: &str) -> Self {
        let servers = pool.servers.iter().map(Server::new).collect();
        Self {
            name: name.to_owned(),
            namespace: namespace.to_owned(),
            servers,
            ring: Ring::new(pool),
        }
    }

    pub async fn probe(&self) -> Result<()> {
        self.memory().await.map(drop)
    }

    pub async fn memory(&self) -> Result<Option<Memory>> {
        let stats = self.everywhere(|server| {
            server.call(&BACKOFF, |mut client| async {
                client.stats().await.map(|stats| (client, stats)).map_err(Error::from)
            })
        });
        let stats = stats.await?;
        let sum = |field: &str| {
            stats.iter().map(|stats| stats.get(field)?.parse::<u64>().ok()).sum::<Option<u64>>()
        };
        Ok(sum("bytes").map(|used_memory| Memory { used_memory, maxmemory: sum("limit_maxbytes") }))
    }

    pub async fn compare(&self, entries: &Entries) -> Result<Vec<Found>> {
        let keys = Vec::from_iter(entries.iter().map(|entry| entry.key()));
        for key in &keys {
            MemcachedPool::check_key(key).map_err(|error| self.about(key, error))?;
        }
        let judge = |(entry, item): (crate::model::Entry<'_>, Option<MetaValue>)| match item {
            None => Found::Nothing,
            // Clients set flags on what they have serialized or compressed.
            Some(item) if item.flags.is_some_and(|flags| flags != 0) => Found::OtherType,
            Some(item) if item.data.as_deref().unwrap_or_default() == entry.part(0) => Found::Same,
            Some(item) => Found::Other(vec![item.data.unwrap_or_default()]),
        };
        Ok(entries.iter().zip(self.get(&BACKOFF, &keys, VALUE).await?).map(judge).collect())
    }

    pub async fn read(&self, keys: &[&[u8]]) -> Result<Vec<Option<Vec<Vec<u8>>>>> {
        let items = self.get(&BACKOFF[..1], keys, VALUE).await?.into_iter();
        let plain = items.map(|item| item.filter(|item| item.flags.is_none_or(|flags| flags == 0)));
        Ok(plain.map(|item| item.map(|item| vec![item.data.unwrap_or_default()])).collect())
    }

    pub async fn exist(&self, keys: &[&[u8]]) -> Result<Vec<bool>> {
        Ok(self.get(&BACKOFF, keys, PRESENCE).await?.iter().map(Option::is_some).collect())
    }

    pub async fn ttls(&self, keys: &[&[u8]]) -> Result<Vec<Option<Ttl>>> {
        let ttl = |item: MetaValue| {
            let seconds = u64::try_from(item.ttl_remaining.unwrap_or(-1));
            seconds.map_or(Ttl::Never, |seconds| Ttl::Millis(1000 * seconds))
        };
        Ok(self.get(&BACKOFF, keys, TTL).await?.into_iter().map(|item| item.map(ttl)).collect())
    }

    pub async fn commit(&self, fence: &Fence, writes: &[&Write<'_>]) -> Result<()> {
        let keys = &Vec::from_iter(writes.iter().map(|write| write.entry.key()));
        let fell = self.scatter(&BACKOFF, keys, |mut client, share| async move {
            let (stands, mut refusal) = (marks::stands(&mut client, fence).await?, Ok(()));
            for group in share.chunk_by(|a, b| writes[*a].ttl == writes[*b].ttl).filter(|_| stands)
            {
                let pairs = Vec::from_iter(
                    group.iter().map(|&index| (keys[index], writes[index].entry.part(0))),
                );
                let outcomes =
                    client.set_multi(&pairs, Some(expiry(writes[group[0]].ttl)), None).await?;
                // One value that is refused keeps no other from being written.
                for (key, outcome) in outcomes {
                    refusal = refusal.and(outcome.map_err(|error| {
                        Error::from(error)
                            .within(format_args!("key `{}`", String::from_utf8_lossy(key)))
                    }));
                }
            }
            refusal?;
            Ok((client, vec![!stands; share.len()]))
        });
        if fell.await?.contains(&true) { Err(self.fallen()) } else { Ok(()) }
    }

    pub async fn remove(&self, fence: &Fence, keys: &[&[u8]]) -> Result<()> {
        let fell = self.scatter(&BACKOFF, keys, |mut client, share| async move {
            let stands = marks::stands(&mut client, fence).await?;
            delete(
                &mut client,
                &Vec::from_iter(share.iter().filter(|_| stands).map(|&index| keys[index])),
            )
            .await?;
            Ok((client, vec![!stands; share.len()]))
        });
        if fell.await?.contains(&true) { Err(self.fallen()) } else { Ok(()) }
    }

    pub async fn renew(&self, keys: &[&[u8]], ttls: &[Ttl]) -> Result<Vec<bool>> {
        self.scatter(&BACKOFF, keys, |mut client, share| async move {
            let mut there = Vec::new();
            for group in share.chunk_by(|a, b| ttls[*a] == ttls[*b]) {
                let touch = format!("T{}", expiry(ttls[group[0]]));
                let group = Vec::from_iter(group.iter().map(|&index| keys[index]));
                there
                    .extend(get(&mut client, &group, &[&touch]).await?.iter().map(Option::is_some));
            }
            Ok((client, there))
        })
        .await
    }

    /// Deletes or counts `keys`. For each that existed, it adds to the `tally` of its index.
    pub async fn strike<'t>(
        &self,
        stroke: Stroke,
        keys: &[&[u8]],
        tally: impl Fn(usize) -> &'t AtomicU64,
    ) -> Result<()> {
        let tally = &tally;
        for (first, keys) in (0..).step_by(Entries::MAX_KEYS).zip(keys.chunks(Entries::MAX_KEYS)) {
            let striking = self.scatter(&BACKOFF, keys, |mut client, share| async move {
                let own = Vec::from_iter(share.iter().map(|&index| keys[index]));
                let items = get(&mut client, &own, PRESENCE).await?;
                delete(&mut client, if stroke == Stroke::Delete { &own } else { &[] }).await?;
                for (index, _) in share.iter().zip(items).filter(|(_, item)| item.is_some()) {
                    tally(first + index).fetch_add(1, Ordering::Relaxed);
                }
                Ok((client, vec![(); share.len()]))
            });
            striking.await?;
        }
        Ok(())
    }

    async fn get(
        &self,
        backoff: &[Duration],
        keys: &[&[u8]],
        flags: &[&str],
    ) -> Result<Vec<Option<MetaValue>>> {
        self.scatter(backoff, keys, |mut client, share| async move {
            let items =
                get(&mut client, &Vec::from_iter(share.iter().map(|&index| keys[index])), flags)
                    .await?;
            Ok((client, items))
        })
        .await
    }

    /// Gives each server the indices of its own `keys`, and returns the answers in their order. A
    /// key that Memcached cannot hold gets the default. A server that is away stops no other.
    async fn scatter<T: Default, F>(
        &self,
        backoff: &[Duration],
        keys: &[&[u8]],
        work: impl Fn(Client, Vec<usize>) -> F,
    ) -> Result<Vec<T>>
    where
        F: Future<Output = Result<(Client, Vec<T>)>>,
    {
        let (mut shares, work) = (vec![Vec::new(); self.servers.len()], &work);
        for (index, key) in
            keys.iter().enumerate().filter(|(_, key)| MemcachedPool::check_key(key).is_ok())
        {
            shares[if self.servers.len() > 1 { self.ring.server(key) } else { 0 }].push(index);
        }
        let calls = self.servers.iter().zip(&shares).filter(|(_, share)| !share.is_empty());
        let calls = Vec::from_iter(calls.map(|(server, share)| async move {
            server
                .call(backoff, |client| work(client, share.clone()))
                .await
                .map(|answers| share.iter().zip(answers))
        }));
        let mut all = Vec::from_iter(std::iter::repeat_with(T::default).take(keys.len()));
        for answers in join_all(calls).await {
            answers
                .map_err(|error| self.within(error))?
                .for_each(|(index, answer)| all[*index] = answer);
        }
        Ok(all)
    }

    async fn everywhere<'a, T, F: Future<Output = Result<T>>>(
        &'a self,
        work: impl Fn(&'a Server) -> F,
    ) -> Result<Vec<T>> {
        let outcomes = join_all(Vec::from_iter(self.servers.iter().map(work))).await;
        outcomes.into_iter().collect::<Result<_>>().map_err(|error| self.within(error))
    }

    fn about(&self, key: &[u8], error: Error) -> Error {
        self.within(Error {
            message: format!("key `{:.300}` {error}", String::from_utf8_lossy(key)),
            ..error
        })
    }

    fn within(&self, error: Error) -> Error {
        error.within(format_args!("cache `{}`", self.name))
    }
}

async fn get(
    client: &mut Client,
    keys: &[&[u8]],
    flags: &[&str],
) -> Result<Vec<Option<MetaValue>>> {
    let mut all = Vec::with_capacity(keys.len());
    for keys in keys.chunks(GET) {
        // Those that are there come in the order that they were asked for.
        let mut items = client.meta_get_multi(keys, Some(flags)).await?.into_iter().peekable();
        all.extend(keys.iter().map(|key| items.next_if(|item| item.key.as_deref() == Some(key))));
    }
    Ok(all)
}

async fn delete(client: &mut Client, keys: &[&[u8]]) -> Result<()> {
    client.delete_multi_no_reply(keys).await?;
    // Its answer comes after those.
    Ok(client.version().await.map(drop)?)
}

/// Memcached's clock goes in whole seconds, so a key gets one more in order to live long enough.
fn expiry(ttl: Ttl) -> i64 {
    match ttl {
        Ttl::Never => 0,
        Ttl::Millis(millis) => match millis.div_ceil(1000) as i64 + 1 {
            seconds @ ..=LONGEST_RELATIVE => seconds,
            seconds => (Utc::now().timestamp() + seconds).min(i32::MAX.into()),
        },
    }
}
