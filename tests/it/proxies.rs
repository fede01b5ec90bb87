//! Warming and purging nginx, Varnish, and a CDN by its API.

use reqwest::blocking::Client;
use serde_json::{Value, json};

use crate::pages::{item_pages, project_of};
use crate::support::api::Api;
use crate::support::database::{Database, Kind};
use crate::support::project::Running;
use crate::support::proxy::Proxy;
use crate::support::redis::Redis;
use crate::support::site::{Reply, Request, Site};
use crate::support::wait_for;

const PAGES: u64 = 20;
const VARIANTS: &str = "variants = [{ Accept-Encoding = 'gzip', Accept-Language = 'de' }, {}]\n";

fn edition(word: &'static str) -> impl Fn(&Request) -> Reply {
    move |request| {
        let body = format!("{word} {}", request.header("accept-language"));
        Reply::ok(body).with("Vary", "Accept-Encoding, Accept-Language")
    }
}

/// Whether each page and variant was a hit, and what it says.
fn look_at(proxy: &Proxy, ids: impl IntoIterator<Item = u64>) -> Vec<(bool, String)> {
    let client = Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    let look = |id, is_german| {
        let mut request = client.get(format!("{}/items/{id}", proxy.url));
        if is_german {
            request = request.header("Accept-Encoding", "gzip").header("Accept-Language", "de");
        }
        let response = request.send().unwrap();
        let header = |name| response.headers().get(name).map_or("", |it| it.to_str().unwrap());
        (
            header("x-cache-status") == "HIT" || header("x-varnish").contains(' '),
            response.text().unwrap(),
        )
    };
    ids.into_iter().flat_map(|id| [look(id, true), look(id, false)]).collect()
}

fn hits(word: &str, pages: u64) -> Vec<(bool, String)> {
    (0..pages)
        .flat_map(|_| ["de", ""].map(|language| (true, format!("{word} {language}"))))
        .collect()
}

fn warms_and_purges(start: fn(u16) -> Proxy, purge: &str) {
    let (database, origin) =
        (Database::with_items(Kind::Sqlite, PAGES as usize), Site::start(edition("old")));
    let proxy = start(origin.port);
    let project = project_of(&format!("{}{VARIANTS}{purge}", item_pages(&database, &proxy.url)));
    let verdicts =
        |report: Value| ["hits", "misses"].map(|name| report["pages"][name].as_u64().unwrap());
    assert_eq!(verdicts(project.warm()), [0, 2 * PAGES]);
    assert_eq!(look_at(&proxy, 1..=PAGES), hits("old", PAGES));
    assert_eq!(verdicts(project.warm()), [2 * PAGES, 0]);

    let (daemon, api) = (project.daemon(), Api::of(&project));
    let version = || api.get("/v1/jobs/pages")["version"].as_i64().unwrap();
    let before = version();
    origin.answer(edition("new"));
    origin.take_requests();
    project.run(&["purge", "--url", &format!("{}/items/1#top", proxy.url)]).expect(0);
    wait_for("the page to be warmed again", || origin.requests().len() == 2);
    let texts =
        |looks: Vec<(bool, String)>| Vec::from_iter(looks.into_iter().map(|(_, text)| text));
    assert_eq!(texts(look_at(&proxy, [1, 2])), ["new de", "new ", "old de", "old "]);
    assert!(version() > before);

    assert_eq!(api.purge(json!({"job": "pages", "dry_run": true}))["removed"], PAGES);
    let receipt = api.purge(json!({"job": "pages"}));
    assert_eq!(receipt["removed"], PAGES);
    daemon.report("pages", |report| report["trigger"] == "purge" && report["status"] == "ok");
    assert_eq!(look_at(&proxy, 1..=PAGES), hits("new", PAGES));
    project.run(&["trigger", "pages", "--wait"]).expect(0);
    assert_eq!(receipt["version"], version());

    origin.answer(|_| Reply::new(410, "gone"));
    api.purge(json!({"urls": [format!("{}/items/3", proxy.url)]}));
    assert_eq!(texts(look_at(&proxy, [3])), ["gone"; 2]);
}

