//! Bloom filters (promise 6).

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use preheat::model::{Bits, Filter, Format, Shape};
use reqwest::Method;
use serde_json::{Value, json};

use crate::promises::Gate;
use crate::purges::serve;
use crate::support::api::{Api, expect};
use crate::support::database::{Database, Kind};
use crate::support::project::Project;
use crate::support::redis::{Redis, Setup, programs};
use crate::support::{shared, wait_for};

const KEY: &str = "ids";

pub fn bloom(more: &str) -> String {
    let grace = if more.contains("grace") { "" } else { "grace = '0s'" };
    format!(
        "[jobs.ids]\ntype = 'bloom'\nquery = 'select id from items'\nkey = '{KEY}'\n{grace}\n{more}\n"
    )
}

/// The scripts as an application has them.
struct Scripts<'a> {
    redis: &'a Redis,
    lua: [String; 2],
}

impl<'a> Scripts<'a> {
    fn new(redis: &'a Redis) -> Self {
        let print = |name| Project::empty().run(&["bloom", "script", name]).expect(0).stdout;
        Self { redis, lua: ["check", "add"].map(print) }
    }

    fn call<T: redis::FromRedisValue>(
        &self,
        script: usize,
        items: impl IntoIterator<Item = u64>,
    ) -> T {
        let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
        let words = ["EVAL", &self.lua[script], "1", KEY]
            .into_iter()
            .chain(items.iter().map(String::as_str));
        self.redis.call(&Vec::from_iter(words))
    }

    /// How many of `items` it calls present.
    fn present(&self, items: impl IntoIterator<Item = u64>) -> usize {
        self.call::<Vec<usize>>(0, items).iter().sum()
    }

    fn add(&self, item: u64) {
        self.call::<()>(1, [item]);
    }
}

fn post(api: &Api, route: &str, status: u16, items: Value) -> Value {
    let request = api.request(Method::POST, &format!("/v1/jobs/ids/bloom/{route}"));
    expect(status, request.json(&json!({ "items": items })).send().unwrap())
}

/// With the Bloom module that `PREHEAT_TEST_BLOOM` names, on the last of the servers that takes it.
fn with_module(nodes: usize) -> Option<Redis> {
    let module = std::env::var("PREHEAT_TEST_BLOOM").ok()?;
    let program = programs().into_iter().rfind(|program| program.ends_with("redis-server"))?;
    Some(
        Setup { program, nodes, tls: false, arguments: vec!["--loadmodule".into(), module] }
            .start(),
    )
}

#[test]
fn every_server_has_every_member_and_few_others_also_at_capacity() {
    let database = Database::with_items(Kind::Sqlite, 5000);
    for (program, nodes) in programs().into_iter().flat_map(|it| [(it.clone(), 1), (it, 3)]) {
        let redis = Setup { program, nodes, ..Setup::node() }.start();
        let scripts = Scripts::new(&redis);
        assert_eq!(scripts.present([0, 1]), 2, "a missing filter denies nothing");
        scripts.add(0);
        assert!(
            redis.nodes.iter().all(|node| node.call::<u64>(&["DBSIZE"]) == 0),
            "and no add makes one"
        );

        let report =
            Project::new(&database, &redis, &bloom("error_rate = 0.02\ncapacity = 5000")).warm();
        assert_eq!(
            (&report["members"], &report["bytes"]),
            (&json!(5000), &json!(redis.call::<u64>(&["STRLEN", KEY])))
        );
        assert!((0.01..0.03).contains(&report["false_positive_rate"].as_f64().unwrap()));
        assert_eq!((scripts.present(1..=5000), redis.keys()), (5000, vec![KEY.to_owned()]));
        assert!((500..=920).contains(&scripts.present(5001..=45_000)), "2% of these are 800");
    }
}

