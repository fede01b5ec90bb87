//! A folder with a configuration in it, and the binary run there.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use serde_json::Value;

use super::database::Database;
use super::process::{free_port, signal};
use super::redis::Redis;
use super::wait_for;

pub struct Project {
    /// Where its daemon listens.
    pub port: u16,
    folder: tempfile::TempDir,
}

impl Project {
    pub fn empty() -> Self {
        Self { port: free_port(), folder: tempfile::tempdir().unwrap() }
    }

    /// With the source `db`, the cache `main`, and `jobs`.
    pub fn new(database: &Database, redis: &Redis, jobs: &str) -> Self {
        Self::on(database, &format!("url = '{}'", redis.url()), jobs)
    }

    /// As [`Self::new`], with these settings for the cache.
    pub fn on(database: &Database, cache: &str, jobs: &str) -> Self {
        let project = Self::empty();
        project.connect(&format!("url = '{}'", database.url()), cache);
        project.jobs(jobs);
        project
    }

    /// Writes the main file, with these settings for the source and for the cache.
    pub fn connect(&self, source: &str, cache: &str) {
        let main = format!(
            "admin.listen = '127.0.0.1:{}'\n[sources.db]\n{source}\n[caches.main]\n{cache}\n",
            self.port
        );
        self.write("preheat.toml", main);
    }

    /// Puts `line` at the top of the main file.
    pub fn set(&self, line: &str) {
        self.write(
            "preheat.toml",
            format!("{line}\n{}", std::fs::read_to_string(self.path("preheat.toml")).unwrap()),
        );
    }

    pub fn jobs(&self, text: &str) {
        self.write("jobs/all.toml", text);
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), content).unwrap();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_preheat"));
        command
            .args(arguments)
            .current_dir(self.folder.path())
            .env_remove("PREHEAT_CONFIG")
            .env_remove("PREHEAT_LOG");
        command
    }

    pub fn run(&self, arguments: &[&str]) -> Outcome {
        self.start(arguments).wait()
    }

    pub fn start(&self, arguments: &[&str]) -> Running {
        Running::start(&mut self.command(arguments))
    }

    /// Runs every job, of which all must end `ok`, and returns the first's report.
    #[track_caller]
    pub fn warm(&self) -> Value {
        self.run(&["warm", "--json"]).expect(0).reports().remove(0)
    }

    /// Runs the only job, which must end with `status`, and returns its report.
    #[track_caller]
    pub fn warm_to(&self, status: &str) -> Value {
        let report = self.run(&["warm", "--json"]).expect(1).reports().remove(0);
        assert_eq!(report["status"], status, "{report}");
        report
    }

    /// Whether `plan` finds nothing to change for any job. It does not compare filters.
    pub fn is_in_step(&self) -> bool {
        let plans = self.run(&["plan", "--json"]).reports();
        let is_idle = |plan: &Value| {
            plan["status"] == "ok"
                && (plan["members"].is_u64() || matches!(counts(plan), [0, 0, _, 0]))
        };
        !plans.is_empty() && plans.iter().all(is_idle)
    }

    pub fn daemon(&self) -> Running {
        let daemon = self.start(&["run", "--json"]);
        wait_for("the daemon to start", || daemon.so_far().stderr.contains("\"started\""));
        daemon
    }
}

pub struct Running {
    child: Child,
    logs: tempfile::TempDir,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let logs = tempfile::tempdir().unwrap();
        let log = |name| File::create(logs.path().join(name)).unwrap();
        let child =
            command.stdin(Stdio::null()).stdout(log("out")).stderr(log("err")).spawn().unwrap();
        Self { child, logs }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, name: &str) {
        signal(self.id(), name);
    }

    /// Has a daemon read its configuration again, and waits until it has taken or refused it.
    pub fn reload(&self) -> Outcome {
        let reloads = || self.so_far().stderr.matches("reloaded").count();
        let before = reloads();
        self.signal("HUP");
        wait_for("the reload", || reloads() > before);
        self.so_far()
    }

    /// The whole lines that it has printed.
    pub fn so_far(&self) -> Outcome {
        let read = |path: &Path| {
            let text = String::from_utf8_lossy(&std::fs::read(path).unwrap()).into_owned();
            text[..text.rfind('\n').map_or(0, |end| end + 1)].to_owned()
        };
        Outcome {
            code: None,
            stdout: read(&self.logs.path().join("out")),
            stderr: read(&self.logs.path().join("err")),
        }
    }

    /// Waits for a report of `job` that `fits`, and returns it.
    #[track_caller]
    pub fn report(&self, job: &str, fits: impl Fn(&Value) -> bool) -> Value {
        let find = || self.so_far().reports_of(job).into_iter().find(&fits);
        wait_for(&format!("a report of {job}"), || find().is_some());
        find().unwrap()
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    #[track_caller]
    pub fn wait(mut self) -> Outcome {
        wait_for("preheat to end", || self.has_ended());
        Outcome { code: self.child.wait().unwrap().code(), ..self.so_far() }
    }

    #[track_caller]
    pub fn stop(self) -> Outcome {
        self.signal("TERM");
        self.wait().expect(0)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("{}", self.so_far().text());
        }
    }
}

pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn expect(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{}", self.text());
        self
    }

    #[track_caller]
    pub fn says(self, words: &str) -> Self {
        assert!(self.text().contains(words), "`{words}` is not in:\n{}", self.text());
        self
    }

    #[track_caller]
    pub fn hides(self, words: &str) -> Self {
        assert!(!self.text().contains(words), "`{words}` is in:\n{}", self.text());
        self
    }

    pub fn text(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }

    pub fn reports(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn reports_of(&self, job: &str) -> Vec<Value> {
        self.reports().into_iter().filter(|report| report["job"] == job).collect()
    }
}

/// A report's keys created, updated, unchanged and removed.
pub fn counts(report: &Value) -> [u64; 4] {
    ["created", "updated", "unchanged", "removed"].map(|field| report[field].as_u64().unwrap())
}
