//! Following PostgreSQL, by logical replication.

mod catalog;
mod decode;
mod slot;

use std::sync::Arc;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use pgwire_replication::{
    Lsn, PgWireError, ReplicationClient, ReplicationConfig, SslMode, TlsConfig,
};
use sqlx::ConnectOptions;
use sqlx::postgres::PgSslMode;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

pub use slot::{Slot, Usage};

use super::basket::{Basket, Commit};
use super::{Position, Start, Survey, patiently};
use crate::model::{Error, Job, Result};
use crate::source::postgres::{Session, options};
use crate::source::server::Session as _;
use catalog::Layout;

pub(super) struct Wal {
    slot: Slot,
    publication: String,
    layout: Layout,
    confirmed: watch::Sender<u64>,
}

impl Wal {
    pub fn new(slot: Slot, publication: &str) -> Self {
        let (layout, confirmed) = Default::default();
        Self { slot, publication: publication.to_owned(), layout, confirmed }
    }

    pub async fn survey(&mut self, jobs: &[Arc<Job>]) -> Result<Survey> {
        let (survey, layout) = catalog::survey(&mut self.slot, &self.publication, jobs).await?;
        self.layout = layout;
        Ok(survey)
    }

    pub async fn probe(&mut self) -> Result<()> {
        let mut client = ReplicationClient::connect_gated(self.config()?).await.map_err(explain)?;
        match client.identify_system().await {
            Err(error) if error.to_string().contains("42501") => {
                Err(Error::permanent(format!("the user {} may not replicate", self.layout.user))
                    .help(format!("run `alter role {} replication;`", self.layout.user)))
            }
            outcome => outcome.map(drop).map_err(explain),
        }
    }

    pub async fn start(
        &mut self,
        stored: &Position,
        id: &str,
        basket: Arc<Basket>,
    ) -> Result<Start> {
        patiently(self.probe()).await?;
        let (reader, usage) = (format!("preheat {id:.8}"), self.slot.usage().await?);
        if let Some(other) =
            usage.as_ref().and_then(|usage| usage.reader.as_ref()).filter(|it| **it != reader)
        {
            return Err(Error::passing(format!(
                "the slot {} is being read by `{other}`",
                self.slot.name()
            ))
            .help(
                "two installations that follow one database need different names for the source",
            ));
        }
        let origin = self.layout.publication.to_string();
        let end: u64 = patiently(
            self.slot.ask("select pg_wal_lsn_diff(pg_current_wal_lsn(), '0/0')::text".into()),
        )
        .await?;
        let kept = usage.and_then(|usage| usage.confirmed).map(|confirmed| confirmed..=end);
        let offset = match kept {
            Some(kept) if stored.origin == origin && kept.contains(&stored.offset) => {
                patiently(self.slot.free()).await.map(|()| stored.offset)?
            }
            _ => {
                self.slot.remove().await?;
                self.slot.create(&reader).await?
            }
        };
        let config = self.config()?.with_application_name(reader);
        let config = config.with_start_lsn(Lsn(offset)).with_ack_lsn(Lsn(0));
        let mut client = ReplicationClient::connect(config).await.map_err(explain)?;
        patiently(async { client.wait_started().await.map_err(explain) }).await?;
        let position = Position { origin, offset, ..Position::default() };
        let reading = decode::read(
            client,
            self.layout.clone(),
            position.clone(),
            basket,
            self.confirmed.subscribe(),
        );
        Ok(Start { position, after: None, reader: AbortOnDropHandle::new(tokio::spawn(reading)) })
    }

    pub async fn shows(&mut self, commits: &[Commit]) -> Result<bool> {
        let sql = "select json_build_array(txid_snapshot_xmax(s), array(select txid_snapshot_xip(s)))::text
                   from txid_current_snapshot() s";
        let (next, open): (u64, Vec<u64>) = self.slot.ask(sql.into()).await?;
        // The log has only the lower half of an id, which wraps around.
        let is_open = |xid: u32| {
            xid.wrapping_sub(next as u32) as i32 >= 0 || open.iter().any(|it| *it as u32 == xid)
        };
        Ok(!commits.iter().any(|commit| matches!(commit, Commit::Xid(xid) if is_open(*xid))))
    }

    pub fn confirm(&self, position: &Position) {
        self.confirmed.send_replace(position.offset);
    }

    pub async fn close(self) {
        self.slot.close().await;
    }

    /// The source's own settings, for another client library.
    fn config(&self) -> Result<ReplicationConfig> {
        let options = options(&self.slot.server).map_err(Session::explain)?;
        let (host, user) = (options.get_host().trim_matches(['[', ']']), options.get_username());
        // The password and the files show only in a URL, which not every host and user fit into.
        let url = options.clone().host("host").username("user").to_url_lossy();
        let file = |name| {
            let (_, input) = url.query_pairs().find(|(key, _)| key == name)?;
            input.strip_prefix("file: ").map(Into::into)
        };
        let socket = options.get_socket().map(|folder| folder.display().to_string());
        let mode = match options.get_ssl_mode() {
            _ if socket.is_some() || host.starts_with('/') => SslMode::Disable,
            PgSslMode::Disable | PgSslMode::Allow => SslMode::Disable,
            PgSslMode::Prefer => SslMode::Prefer,
            PgSslMode::Require => SslMode::Require,
            PgSslMode::VerifyCa => SslMode::VerifyCa,
            PgSslMode::VerifyFull => SslMode::VerifyFull,
        };
        let mut tls = TlsConfig::disabled().with_sni_hostname(host);
        (tls.mode, tls.ca_pem_path) = (mode, file("sslrootcert"));
        (tls.client_cert_pem_path, tls.client_key_pem_path) = (file("sslcert"), file("sslkey"));
        let password = percent_decode_str(url.password().unwrap_or_default()).decode_utf8_lossy();
        let config = ReplicationConfig::new(
            socket.as_deref().unwrap_or(host),
            user,
            password,
            options.get_database().unwrap_or(user),
            self.slot.name(),
            format!("\"{}\"", self.publication),
        );
        // Values are to be written as in a query.
        let settings = format!(
            "{} -c datestyle=ISO -c bytea_output=hex",
            options.get_options().unwrap_or_default()
        );
        Ok(config
            .with_port(options.get_port())
            .with_tls(tls)
            .with_options(settings)
            .with_application_name("preheat")
            .with_buffer_size(512)
            .with_status_interval(Duration::from_secs(1)))
    }
}

fn explain(error: PgWireError) -> Error {
    Error::passing(error).within("replication")
}
