//! Which tables a database has, for a first configuration.

use std::collections::BTreeMap;

use super::{Freshness, Source};
use crate::model::{Dialect, Input, Query, Result, Table};

impl Source {
    /// Those that the user may read, by name.
    pub async fn tables(&self) -> Result<Vec<Table>> {
        let dialect = self.dialect()?;
        let statement = match dialect {
            Dialect::Postgres => include_str!("tables/postgres.sql"),
            Dialect::Mysql => include_str!("tables/mysql.sql"),
            Dialect::Sqlite => include_str!("tables/sqlite.sql"),
        };
        let mut reading =
            self.read(&Input::Sql(Query::parse(statement, dialect)?), Freshness::MayLag);
        reading.start();
        let (mut tables, mut keys) = (BTreeMap::<_, Table>::new(), BTreeMap::<_, String>::new());
        while let Some(rows) = reading.next().await? {
            for row in rows.iter() {
                let [name, sql, rows, key, column, column_sql] = std::array::from_fn(|at| {
                    String::from_utf8_lossy(row.cell(at).bytes).into_owned()
                });
                let new = || Table { name: name.clone(), sql: sql.clone(), ..Table::default() };
                let table = tables.entry((name.clone(), sql.clone())).or_insert_with(new);
                if key.is_empty() {
                    table.rows = rows.parse().unwrap_or(0);
                    table.columns.push((column, column_sql));
                } else if *keys.entry(sql).or_insert_with(|| key.clone()) == key {
                    table.key.push(column);
                }
            }
        }
        let mut tables = Vec::from_iter(tables.into_values());
        for table in tables.iter_mut().filter(|table| table.rows == 0 && !table.columns.is_empty())
        {
            table.rows = self.count_some(table).await?;
        }
        Ok(tables)
    }

    /// SQLite keeps no estimate, nor do the others until they have looked at a table.
    async fn count_some(&self, table: &Table) -> Result<u64> {
        let sql = format!(
            "select count(*) from (select 1 from {} limit {}) some_rows",
            table.sql,
            Table::LARGE + 1
        );
        let mut reading =
            self.read(&Input::Sql(Query::parse(&sql, self.dialect()?)?), Freshness::MayLag);
        reading.start();
        let count = |rows: crate::model::Rows| {
            str::from_utf8(rows.iter().next()?.cell(0).bytes).ok()?.parse().ok()
        };
        Ok(reading.next().await?.and_then(count).unwrap_or(0))
    }
}
