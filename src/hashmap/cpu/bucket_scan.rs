//! Comparing all slots of a flat bucket, or all entries of a slab, with a key at once.

use crate::hashmap::key::Digest;
use crate::hashmap::layout::{SLAB_WORDS, VALUE_MASK};

pub trait Compare: Copy + Sync {
    /// A bit for each word of a slab: whether its bits under `mask` are `wanted`.
    fn entries(self, slab: &[u32; SLAB_WORDS], mask: u32, wanted: u32) -> u32;

    /// A bit for each of a bucket's 8 or 16 words: whether a state's value is from 1 to
    /// `highest_value`, and whether any other word equals the digest's.
    fn words<const WORDS: usize>(
        self,
        bucket: &[u32; WORDS],
        digest: &Digest,
        highest_value: u32,
    ) -> u32;

    /// Runs `work` in a function of its own, where a rare case takes no registers from a loop.
    fn apart<T>(self, work: impl FnOnce() -> T) -> T;
}

/// For any processor.
#[derive(Clone, Copy)]
pub struct Scalar;

impl Compare for Scalar {
    #[inline(never)]
    fn apart<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }

    #[inline(always)]
    fn entries(self, slab: &[u32; SLAB_WORDS], mask: u32, wanted: u32) -> u32 {
        (0..SLAB_WORDS).fold(0, |bits, i| bits | u32::from(slab[i] & mask == wanted) << i)
    }

    #[inline(always)]
    fn words<const WORDS: usize>(
        self,
        bucket: &[u32; WORDS],
        digest: &Digest,
        highest_value: u32,
    ) -> u32 {
        let own = [0, digest.tag, digest.rest[0], digest.rest[1]];
        bucket.iter().enumerate().fold(0, |bits, (i, &word)| {
            let passes = match i % (WORDS / 4) {
                0 => (word & VALUE_MASK).wrapping_sub(1) < highest_value,
                place => word == own[place],
            };
            bits | u32::from(passes) << i
        })
    }
}

/// The comparison that is better than `Scalar`, if the processor has one.
#[cfg(target_arch = "x86_64")]
pub fn best() -> Option<avx2::Avx2> {
    avx2::Avx2::detect()
}

#[cfg(not(target_arch = "x86_64"))]
pub fn best() -> Option<std::convert::Infallible> {
    None
}

/// Evaluates `$body`, compiled for the best `Compare` that the processor has. Code that it calls
/// must be inlined to share in that.
macro_rules! with_compare {
    (|$compare:ident| $body:expr) => {
        match crate::hashmap::cpu::bucket_scan::best() {
            #[cfg(target_arch = "x86_64")]
            Some($compare) => $compare.run(
                #[inline(always)]
                || $body,
            ),
            _ => {
                let $compare = crate::hashmap::cpu::bucket_scan::Scalar;
                $body
            }
        }
    };
}
pub(super) use with_compare;

#[cfg(target_arch = "x86_64")]
pub mod avx2 {
    use std::arch::x86_64::*;

    use super::{Compare, Digest, SLAB_WORDS, VALUE_MASK};
    use crate::cpu::{Vectors, with_vectors};

    /// Proof that the processor has AVX2, BMI1 and POPCNT.
    #[derive(Clone, Copy)]
    pub struct Avx2(());

    impl Avx2 {
        pub fn detect() -> Option<Self> {
            (with_vectors(Vectors::has_avx2) && is_x86_feature_detected!("bmi1"))
                .then_some(Self(()))
        }

        pub fn run<T>(self, work: impl FnOnce() -> T) -> T {
            #[target_feature(enable = "avx2,bmi1,popcnt")]
            fn compiled_for_it<T>(work: impl FnOnce() -> T) -> T {
                work()
            }
            // SAFETY: `self` proves that the processor has these.
            unsafe { compiled_for_it(work) }
        }
    }

    impl Compare for Avx2 {
        #[cold]
        #[inline(never)]
        fn apart<T>(self, work: impl FnOnce() -> T) -> T {
            self.run(work)
        }

