//! A radix sort from the lowest digit up, with one kernel for each digit.
//!
//! The caller's own kernel computes the keys through `write_keys` of `kernels/bucket_sort/keys.cuh`,
//! which counts their digits on the way.

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use crate::cuda::{DevicePtr, Gate, Grid, Kernels, Program, Stream};
use crate::cuda::{kernel_struct, kernels, shared_constants};
use crate::torch::empty;

shared_constants! {
    const MAX_DIGIT_BITS: u32 = 9;
    const MAX_PASSES: u32 = 32u32.div_ceil(MAX_DIGIT_BITS);
    /// A thread for each value of a digit.
    const SORT_THREADS: u32 = 1 << MAX_DIGIT_BITS;
    const SMALL_TILE: u32 = 2 * SORT_THREADS;
    const LARGE_TILE: u32 = 8 * SORT_THREADS;
    const STARTS_THREADS: u32 = 256;
    const STARTS_PER_BLOCK: u32 = 4 * STARTS_THREADS;
}

kernel_struct! {
    /// Where a caller's kernel writes its keys.
    pub struct SortKeys: constants {
        keys: DevicePtr<u32>,
        histograms: DevicePtr<u32>,
        gate: Gate,
        count: u32,
        passes: u32,
        digit_bits: u32,
    }
}

kernel_struct! {
    struct SortPass {
        keys: DevicePtr<u32>,
        /// Null where each item's number is its position.
        ids: DevicePtr<u32>,
        sorted_keys: DevicePtr<u32>,
        sorted_ids: DevicePtr<u32>,
        histogram: DevicePtr<u32>,
        next_tile: DevicePtr<u32>,
        /// For each tile and digit, a count for later tiles to read.
        progress: DevicePtr<u32>,
        gate: Gate,
        count: u32,
        shift: u32,
        digit_bits: u32,
    }
}

kernel_struct! {
    pub struct FindStarts: constants {
        sorted_keys: DevicePtr<u32>,
        starts: DevicePtr<u32>,
        count: u32,
        start_count: u32,
    }
}

kernels! {
    sort_small_tiles(SortPass);
    sort_large_tiles(SortPass);
    find_starts(FindStarts);
}

pub static PROGRAM: Program = Program {
    files: &["bucket_sort/passes.cu"],
    settings: &[],
    samples: &[&[]],
    declares: &[constants, kernels],
};

/// One sort and its scratch: clear it, write the keys, then run it.
pub struct Sort {
    kernels: Kernels,
    /// The counters, two arrays of keys and one of ids.
    scratch: Tensor,
    counter_words: usize,
    count: usize,
    buckets: usize,
    passes: u32,
    digit_bits: u32,
    tile: u32,
    gate: Gate,
}

impl Sort {
    const HISTOGRAM_WORDS: usize = (MAX_PASSES * SORT_THREADS) as usize;
    /// The histograms, then each pass's `next_tile`, padded to a cache line.
    const FIXED_WORDS: usize = Self::HISTOGRAM_WORDS + 32;

    /// For `count` keys below `buckets`.
    pub fn new(device: Device, count: usize, buckets: usize) -> Result<Self> {
        let stream = Stream::current(device)?;
        let bits = buckets.next_power_of_two().ilog2().max(1);
        let passes = bits.div_ceil(MAX_DIGIT_BITS);
        let digit_bits = bits.div_ceil(passes);
        let fills_device = count > stream.multiprocessors() * 2 * SMALL_TILE as usize;
        let tile = if fills_device { LARGE_TILE } else { SMALL_TILE };
        let progress_words = (passes as usize * count.div_ceil(tile as usize)) << digit_bits;
        let counter_words = Self::FIXED_WORDS + progress_words.next_multiple_of(32);
        let scratch = empty(&[counter_words + 3 * count], Kind::Int, device)?;
        let kernels = stream.load(&PROGRAM, &[])?;
        let gate = Gate::OPEN;
        Ok(Self { kernels, scratch, counter_words, count, buckets, passes, digit_bits, tile, gate })
    }

