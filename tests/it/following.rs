//! `follow`: which keys a change reaches, and by which kind of read.

use reqwest::Method;
use serde_json::json;

use crate::support::database::{Database, Kind};
use crate::support::project::Project;
use crate::support::redis::Redis;
use crate::support::scene::Scene;
use crate::support::wait_for;

pub const KINDS: [Kind; 2] = [Kind::Postgres, Kind::Mysql];

/// Each item's name. Settings can follow it.
pub const NAMES: &str = "[jobs.items]\nquery = 'select id, name from items'\nkey = 'item:{id}'\nvalue = '{name}'\nttl = 'never'\nfollow = ['items']\n";

pub fn published_items(kind: Kind, count: usize) -> Database {
    let database = Database::with_items(kind, count);
    database.publish("items");
    database
}

#[test]
fn every_kind_of_change_reaches_its_keys_without_a_run_and_is_announced() {
    for kind in KINDS {
        let scene = Scene::new(published_items(kind, 20), NAMES);
        let mut events = scene.api.events("");
        for (sql, key, value, keys) in [
            (
                "update items set name = 'new' where id = 1",
                "item:1",
                Some("new"),
                json!(["item:1"]),
            ),
            (
                "insert into items values (30, 'thirty')",
                "item:30",
                Some("thirty"),
                json!(["item:30"]),
            ),
            ("delete from items where id = 2", "item:2", None, json!(["item:2"])),
            ("update items set id = 40 where id = 3", "item:3", None, json!(["item:3", "item:40"])),
            ("update items set name = null where id = 4", "item:4", None, json!(["item:4"])),
        ] {
            scene
                .database
                .sql("begin; update items set name = 'never committed' where id = 9; rollback");
            scene.change(sql, key, value);
            let event = events.next().unwrap();
            assert_eq!(
                (&event["reason"], &event["job"], &event["keys"]),
                (&json!("change"), &json!("items"), &keys)
            );
        }
        assert!(scene.project.is_in_step());
        assert_eq!(scene.triggers("items"), ["startup"], "{kind:?}");
        assert!(scene.api.metrics().contains("preheat_changed_keys_total{job=\"items\"} 6"));
    }
}

#[test]
fn a_row_rewrites_its_collections_and_a_joined_row_its_keys() {
    for kind in KINDS {
        let database = Database::new(kind);
        database.sql(
            "create table shelves (id int primary key, label varchar(9));
             create table books (id int primary key, shelf int, title varchar(9));
             create table prices (id int primary key, book int, cents int);
             insert into shelves values (1, 'a'), (2, 'b');
             insert into books values (1, 1, 'one'), (2, 1, 'two'), (3, 2, 'three');
             insert into prices values (3, 1, 100), (1, 2, 200), (2, 3, 300)",
        );
        database.publish("shelves, books, prices");
        if kind == Kind::Postgres {
            database.sql(
                "alter table books replica identity full; alter table prices replica identity full",
            );
        }
        let scene = Scene::new(
            database,
            "[jobs.shelves]\nquery = 'select shelf, title from books'\nkey = 'shelf:{shelf}'\ntype = 'set'\nvalue = '{title}'
             ttl = '1h'\nfollow = 'books'
             [jobs.books]\nkey = 'book:{number}'\nvalue = '{label} {cents}'\nttl = '1h'
             query = 'select b.id as number, label, cents from books b join prices p on p.book = b.id join shelves s on s.id = b.shelf'
             follow = ['books', { table = 'prices', columns = { number = 'book' } }, 'shelves']",
        );
        scene
            .project
            .run(&["check", "--connect"])
            .expect(0)
            .says("each change to `shelves` takes a full run");
        scene.change("update prices set cents = 150 where id = 3", "book:1", Some("a 150"));
        scene.change("update books set shelf = 2 where id = 2", "book:2", Some("b 200"));
        scene.change("delete from books where id = 1", "book:1", None);
        wait_for("the first shelf to go", || !scene.redis.call::<bool>(&["EXISTS", "shelf:1"]));
        assert_eq!(scene.redis.call::<usize>(&["SCARD", "shelf:2"]), 2);
        assert_eq!([scene.triggers("books"), scene.triggers("shelves")], [["startup"]; 2]);

        // Its `id` is not the key's.
        scene.change("update shelves set label = 'c' where id = 2", "book:3", Some("c 300"));
        assert_eq!(scene.triggers("books"), ["startup", "change"]);
    }
}

