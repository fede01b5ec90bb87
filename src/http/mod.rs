//! The HTTP requests that preheat makes.

mod body;
mod crawl;
mod download;
mod hosts;
mod link;
mod page;
mod pinned;
mod shelf;
mod web;
mod webhook;

use std::path::Path;

use reqwest::{Certificate, Client, redirect, retry};

pub use body::explain;
pub use download::Downloader;
pub use page::Visit;
pub use pinned::pinned_to;
pub use shelf::Shelf;
pub use web::{Web, is_overload, refusal};
pub use webhook::Webhook;

use crate::model::{Error, Result};

/// It has no time limit, and repeats nothing. Nor does it follow a redirect, which may lead to a place that nobody configured.
fn client(ca_file: Option<&Path>) -> Result<Client> {
    let client = Client::builder().redirect(redirect::Policy::none()).retry(retry::never());
    let mut client = client.user_agent("preheat");
    if let Some(path) = ca_file {
        let pem = std::fs::read(path).map_err(Error::permanent)?;
        client =
            client.tls_certs_only(Certificate::from_pem_bundle(&pem).map_err(Error::permanent)?);
    }
    client.build().map_err(|error| Error::permanent(cause(error)))
}

/// Why a request failed, without its URL, which may hold a secret.
pub fn cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    let chain =
        std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    chain.last().map_or_else(String::new, ToString::to_string)
}
