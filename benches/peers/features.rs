//! What the other parts leave out, by command and by HTTP, on a job whose keys have tags.

use std::time::Duration;

use reqwest::Method;
use serde_json::{Value, json};

use crate::support::api::Api;
use crate::support::database::Database;
use crate::support::project::counts;
use crate::support::redis::{Setup, programs, version};
use crate::support::wait_for;
use crate::{medians, timed};

const JOB: &str =
    "[jobs.products]\nquery = 'select * from products'\nkey = 'product:{id}'\nttl = '1h'
tags = ['stock:{stock}']\n";

pub fn run(database: &Database, rows: u64) {
    let redis = Setup { program: programs().pop().unwrap(), ..Setup::node() }.start();
    let project = crate::project(database, &redis, "never");
    println!("\n{}, {rows} keys, in milliseconds\n", version(&redis.setup.program));
    println!("| What | Command | HTTP |\n|---|---|---|");
    let millis = |arguments: &[&str]| timed(|| project.run(arguments).expect(0)).0 * 1e3;
    let once = |what: &str, arguments: &[&str]| println!("| {what} | {:.0} | |", millis(arguments));

    project.jobs(JOB);
    once("`check --connect`", &["check", "--connect"]);
    once("`init`", &["init", &crate::url(database), "--config", "first/preheat.toml"]);
    once("`plan`, cold", &["plan"]);
    project.warm();
    once("`plan`, unchanged", &["plan"]);

    let (daemon, api) = (project.daemon(), Api::of(&project));
    // A purge is followed by a read of its keys, which is not to slow the next.
    let settle = || {
        wait_for("every key to be back", || {
            std::thread::sleep(Duration::from_millis(300));
            api.get("/v1/jobs/products")["state"] == "idle" && redis.job_keys() == rows
        });
    };
    let both = |what: &str, line: &str, ask: &dyn Fn() -> Value| {
        let arguments = Vec::from_iter(line.split_whitespace());
        let [command, http] = medians(|| {
            settle();
            let command = millis(&arguments);
            settle();
            [command, timed(ask).0 * 1e3]
        });
        println!("| {what} | {command:.0} | {http:.0} |");
    };
    both("`status`", "status", &|| api.get("/v1/jobs"));
    both("`explain`", "explain product:77", &|| api.get("/v1/explain/product:77"));
    let thousand = Vec::from_iter((1..=rows.min(1000)).map(|id| format!("product:{id}")));
    for (what, flags, body) in [
        ("a key", "--key product:77".into(), json!({"keys": ["product:77"]})),
        (
            "a key, with `refresh`",
            "--key product:77 --refresh".into(),
            json!({"keys": ["product:77"], "mode": "refresh"}),
        ),
        ("1,000 keys", format!("--key {}", thousand.join(" --key ")), json!({"keys": thousand})),
        ("a tag of a 500th", "--tag stock:77".into(), json!({"tags": ["stock:77"]})),
        ("a prefix of a 900th", "--prefix product:777".into(), json!({"prefix": "product:777"})),
        (
            "the job, as a dry run",
            "--job products --dry-run".into(),
            json!({"job": "products", "dry_run": true}),
        ),
        ("the job", "--job products".into(), json!({"job": "products"})),
    ] {
        both(&format!("Purging {what}"), &format!("purge {flags}"), &|| api.purge(body.clone()));
    }
    settle();
    for path in ["/v1/jobs/products/expiries", "/metrics"] {
        let ask =
            || api.request(Method::GET, path).send().unwrap().error_for_status().unwrap().bytes();
        println!("| `{path}` | | {:.0} |", medians(|| [timed(ask).0 * 1e3])[0]);
    }
    daemon.stop();

    project.jobs(&JOB.replace("from products", "from products where id % 5 < 3"));
    let (seconds, report) = timed(|| project.warm());
    assert_eq!(counts(&report)[3], rows / 5 * 2);
    println!("| A run that removes 40% | {:.0} | |", seconds * 1e3);
    for (what, setting) in [
        ("`backup`", "backup = { key = 'stale:product:{id}', ttl = '7d' }"),
        ("`lookup`", "lookup = 'select * from products where id = :id'"),
    ] {
        redis.run(&["FLUSHALL"]);
        let project = crate::project(database, &redis, "1h");
        project.jobs(&format!("{JOB}{setting}"));
        for run in ["cold", "unchanged"] {
            println!("| A run with a {what}, {run} | {:.0} | |", timed(|| project.warm()).0 * 1e3);
        }
    }
}