#[test]
fn varnish_has_every_variant_after_a_run_and_the_new_pages_after_a_purge() {
    warms_and_purges(Proxy::varnish, "");
}

#[test]
fn nginx_has_every_variant_after_a_run_and_the_new_pages_after_a_purge() {
    warms_and_purges(
        Proxy::caching_nginx,
        "purge = { method = 'GET', headers = { X-Refresh = '1' } }",
    );
}

#[test]
fn a_page_that_is_stored_from_behind_a_proxy_is_purged_there_first() {
    let (database, origin, redis) =
        (Database::with_items(Kind::Sqlite, 3), Site::start(edition("old")), Redis::start());
    let proxy = Proxy::varnish(origin.port);
    let job = item_pages(&database, &proxy.url) + "key = 'page:{id}'\nttl = '1h'\npurge = true";
    let project = project_of(&format!("[caches.main]\nurl = '{}'\n{job}", redis.url()));
    let (daemon, api) = (project.daemon(), Api::of(&project));
    daemon.report("pages", |report| report["status"] == "ok");
    origin.answer(edition("new"));
    let pages =
        || Vec::from_iter((1..=3).map(|id| redis.get(&format!("page:{id}")).unwrap_or_default()));
    api.purge(json!({"keys": ["page:1"], "mode": "refresh"}));
    assert_eq!(pages(), ["new ", "old ", "old "]);
    assert_eq!(api.purge(json!({"prefix": format!("{}/items/%32", proxy.url)}))["removed"], 1);
    wait_for("the second to be new", || pages() == ["new ", "new ", "old "]);
    api.purge(json!({"job": "pages"}));
    wait_for("all to be new", || pages() == ["new "; 3]);
}

