//! Reading PostgreSQL.
//!
//! Only the simple query protocol is used. It returns every type as text, so none is refused, and
//! it keeps no statement, so it passes through PgBouncer. Rows come by `COPY`, which costs sqlx
//! far less for each than a result does.

use futures_util::TryStreamExt;
use secrecy::ExposeSecret;
use sqlx::error::DatabaseError;
use sqlx::postgres::{PgColumn, PgConnectOptions, PgConnection, PgDatabaseError, PgRow, PgSslMode};
use sqlx::{AssertSqlSafe, Column, ConnectOptions, Connection, Row, raw_sql};

use super::lookup::Statement;
use super::narrow::{self, Class};
use super::postgres_text::{Form, push_row};
use super::server::{self, Session as _};
use super::sink::Sink;
use crate::config::Server;
use crate::model::{Dialect, Kind, Query, Result, Retry, Rows};

/// Pins the settings that decide how values are written, and names the transaction.
const BEGIN: &str = "begin read only;
    set local timezone = 'UTC'; set local datestyle = 'ISO'; set local bytea_output = 'hex';
    select pg_backend_pid(), (extract(epoch from now()) * 1000)::int8";

pub(super) struct Session(PgConnection);

impl server::Session for Session {
    /// The process, and when its transaction began.
    type Id = (i32, i64);

    async fn connect(server: &Server) -> sqlx::Result<Self> {
        options(server)?.disable_statement_logging().connect().await.map(Self)
    }

    async fn begin(&mut self) -> sqlx::Result<Self::Id> {
        let row = self.ask(BEGIN.into()).await?;
        Ok((row.try_get(0)?, row.try_get(1)?))
    }

    async fn stream(&mut self, query: &Query, sink: &mut Sink) -> Result<()> {
        let (names, types) = self.describe(query).await.map_err(Self::explain)?;
        let mut forms = Vec::new();
        for &oid in &types {
            forms.push(self.form(oid).await.map_err(Self::explain)?);
        }
        let class = |column: usize| class(types[column], &forms[column]);
        let statements =
            narrow::statements(Dialect::Postgres, query, sink.narrowing(), &names, class);
        let Some(rows) = sink.begin(names)? else { return Ok(()) };
        let mut out = Out { forms, rows, sink };
        match (&statements[..], out.sink.step()) {
            ([Statement::Plain(sql)], None) => self.copy(sql, &mut out).await,
            ([Statement::Plain(sql)], Some(step)) => self.fetch(sql, step, &mut out).await,
            _ => self.look_up(statements, &mut out).await,
        }
    }

    async fn stop(&mut self, (pid, began): Self::Id) -> sqlx::Result<()> {
        let sql = format!(
            "select count(pg_cancel_backend(pid)) from pg_stat_activity
             where pid = {pid} and (extract(epoch from xact_start) * 1000)::int8 = {began}"
        );
        self.ask(sql).await.map(drop)
    }

    async fn end(&mut self) -> sqlx::Result<()> {
        raw_sql("rollback").execute(&mut self.0).await.map(drop)
    }

    async fn close(self) -> sqlx::Result<()> {
        self.0.close().await
    }

    fn retry(error: &dyn DatabaseError) -> Retry {
        // Connection, rollback, resources, lock, shutdown or cancel, and system errors.
        const PASSING: [&str; 6] = ["08", "40", "53", "55", "57", "58"];
        let code = error.code().unwrap_or_default();
        if PASSING.iter().any(|class| code.starts_with(class)) {
            Retry::Passing
        } else {
            Retry::Permanent
        }
    }
}

pub(super) fn options(server: &Server) -> sqlx::Result<PgConnectOptions> {
    let mut options = PgConnectOptions::from_url(server.address.expose())?;
    if options.get_application_name().is_none() {
        options = options.application_name("preheat");
    }
    if let Some(username) = &server.login.username {
        options = options.username(username);
    }
    if let Some(password) = &server.login.password {
        options = options.password(password.expose_secret());
    }
    if let Some(ca_file) = &server.login.ca_file {
        options = options.ssl_root_cert(ca_file);
        if matches!(options.get_ssl_mode(), PgSslMode::Prefer | PgSslMode::Require) {
            options = options.ssl_mode(PgSslMode::VerifyFull);
        }
    }
    Ok(options)
}

/// Where the rows of a query go.
struct Out<'a> {
    forms: Vec<Form>,
    rows: Rows,
    sink: &'a mut Sink,
}

/// A data exception that points into the statement comes before any row.
fn is_about_a_literal(error: &sqlx::Error) -> bool {
    let error =
        error.as_database_error().and_then(|error| error.try_downcast_ref::<PgDatabaseError>());
    error.is_some_and(|error| error.code().starts_with("22") && error.position().is_some())
}

impl Session {
    async fn copy(&mut self, sql: &str, Out { forms, rows, sink }: &mut Out<'_>) -> Result<()> {
        let copy = format!("copy ({sql}\n) to stdout");
        let mut lines = self.0.copy_out_raw(&copy).await.map_err(Self::explain)?;
        while let Some(line) = lines.try_next().await.map_err(Self::explain)? {
            push_row(&line, forms, rows)?;
            if rows.is_full() {
                sink.send(rows).await?;
            }
        }
        sink.send(rows).await
    }

