//! The state database: the durable authority on leases, runs, ledgers, purges and events.
//!
//! One set of statements serves SQLite and PostgreSQL. [`Dialect`] has what differs.

mod changes;
mod copies;
mod daemons;
mod events;
mod lease;
mod ledger;
mod losses;
mod patient;
mod pauses;
mod purges;
mod record;
mod runs;
mod trim;
mod write;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use sqlx::any::{AnyConnectOptions, AnyPoolOptions};
use sqlx::migrate::MigrateError;
use sqlx::{AnyConnection, AssertSqlSafe, ConnectOptions, Connection, raw_sql};
use tokio::sync::{Mutex, Notify, watch};

pub use daemons::Roster;
pub use events::Stored;
pub use lease::{Claim, Lease, Progress, Release, Renewal, Stamp};
pub use ledger::{Book, Change, Chunk, ChunkId};
pub use purges::{Applied, Control, Loads, Logged, Pending, Position, Target};
pub use record::{JobRecord, Tenure};
pub use write::Changes;
use write::insert;

use crate::config::StateConfig;
use crate::model::{Error, Result, Retry};

const CONNECTIONS: u32 = 6;
/// For a connection, and for a lock that another process holds.
const TIMEOUT: Duration = Duration::from_secs(10);

/// What differs between the two databases.
#[derive(Debug)]
struct Dialect {
    /// The time in milliseconds.
    now: &'static str,
    /// Ends a subquery so that its row stays as it is until the statement commits.
    locked: &'static str,
    /// Follows a text so that it is ordered by its bytes.
    bytewise: &'static str,
    /// Runs on each new connection.
    setup: &'static str,
}

const SQLITE: Dialect = Dialect {
    now: "cast(unixepoch('subsec') * 1000 as bigint)",
    locked: "",
    bytewise: "",
    setup: "pragma busy_timeout = 10000; pragma journal_mode = wal; pragma synchronous = full;
        pragma cache_size = -256",
};

const POSTGRES: Dialect = Dialect {
    now: "cast(extract(epoch from clock_timestamp()) * 1000 as bigint)",
    locked: "for share",
    bytewise: r#"collate "C""#,
    // A process that freezes inside a transaction must not keep its locks.
    setup: "set idle_in_transaction_session_timeout = '5s'; set statement_timeout = '60s'",
};

#[derive(Clone)]
pub struct State {
    pool: patient::Pool,
    dialect: &'static Dialect,
    /// Where the database has one writer at a time, the queue of this process's.
    turns: Option<Arc<Mutex<()>>>,
    written: watch::Sender<()>,
    stirring: Arc<Notify>,
    id: Arc<str>,
    roster: watch::Sender<Roster>,
}

impl State {
    /// Opens the database, and makes or migrates its tables.
    pub async fn open(config: &StateConfig) -> Result<Self> {
        // SQLite has no lock for migrations, so two first starts would collide.
        let _lock = match config {
            StateConfig::Sqlite(path) => {
                Some(lock_folder(path).map_err(|error| cannot_open(config, error))?)
            }
            StateConfig::Postgres(_) => None,
        };
        let (options, dialect) = options(config)?;
        let mut first = connect(config, &options).await?;
        raw_sql(dialect.setup)
            .execute(&mut first)
            .await
            .map_err(|error| refused(config, &error))?;
        let mut migrator = sqlx::migrate!();
        // The database may be shared with an application that has migrations of its own.
        migrator.dangerous_set_table_name("preheat_migrations");
        migrator.run(&mut first).await.map_err(|error| match error {
            MigrateError::VersionMissing(_) => {
                cannot_open(config, "a later release of preheat wrote it").help("upgrade preheat")
            }
            MigrateError::Execute(error) | MigrateError::ExecuteMigration(error, _) => {
                refused(config, &error)
            }
            error => cannot_open(config, error),
        })?;

        let name = sqlx::query("update preheat_clock set id = $1 where id = ''");
        let read = || sqlx::query_scalar::<_, String>("select id from preheat_clock");
        let mut id = read().fetch_one(&mut first).await?;
        if id.is_empty() {
            name.bind(format!("{:032x}", fastrand::u128(..))).execute(&mut first).await?;
            id = read().fetch_one(&mut first).await?;
        }

        let pool = AnyPoolOptions::new()
            .max_connections(CONNECTIONS)
            .acquire_timeout(TIMEOUT)
            .test_before_acquire(matches!(config, StateConfig::Postgres(_)))
            .after_connect(|connection, _| {
                Box::pin(async { raw_sql(dialect.setup).execute(connection).await.map(drop) })
            })
            .connect_with(options)
            .await?;
        first.close().await?;
        let turns = matches!(config, StateConfig::Sqlite(_)).then(Arc::default);
        let (written, stirring, roster) = Default::default();
        Ok(Self {
            pool: patient::Pool::new(pool),
            dialect,
            turns,
            written,
            stirring,
            id: id.into(),
            roster,
        })
    }

