//! Loads one table into Redis with preheat and with its peers, in turn, and checks what each wrote.

use std::io::Write;
use std::net::TcpStream;
use std::process::Command;

use crate::support::database::Database;
use crate::support::project::{Project, counts};
use crate::support::redis::{Redis, Setup, programs, version};
use crate::support::{shared, wait_for};
use serde_json::Value;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Way {
    Pipe,
    Cold,
    Refresh,
    PipeTtl,
    Python,
    ColdTtl,
    RefreshTtl,
}

impl Way {
    fn name(self) -> &'static str {
        match self {
            Self::Pipe => "the pipe, no TTL",
            Self::Cold => "preheat, cold, `never`",
            Self::Refresh => "preheat, 1% changed, `never`",
            Self::PipeTtl => "the pipe, TTL",
            Self::Python => "Python loop, TTL",
            Self::ColdTtl => "preheat, cold, TTL",
            Self::RefreshTtl => "preheat, 1% changed, TTL",
        }
    }

    fn has_ttl(self) -> bool {
        self >= Self::PipeTtl
    }

    fn is_peer(self) -> bool {
        matches!(self, Self::Pipe | Self::PipeTtl | Self::Python)
    }
}

#[derive(Clone, Copy)]
struct Sample {
    seconds: f64,
    peak_mb: f64,
    /// Commands that held Redis for 10 ms or more.
    slow: u64,
}

struct Bench<'a> {
    rows: u64,
    database: &'a Database,
    redis: Redis,
    project: Project,
}

pub fn run(database: &Database, rows: u64) {
    for program in programs().into_iter().rev() {
        let redis = Setup { program, ..Setup::node() }.start();
        let mut bench = Bench { rows, database, redis, project: Project::empty() };
        let ways = [
            Way::Pipe,
            Way::Cold,
            Way::Refresh,
            Way::PipeTtl,
            Way::Python,
            Way::ColdTtl,
            Way::RefreshTtl,
        ];
        let mut samples = vec![Vec::new(); ways.len()];
        for round in 0..crate::ROUNDS {
            for (&way, samples) in
                ways.iter().zip(&mut samples).filter(|(way, _)| round == 0 || **way != Way::Python)
            {
                samples.push(bench.measure(way));
                if round == 0 {
                    bench.verify(way);
                }
            }
        }
        let results: Vec<_> = ways.into_iter().zip(samples).collect();
        println!("\n{}, {rows} rows\n", version(&bench.redis.setup.program));
        print_table(&results);
        let [pipe, refresh] = bench.write_bytes();
        println!(
            "\nWrite bytes: the pipe {pipe}, a refresh with 1% changed {refresh} ({:.2}%)",
            100.0 * refresh as f64 / pipe as f64
        );
    }
}

fn print_table(results: &[(Way, Vec<Sample>)]) {
    let median = |samples: &[Sample]| {
        let mut sorted = samples.to_vec();
        sorted.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        sorted[sorted.len() / 2]
    };
    println!("| Way | Seconds | Against the pipe | Peak MB | Commands of 10 ms |");
    println!("|---|---|---|---|---|");
    for (way, samples) in results {
        let of = |wanted: [Way; 2]| {
            results.iter().find(|(other, _)| *other == wanted[usize::from(way.has_ttl())])
        };
        let seconds = median(samples).seconds;
        let speed = of([Way::Pipe, Way::PipeTtl])
            .map(|(_, pipe)| format!("{:.2}×", median(pipe).seconds / seconds));
        let peak = samples.iter().map(|sample| sample.peak_mb).fold(0.0, f64::max);
        let slow: u64 = samples.iter().map(|sample| sample.slow).sum();
        let (name, speed) = (way.name(), speed.unwrap_or_default());
        println!("| {name} | {seconds:.2} | {speed} | {peak:.0} | {slow} |");
    }
}

