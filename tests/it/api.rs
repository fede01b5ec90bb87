//! The HTTP interface's guards, and the commands that use it.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::MetadataExt;

use reqwest::Method;
use serde_json::{Value, json};

use crate::promises::Gate;
use crate::purges::serve;
use crate::support::api::{Api, expect};
use crate::support::database::{Database, Kind, PASSWORD};
use crate::support::project::{Project, Running, counts};
use crate::support::redis::Redis;
use crate::support::{tls, wait_for};
use crate::{ITEMS, items};

#[test]
fn every_route_refuses_a_missing_or_wrong_token_and_the_reader_changes_nothing() {
    let (database, redis) = (Database::with_items(Kind::Postgres, 5), Redis::start());
    let lookup = "lookup = 'select id, name from items where id = :id'\n";
    let project = Project::new(&database, &redis, &(items() + lookup + &crate::bloom::bloom("")));
    project.set("admin.reader_token = 'only-reads'");
    let (daemon, api) = serve(&project);
    assert!(
        api.token.len() == 64
            && project.path("state/token").metadata().unwrap().mode() & 0o777 == 0o600
    );

    let document: Value = api.bare(Method::GET, "/openapi.json").send().unwrap().json().unwrap();
    let mut guarded = 0;
    for (path, methods) in document["paths"].as_object().unwrap() {
        let is_bloom = path.contains("bloom");
        let body = if is_bloom { json!({"items": []}) } else { json!({"prefix": "item"}) };
        let path = path
            .replace("{name}", if is_bloom { "ids" } else { "items" })
            .replace("{key}", "item:1");
        for method in methods
            .as_object()
            .unwrap()
            .keys()
            .map(|method| method.to_uppercase().parse::<Method>().unwrap())
        {
            let request = || api.bare(method.clone(), &path).json(&body);
            if !path.starts_with("/v1") {
                wait_for("readiness", || request().send().unwrap().status() == 200);
                let text = request().send().unwrap().text().unwrap();
                assert!(
                    [PASSWORD, &api.token, "only-reads", "item:1"]
                        .iter()
                        .all(|secret| !text.contains(secret))
                );
                continue;
            }
            let longer = format!("{}0", api.token);
            expect(401, request().send().unwrap());
            expect(401, request().basic_auth(&api.token, Some(&api.token)).send().unwrap());
            for wrong in ["", "x", &api.token[..63], &longer] {
                expect(401, request().bearer_auth(wrong).send().unwrap());
            }
            let as_reader = request().bearer_auth("only-reads").send().unwrap().status();
            let only_reads = method == Method::GET || path.ends_with("/check");
            assert_eq!(as_reader, if only_reads { 200 } else { 403 }, "{path}");
            guarded += 1;
        }
    }
    assert_eq!((guarded, redis.keys().len()), (23, 6));
    assert_eq!((api.get("/v1/controls"), api.get("/v1/purges")), (json!([]), json!([])));
    let schemas = document.to_string();
    for name in
        schemas.split("#/components/schemas/").skip(1).map(|rest| rest.split('"').next().unwrap())
    {
        assert!(document["components"]["schemas"][name].is_object(), "{name} is not defined");
    }
    daemon.stop().hides(&api.token).hides("only-reads").hides(PASSWORD);
}

#[test]
fn bad_requests_are_refused_with_their_cause() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 5), Redis::start());
    let project = Project::new(&database, &redis, &items());
    let (_daemon, api) = serve(&project);
    let keys = |count| Vec::from_iter((0..count).map(|n: u32| n.to_string()));
    for (status, body, words) in [
        (400, json!({}), "exactly one"),
        (400, json!({"keys": ["a"], "prefix": "a"}), "exactly one"),
        (400, json!({"keys": []}), "must not be empty"),
        (400, json!({"prefix": ""}), "must not be empty"),
        (400, json!({"tags": [""]}), "must not be empty"),
        (400, json!({"prefix": "item", "dryrun": true}), "unknown field `dryrun`"),
        (400, json!({"prefix": "item", "mode": "soft"}), "`delete` or `refresh`"),
        (400, json!({"keys": keys(10_001)}), "at most 10000"),
        (404, json!({"job": "absent"}), "no job `absent`"),
        (413, json!({"prefix": "x".repeat(2 << 20)}), "2 MiB"),
    ] {
        let problem = api.purge_to(status, body);
        assert!(
            problem["detail"].as_str().unwrap().contains(words) && problem["status"] == status,
            "{problem}"
        );
    }
    api.purge(json!({"keys": keys(10_000)}));
    for (status, path) in [
        (404, "/v1/nothing"),
        (404, "/v1/jobs/absent/run"),
        (405, "/v1/jobs"),
        (400, "/v1/jobs/items/run?wait=maybe"),
        (400, "/v1/jobs/items/pause?for=5"),
    ] {
        api.post(path, status);
    }
    project.run(&["purge"]).expect(2);
    project.run(&["purge", "--prefix", ""]).expect(2).says("must not be empty");
    assert_eq!(redis.keys().len(), 5);
}

