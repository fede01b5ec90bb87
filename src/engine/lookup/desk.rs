//! One job's misses: gathered, and loaded a batch at a time.
//!
//! A reader only ever joins a batch that has not begun, so it never gets a load from before a purge
//! that it came after. Each batch looks at the cache first, so one load serves all who missed.
//!
//! The loading itself is a narrowed read by whichever process holds the job's lease, asked for
//! through the purge log. That orders it with every other write, and gathers the misses of several
//! daemons. What that leaves unanswered, as when the cache is away, is read and not stored.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use futures_util::TryStreamExt;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::Answer;
use crate::cache::Pace;
use crate::engine::Engine;
use crate::engine::batches::Batches;
use crate::engine::guard::Want;
use crate::engine::index::Index;
use crate::engine::ledger::Log;
use crate::engine::plan::Preview;
use crate::engine::refresh::{Effect, Known, Refresh};
use crate::model::{Errand, Error, History, Job, Lookup, Purge, RedisType, Result, body};
use crate::state::{Book, State, Tenure};

/// Keys in one load. Its event can still name them all.
const BATCH: usize = 500;
/// Keys that may wait for a batch. Further ones are refused.
const QUEUE: usize = 10_000;
/// How long a batch may wait for someone to take the job's lease, and for its load.
const UNATTENDED: Duration = Duration::from_secs(3);
const LONGEST_LOAD: Duration = Duration::from_secs(30);
const RELIST: Duration = Duration::from_secs(30);
const MOST_VOUCHED: usize = 100_000;

type Reply = watch::Sender<Option<Result<Answer>>>;

pub(super) struct Desk {
    engine: Arc<Engine>,
    state: State,
    pub job: Arc<Job>,
    pub lookup: Lookup,
    pub guard: Option<Arc<Job>>,
    /// The jobs whose keys can look like this one's.
    rivals: Vec<Arc<Job>>,
    own_prefix: String,
    queue: Mutex<Queue>,
    /// Keys that a row has shown to be the job's, although its template does not claim them.
    vouched: Mutex<HashSet<String>>,
    /// Such keys in the ledger, and when that was read.
    listed: tokio::sync::Mutex<Option<(Instant, Index)>>,
}

#[derive(Default)]
struct Queue {
    replies: HashMap<String, Reply>,
    /// The same keys, oldest first.
    order: std::collections::VecDeque<String>,
    is_served: bool,
}

impl Desk {
    pub fn new(engine: Arc<Engine>, state: State, job: Arc<Job>) -> Option<Arc<Self>> {
        let (lookup, catalog) = (job.lookup.clone()?, &engine.catalog);
        let guard = lookup.guard.as_ref().and_then(|name| catalog.job(name)).cloned();
        let rivals = catalog
            .jobs
            .iter()
            .filter(|other| other.key.overlaps(job.key.prefix()))
            .cloned()
            .collect();
        let (own_prefix, (queue, vouched, listed)) = (catalog.own_prefix(), Default::default());
        Some(Arc::new(Self {
            engine,
            state,
            job,
            lookup,
            guard,
            rivals,
            own_prefix,
            queue,
            vouched,
            listed,
        }))
    }

    pub fn owns(&self, key: &str) -> bool {
        !key.starts_with(&self.own_prefix)
            && !self.rivals.iter().any(|other| other.outbids(&self.job, key.as_bytes()))
    }

    /// Whether what the cache has under `key` is the job's. `user:{id}` fits `user:7:session` too,
    /// and that is neither to be shown nor to be written.
    pub fn is_vouched(&self, key: &str) -> bool {
        self.job.key.claims(key.as_bytes()) || self.vouched.lock().contains(key)
    }

    /// As [`Self::is_vouched`], after a look at the ledger if need be.
    pub async fn try_vouch(&self, key: &str) -> bool {
        if self.is_vouched(key) {
            return true;
        }
        let mut listed = self.listed.lock().await;
        if listed.as_ref().is_none_or(|(at, _)| at.elapsed() > RELIST) {
            let log = Log { state: Some(&self.state), job: &self.job.name, book: Book::Keys };
            let index = log.select(|key| !self.job.key.claims(key), u64::MAX).await;
            *listed =
                Some((Instant::now(), index.map_or_else(|_| Index::new(), |(index, _)| index)));
        }
        let is_listed = listed.as_ref().is_some_and(|(_, index)| index.contains(key.as_bytes()));
        if is_listed {
            self.vouch(key.to_owned());
        }
        is_listed
    }

