//! The test of a group in AVX2. Records are transposed as they load, so that each register holds
//! one axis. The arithmetic is that of `Metric::measure`, step for step.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::scan::{Group, Test};
use crate::walk::Metric;

#[inline]
#[target_feature(enable = "avx2")]
pub fn test_f32(group: &Group<f32>, test: Test<f32>) -> u32 {
    let pair = |i: usize| _mm256_set_m128(cast(group[i + 4]), cast(group[i]));
    let (a, b, c, d) = (pair(0), pair(1), pair(2), pair(3));
    let (xy_low, xy_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d));
    let (z_low, z_high) = (_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d));
    let from_centre =
        |values, axis: usize| _mm256_sub_ps(values, _mm256_set1_ps(test.centre[axis]));
    let x = from_centre(_mm256_shuffle_ps::<0x44>(xy_low, xy_high), 0);
    let y = from_centre(_mm256_shuffle_ps::<0xee>(xy_low, xy_high), 1);
    let z = from_centre(_mm256_shuffle_ps::<0x44>(z_low, z_high), 2);
    let abs = |v| _mm256_andnot_ps(_mm256_set1_ps(-0.0), v);
    let square = |v| _mm256_mul_ps(v, v);
    let measure = match test.metric {
        Metric::L1 => _mm256_add_ps(abs(x), _mm256_add_ps(abs(y), abs(z))),
        Metric::L2 => _mm256_add_ps(square(x), _mm256_add_ps(square(y), square(z))),
        Metric::Linf => _mm256_max_ps(abs(x), _mm256_max_ps(abs(y), abs(z))),
    };
    _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_LE_OQ>(measure, _mm256_set1_ps(test.limit))) as u32
}

#[inline]
#[target_feature(enable = "avx2")]
pub fn test_f64(group: &Group<f64>, test: Test<f64>) -> u32 {
    test_four(group, 0, test) | test_four(group, 4, test) << 4
}

#[inline]
#[target_feature(enable = "avx2")]
fn test_four(group: &Group<f64>, first: usize, test: Test<f64>) -> u32 {
    let half = |i: usize, axis: usize| cast([group[first + i][axis], group[first + i][axis + 1]]);
    let pair = |i: usize, axis| _mm256_set_m128d(half(i + 2, axis), half(i, axis));
    let from_centre =
        |values, axis: usize| _mm256_sub_pd(values, _mm256_set1_pd(test.centre[axis]));
    let x = from_centre(_mm256_unpacklo_pd(pair(0, 0), pair(1, 0)), 0);
    let y = from_centre(_mm256_unpackhi_pd(pair(0, 0), pair(1, 0)), 1);
    let z = from_centre(_mm256_unpacklo_pd(pair(0, 2), pair(1, 2)), 2);
    let abs = |v| _mm256_andnot_pd(_mm256_set1_pd(-0.0), v);
    let square = |v| _mm256_mul_pd(v, v);
    let measure = match test.metric {
        Metric::L1 => _mm256_add_pd(abs(x), _mm256_add_pd(abs(y), abs(z))),
        Metric::L2 => _mm256_add_pd(square(x), _mm256_add_pd(square(y), square(z))),
        Metric::Linf => _mm256_max_pd(abs(x), _mm256_max_pd(abs(y), abs(z))),
    };
    _mm256_movemask_pd(_mm256_cmp_pd::<_CMP_LE_OQ>(measure, _mm256_set1_pd(test.limit))) as u32
}
