//! Posting events, signed as the Standard Webhooks specification describes.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use reqwest::Client;
use reqwest::header::CONTENT_TYPE;
use secrecy::ExposeSecret;
use sha2::Sha256;

use crate::config::WebhookConfig;
use crate::model::{Error, Result, Time};

const TIMEOUT: Duration = Duration::from_secs(10);

pub struct Webhook {
    /// For messages.
    place: String,
    config: WebhookConfig,
    client: Client,
}

impl Webhook {
    pub fn new(name: &str, config: &WebhookConfig) -> Result<Self> {
        let place = format!("webhook `{name}` at {}", config.address);
        let client =
            super::client(config.ca_file.as_deref()).map_err(|error| error.within(&place))?;
        Ok(Self { place, config: config.clone(), client })
    }

    /// Succeeds if the receiver answers with a status of 2xx.
    pub async fn send(&self, version: i64, json: &str, now: Time) -> Result<()> {
        let mut request = self
            .client
            .post(self.config.address.expose().clone())
            .timeout(TIMEOUT)
            .header(CONTENT_TYPE, "application/json");
        request =
            request.header("webhook-id", version).header("webhook-timestamp", now.timestamp());
        if let Some(secret) = &self.config.secret {
            let mut mac =
                Hmac::<Sha256>::new_from_slice(secret.expose_secret()).map_err(Error::permanent)?;
            mac.update(format!("{version}.{}.{json}", now.timestamp()).as_bytes());
            let signature = BASE64_STANDARD.encode(mac.finalize().into_bytes());
            request = request.header("webhook-signature", format!("v1,{signature}"));
        }
        match request.body(json.to_owned()).send().await {
            Ok(response) if response.status().is_success() => Ok(()),
            Ok(response) => Err(Error::passing(format!("it answered {}", response.status()))),
            Err(error) => Err(Error::passing(super::cause(error))),
        }
        .map_err(|error| error.within(&self.place))
    }
}
