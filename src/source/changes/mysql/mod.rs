//! Following MySQL and MariaDB, by the binary log of rows.

mod catalog;
mod column;
mod decode;

use std::sync::Arc;

use futures_util::StreamExt;
use mysql_async::{BinlogStream, BinlogStreamRequest, ClientIdentity, Conn, OptsBuilder, SslOpts};
use percent_encoding::percent_decode_str;
use sqlx::ConnectOptions;
use sqlx::mysql::MySqlSslMode;
use tokio_util::task::AbortOnDropHandle;
use xxhash_rust::xxh3::xxh3_64;

use super::basket::{Basket, Commit};
use super::{Position, Start, Survey, patiently};
use crate::config::Server;
use crate::model::{Dialect, Error, Job, Result};
use crate::source::mysql::{Session, number, options};
use crate::source::narrow::text_literal;
use crate::source::server::{self, Session as _};
use catalog::{Flavour, Layout};

/// The server's word for a position that it does not have.
const NO_SUCH_POSITION: u16 = 1236;
const DENIED: [u16; 2] = [1045, 1227];

pub(super) struct Binlog {
    server: Server,
    source: String,
    session: Session,
    layout: Layout,
}

impl Binlog {
    pub async fn connect(server: &Server, source: &str) -> Result<Self> {
        let session = server::connect(server).await?;
        Ok(Self {
            server: server.clone(),
            source: source.to_owned(),
            session,
            layout: Layout::default(),
        })
    }

    pub async fn survey(&mut self, jobs: &[Arc<Job>]) -> Result<Survey> {
        let (survey, layout) = catalog::survey(&mut self.session, jobs).await?;
        self.layout = layout;
        Ok(survey)
    }

    pub async fn probe(&mut self) -> Result<()> {
        let Some(end) = self.end().await? else { return Ok(()) };
        if let Some((stream, _)) = self.open(&end, fastrand::u64(..)).await? {
            _ = stream.close().await;
        }
        Ok(())
    }

    pub async fn start(
        &mut self,
        stored: &Position,
        id: &str,
        basket: Arc<Basket>,
    ) -> Result<Start> {
        // Of two readers with one number, the server keeps the later.
        let number = xxh3_64(format!("{id}{}", self.source).as_bytes());
        let end =
            self.end().await?.ok_or_else(|| Error::permanent("the server keeps no binary log"))?;
        let after = Some(match self.layout.flavour {
            Flavour::MariaDb => Commit::EndsAt(end.clone()),
            Flavour::MySql => Commit::Gtids(self.committing().await?),
        });
        for position in [stored, &end].into_iter().filter(|position| position.origin == end.origin)
        {
            if let Some((stream, begun)) = self.open(position, number).await? {
                // A stored one must come back as it is.
                let position = &Position {
                    begun: if position == stored { stored.begun } else { begun },
                    ..position.clone()
                };
                let reading = decode::read(stream, self.layout.clone(), position.clone(), basket);
                return Ok(Start {
                    position: position.clone(),
                    after,
                    reader: AbortOnDropHandle::new(tokio::spawn(reading)),
                });
            }
        }
        Err(Error::passing("the server does not send its binary log"))
    }

    pub async fn shows(&mut self, commits: &[Commit]) -> Result<bool> {
        if let Some(Commit::EndsAt(end)) = commits.last() {
            let shown = self.ask("show status like 'binlog\\_snapshot\\_%'").await?;
            let [[_, file], [_, offset]] =
                &Vec::from_iter(shown.iter().filter_map(|row| row.first_chunk()))[..]
            else {
                return Err(Error::permanent("the server does not say how much of its log shows"));
            };
            let shown = Position {
                file: file.clone(),
                offset: offset.parse().unwrap_or(0),
                ..Position::default()
            };
            return Ok(shown.order() >= end.order());
        }
        let gtids = commits.iter().filter_map(|commit| match commit {
            Commit::Gtids(gtids) if !gtids.is_empty() => Some(&**gtids),
            _ => None,
        });
        let gtids = text_literal(Dialect::Mysql, &Vec::from_iter(gtids).join(","));
        Ok(self.ask(&format!("select gtid_subset({gtids}, @@global.gtid_executed)")).await?
            == [["1"]])
    }

    pub async fn reaches(&mut self, position: &Position) -> Result<bool> {
        Ok(self.end().await?.is_some_and(|end| end.order() >= position.order()))
    }

    pub async fn close(self) {
        _ = patiently(async { self.session.close().await.map_err(Session::explain) }).await;
    }