    fn vouch(&self, key: String) {
        let mut vouched = self.vouched.lock();
        if vouched.len() >= MOST_VOUCHED {
            vouched.clear();
        }
        vouched.insert(key);
    }

    /// The answer for each of `keys` that the cache has one for.
    pub async fn look(&self, keys: &[&str]) -> Result<Vec<Option<Result<Answer>>>> {
        let names = Vec::from_iter(keys.iter().map(|key| key.as_bytes()));
        let answer = |parts: Vec<Vec<u8>>| match (&self.lookup.missing_value, &parts[..]) {
            (Some(stand_in), [value]) if stand_in.as_bytes() == value => Ok(Answer::KnownMissing),
            _ => body(self.kind(), parts).map(Answer::Hit),
        };
        let values = self.read(self.kind(), &names).await?.into_iter().zip(keys);
        let mut answers = Vec::from_iter(
            values.map(|(parts, key)| parts.filter(|_| self.is_vouched(key)).map(answer)),
        );
        let (open, markers): (Vec<_>, Vec<_>) = (answers.iter_mut().zip(names))
            .filter(|(answer, _)| answer.is_none())
            .filter_map(|(answer, key)| Some((answer, self.lookup.missing.of(key)?)))
            .unzip();
        let markers = self
            .read(RedisType::String, &Vec::from_iter(markers.iter().map(Vec::as_slice)))
            .await?;
        open.into_iter()
            .zip(markers)
            .for_each(|(answer, marker)| *answer = marker.map(|_| Ok(Answer::KnownMissing)));
        Ok(answers)
    }

    pub async fn backup(&self, key: &str) -> Option<Vec<u8>> {
        let twin = self.job.backup.as_ref()?.key.of(key.as_bytes())?;
        body(self.kind(), self.read(self.kind(), &[&twin]).await.ok()?.pop()??).ok()
    }

    /// Waits for the next batch to deal with `key`.
    pub async fn load(self: &Arc<Self>, key: &str) -> Result<Answer> {
        let mut reply = {
            let queue = &mut *self.queue.lock();
            if !queue.replies.contains_key(key) {
                if queue.order.len() >= QUEUE {
                    return Err(Error::passing(format!(
                        "{QUEUE} keys of `{}` are waiting to be loaded",
                        self.job.name
                    )));
                }
                queue.order.push_back(key.to_owned());
            }
            if !std::mem::replace(&mut queue.is_served, true) {
                tokio::spawn(self.clone().serve());
            }
            queue.replies.entry(key.to_owned()).or_default().subscribe()
        };
        let answer = reply.wait_for(Option::is_some).await.ok().and_then(|answer| answer.clone());
        answer.unwrap_or_else(|| Err(Error::passing("preheat is shutting down")))
    }

    async fn serve(self: Arc<Self>) {
        while let Some(mut batch) = self.next_batch() {
            if let Err(error) = self.settle(&mut batch).await {
                batch.values().for_each(|reply| _ = reply.send_replace(Some(Err(error.clone()))));
            }
        }
    }

    /// It leaves out the keys whose readers have given up.
    fn next_batch(&self) -> Option<HashMap<String, Reply>> {
        let queue = &mut *self.queue.lock();
        let waiting = std::iter::from_fn(|| queue.replies.remove_entry(&queue.order.pop_front()?));
        let batch: HashMap<_, _> =
            waiting.filter(|(_, reply)| !reply.is_closed()).take(BATCH).collect();
        queue.is_served = !batch.is_empty();
        queue.is_served.then_some(batch)
    }

    /// Answers the keys of `batch`, and takes each out as it does.
    async fn settle(&self, batch: &mut HashMap<String, Reply>) -> Result<()> {
        let cache_answers = self.answer_from_cache(batch).await.is_ok();
        if batch.is_empty() {
            return Ok(());
        }
        let record = self.state.record(&self.job.name).await;
        if record.as_ref().is_ok_and(|record| record.is_paused_at(Utc::now())) {
            return Err(Error::passing(format!("job `{}` is paused", self.job.name)));
        }
        let source = self.engine.source(&self.job);
        source.check_breaker()?;
        let loading = async {
            if cache_answers
                && record.is_ok()
                && self.have_loaded(batch.keys().cloned().collect()).await.is_ok()
            {
                _ = self.answer_from_cache(batch).await;
            }
            self.answer_from_source(batch).await
        };
        tokio::select! {
            biased;
            paused = source.paused() => Err(paused),
            outcome = timeout(LONGEST_LOAD, loading) => outcome.unwrap_or_else(|_| Err(Error::passing("the load took over 30s"))),
        }
    }

