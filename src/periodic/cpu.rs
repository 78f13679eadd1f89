//! The sinks that write pairs on the CPU.

use std::array::from_fn;
use std::ops::Range;

use anyhow::Result;
use bytemuck::Pod;
use tch::{Device, Kind, Tensor};

use super::lattice::{Neighbor, Shift, Vector, dot};
use super::space::HostPeriodic;
use super::{Pairs, Periodic, Plan};
use crate::cells::Cells;
use crate::cpu::{Scattered, Workers, make_room, prefetch, vectorized};
use crate::points::{Cloud, Real};
use crate::torch::{TensorExt, empty};
use crate::walk::cpu::{Counted, Finder, HostWalk, Query, keep_least};
use crate::walk::records::{GROUP, index_of};
use crate::walk::{Order, Walk};

/// Calls a method that is generic over the type and the axes of a cloud's vectors.
macro_rules! with_vector_type {
    ($cloud:expr, $host:ident.$method:ident$arguments:tt) => {
        match ($cloud.is_double(), $cloud.dims) {
            (false, 1) => $host.$method::<f32, 1>$arguments,
            (false, 2) => $host.$method::<f32, 2>$arguments,
            (false, _) => $host.$method::<f32, 3>$arguments,
            (true, 1) => $host.$method::<f64, 1>$arguments,
            (true, 2) => $host.$method::<f64, 2>$arguments,
            (true, _) => $host.$method::<f64, 3>$arguments,
        }
    };
}

pub(super) fn list(
    (walk, space): (&Walk<Cells, Periodic>, &Periodic),
    positions: &Cloud,
    plan: Plan,
) -> Result<(Pairs, Tensor)> {
    let mut by_slot = Tensor::new();
    let host = Host::new((walk, space), &mut by_slot)?;
    let counted = host.walk.count(plan.counting)?;
    let mut count = empty(&[], Kind::Int64, Device::Cpu)?;
    count.as_mut_slice()?[0] = counted.pairs * plan.copies;
    let mut pairs =
        Pairs::new(positions, &[plan.max_pairs.unwrap_or(counted.pairs * plan.copies)])?;
    with_vector_type!(positions, host.fill_list(&counted, plan, &mut pairs))?;
    Ok((pairs, count))
}

/// Returns `counts` and `truncated`.
pub(super) fn matrix(
    (walk, space): (&Walk<Cells, Periodic>, &Periodic),
    positions: &Cloud,
    pairs: &mut Pairs,
) -> Result<[Tensor; 2]> {
    let mut by_slot = Tensor::new();
    let host = Host::new((walk, space), &mut by_slot)?;
    let mut counts = empty(&[walk.query_count()], Kind::Int, Device::Cpu)?;
    let mut truncated = empty(&[walk.query_count()], Kind::Bool, Device::Cpu)?;
    with_vector_type!(positions, host.fill_matrix(pairs, &mut counts, &mut truncated))?;
    Ok([counts, truncated])
}

struct Host<'a> {
    walk: HostWalk<'a, f64>,
    space: HostPeriodic<'a>,
    /// By slot, so that a query's neighbours lie together, which the atoms need not.
    neighbors: &'a [Neighbor],
}

#[derive(Clone, Copy)]
struct Pair {
    j: u32,
    shift: Shift,
    vector: Vector,
}

/// What an index of 30 bits leaves of a word.
const NUMBER_BITS: u32 = 34;

/// A query's pairs, and their order. A key is the squared length, `j` and the pair's number.
#[derive(Default)]
struct Ranked {
    slots: Vec<u32>,
    /// The image, the number and the slots of each view.
    views: Vec<(Shift, u32, Range<usize>)>,
    pairs: Vec<Pair>,
    keys: Vec<u128>,
}

impl Ranked {
    fn in_order(&self) -> impl Iterator<Item = &Pair> {
        self.keys.iter().map(|&key| &self.pairs[key as usize % (1 << NUMBER_BITS)])
    }
}

impl<'a> Host<'a> {
    fn new(
        (walk, space): (&'a Walk<Cells, Periodic>, &'a Periodic),
        by_slot: &'a mut Tensor,
    ) -> Result<Self> {
        const TASK: usize = 4096;
        /// How far it prefetches. So many spare records follow the last, which thus has a window too.
        const AHEAD: usize = GROUP as usize;
        let (walk, space) = (HostWalk::new(walk)?, space.as_slices()?);
        *by_slot =
            empty(&[space.atoms.len(), size_of::<Neighbor>() / 8], Kind::Double, Device::Cpu)?;
        let (neighbors, records) = (by_slot.as_mut_slice::<Neighbor>()?, walk.records.records);
        walk.workers.for_each(neighbors.chunks_mut(TASK).enumerate(), |(task, neighbors)| {
            for (neighbor, ahead) in
                neighbors.iter_mut().zip(records[task * TASK..].windows(AHEAD + 1))
            {
                prefetch(space.atoms, index_of(&ahead[AHEAD]) as usize);
                let index = index_of(&ahead[0]) as usize;
                *neighbor = space.atoms[index].as_neighbor(index);
            }
        });
        Ok(Self { walk, space, neighbors })
    }

