//! Asking Sentinels which server is the primary.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use redis::pipe;

use super::fault::Fault;
use super::locator::briefly;
use super::node::Node;
use crate::config::HostPort;
use crate::model::Error;

pub(super) struct Electorate {
    /// That of the primary.
    name: String,
    /// The highest configuration that any has told of. One that was cut off tells of an older one.
    epoch: AtomicU64,
}

/// What one Sentinel says. The greater is the later.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Opinion {
    epoch: u64,
    /// It is promoting a replica, which may have stopped following the primary that it still names.
    is_promoting: bool,
    primary: HostPort,
}

impl Electorate {
    pub fn new(name: &str) -> Self {
        Self { name: name.to_owned(), epoch: 0.into() }
    }

    /// It goes by the latest configuration, and waits for no more `sentinels` than it has to.
    pub async fn primary(&self, sentinels: &[Arc<Node>]) -> Result<HostPort, Fault> {
        let mut answers = FuturesUnordered::from_iter(
            sentinels.iter().map(|sentinel| briefly(sentinel, self.ask(sentinel))),
        );
        let (mut best, mut count, mut fault) = (None, 0, Fault::garbled());
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(answer) => (best, count) = (best.max(Some(answer)), count + 1),
                Err(_) if matches!(fault, Fault::Final(_)) => {}
                Err(last) => fault = last,
            }
            let is_current = best
                .as_ref()
                .is_some_and(|best: &Opinion| best.epoch >= self.epoch.load(Ordering::Relaxed));
            if is_current && 2 * count > sentinels.len() {
                break;
            }
        }
        let Some(Opinion { epoch, is_promoting, primary }) = best else {
            return Err(fault.of_sentinels());
        };
        // Only all of them together can say that they have started afresh.
        if epoch < self.epoch.load(Ordering::Relaxed) && count < sentinels.len() {
            return Err(Fault::Link(Error::passing(
                "the Sentinels that answer have missed a failover",
            )));
        }
        self.epoch.store(epoch, Ordering::Relaxed);
        if is_promoting {
            return Err(Fault::Moved(Error::passing("the Sentinels are promoting a replica")));
        }
        Ok(primary)
    }

    async fn ask(&self, sentinel: &Node) -> Result<Opinion, Fault> {
        // During a failover, only the second names the new primary. It comes last, so that it is
        // never older than the epoch.
        let mut questions = pipe();
        questions.cmd("SENTINEL").arg("MASTER").arg(&self.name);
        questions.cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(&self.name);
        let [about, address] =
            sentinel.ask(&questions).await?.try_into().map_err(|_| Fault::garbled())?;
        let address = sentinel.parse::<Option<HostPort>>(address)?.ok_or_else(|| {
            let error = Error::permanent(format!(
                "{} watches no primary named `{}`",
                sentinel.address, self.name
            ));
            Fault::Final(error.help("end the cache's `url` with the name in `sentinel monitor`"))
        })?;
        let about: HashMap<String, String> = sentinel.parse(about)?;
        Ok(Opinion {
            epoch: about.get("config-epoch").and_then(|epoch| epoch.parse().ok()).unwrap_or(0),
            is_promoting: about.get("failover-state").is_some_and(|state| {
                ["select_slave", "send_slaveof_noone", "wait_promotion"].contains(&state.as_str())
            }),
            primary: address,
        })
    }
}

impl Fault {
    fn of_sentinels(self) -> Self {
        match self {
            Self::Final(mut error) => {
                if error.message.contains("authentication") {
                    error =
                        error.help("check the cache's `sentinel_username` and `sentinel_password`");
                }
                Self::Final(error.within("Sentinel"))
            }
            other => Self::Link(other.into_error().within("no Sentinel answers")),
        }
    }
}
