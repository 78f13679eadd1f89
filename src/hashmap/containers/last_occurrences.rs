//! Which occurrence of each key gives its value in an `assign`.

use anyhow::{Result, ensure};
use tch::{Device, Kind, Tensor};

use super::{THREADS, indices, load, mark_latest, raise_latest, reset_latest};
use crate::cuda::{DevicePtr, Grid, kernel_struct};
use crate::hashmap::layout::MAX_CAPACITY;
use crate::torch::{Call, Operator, TensorExt, empty};

/// True at the last occurrence of each index. All false if one is no row, since a refused batch
/// must change nothing. The scratch has an entry per row, but only those in use are touched.
pub const LAST_OCCURRENCES: Operator = Operator {
    schema: "_hashmap_last_occurrences(Tensor indices, SymInt capacity) -> Tensor",
    waits: false,
    run: hashmap_last_occurrences,
};

fn hashmap_last_occurrences(call: &Call) -> Result<Vec<Tensor>> {
    let device = call.get::<&Tensor>("indices")?.device();
    let indices = indices(call, device, "indices")?;
    let capacity: i64 = call.get("capacity")?;
    ensure!(
        (0..=MAX_CAPACITY as i64).contains(&capacity),
        "capacity must be 0 to {MAX_CAPACITY}, got {capacity}"
    );
    let mut last = empty(&[indices.numel()], Kind::Bool, device)?;
    match device {
        Device::Cpu => mark_on_cpu(indices.as_slice()?, capacity as usize, last.as_mut_slice()?)?,
        _ => mark_on_cuda(&indices, capacity as usize, &last)?,
    }
    Ok(vec![last])
}

fn mark_on_cpu(rows: &[u32], capacity: usize, last: &mut [u8]) -> Result<()> {
    let mut bitmap = empty(&[capacity.div_ceil(8)], Kind::Uint8, Device::Cpu)?;
    let seen: &mut [u8] = bitmap.as_mut_slice()?;
    for &row in rows {
        if row as usize >= capacity {
            last.fill(0);
            return Ok(());
        }
        seen[row as usize / 8] = 0;
    }
    for (&row, last) in rows.iter().zip(last).rev() {
        let (byte, bit) = (&mut seen[row as usize / 8], 1 << (row % 8));
        *last = u8::from(*byte & bit == 0);
        *byte |= bit;
    }
    Ok(())
}

fn mark_on_cuda(indices: &Tensor, capacity: usize, last: &Tensor) -> Result<()> {
    let kernels = load(last.device())?;
    let scratch = empty(&[1 + capacity], Kind::Int, last.device())?;
    let refused = DevicePtr::<u32>::of(&scratch);
    kernels.stream.zero(refused, 1)?;
    let job = Occurrences {
        indices: DevicePtr::of(indices),
        refused,
        latest: refused.offset(1),
        last: DevicePtr::of(last),
        count: indices.numel() as u32,
        capacity: capacity as u32,
    };
    [reset_latest, raise_latest, mark_latest].into_iter().try_for_each(|kernel| {
        kernels.launch(kernel, Grid::covering(indices.numel(), THREADS), job)
    })
}

kernel_struct! {
    pub struct Occurrences {
        indices: DevicePtr<u32>,
        refused: DevicePtr<u32>,
        latest: DevicePtr<u32>,
        last: DevicePtr<bool>,
        count: u32,
        capacity: u32,
    }
}
