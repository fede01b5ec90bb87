//! What a job reads: a `query`, a `path` of JSON, or a `sitemap`.

use std::path::{Path, PathBuf};

use bytesize::MIB;
use url::Url;

use super::each::Variables;
use super::section::{Section, Value, text};
use super::web::{self, Site, Terms};
use super::{Endpoint, Login, secret};
use crate::model::{
    Dialect, Error, Field, Input, Job, JsonInput, JsonPath, KeyType, Next, Query, Result, Sitemap,
    Whole, web_url,
};

/// For a page of JSON, a sitemap, and a page that is not stored.
pub(super) const USUAL_MAX_BODY: u64 = 512 * MIB;
const FOR_JSON: [&str; 4] = ["path", "rows", "next", "next_param"];
const FOR_DATABASES: [&str; 4] = ["query", "lookup", "follow", "cursor"];

/// A job's own settings for its requests.
pub(super) struct Requests {
    pub terms: Terms,
    pub allowed: Vec<String>,
}

impl Requests {
    pub fn read(section: &mut Section, folder: &Path, makes_any: bool) -> Self {
        let settings = Terms::SETTINGS.into_iter().chain(["allow_hosts"]);
        for key in settings.filter(|key| !makes_any && section.has(key)) {
            let error = Error::permanent("is only for jobs that make HTTP requests");
            section.error(
                key,
                error.help("remove it; a database's limits go below its [sources.NAME]"),
            );
        }
        let allowed = section.optional("allow_hosts", web::hosts).unwrap_or_default();
        Self { terms: Terms::read(section, folder), allowed }
    }
}

/// The job's `sitemap` as it is typed: a URL, or else a path below its source's.
pub(super) fn sitemap(section: &mut Section) -> Option<Result<Url, String>> {
    section.optional("sitemap", |value| match secret::expand(text(value)?.trim())? {
        path if path.starts_with('/') => Ok(Err(path)),
        url => web_url(&url, None)
            .and_then(|_| Url::parse(&url).map_err(Error::permanent))
            .map(Ok)
            .map_err(|error| error.help("write it as in \"https://shop.example/sitemap.xml\"")),
    })
}

/// `endpoint` is `None` if the source has a mistake of its own.
pub(super) fn read(
    section: &mut Section,
    endpoint: Option<&Endpoint>,
    sitemap: Option<Result<Url, String>>,
    requests: &mut Requests,
    variables: &Variables,
) -> Option<Input> {
    let dialect = endpoint.and_then(Endpoint::dialect).unwrap_or(Dialect::Postgres);
    let query = section
        .optional("query", |value| Query::parse(&variables.fill(text(value)?, dialect), dialect));
    let path = section.optional("path", path);
    let rows = section.optional("rows", |value| text(value)?.parse());
    let next = next(section);
    let refuse = |keys: &[&str], why: &str, help: &str| {
        for key in keys.iter().filter(|key| section.has(key)) {
            section.error(key, Error::permanent(why).help(help));
        }
    };
    if section.has("sitemap") {
        refuse(&[FOR_DATABASES, FOR_JSON].concat(), "and `sitemap` are both set", "keep one");
        let Endpoint::Web(site) = endpoint? else {
            refuse(
                &["sitemap"],
                "needs no database",
                "remove `source`, and write the sitemap's whole URL",
            );
            return None;
        };
        return from_sitemap(site, sitemap?, requests);
    }
    match endpoint {
        Some(Endpoint::Web(site)) => {
            refuse(
                &FOR_DATABASES,
                "needs a database, and its source is an HTTP one",
                "remove it; such a job has a `path`",
            );
            let first = web_url(&site.below(&path.unwrap_or_default()), None).ok()?;
            let access = requests.terms.over(&site.terms).access(
                Some(&first),
                &requests.allowed,
                USUAL_MAX_BODY,
            );
            let (omit, fields, copies) = Default::default();
            let rows = rows.unwrap_or_else(JsonPath::root);
            Some(Input::Json(
                JsonInput {
                    first,
                    access,
                    rows,
                    next,
                    whole: Whole::Nothing,
                    omit,
                    fields,
                    copies,
                }
                .into(),
            ))
        }
        None if FOR_JSON.iter().any(|key| section.has(key)) => None,
        _ => {
            refuse(
                &FOR_JSON,
                "is only for HTTP sources",
                "remove it; a job on a database has a `query`",
            );
            section.demand("query", "\"select id, name from products\"");
            query.map(Input::Sql)
        }
    }
}

/// The sitemap's pages are asked for on the same terms, so `requests` takes on the source's.
fn from_sitemap(site: &Site, typed: Result<Url, String>, requests: &mut Requests) -> Option<Input> {
    let typed = typed.or_else(|path| Url::parse(&site.below(&path))).ok()?;
    requests.terms.log_in(&typed, &Login::default());
    let url = web_url(typed.as_str(), None).ok()?;
    let is_there = site.terms.access(Some(&site.url), &[], 0).trusts(&url);
    let theirs = if is_there { site.terms.clone() } else { site.terms.without_secrets() };
    requests.terms = requests.terms.over(&theirs);
    let access = requests.terms.access(Some(&url), &requests.allowed, USUAL_MAX_BODY);
    Some(Input::Sitemap(Sitemap { url, access }.into()))
}

fn path(value: &Value) -> Result<String> {
    let path = secret::expand(text(value)?.trim())?;
    if Url::parse(&path).is_ok_and(|url| url.has_host()) {
        return Err(
            Error::permanent("is a whole URL").help("write what comes after the source's `url`")
        );
    }
    Ok(path)
}

fn next(section: &mut Section) -> Option<Next> {
    let parameter = section.optional("next_param", |value| Ok(text(value)?.trim().to_owned()));
    let next = section.optional("next", |value| match text(value)?.trim() {
        link if link.eq_ignore_ascii_case("link") => Ok(Next::LinkHeader),
        path => path.parse().map(Next::Url),
    });
    match (next, parameter) {
        (Some(Next::Url(path)), Some(name)) => Some(Next::Token(path, name)),
        (_, Some(_)) => {
            let error = Error::permanent("needs a JSONPath in `next`");
            section.error("next_param", error.help("add next = \"$.next_cursor\", or remove it"));
            None
        }
        (next, None) => next,
    }
}

/// Has a job on JSON take from each row what its templates need, and keep its pages in `copies`.
pub(super) fn settle(job: &mut Job, copies: PathBuf) {
    let Input::Json(json) = &job.input else { return };
    let url = job.pages.as_ref().map(|pages| pages.url.plain());
    let key = Some(&job.key).filter(|_| job.has_cache());
    let needed =
        key.into_iter().chain(&job.value).chain(&url).flat_map(|it| it.columns()).chain(&job.score);
    let others = job.tags.iter().flat_map(|tag| tag.columns());
    let mut fields = Vec::<Field>::new();
    for (name, is_needed) in needed.map(|name| (name, true)).chain(others.map(|name| (name, false)))
    {
        if fields.iter().all(|field| field.name != *name) {
            fields.push(Field { name: name.clone(), is_needed });
        }
    }
    let whole = match job.key_type {
        _ if job.value.is_some() || job.pages.is_some() => Whole::Nothing,
        _ if job.filter.is_some() => Whole::FirstField,
        KeyType::Hash => Whole::Pairs,
        _ => Whole::Json,
    };
    let (omit, copies) = (job.omit.clone(), Some(copies));
    job.input =
        Input::Json(JsonInput { whole, omit, fields, copies, ..JsonInput::clone(json) }.into());
}
