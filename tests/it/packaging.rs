//! systemd, the Debian package and the alert rules.
#![cfg(target_os = "linux")]

use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use serde_json::json;

use crate::items;
use crate::purges::serve;
use crate::support::database::{Database, Kind};
use crate::support::process::{output, program};
use crate::support::project::{Project, Running};
use crate::support::redis::Redis;

const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");

#[test]
fn the_daemon_speaks_the_notify_protocol() {
    let (database, redis) = (Database::with_items(Kind::Sqlite, 3), Redis::start());
    let project = Project::new(&database, &redis, &items());
    let socket = UnixDatagram::bind(project.path("notify")).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let until = |wanted: &str| {
        let (mut heard, mut message) = (String::new(), [0; 1024]);
        while !heard.contains(wanted) {
            let length = socket.recv(&mut message).unwrap();
            heard += str::from_utf8(&message[..length]).unwrap();
            assert!(heard.len() < 20_000, "no {wanted} in {heard}");
        }
        heard
    };
    let mut run = project.command(&["run"]);
    let daemon = Running::start(
        run.env("NOTIFY_SOCKET", project.path("notify")).env("WATCHDOG_USEC", "400000"),
    );
    assert_eq!(until("READY=1\n"), "READY=1\n");
    project.run(&["pause"]).expect(0);
    until("STATUS=1 job, 1 paused\n");
    (0..3).for_each(|_| _ = until("WATCHDOG=1\n"));

    project.jobs("bad");
    daemon.signal("HUP");
    assert!(until("READY=1\n").contains("RELOADING=1\nMONOTONIC_USEC="));
    until("the last reload was refused\n");
    daemon.signal("TERM");
    until("STOPPING=1\n");
    daemon.wait().expect(0);
}

