//! A source's limit on rows a second, shared by all of its queries.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// Rows are paid for after they are read, this much time's worth at once. So each query under way
/// can be ahead by that much.
const STEP: Duration = Duration::from_millis(10);
/// Unused time counts for this long, so that fetching and late timers do not lower the rate.
const CREDIT: Duration = Duration::from_millis(30);
const LARGEST_STEP: usize = 10_000;

#[derive(Debug, Default)]
pub(super) struct Throttle(Mutex<Account>);

#[derive(Debug, Default)]
struct Account {
    rows_per_second: Option<u64>,
    /// When all rows so far will have been paid for.
    paid_at: Option<Instant>,
}

impl Throttle {
    /// It holds for the queries under way too.
    pub fn set(&self, rows_per_second: Option<u64>) {
        self.0.lock().rows_per_second = rows_per_second;
    }

    /// How many rows to read before paying, if there is a limit.
    pub fn step(&self) -> Option<usize> {
        let rows = self.0.lock().rows_per_second? as f64 * STEP.as_secs_f64();
        Some((rows as usize).clamp(1, LARGEST_STEP))
    }

    /// Notes that `rows` were read. Returns when more may be, if there is a limit.
    pub fn charge(&self, rows: usize, now: Instant) -> Option<Instant> {
        let mut account = self.0.lock();
        let cost = Duration::from_secs_f64(rows as f64 / account.rows_per_second? as f64);
        let from = account.paid_at.max(now.checked_sub(CREDIT)).unwrap_or(now);
        Some(*account.paid_at.insert(from + cost))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, ..crate::seeded() })]

        #[test]
        fn any_number_of_readers_get_the_rate_between_them(
            rate in 20..2_000_000_u64, readers in 1..5_usize, fetch_ms in 0..9_u64, idle in 0..100_u64,
        ) {
            let throttle = Throttle::default();
            throttle.set(Some(rate));
            let step = throttle.step().unwrap();
            let start = Instant::now() + Duration::from_secs(idle);
            let (mut ready, mut rows) = (vec![start; readers], 0);
            while let Some(next) = ready.iter_mut().min().filter(|next| **next < start + Duration::from_secs(10)) {
                let fetched = *next + Duration::from_millis(fetch_ms / 2);
                *next = throttle.charge(step, fetched).unwrap().max(fetched);
                rows += step as u64;
            }
            prop_assert!((rate * 99..=rate * 103).contains(&(rows * 10)), "{rows}");
        }
    }
}
