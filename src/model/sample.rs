//! A few of a job's keys, from all over a run.

use super::{Entries, Words};

/// Every so manyth key. When there are too many, every other one goes and the step doubles.
#[derive(Debug)]
pub struct Sample {
    keys: Words,
    step: u64,
    offered: u64,
}

impl Default for Sample {
    fn default() -> Self {
        Self { keys: Words::default(), step: 1, offered: 0 }
    }
}

impl Sample {
    /// A job with more keys has at least half as many sampled.
    const MOST: usize = 64;

    pub fn offer(&mut self, entries: &Entries) {
        let (first, end) = (self.offered, self.offered + entries.len() as u64);
        while self.next() < end {
            if self.keys.len() == Self::MOST {
                self.keys = self.keys.iter().step_by(2).collect();
                self.step *= 2;
            }
            self.keys.push(entries.get((self.next() - first) as usize).key());
        }
        self.offered = end;
    }

    pub fn keys(&self) -> &Words {
        &self.keys
    }

    /// The ordinal of the next key to take.
    fn next(&self) -> u64 {
        self.keys.len() as u64 * self.step
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, ..crate::seeded() })]

        #[test]
        fn it_is_small_and_evenly_spread(batches in vec(1..300_u32, 1..20)) {
            let (mut sample, mut count) = (Sample::default(), 0_u32);
            for size in batches {
                let mut entries = Entries::default();
                (count..count + size).for_each(|key| entries.push(|words| words.push(&key.to_le_bytes())));
                sample.offer(&entries);
                count += size;
            }
            let taken: Vec<_> = sample.keys().iter().map(|key| u32::from_le_bytes(key.try_into().unwrap())).collect();
            prop_assert!((count.min(32)..=64).contains(&(taken.len() as u32)));
            prop_assert_eq!(taken, Vec::from_iter((0..count).step_by(sample.step as usize)));
        }
    }
}