    /// Reads `step` rows at a time. By `COPY` the server would run ahead until the network's
    /// buffers are full, which is many seconds' worth at a low rate.
    async fn fetch(&mut self, sql: &str, step: usize, out: &mut Out<'_>) -> Result<()> {
        let declare = "set local cursor_tuple_fraction = 1; declare preheat no scroll cursor for";
        self.execute(format!("{declare} {sql}\n")).await?;
        while self
            .select(format!("fetch {step} from preheat"), out)
            .await?
            .map_err(Self::explain)?
            == step
        {}
        out.sink.send(&mut out.rows).await
    }

    async fn look_up(&mut self, mut statements: Vec<Statement>, out: &mut Out<'_>) -> Result<()> {
        self.execute("savepoint preheat".into()).await?;
        while let Some(statement) = statements.pop() {
            match self.select(out.sink.next_statement(&statement), out).await? {
                Ok(_) => out.sink.send(&mut out.rows).await?,
                Err(error) if is_about_a_literal(&error) => {
                    self.execute("rollback to preheat".into()).await?;
                    statements.extend(statement.halves());
                }
                Err(error) => return Err(Self::explain(error)),
            }
        }
        Ok(())
    }

    /// Returns how many rows `sql` had, or what the server said instead.
    async fn select(
        &mut self,
        sql: String,
        Out { forms, rows, sink }: &mut Out<'_>,
    ) -> Result<sqlx::Result<usize>> {
        let (mut result, mut count) = (raw_sql(AssertSqlSafe(sql)).fetch(&mut self.0), 0);
        loop {
            let row = match result.try_next().await {
                Ok(Some(row)) => row,
                end => return Ok(end.map(|_| count)),
            };
            for (column, form) in forms.iter().enumerate() {
                let text = row.try_get_raw(column).map_err(Self::explain)?.as_bytes().ok();
                rows.push(|out| text.map_or(Kind::Null, |text| form.write(text, out)));
            }
            count += 1;
            if rows.is_full() {
                sink.send(rows).await?;
            }
        }
    }

    async fn execute(&mut self, sql: String) -> Result<()> {
        raw_sql(AssertSqlSafe(sql)).execute(&mut self.0).await.map(drop).map_err(Self::explain)
    }

    pub async fn ask(&mut self, sql: String) -> sqlx::Result<PgRow> {
        let rows = raw_sql(AssertSqlSafe(sql)).fetch_all(&mut self.0).await?;
        rows.into_iter().next().ok_or(sqlx::Error::RowNotFound)
    }

    /// The columns' names and types. The locks that this takes keep them so for the transaction.
    async fn describe(&mut self, query: &Query) -> sqlx::Result<(Vec<String>, Vec<u32>)> {
        // The join yields one row of NULLs, since sqlx shows columns only on a row. The bare query
        // comes first so that a syntax error is reported as in the query, and not in the join.
        let sql = query.sql();
        let row = self
            .ask(format!(
                "prepare preheat as {sql}\n; deallocate preheat;
                 select q.* from (select 1) one left join (select * from ({sql}\n) q limit 0) q on true"
            ))
            .await?;
        let column = |column: &PgColumn| {
            (column.name().to_owned(), column.type_info().oid().map_or(0, |oid| oid.0))
        };
        Ok(row.columns().iter().map(column).unzip())
    }

    /// The form of a type, looking through domains and into arrays.
    pub async fn form(&mut self, oid: u32) -> sqlx::Result<Form> {
        if let Some(form) = Form::of(oid) {
            return Ok(form);
        }
        let row = self
            .ask(format!(
                "select typbasetype::int8, typelem::int8, typoutput = 'array_out'::regproc, ascii(typdelim::text), typcategory = 'S'
                 from pg_catalog.pg_type where oid = {oid}"
            ))
            .await?;
        let (base, element): (i64, i64) = (row.try_get(0)?, row.try_get(1)?);
        let (is_array, delimiter): (bool, i32) = (row.try_get(2)?, row.try_get(3)?);
        if base != 0 {
            Box::pin(self.form(base as u32)).await
        } else if is_array {
            let element = Box::pin(self.form(element as u32)).await?;
            Ok(Form::Array { element: Box::new(element), delimiter: delimiter as u8 })
        } else if row.try_get(4)? {
            Ok(Form::String)
        } else {
            Ok(Form::Text)
        }
    }
}

pub(super) fn class(oid: u32, form: &Form) -> Class {
    match (oid, form) {
        (20, _) => Class::Integer { bits: 64 },
        (21, _) => Class::Integer { bits: 16 },
        (23, _) => Class::Integer { bits: 32 },
        (1700, _) => Class::Exact,
        (25 | 1043, _) | (_, Form::String) => Class::Text,
        (2950, _) => Class::Uuid,
        (1082, _) => Class::Date,
        (17, _) => Class::Bytes,
        (_, Form::Text) => Class::Printed,
        _ => Class::Other,
    }
}
