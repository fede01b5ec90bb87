//! One request to a web host: within its limits, repeated where that can help, and bounded.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use bytesize::ByteSize;
use humantime::format_duration;
use parking_lot::Mutex;
use reqwest::header::{HeaderMap, RETRY_AFTER};
use reqwest::{Client, Method, Request, Response, StatusCode};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep, timeout_at};
use url::Url;

use super::crawl::Crawler;
use super::hosts::Hosts;
use crate::model::{Access, Error, HostLimits, Result, Retry, host_of};

/// How often a request is sent in all, if its host says when to come back, and if it just fails.
const TOLD_ATTEMPTS: usize = 5;
const ATTEMPTS: usize = 2;
const BACKOFF: Duration = Duration::from_millis(100);
/// For a 429 that names no time.
const USUAL_REST: Duration = Duration::from_secs(1);

/// All of a process's connections to web hosts.
#[derive(Default)]
pub struct Web {
    hosts: Hosts,
    /// By the certificates that they trust.
    clients: Mutex<HashMap<Option<PathBuf>, Client>>,
    crawler: OnceLock<Result<Crawler>>,
}

pub(super) struct Ask<'a> {
    pub method: Method,
    pub url: &'a Url,
    pub headers: &'a HeaderMap,
    pub body: Option<&'a str>,
}

/// A response whose body is yet to be read.
pub(super) struct Answer {
    pub response: Response,
    pub deadline: Instant,
    timeout: Duration,
    max_body: u64,
    received: u64,
    _permit: OwnedSemaphorePermit,
}

impl Web {
    /// Call for each configuration. Certificates are read anew after it.
    pub fn configure(&self, limits: &BTreeMap<String, HostLimits>) {
        self.hosts.set_limits(limits);
        self.clients.lock().clear();
    }

    /// How many requests under `access` can be under way at once.
    pub fn concurrency(&self, access: &Access) -> usize {
        access.hosts().map(|host| self.hosts.gate(host).limits.concurrency()).sum()
    }

    /// It follows no redirect.
    pub(super) async fn send(&self, access: &Access, ask: Ask<'_>) -> Result<Answer> {
        let (client, gate) = (self.client(access)?, self.hosts.gate(host_of(ask.url)));
        let (timeout, max_body, mut attempts) = (access.timeout, access.max_body, 0);
        loop {
            attempts += 1;
            let _permit = gate.enter().await?;
            let deadline = Instant::now() + timeout;
            let sending = timeout_at(deadline, client.execute(ask.request(access)));
            let response = match sending.await.map_err(|_| too_slow(timeout))? {
                Ok(response) => response,
                Err(_) if attempts < ATTEMPTS => {
                    sleep(BACKOFF).await;
                    continue;
                }
                Err(error) => return Err(unanswered(error)),
            };
            match rest_asked_by(&response).inspect(|rest| gate.rest(*rest)) {
                Some(_) if attempts < TOLD_ATTEMPTS => {}
                None if attempts < ATTEMPTS && is_overload(response.status()) => {
                    sleep(BACKOFF).await
                }
                _ => {
                    return Ok(Answer {
                        response,
                        deadline,
                        timeout,
                        max_body,
                        received: 0,
                        _permit,
                    });
                }
            }
        }
    }

    pub(super) fn crawler(&self) -> Result<&Crawler> {
        self.crawler.get_or_init(Crawler::start).as_ref().map_err(Error::clone)
    }

    fn client(&self, access: &Access) -> Result<Client> {
        let mut clients = self.clients.lock();
        if let Some(client) = clients.get(&access.ca_file) {
            return Ok(client.clone());
        }
        let client = super::client(access.ca_file.as_deref())?;
        Ok(clients.entry(access.ca_file.clone()).or_insert(client).clone())
    }
}

impl Ask<'_> {
    fn request(&self, access: &Access) -> Request {
        let mut request = Request::new(self.method.clone(), self.url.clone());
        if access.trusts(self.url) {
            request.headers_mut().clone_from(&access.headers);
            let lacks = |name: &str| self.url.query_pairs().all(|(there, _)| there != name);
            for (name, value) in access.parameters.iter().filter(|(name, _)| lacks(name)) {
                request.url_mut().query_pairs_mut().append_pair(name, value);
            }
        }
        request.headers_mut().extend(self.headers.clone());
        *request.body_mut() = self.body.map(|body| body.to_owned().into());
        request
    }
}

impl Answer {
    /// The next piece of the body. `None` means that the server has confirmed the end.
    pub async fn chunk(&mut self) -> Result<Option<Bytes>> {
        if self.received + self.response.content_length().unwrap_or(0) > self.max_body {
            return Err(too_large(self.max_body));
        }
        let chunk = timeout_at(self.deadline, self.response.chunk()).await;
        let chunk = chunk.map_err(|_| too_slow(self.timeout))?.map_err(|error| {
            Error::passing(format!("its answer broke off: {}", super::cause(error)))
        })?;
        self.received += chunk.as_ref().map_or(0, |chunk| chunk.len() as u64);
        Ok(chunk)
    }
}

/// Whether `status` says more of a host than of one page.
pub fn is_overload(status: StatusCode) -> bool {
    matches!(status.as_u16(), 429 | 502..=504)
}

/// For an answer that is not the one hoped for.
pub fn refusal(status: StatusCode) -> Error {
    let is_passing = status.is_server_error() || matches!(status.as_u16(), 408 | 425 | 429);
    let retry = if is_passing { Retry::Passing } else { Retry::Permanent };
    let error = Error::new(retry, format!("it answered {status}"));
    match status.as_u16() {
        401 | 403 => {
            error.help("check the `headers`, which go only to the host that they are set for")
        }
        429 => error.help("lower `max_requests_per_second`"),
        _ => error,
    }
}

pub(super) fn too_large(limit: u64) -> Error {
    Error::permanent(format!("its answer is larger than {}", ByteSize(limit)))
        .help("raise `max_body`")
}

fn too_slow(timeout: Duration) -> Error {
    Error::passing(format!("no answer within {}", format_duration(timeout)))
        .help("raise `request_timeout`")
}

fn unanswered(error: reqwest::Error) -> Error {
    match super::cause(error) {
        cause if cause.contains("certificate") => Error::permanent(cause).help("check `ca_file`"),
        cause => Error::passing(cause),
    }
}

fn rest_asked_by(response: &Response) -> Option<Duration> {
    let header = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok());
    let asked = header.map(str::trim).and_then(|text| {
        let until = || httpdate::parse_http_date(text).ok();
        let by_date = || Some(until()?.duration_since(SystemTime::now()).unwrap_or_default());
        text.parse().ok().map(Duration::from_secs).or_else(by_date)
    });
    match response.status() {
        StatusCode::TOO_MANY_REQUESTS => asked.or(Some(USUAL_REST)),
        StatusCode::SERVICE_UNAVAILABLE => asked,
        _ => None,
    }
}
