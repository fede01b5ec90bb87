//! `warm`, `plan` and `demo` as a user meets them.

use std::process::Command;

use serde_json::json;

use crate::caches::all_types;
use crate::items;
use crate::promises::Gate;
use crate::support::database::{Database, Kind};
use crate::support::process::{output, program};
use crate::support::project::{Project, Running, counts};
use crate::support::redis::Redis;
use crate::support::wait_for;

#[test]
fn warm_takes_names_and_globs() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 3), Redis::start());
    let project = Project::new(&database, &redis, &all_types(3, "1h"));
    let reports = project.run(&["warm", "--json", "*set", "hash"]).expect(0).reports();
    assert_eq!(
        reports.iter().map(|report| &report["job"]).collect::<Vec<_>>(),
        ["hash", "set", "zset"]
    );
    project
        .run(&["warm", "list"])
        .expect(0)
        .says("3 rows: 3 created, 0 updated, 0 unchanged, 0 removed");
    project.run(&["warm", "lsit"]).expect(2).says("did you mean `list`?");
    project.run(&["warm", "--frobnicate"]).expect(2);
}

#[test]
fn warm_shows_progress_on_a_terminal_only() {
    let (database, redis) = (Database::with_items(Kind::Postgres, 10), Redis::start());
    let project = Project::new(&database, &redis, &items());
    project.run(&["warm"]).expect(0).hides("\u{1b}");

    let gate = Gate::close(&database);
    project.jobs(&items().replace("from items", "from gated"));
    let on_terminal = "import pty, sys; sys.exit(pty.spawn(sys.argv[1:]) != 0)";
    let mut python = Command::new(program(&["python3"]));
    python.args(["-c", on_terminal, env!("CARGO_BIN_EXE_preheat"), "warm"]).env("TERM", "xterm");
    let warm = Running::start(python.current_dir(project.path("")));
    gate.wait_until_reached();
    gate.open();
    warm.wait().expect(0).says("0/10 keys").says("10 unchanged");
}

#[test]
fn plan_says_what_warm_then_does_and_writes_nothing() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 10), Redis::start());
    let project = Project::new(&database, &redis, &items());
    assert_eq!(counts(&project.run(&["plan", "--json"]).expect(0).reports()[0]), [10, 0, 0, 0]);
    assert!(!project.path("state").exists() && redis.call::<u64>(&["DBSIZE"]) == 0);

    project.warm();
    database.sql("update items set name = 'new' || char(27) where id = 2; delete from items where id = 3; insert into items values (11, 'x')");
    redis.run(&["CONFIG", "SET", "maxmemory", "100mb"]);
    let writes = redis.nodes[0].info("rdb_changes_since_last_save");
    let plan = project.run(&["plan", "--json", "--diff", "5"]).expect(0).reports().remove(0);
    let diff = json!([
        {"action": "update", "key": "item:2", "old": r#"{"id":2,"name":"item 2"}"#, "new": r#"{"id":2,"name":"new\u001b"}"#},
        {"action": "create", "key": "item:11", "old": null, "new": r#"{"id":11,"name":"x"}"#},
        {"action": "remove", "key": "item:3", "old": null, "new": null},
    ]);
    assert_eq!((&plan["diff"], &plan["memory"]["maxmemory"]), (&diff, &json!(100 << 20)));
    project
        .run(&["plan", "--diff", "1"])
        .expect(0)
        .says("~ item:2")
        .hides("item:11")
        .says("maxmemory of 100.00 MiB");
    assert_eq!(redis.nodes[0].info("rdb_changes_since_last_save"), writes);
    assert_eq!(crate::state::runs(&project, "items").len(), 1);
    assert_eq!((counts(&plan), counts(&project.warm())), ([1, 1, 8, 1], [1, 1, 8, 1]));

    database.sql("delete from items");
    project.run(&["plan"]).expect(1).says("10 held");
    project.run(&["plan", "--force"]).expect(0).says("10 to remove");
}

#[test]
fn the_demo_runs_the_example_jobs_anywhere_and_cleans_up() {
    let (project, scratch) = (Project::empty(), tempfile::tempdir().unwrap());
    let demo = Running::start(project.command(&["demo"]).env("TMPDIR", scratch.path()));
    wait_for("the suggestions", || demo.so_far().stderr.contains("Ctrl-C"));
    let hints = demo.so_far().stderr;
    wait_for("the flush to be healed", || {
        let later = demo.so_far().stdout;
        let jobs = ["products", "category_pages", "bestsellers", "settings", "user_ids"];
        jobs.iter().all(|job| later.matches(&format!("{job}: ok")).count() > 1)
    });
    demo.so_far().says("has removed 201 keys").says("/#token=");
    let suggested = |words: &str| {
        let line = hints.lines().find(|line| line.contains(words)).unwrap();
        output(Command::new("sh").args(["-c", line]))
    };
    wait_for("the purged keys to be back", || {
        suggested("plan --diff").matches(" 0 to create").count() == 7
    });
    let before = suggested("get product:7");
    assert!(before.starts_with(r#"{"id":7,"category_id":8,"name":"Oak stool 7","#), "{before}");
    assert_eq!(suggested("zrange bestsellers").lines().count(), 10);
    assert!(suggested("hgetall").contains("4.90") && suggested("plan --diff").contains("memory"));
    assert!(
        suggested("purge --tag").contains("201 keys") && suggested("explain").contains("products")
    );
    wait_for("a price to change", || suggested("get product:7") != before);

    let outcome = demo.stop();
    let examples = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/jobs")).unwrap();
    let examples = examples
        .map(|entry| entry.unwrap().path())
        .filter(|path| !path.ends_with("pages.toml") && !path.ends_with("frameworks.toml"));
    for example in examples.map(|path| std::fs::read_to_string(path).unwrap()) {
        for job in example.lines().filter_map(|line| line.strip_prefix("[jobs.")?.strip_suffix(']'))
        {
            assert!(outcome.stdout.contains(&format!("{job}: ok")), "{job}");
        }
    }
    let port = hints.split(" -p ").nth(1).unwrap().split(' ').next().unwrap();
    assert!(std::net::TcpStream::connect(format!("127.0.0.1:{port}")).is_err());
    assert_eq!(
        std::fs::read_dir(scratch.path()).unwrap().count()
            + std::fs::read_dir(project.path("")).unwrap().count(),
        0
    );
}

#[test]
fn the_demo_says_what_to_install() {
    let project = Project::empty();
    Running::start(project.command(&["demo"]).env("PATH", ""))
        .wait()
        .expect(1)
        .says("needs redis-server or valkey-server");
}
