//! A map's two tensors, and the keys given to it, checked once for both devices.

use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use anyhow::{Result, bail, ensure};
use tch::{Device, Kind, Tensor};

use super::key::KeyFormat;
use super::layout::{Backend, Layout, MAX_BATCH, MAX_CAPACITY};
use crate::cpu::PerProcess;
use crate::torch::{Call, TensorExt, ensure_on};

/// Torch releases the GIL around an operator. These make each call atomic on the CPU, and keep the
/// kernels of two calls from interleaving on a stream. Tables share them by address.
static LOCKS: PerProcess<[RwLock<()>; 31]> = PerProcess::new();

/// Kernels read a slot with one 16-byte load.
const TABLE_ALIGNMENT: usize = 16;

pub struct Map<'a> {
    pub table: &'a Tensor,
    pub key_buffer: &'a Tensor,
    pub layout: Layout,
    pub device: Device,
}

/// Contiguous keys in the map's dtype.
pub struct Keys {
    pub tensor: Tensor,
    pub count: usize,
}

impl<'a> Map<'a> {
    pub fn of_call(call: &'a Call) -> Result<Self> {
        Self::new(call.get("table")?, call.get("key_buffer")?)
    }

    pub fn new(table: &'a Tensor, key_buffer: &'a Tensor) -> Result<Self> {
        let map = Self::with_any_slots(table, key_buffer)?;
        let Layout { format, capacity, .. } = map.layout;
        ensure!(
            map.has_current_layout(),
            "table does not belong to this key_buffer, or comes from another release and must go \
             through hashmap_reserve: for {} [{capacity}, {}] it must have shape [{}] (flat) or \
             [{}] (slab), got {:?}",
            key_buffer.dtype_name(),
            format.dim,
            Layout::new(Backend::Flat, format, capacity).length,
            Layout::new(Backend::Slab, format, capacity).length,
            table.shape()
        );
        Ok(map)
    }

    /// The call's map, as any release may have stored it. Only its heap and keys may be used, unless
    /// it `has_current_layout`.
    pub fn stored(call: &'a Call) -> Result<Self> {
        Self::with_any_slots(call.get("table")?, call.get("key_buffer")?)
    }

    pub fn has_current_layout(&self) -> bool {
        self.table.shape() == [self.layout.length as i64]
    }

    fn with_any_slots(table: &'a Tensor, key_buffer: &'a Tensor) -> Result<Self> {
        let device = table.place();
        ensure_on(device, "table", "key_buffer", key_buffer)?;
        let &[capacity, key_dim] = key_buffer.shape() else {
            bail!("key_buffer must have shape [capacity, key_dim], got {:?}", key_buffer.shape());
        };
        let format =
            KeyFormat::new(key_buffer.dtype_name(), key_dim, ["key_buffer", "key_buffer's width"])?;
        ensure!(
            capacity as usize <= MAX_CAPACITY,
            "key_buffer must have at most {MAX_CAPACITY} rows, got {capacity}"
        );
        ensure!(table.dtype_name() == "int32", "table must be int32, got {}", table.dtype_name());
        let layout =
            Layout::new(Backend::of_table(table.addresses().len() / 4), format, capacity as usize);
        ensure!(
            matches!(*table.shape(), [length] if length as usize >= layout.heap().end),
            "table does not belong to this key_buffer: for {capacity} rows it must be a vector of \
             at least {} words, got shape {:?}",
            layout.heap().end,
            table.shape()
        );
        ensure_packed("table", table, TABLE_ALIGNMENT)?;
        ensure_packed("key_buffer", key_buffer, format.element_bytes())?;
        ensure!(!table.overlaps(key_buffer), "table and key_buffer must not share memory");
        Ok(Self { table, key_buffer, layout, device })
    }

    /// The argument `keys`, widened and packed.
    pub fn keys(&self, call: &Call) -> Result<Keys> {
        let keys: &Tensor = call.get("keys")?;
        let format = self.layout.format;
        ensure!(
            keys.has_dtype_of(self.key_buffer)
                || is_integer(keys) && keys.element_bytes() < format.element_bytes(),
            "keys must be {} or a narrower integer type, got {}",
            self.key_buffer.dtype_name(),
            keys.dtype_name()
        );
        self.vectors("keys", keys, format.kind)
    }

    /// The argument `offsets`, as int64 whatever the keys are.
    pub fn offsets(&self, call: &Call) -> Result<Keys> {
        let offsets: &Tensor = call.get("offsets")?;
        ensure!(is_integer(offsets), "offsets must be integers, got {}", offsets.dtype_name());
        self.vectors("offsets", offsets, Kind::Int64)
    }

    fn vectors(&self, name: &str, vectors: &Tensor, kind: Kind) -> Result<Keys> {
        ensure_on(self.device, "table", name, vectors)?;
        let dim = self.layout.format.dim;
        let count = match *vectors.shape() {
            [count] if dim == 1 => count as usize,
            [count, width] if width as usize == dim => count as usize,
            _ => bail!("{name} must have shape [N, {dim}], got {:?}", vectors.shape()),
        };
        ensure!(count <= MAX_BATCH, "{name} must have at most {MAX_BATCH} rows, got {count}");
        let tensor = if vectors.element_bytes() == kind.elt_size_in_bytes() {
            vectors.packed()?
        } else {
            vectors.packed()?.f_to_kind(kind)?
        };
        Ok(Keys { tensor, count })
    }

    pub fn lock_to_read(&self) -> RwLockReadGuard<'static, ()> {
        self.lock().read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn lock_to_write(&self) -> RwLockWriteGuard<'static, ()> {
        self.lock().write().unwrap_or_else(PoisonError::into_inner)
    }

    fn lock(&self) -> &'static RwLock<()> {
        let locks = LOCKS.get();
        &locks[self.table.addresses().start % locks.len()]
    }
}

/// Every integer dtype whose values int64 holds.
fn is_integer(tensor: &Tensor) -> bool {
    let name = tensor.dtype_name();
    matches!(name, "int8" | "int16" | "int32" | "int64" | "uint8" | "uint16" | "uint32")
}

/// For a tensor that is written in place, where a packed copy would lose the writes.
pub fn ensure_packed(name: &str, tensor: &Tensor, alignment: usize) -> Result<()> {
    ensure!(
        tensor.is_packed(alignment),
        "{name} must be contiguous and aligned to {alignment} bytes, got strides {:?} at {:p}",
        tensor.stride(),
        tensor.data_ptr()
    );
    Ok(())
}

/// A packed input that the call can read while it writes `outputs`, such as a view of a buffer.
pub fn apart_from(input: Tensor, outputs: &[&Tensor]) -> Result<Tensor> {
    if outputs.iter().any(|output| input.overlaps(output)) {
        input.packed_copy()
    } else {
        Ok(input)
    }
}
