//! A URL job's refresh. Its rows make URLs, and where it has a cache, their bodies are the values.

use std::sync::Arc;

use futures_util::TryStreamExt;
use parking_lot::Mutex;

use super::batches::{Batch, Batches};
use super::guard::{Keys, Want};
use super::index::Index;
use super::refresh::{Effect, Known, Refresh};
use super::session::Session;
use super::visit::{Outcome, Visitor, texts};
use super::writer::Writer;
use crate::cache::Survey;
use crate::model::{
    Entries, Error, Input, Job, Kind, Pages, RedisType, Renderer, Result, Row, Sitemap, Words,
};
use crate::source::Reading;

/// Batches under way at once, so that a page that hangs leaves the other requests their turns.
const LANES: usize = 8;

/// Tells the rows whose URLs are to be requested.
pub(super) struct Listing<'a> {
    job: &'a Job,
    pages: &'a Pages,
    visitor: &'a Visitor<'a>,
    /// Each key with its URL. Where those are the same, only of the present rows.
    met: Index,
    scratch: Vec<u8>,
    /// Whether a sitemap could not be read, so that the list may lack any URL.
    has_gap: bool,
}

impl Listing<'_> {
    /// Call before more rows, once all keys so far have been sighted.
    pub fn begin_rows(&mut self) {
        if !self.pages.is_stored {
            self.met = Index::new();
        }
    }

    pub fn admits(&mut self, renderer: &Renderer, row: Row<'_>, sighted: &Index) -> bool {
        if matches!(self.job.input, Input::Sitemap(_)) && row.cell(Sitemap::GAP).kind != Kind::Null
        {
            self.visitor.note_failure(Error::passing(String::from_utf8_lossy(
                row.cell(Sitemap::GAP).bytes,
            )));
            self.has_gap = true;
            return false;
        }
        self.scratch.clear();
        if !renderer.render_url(row, &mut self.scratch) {
            return false;
        }
        let url = String::from_utf8_lossy(&self.scratch);
        if self.pages.url.may_stray()
            && let Err(error) = self.pages.access.admit(&url)
        {
            self.visitor.note_refusal(&url, error);
            return false;
        }
        let may_be_new = match self.pages.is_stored {
            true => renderer.render_key(row, &mut self.scratch),
            false => !sighted.has_seen(&self.scratch),
        };
        may_be_new && self.met.insert(&self.scratch)
    }
}

/// The keys that got no body.
#[derive(Default)]
struct Unstored {
    /// Those that are to be removed, and those that were never in the ledger.
    gone: Words,
    never_there: Words,
    /// Those whose old value stays.
    kept: Words,
    failure: Option<Error>,
}

