//! Each stated limit, at its edge and just past it, under a cap on memory.

use std::process::Command;

use reqwest::Method;
use serde_json::{Value, json};

use crate::support::api::Api;
use crate::support::database::{Database, Kind};
use crate::support::memcached::Memcached;
use crate::support::project::{Project, Running};
use crate::support::proxy::Proxy;
use crate::support::redis::Redis;
use crate::support::wait_for;
use crate::timed;

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

/// preheat, with `megabytes` of address space for its data.
fn capped(project: &Project, megabytes: usize, arguments: &[&str]) -> Running {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!(r#"ulimit -d {}; exec "$0" "$@""#, megabytes * KIB)]);
    shell.arg(env!("CARGO_BIN_EXE_preheat")).args(arguments);
    Running::start(shell.current_dir(project.path("")))
}

/// `attempt` must succeed with `most`, and with one more fail with these `words`.
fn edge(
    what: &str,
    most: usize,
    cap: usize,
    words: &str,
    attempt: impl Fn(usize, usize) -> Result<(), String>,
) {
    let (within, outcome) = timed(|| attempt(most, cap));
    assert_eq!(outcome, Ok(()), "{what}");
    let (past, outcome) = timed(|| attempt(most + 1, cap));
    assert!(outcome.as_ref().is_err_and(|error| error.contains(words)), "{what}: {outcome:?}");
    println!("| {what} | {cap} MB | {within:.2} s | {past:.2} s |");
}

fn outcome(project: &Project, cap: usize, command: &str) -> Result<(), String> {
    let outcome = capped(project, cap, &[command]).wait();
    if outcome.code == Some(0) { Ok(()) } else { Err(outcome.text()) }
}

pub fn run() {
    println!("\n| Limit | Cap | At it | Past it |\n|---|---|---|---|");
    let (database, redis) = (Database::with_items(Kind::Sqlite, 1), Redis::start());
    files(&database, &redis);
    values(&database, &redis);
    pages(&database, &redis);
    requests(&database, &redis);
}

fn job(query: &str, settings: &str) -> String {
    format!("[jobs.x]\nquery = \"{query}\"\nttl = 'never'\n{settings}\n")
}

fn files(database: &Database, redis: &Redis) {
    let check = |text: String, cap| outcome(&Project::new(database, redis, &text), cap, "check");
    let plain = job("select 1 as id", "key = 'x:{id}'");
    edge("A file of 16 MiB", 16 * MIB, 256, "larger than 16 MiB", |size, cap| {
        check(plain.clone() + &"#".repeat(size - plain.len()), cap)
    });
    edge("A name of 200 letters", 200, 128, "not a valid name", |size, cap| {
        check(plain.replace("jobs.x", &format!("jobs.{}", "x".repeat(size))), cap)
    });
    edge("10,000 jobs by `for_each`", 10_000, 256, "10000", |count, cap| {
        let tenants = Vec::from_iter((0..count).map(|number| format!("t{number}")));
        let settings = format!("key = '{{tenant}}:{{id}}'\nfor_each.tenant = {tenants:?}");
        check(job("select 1 as id where :tenant <> ''", &settings), cap)
    });
}

fn values(database: &Database, redis: &Redis) {
    let warm = |cache: &str, job: String, cap| {
        redis.run(&["FLUSHALL"]);
        outcome(&Project::on(database, &format!("url = '{cache}'"), &job), cap, "warm")
    };
    let key = |size| job(&format!("select printf('%.{size}c', 'k') as k"), "key = '{k}'");
    edge("A key of 16 KiB", 16 * KIB, 128, "longer than 16 KiB", |size, cap| {
        warm(&redis.url(), key(size), cap)
    });
    let value = |size| job(&format!("select zeroblob({size}) as v"), "key = 'x'\nvalue = '{v}'");
    edge("A value of 512 MiB", 512 * MIB, 3072, "larger than 512 MiB", |size, cap| {
        warm(&redis.url(), value(size), cap)
    });
    edge("A list of 512 MiB", 512 * KIB, 3072, "larger than 512 MiB", |count, cap| {
        let rows = format!(
            "with recursive n (i) as (select 1 union all select i + 1 from n where i < {count})"
        );
        let query = format!("{rows} select zeroblob(1024) as v from n");
        warm(&redis.url(), job(&query, "type = 'list'\nkey = 'x'\nvalue = '{v}'"), cap)
    });
    edge("A filter of 512 MiB", 292, 2048, "larger than 512 MiB", |millions, cap| {
        let settings =
            format!("type = 'bloom'\nkey = 'x'\ngrace = '0s'\ncapacity = {millions}_000_000");
        warm(&redis.url(), job("select id from items", &settings), cap)
    });
    let memcached = Memcached::start();
    let url = format!("memcached://{}", memcached.address);
    edge("A key of 250 bytes in Memcached", 250, 128, "250", |size, cap| {
        warm(&url, key(size), cap)
    });
}

fn pages(database: &Database, redis: &Redis) {
    let nginx = Proxy::nginx("root .; large_client_header_buffers 4 64k;");
    let serve = |name: &str, text: &str| {
        std::fs::write(nginx.server.folder.join(name), text).unwrap();
        format!("{}/{name}", nginx.url)
    };
    let warm = |settings: String, cap| {
        redis.run(&["FLUSHALL"]);
        outcome(
            &Project::new(database, redis, &format!("[jobs.x]\ntype = 'url'\n{settings}")),
            cap,
            "warm",
        )
    };
    let list = |url: &str| serve("0.xml", &format!("<urlset><url><loc>{url}</loc></url></urlset>"));
    let page = serve("page", "a page");
    edge("Sitemap indexes five deep", 5, 128, "more than 5 indexes", |depth, cap| {
        let top = (1..=depth).fold(list(&page), |child, level| {
            let index =
                format!("<sitemapindex><sitemap><loc>{child}</loc></sitemap></sitemapindex>");
            serve(&format!("{level}.xml"), &index)
        });
        warm(format!("sitemap = '{top}'"), cap)
    });
    edge("A URL of 16 KiB", 16 * KIB, 128, "16 KiB", |size, cap| {
        let url = format!("{page}?{}", "q".repeat(size - page.len() - 1));
        warm(format!("sitemap = '{}'", list(&url)), cap)
    });
    edge("A stored page of 16 MiB", 16 * MIB, 256, "max_body", |size, cap| {
        let url = serve("large", &"x".repeat(size));
        warm(
            format!(
                "query = 'select id from items'\nurl = '{url}?{{id}}'\nkey = 'x:{{id}}'\nttl = '1h'"
            ),
            cap,
        )
    });
}

fn requests(database: &Database, redis: &Redis) {
    const CAP: usize = 256;
    redis.run(&["FLUSHALL"]);
    let project = Project::new(
        database,
        redis,
        &job("select id from items", "type = 'bloom'\nkey = 'x'\ngrace = '0s'"),
    );
    let daemon = capped(&project, CAP, &["run", "--json"]);
    daemon.report("x", |report| report["status"] == "ok");
    let api = Api::of(&project);
    let answer = |request: reqwest::blocking::RequestBuilder| {
        let response = request.send().unwrap();
        match response.status() {
            status if status.is_success() => Ok(()),
            status => Err(format!("{status} {}", response.text().unwrap())),
        }
    };
    let post = |path, body: Value| answer(api.request(Method::POST, path).json(&body));
    let words = |count| Vec::from_iter((0..count).map(|number: usize| number.to_string()));
    for field in ["keys", "tags"] {
        edge(&format!("10,000 {field} in a purge"), 10_000, CAP, "at most 10000", |count, _| {
            post("/v1/purge", json!({field: words(count)}))
        });
    }
    edge("10,000 items for a filter", 10_000, CAP, "10000", |count, _| {
        post("/v1/jobs/x/bloom/add", json!({"items": words(count)}))
    });
    edge("A body of 2 MiB", 2 * MIB, CAP, "2 MiB", |size, _| {
        post("/v1/purge", json!({"prefix": "p".repeat(size - r#"{"prefix":""}"#.len())}))
    });
    edge("Headers of 64 KiB", 63, CAP, "431", |size, _| {
        answer(api.request(Method::GET, "/v1/jobs").header("padding", "p".repeat(size * KIB)))
    });
    edge("256 event streams", 256, CAP, "503", |count, _| {
        let open = || api.request(Method::GET, "/v1/events");
        let mut others = Vec::new();
        // Those of the last attempt may take a moment to count as closed.
        wait_for("the other streams", || {
            let more = std::iter::from_fn(|| open().send().unwrap().error_for_status().ok());
            others.extend(more.take(count - 1 - others.len()));
            others.len() == count - 1
        });
        answer(open())
    });
    daemon.stop();
}
