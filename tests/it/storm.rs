//! Seeded faults in every part of an installation of two daemons, amid runs, purges and rebuilds.
//!
//! Every change gives rows a higher number than any before. So a key must never show a lower one
//! than it has shown, nor one from before a purge that was answered.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread::sleep;
use std::time::Duration;

use redis::Commands;
use reqwest::Method;
use serde_json::{Value, json};

use crate::events::stream;
use crate::race::SetOnDrop;
use crate::support::api::Api;
use crate::support::database::{Database, Kind};
use crate::support::forward::Forward;
use crate::support::process::signal;
use crate::support::project::{Project, Running};
use crate::support::redis::Redis;
use crate::support::wait_for;

const IDS: usize = 100;
/// Each has its own servers. They mostly wait, so more run at once than there are cores.
const RIGS: usize = 6;

const JOBS: &str = "
    [jobs.purged]\nquery = 'select * from stock'\nkey = 'purged:{id}'\nvalue = '{n}'\nttl = 'never'\ntimeout = '10s'
    [jobs.followed]\nquery = 'select * from stock'\nkey = 'followed:{id}'\nvalue = '{n}'\nttl = '1h'\ntimeout = '10s'\nfollow = ['stock']
    [jobs.ranks]\nquery = 'select * from stock'\nkey = 'ranks'\ntype = 'zset'\nvalue = '{id}'\nscore = 'n'\nttl = 'never'\ntimeout = '10s'
    [jobs.ids]\nquery = 'select id from stock'\nkey = 'ids'\ntype = 'bloom'\ngrace = '200ms'\ntimeout = '10s'";

#[derive(Clone, Copy, Debug)]
enum Part {
    Source,
    State,
    Cache,
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    KillDaemon(usize),
    FreezeDaemon(usize),
    Crash(Part),
    Freeze(Part),
    Cut(Part),
    HalfOpen(Part),
    FullCache,
    UnwritableState,
}

fn every_fault() -> Vec<Fault> {
    let of_parts = [Fault::Crash, Fault::Freeze, Fault::Cut, Fault::HalfOpen]
        .map(|fault| [Part::Source, Part::State, Part::Cache].map(fault));
    let of_daemons = [Fault::KillDaemon, Fault::FreezeDaemon].map(|fault| [0, 1].map(fault));
    [
        of_parts.as_flattened(),
        of_daemons.as_flattened(),
        &[Fault::FullCache, Fault::UnwritableState],
    ]
    .concat()
}

/// What the application, the reader and the faults share.
struct World {
    source: Database,
    state: Database,
    ways: [Forward; 3],
    projects: [Project; 2],
    apis: [Api; 2],
    client: redis::Client,
    number: AtomicU64,
    /// For each id, the number that its row had before the last purge that was answered.
    purged_at: Vec<AtomicU64>,
}

impl World {
    /// `None` if the daemon does not say yes in time.
    fn post(&self, daemon: usize, path: &str, body: Value) -> Option<Value> {
        let request = self.apis[daemon].request(Method::POST, path).json(&body);
        request
            .timeout(Duration::from_secs(2))
            .send()
            .ok()
            .filter(|answer| answer.status() == 200)?
            .json()
            .ok()
    }

    /// Changes a row and purges its key, as an application does. Returns whether that was answered.
    fn change_and_purge(&self, random: &mut fastrand::Rng, daemon: usize) -> bool {
        let (id, n) = (random.usize(1..=IDS), self.number.fetch_add(1, SeqCst));
        let update = format!("update stock set n = greatest(n, {n}) where id = {id}");
        let is_changed =
            self.source.client().args(["-c", &update]).output().unwrap().status.success();
        let key = format!("purged:{id}");
        let purge = match random.u8(..6) {
            0 => json!({"prefix": key}),
            1 => json!({"keys": [key], "mode": "refresh"}),
            _ => json!({"keys": [key]}),
        };
        let is_answered = is_changed && self.post(daemon, "/v1/purge", purge).is_some();
        self.purged_at[id - 1].fetch_max(if is_answered { n } else { 0 }, SeqCst);
        is_answered
    }

    fn work(&self, random: &mut fastrand::Rng) {
        let daemon = random.usize(..2);
        self.change_and_purge(random, daemon);
        let job = random.choice(["purged", "followed", "ranks", "ids"]).unwrap();
        self.post(daemon, &format!("/v1/jobs/{job}/run"), json!({}));
        let members = json!({"items": Vec::from_iter((1..=IDS).map(|id| id.to_string()))});
        if let Some(answer) = self.post(daemon, "/v1/jobs/ids/bloom/check", members) {
            assert_eq!(answer["present"], json!(vec![true; IDS]), "a member is denied");
        }
    }

    /// Checks the cache once. `highest` has what each key has shown.
    fn read(&self, highest: &mut [u64]) -> redis::RedisResult<()> {
        let keys = ["purged", "followed"]
            .map(|job| Vec::from_iter((1..=IDS).map(|id| format!("{job}:{id}"))))
            .concat();
        highest
            .iter_mut()
            .zip(&self.purged_at)
            .for_each(|(highest, n)| *highest = n.load(SeqCst).max(*highest));
        let mut connection = self.client.get_connection()?;
        let values: Vec<Option<u64>> = connection.mget(&keys)?;
        for ((key, highest), value) in keys.iter().zip(highest).zip(values) {
            let value = value.unwrap_or(*highest);
            assert!(value >= *highest, "{key} went back from {highest} to {value}");
            *highest = value;
        }
        assert!([0, IDS].contains(&connection.zcard("ranks")?), "a collection is not whole");
        Ok(())
    }

