//! A fresh database of each kind, on one PostgreSQL and one MariaDB that all tests share.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::process::{Server, as_owner, folder, free_port, output, program, unprivileged};
use super::tls;

pub const PASSWORD: &str = "hunter2secret";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Postgres,
    Mysql,
    Sqlite,
}

struct Running {
    server: Server,
    port: u16,
}

static POSTGRES: LazyLock<Running> = LazyLock::new(|| {
    let (folder, port) = (unprivileged(folder()), free_port());
    let [_, cert, key] = tls::issue(&folder).map(unprivileged);
    std::fs::write(folder.join("password"), PASSWORD).unwrap();
    let mut init = Command::new(program(&["initdb"]));
    init.args([
        "-D",
        "data",
        "-U",
        "tester",
        "--pwfile=password",
        "-A",
        "scram-sha-256",
        "-E",
        "UTF8",
        "--no-locale",
        "-N",
    ]);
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
    run.args(["--timezone=Asia/Tokyo", "--datestyle=German", "--bytea_output=escape"]);
    let running = Running { server: Server::start(folder, "QUIT", &run), port };
    running.server.wait_until(|| {
        psql(port, "postgres").args(["-c", "select 1"]).output().unwrap().status.success()
    });
    running
});

/// MariaDB, or the MySQL that `PREHEAT_TEST_MYSQLD` names.
static MYSQL: LazyLock<Running> = LazyLock::new(|| {
    let (folder, port) = (folder(), free_port());
    let [ca, cert, key] = tls::issue(&folder);
    let option = |name: &str, path: &Path| format!("--{name}={}", path.display());
    let user = format!("--user={}", output(Command::new("id").arg("-un")));
    let shared = ["--no-defaults".into(), option("datadir", &folder.join("data")), user];
    let mysqld = std::env::var_os("PREHEAT_TEST_MYSQLD").map(PathBuf::from);
    match &mysqld {
        Some(mysqld) => output(Command::new(mysqld).args(&shared).arg("--initialize-insecure")),
        None => output(
            Command::new(program(&["mariadb-install-db"])).args(&shared).arg("--skip-test-db"),
        ),
    };
    let users = format!(
        "create user tester@'127.0.0.1' identified by '{PASSWORD}';\ngrant all on *.* to tester@'127.0.0.1';\n"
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
        "--innodb-flush-log-at-trx-commit=0",
        "--default-time-zone=+09:00",
        "--character-set-server=utf8mb4",
    ]);
    let running = Running { server: Server::start(folder, "KILL", &run), port };
    running.server.wait_until(|| {
        mariadb(port, "mysql").args(["-e", "select 1"]).output().unwrap().status.success()
    });
    running
});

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
    folder: tempfile::TempDir,
}

impl Database {
    pub fn new(kind: Kind) -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let name = format!("db{}", COUNT.fetch_add(1, Ordering::Relaxed));
        let create = format!("create database {name}");
        match kind {
            Kind::Postgres => _ = output(psql(POSTGRES.port, "postgres").args(["-c", &create])),
            Kind::Mysql => _ = output(mariadb(MYSQL.port, "mysql").args(["-e", &create])),
            Kind::Sqlite => {}
        }
        let database = Self { kind, name, folder: tempfile::tempdir().unwrap() };
        if kind == Kind::Sqlite {
            database.sql("pragma journal_mode = wal");
        }
        database
    }

    /// With a table `items (id, name)` of `count` rows: `(1, 'item 1')` and so on.
    pub fn with_items(kind: Kind, count: usize) -> Self {
        let database = Self::new(kind);
        let digits = "(select 0 as d union all select 1 union all select 2 union all select 3 union all select 4
            union all select 5 union all select 6 union all select 7 union all select 8 union all select 9)";
        let places = 0..count.to_string().len() as u32;
        let sum: Vec<_> =
            places.clone().map(|place| format!("d{place}.d * {}", 10_u32.pow(place))).collect();
        let tables: Vec<_> = places.map(|place| format!("{digits} d{place}")).collect();
        database.sql(&format!(
            "create table items (id integer primary key, name text);
             insert into items select id, concat('item ', id) from (select {} as id from {}) n
             where id between 1 and {count} order by id",
            sum.join(" + "),
            tables.join(", "),
        ));
        database
    }

    pub fn url(&self) -> String {
        let name = &self.name;
        match self.kind {
            Kind::Postgres => {
                format!("postgres://tester:{PASSWORD}@127.0.0.1:{}/{name}", POSTGRES.port)
            }
            Kind::Mysql => format!("mysql://tester:{PASSWORD}@127.0.0.1:{}/{name}", MYSQL.port),
            Kind::Sqlite => format!("sqlite://{}", self.path().display()),
        }
    }

    /// The authority behind the server's certificate.
    pub fn ca_file(&self) -> PathBuf {
        if self.kind == Kind::Postgres { &*POSTGRES } else { &*MYSQL }.server.folder.join("ca.pem")
    }

    /// Runs a script. From a server, returns the rows that it selects, a line each.
    #[track_caller]
    pub fn sql(&self, script: &str) -> String {
        let mut client = match self.kind {
            Kind::Postgres => psql(POSTGRES.port, &self.name),
            Kind::Mysql => mariadb(MYSQL.port, &self.name),
            Kind::Sqlite => {
                self.connect_sqlite().execute_batch(script).unwrap();
                return String::new();
            }
        };
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(script.as_bytes()).unwrap();
        output(client.stdin(Stdio::from(file.reopen().unwrap())))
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
            std::fs::read_to_string(POSTGRES.server.folder.join("log"))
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
