//! Where things lie in `table`, a vector of 32-bit words. All zeros is an empty map.
//!
//! ```text
//! header | free rows | slots | extra
//! ```
//!
//! The header and the free rows are the heap. Stored maps are rebuilt from the heap and the key
//! buffer alone, so those two sections must never change; the others may, and so may the length.
//! Its parity is always the backend. A new layout must take lengths of its own, by which the
//! operators know a table that was not rebuilt.

use std::ops::Range;

use anyhow::{Result, bail};

use super::key::{GROUP_BUCKETS, INLINE_WORDS, KeyFormat};
use crate::cuda::shared_constants;

/// A row plus a position in a batch must fit in 31 bits.
pub const MAX_CAPACITY: usize = 1_000_000_000;
pub const MAX_BATCH: usize = 1_000_000_000;

const _: () = assert!(MAX_CAPACITY + MAX_BATCH < (VALUE_MASK - MAX_MARKS) as usize);

const LINE_WORDS: usize = 32;
/// The keys for each head slab of a full map. Then 7% of chains need a second slab.
const KEYS_PER_CHAIN: usize = 24;

shared_constants! {
    /// Header word: no row from here on has been handed out.
    pub const HIGH_WATER: usize = 0;
    /// Header word: the height of the stack of free rows.
    pub const FREE_COUNT: usize = 1;
    /// Header word: the batches refused, up to `i32::MAX`.
    pub const REFUSALS: usize = 2;
    /// Header word: the keys of CUDA's erases since a flat table's marks were last wiped.
    pub const MARKS: usize = 3;
    /// Header word: the slots that a flat CUDA insert has claimed so far. Between calls it is zero,
    /// which saves the insert a launch to clear it.
    pub const CLAIMS: usize = 4;
    pub const HEADER_WORDS: usize = 32;

    pub const BUCKET_SLOTS: usize = 4;
    /// In a flat slot's state: a key with this `flag_slot` passed the bucket, so its search goes on.
    pub const OVERFLOWED: u32 = 1 << 31;
    /// The rest of a flat slot's state: a row plus one. Zero is empty, and so is an old mark.
    pub const VALUE_MASK: u32 = OVERFLOWED - 1;
    /// An erase leaves marks, counting down from `VALUE_MASK`, and wipes them all once they pass
    /// this many. So old marks stay above any row plus a position.
    pub const MAX_MARKS: u32 = 1 << 27;
    /// A search longer than this checks that the flags it follows have counts behind them.
    pub const TRUSTED_STEPS: usize = 8;

    pub const SLAB_WORDS: usize = 32;
    /// The word after a slab's entries is the number of the next slab, or 0.
    pub const SLAB_ENTRIES: usize = SLAB_WORDS - 1;
    /// Set in an entry that holds a row; clear in one that holds a position in the current batch.
    pub const SETTLED: u32 = 1 << 31;
    /// In a head slab's last word: a thread is compacting the chain.
    pub const CHAIN_LOCKED: u32 = 1 << 31;
    /// Spreads a digest's tag into the high bits, which an entry keeps.
    pub const MIX_FINGERPRINT: u32 = 0x9e37_79b1;
    /// A memory block's bitmap has a word for each lane of a warp.
    pub const BLOCK_BITMAP_WORDS: usize = 32;
}

pub const SUPERBLOCK_BITMAP_WORDS: usize = 4 * BLOCK_BITMAP_WORDS;

#[derive(Clone, Copy, PartialEq)]
pub enum Backend {
    Flat,
    Slab,
}

impl Backend {
    pub fn parse(name: &str) -> Result<Self> {
        match name {
            "flat" => Ok(Self::Flat),
            "slab" => Ok(Self::Slab),
            _ => bail!("backend must be \"flat\" or \"slab\", got {name:?}"),
        }
    }

    pub fn of_table(length: usize) -> Self {
        if length.is_multiple_of(2) { Self::Flat } else { Self::Slab }
    }
}

/// A flat slot is a state and a tag, then the rest of a key of two or three words.
fn flat_slot_words(format: KeyFormat) -> usize {
    if (2..=INLINE_WORDS).contains(&format.words()) { 4 } else { 2 }
}

/// The low bits of a slab entry that the numbers up to `count` need.
pub fn low_mask(count: usize) -> u32 {
    (count as u32 + 1).next_power_of_two() - 1
}