/// Writers add an item and commit its row later, the filter is rebuilt at other sizes and evicted,
/// and a reader asks all the while about every item whose add has returned.
fn random_history(redis: &Redis, format: &str, seed: u64) {
    let database = Database::with_items(Kind::Sqlite, 300);
    let (project, scripts) = (Project::new(&database, redis, ""), Scripts::new(redis));
    let (members, done) = (Mutex::new(Vec::from_iter(1..=300)), AtomicBool::new(false));
    let grace = Duration::from_millis(600);
    std::thread::scope(|scope| {
        for writer in 1..=3 {
            let (database, scripts, members, done) = (&database, &scripts, &members, &done);
            scope.spawn(move || {
                let (mut random, connection) =
                    (fastrand::Rng::with_seed(seed + writer), database.connect_sqlite());
                for item in (writer * 1_000_000..).take_while(|_| !done.load(Ordering::Relaxed)) {
                    let (began, in_time) =
                        (Instant::now(), |began: Instant| began.elapsed() < grace);
                    scripts.add(item);
                    std::thread::sleep(Duration::from_millis(random.u64(0..400)));
                    connection.execute("insert into items values (?, '')", [item as i64]).unwrap();
                    // On a busy machine a commit may be later than the application has promised.
                    members.lock().unwrap().extend(in_time(began).then_some(item));
                }
            });
        }
        let reader = scope.spawn(|| {
            let mut denials = 0;
            while !done.load(Ordering::Relaxed) {
                let items = members.lock().unwrap().clone();
                assert_eq!(scripts.present(items.iter().copied()), items.len(), "seed {seed}");
                denials += 10 - scripts.present(500..510);
            }
            denials
        });
        let _stop = OnDrop(|| done.store(true, Ordering::Relaxed));
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..25 {
            let settings = format!(
                "format = '{format}'\ngrace = '600ms'\ncapacity = {}",
                random.u32(1000..50_000)
            );
            project.jobs(&bloom(&settings));
            let run = project.start(&["warm"]);
            let evicted = [KEY, "preheat:journal:{ids}"].get(random.usize(..8));
            std::thread::sleep(Duration::from_millis(random.u64(0..100)));
            evicted.inspect(|key| redis.run(&["DEL", key]));
            assert!(run.wait().code == Some(0) || evicted.is_some());
        }
        done.store(true, Ordering::Relaxed);
        assert!(reader.join().unwrap() > 0, "a filter was there");
    });
}

struct OnDrop<F: Fn()>(F);

impl<F: Fn()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

#[test]
fn no_false_absent_in_random_histories_on_a_node() {
    random_history(&Redis::start(), "bitmap", 1);
}

#[test]
fn no_false_absent_in_random_histories_on_a_cluster() {
    random_history(&Setup::cluster().start(), "bitmap", 2);
}

#[test]
fn no_false_absent_for_many_adds_during_a_rebuild_and_none_is_swapped_in_without_its_journal() {
    let (database, redis) = (Database::with_items(Kind::Postgres, 10), Redis::start());
    let (project, scripts) = (
        Project::new(&database, &redis, &bloom("").replace("items", "gated")),
        Scripts::new(&redis),
    );
    for loses_journal in [false, true] {
        let gate = Gate::close(&database);
        let run = project.start(&["warm"]);
        gate.wait_until_reached();
        scripts.call::<()>(1, 100..600);
        if loses_journal {
            redis.run(&["DEL", "preheat:journal:{ids}"]);
        }
        gate.open();
        run.wait().expect(loses_journal.into());
        assert_eq!((scripts.present(100..600), scripts.present([11])), (500, 0));
    }
}

#[test]
fn no_false_absent_after_a_restart_that_lost_adds() {
    let (database, mut redis) = (Database::with_items(Kind::Sqlite, 10), Redis::start());
    let project = Project::new(&database, &redis, &bloom(""));
    let (daemon, api) = serve(&project);
    let snapshot = redis.snapshot();
    post(&api, "add", 200, json!([11]));
    database.sql("insert into items values (11, '')");
    daemon.stop();
    redis.restart_from(&snapshot);
    assert_eq!(Scripts::new(&redis).present([11]), 0);
    project.daemon().report("ids", |report| report["trigger"] == "cache_lost");
    assert_eq!([11, 12].map(|item| Scripts::new(&redis).present([item])), [1, 0]);
}

