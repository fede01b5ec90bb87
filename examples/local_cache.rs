//! An application that keeps Redis's values in its own memory too, and follows preheat's events so
//! that they are never stale for long.
//!
//!     cargo run --example local_cache redis://127.0.0.1:6379
//!
//! Then type keys, one a line, while you change rows and purge.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use redis::{Client, Connection, RedisResult, cmd};
use serde::Deserialize;

const STREAM: &str = "preheat:invalidations";

#[derive(Deserialize)]
struct Event {
    version: u64,
    previous: u64,
    #[serde(default)]
    keys: Vec<String>,
    prefix: Option<String>,
}

#[derive(Default)]
pub struct LocalCache(Mutex<Copies>);

#[derive(Default)]
struct Copies {
    values: HashMap<String, Option<String>>,
    /// That of the last event that was applied.
    version: u64,
}

impl LocalCache {
    pub fn get(&self, redis: &mut Connection, key: &str) -> RedisResult<Option<String>> {
        let copies = self.0.lock().unwrap();
        if let Some(value) = copies.values.get(key) {
            return Ok(value.clone());
        }
        let version = copies.version;
        drop(copies);
        let value: Option<String> = cmd("GET").arg(key).query(redis)?;
        let mut copies = self.0.lock().unwrap();
        // An event that came during the GET may have been about this very value.
        if copies.version == version {
            copies.values.insert(key.to_owned(), value.clone());
        }
        Ok(value)
    }

    /// Waits for the next events, and applies them. An entry's id is its event's version.
    pub fn follow(&self, redis: &mut Connection) -> RedisResult<()> {
        type Entries = Vec<(String, (String, String))>;
        let after = self.0.lock().unwrap().version;
        let streams: Option<Vec<(String, Entries)>> = cmd("XREAD")
            .arg("BLOCK")
            .arg(5000)
            .arg("STREAMS")
            .arg(STREAM)
            .arg(after)
            .query(redis)?;
        for (_, (_, json)) in streams.into_iter().flatten().flat_map(|(_, entries)| entries) {
            let event: Event = serde_json::from_str(&json).map_err(std::io::Error::from)?;
            let mut copies = self.0.lock().unwrap();
            // After a gap, nobody knows what the missed events were about.
            let prefix =
                if event.previous == copies.version { event.prefix } else { Some(String::new()) };
            if let Some(prefix) = prefix {
                copies.values.retain(|key, _| !key.starts_with(&prefix));
            }
            event.keys.iter().for_each(|key| _ = copies.values.remove(key));
            copies.version = event.version;
        }
        Ok(())
    }
}

fn main() -> RedisResult<()> {
    let client = Client::open(std::env::args().nth(1).expect("give the URL of Redis"))?;
    let (cache, mut redis) = (Arc::new(LocalCache::default()), client.get_connection()?);
    let follower = cache.clone();
    std::thread::spawn(move || {
        loop {
            if let Ok(mut connection) = client.get_connection() {
                while follower.follow(&mut connection).is_ok() {}
            }
            std::thread::sleep(Duration::from_secs(1));
        }
    });
    for key in std::io::stdin().lines() {
        println!("{:?}", cache.get(&mut redis, &key?)?);
    }
    Ok(())
}
