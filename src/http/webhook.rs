//! Posting events, signed as the Standard Webhooks specification describes.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hmac::{Hmac, KeyInit, Mac};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Certificate, Client, redirect};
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
        let unusable = |cause: &dyn std::fmt::Display| Error::permanent(cause).within(&place);
        // A redirect would take the signed event to a place that nobody configured.
        let mut client = Client::builder().timeout(TIMEOUT).redirect(redirect::Policy::none());
        if let Some(path) = &config.ca_file {
            let pem = std::fs::read(path).map_err(|error| unusable(&error))?;
            client = client.tls_certs_only(
                Certificate::from_pem_bundle(&pem).map_err(|error| unusable(&error))?,
            );
        }
        let client =
            client.user_agent("preheat").build().map_err(|error| unusable(&super::cause(error)))?;
        Ok(Self { place, config: config.clone(), client })
    }

    /// Succeeds if the receiver answers with a status of 2xx.
    pub async fn send(&self, version: i64, json: &str, now: Time) -> Result<()> {
        let mut request = self
            .client
            .post(self.config.address.expose().clone())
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
