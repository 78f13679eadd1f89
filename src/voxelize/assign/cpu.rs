//! Each thread numbers the voxels of one stretch of the points. Those numberings are then merged, in
//! order, into the first.

use anyhow::Result;

use super::canvas::{Canvas, Coordinate};
use super::{Assigned, Task, Voxels};
use crate::cpu::{Workers, filled, make_room, vectorized};
use crate::torch::TensorExt;
use crate::voxelize::input::HostInput;
use crate::voxelize::numbering::{BLOCK, Key, NONE, Numbering};

/// The fewest points of a stretch.
const STRETCH: usize = 1 << 14;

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
        let (mut keys, mut offsets, mut numbers) =
            ([Key::default(); BLOCK], [0u16; BLOCK], [0; BLOCK]);
        for (inverse, start) in inverse.chunks_mut(BLOCK).zip((first..).step_by(BLOCK)) {
            let mut count = 0;
            for offset in 0..inverse.len() {
                let (point, mut is_in) = (&points.row(start + offset)[..DIMS], true);
                let mut wide = [0, 0, 0, points.item(start + offset)];
                for (axis, coordinate) in point.iter().enumerate() {
                    let voxel = coordinate.voxel(canvas, axis);
                    (wide[axis], is_in) = (voxel.unwrap_or(0), is_in & voxel.is_some());
                }
                let fits =
                    wide.iter().fold(true, |fits, &part| fits & (i64::from(part as i32) == part));
                if is_in && !fits {
                    self.first_beyond.get_or_insert(start + offset);
                }
                (keys[count], offsets[count]) = (wide.map(|part| part as i32), offset as u16);
                count += usize::from(is_in & fits);
            }
            self.voxels.enter(&keys[..count], &mut numbers);
            make_room(&mut self.counts, count);
            self.counts.resize(self.voxels.keys.len(), 0);
            inverse.fill(NONE);
            for (&offset, &number) in offsets[..count].iter().zip(&numbers) {
                inverse[usize::from(offset)] = number;
                self.counts[number as usize] += 1;
            }
        }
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
        vectorized(
            #[inline(always)]
            || match dims {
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
