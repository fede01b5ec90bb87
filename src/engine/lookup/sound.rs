//! Reading keys so that one whose row the query cannot deal with fails alone.

use crate::engine::guard::Keys;
use crate::engine::refresh::Refresh;
use crate::model::{Error, Result, Retry};
use crate::source::Reading;

/// Queries to spend on finding the bad keys. It takes about twenty to find one among thousands.
const ATTEMPTS: usize = 100;

#[derive(Default)]
pub(super) struct Sorted {
    /// Keys, with a reading that has all their rows at hand.
    pub sound: Vec<(Keys, Reading)>,
    pub bad: Vec<(Vec<u8>, Error)>,
}

impl Refresh<'_> {
    /// Reads `keys`, and halves them wherever that fails of a row.
    pub(super) async fn read_sorted(&self, keys: Keys) -> Result<Sorted> {
        let (mut sorted, mut left, mut attempts) = (Sorted::default(), vec![keys], 0);
        while let Some(keys) = left.pop() {
            let mut reading = self.read_only(&keys, self.job.lookup.as_ref());
            attempts += 1;
            // Up to here, a failure has nothing to do with any key.
            reading.columns().await?;
            match reading.gather().await {
                Ok(()) => sorted.sound.push((keys, reading)),
                Err(error) if error.retry == Retry::Passing => return Err(error),
                Err(error) if keys.len() == 1 || attempts >= ATTEMPTS => {
                    sorted.bad.extend(keys.into_keys().map(|key| (key, error.clone())));
                }
                Err(_) => {
                    let (half, mut keys) = (keys.len() / 2, keys.into_iter());
                    left.extend([keys.by_ref().take(half).collect(), keys.collect()]);
                }
            }
        }
        Ok(sorted)
    }
}
