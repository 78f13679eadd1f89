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
use crate::walk::cuda::{LIST_TILE, Outcome};
use crate::walk::{Listing, Nearest, Order, Report, Space, Walk};

shared_constants! {
    const THREADS: u32 = LIST_TILE as u32;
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
        i: DevicePtr<i64>,
        j: DevicePtr<i64>,
        shifts: DevicePtr<i32>,
        vectors: DevicePtr<u8>,
        count: DevicePtr<i64>,
        length: u64,
        dims: u32,
        copies: u32,
        orients: bool,
        is_double: bool,
    }
}

kernels! {
    write_pairs(WritePairs);
}

pub static PROGRAM: Program = Program {
    files: &["periodic/pairs.cu"],
    settings: &[],
    samples: &[&[]],
    declares: &[constants, kernels],
};

impl WritePairs {
    /// As a matrix needs it.
    fn new(
        space: &Periodic,
        positions: &Cloud,
        (entries, rows): (&Tensor, DeviceRows),
        pairs: &Pairs,
    ) -> Self {
        Self {
            space: space.on_gpu(),
            rows,
            owners: DevicePtr::NULL,
            tile_rows: DevicePtr::NULL,
            entries: DevicePtr::of(entries),
            outcome: Outcome::NONE,
            i: DevicePtr::NULL,
            j: DevicePtr::of(&pairs.j),
            shifts: DevicePtr::of(&pairs.shifts),
            vectors: DevicePtr::of(&pairs.vectors),
            count: DevicePtr::NULL,
            length: pairs.j.numel() as u64,
            dims: positions.dims as u32,
            copies: 1,
            orients: false,
            is_double: positions.is_double(),
        }
    }

    /// There is a block even for no pairs, to write the count.
    fn launch(self, positions: &Cloud) -> Result<()> {
        let grid =
            Grid::covering(self.length.div_ceil(self.copies.into()).max(1) as usize, THREADS);
        Stream::current(positions.device)?.load(&PROGRAM, &[])?.launch(write_pairs, grid, self)
    }
}

pub(super) fn list(
    (walk, space): (&Walk<Cells, Periodic>, &Periodic),
    positions: &Cloud,
    plan: Plan,
) -> Result<(Pairs, Tensor)> {
    let mut counted = walk.count_on_gpu(plan.counting, None)?;
    let status = plan.max_pairs.is_none().then(|| walk.read_status(&counted)).transpose()?;
    let length =
        status.map(|status| status.pairs as usize * plan.copies).or(plan.max_pairs).unwrap_or(0);
    let listing = Listing { index_kind: Kind::Int64, distances: None, order: plan.order };
    let found = length.div_ceil(plan.copies);
    let entries = walk.fill_on_gpu((&mut counted, status), found, listing)?.index;

    let (pairs, count) =
        (Pairs::new(positions, &[length])?, empty(&[], Kind::Int64, positions.device)?);
    let job = WritePairs {
        owners: DevicePtr::of_optional(counted.owners.as_ref()),
        tile_rows: DevicePtr::of_optional(counted.tile_rows.as_ref()),
        outcome: counted.outcome(),
        i: DevicePtr::of(&pairs.i),
        count: DevicePtr::of(&count),
        copies: plan.copies as u32,
        orients: plan.orients,
        ..WritePairs::new(space, positions, (&entries, counted.rows(found)), &pairs)
    };
    job.launch(positions)?;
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
    walk.nearest_on_gpu(Order::Distance, Report::Measure, &nearest)?;
    WritePairs::new(space, positions, (&nearest.index, DeviceRows::even(rows, k)), pairs)
        .launch(positions)?;
    Ok([nearest.counts, nearest.truncated])
}
