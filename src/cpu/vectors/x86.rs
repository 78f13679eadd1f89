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
    pub fn transposed<T: Real>(rows: [&[T; 4]; 8]) -> [[T; 8]; 4] {
        if size_of::<T>() == 8 {
            let pair = |row: usize, column: usize| {
                let half = |row: usize| cast([rows[row][column], rows[row][column + 1]]);
                _mm256_set_m128d(half(row + 2), half(row))
            };
            let even = |row, column| _mm256_unpacklo_pd(pair(row, column), pair(row + 1, column));
            let odd = |row, column| _mm256_unpackhi_pd(pair(row, column), pair(row + 1, column));
            return [
                cast([even(0, 0), even(4, 0)]),
                cast([odd(0, 0), odd(4, 0)]),
                cast([even(0, 2), even(4, 2)]),
                cast([odd(0, 2), odd(4, 2)]),
            ];
        }
        let pair = |row: usize| _mm256_set_m128(cast(*rows[row + 4]), cast(*rows[row]));
        let (a, b, c, d) = (pair(0), pair(1), pair(2), pair(3));
        let (first, second) = (_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d));
        let (third, fourth) = (_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d));
        [
            cast(_mm256_shuffle_ps::<0x44>(first, second)),
            cast(_mm256_shuffle_ps::<0xee>(first, second)),
            cast(_mm256_shuffle_ps::<0x44>(third, fourth)),
            cast(_mm256_shuffle_ps::<0xee>(third, fourth)),
        ]
    }
}

pub mod avx512 {
    pub use super::avx2::transposed;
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
