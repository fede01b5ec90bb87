//! Bloom filters: their size, their bits, and the two ways to lay them out. docs/bloom.md has both.

use std::f64::consts::LN_2;
use std::time::Duration;

use murmur2::murmur64a;
use serde::{Deserialize, Serialize};
use sha1::{Digest, Sha1};
use utoipa::ToSchema;

use super::{Error, Result};

/// The settings of a `bloom` job.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Filter {
    pub format: Format,
    pub error_rate: f64,
    pub capacity: Option<u64>,
    /// The longest time from an item's `add` to the commit of its row.
    #[serde(skip)]
    pub grace: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Bitmap,
    RedisBloom,
}

/// What a rebuild made.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct FilterReport {
    pub members: u64,
    pub capacity: u64,
    pub bytes: u64,
    /// The share of made-up items that it calls present.
    pub false_positive_rate: f64,
}

/// All that decides which bits an item has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub format: Format,
    /// A multiple of 64.
    pub bits: u64,
    pub hashes: u32,
}

const MAGIC: &[u8] = b"PHBF\x01";

impl Filter {
    /// Redis's longest string, less the header.
    const MOST_BITS: u64 = (1 << 32) - 8 * Format::BITMAP_HEADER as u64;
    const LEAST_CAPACITY: u64 = 1000;

    /// The capacity for this many members. One that is set gives way when they outgrow it.
    pub fn capacity_for(&self, members: u64) -> u64 {
        let roomy = (members + members.div_ceil(4)).max(Self::LEAST_CAPACITY);
        self.capacity.filter(|capacity| *capacity >= members).unwrap_or(roomy)
    }

    /// Fails if no cache could hold it.
    pub fn shape(&self, capacity: u64) -> Result<Shape> {
        let (items, rate) = (capacity as f64, self.error_rate);
        let (bits, hashes) = match self.format {
            Format::RedisBloom => {
                (items * self.bits_an_item(), (LN_2 * self.bits_an_item()).ceil())
            }
            Format::Bitmap => {
                let hashes = (-rate.log2()).round().clamp(1.0, 255.0);
                // The 2% is for chance in how full it gets. And two items with one pair of hashes
                // share every bit, which the pairs of a small filter must be too many for.
                let bits = 1.02 * -hashes * items / (-rate.powf(hashes.recip())).ln_1p();
                (bits.max((50.0 * items / rate).sqrt()), hashes)
            }
        };
        if bits > Self::MOST_BITS as f64 {
            let message =
                format!("a filter for {capacity} items at {rate} would be larger than 512 MiB");
            return Err(Error::permanent(message)
                .help("raise `error_rate`, or split the items over several jobs"));
        }
        Ok(Shape {
            format: self.format,
            bits: (bits as u64).max(1).next_multiple_of(64),
            hashes: hashes as u32,
        })
    }

    /// What comes before the bits. `build` tells this bitmap from every other.
    pub fn header(&self, shape: Shape, capacity: u64, members: u64, build: u64) -> Vec<u8> {
        match self.format {
            Format::Bitmap => {
                let numbers = [shape.bits, build, 0].map(u64::to_be_bytes).concat();
                [MAGIC, &[shape.hashes as u8, 0, 0], &numbers].concat()
            }
            Format::RedisBloom => {
                // One filter; sizes not rounded, and hashes of 64 bits; each further one twice as large.
                let chain = [1, 0b101, 2].map(u32::to_le_bytes).concat();
                let sizes = [shape.bits / 8, shape.bits, members].map(u64::to_le_bytes).concat();
                let rates = [self.first_rate(), self.bits_an_item()].map(f64::to_le_bytes).concat();
                let (members, hashes) = (members.to_le_bytes(), shape.hashes.to_le_bytes());
                [&members, &chain[..], &sizes, &rates, &hashes, &capacity.to_le_bytes(), &[0]]
                    .concat()
            }
        }
    }

    /// RedisBloom gives its first filter half the rate, and keeps the rest for those that adds may
    /// make it grow. It takes no rate above a quarter.
    fn first_rate(&self) -> f64 {
        self.error_rate.min(0.25) / 2.0
    }

    fn bits_an_item(&self) -> f64 {
        // The square of ln 2, to as many digits as RedisBloom has.
        -self.first_rate().ln() / 0.480_453_013_918_201
    }
}

impl Format {
    pub const BITMAP_HEADER: usize = 32;
    const REDISBLOOM_HEADER: usize = 73;

    pub fn header_length(self) -> usize {
        match self {
            Self::Bitmap => Self::BITMAP_HEADER,
            Self::RedisBloom => Self::REDISBLOOM_HEADER,
        }
    }
}

impl Shape {
    /// That of a filter with this header. RedisBloom's has none once it has grown.
    pub fn of_header(format: Format, header: &[u8]) -> Option<Self> {
        let word = |at: usize| header[at..at + 8].try_into().unwrap_or_default();
        let (bits, hashes) = match format {
            _ if header.len() != format.header_length() => return None,
            Format::Bitmap if header.starts_with(MAGIC) => {
                (u64::from_be_bytes(word(8)), header[5].into())
            }
            Format::RedisBloom if header[12] & 0b101 == 0b101 && header[72] == 0 => {
                (u64::from_le_bytes(word(28)), u64::from_le_bytes(word(60)) as u32)
            }
            _ => return None,
        };
        (bits > 0 && bits % 64 == 0 && (1..=255).contains(&hashes)).then_some(Self {
            format,
            bits,
            hashes,
        })
    }

