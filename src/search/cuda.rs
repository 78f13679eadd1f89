//! The launches of a search.

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use super::cells::{self, Cells};
use super::records::DeviceRecords;
use super::{Counted, Exclude, Listing, Lists, Metric, Nearest, Order, Report, Search, Source};
use crate::bucket_sort::cuda::{Sort, SortKeys};
use crate::cuda::{CudaType, Declarations, DevicePtr, Grid, Kernel, Kernels, Program, Stream};
use crate::cuda::{kernel_struct, kernels, shared_constants};
use crate::points::DeviceCloud;
use crate::torch::{TensorExt, empty};

/// Warps for each multiprocessor. Lanes test short runs alone, which wants the warps full; work that
/// a warp does for one query at a time wants many of them.
const FULL_WARPS: usize = 16;
const MANY_WARPS: usize = 64;
const LONG_ROW: u64 = 256;

shared_constants! {
    const SEARCH_THREADS: u32 = 128;
    const MIN_QUERIES_PER_WARP: u32 = 4;
    const SPLITS_THREADS: u32 = 512;
    const SPLITS_TILE: u32 = 8 * SPLITS_THREADS;
    const ROW_SORT_THREADS: u32 = 256;
    const METRIC_L1: u32 = Metric::L1 as u32;
    const METRIC_L2: u32 = Metric::L2 as u32;
    const METRIC_LINF: u32 = Metric::Linf as u32;
    const REPORT_ROOT: u32 = Report::Root as u32;
    const REPORT_SQUARE: u32 = Report::Square as u32;
}

kernel_struct! {
    struct DeviceSearch {
        records: DeviceRecords,
        queries: DeviceCloud,
        query_order: DevicePtr<u32>,
        limit: f64,
        query_count: u32,
        /// Fewer than a warp's lanes where that is needed to fill the device.
        queries_per_warp: u32,
        queries_are_points: bool,
        exclude_self: bool,
    }
}

kernel_struct! {
    /// What a count leaves for the host. The words of `row_splits.cu`'s `progress` follow it.
    pub struct Status {
        pub pairs: u64,
        /// A lower bound, which is all there is if the count gave up.
        pub pairs_so_far: u64,
        pub fault: u64,
        next_tile: u64,
    }
}

impl Status {
    const WORDS: usize = size_of::<Self>() / 8;

    /// Waits for the device. Words that the tensor lacks are zero.
    pub fn read(status: &Tensor) -> Result<Self> {
        let length = status.numel().min(Self::WORDS);
        let status = status.f_narrow(0, 0, length as i64)?.f_to_device(Device::Cpu)?;
        let mut words = [0; Self::WORDS];
        words[..length].copy_from_slice(status.as_slice()?);
        let [pairs, pairs_so_far, fault, next_tile] = words;
        Ok(Self { pairs, pairs_so_far, fault, next_tile })
    }
}

kernel_struct! {
    struct Masks {
        /// Every query's first mask, then every query's second, and so on.
        words: DevicePtr<u32>,
        per_query: u32,
    }
}

kernel_struct! {
    struct DeviceLists {
        row_splits: DevicePtr<u64>,
        index: DevicePtr<u32>,
        /// Null unless asked for.
        distances: DevicePtr<u8>,
        length: u64,
        report: u32,
        is_int64: bool,
    }
}

kernel_struct! {
    struct QueryKeys {
        sort: SortKeys,
        shift: u32,
    }
}

kernel_struct! {
    struct CountPass {
        counts: DevicePtr<u32>,
        status: DevicePtr<Status>,
        masks: Masks,
        most_pairs: u64,
    }
}

kernel_struct! {
    struct SumRows {
        counts: DevicePtr<u32>,
        row_splits: DevicePtr<u64>,
        status: DevicePtr<Status>,
        count: u32,
    }
}

kernel_struct! {
    struct FillPass {
        lists: DeviceLists,
        masks: Masks,
        /// For `sort_rows`, which finds a neighbour's point and index through its slot.
        writes_slots: bool,
    }
}

kernel_struct! {
    struct SortRows {
        search: DeviceSearch,
        lists: DeviceLists,
    }
}

kernel_struct! {
    struct NearestPass {
        index: DevicePtr<u32>,
        counts: DevicePtr<u32>,
        distances: DevicePtr<u8>,
        truncated: DevicePtr<bool>,
        k: u32,
        report: u32,
    }
}

/// The argument of a kernel that walks a source.
#[repr(C)]
#[derive(Clone, Copy)]
struct Launch<S, P> {
    search: DeviceSearch,
    source: S,
    pass: P,
}

impl<S: CudaType, P: CudaType> CudaType for Launch<S, P> {
    fn name() -> String {
        format!("Launch<{}>", P::name())
    }

