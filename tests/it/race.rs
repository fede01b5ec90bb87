//! Promises 3 and 4: a purge wins every race, and is never lost.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use serde_json::json;

use crate::promises::Gate;
use crate::purges::serve;
use crate::support::database::{Database, Kind};
use crate::support::process::signal;
use crate::support::project::{Project, Running};
use crate::support::redis::{Redis, Setup};
use crate::support::wait_for;
use crate::{item, items};

const PURGES: u64 = 10_000;
const CLIENTS: u64 = 8;
const ROWS: u64 = 2000;
/// Every so many rows, one keeps changing.
const HOT: u64 = 10;

/// Ends the threads of a scope, even if the one that owns it fails.
pub struct SetOnDrop<'a>(pub &'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

#[test]
fn a_purge_wins_on_one_node() {
    race(&Setup::node().start(), 1);
}

#[test]
fn a_purge_wins_on_a_cluster() {
    race(&Setup::cluster().start(), 2);
}

/// Each row holds a number that only rises. Once a purge of it is answered, the cache must never
/// show a lower one.
fn race(redis: &Redis, seed: u64) {
    let database = Database::with_items(Kind::Sqlite, ROWS as usize);
    database.sql("update items set name = 0");
    let job = "[jobs.items]\nquery = 'select * from items'\nkey = 'item:{id}:'\nvalue = '{name}'\ntags = 'id:{id}'\nttl = '1h'\nevery = '100ms'";
    let project = Project::new(&database, redis, job);
    let (daemon, api) = serve(&project);
    let floors: Vec<_> = (0..=ROWS).map(|_| AtomicU64::new(0)).collect();
    let (answered, looks, done) = (AtomicU64::new(0), AtomicU64::new(0), AtomicBool::new(false));

    let read = |node: usize| {
        let _done = SetOnDrop(&done);
        let (mut connection, mut gets) = (redis.nodes[node].connect(), redis::pipe());
        let is_here =
            |id: &u64| redis.nodes[node].try_call::<()>(&["GET", &format!("item:{id}:")]).is_ok();
        let ids: Vec<_> = (1..=ROWS / HOT).map(|n| n * HOT).filter(is_here).collect();
        ids.iter().for_each(|id| _ = gets.cmd("GET").arg(format!("item:{id}:")));
        while !done.load(SeqCst) {
            let before: Vec<_> = ids.iter().map(|&id| floors[id as usize].load(SeqCst)).collect();
            let values: Vec<Option<u64>> = gets.query(&mut connection).unwrap();
            for ((id, floor), value) in ids.iter().zip(before).zip(values) {
                assert!(
                    value.is_none_or(|value| value >= floor),
                    "item {id} is {value:?} after a purge at {floor}"
                );
            }
            looks.fetch_add(1, SeqCst);
            std::thread::sleep(Duration::from_millis(5));
        }
    };
    let change_and_purge = |client: u64| {
        let _done = SetOnDrop(&done);
        let (mut random, rows) =
            (fastrand::Rng::with_seed(seed * 100 + client), database.connect_sqlite());
        for number in (1..).take_while(|_| !done.load(SeqCst)) {
            let id = (random.u64(0..ROWS / HOT / CLIENTS) * CLIENTS + client + 1) * HOT;
            rows.execute("update items set name = ?1 where id = ?2", [number as i64, id as i64])
                .unwrap();
            api.purge(match random.u8(0..100) {
                0 => json!({"prefix": format!("item:{id}:")}),
                1 => json!({"tags": [format!("id:{id}")]}),
                2..6 => json!({"keys": [format!("item:{id}:")], "mode": "refresh"}),
                _ => json!({"keys": [format!("item:{id}:")]}),
            });
            floors[id as usize].store(number, SeqCst);
            answered.fetch_add(1, SeqCst);
        }
    };

    std::thread::scope(|scope| {
        let _done = SetOnDrop(&done);
        (0..redis.nodes.len()).for_each(|node| _ = scope.spawn(move || read(node)));
        (0..CLIENTS).for_each(|client| _ = scope.spawn(move || change_and_purge(client)));
        let warm_until = |purges| {
            while answered.load(SeqCst) < purges && !done.load(SeqCst) {
                project.warm();
            }
        };
        warm_until(PURGES / 2);
        let frozen = freeze_a_run(&project);
        let runs = daemon.so_far().reports().len();
        wait_for("the daemon to take the job over", || daemon.so_far().reports().len() > runs + 1);
        frozen.signal("CONT");
        assert_eq!(frozen.wait().expect(1).reports()[0]["status"], "interrupted");
        warm_until(PURGES);
    });

    assert!(answered.load(SeqCst) >= PURGES && looks.load(SeqCst) > 100);
    let is_current = |id: u64| {
        redis.get(&format!("item:{id}:")) == Some(floors[id as usize].load(SeqCst).to_string())
    };
    wait_for("the cache to agree with the source", || {
        (1..=ROWS / HOT).all(|n| is_current(n * HOT))
    });
    for report in daemon.stop().reports() {
        assert_eq!(report["status"], "ok", "{report}");
    }
}

