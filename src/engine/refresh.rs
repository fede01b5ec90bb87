//! One refresh: read the source, render entries, compare, commit the difference, prune.
//!
//! - A key is in the ledger before it is in the cache, so a crash cannot leave one behind.
//! - Nothing is removed until the whole source has been read and all of it confirmed.
//! - A batch is rendered only when a lane is free, so a slow cache slows the read.

use std::sync::{Arc, OnceLock};

use futures_util::TryStreamExt;
use hashbrown::HashSet;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::Engine;
use super::batches::{Batch, Batches};
use super::guard::Keys;
use super::index::Index;
use super::ledger::Log;
use super::lookup::revisit;
use super::plan::Preview;
use super::prune::prune;
use super::writer::{Target, Writer};
use crate::cache::{Cache, Care, Pace, Survey};
use crate::config::Catalog;
use crate::http::Web;
use crate::model::{
    Counts, Error, Expiry, FilterReport, Found, History, Hold, Job, Lookup, PageReport, Purged,
    Renderer, Result, Retry, Sample, Time, Ttl, foreign_shape,
};
use crate::source::{Narrowing, Reading, Source};
use crate::state::{Book, State};

/// Batches under way at once. Most wait for the ledger, which takes all that wait in one write.
const LANES: usize = 16;

/// All that one refresh works with.
pub(super) struct Refresh<'a> {
    pub job: &'a Job,
    pub catalog: &'a Catalog,
    pub cache: &'a Cache,
    pub source: &'a Source,
    pub web: &'a Arc<Web>,
    /// Only a plan can be without.
    pub state: Option<&'a State>,
    pub history: &'a History,
    pub started: Time,
    /// The end of the peaks that the keys have to outlive.
    pub outlive: Option<Time>,
    pub force: bool,
    /// Whether unchanged keys get a fresh TTL.
    pub renews: bool,
    /// For a narrowed read, the only keys that count.
    pub only: Option<&'a Keys>,
    /// Keys that a purge is having replaced. With no row they go, whatever `prune` and `hold` say.
    pub replaced: Option<&'a Purged>,
    pub effect: Effect<'a>,
    pub counts: &'a watch::Sender<Counts>,
    /// Where a URL job's requests are counted, if anyone asks.
    pub visits: Option<&'a Mutex<PageReport>>,
    pub pace: Pace,
}

