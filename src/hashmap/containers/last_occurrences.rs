//! Which occurrence of each key gives its value in an `assign`.

use anyhow::{Result, ensure};
use tch::{Device, Kind, Tensor};

use super::batch_rows::Batch;
use super::{THREADS, load, mark_latest, raise_latest, reset_latest};
use crate::cuda::{DevicePtr, Grid, kernel_struct};
use crate::hashmap::layout::MAX_CAPACITY;
use crate::torch::{Call, Operator, TensorExt, empty};

/// Up to this many rows for each key, scratch with an entry for every row is the faster.
const ROWS_PER_KEY: usize = 8;

/// True at the last occurrence of each index that `mask` leaves in. All false if one of those is no
/// row, since a refused batch must change nothing.
pub const LAST_OCCURRENCES: Operator = Operator {
    schema: "_hashmap_last_occurrences(Tensor indices, SymInt capacity, Tensor? mask=None) -> Tensor",
    waits: false,
    run: hashmap_last_occurrences,
};

fn hashmap_last_occurrences(call: &Call) -> Result<Vec<Tensor>> {
    let (device, capacity) =
        (call.get::<&Tensor>("indices")?.place(), call.get::<i64>("capacity")?);
    let mut batch = Batch::new(call, device, "indices", capacity as usize)?;
    ensure!(
        (0..=MAX_CAPACITY as i64).contains(&capacity),
        "capacity must be 0 to {MAX_CAPACITY}, got {capacity}"
    );
    // The CPU's entry is a bit, and a GPU's a word.
    let rows_per_word = if device == Device::Cpu { 32 } else { 1 };
    if batch.capacity / rows_per_word > ROWS_PER_KEY * batch.count.max(1 << 12) {
        (batch.indices, batch.capacity) = (batch.number_rows(None)?.numbers, batch.count);
    }
    let mut last = empty(&[batch.count], Kind::Bool, device)?;
    match device {
        Device::Cpu => mark_on_cpu(&batch, last.as_mut_slice()?)?,
        _ => mark_on_cuda(&batch, &last)?,
    }
    Ok(vec![last])
}

fn mark_on_cpu(batch: &Batch, last: &mut [u8]) -> Result<()> {
    let mut bitmap = empty(&[batch.capacity.div_ceil(8)], Kind::Uint8, Device::Cpu)?;
    let (seen, counts) = (bitmap.as_mut_slice::<u8>()?, batch.mask.on_cpu()?);
    let rows = batch.indices.as_slice::<u32>()?.iter().enumerate().filter(|&(at, _)| counts(at));
    last.fill(0);
    for (_, &row) in rows.clone() {
        if row as usize >= batch.capacity {
            return Ok(());
        }
        seen[row as usize / 8] = 0;
    }
    for (position, &row) in rows.rev() {
        let (byte, bit) = (&mut seen[row as usize / 8], 1 << (row % 8));
        last[position] = u8::from(*byte & bit == 0);
        *byte |= bit;
    }
    Ok(())
}

fn mark_on_cuda(batch: &Batch, last: &Tensor) -> Result<()> {
    let kernels = load(last.device())?;
    let scratch = empty(&[1 + batch.capacity], Kind::Int, last.device())?;
    let refused = DevicePtr::<u32>::of(&scratch);
    kernels.stream.zero(refused, 1)?;
    let job = Occurrences {
        indices: DevicePtr::of(&batch.indices),
        wanted: batch.mask.on_gpu(),
        refused,
        latest: refused.offset(1),
        last: DevicePtr::of(last),
        count: batch.count as u32,
        capacity: batch.capacity as u32,
    };
    [reset_latest, raise_latest, mark_latest]
        .into_iter()
        .try_for_each(|kernel| kernels.launch(kernel, Grid::covering(batch.count, THREADS), job))
}

kernel_struct! {
    pub struct Occurrences {
        indices: DevicePtr<u32>,
        wanted: DevicePtr<u8>,
        refused: DevicePtr<u32>,
        latest: DevicePtr<u32>,
        last: DevicePtr<bool>,
        count: u32,
        capacity: u32,
    }
}
