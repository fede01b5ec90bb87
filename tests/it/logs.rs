//! `follow`: the server's settings, the slot, and where a log is taken up again.

use std::process::Stdio;

use serde_json::json;

use crate::following::{KINDS, NAMES, published_items};
use crate::support::database::{Database, Kind, PASSWORD};
use crate::support::process::signal;
use crate::support::project::Project;
use crate::support::redis::Redis;
use crate::support::scene::Scene;
use crate::support::wait_for;

/// A column of the slot of `database`, if that has one.
fn slot(database: &Database, column: &str) -> String {
    database.sql(&format!(
        "select {column} from pg_replication_slots where database = current_database()"
    ))
}

fn is_confirmed(database: &Database, position: &str) -> bool {
    slot(database, &format!("confirmed_flush_lsn >= '{position}'")) == "t"
}

/// Runs every statement that `check --connect` asks for, until it passes. Returns all that it said.
fn mend(database: &Database, project: &Project) -> String {
    let mut said = String::new();
    for _ in 0..4 {
        let check = project.run(&["check", "--connect"]);
        said += &check.text();
        if check.code == Some(0) {
            return said;
        }
        for rest in check.expect(78).text().split("run `").skip(1) {
            // The advice about the whole server would reach other tests.
            let sql = rest.split_once(";`").unwrap().0;
            database.sql(if sql.contains("max_slot_wal_keep_size") { "" } else { sql });
        }
    }
    panic!("the remedies did not help:\n{said}");
}

#[test]
fn check_gives_the_statements_that_let_postgresql_be_followed() {
    let (database, redis) = (Database::private(Kind::Postgres, &[]).and_items(3), Redis::start());
    database.sql(&format!(
        "create table \"Tags\" (item int, tag text); create table notes (id int primary key, item int);
         create role \"web-app\" login password '{PASSWORD}'; grant select on items to \"web-app\""
    ));
    let tables = "['items', { table = 'public.Tags', columns.id = 'item' }, { table = 'NOTES', columns.id = 'item' }]";
    let project = Project::new(&database, &redis, &NAMES.replace("['items']", tables));
    project.connect(
        &format!("url = '{}'\nusername = 'web-app'", database.url()),
        &format!("url = '{}'", redis.url()),
    );
    let said = mend(&database, &project);
    for sql in [
        "replica identity full; create publication preheat for table items, \"Tags\", notes;",
        "alter role \"web-app\" replication;",
        "alter table \"Tags\" replica identity full;",
        "alter table notes replica identity full;",
        "max_slot_wal_keep_size",
    ] {
        assert!(said.contains(sql), "`{sql}` is not in:\n{said}");
    }
    assert_eq!(slot(&database, "count(*)"), "0", "a check makes nothing");
    database.sql("alter publication preheat set table items where (id > 1), notes; alter publication preheat set (publish = 'insert')");
    let said = mend(&database, &project);
    assert!(
        ["only the rows of items", "is not in the publication", "leaves some kinds"]
            .iter()
            .all(|it| said.contains(it)),
        "{said}"
    );

    let scene = Scene::of(database, redis, project);
    scene.change("update items set name = 'new' where id = 1", "item:1", Some("new"));
    scene.project.jobs(
        &NAMES
            .replace("['items']", "['itmes', 'pg_tables', { table = 'items', columns.id = 'di' }]"),
    );
    scene
        .project
        .run(&["check", "--connect"])
        .expect(78)
        .says("`itmes`, which does not exist")
        .says("is no table")
        .says("did you mean `id`?");
}

