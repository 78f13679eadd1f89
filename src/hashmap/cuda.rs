//! Launching the map's kernels. Nothing here waits for the device.

use anyhow::Result;
use tch::Tensor;

use super::layout::{Backend, low_mask};
use super::map::{Keys, Map};
use super::mask::Mask;
use super::scratch::Scratch;
use super::{key, layout, scratch};
use crate::cuda::{
    DevicePtr, Grid, Kernels, Program, Stream, kernel_struct, kernels, shared_constants,
};
use crate::ranking::Ranking;

shared_constants! {
    const THREADS: u32 = 256;
    /// The keys for each thread of an erase's last pass.
    const ERASE_ROUNDS: usize = 4;
}

kernels! {
    insert_elect(Job);
    insert_rank(Job);
    insert_commit(Job);
    erase_elect(Job);
    erase_rank(Job);
    erase_commit(Job);
    find_keys(Job);
    find_offset_keys(Job);
    rebuild_claim(Job);
    rebuild_settle(Job);
    mark_used_rows(Job);
    unmark_free_rows(Job);
    count_homes(Job);
}

/// Each group of kernels compiles apart, at its first use, over either backend's `Table`.
const fn program(files: &'static [&'static str]) -> Program {
    Program {
        files,
        settings: &["SLAB_BACKEND", "ELEMENT_BYTES", "KEY_DIM", "ROUNDS"],
        // Keys of one word, of an odd number of halves, of three words, and too wide for a slot.
        samples: &[&[0, 4, 1, 1], &[0, 2, 3, 3], &[0, 4, 3, 6], &[0, 8, 3, 4], &[1, 4, 3, 6]],
        declares: &[constants, key::constants, layout::constants, scratch::constants, kernels],
    }
}

pub static INSERT: Program = program(&["hashmap/insert.cu"]);
pub static ERASE: Program = program(&["hashmap/erase.cu"]);
pub static LOOKUP: Program = program(&["hashmap/lookup.cu"]);
pub static MAINTENANCE: Program = program(&["hashmap/maintenance.cu"]);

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
        /// The keys that an insert or an erase takes. Null for all.
        wanted: DevicePtr<u8>,
        offsets: DevicePtr<i64>,
        offset_count: u32,
        /// The keys to which one thread adds its offset.
        run_length: u32,

        /// The rows found or given, and until then the records.
        indices: DevicePtr<u32>,
        /// Which keys were found, inserted or erased, or which rows are live.
        mask: DevicePtr<bool>,
        bucket_sizes: DevicePtr<u64>,

        control: DevicePtr<u32>,
        winners: Ranking,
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
            wanted: DevicePtr::NULL,
            offsets: DevicePtr::NULL,
            offset_count: 0,
            run_length: 0,
            indices: DevicePtr::NULL,
            mask: DevicePtr::of_optional(mask),
            bucket_sizes: DevicePtr::NULL,
            control: DevicePtr::NULL,
            winners: Ranking::NONE,
            links: DevicePtr::NULL,
            rows: DevicePtr::NULL,
        }
    }

    /// A job whose batch is the first rows of the key buffer, one for each element of `live`.
    fn over_rows(map: &Map, live: &Tensor) -> Self {
        Self::new(map, map.key_buffer, live.numel(), Some(live))
    }

    /// Also queues the zeroing of the control words, for the backend that needs it.
    fn with_scratch(self, map: &Map, scratch: &Scratch, stream: Stream) -> Result<Self> {
        let start = DevicePtr::<u32>::of(&scratch.tensor);
        if map.layout.backend == Backend::Slab {
            stream.zero(start, scratch::CONTROL_WORDS)?;
        }
        Ok(Self {
            control: start,
            winners: Ranking::at(start.offset(scratch.ranks.start), self.count as usize),
            links: start.offset(scratch.links.start),
            indices: start.offset(scratch.records.start),
            rows: start.offset(scratch.rows.start),
            ..self
        })
    }

    fn each_key(&self) -> Grid {
        Grid::covering(self.count as usize, THREADS)
    }

    fn each_tile(&self, rounds: u32) -> Grid {
        Grid { blocks: self.count.div_ceil(rounds * THREADS) as usize, threads: THREADS }
    }
}

fn load_with_rounds(program: &Program, map: &Map, rounds: u32) -> Result<Kernels> {
    let (format, is_slab) = (map.layout.format, map.layout.backend == Backend::Slab);
    let variant = [is_slab.into(), format.element_bytes() as u32, format.dim as u32, rounds];
    Stream::current(map.device)?.load(program, &variant)
}

