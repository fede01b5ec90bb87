//! Purges through the daemon: one prefix, one key, many keys, and what they cost a run.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::api::Api;
use crate::support::database::Database;
use crate::support::process::output;
use crate::support::project::Running;
use crate::support::redis::{Redis, Setup, programs, version};
use crate::support::wait_for;
use crate::{medians, timed};

const CLIENTS: u64 = 32;
/// Between the purges of a steady stream: 200 a second.
const PACE: Duration = Duration::from_millis(5);

struct Bench<'a> {
    database: &'a Database,
    rows: u64,
    redis: Redis,
    daemon: Running,
    api: Api,
}

pub fn run(database: &Database, rows: u64) {
    for program in programs().into_iter().rev() {
        let redis = Setup { program, ..Setup::node() }.start();
        let project = crate::project(database, &redis, "never");
        project.warm();
        let bench =
            Bench { database, rows, redis, daemon: project.daemon(), api: Api::of(&project) };
        println!("\n{}, {rows} keys\n", version(&bench.redis.setup.program));
        bench.prefix();
        bench.runs_under_purges();
        bench.one_key();
        bench.many_clients();
        wait_for("every key to be back", || bench.redis.job_keys() == rows);
    }
}

impl Bench<'_> {
    fn prefix(&self) {
        let port = self.redis.nodes[0].port;
        let peer = format!(
            "redis-cli -p {port} --scan --pattern 'product:*' | xargs redis-cli -p {port} unlink >/dev/null"
        );
        let [peer, ours] = medians(|| {
            // Or the daemon would put the keys back while the peer deletes them.
            self.api.post("/v1/jobs/products/pause", 200);
            let (peer, _) = timed(|| output(Command::new("sh").args(["-c", &peer])));
            assert_eq!(self.redis.job_keys(), 0);
            self.api.post("/v1/jobs/products/run?wait=true", 200);
            self.api.post("/v1/jobs/products/resume", 200);
            [peer, self.purge_all().0]
        });
        println!(
            "Prefix purge: {ours:.2} s, `--scan | xargs unlink` {peer:.2} s ({:.2}×)",
            peer / ours
        );
    }

    /// Returns how long the purge took, and the run that follows it.
    fn purge_all(&self) -> (f64, f64) {
        let runs = self.daemon.so_far().reports().len();
        let (seconds, receipt) = timed(|| self.api.purge(json!({"prefix": "product:"})));
        assert!(receipt["removed"].as_u64().unwrap() >= self.rows - 100, "{receipt}");
        wait_for("the run after the purge", || self.daemon.so_far().reports().len() > runs);
        (seconds, self.seconds_of(&self.daemon.so_far().reports()[runs]))
    }

    fn seconds_of(&self, report: &Value) -> f64 {
        assert!(report["status"] == "ok" && report["rows"] == self.rows, "{report}");
        report["duration_ms"].as_f64().unwrap() / 1e3
    }

    fn runs_under_purges(&self) {
        let runs = || {
            self.database.sql(crate::CHANGE_ONE_PER_CENT);
            [
                self.seconds_of(&self.api.post("/v1/jobs/products/run?wait=true", 200)),
                self.purge_all().1,
            ]
        };
        let (mut sent, mut sending) = (0, 0.0);
        let [refresh, cold, busy_refresh, busy_cold] = medians(|| {
            let (alone, done) = (runs(), &AtomicBool::new(false));
            std::thread::scope(|scope| {
                // Several clients, so that one slow answer does not lower the rate.
                let clients = [0; 16].map(|_| {
                    scope.spawn(move || {
                        self.purge_while(16 * PACE, || !done.load(Ordering::Relaxed))
                    })
                });
                let (seconds, busy) = timed(runs);
                done.store(true, Ordering::Relaxed);
                sent += clients.into_iter().map(|client| client.join().unwrap()).sum::<u32>();
                sending += seconds;
                [alone[0], alone[1], busy[0], busy[1]]
            })
        });
        let rate = f64::from(sent) / sending;
        for (name, alone, busy) in
            [("refresh with 1% changed", refresh, busy_refresh), ("cold load", cold, busy_cold)]
        {
            println!(
                "A {name} under {rate:.0} purges a second: {busy:.2} s, alone {alone:.2} s ({:.0}% of its speed)",
                100.0 * alone / busy
            );
        }
    }

    fn one_key(&self) {
        let (mut client, mut events) = (Client::new(self), self.api.events(""));
        let mut millis = Vec::from_iter((0..2000).map(|_| {
            std::thread::sleep(PACE);
            let (seconds, event) = timed(|| {
                let receipt = client.purge();
                events.find(|event| event["version"] == receipt["version"])
            });
            assert_eq!(event.unwrap()["reason"], "purge");
            seconds * 1e3
        }));
        millis.sort_by(f64::total_cmp);
        println!(
            "One key, answered and its event received: {:.1} ms at p50, {:.1} ms at p99",
            millis[1000], millis[1980]
        );
    }

    fn many_clients(&self) {
        let began = Instant::now();
        let sent: u32 = std::thread::scope(|scope| {
            let client = |_| {
                scope.spawn(|| self.purge_while(Duration::ZERO, || began.elapsed().as_secs() < 5))
            };
            Vec::from_iter((0..CLIENTS).map(client))
                .into_iter()
                .map(|client| client.join().unwrap())
                .sum()
        });
        println!(
            "{CLIENTS} clients: {:.0} purges a second",
            f64::from(sent) / began.elapsed().as_secs_f64()
        );
    }

    /// Returns how many it sent.
    fn purge_while(&self, pace: Duration, goes_on: impl Fn() -> bool) -> u32 {
        // Clients that began in step would come in bursts, which are cheaper.
        std::thread::sleep(pace.mul_f64(fastrand::f64()));
        let (mut client, began, mut sent) = (Client::new(self), Instant::now(), 0);
        while goes_on() {
            std::thread::sleep((pace * sent).saturating_sub(began.elapsed()));
            client.purge();
            sent += 1;
        }
        sent
    }
}

/// As little HTTP as will do, since the clients share the two cores with what they measure.
struct Client<'a> {
    bench: &'a Bench<'a>,
    stream: BufReader<TcpStream>,
}

impl<'a> Client<'a> {
    fn new(bench: &'a Bench) -> Self {
        let stream = TcpStream::connect(bench.api.base.trim_start_matches("http://")).unwrap();
        stream.set_nodelay(true).unwrap();
        Self { bench, stream: BufReader::new(stream) }
    }

    /// Purges a random key.
    fn purge(&mut self) -> Value {
        let (token, body) = (
            &self.bench.api.token,
            format!(r#"{{"keys":["product:{}"]}}"#, fastrand::u64(1..=self.bench.rows)),
        );
        let request = format!(
            "POST /v1/purge HTTP/1.1\r\nauthorization: Bearer {token}\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        );
        self.stream.get_mut().write_all(request.as_bytes()).unwrap();
        let head = Vec::from_iter(
            self.stream.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty()),
        );
        assert_eq!(head[0], "HTTP/1.1 200 OK");
        let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
        serde_json::from_reader(self.stream.by_ref().take(length.parse().unwrap())).unwrap()
    }
}