    fn inflict(
        &self,
        fault: Fault,
        lasting: Duration,
        redis: &mut Redis,
        daemons: &mut [Running; 2],
    ) {
        let database = |part| if matches!(part, Part::Source) { &self.source } else { &self.state };
        let for_a_while = |set: &dyn Fn(&str), on, off| {
            set(on);
            sleep(lasting);
            set(off);
        };
        match fault {
            Fault::KillDaemon(at) => {
                daemons[at].signal("KILL");
                wait_for("the daemon to die", || daemons[at].has_ended());
                daemons[at] = self.projects[at].daemon();
            }
            Fault::FreezeDaemon(at) => {
                for_a_while(&|name| daemons[at].signal(name), "STOP", "CONT")
            }
            Fault::Crash(Part::Cache) => redis.restart(),
            Fault::Crash(part) => database(part).crash(),
            Fault::Freeze(Part::Cache) => {
                for_a_while(&|name| signal(redis.nodes[0].server.pid, name), "STOP", "CONT")
            }
            Fault::Freeze(part) => {
                for_a_while(&|name| database(part).signal_all(name), "STOP", "CONT")
            }
            Fault::Cut(part) => self.ways[part as usize].cut(),
            Fault::HalfOpen(part) => self.ways[part as usize].mute(),
            Fault::FullCache => {
                for_a_while(&|bytes| redis.run(&["CONFIG", "SET", "maxmemory", bytes]), "1", "0")
            }
            Fault::UnwritableState => {
                let set = |value: &str| {
                    let script = format!(
                        "alter system set default_transaction_read_only = {value};\nselect pg_reload_conf()"
                    );
                    self.state.sql(&script);
                };
                for_a_while(&set, "on", "off");
            }
        }
    }
}

fn weather(faults: &[Fault], mut random: fastrand::Rng) {
    let (source, state, mut redis) = (
        Database::private(Kind::Postgres, &[]),
        Database::private(Kind::Postgres, &[]),
        Redis::start(),
    );
    source.sql(&format!("create table stock (id int primary key, n bigint); insert into stock select generate_series(1, {IDS}), 1"));
    source.publish("stock");
    let ways = [source.url(), state.url(), redis.url()].map(|url| Forward::to(&url));
    ways.iter().for_each(Forward::open);
    let projects = [(); 2].map(|()| {
        let project = Project::empty();
        project.connect(&format!("url = '{}'", ways[0].url), &format!("url = '{}'", ways[2].url));
        project.set(&format!("state = '{}'", ways[1].url));
        project.jobs(JOBS);
        project
    });
    let mut daemons = projects.each_ref().map(Project::daemon);
    let (apis, client) =
        (projects.each_ref().map(Api::of), redis::Client::open(redis.url()).unwrap());
    let purged_at = Vec::from_iter((0..IDS).map(|_| AtomicU64::new(0)));
    let world = &World {
        source,
        state,
        ways,
        projects,
        apis,
        client,
        number: AtomicU64::new(2),
        purged_at,
    };
    let is_complete =
        || world.projects[0].is_in_step() && world.client.clone().exists("ids") == Ok(true);
    wait_for("the first runs", is_complete);

    let (is_over, mut application) = (&AtomicBool::new(false), random.fork());
    std::thread::scope(|scope| {
        let _over = SetOnDrop(is_over);
        let repeat = |mut step: Box<dyn FnMut() + Send + '_>| {
            while !is_over.load(SeqCst) {
                step();
                sleep(Duration::from_millis(100));
            }
        };
        let mut highest = [0; 2 * IDS];
        scope.spawn(move || repeat(Box::new(|| drop(world.read(&mut highest)))));
        scope.spawn(move || repeat(Box::new(|| world.work(&mut application))));
        for &fault in faults {
            sleep(Duration::from_millis(random.u64(..500)));
            // One in eight outlasts a lease.
            let lasting = if random.u8(..8) == 0 { 11_000 } else { random.u64(100..2000) };
            world.inflict(fault, Duration::from_millis(lasting), &mut redis, &mut daemons);
            for daemon in [0, 1] {
                wait_for(&format!("a purge after {fault:?}"), || {
                    world.change_and_purge(&mut random, daemon)
                });
            }
        }
    });

    // A row may have changed with no purge, so two jobs are asked to run. The others mend unasked.
    for job in ["purged", "ranks"] {
        wait_for("a last run", || {
            world.projects[0].run(&["trigger", job, "--wait"]).code == Some(0)
        });
    }
    wait_for("the cache and the source to agree", is_complete);
    world.read(&mut [0; 2 * IDS]).unwrap();
    assert!(
        stream(&redis)
            .windows(2)
            .all(|pair| pair[0]["version"].as_i64() <= pair[1]["previous"].as_i64())
    );
    for daemon in daemons {
        daemon.stop().hides("panicked");
    }
}

/// Each fault once, or as many as `PREHEAT_TEST_FAULTS` says.
#[test]
fn the_promises_hold_through_faults() {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<usize>().unwrap());
    let mut random = fastrand::Rng::with_seed(number("PROPTEST_RNG_SEED").unwrap_or(1) as u64);
    let count = number("PREHEAT_TEST_FAULTS").unwrap_or(every_fault().len());
    let mut faults = Vec::from_iter(every_fault().into_iter().cycle().take(count));
    random.shuffle(&mut faults);
    std::thread::scope(|scope| {
        for share in faults.chunks(count.div_ceil(RIGS).max(9)) {
            let random = random.fork();
            scope.spawn(move || weather(share, random));
        }
    });
    println!("{count} faults survived");
}
