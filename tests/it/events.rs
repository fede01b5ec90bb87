//! Promise 5, and each way that events are delivered.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use base64::Engine;
use hmac::{KeyInit, Mac};
use reqwest::Method;
use serde_json::{Value, json};

use crate::purges::serve;
use crate::support::api::{self, Api};
use crate::support::database::{Database, Kind};
use crate::support::project::Project;
use crate::support::redis::{Redis, Setup};
use crate::support::wait_for;
use crate::{item, items};

#[expect(dead_code, reason = "its main is for people")]
#[path = "../../examples/local_cache.rs"]
mod local_cache;

/// The events in the Redis stream.
pub fn stream(redis: &Redis) -> Vec<Value> {
    let entries: Vec<(String, (String, String))> =
        redis.call(&["XRANGE", "preheat:invalidations", "-", "+"]);
    let event = |(id, (field, json)): (String, (String, String))| {
        let event: Value = serde_json::from_str(&json).unwrap();
        assert_eq!((id, field.as_str()), (format!("{}-0", event["version"]), "event"));
        event
    };
    entries.into_iter().map(event).collect()
}

#[track_caller]
fn assert_chain(events: &[Value]) {
    for pair in events.windows(2) {
        assert!(
            pair[1]["previous"] == pair[0]["version"]
                && pair[1]["version"].as_i64() > pair[0]["version"].as_i64(),
            "{pair:?}"
        );
    }
}

fn state_sql(project: &Project, sql: &str) {
    rusqlite::Connection::open(project.path("state/preheat.db"))
        .unwrap()
        .execute_batch(sql)
        .unwrap();
}

#[test]
fn every_change_is_announced_on_the_stream_the_channel_and_by_http() {
    for setup in [Setup::node(), Setup::cluster()] {
        let (database, redis) = (Database::with_items(Kind::Sqlite, 1500), setup.start());
        let project = Project::new(&database, &redis, &items());
        let mut subscriber = redis.nodes[0].connect();
        let mut channel = subscriber.as_pubsub();
        channel.subscribe("preheat:invalidations").unwrap();

        let first = project.warm();
        assert_eq!(stream(&redis).len(), 1, "warm needs no daemon to announce");
        let (_daemon, api) = (project.daemon(), Api::of(&project));
        let mut live = api.events("");
        assert_eq!(
            api.post("/v1/jobs/items/run?wait=true", 200)["version"],
            first["version"],
            "nothing changed"
        );
        database.sql("update items set name = 'new' where id = 1; delete from items where id = 2");
        let second = api.post("/v1/jobs/items/run?wait=true", 200);
        let purge = api.purge(json!({"keys": ["item:2", "other"]}));
        let prefix = api.purge(json!({"prefix": "app:"}));

        let [first, second, purge, prefix] =
            [first, second, purge, prefix].map(|answer| answer["version"].clone());
        let expected = [
            json!({"version": first, "previous": 0, "reason": "refresh", "job": "items", "prefix": "item:"}),
            json!({"version": second, "previous": first, "reason": "refresh", "job": "items", "keys": ["item:1", "item:2"]}),
            json!({"version": purge, "previous": second, "reason": "purge", "job": "items", "keys": ["item:2", "other"]}),
            json!({"version": prefix, "previous": purge, "reason": "purge", "job": null, "prefix": "app:"}),
        ];
        for event in &expected {
            assert_eq!(
                serde_json::from_slice::<Value>(channel.get_message().unwrap().get_payload_bytes())
                    .unwrap(),
                *event
            );
        }
        assert_eq!(stream(&redis), expected);
        assert!(live.by_ref().take(3).eq(expected[1..].iter().cloned()));
        assert!(api.events(&format!("?after={second}")).take(2).eq(expected[2..].iter().cloned()));
        let resumed = api
            .request(Method::GET, "/v1/events?after=0")
            .header("Last-Event-ID", purge.to_string());
        assert_eq!(api::events(resumed).next().unwrap(), expected[3]);

        let command = project.start(&["events", "--json", "--after", "0"]);
        wait_for("the command's events", || command.so_far().reports() == expected);
    }
}

