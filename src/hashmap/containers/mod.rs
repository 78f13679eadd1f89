//! The private operators behind the methods of `HashMap` and the other containers.
//!
//! Saved TorchScript models call them, so their schemas are as fixed as the public ones.

mod accumulate;
mod batch_rows;
pub mod corners;
mod growth;
mod last_occurrences;
pub mod random_rows;
mod restore;

use anyhow::{Result, ensure};
use tch::{Device, Tensor};

use super::layout;
use crate::cuda::{Kernels, Program, Stream, kernels, shared_constants};
use crate::segments::{Index, gather::gather};
use crate::torch::{Call, Operator, TensorExt, ensure_on};

pub const OPERATORS: &[Operator] = &[
    GATHER,
    accumulate::ACCUMULATE,
    corners::CELL_CORNERS,
    corners::CELL_CORNERS_BACKWARD,
    random_rows::RANDOM_ROWS,
    growth::ROWS_NEEDED,
    growth::FORBID_CAPTURE,
    last_occurrences::LAST_OCCURRENCES,
    restore::RESTORE,
];

/// The form of `_gather` that saved models call, where they need no gradient.
const GATHER: Operator = Operator {
    schema: "_hashmap_gather(Tensor value_buffer, Tensor indices, Scalar fill) -> Tensor",
    waits: false,
    run: |call| {
        let buffer: &Tensor = call.get("value_buffer")?;
        let indices = indices(call, buffer.place(), "value_buffer")?;
        ensure!(buffer.dim() > 0, "value_buffer must have shape [capacity, ...], got []");
        let index = Index::new("indices", &indices, buffer.shape()[0] as usize)?;
        Ok(vec![gather(buffer, &index, call.get("fill")?)?])
    },
};

shared_constants! {
    const THREADS: u32 = 256;
}

kernels! {
    look_for_refused(growth::CountRefused);
    clear_if_refused(growth::CountRefused);
    count_refused(growth::CountRefused);
    claim_rows(batch_rows::NumberRows);
    number_rows(batch_rows::NumberRows);
    reset_latest(last_occurrences::Occurrences);
    raise_latest(last_occurrences::Occurrences);
    mark_latest(last_occurrences::Occurrences);
}

pub static PROGRAM: Program = Program {
    files: &["hashmap/containers.cu"],
    settings: &[],
    samples: &[&[]],
    declares: &[constants, layout::constants, growth::constants, kernels],
};

fn load(device: Device) -> Result<Kernels> {
    Stream::current(device)?.load(&PROGRAM, &[])
}

/// The argument `indices`, packed. It must be on `device`, which is that of the argument `owner`.
fn indices(call: &Call, device: Device, owner: &str) -> Result<Tensor> {
    let indices: &Tensor = call.get("indices")?;
    ensure_on(device, owner, "indices", indices)?;
    ensure!(
        indices.dtype_name() == "int32" && indices.dim() == 1,
        "indices must be int32 [N], got {} {:?}",
        indices.dtype_name(),
        indices.size()
    );
    let (count, most) = (indices.numel(), layout::MAX_BATCH);
    ensure!(count <= most, "indices must have at most {most} rows, got {count}");
    indices.packed()
}
