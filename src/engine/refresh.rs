//! One refresh: read the source, render entries, compare, commit the difference, prune.
//!
//! - A key is in the ledger before it is in the cache, so a crash cannot leave one behind.
//! - Nothing is removed until the whole source has been read and all of it confirmed.
//! - A batch is rendered only when a lane is free, so a slow cache slows the read.

use futures_util::TryStreamExt;
use tokio::sync::watch;

use super::batches::{Batch, Batches};
use super::ledger::{self, Ledger};
use super::plan::Preview;
use super::prune::prune;
use crate::cache::{Cache, Care, Fence, Survey, Write};
use crate::config::Catalog;
use crate::model::{
    Counts, Error, Found, History, Hold, Job, Renderer, Result, Time, Ttl, foreign_shape,
};
use crate::source::Reading;
use crate::state::State;

/// Batches under way at once. Most wait for the ledger, which takes all that wait in one write.
const LANES: usize = 16;

/// All that one refresh works with.
pub(super) struct Refresh<'a> {
    pub job: &'a Job,
    pub catalog: &'a Catalog,
    pub cache: &'a Cache,
    /// Only a plan can be without.
    pub state: Option<&'a State>,
    pub history: &'a History,
    pub started: Time,
    pub force: bool,
    pub effect: Effect<'a>,
    pub counts: &'a watch::Sender<Counts>,
}

/// What becomes of the differences.
#[derive(Clone, Copy)]
pub(super) enum Effect<'a> {
    Write { fence: &'a Fence, ledger: &'a Ledger<'a> },
    Preview(&'a Preview),
}

impl Refresh<'_> {
    /// Returns the hold, if a removal has to wait.
    pub async fn perform(&self, reading: &mut Reading) -> Result<Option<Hold>> {
        let survey = self.cache.survey(self.job.key.prefix()).await?;
        let mut index = ledger::load(self.state, &self.job.name).await?;
        let columns = reading.columns().await?;
        let renderer =
            Renderer::bind(self.job, &columns).map_err(|mut all| all.swap_remove(0).error)?;

        Batches::new(self, &renderer, reading, &mut index)
            .into_stream()
            .try_for_each_concurrent(LANES, |batch| self.reconcile(batch, &renderer, survey))
            .await?;

        let confirmed = self.counts.borrow().keys();
        if confirmed != index.seen() {
            let rendered = index.seen();
            return Err(Error::passing(format!(
                "the cache confirmed {confirmed} of {rendered} keys"
            )));
        }
        prune(self, index).await
    }

    async fn reconcile(&self, batch: Batch, renderer: &Renderer, survey: Survey) -> Result<()> {
        let mut found = self.compare(&batch, renderer, survey).await?;
        match self.effect {
            Effect::Preview(preview) => preview.note(self.job, &batch.entries, &found),
            Effect::Write { fence, ledger } => {
                ledger.add(batch.new_keys()).await?;
                self.renew(&batch, &mut found, survey).await?;
                let writes: Vec<_> = (0..found.len())
                    .filter(|&index| found[index] != Found::Same)
                    .map(|index| Write { entry: batch.entries.get(index), ttl: batch.ttl(index) })
                    .collect();
                self.cache.commit(fence, self.job.key_type.stored_as(), &writes).await?;
            }
        }
        self.counts.send_modify(|counts| found.iter().for_each(|found| counts.note(found)));
        Ok(())
    }

    /// What the cache holds. Until the job has run once with its key template, whatever it finds
    /// there is someone else's, and must have the shape of its own values.
    async fn compare(
        &self,
        batch: &Batch,
        renderer: &Renderer,
        survey: Survey,
    ) -> Result<Vec<Found>> {
        if !survey.occupied {
            return Ok(vec![Found::Nothing; batch.entries.len()]);
        }
        let settled =
            self.history.settled.as_ref().is_some_and(|last| last.key == self.job.key.to_string());
        let care = if settled || self.force { Care::Values } else { Care::ValuesAndTypes };
        let found = self.cache.compare(self.job.key_type.stored_as(), &batch.entries, care).await?;
        for &index in batch.new.iter().filter(|_| care == Care::ValuesAndTypes) {
            let entry = batch.entries.get(index);
            if let Some(shape) = foreign_shape(self.job, renderer, entry, &found[index]) {
                let key = String::from_utf8_lossy(entry.key());
                return Err(Error::permanent(format!(
                    "key `{key}` holds {shape}, which this job would not write"
                ))
                .help(format!(
                    "whatever reads it may break; choose another `key`, \
                     or overwrite such values with `preheat warm --force {}`",
                    self.job.name
                )));
            }
        }
        Ok(found)
    }

    /// Renews the TTLs of the unchanged keys. One that has just expired is then to be written.
    async fn renew(&self, batch: &Batch, found: &mut [Found], survey: Survey) -> Result<()> {
        if batch.ttl(0) == Ttl::Never && !survey.expiring {
            return Ok(());
        }
        let same: Vec<_> = (0..found.len()).filter(|&index| found[index] == Found::Same).collect();
        let keys: Vec<_> = same.iter().map(|&index| batch.entries.get(index).key()).collect();
        let ttls: Vec<_> = same.iter().map(|&index| batch.ttl(index)).collect();
        for (index, still_there) in same.into_iter().zip(self.cache.renew(&keys, &ttls).await?) {
            if !still_there {
                found[index] = Found::Nothing;
            }
        }
        Ok(())
    }
}
