//! A Redis of one's own, as a node or a Cluster, and a plain client to see what is in it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use redis::{Client, Connection, FromRedisValue, RedisResult, TlsCertificates, Value};

use super::process::{Server, folder, free_port, program};
use super::{tls, wait_for};

/// The server on the PATH, and then any that `PREHEAT_TEST_REDIS` lists like a PATH.
pub fn programs() -> Vec<PathBuf> {
    let others = std::env::var_os("PREHEAT_TEST_REDIS").unwrap_or_default();
    let others = std::env::split_paths(&others).filter(|path| !path.as_os_str().is_empty());
    [program(&["redis-server", "valkey-server"])].into_iter().chain(others).collect()
}

#[derive(Clone, Debug)]
pub struct Setup {
    pub program: PathBuf,
    /// More than one makes a Cluster.
    pub nodes: usize,
    pub tls: bool,
    /// For the server.
    pub arguments: Vec<String>,
}

impl Setup {
    pub fn node() -> Self {
        Self { program: programs().remove(0), nodes: 1, tls: false, arguments: Vec::new() }
    }

    pub fn cluster() -> Self {
        Self { nodes: 3, ..Self::node() }
    }

    pub fn start(self) -> Redis {
        let certificates = tempfile::tempdir().unwrap();
        let files = self.tls.then(|| tls::issue(certificates.path()));
        let nodes = (0..self.nodes)
            .map(|_| Node::start(&self, files.as_ref(), free_port(), folder()))
            .collect();
        let redis = Redis { nodes, setup: self, certificates, files };
        if redis.nodes.len() > 1 {
            redis.form_cluster();
        }
        redis
    }
}

pub struct Node {
    pub server: Server,
    pub port: u16,
    client: Client,
}

impl Node {
    /// With this in its folder, a node is a Sentinel.
    pub const SENTINEL_FILE: &str = "sentinel.conf";

    fn start(setup: &Setup, tls: Option<&[PathBuf; 3]>, port: u16, folder: PathBuf) -> Self {
        let mut run = Command::new(&setup.program);
        if folder.join(Self::SENTINEL_FILE).exists() {
            run.arg(folder.join(Self::SENTINEL_FILE)).arg("--sentinel");
        }
        run.args(["--repl-diskless-sync-delay", "0"]);
        run.args([
            "--bind",
            "127.0.0.1",
            "--save",
            "",
            "--cluster-enabled",
            if setup.nodes > 1 { "yes" } else { "no" },
        ]);
        run.args(&setup.arguments);
        let client = match tls {
            None => {
                run.args(["--port", &port.to_string()]);
                Client::open(format!("redis://127.0.0.1:{port}"))
            }
            Some([ca, cert, key]) => {
                run.args([
                    "--port",
                    "0",
                    "--tls-port",
                    &port.to_string(),
                    "--tls-auth-clients",
                    "no",
                    "--tls-cluster",
                    "yes",
                    "--tls-replication",
                    "yes",
                ]);
                run.arg("--tls-ca-cert-file")
                    .arg(ca)
                    .arg("--tls-cert-file")
                    .arg(cert)
                    .arg("--tls-key-file")
                    .arg(key);
                _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
                let trust = TlsCertificates {
                    client_tls: None,
                    root_cert: Some(std::fs::read(ca).unwrap()),
                };
                Client::build_with_tls(format!("rediss://127.0.0.1:{port}"), trust)
            }
        };
        let node =
            Self { server: Server::start(folder, "KILL", &run), port, client: client.unwrap() };
        node.server.wait_until(|| node.try_call::<String>(&["PING"]).is_ok());
        node
    }

    pub fn replicate(&self, primary: &Self) {
        self.call::<()>(&["REPLICAOF", "127.0.0.1", &primary.port.to_string()]);
        wait_for("the replica to catch up", || self.info("master_link_status") == "up");
    }

    pub fn connect(&self) -> Connection {
        self.client.get_connection().unwrap()
    }

    pub fn try_call<T: FromRedisValue>(&self, words: &[&str]) -> RedisResult<T> {
        redis::Cmd::new().arg(words).query(&mut self.client.get_connection()?)
    }

    #[track_caller]
    pub fn call<T: FromRedisValue>(&self, words: &[&str]) -> T {
        self.try_call(words).unwrap()
    }

    /// A field of `INFO`, or nothing.
    pub fn info(&self, field: &str) -> String {
        let all: String = self.call(&["INFO", "everything"]);
        all.lines()
            .find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))
            .unwrap_or_default()
            .to_owned()
    }
}

pub struct Redis {
    pub nodes: Vec<Node>,
    pub setup: Setup,
    certificates: tempfile::TempDir,
    files: Option<[PathBuf; 3]>,
}

impl Redis {
    pub fn start() -> Self {
        Setup::node().start()
    }

    pub fn url(&self) -> String {
        format!(
            "{}://127.0.0.1:{}",
            if self.setup.tls { "rediss" } else { "redis" },
            self.nodes[0].port
        )
    }

    pub fn ca_file(&self) -> PathBuf {
        self.certificates.path().join("ca.pem")
    }

