//! The `[admin]` table: where the daemon listens, and who may talk to it.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};

use secrecy::{ExposeSecret, SecretString};

use super::file::File;
use super::problem::Problems;
use super::section::{Section, Value, text};
use super::{Level, Problem, StateConfig, secret};
use crate::model::{Error, Result};

#[derive(Clone, Debug)]
pub struct AdminConfig {
    pub listen: SocketAddr,
    pub token: Token,
    pub reader_token: Option<SecretString>,
    /// With it, the daemon speaks HTTPS only.
    pub identity: Option<Identity>,
}

#[derive(Clone, Debug)]
pub enum Token {
    Given(SecretString),
    /// The daemon makes one when it first starts, and keeps it in this file.
    Generated(PathBuf),
}

/// PEM files: the certificate chain, and its key.
#[derive(Clone, Debug)]
pub struct Identity {
    pub cert: PathBuf,
    pub key: PathBuf,
}

impl AdminConfig {
    /// Reads only what it takes to talk to the daemon. So that works in a shell that lacks the
    /// databases' passwords, and while a job is being edited.
    pub fn load(path: &Path) -> Result<Self, Vec<Problem>> {
        let (problems, ignored) = (Problems::default(), Problems::default());
        let folder = path.parent().unwrap_or(Path::new(""));
        let file = File::read(path.to_owned())
            .map_err(|error| vec![Problem::new(Level::Error, error, None)])?;
        let admin = file.parse(&problems).map(|table| {
            let state = StateConfig::read(&mut Section::top(&file, &table, &ignored), folder);
            Self::read(&mut Section::top(&file, &table, &problems), folder, &state)
        });
        let problems = problems.into_sorted();
        admin
            .filter(|_| problems.iter().all(|problem| problem.level != Level::Error))
            .ok_or(problems)
    }

    pub(super) fn read(main: &mut Section, folder: &Path, state: &StateConfig) -> Self {
        let mut admin = Self {
            listen: (Ipv4Addr::LOCALHOST, 7171).into(),
            token: Token::Generated(state.folder(folder).join("token")),
            reader_token: None,
            identity: None,
        };
        main.child("admin", |section| admin.read_settings(section, folder));
        admin
    }

    fn read_settings(&mut self, section: &mut Section, folder: &Path) {
        self.listen = section.optional("listen", listen).unwrap_or(self.listen);
        self.reader_token =
            secret::read(section, ["reader_token", "reader_token_file"], folder, token);
        if let Some(token) = secret::read(section, ["token", "token_file"], folder, token) {
            if self
                .reader_token
                .as_ref()
                .is_some_and(|reader| reader.expose_secret() == token.expose_secret())
            {
                section.error(
                    "reader_token",
                    Error::permanent("is the same as `token`").help("give it its own"),
                );
            }
            self.token = Token::Given(token);
        }
        // A client needs only the certificate, and may not be allowed to read the key.
        let cert = section.optional("tls_cert", |value| secret::readable_path(value, folder));
        let key =
            section.optional("tls_key", |value| Ok(folder.join(secret::expand(text(value)?)?)));
        self.identity = cert.zip(key).map(|(cert, key)| Identity { cert, key });
        if section.has("tls_cert") || section.has("tls_key") {
            for key in ["tls_cert", "tls_key"].into_iter().filter(|key| !section.has(key)) {
                section.error(
                    key,
                    Error::permanent("is missing").help("HTTPS needs `tls_cert` and `tls_key`"),
                );
            }
        } else if !self.listen.ip().is_loopback() {
            let error = Error::permanent(
                "the API is reachable from other machines, and tokens cross the network in the clear",
            );
            section.report(Level::Warning, "listen", error.help("set `tls_cert` and `tls_key`"));
        }
    }
}

fn token(text: &str) -> Result<SecretString> {
    let text = text.trim();
    if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Error::permanent("must be ASCII letters, digits or signs, and not empty")
            .help("make one with `openssl rand -hex 32`"));
    }
    Ok(text.into())
}

fn listen(value: &Value) -> Result<SocketAddr> {
    let help = "write an address and a port, as in \"127.0.0.1:7171\"";
    let address = secret::expand(text(value).map_err(|error| error.help(help))?)?;
    let first = address.to_socket_addrs().ok().and_then(|mut all| all.next());
    first.ok_or_else(|| Error::permanent("is not an address to listen on").help(help))
}
