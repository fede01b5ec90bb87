//! A full run's look at the keys that its query does not call for, and that `lookup` may.

use std::collections::HashMap;

use crate::cache::{Pace, Survey};
use crate::engine::guard::Want;
use crate::engine::refresh::{Effect, Known, Refresh};
use crate::model::{Entries, Result};
use crate::state::Book;

/// Reads those again that are in the cache, and lets the ledger forget those that have expired.
/// What is left unseen after this has no row. Their TTLs are not renewed, or all that was ever
/// asked for would stay for good.
pub(in crate::engine) async fn revisit(refresh: &Refresh<'_>, known: &mut Known) -> Result<()> {
    let Refresh { job, cache, .. } = *refresh;
    if job.lookup.is_none() || known.keys.len() == known.keys.seen() {
        return Ok(());
    }
    let (mut index, is_anothers) = (known.keys.clone(), refresh.catalog.is_anothers(job));
    // A backup may then have columns that the job is no longer to show.
    let was_edited =
        refresh.history.settled.as_ref().is_some_and(|last| last.fingerprint != job.fingerprint());
    let mut unseen = refresh.log(Book::Keys).unseen(&index);
    while let Some(page) = unseen.next(&mut index).await? {
        let ours =
            Vec::from_iter(page.iter().filter(|key| job.key.could_make(key) && !is_anothers(key)));
        let (mut live, mut expired, mut outdated) = (HashMap::new(), Vec::new(), Vec::new());
        for keys in ours.chunks(Entries::MAX_KEYS) {
            let there = cache.exist_or_twin(keys, job.backup_key()).await?;
            for (&key, there) in keys.iter().zip(there) {
                match there {
                    [true, _] => _ = live.insert(key.to_vec(), Want::Load),
                    // A purge is waiting for the backup to go.
                    [false, true]
                        if refresh.replaced.is_some_and(|replaced| replaced.covers(key)) => {}
                    [false, true] if was_edited => {
                        outdated.extend(known.keys.remove(key).then_some(key))
                    }
                    // It stays in the ledger, so that purges find its backup.
                    [false, true] => keep(known, key),
                    [false, false] => expired.extend(known.keys.remove(key).then_some(key)),
                }
            }
        }
        if let Effect::Write(writer) = refresh.effect {
            for keys in outdated.chunks(Entries::MAX_KEYS) {
                expired.extend(writer.remove(keys).await?);
            }
            writer.forget(expired).await?;
        }
        if live.is_empty() {
            continue;
        }
        let sorted = refresh.read_sorted(live).await?;
        for (keys, mut reading) in sorted.sound {
            let refresh =
                Refresh { only: Some(&keys), renews: false, pace: Pace::default(), ..*refresh };
            refresh.load(&mut reading, known, &Survey::UNKNOWN).await?;
        }
        if let Some((key, error)) = sorted.bad.first() {
            let (count, key) = (sorted.bad.len(), String::from_utf8_lossy(key));
            tracing::warn!(
                job = job.name,
                count,
                "`{key}` keeps its old value, since its `lookup` fails: {error}"
            );
        }
        sorted.bad.iter().for_each(|(key, _)| keep(known, key));
    }
    Ok(())
}

/// Leaves `key` in the ledger, and out of the pruning.
fn keep(known: &mut Known, key: &[u8]) {
    known.keys.remove(key);
    known.left_behind.insert(key);
}
