//! URL jobs: what they request, and what they store.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::api::Api;
use crate::support::database::{Database, Kind};
use crate::support::project::{Project, counts};
use crate::support::proxy::Proxy;
use crate::support::redis::Redis;
use crate::support::site::{Reply, Request, Site, entries, gzip, sitemap, sitemap_index};
use crate::support::{tls, wait_for};

/// With no cache.
pub fn project_of(settings: &str) -> Project {
    let project = Project::empty();
    project
        .write("preheat.toml", format!("admin.listen = '127.0.0.1:{}'\n{settings}", project.port));
    project
}

/// The job `pages`, which has a URL below `base` for each of the items.
pub fn item_pages(database: &Database, base: &str) -> String {
    format!(
        "[sources.db]\nurl = '{}'\n[jobs.pages]\ntype = 'url'\nquery = 'select * from items'\nurl = '{base}/items/{{id}}'\n",
        database.url()
    )
}

fn from_sitemap(site: &Site, more: &str) -> Project {
    project_of(&format!("[jobs.pages]\ntype = 'url'\nsitemap = '{}/sitemap.xml'\n{more}", site.url))
}

fn base_of(request: &Request) -> String {
    format!("http://{}", request.header("host"))
}

fn has_problem(report: &Value, words: &str) -> bool {
    report["pages"]["problems"]
        .as_array()
        .unwrap()
        .iter()
        .any(|it| it.as_str().unwrap().contains(words))
}

#[test]
fn each_distinct_url_is_requested_once_in_each_variant_and_values_stay_values() {
    let (database, site) = (Database::with_items(Kind::Sqlite, 1), Site::start(|_| Reply::ok("")));
    database.sql(
        "insert into items values (2, 'item 1'), (3, null), (4, '..'), (5, '../a/b?c#d'),
         (6, '@other.invalid/é'), (7, 'x' || char(13, 10) || 'Evil: 1')",
    );
    let variants = "variants = [{}, { Accept-Language = 'de' }]";
    let report =
        project_of(&(item_pages(&database, &site.url).replace("{id}", "{name}") + variants)).warm();
    assert_eq!((&report["rows"], &report["skipped"]), (&json!(7), &json!(3)));
    assert_eq!(
        (&report["pages"]["requests"], &report["pages"]["statuses"]),
        (&json!(8), &json!({"200": 8}))
    );
    let german = site.requests().iter().filter(|it| it.header("accept-language") == "de").count();
    let once =
        ["%40other.invalid%2F%C3%A9", "..%2Fa%2Fb%3Fc%23d", "item%201", "x%0D%0AEvil%3A%201"];
    let twice = once.into_iter().flat_map(|name| [(); 2].map(|()| format!("/items/{name}")));
    assert_eq!((german, site.take_paths()), (4, twice.collect()));

    let elsewhere = Site::start(|_| Reply::ok(""));
    database.sql(&format!(
        "delete from items; insert into items values (1, '/a/b?c=d'), (2, '@{}/')",
        &elsewhere.url[7..]
    ));
    let report =
        project_of(&item_pages(&database, &site.url).replace("/items/{id}", "{+name}")).warm();
    assert_eq!((site.take_paths(), elsewhere.take_paths()), (vec!["/a/b?c=d".into()], vec![]));
    assert!(has_problem(&report, "not in the job's `allow_hosts`"), "{report}");
}

