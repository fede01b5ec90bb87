//! What a lease holder knows of the purges, and so what it may write (promise 3).
//!
//! A job has one full read and one narrowed read under way at most. Each leaves alone the keys
//! that were purged after it began, and those go to the next narrowed read. So of two reads of a
//! key, only the later one writes it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};

use super::tail::{Step, Tail};
use crate::cache::{Cache, Fence, Pass};
use crate::model::{Errand, Job, Mode, Purged, Reach, Result, Selector};
use crate::state::{JobRecord, Loads, Logged, State};

/// A full read leaves at most this many keys to narrowed ones. Beyond that, another follows it.
const MOST_LEFT: usize = 2 * Selector::LIMIT;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Lane {
    Full,
    Narrowed,
}

/// Why a key is to be read again, which decides what happens if that yields no value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Want {
    /// Only readers want it. If the cache can answer them by now, it is not read at all.
    Serve,
    /// Its row has changed. With a `lookup`, only a key that is cached is read by that.
    Change,
    /// Nothing.
    Load,
    /// It is removed if it has no row.
    Prune,
    /// It is removed if it has no row, and also if the read fails. A purge is waiting for that.
    Replace,
}

pub(super) type Keys = HashMap<Vec<u8>, Want>;

/// The work for one narrowed read.
#[derive(Default)]
pub(super) struct Round {
    pub keys: Keys,
    /// Those that readers are waiting for. If one has no row, that is remembered.
    pub asked: HashSet<Vec<u8>>,
    /// Keys that no fence knows as purged yet, with their purges' versions.
    pub unrecorded: Vec<(i64, Vec<u8>)>,
    /// When it is done, the purges up to this version need no more reading by keys.
    pub reread: i64,
    /// Whether any of the keys is there because a row has changed.
    pub has_changes: bool,
}

/// The purges from before the lease that take most of the job, and so need a full read.
#[derive(Default)]
pub(super) struct Backlog {
    pub any: bool,
    /// The keys of those that replace in place. With no row they go, whatever `prune` and `hold` say.
    pub replaced: Option<Purged>,
    /// When a full read is done, the purges up to this version need no other.
    pub reloaded: i64,
}

pub(super) struct Guard<'a> {
    state: &'a State,
    cache: &'a Cache,
    job: &'a Job,
    /// Whoever holds it is reading the log.
    tail: tokio::sync::Mutex<Tail>,
    view: Mutex<View>,
}

struct View {
    pass: Arc<Pass>,
    /// What the full read must not write, and what the narrowed read must not.
    purged: [Purged; 2],
    /// The pages that the job's proxy is yet to drop.
    in_proxy: Purged,
    next: Round,
    overflowed: bool,
    has_full_read: bool,
}

/// What a session is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    NarrowedReads,
    Run,
    /// A run that also takes the keys that were deleted before the lease.
    RunForAll,
}

impl<'a> Guard<'a> {
    /// Call before any read begins.
    pub async fn open(
        state: &'a State,
        cache: &'a Cache,
        job: &'a Job,
        fence: Fence,
        record: &JobRecord,
        purpose: Purpose,
    ) -> Result<(Self, Backlog)> {
        let epochs = cache.epochs().await?;
        let has_full_read = purpose != Purpose::NarrowedReads;
        let first = if has_full_read { record.reread.min(record.reloaded) } else { record.reread };
        let mut tail =
            Tail::after(first, vec![job.cache.clone()]).with(Loads::Of(job.name.clone()));
        let mut step = tail.advance(state).await?;

        let takes_most = |logged: &Logged| logged.purge.reach(job) == Some(Reach::Most);
        let mut backlog = Backlog { reloaded: tail.ready_up_to(takes_most), ..Backlog::default() };
        for logged in step
            .logged
            .iter()
            .filter(|logged| logged.version > record.reloaded && takes_most(logged))
        {
            backlog.any = true;
            if logged.purge.mode == Mode::Refresh {
                backlog.replaced.get_or_insert_default().add(&logged.purge, job);
            }
        }
        let is_for_a_round = |logged: &Logged| {
            let is_deleted =
                logged.purge.mode == Mode::Delete && !logged.pending.contains(&job.cache);
            logged.version > record.reread
                && !(purpose == Purpose::RunForAll && is_deleted)
                && matches!(logged.purge.reach(job), Some(Reach::Keys(_)))
        };
        step.logged.retain(|logged| is_for_a_round(logged));
        step.ready.retain(|(logged, _)| is_for_a_round(logged));

        let pass = Arc::new(Pass { fence, epochs, version: 0 });
        let mut view = View {
            pass,
            purged: Default::default(),
            in_proxy: Purged::default(),
            next: Round::default(),
            overflowed: false,
            has_full_read,
        };
        view.absorb(job, step, &tail);
        Ok((Self { state, cache, job, tail: tail.into(), view: view.into() }, backlog))
    }

    /// For a full read of a replica, which may not have what any purge still on record was about.
    /// Where such a key differs, it is read from the primary.
    pub async fn distrust_replica(&self) -> Result<()> {
        if self.job.tracking.is_some() {
            // Any key may have been read from the primary, and few differ.
            self.view().purged[Lane::Full as usize] = Purged::everything();
            return Ok(());
        }
        for logged in Tail::after(0, Vec::new())
            .with(Loads::Of(self.job.name.clone()))
            .advance(self.state)
            .await?
            .logged
        {
            self.view().purged[Lane::Full as usize].add(&logged.purge, self.job);
        }
        Ok(())
    }