impl Refresh<'_> {
    pub(super) async fn load_pages(
        &self,
        pages: &Arc<Pages>,
        reading: &mut Reading,
        known: &mut Known,
        survey: &Survey,
    ) -> Result<()> {
        let (renderer, own_report) = (self.renderer(reading).await?, Mutex::default());
        let visitor = Visitor::new(self.web, pages, self.visits.unwrap_or(&own_report));
        let mut listing = Listing {
            job: self.job,
            pages,
            visitor: &visitor,
            met: Index::new(),
            scratch: Vec::new(),
            has_gap: false,
        };
        let unstored = Mutex::default();
        let visit = async |batch: Batch| {
            if let Effect::Write(writer) = self.effect {
                writer.tags.add(batch.new_tags()).await?;
            }
            match self.effect {
                _ if pages.is_stored => {
                    self.store(&batch, &visitor, &renderer, survey, &unstored).await
                }
                Effect::Write(writer) => self.warm(&batch, &visitor, writer).await,
                Effect::Preview(preview) => {
                    preview.note_urls(batch.new_keys());
                    self.counts.send_modify(|counts| {
                        counts.created += batch.new.len() as u64;
                        counts.unchanged += (batch.entries.len() - batch.new.len()) as u64;
                    });
                    Ok(())
                }
            }
        };
        Batches::new(self, &renderer, reading, known)
            .of(&mut listing)
            .into_stream()
            .try_for_each_concurrent(LANES, &visit)
            .await?;

        let Unstored { gone, never_there, kept, failure } = unstored.into_inner();
        gone.iter().for_each(|key| known.keys.unsee(key));
        never_there.iter().for_each(|key| known.keys.forget_new(key));
        known.left_behind.insert_all(kept.iter());
        let mut absent = Index::new();
        absent.insert_all([&gone, &never_there, &kept].into_iter().flat_map(Words::iter));
        known.sample.retain(|key| !absent.contains(key));
        known.has_gap = listing.has_gap;
        match self.effect {
            _ if self.only.is_some() => failure.map_or(Ok(()), Err),
            Effect::Preview(_) if !pages.is_stored && known.keys.seen() > 0 => Ok(()),
            _ => visitor.verdict(),
        }
    }

    /// A URL is in the ledger whatever comes of it, since a visitor may yet put it into the proxy.
    async fn warm(&self, batch: &Batch, visitor: &Visitor<'_>, writer: Writer<'_>) -> Result<()> {
        writer.keys.add(batch.new_keys()).await?;
        let urls = texts(batch.entries.iter().map(|entry| entry.key()));
        let count = async |(_, outcome)| {
            self.counts.send_modify(|counts| match outcome {
                Outcome::Served { was_cached: true, .. } => counts.unchanged += 1,
                Outcome::Served { .. } => counts.created += 1,
                _ => counts.skipped += 1,
            });
            Ok(())
        };
        visitor.visit_all(urls)?.try_for_each(&count).await
    }

    async fn store(
        &self,
        batch: &Batch,
        visitor: &Visitor<'_>,
        renderer: &Renderer,
        survey: &Survey,
        unstored: &Mutex<Unstored>,
    ) -> Result<()> {
        let is_early = |index: &usize| match self.effect {
            Effect::Write(writer) => writer.guard.awaits_proxy(batch.entries.get(*index).key()),
            Effect::Preview(_) => false,
        };
        let (early, asked): (Vec<_>, Vec<_>) = (0..batch.entries.len()).partition(is_early);
        early
            .into_iter()
            .for_each(|index| self.leave(batch, index, &Outcome::Elsewhere, &mut unstored.lock()));
        let urls = texts(asked.iter().map(|index| batch.entries.get(*index).part(0)));
        let mut visits = std::pin::pin!(visitor.visit_all(urls)?);
        let (mut bodies, mut indices) = (Entries::default(), Vec::new());
        loop {
            let visit = visits.try_next().await?.map(|(at, outcome)| (asked[at], outcome));
            let has_ended = visit.is_none();
            match visit {
                Some((index, Outcome::Served { body: Some(body), .. })) => {
                    Renderer::check_size(body.len())?;
                    bodies.push(|words| {
                        [batch.entries.get(index).key(), &body]
                            .into_iter()
                            .for_each(|word| words.push(word))
                    });
                    indices.push(index);
                }
                Some((index, outcome)) => self.leave(batch, index, &outcome, &mut unstored.lock()),
                None => {}
            }
            if bodies.is_full(RedisType::String) || has_ended && !bodies.is_empty() {
                let some =
                    batch.with_values(std::mem::take(&mut bodies), &std::mem::take(&mut indices));
                self.reconcile(some, renderer, survey).await?;
            }
            if has_ended {
                return Ok(());
            }
        }
    }

    /// The old value stays, unless the page is gone or a purge is waiting for it to be replaced.
    fn leave(&self, batch: &Batch, index: usize, outcome: &Outcome, unstored: &mut Unstored) {
        let entry = batch.entries.get(index);
        let key = entry.key();
        let is_purged = self.replaced.is_some_and(|replaced| replaced.covers(key))
            || self.only.is_some_and(|only| only.get(key) == Some(&Want::Replace));
        if is_purged || matches!(outcome, Outcome::Gone) {
            match batch.new.binary_search(&index) {
                Ok(_) => unstored.never_there.push(key),
                Err(_) => unstored.gone.push(key),
            }
        } else {
            unstored.kept.push(key);
            if matches!(outcome, Outcome::Failed) {
                let url = String::from_utf8_lossy(entry.part(0));
                unstored
                    .failure
                    .get_or_insert_with(|| Error::passing(format!("{url:.200} was not served")));
            }
        }
        self.counts.send_modify(|counts| counts.skipped += 1);
    }
}

impl Session<'_> {
    /// Requests URLs that a proxy has dropped. That one fails is no reason for a full run.
    pub(super) async fn warm_again(&self, pages: &Arc<Pages>, urls: &Keys) -> Result<()> {
        let report = Mutex::default();
        let visitor = Visitor::new(&self.engine.web, pages, &report);
        let visits = visitor.visit_all(texts(urls.keys().map(Vec::as_slice)))?;
        visits.try_for_each(|_| std::future::ready(Ok(()))).await?;
        for problem in &report.lock().problems {
            tracing::warn!(job = self.job.name, "a purged page was not warmed again: {problem}");
        }
        Ok(())
    }
}
