//! Following one source's log, for all of its jobs that have `follow`.

use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout};

use super::OPENING;
use super::queue::Queue;
use crate::engine::Engine;
use crate::model::{Error, Job, Result, Retry, Touched};
use crate::source::changes::{Gravity, Position, Stream};
use crate::state::State;

/// How often it sees to all but keys: full runs, confirming, the catalog.
const TICK: Duration = Duration::from_millis(200);
/// How often a position is stored that only changes to other tables have moved.
const QUIETLY: Duration = Duration::from_secs(2);
/// How often the tables are looked up again, and how often at most if the log casts doubt on them.
const REVIEW: Duration = Duration::from_secs(10);
const DOUBT: Duration = Duration::from_secs(1);

/// A source's position in the state database.
#[derive(Serialize, Deserialize)]
pub(super) struct Bookmark {
    position: Position,
    /// The jobs that have had every change up to it, by the fingerprints of what they follow.
    jobs: BTreeMap<String, u64>,
    /// The address and the name of its slot, to drop that by when nothing follows it any more.
    pub slot: Option<(String, String)>,
}

impl Engine {
    pub(super) async fn follow(
        &self,
        state: &State,
        source: &str,
        jobs: Vec<Arc<Job>>,
    ) -> Infallible {
        loop {
            let Err(error) = self.follow_once(state, source, &jobs).await else { continue };
            let error = error.within(format_args!("source `{source}`"));
            jobs.iter().for_each(|job| self.tracked.report(job, Some(&error)));
            sleep(if error.retry == Retry::Passing { DOUBT } else { 3 * DOUBT }).await;
        }
    }

    /// That of the source's [`Bookmark`]. It is another for another server or slot.
    pub(super) fn bookmark_name(&self, source: &str) -> String {
        let slot = self.sources[source].slot(&self.catalog.namespace);
        format!(
            "log {source} {} {}",
            self.sources[source].address(),
            slot.as_ref().map_or("", |slot| slot.name())
        )
    }

    /// Returns when the tables are no longer as they were.
    async fn follow_once(&self, state: &State, source: &str, jobs: &[Arc<Job>]) -> Result<()> {
        let (name, namespace) = (self.bookmark_name(source), &self.catalog.namespace);
        let (source, stored) =
            (&self.sources[source], state.stored_position::<Bookmark>(&name).await?);
        let mut queue = Queue::open(self, state, name.clone(), jobs).await?;
        let slot = source.slot(namespace).map(|slot| (source.address(), slot.name().to_owned()));
        let mut stored = stored.unwrap_or_else(|| Bookmark {
            position: Position::default(),
            jobs: BTreeMap::new(),
            slot: slot.clone(),
        });
        if stored.jobs.is_empty() {
            // The slot is on record before it is made.
            queue.hand_over(&mut [], Utc::now(), &stored).await?;
        }
        let opening = source.follow(namespace, state.id(), jobs, &stored.position);
        let slow = "its log is not open yet; a new slot has to wait for every open transaction that has written";
        let mut stream = self.with_notice(jobs, slow, opening).await.0?;
        let names = jobs.iter().map(|job| job.name.clone());
        let fingerprints = BTreeMap::from_iter(names.zip(stream.survey.fingerprints.clone()));
        let bookmark =
            Bookmark { position: stream.start.clone(), jobs: fingerprints.clone(), slot };
        if bookmark.position != stored.position && !stored.jobs.is_empty() {
            tracing::warn!(
                source = jobs[0].source,
                "the log of source `{}` no longer has all changes, so its jobs run in full",
                jobs[0].source
            );
        }
        let mut missed = Vec::from_iter(jobs.iter().map(|job| {
            let mut missed = Touched::default();
            if bookmark.position != stored.position
                || stored.jobs.get(&job.name) != bookmark.jobs.get(&job.name)
            {
                missed.note_whole();
            }
            missed
        }));
        queue.hand_over(&mut missed, Utc::now(), &bookmark).await?;
        for finding in
            stream.survey.findings.iter().filter(|finding| finding.gravity == Gravity::Slowing)
        {
            let job = finding.job.map(|place| &jobs[place].name);
            tracing::warn!(job, help = finding.error.help, "{}", finding.error);
        }
        self.report_findings(jobs, &stream);

        let outcome = self.relay(jobs, &mut stream, &mut queue, bookmark).await;
        if stream.is_lost() {
            (stored.position, stored.jobs) = (Position::default(), fingerprints);
            queue.hand_over(&mut [], Utc::now(), &stored).await?;
        }
        stream.close().await;
        outcome
    }

    fn report_findings(&self, jobs: &[Arc<Job>], stream: &Stream) {
        for (place, job) in jobs.iter().enumerate() {
            let mut findings = stream.survey.findings.iter();
            let blinding =
                findings.find(|it| it.job == Some(place) && it.gravity == Gravity::Blinding);
            self.tracked.report(job, blinding.map(|finding| &finding.error));
        }
    }

    /// Does `work`, and reports `why` the jobs are waiting if that takes long. Returns whether it did.
    async fn with_notice<T>(
        &self,
        jobs: &[Arc<Job>],
        why: &str,
        work: impl Future<Output = T>,
    ) -> (T, bool) {
        let mut work = std::pin::pin!(work);
        if let Ok(outcome) = timeout(OPENING, &mut work).await {
            return (outcome, false);
        }
        jobs.iter().for_each(|job| self.tracked.report(job, Some(&Error::passing(why))));
        (work.await, true)
    }

    /// Passes on what `stream` has, and confirms what the jobs have committed.
    async fn relay(
        &self,
        jobs: &[Arc<Job>],
        stream: &mut Stream,
        queue: &mut Queue<'_>,
        mut bookmark: Bookmark,
    ) -> Result<()> {
        // Positions that are stored, each with the version of the last keys before it.
        let mut unconfirmed = VecDeque::from([(queue.last_waiting(), bookmark.position.clone())]);
        let (mut ticks, mut stored_at, mut reviewed_at) =
            (interval(TICK), Instant::now(), Instant::now());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut is_stored = true;
        loop {
            let is_tick = tokio::select! {
                biased;
                _ = ticks.tick() => true,
                news = stream.news() => news.map(|()| false)?,
            };
            let (mut touched, mut since) = (Vec::new(), None);
            let hidden =
                "a transaction is logged and does not show yet, as when it waits for a standby";
            let (haul, was_slow) = self.with_notice(jobs, hidden, stream.take()).await;
            if was_slow {
                self.report_findings(jobs, stream);
            }
            if let Some(haul) = haul? {
                (touched, since, bookmark.position, is_stored) =
                    (haul.touched, haul.since, haul.position, false);
            }
            if since.is_some() || !is_stored && stored_at.elapsed() >= QUIETLY {
                let now = Utc::now();
                queue
                    .hand_over(&mut touched, since.map_or(now, |since| since.min(now)), &bookmark)
                    .await?;
                unconfirmed.push_back((queue.last_waiting(), bookmark.position.clone()));
                (is_stored, stored_at) = (true, Instant::now());
            }
            if !is_tick {
                continue;
            }
            queue.settle().await?;
            while let Some((_, position)) =
                unconfirmed.pop_front_if(|(version, _)| queue.has_served(*version))
            {
                stream.confirm(&position);
            }
            let age = reviewed_at.elapsed();
            if age >= REVIEW || age >= DOUBT && stream.has_doubts() {
                if !stream.is_current(&bookmark.position).await? {
                    return Ok(());
                }
                reviewed_at = Instant::now();
            }
        }
    }
}
