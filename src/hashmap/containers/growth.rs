//! What a container asks before it grows.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use anyhow::{Result, ensure};
use tch::{Device, Kind, Tensor};

use super::{THREADS, clear_if_refused, count_refused, indices, load, look_for_refused};
use crate::cpu::Workers;
use crate::cuda::{DevicePtr, Grid, Stream, kernel_struct, shared_constants};
use crate::hashmap::layout::{FREE_COUNT, HEADER_WORDS, HIGH_WATER, REFUSALS};
use crate::hashmap::map::{Keys, Map};
use crate::hashmap::mask::Mask;
use crate::torch::{Call, Operator, TensorExt, empty};

/// The keys of one CPU task.
const BLOCK: usize = 4096;
/// Most batches fit. From this length on, a GPU finds that out before it clears a table for them.
const LARGE_BATCH: usize = 1 << 21;

shared_constants! {
    const MIX_PIECE: u64 = 0x2127_599b_f432_5c37;
}

/// After an insert of `keys` that gave `indices`: the size, plus the distinct keys it refused.
///
/// A container reads that one number, and grows if it exceeds the capacity. The user then saw no
/// refusal, so this takes it off the count.
pub const ROWS_NEEDED: Operator = Operator {
    schema: "_hashmap_rows_needed(Tensor(a!) table, Tensor key_buffer, Tensor keys, \
             Tensor indices, Tensor? mask=None) -> Tensor",
    waits: false,
    run: hashmap_rows_needed,
};

fn hashmap_rows_needed(call: &Call) -> Result<Vec<Tensor>> {
    let map = Map::of_call(call)?;
    let (keys, indices) = (map.keys(call)?, indices(call, map.device, "table")?);
    let count = indices.numel();
    ensure!(count == keys.count, "indices must have the {} rows of keys, got {count}", keys.count);
    let mask = Mask::of_call(call, &keys, &[map.table])?;
    let _lock = map.lock_to_write();
    Ok(vec![match map.device {
        Device::Cpu => rows_needed_on_cpu(&map, &keys, &mask, indices.as_slice()?)?,
        _ => rows_needed_on_cuda(&map, &keys, &mask, &indices)?,
    }])
}

fn rows_needed_on_cpu(map: &Map, keys: &Keys, mask: &Mask, indices: &[i32]) -> Result<Tensor> {
    let counts = mask.on_cpu()?;
    let refused = indices.iter().zip(0..).filter(|&(&row, at)| row < 0 && counts(at)).count();
    let distinct = AtomicU32::new(0);
    if refused > 0 {
        let slots = empty(&[2 * refused], Kind::Int, Device::Cpu)?.f_zero_()?;
        let set = PositionSet {
            // SAFETY: the tensor is new, and this is its only view.
            slots: unsafe { slots.atomics(0..slots.addresses().len()) }?,
            pieces: keys.tensor.as_slice()?,
            key_pieces: map.layout.format.bytes() / 2,
        };
        let blocks = indices.chunks(BLOCK).zip((0..).step_by(BLOCK));
        Workers::new(refused > 2 * BLOCK).for_each(blocks, |(rows, start)| {
            let added =
                rows.iter().zip(start..).filter(|&(&row, at)| row < 0 && counts(at) && set.add(at));
            distinct.fetch_add(added.count() as u32, Relaxed);
        });
    }
    // SAFETY: the header is viewed only as atomics.
    let header: &[AtomicU32] = unsafe { map.table.atomics(0..4 * HEADER_WORDS) }?;
    let word = |index: usize| header[index].load(Relaxed);
    header[REFUSALS].store(word(REFUSALS).saturating_sub(u32::from(refused > 0)), Relaxed);
    let size = word(HIGH_WATER).wrapping_sub(word(FREE_COUNT));
    let mut needed = empty(&[], Kind::Int, Device::Cpu)?;
    needed.as_mut_slice::<u32>()?[0] = size.wrapping_add(distinct.into_inner());
    Ok(needed)
}

