//! Warming URLs, reading sitemaps and loading paged JSON, all from nginx.

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use crate::support::database::Database;
use crate::support::process::output;
use crate::support::project::{Project, counts};
use crate::support::proxy::Proxy;
use crate::support::redis::{Redis, Setup, programs};
use crate::support::site::{gzip, sitemap, sitemap_index};
use crate::{medians, metered, timed};

const AT_ONCE: u64 = 32;
const URLS: u64 = 200_000;
const SMALL: usize = 1000;
const LARGE: usize = 100_000;
const ROWS_A_PAGE: usize = 1000;

struct Host {
    nginx: Proxy,
    files: PathBuf,
}

impl Host {
    fn start() -> Self {
        let nginx = Proxy::nginx(
            "root files; sendfile on; open_file_cache max=10;
             location /small/ { if ($request_method = PURGE) { return 200; } try_files /small.html =404; }
             location /large/ { try_files /large.html =404; }",
        );
        let host = Self { files: nginx.server.folder.join("files"), nginx };
        host.put("small.html", "x".repeat(SMALL));
        host.put("large.html", "x".repeat(LARGE));
        host
    }

    fn put(&self, path: &str, content: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.files.join(path).parent().unwrap()).unwrap();
        std::fs::write(self.files.join(path), content).unwrap();
    }
}

pub fn run(database: &Database, rows: u64) {
    let (host, redis) =
        (Host::start(), Setup { program: programs().pop().unwrap(), ..Setup::node() }.start());
    println!("\n| What | |\n|---|---|");
    warming(database, &host, "small", URLS.min(rows));
    warming(database, &host, "large", URLS.min(rows) / 4);
    storing_and_purging(database, &host, &redis, URLS.min(rows));
    sitemaps(&host, rows * 3 / 2);
    paged(database, &host, &redis, rows);
}

fn project_of(settings: String) -> Project {
    let project = Project::empty();
    project.write("preheat.toml", settings);
    project
}

fn url_job(database: &Database, base: &str, urls: u64) -> String {
    format!(
        "[sources.db]\nurl = '{}'\n[jobs.pages]\ntype = 'url'\nquery = 'select id from products where id <= {urls}'
         url = '{base}{{id}}'\nmax_concurrent = {AT_ONCE}\n",
        crate::url(database)
    )
}

fn expect_served(report: &Value, urls: u64) {
    assert_eq!(report["pages"]["statuses"], serde_json::json!({"200": urls}), "{report}");
}

fn warming(database: &Database, host: &Host, size: &str, urls: u64) {
    let base = format!("{}/{size}/", host.nginx.url);
    let [curl, wrk, ours] = medians(|| {
        let mut curl = Command::new("curl");
        curl.args([
            "-sSf",
            "--parallel",
            "--parallel-immediate",
            "--parallel-max",
            &AT_ONCE.to_string(),
        ]);
        curl.arg(format!("{base}[1-{urls}]")).stdout(std::process::Stdio::null());
        let (curl, _) = timed(|| output(&mut curl));
        let wrk = output(Command::new("wrk").args([
            "-t1",
            "-d4s",
            &format!("-c{AT_ONCE}"),
            &format!("{base}1"),
        ]));
        assert!(!wrk.contains("Non-2xx"), "{wrk}");
        let wrk = wrk.split("Requests/sec:").nth(1).and_then(|rest| rest.split_whitespace().next());
        let project = project_of(url_job(database, &base, urls));
        let (ours, report) = timed(|| project.warm());
        expect_served(&report, urls);
        [urls as f64 / curl, wrk.unwrap().parse().unwrap(), urls as f64 / ours]
    });
    println!(
        "| {urls} {size} pages, a second: curl, wrk, preheat | {curl:.0}, {wrk:.0}, {ours:.0}: {:.2}× curl, {:.0}% of wrk |",
        ours / curl,
        100.0 * ours / wrk
    );
}

