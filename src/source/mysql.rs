//! Reading MySQL and MariaDB, by the text protocol.

use futures_util::TryStreamExt;
use secrecy::ExposeSecret;
use sqlx::error::DatabaseError;
use sqlx::mysql::{
    MySql, MySqlColumn, MySqlConnectOptions, MySqlConnection, MySqlDatabaseError, MySqlRow,
    MySqlSslMode,
};
use sqlx::{
    AssertSqlSafe, Column, ConnectOptions, Connection, Executor, Row, SqlSafeStr, Statement, Type,
    TypeInfo, raw_sql,
};

use super::narrow::{self, Class};
use super::server::{self, Session as _};
use super::sink::Sink;
use crate::config::Server;
use crate::model::{Dialect, Error, Kind, Query, Result, Retry, json};

/// The server drops a client that does not read for `net_write_timeout`, and a slow cache makes
/// this one wait. It also cuts `GROUP_CONCAT` and its like short, by default at 1 KB.
const BEGIN: &str = "set session net_write_timeout = 3600, group_concat_max_len = 1073741824;
    set session transaction read only; start transaction; ";
const WHO: &str = "select cast(connection_id() as unsigned), concat(@@hostname, ':', @@port)";

pub(super) struct Session(MySqlConnection);

impl server::Session for Session {
    /// The connection, and the server that it is on.
    type Id = (u64, String);

    async fn connect(server: &Server) -> sqlx::Result<Self> {
        options(server)?.disable_statement_logging().connect().await.map(Self)
    }

    async fn begin(&mut self) -> sqlx::Result<Self::Id> {
        self.who(BEGIN).await
    }

    async fn stream(&mut self, query: &Query, sink: &mut Sink) -> Result<()> {
        let sql = AssertSqlSafe(query.sql()).into_sql_str();
        let statement = self.0.prepare(sql).await.map_err(Self::explain)?;
        let names: Vec<_> =
            statement.columns().iter().map(|column| column.name().to_owned()).collect();
        let class = |column: usize| class(&statement.columns()[column]);
        let mut statements =
            narrow::statements(Dialect::Mysql, query, sink.narrowing(), &names, class);
        let Some(mut rows) = sink.begin(names)? else { return Ok(()) };
        let mut forms = Vec::new();
        for column in statement.columns() {
            forms.push(self.form(query, column).await.map_err(Self::explain)?);
        }
        while let Some(statement) = statements.pop() {
            let mut stream =
                raw_sql(AssertSqlSafe(sink.next_statement(&statement))).fetch(&mut self.0);
            let mut next = stream.try_next().await;
            // A text that the column's character set or its date cannot hold.
            if let Err(sqlx::Error::Database(error)) = &next
                && statement.keys() > 0
                && matches!(number(&**error), 1267 | 1270 | 1271 | 1525 | 3854 | 3988)
            {
                statements.extend(statement.halves());
                continue;
            }
            while let Some(row) = next.map_err(Self::explain)? {
                for (column, form) in forms.iter().enumerate() {
                    let text: Option<&[u8]> =
                        row.try_get_unchecked(column).map_err(Error::passing)?;
                    rows.push(|out| text.map_or(Kind::Null, |text| form.write(text, out)));
                }
                if rows.is_full() {
                    sink.send(&mut rows).await?;
                }
                next = stream.try_next().await;
            }
            drop(stream);
            self.refuse_cut_values().await?;
            sink.send(&mut rows).await?;
        }
        Ok(())
    }

