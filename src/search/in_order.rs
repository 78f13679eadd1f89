//! The plain scan: the points in their own order, until a query has its first few.
//!
//! No table can beat it where a ball holds a good part of the cloud, or where clouds are small.

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use crate::cpu::make_room;
use crate::cuda::{Gate, Program, kernel_struct, shared_constants};
use crate::points::{Cloud, Real, is_finite, with_real};
use crate::torch::empty;
use crate::walk::cpu::{Coordinate, HostWalk, Query, Run, Runs};
use crate::walk::cuda::{KeptRows, MANY_WARPS, Part, program, sink};
use crate::walk::records::{self, Records};
use crate::walk::{Ball, Keeping, Source, Space, Walk};

shared_constants! {
    /// A query is left open once it has found fewer neighbours than it has scanned such pieces.
    const SCAN_PIECE: u32 = 64;
}

/// A cloud of up to this many points is scanned to its end.
const SMALL_CLOUD: u32 = 2048;

kernel_struct! {
    /// Points and queries that are each several clouds of one size, one after the other.
    pub struct Clouds {
        points_per_cloud: u32,
        queries_per_cloud: u32,
    }
}

impl Part for Clouds {
    const FILE: &str = "search/in_order.cuh";
}

impl Clouds {
    fn run_of(self, query: usize) -> Run {
        let first = query as u32 / self.queries_per_cloud * self.points_per_cloud;
        [first, first + self.points_per_cloud]
    }
}

impl<T> Runs<T> for Clouds {
    fn bucket(&self, _: &Query<T>) -> u32 {
        0
    }

    fn list(&self, query: &Query<T>, runs: &mut Vec<Run>) {
        runs.push(self.run_of(query.index));
    }
}

pub struct InOrder<'a> {
    points: &'a Cloud,
    words: Tensor,
    clouds: Clouds,
}

impl<'a> InOrder<'a> {
    /// `clouds` divides the number of points, and of `queries`.
    pub fn new(points: &'a Cloud, queries: usize, clouds: usize) -> Result<Self> {
        let mut words = empty(&[records::words(points)], Kind::Int, points.device)?;
        records::gather_behind(Gate::OPEN, points, None, &mut words)?;
        let clouds = Clouds {
            points_per_cloud: (points.count / clouds) as u32,
            queries_per_cloud: (queries / clouds).max(1) as u32,
        };
        Ok(Self { points, words, clouds })
    }
}

impl Source for InOrder<'_> {
    type OnGpu = Clouds;

    fn records(&self) -> Records<'_> {
        Records { points: self.points, words: &self.words }
    }

    fn bucket_count(&self) -> usize {
        1
    }

    fn on_cpu<T: Real>(&self, _: Ball) -> Result<Box<dyn Runs<T> + '_>> {
        Ok(Box::new(self.clouds))
    }

    fn on_gpu(&self, _: Ball) -> Clouds {
        self.clouds
    }

    fn is_untrusted(&self) -> bool {
        false
    }
}

kernel_struct! {
    struct ScanInOrder: constants {
        rows: KeptRows,
    }
}

sink!(ScanInOrder, "scan_in_order" in "search/scan.cu", splits: false, samples: &[
    &[32, 2, 0, 2, 0, 3, 0],
    &[64, 1, 0, 0, 0, 1, 1],
]);

pub fn scan_program<P: Space>() -> Program {
    program::<InOrder, P, ScanInOrder>()
}

/// The first turn at rows that are ordered by index.
pub fn scan(walk: &Walk<InOrder, impl Space>, keeping: &mut Keeping) -> Result<()> {
    let is_last = walk.source().clouds.points_per_cloud <= SMALL_CLOUD;
    match walk.points().device {
        Device::Cpu => with_real!(walk.points(), scan_on_cpu(walk, keeping, is_last)),
        _ => walk.take_turn(keeping, is_last, |rows| ScanInOrder { rows }, (0, MANY_WARPS)),
    }
}

fn scan_on_cpu<T: Coordinate>(
    walk: &Walk<InOrder, impl Space>,
    keeping: &mut Keeping,
    is_last: bool,
) -> Result<()> {
    let (host, clouds) = (HostWalk::<T>::new(walk)?, walk.source().clouds);
    host.take_turn(keeping, |rows, finder| {
        let mut keys = vec![];
        'rows: for (query, row) in rows {
            let [begin, end] =
                if is_finite(query.point) { clouds.run_of(query.index) } else { [0; 2] };
            keys.clear();
            for (piece, first) in (begin..end).step_by(SCAN_PIECE as usize).enumerate() {
                if keys.len() >= row.needed() {
                    break;
                } else if !is_last && piece > keys.len() {
                    row.leave_open();
                    continue 'rows;
                }
                let slots = finder.collect_in(&query, [first, end.min(first + SCAN_PIECE)]);
                make_room(&mut keys, slots.len());
                let neighbors = slots.iter().map(|&slot| host.neighbor(slot, &query));
                keys.extend(neighbors.map(|(measure, index)| T::key(measure, index)));
            }
            row.write(&keys, keys.len());
        }
    })
}