    fn declare(declarations: &mut Declarations) {
        DeviceSearch::declare(declarations);
        S::declare(declarations);
        P::declare(declarations);
        let fields = format!("DeviceSearch search; {} source; Pass pass;", S::name());
        declarations.add(format!("template <class Pass> struct Launch {{ {fields} }};"));
    }
}

const fn walk<S, P>(name: &'static str) -> Kernel<Launch<S, P>> {
    Kernel { name, argument: std::marker::PhantomData }
}

pub fn kernels_of_rows(declarations: &mut Declarations) {
    constants(declarations);
    kernels(declarations);
}

pub fn walks<S: CudaType>(declarations: &mut Declarations) {
    fn add<S: CudaType, P: CudaType>(name: &'static str, declarations: &mut Declarations) {
        Launch::<S, P>::declare(declarations);
        declarations.add(walk::<S, P>(name).prototype());
    }
    kernels_of_rows(declarations);
    add::<S, QueryKeys>("query_keys", declarations);
    add::<S, CountPass>("count_neighbors", declarations);
    add::<S, FillPass>("fill_rows", declarations);
    add::<S, NearestPass>("keep_nearest", declarations);
}

/// The settings of a program that includes `search/query.cuh`.
pub const SETTINGS: &[&str] =
    &["REAL_BITS", "METRIC", "BATCHED", "EXCLUDE_COINCIDENT", "FILL", "WITH_DISTANCES", "BY_INDEX"];
pub const SAMPLES: &[&[u32]] = &[&[32, METRIC_L2, 0, 0, 0, 0, 0], &[64, METRIC_L1, 1, 1, 1, 1, 1]];

/// The settings for another structure's kernels, which find L2 neighbours in runs of cells.
pub const fn l2_variant(real_bits: u32, is_batched: bool) -> [u32; SETTINGS.len()] {
    [real_bits, METRIC_L2, is_batched as u32, 0, 0, 0, 0]
}

/// The settings that choose among a program's kernels, so that a call compiles only what it runs.
#[derive(Clone, Copy, Default)]
struct Variant {
    fill: bool,
    with_distances: bool,
    by_index: bool,
}

impl Variant {
    fn sorting(order: Order) -> Self {
        Self { fill: true, with_distances: true, by_index: order == Order::Index }
    }
}

kernels! {
    sum_row_lengths(SumRows);
    sort_rows(SortRows);
}

pub static ROW_SPLITS_PROGRAM: Program = Program {
    file: "search/row_splits.cu",
    settings: &[],
    samples: &[&[]],
    declares: &[constants, kernels],
};

pub static SORT_ROWS_PROGRAM: Program = Program {
    file: "search/sort_rows.cu",
    settings: SETTINGS,
    samples: SAMPLES,
    declares: &[constants, kernels],
};

impl<S: Source> Search<'_, S> {
    fn load(&self, program: &Program, variant: Variant) -> Result<Kernels> {
        let points = self.points();
        let variant = [
            points.real_bits(),
            self.ball.metric as u32,
            points.is_batched().into(),
            (self.exclude == Exclude::Coincident).into(),
            variant.fill.into(),
            variant.with_distances.into(),
            variant.by_index.into(),
        ];
        Stream::current(points.device)?.load(program, &variant)
    }

    /// `warps` is how many each multiprocessor should get before a warp takes 32 queries.
    fn on_gpu(&self, stream: Stream, warps: usize) -> DeviceSearch {
        let wanted_warps = stream.multiprocessors() * warps;
        let queries_per_warp = 1 << (self.query_count() / wanted_warps).max(1).ilog2();
        DeviceSearch {
            records: self.source.records().on_gpu(),
            queries: self.queries.unwrap_or(self.points()).on_gpu(),
            query_order: DevicePtr::of_optional(self.query_order.as_ref()),
            limit: self.ball.limit,
            query_count: self.query_count() as u32,
            queries_per_warp: queries_per_warp.clamp(MIN_QUERIES_PER_WARP, 32),
            queries_are_points: self.queries.is_none(),
            exclude_self: self.exclude == Exclude::Own,
        }
    }

    fn walk<P: CudaType + Copy + 'static>(
        &self,
        kernels: Kernels,
        name: &'static str,
        warps: usize,
        pass: P,
    ) -> Result<()> {
        let search = self.on_gpu(kernels.stream, warps);
        let threads = 32 * search.query_count.div_ceil(search.queries_per_warp) as usize;
        let launch = Launch { search, source: self.source.on_gpu(self.ball), pass };
        kernels.launch(walk(name), Grid::covering(threads, SEARCH_THREADS), launch)
    }
}

