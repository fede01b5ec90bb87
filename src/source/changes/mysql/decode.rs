//! From the binary log's events to touched keys.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use mysql_async::BinlogStream;
use mysql_async::binlog::events::{Event, EventData, GtidEvent, RowsEventData, TableMapEvent};
use mysql_async::binlog::row::BinlogRow;
use tokio::time::timeout;

use super::catalog::{Flavour, Layout};
use super::column::{Column, uuid};
use super::{NO_SUCH_POSITION, explain};
use crate::model::{Error, Time, Touched};
use crate::source::changes::basket::{Basket, Commit};
use crate::source::changes::tap::{Datum, Image};
use crate::source::changes::{Break, Position};

/// How often a server that has nothing to send says so.
pub(super) const HEARTBEAT: Duration = Duration::from_secs(5);

/// MariaDB's compressed statements and rows, which the decoder does not know.
const COMPRESSED: std::ops::RangeInclusive<u8> = 165..=171;

/// A row, and which of the table's columns the log has of it.
struct Row<'a> {
    values: BinlogRow,
    places: &'a [usize],
}

impl Image<Column> for Row<'_> {
    fn write(&self, column: &Column, out: &mut Vec<u8>) -> Datum {
        let value =
            self.places.binary_search(&column.place).ok().and_then(|at| self.values.as_ref(at));
        value.map_or(Datum::Absent, |value| column.write(value, out))
    }
}

struct Decoder {
    layout: Layout,
    position: Position,
    /// That of the transaction under way.
    gtid: String,
    touched: Vec<Touched>,
    basket: Arc<Basket>,
}

/// Fills `basket` from `position` on.
pub(super) async fn read(
    mut stream: BinlogStream,
    layout: Layout,
    position: Position,
    basket: Arc<Basket>,
) -> Break {
    let mut decoder =
        Decoder { layout, position, gtid: String::new(), touched: basket.untouched(), basket };
    loop {
        let event = match timeout(4 * HEARTBEAT, stream.next()).await {
            Ok(Some(Ok(event))) => event,
            Ok(Some(Err(mysql_async::Error::Server(error))))
                if error.code == NO_SUCH_POSITION && !error.message.contains("same server_") =>
            {
                return Break::Lost(Error::passing(error.message));
            }
            Ok(Some(Err(error))) => return Break::Failed(explain(error)),
            Ok(None) => return Break::Failed(Error::passing("the server ended its binary log")),
            Err(_) => {
                return Break::Failed(Error::passing("the binary log has been silent for 20s"));
            }
        };
        if let Err(error) = decoder.note(&event, &stream) {
            return Break::Lost(Error::passing(error).within("cannot decode the binary log"));
        }
        // Events that are at hand never wait.
        tokio::task::consume_budget().await;
    }
}

impl Decoder {
    fn note(&mut self, event: &Event, stream: &BinlogStream) -> io::Result<()> {
        let (header, data) = (event.header(), event.read_data()?);
        // Events that the server makes up, and those inside a compressed one, have no place.
        if header.log_pos() > 0 && header.timestamp() > 0 {
            self.position.offset = header.log_pos().into();
        }
        match data {
            Some(EventData::RowsEvent(rows)) => {
                let table = stream
                    .get_tme(rows.table_id())
                    .ok_or_else(|| io::Error::other("rows of no table"))?;
                self.note_rows(&rows, table);
            }
            Some(EventData::GtidEvent(gtid)) => self.gtid = text_of(&gtid),
            Some(EventData::XidEvent(_)) => self.commit(event),
            Some(EventData::QueryEvent(query)) => {
                let sql = query.query().to_lowercase();
                if sql != "begin" && !sql.starts_with("savepoint") {
                    self.note_statement(&sql, &query.schema());
                    self.commit(event);
                }
            }
            Some(EventData::RotateEvent(next)) => {
                (self.position.file, self.position.offset, self.position.begun) =
                    (next.name().into(), next.position(), 0);
            }
            Some(EventData::FormatDescriptionEvent(_)) => {
                self.position.begun = header.timestamp();
                self.basket.pass(&self.position);
            }
            Some(EventData::IncidentEvent(_) | EventData::ExecuteLoadQueryEvent(_)) => {
                self.touch_all(event)
            }
            None if COMPRESSED.contains(&header.event_type_raw()) => self.touch_all(event),
            _ => {}
        }
        Ok(())
    }

    fn note_rows(&mut self, rows: &RowsEventData<'_>, of: &TableMapEvent<'_>) {
        let (schema, name) = (of.database_name(), of.table_name());
        let tables = Vec::from_iter(self.layout.tables.iter().filter(|table| {
            table.name.eq_ignore_ascii_case(&name) && table.schema.eq_ignore_ascii_case(&schema)
        }));
        if tables.iter().all(|table| self.touched[table.tap.job].keys().is_none()) {
            return;
        }
        let [before, after] = [rows.columns_before_image(), rows.columns_after_image()]
            .map(|bits| Vec::from_iter(bits.into_iter().flat_map(|bits| bits.iter_ones())));
        for row in rows.rows(of) {
            // Hidden columns, as for an index or for history, come after the others.
            let Some((old, new)) = row
                .ok()
                .filter(|_| tables.iter().all(|table| table.width as u64 <= of.columns_count()))
            else {
                return tables.iter().for_each(|table| self.touched[table.tap.job].note_whole());
            };
            let old = old.map(|values| Row { values, places: &before });
            let new = new.map(|values| Row { values, places: &after });
            tables
                .iter()
                .for_each(|table| table.tap.note(old.as_ref(), new.as_ref(), &mut self.touched));
        }
    }

    /// A statement that names a table may have done anything to it. The rows of an XA transaction
    /// were logged when it was prepared, long before they show.
    fn note_statement(&mut self, sql: &str, schema: &str) {
        let is_part = |letter: char| letter.is_alphanumeric() || letter == '_';
        let names = |name: &str| {
            let name = name.to_lowercase();
            sql.match_indices(&name).any(|(at, _)| {
                !sql[..at].ends_with(is_part) && !sql[at + name.len()..].starts_with(is_part)
            })
        };
        let keeps_rows = ["commit", "analyze", "optimize", "grant", "revoke", "flush"]
            .iter()
            .any(|word| sql.starts_with(word));
        for table in &self.layout.tables {
            let is_in_reach = table.schema.eq_ignore_ascii_case(schema) || names(&table.schema);
            if sql.starts_with("xa commit") || !keeps_rows && is_in_reach && names(&table.name) {
                self.touched[table.tap.job].note_whole();
                self.basket.doubt();
            }
        }
    }

    fn touch_all(&mut self, event: &Event) {
        self.touched.iter_mut().for_each(Touched::note_whole);
        self.commit(event);
    }

    fn commit(&mut self, event: &Event) {
        let commit = match self.layout.flavour {
            Flavour::MySql => Commit::Gtids(self.gtid.clone()),
            Flavour::MariaDb => Commit::EndsAt(self.position.clone()),
        };
        // The log has whole seconds.
        let at =
            Time::from_timestamp(i64::from(event.header().timestamp()) + 1, 0).unwrap_or_default();
        self.basket.commit(&mut self.touched, commit, at, &self.position);
    }
}

fn text_of(gtid: &GtidEvent) -> String {
    let tag = gtid.tag().map_or_else(String::new, |tag| format!(":{tag}"));
    format!("{}{tag}:{}", uuid(&gtid.sid()), gtid.gno())
}
