//! The promises of docs/promises.md, by their names.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::caches::all_types;
use crate::support::database::{Database, Kind};
use crate::support::project::{Project, counts};
use crate::support::redis::{Redis, Setup};
use crate::support::wait_for;
use crate::{ITEMS, item, items};

/// Makes a PostgreSQL view `gated` of `items`, whose readers wait before the first row.
pub struct Gate<'a>(&'a Database);

impl<'a> Gate<'a> {
    pub fn close(database: &'a Database) -> Self {
        // A sequence is the one thing whose changes a running query sees.
        database.sql(
            "set client_min_messages = error;
             create sequence if not exists gate; select setval('gate', 1);
             create or replace function pass() returns bool language plpgsql as $$ begin
                 while (select last_value from gate) = 1 loop perform pg_sleep(0.01); end loop;
                 return true;
             end $$;
             create or replace view gated as select * from items where (select pass())",
        );
        Self(database)
    }

    pub fn wait_until_reached(&self) {
        wait_for("a query to reach the gate", || !self.0.sessions_running("gated").is_empty());
    }

    pub fn open(self) {
        self.0.sql("select setval('gate', 2)");
    }
}

#[test]
fn no_gap_readers_see_a_whole_old_value_or_a_whole_new_one() {
    for setup in [Setup::node(), Setup::cluster()] {
        let (database, redis) = (Database::with_items(Kind::Sqlite, 4000), setup.start());
        database.sql("update items set name = 'a' || id");
        let large = all_types(1, "1h")
            .replace("[jobs.", "[jobs.large_")
            .replace("key = '", "key = 'large_");
        let project = Project::new(&database, &redis, &(all_types(40, "1h") + &large));
        project.warm();

        let done = AtomicBool::new(false);
        let read = |words: &'static [&'static str], members: usize| {
            let (redis, done) = (&redis, &done);
            move || {
                let mut generations = Vec::new();
                while !done.load(Ordering::Relaxed) {
                    let value: Vec<String> = redis.call(words);
                    assert_eq!(value.len(), members, "{words:?}");
                    assert!(value.iter().all(|member| member[..1] == value[0][..1]), "{words:?}");
                    generations.push(value[0][..1].to_owned());
                    generations.dedup();
                    std::thread::yield_now();
                }
                assert!(generations.len() > 1, "{words:?} saw no refresh");
            }
        };
        std::thread::scope(|scope| {
            scope.spawn(read(&["HMGET", "hash:1", "name"], 1));
            scope.spawn(read(&["SMEMBERS", "set:1"], 100));
            scope.spawn(read(&["LRANGE", "list:1", "0", "-1"], 100));
            scope.spawn(read(&["ZRANGE", "large_zset:0", "0", "-1"], 4000));
            scope.spawn(read(&["LRANGE", "large_list:0", "0", "-1"], 4000));
            let outcomes = ["b", "c", "d", "e"].map(|generation| {
                database.sql(&format!("update items set name = '{generation}' || id"));
                project.run(&["warm", "hash", "*set", "*list"])
            });
            done.store(true, Ordering::Relaxed);
            _ = outcomes.map(|outcome| outcome.expect(0));
        });
    }
}

#[test]
fn no_gap_no_key_is_ever_missed_between_two_commands() {
    // Readers can only sample. The server's own record shows each moment that a key was absent.
    let (database, redis) = (Database::with_items(Kind::Sqlite, 4000), Redis::start());
    let project = Project::new(&database, &redis, &all_types(2, "1h"));
    project.warm();
    database.sql("update items set name = 'changed ' || id");
    let commands = crate::faults::record(&redis, || _ = project.warm());
    let mut in_transaction = false;
    let mut removals = 0;
    for command in &commands {
        match command.name.as_str() {
            "MULTI" | "EXEC" => in_transaction = command.name == "MULTI",
            "UNLINK" | "DEL" => {
                assert!(in_transaction || command.client == "lua", "a key was removed on its own");
                removals += 1;
            }
            _ => {}
        }
    }
    assert!(removals > 0);
}

#[test]
fn a_failure_keeps_the_last_good_data_of_collections() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 9000), Redis::start());
    let project = Project::new(&database, &redis, &all_types(3, "never"));
    project.warm();
    let before = redis.each::<Vec<u8>>(&["DUMP"]);
    let breaking = "where abs(-9223372036854775807 - (id = 100)) > 0 order by";
    project.jobs(&all_types(3, "never").replace("order by", breaking));
    let reports = project.run(&["warm", "--json"]).expect(1).reports();
    assert!(reports.iter().all(|report| report["status"] == "failed" && report["rows"] != 0));
    assert_eq!(redis.each::<Vec<u8>>(&["DUMP"]), before);
}