fn load(program: &Program, map: &Map) -> Result<Kernels> {
    load_with_rounds(program, map, 1)
}

pub fn insert(
    map: &Map,
    keys: &Keys,
    mask: &Mask,
    indices: &Tensor,
    inserted: &Tensor,
) -> Result<()> {
    // Longer tiles filter more repeats and overlap more loads, but must still fill the GPU evenly,
    // and a thread's keys must fit its registers.
    let rounds = match keys.count {
        ..500_000 => 1,
        500_000..4_000_000 => 3,
        _ => 6,
    };
    let rounds = rounds.min(24 / map.layout.format.words() as u32);
    let scratch = &Scratch::for_insert(keys.count, map.device)?;
    let kernels = load_with_rounds(&INSERT, map, rounds)?;
    let job = Job::new(map, &keys.tensor, keys.count, Some(inserted)).with_scratch(
        map,
        scratch,
        kernels.stream,
    )?;
    let job = Job { indices: DevicePtr::of(indices), wanted: mask.on_gpu(), ..job };
    kernels.launch(insert_elect, job.each_tile(rounds), job)?;
    kernels.launch_early(insert_rank, job.winners.grid(), job)?;
    kernels.launch_early(insert_commit, job.each_tile(rounds), job)
}

pub fn erase(map: &Map, keys: &Keys, mask: &Mask, erased: &Tensor) -> Result<()> {
    if keys.count == 0 {
        return Ok(());
    }
    let scratch = &Scratch::for_erase(keys.count, map.device)?;
    let kernels = load(&ERASE, map)?;
    let job = Job::new(map, &keys.tensor, keys.count, Some(erased)).with_scratch(
        map,
        scratch,
        kernels.stream,
    )?;
    let job = Job { wanted: mask.on_gpu(), ..job };
    kernels.launch(erase_elect, job.each_key(), job)?;
    kernels.launch_early(erase_rank, job.winners.grid(), job)?;
    // Even a small erase may be the one that has to wipe the whole table's marks.
    let threads =
        keys.count.div_ceil(ERASE_ROUNDS).max(kernels.stream.multiprocessors() * THREADS as usize);
    kernels.launch_early(erase_commit, Grid::covering(threads, THREADS), job)
}

pub fn find(map: &Map, keys: &Keys, indices: &Tensor, found: &Tensor) -> Result<()> {
    let job = Job {
        indices: DevicePtr::of(indices),
        ..Job::new(map, &keys.tensor, keys.count, Some(found))
    };
    load(&LOOKUP, map)?.launch(find_keys, job.each_key(), job)
}

pub fn find_neighbors(map: &Map, keys: &Keys, offsets: &Keys, rows: &Tensor) -> Result<()> {
    // Runs must still fill the GPU, and if they are too long, the keys in flight outgrow L2.
    let run_length = (rows.numel() >> 18).min(offsets.count).clamp(1, 16);
    let threads = keys.count.div_ceil(run_length) * offsets.count;
    let job = Job {
        run_length: run_length as u32,
        indices: DevicePtr::of(rows),
        offsets: DevicePtr::of(&offsets.tensor),
        offset_count: offsets.count as u32,
        ..Job::new(map, &keys.tensor, keys.count, None)
    };
    load(&LOOKUP, map)?.launch(find_offset_keys, Grid::covering(threads, THREADS), job)
}

pub fn rebuild(map: &Map, live: &Tensor) -> Result<()> {
    let scratch = &Scratch::for_insert(live.numel(), map.device)?;
    let kernels = load(&MAINTENANCE, map)?;
    let job = Job::over_rows(map, live).with_scratch(map, scratch, kernels.stream)?;
    kernels.launch(rebuild_claim, job.each_key(), job)?;
    kernels.launch(rebuild_settle, job.each_key(), job)
}

pub fn mark_live_rows(map: &Map, live: &Tensor) -> Result<()> {
    let (kernels, job) = (load(&MAINTENANCE, map)?, Job::over_rows(map, live));
    kernels.launch(mark_used_rows, job.each_key(), job)?;
    kernels.launch(unmark_free_rows, job.each_key(), job)
}

pub fn count_by_home(map: &Map, live: &Tensor, sizes: &Tensor) -> Result<()> {
    let job = Job { bucket_sizes: DevicePtr::of(sizes), ..Job::over_rows(map, live) };
    load(&MAINTENANCE, map)?.launch(count_homes, job.each_key(), job)
}
