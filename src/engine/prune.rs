//! What becomes of the ledger's keys that the source no longer calls for.

use chrono::Utc;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::index::Index;
use super::ledger::Replay;
use super::refresh::{Effect, Refresh};
use crate::model::{Entries, Expiry, Hold, Removal, Result, Words};

/// Keys that are dealt with, and then dropped from the ledger, in one go.
const SWEEP: usize = 32 * Entries::MAX_KEYS;
/// Batches under way at once.
const LANES: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Remove,
    /// They wait for a hold to end, and must not expire meanwhile.
    Hold,
    /// The job does not prune. The ledger keeps them until the cache has lost them.
    Leave,
}

/// Call only after a complete read. Returns the hold, if the removal has to wait.
pub(super) async fn prune(refresh: &Refresh<'_>, mut index: Index) -> Result<Option<Hold>> {
    let job = refresh.job;
    let removal = Removal {
        had: index.len() - index.new_keys(),
        gone: index.len() - index.seen(),
        kept: index.seen(),
        started: refresh.started,
    };
    let hold =
        removal.hold(job.hold, refresh.history, Utc::now()).filter(|_| job.prune && !refresh.force);
    let fate = match hold {
        Some(_) => Fate::Hold,
        None if job.prune => Fate::Remove,
        None => Fate::Leave,
    };

    let (mut replay, mut left) = (Replay::new(refresh.state, &job.name), removal.gone);
    let mut gone = Words::default();
    while left > 0
        && let Some(chunk) = replay.next().await?
    {
        for key in chunk.keys().filter(|key| index.claim_gone(key)) {
            gone.push(key);
            left -= 1;
        }
        if gone.len() >= SWEEP {
            sweep(refresh, fate, &std::mem::take(&mut gone), &mut index).await?;
        }
    }
    sweep(refresh, fate, &gone, &mut index).await?;
    if let Effect::Write { ledger, .. } = refresh.effect {
        ledger.compact(index).await?;
    }
    Ok(hold)
}

async fn sweep(refresh: &Refresh<'_>, fate: Fate, gone: &Words, index: &mut Index) -> Result<()> {
    let (mut dropped, ours): (Vec<_>, Vec<_>) =
        gone.iter().partition(|key| has_moved(refresh, key));
    let batches: Vec<_> =
        ours.chunks(Entries::MAX_KEYS).map(|keys| settle(refresh, fate, keys)).collect();
    dropped.extend(stream::iter(batches).buffer_unordered(LANES).try_concat().await?);
    if let Effect::Write { ledger, .. } = refresh.effect {
        dropped.iter().for_each(|key| _ = index.remove(key));
        ledger.drop_keys(dropped.into_iter()).await?;
    }
    Ok(())
}

/// Whether `key` is from an earlier template of this job's, which another job now has.
fn has_moved(refresh: &Refresh<'_>, key: &[u8]) -> bool {
    let job = refresh.job;
    !job.key.could_make(key)
        && refresh
            .catalog
            .jobs
            .iter()
            .any(|other| other.cache == job.cache && other.key.could_make(key))
}

/// Deals with one batch. Returns the keys that are no longer in the cache.
async fn settle<'a>(refresh: &Refresh<'_>, fate: Fate, keys: &[&'a [u8]]) -> Result<Vec<&'a [u8]>> {
    let Refresh { job, cache, counts, .. } = refresh;
    let mut lost = Vec::new();
    match (refresh.effect, fate) {
        (Effect::Preview(_), Fate::Leave) => {}
        (Effect::Preview(preview), _) => preview.note_removals(keys),
        (Effect::Write { fence, .. }, Fate::Remove) => {
            cache.remove(fence, keys).await?;
            lost.extend(keys);
        }
        (Effect::Write { .. }, Fate::Hold) if job.expiry == Expiry::Never => {}
        (Effect::Write { .. }, Fate::Hold) => {
            let ttls: Vec<_> = keys.iter().map(|_| job.expiry.ttl(0, fastrand::u64(..))).collect();
            cache.renew(keys, &ttls).await?;
        }
        (Effect::Write { .. }, Fate::Leave) => {
            let there = cache.exist(keys).await?;
            lost.extend(keys.iter().zip(there).filter(|(_, there)| !there).map(|(key, _)| *key));
        }
    }
    counts.send_modify(|counts| match fate {
        Fate::Remove => counts.removed += keys.len() as u64,
        Fate::Hold => counts.held += keys.len() as u64,
        Fate::Leave => {}
    });
    Ok(lost)
}