/// `(base, slope)` of a table's length, `base + 2 * (slope * capacity / 64)`. In that form the
/// fakes can evaluate it for a symbolic capacity. Its parity is the backend, and it differs between
/// key formats, so that a table with another map's key buffer is noticed.
fn length_terms(backend: Backend, format: KeyFormat) -> (usize, usize) {
    // The slope is in words for 32 rows, and the base covers the header and all rounding.
    let (base, slope) = match backend {
        Backend::Flat => (128, 32 + 16 * (BUCKET_SLOTS * flat_slot_words(format) + 1)),
        Backend::Slab => (321, 108),
    };
    (base + 2 * format.number(), slope)
}

#[cfg(feature = "python")]
pub fn table_length_terms(backend: &str, key_dtype: &str, key_dim: i64) -> Result<(usize, usize)> {
    let format = KeyFormat::new(key_dtype, key_dim, ["key_dtype", "key_dim"])?;
    Ok(length_terms(Backend::parse(backend)?, format))
}

/// The sections of a table, in words.
#[derive(Clone)]
pub struct Layout {
    pub backend: Backend,
    pub format: KeyFormat,
    pub capacity: usize,
    pub bucket_count: usize,
    /// The slabs that follow the head slabs; 0 for a flat table.
    pub pool_size: usize,
    /// Flat: the buckets. Slab: the head slabs, then the pool.
    pub slots: Range<usize>,
    /// Flat: for each bucket, how many keys passed it. Slab: the pool's bitmaps.
    pub extra: Range<usize>,
    pub length: usize,
}

impl Layout {
    pub fn new(backend: Backend, format: KeyFormat, capacity: usize) -> Self {
        let (bucket_count, pool_size, slot_words, extra_words) = match backend {
            Backend::Flat => {
                let buckets = (2 * capacity / BUCKET_SLOTS + 1).next_multiple_of(GROUP_BUCKETS);
                (buckets, 0, buckets * BUCKET_SLOTS * flat_slot_words(format), buckets)
            }
            Backend::Slab => {
                // Only a chain's last slab is partly filled, so k entries take fewer than k / 31
                // slabs beyond its head. Hence this pool holds `capacity` entries in any buckets,
                // settled or not, and a batch that exhausts it has more new keys than fit.
                let pool = capacity / SLAB_ENTRIES + 1;
                let heads = (capacity / KEYS_PER_CHAIN + 1).next_multiple_of(GROUP_BUCKETS);
                let bitmaps = pool.div_ceil(32).next_multiple_of(SUPERBLOCK_BITMAP_WORDS);
                (heads, pool, (heads + pool) * SLAB_WORDS, bitmaps)
            }
        };
        let start = (HEADER_WORDS + capacity).next_multiple_of(LINE_WORDS);
        let slots = start..start + slot_words;
        let extra = slots.end..slots.end + extra_words;
        let (base, slope) = length_terms(backend, format);
        let length = base + 2 * (slope * capacity / 64);
        Self { backend, format, capacity, bucket_count, pool_size, slots, extra, length }
    }

    /// The words of a flat bucket, or of a slab.
    pub fn bucket_words(&self) -> usize {
        match self.backend {
            Backend::Flat => BUCKET_SLOTS * flat_slot_words(self.format),
            Backend::Slab => SLAB_WORDS,
        }
    }

    /// The start of `slots`: the buckets, or the head slabs.
    pub fn homes(&self) -> Range<usize> {
        self.slots.start..self.slots.start + self.bucket_count * self.bucket_words()
    }

    pub fn heap(&self) -> Range<usize> {
        0..HEADER_WORDS + self.capacity
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sections_fit_the_length_and_the_length_names_the_backend() {
        let capacities =
            (0..5000).chain((12..30).map(|bits| (1 << bits) - 1)).chain([MAX_CAPACITY]);
        for capacity in capacities {
            for (dtype, dim) in [("int16", 1), ("int32", 3), ("int64", 6)] {
                let format = KeyFormat::new(dtype, dim, ["", ""]).unwrap();
                for backend in [Backend::Flat, Backend::Slab] {
                    let layout = Layout::new(backend, format, capacity);
                    assert!(layout.extra.end <= layout.length, "{dtype} x {dim}, {capacity}");
                    assert!(Backend::of_table(layout.length) == backend);
                    assert!(Layout::new(backend, format, capacity + 1).length > layout.length);
                }
            }
        }
    }
}
