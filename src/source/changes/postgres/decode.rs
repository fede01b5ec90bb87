//! From `pgoutput`'s messages to touched keys.

use std::sync::Arc;

use hashbrown::HashMap;
use pg_walstream::{
    ColumnInfo, LogicalReplicationMessage as Message, LogicalReplicationParser, TupleData,
};
use pgwire_replication::{Lsn, ReplicationClient, ReplicationEvent as Event};
use tokio::sync::watch;

use super::catalog::Layout;
use super::explain;
use crate::model::{Error, Time, Touched};
use crate::source::changes::basket::{Basket, Commit};
use crate::source::changes::tap::{Datum, Image, Tap};
use crate::source::changes::{Break, Position};
use crate::source::postgres_text::Form;

/// PostgreSQL counts from the year 2000.
const EPOCH_MICROS: i64 = 946_684_800_000_000;

struct Column {
    place: usize,
    form: Form,
    is_in_identity: bool,
}

enum Row<'a> {
    Whole(&'a TupleData),
    /// With NULL in place of every column that is not in the replica identity.
    Identity(&'a TupleData),
    /// The old row of an update that left the identity as it is in this new one.
    Like(&'a TupleData),
}

impl Image<Column> for Row<'_> {
    fn write(&self, column: &Column, out: &mut Vec<u8>) -> Datum {
        let (Self::Whole(tuple) | Self::Identity(tuple) | Self::Like(tuple)) = self;
        match (self, tuple.get_column(column.place)) {
            (Self::Like(_), _) if !column.is_in_identity => Datum::Absent,
            (_, Some(cell)) if cell.is_text() => {
                column.form.write(cell.as_bytes(), out);
                Datum::Written
            }
            (Self::Whole(_), Some(cell)) if cell.is_null() => Datum::Null,
            _ => Datum::Absent,
        }
    }
}

struct Decoder {
    layout: Layout,
    /// For each table, by its columns as the log last described them.
    taps: HashMap<u32, Vec<Tap<Column>>>,
    touched: Vec<Touched>,
    basket: Arc<Basket>,
}

/// Fills `basket` from `position` on, and tells the server what is `confirmed`.
pub(super) async fn read(
    mut client: ReplicationClient,
    layout: Layout,
    mut position: Position,
    basket: Arc<Basket>,
    mut confirmed: watch::Receiver<u64>,
) -> Break {
    let mut decoder = Decoder { layout, taps: HashMap::new(), touched: basket.untouched(), basket };
    let (mut parser, mut open) = (LogicalReplicationParser::with_protocol_version(1), None);
    loop {
        let event = tokio::select! {
            event = client.recv() => event,
            Ok(()) = confirmed.changed() => {
                client.update_applied_lsn(Lsn(*confirmed.borrow_and_update()));
                continue;
            }
        };
        match event {
            Ok(Some(Event::Begin { xid, .. })) => open = Some(xid),
            Ok(Some(Event::XLogData { data, .. })) => match parser.parse_wal_message_bytes(data) {
                Ok(parsed) => decoder.note(&parsed.message),
                Err(error) => return Break::Lost(Error::passing(error)),
            },
            Ok(Some(Event::Commit { end_lsn, commit_time_micros, .. })) => {
                position.offset = end_lsn.0;
                let at =
                    Time::from_timestamp_micros(commit_time_micros.saturating_add(EPOCH_MICROS));
                let commit = Commit::Xid(open.take().unwrap_or_default());
                decoder.basket.commit(
                    &mut decoder.touched,
                    commit,
                    at.unwrap_or_default(),
                    &position,
                );
            }
            // Without this, a slot whose tables are quiet would hold back the WAL of all others.
            Ok(Some(Event::KeepAlive { wal_end, .. }))
                if open.is_none() && wal_end.0 > position.offset =>
            {
                position.offset = wal_end.0;
                decoder.basket.pass(&position);
            }
            Ok(Some(_)) => {}
            Ok(None) => return Break::Failed(Error::passing("the server ended the replication")),
            // The publication, the slot or a file of WAL is gone, or a value cannot be decoded.
            Err(error)
                if ["42704", "55000", "58P01", "22P05", "22021", "XX000"]
                    .iter()
                    .any(|code| error.to_string().contains(code)) =>
            {
                return Break::Lost(explain(error));
            }
            Err(error) => return Break::Failed(explain(error)),
        }
    }
}

impl Decoder {
    fn note(&mut self, message: &Message) {
        let old = |tuple, kind| if kind == 'O' { Row::Whole(tuple) } else { Row::Identity(tuple) };
        let (table, old, new) = match message {
            Message::Relation { relation_id, columns, replica_identity, .. } => {
                return self.describe(*relation_id, columns, *replica_identity == b'f');
            }
            Message::Truncate { relation_ids, .. } => {
                let taps = relation_ids.iter().filter_map(|id| self.layout.taps.get(id)).flatten();
                return taps.for_each(|tap| self.touched[tap.job].note_whole());
            }
            Message::Insert { relation_id, tuple } => (relation_id, None, Some(tuple)),
            Message::Update { relation_id, old_tuple, new_tuple, key_type } => {
                let given = old_tuple.as_ref().zip(*key_type).map(|(tuple, kind)| old(tuple, kind));
                (relation_id, given.or(Some(Row::Like(new_tuple))), Some(new_tuple))
            }
            Message::Delete { relation_id, old_tuple, key_type } => {
                (relation_id, Some(old(old_tuple, *key_type)), None)
            }
            _ => return,
        };
        for tap in self.taps.get(table).into_iter().flatten() {
            tap.note(old.as_ref(), new.map(Row::Whole).as_ref(), &mut self.touched);
        }
    }

    /// A table that `sends_old_rows` always does, unless it stands for a partition that does not.
    fn describe(&mut self, table: u32, columns: &[ColumnInfo], sends_old_rows: bool) {
        let find = |(name, form): &(String, Form)| {
            let place = columns.iter().position(|column| *column.name == **name)?;
            Some(Column {
                place,
                form: form.clone(),
                is_in_identity: columns[place].is_key() && !sends_old_rows,
            })
        };
        let taps = self.layout.taps.get(&table);
        let bound = taps.into_iter().flatten().map(|tap| tap.map(find)).collect();
        // It may be a new partition, or have been altered.
        if self.taps.insert(table, bound).is_some() == taps.is_some() {
            self.basket.doubt();
        }
    }
}