    /// Appends the numbers of `item`'s bits, as if the lowest bit of a byte came first.
    #[inline]
    fn locate(self, item: &[u8], out: &mut Vec<u64>) {
        let Self { bits, hashes, .. } = self;
        match self.format {
            Format::Bitmap => {
                let digest = Sha1::digest(item);
                // 48 bits each, since Lua's numbers are exact only up to 53.
                let part = |at: usize| {
                    (u64::from_be_bytes(digest[at..at + 8].try_into().unwrap_or_default()) >> 16)
                        % bits
                };
                let (mut bit, mut step) = (part(0), part(6));
                let wrap = |sum: u64| {
                    if sum < bits {
                        sum
                    } else if sum < 2 * bits {
                        sum - bits
                    } else {
                        sum % bits
                    }
                };
                for round in 1..=u64::from(hashes) {
                    out.push(bit ^ 7);
                    (bit, step) = (wrap(bit + step), wrap(step + round));
                }
            }
            Format::RedisBloom => {
                let first = murmur64a(item, 0xc6a4_a793_5bd1_e995);
                let step = murmur64a(item, first);
                out.extend(
                    (0..u64::from(hashes))
                        .map(|round| first.wrapping_add(round.wrapping_mul(step)) % bits),
                );
            }
        }
    }
}

/// A filter in memory.
pub struct Bits {
    shape: Shape,
    bytes: Vec<u8>,
}

impl Bits {
    pub fn empty(shape: Shape) -> Self {
        Self { shape, bytes: vec![0; (shape.bits / 8) as usize] }
    }

    pub fn of_bytes(shape: Shape, bytes: Vec<u8>) -> Option<Self> {
        (bytes.len() as u64 == shape.bits / 8).then_some(Self { shape, bytes })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn insert<'a>(&mut self, items: impl Iterator<Item = &'a [u8]>) {
        let (mut items, mut located) = (items.peekable(), Vec::new());
        while items.peek().is_some() {
            // With the places at hand, the processor waits for many bytes of memory at once.
            items.by_ref().take(64).for_each(|item| self.shape.locate(item, &mut located));
            located.drain(..).for_each(|bit| self.bytes[(bit / 8) as usize] |= 1 << (bit % 8));
        }
    }

    pub fn contains(&self, item: &[u8]) -> bool {
        let mut located = Vec::with_capacity(self.shape.hashes as usize);
        self.shape.locate(item, &mut located);
        located.into_iter().all(|bit| self.bytes[(bit / 8) as usize] & (1 << (bit % 8)) != 0)
    }

    /// Adds the items of `other`, which has the same shape.
    pub fn merge(&mut self, other: &Self) {
        self.bytes.iter_mut().zip(&other.bytes).for_each(|(ours, theirs)| *ours |= theirs);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    fn filter(format: Format, error_rate: f64) -> Filter {
        Filter { format, error_rate, capacity: None, grace: Duration::ZERO }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 24, ..crate::seeded() })]

        #[test]
        fn filled_to_capacity_it_denies_no_member_and_errs_at_most_15_per_cent_too_often(
            format in select(&[Format::Bitmap, Format::RedisBloom]),
            rate in select(&[0.9, 0.3, 0.1, 0.03, 0.01]),
            capacity in 1000..20_000_u64,
            first in 0..1_u64 << 40,
        ) {
            let filter = filter(format, rate);
            let shape = filter.shape(capacity).unwrap();
            prop_assert_eq!(Shape::of_header(format, &filter.header(shape, capacity, 1, 2)), Some(shape));
            let mut bits = Bits::empty(shape);
            let items: Vec<_> = (first..first + capacity).map(|id| id.to_string()).collect();
            bits.insert(items.iter().map(String::as_bytes));
            prop_assert!(items.iter().all(|item| bits.contains(item.as_bytes())));
            let probes = (1500.0 / rate) as u64;
            let wrong = (0..probes).filter(|n| bits.contains((first + capacity + n).to_string().as_bytes())).count();
            prop_assert!(wrong as f64 <= 1.15 * rate * probes as f64, "{wrong} of {probes}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_damaged_header_is_refused_or_has_a_shape_that_can_be_used(
            format in select(&[Format::Bitmap, Format::RedisBloom]),
            damage in prop::collection::vec((0..73_usize, any::<u8>()), 0..4),
            length in prop::option::weighted(0.2, 0..80_usize),
        ) {
            let filter = filter(format, 0.01);
            let whole = filter.shape(1000).unwrap();
            let mut header = filter.header(whole, 1000, 1, 2);
            damage.iter().for_each(|(at, byte)| header[at % format.header_length()] = *byte);
            header.resize(length.unwrap_or(header.len()), 0);
            let shape = Shape::of_header(format, &header);
            prop_assert!(shape.is_none() || header.len() == format.header_length());
            prop_assert!(shape.is_none_or(|shape| (1..=255).contains(&shape.hashes)), "{shape:?}");
            if let Some(mut bits) = shape.and_then(|shape| Bits::of_bytes(shape, vec![0; whole.bits as usize / 8])) {
                prop_assert!(!bits.contains(b"7"));
                bits.insert([&b"7"[..]].into_iter());
                prop_assert!(bits.contains(b"7"));
            }
        }
    }

    #[test]
    fn sizes_are_right_past_32_bits_and_refused_past_what_redis_holds() {
        for format in [Format::Bitmap, Format::RedisBloom] {
            let usual = filter(format, 0.001);
            assert!(usual.shape(usual.capacity_for(200_000_000)).unwrap().bits > 1 << 31);
            assert!(
                (3_354_000_000..3_900_000_000)
                    .contains(&filter(format, 0.01).shape(350_000_000).unwrap().bits)
            );
            assert!(filter(format, 0.01).shape(1_000_000_000).is_err());
            assert!(usual.shape(u64::MAX).is_err());
        }
    }
}
