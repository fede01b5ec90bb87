//! A cache that is away, full or restarted, and rows that do not fit their job.

use std::io::Read;
use std::net::TcpStream;

use crate::promises::Gate;
use crate::support::database::{Database, Kind, PASSWORD};
use crate::support::process::free_port;
use crate::support::project::{Project, counts};
use crate::support::redis::{Redis, Setup};
use crate::support::scene::Scene;
use crate::support::wait_for;
use crate::{item, items};

/// A command as the server saw it.
pub struct Seen {
    pub name: String,
    /// Its address, or `lua`.
    pub client: String,
    pub words: usize,
    pub bytes: usize,
}

/// Every command that the first node runs during `work`, one client's after another's.
pub fn record(redis: &Redis, work: impl FnOnce()) -> Vec<Seen> {
    let mut monitor = redis.nodes[0].connect();
    redis::cmd("MONITOR").exec(&mut monitor).unwrap();
    work();
    redis.run(&["ECHO", "the end"]);
    let lines = std::iter::repeat_with(|| {
        redis::from_redis_value::<String>(monitor.recv_response().unwrap()).unwrap()
    });
    let parse = |line: String| {
        let (origin, words) = line.split_once("] \"").unwrap();
        let name = words.split('"').next().unwrap().to_uppercase();
        Seen {
            name,
            client: origin.rsplit(' ').next().unwrap().to_owned(),
            words: words.split("\" \"").count(),
            bytes: words.len(),
        }
    };
    let mut all: Vec<_> = lines.map(parse).take_while(|command| command.name != "ECHO").collect();
    all.sort_by(|a, b| a.client.cmp(&b.client));
    all
}

#[test]
fn an_unreachable_cache_is_named_and_the_source_is_spared() {
    let database = Database::with_items(Kind::Postgres, 3);
    let (project, port) = (Project::empty(), free_port());
    project.connect(
        &format!("url = '{}'", database.url()),
        &format!("url = 'redis://:{PASSWORD}@127.0.0.1:{port}'"),
    );
    // Were the query sent, it would wait at the gate for ever.
    let _gate = Gate::close(&database);
    project.jobs(&items().replace("from items", "from gated"));
    project
        .run(&["warm"])
        .expect(1)
        .says(&format!("cache `main`: cannot reach 127.0.0.1:{port}"))
        .says("refused")
        .hides(PASSWORD);
}

#[test]
fn a_cache_that_asks_for_a_password_says_so() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 3), Redis::start());
    let project = Project::new(&database, &redis, &items());
    redis.run(&["CONFIG", "SET", "requirepass", "p@ss/w#rd%41"]);
    project.run(&["warm"]).expect(1).says("it asks for a password");
    project.connect(
        &format!("url = '{}'", database.url()),
        &format!("url = '{}'", redis.url().replace("//", "//:${SECRET}@")),
    );
    let warm = |secret| {
        crate::support::project::Running::start(project.command(&["warm"]).env("SECRET", secret))
            .wait()
    };
    warm("wr0ng").expect(1).says("authentication failed").hides("wr0ng");
    warm("p@ss/w#rd%41").expect(0);
}

#[test]
fn a_login_that_does_not_fit_is_named_with_its_cause() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 3), Redis::start());
    let warm = |login: &str, path: &str| {
        let url = redis.url().replace("//", &format!("//{login}")) + path;
        Project::on(&database, &format!("url = '{url}'"), &items()).run(&["warm"])
    };
    warm(":s3cret@", "").expect(1).says("it takes no password").hides("s3cret");
    warm("nobody@", "").expect(1).says("the user or the password is wrong");
    redis.run(&["ACL", "SETUSER", "open", "on", "nopass", "~*", "&*", "+@all"]);
    redis.run(&["CONFIG", "SET", "requirepass", "s3cret"]);
    warm("", "/3").expect(1).says("it asks for a password");
    warm("open@", "/3").expect(0);
}

#[test]
fn a_server_that_closes_idle_connections_is_not_taken_for_a_new_one() {
    let database = Database::with_items(Kind::Sqlite, 20_000);
    let scene =
        Scene::new(database, &(items() + "lookup = 'select id, name from items where id = :id'"));
    let use_every_connection = || {
        scene.api.get("/v1/keys/item:1");
        assert_eq!(scene.api.post("/v1/jobs/items/run?wait=true", 200)["status"], "ok");
    };
    use_every_connection();
    scene.redis.run(&["CONFIG", "SET", "timeout", "5"]);
    let mut idle = TcpStream::connect(("127.0.0.1", scene.redis.nodes[0].port)).unwrap();
    assert_eq!(idle.read(&mut [0]).unwrap(), 0);
    let clients: String = scene.redis.call(&["CLIENT", "LIST"]);
    assert!(clients.contains("cmd=ping"), "the readers' connection is gone: {clients}");
    use_every_connection();
    scene.wait_until_calm();
    assert_eq!(scene.triggers("items"), ["startup", "manual", "manual"]);
}

#[test]
fn a_replica_is_named_as_such() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 3), Redis::start());
    redis.run(&["REPLICAOF", "127.0.0.1", &free_port().to_string()]);
    let project = Project::new(&database, &redis, &items());
    for command in [&["warm"][..], &["check", "--connect"]] {
        project.run(command).expect(1).says("point the cache's `url` at the primary");
    }
}

