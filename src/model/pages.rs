//! A URL job: which pages it requests, and what came of that.

use std::borrow::Cow;
use std::collections::BTreeMap;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode, percent_encode};
use reqwest::header::HeaderMap;
use serde::{Deserialize, Serialize};
use url::Url;
use utoipa::ToSchema;

use super::{Access, Error, ProxyPurge, Result, Template, web_url};

/// All that can mean something in a URL.
pub(super) const RESERVED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

#[derive(Clone, Debug)]
pub struct Pages {
    pub url: UrlTemplate,
    /// It fits all URLs that `url` makes.
    pub shape: Template,
    pub access: Access,
    /// Each URL is requested with each of these. There is at least one.
    pub variants: Vec<HeaderMap>,
    /// Whether bodies go into a cache. Otherwise the job has none, and its keys are its URLs.
    pub is_stored: bool,
    pub purge: Option<ProxyPurge>,
}

impl Pages {
    /// Whether `url` may be one of them.
    pub fn could_make(&self, url: &str) -> bool {
        self.shape.could_make(url.as_bytes()) && self.access.admit(url).is_ok()
    }

    /// Changes with whatever decides which requests are made.
    pub fn identity(&self) -> String {
        let headers = self.variants.iter().map(|variant| {
            Vec::from_iter(variant.iter().map(|(name, value)| (name, value.as_bytes())))
        });
        format!("{} {:?} {:?}", self.url.0, Vec::from_iter(headers), self.access.allowed)
    }
}

/// A template whose columns are percent-encoded, but for those written `{+column}`.
#[derive(Clone, Debug)]
pub struct UrlTemplate(Template, Form);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    /// Its fixed text is spelled as a server sees it, and so is all that it makes.
    Encoded,
    /// It has a `{+column}`.
    Open,
    /// That of a sitemap, whose rows are spelled so already.
    Listed,
}

impl UrlTemplate {
    pub fn listed() -> Self {
        Self(Template::bare("+url"), Form::Listed)
    }

    /// With the place that it leads to, unless a column says that.
    pub fn new(template: Template) -> Result<(Self, Option<Url>)> {
        let (prefix, first) = (template.prefix(), template.columns().first());
        let is_raw = first.is_some_and(|column| column.starts_with('+'));
        if prefix.is_empty() && is_raw {
            return Ok((Self(template, Form::Open), None));
        }
        let after_scheme = prefix.split_once("://").map(|(_, rest)| rest);
        let ends_its_host = after_scheme.is_some_and(|rest| rest.contains(['/', '?']));
        let home = web_url(prefix, None);
        let is_in_host = !ends_its_host && (prefix.is_empty() || after_scheme.is_some());
        if let Some(column) = first.filter(|_| is_in_host && (!is_raw || home.is_err())) {
            return Err(Error::permanent(format!("would let {{{column}}} choose the host")).help(
                "put the column after a `/`; one that holds a whole path or URL is written {+column}",
            ));
        }
        let home = home?;
        Ok((Self::spelled(&template).unwrap_or(Self(template, Form::Open)), Some(home)))
    }

    fn spelled(template: &Template) -> Option<Self> {
        const HOLE: &str = "preheat0hole";
        let url = web_url(&template.literals().join(HOLE), None).ok()?;
        let spelled = template.with_literals(url.as_str().split(HOLE))?;
        template
            .columns()
            .iter()
            .all(|name| !name.starts_with('+'))
            .then_some(Self(spelled, Form::Encoded))
    }

    /// What it makes of the values that `url` has, however those are encoded there.
    pub fn respell(&self, url: &str) -> Option<String> {
        let values = self.0.split(url.as_bytes()).filter(|_| self.1 == Form::Encoded)?.pop()?;
        let (values, mut out) = (
            Vec::from_iter(values.into_iter().map(|it| Cow::from(percent_decode(it)))),
            Vec::new(),
        );
        self.write(values.iter().map(|value| Some(&**value)), &mut out)
            .then(|| String::from_utf8_lossy(&out).into())
    }

    /// Whether a row can make it lead to another host.
    pub fn may_stray(&self) -> bool {
        self.1 != Form::Encoded
    }

    /// The same, with the columns' bare names.
    pub fn plain(&self) -> Template {
        let bare = |name: &str| Some(name.trim_start_matches('+').to_owned());
        self.0.renamed(bare).unwrap_or_else(|| self.0.clone())
    }

