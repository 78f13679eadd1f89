//! Numbering the voxels of consecutive points, on one thread.

use std::ops::Range;

use crate::cpu::make_room;
use crate::voxelize::assign::canvas::{BEYOND, Canvas, Coordinate};
use crate::voxelize::input::HostInput;
use crate::voxelize::numbering::{BLOCK, Key, NONE, Numbering};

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
        // By axis, so that each loop takes whole vectors.
        let (mut axes, mut voxels) = ([[T::zeroed(); BLOCK]; DIMS], [[0; BLOCK]; DIMS]);
        for (offset, point) in (0..BLOCK).zip(&points.rows::<DIMS>()[rows.clone()]) {
            (0..DIMS).for_each(|axis| axes[axis][offset] = point[axis]);
        }
        self.faults.fill(0);
        for (axis, (voxels, values)) in voxels.iter_mut().zip(&axes).enumerate() {
            let place = T::placing(canvas, axis);
            for ((voxel, faults), &value) in voxels.iter_mut().zip(&mut self.faults).zip(values) {
                let placed = place(value);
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
pub struct Stretch {
    pub voxels: Numbering,
    pub counts: Vec<u32>,
    pub first_beyond: Option<usize>,
}

impl Stretch {
    #[inline(always)]
    pub fn number<T: Coordinate, const DIMS: usize>(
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
