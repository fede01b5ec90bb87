//! The settings of requests to a web host, which HTTP sources and jobs have in common.

use std::path::{Path, PathBuf};
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use percent_encoding::percent_decode_str;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue};
use secrecy::ExposeSecret;
use url::Url;

use super::endpoint::size;
use super::file::read_text;
use super::section::{Section, Value, count, text, texts, whole};
use super::{Login, duration, secret};
use crate::model::{Access, Error, HostLimits, Result, host_of, web_url, without_query};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const HEADERS_FORM: &str = "write it as in { Accept-Language = \"de\" }";

/// A base URL, and how to ask there.
#[derive(Clone, Debug, PartialEq)]
pub struct Site {
    /// Without its query, which may hold a secret, and is among the `terms`.
    pub url: Url,
    pub terms: Terms,
}

/// What one table says. A job's go before its source's.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Terms {
    headers: HeaderMap,
    pub(super) parameters: Vec<(String, String)>,
    timeout: Option<Duration>,
    max_body: Option<u64>,
    ca_file: Option<PathBuf>,
    pub limits: HostLimits,
}

impl Site {
    pub(super) fn read(section: &mut Section, typed: &Url, folder: &Path) -> Option<Self> {
        let login = Login::read(section, folder);
        let mut terms =
            Terms { ca_file: login.ca_file.clone(), ..Terms::read_but_files(section, folder) };
        terms.log_in(typed, &login);
        terms.parameters = typed.query_pairs().into_owned().collect();
        Some(Self { url: web_url(without_query(typed), None).ok()?, terms })
    }

    /// The text of `path` below its URL.
    pub(super) fn below(&self, path: &str) -> String {
        match path.is_empty() || path.starts_with('?') {
            true => format!("{}{path}", self.url),
            false => format!(
                "{}/{}",
                self.url.as_str().trim_end_matches('/'),
                path.trim_start_matches('/')
            ),
        }
    }
}

impl Terms {
    pub(super) const SETTINGS: [&str; 7] = [
        "headers",
        "headers_file",
        "request_timeout",
        "max_body",
        "ca_file",
        "max_concurrent",
        "max_requests_per_second",
    ];

    pub(super) fn read(section: &mut Section, folder: &Path) -> Self {
        let ca_file = section.optional("ca_file", |value| secret::readable_path(value, folder));
        Self { ca_file, ..Self::read_but_files(section, folder) }
    }

    fn read_but_files(section: &mut Section, folder: &Path) -> Self {
        Self {
            headers: header_map(secret_headers(section, folder, secret::expand, str::to_owned))
                .unwrap_or_else(|error| {
                    section.error("headers", error);
                    HeaderMap::new()
                }),
            timeout: section.optional("request_timeout", duration::positive),
            max_body: section.optional("max_body", |value| size(value, 1000)),
            parameters: Vec::new(),
            ca_file: None,
            limits: limits(section),
        }
    }

    /// Turns a login, beside the URL or in it, into a header.
    pub(super) fn log_in(&mut self, url: &Url, login: &Login) {
        let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let user = login.username.clone().unwrap_or_else(|| decoded(url.username()));
        let password = login.password.as_ref().map(|password| password.expose_secret().to_owned());
        let password = password.or(url.password().map(decoded));
        if !user.is_empty() || password.is_some() {
            let pair = BASE64_STANDARD.encode(format!("{user}:{}", password.unwrap_or_default()));
            let basic = header_map(vec![(AUTHORIZATION, format!("Basic {pair}"))]);
            self.headers.extend(basic.unwrap_or_default());
        }
    }

    /// These, and where they are silent those of `others`.
    #[must_use]
    pub(super) fn over(&self, others: &Self) -> Self {
        let mut headers = others.headers.clone();
        headers.extend(self.headers.clone());
        Self {
            headers,
            parameters: [&self.parameters[..], &others.parameters].concat(),
            timeout: self.timeout.or(others.timeout),
            max_body: self.max_body.or(others.max_body),
            ca_file: self.ca_file.clone().or(others.ca_file.clone()),
            limits: self.limits,
        }
    }

