//! The files in `jobs/`, the configurations in the docs, and the reference of all settings.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::support::database::{Database, Kind};
use crate::support::process::{client, output};
use crate::support::project::{Project, Running, counts};
use crate::support::redis::Redis;

const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");
const SOURCE: &str = "[sources.shop]\nurl = 'postgres://shop.invalid/shop'\n";
const CACHE: &str = "[caches.main]\nurl = 'redis://cache.invalid'\n";
const JOB: &str =
    "[jobs.products]\nquery = 'select id from products'\nkey = 'product:{id}'\nttl = '1h'\n";

fn files_in(folder: &str) -> impl Iterator<Item = (PathBuf, String)> {
    let paths = std::fs::read_dir(Path::new(CHECKOUT).join(folder))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    paths.filter_map(|path| std::fs::read_to_string(&path).ok().map(|text| (path, text)))
}

fn blocks<'a>(page: &'a str, language: &str) -> impl Iterator<Item = &'a str> {
    page.split("```").skip(1).step_by(2).filter_map(move |block| block.strip_prefix(language))
}

fn shop() -> Database {
    let database = Database::new(Kind::Sqlite);
    database.sql(include_str!("../../src/cli/demo/shop.sql"));
    database
}

/// `block` with whatever it takes for granted.
fn completed(block: &str) -> String {
    let recipes = include_str!("../../jobs/user_ids.toml").replace("user_ids", "product_ids");
    let url_job = "[jobs.product-pages]\nsitemap = 'https://shop.invalid/map.xml'\n";
    let caches =
        ["eu", "us"].map(|name| CACHE.replace("main", name).replace("cache.", &format!("{name}.")));
    let mut whole = match block.trim_start() {
        part if part.starts_with("[jobs.product-pages.") => format!("{url_job}{part}"),
        part if part.starts_with("[jobs.products]\ncaches") => {
            part.replace("[jobs.products]\n", &format!("{}{JOB}", caches.concat()))
        }
        part if !part.contains("[jobs.") && part.starts_with('[') => format!("{part}{JOB}"),
        part if !part.contains("[jobs.") => format!("{JOB}{part}"),
        part => part.to_owned(),
    };
    whole.extend(block.contains("\"product_ids\"").then_some(&*recipes));
    whole.extend(
        [("[sources.", SOURCE), ("[caches.", CACHE)]
            .map(|(start, table)| if whole.contains(start) { "" } else { table }),
    );
    whole
}

#[test]
fn every_configuration_in_the_docs_passes_check_and_fits_the_schema() {
    let (project, mut all) = (Project::empty(), Vec::new());
    let pages =
        files_in("docs").chain(files_in("").filter(|(path, _)| path.ends_with("README.md")));
    for (path, page) in pages {
        for block in blocks(&page, "toml") {
            let name = format!("{}-{}.toml", path.file_stem().unwrap().display(), all.len());
            project.write(&name, completed(block));
            let mut check = project.command(&["check", "--config", &name]);
            check.envs(
                block.split("${").skip(1).filter_map(|rest| Some((rest.split_once('}')?.0, "x"))),
            );
            Running::start(&mut check).wait().expect(0).hides("warning");
            all.push(project.path(&name));
        }
    }
    assert!(all.len() > 12);
    all.extend(files_in("jobs").map(|(path, _)| path));
    project.write("schema.json", project.run(&["schema"]).stdout);
    let validate = "import json, sys, tomllib, jsonschema
schema = json.load(open('schema.json'))
for path in sys.argv[1:]: jsonschema.validate(tomllib.load(open(path, 'rb')), schema)
print(jsonschema.Draft7Validator(schema).is_valid({'jobs': {'a': {'tll': '1h'}}}))";
    assert_eq!(
        output(client("python3").args(["-c", validate]).args(all).current_dir(project.path(""))),
        "False"
    );
}

#[test]
fn the_reference_is_current_and_has_exactly_the_settings_that_are_read() {
    let project = Project::empty();
    let printed = project.run(&["schema", "--markdown"]).stdout;
    assert!(
        printed == include_str!("../../docs/reference.md"),
        "run `preheat schema --markdown > docs/reference.md`"
    );

    let schema: Value = serde_json::from_str(&project.run(&["schema"]).stdout).unwrap();
    let (named, job) = ("additionalProperties", "/properties/jobs/additionalProperties");
    let url_job = "[jobs.a]\ntype = 'url'\n";
    for (pointer, tables) in [
        (String::new(), vec![String::new()]),
        ("/properties/admin".into(), vec!["[admin]".into()]),
        (
            format!("/properties/sources/{named}"),
            vec![SOURCE.into(), SOURCE.replace("postgres", "https")],
        ),
        (format!("/properties/caches/{named}"), vec![CACHE.into()]),
        (format!("/properties/webhooks/{named}"), vec!["[webhooks.a]".into()]),
        (job.into(), vec![JOB.into(), url_job.into()]),
        (format!("{job}/properties/backup"), vec![format!("{JOB}[jobs.products.backup]")]),
        (format!("{job}/properties/peaks/anyOf/1"), vec![format!("{JOB}[[jobs.products.peaks]]")]),
        (format!("{job}/properties/purge/anyOf/0"), vec![format!("{url_job}[jobs.a.purge]")]),
    ] {
        let mut read = BTreeSet::new();
        for table in tables {
            project.write("preheat.toml", format!("{table}\nzzzzzzzz = {{}}"));
            let refusal = project.run(&["check"]).stderr;
            let keys =
                refusal.lines().find_map(|line| line.split_once("the keys here are ")).unwrap().1;
            read.extend(keys.split(", ").map(str::to_owned));
        }
        let described = schema.pointer(&pointer).unwrap()["properties"].as_object().unwrap();
        assert_eq!(BTreeSet::from_iter(described.keys().cloned()), read, "{pointer}");
    }
}

