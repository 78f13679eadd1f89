//! The order of the points: by item, and then along a Hilbert curve. It affects only speed.
//! `kernels/tree/curve.cuh` is the same on the GPU.
//!
//! A [`Frame`] cuts each axis into 2³⁰ steps: evenly near an *anchor*, where the cloud is dense, and
//! by their logarithm beyond. So no outlier, and no padding value, crowds the rest into one step.
//!
//! A point's *place* on the curve is too long to sort by. The sorted places of a sample, the
//! *splitters*, cut the curve into intervals that hold about equal shares. A *key* is a point's
//! interval, above its position in it.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};

use crate::cpu::vectorized;
use crate::cuda::{Declarations, kernel_struct, shared_constants};
use crate::points::{HostCloud, Real, is_finite};

shared_constants! {
    const AXIS_BITS: u32 = 30;
    /// On each side of the anchor.
    const LINEAR_STEPS: u32 = 1 << (AXIS_BITS - 2);
    /// Far from the edge of every cell, so that a flat cloud does not straddle one.
    const ANCHOR_STEP: u32 = 0x2555_5555;
    /// The even steps span at most this many of the least gap between two samples.
    const MAX_GAPS: u32 = 1 << 14;
    const SPLITTER_BITS: u32 = 9;
    pub const SPLITTERS: usize = 1 << SPLITTER_BITS;
    const GOLDEN_WORD: u32 = 0x9e37_79b9;
    const TURN_COUNT: usize = 24 * 64;
}

/// Two levels of the curve. An entry is found by the cube's orientation, above two bits of each
/// axis. It holds the next orientation, above the number of the cell.
static TURNS: [u16; TURN_COUNT] = {
    let (mut all, mut entry) = ([0; TURN_COUNT], 0);
    while entry < TURN_COUNT {
        let (x, y, z) = (entry >> 4 & 3, entry >> 2 & 3, entry & 3);
        let (inner, high) = turn(entry >> 6, x >> 1 | y & 2 | (z & 2) << 1);
        let (next, low) = turn(inner, x & 1 | (y & 1) << 1 | (z & 1) << 2);
        all[entry] = (next << 6 | high << 3 | low) as u16;
        entry += 1;
    }
    all
};

/// The orientation and the number of an octant. An orientation is the corner where the curve
/// enters, and the axis along which it has moved when it leaves. In each cube the curve is the Gray
/// code, mirrored and rotated.
const fn turn(orientation: usize, octant: usize) -> (usize, usize) {
    const ENTRIES: [usize; 8] = [0, 0, 0, 3, 3, 6, 6, 5];
    const AXES: [usize; 8] = [0, 1, 1, 2, 2, 1, 1, 0];
    const fn rotated_left(bits: usize, by: usize) -> usize {
        (bits << (by % 3) | bits >> (3 - by % 3)) & 7
    }
    let (entry, axis) = (orientation / 3, orientation % 3);
    let gray = rotated_left(octant ^ entry, 2 - axis);
    let number = gray ^ gray >> 1 ^ gray >> 2;
    let entry = entry ^ rotated_left(ENTRIES[number], axis + 1);
    (3 * entry + (axis + AXES[number] + 1) % 3, number)
}

pub fn declare_turns(declarations: &mut Declarations) {
    let turns = TURNS.map(|turn| turn.to_string()).join(",");
    declarations.add(format!("__device__ const u16 HILBERT_TURNS[] = {{{turns}}};"));
}

/// What a box holds of an item. Items that share it are told apart point by point.
#[inline(always)]
pub fn folded(item: i64) -> u32 {
    (item as u32).wrapping_add(((item >> 32) as u32).wrapping_mul(GOLDEN_WORD))
}

kernel_struct! {
    pub struct Frame: constants, declare_turns {
        x: f64,
        y: f64,
        z: f64,
        /// The even steps reach to an offset of 1, once it is scaled by this.
        scale: f64,
    }
}

// SAFETY: it is four `f64` with no padding.
unsafe impl Zeroable for Frame {}
// SAFETY: as above.
unsafe impl Pod for Frame {}

