//! What becomes of the ledger's keys that the source no longer calls for.

use chrono::Utc;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::index::Index;
use super::refresh::{Effect, Known, Refresh, Refreshed};
use super::writer::Writer;
use crate::model::{Entries, Expiry, Hold, Removal, Result, Verdict, Words, tagging};
use crate::state::Book;

/// Batches under way at once.
const LANES: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Remove,
    /// They wait for a hold to end, and must not expire meanwhile.
    Hold,
    /// The job does not prune, or cannot this time. The ledger keeps them until the cache has lost them.
    Leave,
}

/// Call only after a complete read.
pub(super) async fn prune(
    refresh: &Refresh<'_>,
    Known { mut keys, tags, sample, mut left_behind, has_gap, .. }: Known,
) -> Result<Refreshed> {
    let job = refresh.job;
    let prunes = job.prune && !has_gap;
    let removal = Removal {
        had: keys.len() - keys.new_keys(),
        gone: keys.len() - keys.seen(),
        started: refresh.started,
    };
    let hold = match removal.verdict(job.hold, refresh.history, |key| keys.has_seen(key)) {
        _ if refresh.force || !prunes || !job.has_cache() => None,
        Verdict::Proceed => None,
        Verdict::KeepWaiting => refresh.history.hold.clone(),
        Verdict::BeginWaiting => Some(Hold::new(Utc::now(), sample.keys().iter())),
    };
    let fate = match hold {
        Some(_) => Fate::Hold,
        None if prunes => Fate::Remove,
        None => Fate::Leave,
    };

    let mut gone = refresh.log(Book::Keys).unseen(&keys);
    while let Some(gone) = gone.next(&mut keys).await? {
        sweep(refresh, fate, &gone, &mut left_behind).await?;
    }
    if let Effect::Write(writer) = refresh.effect {
        untag(refresh, writer, tags, left_behind).await?;
    }
    Ok(Refreshed {
        hold: hold.filter(|_| refresh.counts.borrow().held > 0),
        sample: Some(sample),
        filter: None,
    })
}

/// Deals with some of the keys, and notes those that stay in the cache.
async fn sweep(
    refresh: &Refresh<'_>,
    fate: Fate,
    gone: &Words,
    left_behind: &mut Index,
) -> Result<()> {
    let is_anothers = refresh.catalog.is_anothers(refresh.job);
    let (mut dropped, ours): (Vec<_>, Vec<_>) = gone.iter().partition(|key| is_anothers(key));
    let (replaced, others): (Vec<_>, Vec<_>) = ours
        .into_iter()
        .partition(|key| refresh.replaced.is_some_and(|replaced| replaced.covers(key)));
    let mut batches = Vec::new();
    for (fate, keys) in [(Fate::Remove, &replaced), (fate, &others)] {
        batches.extend(keys.chunks(Entries::MAX_KEYS).map(|keys| settle(refresh, fate, keys)));
    }
    dropped.extend(stream::iter(batches).buffer_unordered(LANES).try_concat().await?);
    if let Effect::Write(writer) = refresh.effect {
        if fate != Fate::Remove && refresh.job.is_tagged() {
            others.iter().for_each(|key| _ = left_behind.insert(key));
            dropped.iter().for_each(|key| _ = left_behind.remove(key));
        }
        writer.forget(dropped).await?;
    }
    Ok(())
}

/// Drops the tags that no value in the cache has any more.
async fn untag(
    refresh: &Refresh<'_>,
    writer: Writer<'_>,
    mut tags: Index,
    left_behind: Index,
) -> Result<()> {
    let mut unseen = refresh.log(Book::Tags).unseen(&tags);
    while let Some(pairs) = unseen.next(&mut tags).await? {
        let is_stale = |pair: &&[u8]| {
            let key = tagging::split(pair).1;
            !left_behind.contains(key) && !writer.guard.was_purged(key)
        };
        writer.tags.drop_all(pairs.iter().filter(is_stale)).await?;
    }
    Ok(())
}

/// Deals with one batch. Returns the keys that are no longer in the cache.
async fn settle<'a>(refresh: &Refresh<'_>, fate: Fate, keys: &[&'a [u8]]) -> Result<Vec<&'a [u8]>> {
    let Refresh { job, cache, counts, .. } = refresh;
    let (mut lost, mut affected) = (Vec::new(), keys.len());
    match (refresh.effect, fate) {
        (Effect::Preview(_), Fate::Leave) => {}
        (Effect::Preview(preview), _) => preview.note_removals(keys),
        // A proxy is left to expire its pages.
        (Effect::Write(_), Fate::Remove) if !job.has_cache() => lost = keys.to_vec(),
        (Effect::Write(_), Fate::Leave) if !job.has_cache() => {}
        (Effect::Write(writer), Fate::Remove) => {
            lost = writer.remove(keys).await?;
            affected = lost.len();
            // The filter has moved to another key.
            if let (Some(_), [Ok(old)]) =
                (job.filter, &Vec::from_iter(lost.iter().map(|key| str::from_utf8(key)))[..])
            {
                cache.only_redis()?.remove_journal(old).await?;
            }
        }
        (Effect::Write(_), Fate::Hold) if job.expiry == Expiry::Never => {}
        (Effect::Write(_), Fate::Hold) => {
            let ttls: Vec<_> =
                keys.iter().map(|_| refresh.expiry().ttl(0, fastrand::u64(..))).collect();
            cache.renew(keys, &ttls).await?;
        }
        (Effect::Write(_), Fate::Leave) => {
            let there = cache.exist_or_twin(keys, job.backup_key()).await?;
            lost.extend(
                keys.iter()
                    .zip(there)
                    .filter(|(_, there)| !there.contains(&true))
                    .map(|(key, _)| *key),
            );
        }
    }
    counts.send_modify(|counts| match fate {
        Fate::Remove => counts.removed += affected as u64,
        Fate::Hold => counts.held += affected as u64,
        Fate::Leave => {}
    });
    Ok(lost)
}