#[test]
fn an_event_follows_the_write_that_it_announces() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 5), Redis::start());
    let project = Project::new(&database, &redis, &items());
    let (_daemon, api) = serve(&project);
    let mut events = api.events("");
    for round in 0..30 {
        database.sql(&format!("update items set name = 'v{round}.' where id = 1"));
        let purging = api.clone();
        let mode = ["delete", "refresh"][round % 2];
        let answer =
            std::thread::spawn(move || purging.purge(json!({"keys": ["item:1"], "mode": mode})));
        events.find(|event| event["reason"] == "purge").unwrap();
        assert!(redis.get("item:1").is_none_or(|value| value.contains(&format!("v{round}."))));
        answer.join().unwrap();
    }
}

#[test]
fn versions_only_rise_through_a_crash_a_flush_and_a_clock_set_back() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 5), Redis::start());
    let project = Project::new(&database, &redis, &items());
    let (daemon, api) = serve(&project);
    let purge = || api.purge(json!({"keys": ["other"]}))["version"].clone();
    let mut answered = vec![purge()];
    daemon.signal("KILL");
    daemon.wait();
    // Versions were last given out a year ahead of what the clock now says.
    state_sql(&project, "update preheat_clock set version = version + 31536000000000");
    let daemon = project.daemon();
    answered.push(purge());
    redis.run(&["FLUSHALL"]);
    answered.extend([purge(), purge()]);

    let last = answered[3].as_i64();
    let mut events = api.events("?after=0");
    let mut all: Vec<_> =
        events.by_ref().take_while(|event| event["version"].as_i64() < last).collect();
    wait_for("the stream", || stream(&redis).iter().any(|event| event["version"].as_i64() == last));
    daemon.stop();
    let after_flush = stream(&redis);
    assert_chain(&after_flush);
    all.extend(after_flush.iter().filter(|event| event["version"].as_i64() >= last).cloned());
    assert_chain(&all);
    assert!(answered.iter().all(|version| all.iter().any(|event| event["version"] == *version)));

    // Even without the state database they go on, and readers are told to drop everything.
    std::fs::remove_dir_all(project.path("state")).unwrap();
    database.sql("update items set name = 'new'");
    let _daemon = project.daemon();
    wait_for("an event above the last", || stream(&redis).len() > after_flush.len());
    assert_eq!(stream(&redis)[after_flush.len()]["prefix"], "");
}

#[test]
fn a_run_that_dies_is_followed_by_an_event_for_its_whole_job() {
    let (database, redis) = (Database::with_items(Kind::Postgres, 20_000), Redis::start());
    let stalling =
        "select id, case when id = 20000 then pg_sleep(30)::text else name end as name from items";
    let project =
        Project::new(&database, &redis, &items().replace("select id, name from items", stalling));
    let warm = project.start(&["warm"]);
    wait_for("the first keys", || redis.get("item:1").is_some());
    warm.signal("KILL");
    warm.wait();
    project.jobs(&items().replace("from items", "from nowhere"));
    let (_daemon, api) = (project.daemon(), Api::of(&project));
    assert_eq!(api.events("?after=0").next().unwrap()["prefix"], "item:");
}

#[test]
fn a_reader_of_a_version_no_longer_kept_is_told_to_drop_everything() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 5), Redis::start());
    let project = Project::new(&database, &redis, &items());
    let first = project.warm()["version"].as_i64().unwrap();
    for _ in 0..2 {
        project.run(&["purge", "--direct", "--key", "other"]).expect(0);
    }
    let last = stream(&redis)[2]["version"].as_i64().unwrap();
    crate::state::with_state(&project, async |state| {
        state.trim(chrono::Utc::now()).await.unwrap();
        assert_eq!(state.events_after(0).await.unwrap().len(), 3, "they are young");
        state.trim(chrono::Utc::now() + chrono::TimeDelta::hours(25)).await.unwrap();
        assert!(state.purges_before(i64::MAX, 9).await.unwrap().is_empty());
    });
    let (_daemon, api) = (project.daemon(), Api::of(&project));
    for after in [0, first, last * 2] {
        let reset = json!({"version": last, "previous": after, "reason": "purge", "job": null, "prefix": ""});
        assert_eq!(api.events(&format!("?after={after}")).next().unwrap(), reset);
    }
}

#[test]
fn the_stream_is_capped() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 5), Redis::start());
    let project = Project::new(&database, &redis, &items());
    let (_daemon, api) = serve(&project);
    let last = (0..700).fold(Value::Null, |_, _| api.purge(json!({"keys": ["x".repeat(3000)]})));
    wait_for("the last event", || stream(&redis).last().unwrap()["version"] == last["version"]);
    assert!((500..650).contains(&stream(&redis).len()));
}

