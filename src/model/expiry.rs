//! How long keys live, and how their ends are spread so that they do not come together.

use std::time::Duration;

use super::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expiry {
    Never,
    /// Each key lives for `ttl` and some share of `jitter`.
    After {
        ttl: Duration,
        jitter: Duration,
    },
}

/// What one key gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ttl {
    Never,
    Millis(u64),
}

impl Ttl {
    /// 0 for never.
    pub fn millis(self) -> u64 {
        match self {
            Self::Never => 0,
            Self::Millis(millis) => millis,
        }
    }
}

impl Expiry {
    /// Past this, a larger group saves Redis nothing more.
    const LARGEST_GROUP: u64 = 256;

    /// How long each key lives at least, if it expires.
    pub fn shortest(self) -> Option<Duration> {
        match self {
            Self::Never => None,
            Self::After { ttl, .. } => Some(ttl),
        }
    }

    /// For keys written `now` that must outlive `end`. The jitter comes after that.
    #[must_use]
    pub fn outliving(self, end: Option<Time>, now: Time) -> Self {
        match (self, end.and_then(|end| (end - now).to_std().ok())) {
            // A TTL is cut to whole milliseconds.
            (Self::After { ttl, jitter }, Some(left)) => {
                Self::After { ttl: ttl.max(left + Duration::from_millis(1)), jitter }
            }
            _ => self,
        }
    }

    /// The TTL of the key that comes `ordinal`th in a run.
    ///
    /// Neighbours share one, so that a single `MSETEX` can write them. A group is at most 1% of
    /// the keys before it, and so of the job, whose size need not be known. Steps of the golden
    /// ratio spread any number of groups evenly; `seed` says where they start.
    pub fn ttl(self, ordinal: u64, seed: u64) -> Ttl {
        /// 2^64 divided by the golden ratio.
        const STEP: u64 = 0x9E37_79B9_7F4A_7C15;
        let Self::After { ttl, jitter } = self else { return Ttl::Never };
        // Ordinals below 200 stand alone; each doubling after that adds 100 groups.
        let doublings = (ordinal / 100).clamp(1, Self::LARGEST_GROUP).ilog2();
        let group = (ordinal >> doublings) + 100 * u64::from(doublings);
        let share = group.wrapping_mul(STEP).wrapping_add(seed);
        let extra = (u128::from(share) * (jitter.as_millis() + 1)) >> 64;
        Ttl::Millis(u64::try_from(ttl.as_millis() + extra).unwrap_or(u64::MAX))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn keys_end_evenly_and_at_most_one_in_a_hundred_together(keys in 100..40_000_u64, seed: u64) {
            let hour = Duration::from_secs(3600);
            let (mut together, mut tenths) = (HashMap::new(), [0; 10]);
            for ordinal in 0..keys {
                let ttl = Expiry::After { ttl: hour, jitter: hour }.ttl(ordinal, seed);
                let Ttl::Millis(millis @ 3_600_000..=7_200_000) = ttl else { panic!("{ttl:?}") };
                *together.entry(millis).or_insert(0) += 1;
                tenths[((millis - 3_600_000) / 360_001) as usize] += 1;
            }
            prop_assert!(together.values().all(|count| count * 100 <= keys));
            prop_assert!(tenths.iter().all(|count| (7 * keys..=13 * keys).contains(&(count * 100))));
        }
    }
}
