//! One `[caches.NAME]` table.

use std::path::Path;

use super::endpoint::{Address, Login, Server, read_url, scheme};
use super::secret;
use super::section::{Section, flag, text};
use crate::model::{Error, Expiry, Job, KeyType, Result};

pub type HostPort = (String, u16);

#[derive(Clone, Debug, PartialEq)]
pub enum CacheConfig {
    /// One node, or any of a Cluster with some others to ask.
    Redis(Server, Vec<HostPort>),
    /// The server has all but the host and the port, which the Sentinels tell.
    Sentinel(Server, Box<Sentinels>),
    Memcached(MemcachedPool),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sentinels {
    pub addresses: Vec<HostPort>,
    /// How to get into any of them.
    pub server: Server,
    /// The name that they know it by.
    pub primary: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct MemcachedPool {
    pub servers: Vec<HostPort>,
    pub hashing: Hashing,
}

/// Named after libmemcached's behaviours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hashing {
    KetamaWeighted,
    Ketama,
}

enum CacheUrl {
    Redis(Address, Vec<HostPort>),
    Sentinel { addresses: Vec<HostPort>, primary: String, server: Address },
    Memcached(Vec<HostPort>),
}

impl CacheConfig {
    /// For one that is given on the command line.
    pub fn check_url(url: &str) -> Result<()> {
        CacheUrl::parse(&secret::expand(url)?, Path::new("")).map(drop)
    }

    pub(super) fn read(section: &mut Section, folder: &Path) -> Option<Self> {
        let url = read_url(section, "\"redis://127.0.0.1:6379\"", folder, |text| {
            CacheUrl::parse(text, folder)
        });
        let login = Login::read(section, folder);
        let sentinel_login = Login {
            username: section.optional("sentinel_username", |value| secret::expand(text(value)?)),
            password: secret::read(
                section,
                ["sentinel_password", "sentinel_password_file"],
                folder,
                |text| Ok(text.into()),
            ),
            ca_file: section
                .optional("sentinel_ca_file", |value| secret::readable_path(value, folder)),
        };
        let sentinel_tls = section.optional("sentinel_tls", flag);
        let hashing = section.optional("hashing", |value| {
            match &*text(value)?.trim().to_lowercase().replace('-', "_") {
                "ketama_weighted" => Ok(Hashing::KetamaWeighted),
                "ketama" => Ok(Hashing::Ketama),
                _ => Err(Error::permanent("is neither `ketama_weighted` nor `ketama`")
                    .help("name the one that the applications' client uses")),
            }
        });
        let refuse = |keys: &[&str], why: &str| {
            for key in keys.iter().filter(|key| section.has(key)) {
                section.error(key, Error::permanent(why).help("remove it"));
            }
        };
        let url = url?;
        if !matches!(url, CacheUrl::Sentinel { .. }) {
            let keys = [
                "sentinel_username",
                "sentinel_password",
                "sentinel_password_file",
                "sentinel_ca_file",
                "sentinel_tls",
            ];
            refuse(&keys, "is only for a redis+sentinel:// URL");
        }
        match &url {
            CacheUrl::Memcached(_) => {
                refuse(
                    &["username", "password", "password_file", "ca_file"],
                    "is not for Memcached, which preheat speaks without a login or TLS",
                );
            }
            CacheUrl::Redis(address, _) | CacheUrl::Sentinel { server: address, .. } => {
                refuse(&["hashing"], "is only for Memcached");
                if login.ca_file.is_some() && !has_tls(address) {
                    let error = Error::permanent("is set, but the URL does not ask for TLS");
                    section.error("ca_file", error.help("start the URL with rediss"));
                }
            }
        }
        Some(match url {
            CacheUrl::Redis(address, others) => Self::Redis(Server { address, login }, others),
            CacheUrl::Memcached(servers) => Self::Memcached(MemcachedPool {
                servers,
                hashing: hashing.unwrap_or(Hashing::KetamaWeighted),
            }),
            CacheUrl::Sentinel { addresses, primary, server } => {
                let tls =
                    sentinel_tls.unwrap_or(has_tls(&server) || sentinel_login.ca_file.is_some());
                let ca_file =
                    sentinel_login.ca_file.clone().or(login.ca_file.clone()).filter(|_| tls);
                let address = Address::parse(
                    if tls { "rediss://sentinel" } else { "redis://sentinel" },
                    folder,
                )
                .ok()?;
                let way_in = Server { address, login: Login { ca_file, ..sentinel_login } };
                Self::Sentinel(
                    Server { address: server, login },
                    Sentinels { addresses, server: way_in, primary }.into(),
                )
            }
        })
    }

    /// Tells the data of the cache of that `name` from any other's, and holds no secret.
    pub fn identity(&self, name: &str) -> String {
        match self {
            Self::Redis(server, _) => server.address.identity(),
            // Sentinels come and go, and many deployments have a `mymaster`.
            Self::Sentinel(server, sentinels) => {
                format!("{name} {} {}", sentinels.primary, server.address.identity())
            }
            Self::Memcached(MemcachedPool { servers, hashing }) => {
                let servers = std::collections::BTreeSet::from_iter(
                    servers.iter().map(|(host, port)| format!("{host}:{port}")),
                );
                format!("{} {hashing:?}", Vec::from_iter(servers).join(","))
            }
        }
    }
}

impl MemcachedPool {
    pub const PORT: u16 = 11211;