#[test]
fn check_names_the_server_s_settings_and_grants_that_are_missing() {
    let redis = Redis::start();
    let check = |database: &Database| {
        Project::new(database, &redis, NAMES).run(&["check", "--connect"]).expect(78)
    };
    let database = Database::private(Kind::Postgres, &["--wal_level=replica"]).and_items(1);
    database.sql("alter system set synchronous_standby_names = '*'; select pg_reload_conf()");
    check(&database)
        .says("alter system set wal_level = logical;")
        .says("synchronous_standby_names");

    let database = Database::private(Kind::Mysql, &["--binlog-format=MIXED"]).and_items(1);
    database.sql(&format!("create user app@'127.0.0.1' identified by '{PASSWORD}'; grant select on items to app@'127.0.0.1'"));
    let project = Project::new(&database, &redis, NAMES);
    project.connect(
        &format!("url = '{}'\nusername = 'app'", database.url()),
        &format!("url = '{}'", redis.url()),
    );
    let said = mend(&database, &project);
    assert!(
        said.contains("binlog_format = 'ROW';") && said.contains("on *.* to 'app'@'127.0.0.1';"),
        "{said}"
    );
    Scene::of(database, redis, project).change(
        "update items set name = 'new'",
        "item:1",
        Some("new"),
    );
}

#[test]
fn a_job_that_cannot_follow_says_why_runs_all_the_same_and_catches_up_when_it_can() {
    let (database, redis) = (Database::with_items(Kind::Postgres, 3), Redis::start());
    let project = Project::new(&database, &redis, NAMES);
    let daemon = project.daemon();
    daemon.report("items", |report| report["status"] == "ok");
    project
        .run(&["status", "--check"])
        .expect(1)
        .says("not_following")
        .says("create publication preheat for table items;");
    database.sql("update items set name = 'first' where id = 1; create publication preheat");
    wait_for("the next lack to show", || {
        project.run(&["status"]).text().contains("add table items")
    });
    database.sql(
        "update items set name = 'second' where id = 2; alter publication preheat add table items",
    );
    wait_for("the job to catch up", || {
        project.is_in_step() && project.run(&["status", "--check"]).code == Some(0)
    });
}

#[test]
fn a_restart_goes_on_from_the_stored_position_and_a_lost_one_brings_a_full_run() {
    for kind in KINDS {
        let database = Database::private(kind, &[]).and_items(9);
        database.publish("items");
        let scene = Scene::new(database, NAMES).restart(|database| {
            database.sql("update items set name = 'meanwhile' where id = 1");
            database.crash();
            database.sql("delete from items where id = 2");
        });
        scene.expect("item:1", Some("meanwhile"));
        scene.expect("item:2", None);
        assert_eq!(scene.triggers("items"), ["startup"], "{kind:?}");

        let scene = scene.restart(|database| {
            database.sql("update items set name = 'unseen' where id = 1");
            if kind == Kind::Postgres {
                return drop(slot(database, "pg_drop_replication_slot(slot_name)"));
            }
            wait_for("the binary log to be purged", || {
                let logs = database.sql("flush binary logs; show binary logs");
                let last = logs.lines().last().unwrap().split('\t').next().unwrap();
                database
                    .sql(&format!("purge binary logs to '{last}'; show binary logs"))
                    .lines()
                    .count()
                    == 1
            });
        });
        scene.expect("item:1", Some("unseen"));
        assert_eq!(scene.triggers("items"), ["startup", "change"]);
        scene.daemon.so_far().says("no longer has all changes");
    }
}