#[test]
fn where_a_row_can_move_other_keys_changes_gather_into_few_full_runs() {
    let jobs = NAMES.replace("from items'", "from items order by id desc limit 4'");
    let scene = Scene::new(published_items(Kind::Postgres, 9), &jobs);
    let began = std::time::Instant::now();
    let updates = (1..=300)
        .map(|n| format!("update items set name = '{n}' where id = 9; select pg_sleep(0.005);"));
    scene.change(&String::from_iter(updates), "item:9", Some("300"));
    scene.change("insert into items values (10, 'ten')", "item:6", None);
    let runs = scene.triggers("items");
    assert!(runs[1..].iter().all(|trigger| trigger == "change"), "{runs:?}");
    assert!(runs.len() as u64 <= 2 + began.elapsed().as_secs(), "at most one a second: {runs:?}");
    let last = scene
        .api
        .events("?after=0")
        .find(|event| event["keys"].as_array().unwrap().contains(&json!("item:10")));
    assert_eq!(last.unwrap()["reason"], "change");
}

#[test]
fn a_truncate_or_a_mass_delete_is_held_like_any_mass_removal() {
    for (kind, sql) in [
        (Kind::Postgres, "truncate items"),
        (Kind::Mysql, "truncate table items"),
        (Kind::Postgres, "delete from items"),
    ] {
        let scene = Scene::new(published_items(kind, 300), &format!("{NAMES}hold = '3s'"));
        scene.database.sql(sql);
        let held = scene.daemon.report("items", |report| report["status"] == "held");
        assert_eq!((&held["trigger"], &held["held"]), (&json!("change"), &json!(300)));
        scene.expect("item:7", None);
        scene.change("insert into items values (7, 'back')", "item:7", Some("back"));
    }
}

#[test]
fn a_deleted_row_takes_only_a_key_that_the_job_wrote_and_prunes() {
    let jobs = NAMES.replace("from items'", "from items where id < 5'");
    let kept = NAMES.replace("jobs.items", "jobs.kept").replace("item:", "kept:");
    let scene =
        Scene::new(published_items(Kind::Postgres, 9), &format!("{jobs}{kept}prune = false"));
    scene.redis.run(&["SET", "item:7", "an application's"]);
    scene
        .database
        .sql("delete from items where id in (1, 7); update items set name = 'last' where id = 2");
    scene.expect("item:1", None);
    scene.expect("kept:2", Some("last"));
    scene.wait_until_calm();
    assert_eq!(["item:7", "kept:1"].map(|key| scene.redis.get(key).is_some()), [true, true]);
}

#[test]
fn partitions_are_followed_however_they_are_published_and_whenever_they_are_made() {
    for via_root in [false, true] {
        let database = Database::new(Kind::Postgres);
        database.sql(&format!(
            "create table items (id int primary key, name text) partition by range (id);
             create table low partition of items for values from (0) to (10);
             create table high (name text, id int primary key);
             alter table items attach partition high for values from (10) to (20);
             insert into items select n, 'item' from generate_series(1, 12) n;
             create publication preheat for table items with (publish_via_partition_root = {via_root})"
        ));
        let scene = Scene::new(database, NAMES);
        scene.change("update items set name = 'new' where id = 11", "item:11", Some("new"));
        scene.change("update items set id = 15 where id = 1", "item:1", None);
        scene.expect("item:15", Some("item"));
        assert_eq!(scene.triggers("items"), ["startup"]);
        let create = "create table top partition of items for values from (20) to (30); insert into items values (21, 'top')";
        scene.change(create, "item:21", Some("top"));
        scene.change("truncate high", "item:11", None);
    }
}