#[test]
fn a_failure_keeps_the_last_good_data_of_a_filter_and_a_hold_denies_no_new_row() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 2000), Redis::start());
    let (project, scripts) = (Project::new(&database, &redis, &bloom("")), Scripts::new(&redis));
    project.warm();
    database.sql("alter table items rename to away");
    project.warm_to("failed");
    // As many rows as before, and others.
    database.sql("create table items as select id + 1500 as id from away");
    assert!(project.warm_to("held")["error"].as_str().unwrap().contains("the old filter stays"));
    assert_eq!(scripts.present(1..=3500), 3500);
    database.sql("delete from items");
    project.warm_to("held");
    assert_eq!(scripts.present(1..=3500), 3500);

    let report = project.run(&["warm", "--force", "--json"]).expect(0).reports().remove(0);
    assert_eq!((&report["members"], scripts.present(1..=3500)), (&json!(0), 0));
    scripts.add(7);
    assert_eq!(scripts.present([7]), 1);
}

#[test]
fn a_filter_is_one_key_with_its_ttl_and_takes_no_one_elses() {
    let (database, redis) = (Database::with_items(Kind::Mysql, 10), Redis::start());
    database.sql("update items set name = null where id = 1");
    let project = Project::new(
        &database,
        &redis,
        &bloom("ttl = '1h'\nvalue = '{name}'").replace("select id", "select id, name"),
    );
    redis.run(&["SET", KEY, "theirs"]);
    project.run(&["warm"]).expect(1).says("holds something that is no filter");
    project.run(&["plan", "--force"]).expect(0).says("9 members");
    assert_eq!(redis.get(KEY).unwrap(), "theirs");
    assert_eq!(project.run(&["warm", "--force", "--json"]).expect(0).reports()[0]["skipped"], 1);
    assert!((3590..=3960).contains(&redis.call::<i64>(&["TTL", KEY])));
}

#[test]
fn the_routes_add_check_and_download_and_the_daemon_heals_and_announces() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 100), Redis::start());
    let project = Project::new(&database, &redis, &bloom("capacity = 1_000_000"));
    let (daemon, api) = serve(&project);
    assert_eq!(api.events("?after=0").next().unwrap()["reason"], "bloom");
    assert_eq!(
        post(&api, "check", 200, json!([7, "7", "07", "é"]))["present"],
        json!([true, true, false, false])
    );
    post(&api, "add", 400, json!([null]));

    let download = |tag: &str| {
        api.request(Method::GET, "/v1/jobs/ids/bloom").header("if-none-match", tag).send().unwrap()
    };
    let tag = download("").headers()["etag"].to_str().unwrap().to_owned();
    assert_eq!(download(&tag).status(), 304);
    post(&api, "add", 200, json!(["é"]));
    let bytes = download(&tag).bytes().unwrap();
    assert!(bytes.len() > 1 << 20 && bytes == redis.call::<Vec<u8>>(&["GET", KEY]));

    // The reader in the docs, in another language.
    project.write("filter", &bytes);
    let docs = include_str!("../../docs/bloom.md").split("```python").nth(1).unwrap();
    let main = "print([contains(open('filter', 'rb').read(), item) for item in ['7', 'é', '101']])";
    let mut python = std::process::Command::new("python3");
    python
        .current_dir(project.path(""))
        .args(["-c", &format!("{}{main}", docs.split("```").next().unwrap())]);
    assert_eq!(crate::support::process::output(&mut python), "[True, True, False]");

    api.purge(json!({"keys": [KEY]}));
    daemon.report("ids", |report| report["trigger"] == "purge" && report["created"] == 1);
    redis.run(&["FLUSHALL"]);
    daemon.report("ids", |report| report["trigger"] == "cache_lost");
    redis.run(&["DEL", KEY]);
    wait_for("the filter to be back", || redis.call(&["EXISTS", KEY]));
}

#[test]
fn mistakes_in_a_bloom_job_are_named() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 1), Redis::start());
    let refused =
        |job: String| Project::new(&database, &redis, &job).run(&["check", "--connect"]).expect(78);
    for rate in ["5", "1", "1.0", "0", "0.0", "-0.1", "nan"] {
        refused(bloom(&format!("error_rate = {rate}"))).says("strictly between 0 and 1");
    }
    refused(bloom("capacity = 1_000_000_000\nerror_rate = '1%'")).says("larger than 512 MiB");
    refused(bloom("").replace("key = 'ids'", "key = 'ids:{id}'")).says("a filter is one key");
    refused(bloom("format = 'redisbloom'")).says("only format = \"bitmap\" works there");
    refused(bloom("tags = ['a']")).says("`tags` is not for filters");
    refused(bloom("grace = '1m'\ntimeout = '30s'")).says("is not longer than `grace`");
    refused(crate::items() + "grace = '1s'").says("`grace` is only for filters");
}

