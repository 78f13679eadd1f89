//! Lattices, and where an atom lies in one. `kernels/periodic/wrap.cu` and `atom.cuh` are the same on
//! the GPU.
//!
//! A *box* is what users call a cell, and its *basis* the rows that they give. Atoms are wrapped and
//! images counted in a reduced basis, whose rows are short. Every shift is in the given one.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};

use crate::cpu::whole;
use crate::cuda::{kernel_struct, shared_constants};
use crate::points::is_finite;

shared_constants! {
    /// The most images of a box that may lie within the cutoff of it.
    pub const MAX_IMAGES: u32 = 1 << 20;
    /// The most boxes between an atom and the origin, and between a box and such an image. These
    /// keep every shift within int32.
    pub const MAX_WRAPS: u32 = 1_000_000_000;
    pub const MAX_IMAGE_SHIFT: u32 = 1 << 27;
    /// The largest length, in cutoffs, that wrapping may meet.
    pub const MAX_CUTOFFS: u64 = 1 << 36;
    /// Rows are dependent if their directions span less than the inverse of this volume, or if they
    /// add up to one that is this many times shorter.
    const MAX_SKEW: u64 = 1 << 40;
    /// Each round of a reduction takes several bits off a skew.
    const MAX_ROUNDS: u32 = 64;
    /// Where boxes have few atoms, one that is at most this many tenths of the cutoff across is
    /// *lumped*: its atoms share a bucket, since testing them all is cheaper than finding cells.
    const LUMPED_TENTHS: u32 = 25;

    /// A fault is one of these, plus the complement of the 32-bit number of the atom, box or entry.
    /// The greatest is reported, so it is the same on every run.
    pub const OF_QUERIES: u64 = 1 << 32;
    pub const FAR_ATOM: u64 = 1 << 33;
    pub const BAD_TYPE: u64 = 2 << 33;
    pub const NO_LATTICE: u64 = 3 << 33;
    pub const BAD_TYPE_CUTOFF: u64 = 4 << 33;
    pub const WIDE_BOX: u64 = 5 << 33;
    pub const SKEWED_BASIS: u64 = 6 << 33;
    pub const THIN_BOX: u64 = 7 << 33;
    pub const SINGULAR_BASIS: u64 = 8 << 33;
    const BASIS_NOT_FINITE: u64 = 9 << 33;
}

pub type Vector = [f64; 3];
/// One lattice vector in each row.
pub type Basis = [Vector; 3];
pub type Shift = [i32; 3];

#[inline(always)]
pub fn dot(a: Vector, b: Vector) -> f64 {
    a[0] * b[0] + (a[1] * b[1] + a[2] * b[2])
}

#[inline(always)]
pub fn difference(a: Vector, b: Vector) -> Vector {
    [a[0] - b[0], a[1] - b[1], a[2] - b[2]]
}

fn cross(a: Vector, b: Vector) -> Vector {
    [(1, 2), (2, 0), (0, 1)].map(|(m, n)| a[m] * b[n] - a[n] * b[m])
}

fn norm(a: Vector) -> f64 {
    dot(a, a).sqrt()
}

fn largest(a: Vector) -> f64 {
    a[0].abs().max(a[1].abs().max(a[2].abs()))
}

/// `shift @ basis`.
#[inline(always)]
pub fn offset(basis: &Basis, shift: [impl Into<f64>; 3]) -> Vector {
    let shift = shift.map(Into::into);
    let along = |axis: usize| dot(shift, [basis[0][axis], basis[1][axis], basis[2][axis]]);
    [along(0), along(1), along(2)]
}

kernel_struct! {
    #[derive(Default)]
    pub struct Atom {
        /// As given.
        pub position: [f64; 3],
        pub lattice: u32,
        /// Whether it has `wraps`, so that a GPU seldom loads them, and whether its box is lumped.
        is_wrapped: u16,
        pub is_lumped: u16,
        /// The whole boxes that wrapping took away.
        wraps: [i32; 3],
        /// Its type.
        pub kind: u32,
        /// The images that it can reach are numbered in lexicographic order. This is the number of
        /// the box itself, so the positive images follow it.
        pub home: u32,
        /// How many there are along each reduced row. An atom that is not finite reaches none.
        images: [u32; 3],
    }
}

// SAFETY: it is numbers with no padding.
unsafe impl Zeroable for Atom {}
// SAFETY: as above.
unsafe impl Pod for Atom {}

/// What a pair needs of its second atom.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Neighbor {
    position: Vector,
    wraps: Shift,
    pub index: u32,
}

