//! The few vector operations that the compiler does not find by itself, for each instruction set.
//!
//! Arithmetic stays in plain loops over arrays. It gives the same results with every set, since Rust
//! fuses no operations.

#[cfg(target_arch = "x86_64")]
mod x86;

use std::array::from_fn;

use crate::points::Real;

pub const LANES: usize = 16;

/// Proof that the processor has an instruction set.
#[derive(Clone, Copy)]
pub struct Vectors(Set);

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Set {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

/// Runs `work` with the widest vectors. Only what is inlined into it gains, so mark the closure
/// `#[inline(always)]`.
#[inline(always)]
pub fn with_vectors<R>(work: impl FnOnce(Vectors) -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    return x86::with_at_most(Set::Avx512, work);
    #[cfg(not(target_arch = "x86_64"))]
    work(Vectors(Set::Portable))
}

/// As [`with_vectors`], for short or mixed loops, which gain nothing from more than 256 bits.
#[inline(always)]
pub fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    return x86::with_at_most(
        Set::Avx2,
        #[inline(always)]
        |_| work(),
    );
    #[cfg(not(target_arch = "x86_64"))]
    work()
}

/// For each mask of 8 lanes, the numbers of those that are set.
static SET_LANES: [[u32; 8]; 256] = {
    let (mut all, mut mask) = ([[0; 8]; 256], 0);
    while mask < all.len() {
        let (mut rest, mut rank) = (mask, 0);
        while rest != 0 {
            all[mask][rank] = rest.trailing_zeros();
            (rest, rank) = (rest & (rest - 1), rank + 1);
        }
        mask += 1;
    }
    all
};

/// The numbers of a mask's set bits, and then zeros.
#[inline(always)]
pub fn set_lanes(mask: u8) -> [u32; 8] {
    SET_LANES[usize::from(mask)]
}

/// A whole number that fits, from the low bits of a sum. A cast would check the range.
#[inline(always)]
pub fn whole(number: f64) -> i32 {
    (number + (3u64 << 51) as f64).to_bits() as i32
}

#[inline(always)]
fn mask_of(lanes: usize, is_set: impl Fn(usize) -> bool) -> u32 {
    (0..lanes).fold(0, |mask, lane| mask | u32::from(is_set(lane)) << lane)
}

/// Returns what the x86 function of that name gives, if the set has one.
macro_rules! try_x86 {
    ($vectors:ident, $function:ident$arguments:tt) => {
        #[cfg(target_arch = "x86_64")]
        match $vectors.0 {
            // SAFETY: a `Vectors` is made only where its set was detected.
            Set::Avx512 => return unsafe { x86::avx512::$function$arguments },
            // SAFETY: as above.
            Set::Avx2 => return unsafe { x86::avx2::$function$arguments },
            Set::Portable => {}
        }
    };
}

impl Vectors {
    #[cfg(target_arch = "x86_64")]
    pub fn has_avx2(self) -> bool {
        self.0 >= Set::Avx2
    }

    /// A bit for each value that is at most `limit`. `N` is 8 or 16.
    #[inline(always)]
    pub fn at_most<T: Real, const N: usize>(self, values: &[T; N], limit: T) -> u32 {
        try_x86!(self, at_most(values, limit));
        mask_of(N, |lane| values[lane] <= limit)
    }

    /// A bit for each value that is not among the `length` from `start`.
    #[inline(always)]
    pub fn outside(self, values: &[u32; LANES], start: u32, length: u32) -> u32 {
        try_x86!(self, outside(values, start, length));
        mask_of(LANES, |lane| values[lane].wrapping_sub(start) >= length)
    }

    /// Starts `to` with the values whose bits are set, and may change the rest of it.
    #[inline(always)]
    pub fn compress(self, values: &[u32; LANES], mask: u16, to: &mut [u32; LANES]) {
        try_x86!(self, compress(values, mask, to));
        let (mut rest, mut to) = (mask, to.iter_mut());
        while rest != 0
            && let Some(to) = to.next()
        {
            (*to, rest) = (values[rest.trailing_zeros() as usize], rest & (rest - 1));
        }
    }

    /// The sum of the first `count` terms, in an order that depends only on that number. It reads up
    /// to 7 more.
    #[inline(always)]
    pub fn sum<T: Real>(self, terms: &[T], count: usize) -> T {
        let terms = &terms.as_chunks::<8>().0[..count.div_ceil(8)];
        try_x86!(self, sum(terms, count));
        let mut lanes = [T::zero(); 8];
        for (number, &term) in terms.as_flattened()[..count].iter().enumerate() {
            lanes[number % 8] = lanes[number % 8] + term;
        }
        let [a, b, c, d, e, f, g, h] = lanes;
        ((a + e) + (c + g)) + ((b + f) + (d + h))
    }

    /// The offsets of 8 points from `origin`, by axis, and the low word of each one's fourth number.
    #[inline(always)]
    pub fn unpack<T: Real>(self, points: [&[T; 4]; 8], origin: [T; 3]) -> ([[T; 8]; 3], [u32; 8]) {
        try_x86!(self, unpack(points, origin));
        (
            from_fn(|axis| points.map(|it| it[axis] - origin[axis])),
            points.map(|it| it[3].bits() as u32),
        )
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    fn agrees_with_portable<T: Real>(vectors: Vectors) {
        let plain = Vectors(Set::Portable);
        let number =
            |n: usize| if n.is_multiple_of(11) { T::nan() } else { T::of((n * n % 23) as f64) };
        for seed in 0..2000 {
            let (values, limit): ([T; LANES], T) =
                (from_fn(|i| number(seed + 3 * i)), number(seed));
            assert_eq!(vectors.at_most(&values, limit), plain.at_most(&values, limit));
            let half: &[T; 8] = values.first_chunk().unwrap();
            assert_eq!(vectors.at_most(half, limit), plain.at_most(half, limit));

            let words: [u32; LANES] = from_fn(|i| ((seed + i * i) % 19) as u32);
            let (start, length) = (seed as u32 % 20, [0, 1, 5, 1 << 31][seed % 4]);
            let outside = [vectors, plain].map(|it| it.outside(&words, start, length));
            assert_eq!(outside[0], outside[1]);

            let (mask, mut kept) = ((seed * 40503) as u16, [[0; LANES]; 2]);
            vectors.compress(&words, mask, &mut kept[0]);
            plain.compress(&words, mask, &mut kept[1]);
            let length = mask.count_ones() as usize;
            assert_eq!(kept[0][..length], kept[1][..length]);

            let mut terms: [T; 48] = from_fn(|i| T::of(((seed + i) as f64).sin()));
            terms[seed % 41..].fill(T::nan());
            assert!(vectors.sum(&terms, seed % 41) == plain.sum(&terms, seed % 41));

            let points: [[T; 4]; 8] = from_fn(|i| {
                let at = |axis| T::of((seed + 3 * i + axis) as f64 / 7.0);
                [at(0), at(1), at(2), T::with_bits((seed * i) as u64)]
            });
            let origin = [1.0, 2.5, -3.0].map(T::of);
            assert!(
                vectors.unpack(points.each_ref(), origin)
                    == plain.unpack(points.each_ref(), origin)
            );
        }
    }

    #[test]
    fn every_set_agrees_with_the_portable_one() {
        for set in [Set::Avx2, Set::Avx512] {
            x86::with_at_most(set, agrees_with_portable::<f32>);
            x86::with_at_most(set, agrees_with_portable::<f64>);
        }
    }
}
