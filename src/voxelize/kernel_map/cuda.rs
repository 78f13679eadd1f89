//! The kernels before the one wait count each tap's pairs and the outputs. Those after it place them.

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use super::window::Window;
use super::{Fault, Pairs, empty_pairs, ensure_bits};
use crate::cuda::{DevicePtr, Grid, Kernels, Program, Stream};
use crate::cuda::{kernel_struct, kernels, shared_constants};
use crate::ranking::Ranking;
use crate::torch::{TensorExt, empty};
use crate::voxelize::election::{Election, THREADS};
use crate::voxelize::input::{DeviceInput, Input};

shared_constants! {
    /// The words of the report. A fault is the complement of its first row, or 0.
    const INPUT_BEYOND: usize = 0;
    const OUTPUT_BEYOND: usize = 1;
    const REPEATED: usize = 2;
    const OUTPUT_COUNT: usize = 3;
    /// Each tap's pairs. A submanifold counts only the taps before its centre.
    const COUNTS: usize = 4;
}

kernel_struct! {
    struct KernelMap {
        input: DeviceInput,
        window: Window,
        report: DevicePtr<u32>,
        /// A `Key` for each input of a submanifold, and otherwise a `Reach`.
        records: DevicePtr<u8>,
        /// The table of inputs, whose slots are as an election's.
        slots: DevicePtr<u32>,
        slot_count: u32,
        print_bits: u32,
        /// It has a word for each input.
        filter: DevicePtr<u64>,
        /// Of the outputs. Each input has `fan_out` positions in it.
        election: Election,
        fan_out: u32,
        /// For a submanifold, each output's inputs, as `[hit, output]`. Otherwise each position's
        /// slot, and then its output.
        found: DevicePtr<u32>,
        /// The bitmap, and its words for one tap.
        pairs: Ranking,
        tap_words: u32,
        coords: DevicePtr<i32>,
        batch: DevicePtr<i32>,
        inputs: DevicePtr<u32>,
        outputs: DevicePtr<u32>,
    }
}

kernels! {
    enter_voxels(KernelMap);
    find_neighbors(KernelMap);
    write_neighbors(KernelMap);
    enter_inputs(KernelMap);
    elect_outputs(KernelMap);
    rank_outputs(KernelMap);
    mark_pairs(KernelMap);
    write_pairs(KernelMap);
    rank_pairs(KernelMap);
}

const fn program(files: &'static [&'static str]) -> Program {
    Program {
        files,
        settings: &["COORDINATE"],
        samples: &[&[2], &[3]],
        declares: &[constants, kernels],
    }
}

pub static SUBMANIFOLD: Program = program(&["voxelize/submanifold.cu"]);
pub static STRIDED: Program = program(&["voxelize/strided.cu"]);

pub(super) fn find_pairs(
    coords: &Input,
    window: &Window,
    is_submanifold: bool,
) -> Result<Result<Pairs, Fault>> {
    let program = if is_submanifold { &SUBMANIFOLD } else { &STRIDED };
    let kernels = Stream::current(coords.device)?.load(program, &[coords.setting()])?;
    let (count, taps) = (coords.count, window.taps());
    let (fan_out, bits) = (window.fan_out(), taps * count.next_multiple_of(32));
    let (own_words, record_words, found_words) = match is_submanifold {
        true => (2 * count + Ranking::length(bits), 4, taps / 2 * count),
        false => (Election::length(fan_out * count, 1), 8, fan_out * count),
    };
    // The report, the slots and `own_words` start as zeros. The records and `found` follow.
    let slots_start = (COUNTS + taps).next_multiple_of(32);
    let own_start = slots_start + 2 * count;
    let records_start = (own_start + own_words).next_multiple_of(32);
    let found_start = records_start + record_words * count;
    let scratch = empty(&[found_start + found_words], Kind::Int, coords.device)?;
    let words = DevicePtr::<u32>::of(&scratch);
    kernels.stream.zero(words, records_start)?;
    let job = KernelMap {
        input: coords.on_gpu(),
        window: *window,
        report: words,
        records: words.offset(records_start),
        slots: words.offset(slots_start),
        slot_count: 2 * count as u32,
        print_bits: (count as u32).leading_zeros(),
        filter: words.offset(own_start),
        election: Election::at(
            words.offset(own_start),
            if is_submanifold { 0 } else { fan_out * count },
        ),
        fan_out: fan_out as u32,
        found: words.offset(found_start),
        pairs: Ranking::NONE,
        tap_words: 0,
        coords: DevicePtr::NULL,
        batch: DevicePtr::NULL,
        inputs: DevicePtr::NULL,
        outputs: DevicePtr::NULL,
    };
    let report = scratch.f_narrow(0, 0, (COUNTS + taps) as i64)?;
    if is_submanifold {
        let job = job.with_bitmap(words.offset(own_start + 2 * count), count);
        submanifold(kernels, job, coords, &report)
    } else {
        strided(kernels, job, coords, &report)
    }
}