#[test]
fn slow_clients_are_cut_off() {
    let project = Project::empty();
    project.write(
        "preheat.toml",
        format!("admin.listen = '127.0.0.1:{}'\nadmin.token = 't'", project.port),
    );
    let _daemon = project.daemon();
    let clients = [
        "",
        "GET /healthz HTTP/1.1\r\nhost",
        "POST /v1/purge HTTP/1.1\r\nauthorization: Bearer t\r\ncontent-length: 9\r\n\r\n{",
    ]
    .map(|start| {
        let mut client = TcpStream::connect(("127.0.0.1", project.port)).unwrap();
        client.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
        client.write_all(start.as_bytes()).unwrap();
        client
    });
    let answers = clients.map(|mut client| {
        let mut answer = String::new();
        client.read_to_string(&mut answer).unwrap();
        answer
    });
    assert!(answers[2].starts_with("HTTP/1.1 408"), "{answers:?}");
}

#[test]
fn https_is_spoken_and_the_commands_trust_only_its_certificate() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 5), Redis::start());
    let project = Project::new(&database, &redis, &items());
    let [ca, ..] = tls::issue(&project.path(""));
    project.set("admin.tls_cert = 'cert.pem'\nadmin.tls_key = 'key.pem'");
    let (_daemon, api) = serve(&project);
    project.run(&["status"]).expect(0).says("items");
    let trusting = reqwest::blocking::Client::builder().no_proxy();
    let trusting = trusting
        .tls_certs_only(reqwest::Certificate::from_pem(&std::fs::read(ca).unwrap()))
        .build()
        .unwrap();
    assert_eq!(
        trusting.get(api.base.replace("http", "https") + "/healthz").send().unwrap().status(),
        200
    );
    assert!(api.bare(Method::GET, "/healthz").send().is_err());

    tls::issue(&project.path(""));
    project.run(&["status"]).expect(1).says("not the one in `tls_cert`");
}

#[test]
fn jobs_are_shown_run_and_cancelled_and_each_control_is_recorded() {
    let (database, redis) = (Database::with_items(Kind::Postgres, 5), Redis::start());
    Gate::close(&database).open();
    let project = Project::new(
        &database,
        &redis,
        &format!("{}ttl = '2h'\nevery = '1h'", ITEMS.replace("from items", "from gated")),
    );
    project.run(&["status"]).expect(1).says("the daemon makes it");
    let (daemon, api) = serve(&project);
    let job = api.get("/v1/jobs/items");
    assert_eq!((&job["state"], counts(&job["last_run"])), (&"idle".into(), [5, 0, 0, 0]));
    assert_eq!(project.run(&["status", "--json", "--check"]).expect(0).reports(), [job]);
    project.run(&["status"]).expect(0).says("NEXT RUN").says(" in ");
    project.run(&["status", "itmes"]).expect(2).says("did you mean `items`?");
    project.run(&["cancel", "items"]).expect(1).says("not running");

    let gate = Gate::close(&database);
    let waiting = project.start(&["trigger", "it*", "--wait", "--json"]);
    gate.wait_until_reached();
    assert_eq!(api.get("/v1/jobs/items")["current_run"]["trigger"], "manual");
    project.run(&["cancel", "items"]).expect(0);
    assert_eq!(waiting.wait().expect(1).reports()[0]["status"], "cancelled");
    wait_for("the query to end", || database.sessions_running("gated").is_empty());
    gate.open();
    project.run(&["status", "--check"]).expect(1);

    database.sql("delete from items where id > 1");
    project.run(&["trigger", "items", "--wait"]).expect(1).says("4 held");
    assert_eq!(api.get("/v1/jobs/items")["state"], "held");
    project.run(&["trigger", "items", "--force"]).expect(0);
    daemon.report("items", |report| report["removed"] == 4);
    let runs = project.run(&["runs", "items", "--json"]).expect(0).reports();
    assert_eq!(
        runs.iter().map(|run| &run["status"]).collect::<Vec<_>>(),
        ["ok", "held", "cancelled", "ok"]
    );
    project.run(&["runs", "items"]).expect(0).says("the run was cancelled");

    api.purge(json!({"keys": ["item:1"]}));
    let controls = api.get("/v1/controls");
    assert_eq!(
        controls.as_array().unwrap().iter().map(|control| &control["action"]).collect::<Vec<_>>(),
        ["forced run", "run", "cancel", "run", "cancel"]
    );
    for record in [&controls[0], &api.get("/v1/purges")[0]] {
        assert!(
            record["role"] == "admin"
                && record["address"].as_str().unwrap().starts_with("127.0.0.1:")
                && record["at"].is_string()
        );
    }
    let metrics = api.bare(Method::GET, "/metrics").send().unwrap().text().unwrap();
    for line in [
        r#"preheat_runs_total{job="items",status="held"} 1"#,
        r#"preheat_purges_total{selector="keys",outcome="applied"} 1"#,
        r#"preheat_job_healthy{job="items"} 1"#,
    ] {
        assert!(metrics.contains(line), "{line} is not in {metrics}");
    }
    daemon.stop();
    project.run(&["status"]).expect(1).says("cannot reach the daemon");
}