#[test]
fn keys_of_every_usual_type_are_told_from_the_log() {
    let uuid = "'0190a1b2-c3d4-7e5f-8a6b-7c8d9e0f0000'";
    let both = [
        ("bigint", "-9223372036854775808"),
        ("decimal(9,3)", "-0.5"),
        ("varchar(300)", "'é:''漢 '"),
        ("char(6)", "'ab'"),
        ("date", "'2027-01-02'"),
    ];
    let postgres = [
        ("uuid", uuid),
        ("bytea", "'ab'"),
        ("mood", "'it''s'"),
        ("text", "(select string_agg(md5(n::text), '') from generate_series(1, 80) n)"),
    ];
    let mysql = [
        ("tinyint unsigned", "200"),
        ("mediumint", "-5"),
        ("mediumint unsigned", "16000000"),
        ("int(5) unsigned zerofill", "42"),
        ("bigint unsigned", "18446744073709551615"),
        ("decimal(20,0)", "1000000000"),
        ("binary(4)", "'ab'"),
        ("varchar(9) character set latin1", "'ab'"),
        ("enum('a', 'it''s')", "'it''s'"),
    ];
    for (kind, own) in [(Kind::Postgres, &postgres[..]), (Kind::Mysql, &mysql[..])] {
        let (database, mut types) = (Database::new(kind), [&both[..], own].concat());
        if kind == Kind::Postgres {
            database.sql(
                "create type mood as enum ('it''s'); create publication preheat for all tables",
            );
        } else if database.sql("select version()").contains("MariaDB") {
            types.push(("uuid", uuid));
        }
        let (mut create, mut jobs, mut insert, mut update) =
            <(String, String, String, String)>::default();
        for (n, (name, literal)) in types.iter().enumerate() {
            create += &format!(
                "create table t{n} (a json, b timestamp null, c float, k {name} primary key, v int);"
            );
            jobs += &format!(
                "[jobs.t{n}]\nquery = 'select k, v from t{n}'\nkey = 't{n}:{{k}}'\nvalue = '{{v}}'\nttl = '1h'\nfollow = 't{n}'\n"
            );
            insert += &format!("insert into t{n} values ('[1]', now(), 0.5, {literal}, 1);");
            update += &format!("update t{n} set v = 2;");
        }
        database.sql(&create);
        let scene = Scene::new(database, &jobs);
        for (sql, value) in [(insert, 1), (update, 2)] {
            scene.database.sql(&sql);
            wait_for("every key", || {
                Vec::from_iter(scene.redis.each::<i32>(&["GET"]).into_values())
                    == vec![value; types.len()]
            });
        }
        assert!(scene.project.is_in_step());
        for (n, (name, _)) in types.iter().enumerate() {
            assert_eq!(scene.triggers(&format!("t{n}")), ["startup"], "{name}");
        }
    }
}

#[test]
fn what_the_log_cannot_tell_takes_a_full_run() {
    let database = published_items(Kind::Postgres, 9);
    let computed = NAMES.replace("select id,", "select id + 100 as id,");
    let by_name = NAMES
        .replace("jobs.items", "jobs.names")
        .replace("item:{id}", "name:{name}")
        .replace("'{name}'", "'{id}'");
    let scene = Scene::new(database, &(computed + &by_name));
    scene.change("update items set name = 'new' where id = 1", "item:101", Some("new"));
    scene.expect("name:new", Some("1"));
    scene.expect("name:item 1", None);

    let database = Database::private(Kind::Mysql, &[]);
    database.sql(
        "create table shelves (id int primary key, label text);
         create table items (id int primary key, name text, shelf int,
             foreign key (shelf) references shelves (id) on delete cascade on update cascade);
         insert into shelves values (1, ''), (2, ''), (3, '');
         insert into items values (1, 'a', 1), (2, 'b', 2), (3, 'c', 2), (4, 'd', 3)",
    );
    let scene = Scene::new(database, NAMES);
    scene.change(
        "update shelves set label = 'x'; update items set name = 'x' where id = 2",
        "item:2",
        Some("x"),
    );
    assert_eq!(scene.triggers("items"), ["startup"]);
    scene.change("delete from shelves where id = 1", "item:1", None);
    scene.change(
        "alter table items add first_one int first; update items set name = 'y' where id = 2",
        "item:2",
        Some("y"),
    );
    scene.change(
        "set binlog_format = 'STATEMENT'; update items set name = 'z' where id = 2",
        "item:2",
        Some("z"),
    );
    scene
        .database
        .sql("xa start 'x'; update items set name = 'xa' where id = 2; xa end 'x'; xa prepare 'x'");
    scene.change("update items set name = 'between' where id = 3", "item:3", Some("between"));
    scene.change("xa commit 'x'", "item:2", Some("xa"));
}

