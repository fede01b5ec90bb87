//! A fresh database of each kind, on one PostgreSQL and one MariaDB that most tests share.

use std::io::Write;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex};

use super::process::{
    Server, as_owner, folder, free_port, has_ended, output, program, signal, unprivileged,
};
use super::tls;

pub const PASSWORD: &str = "hunter2secret";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Postgres,
    Mysql,
    Sqlite,
}

/// A server, and how to start it again.
struct Running {
    kind: Kind,
    port: u16,
    folder: PathBuf,
    command: Command,
    /// The first one is alive.
    lives: Mutex<Vec<Server>>,
}

/// What `follow` needs of each.
const LOGICAL: [&str; 3] =
    ["--wal_level=logical", "--max_replication_slots=50", "--max_wal_senders=50"];
const BINLOG: [&str; 5] = [
    "--log-bin=binlog",
    "--binlog-format=ROW",
    "--sync-binlog=0",
    "--loose-gtid-mode=ON",
    "--loose-enforce-gtid-consistency=ON",
];

static POSTGRES: LazyLock<Arc<Running>> = LazyLock::new(|| Running::start(Kind::Postgres, &[]));
static MYSQL: LazyLock<Arc<Running>> = LazyLock::new(|| Running::start(Kind::Mysql, &[]));

impl Running {
    fn start(kind: Kind, options: &[&str]) -> Arc<Self> {
        let port = free_port();
        let (folder, mut command) =
            if kind == Kind::Postgres { postgres(port) } else { mysql(port) };
        command.args(options);
        let running = Self { kind, port, folder, command, lives: Mutex::default() };
        running.revive();
        running.into()
    }

    fn revive(&self) {
        let server = Server::start(self.folder.clone(), self.fatal_signal(), &self.command);
        server.wait_until(|| {
            self.client(None).stdin(Stdio::null()).output().unwrap().status.success()
        });
        self.lives.lock().unwrap().insert(0, server);
    }

    /// With either, the server ends at once and has to recover.
    fn fatal_signal(&self) -> &'static str {
        if self.kind == Kind::Postgres { "QUIT" } else { "KILL" }
    }

    fn client(&self, database: Option<&str>) -> Command {
        match self.kind {
            Kind::Postgres => psql(self.port, database.unwrap_or("postgres")),
            _ => mariadb(self.port, database.unwrap_or("mysql")),
        }
    }
}

fn postgres(port: u16) -> (PathBuf, Command) {
    let folder = unprivileged(folder());
    let [_, cert, key] = tls::issue(&folder).map(unprivileged);
    std::fs::write(folder.join("password"), PASSWORD).unwrap();
    let mut init = Command::new(program(&["initdb"]));
    init.args(
        "-D data -U tester --pwfile=password -A scram-sha-256 -E UTF8 --no-locale -N".split(' '),
    );
    output(as_owner(&mut init, &folder));
    let mut run = Command::new(program(&["postgres"]));
    run.args([
        "-D",
        "data",
        "-h",
        "127.0.0.1",
        "-k",
        "",
        "-p",
        &port.to_string(),
        "-F",
        "--ssl=on",
    ]);
    run.args([
        format!("--ssl_cert_file={}", cert.display()),
        format!("--ssl_key_file={}", key.display()),
    ]);
    // Settings that preheat has to override, or else values would come out differently.
    run.args(["--timezone=Asia/Tokyo", "--datestyle=German", "--bytea_output=escape"])
        .args(LOGICAL);
    (folder, run)
}

