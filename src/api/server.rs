//! Accepting connections, with or without TLS, within limits that a slow client cannot stretch.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::Live;
use crate::config::{AdminConfig, Identity};
use crate::model::{Error, Result};

/// Open at once. It leaves room under the usual limit of 1,024 files.
const CONNECTIONS: usize = 768;
/// For a TLS handshake, for a request's headers, and for its body. It also ends idle connections.
pub(super) const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);
const LARGEST_HEAD: usize = 64 * 1024;
/// How long answers under way get when the daemon stops.
const GRACE: Duration = Duration::from_secs(2);

pub struct Server {
    listener: TcpListener,
    tls: Mutex<Tls>,
    pub address: SocketAddr,
}

/// The certificate in force, if there is one.
#[derive(Clone)]
pub struct Tls(Option<TlsAcceptor>);

impl Tls {
    pub fn load(admin: &AdminConfig) -> Result<Self> {
        admin.identity.as_ref().map(acceptor).transpose().map(Self)
    }
}

impl Server {
    pub async fn bind(admin: &AdminConfig) -> Result<Self> {
        let cannot_listen = |error| {
            Error::permanent(format!("cannot listen on {}: {error}", admin.listen))
                .help("stop the daemon that is running, or set another `listen` under [admin]")
        };
        let tls = Mutex::new(Tls::load(admin)?);
        let listener = TcpListener::bind(admin.listen).await.map_err(cannot_listen)?;
        Ok(Self { address: listener.local_addr().map_err(cannot_listen)?, listener, tls })
    }

    /// For new connections.
    pub fn renew(&self, tls: Tls) {
        *self.tls.lock() = tls;
    }

    /// Answers requests until `closing`.
    pub async fn serve(self: Arc<Self>, api: Live, closing: CancellationToken) {
        self.accept(super::router(api), closing).await;
    }

    /// Answers that the daemon is alive and not ready, until it is dropped.
    pub async fn serve_unready(&self) {
        self.accept(super::unready_router(), CancellationToken::new()).await;
    }

    async fn accept(&self, router: Router, closing: CancellationToken) {
        let mut connections = JoinSet::new();
        loop {
            let (stream, peer) = tokio::select! {
                () = closing.cancelled() => break,
                Some(_) = connections.join_next() => continue,
                accepted = self.listener.accept(), if connections.len() < CONNECTIONS => match accepted {
                    Ok(accepted) => accepted,
                    Err(error) => {
                        tracing::warn!("cannot accept a connection: {error}");
                        tokio::time::sleep(Duration::from_millis(100)).await;
                        continue;
                    }
                },
            };
            _ = stream.set_nodelay(true);
            // The kernel then ends a connection whose client reads nothing.
            #[cfg(target_os = "linux")]
            let _ = socket2::SockRef::from(&stream).set_tcp_user_timeout(Some(3 * CLIENT_TIMEOUT));
            let (router, Tls(tls), closing) =
                (router.clone().layer(Extension(peer)), self.tls.lock().clone(), closing.clone());
            connections.spawn(async move {
                match tls {
                    None => converse(stream, router, closing).await,
                    Some(tls) => {
                        if let Ok(Ok(stream)) = timeout(CLIENT_TIMEOUT, tls.accept(stream)).await {
                            converse(stream, router, closing).await;
                        }
                    }
                }
            });
        }
        _ = timeout(GRACE, connections.join_all()).await;
    }
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Unpin + 'static,
    router: Router,
    closing: CancellationToken,
) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(CLIENT_TIMEOUT).max_buf_size(LARGEST_HEAD);
    let mut connection = std::pin::pin!(
        http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router))
    );
    if closing.run_until_cancelled(connection.as_mut()).await.is_none() {
        connection.as_mut().graceful_shutdown();
        _ = connection.await;
    }
}

fn acceptor(Identity { cert, key }: &Identity) -> Result<TlsAcceptor> {
    let unusable = |what: &str, error: &dyn std::fmt::Display| {
        Error::permanent(format!("cannot use {what}: {error}"))
            .help("give a PEM certificate chain and its PEM key")
    };
    let chain = CertificateDer::pem_file_iter(cert)
        .and_then(Iterator::collect)
        .map_err(|error| unusable("`tls_cert`", &error))?;
    let key = PrivateKeyDer::from_pem_file(key).map_err(|error| unusable("`tls_key`", &error))?;
    let config = rustls::ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .and_then(|config| config.with_no_client_auth().with_single_cert(chain, key));
    Ok(Arc::new(config.map_err(|error| unusable("`tls_cert` with `tls_key`", &error))?).into())
}
