//! The daemons that share the state database: which are alive, which leads, and whose each job is.
//!
//! Nothing here guards a write. Jobs have their leases, and two that both think for a moment that
//! they lead only read a change or send an event twice.

use std::convert::Infallible;
use std::time::Duration;

use sqlx::{query, query_as};
use tokio::time::{Instant, sleep, sleep_until};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::State;
use crate::model::Result;

/// How long a daemon counts as alive, and leads, after its last sign of life.
const TERM: Duration = Duration::from_secs(6);

/// As this process last saw it.
#[derive(Clone, Debug, Default)]
pub struct Roster {
    /// `None` in a process that is no daemon.
    own: Option<i64>,
    others: Vec<i64>,
    leads_until: Option<Instant>,
}

impl Roster {
    pub fn own(&self) -> Option<i64> {
        self.own
    }

    pub fn size(&self) -> usize {
        1 + self.others.len()
    }

    /// Whether that is another daemon, and alive.
    pub fn has_other(&self, daemon: i64) -> bool {
        self.others.contains(&daemon)
    }

    /// Whether this daemon is the one to relay events and follow changes.
    pub fn leads(&self) -> bool {
        self.leads_until.is_some_and(|until| Instant::now() < until)
    }

    /// Whether this daemon has the first claim to the job. When one comes or goes, only its own move.
    pub fn is_first_for(&self, job: &str) -> bool {
        let draw = |daemon: i64| xxh3_64_with_seed(job.as_bytes(), daemon as u64);
        self.others.iter().all(|other| Some(draw(*other)) < self.own.map(draw))
    }
}

impl State {
    pub fn roster(&self) -> Roster {
        self.roster.borrow().clone()
    }

    /// Makes this process a daemon. On one machine, only a daemon's successor can have its
    /// `address`, and so need not wait for it to be missed.
    pub async fn enlist(&self, address: &str) -> Result<()> {
        let own = if self.turns.is_some() {
            xxh3_64_with_seed(address.as_bytes(), 0) as i64
        } else {
            fastrand::i64(..)
        };
        self.roster.send_modify(|roster| roster.own = Some(own));
        self.report().await
    }

    /// Keeps this daemon on the roster.
    pub async fn attend(&self) -> Infallible {
        loop {
            // Whoever does not lead looks more often, to take over soon.
            sleep(if self.roster.borrow().leads() { TERM / 3 } else { TERM / 6 }).await;
            if let Err(error) = self.report().await {
                tracing::debug!("cannot show that this daemon is alive: {error}");
            }
        }
    }

    pub async fn resign(&self) -> Result<()> {
        let own = self.roster.send_replace(Roster::default()).own;
        self.execute(query("delete from preheat_daemons where id = $1").bind(own)).await.map(drop)
    }

    /// Begins `work` whenever this daemon comes to lead, and drops it when it no longer does.
    pub async fn while_leading<F: Future<Output = ()>>(&self, work: impl Fn() -> F) -> Infallible {
        let mut roster = self.roster.subscribe();
        loop {
            _ = roster.wait_for(Roster::leads).await;
            let deposed = async {
                while let Some(until) =
                    self.roster().leads_until.filter(|until| Instant::now() < *until)
                {
                    sleep_until(until).await;
                }
            };
            // After a freeze, this must come first.
            tokio::select! {
                biased;
                () = deposed => {}
                () = work() => sleep(TERM / 6).await,
            }
        }
    }

    async fn report(&self) -> Result<()> {
        let (own, asked) = (self.roster().own, Instant::now());
        let mut write = self.write().await?;
        // The clock's row puts the daemons in a queue.
        query("update preheat_clock set version = version").execute(&mut write).await?;
        query(self.sql("delete from preheat_daemons where alive_until < {now}"))
            .execute(&mut write)
            .await?;
        let report = self.sql(
            "insert into preheat_daemons (id, alive_until, leads)
             select $1, {now} + $2, 1 - count(*) from preheat_daemons where leads = 1 and id <> $1
             on conflict (id) do update set alive_until = excluded.alive_until, leads = excluded.leads",
        );
        query(report).bind(own).bind(TERM.as_millis() as i64).execute(&mut write).await?;
        let all: Vec<(i64, i64)> =
            query_as("select id, leads from preheat_daemons").fetch_all(&mut write).await?;
        write.commit().await?;
        let leads = all.iter().any(|(id, leads)| Some(*id) == own && *leads == 1);
        let others = all.into_iter().map(|(id, _)| id).filter(|id| Some(*id) != own).collect();
        self.roster.send_replace(Roster {
            own,
            others,
            leads_until: leads.then_some(asked + TERM),
        });
        Ok(())
    }
}
