//! The walk on a GPU. A program is the files of a source, a space and a sink.
//!
//! A lane takes a *task*, which is usually a query. A sink that [`Sink::SPLITS`] may get smaller ones,
//! so that no lane holds up the device. If the queries are few, each takes one of several *parts* of
//! every run. If they have views, each takes a *share* of them: a query has one share, and a fixed
//! number of spare ones go to the queries in proportion to their further views.

mod driver;
mod scan;
mod sinks;
mod sort;

use anyhow::Result;
use tch::Tensor;

use self::scan::Scans;
use super::records::DeviceRecords;
use super::{Exclude, Metric, Report, Source, Space, Walk};
use crate::cuda::{CudaType, Declarations, DevicePtr, Generated, Grid, Kernel, Program, Stream};
use crate::cuda::{kernel_struct, shared_constants};
use crate::points::DeviceCloud;

pub use driver::{LIST_TILE, Outcome, TOO_LONG};
pub use scan::PROGRAM as SCAN_PROGRAM;
pub use sinks::{KeepOwn, KeptRows, QueryKeys};
pub use sort::{SortRows, sorts_row_by_row};

/// Warps for each multiprocessor. Lanes test short runs alone, which wants the warps full; work that
/// a warp does for one query at a time wants many of them.
pub const FULL_WARPS: usize = 16;
pub const MANY_WARPS: usize = 64;
const MIN_TASKS_PER_WARP: u32 = 4;
/// Runs are cut into parts for up to this many queries, among at least this many points.
const FEW_QUERIES: usize = 512;
const MANY_POINTS: usize = 1 << 15;

shared_constants! {
    const WALK_THREADS: u32 = 128;
    const METRIC_L1: u32 = Metric::L1 as u32;
    const METRIC_L2: u32 = Metric::L2 as u32;
    const METRIC_LINF: u32 = Metric::Linf as u32;
    const REPORT_ROOT: u32 = Report::Root as u32;
    const REPORT_SQUARE: u32 = Report::Square as u32;
    const EXCLUDE_COINCIDENT: u32 = Exclude::Coincident as u32;
    const EXCLUDE_SAME_INDEX: u32 = Exclude::SameIndex as u32;
    const EXCLUDE_MIRRORS: u32 = Exclude::Mirrors as u32;
    const EXCLUDE_LOWER_INDEX: u32 = Exclude::LowerIndex as u32;
}

/// `OPTION` is the sink's own. `RADII` is 1 if queries have their own, and 2 if points do.
const SETTINGS: &[&str] =
    &["REAL_BITS", "METRIC", "BATCHED", "EXCLUDE", "SPLIT", "OPTION", "RADII"];

/// A kernel's argument, with the file of `kernels/` that reads it.
pub trait Part: CudaType + Copy + 'static {
    const FILE: &str;
}

pub trait SpaceOnGpu: Part {
    const HAS_VIEWS: bool = false;
    /// Whether it adds to the test. It then takes only L2.
    const CONFIRMS: bool = true;
    /// The variants that the tests compile.
    const SAMPLES: &[&[u32]] =
        &[&[32, METRIC_L2, 0, 0, 0, 0, 0], &[64, METRIC_L1, 1, EXCLUDE_COINCIDENT, 1, 1, 2]];
}

pub trait Sink: Part {
    const KERNEL: &str;
    /// Whether several tasks may share a query.
    const SPLITS: bool;
    /// Whether its kernel suits `Kernels::launch_early`.
    const STARTS_EARLY: bool = false;
    /// The variants that the tests compile, if those of the space miss some of its options.
    const SAMPLES: Option<&[&[u32]]> = None;
}

/// Makes a struct the argument of a walk's kernel.
macro_rules! sink {
    ($sink:ty, $kernel:literal in $file:literal, splits: $splits:literal $(, starts_early: $early:literal)?
     $(, samples: $samples:expr)?) => {
        impl $crate::walk::cuda::Part for $sink {
            const FILE: &str = $file;
        }

        impl $crate::walk::cuda::Sink for $sink {
            const KERNEL: &str = $kernel;
            const SPLITS: bool = $splits;
            $(const STARTS_EARLY: bool = $early;)?
            $(const SAMPLES: Option<&[&[u32]]> = Some($samples);)?
        }
    };
}
pub(crate) use sink;

