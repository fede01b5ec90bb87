//! `preheat check`, and the configuration as people write it.

use preheat::config::Catalog;

use crate::support::project::{Project, Running};

const MAIN: &str = "[sources.shop]\nurl = 'postgres://app:s3cret@127.0.0.1/shop'\n[caches.main]\nurl = 'redis://127.0.0.1'\n";
const JOB: &str =
    "[jobs.products]\nquery = 'select id, name from products'\nkey = 'product:{id}'\n";

fn project(jobs: &str) -> Project {
    let project = Project::empty();
    project.write("preheat.toml", MAIN);
    project.jobs(jobs);
    project
}

#[test]
fn every_error_is_reported_at_once_with_its_place_and_remedy() {
    let project = project(
        r#"[jobs.products]
query = "select id, name, price from products"
key = "product:{product_id}"
ttl = 60
evry = "5m"

[jobs.twin]
query = "select * from products"
key = "product:{sku}"
ttl = "2 days"
cron = "0 9 * * MON-FRI"
"#,
    );
    let expected = r#"error: job `products`: key uses {product_id}, which the query does not return
  --> jobs/all.toml:3:7
  = help: its columns are id, name, price
error: job `products`: `ttl` needs a unit
  --> jobs/all.toml:4:7
  = help: write "60s" for seconds, or "60m" for minutes; or write "never"
error: job `products`: unknown key `evry`
  --> jobs/all.toml:5:1
  = help: did you mean `every`?
error: job `twin`: `key` has the same shape as the key of job `products`
  --> jobs/all.toml:9:7
  = help: give each job its own prefix; the other is at jobs/all.toml:3:7
error: job `twin`: `ttl` (2days) is shorter than the longest gap between runs (3days), so keys would expire before they are refreshed
  --> jobs/all.toml:10:7
  = help: lengthen `ttl`, run more often, or leave the schedule out for preheat to choose
"#;
    for command in ["check", "run", "warm", "plan"] {
        assert_eq!(project.run(&[command]).expect(78).stderr, expected);
    }
    let problems = project.run(&["check", "--json"]).expect(78).reports();
    assert_eq!(
        problems.iter().map(|problem| problem["line"].as_u64().unwrap()).collect::<Vec<_>>(),
        [3, 4, 5, 9, 10]
    );
}

#[test]
fn each_mistake_is_one_error_that_names_it() {
    for (settings, words) in [
        ("", "`ttl` is missing"),
        ("tll = '1h'", "did you mean `ttl`?"),
        ("ttl = '60'", "needs a unit"),
        ("ttl = 'soon'", "is not a duration"),
        ("ttl = '-1h'", "is not a duration"),
        ("ttl = -1", "write \"never\""),
        ("ttl = '0s'", "shorter than 100ms"),
        ("ttl = '5M'", "minutes or months"),
        ("ttl = '101 years'", "longer than 100 years"),
        ("ttl = '1m'\nevery = '5m'", "shorter than the longest gap"),
        ("ttl = '24h'\ncron = '0 9 * * *'\ntimezone = 'Europe/Berlin'", "(1day 1h)"),
        ("ttl = '1h'\nevery = '5m'\ncron = '* * * * *'", "both set"),
        ("ttl = 'never'\ncron = '61 * * * *'", "not a cron expression"),
        ("ttl = 'never'\ncron = '0 0 30 2 *'", "never fires"),
        ("ttl = 'never'\ntimezone = 'Europe/Berln'", "did you mean `Europe/Berlin`?"),
        ("ttl = 'never'\ntype = 'sorted'\nscore = 'id'", "the types are"),
        ("ttl = 'never'\ntype = 'zset'", "`score` is missing"),
        ("ttl = 'never'\nscore = 'id'", "only for sorted sets"),
        ("ttl = 'never'\ntype = 'hash'\nvalue = '{id}'", "not for hashes"),
        ("ttl = 'never'\nvalue = '{id'", "never closed"),
        ("ttl = 'never'\nvalue = '{nme}'", "did you mean `name`?"),
        ("ttl = 'never'\ntags = ['c:{category}']", "tags uses {category}"),
        ("ttl = 'never'\n[webhooks.x]\nurl = 'ftp://x'\nsecret = 's'", "start it with https://"),
        ("ttl = 'never'\nomit = ['id', 'name']", "no column is left"),
        ("ttl = 'never'\nsource = 'shpo'", "did you mean `shop`?"),
        ("ttl = 'never'\nprune = 'no'", "true or false"),
        ("ttl = 'never'\nttl = '1h'", "duplicate key"),
        ("ttl = “1h”", "straight quotes"),
        ("ttl = 'never'\n[jobs.'a b']", "not a valid name"),
        ("ttl = 'never'\n[caches.main]\nurl = 'redis://127.0.0.1'", "defined twice"),
        ("ttl = 'never'\n[job.x]", "did you mean `jobs`?"),
        (
            "ttl = 'never'\n[jobs.x]\nquery = 'select 1; select 2'\nkey = 'x'\nttl = '1h'",
            "more than one statement",
        ),
        ("ttl = 'never'\n[jobs.x]\nquery = 'delete from t'\nkey = 'x'\nttl = '1h'", "read-only"),
        (
            "ttl = 'never'\n[jobs.x]\nquery = 'select 1'\nkey = 'preheat:x'\nttl = '1h'",
            "preheat's own keys",
        ),
        (
            "ttl = 'never'\n[jobs.x]\nquery = 'select a.id, b.id from a, b'\nkey = 'x'\nttl = '1h'",
            "several columns named `id`",
        ),
    ] {
        let outcome = project(&format!("{JOB}{settings}"))
            .run(&["check"])
            .expect(78)
            .says(words)
            .says("--> jobs/all.toml:")
            .says("= help: ");
        assert_eq!(outcome.stderr.matches("\n  --> ").count(), 1, "{}", outcome.stderr);
    }
}

