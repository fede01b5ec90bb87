//! preheat's own keys on each Memcached server: whose it is, the stamp, and the jobs' fences.
//!
//! They mean what they do on Redis. Each server has its own under the same name, whatever the ring says.

use std::time::Duration;

use async_memcached::{AsciiProtocol, Client};
use xxhash_rust::xxh3::xxh3_64;

use super::server::Server;
use super::{Memcached, VALUE, delete, get};
use crate::cache::terms::random_epoch;
use crate::cache::{BACKOFF, Claimed, Fence, Heartbeat, Stamped};
use crate::model::{Error, Result};

impl Memcached {
    pub async fn claim(
        &self,
        backoff: &[Duration],
        id: &str,
        heartbeat: Heartbeat,
    ) -> Result<Claimed> {
        let stamps = self.everywhere(|server| async move {
            let mut answer = self.claim_at(server, backoff, id, heartbeat, None).await?;
            if let Err(beat) = answer {
                tokio::time::sleep(Heartbeat::SILENCE).await;
                answer = self.claim_at(server, backoff, id, heartbeat, Some(&beat)).await?;
            }
            Ok(answer.ok())
        });
        let lowest = stamps.await?.into_iter().min().flatten();
        Ok(lowest.map_or_else(|| Claimed::taken(&self.name, &self.namespace), Claimed::Ours))
    }

    /// Returns the stamp; or another installation's heartbeat, unless that is still the `stale` one.
    async fn claim_at(
        &self,
        server: &Server,
        backoff: &[Duration],
        id: &str,
        heartbeat: Heartbeat,
        stale: Option<&str>,
    ) -> Result<Result<i64, String>> {
        let [owner, beat, stamp] = &["id", "beat", "stamp"].map(|name| self.own(name));
        let claiming = server.call(backoff, |mut client| async move {
            let [theirs, their_beat, mut number] = texts(&mut client, [owner, beat, stamp]).await?;
            match (theirs, their_beat) {
                (Some(theirs), _) if theirs == id => {}
                (Some(_), Some(beat)) if stale != Some(&beat) => return Ok((client, Err(beat))),
                _ => {
                    delete(&mut client, &[stamp.as_bytes(), beat.as_bytes()]).await?;
                    client.set(owner, id, None, None).await?;
                    number = None;
                }
            }
            match heartbeat {
                Heartbeat::Beat => client.set(beat, &random_epoch(), None, None).await?,
                Heartbeat::Stop => delete(&mut client, &[beat.as_bytes()]).await?,
                Heartbeat::Keep => {}
            }
            Ok((client, Ok(parse(number))))
        });
        claiming.await
    }

    pub async fn stamp(&self, fence: &Fence, floor: i64, new: i64) -> Result<Stamped> {
        let key = &self.own("stamp");
        let stamps = self.everywhere(|server| async move {
            let stamping = server.call(&BACKOFF, |mut client| async move {
                let [epoch, number] = texts(&mut client, [&fence.key, key]).await?;
                let (is_missing, mut stamp) = (number.is_none(), parse(number));
                if epoch.as_ref() != Some(&fence.epoch) {
                    return Ok((client, None));
                }
                if stamp >= floor {
                    if is_missing {
                        // Another session may have come first.
                        _ = client.add(key, "0", None, None).await;
                    }
                    stamp = client.increment(key, (new - stamp).max(1) as u64).await? as i64;
                }
                Ok((client, Some(stamp)))
            });
            stamping.await.map(|stamp| {
                stamp.map(|stamp| Some(stamp).filter(|_| fence.nodes.contains(&server.id())))
            })
        });
        let stamps =
            stamps.await?.into_iter().collect::<Option<_>>().ok_or_else(|| self.fallen())?;
        Ok(Stamped::of(stamps, floor))
    }

    pub async fn raise_fence(&self, job: &str) -> Result<Fence> {
        let (key, epoch) =
            (&self.own(&format!("fence:{:016x}", xxh3_64(job.as_bytes()))), &random_epoch());
        let nodes = self.everywhere(|server| async move {
            let raising = server.call(&BACKOFF, |mut client| async move {
                client.set(key, epoch, None, None).await?;
                Ok((client, ()))
            });
            raising.await.map(|()| server.id())
        });
        Ok(Fence { nodes: nodes.await?, key: key.clone(), epoch: epoch.clone() })
    }

    pub(super) fn fallen(&self) -> Error {
        let message = "a server lost this run's fence: it was flushed, restarted or full, or another process took the job over";
        self.within(Error::passing(message).help("run the job again; the daemon does so by itself"))
    }

    fn own(&self, name: &str) -> String {
        format!("{}:{name}", self.namespace)
    }
}

/// Whether the server of `client` still has `fence`.
pub(super) async fn stands(client: &mut Client, fence: &Fence) -> Result<bool> {
    texts(client, [&fence.key]).await.map(|[epoch]| epoch.as_ref() == Some(&fence.epoch))
}

async fn texts<const N: usize>(
    client: &mut Client,
    keys: [&String; N],
) -> Result<[Option<String>; N]> {
    let mut items = get(client, &keys.map(String::as_bytes), VALUE).await?.into_iter();
    Ok(keys.map(|_| String::from_utf8(items.next()??.data?).ok()))
}

fn parse(number: Option<String>) -> i64 {
    number.and_then(|number| number.trim().parse().ok()).unwrap_or(0)
}
