//! Random changes beside full runs, while the daemon, the cache and the database crash.
//!
//! Every change gives its row a higher number than any before, so a key must never show a lower one.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::race::SetOnDrop;
use crate::support::database::{Database, Kind};
use crate::support::project::Project;
use crate::support::redis::Redis;
use crate::support::wait_for;

const IDS: u32 = 300;

#[derive(Clone, Copy, PartialEq, Eq)]
enum By {
    Log,
    Cursor,
}

#[derive(Clone, Copy, Debug)]
enum Blow {
    Run,
    Warm,
    KillDaemon,
    RestartRedis,
    CrashDatabase,
}

/// Some transactions. The rows stay about as many, so that no removal is held.
fn changes(random: &mut fastrand::Rng, number: &AtomicU64) -> String {
    let change = |_| {
        let (id, other, group, n) = (
            random.u32(1..=IDS),
            random.u32(1..=IDS),
            random.u32(..8),
            number.fetch_add(1, Relaxed),
        );
        match random.u8(..10) {
            0 => format!("delete from stock where id = {id};"),
            1 | 2 => format!(
                "begin; delete from stock where id = {id}; insert into stock values ({id}, {group}, {n}); commit;"
            ),
            3 if id != other => format!(
                "begin; delete from stock where id = {other}; update stock set id = {other}, n = {n} where id = {id}; commit;"
            ),
            4 => format!("update stock set shelf = {group}, n = {n} where id = {id};"),
            5 => format!("begin; update stock set n = 0 where id = {id}; rollback;"),
            6 => format!("update stock set n = {n} where id between {id} and {id} + 20;"),
            _ => format!("update stock set n = {n} where id = {id} % 5 + 1;"),
        }
    };
    (0..30).map(change).collect()
}

fn churn(kind: Kind, by: By) {
    let seed = std::env::var("PROPTEST_RNG_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(seed + kind as u64 + 10 * by as u64);
    let (database, mut redis) =
        (Database::private(kind, &[]).and_items(IDS as usize), Redis::start());
    database.sql("create table stock (id int primary key, shelf int, n bigint); insert into stock select id, id % 8, 1 from items");
    database.publish("stock");
    if kind == Kind::Postgres {
        database.sql("alter table stock replica identity full");
    }
    let job = "query = 'select * from stock'\nttl = 'never'\nhold = '0s'\n";
    let project = Project::new(&database, &redis, &match by {
        By::Log => format!(
            "[jobs.stock]\n{job}key = 'n:{{id}}'\nvalue = '{{n}}'\nfollow = ['stock']
             [jobs.shelves]\n{job}key = 'shelf:{{shelf}}'\ntype = 'zset'\nvalue = '{{id}}'\nscore = 'n'\nfollow = ['stock']"
        ),
        By::Cursor => format!("[jobs.stock]\n{job}key = 'n:{{id}}'\nvalue = '{{n}}'\ncursor = 'n'\npoll = '100ms'\noverlap = '1s'"),
    });
    let mut daemon = project.daemon();
    daemon.report("stock", |report| report["status"] == "ok");

    let (number, is_over, client) =
        (AtomicU64::new(2), AtomicBool::new(false), redis::Client::open(redis.url()).unwrap());
    let keys = Vec::from_iter((1..=IDS).map(|id| format!("n:{id}")));
    let mut writer_random = random.fork();
    let mut write = || {
        let script = changes(&mut writer_random, &number);
        match kind {
            Kind::Sqlite => drop(database.sql(&script)),
            // It fails while the server is down.
            _ => drop(
                database
                    .client()
                    .args([if kind == Kind::Postgres { "-c" } else { "-e" }, &script])
                    .output(),
            ),
        }
        std::thread::sleep(Duration::from_millis(30));
    };
    let rises = std::thread::scope(|scope| {
        let _over = SetOnDrop(&is_over);
        let reader = scope.spawn(|| {
            let (mut highest, mut rises) = (vec![0; keys.len()], 0);
            while !is_over.load(Relaxed) {
                let Ok(mut connection) = client.get_connection() else { continue };
                while let (Ok(values), false) = (
                    redis::cmd("MGET").arg(&keys).query::<Vec<Option<u64>>>(&mut connection),
                    is_over.load(Relaxed),
                ) {
                    for ((key, highest), value) in keys.iter().zip(&mut highest).zip(values) {
                        let value = value.unwrap_or(*highest);
                        assert!(value >= *highest, "{key} went back from {highest} to {value}");
                        rises += usize::from(std::mem::replace(highest, value) < value);
                    }
                    std::thread::sleep(Duration::from_millis(2));
                }
            }
            rises
        });
        let mut blows = [
            Blow::Run,
            Blow::Run,
            Blow::Warm,
            Blow::KillDaemon,
            Blow::RestartRedis,
            Blow::CrashDatabase,
            Blow::Run,
            Blow::RestartRedis,
        ];
        random.shuffle(&mut blows);
        for blow in blows {
            let is_dealt = AtomicBool::new(false);
            std::thread::scope(|scope| {
                let _dealt = SetOnDrop(&is_dealt);
                scope.spawn(|| {
                    while !is_dealt.load(Relaxed) {
                        write()
                    }
                });
                std::thread::sleep(Duration::from_millis(random.u64(200..1200)));
                match blow {
                    Blow::Run => drop(project.run(&["trigger", "*", "--wait"])),
                    Blow::Warm => drop(project.run(&["warm"])),
                    Blow::KillDaemon => {
                        daemon.signal("KILL");
                        wait_for("the daemon to die", || daemon.has_ended());
                        daemon = project.daemon();
                    }
                    Blow::RestartRedis => redis.restart(),
                    Blow::CrashDatabase => database.crash(),
                }
                std::thread::sleep(Duration::from_millis(random.u64(200..1200)));
            });
            // Checked after each blow, or the next one's full run would hide what it lost.
            wait_for(&format!("the cache to be right after {blow:?}"), || match by {
                By::Log => project.is_in_step(),
                By::Cursor => {
                    let plan = project.run(&["plan", "--json"]).reports().remove(0);
                    plan["status"] != "failed" && plan["created"] == 0 && plan["updated"] == 0
                }
            });
        }
        is_over.store(true, Relaxed);
        reader.join().unwrap()
    });
    assert!(rises > 1000, "the reader saw only {rises} changes");
    if by == By::Cursor {
        project.run(&["trigger", "stock", "--wait", "--force"]).expect(0);
    }
    assert!(project.is_in_step());
}

#[test]
fn followed_postgresql_is_never_lost_or_taken_back() {
    churn(Kind::Postgres, By::Log);
}

#[test]
fn followed_mysql_is_never_lost_or_taken_back() {
    churn(Kind::Mysql, By::Log);
}

#[test]
fn polled_postgresql_is_never_lost_or_taken_back() {
    churn(Kind::Postgres, By::Cursor);
}

#[test]
fn polled_mysql_is_never_lost_or_taken_back() {
    churn(Kind::Mysql, By::Cursor);
}

#[test]
fn polled_sqlite_is_never_lost_or_taken_back() {
    churn(Kind::Sqlite, By::Cursor);
}
