//! The demo's database, and the customers who keep it changing.

use std::path::Path;
use std::time::Duration;

use rusqlite::Connection;

use crate::model::{Error, Result};

const TRADE: &str = "
    update products set price = round(max(1, price + (abs(random()) % 201 - 100) / 100.0), 2)
    where id in (7, abs(random()) % 5000 + 1);
    insert into sales (product_id, quantity) values (abs(random()) % 40 + 1, abs(random()) % 5 + 1);";

pub(super) struct Shop(Connection);

impl Shop {
    pub fn open(path: &Path) -> Result<Self> {
        let connection = Connection::open(path).map_err(failed)?;
        connection.execute_batch(include_str!("shop.sql")).map_err(failed)?;
        Ok(Self(connection))
    }

    /// Changes a few rows each second, for as long as it can.
    pub async fn trade(self) -> Result<()> {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            self.0.execute_batch(TRADE).map_err(failed)?;
        }
    }
}

fn failed(error: rusqlite::Error) -> Error {
    Error::permanent(error).within("the sample shop")
}
