//! A refresh that writes nothing, and says what it would have written.

use chrono::Utc;
use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::Instant;

use super::refresh::{Effect, Known, Refresh};
use super::run::conclude;
use super::session::bounded;
use super::{Engine, Request};
use crate::cache::Memory;
use crate::model::{Entries, Entry, Expiry, Found, Job, RedisType, Report};
use crate::source::Freshness;
use crate::state::{Book, State};

#[derive(Debug, Serialize)]
pub struct Plan {
    #[serde(flatten)]
    pub report: Report,
    pub memory: Need,
    pub diff: Vec<Difference>,
}

/// An estimate of the memory that a job takes in its cache, in bytes.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Need {
    /// For all of its keys.
    pub needed: u64,
    /// For those that the cache does not have yet.
    pub additional: u64,
    /// What the cache says of itself, if it may be asked.
    #[serde(flatten)]
    pub cache: Option<Memory>,
}

/// One key that would change. Long values are cut to the part around their first difference.
#[derive(Debug, Serialize)]
pub struct Difference {
    pub action: Action,
    pub key: String,
    pub old: Option<String>,
    pub new: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Create,
    Update,
    Remove,
}

impl Engine {
    /// What a run of `job` would do, with up to `examples` of the keys that would change.
    pub async fn plan(
        &self,
        state: Option<&State>,
        job: &Job,
        request: &Request,
        examples: usize,
    ) -> Plan {
        let began = Instant::now();
        let mut report = Report::running(job, request.trigger, Utc::now());
        let (cache, mut memory) = (self.cache(job), None);
        let (preview, visits) = (Preview::new(examples), Mutex::default());
        let mut reading = self.source(job).read_with(
            self.company(job),
            &job.input.without_copies(),
            Freshness::MayLag,
        );

        let previewing = async {
            memory = cache.memory().await?;
            let record = match state {
                Some(state) => state.record(&job.name).await?,
                None => Default::default(),
            };
            report.version = record.version;
            // What is on record about another server says nothing of this one.
            let (state, record) =
                if record.history.is_about(job) { (state, record) } else { Default::default() };
            let refresh = Refresh::of(
                self,
                job,
                state,
                &record.history,
                Effect::Preview(&preview),
                &request.counts,
            );
            let refresh = Refresh { force: request.force, visits: Some(&visits), ..refresh };
            let keys = refresh.log(Book::Keys).load().await?;
            refresh.perform(&mut reading, Known { keys, ..Known::nothing() }).await
        };
        let ending = bounded(job, &request.cancel, previewing).await;
        reading.close().await;
        conclude(job, &mut report, ending.as_ref(), *request.counts.borrow(), began);
        report.pages = job.pages.as_ref().map(|_| visits.into_inner());
        let (need, diff) = preview.found.into_inner();
        Plan { report, memory: Need { cache: memory, ..need }, diff }
    }
}

/// Takes the place of the cache's writes.
pub(super) struct Preview {
    examples: usize,
    found: Mutex<(Need, Vec<Difference>)>,
}

impl Preview {
    pub fn new(examples: usize) -> Self {
        Self { examples, found: Mutex::default() }
    }
    pub fn note(&self, job: &Job, entries: &Entries, found: &[Found]) {
        let (need, diff) = &mut *self.found.lock();
        let kind = job.key_type.stored_as();
        for (entry, found) in entries.iter().zip(found) {
            let bytes = footprint(kind, job.expiry, entry);
            need.needed += bytes;
            need.additional += if *found == Found::Nothing { bytes } else { 0 };
            if *found == Found::Same || diff.len() >= self.examples {
                continue;
            }
            let new = text(kind, entry.parts().collect());
            let (action, old) = match found {
                Found::Other(parts) => {
                    (Action::Update, Some(text(kind, parts.iter().map(Vec::as_slice).collect())))
                }
                Found::OtherType => (Action::Update, Some("(a value of another type)".into())),
                _ => (Action::Create, None),
            };
            let alike = old
                .iter()
                .flat_map(|old| old.chars().zip(new.chars()))
                .take_while(|(a, b)| a == b)
                .count();
            diff.push(Difference {
                action,
                key: String::from_utf8_lossy(entry.key()).into(),
                old: old.map(|old| excerpt(&old, alike)),
                new: Some(excerpt(&new, alike)),
            });
        }
    }

    /// Notes one key of this many bytes.
    pub fn note_size(&self, bytes: u64, found: &Found) {
        let (need, _) = &mut *self.found.lock();
        need.needed += bytes;
        need.additional += if *found == Found::Nothing { bytes } else { 0 };
    }

    pub fn note_removals(&self, keys: &[&[u8]]) {
        self.note_keys(Action::Remove, keys.iter().copied());
    }

    /// Notes URLs that no run has requested yet.
    pub fn note_urls<'a>(&self, urls: impl Iterator<Item = &'a [u8]>) {
        self.note_keys(Action::Create, urls);
    }

    fn note_keys<'a>(&self, action: Action, keys: impl Iterator<Item = &'a [u8]>) {
        let (_, diff) = &mut *self.found.lock();
        let room = self.examples.saturating_sub(diff.len());
        diff.extend(keys.take(room).map(|key| Difference {
            action,
            key: String::from_utf8_lossy(key).into(),
            old: None,
            new: None,
        }));
    }
}

fn text(kind: RedisType, parts: Vec<&[u8]>) -> String {
    let member = |member: &[&[u8]]| String::from_utf8_lossy(&member.join(&b": "[..])).into_owned();
    let mut members: Vec<_> = parts.chunks(kind.stride()).map(member).collect();
    if kind == RedisType::Hash {
        members.sort();
    }
    members.join(", ")
}

/// At most 200 characters of `text`, among them the one at `position`.
fn excerpt(text: &str, position: usize) -> String {
    const WIDTH: usize = 200;
    let skipped = if position < WIDTH * 3 / 4 { 0 } else { position - WIDTH / 4 };
    let mut rest = text.chars().skip(skipped);
    let shown: String = rest.by_ref().take(WIDTH).collect();
    let dots = |cut: bool| if cut { "…" } else { "" };
    format!("{}{shown}{}", dots(skipped > 0), dots(rest.next().is_some()))
}

/// About how many bytes Redis spends on `entry`, with its default encodings and allocator.
fn footprint(kind: RedisType, expiry: Expiry, entry: Entry<'_>) -> u64 {
    /// The allocator has four sizes for each doubling.
    fn allocated(bytes: usize) -> usize {
        bytes.next_multiple_of((bytes.next_power_of_two() / 8).max(8))
    }
    let members = entry.parts().len() / kind.stride();
    let packed = members <= 128 && entry.parts().all(|part| part.len() <= 64);
    let apart = |overhead| {
        members * overhead + entry.parts().map(|part| allocated(part.len() + 4)).sum::<usize>()
    };
    let value = match kind {
        RedisType::String => allocated(entry.size() + 6),
        RedisType::List => 64 + entry.size() + 4 * members,
        _ if packed => allocated(entry.size() + 2 * entry.parts().len() + 7),
        RedisType::Hash | RedisType::Set => 96 + apart(32),
        RedisType::Zset => 700 + apart(72),
    };
    let bookkeeping = if expiry == Expiry::Never { 44 } else { 44 + 32 };
    (bookkeeping + allocated(entry.key().len() + 4) + value) as u64
}
