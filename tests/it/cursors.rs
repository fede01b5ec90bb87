//! `cursor`, `poll` and `overlap`.

use serde_json::json;

use crate::support::database::{Database, Kind};
use crate::support::project::Project;
use crate::support::redis::Redis;
use crate::support::scene::Scene;
use crate::support::wait_for;

const KINDS: [Kind; 3] = [Kind::Postgres, Kind::Mysql, Kind::Sqlite];
const JOB: &str = "[jobs.items]\nquery = 'select * from items'\nkey = 'item:{id}'\nvalue = '{name}'\nttl = '1h'\ncursor = 'at'\npoll = '100ms'\n";

/// Items with a column `at` of this type and value.
fn items(kind: Kind, count: usize, column: &str, value: &str) -> Database {
    let database = Database::with_items(kind, count);
    database.sql(&format!("alter table items add at {column}; update items set at = {value}"));
    database
}

fn time(kind: Kind) -> &'static str {
    if kind == Kind::Postgres { "timestamp" } else { "datetime" }
}

#[test]
fn rows_with_a_higher_an_equal_or_a_somewhat_earlier_time_are_all_found() {
    for kind in KINDS {
        let scene = Scene::new(
            items(kind, 300, time(kind), "'2020-01-01 12:00:00'"),
            &format!("{JOB}overlap = '1s'"),
        );
        let set = |id: u32, name: &str, at: &str| {
            let sql = format!("update items set name = '{name}', at = '{at}' where id = {id}");
            scene.change(&sql, &format!("item:{id}"), Some(name));
        };
        let mut events = scene.api.events("");
        set(1, "higher", "2020-01-01 12:30:00");
        let event = events.next().unwrap();
        assert_eq!((&event["reason"], &event["keys"]), (&json!("change"), &json!(["item:1"])));
        scene.change(
            "update items set name = 'bulk', at = '2020-01-01 12:30:00' where id > 100",
            "item:300",
            Some("bulk"),
        );
        set(9, "a slip", "2999-01-01 00:00:00");
        set(6, "another", "2021-01-01 00:00:00");
        // By then the position has moved up to the highest time.
        std::thread::sleep(std::time::Duration::from_millis(2500));
        scene.database.sql("update items set name = 'too old' where id = 8");
        set(1, "equal", "2020-01-01 12:30:00");
        set(2, "equal too", "2020-01-01 12:30:00");
        set(3, "late", "2020-01-01 12:29:59");

        let scene = scene.restart(|database| {
            database.sql("insert into items values (400, 'meanwhile', '2020-01-01 12:30:00'); delete from items where id = 7");
        });
        scene.expect("item:400", Some("meanwhile"));
        assert_eq!(
            ["item:7", "item:8"].map(|key| scene.redis.get(key).unwrap()),
            ["item 7", "item 8"],
            "{kind:?}"
        );
        assert_eq!(scene.triggers("items"), ["startup"]);
        let report = scene.api.post("/v1/jobs/items/run?wait=true", 200);
        assert_eq!((&report["updated"], &report["removed"]), (&json!(1), &json!(1)));
    }
}

#[test]
fn a_number_that_is_committed_after_a_higher_one_is_found() {
    for kind in KINDS {
        let scene =
            Scene::new(items(kind, 9, "bigint", "id * 10"), &format!("{JOB}overlap = '60s'"));
        scene.change(
            "insert into items values (11, 'overtakes', 101)",
            "item:11",
            Some("overtakes"),
        );
        scene.change("insert into items values (10, 'late', 100)", "item:10", Some("late"));
        assert_eq!(scene.triggers("items"), ["startup"]);
    }
}

#[test]
fn rows_that_were_loaded_all_at_once_hide_no_change_and_cause_no_reads() {
    let scene = Scene::new(
        items(Kind::Postgres, 12_000, "timestamptz", "'2020-01-01 00:00Z'"),
        &format!("{JOB}overlap = '0s'"),
    );
    scene.change("update items set name = 'equal' where id = 1", "item:1", Some("equal"));
    scene.change(
        "update items set name = 'higher', at = clock_timestamp() where id = 2",
        "item:2",
        Some("higher"),
    );
    let touched = scene.api.metrics().lines().find_map(|line| {
        line.strip_prefix("preheat_changed_keys_total{job=\"items\"} ")?.parse::<u32>().ok()
    });
    assert!(matches!(touched, Some(2..=4)), "{touched:?}");
    assert_eq!(scene.triggers("items"), ["startup"]);
}

#[test]
fn a_polled_row_rewrites_its_collection_and_joins_a_filter() {
    for kind in KINDS {
        let scene = Scene::new(
            items(kind, 4, "bigint", "id"),
            "[jobs.lists]\nquery = 'select id % 2 as side, id, at from items order by id desc'\nkey = 'side:{side}'\ntype = 'array'
             value = '{id}'\nttl = '1h'\ncursor = 'at'\npoll = '100ms'
             [jobs.ids]\ntype = 'bloom'\nquery = 'select id from items'\nkey = 'ids'\ngrace = '0s'\ncursor = 'ID'\npoll = '100ms'",
        );
        scene.change("insert into items values (5, 'five', 5)", "side:1", Some("[5,3,1]"));
        wait_for("the filter to have the id", || {
            scene.redis.call::<Vec<bool>>(&["EVAL", preheat::cache::CHECK, "1", "ids", "5"])
                == [true]
        });
        assert_eq!(scene.triggers("ids"), ["startup"]);
        // MySQL cannot narrow an ordered query.
        assert_eq!(scene.triggers("lists").len() == 1, kind != Kind::Mysql);
    }
}

#[test]
fn mistakes_in_these_settings_are_named() {
    let (database, redis) = (items(Kind::Sqlite, 1, "int", "1"), Redis::start());
    let project = Project::new(&database, &redis, "");
    let follow =
        |tables: &str| JOB.replace("cursor = 'at'\npoll = '100ms'", &format!("follow = {tables}"));
    for (jobs, words) in [
        (JOB.replace("'at'", "'ta'"), "`cursor` is `ta`, which the query does not return"),
        (JOB.replace("*", "id, name"), "omit = [\"at\"]"),
        (JOB.replace("cursor = 'at'", ""), "`poll` is only for jobs with a `cursor`"),
        (follow("['items']"), "which SQLite does not have"),
    ] {
        project.jobs(&jobs);
        project.run(&["check", "--connect"]).expect(78).says(words);
    }
    project.jobs(&JOB.replace("'1h'", "'never'"));
    project.run(&["check", "--connect"]).expect(0).says("sees no deleted row");
    project.connect(
        "url = 'postgres://127.0.0.1/none'\nmax_retained_wal = 5",
        &format!("url = '{}'", redis.url()),
    );
    for (jobs, words) in [
        (follow("[]"), "names no table"),
        (follow("'a, b'"), "not the name of one table"),
        (follow("[{ table = 'a', column = { id = 'b' } }]"), "neither `table` nor `columns`"),
        (
            follow("[{ table = 'a', columns = { b = 'id' } }]"),
            "maps `b`, which is no column of the key",
        ),
        (format!("{JOB}follow = ['items']"), "and `follow` are both set"),
    ] {
        project.jobs(&jobs);
        project.run(&["check"]).expect(78).says(words).says("is not a size");
    }
}
