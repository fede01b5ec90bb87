//! Rebuilding a filter of ten times the table's rows, and reading through the daemon.

use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::support::api::Api;
use crate::support::database::Database;
use crate::support::process::program;
use crate::support::redis::{Redis, Setup, programs};
use crate::{medians, timed};

const CONNECTIONS: u64 = 64;

pub fn run(database: &Database, rows: u64) {
    println!("\nFilters and read-through\n");
    let redis = Setup { program: programs().pop().unwrap(), ..Setup::node() }.start();
    rebuild(database, &redis, 10 * rows);
    read_through(database, &redis, rows);
}

fn rebuild(database: &Database, redis: &Redis, ids: u64) {
    database.sql(&format!("create table ids as select generate_series(1, {ids})::int8 as id; vacuum freeze ids; checkpoint"));
    let project = crate::project(database, redis, "never");
    project.jobs("[jobs.ids]\ntype = 'bloom'\nquery = 'select id from ids'\nkey = 'ids'");
    let report = project.warm();
    let cpu = || {
        ["sys", "user"]
            .iter()
            .map(|kind| redis.nodes[0].info(&format!("used_cpu_{kind}")).parse::<f64>().unwrap())
            .sum::<f64>()
    };
    let [copy, ours, cpu] = medians(|| {
        let mut copy = Command::new(program(&["psql"]));
        copy.args([
            "-X",
            &crate::url(database),
            "-o",
            "/dev/null",
            "-c",
            "copy (select id from ids) to stdout",
        ]);
        let (copy, before) = (timed(|| assert!(copy.status().unwrap().success())).0, cpu());
        let (ours, report) = timed(|| project.warm());
        assert_eq!(report["members"], ids);
        [copy, ours, cpu() - before]
    });

    println!(
        "A filter of {ids} ids: {ours:.2} s, a bare COPY {copy:.2} s ({:.2}×); {cpu:.2} s of Redis's CPU; {} bytes, {} false positives",
        ours / copy,
        report["bytes"],
        report["false_positive_rate"]
    );
    database.sql("drop table ids");
}

fn read_through(database: &Database, redis: &Redis, rows: u64) {
    let (queries, project) =
        (database.count_queries("products", 0.0), crate::project(database, redis, "never"));
    project.jobs(
        "[jobs.ids]\ntype = 'bloom'\nquery = 'select id from products'\nkey = 'product-ids'\ngrace = '0s'\n\
         [jobs.products]\nquery = 'select * from products where id <= 10000'\nkey = 'product:{id}'\nttl = '1h'\n\
         lookup = 'select * from counted where id = :id'\nguard = 'ids'",
    );
    project.warm();
    let (_daemon, api) = (project.daemon(), Api::of(&project));
    let [hits] = medians(|| [get(&api, CONNECTIONS, 200_000, 200, |n| 1 + n % 10_000)]);
    println!("Hits from {CONNECTIONS} connections: {hits:.0} a second");

    let one = get(&api, 1, 500, 200, |n| 10_001 + n);
    let (before, count) = (queries(), (rows - 20_000).min(50_000));
    let misses = get(&api, 8 * CONNECTIONS, count, 200, |n| 20_001 + n);
    println!(
        "Misses: {:.1} ms each from one connection; {misses:.0} a second from {}, {} keys a query",
        1e3 / one,
        8 * CONNECTIONS,
        count / (queries() - before) as u64
    );

    let made_up = get(&api, CONNECTIONS, 1_000_000, 404, |n| 100 * rows + n);
    let metrics = api.metrics();
    let passed =
        metrics.lines().find_map(|line| line.split_once("outcome=\"missing\"} ")).unwrap().1;
    println!("Of 1,000,000 made-up ids, at {made_up:.0} a second, {passed} reach the database");
}

/// Reads `count` products, each of which must have this `status`. Returns how many a second.
fn get(api: &Api, connections: u64, count: u64, status: u16, id: impl Fn(u64) -> u64) -> f64 {
    let (next, began) = (AtomicU64::new(0), Instant::now());
    let client = async |_| {
        let mut stream = BufReader::new(
            TcpStream::connect(api.base.trim_start_matches("http://")).await.unwrap(),
        );
        let (mut line, mut body) = (String::new(), Vec::new());
        while let Some(number) =
            Some(next.fetch_add(1, Ordering::Relaxed)).filter(|number| *number < count)
        {
            let request = format!(
                "GET /v1/keys/product:{} HTTP/1.1\r\nAuthorization: Bearer {}\r\n\r\n",
                id(number),
                api.token
            );
            stream.write_all(request.as_bytes()).await.unwrap();
            stream.read_line(&mut line).await.unwrap();
            assert_eq!(line[9..12].parse(), Ok(status));
            while line != "\r\n" {
                line.strip_prefix("content-length: ")
                    .inspect(|length| body.resize(length.trim().parse().unwrap(), 0));
                line.clear();
                stream.read_line(&mut line).await.unwrap();
            }
            line.clear();
            stream.read_exact(&mut body).await.unwrap();
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(futures_util::future::join_all((0..connections).map(client)));
    count as f64 / began.elapsed().as_secs_f64()
}
