//! Each thread numbers the voxels of one stretch of the points. A voxel's *origin* is its entry in the
//! first stretch that has it. All threads look for the origins, whose order is that of the result.

mod stretch;

use std::hint::select_unpredictable;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use anyhow::Result;

use self::stretch::Stretch;
use super::canvas::Coordinate;
use super::{Assigned, Task, Voxels};
use crate::cpu::{Workers, atomic_u32, prefetch, with_vectors};
use crate::torch::TensorExt;
use crate::voxelize::numbering::{BLOCK, Key, NONE, VoxelRows};

/// The fewest points of a stretch.
const STRETCH: usize = 1 << 13;
/// The entries of one task.
const PIECE: usize = 8 * BLOCK;

pub fn assign<T: Coordinate>(task: &Task) -> Result<Assigned> {
    let (points, canvas, dims) = (task.points.on_cpu::<T>()?, task.canvas, task.points.dims);
    let (count, mut inverse) = (task.points.count, task.ints(task.points.count)?);
    let (workers, numbers) = (Workers::new(count >= 2 * STRETCH), inverse.as_mut_slice::<u32>()?);
    // Each further stretch is another table to look in, which a small cloud does not repay. With
    // very many threads, those looks would take longer than the numbering.
    let most = (count / (8 * STRETCH)).max(4).min((8 * workers.count()).isqrt());
    let length = count.div_ceil(workers.count().min(most)).max(STRETCH);
    let mut stretches: Vec<_> = (0..count.div_ceil(length)).map(|_| Stretch::default()).collect();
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

    let entries = Entries::of(&stretches);
    let mut links = task.ints(entries.starts[stretches.len()])?;
    let links = links.as_mut_slice::<u32>()?;
    let mut pieces = entries.pieces();
    workers.for_each(cut(links, &pieces).zip(&mut pieces), |(links, piece)| {
        entries.find_origins(piece, links)
    });

    let rows = task.max_voxels.unwrap_or(pieces.iter().map(|piece| piece.origins).sum());
    let (mut keys, mut counts) = (task.points.empty_voxels(rows)?, task.ints(rows)?);
    let (mut voxels, mut totals, mut first) =
        (VoxelRows::of(&mut keys)?, counts.as_mut_slice()?, 0);
    let tasks = cut(links, &pieces).zip(&pieces).map(|(links, piece)| {
        let kept = piece.origins.min(totals.len());
        let own = (voxels.split_off(kept), totals.split_off_mut(..kept).unwrap_or_default());
        first += piece.origins;
        (links, piece, first - piece.origins, own)
    });
    workers.for_each(tasks, |(links, piece, first, own)| {
        entries.write_origins(piece, links, first, own)
    });
    voxels.write(&[]);
    totals.fill(0);

    let mut copy = task.ints(if task.copies { count } else { 0 })?;
    let copies =
        copy.as_mut_slice()?.chunks_mut(length).chain(std::iter::repeat_with(Default::default));
    let (links, totals) = (atomic_u32(links), atomic_u32(counts.as_mut_slice()?));
    let tasks = stretches.iter().zip(&entries.starts).zip(numbers.chunks_mut(length)).zip(copies);
    workers.for_each(tasks, |(((stretch, &start), numbers), copy): (_, &mut [u32])| {
        let own = &links[start..][..stretch.counts.len()];
        // The first stretch's numbers are their rows already.
        if start > 0 || own.len() > rows {
            follow_links((links, own), &stretch.counts, totals);
            for number in &mut *numbers {
                let row = own.get(*number as usize).map_or(NONE, |link| link.load(Relaxed));
                *number = if (row as usize) < rows { row } else { NONE };
            }
        }
        copy.copy_from_slice(&numbers[..copy.len()]);
    });
    Ok(Assigned::Voxels(Voxels { count: rows, keys, counts, inverses: [inverse, copy] }))
}

/// The *link* of an entry is this plus its origin's place among all entries. An origin's is its row.
const REPEAT: u32 = 1 << 31;

