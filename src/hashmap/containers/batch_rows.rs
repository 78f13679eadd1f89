//! Numbering the distinct rows that an insert gave, so that scratch can follow the batch and not the
//! capacity. The numbers vary between runs on CUDA, and no result depends on them.

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use super::{THREADS, claim_rows, indices, load, number_rows};
use crate::cpu::vectorized;
use crate::cuda::{DevicePtr, Grid, kernel_struct, shared_constants};
use crate::hashmap::map::Keys;
use crate::hashmap::mask::Mask;
use crate::torch::{Call, TensorExt, empty};

shared_constants! {
    const MIX_ROW: u32 = 0x9e37_79b9;
}

const NONE: u32 = u32::MAX;

/// The argument `indices`, of an insert that had the argument `mask`.
pub struct Batch {
    pub indices: Tensor,
    pub mask: Mask,
    pub count: usize,
    /// If a key that counts has no row below this, the insert was refused.
    pub capacity: usize,
}

/// All are int32.
pub struct BatchRows {
    /// Of each key, or -1 if it does not count. All are -1 in a refused batch.
    pub numbers: Tensor,
    /// Of each number. Those not in use are -1, and on CUDA they come last.
    pub rows: Tensor,
    /// The same, but -1 for a row that was `inserted`.
    pub old_rows: Tensor,
}

impl Batch {
    pub fn new(call: &Call, device: Device, owner: &str, capacity: usize) -> Result<Self> {
        let indices = indices(call, device, owner)?;
        let keys = Keys { count: indices.numel(), tensor: indices };
        let mask = Mask::of_call(call, &keys, &[])?;
        Ok(Self { indices: keys.tensor, mask, count: keys.count, capacity })
    }

    /// `inserted` is bool, packed and as long as the batch.
    pub fn number_rows(&self, inserted: Option<&Tensor>) -> Result<BatchRows> {
        let ints = |length| empty(&[length], Kind::Int, self.indices.place());
        if self.indices.place() == Device::Cpu
            && let Some(all) = self.rows_as_numbers(inserted)?
        {
            return Ok(all);
        }
        let most = self.count.min(self.capacity);
        let mut all =
            BatchRows { numbers: ints(self.count)?, rows: ints(most)?, old_rows: ints(most)? };
        // A row is its own slot if there are that many.
        let slots = self.capacity.min(2 * self.count);
        if self.indices.place() != Device::Cpu {
            self.number_on_cuda(inserted, slots, &all)?;
            return Ok(all);
        }
        let inserted = flags(inserted)?;
        let used = self.number_on_cpu(inserted, ints(slots)?.as_mut_slice()?, &mut all)? as i64;
        let (rows, old_rows) = (all.rows.f_narrow(0, 0, used)?, all.old_rows.f_narrow(0, 0, used)?);
        Ok(BatchRows { numbers: all.numbers, rows, old_rows })
    }

    /// Where all rows are below the batch's length, as a scan's often are, each is its own number.
    fn rows_as_numbers(&self, inserted: Option<&Tensor>) -> Result<Option<BatchRows>> {
        let (indices, counts) = (self.indices.as_slice::<u32>()?, self.mask.on_cpu()?);
        let end = vectorized(
            #[inline(always)]
            || indices.iter().fold(0, |end, row| row.wrapping_add(1).max(end)) as usize,
        );
        if end > self.count.min(self.capacity) {
            return Ok(None);
        }
        let mut rows = empty(&[end], Kind::Int, Device::Cpu)?;
        let used = rows.as_mut_slice::<u32>()?;
        used.fill(NONE);
        for (position, &row) in indices.iter().enumerate() {
            match (used.get_mut(row as usize), counts(position)) {
                (Some(place), true) => *place = row,
                (None, false) => {}
                _ => return Ok(None),
            }
        }
        let mut old_rows = rows.packed_copy()?;
        let (old, inserted) = (old_rows.as_mut_slice::<u32>()?, flags(inserted)?);
        for (rows, inserted) in indices.chunks(64).zip(inserted.chunks(64)) {
            if inserted.iter().fold(0, |any, flag| any | flag) != 0 {
                for (&row, &flag) in rows.iter().zip(inserted) {
                    if let Some(place) = old.get_mut(row as usize) {
                        *place |= NONE * u32::from(flag != 0);
                    }
                }
            }
        }
        Ok(Some(BatchRows { numbers: self.indices.shallow_clone(), rows, old_rows }))
    }