    /// Its error is worded to follow the key.
    pub fn check_key(key: &[u8]) -> Result<()> {
        let why = match key.len() {
            0 => "is empty, which Memcached does not allow",
            251.. => "is longer than the 250 bytes that Memcached allows",
            _ if key.iter().any(|byte| *byte <= b' ' || *byte == 0x7f) => {
                "has a space or a control character, which Memcached does not allow"
            }
            _ => return Ok(()),
        };
        Err(Error::permanent(why).help(
            "make the key of other columns, or hash them in the query as the application does",
        ))
    }

    /// Reports what of `job` the Memcached called `cache` cannot do.
    pub(super) fn check_job(section: &Section, cache: &str, job: &Job) {
        let refuse = |key, what: &str, help: &str| {
            section.error(
                key,
                Error::permanent(format!("{what}, and cache `{cache}` is Memcached")).help(help),
            );
        };
        if job.filter.is_some() || !matches!(job.key_type, KeyType::String | KeyType::Array) {
            refuse("type", "needs Redis", "use `string` or `array` there");
        }
        if job.stale_if_error.is_some() {
            refuse("stale_if_error", "needs Redis", "use a longer `ttl`, or a `backup`");
        }
        let backup =
            job.backup.iter().map(|backup| ("backup", backup.key.template(), backup.expiry));
        for (setting, key, expiry) in [("key", &job.key, job.expiry)].into_iter().chain(backup) {
            if let Err(error) = Self::check_key(key.literals().join("0").as_bytes()) {
                section.error(setting, error);
            }
            // It counts the seconds since 1970 in 31 bits.
            if matches!(expiry, Expiry::After { ttl, jitter } if (ttl + jitter).as_secs() > 5 * 366 * 86_400)
            {
                refuse(
                    if setting == "key" { "ttl" } else { setting },
                    "is over five years",
                    "write \"never\"",
                );
            }
        }
    }
}

impl CacheUrl {
    fn parse(text: &str, folder: &Path) -> Result<Self> {
        let rest = text.split_once("://").map_or("", |(_, rest)| rest);
        match scheme(text).as_str() {
            "redis+unix" | "unix" => Ok(Self::Redis(redis_address(text, folder)?, Vec::new())),
            "redis" | "rediss" | "valkey" | "valkeys" => Self::nodes(text, folder),
            "memcached" | "memcache" => match hosts(rest.trim_end_matches('/'), MemcachedPool::PORT) {
                Some(servers) if servers.iter().all(|(host, _)| !host.contains(':')) => Ok(Self::Memcached(servers)),
                _ => Err(Error::permanent("is not a list of different servers, by name or IPv4 address")
                    .help("write memcached://host:11211,other:11211, with the hosts spelled as the applications spell them")),
            },
            other => {
                let scheme = other.strip_suffix("+sentinel").filter(|it| matches!(*it, "redis" | "rediss" | "valkey" | "valkeys"));
                let scheme = scheme.ok_or_else(|| {
                    Error::permanent("is not the URL of a cache that preheat writes to")
                        .help("start it with redis://, rediss:// for TLS, redis+sentinel:// or memcached://")
                })?;
                let (login, rest) = rest.rsplit_once('@').map_or((String::new(), rest), |(login, rest)| (format!("{login}@"), rest));
                let mut parts = rest.splitn(3, '/');
                let addresses = parts.next().and_then(|list| hosts(list, 26379));
                let Some((addresses, primary)) = addresses.zip(parts.next().filter(|name| !name.is_empty())) else {
                    return Err(Error::permanent("does not name Sentinels and a primary")
                        .help("write redis+sentinel://host:26379,other:26379/mymaster"));
                };
                let server = redis_address(&format!("{scheme}://{login}primary/{}", parts.next().unwrap_or_default()), folder)?;
                Ok(Self::Sentinel { addresses, primary: primary.to_owned(), server })
            }
        }
    }

    fn nodes(text: &str, folder: &Path) -> Result<Self> {
        let after_login = text.rfind('@').unwrap_or(0);
        let Some(comma) = text[after_login..].find(',') else {
            return Ok(Self::Redis(redis_address(text, folder)?, Vec::new()));
        };
        let (first, rest) = text.split_at(after_login + comma);
        let (list, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        let others = hosts(&list[1..], 6379).ok_or_else(|| {
            Error::permanent("is not a list of different nodes")
                .help("write redis://host:6379,other:6379")
        })?;
        Ok(Self::Redis(redis_address(&format!("{first}{path}"), folder)?, others))
    }
}

fn redis_address(text: &str, folder: &Path) -> Result<Address> {
    let address = Address::parse(text, folder)?;
    let database = address.expose().path().trim_matches('/');
    if address.expose().has_host() && !database.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(Error::permanent("has a path that is no database number")
            .help("leave it out, or write /0"));
    }
    Ok(address)
}

fn has_tls(address: &Address) -> bool {
    matches!(address.expose().scheme(), "rediss" | "valkeys")
}

/// Those of a `list` such as `a:1,[::1]:2,c`, if all are different.
fn hosts(list: &str, usual_port: u16) -> Option<Vec<HostPort>> {
    let host = |text: &str| {
        let url = url::Url::parse(&format!("any://{}", text.trim())).ok()?;
        let is_bare = url.username().is_empty()
            && url.password().is_none()
            && url.path().is_empty()
            && url.query().is_none();
        let host = url.host_str().filter(|_| is_bare)?.trim_matches(['[', ']']);
        Some((host.to_owned(), url.port().unwrap_or(usual_port)))
    };
    let all: Vec<_> = list.trim_end_matches(',').split(',').map(host).collect::<Option<_>>()?;
    (1..all.len()).all(|at| !all[..at].contains(&all[at])).then_some(all)
}
