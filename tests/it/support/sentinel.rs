//! A primary, its replica, and a Sentinel that watches them.

use super::process::{folder, free_port};
use super::redis::{Node, Redis, Setup};
use super::wait_for;

pub struct Watched {
    /// Its one node is the primary.
    pub redis: Redis,
    pub replica: Node,
    pub sentinel: Node,
}

impl Watched {
    /// The Sentinel has the user `scout`, with the password `watchword`.
    pub fn start(setup: Setup) -> Self {
        let redis = setup.start();
        let (replica, home) = (redis.spare(folder()), folder());
        replica.replicate(&redis.nodes[0]);
        let settings = format!(
            "sentinel monitor shop 127.0.0.1 {} 1\nsentinel down-after-milliseconds shop 1500
             sentinel failover-timeout shop 3000
             user scout on >watchword +sentinel|get-master-addr-by-name +sentinel|master\n",
            redis.nodes[0].port
        );
        std::fs::write(home.join(Node::SENTINEL_FILE), settings).unwrap();
        let watched = Self { sentinel: redis.spare(home), redis, replica };
        wait_for("the Sentinel to find the replica", || {
            let replicas: Vec<Vec<String>> =
                watched.sentinel.call(&["SENTINEL", "REPLICAS", "shop"]);
            replicas.concat().windows(2).any(|field| field == ["master-link-status", "ok"])
        });
        watched
    }

    /// The first Sentinel that it names is down.
    pub fn url(&self) -> String {
        let scheme = if self.redis.setup.tls { "rediss" } else { "redis" };
        format!(
            "{scheme}+sentinel://127.0.0.1:{},127.0.0.1:{}/shop",
            free_port(),
            self.sentinel.port
        )
    }

    /// The old primary is told nothing, and goes on taking writes for some seconds.
    pub fn fail_over(&mut self) {
        wait_for("a failover to begin", || {
            self.sentinel.try_call::<()>(&["SENTINEL", "FAILOVER", "shop"]).is_ok()
        });
        self.await_promotion();
    }

    pub fn await_promotion(&mut self) {
        wait_for("the promotion", || {
            // The Sentinel closes its clients' connections at that moment.
            let info = self.replica.try_call::<String>(&["INFO", "replication"]);
            info.is_ok_and(|info| info.contains("role:master"))
        });
        std::mem::swap(&mut self.redis.nodes[0], &mut self.replica);
    }

    /// The replica misses all that is written from now on.
    pub fn strand_replica(&self) {
        self.redis.nodes[0].call::<u64>(&["WAIT", "1", "5000"]);
        self.redis.run(&["ACL", "SETUSER", "default", "-psync", "-sync"]);
        self.redis.run(&["CLIENT", "KILL", "TYPE", "replica"]);
    }
}
