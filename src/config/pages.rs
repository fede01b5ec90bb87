//! A URL job's `url`, `variants` and `purge`.

use std::path::Path;

use bytesize::MIB;
use reqwest::Method;
use reqwest::header::{ACCEPT_ENCODING, HeaderMap};
use url::Url;

use super::input::{Requests, USUAL_MAX_BODY};
use super::section::{Section, Value, text};
use super::web::{self, Site};
use super::{Login, secret};
use crate::model::{
    Error, HostLimits, Input, Pages, ProxyPurge, Result, Template, UrlTemplate, host_of,
};

pub(super) const SETTINGS: [&str; 4] = ["url", "sitemap", "variants", "purge"];
/// For a page that goes into the cache, where one value holds up all readers while it is copied.
const USUAL_MAX_STORED: u64 = 16 * MIB;
const PAGE_TO_TRY: &str = "https://page.invalid/path";

/// With the limits that it sets for hosts. `site` is the job's source, if that is an HTTP one.
pub(super) fn read(
    section: &mut Section,
    folder: &Path,
    site: Option<&Site>,
    input: Option<&Input>,
    Requests { terms, allowed }: &Requests,
) -> Option<(Pages, Vec<(String, HostLimits)>)> {
    let (is_stored, mut terms) = (section.has("key"), terms.clone());
    let url = section.optional("url", |value| {
        let (typed, secrets) = split_off_secrets(text(value)?.trim())?;
        terms.parameters = secrets;
        let whole = match site.filter(|_| typed.starts_with('/')) {
            Some(site) => {
                terms = terms.over(&site.terms);
                site.below(&typed)
            }
            None => typed,
        };
        let template: Template = whole.parse()?;
        Url::parse(template.prefix()).iter().for_each(|url| terms.log_in(url, &Login::default()));
        UrlTemplate::new(template)
    });
    let variants = section.optional("variants", variants).unwrap_or_else(|| vec![HeaderMap::new()]);
    let asks_for = |encoding| {
        variants[0]
            .get(ACCEPT_ENCODING)
            .and_then(|it| it.to_str().ok())
            .is_some_and(|it| it.contains(encoding))
    };
    if is_stored && ["br", "zstd"].into_iter().any(asks_for) {
        let error =
            Error::permanent("begins with one whose body could not be decompressed for storing");
        section.error(
            "variants",
            error.help("put one first that asks for gzip alone, or for nothing"),
        );
    }
    let (purge, purge_limits) = purge(section, folder, is_stored).unzip();
    if !section.has("sitemap") {
        section.demand("url", "\"https://shop.example/products/{id}\", or a `sitemap`");
    } else if section.has("url") {
        section.error("url", Error::permanent("and `sitemap` are both set").help("keep one"));
    }
    let (url, home) = match input? {
        Input::Sitemap(sitemap) => (UrlTemplate::listed(), Some(sitemap.url.clone())),
        _ => url?,
    };
    if home.is_none() && allowed.is_empty() {
        let error = Error::permanent("leaves the host to a column");
        section.error("url", error.help("name those that it may be in `allow_hosts`"));
    }
    if home.is_none() && (section.has("headers") || section.has("headers_file")) {
        let error = Error::permanent("go only to a host that `url` names, and it names none");
        section.error(
            "headers",
            error.help("put them into `variants`, which go to every allowed host"),
        );
    }
    let access = terms.access(
        home.as_ref(),
        allowed,
        if is_stored { USUAL_MAX_STORED } else { USUAL_MAX_BODY },
    );
    let mut limits = Vec::from_iter(access.hosts().map(|host| (host.to_owned(), terms.limits)));
    limits.extend(purge_limits.flatten());
    Some((Pages { shape: url.shape(), url, access, variants, is_stored, purge }, limits))
}

/// The text of a template, and those parameters of its query that come from the environment.
fn split_off_secrets(typed: &str) -> Result<(String, Vec<(String, String)>)> {
    let (place, query) = typed.split_once('?').unwrap_or((typed, ""));
    let (secrets, others): (Vec<_>, Vec<_>) =
        query.split_terminator('&').partition(|pair| pair.contains("=${"));
    let mark = if others.is_empty() { "" } else { "?" };
    let secrets = secrets.into_iter().filter_map(|pair| pair.split_once('='));
    Ok((
        secret::expand_for_template(&format!("{place}{mark}{}", others.join("&")))?,
        secrets
            .map(|(name, value)| Ok((name.to_owned(), secret::expand(value)?)))
            .collect::<Result<_>>()?,
    ))
}

