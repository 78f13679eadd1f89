//! Each thread numbers the voxels of one stretch of the points. Those numberings are then merged, in
//! order, into the first.

use std::ops::Range;

use anyhow::Result;

use super::canvas::{BEYOND, Canvas, Coordinate};
use super::{Assigned, Task, Voxels};
use crate::cpu::{Workers, filled, make_room, with_vectors};
use crate::torch::TensorExt;
use crate::voxelize::input::HostInput;
use crate::voxelize::numbering::{BLOCK, Key, NONE, Numbering};

/// The fewest points of a stretch.
const STRETCH: usize = 1 << 14;

/// Some consecutive points.
struct Block {
    keys: [Key; BLOCK],
    faults: [u32; BLOCK],
}

impl Block {
    #[inline(always)]
    fn place<T: Coordinate, const DIMS: usize>(
        &mut self,
        points: &HostInput<T>,
        canvas: &Canvas,
        rows: Range<usize>,
    ) {
        let (coordinates, mut voxels) = (&points.rows::<DIMS>()[rows.clone()], [[0; BLOCK]; DIMS]);
        self.faults.fill(0);
        for (axis, voxels) in voxels.iter_mut().enumerate() {
            let place = T::placing(canvas, axis);
            for ((voxel, faults), point) in voxels.iter_mut().zip(&mut self.faults).zip(coordinates)
            {
                let placed = place(point[axis]);
                (*voxel, *faults) = (placed.0, *faults | placed.1);
            }
        }
        for (offset, key) in self.keys.iter_mut().enumerate() {
            *key = std::array::from_fn(|axis| voxels.get(axis).map_or(0, |voxels| voxels[offset]));
        }
        if points.is_batched() {
            for ((key, faults), row) in self.keys.iter_mut().zip(&mut self.faults).zip(rows) {
                key[3] = points.item(row) as i32;
                *faults |= u32::from(i64::from(key[3]) != points.item(row)) * BEYOND;
            }
        }
    }
}

#[derive(Default)]
struct Stretch {
    voxels: Numbering,
    counts: Vec<u32>,
    first_beyond: Option<usize>,
    /// Each voxel's number in the merged numbering.
    merged: Vec<u32>,
}

impl Stretch {
    #[inline(always)]
    fn number<T: Coordinate, const DIMS: usize>(
        &mut self,
        points: &HostInput<T>,
        canvas: &Canvas,
        first: usize,
        inverse: &mut [u32],
    ) {
        let mut block = Block { keys: [Key::default(); BLOCK], faults: [0; BLOCK] };
        let total = inverse.len();
        for (inverse, done) in inverse.chunks_mut(BLOCK).zip((0..).step_by(BLOCK)) {
            let (start, length) = (first + done, inverse.len());
            block.place::<T, DIMS>(points, canvas, start..start + length);
            self.voxels.expect(length, (done, total));
            let faults = &block.faults[..length];
            if faults.iter().fold(0, |all, fault| all | fault) == 0 {
                self.enter(&block.keys[..length], inverse);
                continue;
            }
            let beyond = faults.iter().position(|&fault| fault == BEYOND);
            self.first_beyond = self.first_beyond.or(beyond.map(|offset| start + offset));
            let (mut count, mut numbers) = (0, [0; BLOCK]);
            for (offset, &fault) in faults.iter().enumerate() {
                block.keys[count] = block.keys[offset];
                count += usize::from(fault == 0);
            }
            self.enter(&block.keys[..count], &mut numbers[..count]);
            count = 0;
            for (number, &fault) in inverse.iter_mut().zip(faults) {
                *number = if fault == 0 { numbers[count] } else { NONE };
                count += usize::from(fault == 0);
            }
        }
    }

    #[inline(always)]
    fn enter(&mut self, keys: &[Key], numbers: &mut [u32]) {
        self.voxels.enter(keys, numbers);
        let (length, room) =
            (self.voxels.keys.len(), self.voxels.keys.capacity() - self.counts.len());
        make_room(&mut self.counts, room);
        self.counts.resize(length, 0);
        numbers.iter().for_each(|&number| self.counts[number as usize] += 1);
    }
}

pub fn assign<T: Coordinate>(task: &Task) -> Result<Assigned> {
    let (points, canvas, dims) = (task.points.on_cpu::<T>()?, task.canvas, task.points.dims);
    let (count, mut inverse) = (task.points.count, task.ints(task.points.count)?);
    let (workers, numbers) = (Workers::new(count >= 2 * STRETCH)?, inverse.as_mut_slice::<u32>()?);
    let length = count.div_ceil(workers.count()).max(STRETCH);
    let mut stretches: Vec<_> =
        (0..count.div_ceil(length).max(1)).map(|_| Stretch::default()).collect();
    let tasks = stretches.iter_mut().zip(numbers.chunks_mut(length)).zip((0..).step_by(length));
    workers.for_each(tasks, |((shared, inverse), first)| {
        // A local one shares no cache line with another thread's.
        let mut own = Stretch::default();
        with_vectors(
            #[inline(always)]
            |_| match dims {
                1 => own.number::<T, 1>(&points, &canvas, first, inverse),
                2 => own.number::<T, 2>(&points, &canvas, first, inverse),
                _ => own.number::<T, 3>(&points, &canvas, first, inverse),
            },
        );
        *shared = own;
    });
    if let (Some(point), None) = (stretches.iter().find_map(|it| it.first_beyond), task.max_voxels)
    {
        return Ok(Assigned::Beyond { point });
    }

    let mut voxels = std::mem::take(&mut stretches[0].voxels);
    for later in &mut stretches[1..] {
        later.merged = filled(later.counts.len(), 0);
        voxels.enter(&std::mem::take(&mut later.voxels).keys, &mut later.merged);
    }
    let rows = task.max_voxels.unwrap_or(voxels.keys.len());
    let (mut keys, mut counts) = (task.points.empty_voxels(rows)?, task.ints(rows)?);
    voxels.write_voxels(&mut keys)?;
    let totals = counts.as_mut_slice::<u32>()?;
    totals.fill(0);
    for stretch in &stretches {
        for (own, &count) in (0..).zip(&stretch.counts) {
            if let Some(total) = totals.get_mut(merged(stretch, own, rows) as usize) {
                *total += count;
            }
        }
    }
    workers.for_each(stretches.iter().zip(numbers.chunks_mut(length)), |(stretch, numbers)| {
        numbers.iter_mut().for_each(|number| *number = merged(stretch, *number, rows));
    });
    let copy = if task.copies { inverse.packed_copy()? } else { task.ints(0)? };
    Ok(Assigned::Voxels(Voxels { count: rows, keys, counts, inverses: [inverse, copy] }))
}

/// The row of a stretch's own number. Those of the first stretch stay, as does `NONE`.
#[inline(always)]
fn merged(stretch: &Stretch, own: u32, rows: usize) -> u32 {
    let number = stretch.merged.get(own as usize).copied().unwrap_or(own);
    if (number as usize) < rows { number } else { NONE }
}
