//! How soon a changed row is in the cache, and how many can be.

use std::collections::HashMap;
use std::process::Command;
use std::time::{Duration, Instant};

use sqlx::{AnyConnection, AssertSqlSafe, Connection};

use crate::support::database::{Database, Kind};
use crate::support::process::output;
use crate::support::redis::{Redis, Setup, programs, version};
use crate::support::scene::Scene;
use crate::support::{shared, wait_for};
use crate::{medians, timed, url};

const RATE: u32 = 2000;
const SECONDS: u32 = 10;
/// Longer than a job rests between two full runs for changes.
const REST: Duration = Duration::from_secs(8);

pub fn run(database: Database, rows: u64) {
    let redis = Setup { program: programs().pop().unwrap(), ..Setup::node() }.start();
    println!("\n{}, {rows} rows\n\n| What | |\n|---|---|", version(&redis.setup.program));
    let [pipe] = medians(|| {
        redis.run(&["FLUSHALL"]);
        let mut pipe = Command::new(shared("bench/pipe").unwrap());
        [timed(|| output(pipe.args([url(&database), redis.nodes[0].port.to_string()]))).0]
    });
    database.publish("products");
    let Scene { daemon, database, redis, .. } = follow(database, redis, rows);
    daemon.stop();
    database.sql("select pg_drop_replication_slot(slot_name) from pg_replication_slots");
    let Scene { daemon, redis, .. } = poll(database, redis, rows, pipe);
    daemon.stop();

    let database = Database::private(Kind::Mysql, &["--innodb-buffer-pool-size=1G"]);
    if database.sql("select version()").contains("MariaDB") {
        database.sql(&format!(
            "create table products (primary key (id)) as select cast(seq as signed) as id, concat('Product ', md5(seq)) as name,
                 0 as stock, repeat(md5(seq * 7), 5) as description from seq_1_to_{rows}"
        ));
        follow(database, redis, rows);
    }
}

fn start(database: Database, redis: Redis, settings: &str) -> Scene {
    redis.run(&["FLUSHALL"]);
    let project = crate::project(&database, &redis, "never");
    project
        .jobs(&(std::fs::read_to_string(project.path("jobs/all.toml")).unwrap() + "\n" + settings));
    Scene::of(database, redis, project)
}

fn follow(database: Database, redis: Redis, rows: u64) -> Scene {
    let scene = start(database, redis, "follow = ['products']");
    let name = if scene.database.kind == Kind::Postgres { "PostgreSQL" } else { "MariaDB" };
    let [p50, p99, most, rate] = medians(|| latencies(&scene, rows));
    println!(
        "| {name}, commit to cache at {rate:.0} changes a second: p50, p99, most | {p50:.1} ms, {p99:.1} ms, {most:.0} ms |"
    );
    let burst = rows / 5;
    let update = |from: u64, to: u64| {
        format!(
            "update products set stock = stock + 1 where id % 5 = 0 and id > {from} and id <= {to};"
        )
    };
    let many = String::from_iter((0..200).map(|n| update(n * rows / 200, (n + 1) * rows / 200)));
    for (shape, sql) in [("one transaction", update(0, rows)), ("200 transactions", many)] {
        let [seconds, bare] = medians(|| {
            scene.daemon.signal("STOP");
            let bare = decode(&scene.database, &sql);
            [drain(&scene, burst), bare]
        });
        let bare = if bare > 0.0 {
            format!("; the server alone decodes {:.0}", burst as f64 / bare)
        } else {
            String::new()
        };
        println!(
            "| {name}, {burst} rows in {shape}: rows a second | {:.0}{bare} |",
            burst as f64 / seconds
        );
    }
    assert_eq!(scene.triggers("products"), ["startup"], "all went by narrowed reads");
    let status =
        std::fs::read_to_string(format!("/proc/{}/status", scene.daemon.id())).unwrap_or_default();
    let peak = status.lines().find_map(|line| {
        line.strip_prefix("VmHWM:")?.trim_end_matches("kB").trim().parse::<f64>().ok()
    });
    println!("| {name}, the daemon's peak memory | {:.0} MB |", peak.unwrap_or(f64::NAN) / 1024.0);
    // One transaction too large to be told key by key.
    std::thread::sleep(REST);
    scene.daemon.signal("STOP");
    scene.database.sql("update products set stock = stock + 1");
    println!(
        "| {name}, all {rows} rows in one transaction: rows a second | {:.0} |",
        rows as f64 / drain(&scene, rows)
    );
    scene
}