        #[inline(always)]
        fn entries(self, slab: &[u32; SLAB_WORDS], mask: u32, wanted: u32) -> u32 {
            // SAFETY: `self` proves that the processor has AVX2.
            unsafe { entries(slab, mask, wanted) }
        }

        #[inline(always)]
        fn words<const WORDS: usize>(
            self,
            bucket: &[u32; WORDS],
            digest: &Digest,
            highest_value: u32,
        ) -> u32 {
            // SAFETY: `self` proves that the processor has AVX2.
            unsafe { words(bucket, digest, highest_value) }
        }
    }

    #[target_feature(enable = "avx2")]
    #[inline]
    fn entries(slab: &[u32; SLAB_WORDS], mask: u32, wanted: u32) -> u32 {
        let (mask, wanted) = (_mm256_set1_epi32(mask as i32), _mm256_set1_epi32(wanted as i32));
        let [a, b, c, d]: [__m256i; 4] = bytemuck::cast(*slab);
        let test = |words| _mm256_cmpeq_epi32(_mm256_and_si256(words, mask), wanted);
        let (low, high) =
            (_mm256_packs_epi32(test(a), test(b)), _mm256_packs_epi32(test(c), test(d)));
        // Packing interleaves the vectors' halves.
        let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
        _mm256_movemask_epi8(_mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), order))
            as u32
    }

    /// One test serves all words: `word - low < span`, unsigned, where a key's word has a span of 1.
    #[target_feature(enable = "avx2")]
    #[inline]
    fn words<const WORDS: usize>(
        bucket: &[u32; WORDS],
        digest: &Digest,
        highest_value: u32,
    ) -> u32 {
        let by_place = |state: u32, other: u32| -> __m256i {
            bytemuck::cast(
                [0, 1, 2, 3, 4, 5, 6, 7].map(|i| if i % (WORDS / 4) == 0 { state } else { other }),
            )
        };
        let own = if WORDS == 16 {
            // SAFETY: a digest is 16 bytes with no padding, and aligned to that.
            _mm256_broadcastsi128_si256(unsafe {
                _mm_load_si128(std::ptr::from_ref(digest).cast())
            })
        } else {
            _mm256_set1_epi32(digest.tag as i32)
        };
        // The instruction compares signed numbers, so both sides have their top bits flipped.
        const TOP: u32 = 1 << 31;
        let low = _mm256_xor_si256(_mm256_and_si256(own, by_place(0, !0)), by_place(TOP | 1, TOP));
        let span = by_place(TOP | highest_value, TOP | 1);
        let mut bits = 0;
        for (i, &half) in bucket.as_chunks::<8>().0.iter().enumerate() {
            let words = _mm256_and_si256(bytemuck::cast(half), by_place(VALUE_MASK, !0));
            let passes = _mm256_cmpgt_epi32(span, _mm256_sub_epi32(words, low));
            bits |= (_mm256_movemask_ps(_mm256_castsi256_ps(passes)) as u32) << (8 * i);
        }
        bits
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn vectors_agree_with_scalars() {
        let Some(avx2) = avx2::Avx2::detect() else { return };
        let pool = [0, 1, 7, 8, 1 << 31, 1 << 31 | 7, 1 << 31 | 8, VALUE_MASK, !0];
        let mut seed = 1u32;
        let mut draw = || {
            seed = seed.wrapping_mul(0x9e37_79b1).wrapping_add(1);
            pool[(seed >> 16) as usize % pool.len()]
        };
        for _ in 0..10_000 {
            let mut digest = Digest::default();
            (digest.tag, digest.rest) = (draw(), [draw(), draw()]);
            let (wide, narrow) = ([0; 16].map(|_| draw()), [0; 8].map(|_| draw()));
            assert_eq!(avx2.words(&wide, &digest, 7), Scalar.words(&wide, &digest, 7));
            assert_eq!(avx2.words(&narrow, &digest, 7), Scalar.words(&narrow, &digest, 7));
            let (slab, mask) = ([0; SLAB_WORDS].map(|_| draw()), draw());
            let wanted = draw() & mask;
            assert_eq!(avx2.entries(&slab, mask, wanted), Scalar.entries(&slab, mask, wanted));
        }
    }
}