#[test]
fn a_sitemap_loses_no_url_and_one_bad_page_or_child_stops_no_other() {
    let elsewhere = Site::start(|_| Reply::ok(""));
    let other = elsewhere.url.clone();
    let site = Site::start(move |request| {
        let at = |path: &str| base_of(request) + path;
        match &*request.path {
            "/sitemap.xml" => {
                let children = ["/broken.xml", "/empty.xml", "/lost.xml", "/inner.xml", "/sitemap.xml", "/plain.txt"];
                Reply::ok(sitemap_index(children.map(at).into_iter().chain([format!("{other}/theirs.xml")])))
            }
            "/inner.xml" => Reply::ok(sitemap_index([at("/odd.xml.gz"), at("/sitemap.xml")])),
            "/odd.xml.gz" => Reply::ok(gzip(format!(
                "\u{feff}<?xml version='1.0'?>\r\n<urlset xmlns:image='i'>
                 <url><loc>{}</loc><lastmod>2024-05-01</lastmod></url>
                 <url><lastmod></lastmod><loc>{}</loc></url>
                 <url><loc>{}</loc><lastmod>nonsense</lastmod></url>
                 <url><image:image><image:loc>{}</image:loc></image:image><loc>\n<![CDATA[\n{}\n]]>\n</loc></url>
                 {}</urlset>",
                at("/1"), at("/2?a=1&amp;b=2"), at("/3"), at("/image.png"), at("/4?a&b"),
                entries([at("/1#again"), at("/bad"), at("/moved"), format!("{other}/5"), "no URL".into()]),
            ))),
            "/plain.txt" => Reply::ok(at("/6\r\n")),
            "/broken.xml" => Reply::ok(format!("<urlset>{}<url><lo", entries([at("/7")]))),
            "/empty.xml" => Reply::ok("<urlset/>"),
            "/lost.xml" => Reply::new(404, ""),
            "/bad" => Reply::new(500, ""),
            "/moved" => Reply::new(301, "").with("Location", "/target"),
            _ => Reply::ok(""),
        }
    });
    let report = from_sitemap(&site, "").warm();
    let mut paths = site.take_paths();
    paths.retain(|path| !path.contains(".xml"));
    assert_eq!(
        paths,
        ["/1", "/2?a=1&b=2", "/3", "/4?a&b", "/6", "/7", "/bad", "/moved", "/plain.txt"]
    );
    assert_eq!(
        (&report["pages"]["statuses"], &report["pages"]["failed"]),
        (&json!({"200": 6, "301": 1, "500": 1}), &json!(7))
    );
    for words in [
        "broken.xml: it is not XML",
        "empty.xml: it lists no URL",
        "lost.xml: it answered 404",
        "theirs.xml is on",
        "/5` is on",
        "`no URL` is not a URL",
        "/bad: it answered 500",
        "to /target",
    ] {
        assert!(has_problem(&report, words), "{words}: {report}");
    }
    assert!(elsewhere.take_paths().is_empty());

    from_sitemap(
        &site,
        &format!("allow_hosts = '{}'\nheaders = {{ Cookie = 'a' }}", &elsewhere.url[7..]),
    )
    .warm();
    assert!(site.requests().iter().all(|request| request.header("cookie") == "a"));
    assert!(elsewhere.requests().iter().all(|request| request.header("cookie").is_empty()));
    assert_eq!(elsewhere.take_paths(), ["/5", "/theirs.xml"]);
}

#[test]
fn a_sitemap_that_is_of_no_use_or_past_a_limit_fails_the_run() {
    let site = Site::start(|_| Reply::ok(""));
    let project = from_sitemap(&site, "max_body = '4MB'");
    for (body, words) in [
        (Vec::from("<urlset></urlset>"), "it lists no URL"),
        ("<!DOCTYPE html><html><body>".into(), "it is no sitemap: it begins with <html>"),
        (gzip(format!("<urlset>{}", "<!---->".repeat(600_000))), "larger than"),
        (gzip(format!("<urlset><url><loc>{}", "a".repeat(2_000_000))), "over 1 MiB"),
        (format!("<urlset>{}", "<a>".repeat(100)).into(), "nest too deeply"),
        (sitemap(["/lost".into()]).into(), "no page was served"),
    ] {
        site.answer(move |request| {
            if request.path == "/lost" { Reply::new(404, "") } else { Reply::ok(body.clone()) }
        });
        project.run(&["warm"]).expect(1).says(words);
    }
    site.answer(|request| Reply::ok(sitemap_index([format!("{}x", request.path)])));
    project.run(&["warm"]).expect(1).says("below more than 5 indexes");
}

#[test]
fn warming_starts_while_the_sitemap_is_still_being_read() {
    let site = Site::start(|_| Reply::ok(""));
    let watched = site.clone();
    site.answer(move |request| match (&*request.path, watched.clone()) {
        ("/sitemap.xml", site) => Reply::ok(format!("<urlset>{}", entries(["/first".into()])))
            .then(move |stream| {
                wait_for("the first page", || site.requests().iter().any(|it| it.path == "/first"));
                write!(stream, "{}</urlset>", entries(["/second".into()])).unwrap();
            }),
        _ => Reply::ok(""),
    });
    assert_eq!(from_sitemap(&site, "request_timeout = '5m'").warm()["created"], 2);
}

