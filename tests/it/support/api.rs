//! A client of the daemon's HTTP interface.

use std::io::{BufRead, BufReader};
use std::time::Duration;

use reqwest::Method;
use reqwest::blocking::{Client, RequestBuilder, Response};
use serde_json::Value;

use super::project::Project;

#[derive(Clone)]
pub struct Api {
    client: Client,
    pub base: String,
    pub token: String,
}

impl Api {
    /// For the daemon that runs in `project`, with the token that it made.
    pub fn of(project: &Project) -> Self {
        let client =
            Client::builder().no_proxy().tls_certs_only([]).timeout(Duration::from_secs(90));
        let token = std::fs::read_to_string(project.path("state/token")).unwrap_or_default();
        Self {
            client: client.build().unwrap(),
            base: format!("http://127.0.0.1:{}", project.port),
            token: token.trim().into(),
        }
    }

    /// Without a token.
    pub fn bare(&self, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("{}{path}", self.base))
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.bare(method, path).bearer_auth(&self.token)
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        expect(200, self.request(Method::GET, path).send().unwrap())
    }

    #[track_caller]
    pub fn post(&self, path: &str, status: u16) -> Value {
        expect(status, self.request(Method::POST, path).send().unwrap())
    }

    pub fn metrics(&self) -> String {
        self.bare(Method::GET, "/metrics").send().unwrap().text().unwrap()
    }

    /// A purge that must be answered 200.
    #[track_caller]
    pub fn purge(&self, body: Value) -> Value {
        self.purge_to(200, body)
    }

    #[track_caller]
    pub fn purge_to(&self, status: u16, body: Value) -> Value {
        expect(status, self.request(Method::POST, "/v1/purge").json(&body).send().unwrap())
    }

    /// The events of a stream, as they come. `query` is such as `?after=0`.
    pub fn events(&self, query: &str) -> impl Iterator<Item = Value> + use<> {
        events(self.request(Method::GET, &format!("/v1/events{query}")))
    }
}

pub fn events(request: RequestBuilder) -> impl Iterator<Item = Value> {
    let lines = BufReader::new(request.send().unwrap().error_for_status().unwrap())
        .lines()
        .map_while(Result::ok);
    // A comment comes every 15 seconds. Six of them in a row mean that a test waits in vain.
    let mut quiet = 0;
    let lines = lines.take_while(move |line| {
        quiet =
            if line.starts_with("data") { 0 } else { quiet + usize::from(line.starts_with(':')) };
        quiet < 6
    });
    lines.filter_map(|line| Some(serde_json::from_str(line.strip_prefix("data: ")?).unwrap()))
}

#[track_caller]
pub fn expect(status: u16, response: Response) -> Value {
    let (got, kind) = (response.status(), response.headers()["content-type"].clone());
    let body: Value = response.json().unwrap();
    assert_eq!(got, status, "{body}");
    assert_eq!(kind, if status < 400 { "application/json" } else { "application/problem+json" });
    body
}