impl KernelMap {
    fn with_bitmap(self, start: DevicePtr<u32>, outputs: usize) -> Self {
        let pairs = Ranking::at(start, self.window.taps() * outputs.next_multiple_of(32));
        Self { pairs, tap_words: outputs.div_ceil(32) as u32, ..self }
    }

    fn with_voxels(self, coords: &Input, voxels: &[Tensor; 2]) -> Self {
        let batch = DevicePtr::of_optional(coords.is_batched().then_some(&voxels[1]));
        Self { coords: DevicePtr::of(&voxels[0]), batch, ..self }
    }

    fn with_pairs(self, [inputs, outputs]: &[Tensor; 2]) -> Self {
        Self { inputs: DevicePtr::of(inputs), outputs: DevicePtr::of(outputs), ..self }
    }
}

fn submanifold(
    kernels: Kernels,
    job: KernelMap,
    coords: &Input,
    report: &Tensor,
) -> Result<Result<Pairs, Fault>> {
    let (voxels, each_voxel) =
        (coords.empty_voxels(coords.count)?, Grid::covering(coords.count, THREADS));
    let job = job.with_voxels(coords, &voxels);
    kernels.launch(enter_voxels, each_voxel, job)?;
    kernels.launch_early(find_neighbors, each_voxel, job)?;
    let mut counts = match read(report)? {
        Ok((_, counts)) => counts,
        Err(fault) => return Ok(Err(fault)),
    };
    // The host allocates while this runs.
    kernels.launch(rank_pairs, job.pairs.grid(), job)?;
    let taps = counts.len();
    counts[taps / 2] = coords.count as u32;
    (0..taps / 2).for_each(|tap| counts[taps - 1 - tap] = counts[tap]);
    let pairs = empty_pairs(&counts, coords.device)?;
    kernels.launch_early(write_neighbors, each_voxel, job.with_pairs(&pairs))?;
    Ok(Ok(Pairs { voxels, inputs_and_outputs: pairs, counts }))
}

fn strided(
    kernels: Kernels,
    job: KernelMap,
    coords: &Input,
    report: &Tensor,
) -> Result<Result<Pairs, Fault>> {
    kernels.launch(enter_inputs, Grid::covering(coords.count, THREADS), job)?;
    kernels.launch_early(elect_outputs, job.election.grid(), job)?;
    kernels.launch_early(rank_outputs, job.election.firsts.grid(), job)?;
    let (outputs, counts) = match read(report)? {
        Ok(sizes) => sizes,
        Err(fault) => return Ok(Err(fault)),
    };
    ensure_bits(&job.window, outputs)?;
    let length = Ranking::length(counts.len() * outputs.next_multiple_of(32));
    let bitmap = empty(&[length], Kind::Int, coords.device)?;
    kernels.stream.zero(DevicePtr::<u32>::of(&bitmap), length)?;
    let voxels = coords.empty_voxels(outputs)?;
    let job = job.with_bitmap(DevicePtr::of(&bitmap), outputs).with_voxels(coords, &voxels);
    let each_position = Grid::covering(coords.count * job.fan_out as usize, THREADS);
    kernels.launch(mark_pairs, each_position, job)?;
    kernels.launch_early(rank_pairs, job.pairs.grid(), job)?;
    let pairs = empty_pairs(&counts, coords.device)?;
    kernels.launch_early(write_pairs, each_position, job.with_pairs(&pairs))?;
    Ok(Ok(Pairs { voxels, inputs_and_outputs: pairs, counts }))
}

/// Waits for the number of outputs, and the counts.
fn read(report: &Tensor) -> Result<Result<(usize, Vec<u32>), Fault>> {
    let mut copy = empty(&[report.numel()], Kind::Int, Device::Cpu)?;
    copy.f_copy_(report)?;
    let words = copy.as_slice::<u32>()?;
    let row = |word: usize| (words[word] != 0).then(|| !words[word] as usize);
    let fault = (row(INPUT_BEYOND).map(Fault::InputBeyond))
        .or(row(OUTPUT_BEYOND).map(Fault::OutputBeyond))
        .or(row(REPEATED).map(Fault::Repeated));
    Ok(fault.map_or_else(|| Ok((words[OUTPUT_COUNT] as usize, words[COUNTS..].to_vec())), Err))
}
