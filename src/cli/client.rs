//! Talking to the daemon that the configuration describes.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::{Method, RequestBuilder, Response};
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;
use url::Url;

use super::jobs::matching;
use super::{Context, Exit, Stop};
use crate::api::{JobState, JobView, Problem, read_token};
use crate::config::AdminConfig;
use crate::http::{cause, pinned_to};
use crate::model::Error;

pub(super) struct Client {
    http: reqwest::Client,
    base: Url,
    address: SocketAddr,
    token: SecretString,
}

impl Client {
    pub fn new(context: &Context) -> Result<Self, Stop> {
        let admin =
            AdminConfig::load(&context.path()?).map_err(|problems| context.refuse(&problems))?;
        let mut address = admin.listen;
        if address.ip().is_unspecified() {
            address.set_ip(if address.is_ipv4() {
                Ipv4Addr::LOCALHOST.into()
            } else {
                Ipv6Addr::LOCALHOST.into()
            });
        }
        // The token must not go through a proxy that the shell names for the internet.
        let http = reqwest::Client::builder().no_proxy().connect_timeout(Duration::from_secs(5));
        let (scheme, http) = match &admin.identity {
            Some(identity) => ("https", http.tls_backend_preconfigured(pinned_to(&identity.cert)?)),
            None => ("http", http.tls_certs_only([])),
        };
        Ok(Self {
            http: http.build().map_err(|error| Error::permanent(cause(error)))?,
            base: format!("{scheme}://{address}/v1").parse().map_err(Error::permanent)?,
            address,
            token: read_token(&admin)?,
        })
    }

    /// A link that signs in. A browser sends no fragment to any server.
    pub fn dashboard(&self) -> String {
        let token = utf8_percent_encode(self.token.expose_secret(), NON_ALPHANUMERIC);
        format!("{}://{}/#token={token}", self.base.scheme(), self.address)
    }

    /// A request for the path below `/v1` whose `segments` are plain text.
    pub fn request(
        &self,
        method: Method,
        segments: &[&str],
        query: &[(&str, String)],
    ) -> RequestBuilder {
        let mut url = self.base.clone();
        _ = url.path_segments_mut().map(|mut path| _ = path.extend(segments));
        query.iter().for_each(|(name, value)| _ = url.query_pairs_mut().append_pair(name, value));
        self.http.request(method, url).bearer_auth(self.token.expose_secret())
    }

    /// The answer, if its status is a success.
    pub async fn send(&self, request: RequestBuilder) -> Result<Response, Stop> {
        let response = request.send().await.map_err(|error| self.unreachable(error))?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let exit = if matches!(status.as_u16(), 400 | 404 | 413) {
            Exit::BadArguments
        } else {
            Exit::Failed
        };
        Err(Stop::With(
            exit,
            match response.json::<Problem>().await {
                Ok(problem) => Error { help: problem.help, ..Error::permanent(problem.detail) },
                Err(_) => Error::permanent(format!(
                    "{} answered {status}, and is no preheat daemon",
                    self.address
                )),
            },
        ))
    }

    pub async fn json<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T, Stop> {
        Ok(self.send(request).await?.json().await.map_err(|error| self.unreachable(error))?)
    }

    pub async fn get<T: DeserializeOwned>(&self, segments: &[&str]) -> Result<T, Stop> {
        self.json(self.request(Method::GET, segments, &[]).timeout(Duration::from_secs(60))).await
    }

    /// The daemon's jobs that match any of `patterns`, or all of them if there is none.
    pub async fn jobs(&self, patterns: &[String], orphans: bool) -> Result<Vec<JobView>, Stop> {
        let mut jobs: Vec<JobView> = self.get(&["jobs"]).await?;
        jobs.retain(|job| orphans || job.state != JobState::Orphaned);
        matching(jobs, |job| &job.name, patterns)
    }

    fn unreachable(&self, error: reqwest::Error) -> Error {
        Error::passing(format!("cannot reach the daemon at {}: {}", self.address, cause(error)))
            .help("start it with `preheat run`; `warm` and `purge --direct` need none")
    }
}
