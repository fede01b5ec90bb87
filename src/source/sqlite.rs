//! Reading SQLite, on a thread of its own.
//!
//! This uses rusqlite where the other sources use sqlx, which copies each cell of SQLite's to the
//! heap, sends each row between threads, and hides a column's declared type.

use std::path::{Path, PathBuf};

use chrono::{DateTime, NaiveDateTime, SecondsFormat};
use rusqlite::types::ValueRef;
use rusqlite::{Connection, ErrorCode, OpenFlags};

use super::narrow::{self, Class};
use super::sink::Sink;
use crate::model::{Dialect, Error, Kind, Query, Result, Retry, json};

/// Steps of SQLite's virtual machine between two looks at whether the rows are still wanted.
const STEPS: i32 = 10_000;

pub(super) async fn read(path: PathBuf, query: Query, sink: Sink) -> Result<()> {
    let reading = tokio::task::spawn_blocking(move || stream(&path, &query, sink));
    reading.await.map_err(Error::permanent)?
}

fn stream(path: &Path, query: &Query, mut sink: Sink) -> Result<()> {
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let mut connection = Connection::open_with_flags(path, flags).map_err(|_| {
        let cause = std::fs::File::open(path).err().map(|error| error.to_string());
        let cause = cause.unwrap_or_else(|| "it is not a database file".into());
        Error::passing(format!("cannot open {}: {cause}", path.display()))
            .help("check the source's `url`; a relative path counts from the main file's folder")
    })?;
    connection.progress_handler(STEPS, Some(sink.watcher())).map_err(explain)?;

    let statement = connection.prepare(query.sql()).map_err(explain)?;
    let columns: Vec<_> = statement.columns().collect();
    let forms: Vec<_> = columns.iter().map(|column| Form::of(query, column)).collect();
    let names: Vec<_> = columns.iter().map(|column| column.name().to_owned()).collect();
    let class = |column: usize| match forms[column] {
        Form::Timestamp => Class::Other,
        Form::Json | Form::Text => Class::Dynamic,
    };
    let mut statements =
        narrow::statements(Dialect::Sqlite, query, sink.narrowing(), &names, class);
    let Some(mut rows) = sink.begin(names)? else { return Ok(()) };

    while let Some(statement) = statements.pop() {
        let mut prepared = connection.prepare(&sink.next_statement(&statement)).map_err(explain)?;
        let mut cursor = prepared.query([]).map_err(explain)?;
        while let Some(row) = cursor.next().map_err(explain)? {
            for (column, form) in forms.iter().enumerate() {
                let value = row.get_ref(column).map_err(explain)?;
                rows.push(|out| form.write(value, out));
            }
            if rows.is_full() {
                sink.blocking_send(&mut rows)?;
            }
        }
        sink.blocking_send(&mut rows)?;
        statements.extend(statement.respelled(&sink.found));
    }
    Ok(())
}

fn explain(error: rusqlite::Error) -> Error {
    let retry = match error.sqlite_error_code() {
        Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked | ErrorCode::SystemIoFailure) => {
            Retry::Passing
        }
        _ => Retry::Permanent,
    };
    match error {
        _ if error.sqlite_error_code() == Some(ErrorCode::OperationInterrupted) => Sink::unwanted(),
        // Its own wording repeats the whole query.
        rusqlite::Error::SqlInputError { msg, .. } => Error::permanent(msg),
        error => Error::new(retry, error),
    }
}

/// What a column's text is meant to be. Any column can hold any value, so this is only a hint.
#[derive(Clone, Copy)]
enum Form {
    Json,
    Timestamp,
    Text,
}

impl Form {
    fn of(query: &Query, column: &rusqlite::Column) -> Self {
        let declared = column.decl_type().unwrap_or_default().to_lowercase();
        if declared.starts_with("json") || query.makes_json(column.name()) {
            Self::Json
        } else if declared.starts_with("datetime") || declared.starts_with("timestamp") {
            Self::Timestamp
        } else {
            Self::Text
        }
    }

    #[inline]
    fn write(self, value: ValueRef, out: &mut Vec<u8>) -> Kind {
        let (bytes, kind) = match value {
            ValueRef::Null => return Kind::Null,
            ValueRef::Real(number) => return json::write_float(number, out),
            ValueRef::Integer(number) => {
                out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
                return Kind::Json;
            }
            ValueRef::Blob(bytes) => (bytes, Kind::Bytes),
            ValueRef::Text(bytes) => match (self, str::from_utf8(bytes)) {
                (_, Err(_)) => (bytes, Kind::Bytes),
                (Self::Text, _) => (bytes, Kind::Text),
                (Self::Json, _) => (bytes, json::kind_of_document(bytes)),
                (Self::Timestamp, Ok(text)) => {
                    out.extend_from_slice(iso_8601(text).as_deref().unwrap_or(text).as_bytes());
                    return Kind::Text;
                }
            },
        };
        out.extend_from_slice(bytes);
        kind
    }
}

fn iso_8601(text: &str) -> Option<String> {
    let text = text.replacen(' ', "T", 1);
    if text
        .parse::<NaiveDateTime>()
        .or_else(|_| NaiveDateTime::parse_from_str(&text, "%FT%R"))
        .is_ok()
    {
        return Some(text);
    }
    let instant = text.parse::<DateTime<chrono::Utc>>().ok()?;
    Some(instant.to_rfc3339_opts(SecondsFormat::AutoSi, false))
}