kernel_struct! {
    struct DeviceWalk: constants {
        records: DeviceRecords,
        queries: DeviceCloud,
        query_order: DevicePtr<u32>,
        /// For each position, the views beyond their first that the queries before it have.
        further_views: DevicePtr<u64>,
        query_radii: DevicePtr<u8>,
        point_radii: DevicePtr<u8>,
        radius: f64,
        limit: f64,
        certain: f64,
        query_count: u32,
        task_count: u32,
        /// Fewer than a warp's lanes where that is needed to fill the device.
        tasks_per_warp: u32,
        first_warp: u32,
        parts: u32,
        spare_shares: u32,
        queries_are_points: bool,
        excludes_own: bool,
        inclusive: bool,
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Launch<S, P, K> {
    walk: DeviceWalk,
    source: S,
    space: P,
    sink: K,
}

impl<S: Part, P: SpaceOnGpu, K: Sink> Launch<S, P, K> {
    const KERNEL: Kernel<Self> = Kernel { name: K::KERNEL, argument: std::marker::PhantomData };
    const PROGRAM: Program = Program {
        files: &[S::FILE, P::FILE, K::FILE],
        settings: SETTINGS,
        samples: if let Some(samples) = K::SAMPLES { samples } else { P::SAMPLES },
        declares: &[Self::declare, |declarations| declarations.add(Self::KERNEL.prototype())],
    };
}

impl<S: Part, P: SpaceOnGpu, K: Sink> CudaType for Launch<S, P, K> {
    fn name() -> String {
        "Launch".into()
    }

    fn declare(declarations: &mut Declarations) {
        [DeviceWalk::declare, S::declare, P::declare, K::declare]
            .iter()
            .for_each(|it| it(declarations));
        declarations.add(format!("using Source = {}; using Space = {};", S::name(), P::name()));
        declarations.add(format!("constexpr bool HAS_VIEWS = {};", P::HAS_VIEWS));
        declarations.add(format!("constexpr bool CONFIRMS = {};", P::CONFIRMS));
        let fields = format!("DeviceWalk walk; Source source; Space space; {} sink;", K::name());
        declarations.add(format!("struct Launch {{ {fields} }};"));
    }
}

/// A sink's `OPTION`, from its bits and whether each is set.
fn option_bits<const N: usize>(bits: [(bool, u32); N]) -> u32 {
    bits.iter().map(|&(is_set, bit)| u32::from(is_set) * bit).sum()
}

/// The program of one sink, for the tests to compile.
pub fn program<S: Source, P: Space, K: Sink>() -> Program {
    Launch::<S::OnGpu, P::OnGpu, K>::PROGRAM
}

/// Those of the sinks that count and list.
pub fn list_programs<S: Source, P: Space>() -> [Program; 4] {
    [
        program::<S, P, driver::Count>(),
        program::<S, P, driver::Fill>(),
        program::<S, P, sort::SortRows>(),
        program::<S, P, sort::SortList>(),
    ]
}

/// The fill's program again, with other samples.
pub fn fill_options<S: Source, P: Space>() -> Program {
    Program { samples: driver::FILL_SAMPLES, ..program::<S, P, driver::Fill>() }
}

/// Those of all this module's sinks.
pub fn programs<S: Source, P: Space>() -> Vec<Program> {
    let others =
        [program::<S, P, QueryKeys>(), program::<S, P, sinks::Keep>(), program::<S, P, SumViews>()];
    list_programs::<S, P>().into_iter().chain(others).collect()
}

kernel_struct! {
    struct SumViews {
        scan: scan::Scan,
    }
}

sink!(SumViews, "sum_further_views" in "walk/views.cu", splits: false);

/// How a sink that splits queries finds them split.
#[derive(Clone, Copy)]
struct Tasks {
    count: usize,
    parts: usize,
    spare_shares: usize,
    are_split: bool,
}

impl<S: Source, P: Space> Walk<'_, S, P> {
    fn stream(&self) -> Result<Stream> {
        Stream::current(self.points().device)
    }

    fn tasks(&self) -> Result<Tasks> {
        let (queries, points) = (self.query_count(), self.points().count);
        let has_views = P::OnGpu::HAS_VIEWS;
        // Enough for each image of small systems to have its own, and for the faces of a large one.
        let each = if self.exclude == Exclude::Mirrors { 8 } else { 16 };
        let spare_shares =
            if has_views { (each * queries).clamp(1 << 14, 1 << 18).max(queries / 4) } else { 0 };
        let wanted = self.stream()?.multiprocessors() * FULL_WARPS * MIN_TASKS_PER_WARP as usize;
        let parts = match queries {
            1..=FEW_QUERIES if points >= MANY_POINTS => (wanted / queries).clamp(1, points >> 10),
            _ => 1,
        };
        let parts = if has_views { parts.min(64) } else { parts };
        Ok(Tasks {
            count: (queries + spare_shares) * parts,
            parts,
            spare_shares,
            are_split: has_views || parts > 1,
        })
    }

    /// `scans` has room for one of the queries, or else this takes its own.
    fn further_views(&self, scans: Option<&mut Scans>) -> Result<&Tensor> {
        if let Some(sums) = self.further_views.get() {
            return Ok(sums);
        }
        let (device, count, mut own) = (self.points().device, self.query_count(), None);
        let scans = match scans {
            Some(scans) => scans,
            None => own.insert(Scans::new(device, 0, &[count])?),
        };
        let (sums, scan, grid) = scans.next(count)?;
        self.launch_in(SumViews { scan }, false, grid)?;
        Ok(self.further_views.get_or_init(|| sums))
    }

    /// Walks with a sink. `warps` is how many each multiprocessor should get before a warp takes 32
    /// tasks.
    pub fn launch<K: Sink>(&self, sink: K, option: impl Into<u32>, warps: usize) -> Result<()> {
        let (walk, is_split, threads) = self.with_tasks::<K>(warps)?;
        self.run(
            walk,
            (sink, None),
            [is_split.into(), option.into()],
            Grid::covering(threads, WALK_THREADS),
        )
    }

    /// For a sink whose kernel is partly written at run time. `most_threads` are whole blocks, and
    /// more tasks than those take further launches.
    pub fn launch_with<K: Sink>(
        &self,
        generated: &Generated,
        sink: K,
        most_threads: Option<usize>,
    ) -> Result<()> {
        let (mut walk, is_split, threads) = self.with_tasks::<K>(FULL_WARPS)?;
        let step = most_threads.unwrap_or(threads).max(1);
        for first in (0..threads).step_by(step) {
            walk.first_warp = (first / 32) as u32;
            let grid = Grid::covering(step.min(threads - first), WALK_THREADS);
            self.run(walk, (sink, Some(generated)), [is_split.into(), 0], grid)?;
        }
        Ok(())
    }

    /// The kernel's argument, whether queries are split, and the threads.
    fn with_tasks<K: Sink>(&self, warps: usize) -> Result<(DeviceWalk, bool, usize)> {
        let tasks = Some(self.tasks()?).filter(|tasks| K::SPLITS && tasks.are_split);
        let mut walk = self.on_gpu();
        if let Some(Tasks { count, parts, spare_shares, .. }) = tasks {
            (walk.task_count, walk.parts, walk.spare_shares) =
                (count as u32, parts as u32, spare_shares as u32);
            if P::OnGpu::HAS_VIEWS {
                walk.further_views = DevicePtr::of(self.further_views(None)?);
            }
        }
        let wanted_warps = (self.stream()?.multiprocessors() * warps) as u32;
        walk.tasks_per_warp =
            (1 << (walk.task_count / wanted_warps).max(1).ilog2()).clamp(MIN_TASKS_PER_WARP, 32);
        let threads = 32 * walk.task_count.div_ceil(walk.tasks_per_warp) as usize;
        Ok((walk, tasks.is_some(), threads))
    }

    /// For a kernel that reads the queries or the space, but takes no tasks.
    fn launch_in<K: Sink>(&self, sink: K, option: impl Into<u32>, grid: Grid) -> Result<()> {
        self.run(self.on_gpu(), (sink, None), [0, option.into()], grid)
    }

    fn run<K: Sink>(
        &self,
        walk: DeviceWalk,
        (sink, generated): (K, Option<&Generated>),
        [split, option]: [u32; 2],
        grid: Grid,
    ) -> Result<()> {
        let points = self.points();
        // One variant serves with and without `Own`.
        let exclude = if walk.excludes_own { Exclude::Nothing } else { self.exclude };
        let variant = [
            points.real_bits(),
            self.ball.metric as u32,
            points.is_batched().into(),
            exclude as u32,
            split,
            option,
            if self.radii.of_points.is_some() { 2 } else { self.radii.vary().into() },
        ];
        let launch = Launch {
            walk,
            source: self.source.on_gpu(self.ball),
            space: self.space.on_gpu(),
            sink,
        };
        let kernels = self.stream()?.load_with(&program::<S, P, K>(), &variant, generated)?;
        if K::STARTS_EARLY {
            kernels.launch_early(Launch::KERNEL, grid, launch)
        } else {
            kernels.launch(Launch::KERNEL, grid, launch)
        }
    }

    fn on_gpu(&self) -> DeviceWalk {
        DeviceWalk {
            records: self.records().on_gpu(),
            queries: self.queries.unwrap_or(self.points()).on_gpu(),
            query_order: DevicePtr::of_optional(self.query_order.as_ref()),
            further_views: DevicePtr::NULL,
            query_radii: DevicePtr::of_optional(self.radii.of_queries),
            point_radii: DevicePtr::of_optional(self.radii.of_points),
            radius: self.ball.radius,
            limit: self.ball.limit,
            certain: self.space.certain(),
            query_count: self.query_count() as u32,
            task_count: self.query_count() as u32,
            tasks_per_warp: 32,
            first_warp: 0,
            parts: 1,
            spare_shares: 0,
            queries_are_points: self.queries.is_none(),
            excludes_own: self.exclude == Exclude::Own,
            inclusive: self.ball.inclusive,
        }
    }
}