/// A request that a receiver got: its id and time as they are signed, its signature and its body.
type Delivery = (String, String, String);

/// Refuses its first `refusals` requests, and keeps the others.
fn receiver(refusals: usize) -> (String, Arc<Mutex<Vec<Delivery>>>) {
    let (listener, got) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(Vec::new())));
    let (url, keep) =
        (format!("http://{}/hook/s3cret-path", listener.local_addr().unwrap()), got.clone());
    std::thread::spawn(move || {
        for (count, stream) in listener.incoming().enumerate() {
            let mut stream = BufReader::new(stream.unwrap());
            let head: Vec<_> = stream
                .by_ref()
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let header = |name| {
                head.iter().find_map(|line| line.strip_prefix(name)).unwrap_or("0").to_owned()
            };
            let mut body = vec![0; header("content-length: ").parse().unwrap()];
            stream.read_exact(&mut body).unwrap();
            if count >= refusals {
                let signed =
                    format!("{}.{}", header("webhook-id: "), header("webhook-timestamp: "));
                keep.lock().unwrap().push((
                    signed,
                    header("webhook-signature: "),
                    String::from_utf8(body).unwrap(),
                ));
            }
            let status = if count < refusals { 500 } else { 204 };
            _ = write!(
                stream.get_mut(),
                "HTTP/1.1 {status} x\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"
            );
        }
    });
    (url, got)
}

#[test]
fn webhooks_are_signed_retried_and_in_order_and_a_dead_one_delays_no_other() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 5), Redis::start());
    let ((url, got), dead) = (receiver(3), TcpListener::bind("127.0.0.1:0").unwrap());
    let hooks = format!(
        "[webhooks.dead]\nurl = 'http://{}'\nsecret = 'x'\n[webhooks.app]\nurl = '{url}'\nsecret = 'whsec_a2V5'\n",
        dead.local_addr().unwrap()
    );
    let project = Project::new(&database, &redis, &(items() + &hooks));
    let (daemon, api) = serve(&project);
    let mut versions: Vec<_> =
        (0..5).map(|_| api.purge(json!({"keys": ["other"]}))["version"].clone()).collect();
    wait_for("the deliveries", || got.lock().unwrap().len() == 5);
    daemon.stop().says("it answered 500").hides("s3cret-path").hides("a2V5");

    let offline = project.run(&["purge", "--direct", "--json", "--key", "other"]).expect(0);
    versions.push(offline.reports()[0]["version"].clone());
    let _daemon = project.daemon();
    wait_for("what happened meanwhile", || got.lock().unwrap().len() >= 6);
    for ((signed, signature, body), version) in got.lock().unwrap().iter().zip(versions) {
        assert!(
            serde_json::from_str::<Value>(body).unwrap()["version"] == version
                && signed.starts_with(&format!("{version}."))
        );
        let mac = hmac::Hmac::<sha2::Sha256>::new_from_slice(b"key")
            .unwrap()
            .chain_update(format!("{signed}.{body}"));
        assert_eq!(
            *signature,
            format!("v1,{}", base64::prelude::BASE64_STANDARD.encode(mac.finalize().into_bytes()))
        );
    }
}

#[test]
fn the_example_application_follows_events_and_recovers_from_a_gap() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 5), Redis::start());
    let project = Project::new(&database, &redis, &items());
    project.warm();
    let (cache, mut connection) = (local_cache::LocalCache::default(), redis.nodes[0].connect());
    let mut follow_and_read = || {
        cache.follow(&mut connection).unwrap();
        ["item:1", "item:2", "item:3"].map(|key| cache.get(&mut connection, key).unwrap())
    };
    let purge = |key| project.run(&["purge", "--direct", "--key", key]).expect(0);
    assert_eq!(follow_and_read(), [item(1), item(2), item(3)]);

    redis.run(&["DEL", "item:3"]);
    purge("item:1");
    assert_eq!(follow_and_read(), [None, item(2), item(3)], "the others come from its own memory");

    purge("item:2");
    redis.run(&["XTRIM", "preheat:invalidations", "MAXLEN", "0"]);
    purge("other");
    assert_eq!(follow_and_read(), [None, None, None]);
}
