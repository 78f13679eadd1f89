//! Reading the rows that a map gave. Values are only bytes here, so any dtype serves.

use anyhow::{Context, Result, bail};
use tch::{Device, Tensor};

use super::{THREADS, gather_rows, indices, load};
use crate::cpu::{Workers, ensure_room, prefer_huge_pages, prefetch};
use crate::cuda::{DevicePtr, Grid, kernel_struct};
use crate::torch::{Call, Operator, TensorExt, Value, fill};

/// The rows of one CPU task, and how far ahead of its copy a row is prefetched.
const BLOCK: usize = 2048;
const LOOKAHEAD: usize = 16;

/// `value_buffer[indices]`, with `fill` for an index that is no row.
pub const GATHER: Operator = Operator {
    schema: "_hashmap_gather(Tensor value_buffer, Tensor indices, Scalar fill) -> Tensor",
    waits: false,
    run: hashmap_gather,
};

fn hashmap_gather(call: &Call) -> Result<Vec<Tensor>> {
    let buffer = call.get::<&Tensor>("value_buffer")?.packed()?;
    let indices = indices(call, buffer.device(), "value_buffer")?;
    let mut shape = buffer.size();
    let Some(rows) = shape.first_mut() else {
        bail!("value_buffer must have shape [capacity, ...], got []");
    };
    // As unsigned, a negative index then lies past the end.
    let capacity = std::mem::replace(rows, indices.numel() as i64).min(1 << 31) as usize;
    if buffer.place() == Device::Cpu {
        ensure_room(
            shape.iter().fold(buffer.element_bytes(), |n, &it| n.saturating_mul(it as usize)),
        )?;
    }
    let mut values = match buffer.f_kind() {
        Ok(kind) => Tensor::f_empty(&shape, (kind, buffer.device()))?,
        // Three calls, for a dtype that has no `Kind`.
        Err(_) => buffer.f_narrow(0, 0, 0)?.f_empty_like()?.f_resize_(&shape)?,
    };
    if values.numel() == 0 {
        return Ok(vec![values]);
    }

    if values.device() == Device::Cpu {
        prefer_huge_pages(values.addresses());
    }

    // The copy writes zeros itself. Any other fill goes first, converted to the dtype by torch.
    let filler: &Value = call.get("fill")?;
    let zero_missing = is_zero(filler);
    if !zero_missing {
        let dtype = values.dtype_name();
        fill(&mut values, filler)
            .with_context(|| format!("the default or fill must fit {dtype}"))?;
    }
    let row_bytes = values.addresses().len() / indices.numel();
    let gather = Gather { buffer, indices, capacity, row_bytes, zero_missing };
    match values.device() {
        Device::Cpu => gather.run_on_cpu(values.as_mut_slice()?)?,
        _ => gather.run_on_cuda(&values)?,
    }
    Ok(vec![values])
}

fn is_zero(value: &Value) -> bool {
    match *value {
        Value::Float(real) => real.to_bits() == 0,
        _ => matches!(value, Value::Int(0) | Value::Bool(false)),
    }
}

struct Gather {
    buffer: Tensor,
    indices: Tensor,
    capacity: usize,
    row_bytes: usize,
    zero_missing: bool,
}

impl Gather {
    fn run_on_cpu(&self, values: &mut [u8]) -> Result<()> {
        let Self { capacity, row_bytes, zero_missing, .. } = *self;
        let buffer = &self.buffer.as_slice::<u8>()?[..capacity * row_bytes];
        let rows: &[u32] = self.indices.as_slice()?;
        let workers = Workers::new(rows.len() * (row_bytes + 64) >= 1 << 20)?;
        let blocks = values.chunks_mut(BLOCK * row_bytes).zip(rows.chunks(BLOCK));
        // A constant width turns each copy from a call into a move.
        workers.for_each(blocks, |(values, rows)| match row_bytes {
            4 => copy_rows(values, buffer, rows, 4, zero_missing),
            8 => copy_rows(values, buffer, rows, 8, zero_missing),
            _ => copy_rows(values, buffer, rows, row_bytes, zero_missing),
        });
        Ok(())
    }

    fn run_on_cuda(&self, values: &Tensor) -> Result<()> {
        let alignments = self.row_bytes | self.buffer.addresses().start | 16;
        let unit_bytes = 1 << alignments.trailing_zeros();
        let unit_count = values.addresses().len() / unit_bytes;
        let job = GatherRows {
            values: DevicePtr::of(values),
            buffer: DevicePtr::of(&self.buffer),
            indices: DevicePtr::of(&self.indices),
            capacity: self.capacity as u64,
            row_units: (self.row_bytes / unit_bytes) as u64,
            unit_count: unit_count as u64,
            unit_bytes: unit_bytes as u32,
            zero_missing: self.zero_missing,
        };
        load(values.device())?.launch(gather_rows, Grid::covering(unit_count, THREADS), job)
    }
}

#[inline(always)]
fn copy_rows(values: &mut [u8], buffer: &[u8], rows: &[u32], width: usize, zero_missing: bool) {
    for (position, (value, &row)) in values.chunks_exact_mut(width).zip(rows).enumerate() {
        if let Some(&ahead @ ..0x8000_0000) = rows.get(position + LOOKAHEAD) {
            prefetch(buffer, ahead as usize * width);
        }
        match buffer.get(row as usize * width..(row as usize + 1) * width) {
            Some(stored) => value.copy_from_slice(stored),
            None if zero_missing => value.fill(0),
            None => {}
        }
    }
}

kernel_struct! {
    pub struct GatherRows {
        values: DevicePtr<u8>,
        buffer: DevicePtr<u8>,
        indices: DevicePtr<u32>,
        capacity: u64,
        row_units: u64,
        unit_count: u64,
        unit_bytes: u32,
        zero_missing: bool,
    }
}
