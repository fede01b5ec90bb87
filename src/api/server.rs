//! Accepting connections, with or without TLS, within limits that a slow client cannot stretch.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::Live;
use crate::config::{AdminConfig, Identity};
use crate::model::{Error, Result};

/// Open at once, if the limit on files allows. A stampede comes with one for each reader.
const CONNECTIONS: u64 = 16_384;
/// Files that are left for the databases and the caches.
const OTHER_FILES: u64 = 256;
const BACKLOG: u32 = 4096;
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
        let listen = || {
            let socket =
                if admin.listen.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(admin.listen)?;
            socket.listen(BACKLOG)
        };
        let listener = listen().map_err(cannot_listen)?;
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
        let files = rlimit::increase_nofile_limit(2 * CONNECTIONS).unwrap_or(1024);
        let (mut connections, most) =
            (JoinSet::new(), files.saturating_sub(OTHER_FILES).clamp(16, CONNECTIONS));
        loop {
            let (stream, peer) = tokio::select! {
                () = closing.cancelled() => break,
                Some(_) = connections.join_next() => continue,
                accepted = self.listener.accept(), if connections.len() < most as usize => match accepted {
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
                (router.clone(), self.tls.lock().clone(), closing.clone());
            connections.spawn(async move {
                match tls {
                    None => converse(stream, peer, router, closing).await,
                    Some(tls) => {
                        if let Ok(Ok(stream)) = timeout(CLIENT_TIMEOUT, tls.accept(stream)).await {
                            converse(stream, peer, router, closing).await;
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
    peer: SocketAddr,
    router: Router,
    closing: CancellationToken,
) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(CLIENT_TIMEOUT).max_buf_size(LARGEST_HEAD);
    let routes = TowerToHyperService::new(router);
    let service = service_fn(move |mut request: hyper::Request<Incoming>| {
        request.extensions_mut().insert(peer);
        routes.call(request)
    });
    let mut connection = std::pin::pin!(http.serve_connection(TokioIo::new(stream), service));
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