#[test]
fn likely_slips_are_warned_of() {
    let project = project(&format!("{}ttl = '1h'\nvalue = 'name'", JOB.replace("{id}", "${id}")));
    project.set("admin.listen = '0.0.0.0:7171'");
    project
        .run(&["check"])
        .expect(0)
        .says("without the $")
        .says("write {name}")
        .says("in the clear");
}

#[test]
fn no_problem_shows_a_secret() {
    for (url, words) in [
        ("url = 'oracle://app:s3cret@127.0.0.1'", "start it with postgres://"),
        ("url = 'postgres://app:s3cret/x@127.0.0.1/shop'", "is not a URL"),
        ("url = 'postgres://app:12/s3cret@127.0.0.1/shop'", "is not a URL"),
        ("url = 'postgres://app:12?s3cret@127.0.0.1/shop'", "is not a URL"),
        ("url = 'postgres://app:12#s3cret@127.0.0.1/shop'", "is not a URL"),
        ("url = postgres://app:s3cret@127.0.0.1", "invalid TOML"),
        ("uri = 'postgres://app:s3cret@127.0.0.1'", "did you mean `url`?"),
        ("url = 'postgres://${ABSENT}:s3cret@127.0.0.1'", "ABSENT, which is not set"),
        ("url_file = 'absent'\npassword = 's3cret'", "cannot read absent"),
    ] {
        let project = Project::empty();
        project.write("preheat.toml", format!("[sources.shop]\n{url}"));
        project.run(&["check"]).expect(78).says(words).says("preheat.toml:2:").hides("s3cret");
    }
}

#[test]
fn a_file_as_people_save_and_type_it_means_the_same() {
    let load = |main: &str, jobs: &str| {
        let project = project(jobs);
        project.write("preheat.toml", main);
        project.write("jobs/._all.toml", [0xff, 0]);
        project.write("jobs/all.toml.bak", jobs);
        format!(
            "{:?}",
            Catalog::load(&project.path("preheat.toml"), chrono::Utc::now()).unwrap().jobs
        )
    };
    let tidy = format!(
        "{JOB}ttl = '90m'\njitter = '9m'\ntype = 'list'\ncaches = ['main']\nvalue = '''{{id}}\n{{name}}'''\n"
    );
    let clean = load(MAIN, &tidy);
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    assert_eq!(load(&windows(MAIN), &windows(&tidy)), clean);
    assert_eq!(load(&MAIN.replace("postgres:", "PostgreSQL:"), &tidy), clean);
    for (from, to) in [
        ("90m", "1 hour 30 minutes"),
        ("90m", " 1H 30min "),
        ("90m", "1.5h"),
        ("'9m'", "'10%'"),
        ("list", "List"),
        ("['main']", "'main'"),
        ("product:{id}", "product:{ id }"),
        ("from products", "from products ;  "),
    ] {
        assert_eq!(load(MAIN, &tidy.replace(from, to)), clean, "{to}");
    }
    assert_eq!(
        load(MAIN, &format!("{JOB}ttl = 'Never'")),
        load(MAIN, &format!("{JOB}ttl = 'never'"))
    );
}

#[test]
fn another_encoding_or_a_huge_file_is_refused_by_name() {
    let project = project("");
    project.write("jobs/all.toml", [0xff, 0xfe, b'[', 0]);
    project.run(&["check"]).expect(78).says("jobs/all.toml: it is not UTF-8");
    project.run(&["check", "--config", "/dev/zero"]).expect(78).says("larger than 16 MiB");
}

#[test]
fn the_file_is_found_by_flag_or_variable_and_paths_count_from_it() {
    let (project, elsewhere) = (project(&format!("{JOB}ttl = '1h'")), Project::empty());
    project.write(
        "preheat.toml",
        "sources.shop.url_file = 'secrets/url'\ncaches.main.url = 'redis://127.0.0.1'",
    );
    project.write("secrets/url", "sqlite://shop.db\n");
    let path = project.path("preheat.toml");
    elsewhere.run(&["--config", path.to_str().unwrap(), "check"]).expect(0).says("ok: 1 job");
    let by_variable = Running::start(elsewhere.command(&["check"]).env("PREHEAT_CONFIG", &path));
    by_variable.wait().expect(0).says("ok: 1 job");
    let catalog = Catalog::load(&path, chrono::Utc::now()).unwrap();
    let places = format!("{:?} {:?}", catalog.sources, catalog.state);
    assert!(
        ["shop.db", "state/preheat.db"]
            .iter()
            .all(|name| places.contains(project.path(name).to_str().unwrap()))
    );
    elsewhere.run(&["check", "--config", "absent.toml"]).expect(78).says("cannot read absent.toml");
}
