//! The operators that describe a map and change nothing.

use anyhow::{Result, bail, ensure};
use tch::{Device, Kind, Tensor};

use super::layout::{
    Backend, CLAIMS, FREE_COUNT, HIGH_WATER, REFUSALS as REFUSALS_WORD, SUPERBLOCK_BITMAP_WORDS,
};
use super::map::{Keys, Map};
use super::{cpu, cuda, operators};
use crate::torch::{Call, Operator, empty};

/// Runs `describe` on the call's map while no other call changes it.
fn read(call: &Call, describe: impl FnOnce(&Map) -> Result<Tensor>) -> Result<Vec<Tensor>> {
    let map = Map::of_call(call)?;
    let _lock = map.lock_to_read();
    Ok(vec![describe(&map)?])
}

fn header_word(map: &Map, word: usize) -> Result<Tensor> {
    Ok(map.table.f_select(0, word as i64)?)
}

/// For each row, whether a key holds it.
pub fn live_rows(map: &Map) -> Result<Tensor> {
    let mut live = empty(&[map.layout.capacity], Kind::Bool, map.device)?;
    match map.device {
        Device::Cpu => cpu::mark_live_rows(map, &mut live)?,
        _ => cuda::mark_live_rows(map, &live)?,
    }
    Ok(live)
}

fn active_indices(map: &Map) -> Result<Tensor> {
    Ok(live_rows(map)?.f_nonzero()?.f_view([-1])?.f_to_kind(Kind::Int)?)
}

pub const SIZE: Operator = Operator {
    schema: "hashmap_size(Tensor table, Tensor key_buffer) -> Tensor",
    waits: false,
    run: |call| read(call, size),
};

fn size(map: &Map) -> Result<Tensor> {
    Ok(header_word(map, HIGH_WATER)?.f_sub(&header_word(map, FREE_COUNT)?)?)
}

pub const REFUSALS: Operator = Operator {
    schema: "hashmap_refusals(Tensor table, Tensor key_buffer) -> Tensor",
    waits: false,
    run: |call| read(call, |map| Ok(header_word(map, REFUSALS_WORD)?.f_alias_copy()?)),
};

pub const ACTIVE_INDICES: Operator = Operator {
    schema: "hashmap_active_indices(Tensor table, Tensor key_buffer) -> Tensor",
    waits: true,
    run: |call| read(call, active_indices),
};

pub const ACTIVE_MASK: Operator = Operator {
    schema: "hashmap_active_mask(Tensor table, Tensor key_buffer) -> Tensor",
    waits: false,
    run: |call| read(call, live_rows),
};

pub const BUCKET_SIZES: Operator = Operator {
    schema: "hashmap_bucket_sizes(Tensor table, Tensor key_buffer) -> Tensor",
    waits: false,
    run: |call| read(call, bucket_sizes),
};

fn bucket_sizes(map: &Map) -> Result<Tensor> {
    let live = live_rows(map)?;
    let mut sizes = Tensor::f_zeros([map.layout.bucket_count as i64], (Kind::Int64, map.device))?;
    match map.device {
        Device::Cpu => cpu::count_by_home(map, &live, &mut sizes)?,
        _ => cuda::count_by_home(map, &live, &sizes)?,
    }
    Ok(sizes)
}

pub const SLABS_PER_SUPERBLOCK: Operator = Operator {
    schema: "hashmap_slabs_per_superblock(Tensor table, Tensor key_buffer) -> Tensor",
    waits: false,
    run: |call| read(call, slabs_per_superblock),
};

fn slabs_per_superblock(map: &Map) -> Result<Tensor> {
    ensure!(
        map.layout.backend == Backend::Slab,
        "table must have the backend \"slab\", got \"flat\""
    );
    let extra = &map.layout.extra;
    let bitmaps = map.table.f_narrow(0, extra.start as i64, extra.len() as i64)?;
    let bitmaps = bitmaps.f_view([-1, SUPERBLOCK_BITMAP_WORDS as i64, 1])?;
    let ones = Tensor::f_ones(32, (Kind::Int, map.device))?;
    let shifts = ones.f_cumsum(0, Kind::Int)?.f_sub(&ones)?;
    let bits = bitmaps.f_bitwise_right_shift(&shifts)?.f_bitwise_and_tensor(&ones)?;
    Ok(bits.f_sum_dim_intlist([1, 2].as_slice(), false, Kind::Int64)?)
}

/// It returns the size, since a compiler drops a call that has no result and writes nothing.
pub const CHECK: Operator = Operator {
    schema: "hashmap_check(Tensor table, Tensor key_buffer) -> Tensor size",
    waits: true,
    run: |call| read(call, |map| check(map).and_then(|()| size(map))),
};

/// Checks the heap, and that each key is found at its row: all that a rebuilt map depends on.
pub fn check(map: &Map) -> Result<()> {
    let word = |word: usize| map.table.f_int64_value(&[word as i64]);
    let (high_water, free_count) = (word(HIGH_WATER)?, word(FREE_COUNT)?);
    let capacity = map.layout.capacity as i64;
    ensure!(
        0 <= free_count && free_count <= high_water && high_water <= capacity,
        "table is damaged: it counts {high_water} rows used and {free_count} freed, of {capacity}"
    );
    let refusals = word(REFUSALS_WORD)?;
    ensure!(refusals >= 0, "table is damaged: it counts {refusals} refusals");
    let claims = word(CLAIMS)?;
    ensure!(claims == 0, "table is damaged: it counts {claims} claims outside an insert");

    let rows = active_indices(map)?;
    ensure!(
        rows.numel() as i64 == high_water - free_count,
        "table is damaged: its {free_count} free rows are not distinct rows below {high_water}"
    );

    let keys = Keys { tensor: map.key_buffer.f_index_select(0, &rows)?, count: rows.numel() };
    let [found_rows, _] = operators::find(map, &keys)?;
    let wrong = found_rows.f_ne_tensor(&rows)?.f_nonzero()?;
    if wrong.numel() > 0 {
        let first = [wrong.f_int64_value(&[0, 0])?];
        let (row, found) = (rows.f_int64_value(&first)?, found_rows.f_int64_value(&first)?);
        ensure!(found < 0, "key_buffer is damaged: rows {found} and {row} hold the same key");
        bail!("table is damaged: it does not find the key in row {row} of key_buffer");
    }
    Ok(())
}
