//! SIGHUP.

use reqwest::Method;
use serde_json::json;

use crate::daemon::small;
use crate::promises::Gate;
use crate::purges::serve;
use crate::support::api::Api;
use crate::support::database::{Database, Kind};
use crate::support::project::Project;
use crate::support::redis::Redis;
use crate::support::wait_for;
use crate::{item, items};

#[test]
fn new_and_edited_jobs_run_and_the_others_are_left_alone() {
    let (database, redis, second) =
        (Database::with_items(Kind::Sqlite, 3), Redis::start(), Redis::start());
    let job = |name, ttl| small(name, &format!("ttl = '{ttl}'\ncaches = 'main'"));
    let project = Project::new(
        &database,
        &redis,
        &(job("same", "never") + &job("edited", "never") + &job("removed", "never")),
    );
    let (daemon, api) = serve(&project);
    let mut events = api.events("");
    let added =
        format!("[caches.second]\nurl = '{}'\n{}caches = 'second'\n", second.url(), items());
    project.jobs(&(job("same", "never") + &job("edited", "1h") + &added));
    daemon.reload();
    for job in ["edited", "items"] {
        assert_eq!(daemon.report(job, |_| true)["trigger"], "reload");
    }
    assert!(redis.call::<i64>(&["TTL", "edited"]) > 0);
    assert_eq!(api.get("/v1/jobs/removed")["state"], "orphaned");
    assert_eq!(events.next().unwrap()["job"], "items", "the stream stays open");

    // The new cache is purged and watched like any other.
    assert_eq!(api.purge(json!({"keys": ["item:1"]}))["removed"], 1);
    wait_for("the key to be back", || second.get("item:1") == item(1));
    second.run(&["FLUSHALL"]);
    daemon.report("items", |report| report["trigger"] == "cache_lost");
    assert!(daemon.stop().reports_of("same").is_empty());
}

#[test]
fn a_bad_configuration_is_reported_and_the_old_one_stays() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 3), Redis::start());
    let project = Project::new(&database, &redis, &items());
    let (daemon, api) = serve(&project);
    project.jobs(&items().replace("ttl", "tll"));
    daemon.reload().says("unknown key `tll`").says("jobs/all.toml:4:1").says("the old one stays");
    assert!(api.metrics().contains("preheat_config_reload_ok 0"));
    project.run(&["trigger", "items", "--wait"]).expect(0);

    project.jobs(&items());
    daemon.reload();
    assert!(api.metrics().contains("preheat_config_reload_ok 1"));
    project.set("namespace = 'other'");
    daemon.reload().says("`namespace` cannot change while the daemon runs");
}

#[test]
fn runs_under_way_finish_and_one_that_was_due_is_not_lost() {
    let (database, redis) = (Database::with_items(Kind::Postgres, 3), Redis::start());
    let gate = Gate::close(&database);
    let gated = items().replace("from items", "from gated");
    let removed = small("removed", "ttl = 'never'").replace("1 as id", "count(*) as id from gated");
    let waiting = small("waiting", "ttl = 'never'\npriority = -1");
    let project = Project::new(&database, &redis, &format!("{gated}{removed}{waiting}"));
    project.set("max_concurrent_runs = 2");
    let daemon = project.daemon();
    wait_for("both queries", || database.sessions_running("gated").len() == 2);
    project.jobs(&format!("{}{waiting}", gated.replace("id, name", "id")));
    daemon.reload();
    gate.open();
    daemon.report("items", |report| report["updated"] == 3);
    daemon.report("waiting", |_| true);
    let reports = daemon.stop().reports();
    assert!(reports.len() == 4 && reports.iter().all(|report| report["status"] == "ok"));
    assert_eq!(redis.get("item:1").unwrap(), r#"{"id":1}"#);
}

#[test]
fn a_new_token_ends_the_old_one_and_its_streams() {
    let project = Project::new(&Database::new(Kind::Sqlite), &Redis::start(), "");
    project.set("admin.token_file = 'token'");
    project.write("token", "first");
    let (daemon, mut api) = (project.daemon(), Api::of(&project));
    api.token = "first".into();
    let stream = api.request(Method::GET, "/v1/events").send().unwrap();
    project.write("token", "second");
    daemon.reload();
    assert!(stream.text().is_ok());
    assert_eq!(api.request(Method::GET, "/v1/jobs").send().unwrap().status(), 401);
    project.run(&["status"]).expect(0);
}

#[test]
fn the_check_before_a_reload_needs_no_secrets() {
    let project = Project::empty();
    project.connect("url = 'postgres://${NOT_SET}@db/shop'", "url_file = 'nowhere'");
    project.jobs(&items());
    project.run(&["check"]).expect(78);
    project.run(&["check", "--without-secrets"]).expect(0);
    project.jobs(&items().replace("{id}", "{di}"));
    project.run(&["check", "--without-secrets"]).expect(78).says("{di}").hides("NOT_SET");
}