    /// Reads what is new in the log.
    pub async fn follow(&self) -> Result<()> {
        let mut tail = self.tail.lock().await;
        let step = tail.advance(self.state).await?;
        self.view().absorb(self.job, step, &tail);
        Ok(())
    }

    /// Gets a better pass than the one that was `refused`, unless someone already has.
    pub async fn renew(&self, refused: &Arc<Pass>) -> Result<()> {
        let mut tail = self.tail.lock().await;
        while Arc::ptr_eq(refused, &self.view().pass) {
            let mut epochs = self.cache.epochs().await?;
            if epochs.outlasts_a_connection_of(&refused.epochs) {
                // A batch that was sent over that one could otherwise land after a later read's.
                self.cache.drop_purge_fence().await?;
                epochs = self.cache.epochs().await?;
            }
            let step = tail.advance(self.state).await?;
            if epochs == refused.epochs && tail.position() == refused.version {
                // The fence knows versions that the log does not: the state database was lost.
                self.cache.drop_purge_fence().await?;
            }
            let mut view = self.view();
            view.pass = Arc::new(Pass { epochs, ..Pass::clone(refused) });
            view.absorb(self.job, step, &tail);
        }
        Ok(())
    }

    /// Has `screen` pick the keys that `lane` must leave alone, which are then wanted again.
    /// Returns the pass for the others.
    pub fn screen(
        &self,
        lane: Lane,
        want: Want,
        screen: impl FnOnce(&Purged) -> Vec<Vec<u8>>,
    ) -> Arc<Pass> {
        let mut view = self.view();
        for key in screen(&view.purged[lane as usize]) {
            if lane == Lane::Full && view.next.keys.len() >= MOST_LEFT {
                view.overflowed = true;
            } else {
                view.next.want(key, want);
            }
        }
        view.pass.clone()
    }

    pub fn fence(&self) -> Fence {
        self.view().pass.fence.clone()
    }

    /// Whether `key` may be the narrowed reads' business.
    pub fn was_purged(&self, key: &[u8]) -> bool {
        self.view().purged[Lane::Full as usize].covers(key)
    }

    /// Whether a request for the page of `key` may still get what was purged. It is wanted afterwards.
    pub fn awaits_proxy(&self, key: &[u8]) -> bool {
        self.view().in_proxy.covers(key)
    }

    /// Takes the keys that are wanted. Their read must begin after this.
    pub fn begin_round(&self) -> Round {
        let mut view = self.view();
        view.purged[Lane::Narrowed as usize] = Purged::default();
        let reread = view.next.reread;
        std::mem::replace(&mut view.next, Round { reread, ..Round::default() })
    }

    pub fn is_wanted(&self, key: &[u8]) -> bool {
        self.view().next.keys.contains_key(key)
    }

    pub fn is_for_rounds_alone(&self) -> bool {
        !self.view().has_full_read
    }

    pub fn wants_any(&self) -> bool {
        !self.view().next.keys.is_empty()
    }

    /// Whether the full read left more keys than narrowed reads will take.
    pub fn overflowed(&self) -> bool {
        self.view().overflowed
    }

    fn view(&self) -> MutexGuard<'_, View> {
        self.view.lock()
    }
}

impl Round {
    pub fn want(&mut self, key: Vec<u8>, want: Want) {
        let known = self.keys.entry(key).or_insert(want);
        *known = want.max(*known);
    }
}

impl View {
    fn absorb(&mut self, job: &Job, step: Step, tail: &Tail) {
        for logged in &step.logged {
            let [full, narrowed] = &mut self.purged;
            // What comes for a filter are items, which a rebuild gets from the journal.
            if self.has_full_read && (job.filter.is_none() || logged.purge.errand.is_none()) {
                full.add(&logged.purge, job);
            }
            // A narrowed read that is under way may write what it has. The errand's own comes after it.
            if logged.purge.errand.is_none() {
                narrowed.add(&logged.purge, job);
            }
        }
        for (logged, _) in &step.ready {
            let Some(Reach::Keys(keys)) = logged.purge.reach(job) else { continue };
            let (want, is_recorded) = match (&logged.purge.errand, logged.purge.mode) {
                (Some((_, Errand::Load)), _) => (Want::Serve, !self.has_full_read),
                (Some((_, Errand::Change)), _) => {
                    (Want::Change, !self.has_full_read || job.filter.is_some())
                }
                (None, Mode::Refresh) => (Want::Replace, false),
                (None, Mode::Delete) => (Want::Load, true),
            };
            self.next.has_changes |= want == Want::Change;
            for key in keys.into_iter().map(String::into_bytes) {
                self.next.unrecorded.extend((!is_recorded).then(|| (logged.version, key.clone())));
                self.next.asked.extend((want == Want::Serve).then(|| key.clone()));
                self.next.want(key, want);
            }
        }
        if job.pages.is_some() {
            self.in_proxy = Purged::default();
            tail.behind_a_proxy().for_each(|logged| self.in_proxy.add(&logged.purge, job));
        }
        self.next.reread =
            tail.ready_up_to(|logged| matches!(logged.purge.reach(job), Some(Reach::Keys(_))));
        if self.pass.version != tail.position() {
            self.pass = Arc::new(Pass { version: tail.position(), ..Pass::clone(&self.pass) });
        }
    }
}
