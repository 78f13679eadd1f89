//! The operators that take keys. Each checks and allocates everything before it writes anything.

use anyhow::{Result, ensure};
use tch::{Device, Kind, Tensor};

use super::map::{Keys, Map, apart_from};
use super::mask::Mask;
use super::values::Store;
use super::{cpu, cuda};
use crate::torch::{Call, Operator, TensorExt, empty, ensure_on};

pub const INSERT: Operator = Operator {
    schema: "hashmap_insert(Tensor(a!) table, Tensor(b!) key_buffer, Tensor keys, \
             Tensor(c!)? value_buffer=None, Tensor? values=None, Tensor? mask=None) \
             -> (Tensor indices, Tensor inserted)",
    waits: false,
    run: hashmap_insert,
};

fn hashmap_insert(call: &Call) -> Result<Vec<Tensor>> {
    let map = Map::of_call(call)?;
    let mut keys = map.keys(call)?;
    keys.tensor = apart_from(keys.tensor, &[map.table, map.key_buffer])?;
    let store = value_store(call, &map, keys.count)?;
    let mask = Mask::of_call(call, &keys, &[map.table, map.key_buffer])?;
    let mut indices = empty(&[keys.count], Kind::Int, map.device)?;
    let mut inserted = empty(&[keys.count], Kind::Bool, map.device)?;
    let keys = mask.select(keys)?;
    let _lock = map.lock_to_write();
    if map.device == Device::Cpu {
        let (rows, flags) = (indices.as_mut_slice()?, inserted.as_mut_slice()?);
        cpu::insert(&map, &keys, &mut rows[..keys.count], &mut flags[..keys.count])?;
        mask.spread(rows, keys.count, u32::MAX)?;
        mask.spread(flags, keys.count, 0)?;
    } else {
        cuda::insert(&map, &keys, &mask, &indices, &inserted)?;
    }
    if let Some(store) = store {
        store.run(&indices, &inserted)?;
    }
    Ok(vec![indices, inserted])
}

fn value_store<'a>(call: &'a Call, map: &Map, count: usize) -> Result<Option<Store<'a>>> {
    let values: Option<&Tensor> = call.get("values")?;
    let Some(buffer) = call.get::<Option<&Tensor>>("value_buffer")? else {
        ensure!(values.is_none(), "values needs a value_buffer to be stored in, got None");
        return Ok(None);
    };
    ensure_on(map.device, "table", "value_buffer", buffer)?;
    ensure!(
        buffer.shape().first() == Some(&(map.layout.capacity as i64)),
        "value_buffer must have the {} rows of key_buffer, got shape {:?}",
        map.layout.capacity,
        buffer.shape()
    );
    let store = Store::new(buffer, values, count, &[map.table, map.key_buffer])?;
    ensure!(
        !buffer.overlaps(map.table) && !buffer.overlaps(map.key_buffer),
        "value_buffer must not share memory with table or key_buffer"
    );
    Ok(Some(store))
}

pub const FIND: Operator = Operator {
    schema: "hashmap_find(Tensor table, Tensor key_buffer, Tensor keys) \
             -> (Tensor indices, Tensor found)",
    waits: false,
    run: hashmap_find,
};

fn hashmap_find(call: &Call) -> Result<Vec<Tensor>> {
    let map = Map::of_call(call)?;
    let keys = map.keys(call)?;
    let _lock = map.lock_to_read();
    Ok(find(&map, &keys)?.into())
}

/// `[indices, found]`. The caller holds the map's lock.
pub fn find(map: &Map, keys: &Keys) -> Result<[Tensor; 2]> {
    let mut indices = empty(&[keys.count], Kind::Int, map.device)?;
    let mut found = empty(&[keys.count], Kind::Bool, map.device)?;
    match map.device {
        Device::Cpu => cpu::find(map, keys, indices.as_mut_slice()?, found.as_mut_slice()?)?,
        _ => cuda::find(map, keys, &indices, &found)?,
    }
    Ok([indices, found])
}

pub const FIND_NEIGHBORS: Operator = Operator {
    schema: "hashmap_find_neighbors(Tensor table, Tensor key_buffer, Tensor keys, Tensor offsets) \
             -> Tensor",
    waits: false,
    run: hashmap_find_neighbors,
};

fn hashmap_find_neighbors(call: &Call) -> Result<Vec<Tensor>> {
    let map = Map::of_call(call)?;
    let (keys, offsets) = (map.keys(call)?, map.offsets(call)?);
    let mut rows = empty(&[keys.count, offsets.count], Kind::Int, map.device)?;
    let _lock = map.lock_to_read();
    match map.device {
        Device::Cpu => cpu::find_neighbors(&map, &keys, &offsets, &mut rows)?,
        _ => cuda::find_neighbors(&map, &keys, &offsets, &rows)?,
    }
    Ok(vec![rows])
}

pub const ERASE: Operator = Operator {
    schema: "hashmap_erase(Tensor(a!) table, Tensor key_buffer, Tensor keys, Tensor? mask=None) \
             -> Tensor erased",
    waits: false,
    run: hashmap_erase,
};

fn hashmap_erase(call: &Call) -> Result<Vec<Tensor>> {
    let map = Map::of_call(call)?;
    let mut keys = map.keys(call)?;
    keys.tensor = apart_from(keys.tensor, &[map.table])?;
    let mut erased = empty(&[keys.count], Kind::Bool, map.device)?;
    let mask = Mask::of_call(call, &keys, &[map.table])?;
    let keys = mask.select(keys)?;
    let _lock = map.lock_to_write();
    if map.device == Device::Cpu {
        let flags = erased.as_mut_slice()?;
        cpu::erase(&map, &keys, &mut flags[..keys.count])?;
        mask.spread(flags, keys.count, 0)?;
    } else {
        cuda::erase(&map, &keys, &mask, &erased)?;
    }
    Ok(vec![erased])
}