    /// Where the log ends now, if there is one.
    async fn end(&mut self) -> Result<Option<Position>> {
        let rows = match self.session.ask(self.layout.status_statement.into()).await {
            Err(sqlx::Error::Database(error)) if DENIED.contains(&number(&*error)) => {
                return Err(self.denied());
            }
            rows => rows.map_err(Session::explain)?,
        };
        let Some([file, offset, only, ignored]) = rows.first().and_then(|row| row.first_chunk())
        else {
            return Ok(None);
        };
        let lists = |list: &str, schema: &str| list.split(',').any(|name| name == schema);
        let is_left_out =
            |schema: &&String| lists(ignored, schema) || !only.is_empty() && !lists(only, schema);
        if let Some(schema) = self.layout.tables.iter().map(|table| &table.schema).find(is_left_out)
        {
            return Err(Error::permanent(format!("the binary log leaves out the database `{schema}`"))
                .help("take binlog_do_db and binlog_ignore_db out of the server's options, and restart it"));
        }
        let offset = offset.parse().map_err(Error::permanent)?;
        Ok(Some(Position {
            origin: self.layout.origin.clone(),
            file: file.clone(),
            begun: 0,
            offset,
        }))
    }

    /// The transactions that MySQL may have logged, and does not show yet.
    async fn committing(&mut self) -> Result<String> {
        // Each is followed by `#` and the thread that owns it.
        Ok(self
            .ask("select regexp_replace(@@global.gtid_owned, '#[0-9]+', '')")
            .await?
            .concat()
            .concat())
    }

    /// The log from `position` on and when its file was begun; unless the server no longer has that.
    async fn open(
        &mut self,
        position: &Position,
        number: u64,
    ) -> Result<Option<(BinlogStream, u32)>> {
        let options = self.options().await?;
        let request = BinlogStreamRequest::new(number as u32 | 1 << 31)
            .with_filename(position.file.as_bytes())
            .with_pos(position.offset);
        let opening = async {
            let mut stream = Conn::new(options).await?.get_binlog_stream(request).await?;
            // The first event only repeats the position, and the second describes its file.
            stream.next().await.transpose()?;
            let begun =
                stream.next().await.transpose()?.map_or(0, |event| event.header().timestamp());
            Ok(Some((stream, begun)).filter(|_| [0, begun].contains(&position.begun)))
        };
        match opening.await {
            Err(mysql_async::Error::Server(error)) if error.code == NO_SUCH_POSITION => Ok(None),
            Err(mysql_async::Error::Server(error)) if DENIED.contains(&error.code) => {
                Err(self.denied())
            }
            outcome => outcome.map_err(explain),
        }
    }

    /// The source's own settings, for another client library.
    async fn options(&mut self) -> Result<OptsBuilder> {
        let options = options(&self.server).map_err(Session::explain)?;
        // The password and the files show only in a URL, which not every host and user fit into.
        let url = options.clone().host("host").username("user").to_url_lossy();
        let file = |name| {
            let (_, input) = url.query_pairs().find(|(key, _)| key == name)?;
            input.strip_prefix("file: ").map(|path| std::path::PathBuf::from(path).into())
        };
        let mode = options.get_ssl_mode();
        let tls = SslOpts::default()
            .with_root_certs(Vec::from_iter(file("ssl-ca")))
            .with_client_identity(
                file("ssl-cert")
                    .zip(file("ssl-key"))
                    .map(|(cert, key)| ClientIdentity::new(cert, key)),
            )
            .with_danger_accept_invalid_certs(matches!(
                mode,
                MySqlSslMode::Preferred | MySqlSslMode::Required
            ))
            .with_danger_skip_domain_validation(!matches!(mode, MySqlSslMode::VerifyIdentity));
        let cipher = self.ask("show session status like 'Ssl_cipher'").await?;
        let has_tls = options.get_socket().is_none()
            && cipher.concat().get(1).is_some_and(|name| !name.is_empty());
        Ok(OptsBuilder::default()
            .ip_or_hostname(options.get_host().trim_matches(['[', ']']))
            .tcp_port(options.get_port())
            .socket(options.get_socket().map(|path| path.display().to_string()))
            .prefer_socket(false)
            .user(Some(options.get_username()))
            .pass(url.password().map(|password| percent_decode_str(password).decode_utf8_lossy()))
            .ssl_opts(has_tls.then_some(tls))
            .max_allowed_packet(Some(1 << 30))
            .init(vec![format!(
                "set @mariadb_slave_capability = 4, @master_heartbeat_period = {0}, @source_heartbeat_period = {0}",
                decode::HEARTBEAT.as_nanos()
            )]))
    }

    fn denied(&self) -> Error {
        let user = &self.layout.user;
        Error::permanent(format!("the user {user} may not read the binary log"))
            .help(format!("run `grant replication slave, replication client on *.* to {user};`"))
    }

    async fn ask(&mut self, sql: &str) -> Result<Vec<Vec<String>>> {
        self.session.ask(sql.to_owned()).await.map_err(Session::explain)
    }
}

fn explain(error: mysql_async::Error) -> Error {
    Error::passing(error).within("binary log")
}
