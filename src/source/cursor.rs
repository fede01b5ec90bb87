//! The statements that poll a job's query by its `cursor`.

use super::narrow::{inner_column, is_decimal, text_literal};
use super::{Freshness, Reading, Source};
use crate::model::{Bound, Cursor, Dialect, Error, Input, Kind, Mark, Query, Result, Row};

/// How far back a cursor without a position looks, for transactions that are open at the time.
const FIRST_LOOK_BACK: usize = 5000;

/// A query whose rows can be asked for by their cursor. Each then has one more column, the last.
pub struct Polling<'a> {
    source: &'a Source,
    dialect: Dialect,
    /// The query's own.
    pub columns: Vec<String>,
    /// The cursor's place among them, and its name in SQL.
    place: usize,
    cursor: String,
    select: String,
}

impl Source {
    pub async fn polling(&self, input: &Input, cursor: &Cursor) -> Result<Polling<'_>> {
        let query = input.query().ok_or_else(Self::of_another_kind)?;
        let (dialect, columns) = (self.dialect()?, self.describe(input).await?);
        let place = cursor.place(&columns)?;
        let cursor = inner_column(dialect, &columns[place]);
        // As the database prints it, and so reads it back.
        let printed = match dialect {
            Dialect::Postgres => format!("{cursor}::text"),
            Dialect::Mysql => format!("cast({cursor} as char)"),
            Dialect::Sqlite => format!("+{cursor}"),
        };
        let select = format!("select q.*, {printed} as preheat_cursor from ({}\n) q", query.sql());
        Ok(Polling { source: self, dialect, columns, place, cursor, select })
    }
}

impl Polling<'_> {
    /// The latest rows within `bound`, in the cursor's order.
    pub async fn rows(&self, bound: &Bound) -> Result<Reading> {
        let condition = match bound {
            Bound::All => "is not null".into(),
            Bound::From(mark) => format!(">= {}", self.literal(mark)),
            Bound::Above(mark) => format!("> {}", self.literal(mark)),
        };
        self.read(&condition, "").await
    }

    /// The value to begin at. There is none if that is the first.
    pub async fn first_mark(&self) -> Result<Option<Mark>> {
        let mut reading =
            self.read("is not null", &format!("desc limit 1 offset {FIRST_LOOK_BACK}")).await?;
        reading.gather().await?;
        Ok(reading.next().await?.and_then(|rows| Some(self.mark(rows.iter().next()?))))
    }

    /// Has the database check the statement without running it.
    pub async fn check(&self) -> Result<()> {
        self.source.describe(&self.query("is not null", "")?).await.map(drop)
    }

    /// The cursor's text in one of the rows.
    pub fn printed<'r>(&self, row: Row<'r>) -> &'r [u8] {
        row.cell(self.columns.len()).bytes
    }

    pub fn mark(&self, row: Row<'_>) -> Mark {
        let text = String::from_utf8_lossy(self.printed(row)).into_owned();
        match row.cell(self.place).kind {
            Kind::Json if is_decimal(&text) => Mark::Number(text),
            _ => Mark::Text(text),
        }
    }

    async fn read(&self, condition: &str, tail: &str) -> Result<Reading> {
        let mut reading = self.source.read(&self.query(condition, tail)?, Freshness::Latest);
        if reading.columns().await?.split_last().is_none_or(|(_, own)| own != self.columns) {
            return Err(Error::passing("the query's columns have changed"));
        }
        Ok(reading)
    }

    fn query(&self, condition: &str, tail: &str) -> Result<Input> {
        let Self { select, cursor, .. } = self;
        Query::parse(
            &format!("{select} where {cursor} {condition} order by {cursor} {tail}"),
            self.dialect,
        )
        .map(Input::Sql)
    }

    fn literal(&self, mark: &Mark) -> String {
        match mark {
            Mark::Number(digits) if is_decimal(digits) => digits.clone(),
            Mark::Number(text) | Mark::Text(text) => text_literal(self.dialect, text),
        }
    }
}
