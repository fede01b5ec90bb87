//! Memcached: what applications' own clients find there, and what it cannot do.

use serde_json::{Value, json};

use crate::support::api::Api;
use crate::support::database::{Database, Kind};
use crate::support::memcached::Memcached;
use crate::support::process::output;
use crate::support::process::{client, signal};
use crate::support::project::{Project, counts};
use crate::support::wait_for;
use crate::{ITEMS, item, items};

fn project_on(database: &Database, servers: &[Memcached], settings: &str, jobs: &str) -> Project {
    let list = Vec::from_iter(servers.iter().map(|server| &*server.address)).join(",");
    Project::on(database, &format!("url = 'memcached://{list}'\n{settings}"), jobs)
}

#[test]
fn libmemcached_finds_every_key_on_three_servers() {
    const READER: &str = "
import pylibmc, sys
client = pylibmc.Client(sys.argv[2:], behaviors={sys.argv[1]: True})
for id in range(1, 3001):
    print(client.get(f'item:{id}', b'').decode())";
    let database = Database::with_items(Kind::Sqlite, 3000);
    for hashing in ["ketama_weighted", "ketama"] {
        let servers = [(); 3].map(|()| Memcached::start());
        project_on(&database, &servers, &format!("hashing = '{hashing}'"), &items()).warm();
        let mut python = client("python3");
        let read = output(
            python.args(["-c", READER, hashing]).args(servers.iter().map(|server| &server.address)),
        );
        assert!(read.lines().eq((1..=3000).filter_map(item)), "with {hashing}");
        assert!(
            servers
                .iter()
                .all(|server| (1..100).any(|id| server.get(&format!("item:{id}")).is_some()))
        );
    }
}

#[test]
fn runs_mend_and_prune_and_ttls_pass_thirty_days() {
    let (database, servers) = (Database::with_items(Kind::Sqlite, 2000), [Memcached::start()]);
    let all = "[jobs.list]\ntype = 'array'\nquery = 'select id from items where id < 3'\nkey = 'all'\nttl = '1h'";
    let project =
        project_on(&database, &servers, "", &format!("{ITEMS}ttl = '90d'\njitter = '0s'\n{all}"));
    let [server] = &servers;
    let ttl = |key| {
        server.ask(&format!("mg {key} t")).next().unwrap()["HD t".len()..].parse::<i64>().unwrap()
    };
    project.run(&["check", "--connect"]).expect(0);
    assert_eq!(counts(&project.warm()), [2000, 0, 0, 0]);
    assert_eq!(server.get("all").unwrap(), r#"[{"id":1},{"id":2}]"#);
    assert!((ttl("item:5") - 90 * 86_400).abs() < 600);

    database.sql("update items set name = 'changed' where id = 3; delete from items where id = 4");
    assert_eq!(server.ask("delete item:6").next().unwrap(), "DELETED");
    project.jobs(&items());
    assert_eq!(counts(&project.warm()), [1, 1, 1997, 1]);
    assert_eq!((server.get("item:4"), server.get("item:6"), ttl("item:5")), (None, item(6), -1));
    assert!(project.is_in_step());
}

#[test]
fn purges_go_by_the_ledger_and_a_flush_heals() {
    let (database, servers) =
        (Database::with_items(Kind::Sqlite, 200), [(); 2].map(|()| Memcached::start()));
    let project = project_on(
        &database,
        &servers,
        "",
        &format!("{}lookup = 'select id, name from items where id = :id'", items()),
    );
    let get = |key: &str| servers.iter().find_map(|server| server.get(key));
    let (daemon, api) = (project.daemon(), Api::of(&project));
    daemon.report("items", |report| report["status"] == "ok");

    database.sql(
        "update items set name = 'changed' where id = 3; insert into items values (500, 'late')",
    );
    api.purge(json!({"keys": ["item:3"], "mode": "refresh"}));
    assert!(get("item:3").unwrap().contains("changed"));
    assert_eq!(api.get("/v1/keys/item:500")["name"], "late");
    assert_eq!(servers[0].ask("flush_all").next().unwrap(), "OK");
    daemon.report("items", |report| report["trigger"] == "cache_lost" && report["status"] == "ok");
    wait_for("the keys to be back", || project.is_in_step());

    project.run(&["pause", "items"]).expect(0);
    let removed = |selector: Value| api.purge(selector)["removed"].clone();
    assert_eq!(removed(json!({"prefix": "item:19"})), 11);
    assert_eq!((get("item:190"), get("item:18")), (None, item(18)));
    assert_eq!(removed(json!({"job": "items"})), 190);
    assert_eq!(get("item:18"), None);
}

#[test]
fn what_memcached_cannot_do_is_refused_with_its_cause() {
    let (database, servers) = (Database::with_items(Kind::Sqlite, 3), [Memcached::start()]);
    let run = |command, job: &str| project_on(&database, &servers, "", job).run(&[command]);
    for setting in ["type = 'hash'", "type = 'set'\nvalue = '{id}'"] {
        run("check", &format!("{}{setting}", items()))
            .expect(78)
            .says("needs Redis, and cache `main` is Memcached");
    }
    run("check", &items().replace("item:", "an item:")).expect(78).says("has a space");
    run("check", &format!("{ITEMS}ttl = '4000d'")).expect(78).says("over five years");
    run("warm", &items().replace("{id}", "{name}")).expect(1).says("has a space");
    database.sql("update items set name = hex(zeroblob(200))");
    run("warm", &items().replace("{id}", "{id}{name}")).expect(1).says("250 bytes");
    database.sql("update items set name = hex(zeroblob(600000)) where id = 2");
    run("warm", &items()).expect(1).says("larger than Memcached's items").says("item:2");
}

#[test]
fn a_frozen_server_leaves_a_purge_pending_and_catches_up() {
    let (database, server) = (Database::with_items(Kind::Sqlite, 20), [Memcached::start()]);
    let project = project_on(&database, &server, "", &items());
    let (daemon, api) = (project.daemon(), Api::of(&project));
    daemon.report("items", |report| report["status"] == "ok");
    signal(server[0].server.pid, "STOP");
    database.sql("update items set name = 'changed' where id = 3");
    assert_eq!(api.purge_to(202, json!({"keys": ["item:3"]}))["pending"], json!(["main"]));
    signal(server[0].server.pid, "CONT");
    wait_for("the new value", || server[0].get("item:3").is_some_and(|it| it.contains("changed")));
}

#[test]
fn a_value_that_is_too_large_loses_no_other_change() {
    let (database, server) = (Database::with_items(Kind::Sqlite, 60), [Memcached::start()]);
    database.sql("alter table items add column at integer default 0");
    let job = "[jobs.items]\nquery = 'select * from items'\nkey = 'item:{id}'\nttl = '1h'\ncursor = 'at'\npoll = '100ms'";
    let project = project_on(&database, &server, "", job);
    let daemon = project.daemon();
    daemon.report("items", |report| report["status"] == "ok");
    database
        .sql("update items set at = 100, name = iif(id = 3, hex(zeroblob(1000000)), 'changed')");
    let has_changed =
        |id: u32| server[0].get(&format!("item:{id}")).is_some_and(|it| it.contains("changed"));
    wait_for("the others", || (4..=60).all(has_changed));
    daemon.report("items", |report| report["status"] == "failed");
    database.sql("update items set at = 200, name = 'changed' where id = 3");
    wait_for("the job to be well again", || {
        has_changed(3)
            && daemon.so_far().reports().last().is_some_and(|last| last["status"] == "ok")
    });
}