/// What becomes of the differences.
#[derive(Clone, Copy)]
pub(super) enum Effect<'a> {
    Write(Writer<'a>),
    Preview(&'a Preview),
}

/// What the ledger held before the refresh, and what the refresh has come across.
pub(super) struct Known {
    pub keys: Index,
    pub tags: Index,
    pub sample: Sample,
    /// Keys without a row that stay in the cache, and so keep their tags.
    pub left_behind: Index,
    /// Of a narrowed read: some keys that it had rows of and was not asked for.
    pub strays: HashSet<Vec<u8>>,
    /// Part of the source could not be read, so a key that was not met may yet be called for.
    pub has_gap: bool,
}

/// What a complete refresh leaves.
pub(super) struct Refreshed {
    /// If a removal has to wait.
    pub hold: Option<Hold>,
    /// `None` if the last one still stands.
    pub sample: Option<Sample>,
    pub filter: Option<FilterReport>,
}

impl Known {
    /// For a narrowed read, which adds its keys to the ledger without looking.
    pub fn nothing() -> Self {
        Self {
            keys: Index::new(),
            tags: Index::new(),
            sample: Sample::of(64),
            left_behind: Index::new(),
            strays: HashSet::new(),
            has_gap: false,
        }
    }
}

impl<'a> Refresh<'a> {
    /// An unforced refresh of the whole job that begins now.
    pub fn of(
        engine: &'a Engine,
        job: &'a Job,
        state: Option<&'a State>,
        history: &'a History,
        effect: Effect<'a>,
        counts: &'a watch::Sender<Counts>,
    ) -> Self {
        let (catalog, cache, started) = (&engine.catalog, engine.cache(job), chrono::Utc::now());
        Self {
            job,
            catalog,
            cache,
            state,
            history,
            started,
            outlive: None,
            source: engine.source(job),
            web: &engine.web,
            visits: None,
            force: false,
            renews: true,
            only: None,
            replaced: None,
            effect,
            counts,
            pace: Pace::default(),
        }
    }

    /// Refreshes the whole job.
    pub async fn perform(&self, reading: &mut Reading, mut known: Known) -> Result<Refreshed> {
        if let Some(filter) = &self.job.filter {
            return Box::pin(self.rebuild(filter, reading, known)).await;
        }
        let survey = self.cache.survey(self.job.key.prefix()).await?;
        self.load(reading, &mut known, &survey).await?;
        revisit(self, &mut known).await?;
        prune(self, known).await
    }

    /// The latest rows of `keys`, and maybe others: by the `lookup`, or else by the job's query.
    pub fn read_only(&self, keys: &Keys, lookup: Option<&Lookup>) -> Reading {
        let (query, narrowing) =
            Narrowing::to_keys(self.job, lookup, keys.keys().map(Vec::as_slice));
        self.source.read_narrowed(&query, narrowing)
    }

    /// Starts `reading`, and binds the job's templates to its columns.
    pub async fn renderer(&self, reading: &mut Reading) -> Result<Renderer> {
        Renderer::bind(self.job, &reading.columns().await?)
            .map_err(|mut all| all.swap_remove(0).error)
    }

    /// Brings every key that the rows call for up to date.
    pub async fn load(
        &self,
        reading: &mut Reading,
        known: &mut Known,
        survey: &Survey,
    ) -> Result<()> {
        if let Some(pages) = &self.job.pages {
            return Box::pin(self.load_pages(pages, reading, known, survey)).await;
        }
        let renderer = self.renderer(reading).await?;
        // A key or a value that Memcached cannot hold leaves no other batch stale.
        let (goes_on, refusal) =
            (self.cache.redis().is_none() && self.history.is_settled(self.job), OnceLock::new());
        let reconcile = async |batch| match self.reconcile(batch, &renderer, survey).await {
            Err(error) if goes_on && error.retry == Retry::Permanent => {
                refusal.set(error).or(Ok(()))
            }
            outcome => outcome,
        };
        Batches::new(self, &renderer, reading, known)
            .into_stream()
            .try_for_each_concurrent(LANES, &reconcile)
            .await?;
        refusal.into_inner().map_or(Ok(()), Err)?;

        let (confirmed, rendered) = (self.counts.borrow().keys(), known.keys.seen());
        if confirmed != rendered {
            return Err(Error::passing(format!(
                "the cache confirmed {confirmed} of {rendered} keys"
            )));
        }
        Ok(())
    }

    pub async fn reconcile(
        &self,
        batch: Batch,
        renderer: &Renderer,
        survey: &Survey,
    ) -> Result<()> {
        let mut found = self.compare(&batch, renderer, survey).await?;
        let mut purged = HashSet::new();
        match self.effect {
            Effect::Preview(preview) => preview.note(self.job, &batch.entries, &found),
            Effect::Write(writer) => {
                tokio::try_join!(
                    writer.keys.add(batch.new_keys()),
                    writer.tags.add(batch.new_tags())
                )?;
                purged = self.write(writer, Target::Keys, &batch, &mut found, survey).await?;
                Box::pin(self.write_twins(writer, &batch, &found, renderer)).await?;
            }
        }
        self.counts.send_modify(|counts| {
            counts.purged += purged.len() as u64;
            let settled =
                batch.entries.iter().zip(&found).filter(|(entry, _)| !purged.contains(entry.key()));
            settled.for_each(|(_, found)| counts.note(found));
        });
        Ok(())
    }

    /// Renews what is the same and commits the rest. Returns the keys that purges have overtaken.
    async fn write<'b>(
        &self,
        writer: Writer<'_>,
        target: Target<'_>,
        batch: &'b Batch,
        found: &mut [Found],
        survey: &Survey,
    ) -> Result<HashSet<&'b [u8]>> {
        self.renew(batch, found, survey).await?;
        let (kind, mut writes) = (self.job.key_type.stored_as(), Vec::new());
        for index in (0..found.len()).filter(|&index| found[index] != Found::Same) {
            writes
                .push(self.cache.prepare(kind, batch.entries.get(index), batch.ttl(index)).await?);
        }
        writer.commit(target, &writes, &batch.entries.tags).await
    }

    /// Brings the backups of `batch` up to date, and forgets that any of its keys had no row.
    async fn write_twins(
        &self,
        writer: Writer<'_>,
        batch: &Batch,
        found: &[Found],
        renderer: &Renderer,
    ) -> Result<()> {
        if let Some(backup) = &self.job.backup {
            let (backups, survey) = (batch.backups(backup), Survey::UNKNOWN);
            let mut found = self.compare(&backups, renderer, &survey).await?;
            self.write(writer, Target::Backups(&backup.key), &backups, &mut found, &survey).await?;
        }
        if let Some(lookup) = &self.job.lookup {
            let written =
                batch.entries.iter().zip(found).filter(|(_, found)| **found != Found::Same);
            let keys: Vec<_> = written.map(|(entry, _)| entry.key()).collect();
            self.cache.strike_twins(&[&lookup.missing], &keys).await?;
        }
        Ok(())
    }

    /// The refusal to overwrite `key`, which holds a value of another `shape`.
    pub fn foreign(&self, key: &[u8], shape: &str) -> Error {
        let key = String::from_utf8_lossy(key);
        Error::permanent(format!("key `{key}` holds {shape}, which this job would not write")).help(
            format!(
                "whatever reads it may break; choose another `key`, \
             or overwrite such values with `preheat warm --force {}`",
                self.job.family
            ),
        )
    }

    /// That of keys that are written now.
    pub fn expiry(&self) -> Expiry {
        self.job.expiry.outliving(self.outlive, chrono::Utc::now())
    }

    pub fn log(&self, book: Book) -> Log<'_> {
        Log { state: self.state, job: &self.job.name, book }
    }

    /// What the cache holds. Until the job has run once with its key template, whatever it finds
    /// there is someone else's, and must have the shape of its own values.
    async fn compare(
        &self,
        batch: &Batch,
        renderer: &Renderer,
        survey: &Survey,
    ) -> Result<Vec<Found>> {
        if !survey.may_hold_any(&batch.entries) {
            return Ok(vec![Found::Nothing; batch.entries.len()]);
        }
        let settled = self.history.is_settled(self.job);
        let care = if settled || self.force { Care::Values } else { Care::ValuesAndTypes };
        let found = self
            .cache
            .compare(self.job.key_type.stored_as(), &batch.entries, care, &self.pace)
            .await?;
        for &index in batch.new.iter().filter(|_| care == Care::ValuesAndTypes) {
            let entry = batch.entries.get(index);
            let stand_in = self.job.lookup.as_ref().and_then(|lookup| lookup.missing_value.clone());
            if let Some(shape) = foreign_shape(self.job, renderer, entry, &found[index])
                && stand_in.is_none_or(|value| found[index] != Found::Other(vec![value.into()]))
            {
                return Err(self.foreign(entry.key(), &shape));
            }
        }
        Ok(found)
    }

    /// Renews the TTLs of the unchanged keys. One that has just expired is then to be written.
    async fn renew(&self, batch: &Batch, found: &mut [Found], survey: &Survey) -> Result<()> {
        if !self.renews || batch.ttl(0) == Ttl::Never && !survey.expiring {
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
