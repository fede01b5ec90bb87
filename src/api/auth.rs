//! Tokens. Everything under `/v1` needs one, and only the admin's may change anything.

use std::io::Write;
use std::net::SocketAddr;
use std::path::Path;

use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::http::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use secrecy::{ExposeSecret, SecretString};
use serde::Serialize;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use utoipa::ToSchema;

use super::{Problem, Shared};
use crate::config::{AdminConfig, Token};
use crate::model::{Actor, Error, Result, Role};

/// Each token's digest, so that comparing takes the same time whatever is shown, of any length.
#[derive(PartialEq, Eq)]
pub struct Tokens(Vec<([u8; 32], Role)>);

impl Tokens {
    /// Makes the admin's token, if none is given and none was made before.
    pub fn load(admin: &AdminConfig) -> Result<Self> {
        if let Token::Generated(path) = &admin.token
            && !path.exists()
        {
            let cannot = |error| {
                Error::permanent(format!("cannot write a token to {}: {error}", path.display()))
            };
            generate(path).map_err(|error| cannot(error).help("set `token` under [admin]"))?;
        }
        let reader = admin.reader_token.clone().map(|token| (token, Role::Reader));
        let tokens = [(read_token(admin)?, Role::Admin)].into_iter().chain(reader);
        Ok(Self(
            tokens
                .map(|(token, role)| (Sha256::digest(token.expose_secret()).into(), role))
                .collect(),
        ))
    }

    fn role(&self, shown: &str) -> Option<Role> {
        let shown = Sha256::digest(shown);
        self.0.iter().fold(None, |found, (digest, role)| {
            bool::from(digest.ct_eq(&shown[..])).then_some(*role).or(found)
        })
    }
}

/// The admin's token.
pub fn read_token(admin: &AdminConfig) -> Result<SecretString> {
    let path = match &admin.token {
        Token::Given(token) => return Ok(token.clone()),
        Token::Generated(path) => path,
    };
    let unusable = |why: &dyn std::fmt::Display| {
        Error::permanent(format!("cannot read the token in {}: {why}", path.display()))
            .help("the daemon makes it, for its own user alone; start that with `preheat run`")
    };
    match std::fs::read_to_string(path).map_err(|error| unusable(&error))?.trim() {
        "" => Err(unusable(&"the file is empty")),
        token => Ok(token.into()),
    }
}

fn generate(path: &Path) -> std::io::Result<()> {
    use std::os::unix::fs::DirBuilderExt;
    let mut random = [0; 32];
    getrandom::fill(&mut random).map_err(std::io::Error::other)?;
    let folder = path.with_file_name(".");
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(path.with_file_name(""))?;
    // It has mode 0600, and appears whole or not at all.
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    writeln!(file, "{}", hex::encode(random))?;
    file.as_file().sync_all()?;
    file.persist_noclobber(path).map(drop).map_err(|error| error.error)
}

/// Refuses a request under `/v1` without a token, and gives the others their [`Actor`].
pub(super) async fn admit(
    State(api): Shared,
    Extension(peer): Extension<SocketAddr>,
    mut request: Request,
    next: Next,
) -> Response {
    if !request.uri().path().starts_with("/v1") {
        return next.run(request).await;
    }
    let header = request
        .headers()
        .get(AUTHORIZATION)
        .and_then(|header| header.to_str().ok()?.split_once(' '));
    let shown = header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let Some(role) = shown.and_then(|(_, token)| api.tokens.role(token.trim())) else {
        let problem = Problem::new(
            StatusCode::UNAUTHORIZED,
            "send a valid token as `Authorization: Bearer TOKEN`",
        );
        return ([(WWW_AUTHENTICATE, "Bearer")], problem).into_response();
    };
    let only_reads = request.method().is_safe() || request.uri().path().ends_with("/bloom/check");
    if role != Role::Admin && !only_reads {
        return Problem::new(StatusCode::FORBIDDEN, "the reader token changes nothing")
            .into_response();
    }
    request.extensions_mut().insert(Actor {
        at: chrono::Utc::now(),
        role,
        address: Some(peer.to_string()),
    });
    next.run(request).await
}

#[derive(Serialize, ToSchema)]
pub(super) struct Bearer {
    role: Role,
}

/// What the token may do.
#[utoipa::path(get, path = "/v1/token", operation_id = "token", responses((status = OK, body = Bearer)))]
pub(super) async fn whose(Extension(actor): Extension<Actor>) -> Json<Bearer> {
    Json(Bearer { role: actor.role })
}