#[test]
fn a_failure_keeps_the_last_good_data_a_mass_removal_is_held_until_forced() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 100), Redis::start());
    let project = Project::new(&database, &redis, &format!("{ITEMS}ttl = '1h'\nhold = 'manual'"));
    project.warm();
    database.sql("delete from items where id > 50");
    assert_eq!(counts(&project.warm()), [0, 0, 50, 50], "half is not over half");

    database.sql("delete from items where id > 24; update items set name = 'new' where id = 1");
    redis.run(&["EXPIRE", "item:50", "100"]);
    let held = project.warm_to("held");
    assert_eq!((counts(&held), &held["held"]), ([0, 1, 23, 0], &26.into()));
    assert!(redis.call::<u64>(&["TTL", "item:50"]) > 3000, "a held key must not expire");
    project.warm_to("held");
    assert_eq!(redis.keys().len(), 50);

    let forced = project.run(&["warm", "--json", "--force"]).expect(0).reports();
    assert_eq!((counts(&forced[0]), redis.keys().len()), ([0, 0, 24, 26], 24));
}

#[test]
fn a_failure_keeps_the_last_good_data_new_keys_do_not_dilute_a_hold() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 100), Redis::start());
    let project = Project::new(&database, &redis, &items());
    project.warm();
    database.sql("update items set id = id + 1000");
    project.warm_to("held");
    project.warm_to("held");
    assert_eq!(redis.get("item:1"), item(1));
}

#[test]
fn a_failure_keeps_the_last_good_data_the_daemon_ends_a_hold_itself() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 100), Redis::start());
    let project = Project::new(&database, &redis, &format!("{}hold = '1s'", items()));
    let daemon = project.daemon();
    daemon.report("items", |report| report["status"] == "ok");
    database.sql("delete from items");
    let held = project.warm_to("held");
    let agreed = daemon.report("items", |report| report["trigger"] == "hold");
    assert_eq!((&agreed["status"], counts(&agreed)), (&"ok".into(), [0, 0, 0, 100]));
    assert!(
        crate::daemon::started(&agreed) - crate::daemon::started(&held)
            >= chrono::TimeDelta::seconds(1)
    );
}

#[test]
fn only_its_own_keys_are_removed() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 10), Redis::start());
    let project = Project::new(&database, &redis, &items());
    redis.run(&["MSET", "item:999", "the application's", "item:1:views", "7", "other", "x"]);
    project.warm();
    database.sql("delete from items where id = 10");
    assert_eq!(project.warm()["removed"], 1);

    // Once pruned, a key is no longer the job's.
    redis.run(&["SET", "item:10", "the application's"]);
    database.sql("delete from items");
    project.run(&["warm", "--force"]).expect(0);
    assert_eq!(redis.keys(), ["item:10", "item:1:views", "item:999", "other"]);
}

#[test]
fn only_its_own_keys_on_another_server_a_job_starts_afresh() {
    let (database, old, new) =
        (Database::with_items(Kind::Sqlite, 10), Redis::start(), Redis::start());
    let project = Project::new(&database, &old, &items());
    project.warm();
    database.sql("delete from items where id = 10");
    new.run(&["MSET", "item:1", "the application's", "item:10", "the application's"]);
    project.connect(&format!("url = '{}'", database.url()), &format!("url = '{}'", new.url()));
    project.run(&["plan", "--force"]).expect(0).says("0 to remove");
    assert_eq!(project.daemon().report("items", |_| true)["status"], "failed");
    project.run(&["warm", "--force"]).expect(0);
    assert_eq!(new.get("item:10").unwrap(), "the application's");
}

#[test]
fn only_its_own_keys_one_that_another_job_names_exactly_stays() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 10), Redis::start());
    let exact = "[jobs.top]\nquery = 'select 1 as id'\nkey = 'item:10'\nttl = 'never'";
    let project = Project::new(&database, &redis, &(items() + exact));
    project.run(&["warm", "--force"]).expect(0);
    database.sql("delete from items where id = 10");
    project.run(&["warm", "items"]).expect(0);
    assert!(redis.get("item:10").is_some());
}

#[test]
fn a_failure_keeps_the_last_good_data_a_run_that_finds_other_rows_does_not_end_a_hold() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 1000), Redis::start());
    let project = Project::new(&database, &redis, &format!("{}hold = '0s'", items()));
    project.warm();
    for (condition, status) in [("id <= 400", 1), ("id > 700", 1), ("id > 750", 0)] {
        project.jobs(&format!(
            "{}hold = '0s'",
            items().replace("from items", &format!("from items where {condition}"))
        ));
        project.run(&["warm"]).expect(status);
        assert_eq!(redis.keys().len(), if status == 0 { 250 } else { 1000 });
    }
}

#[test]
fn gentle_large_values_that_have_shrunk_are_read_a_few_at_a_time() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 200), Redis::start());
    let project = Project::new(
        &database,
        &redis,
        &items().replace("id, name", "id, hex(zeroblob(100000)) as name"),
    );
    project.warm();
    project.jobs(&items());
    let commands =
        crate::faults::record(&redis, || assert_eq!(counts(&project.warm()), [0, 200, 0, 0]));
    assert_eq!(
        commands
            .iter()
            .filter(|command| command.name == "MGET")
            .map(|command| command.words - 1)
            .max(),
        Some(2)
    );
}