#[test]
fn a_change_is_not_read_before_its_transaction_shows() {
    for kind in KINDS {
        let database = Database::private(kind, &[]).and_items(3);
        database.publish("items");
        let scene = Scene::new(database, NAMES);
        // Each server logs a commit, and then waits for a replica that is not there.
        let (stall, release) = match kind {
            Kind::Postgres => (
                "alter system set synchronous_standby_names = 'nobody'; select pg_reload_conf(), pg_sleep(0.5)",
                "alter system reset synchronous_standby_names; select pg_reload_conf()",
            ),
            _ if scene.database.sql("select version()").contains("MariaDB") => (
                "set global rpl_semi_sync_master_wait_point = AFTER_SYNC, rpl_semi_sync_master_timeout = 3000, rpl_semi_sync_master_enabled = 1",
                "",
            ),
            _ => (
                "install plugin rpl_semi_sync_source soname 'semisync_source.so';
                 set global rpl_semi_sync_source_timeout = 3000, rpl_semi_sync_source_enabled = 1",
                "",
            ),
        };
        scene.database.sql(stall);
        let flag = if kind == Kind::Postgres { "-c" } else { "-e" };
        let mut update = scene
            .database
            .client()
            .args([flag, "update items set name = 'new'"])
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        // That is the time in which a read would find the old row, and be done with the change.
        std::thread::sleep(std::time::Duration::from_millis(1500));
        scene.database.sql(release);
        assert!(update.wait().unwrap().success());
        scene.expect("item:1", Some("new"));
        assert_eq!(scene.triggers("items"), ["startup"]);
    }
}

#[test]
fn a_position_is_confirmed_after_its_keys_and_also_while_the_tables_are_quiet() {
    let scene = Scene::new(published_items(Kind::Postgres, 3), NAMES);
    let (database, elsewhere) = (&scene.database, Database::new(Kind::Postgres));
    for busy in [database, &elsewhere] {
        let end = busy.sql(
            "create table other as select generate_series(1, 20000); select pg_current_wal_lsn()",
        );
        wait_for("the slot to move on", || is_confirmed(database, &end));
    }
    let source = &scene.api.get("/v1/sources")[0];
    assert_eq!(source["slot"]["slot"], json!(slot(database, "slot_name")));
    let metrics = scene.api.metrics();
    for name in [
        "source_retained_wal_bytes{source=\"db\"}",
        "source_lag_bytes{source=\"db\"}",
        "job_change_lag_seconds{job=\"items\"}",
    ] {
        assert!(metrics.contains(name), "{metrics}");
    }

    signal(scene.redis.nodes[0].server.pid, "STOP");
    let end = database.sql("update items set name = 'new'; select pg_current_wal_lsn()");
    wait_for("the lag to grow", || {
        scene.api.get("/v1/jobs/items")["changes"]["lag_seconds"].as_f64() > Some(4.0)
    });
    assert!(!is_confirmed(database, &end));
    signal(scene.redis.nodes[0].server.pid, "CONT");
    wait_for("the slot to move on", || is_confirmed(database, &end));
    assert_eq!(scene.redis.get("item:1").unwrap(), "new");
}

#[test]
fn a_slot_is_dropped_when_it_is_too_large_or_asked_to_be_or_of_no_more_use() {
    let (database, redis) = (Database::private(Kind::Postgres, &[]).and_items(3), Redis::start());
    database.publish("items");
    let project = Project::new(&database, &redis, NAMES);
    project.connect(
        &format!("url = '{}'\nmax_retained_wal = '16 MB'", database.url()),
        &format!("url = '{}'", redis.url()),
    );
    let scene = Scene::of(database, redis, project);
    scene.api.post("/v1/jobs/items/pause", 200);
    scene.database.sql(
        "update items set name = 'new'; create table other as select generate_series(1, 400000)",
    );
    wait_for("the slot to be given up", || {
        scene.daemon.so_far().stderr.contains("more than `max_retained_wal`")
    });
    scene.api.post("/v1/jobs/items/resume", 200);
    scene.daemon.report("items", |report| report["trigger"] == "change");
    scene.change("update items set name = 'newer'", "item:1", Some("newer"));

    let (name, runs) = (slot(&scene.database, "slot_name"), scene.triggers("items").len());
    scene.project.run(&["slot", "list"]).expect(0).says(&name);
    scene.project.run(&["slot", "drop", "db"]).expect(0).says("dropped");
    wait_for("a full run", || scene.triggers("items").len() > runs);
    scene.change("update items set name = 'newest'", "item:1", Some("newest"));

    scene.project.jobs(&NAMES.replace("follow = ['items']", ""));
    scene.daemon.reload();
    wait_for("the slot to go", || slot(&scene.database, "count(*)") == "0");
    scene.project.run(&["slot", "drop", "db"]).expect(0).says("has no slot");
    scene.project.run(&["slot", "drop", "bd"]).expect(2);
}