    /// Neither `write_keys` nor `run` then does anything if the gate is shut.
    pub fn behind(self, gate: Gate) -> Self {
        Self { gate, ..self }
    }

    /// The words that must be zero before the keys are written.
    pub fn counters(&self) -> (DevicePtr<u32>, usize) {
        (self.word(0), self.counter_words)
    }

    pub fn clear(&self) -> Result<()> {
        let (start, count) = self.counters();
        self.kernels.stream.clear(start.offset(0), count / 2)
    }

    pub fn keys(&self) -> SortKeys {
        SortKeys {
            keys: self.array(0),
            histograms: self.word(0),
            gate: self.gate,
            count: self.count as u32,
            passes: self.passes,
            digit_bits: self.digit_bits,
        }
    }

    /// The launch of a kernel that calls `write_keys`. It has a block even for no keys.
    pub fn keys_grid(&self) -> Grid {
        let most = 4 * self.kernels.stream.multiprocessors();
        let blocks = self.count.div_ceil(self.tile as usize / 2).clamp(1, most);
        Grid { blocks, threads: SORT_THREADS }
    }

    /// Writes the items' numbers to `ids`, in order of their keys.
    pub fn run(&self, ids: DevicePtr<u32>) -> Result<()> {
        self.refine(DevicePtr::NULL, ids)
    }

    /// As `run`, where the keys are those of the items in `earlier`, whose order settles ties.
    pub fn refine(&self, earlier: DevicePtr<u32>, ids: DevicePtr<u32>) -> Result<()> {
        let tiles = self.count.div_ceil(self.tile as usize);
        let passes = self.passes as usize;
        let ids_after = |done: usize| match done {
            0 => earlier,
            _ if (passes - done).is_multiple_of(2) => ids,
            _ => self.array(2),
        };
        for pass in 0..passes {
            let arguments = SortPass {
                keys: self.array(pass % 2),
                ids: ids_after(pass),
                sorted_keys: self.array((pass + 1) % 2),
                sorted_ids: ids_after(pass + 1),
                histogram: self.word(pass * SORT_THREADS as usize),
                next_tile: self.word(Self::HISTOGRAM_WORDS + pass),
                progress: self.word(Self::FIXED_WORDS + ((pass * tiles) << self.digit_bits)),
                gate: self.gate,
                count: self.count as u32,
                shift: pass as u32 * self.digit_bits,
                digit_bits: self.digit_bits,
            };
            self.kernels.launch_early(
                if self.tile == LARGE_TILE { sort_large_tiles } else { sort_small_tiles },
                Grid { blocks: tiles, threads: SORT_THREADS },
                arguments,
            )?;
        }
        Ok(())
    }

    /// After `run`.
    pub fn sorted_keys(&self) -> DevicePtr<u32> {
        self.array(self.passes as usize % 2)
    }

    /// After `run`: writes where each bucket starts in `ids`, and then the number of items.
    pub fn write_starts(&self, starts: DevicePtr<u32>) -> Result<()> {
        let (arguments, grid) = self.starts(starts);
        self.kernels.launch_early(find_starts, grid, arguments)
    }

    /// For a caller's kernel that does so itself, through `kernels/bucket_sort/starts.cuh`.
    pub fn starts(&self, starts: DevicePtr<u32>) -> (FindStarts, Grid) {
        let start_count = self.buckets as u32 + 1;
        let blocks = start_count.div_ceil(STARTS_PER_BLOCK) as usize;
        let (sorted_keys, count) = (self.sorted_keys(), self.count as u32);
        let arguments = FindStarts { sorted_keys, starts, count, start_count };
        (arguments, Grid { blocks, threads: STARTS_THREADS })
    }

    fn word(&self, index: usize) -> DevicePtr<u32> {
        DevicePtr::<u32>::of(&self.scratch).offset(index)
    }

    fn array(&self, number: usize) -> DevicePtr<u32> {
        self.word(self.counter_words + number * self.count)
    }
}