    async fn stop(&mut self, (connection, server): Self::Id) -> sqlx::Result<()> {
        const NO_SUCH_THREAD: u16 = 1094;
        if self.who("").await?.1 != server {
            return Err(sqlx::Error::Protocol("a new connection reached another server".into()));
        }
        match raw_sql(AssertSqlSafe(format!("kill query {connection}"))).execute(&mut self.0).await
        {
            Err(sqlx::Error::Database(error)) if number(&*error) == NO_SUCH_THREAD => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    async fn end(&mut self) -> sqlx::Result<()> {
        raw_sql("rollback").execute(&mut self.0).await.map(drop)
    }

    async fn close(self) -> sqlx::Result<()> {
        self.0.close().await
    }

    fn retry(error: &dyn DatabaseError) -> Retry {
        // Too many connections, shutdown, network errors, a lock wait or deadlock, a resource
        // limit, and a query or connection that was killed or timed out.
        match number(error) {
            1040 | 1053 | 1152..=1161 | 1203 | 1205 | 1213 | 1226 | 1317 | 1927 | 1969 | 3024 => {
                Retry::Passing
            }
            _ => Retry::Permanent,
        }
    }
}

pub(super) fn options(server: &Server) -> sqlx::Result<MySqlConnectOptions> {
    // sqlx would change the SQL mode, and with it what the user's query means.
    let mut options = MySqlConnectOptions::from_url(server.address.expose())?
        .pipes_as_concat(false)
        .no_engine_substitution(false)
        .charset("utf8mb4")
        // A cached statement would keep its columns when its table changes.
        .statement_cache_capacity(0)
        .timezone(String::from("+00:00"));
    if let Some(username) = &server.login.username {
        options = options.username(username);
    }
    if let Some(password) = &server.login.password {
        options = options.password(password.expose_secret());
    }
    if let Some(ca_file) = &server.login.ca_file {
        options = options.ssl_ca(ca_file);
        if matches!(options.get_ssl_mode(), MySqlSslMode::Preferred | MySqlSslMode::Required) {
            options = options.ssl_mode(MySqlSslMode::VerifyIdentity);
        }
    }
    Ok(options)
}

impl Session {
    /// The rows of `sql` as text, in which NULL is empty.
    pub async fn ask(&mut self, sql: String) -> sqlx::Result<Vec<Vec<String>>> {
        let rows = raw_sql(AssertSqlSafe(sql)).fetch_all(&mut self.0).await?;
        let cell = |row: &MySqlRow, column| {
            row.try_get_unchecked::<Option<String>, _>(column).map(Option::unwrap_or_default)
        };
        rows.iter().map(|row| (0..row.len()).map(|column| cell(row, column)).collect()).collect()
    }

    /// Asks in one go with the statements `before`.
    async fn who(&mut self, before: &str) -> sqlx::Result<(u64, String)> {
        let rows = raw_sql(AssertSqlSafe(format!("{before}{WHO}"))).fetch_all(&mut self.0).await?;
        let row = rows.first().ok_or(sqlx::Error::RowNotFound)?;
        Ok((row.try_get_unchecked(0)?, row.try_get_unchecked(1)?))
    }

    async fn form(&mut self, query: &Query, column: &MySqlColumn) -> sqlx::Result<Form> {
        let info = column.type_info();
        // By name, text with a `_bin` collation looks like bytes. This goes by the character set.
        if <str as Type<MySql>>::compatible(info) {
            return if query.makes_json(column.name()) {
                Ok(Form::Json)
            } else {
                self.text_form(column).await
            };
        }
        Ok(match info.name().trim_end_matches(" UNSIGNED") {
            "BOOLEAN" | "TINYINT" | "SMALLINT" | "MEDIUMINT" | "INT" | "BIGINT" | "DECIMAL"
            | "FLOAT" | "DOUBLE" | "YEAR" => Form::Number,
            "BIT" if column.origin().table_column().is_some() => Form::Bits,
            "BIT" => Form::BitsOrDigits,
            "JSON" => Form::Json,
            "DATETIME" => Form::Timestamp(""),
            "TIMESTAMP" => Form::Timestamp("+00:00"),
            "DATE" | "TIME" | "SET" | "ENUM" | "NULL" => Form::Text,
            _ => Form::Bytes,
        })
    }

    /// MariaDB's JSON is binary-collated text with a `json_valid` check, which only the catalog
    /// shows. Through a view, a subquery or a union, not even that is left.
    async fn text_form(&mut self, column: &MySqlColumn) -> sqlx::Result<Form> {
        if column.type_info().name() != "BLOB" {
            return Ok(Form::Text);
        }
        let origin = column.origin();
        let (table, name) =
            origin.table_column().map_or(("", ""), |origin| (&origin.table, &origin.name));
        let (schema, table) = table.split_once('.').unwrap_or_default();
        let catalog = sqlx::query_as(
            "select (select count(*) from information_schema.check_constraints
                     where constraint_schema = ? and table_name = ? and check_clause = ?),
                    (select count(*) from information_schema.tables
                     where table_schema = ? and table_name = ? and table_type <> 'VIEW')",
        );
        let clause = format!("json_valid(`{}`)", name.replace('`', "``"));
        match catalog
            .bind(schema)
            .bind(table)
            .bind(clause)
            .bind(schema)
            .bind(table)
            .fetch_one(&mut self.0)
            .await
        {
            Ok((1_i64.., _)) => Ok(Form::Json),
            Ok((_, 0_i64)) => Ok(Form::DocumentOrText),
            // MySQL's catalog has no such column, and its JSON is a type of its own.
            Ok(_) | Err(sqlx::Error::Database(_)) => Ok(Form::Text),
            Err(error) => Err(error),
        }
    }

    /// A value that outgrows a limit of the server's is cut or made NULL, with only a warning.
    async fn refuse_cut_values(&mut self) -> Result<()> {
        for warning in
            raw_sql("show warnings").fetch_all(&mut self.0).await.map_err(Self::explain)?
        {
            if matches!(warning.try_get_unchecked::<&str, _>(1), Ok("1260" | "1301")) {
                let message: &str = warning.try_get_unchecked(2).map_err(Self::explain)?;
                return Err(Error::permanent(message)
                    .help("raise the server's `max_allowed_packet`, or use type = \"array\""));
            }
        }
        Ok(())
    }
}

fn class(column: &MySqlColumn) -> Class {
    match column.type_info().name().trim_end_matches(" UNSIGNED") {
        _ if <str as Type<MySql>>::compatible(column.type_info()) => Class::Text,
        "BOOLEAN" | "TINYINT" | "SMALLINT" | "MEDIUMINT" | "INT" | "BIGINT" | "DECIMAL" => {
            Class::Exact
        }
        "DATE" => Class::Date,
        "BINARY" | "VARBINARY" => Class::Bytes,
        _ => Class::Other,
    }
}

pub(super) fn number(error: &dyn DatabaseError) -> u16 {
    error.try_downcast_ref().map_or(0, MySqlDatabaseError::number)
}

#[derive(Clone, Copy)]
enum Form {
    Number,
    /// A `BIT` column: an unsigned integer, as big-endian bytes.
    Bits,
    /// An expression of type `BIT`. For some, the servers send the number's digits instead.
    BitsOrDigits,
    Json,
    /// It counts as JSON where it is an object or an array.
    DocumentOrText,
    /// A date and a time, and the offset to put after them.
    Timestamp(&'static str),
    Text,
    Bytes,
}

impl Form {
    #[inline]
    fn write(self, text: &[u8], out: &mut Vec<u8>) -> Kind {
        let (bytes, kind) = match self {
            Self::Number => {
                // ZEROFILL pads with zeros, which JSON forbids.
                let padding =
                    text.windows(2).take_while(|pair| matches!(pair, [b'0', b'0'..=b'9']));
                (&text[padding.count()..], Kind::Json)
            }
            Self::BitsOrDigits if text.iter().all(u8::is_ascii_digit) => (text, Kind::Json),
            Self::Bits | Self::BitsOrDigits => {
                let number = text.iter().fold(0, |number, &byte| number << 8 | u64::from(byte));
                out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
                return Kind::Json;
            }
            Self::Timestamp(offset) => {
                out.extend(text.iter().map(|&byte| if byte == b' ' { b'T' } else { byte }));
                (offset.as_bytes(), Kind::Text)
            }
            Self::Json => (text, json::kind_of_document(text)),
            Self::DocumentOrText if matches!(text.first(), Some(b'{' | b'[')) => {
                (text, json::kind_of_document(text))
            }
            Self::Text | Self::DocumentOrText => (text, Kind::Text),
            Self::Bytes => (text, Kind::Bytes),
        };
        out.extend_from_slice(bytes);
        kind
    }
}
