//! From a query's rows to batches of entries, each key exactly once.

use std::collections::VecDeque;

use futures_util::Stream;

use super::groups::Groups;
use super::index::Sighting;
use super::pages::Listing;
use super::refresh::{Known, Refresh};
use crate::model::{Backup, Entries, Error, Expiry, Renderer, Result, Rows, Ttl};
use crate::source::Reading;

pub(super) struct Batch {
    pub entries: Entries,
    /// The indices of the entries that the ledger lacks.
    pub new: Vec<usize>,
    /// Likewise of their tags.
    new_tags: Vec<usize>,
    /// How many entries of the run come before these.
    ordinal: u64,
    expiry: Expiry,
    seed: u64,
}

impl Batch {
    pub fn ttl(&self, index: usize) -> Ttl {
        self.expiry.ttl(self.ordinal + index as u64, self.seed)
    }

    /// The same values under the keys of their backups.
    pub fn backups(&self, backup: &Backup) -> Self {
        let mut entries = Entries::default();
        for entry in self.entries.iter() {
            let key = backup.key.of(entry.key()).unwrap_or_default();
            entries.push(|words| {
                [&key[..]].into_iter().chain(entry.parts()).for_each(|word| words.push(word))
            });
        }
        entries.tags = self.entries.tags.clone();
        Self {
            entries,
            new: self.new.clone(),
            new_tags: Vec::new(),
            expiry: backup.expiry,
            ..*self
        }
    }

    /// Some of its keys with other values. Those are the `entries`, which were at `indices` here.
    pub fn with_values(&self, mut entries: Entries, indices: &[usize]) -> Self {
        entries.tags = self.entries.tags.clone();
        let new = (0..indices.len()).filter(|at| self.new.binary_search(&indices[*at]).is_ok());
        let ordinal = self.ordinal + indices.first().map_or(0, |first| *first as u64);
        Self { entries, new: new.collect(), new_tags: Vec::new(), ordinal, ..*self }
    }

    pub fn new_tags(&self) -> impl Iterator<Item = &[u8]> {
        self.new_tags.iter().map(|&index| self.entries.tags.get(index))
    }

    pub fn new_keys(&self) -> impl Iterator<Item = &[u8]> {
        self.new.iter().map(|&index| self.entries.get(index).key())
    }
}

pub(super) struct Batches<'a, 'l> {
    refresh: &'a Refresh<'a>,
    renderer: &'a Renderer,
    /// `None` once the source has confirmed the end.
    reading: Option<&'a mut Reading>,
    known: &'a mut Known,
    /// A collection's rows, which may come in any order, so that none is whole before the end.
    groups: Option<Groups>,
    /// For a URL job.
    listing: Option<&'a mut Listing<'l>>,
    filling: Entries,
    full: VecDeque<Entries>,
    own_prefix: String,
    seed: u64,
}

impl<'a, 'l> Batches<'a, 'l> {
    pub fn new(
        refresh: &'a Refresh<'a>,
        renderer: &'a Renderer,
        reading: &'a mut Reading,
        known: &'a mut Known,
    ) -> Self {
        let key_type = refresh.job.key_type;
        Self {
            refresh,
            renderer,
            reading: Some(reading),
            known,
            groups: key_type
                .is_collection()
                .then(|| Groups::new(key_type, !refresh.job.tags.is_empty())),
            listing: None,
            filling: Entries::default(),
            full: VecDeque::new(),
            own_prefix: refresh.catalog.own_prefix(),
            seed: fastrand::u64(..),
        }
    }

    pub fn of(self, listing: &'a mut Listing<'l>) -> Self {
        Self { listing: Some(listing), ..self }
    }

    pub fn into_stream(self) -> impl Stream<Item = Result<Batch>> {
        futures_util::stream::try_unfold(self, |mut batches| async move {
            Ok(batches.next().await?.map(|batch| (batch, batches)))
        })
    }

    async fn next(&mut self) -> Result<Option<Batch>> {
        loop {
            if let Some(entries) = self.full.pop_front() {
                return self.admit(entries).map(Some);
            }
            if let Some(reading) = &mut self.reading {
                match reading.next().await? {
                    Some(rows) => self.render(&rows)?,
                    None => self.reading = None,
                }
            } else if let Some(groups) = self.groups.take() {
                (self.full, self.groups) = groups.assemble_some().await?;
            } else if self.filling.is_empty() {
                return Ok(None);
            } else {
                self.full.push_back(std::mem::take(&mut self.filling));
            }
        }
    }

    fn render(&mut self, rows: &Rows) -> Result<()> {
        let mut skipped = 0;
        self.listing.iter_mut().for_each(|listing| listing.begin_rows());
        let mut wanted = |key: &[u8]| match self.refresh.only {
            Some(only) if !only.contains_key(key) => {
                self.known
                    .strays
                    .extend((self.known.strays.len() < only.len() + 100).then(|| key.to_vec()));
                false
            }
            _ => true,
        };
        for row in rows.iter() {
            let is_listed = self
                .listing
                .as_mut()
                .is_none_or(|listing| listing.admits(self.renderer, row, &self.known.keys));
            if !is_listed || !self.renderer.render(row, &mut wanted, &mut self.filling)? {
                skipped += 1;
            } else if let Some(groups) = &mut self.groups {
                groups.add(self.filling.get(0), &self.filling.tags)?;
                self.filling.clear();
            } else if self.filling.is_full(self.refresh.job.key_type.stored_as()) {
                self.full.push_back(self.filling.take());
            }
        }
        if self.listing.is_some() && !self.filling.is_empty() {
            // Its pages need not wait for the rest of the list.
            self.full.push_back(std::mem::take(&mut self.filling));
        }
        self.refresh.counts.send_modify(|counts| {
            counts.rows += rows.iter().len() as u64;
            counts.skipped += skipped;
        });
        Ok(())
    }

    fn admit(&mut self, entries: Entries) -> Result<Batch> {
        let (ordinal, mut new) = (self.known.keys.seen(), Vec::new());
        let sightings = self.known.keys.sight(entries.iter().map(|entry| entry.key()));
        for (position, (entry, sighting)) in entries.iter().zip(sightings).enumerate() {
            let key = || String::from_utf8_lossy(entry.key());
            if entry.key().starts_with(self.own_prefix.as_bytes()) {
                return Err(Error::permanent(format!("key `{}` is among preheat's own", key()))
                    .help("start `key` with a fixed prefix, or set another `namespace`"));
            }
            match sighting {
                Sighting::Known => {}
                Sighting::New => new.push(position),
                Sighting::Again => {
                    return Err(Error::permanent(format!("two rows make the key `{}`", key())).help(
                        "put a unique column into `key`, or a separator that its columns lack, or gather the rows with type = \"array\"",
                    ));
                }
            }
        }
        if self.refresh.only.is_none() {
            entries.iter().for_each(|entry| self.known.sample.offer(entry.key()));
        }
        let tags = self.known.tags.sight(entries.tags.iter());
        let new_tags = (0..tags.len()).filter(|&index| tags[index] == Sighting::New).collect();
        Ok(Batch {
            entries,
            new,
            new_tags,
            ordinal,
            expiry: self.refresh.expiry(),
            seed: self.seed,
        })
    }
}
