//! A block samples each small item, one point at a time. Large items are sorted along a curve, and
//! teams of blocks pick their samples in rounds of many; a last sort puts those in order.
//!
//! The host does not know the items' sizes. It queues both ways, and the second does nothing unless
//! the first has left it an item.

use anyhow::Result;
use tch::{Kind, Tensor};

use super::Job;
use crate::bucket_sort::cuda::{Sort, SortKeys};
use crate::cuda::{DevicePtr, Gate, Grid, Kernels, Program, Stream};
use crate::cuda::{kernel_struct, kernels, shared_constants};
use crate::points::DeviceMatrix;
use crate::segments::groups::{DeviceGroups, Groups};
use crate::torch::{TensorExt, empty};
use crate::tree::curve_order;

shared_constants! {
    /// The threads of a block that has an item to itself. More made its steps slower.
    const BLOCK_THREADS: usize = 128;
    /// The bytes of each coordinate that such a thread holds in registers.
    const HELD_BYTES: usize = 64;
    const TEAM_THREADS: u32 = 512;
    const TEAM_BLOCKS_PER_MULTIPROCESSOR: usize = 2;
    /// The points of a leaf, the leaves of a group, and the groups of a region.
    const FAN: usize = 32;
    const GROUP: usize = FAN * FAN;
    /// The words of the sorts' keys.
    const RANK_LOW: u32 = 0;
    const RANK_HIGH: u32 = 1;
    const ITEM: u32 = 2;
}

kernel_struct! {
    struct Points: constants {
        matrix: DeviceMatrix,
        is_reversed: bool,
    }
}

kernel_struct! {
    /// A large item, and the state of its rounds. A pair of values serves even and odd rounds.
    struct Team {
        /// The parts of phases that blocks have taken, and finished. Each has a cache line.
        taken: [u64; 16],
        finished: [u64; 16],
        /// The bits of the greatest distance that is left.
        farthest: [u64; 2],
        /// Where its samples go in the result.
        output: u64,
        /// The picks so far; those that lowered the distances; those beyond `farthest`.
        picked: u32,
        applied: [u32; 2],
        settled: [u32; 2],
        /// Its places among the sorted points.
        first: u32,
        count: u32,
        wanted: u32,
        start: u32,
        first_block: u32,
        blocks: u32,
        /// To a whole cache line.
        padding: [u32; 15],
    }
}

kernel_struct! {
    /// How large items get their blocks.
    struct Roster {
        /// The item that begins at `first` has the team `first / small`.
        teams: DevicePtr<Team>,
        /// Whether there is a team, and then for each block its team's number plus one, or 0.
        members: DevicePtr<u32>,
        /// The most points of a small item.
        small: u32,
        /// Block `b` joins the item that has the place `b * stride`.
        stride: u32,
        most_blocks: u32,
    }
}

kernel_struct! {
    struct Items {
        points: Points,
        groups: DeviceGroups,
        batch: DevicePtr<i64>,
        start: DevicePtr<i64>,
        seed: DevicePtr<u64>,
        splits: DevicePtr<i64>,
        /// For wide points only.
        distances: DevicePtr<u8>,
        result: DevicePtr<u32>,
        roster: Roster,
        total: u64,
        share: u64,
        items: u32,
        has_one_start: bool,
    }
}

kernel_struct! {
    struct Keys {
        sort: SortKeys,
        batch: DevicePtr<i64>,
        ranks: DevicePtr<u8>,
        /// The order by the earlier words, or null.
        earlier: DevicePtr<u32>,
        items: u32,
        word: u32,
    }
}

kernel_struct! {
    struct Rounds {
        points: Points,
        roster: Roster,
        ids: DevicePtr<u32>,
        /// For each point, a `Rank`.
        ranks: DevicePtr<u8>,
        /// For each place, a `Record` and the index of a pick.
        records: DevicePtr<u8>,
        picks: DevicePtr<u32>,
        /// `Node`s. There are as many regions as groups, most of them unused.
        leaves: DevicePtr<u8>,
        groups: DevicePtr<u8>,
        regions: DevicePtr<u8>,
        /// A `Record` for each leaf: a ring of the last round's picks.
        fresh: DevicePtr<u8>,
    }
}

kernel_struct! {
    struct Samples {
        roster: Roster,
        ids: DevicePtr<u32>,
        ranks: DevicePtr<u8>,
        result: DevicePtr<u32>,
    }
}

kernels! {
    sample_in_registers(Items);
    sample_wide(Items);
    write_sampling_keys(Keys);
    sample_in_rounds(Rounds);
    write_samples(Samples);
}

pub static BLOCKS_PROGRAM: Program = Program {
    files: &["sampling/blocks.cu"],
    settings: &["REAL_BITS"],
    samples: &[&[32], &[64]],
    declares: &[kernels],
};

pub static ROUNDS_PROGRAM: Program = Program {
    files: &["sampling/rounds.cu"],
    settings: &["REAL_BITS"],
    samples: &[&[32], &[64]],
    declares: &[kernels],
};