fn sampled(number: usize, count: usize) -> usize {
    let mixed = (number as u32 + 1).wrapping_mul(GOLDEN_WORD);
    ((mixed ^ mixed >> 15).wrapping_mul(GOLDEN_WORD) as usize * count) >> 32
}

impl Frame {
    /// The anchor is one of the closest pair of successive samples that differ.
    fn fit(samples: &[[f64; 3]]) -> Self {
        let apart =
            |a: [f64; 3], b: [f64; 3]| (0..3).map(|i| (a[i] - b[i]).abs()).fold(0.0, f64::max);
        let pairs = samples.windows(2).filter(|pair| is_finite(pair[0]));
        let gaps = pairs.clone().map(|pair| {
            let step = if is_finite(pair[1]) { apart(pair[0], pair[1]) } else { 0.0 };
            (if step > 0.0 { step } else { f64::INFINITY }, pair[0])
        });
        let (least_gap, anchor) = gaps.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default();
        let farthest = pairs.map(|pair| apart(pair[0], anchor)).fold(0.0, f64::max);
        let scale = farthest.min(least_gap * f64::from(MAX_GAPS)).recip();
        let [x, y, z] = anchor;
        Self { x, y, z, scale: if scale > 0.0 && scale.is_finite() { scale } else { 1.0 } }
    }

    #[inline(always)]
    fn steps_of<T: Real>(&self, [x, y, z]: [T; 3]) -> [u32; 3] {
        let step = |at: T, anchor: f64| {
            let offset = (at.widened() - anchor) * self.scale;
            let (size, linear) = (offset.abs(), u64::from(LINEAR_STEPS));
            let beyond = size.to_bits().wrapping_sub(1f64.to_bits()) >> 32;
            let steps = if size < 1.0 {
                (size * f64::from(LINEAR_STEPS)) as u32
            } else {
                (linear + beyond.min(linear / 2)) as u32
            };
            if offset < 0.0 { ANCHOR_STEP - steps } else { ANCHOR_STEP + steps }
        };
        [step(x, self.x), step(y, self.y), step(z, self.z)]
    }

    #[inline(always)]
    fn places_of<T: Real, const N: usize>(
        &self,
        points: &[([T; 3], i64); N],
        least_shift: u32,
    ) -> [u128; N] {
        let mut steps = [[0; N]; 3];
        for (i, &(point, _)) in points.iter().enumerate() {
            [steps[0][i], steps[1][i], steps[2][i]] = self.steps_of(point);
        }
        let mut places = hilbert(steps, least_shift);
        for (place, &(_, item)) in places.iter_mut().zip(points) {
            *place |= u128::from(folded(item)) << (3 * AXIS_BITS);
        }
        places
    }
}

/// Several at once, since each lookup waits for the one before. The bits of an axis below
/// `least_shift` are left out.
#[inline(always)]
fn hilbert<const N: usize>([x, y, z]: [[u32; N]; 3], least_shift: u32) -> [u128; N] {
    let (mut words, mut turns, mut shift) = ([[0u32; N]; 3], [0; N], AXIS_BITS);
    for word in &mut words {
        for _ in 0..AXIS_BITS / 6 {
            shift -= 2;
            if shift < least_shift {
                word.iter_mut().for_each(|word| *word <<= 6);
                continue;
            }
            for i in 0..N {
                let cell = (x[i] >> shift & 3) << 4 | (y[i] >> shift & 3) << 2 | z[i] >> shift & 3;
                turns[i] = TURNS[((turns[i] & !63 | cell) as usize).min(TURN_COUNT - 1)].into();
                word[i] = word[i] << 6 | turns[i] & 63;
            }
        }
    }
    from_fn(|i| words.iter().fold(0, |place, word| place << AXIS_BITS | u128::from(word[i])))
}

pub struct Curve<'a> {
    frame: Frame,
    splitters: &'a [u128; SPLITTERS],
    key_bits: u32,
    /// No key tells apart the steps below this bit.
    least_shift: u32,
}

/// A small cloud saves a pass of the sort.
pub fn key_bits(points: usize) -> u32 {
    if points <= 1 << 17 { 27 } else { 32 }
}