#[test]
fn the_package_installs_its_unit_is_sound_and_its_binary_runs_the_main_job() {
    let (folder, checkout) = (tempfile::tempdir().unwrap(), Path::new(CHECKOUT));
    let mut build = Command::new(checkout.join("scripts/package"));
    let package = output(build.arg(env!("CARGO_BIN_EXE_preheat")).arg(folder.path()));
    let root = folder.path().join("root");
    for empty in ["var/lib/dpkg", "etc"] {
        std::fs::create_dir_all(root.join(empty)).unwrap();
    }
    let dpkg = |arguments: &[&str]| {
        let mut dpkg = Command::new(program(&["fakeroot"]));
        dpkg.arg("dpkg").arg("--root").arg(&root).arg("--log=/dev/null");
        output(dpkg.args(["--force-depends,script-chrootless,bad-path"]).args(arguments))
    };
    dpkg(&["--install", &package]);
    assert!(std::fs::read_to_string(root.join("etc/passwd")).unwrap().contains("preheat:x:"));
    let zipped = |path| output(Command::new("gzip").arg("-dc").arg(root.join(path)));
    assert!(zipped("usr/share/man/man1/preheat-schedule.1.gz").contains("after"));
    let completions = root.join("usr/share/bash-completion/completions/preheat");
    assert!(
        output(Command::new("bash").args(["-c", ". \"$0\"; complete -p"]).arg(completions))
            .ends_with(" preheat")
    );

    // The analysis looks for the programs that the unit names.
    let (binary, unit) = (root.join("usr/bin/preheat"), folder.path().join("preheat.service"));
    let text = std::fs::read_to_string(root.join("lib/systemd/system/preheat.service")).unwrap();
    std::fs::write(&unit, text.replace("/usr/bin/preheat", binary.to_str().unwrap())).unwrap();
    let analyze = |arguments: &[&str]| {
        let outcome =
            Running::start(Command::new(program(&["systemd-analyze"])).args(arguments).arg(&unit));
        outcome.wait().expect(0).hides("preheat.service:1").text()
    };
    assert!(!analyze(&["verify", "--man=no"]).contains("preheat.service"));
    analyze(&["security", "--offline=true", "--threshold=15"]);

    // As an operator would fill the starting configuration in.
    let (database, redis) = (Database::new(Kind::Postgres), Redis::start());
    database.sql("create table products as select 7 as id, 'tea' as name, 2.50 as price");
    let config = root.join("etc/preheat/preheat.toml");
    let preheat = |command| {
        let mut preheat = Command::new(&binary);
        output(
            preheat
                .arg(command)
                .env("PREHEAT_CONFIG", &config)
                .env("CREDENTIALS_DIRECTORY", folder.path()),
        )
    };
    preheat("check");
    std::fs::write(folder.path().join("secret_shop"), crate::support::database::PASSWORD).unwrap();
    let text = std::fs::read_to_string(&config).unwrap();
    let is_setting = |line: &&str| line.starts_with('[') || line.contains(" = ");
    let settings =
        Vec::from_iter(text.lines().map(|line| line.trim_start_matches("# ")).filter(is_setting))
            .join("\n")
            .replace("/var/lib", &format!("{}/var/lib", root.display()))
            .replace("postgres://app@localhost/shop", &database.url().replace(":hunter2secret", ""))
            .replace("redis://127.0.0.1:6379", &redis.url());
    std::fs::write(&config, settings).unwrap();
    preheat("warm");
    assert_eq!(redis.get("product:7").unwrap(), r#"{"id":7,"name":"tea","price":2.50}"#);

    dpkg(&["--purge", "preheat"]);
    assert!(!binary.exists() && !root.join("var/lib/preheat").exists());
}

/// Prometheus's own tool holds the rules against what a troubled daemon really reports.
#[test]
fn the_alert_rules_fire_on_a_real_scrape_and_not_on_a_healthy_one() {
    let (database, mut redis) = (Database::with_items(Kind::Sqlite, 10), Redis::start());
    let peak = (chrono::Utc::now() + chrono::TimeDelta::hours(1)).to_rfc3339();
    let jobs = items()
        + &crate::daemon::small(
            "sale",
            &format!("ttl = '1h'\npeaks = [{{ at = '{peak}', lasts = '1h' }}]"),
        );
    let project = Project::new(
        &database,
        &redis,
        &(jobs + &crate::daemon::small("brief", "ttl = '5s'\nevery = '1s'")),
    );
    let (daemon, api) = serve(&project);
    let healthy = api.metrics();

    project.run(&["pause", "sale", "brief"]).expect(0);
    database.sql("delete from items where id > 1");
    project.run(&["trigger", "items", "--wait"]).expect(1);
    redis.run(&["FLUSHALL"]);
    daemon.report("items", |report| report["trigger"] == "cache_lost");
    redis.nodes[0].server.stop();
    api.purge_to(202, json!({"keys": ["other"]}));
    crate::support::wait_for("a stale job", || api.metrics().contains("concern=\"stale\""));
    let troubled = api.metrics();

    let fires = |before: &str, after: &str, alerts: &[&str]| {
        // An hour and a half of each scrape's values, of which the first five minutes are `before`.
        let series = after.lines().filter(|line| !line.starts_with('#')).map(|line| {
            let (name, value) = line.rsplit_once(' ').unwrap();
            let first = before.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
            let values = match name {
                _ if name.contains("next_peak") => "7200x90".into(),
                _ if name.contains("pending_purge_seconds") && value != "0.0" => {
                    format!("{value}+60x90")
                }
                _ if name.contains("losses") => format!("{}x65 {value}x25", first.unwrap()),
                _ => format!("{value}x90"),
            };
            json!({"series": name, "values": values})
        });
        let expected = alerts
            .iter()
            .map(|name| json!({"labels": format!("{{alertname=\"Preheat{name}\"}}"), "value": 1}));
        let query = json!({"expr": "group by (alertname) (ALERTS{alertstate=\"firing\"})", "eval_time": "70m", "exp_samples": Vec::from_iter(expected)});
        let test = json!({"interval": "1m", "input_series": Vec::from_iter(series), "promql_expr_test": [query]});
        project.write(
            "test.json",
            json!({"rule_files": [format!("{CHECKOUT}/packaging/alerts.yml")], "tests": [test]})
                .to_string(),
        );
        Running::start(
            Command::new(program(&["promtool"]))
                .args(["test", "rules"])
                .arg(project.path("test.json")),
        )
        .wait()
        .expect(0);
    };
    fires(&healthy, &healthy, &[]);
    let alerts = [
        "CacheDown",
        "CacheLost",
        "JobHeld",
        "JobPaused",
        "JobStale",
        "KeysNotBack",
        "PeakAtRisk",
        "PurgesPending",
    ];
    fires(&healthy, &troubled, &alerts);
}
