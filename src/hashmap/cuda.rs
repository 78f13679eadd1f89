//! Launching the map's kernels. Nothing here waits for the device.

use anyhow::Result;
use tch::Tensor;

use super::layout::{Backend, low_mask};
use super::map::{Keys, Map};
use super::scratch::{RANK_BLOCK, Scratch};
use super::{key, layout, scratch};
use crate::cuda::{
    DevicePtr, Grid, Kernels, Program, Stream, kernel_files, kernel_struct, shared_constants,
};

shared_constants! {
    const THREADS: u32 = 256;
}

const SETTINGS: &[&str] = &["ELEMENT_BYTES", "KEY_DIM"];
/// One word, an odd number of halves, two, three, and too many for a slot.
const SAMPLES: &[&[u32]] = &[&[4, 1], &[2, 3], &[4, 3], &[8, 3]];

pub const FLAT: Program = Program {
    name: "hashmap_flat",
    settings: SETTINGS,
    samples: SAMPLES,
    declarations,
    files: kernel_files![
        "hashmap/key.cuh",
        "hashmap/heap.cuh",
        "hashmap/election.cuh",
        "hashmap/flat.cuh",
        "hashmap/operators.cu",
    ],
};

pub const SLAB: Program = Program {
    name: "hashmap_slab",
    files: kernel_files![
        "hashmap/key.cuh",
        "hashmap/heap.cuh",
        "hashmap/election.cuh",
        "hashmap/slab_pool.cuh",
        "hashmap/slab.cuh",
        "hashmap/operators.cu",
    ],
    ..FLAT
};

fn declarations() -> String {
    [constants(), key::constants(), layout::constants(), scratch::constants(), Job::declaration()]
        .concat()
}

kernel_struct! {
    /// The argument of every kernel: a map, a batch of keys, and whatever else that kernel uses.
    struct Job {
        header: DevicePtr<u32>,
        slots: DevicePtr<u32>,
        extra: DevicePtr<u32>,
        key_buffer: DevicePtr<u8>,
        capacity: u32,
        bucket_count: u32,
        pool_size: u32,
        row_mask: u32,

        keys: DevicePtr<u8>,
        count: u32,
        position_mask: u32,
        offsets: DevicePtr<i64>,
        offset_count: u32,

        /// The rows found or given, and until then the records.
        indices: DevicePtr<u32>,
        /// Which keys were found, inserted or erased, or which rows are live.
        mask: DevicePtr<bool>,
        bucket_sizes: DevicePtr<u64>,

        control: DevicePtr<u32>,
        ranks: DevicePtr<u32>,
        block_ranks: DevicePtr<u32>,
        links: DevicePtr<u32>,
        rows: DevicePtr<u32>,
    }
}

impl Job {
    fn new(map: &Map, keys: &Tensor, count: usize, mask: Option<&Tensor>) -> Self {
        let (layout, table) = (&map.layout, DevicePtr::<u32>::of(map.table));
        Self {
            header: table,
            slots: table.offset(layout.slots.start),
            extra: table.offset(layout.extra.start),
            key_buffer: DevicePtr::of(map.key_buffer),
            capacity: layout.capacity as u32,
            bucket_count: layout.bucket_count as u32,
            pool_size: layout.pool_size as u32,
            row_mask: low_mask(layout.capacity),
            keys: DevicePtr::of(keys),
            count: count as u32,
            position_mask: low_mask(count),
            offsets: DevicePtr::NULL,
            offset_count: 0,
            indices: DevicePtr::NULL,
            mask: DevicePtr::of_optional(mask),
            bucket_sizes: DevicePtr::NULL,
            control: DevicePtr::NULL,
            ranks: DevicePtr::NULL,
            block_ranks: DevicePtr::NULL,
            links: DevicePtr::NULL,
            rows: DevicePtr::NULL,
        }
    }

    /// A job whose batch is the first rows of the key buffer, one for each element of `live`.
    fn over_rows(map: &Map, live: &Tensor) -> Self {
        Self::new(map, map.key_buffer, live.numel(), Some(live))
    }

