//! Which web hosts a job may ask, and on what terms.

use std::path::PathBuf;
use std::time::Duration;

use reqwest::header::HeaderMap;
use url::{Position, Url};

use super::{Error, Result};

const LONGEST_URL: usize = 16 * 1024;

#[derive(Clone, Debug, PartialEq)]
pub struct Access {
    /// The place that the configuration names.
    pub home: Option<Url>,
    /// They may be secrets, and go to `home` alone.
    pub headers: HeaderMap,
    /// Likewise. They are added as a request is sent, and so are in no URL that is shown or stored.
    pub parameters: Vec<(String, String)>,
    /// The other hosts that a list or a page may lead to.
    pub allowed: Vec<String>,
    pub timeout: Duration,
    /// The most bytes in an answer, both as it is sent and decompressed.
    pub max_body: u64,
    pub ca_file: Option<PathBuf>,
}

impl Access {
    pub fn hosts(&self) -> impl Iterator<Item = &str> {
        self.home.iter().map(host_of).chain(self.allowed.iter().map(String::as_str))
    }

    /// `text` as a URL that the job may ask for.
    pub fn admit(&self, text: &str) -> Result<Url> {
        if text.len() > LONGEST_URL {
            return Err(Error::permanent("is longer than 16 KiB"));
        }
        let url = web_url(text, None)?;
        let host = host_of(&url);
        if self.hosts().any(|allowed| allowed == host) {
            return Ok(url);
        }
        Err(Error::permanent(format!("is on {host}, which is not in the job's `allow_hosts`"))
            .help(format!("if that host is yours, add allow_hosts = [\"{host}\"]")))
    }

    /// Whether `url` is at home, and no less safely so.
    pub fn trusts(&self, url: &Url) -> bool {
        self.home.as_ref().is_some_and(|home| {
            host_of(home) == host_of(url) && [home.scheme(), "https"].contains(&url.scheme())
        })
    }
}

/// What all jobs together may ask of one host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HostLimits {
    pub max_concurrent: Option<usize>,
    pub max_requests_per_second: Option<u64>,
}

impl HostLimits {
    pub fn concurrency(self) -> usize {
        self.max_concurrent.unwrap_or(4)
    }

    /// The stricter of each limit that either sets.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        let [ours, theirs] = [self, other].map(|it| it.max_requests_per_second);
        Self {
            max_concurrent: self.max_concurrent.into_iter().chain(other.max_concurrent).min(),
            max_requests_per_second: ours.into_iter().chain(theirs).min(),
        }
    }
}

/// With the port, unless that is the scheme's usual one.
pub fn host_of(url: &Url) -> &str {
    &url[Position::BeforeHost..Position::AfterPort]
}

/// With the query.
pub fn path_of(url: &Url) -> &str {
    &url[Position::BeforePath..Position::AfterQuery]
}

/// For messages. A query may hold a secret.
pub fn without_query(url: &Url) -> &str {
    &url[..Position::AfterPath]
}

/// `text` as a server sees it, with no login and no fragment. It may be relative to a `base`.
pub fn web_url(text: &str, base: Option<&Url>) -> Result<Url> {
    let mut url = Url::options()
        .base_url(base)
        .parse(text)
        .map_err(|error| Error::permanent(format!("is not a URL: {error}")))?;
    if !matches!(url.scheme(), "http" | "https") {
        return Err(
            Error::permanent("is not a web address").help("start it with https:// or http://")
        );
    }
    url.set_fragment(None);
    if !url.username().is_empty() || url.password().is_some() {
        _ = (url.set_password(None), url.set_username(""));
    }
    Ok(url)
}
