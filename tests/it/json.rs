//! Sources of JSON.

use std::io::Write;

use serde_json::{Value, json};

use crate::support::api::Api;
use crate::support::project::{Project, counts};
use crate::support::redis::Redis;
use crate::support::site::{Reply, Request, Site, gzip};
use crate::support::wait_for;

const ITEMS: &str = "[jobs.items]\npath = '/items'\nkey = 'item:{id}'\nttl = 'never'\n";

fn project_on(site: &Site, redis: &Redis, jobs: &str) -> Project {
    let project = Project::empty();
    let source = format!(
        "url = '{}/v1'\nheaders_file = 'headers'\nmax_body = '2MB'\nrequest_timeout = '2s'",
        site.url
    );
    project.connect(&source, &format!("url = '{}'", redis.url()));
    project.write("headers", "\u{feff}Authorization: Bearer s3cret\r\n\r\n");
    project.jobs(jobs);
    project
}

fn page_of(request: &Request) -> u64 {
    request.path.split_once("page=").map_or(1, |(_, page)| page.parse().unwrap())
}

/// Three pages of ten rows, which lead on in every way.
fn paged(request: &Request) -> Reply {
    let page = page_of(request);
    let rows = Vec::from_iter((page * 10 - 9..=page * 10).map(|id| json!({"id": id})));
    let next = (page < 3).then(|| format!("items?page={}", page + 1));
    let body = json!({"data": rows, "next": next, "cursor": (page < 3).then_some(page + 1)});
    let links = next.map(|next| format!(", <{next}>; rel=\"next\"")).unwrap_or_default();
    Reply::ok(body.to_string()).with("Link", &format!("</v1/items?a=1,2>; rel=first{links}"))
}

