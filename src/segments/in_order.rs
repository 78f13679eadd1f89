//! Adding to scattered rows on the CPU's threads, in an order that does not depend on their number.
//!
//! A few tiles of pairs at a time say what they add, into a bin for each owner of rows. Each owner
//! then empties its bins, tile by tile. So a row takes its terms in the order of the pairs, with no
//! atomics, and in memory that does not grow with the pairs.

use std::ops::Range;

use anyhow::Result;
use bytemuck::Pod;

use crate::cpu::{Scattered, Workers, vectorized};

/// The pairs of a tile. It is even, which keeps a pair beside its mirror.
const TILE: usize = 1 << 14;
/// The tiles of a round, for each thread.
const TILES: usize = 2;
/// Blocks of this many rows are dealt to the owners in turn, so that nearby pairs busy them all.
const BLOCK: usize = 64;
const LOOKAHEAD: usize = 24;

/// What one tile adds.
pub struct Bins<Term>(Vec<Bin<Term>>);

/// Threads that fill different ones must not share the cache line of their lengths.
#[derive(Clone)]
#[repr(align(64))]
struct Bin<Term>(Vec<(u32, Term)>);

impl<Term> Bins<Term> {
    /// The row must exist.
    #[inline(always)]
    pub fn add(&mut self, row: usize, term: Term) {
        let owner = (row / BLOCK) & (self.0.len() - 1);
        self.0[owner].0.push((row as u32, term));
    }
}

/// Sets `totals`, rows of `width` elements, to zero. Then `emit` says what each tile of the pairs
/// adds, and `apply` adds one term to its row. `width` is not zero, and a function, so that a constant
/// one reaches the inner loop.
pub fn add_in_order<T: Pod + Default + Send, Term: Copy + Send + Sync>(
    (totals, width): (&mut [T], impl Fn() -> usize + Sync),
    pairs: usize,
    emit: impl Fn(Range<usize>, &mut Bins<Term>) + Sync,
    apply: impl Fn(&mut [T], Term) + Sync,
) -> Result<()> {
    let workers = Workers::new(pairs > 2 * TILE || totals.len() > 1 << 20);
    workers.for_each(totals.chunks_mut(1 << 18), |totals| totals.fill(T::default()));
    let owners = workers.count().next_power_of_two();
    let totals = Scattered::of_slice(totals);
    let elements = |row: u32| row as usize * width()..(row as usize + 1) * width();

    let tiles = if owners == 1 { 1 } else { TILES * workers.count() };
    let mut bins: Vec<_> = (0..tiles).map(|_| Bins(vec![Bin(Vec::new()); owners])).collect();
    for first in (0..pairs).step_by(tiles * TILE) {
        bins.truncate((pairs - first).div_ceil(TILE));
        workers.for_each(bins.iter_mut().zip((first..).step_by(TILE)), |(bins, first)| {
            bins.0.iter_mut().for_each(|bin| bin.0.clear());
            emit(first..pairs.min(first + TILE), bins);
        });
        workers.for_each(0..owners, |owner| {
            vectorized(
                #[inline(always)]
                || {
                    for Bin(terms) in bins.iter().map(|bins| &bins.0[owner]) {
                        for (number, &(row, term)) in terms.iter().enumerate() {
                            if let Some(&(ahead, _)) = terms.get(number + LOOKAHEAD) {
                                totals.prefetch_row(elements(ahead));
                            }
                            // SAFETY: `Bins::add` gives a row to one owner, which one thread runs.
                            apply(unsafe { totals.row(elements(row)) }, term);
                        }
                    }
                },
            );
        });
    }
    Ok(())
}