#[test]
fn redisblooms_layout_is_matched_bit_for_bit() {
    let Some(path) = shared("data/redisbloom-dumps.json") else { return };
    let dumps: Vec<Value> = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    assert_eq!(dumps.len(), 2);
    for dump in dumps {
        let (error_rate, capacity) =
            (dump["error_rate"].as_f64().unwrap(), dump["capacity"].as_u64().unwrap());
        let filter = Filter {
            format: Format::RedisBloom,
            error_rate,
            capacity: Some(capacity),
            grace: Duration::ZERO,
        };
        let (shape, items): (Shape, _) =
            (filter.shape(capacity).unwrap(), dump["items"].as_array().unwrap());
        let mut bits = Bits::empty(shape);
        bits.insert(items.iter().map(|item| item.as_str().unwrap().as_bytes()));
        assert_eq!(
            hex::encode(filter.header(shape, capacity, items.len() as u64, 0)),
            dump["scandump"][0]["hex"]
        );
        assert_eq!(hex::encode(bits.bytes()), dump["scandump"][1]["hex"]);
    }
}

#[test]
fn a_real_module_reads_the_filter_whether_it_was_loaded_by_bits_or_by_items() {
    for (nodes, may_load_bits) in [(1, true), (3, true), (1, false)] {
        let Some(redis) = with_module(nodes) else { return };
        redis.everywhere(&[
            "ACL",
            "SETUSER",
            "default",
            if may_load_bits { "+@all" } else { "-bf.loadchunk" },
        ]);
        let database = Database::with_items(Kind::Sqlite, 3000);
        let project =
            Project::new(&database, &redis, &bloom("format = 'redisbloom'\ncapacity = 1_000_000"));
        let (_daemon, api) = serve(&project);
        assert_eq!(redis.calls("bf.madd") + redis.calls("BF.MADD") == 0, may_load_bits);
        assert_eq!(
            [3000, 3001].map(|id| redis.call::<bool>(&["BF.EXISTS", KEY, &id.to_string()])),
            [true, false]
        );
        let bytes = api.request(Method::GET, "/v1/jobs/ids/bloom").send().unwrap().bytes().unwrap();
        assert_eq!(api.get("/v1/jobs/ids")["last_run"]["bytes"], bytes.len());

        database.sql("update items set id = id + 5000");
        assert_eq!(api.post("/v1/jobs/ids/run?wait=true", 200)["status"], "held");
        assert_eq!(Scripts::new(&redis).present((1..=3000).chain(5001..=8000)), 6000);
        random_history(&with_module(nodes).unwrap(), "redisbloom", 3);
    }
}

#[test]
fn no_false_absent_after_a_restart_that_lost_adds_without_info() {
    let arguments =
        "--user preheat on >secret ~* &* +@all -info".split(' ').map(String::from).collect();
    let (database, mut redis) =
        (Database::with_items(Kind::Sqlite, 10), Setup { arguments, ..Setup::node() }.start());
    let project = Project::new(&database, &redis, &(bloom("") + &crate::items()));
    project.connect(
        &format!("url = '{}'", database.url()),
        &format!("url = '{}'\nusername = 'preheat'\npassword = 'secret'", redis.url()),
    );
    let (daemon, api) = serve(&project);
    let snapshot = redis.snapshot();
    post(&api, "add", 200, json!([11]));
    database.sql("insert into items values (11, '')");
    api.post("/v1/jobs/items/run?wait=true", 200);
    redis.restart_from(&snapshot);
    daemon.report("ids", |report| report["trigger"] == "cache_lost" && report["status"] == "ok");
    assert_eq!([11, 12].map(|item| Scripts::new(&redis).present([item])), [1, 0]);
}