fn variants(value: &Value) -> Result<Vec<HeaderMap>> {
    let one = |value: &Value| web::header_map(web::headers(value, secret::expand)?);
    let form = "write it as in [{}, { Accept-Encoding = \"gzip\" }]";
    match value.as_array() {
        Some(all) if all.is_empty() => Err(Error::permanent("is empty").help(form)),
        Some(all) if all.iter().any(|it| !it.get_ref().is_table()) => {
            Err(Error::permanent("is not a list of tables").help(form))
        }
        Some(all) => all.iter().map(|value| one(value.get_ref())).collect(),
        None => one(value).map(|only| vec![only]),
    }
}

/// A job that stores pages may have no proxy, so it purges none unless it is told to.
fn purge(
    section: &mut Section,
    folder: &Path,
    is_stored: bool,
) -> Option<(ProxyPurge, Option<(String, HostLimits)>)> {
    let usual = || {
        let method = Method::from_bytes(b"PURGE").ok()?;
        Some(ProxyPurge { method, url: Template::bare("url"), headers: Vec::new(), body: None })
    };
    if !section.has_table("purge") {
        let wrong = || {
            Error::permanent("is neither a table nor true or false")
                .help("write it as in { method = \"BAN\" }")
        };
        let is_wanted = section.optional("purge", |value| value.as_bool().ok_or_else(wrong));
        return usual().filter(|_| is_wanted.unwrap_or(!is_stored)).zip(Some(None));
    }
    let read = |section: &mut Section| {
        let method = section.optional("method", |value| {
            text(value)?
                .trim()
                .to_uppercase()
                .parse()
                .map_err(|_| Error::permanent("is no HTTP method"))
        });
        let url = section
            .optional("url", |value| template(&secret::expand_for_template(text(value)?.trim())?));
        let headers =
            web::secret_headers(section, folder, secret::expand_for_template, Template::quote);
        let headers: Result<_> =
            headers.into_iter().map(|(name, text)| Ok((name, template(text.trim())?))).collect();
        let headers = headers.map_err(|error| section.error("headers", error)).unwrap_or_default();
        let body = section.optional("body", |value| match value.as_str() {
            Some(text) => template(&secret::expand_for_template(text)?),
            None => template(&json_template(value)?),
        });
        let (usual, limits) = (usual()?, web::limits(section));
        let method = method.unwrap_or(if body.is_some() { Method::POST } else { usual.method });
        let purge = ProxyPurge { method, url: url.unwrap_or(usual.url), headers, body };
        let tried = purge
            .for_page(&Url::parse(PAGE_TO_TRY).ok()?)
            .map_err(|error| section.error("url", error))
            .ok()?;
        let host = Some(host_of(&tried.url).to_owned()).filter(|host| !PAGE_TO_TRY.contains(host));
        if host.is_none() && limits != HostLimits::default() {
            let error = Error::permanent("is the page's own, so its limits are the job's");
            section.error(
                "url",
                error.help("move `max_concurrent` and `max_requests_per_second` there"),
            );
        }
        Some((purge, host.zip(Some(limits))))
    };
    section.child("purge", read).flatten()
}

/// Its text may hold secrets, so the message quotes none of it.
fn template(text: &str) -> Result<Template> {
    let template: Template = text.parse()?;
    if template.columns().iter().all(|hole| ProxyPurge::HOLES.contains(&hole.as_str())) {
        return Ok(template);
    }
    Err(Error::permanent("has a hole that is none of {url}, {host} and {path}")
        .help("a literal brace is doubled; a `body` of JSON can be written as a table"))
}

/// The text of a template for `value` as JSON.
fn json_template(value: &Value) -> Result<String> {
    let quoted = |text: &str| serde_json::Value::from(text).to_string();
    Ok(match value {
        Value::String(text) => quoted(&secret::expand_for_template(text)?),
        Value::Array(all) => {
            let items: Vec<_> =
                all.iter().map(|item| json_template(item.get_ref())).collect::<Result<_>>()?;
            format!("[{}]", items.join(","))
        }
        Value::Table(table) => {
            let member = |(name, value): (&str, &Value)| {
                Ok(format!("{}:{}", Template::quote(&quoted(name)), json_template(value)?))
            };
            let members: Vec<_> = table
                .iter()
                .map(|(name, value)| member((name.get_ref(), value.get_ref())))
                .collect::<Result<_>>()?;
            format!("{{{{{}}}}}", members.join(","))
        }
        Value::Boolean(truth) => truth.to_string(),
        Value::Integer(_) => super::section::whole(value, i64::MIN..=i64::MAX)?.to_string(),
        _ => {
            return Err(Error::permanent("has a fraction or a time").help("write the body as text"));
        }
    })
}
