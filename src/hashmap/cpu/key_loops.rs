//! The loops over packed keys. Only they are compiled for each format.

use std::hint::select_unpredictable;
use std::ops::Range;

use crate::cpu::with_vectors;
use crate::hashmap::key::{Digest, KeyFormat, MAX_KEY_DIM, chunks, digest};

/// The recent keys that `link_repeats` remembers.
const RECENT_BITS: u32 = 11;
/// A stretch whose first keys, this many, seldom repeat is not worth searching further.
const TRIAL: usize = 512;

const RUN: usize = 16;

/// The range of rising offsets, if they are `RUN` with no gap, as where few keys are left out.
#[inline(always)]
fn as_run(offsets: &[u16]) -> Option<Range<usize>> {
    let [first, .., last] = *offsets.first_chunk::<RUN>()?;
    (usize::from(last - first) == RUN - 1).then(|| usize::from(first)..usize::from(first) + RUN)
}

/// Sets the flags at rising `offsets`, and clears the others.
pub fn flag_offsets(offsets: &[u16], flags: &mut [u8]) {
    flags.fill(0);
    for offsets in offsets.chunks(RUN) {
        match as_run(offsets) {
            Some(run) => flags[run].fill(1),
            None => offsets.iter().for_each(|&offset| flags[usize::from(offset)] = 1),
        }
    }
}

pub trait KeyLoops: Sync {
    fn digest(&self, keys: &[u8], bucket_count: usize, digests: &mut [Digest]);
    /// `offsets` rise.
    fn gather(&self, keys: &[u8], offsets: &[u16], gathered: &mut [u8]);
    /// A scan repeats each voxel many times, close together. This links such a repeat to an earlier
    /// offset, and every other key to its own, which it lists in `leads`. Returns their number. It
    /// may miss a repeat, and its links mean nothing if it lists every key.
    fn link_repeats(&self, keys: &[u8], links: &mut [u16], leads: &mut [u16]) -> usize;
}

struct Format<const ELEMENT_BYTES: usize, const DIM: usize>;

impl dyn KeyLoops {
    /// `digest`, of the keys at `offsets`.
    pub fn digest_at(
        &self,
        keys: &[u8],
        offsets: &[u16],
        bucket_count: usize,
        digests: &mut [Digest],
    ) {
        const BLOCK: usize = 128;
        let block = &mut [0; BLOCK * 8 * MAX_KEY_DIM];
        for (offsets, digests) in offsets.chunks(BLOCK).zip(digests.chunks_mut(BLOCK)) {
            self.gather(keys, offsets, block);
            self.digest(block, bucket_count, digests);
        }
    }
}

pub fn key_loops(format: KeyFormat) -> &'static dyn KeyLoops {
    fn by_dim<const ELEMENT_BYTES: usize>(dim: usize) -> &'static dyn KeyLoops {
        let loops: [&dyn KeyLoops; MAX_KEY_DIM] = [
            &Format::<ELEMENT_BYTES, 1>,
            &Format::<ELEMENT_BYTES, 2>,
            &Format::<ELEMENT_BYTES, 3>,
            &Format::<ELEMENT_BYTES, 4>,
            &Format::<ELEMENT_BYTES, 5>,
            &Format::<ELEMENT_BYTES, 6>,
        ];
        loops[dim - 1]
    }
    match format.element_bytes() {
        2 => by_dim::<2>(format.dim),
        4 => by_dim::<4>(format.dim),
        _ => by_dim::<8>(format.dim),
    }
}

impl<const ELEMENT_BYTES: usize, const DIM: usize> Format<ELEMENT_BYTES, DIM> {
    #[inline(always)]
    fn split(keys: &[u8]) -> &[[[u8; ELEMENT_BYTES]; DIM]] {
        keys.as_chunks().0.as_chunks().0
    }
}

impl<const ELEMENT_BYTES: usize, const DIM: usize> KeyLoops for Format<ELEMENT_BYTES, DIM> {
    fn digest(&self, keys: &[u8], bucket_count: usize, digests: &mut [Digest]) {
        with_vectors(
            #[inline(always)]
            |_| {
                for (key, out) in Self::split(keys).iter().zip(digests) {
                    *out = digest(key, bucket_count);
                }
            },
        );
    }

    fn gather(&self, keys: &[u8], offsets: &[u16], gathered: &mut [u8]) {
        let (keys, gathered) = (Self::split(keys), gathered.as_chunks_mut().0.as_chunks_mut().0);
        for (offsets, out) in offsets.chunks(RUN).zip(gathered.chunks_mut(RUN)) {
            if let Some(run) = as_run(offsets) {
                out[..RUN].copy_from_slice(&keys[run]);
            } else {
                offsets.iter().zip(out).for_each(|(&offset, out)| *out = keys[usize::from(offset)]);
            }
        }
    }

    fn link_repeats(&self, keys: &[u8], links: &mut [u16], leads: &mut [u16]) -> usize {
        const MIX: u64 = 0x9e37_79b9_7f4a_7c15;
        let keys = Self::split(keys);
        let (mut recent, mut count) = ([0u16; 1 << RECENT_BITS], 0);
        for (offset, (key, link)) in keys.iter().zip(links).enumerate() {
            if offset == TRIAL && count > TRIAL - TRIAL / 8 {
                leads[..keys.len()].iter_mut().enumerate().for_each(|(i, lead)| *lead = i as u16);
                return keys.len();
            }
            let own = chunks(key);
            let used = &own[..size_of_val(key).div_ceil(8)];
            let hash = used.iter().fold(0u64, |hash, chunk| (hash ^ chunk).wrapping_mul(MIX));
            let cell = &mut recent[(hash >> (64 - RECENT_BITS)) as usize];
            let earlier = std::mem::replace(cell, offset as u16);
            let theirs = chunks(&keys[usize::from(earlier)]);
            let same = used.iter().zip(theirs).fold(0, |bits, (a, b)| bits | (a ^ b)) == 0;
            *link = select_unpredictable(same, earlier, offset as u16);
            leads[count] = offset as u16;
            count += usize::from(*link == offset as u16);
        }
        count
    }
}