/// MariaDB, or the MySQL that `PREHEAT_TEST_MYSQLD` names.
fn mysql(port: u16) -> (PathBuf, Command) {
    let folder = folder();
    let [ca, cert, key] = tls::issue(&folder);
    let option = |name: &str, path: &Path| format!("--{name}={}", path.display());
    let user = format!("--user={}", output(Command::new("id").arg("-un")));
    // A server that starts deletes the temporary tables that it finds, whichever server's they are.
    let shared = [
        "--no-defaults".into(),
        option("datadir", &folder.join("data")),
        option("tmpdir", &folder),
        user,
    ];
    let mysqld = std::env::var_os("PREHEAT_TEST_MYSQLD").map(PathBuf::from);
    match &mysqld {
        Some(mysqld) => output(Command::new(mysqld).args(&shared).arg("--initialize-insecure")),
        None => output(
            Command::new(program(&["mariadb-install-db"])).args(&shared).arg("--skip-test-db"),
        ),
    };
    let users = format!(
        "create user if not exists tester@'127.0.0.1' identified by '{PASSWORD}';\n\
         grant all on *.* to tester@'127.0.0.1' with grant option;\n"
    );
    std::fs::write(folder.join("users.sql"), users).unwrap();
    let mut run = Command::new(mysqld.unwrap_or_else(|| program(&["mariadbd"])));
    run.args(&shared).args([
        "--bind-address=127.0.0.1",
        &format!("--port={port}"),
        "--loose-mysqlx=0",
    ]);
    run.args([
        option("socket", &folder.join("socket")),
        option("init-file", &folder.join("users.sql")),
    ]);
    run.args([option("ssl-ca", &ca), option("ssl-cert", &cert), option("ssl-key", &key)]);
    run.args([
        "--innodb-flush-log-at-trx-commit=2",
        "--default-time-zone=+09:00",
        "--character-set-server=utf8mb4",
    ]);
    run.args(BINLOG);
    (folder, run)
}

fn psql(port: u16, database: &str) -> Command {
    let mut psql = Command::new(program(&["psql"]));
    psql.args(["-XAtq", "-v", "ON_ERROR_STOP=1"]).env("PGTZ", "UTC").env("PGDATESTYLE", "ISO");
    psql.arg(format!("postgres://tester:{PASSWORD}@127.0.0.1:{port}/{database}?sslmode=disable"));
    psql
}

fn mariadb(port: u16, database: &str) -> Command {
    let mut client = Command::new(program(&["mariadb"]));
    client.args([
        "--no-defaults",
        "-BN",
        "-h127.0.0.1",
        "-utester",
        "--default-character-set=utf8mb4",
    ]);
    client.args([format!("-P{port}"), format!("-p{PASSWORD}"), database.into()]);
    client
}

pub struct Database {
    pub kind: Kind,
    pub name: String,
    server: Option<Arc<Running>>,
    folder: tempfile::TempDir,
}

impl Database {
    pub fn new(kind: Kind) -> Self {
        Self::on(kind, || if kind == Kind::Postgres { &POSTGRES } else { &MYSQL }.deref().clone())
    }

    /// On a server of its own, which has these further `options`.
    pub fn private(kind: Kind, options: &[&str]) -> Self {
        Self::on(kind, || Running::start(kind, options))
    }

    fn on(kind: Kind, server: impl FnOnce() -> Arc<Running>) -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let name = format!("db{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let server = (kind != Kind::Sqlite).then(server);
        if let Some(server) = &server {
            let flag = if kind == Kind::Postgres { "-c" } else { "-e" };
            output(server.client(None).args([flag, &format!("create database {name}")]));
        }
        let database = Self { kind, name, server, folder: tempfile::tempdir().unwrap() };
        if kind == Kind::Sqlite {
            database.sql("pragma journal_mode = wal");
        }
        database
    }

    /// With a table `items (id, name)` of `count` rows: `(1, 'item 1')` and so on.
    pub fn with_items(kind: Kind, count: usize) -> Self {
        Self::new(kind).and_items(count)
    }