/// Keys of a batch, by linear probing. A slot holds a position plus one.
struct PositionSet<'a> {
    slots: &'a [AtomicU32],
    /// Every key format is a whole number of 16-bit pieces.
    pieces: &'a [u16],
    key_pieces: usize,
}

impl PositionSet<'_> {
    /// Whether the key at `position` was new.
    fn add(&self, position: usize) -> bool {
        let key = |position: usize| &self.pieces[position * self.key_pieces..][..self.key_pieces];
        let hash = key(position).iter().fold(MIX_PIECE, |hash, &piece| {
            (hash ^ (hash >> 32) ^ u64::from(piece)).wrapping_mul(MIX_PIECE)
        });
        let (before, from) =
            self.slots.split_at((((hash >> 32) * self.slots.len() as u64) >> 32) as usize);
        for slot in from.iter().chain(before) {
            let held = match slot.load(Relaxed) {
                0 => slot
                    .compare_exchange(0, position as u32 + 1, Relaxed, Relaxed)
                    .unwrap_or_else(|held| held),
                held => held,
            };
            if held == 0 || key(held as usize - 1) == key(position) {
                return held == 0;
            }
        }
        false
    }
}

fn rows_needed_on_cuda(map: &Map, keys: &Keys, mask: &Mask, indices: &Tensor) -> Result<Tensor> {
    let kernels = load(map.device)?;
    // The result, the count of distinct keys, whether there are any, then the slots.
    let scratch = empty(&[3 + 2 * keys.count], Kind::Int, map.device)?;
    let words = DevicePtr::<u32>::of(&scratch);
    let looks_first = keys.count >= LARGE_BATCH;
    kernels.stream.zero(words, if looks_first { 3 } else { scratch.numel() })?;
    let job = CountRefused {
        header: DevicePtr::of(map.table),
        pieces: DevicePtr::of(&keys.tensor),
        indices: DevicePtr::of(indices),
        wanted: mask.on_gpu(),
        needed: words,
        distinct: words.offset(1),
        any_refused: if looks_first { words.offset(2) } else { DevicePtr::NULL },
        slots: words.offset(3),
        slot_count: 2 * keys.count as u32,
        count: keys.count as u32,
        key_pieces: map.layout.format.bytes() as u32 / 2,
    };
    let blocks =
        keys.count.div_ceil(THREADS as usize).clamp(1, 8 * kernels.stream.multiprocessors());
    let grid = Grid { blocks, threads: THREADS };
    if looks_first {
        kernels.launch(look_for_refused, grid, job)?;
        kernels.launch(clear_if_refused, grid, job)?;
    }
    kernels.launch(count_refused, grid, job)?;
    Ok(scratch.f_select(0, 0)?)
}

kernel_struct! {
    pub struct CountRefused {
        header: DevicePtr<u32>,
        pieces: DevicePtr<u16>,
        indices: DevicePtr<i32>,
        wanted: DevicePtr<u8>,
        needed: DevicePtr<u32>,
        distinct: DevicePtr<u32>,
        /// Null if it is not known beforehand.
        any_refused: DevicePtr<u32>,
        slots: DevicePtr<u32>,
        slot_count: u32,
        count: u32,
        key_pieces: u32,
    }
}

/// Raises inside a CUDA graph capture, of which TorchScript has no way to ask. It claims to write
/// `anchor`, any tensor on the device, or TorchScript would drop the call.
pub const FORBID_CAPTURE: Operator = Operator {
    schema: "_hashmap_forbid_capture(Tensor(a!) anchor) -> ()",
    waits: false,
    run: |call| {
        let device = call.get::<&Tensor>("anchor")?.device();
        ensure!(
            device == Device::Cpu || !Stream::current(device)?.is_capturing()?,
            "inserting inside a CUDA graph capture needs grow=False, since a replay cannot grow"
        );
        Ok(vec![])
    },
};
