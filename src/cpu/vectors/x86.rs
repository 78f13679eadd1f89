//! [`Vectors`] in AVX2 and AVX-512.

use std::arch::x86_64::*;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use bytemuck::{cast, cast_slice, pod_read_unaligned};

use super::{LANES, Set, Vectors, set_lanes};
use crate::points::Real;

/// The processor's widest set, unless the variable that limits torch's own kernels names a narrower.
#[cold]
fn detect() -> Set {
    let has_avx2 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("popcnt");
    let has_avx512 = is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512vl")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512bw");
    let limit = std::env::var("ATEN_CPU_CAPABILITY").unwrap_or_default();
    match limit.as_str() {
        _ if !has_avx2 => Set::Portable,
        "default" => Set::Portable,
        _ if has_avx512 && limit != "avx2" => Set::Avx512,
        _ => Set::Avx2,
    }
}

#[inline(always)]
pub(super) fn with_at_most<R>(most: Set, work: impl FnOnce(Vectors) -> R) -> R {
    #[target_feature(enable = "avx512f,avx512vl,avx512dq,avx512bw,popcnt")]
    fn with_avx512<R>(work: impl FnOnce(Vectors) -> R) -> R {
        work(Vectors(Set::Avx512))
    }
    #[target_feature(enable = "avx2,popcnt")]
    fn with_avx2<R>(work: impl FnOnce(Vectors) -> R) -> R {
        work(Vectors(Set::Avx2))
    }
    // A `OnceLock` could hang a forked child.
    static WIDEST: AtomicU8 = AtomicU8::new(u8::MAX);
    if WIDEST.load(Relaxed) == u8::MAX {
        WIDEST.store(detect() as u8, Relaxed);
    }
    let allows = |set| most >= set && WIDEST.load(Relaxed) >= set as u8;
    if allows(Set::Avx512) {
        // SAFETY: the processor has the instructions.
        unsafe { with_avx512(work) }
    } else if allows(Set::Avx2) {
        // SAFETY: as above.
        unsafe { with_avx2(work) }
    } else {
        work(Vectors(Set::Portable))
    }
}

pub mod avx2 {
    use super::*;

    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn at_most<T: Real, const N: usize>(values: &[T; N], limit: T) -> u32 {
        let (mut mask, lanes) = (0, 32 / size_of::<T>());
        for first in (0..N).step_by(lanes) {
            let some: __m256 = pod_read_unaligned(cast_slice(&values[first..][..lanes]));
            let bits = if size_of::<T>() == 4 {
                _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_LE_OQ>(some, _mm256_set1_ps(cast(limit))))
            } else {
                let limits = _mm256_set1_pd(cast(limit));
                _mm256_movemask_pd(_mm256_cmp_pd::<_CMP_LE_OQ>(cast(some), limits))
            };
            mask |= (bits as u32) << first;
        }
        mask
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn outside(values: &[u32; LANES], start: u32, length: u32) -> u32 {
        let [low, high]: [__m256i; 2] = cast(*values);
        let test = |half| {
            let past = _mm256_sub_epi32(half, _mm256_set1_epi32(start as i32));
            let greater = _mm256_max_epu32(past, _mm256_set1_epi32(length as i32));
            _mm256_movemask_ps(cast(_mm256_cmpeq_epi32(greater, past))) as u32
        };
        test(low) | test(high) << 8
    }