/// Stops a `warm` while it has the lease and is not in a transaction, which would lock SQLite.
fn freeze_a_run(project: &Project) -> Running {
    let state = rusqlite::Connection::open(project.path("state/preheat.db")).unwrap();
    state.busy_timeout(Duration::from_millis(500)).unwrap();
    let is_running = || {
        let last: String = state
            .query_row("select report from preheat_runs order by epoch desc", [], |row| row.get(0))
            .unwrap();
        last.contains("running") && last.contains("manual")
    };
    loop {
        let mut warm = project.start(&["warm", "--json"]);
        wait_for("the run to begin", || is_running() || warm.has_ended());
        if !warm.has_ended() {
            warm.signal("STOP");
            if state.execute_batch("begin immediate; rollback").is_ok() && is_running() {
                return warm;
            }
            warm.signal("CONT");
        }
        warm.wait();
    }
}

#[test]
fn a_process_that_froze_before_raising_its_fence_leaves_the_next_one_standing() {
    let (database, redis) = (Database::with_items(Kind::Postgres, 10), Redis::start());
    let gate = Gate::close(&database);
    let project = Project::new(&database, &redis, &items().replace("from items", "from gated"));
    signal(redis.nodes[0].server.pid, "STOP");
    let frozen = project.start(&["warm", "--json"]);
    let state = || rusqlite::Connection::open(project.path("state/preheat.db"));
    let has_begun = || state()?.query_row("select 1 from preheat_runs", [], |_| Ok(()));
    wait_for("the lease", || project.path("state/preheat.db").exists() && has_begun().is_ok());
    while {
        frozen.signal("STOP");
        state().unwrap().execute("update preheat_jobs set lease_until = 1", []).is_err()
    } {
        frozen.signal("CONT");
    }
    signal(redis.nodes[0].server.pid, "CONT");

    let next = project.start(&["warm"]);
    gate.wait_until_reached();
    frozen.signal("CONT");
    assert_eq!(frozen.wait().expect(1).reports()[0]["status"], "interrupted");
    gate.open();
    next.wait().expect(0);

    // A new state database counts its leases from the start.
    std::fs::remove_dir_all(project.path("state")).unwrap();
    project.jobs(&items());
    assert_eq!(project.warm()["unchanged"], 10);
}

#[test]
fn an_answered_purge_is_never_lost_in_an_outage_or_a_crash() {
    let (database, mut redis) = (Database::with_items(Kind::Sqlite, 20), Redis::start());
    let project = Project::new(&database, &redis, &items());
    let (daemon, api) = serve(&project);
    let snapshot = redis.snapshot();
    redis.nodes[0].server.stop();
    database.sql("delete from items where id in (1, 11, 2)");
    for selector in [json!({"keys": ["item:2"], "mode": "refresh"}), json!({"prefix": "item:1"})] {
        assert_eq!(api.purge_to(202, selector)["pending"], json!(["main"]));
    }
    project.run(&["purge", "--key", "item:3"]).expect(1).says("pending");
    let scrape = api.bare(reqwest::Method::GET, "/metrics").send().unwrap().text().unwrap();
    assert!(scrape.contains("preheat_pending_purges{cache=\"main\"} 3"), "{scrape}");
    wait_for("the daemon to be unready", || {
        api.bare(reqwest::Method::GET, "/readyz").send().unwrap().status() == 503
    });
    daemon.signal("KILL");
    daemon.wait();

    redis.restart_from(&snapshot);
    assert_eq!(redis.get("item:1"), item(1));
    let _daemon = project.daemon();
    let is_applied = || {
        api.get("/v1/purges").as_array().unwrap().iter().all(|purge| purge["pending"] == json!([]))
    };
    wait_for("the purges to be applied", is_applied);
    assert_eq!(["item:1", "item:11", "item:2"].map(|key| redis.get(key)), [None, None, None]);
    wait_for("the other keys to be back", || redis.keys().len() == 17);
    assert_eq!(
        api.events("?after=0").filter(|event| event["reason"] == "purge").take(3).count(),
        3
    );
}