    /// Appends the URL for a row with these `values`. Returns `false` if one is missing, or is a
    /// name such as `..` that a server would take for another path however it is encoded.
    pub fn write<'a>(
        &self,
        values: impl Iterator<Item = Option<&'a [u8]>>,
        out: &mut Vec<u8>,
    ) -> bool {
        let mut text = self.0.prefix().to_owned();
        for ((value, name), after) in values.zip(self.0.columns()).zip(&self.0.literals()[1..]) {
            match value {
                Some(value) if name.starts_with('+') => text += &String::from_utf8_lossy(value),
                Some(b"." | b"..") if !text.contains('?') => return false,
                Some(value) => text.extend(percent_encode(value, RESERVED)),
                None => return false,
            }
            text += after;
        }
        if self.1 == Form::Open {
            text = web_url(&text, None).map_or(text, String::from);
        }
        out.extend_from_slice(text.as_bytes());
        true
    }

    /// A template that fits every URL that this one makes.
    pub fn shape(&self) -> Template {
        match self.1 {
            Form::Encoded => self.0.clone(),
            Form::Open | Form::Listed => Template::bare("…").behind("http"),
        }
    }
}

/// Whether `url` starts with `prefix`, however either is encoded.
pub fn url_starts_with(url: &[u8], prefix: &str) -> bool {
    let mut url = percent_decode(url);
    percent_decode(prefix.as_bytes()).all(|byte| url.next() == Some(byte))
}

/// Under this tag, the ledger has the key that a URL's body is stored in. No row makes such a one.
pub fn url_tag(url: &[u8]) -> Vec<u8> {
    [b"\xff", url].concat()
}

pub fn tagged_url(tag: &[u8]) -> Option<&[u8]> {
    tag.strip_prefix(b"\xff")
}

/// What a run's requests came to. Each variant of a URL is one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct PageReport {
    pub requests: u64,
    /// How many were answered with each status.
    pub statuses: BTreeMap<String, u64>,
    /// By the cache headers, where there were any.
    pub hits: u64,
    pub misses: u64,
    /// URLs and sitemaps that were refused, not answered, or answered with an error.
    pub failed: u64,
    /// The first of those, and of the redirects.
    pub problems: Vec<String>,
}

impl PageReport {
    const LISTED: usize = 20;

    pub fn note_answer(&mut self, status: &str, was_cached: Option<bool>) {
        match self.statuses.get_mut(status) {
            Some(count) => *count += 1,
            None => _ = self.statuses.insert(status.to_owned(), 1),
        }
        self.hits += u64::from(was_cached == Some(true));
        self.misses += u64::from(was_cached == Some(false));
    }

    /// Mere remarks leave room for failures.
    pub fn remark(&mut self, problem: impl FnOnce() -> String) {
        self.problems.extend((self.problems.len() < Self::LISTED / 2).then(problem));
    }

    pub fn note_failure(&mut self, problem: impl FnOnce() -> String) {
        self.failed += 1;
        self.problems.extend((self.problems.len() < Self::LISTED).then(problem));
    }
}

#[cfg(test)]
mod tests {
    use percent_encoding::percent_decode_str;
    use proptest::prelude::*;

    use super::*;
    use crate::model::host_of;

    #[test]
    fn no_column_may_be_part_of_the_host() {
        let new = |text: &str| UrlTemplate::new(text.parse().unwrap());
        for text in [
            "https://{x}.shop.test/",
            "https://shop.test{x}",
            "https://shop.test:{x}/",
            "{x}",
            "https://{+x}/",
            "shop.test/{x}",
        ] {
            assert!(new(text).is_err(), "{text}");
        }
        for text in
            ["https://shop.test", "https://shop.test?q={x}", "https://shop.test{+x}", "{+x}"]
        {
            assert!(new(text).is_ok(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_value_stays_one_value(a in "(?s).{1,6}|[./\\\\?#@%2e\r\n ]{1,6}", b in "(?s).{0,6}|[&=#+.]{0,4}") {
            let (template, _) = UrlTemplate::new("HTTPS://Shop.test/é/{a}/x?b={b}".parse().unwrap()).unwrap();
            let mut out = Vec::new();
            let is_made = template.write([Some(a.as_bytes()), Some(b.as_bytes())].into_iter(), &mut out);
            prop_assert_eq!(is_made, a != "." && a != "..");
            if is_made {
                prop_assert!(template.shape().could_make(&out));
                let url = Url::parse(str::from_utf8(&out).unwrap()).unwrap();
                let path: Vec<_> = url.path_segments().unwrap().map(|it| percent_decode_str(it).decode_utf8().unwrap()).collect();
                prop_assert_eq!((host_of(&url), path), ("shop.test", vec!["é".into(), a.into(), "x".into()]));
                prop_assert_eq!(Vec::from_iter(url.query_pairs()), [("b".into(), b.into())]);
            }
        }
    }
}