    /// The same, for a host that the secrets are not meant for.
    #[must_use]
    pub(super) fn without_secrets(&self) -> Self {
        Self { headers: HeaderMap::new(), parameters: Vec::new(), ..self.clone() }
    }

    pub(super) fn access(
        &self,
        home: Option<&Url>,
        allowed: &[String],
        usual_max_body: u64,
    ) -> Access {
        let others = allowed.iter().filter(|host| home.is_none_or(|home| host_of(home) != *host));
        Access {
            home: home.cloned(),
            headers: self.headers.clone(),
            parameters: self.parameters.clone(),
            allowed: others.cloned().collect(),
            timeout: self.timeout.unwrap_or(DEFAULT_TIMEOUT),
            max_body: self.max_body.unwrap_or(usual_max_body),
            ca_file: self.ca_file.clone(),
        }
    }
}

pub(super) fn limits(section: &mut Section) -> HostLimits {
    let rate = section.optional("max_requests_per_second", |value| whole(value, 1..=1_000_000));
    HostLimits {
        max_concurrent: section.optional("max_concurrent", count),
        max_requests_per_second: rate.map(|rate| rate as u64),
    }
}

/// Hosts, with or without a scheme.
pub(super) fn hosts(value: &Value) -> Result<Vec<String>> {
    let host = |typed: &String| {
        let text =
            if typed.contains("://") { typed.clone() } else { format!("https://{}", typed.trim()) };
        let url = web_url(&text, None).ok().filter(|url| url.path() == "/" && !typed.contains('*'));
        url.map(|url| host_of(&url).to_owned()).ok_or_else(|| {
            Error::permanent(format!("has `{typed}`, which is no host"))
                .help("name each, as in [\"www.shop.example\", \"shop.example:8080\"]")
        })
    };
    texts(value)?.iter().map(host).collect()
}

/// A table of names and values.
pub(super) fn headers(
    value: &Value,
    expand: impl Fn(&str) -> Result<String>,
) -> Result<Vec<(HeaderName, String)>> {
    let table =
        value.as_table().ok_or_else(|| Error::permanent("is not a table").help(HEADERS_FORM))?;
    table
        .iter()
        .map(|(name, value)| Ok((header_name(name.get_ref())?, expand(text(value.get_ref())?)?)))
        .collect()
}

/// Those of `headers`, whose values are to `expand`, and the lines of `headers_file`, to `quote`.
pub(super) fn secret_headers(
    section: &mut Section,
    folder: &Path,
    expand: impl Fn(&str) -> Result<String>,
    quote: impl Fn(&str) -> String,
) -> Vec<(HeaderName, String)> {
    let inline = section.optional("headers", |value| headers(value, expand));
    let from_file = section.optional("headers_file", |value| {
        let line = |line: &str| {
            let (name, value) = line
                .split_once(':')
                .and_then(|(name, value)| Some((header_name(name).ok()?, value)))
                .ok_or_else(|| {
                    Error::permanent("has a line that is no header")
                        .help("write each as Name: value")
                })?;
            Ok((name, quote(value.trim())))
        };
        let content = read_text(&secret::readable_path(value, folder)?)?;
        content.lines().filter(|line| !line.trim().is_empty()).map(line).collect::<Result<Vec<_>>>()
    });
    inline.into_iter().chain(from_file).flatten().collect()
}

/// No value shows in a message or a log.
pub(super) fn header_map(headers: Vec<(HeaderName, String)>) -> Result<HeaderMap> {
    let pair = |(name, text): (HeaderName, String)| {
        let mut value = HeaderValue::from_bytes(text.trim().as_bytes()).map_err(|_| {
            Error::permanent(format!("has a line break or a control character in `{name}`"))
        })?;
        value.set_sensitive(true);
        Ok((name, value))
    };
    headers.into_iter().map(pair).collect()
}

fn header_name(text: &str) -> Result<HeaderName> {
    text.trim().parse().map_err(|_| {
        Error::permanent(format!("has `{text:.40}`, which is no name of a header"))
            .help(HEADERS_FORM)
    })
}
