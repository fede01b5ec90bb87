//! A bloom job's run: anchor the journal, read the items, build, upload aside, check, swap (promise 6).

mod items;
mod serve;

use std::sync::Arc;

use chrono::Utc;
use futures_util::TryStreamExt;

pub use serve::Download;

use super::guard::{Lane, Want};
use super::prune::prune;
use super::refresh::{Effect, Known, Refresh, Refreshed};
use super::writer::Writer;
use crate::cache::{Anchor, Loading, Occupant, Passage, Staged};
use crate::model::words::unframe;
use crate::model::{
    Bits, Error, Filter, FilterReport, Found, History, Hold, Removal, Result, Sample, Shape,
    Verdict,
};
use crate::source::Reading;
use items::Items;

/// Members that are kept, to tell the next run how many have gone.
const SAMPLED: usize = 1024;
/// Those that a hold keeps, and that the server is asked about before a swap.
const WITNESSES: usize = 64;

/// A filter, and what it was made from.
struct Built {
    items: Arc<Items>,
    sample: Sample,
    bits: Bits,
    header: Vec<u8>,
    report: FilterReport,
}

impl Refresh<'_> {
    /// `reading` must not have been started.
    pub(super) async fn rebuild(
        &self,
        filter: &Filter,
        reading: &mut Reading,
        mut known: Known,
    ) -> Result<Refreshed> {
        let (key, redis) = (self.job.key.prefix(), self.cache.only_redis()?);
        let is_settled = self.history.is_settled(self.job);
        let loading = redis.loading(key, filter.format).await?;
        let found = match redis.occupant(key).await? {
            Occupant::Nothing => Found::Nothing,
            Occupant::Other if !is_settled && !self.force => {
                return Err(self.foreign(key.as_bytes(), "something that is no filter"));
            }
            _ => Found::OtherType,
        };
        let anchored = match self.effect {
            Effect::Write(writer) => {
                redis.vet_filter(key, is_settled, false).await?;
                Some((writer, redis.anchor(key, filter.grace).await?))
            }
            Effect::Preview(_) => None,
        };

        let mut built = self.build(filter, reading).await?;
        known.keys.sight([key.as_bytes()].into_iter());
        if let Some(hold) = self.hold(&built, is_settled).await? {
            if anchored.is_some() {
                self.add_to_old(&built.items).await?;
            }
            return Ok(Refreshed { hold: Some(hold), sample: None, filter: Some(built.report) });
        }
        let is_in_place = match (anchored, self.effect) {
            (Some((writer, anchor)), _) => {
                writer
                    .keys
                    .add([key.as_bytes()].into_iter().filter(|_| known.keys.new_keys() > 0))
                    .await?;
                let staged = self.stage(filter, loading, &mut built).await?;
                self.swap(writer, &staged, &anchor).await?
            }
            (_, Effect::Preview(preview)) => {
                preview.note_size(built.report.bytes, &found);
                true
            }
            _ => true,
        };
        self.counts.send_modify(
            |counts| if is_in_place { counts.note(&found) } else { counts.purged += 1 },
        );
        let pruned = prune(self, known).await?;
        Ok(Refreshed { sample: Some(built.sample), filter: Some(built.report), ..pruned })
    }

    async fn build(&self, filter: &Filter, reading: &mut Reading) -> Result<Built> {
        let renderer = self.renderer(reading).await?;
        let (mut items, mut sample, mut framed) =
            (Items::default(), Sample::of(SAMPLED), Vec::new());
        while let Some(rows) = reading.next().await? {
            let before = sample.offered();
            framed.clear();
            for row in rows.iter() {
                renderer.render_item(row, &mut framed).inspect(|item| sample.offer(item));
            }
            items.push(&framed)?;
            self.counts.send_modify(|counts| {
                counts.rows += rows.iter().len() as u64;
                counts.skipped += rows.iter().len() as u64 - (sample.offered() - before);
            });
            filter.shape(filter.capacity_for(sample.offered()))?;
        }
        let (members, items) = (sample.offered(), Arc::new(items));
        let capacity = filter.capacity_for(members);
        if filter.capacity.is_some_and(|set| set < members) {
            tracing::warn!(
                job = self.job.name,
                "`{}` has outgrown its `capacity`, and gets {capacity}",
                self.job.name
            );
        }
        let shape = filter.shape(capacity)?;
        let bits = items.clone().into_bits(shape).await?;
        let header = filter.header(shape, capacity, members, fastrand::u64(..));
        let (bytes, probes) = ((header.len() + bits.bytes().len()) as u64, probes(filter, 200_000));
        let measure = move || {
            let wrong = made_up(probes).filter(|item| bits.contains(item.as_bytes())).count();
            (bits, wrong as f64 / probes as f64)
        };
        let (bits, false_positive_rate) =
            tokio::task::spawn_blocking(measure).await.map_err(Error::permanent)?;
        Ok(Built {
            items,
            sample,
            bits,
            header,
            report: FilterReport { members, capacity, bytes, false_positive_rate },
        })
    }

    /// The hold, if the new filter lacks over half of the last one's members and has to wait.
    async fn hold(
        &self,
        Built { bits, sample, report, .. }: &Built,
        is_settled: bool,
    ) -> Result<Option<Hold>> {
        let had = self.history.settled.as_ref().and_then(|settled| settled.members);
        let Some((had, state)) = had.zip(self.state).filter(|_| is_settled && !self.force) else {
            return Ok(None);
        };
        let old = state.sample(&self.job.name).await?;
        let denied = old.iter().filter(|item| !bits.contains(item)).count() as u64;
        let gone = had.saturating_sub(report.members).max(had * denied / old.len().max(1) as u64);
        let history = History { hold: self.history.hold.clone(), ..History::default() };
        let verdict =
            Removal { had, gone, started: self.started }
                .verdict(self.job.hold, &history, |item| bits.contains(item));
        let hold = match verdict {
            Verdict::Proceed => return Ok(None),
            Verdict::KeepWaiting => history.hold,
            Verdict::BeginWaiting => Some(Hold::new(Utc::now(), witnesses(sample).into_iter())),
        };
        self.counts.send_modify(|counts| counts.held = gone);
        Ok(hold)
    }

    /// During a hold the old filter stays, and must not deny what this run has read.
    async fn add_to_old(&self, items: &Items) -> Result<()> {
        let (key, redis) = (self.job.key.prefix(), self.cache.only_redis()?);
        let Occupant::Filter(format, header) = redis.occupant(key).await? else {
            return Ok(());
        };
        let mut old = None;
        if let Some((shape, header)) =
            header.and_then(|header| Some((Shape::of_header(format, &header)?, header)))
        {
            let bytes = serve::pieces(self.cache, key, format, header).try_concat().await?;
            old = Bits::of_bytes(shape, bytes);
        }
        for page in items.pages() {
            let page = page?;
            let new: Vec<_> = unframe(&page)
                .filter(|item| !old.as_ref().is_some_and(|old| old.contains(item)))
                .collect();
            if let (Effect::Write(writer), false) = (self.effect, new.is_empty()) {
                writer.unannounced.note([key.as_bytes()].into_iter());
            }
            redis.filter_add(key, &new).await?;
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    /// Uploads the filter aside, and sees that the server reads it as it was meant.
    async fn stage(&self, filter: &Filter, loading: Loading, built: &mut Built) -> Result<Staged> {
        let (key, cache) = (self.job.key.prefix(), self.cache.only_redis()?);
        let (staged, probes) = match loading {
            Loading::Bits => (
                cache.stage_bits(key, filter.format, &built.header, built.bits.bytes()).await?,
                WITNESSES,
            ),
            Loading::Items => {
                let staged =
                    cache.stage_empty(key, filter.error_rate, built.report.capacity).await?;
                for page in built.items.pages() {
                    cache.stage_items(&staged, &Vec::from_iter(unframe(&page?))).await?;
                }
                (staged, probes(filter, 20_000))
            }
        };
        let strangers: Vec<_> = made_up(probes).collect();
        let strangers = Vec::from_iter(strangers.iter().map(String::as_bytes));
        let answers = cache.filter_has(&staged.key, &strangers).await?;
        let agrees = match loading {
            Loading::Bits => strangers.iter().map(|item| built.bits.contains(item)).eq(answers),
            // That module has hashes of its own.
            Loading::Items => {
                built.report.false_positive_rate =
                    answers.iter().filter(|present| **present).count() as f64 / probes as f64;
                true
            }
        };
        if !agrees
            || cache.filter_has(&staged.key, &witnesses(&built.sample)).await?.contains(&false)
        {
            return Err(Error::passing(
                "the server does not read the new filter as it was built, or has evicted it",
            )
            .help("see that it has room; format = \"bitmap\" does not depend on a module"));
        }
        Ok(staged)
    }

    /// Returns `false` if a purge has overtaken the run. Another then follows.
    async fn swap(&self, writer: Writer<'_>, staged: &Staged, anchor: &Anchor) -> Result<bool> {
        let key = self.job.key.prefix();
        loop {
            let mut is_purged = false;
            let pass = writer.guard.screen(Lane::Full, Want::Load, |purged| {
                is_purged = purged.covers(key.as_bytes());
                Vec::new()
            });
            if is_purged {
                return Ok(false);
            }
            writer.unannounced.note([key.as_bytes()].into_iter());
            let ttl = self.expiry().ttl(0, fastrand::u64(..));
            match self.cache.only_redis()?.swap_filter(&pass, key, staged, anchor, ttl).await? {
                Passage::Done => return Ok(true),
                Passage::Behind => writer.guard.renew(&pass).await?,
            }
        }
    }
}

fn witnesses(sample: &Sample) -> Vec<&[u8]> {
    sample.keys().iter().step_by(sample.keys().len().div_ceil(WITNESSES).max(1)).collect()
}

/// How many made-up items show the rate of false positives, if that is no more than `most`.
fn probes(filter: &Filter, most: usize) -> usize {
    ((200.0 / filter.error_rate) as usize).min(most)
}

fn made_up(count: usize) -> impl Iterator<Item = String> {
    let run = fastrand::u64(..);
    (0..count).map(move |number| format!("{run:016x}/{number}"))
}
