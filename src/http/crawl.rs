//! Requesting many pages, on a thread of their own.
//!
//! A request passes between several tasks. Where those wake each other across threads, that costs
//! half as much again as the request. So all run on one, which hands its results over in bundles.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use tokio::runtime::{Builder, Handle};
use tokio::sync::{Mutex, mpsc, oneshot};
use tokio::time::{MissedTickBehavior, interval};
use tokio_util::task::AbortOnDropHandle;
use url::Url;

use super::page::{Body, Visit};
use super::web::Web;
use crate::model::{Entries, Error, Pages, Result};

/// No result waits longer for others.
const GATHERING: Duration = Duration::from_millis(50);

/// What came of each variant of a URL, and that URL's index.
pub type Visits = (usize, Vec<Result<Visit>>);

/// The thread ends when this is dropped.
pub(super) struct Crawler {
    runtime: Handle,
    _alive: oneshot::Sender<()>,
}

impl Crawler {
    pub fn start() -> Result<Self> {
        let (thread, (_alive, dropped)) =
            (std::thread::Builder::new().name("pages".into()), oneshot::channel());
        let runtime = Builder::new_current_thread().enable_all().build().map_err(Error::passing)?;
        let crawler = Self { runtime: runtime.handle().clone(), _alive };
        thread.spawn(move || runtime.block_on(dropped)).map_err(Error::passing)?;
        Ok(crawler)
    }
}

impl Web {
    /// Requests each of `urls`, as many at once as the hosts allow, until the stream is dropped.
    /// They begin when all that had the `turn` before have begun, which keeps few requests waiting.
    pub fn visit_all(
        self: &Arc<Self>,
        pages: &Arc<Pages>,
        urls: Vec<Result<Url>>,
        turn: &Arc<Mutex<()>>,
    ) -> Result<impl Stream<Item = Visits> + use<>> {
        let (bundles, received) = mpsc::channel(1);
        let task = self.crawler()?.runtime.spawn(self.clone().crawl(
            pages.clone(),
            urls,
            turn.clone(),
            bundles,
        ));
        let bundles = stream::unfold(
            (received, AbortOnDropHandle::new(task)),
            |(mut received, task)| async move {
                received.recv().await.map(|bundle| (stream::iter(bundle), (received, task)))
            },
        );
        Ok(bundles.flatten())
    }

    async fn crawl(
        self: Arc<Self>,
        pages: Arc<Pages>,
        urls: Vec<Result<Url>>,
        turn: Arc<Mutex<()>>,
        bundles: mpsc::Sender<Vec<Visits>>,
    ) {
        let (mut turn, count) = (Some(turn.lock().await), urls.len());
        let visits = stream::iter(urls).enumerate().map(|(index, url)| {
            turn.take_if(|_| index + 1 == count);
            self.visit_variants(&pages, index, url)
        });
        let mut visits = visits.buffer_unordered(self.concurrency(&pages.access).max(1));
        let (mut bundle, mut size, mut clock) = (Vec::new(), 0, interval(GATHERING));
        clock.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                _ = clock.tick(), if !bundle.is_empty() => {}
                visited = visits.next() => {
                    let Some(visited) = visited else { break };
                    size += visited.1.iter().flatten().flat_map(|visit| &visit.body).map(Vec::len).sum::<usize>();
                    bundle.push(visited);
                    if size < Entries::MAX_BYTES {
                        continue;
                    }
                }
            }
            size = 0;
            _ = bundles.send(std::mem::take(&mut bundle)).await;
        }
        _ = bundles.send(bundle).await;
    }

    /// Each in turn, whatever came of the one before.
    async fn visit_variants(&self, pages: &Pages, index: usize, url: Result<Url>) -> Visits {
        let url = match url {
            Ok(url) => url,
            Err(error) => return (index, vec![Err(error)]),
        };
        let mut visits = Vec::with_capacity(pages.variants.len());
        for headers in &pages.variants {
            let wanted =
                if pages.is_stored && visits.is_empty() { Body::Keep } else { Body::Discard };
            visits.push(self.visit(&pages.access, &url, headers, wanted).await);
        }
        (index, visits)
    }
}
