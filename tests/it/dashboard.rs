//! The dashboard in a real browser, and the routes that are there for it.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use reqwest::Method;

use crate::items;
use crate::promises::Gate;
use crate::support::api::Api;
use crate::support::database::{Database, Kind};
use crate::support::process::{client, program, signal};
use crate::support::project::Project;
use crate::support::redis::Redis;

const MARKUP: &str = "<img src=x onerror=alert(1)><b>";

#[test]
fn an_operator_signs_in_watches_a_run_purges_and_sees_the_event() {
    let (database, redis) = (Database::with_items(Kind::Postgres, 200), Redis::start());
    database.sql(&format!("update items set name = '{MARKUP}' where id = 1; update items set name = 'changed' where id = 2"));
    let gate = Gate::close(&database);
    gate.open();
    let soon = (chrono::Utc::now() + chrono::TimeDelta::minutes(30)).to_rfc3339();
    let jobs = format!(
        "[jobs.items]\nquery = 'select id, name from items where pass()'\nkey = 'item:{{name}}'\nttl = '2d'\njitter = '0s'
         every = '1d'\npeaks = [{{ at = '{soon}', lasts = '10m' }}]
         [jobs.ids]\ntype = 'bloom'\nquery = 'select id from items'\nkey = 'ids'\ngrace = '0s'
         [jobs.twice]\nquery = 'select name from items, generate_series(1, 2) where id = 1'\nkey = 'twice:{{name}}'\nttl = '1h'"
    );
    let project = Project::new(&database, &redis, &jobs);
    project.set("admin.reader_token = 'looking'");
    let (mut daemon, api) = (Some(project.daemon()), Api::of(&project));
    ["items", "ids", "twice"]
        .iter()
        .for_each(|job| _ = daemon.as_ref().unwrap().report(job, |_| true));
    assert_eq!(project.run(&["dashboard"]).stdout, format!("{}/#token={}\n", api.base, api.token));

    let mut node = client("node");
    node.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/dashboard.js")).arg(program(&[
        "chromium",
        "chromium-browser",
        "google-chrome",
    ]));
    node.args([&format!("{}/", api.base), &api.token, "looking", MARKUP]);
    let mut node = node.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut closed, mut asked) = (None, 0);
    for request in BufReader::new(node.stdout.take().unwrap()).lines().map(Result::unwrap) {
        match &*request {
            "close the gate" => {
                database.sql("update items set id = 777 where id = 2");
                closed = Some(Gate::close(&database));
            }
            "open the gate" => closed.take().unwrap().open(),
            "the key is still there" => assert!(redis.get(&format!("item:{MARKUP}")).is_some()),
            "the key is gone" => assert!(redis.get(&format!("item:{MARKUP}")).is_none()),
            "stop the cache" => signal(redis.nodes[0].server.pid, "KILL"),
            "stop the daemon" => drop(daemon.take()),
            other => panic!("the script says: {other}"),
        }
        asked += 1;
        writeln!(node.stdin.as_ref().unwrap()).unwrap();
    }
    assert!(node.wait().unwrap().success() && asked == 6);
}

#[test]
fn the_page_needs_no_token_and_the_routes_behind_it_tell_what_is_to_come() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 5000), Redis::start());
    let job = items().replace("never", "1h")
        + "every = '10m'\npeaks = [{ cron = '0 */6 * * *', lasts = '1s', lead = '1s' }]";
    let project = Project::new(&database, &redis, &job);
    let (daemon, api) = (project.daemon(), Api::of(&project));
    daemon.report("items", |report| report["status"] == "ok");
    let page = api.bare(Method::GET, "/").send().unwrap();
    assert!(
        page.headers()["content-security-policy"]
            .to_str()
            .unwrap()
            .starts_with("default-src 'none'; script-src 'self';")
    );

    let day = api.get("/v1/jobs/items/schedule?for=1d");
    let count = |field: &str| day[field].as_array().unwrap().len();
    assert!((140..=152).contains(&count("runs")) && (4..=5).contains(&count("peaks")), "{day}");
    assert_eq!(
        [&day["has_more"], &api.get("/v1/jobs/items/schedule?for=7d")["has_more"]],
        [false, true]
    );

    project.run(&["pause", "items"]).expect(0);
    redis.run(&["EVAL", "for id = 1, 1000 do redis.call('DEL', 'item:' .. id); redis.call('PERSIST', 'item:' .. id + 1000) end", "0"]);
    let expiries = api.get("/v1/jobs/items/expiries");
    assert_eq!(["keys", "sampled"].map(|field| expiries[field].as_u64().unwrap()), [5000, 1250]);
    assert!(
        ["missing", "never"]
            .iter()
            .all(|field| (245..=255).contains(&expiries[field].as_u64().unwrap())),
        "{expiries}"
    );
    let ttls = Vec::from_iter(
        expiries["ttls_ms"].as_array().unwrap().iter().map(|ttl| ttl.as_u64().unwrap() / 1000),
    );
    assert!(
        ttls.is_sorted()
            && ttls[0] > 3300
            && (300..=361).contains(&(ttls[ttls.len() - 1] - ttls[0]))
    );
}