impl Bench<'_> {
    fn measure(&mut self, way: Way) -> Sample {
        let changed = self.rows / 100;
        if matches!(way, Way::Refresh | Way::RefreshTtl) {
            self.database.sql(crate::CHANGE_ONE_PER_CENT);
        } else {
            self.redis.run(&["FLUSHALL"]);
            let ttl = if way.has_ttl() { "1h" } else { "never" };
            self.project = crate::project(self.database, &self.redis, ttl);
        }
        self.redis.run(&["SLOWLOG", "RESET"]);
        self.redis.run(&["CONFIG", "RESETSTAT"]);

        let peer = |name| {
            [
                shared(name).unwrap().display().to_string(),
                crate::url(self.database),
                self.redis.nodes[0].port.to_string(),
            ]
        };
        let line = match way {
            Way::Pipe => peer("bench/pipe").to_vec(),
            Way::PipeTtl => [&peer("bench/pipe")[..], &["ttl".into()]].concat(),
            Way::Python => [&["python3".into()], &peer("bench/loop.py")[..]].concat(),
            _ => [env!("CARGO_BIN_EXE_preheat"), "warm", "--json"].map(str::to_owned).to_vec(),
        };
        let (seconds, peak_mb, printed) = crate::metered(
            Command::new(&line[0]).args(&line[1..]).current_dir(self.project.path("")),
        );
        let sample = Sample { seconds, peak_mb, slow: self.redis.call(&["SLOWLOG", "LEN"]) };
        if way == Way::Refresh {
            assert!(
                self.redis.calls("mset") > self.rows / 1000,
                "the changes are spread over the table"
            );
        }
        if !way.is_peer() {
            let report: Value = serde_json::from_str(printed.lines().next().unwrap()).unwrap();
            let cold = matches!(way, Way::Cold | Way::ColdTtl);
            assert_eq!(
                counts(&report),
                if cold { [self.rows, 0, 0, 0] } else { [0, changed, self.rows - changed, 0] }
            );
        }
        sample
    }

    /// How many bytes of writes the pipe and a refresh cause, by the replication stream. It comes
    /// last, since keeping that stream slows Redis.
    fn write_bytes(&mut self) -> [u64; 2] {
        let mut replica = TcpStream::connect(("127.0.0.1", self.redis.nodes[0].port)).unwrap();
        replica.write_all(b"PSYNC ? -1\r\n").unwrap();
        wait_for("a backlog", || self.redis.nodes[0].info("repl_backlog_active") == "1");
        drop(replica);
        let [pipe, _, refresh] = [Way::Pipe, Way::Cold, Way::Refresh].map(|way| {
            let offset = |redis: &Redis| redis.nodes[0].info("master_repl_offset").parse::<u64>();
            let before = offset(&self.redis).unwrap();
            self.measure(way);
            offset(&self.redis).unwrap() - before
        });
        [pipe, refresh]
    }

    /// Holds every key against `row_to_json` of its row, and its TTL against the way's.
    fn verify(&self, way: Way) {
        let mut connection = self.redis.nodes[0].connect();
        assert_eq!(self.redis.job_keys(), self.rows);
        for first in (1..=self.rows).step_by(200_000) {
            let rows = format!(
                "select id, row_to_json(p) from products p where id >= {first} and id < {first} + 200000"
            );
            let rows = self.database.sql(&rows);
            let rows: Vec<_> = rows.lines().map(|row| row.split_once('|').unwrap()).collect();
            for rows in rows.chunks(1000) {
                let keys: Vec<_> = rows.iter().map(|(id, _)| format!("product:{id}")).collect();
                let mut ask = redis::pipe();
                let ask = ask.cmd("MGET").arg(&keys).cmd("TTL").arg(&keys[0]);
                let (values, ttl): (Vec<String>, i64) = ask.query(&mut connection).unwrap();
                assert!(
                    if way.has_ttl() { (3300..=3960).contains(&ttl) } else { ttl == -1 },
                    "{ttl}"
                );
                for ((_, expected), value) in rows.iter().zip(values) {
                    if way == Way::Python {
                        assert_eq!(
                            as_python_writes(expected),
                            serde_json::from_str::<Value>(&value).unwrap()
                        );
                    } else {
                        assert_eq!(*expected, value);
                    }
                }
            }
        }
        let expiring = if way.has_ttl() { self.rows } else { 0 };
        assert!(self.redis.nodes[0].info("db0").contains(&format!("expires={expiring},")));
    }
}

/// The Python peer writes decimals as text, and times with a space.
fn as_python_writes(json: &str) -> Value {
    let mut row: Value = serde_json::from_str(json).unwrap();
    row["price"] = format!("{:.2}", row["price"].as_f64().unwrap()).into();
    row["updated_at"] = row["updated_at"].as_str().unwrap().replace('T', " ").into();
    row
}