    /// Returns how many rows there are. A slot holds a number.
    fn number_on_cpu(
        &self,
        inserted: &[u8],
        slots: &mut [u32],
        all: &mut BatchRows,
    ) -> Result<usize> {
        let (counts, numbers) = (self.mask.on_cpu()?, all.numbers.as_mut_slice::<u32>()?);
        let (rows, old_rows) =
            (all.rows.as_mut_slice::<u32>()?, all.old_rows.as_mut_slice::<u32>()?);
        let (is_direct, mut used) = (slots.len() == self.capacity, 0);
        slots.fill(NONE);
        for (position, &row) in self.indices.as_slice::<u32>()?.iter().enumerate() {
            if !counts(position) {
                numbers[position] = NONE;
                continue;
            } else if row as usize >= self.capacity {
                numbers.fill(NONE);
                return Ok(0);
            }
            let mut slot = row as usize;
            if !is_direct {
                slot = (row.wrapping_mul(MIX_ROW) as usize * slots.len()) >> 32;
                while rows.get(slots[slot] as usize).is_some_and(|&held| held != row) {
                    slot = if slot + 1 < slots.len() { slot + 1 } else { 0 };
                }
            }
            // With no branch on whether the row is new, which would often be mispredicted.
            let number = slots[slot].min(used as u32);
            if used < rows.len() {
                let is_new = inserted.get(position).is_some_and(|&flag| flag != 0);
                (rows[used], old_rows[used]) = (row, if is_new { NONE } else { row });
            }
            used += usize::from(number as usize == used);
            (slots[slot], numbers[position]) = (number, number);
        }
        Ok(used)
    }

    fn number_on_cuda(
        &self,
        inserted: Option<&Tensor>,
        slots: usize,
        all: &BatchRows,
    ) -> Result<()> {
        let kernels = load(self.indices.place())?;
        let scratch = empty(&[2 + slots], Kind::Int64, self.indices.place())?;
        let words = DevicePtr::<u32>::of(&scratch);
        kernels.stream.clear(words.offset(0), 1 + slots.div_ceil(2))?;
        let job = NumberRows {
            indices: DevicePtr::of(&self.indices),
            wanted: self.mask.on_gpu(),
            inserted: DevicePtr::of_optional(inserted),
            refused: words,
            used: words.offset(1),
            slots: words.offset(2),
            slot_numbers: words.offset(2 + slots),
            numbers: DevicePtr::of(&all.numbers),
            rows: DevicePtr::of(&all.rows),
            old_rows: DevicePtr::of(&all.old_rows),
            count: self.count as u32,
            capacity: self.capacity as u32,
            slot_count: slots as u32,
        };
        let grid = Grid::covering(self.count, THREADS);
        kernels.launch_early(claim_rows, grid, job)?;
        kernels.launch_early(number_rows, grid, job)
    }
}

fn flags(tensor: Option<&Tensor>) -> Result<&[u8]> {
    tensor.map_or(Ok(&[]), TensorExt::as_slice)
}

kernel_struct! {
    pub struct NumberRows: constants {
        indices: DevicePtr<u32>,
        wanted: DevicePtr<u8>,
        inserted: DevicePtr<u8>,
        refused: DevicePtr<u32>,
        used: DevicePtr<u32>,
        /// One more than a row, or 0.
        slots: DevicePtr<u32>,
        slot_numbers: DevicePtr<u32>,
        /// Each key's slot, and then its number.
        numbers: DevicePtr<u32>,
        rows: DevicePtr<u32>,
        old_rows: DevicePtr<u32>,
        count: u32,
        capacity: u32,
        slot_count: u32,
    }
}
