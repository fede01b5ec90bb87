//! Each host's limits, which all requests to it share.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep_until};

use crate::model::{Error, HostLimits, Result};

/// Unused time counts for this long, so that late timers do not lower the rate.
const CREDIT: Duration = Duration::from_millis(10);
/// A request waits this long at most for a host that has asked for a rest, and fails otherwise.
const LONGEST_WAIT: Duration = Duration::from_secs(120);
/// No host is left alone for longer, whatever it asks.
const LONGEST_REST: Duration = Duration::from_secs(60 * 60);

#[derive(Default)]
pub(super) struct Hosts {
    limits: Mutex<BTreeMap<String, HostLimits>>,
    gates: Mutex<HashMap<String, Arc<Gate>>>,
}

impl Hosts {
    /// A host whose limits are the same keeps its gate, and so its requests under way still count.
    pub fn set_limits(&self, limits: &BTreeMap<String, HostLimits>) {
        self.limits.lock().clone_from(limits);
        self.gates
            .lock()
            .retain(|host, gate| gate.limits == limits.get(host).copied().unwrap_or_default());
    }

    pub fn gate(&self, host: &str) -> Arc<Gate> {
        let mut gates = self.gates.lock();
        if let Some(gate) = gates.get(host) {
            return gate.clone();
        }
        let limits = self.limits.lock().get(host).copied().unwrap_or_default();
        let (permits, now) = (Semaphore::new(limits.concurrency()).into(), Instant::now());
        let gate = Gate { limits, permits, next_turn: now.into(), rests_until: None.into() };
        gates.entry(host.to_owned()).or_insert(gate.into()).clone()
    }
}

pub(super) struct Gate {
    pub limits: HostLimits,
    permits: Arc<Semaphore>,
    next_turn: Mutex<Instant>,
    rests_until: Mutex<Option<Instant>>,
}

impl Gate {
    /// Waits until a request may be sent. It counts as under way for as long as the permit lives.
    pub async fn enter(&self) -> Result<OwnedSemaphorePermit> {
        let permit = self.permits.clone().acquire_owned().await.map_err(Error::passing)?;
        loop {
            if let Some(turn) = self.take_turn() {
                sleep_until(turn).await;
            }
            let Some(end) = self.rests_until.lock().filter(|end| *end > Instant::now()) else {
                return Ok(permit);
            };
            let rest = end - Instant::now();
            if rest > LONGEST_WAIT {
                let seconds = rest.as_secs();
                return Err(Error::passing(format!(
                    "its host has asked to be left alone for another {seconds}s"
                )));
            }
            sleep_until(end).await;
        }
    }

    pub fn rest(&self, time: Duration) {
        let mut end = self.rests_until.lock();
        *end = (*end).max(Some(Instant::now() + time.min(LONGEST_REST)));
    }

    /// When the rate allows one more request, unless it does now.
    fn take_turn(&self) -> Option<Instant> {
        let gap = Duration::from_secs(1).div_f64(self.limits.max_requests_per_second? as f64);
        let (mut next, now) = (self.next_turn.lock(), Instant::now());
        let turn = next.max(now.checked_sub(CREDIT).unwrap_or(now));
        *next = turn + gap;
        (turn > now).then_some(turn)
    }
}
