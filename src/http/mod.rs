//! The HTTP requests that preheat makes.

mod pinned;
mod webhook;

pub use pinned::pinned_to;
pub use webhook::Webhook;

/// Why a request failed, without its URL, which may hold a secret.
pub fn cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    let chain =
        std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    chain.last().map_or_else(String::new, ToString::to_string)
}