#[test]
fn many_changes_to_a_key_cost_few_reads_and_a_huge_transaction_one_run() {
    let database = published_items(Kind::Postgres, 12_000);
    let queries = database.count_queries("items", 0.2);
    let scene = Scene::new(
        database,
        &NAMES
            .replace("from items", "from counted")
            .replace("['items']", "[{ table = 'items', columns.id = 'id' }]"),
    );
    let before = queries();
    let updates = (1..=2000).map(|n| format!("update items set name = '{n}' where id = 1;"));
    let began = std::time::Instant::now();
    scene.change(&String::from_iter(updates), "item:1", Some("2000"));
    assert!(
        (queries() - before) as f64 <= 1.0 + began.elapsed().as_secs_f64() / 0.2,
        "one read at a time"
    );
    assert_eq!(scene.triggers("items"), ["startup"]);

    scene.database.sql("update items set name = 'all'");
    let run = scene.daemon.report("items", |report| report["trigger"] == "change");
    assert_eq!(run["updated"], 12_000);
}

#[test]
fn a_new_row_joins_the_filter_and_replaces_its_remembered_miss() {
    for kind in KINDS {
        let jobs = format!(
            "{}lookup = 'select id, name from items where id = :id'\nmissing_value = 'none'\nmissing_ttl = '1h'
             [jobs.ids]\ntype = 'bloom'\nquery = 'select id from items'\nkey = 'ids'\ngrace = '0s'\nfollow = ['items']",
            NAMES.replace("from items'", "from items where id < 5 or id > 90'"),
        );
        let scene = Scene::new(published_items(kind, 9), &jobs);
        let status = |key: &str| {
            scene.api.request(Method::GET, &format!("/v1/keys/{key}")).send().unwrap().status()
        };
        let is_member = || {
            let check = scene
                .api
                .request(Method::POST, "/v1/jobs/ids/bloom/check")
                .json(&json!({ "items": ["50"] }));
            crate::support::api::expect(200, check.send().unwrap())["present"][0] == true
        };
        assert!(status("item:50") == 404 && status("item:6") == 200 && !is_member());
        scene.change("insert into items values (50, 'fifty')", "item:50", Some("fifty"));
        scene.expect("preheat:missing:item:50", None);
        wait_for("the filter to have the id", is_member);

        // The query calls for 99, a reader has asked for 6, and nobody wants 7.
        scene.change("update items set name = 'new' where id in (6, 7); insert into items values (99, 'hot')", "item:99", Some("hot"));
        scene.expect("item:6", Some("new"));
        scene.wait_until_calm();
        assert_eq!(scene.redis.get("item:7"), None);
        scene.change("delete from items where id = 6", "item:6", None);
        assert_eq!([scene.triggers("ids"), scene.triggers("items")], [["startup"]; 2]);
    }
}

#[test]
fn changes_come_from_the_primary_and_a_lagging_replica_takes_none_back() {
    for kind in KINDS {
        let (primary, replica, redis) =
            (published_items(kind, 9), Database::with_items(kind, 9), Redis::start());
        let project = Project::new(&replica, &redis, NAMES);
        let urls = format!(
            "url = '{}'\nprimary_url = '{}'\nca_file = '{}'",
            replica.url(),
            primary.url(),
            primary.ca_file().display()
        );
        project.connect(&urls, &format!("url = '{}'", redis.url()));
        let scene = Scene::of(primary, redis, project);
        let sql = "update items set name = 'new' where id = 1; insert into items values (10, 'ten'); delete from items where id = 2";
        scene.change(sql, "item:2", None);
        let report = scene.api.post("/v1/jobs/items/run?wait=true", 200);
        assert_eq!(
            (&report["rows"], &report["unchanged"]),
            (&json!(9), &json!(7)),
            "it reads the replica"
        );
        assert_eq!(
            ["item:1", "item:2", "item:10"].map(|key| scene.redis.get(key)),
            [Some("new".into()), None, Some("ten".into())]
        );
    }
}