    /// A further node like its own, which is no part of it yet.
    pub fn spare(&self, folder: PathBuf) -> Node {
        Node::start(&self.setup, self.files.as_ref(), free_port(), folder)
    }

    /// Kills the first node, and starts an empty one on its port.
    pub fn restart(&mut self) {
        self.restart_from(&[]);
    }

    /// The first node's data.
    pub fn snapshot(&self) -> Vec<u8> {
        self.run(&["SAVE"]);
        std::fs::read(self.nodes[0].server.folder.join("dump.rdb")).unwrap()
    }

    pub fn restart_from(&mut self, snapshot: &[u8]) {
        self.nodes[0].server.stop();
        let folder = folder();
        if !snapshot.is_empty() {
            std::fs::write(folder.join("dump.rdb"), snapshot).unwrap();
        }
        self.nodes[0] = Node::start(&self.setup, None, self.nodes[0].port, folder);
    }

    /// Runs a command on whichever node has its key.
    #[track_caller]
    pub fn call<T: FromRedisValue>(&self, words: &[&str]) -> T {
        let replies = self.nodes.iter().map(|node| node.try_call(words));
        let mut answered = replies
            .filter(|reply| !reply.as_ref().is_err_and(|error| error.code() == Some("MOVED")));
        answered.next().unwrap().unwrap()
    }

    #[track_caller]
    pub fn run(&self, words: &[&str]) {
        self.call::<()>(words);
    }

    /// Runs a command on every node.
    #[track_caller]
    pub fn everywhere(&self, words: &[&str]) {
        self.nodes.iter().for_each(|node| node.call::<()>(words));
    }

    pub fn get(&self, key: &str) -> Option<String> {
        self.call(&["GET", key])
    }

    /// How many keys the first node has that are not preheat's own.
    pub fn job_keys(&self) -> u64 {
        let count = "return redis.call('DBSIZE') - #redis.call('KEYS', 'preheat:*')";
        self.call(&["EVAL", count, "0"])
    }

    /// All keys, but for preheat's lasting ones.
    pub fn keys(&self) -> Vec<String> {
        self.each::<()>(&[]).into_keys().collect()
    }

    /// For every key but preheat's lasting ones, the reply to `command` with the key as its first argument.
    pub fn each<T: FromRedisValue>(&self, command: &[&str]) -> BTreeMap<String, T> {
        let mut all = BTreeMap::new();
        for node in &self.nodes {
            let mut connection = node.connect();
            let mut scan = redis::cmd("SCAN");
            let scan =
                scan.cursor_arg(0).arg("COUNT").arg(1000).clone().iter::<String>(&mut connection);
            let keys: Vec<_> = scan
                .unwrap()
                .map(Result::unwrap)
                .filter(|key| !key.starts_with("preheat:") || key.starts_with("preheat:staged:"))
                .collect();
            for keys in keys.chunks(1000) {
                let replies = match command.split_first() {
                    None => vec![Value::Nil; keys.len()],
                    Some((name, rest)) => {
                        let mut pipeline = redis::pipe();
                        keys.iter().for_each(|key| _ = pipeline.cmd(name).arg(key).arg(rest));
                        pipeline.query(&mut connection).unwrap()
                    }
                };
                all.extend(
                    keys.iter()
                        .cloned()
                        .zip(replies.into_iter().map(|reply| T::from_redis_value(reply).unwrap())),
                );
            }
        }
        all
    }

    /// How often the nodes have run `command` since their statistics were reset.
    pub fn calls(&self, command: &str) -> u64 {
        let of = |node: &Node| {
            let line = node.info(&format!("cmdstat_{command}"));
            line.split(['=', ',']).nth(1).map_or(0, |calls| calls.parse::<u64>().unwrap())
        };
        self.nodes.iter().map(of).sum()
    }

    fn form_cluster(&self) {
        let slots: Vec<_> = (0..16384).map(|slot| slot.to_string()).collect();
        let shares = slots.chunks(slots.len().div_ceil(self.nodes.len()));
        for (epoch, (node, share)) in (1..).zip(self.nodes.iter().zip(shares)) {
            let words: Vec<_> = ["CLUSTER", "ADDSLOTS"]
                .into_iter()
                .chain(share.iter().map(String::as_str))
                .collect();
            node.call::<()>(&words);
            node.call::<()>(&["CLUSTER", "SET-CONFIG-EPOCH", &format!("{epoch}")]);
        }
        for other in &self.nodes {
            self.everywhere(&["CLUSTER", "MEET", "127.0.0.1", &other.port.to_string()]);
        }
        let is_whole =
            |node: &Node| node.call::<String>(&["CLUSTER", "INFO"]).contains("cluster_state:ok");
        wait_for("the Cluster to form", || self.nodes.iter().all(is_whole));
    }
}

/// A name for `program` in a report, such as "Redis 8.8.0".
pub fn version(program: &Path) -> String {
    let text = super::process::output(Command::new(program).arg("--version"));
    let number = text.split_whitespace().find_map(|word| word.strip_prefix("v=")).unwrap();
    format!("{} {number}", text.split_whitespace().next().unwrap())
}
