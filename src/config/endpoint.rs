//! Where the sources, the caches and the state database are.

use std::fmt;
use std::path::{Path, PathBuf};

use percent_encoding::percent_decode_str;
use secrecy::SecretString;
use url::Url;

use super::secret;
use super::section::{Section, count, text};
use crate::model::{Dialect, Error, Result};

/// URL parameters of PostgreSQL and MySQL that name a file.
const FILE_PARAMETERS: [&str; 8] =
    ["sslrootcert", "ssl-root-cert", "sslca", "ssl-ca", "sslcert", "ssl-cert", "sslkey", "ssl-key"];

/// A URL that may hold a password, and so shows only its host and port.
#[derive(Clone)]
pub struct Address(Url);

impl Address {
    pub fn expose(&self) -> &Url {
        &self.0
    }

    fn parse(text: &str, folder: &Path) -> Result<Self> {
        let help = "write scheme://user:password@host:port/database; \
                    a password with / ? or # goes in ${VARIABLE} or in `password`";
        let invalid =
            |why: &dyn fmt::Display| Error::permanent(format!("is not a URL: {why}")).help(help);
        let mut url = Url::parse(text).map_err(|error| invalid(&error))?;
        // In `app:12/34@db`, the parser takes the start of the password for a port.
        let after_host = if url.path().is_empty() { url.query().unwrap_or("") } else { url.path() };
        if url.fragment().is_some() || after_host.contains('@') {
            return Err(invalid(&"it has a `#`, or an `@` after the host"));
        }
        let pairs: Vec<(String, String)> = url.query_pairs().into_owned().collect();
        if !pairs.is_empty() {
            url.query_pairs_mut().clear().extend_pairs(pairs.into_iter().map(|(name, value)| {
                let is_file = FILE_PARAMETERS.contains(&name.as_str());
                (name, if is_file { folder.join(value).display().to_string() } else { value })
            }));
        }
        Ok(Self(url))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.host_str().unwrap_or("its local socket"))?;
        self.0.port().map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A server and how to get in. The settings beside the URL take precedence over it.
#[derive(Clone, Debug)]
pub struct Server {
    pub address: Address,
    pub username: Option<String>,
    pub password: Option<SecretString>,
    /// Certificates to trust, in PEM.
    pub ca_file: Option<PathBuf>,
}

impl Server {
    /// Reads the settings beside the URL, and reports their mistakes even if there is no `address`.
    fn read(section: &mut Section, address: Option<Address>, folder: &Path) -> Option<Self> {
        let username = section.optional("username", |value| secret::expand(text(value)?));
        let password =
            secret::read(section, ["password", "password_file"], folder, |text| Ok(text.into()));
        let ca_file = section.optional("ca_file", |value| {
            let path = folder.join(secret::expand(text(value)?)?);
            super::file::read_text(&path).map_err(|error| error.within("is of no use"))?;
            Ok(path)
        });
        Some(Self { address: address?, username, password, ca_file })
    }
}

#[derive(Clone, Debug)]
pub enum Database {
    Postgres(Server),
    Mysql(Server),
    Sqlite(PathBuf),
}

impl Database {
    pub fn dialect(&self) -> Dialect {
        match self {
            Self::Postgres(_) => Dialect::Postgres,
            Self::Mysql(_) => Dialect::Mysql,
            Self::Sqlite(_) => Dialect::Sqlite,
        }
    }
}

#[derive(Clone, Debug)]
pub struct SourceConfig {
    pub database: Database,
    /// Queries at once, over all jobs.
    pub max_concurrent: usize,
}

impl SourceConfig {
    pub(super) fn read(section: &mut Section, folder: &Path) -> Option<Self> {
        let url = read_url(section, "\"postgres://user@host/database\"", folder, |text| {
            DatabaseUrl::parse(text, folder)?.ok_or_else(|| {
                Error::permanent("is not the URL of a database that preheat reads")
                    .help("start it with postgres://, mysql:// or sqlite://")
            })
        });
        let max_concurrent = section.optional("max_concurrent", count).unwrap_or(4);
        let database = match url {
            Some(DatabaseUrl::Sqlite(path)) => Database::Sqlite(path),
            Some(DatabaseUrl::Postgres(at)) => {
                Database::Postgres(Server::read(section, Some(at), folder)?)
            }
            Some(DatabaseUrl::Mysql(at)) => {
                Database::Mysql(Server::read(section, Some(at), folder)?)
            }
            None => return Server::read(section, None, folder).and(None),
        };
        Some(Self { database, max_concurrent })
    }
}

#[derive(Clone, Debug)]
pub struct CacheConfig {
    pub server: Server,
}

impl CacheConfig {
    pub(super) fn read(section: &mut Section, folder: &Path) -> Option<Self> {
        let address = read_url(section, "\"redis://127.0.0.1:6379\"", folder, |text| {
            const SCHEMES: [&str; 6] =
                ["redis", "rediss", "valkey", "valkeys", "redis+unix", "unix"];
            if !SCHEMES.contains(&scheme(text).as_str()) {
                return Err(Error::permanent("is not the URL of a cache that preheat writes to")
                    .help("start it with redis://, or with rediss:// for TLS"));
            }
            Address::parse(text, folder)
        });
        let server = Server::read(section, address, folder)?;
        if server.ca_file.is_some() && !matches!(server.address.0.scheme(), "rediss" | "valkeys") {
            let error = Error::permanent("is set, but the URL does not ask for TLS");
            section.error("ca_file", error.help("start the URL with rediss://"));
        }
        Some(Self { server })
    }
}

#[derive(Clone, Debug)]
pub enum StateConfig {
    Postgres(Address),
    Sqlite(PathBuf),
}

impl StateConfig {
    pub(super) fn read(section: &mut Section, folder: &Path) -> Self {
        let parse = |text: &str| match DatabaseUrl::parse(text.trim(), folder)? {
            Some(DatabaseUrl::Postgres(address)) => Ok(Self::Postgres(address)),
            Some(DatabaseUrl::Sqlite(path)) => Ok(Self::Sqlite(path)),
            _ => Err(Error::permanent("is not the URL of a database that can hold the state")
                .help("write \"sqlite://state/preheat.db\", or a postgres:// URL")),
        };
        secret::read(section, ["state", "state_file"], folder, parse)
            .unwrap_or_else(|| Self::Sqlite(folder.join("state/preheat.db")))
    }
}

enum DatabaseUrl {
    Postgres(Address),
    Mysql(Address),
    Sqlite(PathBuf),
}

impl DatabaseUrl {
    /// `None` for another scheme.
    fn parse(text: &str, folder: &Path) -> Result<Option<Self>> {
        Ok(Some(match scheme(text).as_str() {
            "postgres" | "postgresql" => Self::Postgres(Address::parse(text, folder)?),
            "mysql" | "mariadb" => Self::Mysql(Address::parse(text, folder)?),
            "sqlite" | "sqlite3" => {
                let path = text.split_once(':').map_or("", |(_, path)| path);
                let path = path.strip_prefix("//").unwrap_or(path).split('?').next().unwrap_or("");
                if path.is_empty() || path == ":memory:" {
                    return Err(Error::permanent("names no file")
                        .help("write sqlite://relative/path.db or sqlite:///absolute/path.db"));
                }
                Self::Sqlite(folder.join(&*percent_decode_str(path).decode_utf8_lossy()))
            }
            _ => return Ok(None),
        }))
    }
}

fn scheme(url: &str) -> String {
    url.split_once(':').map_or("", |(scheme, _)| scheme).to_lowercase()
}

fn read_url<T>(
    section: &mut Section,
    example: &str,
    folder: &Path,
    parse: impl Fn(&str) -> Result<T>,
) -> Option<T> {
    if !section.has("url_file") {
        section.demand("url", example);
    }
    secret::read(section, ["url", "url_file"], folder, |text| parse(text.trim()))
}