/// The frame and the splitters. The first splitter is zero.
pub fn fit<T: Real>(cloud: HostCloud<T>, count: usize) -> (Frame, [u128; SPLITTERS]) {
    let indices = (0..=SPLITTERS).filter(|_| count > 0).map(|number| sampled(number, count));
    let samples: Vec<_> = indices.map(|index| cloud.point(index).map(T::widened)).collect();
    let (frame, mut splitters) = (Frame::fit(&samples), [0; SPLITTERS]);
    for (number, (splitter, &point)) in splitters.iter_mut().zip(&samples).enumerate().skip(1) {
        if is_finite(point) {
            [*splitter] = frame.places_of(&[(point, cloud.item(sampled(number, count)))], 0);
        }
    }
    splitters.sort_unstable();
    (frame, splitters)
}

impl<'a> Curve<'a> {
    pub fn new(frame: Frame, splitters: &'a [u128; SPLITTERS], key_bits: u32) -> Self {
        let widths = splitters.windows(2).map(|pair| pair[1].wrapping_sub(pair[0]));
        let least_bits = widths.filter_map(u128::checked_ilog2).min().unwrap_or(0);
        let least_shift =
            (least_bits.min(3 * AXIS_BITS).saturating_sub(key_bits - SPLITTER_BITS) / 3) & !1;
        Self { frame, splitters, key_bits, least_shift }
    }

    /// Of points with their items. Those that are not finite have the last key to themselves.
    pub fn keys_of<T: Real, const N: usize>(&self, points: &[([T; 3], i64); N]) -> [u32; N] {
        vectorized(
            #[inline(always)]
            || {
                let (places, mut keys) = (self.frame.places_of(points, self.least_shift), [0; N]);
                for bit in (0..SPLITTER_BITS).rev() {
                    for (interval, &place) in keys.iter_mut().zip(&places) {
                        let splitter = self.splitters[(*interval | 1 << bit) as usize % SPLITTERS];
                        *interval |= u32::from(splitter <= place) << bit;
                    }
                }
                for (i, key) in keys.iter_mut().enumerate() {
                    let (own, last) =
                        (self.key_in(*key as usize, places[i]), u32::MAX >> (32 - self.key_bits));
                    *key = if is_finite(points[i].0) { own } else { last };
                }
                keys
            },
        )
    }

    #[inline(always)]
    fn key_in(&self, interval: usize, place: u128) -> u32 {
        let low = self.splitters[interval];
        let item_end = ((low >> (3 * AXIS_BITS)) + 1) << (3 * AXIS_BITS);
        // The splitters may be damaged.
        let width = self.splitters.get(interval + 1).unwrap_or(&item_end).wrapping_sub(low);
        let fine_bits = self.key_bits - SPLITTER_BITS;
        let fine =
            place.wrapping_sub(low) >> (128 - width.leading_zeros()).saturating_sub(fine_bits);
        (interval as u32) << fine_bits | fine.min((1 << fine_bits) - 2) as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_curve_moves_one_step_at_a_time() {
        let hilbert = |cell: [u32; 3]| hilbert(cell.map(|step| [step]), 0)[0];
        let mut cells: Vec<_> = (0..1 << 15).map(|n| [n >> 10, n >> 5 & 31, n & 31]).collect();
        cells.sort_by_key(|&cell| hilbert(cell));
        for (place, pair) in cells.windows(2).enumerate() {
            assert_eq!(hilbert(pair[0]), place as u128);
            assert_eq!((0..3).map(|i| pair[0][i].abs_diff(pair[1][i])).sum::<u32>(), 1);
        }
    }

    #[test]
    fn far_and_repeated_points_leave_the_others_their_own_places() {
        let point =
            |n: usize| [n * 7 % 101, n * 13 % 103, n * 29 % 107].map(|it| it as f64 / 100.0);
        for far in [0.0, 1e9, -1e30] {
            let mixed = |n: usize| if sampled(n, 3) > 0 { [far; 3] } else { point(n) };
            let frame = Frame::fit(&(0..=SPLITTERS).map(mixed).collect::<Vec<_>>());
            let mut places: Vec<_> =
                (0..10_000).map(|n| frame.places_of(&[(point(n), 0)], 0)).collect();
            places.sort_unstable();
            places.dedup();
            assert_eq!(places.len(), 10_000);
        }
    }
}