#[test]
fn every_key_type_and_a_filter_are_made_from_json_whose_numbers_keep_their_digits() {
    let body = r#"{ "data": { "items": [
        { "id": 12345678901234567890123, "kind": "a", "price": 1.10, "about": { "tags": [ 1e400, "x y" ] }, "pin": 1 },
        { "kind": "a", "id": "caf\u00e9", "price": 2, "note": null, "late": "a\"b" },
        { "kind": "b", "price": 3 }
    ] } }"#;
    let (site, redis) = (Site::start(move |_| Reply::ok(body)), Redis::start());
    let job = |name: &str, rest: &str| {
        format!("[jobs.{name}]\nrows = 'data.items'\nttl = 'never'\n{rest}\n")
    };
    let jobs = [
        job("string", "key = 's:{id}'\nomit = 'pin'"),
        job("hash", "key = 'h:{id}'\ntype = 'hash'\nomit = 'kind'"),
        job("nested", "key = 'n:{kind}'\nvalue = '{about.tags}'"),
        job("array", "key = 'a:{kind}'\ntype = 'array'\nvalue = '{price}'"),
        job("set", "key = 'set:{kind}'\ntype = 'set'\nvalue = '{id}'"),
        job("list", "key = 'l:{kind}'\ntype = 'list'"),
        job("zset", "key = 'z'\ntype = 'zset'\nvalue = '{id}'\nscore = 'price'"),
        job("bloom", "key = 'f'\ntype = 'bloom'\ngrace = '0s'"),
        job("cheap", "key = 'c:{id}'\nvalue = '{price}'")
            .replace("data.items", "$.data.items[?@.price < 2]"),
    ];
    let project = project_on(&site, &redis, &jobs.concat());
    project.run(&["check", "--connect"]).expect(0);
    project.warm();
    let long = "12345678901234567890123";
    for (command, expected) in [
        (
            format!("GET s:{long}"),
            vec![&*format!(
                r#"{{"id":{long},"kind":"a","price":1.10,"about":{{"tags":[1e400,"x y"]}}}}"#
            )],
        ),
        ("HGETALL h:café".into(), vec!["id", "café", "price", "2", "late", "a\"b"]),
        ("GET n:a".into(), vec![r#"[1e400,"x y"]"#]),
        ("GET a:a".into(), vec!["[1.10,2]"]),
        ("SORT set:a ALPHA".into(), vec![long, "café"]),
        ("LRANGE l:b 0 -1".into(), vec![r#"{"kind":"b","price":3}"#]),
        ("ZRANGE z 0 -1".into(), vec![long, "café"]),
        ("KEYS c:*".into(), vec![&*format!("c:{long}")]),
    ] {
        assert_eq!(
            redis.call::<Vec<String>>(&Vec::from_iter(command.split(' '))),
            expected,
            "{command}"
        );
    }
    let script = project.run(&["bloom", "script", "check"]).stdout;
    assert_eq!(redis.call::<Vec<u8>>(&["EVAL", &script, "1", "f", long, "café", "tea"]), [1, 1, 0]);
    assert!(project.is_in_step());
    assert!(
        site.requests().iter().all(|request| request.header("authorization") == "Bearer s3cret")
    );
}

#[test]
fn pages_are_followed_by_url_by_header_and_by_token() {
    let (site, redis) = (Site::start(paged), Redis::start());
    for next in ["next = '$.next'", "next = 'link'", "next = 'cursor'\nnext_param = 'page'"] {
        let project = project_on(&site, &redis, &format!("{ITEMS}rows = '$.data[*]'\n{next}"));
        assert_eq!(project.warm()["rows"], 30, "{next}");
        assert_eq!(site.take_paths(), ["/v1/items", "/v1/items?page=2", "/v1/items?page=3"]);
    }
    assert_eq!(redis.get("item:30").unwrap(), r#"{"id":30}"#);
}

#[test]
fn json_lines_and_compression_give_the_same_rows() {
    let (site, redis) = (Site::start(paged), Redis::start());
    let project = project_on(&site, &redis, ITEMS);
    let rows = Vec::from_iter(
        (1..=20_000).map(|id| format!(r#"{{"id": {id}, "name": "one of very many"}}"#)),
    );
    let (lines, array) =
        (rows.join("\r\n") + "\r\n\r\n", format!("\u{feff}[{}]", rows.join(",\n")));
    let forms = [
        (lines.clone().into_bytes(), "identity"),
        (gzip(array), "gzip"),
        (gzip(gzip(lines)), "gzip"),
    ];
    for (index, (body, encoding)) in forms.into_iter().enumerate() {
        site.answer(move |_| Reply::ok(body.clone()).with("Content-Encoding", encoding));
        assert_eq!(
            counts(&project.warm()),
            if index == 0 { [20_000, 0, 0, 0] } else { [0, 0, 20_000, 0] }
        );
    }
}

#[test]
fn an_unchanged_source_sends_no_page_again_and_still_mends_the_cache() {
    let conditional = |edition: &'static str| {
        move |request: &Request| {
            let tag = format!("\"{edition}{}\"", page_of(request));
            let reply = if request.header("if-none-match") == tag {
                Reply::new(304, "")
            } else {
                paged(request)
            };
            reply.with("ETag", &tag)
        }
    };
    let (site, redis) = (Site::start(conditional("a")), Redis::start());
    let project = project_on(&site, &redis, &format!("{ITEMS}rows = 'data'\nnext = 'link'"));
    let conditions = || {
        Vec::from_iter(site.take_requests().iter().map(|it| it.header("if-none-match").to_owned()))
    };
    project.run(&["plan"]).expect(0);
    assert!(!project.path("state").exists());
    project.warm();
    conditions();

    redis.run(&["DEL", "item:1"]);
    redis.run(&["SET", "item:15", "{}"]);
    assert_eq!(counts(&project.warm()), [1, 1, 28, 0]);
    // The last page could not say that another has come to follow it.
    assert_eq!(conditions(), ["\"a1\"", "\"a2\"", ""]);

    for file in std::fs::read_dir(project.path("state/pages/items.d")).unwrap() {
        std::fs::File::options()
            .write(true)
            .open(file.unwrap().path())
            .unwrap()
            .set_len(150)
            .unwrap();
    }
    assert_eq!((counts(&project.warm()), conditions().concat()), ([0, 0, 30, 0], String::new()));
    site.answer(conditional("b"));
    project.warm();
    project.warm();
    assert_eq!(conditions(), ["\"a1\"", "\"a2\"", "", "\"b1\"", "\"b2\"", ""]);
}

#[test]
fn a_page_that_fails_or_pages_that_loop_fail_the_run_and_prune_nothing() {
    let (site, elsewhere, redis) = (Site::start(paged), Site::start(paged), Redis::start());
    let project = project_on(&site, &redis, &format!("{ITEMS}rows = '$.data[*]'\nnext = '$.next'"));
    project.warm();
    let leading_to = |next: Value| Reply::ok(json!({"data": [], "next": next}).to_string());
    let foreign = format!("{}/v1/items?page=3", elsewhere.url);
    type Page = Box<dyn Fn(&Request) -> Reply + Send + Sync>;
    let cases: [(&str, Page); 14] = [
        ("page 3 (http://127.0.0.1", Box::new(|_| Reply::new(500, "[]"))),
        ("404 Not Found", Box::new(|_| Reply::new(404, "[]"))),
        ("is not JSON: expected value at line 1", Box::new(|_| Reply::ok("<html>sorry"))),
        ("is not JSON: EOF", Box::new(|_| Reply::ok("{\"data\": [{\"id\": 21}").then(|_| {}))),
        ("has no rows", Box::new(|_| Reply::ok("{\"data\": {\"error\": 1}}"))),
        ("has no rows", Box::new(|_| Reply::ok("{\"data\": null, \"errors\": [1]}"))),
        ("its answer is empty", Box::new(|_| Reply::ok(""))),
        ("has no rows at $.data[*]", Box::new(|_| Reply::ok("{\"error\": \"try later\"}"))),
        (
            "no answer within 2s",
            Box::new(|_| Reply::ok("{").then(|stream| _ = stream.peek(&mut [0]))),
        ),
        ("larger than", Box::new(|_| Reply::ok(gzip(vec![b' '; 3_000_000])))),
        (
            "larger than",
            Box::new(|_| {
                Reply::ok("").then(|stream| while stream.write_all(&[b' '; 9999]).is_ok() {})
            }),
        ),
        ("the pages loop: it has been read", Box::new(move |_| leading_to("items?page=3".into()))),
        (
            "100 empty pages",
            Box::new(move |request| leading_to(format!("?page={}", page_of(request) + 1).into())),
        ),
        ("allow_hosts", Box::new(move |_| leading_to(foreign.clone().into()))),
    ];
    for (words, third) in cases {
        site.answer(
            move |request| if page_of(request) < 3 { paged(request) } else { third(request) },
        );
        project.run(&["warm"]).expect(1).says(words).hides("s3cret");
        assert_eq!(redis.job_keys(), 30, "{words}");
    }
    assert!(elsewhere.requests().is_empty());
}

#[test]
fn credentials_stay_with_their_host() {
    let (elsewhere, redis) = (Site::start(paged), Redis::start());
    let (other, url) = (elsewhere.url.clone(), elsewhere.url.clone());
    let site = Site::start(move |request| match &*request.path {
        "/v1/items" => Reply::new(301, "").with("Location", "/moved"),
        _ => Reply::new(307, "").with("Location", &format!("{other}/items")),
    });
    let job = format!(
        "{ITEMS}rows = 'data'\nnext = 'next'\nheaders = {{ X-Api-Key = 'k' }}\nallow_hosts = ['{url}']"
    );
    assert_eq!(project_on(&site, &redis, &job).warm()["rows"], 30);
    let secrets = |site: &Site| {
        Vec::from_iter(
            site.requests()
                .iter()
                .map(|it| [it.header("authorization"), it.header("x-api-key")].concat()),
        )
    };
    assert_eq!(secrets(&site), ["Bearer s3cretk"; 2]);
    assert_eq!(secrets(&elsewhere), [""; 3]);
}

#[test]
fn a_purged_key_is_read_again_from_the_api() {
    let (site, redis) = (Site::start(|_| Reply::ok("[{\"id\":1},{\"id\":2}]")), Redis::start());
    let project = project_on(&site, &redis, ITEMS);
    let (daemon, api) = (project.daemon(), Api::of(&project));
    daemon.report("items", |report| report["status"] == "ok");
    site.answer(|_| Reply::ok("[{\"id\":1,\"new\":true},{\"id\":2,\"new\":true}]"));
    api.purge(json!({"keys": ["item:1"]}));
    wait_for("the key to be back", || redis.get("item:1").is_some_and(|it| it.contains("new")));
    assert_eq!(api.get("/v1/explain/item:2")["comparison"], "different");
}

#[test]
fn mistakes_in_a_job_on_json_are_named() {
    let (site, redis) = (Site::start(paged), Redis::start());
    for (settings, words) in [
        ("query = 'select 1'", "`query` needs a database"),
        ("rows = '$.data['", "`rows` is not a JSONPath"),
        ("next_param = 'page'", "needs a JSONPath in `next`"),
        ("headers = { X-Key = \"a\\r\\nHost: b\" }", "has a line break"),
        ("", "no row has the field `id`"),
        ("rows = 'data'\nvalue = '{idd}'", "did you mean `id`?"),
        ("rows = 'data'\nnext = 'cursor'", "next_param"),
    ] {
        project_on(&site, &redis, &format!("{ITEMS}{settings}"))
            .run(&["check", "--connect"])
            .expect(78)
            .says(words);
    }
}