    /// Tells this database from every other.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// As [`Self::open`], but `None` where nothing has been stored yet, so that nothing is made.
    pub async fn open_if_used(config: &StateConfig) -> Result<Option<Self>> {
        let used = match config {
            StateConfig::Sqlite(path) => path.exists(),
            StateConfig::Postgres(_) => {
                let mut connection = connect(config, &options(config)?.0).await?;
                let table = sqlx::query("select 1 where to_regclass('preheat_jobs') is not null");
                let used = table.fetch_optional(&mut connection).await?.is_some();
                connection.close().await?;
                used
            }
        };
        if used { Self::open(config).await.map(Some) } else { Ok(None) }
    }

    /// Fails if the database could not be opened or made. It makes nothing.
    pub async fn probe(config: &StateConfig) -> Result<()> {
        let exists = Self::open_if_used(config).await?.is_some();
        match config {
            StateConfig::Sqlite(path) => {
                let folder = path
                    .ancestors()
                    .skip(1)
                    .find(|folder| folder.exists())
                    .unwrap_or(Path::new("."));
                tempfile::tempfile_in(folder).map(drop).map_err(|error| cannot_open(config, error))
            }
            StateConfig::Postgres(_) => {
                let mut connection = connect(config, &options(config)?.0).await?;
                let may =
                    sqlx::query("select 1 where has_schema_privilege(current_schema(), 'create')");
                match may.fetch_optional(&mut connection).await? {
                    None if !exists => {
                        Err(cannot_open(config, "the user may not create tables in its schema"))
                    }
                    _ => Ok(()),
                }
            }
        }
    }

    pub async fn close(&self) {
        _ = tokio::time::timeout(TIMEOUT, self.pool.current().close()).await;
    }

    fn sql(&self, text: &str) -> AssertSqlSafe<String> {
        self.dialect.sql(text)
    }
}

impl Dialect {
    /// A statement, with the database's own words for `{now}`, `{locked}` and `{bytewise}`.
    fn sql(&self, text: &str) -> AssertSqlSafe<String> {
        let text = text.replace("{now}", self.now).replace("{locked}", self.locked);
        AssertSqlSafe(text.replace("{bytewise}", self.bytewise))
    }
}

fn options(config: &StateConfig) -> Result<(AnyConnectOptions, &'static Dialect)> {
    sqlx::any::install_default_drivers();
    let (options, dialect) = match config {
        StateConfig::Postgres(address) => {
            (AnyConnectOptions::from_url(address.expose()), &POSTGRES)
        }
        StateConfig::Sqlite(path) => {
            let path = percent_encode(path.as_os_str().as_encoded_bytes(), NON_ALPHANUMERIC);
            (format!("sqlite:{path}?mode=rwc").parse(), &SQLITE)
        }
    };
    Ok((options.map_err(|error| cannot_open(config, error))?.disable_statement_logging(), dialect))
}

/// Connects without the pool, which reports any failure as a timeout.
async fn connect(config: &StateConfig, options: &AnyConnectOptions) -> Result<AnyConnection> {
    match tokio::time::timeout(TIMEOUT, options.connect()).await {
        Ok(connection) => connection.map_err(|error| refused(config, &error)),
        Err(_) => {
            Err(Error { retry: Retry::Passing, ..cannot_open(config, "no answer within 10s") })
        }
    }
}

/// Makes the folder of the database at `path`, and locks it until the handle is dropped.
fn lock_folder(path: &Path) -> std::io::Result<std::fs::File> {
    use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
    let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let handle = std::fs::File::open(folder)?;
    handle.lock()?;
    // Keys can be personal data. SQLite gives its other files the mode of this one. It is opened
    // only if it is new, since closing any handle drops the locks that SQLite holds on a file.
    if !path.exists() {
        std::fs::File::options().append(true).create(true).mode(0o600).open(path)?;
    }
    Ok(handle)
}

fn cannot_open(config: &StateConfig, cause: impl std::fmt::Display) -> Error {
    let place = match config {
        StateConfig::Postgres(address) => address.to_string(),
        StateConfig::Sqlite(path) => path.display().to_string(),
    };
    Error::permanent(format!("cannot open the state database at {place}: {cause}"))
        .help("check the `state` setting, and that this user may write there")
}

/// It may pass if the server is away, starting or full, or if the file is locked.
fn refused(config: &StateConfig, error: &sqlx::Error) -> Error {
    let passes = match (error, config) {
        (sqlx::Error::Database(error), StateConfig::Postgres(_)) => {
            error.code().is_some_and(|code| matches!(code.get(..2), Some("08" | "53" | "57")))
        }
        (sqlx::Error::Database(error), StateConfig::Sqlite(_)) => {
            error.message().contains("locked")
        }
        (error, _) => matches!(error, sqlx::Error::Io(_) | sqlx::Error::Protocol(_)),
    };
    let retry = if passes { Retry::Passing } else { Retry::Permanent };
    Error { retry, ..cannot_open(config, cause(error)) }
}

fn cause(error: &sqlx::Error) -> String {
    match error {
        sqlx::Error::Database(error) => error.message().to_owned(),
        sqlx::Error::PoolTimedOut => "no connection within 10s".to_owned(),
        error => error.to_string(),
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        Self::passing(cause(&error)).within("state database")
    }
}

fn decode<T: serde::de::DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(damaged)
}

fn encode(value: &impl serde::Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(damaged)
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::permanent(format!("state database: a record is damaged: {cause}"))
        .help("restore the database, or remove it: the next runs then adopt their keys again")
}
