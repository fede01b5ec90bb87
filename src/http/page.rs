//! Requesting a page, and having a proxy drop one.

use std::io::Read;

use reqwest::header::{AGE, HeaderMap, LOCATION};
use reqwest::{Method, StatusCode};
use url::Url;

use super::body::{check_encoding, explain, gunzip, limited};
use super::web::{Ask, Web, refusal};
use crate::model::{Access, Pages, ProxyPurge, Result, host_of};

/// Where proxies and CDNs say in a word whether they had a page.
const VERDICTS: [&str; 8] = [
    "cache-status",
    "cf-cache-status",
    "x-cache-status",
    "x-cache",
    "x-proxy-cache",
    "x-fastcgi-cache",
    "x-litespeed-cache",
    "x-vercel-cache",
];
const HITS: [&str; 4] = ["hit", "stale", "updating", "revalidated"];
const MISSES: [&str; 5] = ["miss", "fwd=", "expired", "pass", "dynamic"];

pub struct Visit {
    pub status: StatusCode,
    /// `None` if no header tells.
    pub was_cached: Option<bool>,
    /// Where a redirect leads, without a query, which may repeat a secret.
    pub location: Option<String>,
    /// Decompressed, if it was asked for and the status is 200.
    pub body: Option<Vec<u8>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Body {
    Keep,
    Discard,
}

impl Web {
    /// It reads the body in any case, as a proxy may not keep a page that was left halfway.
    pub(super) async fn visit(
        &self,
        access: &Access,
        url: &Url,
        headers: &HeaderMap,
        wanted: Body,
    ) -> Result<Visit> {
        let mut answer =
            self.send(access, Ask { method: Method::GET, url, headers, body: None }).await?;
        let (status, was_cached) =
            (answer.response.status(), was_cached(answer.response.headers()));
        let mut body = (wanted == Body::Keep && status == StatusCode::OK).then(Vec::new);
        while let Some(chunk) = answer.chunk().await? {
            body.iter_mut().for_each(|body| body.extend_from_slice(&chunk));
        }
        if let Some(body) = &mut body
            && check_encoding(answer.response.headers())?
        {
            let packed = std::mem::take(body);
            let unpacked = gunzip(&packed[..]).map_err(explain)?;
            limited(unpacked, access.max_body).read_to_end(body).map_err(explain)?;
        }
        let location = answer
            .response
            .headers()
            .get(LOCATION)
            .and_then(|to| to.to_str().ok()?.split('?').next())
            .map(str::to_owned);
        Ok(Visit { status, was_cached, location, body })
    }

    /// A proxy may keep each variant of a `page` apart, while an API takes a body that names it.
    pub async fn purge(&self, pages: &Pages, purge: &ProxyPurge, page: &Url) -> Result<()> {
        let request = purge.for_page(page)?;
        let is_once = request.body.is_some() || purge.is_for_all();
        let plain = [HeaderMap::new()];
        for variant in if is_once { &plain[..] } else { &pages.variants } {
            let mut headers = variant.clone();
            headers.extend(request.headers.clone());
            let (method, url, body) = (purge.method.clone(), &request.url, request.body.as_deref());
            let mut answer =
                self.send(&pages.access, Ask { method, url, headers: &headers, body }).await?;
            let status = answer.response.status();
            // That is how a proxy says that it had no copy, and how an API says that its URL is wrong.
            let is_proxy = !purge.is_for_all() && host_of(url) == host_of(page)
                || purge.method.as_str() == "PURGE";
            let had_none = is_proxy && matches!(status.as_u16(), 404 | 410 | 412);
            // A page that is fetched anew in place of a purge may be a redirect.
            let is_replaced = purge.method == Method::GET && url == page && status.is_redirection();
            if !(status.is_success() || had_none || is_replaced) {
                return Err(refusal(status));
            }
            while answer.chunk().await?.is_some() {}
        }
        Ok(())
    }
}

fn was_cached(headers: &HeaderMap) -> Option<bool> {
    let text = |name| headers.get_all(name).iter().next_back()?.to_str().ok();
    let tells = |name: &&str| headers.keys().any(|there| there.as_str() == *name);
    let by_word = VERDICTS.into_iter().filter(tells).filter_map(text).find_map(|list| {
        // Of a chain of caches, the last is the nearest.
        let verdict = list.rsplit(',').next()?.to_ascii_lowercase();
        let says = |words: &[&str]| words.iter().any(|word| verdict.contains(word));
        if says(&MISSES) { Some(false) } else { says(&HITS).then_some(true) }
    });
    // Varnish names the request that had stored the page, after this one.
    let by_varnish = || Some(text("x-varnish")?.trim().contains(' '));
    by_word
        .or_else(by_varnish)
        .or_else(|| text(AGE.as_str()).filter(|age| *age != "0").map(|_| true))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_headers_tell_a_hit_from_a_miss() {
        for (name, value, expected) in [
            ("cache-status", "Origin; hit, \"Edge\"; fwd=stale", Some(false)),
            ("cache-status", "Edge; hit; ttl=30", Some(true)),
            ("cf-cache-status", "DYNAMIC", Some(false)),
            ("x-cache", "MISS, HIT", Some(true)),
            ("x-cache", "RefreshHit from cloudfront", Some(true)),
            ("x-cache-status", "EXPIRED", Some(false)),
            ("x-varnish", "7", Some(false)),
            ("x-varnish", "9 7", Some(true)),
            ("age", "12", Some(true)),
            ("age", "0", None),
        ] {
            let headers = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
            assert_eq!(was_cached(&headers), expected, "{name}: {value}");
        }
    }
}
