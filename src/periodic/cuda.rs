//! On a GPU the walk notes each pair in 8 bytes, and one more kernel writes the pairs out.

use anyhow::Result;
use tch::{Kind, Tensor};

use super::space::DevicePeriodic;
use super::{Pairs, Periodic, Plan};
use crate::cells::Cells;
use crate::cuda::{DevicePtr, Grid, Program, Stream, kernel_struct, kernels, shared_constants};
use crate::points::Cloud;
use crate::segments::DeviceRows;
use crate::torch::{TensorExt, empty};
use crate::walk::cuda::{LIST_TILE, Outcome, SortRows, program, sink, sorts_row_by_row};
use crate::walk::{Keeping, Listing, Metric, Nearest, Order, Report, Space, Walk};

shared_constants! {
    const THREADS: u32 = LIST_TILE as u32;
}

kernel_struct! {
    struct PairResults {
        /// Null for a matrix, whose `j` is int32.
        i: DevicePtr<i64>,
        j: DevicePtr<i64>,
        shifts: DevicePtr<i32>,
        vectors: DevicePtr<u8>,
    }
}

kernel_struct! {
    struct WritePairs {
        space: DevicePeriodic,
        rows: DeviceRows,
        /// The query of each row, or null if that is the row's number.
        owners: DevicePtr<u32>,
        tile_rows: DevicePtr<u32>,
        entries: DevicePtr<u64>,
        outcome: Outcome,
        results: PairResults,
        count: DevicePtr<i64>,
        length: u64,
        orients: bool,
        /// Whether it may leave out the pairs, which a later kernel writes.
        only_pads: bool,
    }
}

kernel_struct! {
    struct SortedPairs {
        sort: SortRows,
        results: PairResults,
    }
}

sink!(SortedPairs, "sort_and_write_pairs" in "periodic/sorted_pairs.cu", splits: false);

kernels! {
    write_pairs(WritePairs);
}

pub static PROGRAM: Program = Program {
    files: &["periodic/pairs.cu"],
    settings: &["VECTOR_BITS", "DIMS", "COPIES"],
    samples: &[&[32, 3, 2], &[64, 1, 1]],
    declares: &[constants, kernels],
};

pub fn walk_program() -> Program {
    let samples = const { &[&[64, Metric::L2 as u32, 0, 0, 0, sorted_option(32, 3), 0] as &[u32]] };
    Program { samples, ..program::<Cells, Periodic, SortedPairs>() }
}

const fn sorted_option(vector_bits: u32, dims: u32) -> u32 {
    vector_bits << 3 | dims << 1
}

impl WritePairs {
    /// As a matrix needs it.
    fn new(space: &Periodic, (entries, rows): (&Tensor, DeviceRows), pairs: &Pairs) -> Self {
        let results = PairResults {
            i: DevicePtr::of_optional((pairs.j.dim() == 1).then_some(&pairs.i)),
            j: DevicePtr::of(&pairs.j),
            shifts: DevicePtr::of(&pairs.shifts),
            vectors: DevicePtr::of(&pairs.vectors),
        };
        Self {
            space: space.on_gpu(),
            rows,
            owners: DevicePtr::NULL,
            tile_rows: DevicePtr::NULL,
            entries: DevicePtr::of(entries),
            outcome: Outcome::NONE,
            results,
            count: DevicePtr::NULL,
            length: pairs.j.numel() as u64,
            orients: false,
            only_pads: false,
        }
    }

    /// There is a block even for no entries, to write the count.
    fn launch(self, positions: &Cloud, entries: usize, copies: usize) -> Result<()> {
        let variant = [positions.real_bits(), positions.dims as u32, copies as u32];
        let kernels = Stream::current(positions.device)?.load(&PROGRAM, &variant)?;
        kernels.launch_early(write_pairs, Grid::covering(entries.max(1), THREADS), self)
    }
}

pub(super) fn list(
    (walk, space): (&Walk<Cells, Periodic>, &Periodic),
    positions: &Cloud,
    plan: Plan,
) -> Result<(Pairs, Tensor)> {
    let mut counted = walk.count_on_gpu(plan.counting, None, plan.max_pairs.is_none())?;
    let status = plan.max_pairs.is_none().then(|| walk.read_status(&mut counted)).transpose()?;
    let length =
        status.map(|status| status.pairs as usize * plan.copies).or(plan.max_pairs).unwrap_or(0);
    let (found, longest) =
        (length.div_ceil(plan.copies), status.map_or(0, |it| it.longest as usize));
    let sorts_later = plan.order.filter(|_| sorts_row_by_row(longest, found));
    let order = plan.order.filter(|_| sorts_later.is_none());
    let listing = Listing { index_kind: Kind::Int64, distances: None, order };
    let entries = walk.fill_on_gpu((&mut counted, status), found, listing)?;

    let (pairs, count) =
        (Pairs::new(positions, &[length])?, empty(&[], Kind::Int64, positions.device)?);
    let job = WritePairs {
        owners: DevicePtr::of_optional(counted.owners.as_ref()),
        tile_rows: DevicePtr::of_optional(counted.tile_rows.as_ref()),
        outcome: counted.outcome(),
        count: DevicePtr::of(&count),
        orients: plan.orients,
        only_pads: sorts_later.is_some(),
        ..WritePairs::new(space, (&entries.index, counted.rows(found)), &pairs)
    };
    let has_work = sorts_later.is_none() || plan.max_pairs.is_some();
    job.launch(positions, if has_work { found } else { 0 }, plan.copies)?;
    if let Some(order) = sorts_later {
        let sort = SortRows { lists: counted.on_gpu(&entries, listing) };
        let option = sorted_option(positions.real_bits(), positions.dims as u32);
        walk.launch_on_rows(SortedPairs { sort, results: job.results }, order, option)?;
    }
    Ok((pairs, count))
}

/// Returns `counts` and `truncated`.
pub(super) fn matrix(
    (walk, space): (&Walk<Cells, Periodic>, &Periodic),
    positions: &Cloud,
    pairs: &Pairs,
) -> Result<[Tensor; 2]> {
    let (rows, k) = (walk.query_count(), pairs.j.shape()[1] as usize);
    let nearest = Nearest::new(walk.points(), [rows, k], Kind::Int64)?;
    let mut keeping = Keeping::new(nearest, Order::Distance, Report::Measure);
    walk.keep(&mut keeping, None)?;
    let nearest = keeping.rows;
    WritePairs::new(space, (&nearest.index, DeviceRows::even(rows, k)), pairs).launch(
        positions,
        rows * k,
        1,
    )?;
    Ok([nearest.counts, nearest.truncated])
}