#[test]
fn of_two_daemons_one_follows_and_the_other_takes_over_when_it_freezes() {
    let (scene, state) = (published_items(Kind::Postgres, 3), Database::new(Kind::Postgres));
    let redis = Redis::start();
    let [first, second] = [(); 2].map(|()| {
        let project = Project::new(&scene, &redis, NAMES);
        project.set(&format!("state = '{}'", state.url()));
        project
    });
    let scene = Scene::of(scene, redis, first);
    let _other = second.daemon();
    scene.daemon.signal("STOP");
    scene.change("update items set name = 'new'", "item:1", Some("new"));
    scene.daemon.signal("CONT");
    wait_for("the first to stand back", || scene.api.get("/v1/jobs/items")["changes"].is_null());
    scene.change("update items set name = 'newer'", "item:1", Some("newer"));
}

#[test]
fn a_binary_log_that_was_reset_is_not_taken_for_the_old_one() {
    let database = Database::private(Kind::Mysql, &[]).and_items(3);
    let is_mariadb = database.sql("select version()").contains("MariaDB");
    let reset = if is_mariadb { "reset master;" } else { "reset binary logs and gtids;" };
    database.sql(reset);
    let scene = Scene::new(database, NAMES);
    scene.change("update items set name = 'item a' where id = 1", "item:1", Some("item a"));
    // The stored position is then the end of another transaction.
    let scene =
        scene.restart(|database| {
            drop(database.sql(&format!(
                "do sleep(1); {reset} update items set name = 'item b' where id = 1"
            )))
        });
    scene.expect("item:1", Some("item b"));
    scene.change("update items set name = 'item c'", "item:1", Some("item c"));
    scene.change(
        &format!("{reset} update items set name = 'item d' where id = 1"),
        "item:1",
        Some("item d"),
    );
}

#[test]
fn statements_that_change_values_without_a_row_in_the_log_bring_a_full_run() {
    let database = Database::new(Kind::Postgres);
    database.sql("create type mood as enum ('a', 'b'); create table items (id int primary key, name mood); insert into items values (1, 'a')");
    database.publish("items");
    let scene = Scene::new(database, NAMES);
    scene.change("alter type mood rename value 'a' to 'c'", "item:1", Some("c"));
    scene.change("alter table items alter name type mood using 'b'", "item:1", Some("b"));
    let unseen = "alter publication preheat drop table items; update items set name = 'c'; alter publication preheat add table items";
    scene.change(unseen, "item:1", Some("c"));
}

#[test]
fn a_remedy_keeps_a_table_with_a_list_of_columns_writable_and_a_forgotten_slot_is_named() {
    let (database, redis) = (Database::new(Kind::Postgres), Redis::start());
    database.sql(
        "create table items (id int primary key, name text not null, secret text); insert into items values (1, 'a', '');
         create publication preheat for table items (id, name)",
    );
    let project = Project::new(&database, &redis, &NAMES.replace("item:{id}", "item:{name}"));
    assert!(mend(&database, &project).contains("replica identity using index"));
    let scene = Scene::of(database, redis, project);
    scene.change("update items set name = 'b'", "item:a", None);

    let name = slot(&scene.database, "slot_name");
    scene.daemon.stop();
    scene.project.jobs(&crate::items());
    wait_for("the slot to be free", || slot(&scene.database, "active") == "f");
    scene
        .project
        .run(&["check", "--connect"])
        .expect(0)
        .says(&format!("preheat slot drop db --name {name}"));
    scene.project.run(&["slot", "drop", "db", "--name", &name]).expect(0).says("dropped");
}