// SAFETY: it is numbers with no padding.
unsafe impl Zeroable for Neighbor {}
// SAFETY: as above.
unsafe impl Pod for Neighbor {}

impl Atom {
    #[inline(always)]
    pub fn as_neighbor(&self, index: usize) -> Neighbor {
        Neighbor { position: self.position, wraps: self.wraps, index: index as u32 }
    }

    pub fn image_count(&self) -> u32 {
        self.images.iter().product()
    }

    /// View 0 is the box itself, and the others count on from there.
    #[inline(always)]
    pub fn image(&self, lattice: &Lattice, view: u32) -> Shift {
        let mut image = [0; 3];
        if view == 0 {
            return image;
        }
        let (mut number, mut home) = ((self.home + view) % self.image_count(), self.home);
        for (images, row) in self.images.into_iter().zip(lattice.reduction).rev() {
            let step = (number % images) as i32 - (home % images) as i32;
            (number, home) = (number / images, home / images);
            image = from_fn(|axis| image[axis] + step * row[axis]);
        }
        image
    }

    /// The shift and the vector to `other` in that image.
    #[inline(always)]
    pub fn towards(&self, other: &Neighbor, image: Shift, basis: &Basis) -> (Shift, Vector) {
        let own: Shift = from_fn(|axis| image[axis] + self.wraps[axis]);
        let apart = difference(other.position, self.position);
        if own == other.wraps {
            return ([0; 3], apart);
        }
        let shift = from_fn(|axis| own[axis] - other.wraps[axis]);
        let offset = offset(basis, shift);
        (shift, [apart[0] + offset[0], apart[1] + offset[1], apart[2] + offset[2]])
    }
}

kernel_struct! {
    #[derive(Default)]
    pub struct Lattice: constants {
        pub basis: [[f64; 3]; 3],
        /// A position's product with one of these is its fraction of that reduced row. Zero on an
        /// open axis.
        duals: [[f64; 3]; 3],
        /// How long the way along given rows is that each reduced row stands for.
        detours: [f64; 3],
        /// The search's reach, as a fraction of each reduced row.
        reaches: [f64; 3],
        longest: f64,
        /// The reduced rows, as shifts.
        reduction: [[i32; 3]; 3],
        is_lumped: u32,
        /// A kind of fault, or zero.
        pub fault: u64,
    }
}

// SAFETY: it is numbers with no padding.
unsafe impl Zeroable for Lattice {}
// SAFETY: as above.
unsafe impl Pod for Lattice {}

/// Short periodic rows of the same lattice, and the same as shifts. Each row in turn loses whatever
/// whole multiples of the others make it clearly shorter.
fn reduce(basis: &Basis, periodic: [bool; 3]) -> (Basis, Basis) {
    let (mut rows, mut reduction) = (*basis, from_fn(|row| from_fn(|axis| f64::from(row == axis))));
    for _ in 0..MAX_ROUNDS {
        let mut changed = false;
        for (a, b, c) in
            [(0, 1, 2), (1, 2, 0), (2, 0, 1)].into_iter().filter(|&(a, ..)| periodic[a])
        {
            for attempt in 0..6 {
                let along = |other: usize| {
                    (dot(rows[a], rows[other]) / dot(rows[other], rows[other])).round_ties_even()
                };
                let (m, n) = match attempt {
                    0 => (along(b), 0.0),
                    1 => (0.0, along(c)),
                    _ => [(1.0, 1.0), (1.0, -1.0), (-1.0, 1.0), (-1.0, -1.0)][attempt - 2],
                };
                let less =
                    |rows: &Basis| from_fn(|it| rows[a][it] - m * rows[b][it] - n * rows[c][it]);
                let (shorter, steps) = (less(&rows), less(&reduction));
                if (m == 0.0 || periodic[b])
                    && (n == 0.0 || periodic[c])
                    && 64.0 * dot(shorter, shorter) < 63.0 * dot(rows[a], rows[a])
                    && largest(steps) <= MAX_IMAGE_SHIFT.into()
                {
                    (reduction[a], rows[a], changed) = (steps, offset(basis, steps), true);
                }
            }
        }
        if !changed {
            break;
        }
    }
    (rows, reduction)
}