fn masks_of(masks: &Tensor) -> Masks {
    Masks { words: DevicePtr::of(masks), per_query: masks.size()[0] as u32 }
}

pub(super) fn order_queries<S: Source>(
    search: &Search<S>,
    groups: usize,
    shift: u32,
    order: &Tensor,
) -> Result<()> {
    let sort = Sort::new(search.points().device, search.query_count(), groups)?;
    sort.clear()?;
    let pass = QueryKeys { sort: sort.keys(), shift };
    let kernels = search.load(S::lists_program(), Variant::default())?;
    let launch = Launch {
        search: search.on_gpu(kernels.stream, FULL_WARPS),
        source: search.source.on_gpu(search.ball),
        pass,
    };
    kernels.launch(walk("query_keys"), sort.keys_grid(), launch)?;
    sort.run(DevicePtr::of(order))
}

pub(super) fn count<S: Source>(
    search: &Search<S>,
    row_splits: Tensor,
    most_pairs: u64,
) -> Result<Counted> {
    let (device, count) = (search.points().device, search.query_count());
    let kernels = search.load(S::lists_program(), Variant::default())?;
    let stream = kernels.stream;
    let tiles = count.div_ceil(SPLITS_TILE as usize).max(1);
    let status_words = empty(&[Status::WORDS + tiles], Kind::Int64, device)?;
    let masks = empty(&[search.spare_words_per_query(), count], Kind::Int, device)?;
    let status = DevicePtr::of(&status_words);
    stream.zero(DevicePtr::<u64>::of(&status_words), Status::WORDS + tiles)?;
    // The upper half of the splits' memory.
    let counts = DevicePtr::<u32>::of(&row_splits).offset(count + 2);
    if search.source.is_untrusted() && search.queries.is_none() {
        stream.zero(counts, count)?;
    }
    let pass = CountPass { counts, status, masks: masks_of(&masks), most_pairs };
    search.walk(kernels, "count_neighbors", FULL_WARPS, pass)?;

    let rows =
        SumRows { counts, row_splits: DevicePtr::of(&row_splits), status, count: count as u32 };
    let grid = Grid { blocks: tiles, threads: SPLITS_THREADS };
    stream.load(&ROW_SPLITS_PROGRAM, &[])?.launch_early(sum_row_lengths, grid, rows)?;
    Ok(Counted { row_splits, status: status_words, masks })
}

pub(super) fn fill<S: Source>(
    search: &Search<S>,
    counted: &Counted,
    listing: Listing,
    lists: &Lists,
) -> Result<()> {
    let lists = DeviceLists {
        row_splits: DevicePtr::of(&counted.row_splits),
        index: DevicePtr::of(&lists.index),
        distances: DevicePtr::of_optional(listing.distances.map(|_| &lists.distances)),
        length: lists.index.numel() as u64,
        report: listing.distances.unwrap_or(Report::Measure) as u32,
        is_int64: listing.index_kind == Kind::Int64,
    };
    let writes_slots = listing.order.is_some();
    let with_distances = listing.distances.is_some() && !writes_slots;
    let variant = Variant { fill: true, with_distances, by_index: false };
    // The masks serve only a walk with the count's own warps, and long rows make little use of them.
    let has_long_rows = lists.length > LONG_ROW * search.query_count() as u64;
    let (warps, masks) = if has_long_rows {
        (MANY_WARPS, Masks { words: DevicePtr::NULL, per_query: 0 })
    } else {
        (FULL_WARPS, masks_of(&counted.masks))
    };
    let pass = FillPass { lists, masks, writes_slots };
    search.walk(search.load(S::lists_program(), variant)?, "fill_rows", warps, pass)?;

    let Some(order) = listing.order else {
        return Ok(());
    };
    let kernels = search.load(&SORT_ROWS_PROGRAM, Variant::sorting(order))?;
    let sort = SortRows { search: search.on_gpu(kernels.stream, warps), lists };
    kernels.launch(sort_rows, Grid::covering(32 * search.query_count(), ROW_SORT_THREADS), sort)
}

pub(super) fn nearest(
    search: &Search<Cells>,
    k: usize,
    order: Order,
    report: Report,
    nearest: &Nearest,
) -> Result<()> {
    let pass = NearestPass {
        index: DevicePtr::of(&nearest.index),
        counts: DevicePtr::of(&nearest.counts),
        distances: DevicePtr::of(&nearest.distances),
        truncated: DevicePtr::of(&nearest.truncated),
        k: k as u32,
        report: report as u32,
    };
    search.walk(
        search.load(&cells::NEAREST_PROGRAM, Variant::sorting(order))?,
        "keep_nearest",
        MANY_WARPS,
        pass,
    )
}