#[test]
fn jobs_share_a_hosts_limits_and_honour_retry_after() {
    let refused = AtomicBool::new(false);
    let site = Site::start(move |request| match &*request.path {
        "/sitemap.xml" => Reply::ok(sitemap((1..=30).map(|id| format!("/{id}")))),
        "/9" if !refused.swap(true, SeqCst) => Reply::new(429, "").with("Retry-After", "2"),
        _ => {
            std::thread::sleep(Duration::from_millis(20));
            Reply::ok("")
        }
    });
    let job = |name: &str| format!("[jobs.{name}]\nsitemap = '/sitemap.xml'\n");
    let source = format!("[sources.site]\nurl = '{}'\nmax_concurrent = 2\n", site.url);
    let outcome =
        project_of(&format!("{source}{}{}", job("a"), job("b"))).run(&["warm", "--json"]).expect(0);
    assert!(
        outcome.reports().iter().all(|report| report["pages"]["statuses"] == json!({"200": 30}))
    );
    assert!(site.most_at_once() <= 2);
    let requests = site.take_requests();
    let after = &requests[requests.iter().position(|it| it.path == "/9").unwrap()..];
    let is_resting = |pair: &[Request]| pair[1].at - pair[0].at > Duration::from_secs(1);
    assert!(
        after.windows(2).any(is_resting)
            && after.last().unwrap().at - after[0].at >= Duration::from_secs(2)
    );

    // Only a lower bound holds however busy the machine is.
    let began = std::time::Instant::now();
    from_sitemap(&site, "max_concurrent = 1\nmax_requests_per_second = 20").warm();
    assert!(began.elapsed() >= Duration::from_millis(1450));
}

#[test]
fn a_host_that_is_down_or_asks_for_a_long_rest_is_left_alone() {
    let database = Database::with_items(Kind::Sqlite, 1000);
    let site = Site::start(|_| Reply::new(503, "").with("Retry-After", "600"));
    let project = project_of(&(item_pages(&database, &site.url) + "max_concurrent = 50"));
    project.run(&["warm"]).expect(1).says("asked to be left alone");
    assert!(site.take_requests().len() <= 50);
    site.answer(|_| Reply::new(502, ""));
    project.run(&["warm"]).expect(1).says("100 URLs in a row have failed");
    assert!(site.take_requests().len() < 1000);
}

fn storing(database: &Database, site: &Site, redis: &Redis, more: &str) -> Project {
    let job = item_pages(database, &site.url);
    project_of(&format!(
        "[caches.main]\nurl = '{}'\n{job}key = 'page:{{id}}'\nttl = '1h'\n{more}",
        redis.url()
    ))
}

#[test]
fn only_a_200_is_stored_an_error_keeps_the_old_page_and_a_404_removes_it() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 12), Redis::start());
    let site = Site::start(|_| Reply::ok("old"));
    let more = "max_body = '1kB'\nrequest_timeout = '2s'\nvariants = [{ Accept-Encoding = 'gzip' }, { Accept-Language = 'de' }]";
    let project = storing(&database, &site, &redis, more);
    assert_eq!(counts(&project.warm()), [12, 0, 0, 0]);
    site.answer(|request| {
        match request.path.strip_prefix("/items/").and_then(|id| id.parse().ok()) {
            _ if request.header("accept-language") == "de" => Reply::ok("anders"),
            Some(1) => Reply::new(404, "no"),
            Some(2) => Reply::new(410, "no"),
            Some(3) => Reply::new(500, "no"),
            Some(4) => Reply::new(302, "no").with("Location", "/login"),
            Some(5) => Reply::new(206, "no"),
            Some(6) => Reply::ok(vec![b'n'; 2000]),
            Some(7) => Reply::ok(gzip(vec![b'n'; 2000])).with("Content-Encoding", "gzip"),
            Some(8) => Reply::ok("no").then(|stream| _ = stream.peek(&mut [0])),
            Some(9) => Reply::ok(gzip("new")).with("Content-Encoding", "gzip"),
            Some(10) => Reply::ok(b"\x80\x04pickled".as_slice()),
            _ => Reply::ok("old"),
        }
    });
    let report = project.warm();
    assert_eq!((counts(&report), &report["pages"]["failed"]), ([0, 2, 2, 2], &json!(4)));
    let pages =
        Vec::from_iter((1..=9).map(|id| redis.get(&format!("page:{id}")).unwrap_or_default()));
    assert_eq!(pages, ["", "", "old", "old", "old", "old", "old", "old", "new"]);
    assert_eq!(redis.call::<Vec<u8>>(&["GET", "page:10"]), b"\x80\x04pickled");
    assert!(redis.call::<i64>(&["TTL", "page:9"]) > 3000);
    assert!(!site.take_paths().contains(&"/login".into()));

    site.answer(|_| Reply::new(404, ""));
    project.warm_to("held");
    assert_eq!(redis.job_keys(), 10);
}

