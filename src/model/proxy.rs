//! The request that has a proxy or a CDN drop a URL.

use std::borrow::Cow;
use std::fmt;

use percent_encoding::utf8_percent_encode;
use reqwest::Method;
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use url::Url;

use super::pages::RESERVED;
use super::{Error, Job, Pages, Result, Template, host_of, json, path_of, web_url};

/// Its templates may hold secrets.
#[derive(Clone)]
pub struct ProxyPurge {
    pub method: Method,
    pub url: Template,
    pub headers: Vec<(HeaderName, Template)>,
    pub body: Option<Template>,
}

pub struct ProxyRequest {
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Option<String>,
}

/// The proxy that a job purges.
#[derive(Clone, Copy)]
pub struct Proxy<'a> {
    pub job: &'a Job,
    pub pages: &'a Pages,
    pub request: &'a ProxyPurge,
}

impl<'a> Proxy<'a> {
    pub fn of(job: &'a Job) -> Option<Self> {
        let pages = job.pages.as_deref()?;
        Some(Self { job, pages, request: pages.purge.as_ref()? })
    }

    pub fn name(self) -> String {
        Job::proxy_of(&self.job.family)
    }
}

impl ProxyPurge {
    /// What its templates can say of a page.
    pub const HOLES: [&str; 3] = ["url", "host", "path"];

    /// Whether it is the same for every page, and so is meant to purge all at once.
    pub fn is_for_all(&self) -> bool {
        let mut templates =
            self.headers.iter().map(|(_, value)| value).chain(&self.body).chain([&self.url]);
        templates.all(|template| template.columns().is_empty())
    }

    pub fn for_page(&self, page: &Url) -> Result<ProxyRequest> {
        let url = fill(&self.url, page, |so_far, value| match so_far.contains('?') {
            true => utf8_percent_encode(value, RESERVED).into(),
            false => value.into(),
        });
        let mut headers = HeaderMap::new();
        for (name, template) in &self.headers {
            let value = HeaderValue::try_from(fill(template, page, |_, value| value.into()));
            let invalid = |_| Error::permanent(format!("has a line break in the header `{name}`"));
            headers.insert(name, value.map_err(invalid)?);
        }
        let body = self.body.as_ref().map(|template| {
            let kind =
                headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
            fill(template, page, |_, value| as_text_in(kind.to_str().unwrap_or_default(), value))
        });
        Ok(ProxyRequest { url: web_url(&url, None)?, headers, body })
    }
}

impl fmt::Debug for ProxyPurge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.method.fmt(f)
    }
}

/// `escape` gets the text so far, and what is to follow it.
fn fill(
    template: &Template,
    page: &Url,
    escape: impl for<'a> Fn(&str, &'a str) -> Cow<'a, str>,
) -> String {
    let mut text = template.prefix().to_owned();
    for (hole, after) in template.columns().iter().zip(&template.literals()[1..]) {
        let value = match hole.as_str() {
            "host" => host_of(page),
            "path" => path_of(page),
            _ => page.as_str(),
        };
        let escaped = escape(&text, value);
        text.extend([&*escaped, after]);
    }
    text
}

fn as_text_in<'a>(content_type: &str, value: &'a str) -> Cow<'a, str> {
    if content_type.contains("json") {
        let mut quoted = Vec::new();
        json::write_text(value.as_bytes(), &mut quoted);
        String::from_utf8_lossy(&quoted[1..quoted.len() - 1]).into_owned().into()
    } else if content_type.contains("xml") {
        quick_xml::escape::escape(value)
    } else if content_type.contains("urlencoded") {
        utf8_percent_encode(value, RESERVED).into()
    } else {
        value.into()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_page_stays_text_in_a_request(rest in "[a/?&=\"'\\\\<{}é @:\r\n]{0,12}") {
            let page = web_url(&format!("https://shop.test/{rest}"), None).unwrap();
            let purge = ProxyPurge {
                method: Method::POST,
                url: "https://cdn.test/purge?page={url}".parse().unwrap(),
                headers: vec![(HeaderName::from_static("x-path"), "{path}".parse().unwrap())],
                body: Some(r#"{{"files":["{url}"]}}"#.parse().unwrap()),
            };
            let request = purge.for_page(&page).unwrap();
            prop_assert_eq!(Vec::from_iter(request.url.query_pairs()), [("page".into(), page.as_str().into())]);
            prop_assert_eq!(&request.headers["x-path"], path_of(&page));
            let body: serde_json::Value = serde_json::from_str(&request.body.unwrap()).unwrap();
            prop_assert_eq!(body, serde_json::json!({"files": [page.as_str()]}));
        }
    }
}
