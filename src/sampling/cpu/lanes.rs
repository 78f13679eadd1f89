//! Steps on short arrays, written so that they compile to vector instructions.

use crate::points::Real;

/// The points of a block.
pub const BLOCK: usize = 32;
/// The numbers of a vector.
pub const LANES: usize = 8;

#[derive(Clone, Copy)]
pub struct Farthest<T> {
    pub distance: T,
    pub index: u32,
}

/// Unlike `min` and `max`, which mind NaN, these are one instruction.
#[inline(always)]
pub fn lesser<T: Real>(a: T, b: T) -> T {
    if a < b { a } else { b }
}

#[inline(always)]
pub fn greater<T: Real>(a: T, b: T) -> T {
    if a > b { a } else { b }
}

/// The greatest of distances, none of which is NaN or negative.
#[inline(always)]
pub fn greatest<T: Real>(distances: &[T]) -> T {
    // Their bits are ordered as they are, and the compiler may regroup a maximum of integers.
    if size_of::<T>() == 4 {
        T::with_bits(distances.iter().fold(0, |most, each| most.max(each.bits() as i32)) as u64)
    } else {
        T::with_bits(distances.iter().fold(0, |most, each| most.max(each.bits() as i64)) as u64)
    }
}

/// The greatest distance, and the lowest index that has it.
#[inline(always)]
pub fn farthest<T: Real, const N: usize>(distances: &[T; N], indices: &[u32; N]) -> Farthest<T> {
    let distance = greatest(distances);
    let mut tied = *indices;
    for lane in 0..N {
        tied[lane] = if distances[lane] < distance { u32::MAX } else { tied[lane] };
    }
    // Behind a barrier, the compiler keeps both loops in vectors.
    let index = std::hint::black_box(&tied).iter().copied().fold(u32::MAX, u32::min);
    Farthest { distance, index }
}
