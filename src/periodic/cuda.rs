//! The launches of a neighbour list: wrap, count, note each pair in 8 bytes, and write the pairs out.

use anyhow::{Result, ensure};
use tch::{Device, Kind, Tensor};

use super::lattice::{self, Atom, describe_fault};
use super::{Job, Pairs};
use crate::cuda::{DevicePtr, Grid, Kernels, Program, Stream};
use crate::cuda::{kernel_struct, kernels, shared_constants};
use crate::points::DeviceCloud;
use crate::search::cells::DeviceCells;
use crate::search::cuda::{SETTINGS, l2_variant};
use crate::search::records::DeviceRecords;
use crate::search::{self, Cells, Source};
use crate::torch::{TensorExt, empty};

shared_constants! {
    const PAIR_THREADS: u32 = 256;
    const ATOM_THREADS: u32 = 64;
}

kernel_struct! {
    /// It follows the row splits, so one copy reads it and the number of pairs.
    struct PairStatus {
        fault: u64,
        /// A lower bound, which is all there is if the count gave up.
        pairs_so_far: u64,
    }
}

kernel_struct! {
    struct WrapAtoms {
        positions: DeviceCloud,
        cells: DevicePtr<f64>,
        flags: DevicePtr<u8>,
        atoms: DevicePtr<Atom>,
        wrapped: DevicePtr<f64>,
        status: DevicePtr<PairStatus>,
        reach: f64,
        lattice_count: u32,
        axes: u32,
        is_per_item: bool,
        is_double: bool,
    }
}

kernel_struct! {
    struct FindPairs {
        source: DeviceCells,
        records: DeviceRecords,
        atoms: DevicePtr<Atom>,
        cells: DevicePtr<f64>,
        /// A row is one part of one slot's images. Mirrors are not counted.
        row_splits: DevicePtr<u64>,
        status: DevicePtr<PairStatus>,
        /// Squared: what is scanned, what is certainly a pair, and the cutoff.
        limits: [f64; 3],
        most_pairs: u64,
        parts: u32,
        copies: u32,
    }
}

kernel_struct! {
    struct WritePairs {
        find: FindPairs,
        /// For each pair but the mirrors: the other atom, and above it the image's number.
        notes: DevicePtr<u64>,
        note_count: u64,
        i: DevicePtr<i64>,
        j: DevicePtr<i64>,
        shifts: DevicePtr<i32>,
        vectors: DevicePtr<u8>,
        count: DevicePtr<i64>,
        length: u64,
        is_double: bool,
    }
}

kernels! {
    wrap_atoms(WrapAtoms);
    count_pairs(FindPairs);
    note_pairs(WritePairs);
    write_pairs(WritePairs);
}

pub static PROGRAM: Program = Program {
    file: "periodic/pairs.cu",
    settings: SETTINGS,
    samples: &[&l2_variant(64, false), &l2_variant(64, true)],
    declares: &[constants, lattice::constants, search::cuda::kernels_of_rows, kernels],
};

pub(super) struct Launches {
    kernels: Kernels,
    /// Int64: the row splits, and then the [`PairStatus`].
    words: Tensor,
    rows: usize,
    parts: usize,
}

/// Fills the job's atoms and `wrapped`.
pub(super) fn wrap(job: &Job, wrapped: &Tensor) -> Result<Launches> {
    let Job { positions, lattices, .. } = job;
    let stream = Stream::current(positions.device)?;
    let kernels = stream.load(&PROGRAM, &l2_variant(64, positions.is_batched()))?;
    // Unless atoms are many, the time is that of the one with most images, so those are spread out.
    let parts = (stream.multiprocessors() * 4096 / positions.count.max(1)).clamp(1, 256);
    let rows = positions.count * parts;
    let words = Tensor::f_zeros([rows as i64 + 3], (Kind::Int64, positions.device))?;
    let launches = Launches { kernels, words, rows, parts };
    let arguments = WrapAtoms {
        positions: positions.on_gpu(),
        cells: DevicePtr::of(&lattices.cells),
        flags: DevicePtr::of_optional(lattices.flags.as_ref()),
        atoms: DevicePtr::of(&job.atoms),
        wrapped: DevicePtr::of(wrapped),
        status: launches.status(),
        reach: job.ball.reach,
        lattice_count: lattices.count as u32,
        axes: lattices.axes,
        is_per_item: lattices.is_per_item,
        is_double: positions.is_double(),
    };
    kernels.launch(
        wrap_atoms,
        Grid::covering(positions.count.max(lattices.count), ATOM_THREADS),
        arguments,
    )?;
    Ok(launches)
}

impl Launches {
    fn status(&self) -> DevicePtr<PairStatus> {
        DevicePtr::<u64>::of(&self.words).offset(self.rows + 1)
    }

    pub(super) fn list(&self, job: &Job, cells: &Cells, max_pairs: Option<usize>) -> Result<Pairs> {
        let find = FindPairs {
            source: cells.on_gpu(job.ball),
            records: cells.records().on_gpu(),
            atoms: DevicePtr::of(&job.atoms),
            cells: DevicePtr::of(&job.lattices.cells),
            row_splits: DevicePtr::of(&self.words),
            status: self.status(),
            limits: job.limits(),
            most_pairs: job.limit.most,
            parts: self.parts as u32,
            copies: job.copies as u32,
        };
        let rows = Grid::covering(self.rows, ATOM_THREADS);
        self.kernels.launch(count_pairs, rows, find)?;
        let _ = self.words.f_narrow(0, 0, self.rows as i64 + 1)?.f_cumsum_(0, Kind::Int64)?;
        let length = max_pairs.map_or_else(|| self.read_count(job), Ok)?;

        let pairs = Pairs::new(&job.positions, length)?;
        let note_count = length.div_ceil(job.copies);
        let notes = empty(&[note_count], Kind::Int64, job.positions.device)?;
        let write = WritePairs {
            find,
            notes: DevicePtr::of(&notes),
            note_count: note_count as u64,
            i: DevicePtr::of(&pairs.i),
            j: DevicePtr::of(&pairs.j),
            shifts: DevicePtr::of(&pairs.shifts),
            vectors: DevicePtr::of(&pairs.vectors),
            count: DevicePtr::of(&pairs.count),
            length: length as u64,
            is_double: job.positions.is_double(),
        };
        self.kernels.launch(note_pairs, rows, write)?;
        self.kernels.launch(write_pairs, Grid::covering(note_count.max(1), PAIR_THREADS), write)?;
        Ok(pairs)
    }

    /// Waits for the device.
    fn read_count(&self, job: &Job) -> Result<usize> {
        let tail = self.words.f_narrow(0, self.rows as i64, 3)?.f_to_device(Device::Cpu)?;
        let [pairs, fault, pairs_so_far] = tail.as_slice::<[u64; 3]>()?[0];
        ensure!(fault == 0, describe_fault(fault, job));
        job.limit.check(pairs_so_far.max(pairs * job.copies as u64))
    }
}