    #[inline]
    #[target_feature(enable = "avx2,popcnt")]
    pub fn compress(values: &[u32; LANES], mask: u16, to: &mut [u32; LANES]) {
        let (halves, masks): ([__m256i; 2], _) = (cast(*values), mask.to_le_bytes());
        for (half, start) in [(0, 0), (1, masks[0].count_ones() as usize)] {
            let kept = _mm256_permutevar8x32_epi32(halves[half], cast(set_lanes(masks[half])));
            to[start..][..8].copy_from_slice(&cast::<_, [u32; 8]>(kept));
        }
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn sum<T: Real>(terms: &[[T; 8]], count: usize) -> T {
        if size_of::<T>() == 8 {
            let numbers = (0..).step_by(8).map(|first| (count - first) as i32);
            let (places, mut sums) = ([[0i64, 1, 2, 3], [4, 5, 6, 7]], [_mm256_setzero_pd(); 2]);
            for (&terms, left) in terms.iter().zip(numbers) {
                let halves: [__m256d; 2] = cast(terms);
                for half in 0..2 {
                    let counts =
                        _mm256_cmpgt_epi64(_mm256_set1_epi64x(left.into()), cast(places[half]));
                    sums[half] =
                        _mm256_add_pd(sums[half], _mm256_and_pd(halves[half], cast(counts)));
                }
            }
            let [low, high]: [__m128d; 2] = cast(_mm256_add_pd(sums[0], sums[1]));
            let [even, odd]: [T; 2] = cast(_mm_add_pd(low, high));
            return even + odd;
        }
        let (whole, rest) = terms.split_at(count / 8);
        let mut sums = _mm256_setzero_ps();
        for &terms in whole {
            sums = _mm256_add_ps(sums, cast(terms));
        }
        if let Some(&terms) = rest.first() {
            let left = _mm256_set1_epi32((count % 8) as i32);
            let counts = _mm256_cmpgt_epi32(left, cast([0, 1, 2, 3, 4, 5, 6, 7]));
            sums = _mm256_add_ps(sums, _mm256_and_ps(cast(terms), cast(counts)));
        }
        let four = _mm_add_ps(_mm256_castps256_ps128(sums), _mm256_extractf128_ps::<1>(sums));
        let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
        cast(_mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two))))
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    pub fn unpack<T: Real>(points: [&[T; 4]; 8], origin: [T; 3]) -> ([[T; 8]; 3], [u32; 8]) {
        if size_of::<T>() == 8 {
            let pair = |point: usize, axis: usize| {
                let half = |point: usize| cast([points[point][axis], points[point][axis + 1]]);
                _mm256_set_m128d(half(point + 2), half(point))
            };
            let even = |first, axis| _mm256_unpacklo_pd(pair(first, axis), pair(first + 1, axis));
            let odd = |first, axis| _mm256_unpackhi_pd(pair(first, axis), pair(first + 1, axis));
            let offsets = |low, high, axis: usize| {
                let origin = _mm256_set1_pd(cast(origin[axis]));
                cast([_mm256_sub_pd(low, origin), _mm256_sub_pd(high, origin)])
            };
            let (x, y) = (offsets(even(0, 0), even(4, 0), 0), offsets(odd(0, 0), odd(4, 0), 1));
            let words = _mm256_shuffle_ps::<0x88>(cast(odd(0, 2)), cast(odd(4, 2)));
            let words = _mm256_permute4x64_pd::<0xd8>(cast(words));
            return ([x, y, offsets(even(0, 2), even(4, 2), 2)], cast(words));
        }
        let pair = |point: usize| _mm256_set_m128(cast(*points[point + 4]), cast(*points[point]));
        let (a, b, c, d) = (pair(0), pair(1), pair(2), pair(3));
        let (first, second) = (_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d));
        let (third, fourth) = (_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d));
        let offsets =
            |all, axis: usize| cast(_mm256_sub_ps(all, _mm256_set1_ps(cast(origin[axis]))));
        let x = offsets(_mm256_shuffle_ps::<0x44>(first, second), 0);
        let y = offsets(_mm256_shuffle_ps::<0xee>(first, second), 1);
        let z = offsets(_mm256_shuffle_ps::<0x44>(third, fourth), 2);
        ([x, y, z], cast(_mm256_shuffle_ps::<0xee>(third, fourth)))
    }
}

pub mod avx512 {
    pub use super::avx2::{sum, unpack};
    use super::*;

    #[inline]
    #[target_feature(enable = "avx512f")]
    pub fn at_most<T: Real, const N: usize>(values: &[T; N], limit: T) -> u32 {
        let (mut mask, lanes) = (0, 64 / size_of::<T>());
        if N < lanes {
            return avx2::at_most(values, limit);
        }
        for first in (0..N).step_by(lanes) {
            let some: __m512 = pod_read_unaligned(cast_slice(&values[first..][..lanes]));
            let bits: u32 = if size_of::<T>() == 4 {
                _mm512_cmp_ps_mask::<_CMP_LE_OQ>(some, _mm512_set1_ps(cast(limit))).into()
            } else {
                _mm512_cmp_pd_mask::<_CMP_LE_OQ>(cast(some), _mm512_set1_pd(cast(limit))).into()
            };
            mask |= bits << first;
        }
        mask
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    pub fn outside(values: &[u32; LANES], start: u32, length: u32) -> u32 {
        let past = _mm512_sub_epi32(cast(*values), _mm512_set1_epi32(start as i32));
        _mm512_cmpge_epu32_mask(past, _mm512_set1_epi32(length as i32)).into()
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    pub fn compress(values: &[u32; LANES], mask: u16, to: &mut [u32; LANES]) {
        // Zeroing the other lanes instead would wait for the register's last value on AMD's cores.
        *to = cast(_mm512_mask_compress_epi32(cast(*values), mask, cast(*values)));
    }
}
