//! Opening a connection to one server, and logging in.

use std::io;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use redis::{ConnectionAddr, IntoConnectionInfo, Pipeline, Value};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use secrecy::ExposeSecret;
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsConnector;

use super::connection::{Connection, Stream};
use super::fault::Fault;
use crate::config::{HostPort, Server};

/// Reading the system's authorities takes milliseconds.
static SYSTEM_TRUST: LazyLock<Vec<CertificateDer>> =
    LazyLock::new(|| rustls_native_certs::load_native_certs().certs);

#[derive(Clone)]
pub(super) struct Dialer {
    pub address: ConnectionAddr,
    pub database: i64,
    tls: Option<TlsConnector>,
    /// `AUTH` and `SELECT`, where they are needed.
    login: Pipeline,
}

impl Dialer {
    /// For `server`, or one with its settings `at` another address.
    pub fn new(server: &Server, at: Option<&HostPort>) -> Result<Self, Fault> {
        let unusable = |cause: &dyn std::fmt::Display| Fault::unusable(&server.address, cause);
        let info = server.address.expose().clone().into_connection_info();
        let info = info.map_err(|error| unusable(&error))?;
        let (mut address, settings) = (info.addr().clone(), info.redis_settings());
        if let (
            Some(at),
            ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. },
        ) = (at, &mut address)
        {
            (*host, *port) = at.clone();
        }
        let has_tls = matches!(address, ConnectionAddr::TcpTls { .. });
        let tls = has_tls.then(|| trusting(server.login.ca_file.as_deref()));
        let tls = tls.transpose().map_err(|error| unusable(&error))?;

        let (mut login, database) = (Pipeline::new(), settings.db());
        let password = server.login.password.as_ref().map(ExposeSecret::expose_secret);
        let password = password.or(settings.password());
        let username = server.login.username.as_deref().or(settings.username());
        if username.or(password).is_some() {
            // A user with `nopass` takes any password.
            login.cmd("AUTH").arg(username).arg(password.unwrap_or_default());
        }
        if database != 0 {
            login.cmd("SELECT").arg(database);
        }
        Ok(Self { address, database, tls, login })
    }

    pub async fn connect(&self) -> Result<Connection, Fault> {
        let unreachable = |error| Fault::unreachable(&self.address, error);
        let mut connection = Connection::over(self.dial().await.map_err(unreachable)?);
        let replies = connection.exchange(&self.login).await.map_err(unreachable)?;
        match replies.into_values().into_iter().find(|reply| *reply != Value::Okay) {
            None => Ok(connection),
            Some(Value::ServerError(error)) => Err(Fault::of_login(&self.address, &error)),
            Some(_) => Err(Fault::garbled()),
        }
    }

    async fn dial(&self) -> io::Result<Box<dyn Stream>> {
        let (host, port) = match &self.address {
            ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } => {
                (host, *port)
            }
            ConnectionAddr::Unix(path) => return Ok(Box::new(UnixStream::connect(path).await?)),
            _ => return Err(io::ErrorKind::Unsupported.into()),
        };
        let stream = TcpStream::connect((&**host, port)).await?;
        stream.set_nodelay(true)?;
        let Some(tls) = &self.tls else { return Ok(Box::new(stream)) };
        let name = ServerName::try_from(host.clone()).map_err(io::Error::other)?;
        Ok(Box::new(tls.connect(name, stream).await?))
    }
}

fn trusting(ca_file: Option<&Path>) -> Result<TlsConnector, Box<dyn std::error::Error>> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match ca_file {
        Some(path) => CertificateDer::pem_file_iter(path)?.collect::<Result<_, _>>()?,
        None => SYSTEM_TRUST.clone(),
    });
    if roots.is_empty() {
        let holder = ca_file.map_or("the system".into(), |path| path.display().to_string());
        return Err(format!("{holder} has no certificate to trust").into());
    }
    let config = ClientConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()?;
    Ok(Arc::new(config.with_root_certificates(roots).with_no_client_auth()).into())
}