    /// The image and the pairs of one view.
    #[inline(always)]
    fn pairs(
        &self,
        query: &Query<f64>,
        view: u32,
        slots: &[u32],
    ) -> (Shift, impl Iterator<Item = Pair>) {
        let atom = self.space.queries[query.index];
        let lattice = &self.space.lattices[atom.lattice as usize];
        let (image, basis, neighbors) = (atom.image(lattice, view), lattice.basis, self.neighbors);
        let pairs = slots.iter().map(move |&slot| {
            let neighbor = &neighbors[slot as usize];
            let (shift, vector) = atom.towards(neighbor, image, &basis);
            Pair { j: neighbor.index, shift, vector }
        });
        (image, pairs)
    }

    /// Writes the pairs of one view from `place` on, as far as there is room, and returns their end.
    #[inline(always)]
    fn put_view<T: Real, const D: usize, const COPIES: usize>(
        &self,
        (query, view, slots): (&Query<f64>, u32, &[u32]),
        orients: bool,
        (firsts, out): (&mut [i64], &mut Row<i64, T, D>),
        mut place: usize,
    ) -> usize {
        let (i, (image, pairs)) = (query.index as i64, self.pairs(query, view, slots));
        // An atom's shift to itself is the image.
        let least_kept = if orients { i + i64::from(image < [0; 3]) } else { 0 };
        let mut out = out.first(firsts.len());
        for pair in pairs {
            // Arithmetic, since a branch on the order would be a coin toss.
            let (j, turns) = (i64::from(pair.j), i64::from(pair.j) < least_kept);
            let swap = (i ^ j) * i64::from(turns);
            for copy in 0..COPIES {
                let Some(first) = firsts.get_mut(place) else { return place };
                let (own, other) = if copy == 0 { (i, j) } else { (j, i) };
                *first = own ^ swap;
                out.put(place, other ^ swap, &pair, turns != (copy > 0));
                place += 1;
            }
        }
        place
    }

    /// Leaves the first `most` pairs in `ranked`, and returns how many there were.
    fn rank(
        &self,
        (query, finder): (&Query<f64>, &mut Finder<f64>),
        order: Order,
        most: usize,
        ranked: &mut Ranked,
    ) -> usize {
        let Ranked { slots, views, pairs, keys } = ranked;
        slots.clear();
        views.clear();
        let atom = &self.space.queries[query.index];
        finder.visit(query, |view, more| {
            let image = atom.image(&self.space.lattices[atom.lattice as usize], view);
            views.push((image, view, slots.len()..slots.len() + more.len()));
            make_room(slots, more.len());
            slots.extend_from_slice(more);
            true
        });
        // An atom is once in each view, so its shifts are in the order of the views' images.
        views.sort_unstable_by_key(|&(image, ..)| image);
        pairs.clear();
        make_room(pairs, slots.len());
        for (_, view, own) in views {
            pairs.extend(self.pairs(query, *view, &slots[own.clone()]).1);
        }
        let length = |pair: &Pair| {
            if order == Order::Distance { dot(pair.vector, pair.vector) } else { 0.0 }
        };
        keys.clear();
        make_room(keys, pairs.len());
        keys.extend(pairs.iter().zip(0..).map(|(pair, number)| {
            u128::from(length(pair).to_bits()) << 64 | u128::from(pair.j) << NUMBER_BITS | number
        }));
        keep_least(keys, most);
        pairs.len()
    }

    fn fill_list<T: Real, const D: usize>(
        &self,
        counted: &Counted,
        plan: Plan,
        pairs: &mut Pairs,
    ) -> Result<()>
    where
        [T; D]: Pod,
        [i32; D]: Pod,
    {
        let (length, copies) = (pairs.j.numel(), plan.copies);
        let (firsts, results) = (
            Scattered::<i64>::unwritten(&mut pairs.i, &self.walk.workers)?,
            Results::<i64, T, D>::new(
                &mut pairs.j,
                &mut pairs.shifts,
                &mut pairs.vectors,
                &self.walk.workers,
            )?,
        );
        let write = |query: &Query<f64>,
                     row: Range<usize>,
                     finder: &mut Finder<f64>,
                     ranked: &mut Ranked| {
            let row = row.start * copies..length.min(row.end * copies);
            // SAFETY: no two queries' rows overlap.
            let (firsts, mut out) = unsafe { (firsts.row(row.clone()), results.row(row)) };
            let (i, mut place) = (query.index as i64, 0);
            if let Some(order) = plan.order {
                self.rank((query, finder), order, firsts.len(), ranked);
                firsts.fill(i);
                return ranked
                    .in_order()
                    .enumerate()
                    .for_each(|(place, pair)| out.put(place, pair.j.into(), pair, false));
            }
            finder.visit(query, |view, slots| {
                let (view, to) = ((query, view, slots), (&mut *firsts, &mut out));
                place = vectorized(
                    #[inline(always)]
                    || match copies {
                        1 => self.put_view::<T, D, 1>(view, plan.orients, to, place),
                        _ => self.put_view::<T, D, 2>(view, plan.orients, to, place),
                    },
                );
                place < firsts.len()
            });
        };
        let prepare = |row: Range<usize>| {
            let row = row.start * copies..row.end * copies;
            firsts.prefetch_row(row.clone());
            results.prefetch_row(row);
        };
        self.walk.fill((counted, length.div_ceil(copies)), prepare, write)?;
        let padding = length.min(counted.pairs * copies)..length;
        // SAFETY: the rows are written, and lie before these.
        let (firsts, mut out) = unsafe { (firsts.row(padding.clone()), results.row(padding)) };
        firsts.fill(-1);
        out.pad_from(0, -1);
        Ok(())
    }