/// One connection updates a row at a time, and another hears from Redis of each key that is set.
/// It counts from before the update is sent.
fn latencies(scene: &Scene, rows: u64) -> [f64; 4] {
    let count = u64::from(RATE * SECONDS).min(rows);
    scene.redis.run(&["CONFIG", "SET", "notify-keyspace-events", "E$"]);
    let mut connection = scene.redis.nodes[0].connect();
    let mut listener = connection.as_pubsub();
    listener.subscribe("__keyevent@0__:set").unwrap();
    listener.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let (mut written, mut sent) = (HashMap::new(), Vec::new());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while (written.len() as u64) < count {
                let key: String = listener.get_message().unwrap().get_payload().unwrap();
                written.extend(
                    key.strip_prefix("product:")
                        .map(|id| (id.parse::<u64>().unwrap(), Instant::now())),
                );
            }
        });
        sqlx::any::install_default_drivers();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let mut writer = runtime.block_on(AnyConnection::connect(&url(&scene.database))).unwrap();
        let began = Instant::now();
        for n in 0..count {
            std::thread::sleep(
                (began + Duration::from_secs(n) / RATE).saturating_duration_since(Instant::now()),
            );
            // A prime, so that the ids are all different and all over the table.
            let id = n * 7919 % rows + 1;
            sent.push((id, Instant::now()));
            let update =
                AssertSqlSafe(format!("update products set stock = stock + 1 where id = {id}"));
            runtime.block_on(sqlx::raw_sql(update).execute(&mut writer)).unwrap();
        }
    });
    scene.redis.run(&["CONFIG", "SET", "notify-keyspace-events", ""]);
    let mut all =
        Vec::from_iter(sent.iter().map(|(id, at)| (written[id] - *at).as_secs_f64() * 1e3));
    all.sort_by(f64::total_cmp);
    let rate = count as f64 / (sent[sent.len() - 1].1 - sent[0].1).as_secs_f64();
    [all[all.len() / 2], all[all.len() * 99 / 100], all[all.len() - 1], rate]
}

/// Runs `sql`. On PostgreSQL, returns the seconds that decoding it takes with no client.
fn decode(database: &Database, sql: &str) -> f64 {
    if database.kind != Kind::Postgres {
        database.sql(sql);
        return 0.0;
    }
    database.sql(&format!("select pg_create_logical_replication_slot('bare', 'pgoutput'); {sql}"));
    let peek = "select count(*) from pg_logical_slot_peek_binary_changes('bare', null, null, 'proto_version', '1', 'publication_names', 'preheat')";
    let (seconds, _) = timed(|| database.sql(peek));
    database.sql("select pg_drop_replication_slot('bare')");
    seconds
}

/// Lets the frozen daemon go on, and returns the seconds until it has written `keys` keys.
fn drain(scene: &Scene, keys: u64) -> f64 {
    let mut connection = scene.redis.nodes[0].connect();
    let mut writes = || {
        let info: redis::InfoDict =
            redis::cmd("INFO").arg("persistence").query(&mut connection).unwrap();
        info.get::<u64>("rdb_changes_since_last_save").unwrap()
    };
    let before = writes();
    scene.daemon.signal("CONT");
    let (seconds, ()) = timed(|| wait_for("the keys", || writes() >= before + keys));
    scene.wait_until_calm();
    assert!(scene.project.is_in_step());
    seconds
}

fn poll(database: Database, redis: Redis, rows: u64, pipe: f64) -> Scene {
    database.sql(
        "vacuum full products; create index on products (updated_at); vacuum analyze products",
    );
    let scene = start(database, redis, "cursor = 'updated_at'\npoll = '500ms'\nprune = false");
    let [seconds] = medians(|| {
        // The rows of the last round are out of the window by then.
        std::thread::sleep(Duration::from_secs(13));
        scene.database.sql("update products set updated_at = now() where id <= 200");
        std::thread::sleep(Duration::from_secs(13));
        scene.daemon.signal("STOP");
        scene
            .database
            .sql("update products set updated_at = now() where id % 100 = 0; select pg_sleep(0.5)");
        [drain(&scene, rows / 100)]
    });
    assert_eq!(scene.triggers("products"), ["startup"], "all went by narrowed reads");
    println!("| A poll that finds 1% changed, until its keys are written | {seconds:.3} s |");
    println!("| The pipe, and that against the poll | {pipe:.2} s, {:.1}× |", pipe / seconds);
    scene
}
