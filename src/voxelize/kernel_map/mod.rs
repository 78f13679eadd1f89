//! The pairs of a sparse convolution.
//!
//! Both devices order them without a sort: each pair sets a bit in a bitmap of taps by outputs, and
//! that bit's rank is its place in the result.
//!
//! A submanifold's taps mostly miss. So a filter comes before its table: a word for each hashed block
//! of 4 x 4 x 4 voxels, with a bit for each voxel. A voxel's taps read a few words, and the table only
//! where a bit is set.

mod cpu;
pub mod cuda;
mod window;

use anyhow::{Result, bail, ensure};
use tch::{Device, Kind, Tensor};

use self::window::Window;
use super::input::{Input, MAX_ROWS};
use crate::torch::{Call, Operator, TensorExt, empty};

/// The most pairs, and the most bits of that bitmap.
const MAX_PAIRS: usize = i32::MAX as usize;
const MAX_BITS: usize = 1 << 36;

pub const KERNEL_MAP: Operator = Operator {
    schema: "_kernel_map(Tensor coords, int[] kernel_size, int[] stride, int[] padding, \
             int[] dilation, Tensor? batch, bool submanifold) -> (Tensor coords, Tensor batch, \
             Tensor inputs, Tensor outputs, Tensor offset_splits)",
    waits: true,
    run,
};

/// The results but for the splits, which follow from the number of pairs of each tap.
struct Pairs {
    voxels: [Tensor; 2],
    inputs_and_outputs: [Tensor; 2],
    counts: Vec<u32>,
}

/// The first row that has a fault. One of the first kind comes before any of the others.
enum Fault {
    InputBeyond(usize),
    OutputBeyond(usize),
    Repeated(usize),
}

fn run(call: &Call) -> Result<Vec<Tensor>> {
    let given: &Tensor = call.get("coords")?;
    let dtype = given.dtype_name();
    ensure!(
        dtype.contains("int") && dtype != "uint64",
        "coords must be integers that fit int64, got {dtype}"
    );
    let coords = Input::new("coords", given, call.get("batch")?)?;
    let (window, is_submanifold) = (Window::new(call, coords.dims)?, call.get("submanifold")?);
    if is_submanifold {
        ensure_bits(&window, coords.count)?;
    } else {
        let most = MAX_ROWS / window.fan_out();
        ensure!(
            coords.count <= most,
            "coords must have at most {most} rows for this kernel_size and stride, got {}",
            coords.count
        );
    }
    let found = match (coords.device, coords.kind) {
        (Device::Cpu, Kind::Int) => cpu::find_pairs::<i32>(&coords, &window, is_submanifold)?,
        (Device::Cpu, _) => cpu::find_pairs::<i64>(&coords, &window, is_submanifold)?,
        _ => cuda::find_pairs(&coords, &window, is_submanifold)?,
    };
    let Pairs { voxels: [voxels, batch], inputs_and_outputs: [inputs, outputs], counts } =
        match found {
            Ok(pairs) => pairs,
            Err(Fault::InputBeyond(row)) => {
                bail!("coords must lie within int32, got {}", coords.describe("row", row)?)
            }
            Err(Fault::OutputBeyond(row)) => {
                bail!("coords must give outputs within int32, got {}", coords.describe("row", row)?)
            }
            Err(Fault::Repeated(row)) => bail!(
                "coords must be distinct within a batch item, but {} repeats an earlier one",
                coords.describe("row", row)?
            ),
        };
    let mut splits = empty(&[counts.len() + 1], Kind::Int64, Device::Cpu)?;
    let ends = splits.as_mut_slice::<i64>()?;
    ends[0] = 0;
    counts
        .iter()
        .enumerate()
        .for_each(|(tap, &count)| ends[tap + 1] = ends[tap] + i64::from(count));
    Ok(vec![voxels, batch, inputs, outputs, splits])
}

fn ensure_bits(window: &Window, outputs: usize) -> Result<()> {
    let taps = window.taps();
    ensure!(
        taps * outputs <= MAX_BITS,
        "kernel_size must give at most {MAX_BITS} taps times outputs, got {taps} times {outputs}"
    );
    Ok(())
}

/// Unwritten `inputs` and `outputs`.
fn empty_pairs(counts: &[u32], device: Device) -> Result<[Tensor; 2]> {
    let total: usize = counts.iter().map(|&count| count as usize).sum();
    ensure!(
        total <= MAX_PAIRS,
        "coords and kernel_size must give at most {MAX_PAIRS} pairs, got {total}"
    );
    Ok([empty(&[total], Kind::Int, device)?, empty(&[total], Kind::Int, device)?])
}