#[test]
fn changes_flow_during_another_process_s_run_and_wait_out_a_pause() {
    let database = published_items(Kind::Postgres, 9);
    database.sql("create table gate (is_shut bool); insert into gate values (false);
        create function pass(id int) returns bool language plpgsql as $$ begin
            while id = 9 and (select is_shut from gate) loop perform pg_sleep(0.02); end loop; return true;
        end $$");
    let scene = Scene::new(database, &NAMES.replace("from items'", "from items where pass(id)'"));
    scene.database.sql("update gate set is_shut = true");
    let warm = scene.project.start(&["warm"]);
    wait_for("the run to read", || !scene.database.sessions_running("pass").is_empty());
    scene.change("update items set name = 'new' where id = 1", "item:1", Some("new"));
    scene.database.sql("update gate set is_shut = false");
    warm.wait().expect(0);
    assert_eq!(scene.redis.get("item:1").unwrap(), "new");

    scene.api.post("/v1/jobs/items/pause", 200);
    std::thread::sleep(std::time::Duration::from_secs(1));
    scene.database.sql("update items set name = 'later' where id = 1");
    wait_for("the lag to show", || {
        scene.api.get("/v1/jobs/items")["changes"]["lag_seconds"].as_f64() > Some(1.0)
    });
    assert_eq!(scene.redis.get("item:1").unwrap(), "new");
    scene.api.post("/v1/jobs/items/resume", 200);
    scene.expect("item:1", Some("later"));
}

#[test]
fn nothing_is_guessed_behind_a_view_or_a_subquery_and_what_is_not_followed_is_named() {
    let database = Database::with_items(Kind::Postgres, 5);
    database.sql(
        "create table sales (id int primary key, item int); create table notes (id int);
         create view ranked as select id, rank() over (order by name) as name from items",
    );
    database.publish("items, sales");
    let job = |name: &str, query: &str, follow: &str| {
        format!(
            "[jobs.{name}]\nquery = '{query}'\nkey = '{name}:{{id}}'\nvalue = '{{name}}'\nttl = '1h'\nfollow = {follow}\n"
        )
    };
    let sold = "select i.id, s.name from items i join (select item, count(*) as name from sales group by 1) s on s.item = i.id left join notes on false";
    let rank = "select id, rank() over (order by name) as name from items";
    let jobs = [
        job("sold", sold, "['sales', 'items']"),
        job("viewed", "select * from ranked", "['items']"),
        job("joined", "select i.id, r.name from items i join ranked r using (id)", "['items']"),
        job(
            "next",
            "select a.id, b.name from items a join items b on b.id = a.id - 1",
            "[{ table = 'items', columns.id = 'id' }]",
        ),
        job("looked", rank, "['items']")
            + &format!("lookup = 'select * from ({rank}) r where id = :id'"),
    ];
    let scene = Scene::new(database, &jobs.concat());
    scene
        .project
        .run(&["check", "--connect"])
        .expect(0)
        .says("no change is seen to the table `notes`")
        .says("through the view `ranked`");
    scene.change(
        "insert into sales values (9, 1); update items set name = 'last' where id = 1",
        "sold:1",
        Some("1"),
    );
    for (key, value) in
        [("viewed:2", "1"), ("joined:2", "1"), ("next:2", "last"), ("looked:2", "1")]
    {
        scene.expect(key, Some(value));
    }
}

#[test]
fn a_row_reaches_the_key_that_the_database_takes_for_equal() {
    for kind in KINDS {
        let database = Database::new(kind);
        let text = if kind == Kind::Postgres { "citext" } else { "varchar(9)" };
        database.sql(if kind == Kind::Postgres { "create extension citext" } else { "" });
        database.sql(&format!(
            "create table users (name {text} primary key); create table orders (id int, who {text}, primary key (id, who));
             insert into users values ('Bob'); insert into orders values (1, 'Bob')"
        ));
        database.publish("users, orders");
        let scene = Scene::new(
            database,
            "[jobs.users]\nquery = 'select u.name, count(*) as n from users u join orders o on o.who = u.name group by u.name'
             key = 'user:{name}'\nvalue = '{n}'\nttl = '1h'\nfollow = ['users', { table = 'orders', columns.name = 'who' }]",
        );
        scene.change("insert into orders values (2, 'bob')", "user:Bob", Some("2"));
        assert_eq!((scene.redis.keys().len(), scene.triggers("users").len()), (1, 1));
    }
}