#[test]
fn only_its_own_keys_a_refused_key_never_enters_the_ledger() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 10), Redis::start());
    let project = Project::new(&database, &redis, &items());
    redis.run(&["SET", "item:5", "the application's"]);
    project.warm_to("failed");
    project.jobs(&items().replace("item:", "warm:"));
    project.run(&["warm", "--force"]).expect(0);
    assert_eq!(redis.get("item:5").unwrap(), "the application's");
}

#[test]
fn only_its_own_keys_those_that_another_job_took_over_stay() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 10), Redis::start());
    let project = Project::new(&database, &redis, &items());
    project.warm();
    project
        .jobs(&(items().replace("item:", "thing:") + &items().replace("jobs.items", "jobs.heir")));
    project.run(&["warm", "heir"]).expect(0);
    project.run(&["warm", "items", "--force"]).expect(0);
    assert_eq!(redis.keys().len(), 20);
}

#[test]
fn only_its_own_keys_and_all_of_them_even_after_a_crash() {
    let (database, redis) = (Database::with_items(Kind::Postgres, 50_000), Redis::start());
    let stalling =
        "select id, case when id = 40000 then pg_sleep(30)::text else name end as name from items";
    let project =
        Project::new(&database, &redis, &items().replace("select id, name from items", stalling));
    let warm = project.start(&["warm"]);
    wait_for("the first keys", || redis.get("item:1000").is_some());
    warm.signal("KILL");
    warm.wait();

    project.jobs(&items().replace("from items", "from items where false"));
    project.run(&["warm", "--force"]).expect(0).says("waiting");
    assert_eq!(redis.keys(), [""; 0]);
    assert_eq!(
        crate::state::runs(&project, "items")[1].status,
        preheat::model::Status::Interrupted
    );
}

#[test]
fn only_its_own_keys_a_row_cannot_name_one_of_preheats() {
    let (database, redis) = (Database::new(Kind::Sqlite), Redis::start());
    let job = "[jobs.x]\nquery = \"select 'preheat:fence:y' as k\"\nkey = '{k}'\nttl = 'never'";
    Project::new(&database, &redis, job)
        .run(&["warm"])
        .expect(1)
        .says("`preheat:fence:y` is among preheat's own");
}

#[test]
fn gentle_no_command_is_unbounded() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 9000), Redis::start());
    let wide = "[jobs.wide]\nquery = 'select id, hex(zeroblob(20000)) || name as v from items where id % 90 = 0'\nkey = 'wide:{id}'\nttl = '1h'";
    let project = Project::new(&database, &redis, &(all_types(2, "1h") + wide));
    let commands = crate::faults::record(&redis, || {
        project.warm();
        database.sql("delete from items where id > 5000; update items set name = 'x' || name where id % 3 = 0");
        project.warm();
    });
    // A transaction holds the server as one command does.
    let (mut words, mut bytes, mut in_transaction) = (0, 0, false);
    for command in &commands {
        let unbounded = ["KEYS", "FLUSHALL", "FLUSHDB", "DEL", "HGETALL", "SMEMBERS"];
        assert!(!unbounded.contains(&command.name.as_str()), "{}", command.name);
        if !in_transaction {
            (words, bytes) = (0, 0);
        }
        (words, bytes) = (words + command.words, bytes + command.bytes);
        assert!(
            words <= 4000 && bytes <= 512 * 1024,
            "{words} words and {bytes} bytes up to {}",
            command.name
        );
        in_transaction = command.name == "MULTI" || in_transaction && command.name != "EXEC";
    }
    assert!(commands.iter().any(|command| command.bytes > 100_000));
}

#[test]
fn gentle_a_slow_cache_slows_the_read_and_loses_nothing() {
    let (database, redis) = (Database::with_items(Kind::Postgres, 1), Redis::start());
    let gate = Gate::close(&database);
    let query = "select n as id, md5(n::text) || md5(n::text) as name from (select generate_series(1, 500000) as n from gated) many";
    let project =
        Project::new(&database, &redis, &items().replace("select id, name from items", query));
    let warm = project.start(&["warm", "--json"]);
    gate.wait_until_reached();
    redis.run(&["CLIENT", "PAUSE", "9000", "WRITE"]);
    gate.open();

    // The rows are far more than any buffer between the two servers, so the query has to stall.
    let stalled = "select count(*) from pg_stat_activity where datname = current_database() and wait_event = 'ClientWrite'";
    let mut streak = 0;
    wait_for("the query to wait for preheat", || {
        streak = if database.sql(stalled) == "1" { streak + 1 } else { 0 };
        streak == 15
    });
    assert_eq!(redis.keys().len(), 0, "the stall is of the cache's making");
    redis.run(&["CLIENT", "UNPAUSE"]);
    let report = warm.wait().expect(0).reports().remove(0);
    assert_eq!((&report["rows"], counts(&report)), (&500_000.into(), [500_000, 0, 0, 0]));
    assert_eq!(redis.job_keys(), 500_000);
}