#[test]
fn a_pause_survives_a_restart_and_can_end_by_itself() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 5), Redis::start());
    let other = items().replace("item", "thing").replace("from things", "from items");
    let project = Project::new(
        &database,
        &redis,
        &format!("{}every = '100ms'\n{other}every = '100ms'", items()),
    );
    let daemon = project.daemon();
    project.run(&["pause", "items"]).expect(0);
    daemon.stop();

    let daemon = project.daemon();
    wait_for("the other job's runs", || daemon.so_far().reports_of("things").len() > 3);
    assert_eq!(
        (
            daemon.so_far().reports_of("items").len(),
            &Api::of(&project).get("/v1/jobs/items")["state"]
        ),
        (0, &"paused".into())
    );
    project.run(&["resume", "items", "--source", "db"]).expect(0);
    daemon.report("items", |_| true);

    let paused = project
        .run(&["pause", "items", "--for", "1 second", "--json"])
        .expect(0)
        .reports()
        .remove(0);
    let end: chrono::DateTime<chrono::Utc> =
        paused["paused_until"].as_str().unwrap().parse().unwrap();
    daemon.report("items", |report| crate::daemon::started(report) >= end);
}

#[test]
fn explain_tells_all_that_is_known_of_a_key() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 5), Redis::start());
    let project = Project::new(
        &database,
        &redis,
        &format!("{}ttl = '1h'", ITEMS.replace("item:{id}", "a/b?{name}")),
    );
    let (_daemon, api) = serve(&project);
    let explain = |key| project.run(&["explain", "--json", key]).expect(0).reports().remove(0);
    let fresh = explain("a/b?item 1");
    assert!(
        fresh["job"] == "items" && fresh["matches"] == true && fresh["last_purge"].is_null(),
        "{fresh}"
    );
    assert!(fresh["ttl_ms"].as_u64() > Some(3_000_000) && fresh["next_refresh"].is_string());

    database.sql("update items set id = 9 where id = 1; delete from items where id = 2");
    redis.run(&["DEL", "a/b?item 3"]);
    let comparisons =
        ["a/b?item 1", "a/b?item 2", "a/b?item 3"].map(|key| explain(key)["comparison"].clone());
    assert_eq!(comparisons, ["different", "no_row", "missing"]);
    api.purge(json!({"prefix": "a/"}));
    assert_eq!(explain("a/b?item 2")["last_purge"]["prefix"], "a/");
    project
        .run(&["explain", "other"])
        .expect(0)
        .says("none makes keys of this shape")
        .says("not there");
}

#[test]
fn the_commands_need_only_the_admin_settings() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 5), Redis::start());
    let project = Project::new(&database, &redis, &items());
    project.connect("url = '${DATABASE}'", &format!("url = '{}'", redis.url()));
    let daemon =
        Running::start(project.command(&["run", "--json"]).env("DATABASE", database.url()));
    daemon.report("items", |_| true);
    project.jobs("half an edit");
    project.run(&["status"]).expect(0).says("items");
}
