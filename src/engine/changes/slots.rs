//! Seeing to it that no replication slot fills its database's disk.
//!
//! Every daemon watches the sizes by itself, so that this goes on without the state database, a
//! cache or the log's reader. Whoever reads the log then finds the slot gone, and makes another.

use std::collections::HashSet;
use std::time::Duration;

use bytesize::ByteSize;
use futures_util::future::join_all;
use tokio::time::sleep;

use super::follow::Bookmark;
use super::poll;
use crate::engine::Engine;
use crate::model::Result;
use crate::source::changes::Slot;
use crate::state::State;

const PERIOD: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_secs(10);

impl Engine {
    pub(super) async fn watch_slots(&self, state: &State) {
        let watches = self.followers().filter_map(|(source, _)| {
            Some(self.watch_slot(source, self.sources[source].slot(&self.catalog.namespace)?))
        });
        let forgetting = async {
            while let Err(error) = self.forget_unused(state).await {
                tracing::warn!("cannot drop the slots that no job follows any more: {error}");
                sleep(RETRY).await;
            }
        };
        tokio::join!(join_all(Vec::from_iter(watches)), forgetting);
    }

    async fn watch_slot(&self, source: &str, mut slot: Slot) {
        let limit = self.catalog.sources[source].limits.max_retained_wal;
        loop {
            // A server that is away is reported by the log's reader.
            let mut usage = slot.usage().await.ok().flatten();
            if let Some(retained) =
                usage.as_ref().map(|usage| usage.retained_bytes).filter(|bytes| *bytes > limit)
            {
                let name = format!(
                    "the slot {}, which holds back {} of WAL",
                    slot.name(),
                    ByteSize(retained)
                );
                match slot.remove().await {
                    Ok(_) => {
                        tracing::warn!(source, "dropped {name}, more than `max_retained_wal`");
                        usage = None;
                    }
                    Err(error) => tracing::error!(source, "cannot drop {name}: {error}"),
                }
            }
            match usage {
                Some(usage) => self.tracked.usage.lock().insert(source.to_owned(), usage),
                None => self.tracked.usage.lock().remove(source),
            };
            sleep(PERIOD).await;
        }
    }

    /// Forgets the positions that the configuration has no use for, and drops their slots.
    async fn forget_unused(&self, state: &State) -> Result<()> {
        let polled = self.catalog.jobs.iter().filter(|job| job.cursor().is_some());
        let logs = self.followers().map(|(source, _)| self.bookmark_name(source));
        let used = HashSet::<_>::from_iter(logs.chain(polled.map(|job| poll::bookmark_name(job))));
        for name in state.position_names().await?.into_iter().filter(|name| !used.contains(name)) {
            let bookmark = if name.starts_with("log ") {
                state.stored_position::<Bookmark>(&name).await?
            } else {
                None
            };
            if let Some((address, slot)) = bookmark.and_then(|bookmark| bookmark.slot) {
                self.drop_unused(&address, &slot).await?;
            }
            state.forget_position(&name).await?;
        }
        Ok(())
    }

    async fn drop_unused(&self, address: &str, name: &str) -> Result<()> {
        let mut there = self.sources.values().filter(|source| source.address() == address);
        let Some(slot) = there.find_map(|source| source.slot(&self.catalog.namespace)) else {
            let help = format!(
                "unless that server is still followed under another name, run `select pg_drop_replication_slot('{name}');` there"
            );
            tracing::warn!(
                help,
                "no source leads to {address} any more, where the slot {name} may be holding back WAL"
            );
            return Ok(());
        };
        let mut slot = slot.renamed(name);
        if slot.remove().await? {
            tracing::info!("dropped the slot {name}, which no job follows any more");
        }
        slot.close().await;
        Ok(())
    }
}