#[test]
fn a_purge_by_an_api_outlives_its_outage_and_a_crash_and_only_then_warms() {
    let (database, site) = (Database::with_items(Kind::Sqlite, 12), Site::start(|_| Reply::ok("")));
    let cdn =
        Site::start(|request| Reply::new(if request.body.contains("/10") { 500 } else { 200 }, ""));
    let purge = format!(
        "tags = ['name:{{name}}']\n[jobs.pages.purge]\nurl = '{}/zones/7/purge'\nheaders_file = 'token'\nbody = {{ files = ['{{url}}'], soft = false }}",
        cdn.url
    );
    let project = project_of(&(item_pages(&database, &site.url) + &purge));
    project.write("token", "Authorization: Bearer {s3cret}\n");
    let (daemon, api) = (project.daemon(), Api::of(&project));
    daemon.report("pages", |report| report["status"] == "ok");
    site.take_requests();

    assert_eq!(api.purge(json!({"prefix": "h"}))["removed"], 0);
    api.purge_to(400, json!({"urls": [format!("{}/other", site.url)]}));
    assert_eq!(api.purge(json!({"tags": ["name:item 2"]}))["removed"], 1);
    let [request] = &cdn.take_requests()[..] else { panic!("not one request") };
    assert_eq!(
        [
            &*request.method,
            &request.path,
            request.header("authorization"),
            request.header("content-type"),
            &request.body
        ],
        [
            "POST",
            "/zones/7/purge",
            "Bearer {s3cret}",
            "application/json",
            &format!(r#"{{"files":["{}/items/2"],"soft":false}}"#, site.url)
        ]
    );
    wait_for("the page to be warmed again", || site.take_paths() == ["/items/2"]);

    let receipt = api.purge_to(202, json!({"prefix": format!("{}/items/1", site.url)}));
    assert_eq!((&receipt["pending"], &receipt["removed"]), (&json!(["proxy:pages"]), &json!(3)));
    wait_for("two more attempts", || cdn.requests().len() >= 6);
    assert!(cdn.requests()[4..].iter().all(|request| request.body.contains("/10")));
    daemon.so_far().says("500 Internal Server Error").hides("s3cret");
    drop(daemon);
    assert!(site.requests().is_empty());

    cdn.answer(|_| Reply::ok(""));
    let _daemon = project.daemon();
    wait_for("the pages to be warmed again", || site.requests().len() >= 4);
    assert_eq!(site.take_paths(), ["/items/1", "/items/10", "/items/11", "/items/12"]);
    assert_eq!(api.get("/v1/purges")[0]["pending"], json!([]));
}

#[test]
fn a_request_that_names_no_page_is_sent_once() {
    let (database, site) = (Database::with_items(Kind::Sqlite, 12), Site::start(|_| Reply::ok("")));
    let purge = format!("{VARIANTS}purge = {{ method = 'BAN', url = '{}/' }}", site.url);
    let project = project_of(&(item_pages(&database, &site.url) + &purge));
    for _ in ["before a run", "after one"] {
        project.run(&["purge", "--direct", "--job", "pages"]).expect(0);
        assert_eq!(Vec::from_iter(site.requests().into_iter().map(|it| it.method)), ["BAN"]);
        project.warm();
        site.take_requests();
    }
}

#[test]
fn no_page_is_stored_while_its_proxy_may_still_have_the_old_one() {
    let (database, site, redis) =
        (Database::with_items(Kind::Sqlite, 2), Site::start(|_| Reply::ok("old")), Redis::start());
    let cdn = Site::start(|_| Reply::new(403, ""));
    let job = item_pages(&database, &site.url) + "key = 'page:{id}'\nttl = '1h'";
    let project = project_of(&format!(
        "[caches.main]\nurl = '{}'\n{job}\npurge.url = '{}{{path}}'",
        redis.url(),
        cdn.url
    ));
    let (daemon, api) = (project.daemon(), Api::of(&project));
    daemon.report("pages", |report| report["status"] == "ok");
    api.purge_to(202, json!({"keys": ["page:1"]}));
    project.run(&["trigger", "pages", "--wait"]).expect(0);
    assert_eq!(redis.get("page:1"), None);
    assert!(api.metrics().contains("preheat_pending_purges{cache=\"proxy:pages\"} 1"));
    wait_for("the refusal to show", || {
        api.get("/v1/caches")[1]["error"].as_str().is_some_and(|error| error.contains("403"))
    });
    site.answer(|_| Reply::ok("new"));
    cdn.answer(|_| Reply::ok(""));
    wait_for("the page to be stored again", || redis.get("page:1").as_deref() == Some("new"));
}

#[test]
fn a_purge_reaches_the_jobs_spelling_on_its_present_host_and_shows_no_secret() {
    let (database, old, site) = (
        Database::with_items(Kind::Sqlite, 0),
        Site::start(|_| Reply::ok("")),
        Site::start(|_| Reply::ok("")),
    );
    database.sql("insert into items values (1, 'a,é'), (2, 'b')");
    let job =
        |site: &Site| item_pages(&database, &site.url).replace("{id}", "{name}?key=${KEY}&v=1");
    let project = project_of(&job(&old));
    let run = |arguments: &[&str]| {
        Running::start(project.command(arguments).env("KEY", "s3 cret")).wait().hides("cret")
    };
    run(&["warm"]).expect(0);
    project.write("preheat.toml", job(&site));
    site.answer(|request| {
        Reply::new(
            if request.path.contains("/b") && request.method == "GET" { 500 } else { 200 },
            "",
        )
    });
    run(&["warm"]).expect(0).says("/items/b?v=1: it answered 500");
    _ = (old.take_paths(), site.take_paths());

    let ours = "/items/a%2C%C3%A9?v=1&key=s3+cret";
    run(&["purge", "--direct", "--url", &format!("{}/items/a,é?v=1", site.url)]).expect(0);
    assert_eq!(site.take_paths(), [ours, "/items/a,%C3%A9?v=1&key=s3+cret"]);
    run(&["purge", "--direct", "--prefix", &format!("{}/items/a,é", site.url)]).expect(0);
    assert_eq!(site.take_paths(), [ours]);
    run(&["purge", "--direct", "--job", "pages", "--dry-run"]).expect(0).says("2 keys");
    run(&["purge", "--direct", "--job", "pages"]).expect(0);
    assert_eq!((site.take_paths().len(), old.take_paths().len()), (2, 0));
}
