//! Zeroing scratch with a kernel. Unlike a memset, that lets the next kernel start early, and do
//! meanwhile whatever needs no scratch.

use anyhow::Result;

use super::{DevicePtr, Grid, Program, Stream, kernel_struct, kernels, shared_constants};

shared_constants! {
    const THREADS: u32 = 256;
}

kernel_struct! {
    struct Clear {
        words: DevicePtr<u64>,
        count: u64,
    }
}

kernels! {
    clear_words(Clear);
}

pub static PROGRAM: Program = Program {
    files: &["clear.cu"],
    settings: &[],
    samples: &[&[]],
    declares: &[constants, kernels],
};

impl Stream {
    /// A kernel that is launched early after this may read, before it waits, all that was written
    /// before this.
    pub fn clear(self, words: DevicePtr<u64>, count: usize) -> Result<()> {
        // Few enough to start at once, and to leave the next kernel room.
        let blocks = count.div_ceil(4 * THREADS as usize).clamp(1, 2 * self.multiprocessors());
        let (grid, job) = (Grid { blocks, threads: THREADS }, Clear { words, count: count as u64 });
        self.load(&PROGRAM, &[])?.launch_early(clear_words, grid, job)
    }
}
