//! Running sums of lengths, each in one kernel.

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use crate::cuda::{DevicePtr, Grid, Post, Program, Stream};
use crate::cuda::{kernel_struct, kernels, shared_constants};
use crate::torch::empty;

shared_constants! {
    const SCAN_THREADS: u32 = 512;
    const SCAN_TILE: usize = 8 * SCAN_THREADS as usize;
    /// A block sorts a row of up to this length in shared memory.
    pub const LONGEST_SHORT_ROW: usize = 2048;
}

kernel_struct! {
    pub struct Scan: constants {
        splits: DevicePtr<u64>,
        /// The number of the next tile, and then a word for each.
        progress: DevicePtr<u64>,
        /// If not null, it gets the last split.
        total: DevicePtr<u64>,
        count: u32,
    }
}

impl Scan {
    /// The upper half of the splits' memory, where the lengths may be.
    pub fn own_lengths(&self) -> DevicePtr<u32> {
        self.splits.offset::<u32>(0).offset(self.count as usize + 2)
    }

    pub fn reporting(self, total: DevicePtr<u64>) -> Self {
        Self { total, ..self }
    }

    /// Rows that are longer than `cap` count as that long. The `post` is delivered first.
    pub fn run(self, stream: Stream, lengths: DevicePtr<u32>, cap: u32, post: Post) -> Result<()> {
        let rows = SumRows { scan: self, lengths, post, cap };
        stream.load(&PROGRAM, &[])?.launch_early(sum_row_lengths, grid(self.count as usize), rows)
    }
}

fn grid(count: usize) -> Grid {
    Grid { blocks: count.div_ceil(SCAN_TILE).max(1), threads: SCAN_THREADS }
}

/// The zeroed memory of some scans.
pub struct Scans {
    pub words: Tensor,
    used: usize,
    device: Device,
}

impl Scans {
    /// For scans of these numbers of rows, after `own` words for the caller.
    pub fn new(device: Device, own: usize, counts: &[usize]) -> Result<Self> {
        let length = own + counts.iter().map(|&count| 1 + grid(count).blocks).sum::<usize>();
        let words = empty(&[length], Kind::Int64, device)?;
        Stream::current(device)?.clear(DevicePtr::of(&words), length)?;
        Ok(Self { words, used: own, device })
    }

    /// One of them: its splits, its argument and its launch.
    pub fn next(&mut self, count: usize) -> Result<(Tensor, Scan, Grid)> {
        let splits = empty(&[count + 1], Kind::Int64, self.device)?;
        let scan = Scan {
            splits: DevicePtr::of(&splits),
            progress: DevicePtr::<u64>::of(&self.words).offset(self.used),
            total: DevicePtr::NULL,
            count: count as u32,
        };
        self.used += 1 + grid(count).blocks;
        Ok((splits, scan, grid(count)))
    }
}

kernel_struct! {
    struct SumRows {
        scan: Scan,
        lengths: DevicePtr<u32>,
        post: Post,
        cap: u32,
    }
}

kernels! {
    sum_row_lengths(SumRows);
}

pub static PROGRAM: Program =
    Program { files: &["walk/splits.cu"], settings: &[], samples: &[&[]], declares: &[kernels] };