#[test]
fn every_file_in_jobs_passes_check_on_the_sample_shop() {
    let (database, redis) = (shop(), Redis::start());
    let project = Project::new(&database, &redis, "");
    files_in("jobs").for_each(|(path, text)| {
        project.write(&format!("jobs/{}", path.file_name().unwrap().display()), text)
    });
    let outcome = project.run(&["check", "--connect", "--json"]).expect(0).hides("warning");
    assert_eq!(outcome.reports()[0]["jobs"], 13);
}

#[test]
fn django_reads_what_its_recipe_writes() {
    let (database, redis) = (shop(), Redis::start());
    let project = Project::new(&database, &redis, include_str!("../../jobs/frameworks.toml"));
    project.run(&["warm", "django"]).expect(0);
    let settings = blocks(include_str!("../../docs/frameworks.md"), "python").next().unwrap();
    project.write(
        "settings.py",
        format!("SECRET_KEY = 'x'\n{}", settings.replace("redis://127.0.0.1:6379", &redis.url())),
    );
    let script = "from django.core.cache import caches
cache = caches['preheat']
print(cache.get('product:7'), len(cache.get_many([f'product:{id}' for id in range(6000)])), cache.get('product:0'))";
    let printed = output(
        client("python3")
            .args(["-c", script])
            .env("DJANGO_SETTINGS_MODULE", "settings")
            .current_dir(project.path("")),
    );
    assert_eq!(printed, "{'id': 7, 'name': 'Oak stool 7', 'price': Decimal('7.58')} 5000 None");
}

#[test]
fn for_each_makes_a_job_for_every_tenant() {
    let (a, b, redis) = (
        Database::with_items(Kind::Postgres, 4),
        Database::with_items(Kind::Mysql, 6),
        Redis::start(),
    );
    let project = Project::empty();
    project.write(
        "preheat.toml",
        format!(
            "sources.a.url = '{}'\nsources.b.url = '{}'\ncaches.main.url = '{}'",
            a.url(),
            b.url(),
            redis.url()
        ),
    );
    let job = r#"[jobs.items]
        for_each = { tenant = ["a", "b"], rest = [0, 1] }
        source = "{tenant}"
        query = "select id, :tenant as tenant, ':tenant' as text from items where id % 2 = :rest"
        key = "{{{tenant}}}:{rest}:{id}"
        tags = ["of:{tenant}"]
        ttl = "1h""#;
    project.jobs(job);
    let reports = project.run(&["warm", "--json"]).expect(0).hides("warning").reports();
    let made = BTreeSet::from_iter(
        reports.iter().map(|report| (report["job"].as_str().unwrap(), counts(report)[0])),
    );
    assert_eq!(
        made,
        [("items.a.0", 2), ("items.a.1", 2), ("items.b.0", 3), ("items.b.1", 3)].into()
    );
    assert_eq!(redis.get("{b}:1:5").unwrap(), r#"{"id":5,"tenant":"b","text":":tenant"}"#);
    project.run(&["purge", "--direct", "--tag", "of:a"]).expect(0).says("4 keys");

    for (from, to, status, words) in [
        ("\"b\"]", "\"b'; --\"]", 78, "cannot be part of a job's name"),
        ("[0, 1]", "[]", 78, "has no value for `rest`"),
        ("[0, 1]", "[1, 1]", 78, "is defined twice"),
        (":{rest}:", ":", 78, "has the same shape"),
        ("ttl =", "after = 'items'\nttl =", 78, "`after` makes a cycle"),
        ("= :rest", "= 0", 0, "neither `source` nor `query` uses `rest`"),
    ] {
        project.jobs(&job.replace(from, to));
        project.run(&["check"]).expect(status).says(words);
    }
    project.jobs(&job.replace("1h", "soon"));
    assert_eq!(project.run(&["check"]).expect(78).stderr.matches("error:").count(), 1);
}
