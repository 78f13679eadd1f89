//! Key formats and the hash function. `kernels/hashmap/key.cuh` computes the same digests.

use std::ops::Range;

use anyhow::{Result, bail, ensure};
use bytemuck::{Pod, Zeroable};
use tch::Kind;

use super::layout::BUCKET_SLOTS;
use crate::cuda::shared_constants;

pub const MAX_KEY_DIM: usize = 6;

shared_constants! {
    /// The most 32-bit words of a key that a digest holds exactly.
    pub const INLINE_WORDS: usize = 3;
    /// The lowest bits of this many last axes stay out of the hash. They pick a bucket within a
    /// group, so nearby voxels lie side by side in memory without crowding one bucket.
    const LOCAL_AXES: usize = 1;
    pub const GROUP_BUCKETS: usize = 1 << LOCAL_AXES;
    const MIX_CHUNK: u64 = 0x9e37_79b9_7f4a_7c15;
    const MIX_FINAL: u64 = 0xd6e8_feb8_6659_fd93;
    const MIX_SECOND_WORD: u32 = 0x85eb_ca6b;
    const MIX_THIRD_WORD: u32 = 0xc2b2_ae35;
}

#[derive(Clone, Copy)]
pub struct KeyFormat {
    pub kind: Kind,
    pub dim: usize,
}

impl KeyFormat {
    /// `names` are the arguments that gave the dtype and the width.
    pub fn new(dtype: &str, dim: i64, names: [&str; 2]) -> Result<Self> {
        let kind = match dtype {
            "int16" => Kind::Int16,
            "int32" => Kind::Int,
            "int64" => Kind::Int64,
            _ => bail!("{} must be int16, int32 or int64, got {dtype}", names[0]),
        };
        ensure!(
            (1..=MAX_KEY_DIM as i64).contains(&dim),
            "{} must be 1 to {MAX_KEY_DIM}, got {dim}",
            names[1]
        );
        Ok(Self { kind, dim: dim as usize })
    }

    pub fn element_bytes(self) -> usize {
        self.kind.elt_size_in_bytes()
    }

    pub fn bytes(self) -> usize {
        self.element_bytes() * self.dim
    }

    pub fn words(self) -> usize {
        self.bytes().div_ceil(4)
    }

    /// A different small number for each format.
    pub fn number(self) -> usize {
        (self.element_bytes() / 4) * MAX_KEY_DIM + self.dim - 1
    }

    /// Those of packed `keys` that are at `positions`.
    pub fn slice<'a>(self, keys: &'a [u8], positions: &Range<usize>) -> &'a [u8] {
        &keys[positions.start * self.bytes()..positions.end * self.bytes()]
    }
}

/// All that a backend needs to place a key. After its first word it is laid out as a flat slot.
#[repr(C, align(16))]
#[derive(Clone, Copy, Default)]
pub struct Digest {
    /// The slot of a flat table whose flag says that such a key passed its home bucket.
    place: u32,
    /// A fingerprint. With `rest`, it identifies a key of up to `INLINE_WORDS` words exactly.
    pub tag: u32,
    /// The second and third words of such a key.
    pub rest: [u32; 2],
}

// SAFETY: a digest is integers, with no padding.
unsafe impl Zeroable for Digest {}
// SAFETY: as above.
unsafe impl Pod for Digest {}

impl Digest {
    #[inline(always)]
    pub fn home(&self) -> usize {
        self.place as usize / BUCKET_SLOTS
    }

    /// The slot with this key's flag, in any bucket.
    #[inline(always)]
    pub fn flag_slot(&self) -> usize {
        self.place as usize % BUCKET_SLOTS
    }
}

/// A key's bytes, and zeros after them.
#[inline(always)]
pub fn chunks<const ELEMENT_BYTES: usize, const DIM: usize>(
    key: &[[u8; ELEMENT_BYTES]; DIM],
) -> [u64; MAX_KEY_DIM] {
    let mut chunks = [0u64; MAX_KEY_DIM];
    for (chunk, bytes) in chunks.iter_mut().zip(key.as_flattened().chunks(8)) {
        let mut padded = [0; 8];
        padded[..bytes.len()].copy_from_slice(bytes);
        *chunk = u64::from_le_bytes(padded);
    }
    chunks
}

/// `bucket_count` is a multiple of `GROUP_BUCKETS`.
#[inline(always)]
pub fn digest<const ELEMENT_BYTES: usize, const DIM: usize>(
    key: &[[u8; ELEMENT_BYTES]; DIM],
    bucket_count: usize,
) -> Digest {
    let (mut chunks, group_count) = (chunks(key), u64::from((bucket_count / GROUP_BUCKETS) as u32));
    let words = [chunks[0] as u32, (chunks[0] >> 32) as u32, chunks[1] as u32];

    let mut local = 0;
    for axis in (DIM.saturating_sub(LOCAL_AXES)..DIM).rev() {
        let bit = 8 * ELEMENT_BYTES * axis;
        local = 2 * local + (chunks[bit / 64] >> (bit % 64)) as u32 % 2;
        chunks[bit / 64] &= !(1 << (bit % 64));
    }
    let mut hash = MIX_FINAL;
    for chunk in &chunks[..size_of_val(key).div_ceil(8)] {
        hash = (hash ^ chunk).wrapping_mul(MIX_CHUNK);
        hash ^= hash >> 32;
    }
    hash = hash.wrapping_mul(MIX_FINAL);

    let tag = if size_of_val(key) <= 4 * INLINE_WORDS {
        // Given the other two words this is one-to-one in the first, and it varies on any plane.
        (words[0].wrapping_add(words[1].wrapping_mul(MIX_SECOND_WORD)))
            .wrapping_add(words[2].wrapping_mul(MIX_THIRD_WORD))
    } else {
        (hash as u32).wrapping_add(local)
    };
    let group = (((hash >> 32) * group_count) >> 32) as u32;
    let seat = (local ^ (hash >> 29) as u32) % GROUP_BUCKETS as u32;
    Digest {
        place: (group * GROUP_BUCKETS as u32 + seat) * BUCKET_SLOTS as u32 + (hash as u32 >> 30),
        tag,
        rest: [words[1], words[2]],
    }
}