pub(super) fn sample(job: &Job, result: &Tensor) -> Result<()> {
    let (count, device) = (job.points.count, job.points.device);
    let (stream, real_bytes) = (Stream::current(device)?, job.points.kind.elt_size_in_bytes());
    let is_wide = job.points.width > 3;
    let small = if is_wide { count.max(1) } else { BLOCK_THREADS * HELD_BYTES / real_bytes };
    let most_blocks = stream.multiprocessors() * TEAM_BLOCKS_PER_MULTIPROCESSOR;
    let stride = count.div_ceil(most_blocks).max(GROUP).min(small);
    let blocks = if count > small { count.div_ceil(stride) } else { 0 };

    let team_words = if blocks > 0 { count / small * size_of::<Team>() / 4 } else { 0 };
    let state = empty(&[team_words + 1 + blocks], Kind::Int, device)?;
    let roster = Roster {
        teams: DevicePtr::of(&state),
        members: DevicePtr::<u32>::of(&state).offset(team_words),
        small: small as u32,
        stride: stride as u32,
        most_blocks: most_blocks as u32,
    };
    if blocks > 0 {
        stream.zero(DevicePtr::<u32>::of(&state), team_words + 1 + blocks)?;
    }
    let points = Points { matrix: job.points.on_gpu(), is_reversed: job.is_reversed };
    let groups = job.groups()?;
    let distances = is_wide.then(|| empty(&[count], job.points.kind, device)).transpose()?;
    let items = Items {
        points,
        groups: groups.as_ref().map_or(DeviceGroups::NONE, Groups::on_gpu),
        batch: DevicePtr::of_optional(job.batch.as_ref()),
        start: DevicePtr::of_optional(job.start.as_ref()),
        seed: DevicePtr::of_optional(job.seed.as_ref()),
        splits: DevicePtr::of_optional(job.splits.as_ref()),
        distances: DevicePtr::of_optional(distances.as_ref()),
        result: DevicePtr::of(result),
        roster,
        total: job.total as u64,
        share: job.share() as u64,
        items: job.items as u32,
        has_one_start: job.start.as_ref().is_some_and(|start| start.shape() == [1]),
    };
    let (kernel, threads) =
        if is_wide { (sample_wide, 1024) } else { (sample_in_registers, BLOCK_THREADS as u32) };
    // Without items, one block still looks for points of none.
    let grid = Grid { blocks: job.items.max(1), threads };
    stream.load(&BLOCKS_PROGRAM, &[job.points.real_bits()])?.launch(kernel, grid, items)?;
    drop(groups);
    if blocks == 0 || job.total == 0 {
        return Ok(());
    }
    let kernels = stream.load(&ROUNDS_PROGRAM, &[job.points.real_bits()])?;
    let grid = Grid { blocks, threads: TEAM_THREADS };
    let gate = Gate::of(&state.f_narrow(0, team_words as i64, 1)?);
    Large { job, kernels, points, roster, grid, gate }.sample(result)
}

/// The launches for large items.
struct Large<'a> {
    job: &'a Job,
    kernels: Kernels,
    points: Points,
    roster: Roster,
    grid: Grid,
    gate: Gate,
}

impl Large<'_> {
    fn sample(&self, result: &Tensor) -> Result<()> {
        let (points, roster) = (&self.job.points, self.roster);
        let cloud = points.as_cloud()?.with_batch("batch", self.job.batch.as_ref())?;
        let along_curve = self.by_item(curve_order(&cloud, self.gate)?)?;
        let stored_ranks = empty(&[points.count], points.kind, points.device)?;
        let ranks = DevicePtr::of(&stored_ranks);
        self.kernels.stream.zero(ranks, stored_ranks.addresses().len())?;
        self.pick(&along_curve, ranks)?;

        let by_low = points.is_double().then(|| self.sorted(None, RANK_LOW, ranks)).transpose()?;
        let sorted = self.by_item(self.sorted(by_low.as_ref(), RANK_HIGH, ranks)?)?;
        let (ids, result) = (DevicePtr::of(&sorted), DevicePtr::of(result));
        self.kernels.launch(write_samples, self.grid, Samples { roster, ids, ranks, result })
    }

    fn by_item(&self, order: Tensor) -> Result<Tensor> {
        if self.job.items == 1 {
            Ok(order)
        } else {
            self.sorted(Some(&order), ITEM, DevicePtr::NULL)
        }
    }

    /// The points' indices by one word, and then in their `earlier` order.
    fn sorted(&self, earlier: Option<&Tensor>, word: u32, ranks: DevicePtr<u8>) -> Result<Tensor> {
        let Job { points, batch, items, .. } = self.job;
        let buckets = if word == ITEM { *items } else { 1 << 32 };
        let sort = Sort::new(points.device, points.count, buckets)?.behind(self.gate);
        let ids = empty(&[points.count], Kind::Int, points.device)?;
        let (batch, earlier) =
            (DevicePtr::of_optional(batch.as_ref()), DevicePtr::of_optional(earlier));
        let keys = Keys { sort: sort.keys(), batch, ranks, earlier, items: *items as u32, word };
        sort.clear()?;
        self.kernels.launch(write_sampling_keys, sort.keys_grid(), keys)?;
        sort.refine(earlier, DevicePtr::of(&ids))?;
        Ok(ids)
    }

    /// Writes the ranks of the large items' finite points.
    fn pick(&self, ids: &Tensor, ranks: DevicePtr<u8>) -> Result<()> {
        let points = &self.job.points;
        // Each team may end in a group that is not full.
        let groups = points.count / GROUP + (points.count / self.roster.small as usize);
        let record = 4 * points.kind.elt_size_in_bytes();
        let (node, leaves) = (3 * record, groups * FAN);
        let parts = [points.count * record, leaves * node, groups * node, groups * node];
        let parts = [&parts[..], &[leaves * record, 4 * points.count]].concat();
        let scratch = empty(&[parts.iter().sum()], Kind::Uint8, points.device)?;
        let part = |number: usize| {
            DevicePtr::<u8>::of(&scratch).offset::<u8>(parts[..number].iter().sum())
        };
        let rounds = Rounds {
            points: self.points,
            roster: self.roster,
            ids: DevicePtr::of(ids),
            ranks,
            records: part(0),
            leaves: part(1),
            groups: part(2),
            regions: part(3),
            fresh: part(4),
            picks: part(5).offset(0),
        };
        self.kernels.launch(sample_in_rounds, self.grid, rounds)
    }
}