/// Turns the links of a stretch's repeats into rows, and adds their counts to those.
fn follow_links((all, own): (&[AtomicU32], &[AtomicU32]), counts: &[u32], totals: &[AtomicU32]) {
    for (own, counts) in own.chunks(BLOCK).zip(counts.chunks(BLOCK)) {
        // Listed first, since nothing overlaps an atomic addition.
        let (mut repeats, mut found) = ([(0, 0); BLOCK], 0);
        for (offset, link) in own.iter().enumerate() {
            repeats[found] = (offset, link.load(Relaxed));
            found += usize::from(repeats[found].1 >= REPEAT);
        }
        for (offset, link) in &mut repeats[..found] {
            *link = all[(*link - REPEAT) as usize].load(Relaxed);
            own[*offset].store(*link, Relaxed);
            prefetch(totals, *link as usize);
        }
        for &(offset, row) in &repeats[..found] {
            totals.get(row as usize).map(|total| total.fetch_add(counts[offset], Relaxed));
        }
    }
}

/// The voxels of all stretches, one after the other.
struct Entries<'a> {
    stretches: &'a [Stretch],
    starts: Vec<usize>,
}

/// Some entries of one stretch.
struct Piece {
    stretch: usize,
    numbers: std::ops::Range<usize>,
    /// How many are origins.
    origins: usize,
}

/// The links of each piece.
fn cut<'a>(mut links: &'a mut [u32], pieces: &[Piece]) -> std::vec::IntoIter<&'a mut [u32]> {
    let of_piece = |piece: &Piece| links.split_off_mut(..piece.numbers.len()).unwrap_or_default();
    pieces.iter().map(of_piece).collect::<Vec<_>>().into_iter()
}

impl<'a> Entries<'a> {
    fn of(stretches: &'a [Stretch]) -> Self {
        let mut starts = vec![0];
        stretches.iter().for_each(|it| starts.push(starts[starts.len() - 1] + it.counts.len()));
        Self { stretches, starts }
    }

    fn pieces(&self) -> Vec<Piece> {
        let of_stretch = |(stretch, own): (usize, &Stretch)| {
            let count = own.counts.len();
            (0..count).step_by(PIECE).map(move |first| Piece {
                stretch,
                numbers: first..count.min(first + PIECE),
                origins: 0,
            })
        };
        self.stretches.iter().enumerate().flat_map(of_stretch).collect()
    }

    /// Writes the links of the repeats, and zero for the origins.
    fn find_origins(&self, piece: &mut Piece, links: &mut [u32]) {
        links.fill(0);
        if piece.stretch == 0 {
            piece.origins = links.len();
            return;
        }
        let all = &self.stretches[piece.stretch].voxels.keys[piece.numbers.clone()];
        let (mut keys, mut numbers, mut origins) = ([Key::default(); BLOCK], [0; BLOCK], 0);
        for (given, links) in all.chunks(BLOCK).zip(links.chunks_mut(BLOCK)) {
            let (mut left, mut offsets): (_, [u16; BLOCK]) =
                (given.len(), std::array::from_fn(|it| it as u16));
            keys[..left].copy_from_slice(given);
            for (earlier, &start) in self.stretches[..piece.stretch].iter().zip(&self.starts) {
                earlier.voxels.find(&keys[..left], &mut numbers);
                for place in 0..std::mem::take(&mut left) {
                    let (number, offset) = (numbers[place], offsets[place]);
                    links[usize::from(offset)] = select_unpredictable(
                        number == NONE,
                        0,
                        number.wrapping_add(REPEAT + start as u32),
                    );
                    (keys[left], offsets[left]) = (keys[place], offset);
                    left += usize::from(number == NONE);
                }
            }
            origins += left;
        }
        piece.origins = origins;
    }

    /// Gives the origins their rows, from `first` on, and writes those that the result has room for.
    fn write_origins(
        &self,
        piece: &Piece,
        links: &mut [u32],
        first: usize,
        (mut voxels, totals): (VoxelRows, &mut [u32]),
    ) {
        let stretch = &self.stretches[piece.stretch];
        let (keys, counts) =
            (&stretch.voxels.keys[piece.numbers.clone()], &stretch.counts[piece.numbers.clone()]);
        if piece.origins == links.len() {
            links.iter_mut().zip(first as u32..).for_each(|(link, row)| *link = row);
            totals.copy_from_slice(&counts[..totals.len()]);
            return voxels.write(keys);
        }
        let (mut own_keys, mut own_counts, mut found) = ([Key::default(); PIECE], [0; PIECE], 0);
        for ((link, &key), &count) in links.iter_mut().zip(keys).zip(counts) {
            (own_keys[found], own_counts[found]) = (key, count);
            let is_origin = *link < REPEAT;
            *link = select_unpredictable(is_origin, (first + found) as u32, *link);
            found += usize::from(is_origin);
        }
        totals.copy_from_slice(&own_counts[..totals.len()]);
        voxels.write(&own_keys[..found]);
    }
}
