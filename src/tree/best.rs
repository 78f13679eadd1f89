//! The first neighbours of one query so far, on the CPU.

use super::node::{FAN_OUT, greater, lesser};
use crate::cpu::make_room;
use crate::walk::Order;
use crate::walk::cpu::Coordinate;

const LANES: usize = 4;
const SHORT_ROW: usize = 32;
/// It keeps a key from being subnormal, which the processor may be set to take for zero.
const BIAS: u64 = 1 << 52;

/// A measure and an index.
pub type Neighbor<T> = (T, u32);

pub struct Best<T: Coordinate> {
    /// A short row of float32, in order. Each key is held as a float64, whose least and greatest
    /// take one instruction. A lane's places follow each other, so few move between lanes.
    short: [[f64; LANES]; SHORT_ROW / LANES],
    /// The part of it that is used, or zero.
    vectors: usize,
    /// Any other row, in no order, with those that have not been dropped yet.
    others: Vec<Neighbor<T>>,
    keys: Vec<T::Key>,
    order: Order,
    pub length: usize,
    needed: usize,
    /// The number of neighbours, or a lower bound that is enough for the row.
    pub found: usize,
    /// Once the row is full, its last.
    worst: Option<Neighbor<T>>,
}

impl<T: Coordinate> Best<T> {
    pub fn new(order: Order) -> Self {
        let (short, others, keys) = (Default::default(), vec![], vec![]);
        Self { short, vectors: 0, others, keys, order, length: 0, needed: 0, found: 0, worst: None }
    }

    #[inline(always)]
    pub fn reset(&mut self, length: usize, needed: usize) {
        let is_short = size_of::<T>() == 4 && length <= SHORT_ROW;
        self.vectors = if is_short { length.div_ceil(LANES).next_power_of_two() } else { 0 };
        self.short[..self.vectors].fill([f64::INFINITY; LANES]);
        self.others.clear();
        (self.length, self.needed, self.found, self.worst) = (length, needed, 0, None);
    }

    /// What does not precede it tells nothing more about the row.
    #[inline(always)]
    pub fn bound(&self) -> Option<Neighbor<T>> {
        self.worst.filter(|_| self.found >= self.needed)
    }

    /// Takes the neighbours of a leaf that have a bit, and leaves `found` to the caller.
    #[inline(always)]
    pub fn take(&mut self, hits: u32, measures: &[T; FAN_OUT], indices: &[u32; FAN_OUT]) {
        let neighbors = bits_of(hits).map(|it| (measures[it % FAN_OUT], indices[it % FAN_OUT]));
        match self.vectors {
            0 => return self.append(neighbors),
            1 => self.insert::<1>(neighbors),
            2 => self.insert::<2>(neighbors),
            4 => self.insert::<4>(neighbors),
            _ => self.insert::<8>(neighbors),
        }
        self.worst = self.at(self.length - 1);
    }

    #[inline(always)]
    fn insert<const VECTORS: usize>(&mut self, neighbors: impl Iterator<Item = Neighbor<T>>) {
        let mut row: [_; VECTORS] = std::array::from_fn(|it| self.short[it]);
        for (measure, index) in neighbors {
            let key = (measure.bits() << 32 | u64::from(index)).rotate_left(self.rotation());
            let (key, [a, b, c, _]) = (f64::from_bits(key + BIAS), row[VECTORS - 1]);
            let mut before = [0.0, a, b, c];
            for own in &mut row {
                let moved = std::array::from_fn(|it| lesser(own[it], greater(key, before[it])));
                before = std::mem::replace(own, moved);
            }
        }
        self.short[..VECTORS].copy_from_slice(&row);
    }

    /// It puts the index of a short row's key above its measure.
    #[inline(always)]
    fn rotation(&self) -> u32 {
        if self.order == Order::Index { 32 } else { 0 }
    }

    #[inline(always)]
    fn at(&self, place: usize) -> Option<Neighbor<T>> {
        let held = self.short[place & (self.vectors - 1)][place >> self.vectors.trailing_zeros()];
        let key = (held.to_bits() - BIAS).rotate_left(self.rotation());
        held.is_finite().then(|| (T::with_bits(key >> 32), key as u32))
    }

    #[inline(always)]
    fn append(&mut self, neighbors: impl Iterator<Item = Neighbor<T>>) {
        make_room(&mut self.others, FAN_OUT);
        self.others.extend(neighbors);
        let spare = if self.worst.is_some() { self.length / 2 } else { 0 };
        if self.others.len() >= self.length + spare {
            self.drop_spare();
        }
    }

    fn drop_spare(&mut self) {
        let (others, last) = (&mut self.others, self.length - 1);
        self.worst = Some(match self.order {
            Order::Index => *others.select_nth_unstable_by_key(last, |it| it.1).1,
            Order::Distance => *others.select_nth_unstable_by_key(last, |it| T::key(it.0, it.1)).1,
        });
        others.truncate(self.length);
    }

    #[inline(always)]
    pub fn in_order(&mut self) -> &[T::Key] {
        if self.others.len() > self.length {
            self.drop_spare();
        }
        self.keys.clear();
        make_room(&mut self.keys, self.length.min(self.found));
        if self.vectors > 0 {
            for place in 0..self.length {
                let Some((measure, index)) = self.at(place) else { break };
                self.keys.push(T::key(measure, index));
            }
            return &self.keys;
        }
        self.keys.extend(self.others.iter().map(|it| T::key(it.0, it.1)));
        match self.order {
            Order::Index => self.keys.sort_unstable_by_key(|&key| T::of_key(key).1),
            Order::Distance => self.keys.sort_unstable(),
        }
        &self.keys
    }
}

/// The positions of the bits that are set.
#[inline(always)]
pub fn bits_of(mut bits: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let position = (bits != 0).then_some(bits.trailing_zeros() as usize);
        bits &= bits.wrapping_sub(1);
        position
    })
}
