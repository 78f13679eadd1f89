//! Writing values to the rows that a map gave. Values are only bytes here, so any dtype serves.

use anyhow::{Result, bail, ensure};
use tch::{Device, Tensor};

use super::map::{apart_from, ensure_packed};
use crate::cpu::Workers;
use crate::cuda::{DevicePtr, Grid, Program, Stream, kernel_struct, kernels};
use crate::torch::{Call, Operator, TensorExt, ensure_on};

pub const STORE: Operator = Operator {
    schema: "hashmap_store(Tensor(a!) value_buffer, Tensor indices, Tensor mask, \
             Tensor? values=None) -> ()",
    waits: false,
    run: hashmap_store,
};

fn hashmap_store(call: &Call) -> Result<Vec<Tensor>> {
    let buffer: &Tensor = call.get("value_buffer")?;
    let count = call.get::<&Tensor>("indices")?.numel();
    let store = Store::new(buffer, call.get("values")?, count, &[])?;
    let column = |name: &str, dtype: &str| {
        let column: &Tensor = call.get(name)?;
        ensure_on(buffer.place(), "value_buffer", name, column)?;
        ensure!(
            column.dtype_name() == dtype && column.shape() == [count as i64],
            "{name} must be {dtype} [{count}], got {} {:?}",
            column.dtype_name(),
            column.shape()
        );
        apart_from(column.packed()?, &[buffer])
    };
    store.run(&column("indices", "int32")?, &column("mask", "bool")?)?;
    Ok(vec![])
}

/// A checked write of values, or of zeros, to some rows of a buffer.
pub struct Store<'a> {
    buffer: &'a Tensor,
    values: Option<Tensor>,
    capacity: usize,
    row_bytes: usize,
}

impl<'a> Store<'a> {
    /// `written` are the other tensors that the call changes before the values are read.
    pub fn new(
        buffer: &'a Tensor,
        values: Option<&Tensor>,
        count: usize,
        written: &[&Tensor],
    ) -> Result<Self> {
        let shape = buffer.shape();
        let Some((&capacity, row_shape)) = shape.split_first() else {
            bail!("value_buffer must have shape [capacity, ...], got []");
        };
        ensure_packed("value_buffer", buffer, buffer.element_bytes())?;
        let values = values.map(|values| {
            ensure_on(buffer.place(), "value_buffer", "values", values)?;
            ensure!(
                values.has_dtype_of(buffer),
                "values must be {}, as value_buffer is, got {}",
                buffer.dtype_name(),
                values.dtype_name()
            );
            let (expected, given) = ([&[count as i64], row_shape].concat(), values.shape());
            // As with keys, [N] and [N, 1] stand for each other.
            let is_column = |shape: &[i64]| shape == [count as i64] || shape == [count as i64, 1];
            ensure!(
                given == expected || is_column(given) && is_column(&expected),
                "values must have shape {expected:?}, got {given:?}"
            );
            apart_from(values.packed()?, &[&[buffer], written].concat())
        });
        if buffer.place() != Device::Cpu {
            // Now, since a failure after the keys are in would leave them without values.
            Stream::current(buffer.place())?.load(&PROGRAM, &[])?;
        }
        let row_bytes = buffer.addresses().len().checked_div(capacity as usize).unwrap_or(0);
        Ok(Self { buffer, values: values.transpose()?, capacity: capacity as usize, row_bytes })
    }

    /// Writes value `i` to row `indices[i]`, where `mask[i]` holds and there is such a row.
    pub fn run(&self, indices: &Tensor, mask: &Tensor) -> Result<()> {
        match self.buffer.place() {
            _ if self.row_bytes == 0 => Ok(()),
            Device::Cpu => self.run_on_cpu(indices.as_slice()?, mask.as_slice()?),
            device => self.run_on_cuda(Stream::current(device)?, indices, mask),
        }
    }

    fn run_on_cpu(&self, indices: &[u32], mask: &[u8]) -> Result<()> {
        let values = self.values.as_ref().map(Tensor::as_slice::<u8>).transpose()?;
        let row_bytes = self.row_bytes;
        let workers = Workers::new(indices.len() * (row_bytes + 64) >= 1 << 21);
        // Each thread reads all the indices and writes its own share of the rows that they span.
        let span = indices
            .iter()
            .zip(mask)
            .filter(|&(&row, &on)| on != 0 && (row as usize) < self.capacity);
        let (first, end) = span.fold((self.capacity, 0), |(first, end), (&row, _)| {
            (first.min(row as usize), end.max(row as usize + 1))
        });
        if first >= end {
            return Ok(());
        }
        let share = (end - first).div_ceil(workers.count());
        // SAFETY: the operator declares that it writes the buffer, and what it reads lies apart.
        let rows = unsafe { self.buffer.in_place::<u8>(first * row_bytes..end * row_bytes) }?;
        let shares = rows.chunks_mut(share * row_bytes);
        workers.for_each(shares.zip((first..).step_by(share)), |(rows, first)| {
            let row_count = rows.len() / row_bytes;
            let own_row = |position: usize| {
                let row = (*indices.get(position)? as usize).wrapping_sub(first);
                (mask[position] != 0 && row < row_count).then_some(row)
            };
            let mut position = 0;
            while position < indices.len() {
                // New keys mostly take consecutive rows, which one copy fills.
                let mut run = 1;
                if let Some(row) = own_row(position) {
                    while own_row(position + run) == Some(row + run) {
                        run += 1;
                    }
                    let target = &mut rows[row * row_bytes..][..run * row_bytes];
                    match values {
                        Some(values) => {
                            target.copy_from_slice(&values[position * row_bytes..][..target.len()])
                        }
                        None => target.fill(0),
                    }
                }
                position += run;
            }
        });
        Ok(())
    }

    fn run_on_cuda(&self, stream: Stream, indices: &Tensor, mask: &Tensor) -> Result<()> {
        let values_address = self.values.as_ref().map_or(0, |values| values.addresses().start);
        let alignments = self.row_bytes | self.buffer.addresses().start | values_address | 16;
        let unit_bytes = 1 << alignments.trailing_zeros();
        let row_units = self.row_bytes / unit_bytes;
        // A warp for a wide row, so that a masked key costs little; more if that leaves the GPU idle.
        let row_threads = row_units.min(((1 << 20) / indices.numel().max(1)).max(32));
        let argument = StoreRows {
            buffer: DevicePtr::of(self.buffer),
            values: DevicePtr::of_optional(self.values.as_ref()),
            indices: DevicePtr::of(indices),
            mask: DevicePtr::of(mask),
            capacity: self.capacity as u64,
            row_units: row_units as u64,
            count: indices.numel() as u64,
            row_threads: row_threads as u32,
            unit_bytes: unit_bytes as u32,
        };
        let grid = Grid::covering(indices.numel() * row_threads, 256);
        stream.load(&PROGRAM, &[])?.launch(store_rows, grid, argument)
    }
}

kernel_struct! {
    struct StoreRows {
        buffer: DevicePtr<u8>,
        values: DevicePtr<u8>,
        indices: DevicePtr<u32>,
        mask: DevicePtr<bool>,
        capacity: u64,
        row_units: u64,
        count: u64,
        row_threads: u32,
        unit_bytes: u32,
    }
}

kernels! {
    store_rows(StoreRows);
}

pub static PROGRAM: Program =
    Program { files: &["hashmap/values.cu"], settings: &[], samples: &[&[]], declares: &[kernels] };