#[test]
fn a_sitemap_with_a_gap_prunes_no_stored_page() {
    let answer = |second: u16| {
        move |request: &Request| match &*request.path {
            "/sitemap.xml" => Reply::ok(sitemap_index(["/a.xml".into(), "/b.xml".into()])),
            "/a.xml" => Reply::ok(sitemap(["/1".into(), "/2".into()])),
            "/b.xml" => {
                Reply::new(second, sitemap([if second == 200 { "/3?x" } else { "/1" }.into()]))
            }
            _ => Reply::ok("page"),
        }
    };
    let (site, redis) = (Site::start(answer(200)), Redis::start());
    let project = from_sitemap(
        &site,
        &format!("key = 'page:{{path}}'\nttl = 'never'\n[caches.main]\nurl = '{}'", redis.url()),
    );
    assert_eq!(counts(&project.warm()), [3, 0, 0, 0]);
    site.answer(answer(500));
    assert_eq!(
        (counts(&project.warm()), redis.get("page:/3?x")),
        ([0, 0, 2, 0], Some("page".into()))
    );
    site.answer(answer(203));
    assert_eq!(counts(&project.warm()), [0, 0, 2, 1]);
}

#[test]
fn a_purged_page_is_stored_again_or_stays_deleted() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 4), Redis::start());
    let site = Site::start(|_| Reply::ok("old"));
    let project = storing(&database, &site, &redis, "");
    let (daemon, api) = (project.daemon(), Api::of(&project));
    daemon.report("pages", |report| report["status"] == "ok");
    site.answer(|request| {
        if request.path.ends_with(['3', '4']) { Reply::new(500, "") } else { Reply::ok("new") }
    });
    assert_eq!(api.purge(json!({"urls": [format!("{}/items/1", site.url)]}))["removed"], 1);
    wait_for("the page to be back", || redis.get("page:1").as_deref() == Some("new"));
    api.purge(json!({"keys": ["page:2", "page:3"], "mode": "refresh"}));
    assert_eq!(
        ["page:2", "page:3", "page:4"].map(|key| redis.get(key)),
        [Some("new".into()), None, Some("old".into())]
    );
    api.purge(json!({"job": "pages", "mode": "refresh"}));
    assert_eq!(redis.get("page:4"), None);
    assert!(site.requests().iter().all(|request| request.method == "GET"));
}

#[test]
fn a_host_with_tls_is_verified() {
    let files = tempfile::tempdir().unwrap();
    std::fs::set_permissions(&files, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let [ca, certificate, key] = tls::issue(files.path()).map(|path| path.display().to_string());
    let port = crate::support::process::free_port();
    let _nginx = Proxy::nginx(&format!(
        "listen 127.0.0.1:{port} ssl; ssl_certificate {certificate}; ssl_certificate_key {key}; return 200;"
    ));
    let database = Database::with_items(Kind::Sqlite, 1);
    let job = item_pages(&database, &format!("https://127.0.0.1:{port}"));
    project_of(&job).run(&["warm"]).expect(1).says("certificate");
    assert_eq!(project_of(&format!("{job}ca_file = '{ca}'")).warm()["created"], 1);
}

#[test]
fn mistakes_in_a_url_job_are_named() {
    let job = item_pages(&Database::new(Kind::Sqlite), "https://shop.invalid");
    for (text, words) in [
        (job.replace("shop.invalid", "{name}.shop.invalid"), "would let {name} choose the host"),
        (job.replace("https://shop.invalid/items/{id}", "{+name}"), "allow_hosts"),
        (job.replace("select *", "select name"), "url uses {id}"),
        (job.replace("type = 'url'", "key = 'a'"), "`url` is only for URL jobs"),
        (format!("{job}ttl = '1h'"), "`ttl` is only for a URL job that stores its pages"),
        (format!("{job}key = 'a:{{id}}'"), "`ttl` is missing"),
        (format!("{job}variants = ['gzip']"), "is not a list of tables"),
        (format!("{job}allow_hosts = ['*.shop.invalid']"), "which is no host"),
        (format!("{job}purge.body = '{{\"a\":\"s3cret\"}}'"), "a literal brace is doubled"),
        ("[jobs.pages]\nsitemap = 'shop.invalid/sitemap.xml'".into(), "`sitemap` is not a URL"),
    ] {
        project_of(&text).run(&["check"]).expect(78).says(words).hides("s3cret");
    }
}
