//! Where the sources and the state database are.

use std::fmt;
use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use percent_encoding::percent_decode_str;
use secrecy::{ExposeSecret, SecretString};
use url::Url;

use super::secret;
use super::section::{Section, Value, count, text, whole};
use super::web::Site;
use crate::model::{Dialect, Error, Result, host_of};

/// URL parameters of PostgreSQL and MySQL that name a file.
const FILE_PARAMETERS: [&str; 8] =
    ["sslrootcert", "ssl-root-cert", "sslca", "ssl-ca", "sslcert", "ssl-cert", "sslkey", "ssl-key"];

/// A URL that may hold a password, and so shows only its host and port.
#[derive(Clone, PartialEq, Eq)]
pub struct Address(Url);

impl Address {
    pub fn expose(&self) -> &Url {
        &self.0
    }

    /// Tells one server's database from another's, and holds no secret.
    pub fn identity(&self) -> String {
        let default_port =
            if self.0.scheme().starts_with("redis") || self.0.scheme().starts_with("valkey") {
                6379
            } else {
                0
            };
        let database = self.0.path().trim_start_matches('/').trim_start_matches('0');
        format!(
            "{}:{}/{database}",
            self.0.host_str().unwrap_or_default(),
            self.0.port().unwrap_or(default_port)
        )
    }

