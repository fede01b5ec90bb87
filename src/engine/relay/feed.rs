//! The events, for any number of readers, at the cost of one to the state database.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::time::Duration;

use tokio::sync::watch;

use crate::model::{Event, Notice, Result};
use crate::state::{State, Stored};

/// Events kept in memory. A reader that is further behind reads the state database.
const RECENT: usize = 512;

pub struct Feed {
    state: State,
    recent: watch::Sender<Recent>,
}

struct Recent {
    latest: i64,
    events: VecDeque<Stored>,
}

impl Recent {
    /// Returns whether there was anything to append.
    fn append(&mut self, events: Vec<Stored>) -> bool {
        let Some(last) = events.last() else { return false };
        self.latest = last.version;
        self.events.extend(events);
        self.events.drain(..self.events.len().saturating_sub(RECENT));
        true
    }
}

impl Feed {
    pub async fn open(state: State) -> Result<Self> {
        let recent = Recent { latest: state.last_event().await?, events: VecDeque::new() };
        Ok(Self { state, recent: watch::Sender::new(recent) })
    }

    /// The version of the latest event, or 0.
    pub fn latest(&self) -> i64 {
        self.recent.borrow().latest
    }

    /// Waits for the events after `version`, and returns some, in order. For a version that is no
    /// longer kept, or was never given out, that is one event that says to drop everything.
    pub async fn after(&self, version: i64) -> Result<Vec<Stored>> {
        if version > self.latest() && version > self.state.position().await?.latest {
            return reset(&self.state, version).await;
        }
        let in_memory =
            self.recent.subscribe().wait_for(|recent| recent.latest > version).await.ok().and_then(
                |recent| {
                    let first = recent.events.partition_point(|event| event.version <= version);
                    let follows = recent.events.get(first)?.previous <= version;
                    follows.then(|| recent.events.range(first..).cloned().collect())
                },
            );
        match in_memory {
            Some(events) => Ok(events),
            None => stored_after(&self.state, version).await,
        }
    }

    /// Keeps up with the state database.
    pub async fn follow(&self) -> Infallible {
        let mut changes = self.state.news(Duration::ZERO);
        loop {
            match self.state.events_after(self.latest()).await {
                Ok(events) => {
                    let is_all = events.len() < State::EVENT_PAGE;
                    self.recent.send_if_modified(|recent| recent.append(events));
                    if is_all {
                        changes.next().await;
                    }
                }
                Err(error) => {
                    tracing::warn!("cannot read the events: {error}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }
}

/// As [`Feed::after`], without waiting.
pub(super) async fn stored_after(state: &State, version: i64) -> Result<Vec<Stored>> {
    let events = state.events_after(version).await?;
    if events.first().is_some_and(|first| first.previous > version) {
        reset(state, version).await
    } else {
        Ok(events)
    }
}

async fn reset(state: &State, previous: i64) -> Result<Vec<Stored>> {
    Ok(vec![Stored::of(&Event {
        version: state.last_event().await?,
        previous,
        notice: Notice::everything(),
    })?])
}