    pub fn and_items(self, count: usize) -> Self {
        let digits = "(select 0 as d union all select 1 union all select 2 union all select 3 union all select 4
            union all select 5 union all select 6 union all select 7 union all select 8 union all select 9)";
        let places = 0..count.to_string().len() as u32;
        let sum: Vec<_> =
            places.clone().map(|place| format!("d{place}.d * {}", 10_u32.pow(place))).collect();
        let tables: Vec<_> = places.map(|place| format!("{digits} d{place}")).collect();
        self.sql(&format!(
            "create table items (id integer primary key, name text);
             insert into items select id, concat('item ', id) from (select {} as id from {}) n
             where id between 1 and {count} order by id",
            sum.join(" + "),
            tables.join(", "),
        ));
        self
    }

    /// Lets `tables` be followed.
    pub fn publish(&self, tables: &str) {
        if self.kind == Kind::Postgres {
            self.sql(&format!("create publication preheat for table {tables}"));
        }
    }

    /// Kills its server, which must be private, and starts that again.
    pub fn crash(&self) {
        let Some(server) = &self.server else { return };
        let pid = server.lives.lock().unwrap()[0].pid;
        signal(pid, server.fatal_signal());
        super::wait_for("the database to end", || has_ended(pid));
        server.revive();
    }

    /// Sends a signal to its server, which must be private, and to the processes that it has made.
    pub fn signal_all(&self, name: &str) {
        let pid = self.server().lives.lock().unwrap()[0].pid;
        signal(pid, name);
        let children = output(Command::new("pgrep").args(["-P", &pid.to_string()]));
        // One may have ended since.
        _ = Command::new("kill").arg(format!("-{name}")).args(children.lines()).output();
    }

    /// The server's command-line client, connected to this database.
    pub fn client(&self) -> Command {
        self.server().client(Some(&self.name))
    }

    fn server(&self) -> &Running {
        self.server.as_ref().unwrap()
    }

    pub fn url(&self) -> String {
        let name = &self.name;
        match self.kind {
            Kind::Postgres => {
                format!("postgres://tester:{PASSWORD}@127.0.0.1:{}/{name}", self.server().port)
            }
            Kind::Mysql => {
                format!("mysql://tester:{PASSWORD}@127.0.0.1:{}/{name}", self.server().port)
            }
            Kind::Sqlite => format!("sqlite://{}", self.path().display()),
        }
    }

    /// The authority behind the server's certificate.
    pub fn ca_file(&self) -> PathBuf {
        self.server().folder.join("ca.pem")
    }

    /// Runs a script. From a server, returns the rows that it selects, a line each.
    #[track_caller]
    pub fn sql(&self, script: &str) -> String {
        if self.kind == Kind::Sqlite {
            self.connect_sqlite().execute_batch(script).unwrap();
            return String::new();
        }
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(script.as_bytes()).unwrap();
        output(self.client().stdin(Stdio::from(file.reopen().unwrap())))
    }

    /// The ids of the sessions that are running a query with `text` in it.
    pub fn sessions_running(&self, text: &str) -> Vec<String> {
        let sessions = self.sql(&match self.kind {
            Kind::Postgres => format!(
                "select pid from pg_stat_activity where datname = current_database() and state = 'active'
                 and pid <> pg_backend_pid() and query ~ '^(copy|select) .*{text}'"
            ),
            _ => format!(
                "select id from information_schema.processlist
                 where db = database() and id <> connection_id() and command = 'Query' and info like '%{text}%'"
            ),
        });
        sessions.lines().map(str::to_owned).collect()
    }

    /// On PostgreSQL, makes `counted` a view of `table` that takes `seconds` to answer. Returns what
    /// tells how many queries have read it.
    pub fn count_queries(&self, table: &str, seconds: f64) -> impl Fn() -> usize + use<> {
        // A read-only transaction can write nothing but the server's log.
        let line = format!("{} was read", self.name);
        self.sql(&format!(
            "create function tick() returns bool language plpgsql as $$ begin
                 raise log '{line}'; perform pg_sleep({seconds}); return true;
             end $$;
             create view counted as select * from {table} where (select tick())"
        ));
        move || {
            std::fs::read_to_string(POSTGRES.folder.join("log"))
                .unwrap()
                .matches(&format!(" {line}"))
                .count()
        }
    }

    pub fn kill_session(&self, id: &str) {
        self.sql(&match self.kind {
            Kind::Postgres => format!("select pg_terminate_backend({id})"),
            _ => format!("kill {id}"),
        });
    }

    /// For many quick changes.
    pub fn connect_sqlite(&self) -> rusqlite::Connection {
        let connection = rusqlite::Connection::open(self.path()).unwrap();
        connection.execute_batch("pragma synchronous = off; pragma busy_timeout = 60000").unwrap();
        connection
    }

    fn path(&self) -> PathBuf {
        self.folder.path().join("source.db")
    }
}