impl Lattice {
    pub fn new(
        basis: Basis,
        periodic: [bool; 3],
        (dims, may_lump): (usize, bool),
        reach: f64,
    ) -> Self {
        if !basis.into_iter().all(is_finite) {
            return Self { basis, fault: BASIS_NOT_FINITE, ..Self::default() };
        }
        let (rows, reduction) = reduce(&basis, periodic);
        let lengths_of =
            |rows: &Basis| from_fn(|row| if periodic[row] { norm(rows[row]) } else { 0.0 });
        let (given, lengths): (Vector, Vector) = (lengths_of(&basis), lengths_of(&rows));
        let mut units = [0, 1, 2].map(|row| rows[row].map(|part| part / lengths[row]));
        let (mut duals, mut volume) = (units, 1.0);
        if periodic.iter().filter(|&&flag| flag).count() > 1 {
            let normal =
                |units: &Basis, row: usize| cross(units[(row + 1) % 3], units[(row + 2) % 3]);
            if let Some(open) = periodic.iter().position(|&flag| !flag) {
                let normal = normal(&units, open);
                units[open] = normal.map(|part| part / norm(normal));
            }
            duals = [0, 1, 2].map(|row| normal(&units, row));
            volume = dot(units[0], duals[0]);
        }
        let duals = [0, 1, 2].map(|row| {
            duals[row].map(|part| if periodic[row] { part / (volume * lengths[row]) } else { 0.0 })
        });
        let reaches =
            [0, 1, 2].map(|row| if periodic[row] { norm(duals[row]) * reach } else { 0.0 });
        let magnitudes = reduction.map(|row| row.map(f64::abs));
        let (detours, longest) =
            (magnitudes.map(|row| dot(row, given)), reach * volume.abs() * MAX_CUTOFFS as f64);

        let is_regular = volume.abs() * MAX_SKEW as f64 > 1.0 && duals.into_iter().all(is_finite);
        let fault = if !is_regular
            || (0..3).any(|row| detours[row] > lengths[row] * MAX_SKEW as f64)
        {
            SINGULAR_BASIS
        } else if reaches.iter().map(|it| 2.0 * it.ceil() + 1.0).product::<f64>()
            > MAX_IMAGES.into()
        {
            THIN_BOX
        } else if largest(offset(&magnitudes, reaches.map(f64::ceil))) > MAX_IMAGE_SHIFT.into() {
            SKEWED_BASIS
        } else if (0..3).any(|row| (reaches[row] + 1.0) * detours[row] > longest) {
            WIDE_BOX
        } else {
            0
        };
        let is_lumped = (may_lump
            && reaches[..dims].iter().all(|reach| reach * f64::from(LUMPED_TENTHS) >= 10.0))
        .into();
        let reduction = reduction.map(|row| row.map(|step| step as i32));
        Self { basis, duals, detours, reaches, longest, reduction, is_lumped, fault }
    }

    /// The atom at a finite position, and its wrapped position. An error is a kind of fault.
    #[inline(always)]
    pub fn wrap(&self, position: Vector) -> Result<(Atom, Vector), u64> {
        let (distance, mut shift, mut bound) = (norm(position), [0.0; 3], [0.0; 3]);
        let (mut images, mut home, mut is_near) = ([1; 3], 0, true);
        // No early exit, so that the rows overlap and all stays in registers.
        for (row, images) in images.iter_mut().enumerate() {
            if self.detours[row] > 0.0 {
                let (fraction, reach) = (dot(position, self.duals[row]), self.reaches[row]);
                let wraps = fraction.floor();
                let steps: Vector = from_fn(|axis| wraps * f64::from(self.reduction[row][axis]));
                shift = from_fn(|axis| shift[axis] + steps[axis]);
                bound = from_fn(|axis| bound[axis] + steps[axis].abs());
                is_near &=
                    distance + (wraps.abs() + reach + 1.0) * self.detours[row] <= self.longest;
                // The other atoms' fractions are from 0 to 1.
                let before = whole(-(fraction - wraps - reach - 1.0).ceil()).max(0);
                *images = whole((fraction - wraps + reach).floor())
                    .wrapping_add(before)
                    .wrapping_add(1) as u32;
                home = images.wrapping_mul(home).wrapping_add(before as u32);
            }
        }
        if !(is_near && bound.iter().all(|&it| it <= MAX_WRAPS.into())) {
            return Err(FAR_ATOM);
        }
        let wraps = shift.map(whole);
        let (is_wrapped, is_lumped) = ((wraps != [0; 3]).into(), self.is_lumped as u16);
        let atom = Atom { position, is_wrapped, is_lumped, wraps, home, images, ..Atom::default() };
        Ok((atom, difference(position, offset(&self.basis, atom.wraps))))
    }
}