    async fn answer_from_cache(&self, batch: &mut HashMap<String, Reply>) -> Result<()> {
        let keys = Vec::from_iter(batch.keys().cloned());
        let answers = self.look(&Vec::from_iter(keys.iter().map(String::as_str))).await?;
        for (key, answer) in
            keys.iter().zip(answers).filter_map(|(key, answer)| Some((key, answer?)))
        {
            let fresh = answer.map(|answer| {
                if let Answer::Hit(body) = answer { Answer::Loaded(body) } else { Answer::Missing }
            });
            batch.remove(key).map(|reply| reply.send_replace(Some(fresh)));
        }
        Ok(())
    }

    /// Returns when the job's writer has read `keys`, or when there is no hope of that.
    async fn have_loaded(&self, keys: Vec<String>) -> Result<()> {
        let (mut changes, mut attended) = (self.state.urgent_changes(), Instant::now());
        let version = self
            .state
            .log_errand(&Purge::errand(Errand::Load, &self.job.name, keys, Utc::now()), Utc::now())
            .await?;
        while !self.engine.standing(&self.job.cache).is_down() {
            changes.next().await;
            let asked = Instant::now();
            match self.state.record(&self.job.name).await? {
                record if record.reread >= version => break,
                record if record.tenure == Tenure::Held => attended = Instant::now(),
                _ if asked > attended + UNATTENDED => break,
                _ => {}
            }
        }
        Ok(())
    }

    async fn answer_from_source(&self, batch: &mut HashMap<String, Reply>) -> Result<()> {
        batch.retain(|_, reply| !reply.is_closed());
        if batch.is_empty() {
            return Ok(());
        }
        let keys: HashMap<_, _> =
            batch.keys().map(|key| (key.clone().into_bytes(), Want::Serve)).collect();
        let (history, preview, counts) =
            (History::default(), Preview::new(0), watch::Sender::default());
        let refresh = Refresh::of(
            &self.engine,
            &self.job,
            None,
            &history,
            Effect::Preview(&preview),
            &counts,
        );
        let (sorted, mut batches) = (refresh.read_sorted(keys).await?, Vec::new());
        for (key, error) in sorted.bad {
            batch
                .remove(&*String::from_utf8_lossy(&key))
                .map(|reply| reply.send_replace(Some(Err(error))));
        }
        for (keys, mut reading) in sorted.sound {
            let refresh = Refresh { only: Some(&keys), pace: Pace::default(), ..refresh };
            let (renderer, mut known) = (refresh.renderer(&mut reading).await?, Known::nothing());
            let rendering =
                Batches::new(&refresh, &renderer, &mut reading, &mut known).into_stream();
            batches.extend(rendering.try_collect::<Vec<_>>().await?);
        }
        for entry in batches.iter().flat_map(|batch| batch.entries.iter()) {
            let Some((key, reply)) = batch.remove_entry(&*String::from_utf8_lossy(entry.key()))
            else {
                continue;
            };
            reply.send_replace(Some(
                body(self.kind(), entry.parts().map(<[u8]>::to_vec).collect()).map(Answer::Loaded),
            ));
            if !self.is_vouched(&key) {
                self.vouch(key);
            }
        }
        batch.drain().for_each(|(_, reply)| _ = reply.send_replace(Some(Ok(Answer::Missing))));
        Ok(())
    }

    async fn read(&self, kind: RedisType, keys: &[&[u8]]) -> Result<Vec<Option<Vec<Vec<u8>>>>> {
        // Only the watch says that it is away. To a reader, a daemon that is swamped looks the same.
        if self.engine.standing(&self.job.cache).is_down() {
            return Err(Error::passing(format!("cache `{}` does not answer", self.job.cache)));
        }
        self.engine.cache(&self.job).read(kind, keys).await
    }

    fn kind(&self) -> RedisType {
        self.job.key_type.stored_as()
    }
}