#[test]
fn a_load_that_outgrows_maxmemory_fails_with_the_cause_and_keeps_the_old_data() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 9000), Redis::start());
    let project = Project::new(&database, &redis, &items());
    project.warm();
    let used: u64 = redis.nodes[0].info("used_memory").parse().unwrap();
    redis.run(&["CONFIG", "SET", "maxmemory", &(used + 4_000_000).to_string()]);
    database.sql("delete from items where id = 1; insert into items select id + 10000, hex(zeroblob(1000)) from items");
    project.run(&["plan"]).expect(0).says("has room for");

    let report = project.warm_to("failed");
    assert!(report["error"].as_str().unwrap().contains("OOM command not allowed"), "{report}");
    let all = redis.each::<Option<String>>(&["GET"]);
    assert!((1..=9000).all(|id| all[&format!("item:{id}")] == item(id)));

    redis.run(&["CONFIG", "SET", "maxmemory", "0"]);
    project.warm();
    assert_eq!(redis.keys().len(), 2 * 8999);
}

#[test]
fn a_cache_that_evicts_a_runs_fence_is_named_as_out_of_memory() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 9000), Redis::start());
    redis.run(&["CONFIG", "SET", "maxmemory-policy", "allkeys-random"]);
    redis.run(&["CONFIG", "SET", "maxmemory", "8mb"]);
    let project = Project::new(
        &database,
        &redis,
        &items().replace("id, name", "id, hex(zeroblob(8000)) as name"),
    );
    project.run(&["warm"]).expect(1).says("out of memory").says("raise `maxmemory`");
}

#[test]
fn after_a_restart_during_a_run_or_between_runs_the_next_succeeds_unaided() {
    let (database, mut redis) = (Database::with_items(Kind::Postgres, 3000), Redis::start());
    let gate = Gate::close(&database);
    let project = Project::new(&database, &redis, &items().replace("from items", "from gated"));
    let daemon = project.daemon();
    gate.wait_until_reached();
    redis.restart();
    gate.open();
    // What the run had written before is gone, so it must not claim success.
    assert_eq!(daemon.report("items", |_| true)["status"], "failed");
    let retry = daemon.report("items", |report| report["status"] == "ok");
    assert_eq!((&retry["trigger"], counts(&retry)), (&"retry".into(), [3000, 0, 0, 0]));

    redis.restart();
    project.run(&["trigger", "items", "--wait"]).expect(0);
    assert_eq!(redis.keys().len(), 3000);
}

#[test]
fn a_cut_connection_does_not_fail_a_run() {
    let (database, redis) = (Database::with_items(Kind::Postgres, 3000), Redis::start());
    let gate = Gate::close(&database);
    let project = Project::new(&database, &redis, &items().replace("from items", "from gated"));
    let warm = project.start(&["warm"]);
    gate.wait_until_reached();
    assert!(redis.call::<u64>(&["CLIENT", "KILL", "TYPE", "normal"]) > 0);
    gate.open();
    warm.wait().expect(0);
    assert_eq!(redis.keys().len(), 3000);
}

#[test]
fn slots_that_moved_between_runs_are_followed() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 3000), Setup::cluster().start());
    let project = Project::new(&database, &redis, &format!("{}every = '1s'", items()));
    let daemon = project.daemon();
    daemon.report("items", |report| report["status"] == "ok");
    daemon.signal("STOP");
    redis.everywhere(&["FLUSHALL"]);
    let heir: String = redis.nodes[2].call(&["CLUSTER", "MYID"]);
    redis.nodes[2].call::<()>(&["CLUSTER", "BUMPEPOCH"]);
    for slot in 0..60 {
        redis.everywhere(&["CLUSTER", "SETSLOT", &slot.to_string(), "NODE", &heir]);
    }
    daemon.signal("CONT");
    wait_for("the keys to be back", || redis.keys().len() == 3000);
}

#[test]
fn two_rows_for_one_key_fail_the_run_and_name_it() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 3000), Redis::start());
    let job = items().replace("from items", "from items union all select 7, null");
    let project = Project::new(&database, &redis, &job);
    project.run(&["warm"]).expect(1).says("two rows make the key `item:7`");
}

#[test]
fn a_key_may_have_16_kib_and_no_more() {
    let (database, redis) = (Database::new(Kind::Sqlite), Redis::start());
    let job = |key| {
        format!("[jobs.x]\nquery = 'select hex(zeroblob(8192)) as k'\nkey = '{key}'\nttl = '1h'")
    };
    let project = Project::new(&database, &redis, &job("{k}"));
    project.warm();
    project.jobs(&job("{k}!"));
    project.run(&["warm"]).expect(1).says("is longer than 16 KiB");
}

#[test]
fn collections_too_large_for_memory_keep_their_order() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 9000), Redis::start());
    let job = "[jobs.x]\ntype = 'list'\nkey = 'x:{g}'\nvalue = '{id} {pad}'\nttl = '1h'
               query = 'select id % 900 as g, id, hex(zeroblob(3000)) as pad from items order by id'";
    let project = Project::new(&database, &redis, job);
    let without_room = crate::support::project::Running::start(
        project.command(&["warm"]).env("TMPDIR", project.path("absent")),
    );
    without_room.wait().expect(1).says("TMPDIR");
    project.warm();
    let lists = redis.each::<Vec<String>>(&["LRANGE", "0", "-1"]);
    assert_eq!(lists.len(), 900);
    for (key, members) in lists {
        let ids: Vec<usize> = members
            .iter()
            .map(|member| member.split(' ').next().unwrap().parse().unwrap())
            .collect();
        let expected: Vec<_> = (1..=9000).filter(|id| format!("x:{}", id % 900) == key).collect();
        assert_eq!(ids, expected);
    }
}
