//! The first vector of an embedding's new key. `kernels/hashmap/random_rows.cu` draws the same.
//!
//! Each number comes from a hash of the seed, the key and the column, by Box and Muller's formula.
//! That is computed in float64, so devices differ by no more than its rounding.

use std::f64::consts::TAU;

use anyhow::{Result, bail, ensure};
use tch::{Device, Kind, Tensor};

use super::indices;
use crate::cpu::{Workers, make_room};
use crate::cuda::{DevicePtr, Grid, Program, Stream, kernel_struct, kernels, shared_constants};
use crate::hashmap::key::KeyFormat;
use crate::hashmap::map::ensure_packed;
use crate::hashmap::values::Store;
use crate::torch::{Call, Operator, TensorExt, empty, ensure_on};

/// In the order of the kernel's `dtype`.
const DTYPES: [&str; 4] = ["float32", "float64", "float16", "bfloat16"];

shared_constants! {
    const THREADS: u32 = 256;
    // Those of SplitMix64.
    const STEP: u64 = 0x9e37_79b9_7f4a_7c15;
    const MIX_FIRST: u64 = 0xbf58_476d_1ce4_e5b9;
    const MIX_SECOND: u64 = 0x94d0_49bb_1331_11eb;
}

/// Fills the rows of `weight` that an insert gave to new keys.
pub const RANDOM_ROWS: Operator = Operator {
    schema: "_hashmap_random_rows(Tensor(a!) weight, Tensor key_buffer, Tensor indices, \
             Tensor inserted, float std, int seed) -> ()",
    waits: false,
    run: |call| random_rows(call).map(|()| vec![]),
};

fn random_rows(call: &Call) -> Result<()> {
    let (weight, keys): (&Tensor, &Tensor) = (call.get("weight")?, call.get("key_buffer")?);
    let (device, inserted): (_, &Tensor) = (weight.place(), call.get("inserted")?);
    let (&[capacity, columns], &[key_rows, key_dim]) = (weight.shape(), keys.shape()) else {
        bail!(
            "weight and key_buffer must be matrices, got {:?} and {:?}",
            weight.shape(),
            keys.shape()
        );
    };
    ensure!(
        capacity == key_rows,
        "weight must have the {key_rows} rows of key_buffer, got {capacity}"
    );
    let format = KeyFormat::new(keys.dtype_name(), key_dim, ["key_buffer", "key_buffer's width"])?;
    let Some(dtype) = DTYPES.iter().position(|&name| name == weight.dtype_name()) else {
        bail!(
            "weight must be one of {} for init_std, got {}",
            DTYPES.join(", "),
            weight.dtype_name()
        );
    };
    ensure_packed("weight", weight, weight.element_bytes())?;
    ensure_on(device, "weight", "key_buffer", keys)?;
    ensure_on(device, "weight", "inserted", inserted)?;
    let indices = indices(call, device, "weight")?;
    ensure!(
        inserted.dtype_name() == "bool" && inserted.shape() == indices.shape(),
        "inserted must be bool {:?}, got {} {:?}",
        indices.shape(),
        inserted.dtype_name(),
        inserted.shape()
    );
    let (keys, inserted) = (keys.packed()?, inserted.packed()?);
    let (std, seed) = (call.get("std")?, call.get::<i64>("seed")? as u64);
    if weight.numel() == 0 {
        return Ok(());
    } else if device == Device::Cpu {
        return on_cpu(weight, &keys, indices.as_slice()?, inserted.as_slice()?, std, seed);
    }
    let job = RandomRows {
        weight: DevicePtr::of(weight),
        keys: DevicePtr::of(&keys),
        indices: DevicePtr::of(&indices),
        inserted: DevicePtr::of(&inserted),
        std,
        seed,
        capacity: capacity as u64,
        columns: columns as u64,
        count: indices.numel() as u32,
        key_dim: key_dim as u32,
        element_bytes: format.element_bytes() as u32,
        dtype: dtype as u32,
    };
    let kernels = Stream::current(device)?.load(&PROGRAM, &[])?;
    kernels.launch(draw_rows, Grid::covering(indices.numel(), THREADS), job)
}

fn mix(hash: u64, part: u64) -> u64 {
    let hash = (hash ^ part).wrapping_add(STEP);
    let hash = (hash ^ hash >> 30).wrapping_mul(MIX_FIRST);
    let hash = (hash ^ hash >> 27).wrapping_mul(MIX_SECOND);
    hash ^ hash >> 31
}

fn normal(key_hash: u64, column: u64) -> f64 {
    // Above 0, and at most 1.
    let uniform = |part| ((mix(key_hash, part) >> 11) + 1) as f64 / (1u64 << 53) as f64;
    (-2.0 * uniform(2 * column).ln()).sqrt() * (TAU * uniform(2 * column + 1)).cos()
}

fn on_cpu(
    weight: &Tensor,
    keys: &Tensor,
    indices: &[i32],
    inserted: &[u8],
    std: f64,
    seed: u64,
) -> Result<()> {
    let (columns, key_dim) = (weight.shape()[1] as usize, keys.shape()[1] as usize);
    let is_new =
        |&(&row, &flag): &(&i32, &u8)| flag != 0 && (0..weight.shape()[0]).contains(&row.into());
    let mut rows = Vec::new();
    for (&row, _) in indices.iter().zip(inserted).filter(is_new) {
        make_room(&mut rows, 1);
        rows.push(row);
    }
    if rows.is_empty() {
        return Ok(());
    }
    let rows = Tensor::f_from_slice(&rows)?;
    let keys = keys.f_index_select(0, &rows)?.f_to_kind(Kind::Int64)?;
    let mut values = empty(&[rows.numel(), columns], Kind::Double, Device::Cpu)?;
    let (workers, share) =
        (Workers::new(values.numel() > 1 << 13), (1usize << 11).div_ceil(columns));
    let tasks = values.as_mut_slice::<f64>()?.chunks_mut(share * columns);
    workers.for_each(
        tasks.zip(keys.as_slice::<u64>()?.chunks(share * key_dim)),
        |(values, keys)| {
            for (values, key) in values.chunks_mut(columns).zip(keys.chunks(key_dim)) {
                let hash = key.iter().fold(mix(0, seed), |hash, &part| mix(hash, part));
                (0..).zip(values).for_each(|(column, value)| *value = std * normal(hash, column));
            }
        },
    );
    if weight.element_bytes() < 8 {
        values = values.f_to_kind(Kind::Float)?.f_to_kind(weight.f_kind()?)?;
    }
    let all = Tensor::f_ones([rows.numel() as i64], (Kind::Bool, Device::Cpu))?;
    Store::new(weight, Some(&values), rows.numel(), &[])?.run(&rows, &all)
}

kernel_struct! {
    struct RandomRows {
        weight: DevicePtr<u8>,
        keys: DevicePtr<u8>,
        indices: DevicePtr<i32>,
        inserted: DevicePtr<u8>,
        std: f64,
        seed: u64,
        capacity: u64,
        columns: u64,
        count: u32,
        key_dim: u32,
        element_bytes: u32,
        dtype: u32,
    }
}

kernels! {
    draw_rows(RandomRows);
}

pub static PROGRAM: Program = Program {
    files: &["hashmap/random_rows.cu"],
    settings: &[],
    samples: &[&[]],
    declares: &[constants, kernels],
};
