//! Making, growing and emptying a map.
//!
//! The shim wraps the first two as `hashmap_create` and `hashmap_reserve`, passing `fresh`, a new
//! empty tensor, so that no compiler takes two calls for one.

use anyhow::{Result, ensure};
use tch::{Device, Kind, Tensor};

use super::diagnostics::{check, live_rows};
use super::key::KeyFormat;
use super::layout::{Backend, CLAIMS, Layout, MAX_CAPACITY};
use super::map::Map;
use super::{cpu, cuda};
use crate::torch::{Call, Operator, TensorExt, empty};

pub const CREATE: Operator = Operator {
    schema: "_hashmap_create(Tensor fresh, SymInt capacity, int key_dim, str backend) \
             -> (Tensor table, Tensor key_buffer)",
    waits: false,
    run: hashmap_create,
};

fn hashmap_create(call: &Call) -> Result<Vec<Tensor>> {
    let fresh: &Tensor = call.get("fresh")?;
    let format =
        KeyFormat::new(fresh.dtype_name(), call.get("key_dim")?, ["key_dtype", "key_dim"])?;
    let layout = Layout::new(Backend::parse(call.get("backend")?)?, format, capacity(call)?);
    Ok(allocate(&layout, fresh.device())?.into())
}

pub const RESERVE: Operator = Operator {
    schema: "_hashmap_reserve(Tensor fresh, Tensor table, Tensor key_buffer, SymInt capacity) \
             -> (Tensor table, Tensor key_buffer)",
    waits: false,
    run: hashmap_reserve,
};

fn hashmap_reserve(call: &Call) -> Result<Vec<Tensor>> {
    let (old, capacity) = (Map::stored(call)?, capacity(call)?);
    let backend = old.layout.backend;
    if old.has_current_layout() {
        return Ok(rebuilt(&old, backend, capacity)?.into());
    }
    // The length no longer shows that the two tensors belong together, so their contents must.
    let [table, key_buffer] = restored(&old, backend)?;
    Ok(rebuilt(&Map::new(&table, &key_buffer)?, backend, capacity)?.into())
}

/// A copy with today's slots, or an error that names the fault in the heap or keys. It waits.
pub fn restored(stored: &Map, backend: Backend) -> Result<[Tensor; 2]> {
    let [table, key_buffer] = rebuilt(stored, backend, stored.layout.capacity)?;
    check(&Map::new(&table, &key_buffer)?)?;
    Ok([table, key_buffer])
}

/// Reads only the old heap and keys, so it also mends damaged slots. It never shrinks.
fn rebuilt(old: &Map, backend: Backend, capacity: usize) -> Result<[Tensor; 2]> {
    let Layout { format, capacity: old_capacity, .. } = old.layout;
    let layout = Layout::new(backend, format, capacity.max(old_capacity));
    let [table, key_buffer] = allocate(&layout, old.device)?;

    let lock = old.lock_to_read();
    let heap_words = old.layout.heap().end as i64;
    table.f_narrow(0, 0, heap_words)?.f_copy_(&old.table.f_narrow(0, 0, heap_words)?)?;
    let _ = table.f_narrow(0, CLAIMS as i64, 1)?.f_zero_()?;
    key_buffer.f_narrow(0, 0, old_capacity as i64)?.f_copy_(old.key_buffer)?;
    let live = live_rows(old)?;
    drop(lock);

    let map = Map::new(&table, &key_buffer)?;
    match map.device {
        Device::Cpu => cpu::rebuild(&map, &live)?,
        _ => cuda::rebuild(&map, &live)?,
    }
    Ok([table, key_buffer])
}

pub const CLEAR: Operator = Operator {
    schema: "hashmap_clear(Tensor(a!) table, Tensor key_buffer) -> ()",
    waits: false,
    run: hashmap_clear,
};

fn hashmap_clear(call: &Call) -> Result<Vec<Tensor>> {
    let map = Map::of_call(call)?;
    let _lock = map.lock_to_write();
    let _ = map.table.shallow_clone().f_zero_()?;
    Ok(vec![])
}

fn capacity(call: &Call) -> Result<usize> {
    let capacity: i64 = call.get("capacity")?;
    ensure!(
        (0..=MAX_CAPACITY as i64).contains(&capacity),
        "capacity must be 0 to {MAX_CAPACITY}, got {capacity}"
    );
    Ok(capacity as usize)
}

/// The table and key buffer of an empty map.
fn allocate(layout: &Layout, device: Device) -> Result<[Tensor; 2]> {
    Ok([
        empty(&[layout.length], Kind::Int, device)?.f_zero_()?,
        empty(&[layout.capacity, layout.format.dim], layout.format.kind, device)?.f_zero_()?,
    ])
}