    /// Also queues the zeroing of the control words and the ranks.
    fn with_scratch(self, scratch: &Scratch, stream: Stream) -> Result<Self> {
        let start = DevicePtr::<u32>::of(&scratch.tensor);
        stream.zero(start, scratch.ranks.end)?;
        Ok(Self {
            control: start,
            ranks: start.offset(scratch.ranks.start),
            block_ranks: start.offset(scratch.block_ranks.start),
            links: start.offset(scratch.links.start),
            indices: start.offset(scratch.records.start),
            rows: start.offset(scratch.rows.start),
            ..self
        })
    }

    fn each_key(&self) -> Grid {
        Grid::covering(self.count as usize, THREADS)
    }

    fn each_rank_word(&self) -> Grid {
        Grid::covering(self.count.div_ceil(32) as usize, RANK_BLOCK as u32)
    }
}

fn load(map: &Map) -> Result<Kernels> {
    let program = match map.layout.backend {
        Backend::Flat => &FLAT,
        Backend::Slab => &SLAB,
    };
    let format = map.layout.format;
    Stream::current(map.device)?.load(program, &[format.element_bytes() as u32, format.dim as u32])
}

pub fn insert(
    map: &Map,
    keys: &Keys,
    scratch: &Scratch,
    indices: &Tensor,
    inserted: &Tensor,
) -> Result<()> {
    let kernels = load(map)?;
    let job = Job::new(map, &keys.tensor, keys.count, Some(inserted))
        .with_scratch(scratch, kernels.stream)?;
    let job = Job { indices: DevicePtr::of(indices), ..job };
    kernels.launch("insert_elect", job.each_key(), job)?;
    kernels.launch("insert_rank", job.each_rank_word(), job)?;
    kernels.launch("insert_commit", job.each_key(), job)
}

pub fn erase(map: &Map, keys: &Keys, scratch: &Scratch, erased: &Tensor) -> Result<()> {
    let kernels = load(map)?;
    let job = Job::new(map, &keys.tensor, keys.count, Some(erased))
        .with_scratch(scratch, kernels.stream)?;
    kernels.launch("erase_elect", job.each_key(), job)?;
    kernels.launch("erase_rank", job.each_rank_word(), job)?;
    kernels.launch("erase_commit", job.each_key(), job)
}

pub fn find(map: &Map, keys: &Keys, indices: &Tensor, found: &Tensor) -> Result<()> {
    let job = Job {
        indices: DevicePtr::of(indices),
        ..Job::new(map, &keys.tensor, keys.count, Some(found))
    };
    load(map)?.launch("find", job.each_key(), job)
}

pub fn find_neighbors(map: &Map, keys: &Keys, offsets: &Keys, rows: &Tensor) -> Result<()> {
    let job = Job {
        indices: DevicePtr::of(rows),
        offsets: DevicePtr::of(&offsets.tensor),
        offset_count: offsets.count as u32,
        ..Job::new(map, &keys.tensor, keys.count, None)
    };
    load(map)?.launch("find_neighbors", Grid::covering(rows.numel(), THREADS), job)
}

pub fn rebuild(map: &Map, live: &Tensor, scratch: &Scratch) -> Result<()> {
    let kernels = load(map)?;
    let job = Job::over_rows(map, live).with_scratch(scratch, kernels.stream)?;
    kernels.launch("rebuild_claim", job.each_key(), job)?;
    kernels.launch("rebuild_settle", job.each_key(), job)
}

pub fn mark_live_rows(map: &Map, live: &Tensor) -> Result<()> {
    let (kernels, job) = (load(map)?, Job::over_rows(map, live));
    kernels.launch("mark_used_rows", job.each_key(), job)?;
    kernels.launch("unmark_free_rows", job.each_key(), job)
}

pub fn count_by_home(map: &Map, live: &Tensor, sizes: &Tensor) -> Result<()> {
    let job = Job { bucket_sizes: DevicePtr::of(sizes), ..Job::over_rows(map, live) };
    load(map)?.launch("count_by_home", job.each_key(), job)
}
