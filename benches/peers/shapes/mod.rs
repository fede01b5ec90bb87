//! Every source, key type and cache, on shapes that nothing was tuned to, each beside its pipe.

mod far;
mod pipe;
mod table;

use std::process::Command;

use serde_json::{Value, json};

use crate::support::api::Api;
use crate::support::database::{Database, Kind};
use crate::support::memcached::Memcached;
use crate::support::process::output;
use crate::support::project::{Project, counts};
use crate::support::redis::{Redis, Setup, programs, version};
use crate::{medians_of, metered, timed};
use table::{Place, Shape};

/// Times the shapes that `only` names, or else all.
pub fn run(postgres: &Database, rows: u64, only: &[String]) {
    let setup = Setup { program: programs().pop().unwrap(), ..Setup::node() };
    println!("\n{}, {rows} rows, in milliseconds\n", version(&setup.program));
    println!(
        "| Shape | Pipe | Cache alone | Cold | 1% changed | By HTTP | Scan | Purge | Peak MB |"
    );
    println!("|---|---|---|---|---|---|---|---|---|");
    for shape in table::all(rows) {
        if !only.is_empty() && !only.iter().any(|name| shape.name == name) {
            continue;
        }
        let other = match shape.source {
            Kind::Postgres => None,
            kind => Some(Database::private(kind, &["--innodb-buffer-pool-size=2G"])),
        };
        let database = other.as_ref().unwrap_or(postgres);
        let cache = Cache::start(shape.place, &setup, rows);
        let bench = Bench { shape: &shape, database, cache };
        let [pipe, alone, cold, refresh, by_http, scan, purge, peak] =
            medians_of(if rows < 1_000_000 { crate::ROUNDS } else { 1 }, || bench.round());
        let time = |seconds: f64| {
            if seconds.is_nan() { String::new() } else { format!("{:.0}", seconds * 1e3) }
        };
        let against = |peer: f64, ours: f64| match peer / ours {
            ratio if ratio.is_nan() => time(ours),
            ratio => format!("{}, {ratio:.1}×", time(ours)),
        };
        let ours = [cold, refresh, by_http].map(|ours| against(pipe, ours)).join(" | ");
        let (pipe, alone, purge, scan) =
            (time(pipe), time(alone), against(scan, purge), time(scan));
        println!("| {} | {pipe} | {alone} | {ours} | {scan} | {purge} | {peak:.0} |", shape.name);
    }
}

enum Cache {
    /// With the port that its clients use.
    Redis(Redis, u16),
    Memcached(Memcached),
}

impl Cache {
    fn start(place: Place, setup: &Setup, rows: u64) -> Self {
        if place == Place::Memcached {
            return Self::Memcached(Memcached::with_megabytes(8192));
        }
        let redis =
            Setup { nodes: if place == Place::Cluster { 3 } else { 1 }, ..setup.clone() }.start();
        let fill = "for n = ARGV[1], ARGV[1] + 99 do redis.call('SET', 'session:' .. n, n, 'EX', 86400) end";
        let mut connection = redis.nodes[0].connect();
        for first in (0..5 * rows).step_by(100).filter(|_| place == Place::Crowded) {
            redis::cmd("EVAL").arg(fill).arg(0).arg(first).exec(&mut connection).unwrap();
        }
        let port = redis.nodes[0].port;
        Self::Redis(redis, if place == Place::Far { far::port_to(port) } else { port })
    }

    fn url(&self) -> String {
        match self {
            Self::Redis(_, port) => format!("redis://127.0.0.1:{port}"),
            Self::Memcached(memcached) => format!("memcached://{}", memcached.address),
        }
    }
}

struct Bench<'a> {
    shape: &'a Shape,
    database: &'a Database,
    cache: Cache,
}