fn storing_and_purging(database: &Database, host: &Host, redis: &Redis, urls: u64) {
    let job = url_job(database, &format!("{}/small/", host.nginx.url), urls);
    let [stored, purged] = medians(|| {
        redis.run(&["FLUSHALL"]);
        let storing = project_of(format!(
            "[caches.main]\nurl = '{}'\n{job}key = 'page:{{id}}'\nttl = '1h'",
            redis.url()
        ));
        let (stored, report) = timed(|| storing.warm());
        assert_eq!((counts(&report), redis.job_keys()), ([urls, 0, 0, 0], urls));
        let warming = project_of(job.clone());
        warming.warm();
        let (purged, outcome) =
            timed(|| warming.run(&["purge", "--direct", "--job", "pages", "--json"]));
        assert_eq!(outcome.expect(0).reports()[0]["removed"], urls);
        [stored, purged].map(|seconds| urls as f64 / seconds)
    });
    println!("| Small pages stored in Redis, and purged, a second | {stored:.0}, {purged:.0} |");
}

fn sitemaps(host: &Host, urls: u64) {
    let base = &host.nginx.url;
    let children = (0..urls / 5000).map(|child| {
        let page = |id| {
            format!(
                "{base}/small/products/{:032x}/a-name-of-the-usual-length-{id}",
                fastrand::u128(..)
            )
        };
        host.put(
            &format!("maps/{child}.xml.gz"),
            gzip(sitemap((child * 5000..).take(5000).map(page))),
        );
        format!("{base}/maps/{child}.xml.gz")
    });
    host.put("sitemap.xml", sitemap_index(children));
    let project = project_of(format!(
        "[jobs.pages]\nsitemap = '{base}/sitemap.xml'\nmax_concurrent = {AT_ONCE}"
    ));
    for run in ["first", "second"] {
        let (seconds, peak_mb, printed) = metered(&project.command(&["warm", "--json"]));
        expect_served(&serde_json::from_str(&printed).unwrap(), urls / 5000 * 5000);
        println!(
            "| {urls} URLs from an index of sitemaps, {run} run | {seconds:.1} s in {peak_mb:.0} MB |"
        );
    }
}

fn paged(database: &Database, host: &Host, redis: &Redis, rows: u64) {
    let all = database.sql("select row_to_json(p) from products p order by id");
    let lines = Vec::from_iter(all.lines());
    for (index, page) in lines.chunks(ROWS_A_PAGE).enumerate() {
        let next =
            ((index + 1) * ROWS_A_PAGE < lines.len()).then(|| format!("/api/{}.json", index + 2));
        host.put(
            &format!("api/{}.json", index + 1),
            format!("{{\"data\":[{}],\"next\":{}}}", page.join(","), Value::from(next)),
        );
    }
    host.put("api/all.jsonl", &all);
    // No copy is kept of a page that has changed within the last second.
    std::thread::sleep(std::time::Duration::from_secs(2));
    let load = |settings: &str| {
        redis.run(&["FLUSHALL"]);
        let project = Project::empty();
        project.connect(
            &format!("url = '{}/api'", host.nginx.url),
            &format!("url = '{}'", redis.url()),
        );
        project
            .jobs(&format!("[jobs.products]\nkey = 'product:{{id}}'\nttl = 'never'\n{settings}"));
        let (seconds, report) = timed(|| project.warm());
        assert_eq!(
            (counts(&report), redis.get("product:1").as_deref()),
            ([rows, 0, 0, 0], Some(lines[0]))
        );
        (seconds, project)
    };
    let [script, cold, unchanged, of_lines] = medians(|| {
        redis.run(&["FLUSHALL"]);
        let ports = [host.nginx.url.rsplit(':').next().unwrap(), &redis.nodes[0].port.to_string()]
            .map(str::to_owned);
        let (script, _) = timed(|| {
            output(Command::new("python3").args(["-c", include_str!("paged.py")]).args(ports))
        });
        assert_eq!(redis.job_keys(), rows);
        let (cold, project) = load("path = '1.json'\nrows = 'data'\nnext = 'next'");
        let (unchanged, report) = timed(|| project.warm());
        assert_eq!(counts(&report), [0, 0, rows, 0]);
        [script, cold, unchanged, load("path = 'all.jsonl'").0]
    });
    println!(
        "| {rows} rows of paged JSON: the script, preheat | {script:.2} s, {cold:.2} s: {:.1}× |",
        script / cold
    );
    println!(
        "| The same unchanged, and cold from JSON Lines | {unchanged:.2} s, {of_lines:.2} s |"
    );
}
