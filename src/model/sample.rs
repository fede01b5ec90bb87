//! A few of a job's keys, or of a filter's items, from all over a run.

use super::Words;

/// Every so manyth key. When there are too many, every other one goes and the step doubles.
#[derive(Debug)]
pub struct Sample {
    keys: Words,
    most: usize,
    step: u64,
    offered: u64,
}

impl Sample {
    /// Of more than `most` keys, which is even, it has at least half as many.
    pub fn of(most: usize) -> Self {
        Self { keys: Words::default(), most, step: 1, offered: 0 }
    }

    #[inline]
    pub fn offer(&mut self, key: &[u8]) {
        if self.offered == self.keys.len() as u64 * self.step {
            if self.keys.len() == self.most {
                self.keys = self.keys.iter().step_by(2).collect();
                self.step *= 2;
            }
            self.keys.push(key);
        }
        self.offered += 1;
    }

    /// Call after the last offer.
    pub fn retain(&mut self, keep: impl Fn(&[u8]) -> bool) {
        self.keys = self.keys.iter().filter(|key| keep(key)).collect();
    }

    pub fn offered(&self) -> u64 {
        self.offered
    }

    pub fn keys(&self) -> &Words {
        &self.keys
    }
}

#[cfg(test)]
mod tests {

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, ..crate::seeded() })]

        #[test]
        fn it_is_small_and_evenly_spread(count in 0..5000_u32) {
            let mut sample = Sample::of(64);
            (0..count).for_each(|key| sample.offer(&key.to_le_bytes()));
            let taken: Vec<_> = sample.keys().iter().map(|key| u32::from_le_bytes(key.try_into().unwrap())).collect();
            prop_assert!((count.min(32)..=64).contains(&(taken.len() as u32)));
            prop_assert_eq!(taken, Vec::from_iter((0..count).step_by(sample.step as usize)));
        }
    }
}
