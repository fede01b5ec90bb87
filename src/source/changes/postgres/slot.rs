//! A source's replication slot, and a connection for asking about it.
//!
//! A slot keeps the server from deleting WAL that has not been confirmed. It is the one thing that
//! preheat leaves in a source.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sqlx::Row;
use utoipa::ToSchema;
use xxhash_rust::xxh3::xxh3_64;

use crate::config::Server;
use crate::model::{Error, Result};
use crate::source::changes::patiently;
use crate::source::narrow::escaped;
use crate::source::postgres::Session;
use crate::source::postgres_text::Form;
use crate::source::server::{self, Session as _};

/// It connects when it is first asked, and again after a failure.
pub struct Slot {
    pub(super) server: Server,
    name: String,
    /// What the name of every slot in its namespace starts with.
    stem: String,
    session: Option<Session>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Usage {
    pub slot: String,
    /// Bytes of WAL that it holds back.
    pub retained_bytes: u64,
    /// Bytes of WAL whose changes are not confirmed to be in the cache.
    pub lag_bytes: u64,
    /// The `application_name` of whoever is reading it.
    pub reader: Option<String>,
    /// How far it is confirmed. `None` while it is being made, and once the server has given it up.
    #[serde(default, skip_serializing)]
    #[schema(ignore)]
    pub(super) confirmed: Option<u64>,
}

impl Slot {
    /// Slots are shared by all of a server's databases, so the name has a hash of the database's.
    /// It has nothing of the state database, since a slot must still be found when that is lost.
    pub(in crate::source) fn new(server: &Server, namespace: &str, source: &str) -> Self {
        let fit = |letter: char| {
            if letter.is_ascii_alphanumeric() { letter.to_ascii_lowercase() } else { '_' }
        };
        let clean = |text: &str| String::from_iter(text.chars().take(54).map(fit));
        let plain = format!("{namespace}_{source}");
        let hash = xxh3_64(format!("{plain}{}", server.address.expose().path()).as_bytes()) as u32;
        let (name, stem) =
            (format!("{}_{hash:08x}", clean(&plain)), clean(&format!("{namespace}_")));
        Self { server: server.clone(), name, stem, session: None }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Another slot of the same server.
    #[must_use]
    pub fn renamed(self, name: &str) -> Self {
        Self { name: name.to_owned(), ..self }
    }

    /// `None` if there is no such slot.
    pub async fn usage(&mut self) -> Result<Option<Usage>> {
        let name = self.name.clone();
        Ok(self.all().await?.into_iter().find(|usage| usage.slot == name))
    }

    /// Every slot of its database that has been made under its namespace.
    pub async fn all(&mut self) -> Result<Vec<Usage>> {
        let sql = include_str!("slots.sql").replace("$stem", &escaped(&self.stem));
        patiently(self.ask(sql)).await
    }

    /// Drops it, whoever is reading it. Returns whether there was one.
    pub async fn remove(&mut self) -> Result<bool> {
        patiently(async {
            self.free().await?;
            let dropped = self.ask_about("to_json(pg_drop_replication_slot(slot_name)::text)");
            dropped.await.map(|dropped: Option<String>| dropped.is_some())
        })
        .await
    }

    pub async fn close(self) {
        if let Some(session) = self.session {
            _ = patiently(async { session.close().await.map_err(Session::explain) }).await;
        }
    }

    /// Makes it, and returns the position from which on it has every change. That waits for the
    /// transactions that are open, and holds back WAL meanwhile.
    pub(super) async fn create(&mut self, reader: &str) -> Result<u64> {
        let sql = format!(
            "set local statement_timeout = '60s'; set local application_name = {};
             select pg_wal_lsn_diff(lsn, '0/0')::text from pg_create_logical_replication_slot({}, 'pgoutput')",
            escaped(reader),
            escaped(&self.name),
        );
        let too_slow = |_| Error::passing("no answer within 70s");
        let creating = tokio::time::timeout(std::time::Duration::from_secs(70), self.ask(sql));
        creating.await.map_err(too_slow)?.map_err(|error| {
            error
                .within("cannot make a replication slot")
                .help("that waits for every transaction that is open and has written")
        })
    }

    /// Ends the connection that is reading it, if any.
    pub(super) async fn free(&mut self) -> Result<()> {
        while self.ask_about::<bool>("to_json(pg_terminate_backend(active_pid))").await?.is_some() {
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
        Ok(())
    }

    /// The JSON that `sql` selects as text.
    pub(super) async fn ask<T: DeserializeOwned>(&mut self, sql: String) -> Result<T> {
        let mut session = self.session().await?;
        let row = session.ask(sql).await.map_err(Session::explain)?;
        self.session = Some(session);
        serde_json::from_str(row.try_get(0).map_err(Session::explain)?).map_err(Error::permanent)
    }

    pub(super) async fn form(&mut self, oid: u32) -> Result<Form> {
        let mut session = self.session().await?;
        let form = session.form(oid).await.map_err(Session::explain)?;
        self.session = Some(session);
        Ok(form)
    }

    /// The value of a JSON `expression` over the slot's row, unless there is none or it is NULL.
    async fn ask_about<T: DeserializeOwned>(&mut self, expression: &str) -> Result<Option<T>> {
        let name = escaped(&self.name);
        self.ask(format!(
            "select coalesce((select {expression} from pg_replication_slots s where slot_name = {name})::text, 'null')"
        ))
        .await
    }

    /// Whoever takes it puts it back only if all went well.
    async fn session(&mut self) -> Result<Session> {
        match self.session.take() {
            Some(session) => Ok(session),
            None => server::connect(&self.server).await,
        }
    }
}
