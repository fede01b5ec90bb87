//! One `[webhooks.NAME]` table.

use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use secrecy::SecretSlice;

use super::endpoint::{read_url, scheme};
use super::section::Section;
use super::{Address, Level, secret};
use crate::model::{Error, Result};

#[derive(Clone, Debug)]
pub struct WebhookConfig {
    /// Its path may be a secret too.
    pub address: Address,
    /// The key that deliveries are signed with.
    pub secret: Option<SecretSlice<u8>>,
    pub ca_file: Option<PathBuf>,
}

impl WebhookConfig {
    pub(super) fn read(section: &mut Section, folder: &Path) -> Option<Self> {
        let address = read_url(section, "\"https://app.example/invalidate\"", folder, |text| {
            if !matches!(scheme(text).as_str(), "http" | "https") {
                return Err(Error::permanent("is not a web address")
                    .help("start it with https:// or http://"));
            }
            Address::parse(text, folder)
        });
        let secret = secret::read(section, ["secret", "secret_file"], folder, signing_key);
        if !section.has("secret") && !section.has("secret_file") {
            let error = Error::permanent("without a `secret`, its deliveries are not signed");
            section.report(
                Level::Warning,
                "secret",
                error.help("make one with `openssl rand -hex 32`"),
            );
        }
        let ca_file = section.optional("ca_file", |value| secret::readable_path(value, folder));
        Some(Self { address: address?, secret, ca_file })
    }
}

/// The bytes of a secret. The Standard Webhooks libraries write theirs as `whsec_` and base64.
fn signing_key(text: &str) -> Result<SecretSlice<u8>> {
    let key = match text.strip_prefix("whsec_") {
        Some(encoded) => BASE64_STANDARD.decode(encoded).unwrap_or_default(),
        None => text.into(),
    };
    if key.is_empty() {
        return Err(Error::permanent("is empty, or is not base64 after `whsec_`")
            .help("make one with `openssl rand -hex 32`"));
    }
    Ok(key.into())
}