    fn fill_matrix<T: Real, const D: usize>(
        &self,
        pairs: &mut Pairs,
        counts: &mut Tensor,
        truncated: &mut Tensor,
    ) -> Result<()>
    where
        [T; D]: Pod,
        [i32; D]: Pod,
    {
        let k = pairs.j.shape()[1] as usize;
        let results = Results::<i32, T, D>::new(
            &mut pairs.j,
            &mut pairs.shifts,
            &mut pairs.vectors,
            &self.walk.workers,
        )?;
        let (counts, truncated) =
            (Scattered::<u32>::new(counts)?, Scattered::<u8>::new(truncated)?);
        self.walk.for_each(|query, finder, ranked: &mut Ranked| {
            let own = query.index..query.index + 1;
            // SAFETY: each query is visited once and has an index of its own.
            let (mut out, count, truncated) = unsafe {
                (
                    results.row(own.start * k..own.end * k),
                    counts.row(own.clone()),
                    truncated.row(own),
                )
            };
            let found = self.rank((query, finder), Order::Distance, k, ranked);
            ranked
                .in_order()
                .enumerate()
                .for_each(|(place, pair)| out.put(place, pair.j as i32, pair, false));
            out.pad_from(found.min(k), -1);
            (count[0], truncated[0]) = (found.min(k) as u32, (found > k).into());
        });
        Ok(())
    }
}

/// What a list and a matrix both have.
struct Results<'a, J, T, const D: usize> {
    j: Scattered<'a, J>,
    shifts: Scattered<'a, [i32; D]>,
    vectors: Scattered<'a, [T; D]>,
}

impl<'a, J: Pod, T: Real, const D: usize> Results<'a, J, T, D>
where
    [T; D]: Pod,
    [i32; D]: Pod,
{
    fn new(
        j: &'a mut Tensor,
        shifts: &'a mut Tensor,
        vectors: &'a mut Tensor,
        workers: &Workers,
    ) -> Result<Self> {
        Ok(Self {
            j: Scattered::unwritten(j, workers)?,
            shifts: Scattered::unwritten(shifts, workers)?,
            vectors: Scattered::unwritten(vectors, workers)?,
        })
    }

    #[inline(always)]
    fn prefetch_row(&self, range: Range<usize>) {
        self.j.prefetch_row(range.clone());
        self.shifts.prefetch_row(range.clone());
        self.vectors.prefetch_row(range);
    }

    /// # Safety
    /// As for [`Scattered::row`].
    #[inline(always)]
    unsafe fn row(&self, range: Range<usize>) -> Row<'_, J, T, D> {
        // SAFETY: the caller's promise.
        unsafe {
            Row {
                j: self.j.row(range.clone()),
                shifts: self.shifts.row(range.clone()),
                vectors: self.vectors.row(range),
            }
        }
    }
}

struct Row<'a, J, T, const D: usize> {
    j: &'a mut [J],
    shifts: &'a mut [[i32; D]],
    vectors: &'a mut [[T; D]],
}

impl<J: Copy, T: Real, const D: usize> Row<'_, J, T, D> {
    /// With one length, one check serves all three.
    #[inline(always)]
    fn first(&mut self, length: usize) -> Row<'_, J, T, D> {
        Row {
            j: &mut self.j[..length],
            shifts: &mut self.shifts[..length],
            vectors: &mut self.vectors[..length],
        }
    }

    #[inline(always)]
    fn put(&mut self, place: usize, j: J, pair: &Pair, is_turned: bool) {
        let sign = 1 - 2 * i32::from(is_turned);
        self.j[place] = j;
        self.shifts[place] = from_fn(|axis| sign * pair.shift[axis]);
        // Adding zero turns -0 into 0.
        self.vectors[place] = from_fn(|axis| T::of(f64::from(sign) * pair.vector[axis] + 0.0));
    }

    fn pad_from(&mut self, place: usize, j: J) {
        self.j[place..].fill(j);
        self.shifts[place..].fill([0; D]);
        self.vectors[place..].fill([T::zero(); D]);
    }
}
