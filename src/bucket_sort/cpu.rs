//! Two counting sorts: into partitions of neighbouring buckets, then each partition within cache.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use crate::cpu::{Workers, atomic_u64};
use crate::torch::{TensorExt, empty};

/// Items of one task, in passes that do little for each.
pub const CHUNK: usize = 1 << 13;
/// More streams of writes than this would overflow the first-level cache.
const MAX_PARTITIONS: usize = 512;

/// The threads for sorting `count` items.
pub fn workers(count: usize) -> Workers {
    Workers::new(count > 4 * CHUNK)
}

/// Every item's bucket. `fill` is given a range of items, and writes their buckets.
pub fn keys(
    workers: &Workers,
    count: usize,
    fill: &(dyn Fn(Range<usize>, &mut [u32]) + Sync),
) -> Result<Tensor> {
    let mut keys = empty(&[count], Kind::Int, Device::Cpu)?;
    workers.for_each(keys.as_mut_slice()?.chunks_mut(CHUNK).enumerate(), |(chunk, keys)| {
        fill(chunk * CHUNK..chunk * CHUNK + keys.len(), keys);
    });
    Ok(keys)
}

/// Afterwards bucket `b` owns `ids[starts[b]..starts[b + 1]]`. Each key is below `starts.len() - 1`.
pub fn sort(workers: &Workers, keys: &[u32], ids: &mut [u32], starts: &mut [u32]) -> Result<()> {
    let wanted = (keys.len().max(starts.len()) / 2048).clamp(1, MAX_PARTITIONS);
    let width = starts.len().div_ceil(wanted).next_power_of_two();
    let mut pairs = empty(&[keys.len()], Kind::Int64, Device::Cpu)?;
    let pairs = pairs.as_mut_slice()?;
    let ends = partition(workers, keys, width.ilog2(), starts.len().div_ceil(width), pairs);

    let (mut unclaimed, mut first) = (ids, 0);
    let tasks = starts.chunks_mut(width).zip(ends).map(|(starts, end)| {
        let ids = unclaimed.split_off_mut(..end - first).expect("partitions cover the items");
        (std::mem::replace(&mut first, end), ids, starts)
    });
    workers.for_each(tasks, |(first, ids, starts)| {
        let pairs = &pairs[first..][..ids.len()];
        let bucket = |pair: u64| (pair >> 32) as usize & (width - 1);
        starts.fill(0);
        pairs.iter().for_each(|&pair| starts[bucket(pair)] += 1);
        let mut end = first as u32;
        for count in starts.iter_mut() {
            end += *count;
            *count = end;
        }
        // Filling each bucket from its end leaves the cursor at its start.
        for &pair in pairs.iter().rev() {
            let cursor = &mut starts[bucket(pair)];
            *cursor -= 1;
            ids[*cursor as usize - first] = pair as u32;
        }
    });
    Ok(())
}

/// For keys of too many `bits` to count by. Their highest bits should spread them about evenly.
pub fn sort_wide(workers: &Workers, keys: &[u32], bits: u32, ids: &mut [u32]) -> Result<()> {
    let mut pairs = empty(&[keys.len()], Kind::Int64, Device::Cpu)?;
    let mut pairs = pairs.as_mut_slice()?;
    let ends = partition(workers, keys, bits - MAX_PARTITIONS.ilog2(), MAX_PARTITIONS, pairs);

    let (mut ids, mut first) = (ids, 0);
    let tasks = ends.into_iter().map(|end| {
        let length = end - std::mem::replace(&mut first, end);
        pairs.split_off_mut(..length).zip(ids.split_off_mut(..length))
    });
    workers.for_each(tasks.flatten(), |(pairs, ids)| {
        pairs.sort_unstable();
        ids.iter_mut().zip(pairs).for_each(|(id, pair)| *id = *pair as u32);
    });
    Ok(())
}

/// Writes each key above its item's number, grouped by `key >> shift`. Returns the groups' ends.
fn partition(
    workers: &Workers,
    keys: &[u32],
    shift: u32,
    partitions: usize,
    pairs: &mut [u64],
) -> Vec<usize> {
    let chunk = keys.len().div_ceil(4 * workers.count()).max(CHUNK);
    let mut cursors = vec![0u32; keys.len().div_ceil(chunk) * partitions];
    workers.for_each(keys.chunks(chunk).zip(cursors.chunks_mut(partitions)), |(keys, counts)| {
        keys.iter().for_each(|&key| counts[(key >> shift) as usize] += 1);
    });

    let mut total = 0;
    let ends = (0..partitions).map(|partition| {
        for cursor in cursors.iter_mut().skip(partition).step_by(partitions) {
            total += std::mem::replace(cursor, total);
        }
        total as usize
    });
    let ends = ends.collect();

    let pairs = atomic_u64(pairs);
    let tasks = keys.chunks(chunk).zip(cursors.chunks_mut(partitions)).enumerate();
    workers.for_each(tasks, |(number, (keys, cursors))| {
        for (id, &key) in (number * chunk..).zip(keys) {
            let cursor = &mut cursors[(key >> shift) as usize];
            pairs[*cursor as usize].store(u64::from(key) << 32 | id as u64, Relaxed);
            *cursor += 1;
        }
    });
    ends
}