impl Bench<'_> {
    /// The seconds of each way, and preheat's peak memory. A peer that there is not takes NaN.
    fn round(&self) -> [f64; 8] {
        // Anew, since a changed row moves, and the peers order their lists by `id`.
        self.database
            .sql(&format!("drop table if exists t; create table t as {};", self.shape.table));
        if self.shape.source == Kind::Postgres {
            self.database.sql("vacuum analyze t; checkpoint");
        }
        let project = Project::empty();
        project.connect(
            &format!("url = '{}'", crate::url(self.database)),
            &format!("url = '{}'", self.cache.url()),
        );
        project.jobs(&format!("[jobs.t]\nquery = 'select * from t'\n{}", self.shape.job));

        let [pipe, alone] = self.peers(&project);
        let plan = project.run(&["plan", "--json"]).expect(0).reports().remove(0);
        let [0, 0, keys @ (1..), 0] = counts(&plan) else {
            panic!("the peer writes other values: {plan}")
        };
        let scan = self.clear();

        let warm = || {
            let (seconds, peak, printed) = metered(&project.command(&["warm", "--json"]));
            (seconds, peak, serde_json::from_str::<Value>(&printed).unwrap())
        };
        let (cold, peak, report) = warm();
        assert_eq!(counts(&report), [keys, 0, 0, 0]);
        let changed = |report: &Value| {
            assert!(
                matches!(counts(report), [0, new @ (1..), same, 0] if new + same == keys),
                "{report}"
            );
        };
        self.change();
        let (refresh, other_peak, report) = warm();
        changed(&report);

        let (daemon, api) = (project.daemon(), Api::of(&project));
        api.post("/v1/jobs/t/run?wait=true", 200);
        self.change();
        let (by_http, report) = timed(|| api.post("/v1/jobs/t/run?wait=true", 200));
        changed(&report);
        // Or the daemon would put the keys back.
        api.post("/v1/jobs/t/pause", 200);
        let (purge, receipt) = timed(|| api.purge(json!({"prefix": "k:"})));
        assert_eq!(receipt["removed"], keys);
        daemon.stop();
        self.clear();
        [pipe, alone, cold, refresh, by_http, scan, purge, peak.max(other_peak)]
    }

    /// The seconds of the pipe, and of the cache alone when it is fed the pipe's bytes from a file.
    fn peers(&self, project: &Project) -> [f64; 2] {
        let (url, query) = (crate::url(self.database), &self.shape.pipe);
        let feed = match &self.cache {
            Cache::Redis(redis, port) if redis.nodes.len() > 1 => {
                let mut python = Command::new("python3");
                python.args(["-c", include_str!("cluster.py"), &url, query, &port.to_string()]);
                return [timed(|| output(&mut python)).0, f64::NAN];
            }
            Cache::Redis(_, port) => format!("redis-cli -p {port} --pipe"),
            // It closes the connection once it has come to the `quit`.
            Cache::Memcached(memcached) => {
                format!(
                    r"(exec 3<>/dev/tcp/{}; cat >&3; printf 'quit\r\n' >&3; cat <&3)",
                    memcached.address.replace(':', "/")
                )
            }
        };
        let (client, setting) = match self.database.kind {
            Kind::Postgres => (words(self.database.client().args(["-v", "FETCH_COUNT=1000"])), ""),
            Kind::Mysql => (
                words(self.database.client().args(["--raw", "--quick"])),
                "set sql_mode = 'PIPES_AS_CONCAT';",
            ),
            Kind::Sqlite => (vec!["sqlite3".into(), url.replace("sqlite://", "")], ""),
        };
        project.write("pipe.sql", format!("{setting}{query};"));
        let shell = |line: String| {
            let mut bash = Command::new("bash");
            bash.args(["-o", "pipefail", "-c", &line, "pipe"])
                .args(&client)
                .current_dir(project.path(""));
            timed(|| output(&mut bash)).0
        };
        shell(r#""$@" <pipe.sql >ready"#.into());
        let alone = shell(format!("{feed} <ready"));
        std::fs::remove_file(project.path("ready")).unwrap();
        self.clear();
        [shell(format!(r#""$@" <pipe.sql | {feed}"#)), alone]
    }

    /// Removes the job's keys and preheat's. Returns how long a scan took for the former, if one can.
    fn clear(&self) -> f64 {
        let (redis, port) = match &self.cache {
            Cache::Memcached(memcached) => {
                assert_eq!(memcached.ask("flush_all").next().unwrap(), "OK");
                return f64::NAN;
            }
            Cache::Redis(redis, _) if redis.nodes.len() > 1 => {
                redis.everywhere(&["FLUSHALL"]);
                return f64::NAN;
            }
            Cache::Redis(redis, port) => (redis, port),
        };
        // The one that comes with the server, as older ones ask for only ten keys at a time.
        let client = redis.setup.program.with_file_name("redis-cli");
        let has_count = Command::new(&client).arg("--help").output().unwrap().stdout;
        let count = if String::from_utf8_lossy(&has_count).contains("--count") {
            "--count 1000"
        } else {
            ""
        };
        let scan = |pattern| {
            let line = format!(
                r#""$0" -p {port} --scan {count} --pattern '{pattern}' | xargs -rd '\n' "$0" -p {port} unlink"#
            );
            timed(|| output(Command::new("sh").args(["-c", &line]).arg(&client))).0
        };
        let seconds = scan("k:*");
        if self.shape.place == Place::Crowded {
            _ = scan("preheat:*")
        } else {
            redis.run(&["FLUSHALL"])
        }
        crate::support::wait_for("Redis to be idle", || {
            redis.nodes[0].info("lazyfree_pending_objects") == "0"
        });
        seconds
    }

    fn change(&self) {
        self.database.sql(&match self.database.kind {
            Kind::Postgres => crate::CHANGE_ONE_PER_CENT.replace("products", "t"),
            _ => "update t set stock = stock + 1 where id % 100 = 0".into(),
        });
    }
}

fn words(command: &Command) -> Vec<String> {
    let all = [command.get_program()].into_iter().chain(command.get_args());
    all.map(|word| word.to_str().unwrap().to_owned()).collect()
}
