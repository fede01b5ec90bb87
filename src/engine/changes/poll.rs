//! Polling one job's query for the rows whose `cursor` has risen.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::Utc;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::queue::Queue;
use crate::engine::Engine;
use crate::model::{Cursor, Error, Job, Mark, Renderer, Result, Span, Touched, Window};
use crate::source::Polling;
use crate::state::State;

/// How often it looks whether the job has dealt with a poll's keys.
const TICK: Duration = Duration::from_millis(200);

/// The highest rows do not move the position. One value that is far too high would hide all changes.
const OUTLIERS: usize = 100;

/// A cursor's position in the state database.
#[derive(PartialEq, Serialize, Deserialize)]
struct Bookmark {
    /// Of the job and its `cursor`. An edit begins afresh.
    fingerprint: u64,
    position: Option<Mark>,
}

/// What outlasts a poll that fails.
struct Poller<'a> {
    queue: Queue<'a>,
    window: Window,
    /// What the state database has.
    stored: Option<Bookmark>,
    fingerprint: u64,
    /// News that is not on record yet.
    touched: Touched,
    copies: usize,
}

impl Engine {
    pub(super) async fn poll(&self, state: &State, job: &Arc<Job>, cursor: &Cursor) -> Infallible {
        let (source, mut poller, mut polling) = (self.source(job), None, None);
        loop {
            let began = Instant::now();
            let attempt = async {
                if self.is_paused(job, &state.record(&job.name).await?) {
                    return Ok(());
                }
                // The query's columns are asked for again after any failure.
                let statements = match polling.take() {
                    Some(statements) => statements,
                    None => source.polling(&job.input, cursor).await?,
                };
                let poller = match &mut poller {
                    Some(poller) => poller,
                    none => none.insert(Poller::open(self, state, job, cursor, &statements).await?),
                };
                poller.read(job, &statements).await?;
                polling = Some(statements);
                poller.store().await
            };
            let outcome = tokio::select! {
                biased;
                _ = source.paused() => Ok(()),
                outcome = timeout(job.timeout, attempt) => {
                    outcome.unwrap_or_else(|_| Err(Error::passing("a poll took longer than the job's `timeout`")))
                }
            };
            self.tracked.report(job, outcome.err().as_ref());
            // However slow a poll is, the source gets a rest.
            let next =
                Instant::now() + cursor.poll.saturating_sub(began.elapsed()).max(cursor.poll / 2);
            while let Some(poller) = &mut poller
                && poller.queue.settle().await.is_ok()
                && !poller.queue.is_idle()
                && Instant::now() + TICK < next
            {
                sleep(TICK).await;
            }
            tokio::time::sleep_until(next.into()).await;
        }
    }
}

/// That of the job's [`Bookmark`].
pub(super) fn bookmark_name(job: &Job) -> String {
    format!("cursor {}", job.name)
}

impl<'a> Poller<'a> {
    async fn open(
        engine: &'a Engine,
        state: &'a State,
        job: &Arc<Job>,
        cursor: &Cursor,
        polling: &Polling<'_>,
    ) -> Result<Self> {
        let (name, copies) =
            (bookmark_name(job), Vec::from_iter(engine.catalog.copies(&job.name).cloned()));
        let fingerprint = copies.iter().fold(0, |all, copy| {
            xxh3_64_with_seed(cursor.column.as_bytes(), all ^ copy.fingerprint())
        });
        let stored = state
            .stored_position::<Bookmark>(&name)
            .await?
            .filter(|it| it.fingerprint == fingerprint);
        let mut touched = Touched::default();
        let position = match &stored {
            Some(stored) => stored.position.clone(),
            None => {
                touched.note_whole();
                polling.first_mark().await?.filter(|mark| !mark.is_ahead_of(Utc::now()))
            }
        };
        let queue = Queue::open(engine, state, name, &copies).await?;
        Ok(Self {
            queue,
            window: Window::new(position, cursor.overlap),
            stored,
            fingerprint,
            touched,
            copies: copies.len(),
        })
    }

    async fn read(&mut self, job: &Job, polling: &Polling<'_>) -> Result<()> {
        let (began, now, touched) = (Instant::now(), Utc::now(), &mut self.touched);
        let renderer =
            Renderer::bind(job, &polling.columns).map_err(|mut all| all.swap_remove(0).error)?;
        let bound = self.window.bound(began);
        let (mut reading, mut highest, mut name) =
            (polling.rows(&bound).await?, Vec::new(), Vec::new());
        while let Some(rows) = reading.next().await? {
            for row in rows.iter() {
                let cells = (0..polling.columns.len()).map(|column| row.cell(column));
                let hash = cells
                    .fold(0, |hash, cell| xxh3_64_with_seed(cell.bytes, hash ^ cell.kind as u64));
                // Before the first full read, nothing can have been read that a row has changed back from.
                let is_coarse = self.stored.is_some() && !polling.printed(row).contains(&b'.');
                if !self.window.is_news(hash, is_coarse, began) {
                    continue;
                }
                name.clear();
                match job.filter {
                    _ if job.span() == Some(Span::Job) => touched.note_whole(),
                    Some(_) => renderer
                        .render_item(row, &mut name)
                        .into_iter()
                        .for_each(|item| touched.note(item)),
                    None if renderer.render_key(row, &mut name) => touched.note(&name),
                    None => {}
                }
            }
            let marks = Vec::from_iter(rows.iter()).into_iter().rev().map(|row| polling.mark(row));
            let last =
                Vec::from_iter(marks.filter(|mark| !mark.is_ahead_of(now)).take(OUTLIERS + 1));
            highest.splice(..0, last);
            highest.truncate(OUTLIERS + 1);
        }
        let top = highest.into_iter().nth(OUTLIERS);
        self.window.close(&bound, top, began, Instant::now());
        Ok(())
    }

    async fn store(&mut self) -> Result<()> {
        let bookmark =
            Bookmark { fingerprint: self.fingerprint, position: self.window.position().cloned() };
        if !self.touched.is_empty() || self.stored.as_ref() != Some(&bookmark) {
            self.queue
                .hand_over(&mut vec![self.touched.clone(); self.copies], Utc::now(), &bookmark)
                .await?;
            (self.stored, self.touched) = (Some(bookmark), Touched::default());
        }
        Ok(())
    }
}