#[test]
fn an_answered_purge_is_applied_again_after_a_restart_from_older_data() {
    let (database, mut redis) = (Database::with_items(Kind::Sqlite, 20), Redis::start());
    let project = Project::new(&database, &redis, &format!("{}tags = 'name:{{name}}'", items()));
    let (_daemon, api) = serve(&project);
    api.purge(json!({"keys": ["early"]}));
    wait_for("the mark", || redis.get("preheat:applied").is_some());
    redis.run(&["MSET", "early", "written after its purge", "app:1", "x"]);
    let snapshot = redis.snapshot();

    database.sql("update items set name = 'new' where id in (1, 2)");
    for selector in
        [json!({"keys": ["item:1"]}), json!({"tags": ["name:item 2"]}), json!({"prefix": "app:"})]
    {
        api.purge(selector);
    }
    redis.restart_from(&snapshot);
    let is_new = |key| redis.get(key).is_some_and(|value| value.contains("new"));
    wait_for("the purges to be made again", || {
        is_new("item:1") && is_new("item:2") && redis.get("app:1").is_none()
    });
    assert!(redis.get("early").is_some(), "a purge that the data already had is not repeated");
    assert_eq!(api.get("/v1/purges")[0]["role"], "recovery");
}

#[test]
fn a_purge_wins_against_a_run_that_was_frozen_with_the_old_rows_at_hand() {
    for setup in [Setup::node(), Setup::cluster()] {
        let (database, redis) = (Database::with_items(Kind::Postgres, 5), setup.start());
        let project = Project::new(&database, &redis, &items().replace("from items", "from gated"));
        project.set(&format!("state = '{}'", Database::new(Kind::Postgres).url()));
        let gate = crate::promises::Gate::close(&database);
        let warm = project.start(&["warm", "--json"]);
        gate.wait_until_reached();
        // It wakes with the old rows at hand, before it has read the log again.
        warm.signal("STOP");
        database.sql("update items set name = 'new'");
        gate.open();
        project.run(&["purge", "--direct", "--key", "item:1"]).expect(0);
        warm.signal("CONT");
        assert_eq!(warm.wait().expect(0).reports()[0]["purged"], 1);
        assert_eq!(
            (redis.get("item:1").unwrap().contains("new"), redis.get("item:2")),
            (true, item(2))
        );
    }
}

#[test]
fn an_answered_purge_is_never_lost_behind_a_refresh_whose_run_is_slow() {
    let (database, mut redis) = (Database::with_items(Kind::Postgres, 5), Redis::start());
    crate::promises::Gate::close(&database).open();
    let project = Project::new(&database, &redis, &items().replace("from items", "from gated"));
    let (_daemon, api) = serve(&project);
    redis.run(&["SET", "app:1", "stale"]);
    let snapshot = redis.snapshot();
    let gate = crate::promises::Gate::close(&database);
    api.post("/v1/jobs/items/run", 202);
    gate.wait_until_reached();
    redis.nodes[0].server.stop();
    api.purge_to(202, json!({"job": "items", "mode": "refresh"}));
    api.purge_to(202, json!({"keys": ["app:1"]}));
    wait_for("status to show it", || {
        project.run(&["status", "--check"]).text().contains("purges are pending")
    });

    redis.restart_from(&snapshot);
    wait_for("both purges, while the run still waits", || redis.keys().is_empty());
    gate.open();
    wait_for("the job's keys to be back", || redis.keys().len() == 5);
}

#[test]
fn a_frozen_cache_leaves_a_purge_pending() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 5), Redis::start());
    let project = Project::new(&database, &redis, &items());
    let (_daemon, api) = serve(&project);
    redis.run(&["SET", "app:1", "stale"]);
    crate::support::process::signal(redis.nodes[0].server.pid, "STOP");
    assert_eq!(
        api.purge_to(202, json!({"keys": ["app:1"]}))["error"],
        "cache `main`: no answer within 3s"
    );
    crate::support::process::signal(redis.nodes[0].server.pid, "CONT");
    wait_for("the purge", || {
        api.get("/v1/purges")[0]["pending"] == json!([]) && redis.get("app:1").is_none()
    });
}