    pub(super) fn parse(text: &str, folder: &Path) -> Result<Self> {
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

#[derive(Clone, Debug, PartialEq)]
pub struct Server {
    pub address: Address,
    pub login: Login,
}

/// How to get in. These settings take precedence over the URL.
#[derive(Clone, Debug, Default)]
pub struct Login {
    pub username: Option<String>,
    pub password: Option<SecretString>,
    /// Certificates to trust, in PEM.
    pub ca_file: Option<PathBuf>,
}

impl PartialEq for Login {
    fn eq(&self, other: &Self) -> bool {
        let [ours, theirs] =
            [self, other].map(|login| login.password.as_ref().map(ExposeSecret::expose_secret));
        ours == theirs && self.username == other.username && self.ca_file == other.ca_file
    }
}

impl Login {
    pub(super) fn read(section: &mut Section, folder: &Path) -> Self {
        let username = section.optional("username", |value| secret::expand(text(value)?));
        let password =
            secret::read(section, ["password", "password_file"], folder, |text| Ok(text.into()));
        let ca_file = section.optional("ca_file", |value| secret::readable_path(value, folder));
        Self { username, password, ca_file }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Endpoint {
    Postgres(Server),
    Mysql(Server),
    Sqlite(PathBuf),
    Web(Box<Site>),
}

impl Endpoint {
    pub fn identity(&self) -> String {
        match self {
            Self::Postgres(server) | Self::Mysql(server) => server.address.identity(),
            Self::Sqlite(path) => path.file_name().unwrap_or_default().to_string_lossy().into(),
            Self::Web(site) => host_of(&site.url).to_owned(),
        }
    }

    /// `None` if it is no database.
    pub fn dialect(&self) -> Option<Dialect> {
        match self {
            Self::Postgres(_) => Some(Dialect::Postgres),
            Self::Mysql(_) => Some(Dialect::Mysql),
            Self::Sqlite(_) => Some(Dialect::Sqlite),
            Self::Web(_) => None,
        }
    }

    pub(super) fn site(&self) -> Option<&Site> {
        if let Self::Web(site) = self { Some(site) } else { None }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct SourceConfig {
    pub endpoint: Endpoint,
    /// For reads that must not lag. It has the same dialect and the same settings beside the URL.
    pub primary: Option<Endpoint>,
    pub limits: Limits,
}

/// What all jobs together may ask of a source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub max_concurrent: usize,
    pub max_rows_per_second: Option<u64>,
    /// Bytes of WAL that its replication slot may hold back.
    pub max_retained_wal: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self { max_concurrent: 4, max_rows_per_second: None, max_retained_wal: 2 * bytesize::GIB }
    }
}

impl SourceConfig {
    /// That of a database whose `url` is given on the command line.
    pub fn of_database(url: &str) -> Result<Self> {
        let url = DatabaseUrl::of_source(&secret::expand(url)?, Path::new(""), "")?;
        Ok(Self { endpoint: url.with(&Login::default()), primary: None, limits: Limits::default() })
    }

    /// That of a sitemap's host, where no source is defined for it.
    pub(super) fn implied_by(sitemap: &Url) -> Option<Self> {
        let site = Site {
            url: sitemap.origin().ascii_serialization().parse().ok()?,
            terms: Default::default(),
        };
        Some(Self {
            endpoint: Endpoint::Web(site.into()),
            primary: None,
            limits: Limits::default(),
        })
    }

    pub(super) fn read(section: &mut Section, folder: &Path) -> Option<Self> {
        let parse =
            |text: &str| DatabaseUrl::of_source(text, folder, ", or for JSON with https://");
        let url = read_url(section, "\"postgres://user@host/database\"", folder, |text| {
            match &*scheme(text) {
                "http" | "https" => Url::parse(text)
                    .map(Err)
                    .map_err(|error| Error::permanent(format!("is not a URL: {error}"))),
                _ => parse(text).map(Ok),
            }
        });
        let usual = Limits::default();
        let max_rows_per_second = section
            .optional("max_rows_per_second", |value| whole(value, 1..=1_000_000_000))
            .map(|rate| rate as u64);
        let url = match url {
            Some(Err(web)) => {
                let site = Site::read(section, &web, folder)?;
                let limits = Limits {
                    max_concurrent: site.terms.limits.concurrency(),
                    max_rows_per_second,
                    ..usual
                };
                return Some(Self { endpoint: Endpoint::Web(site.into()), primary: None, limits });
            }
            Some(Ok(database)) => Some(database),
            None => {
                // It may be meant for either.
                section.pass_over(&super::web::Terms::SETTINGS);
                None
            }
        };
        let primary = secret::read(section, ["primary_url", "primary_url_file"], folder, parse);
        let limits = Limits {
            max_concurrent: section
                .optional("max_concurrent", count)
                .unwrap_or(usual.max_concurrent),
            max_rows_per_second,
            // A server gives WAL up in pieces of 16 MiB.
            max_retained_wal: section
                .optional("max_retained_wal", |value| size(value, 16 * bytesize::MB))
                .unwrap_or(usual.max_retained_wal),
        };
        let login = match url {
            Some(DatabaseUrl::Sqlite(_)) => Login::default(),
            _ => Login::read(section, folder),
        };
        let (database, primary) = (url?.with(&login), primary.map(|url| url.with(&login)));
        if primary.as_ref().is_some_and(|primary| primary.dialect() != database.dialect()) {
            let error = Error::permanent("is of another kind of database than `url`");
            section.error("primary_url", error.help("name the primary of that replica"));
        }
        Some(Self { endpoint: database, primary, limits })
    }
}

pub(super) fn size(value: &Value, least: u64) -> Result<u64> {
    let typed = value.as_str().map(str::trim).filter(|text| text.ends_with(char::is_alphabetic));
    let size = typed.and_then(|text| text.parse::<ByteSize>().ok());
    size.map(|size| size.as_u64()).filter(|bytes| *bytes >= least).ok_or_else(|| {
        Error::permanent(format!("is not a size of at least {}", ByteSize(least).display().si()))
            .help("write it as in \"2GiB\" or \"500MB\"")
    })
}

#[derive(Clone, Debug, PartialEq)]
pub enum StateConfig {
    Postgres(Address),
    Sqlite(PathBuf),
}

impl StateConfig {
    /// Where preheat keeps files of its own.
    pub(super) fn folder(&self, main_folder: &Path) -> PathBuf {
        match self {
            Self::Sqlite(path) => path.with_file_name(""),
            Self::Postgres(_) => main_folder.join("state"),
        }
    }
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
    /// `otherwise` ends the remedy.
    fn of_source(text: &str, folder: &Path, otherwise: &str) -> Result<Self> {
        Self::parse(text.trim(), folder)?.ok_or_else(|| {
            Error::permanent("is not the URL of a database that preheat reads")
                .help(format!("start it with postgres://, mysql:// or sqlite://{otherwise}"))
        })
    }

    fn with(self, login: &Login) -> Endpoint {
        match self {
            Self::Postgres(address) => Endpoint::Postgres(Server { address, login: login.clone() }),
            Self::Mysql(address) => Endpoint::Mysql(Server { address, login: login.clone() }),
            Self::Sqlite(path) => Endpoint::Sqlite(path),
        }
    }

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

pub(super) fn scheme(url: &str) -> String {
    url.split_once(':').map_or("", |(scheme, _)| scheme).to_lowercase()
}

pub(super) fn read_url<T>(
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
