//! The structure behind `radius_search`, `radius_knn` and `HashGrid`: points sorted into cells.
//!
//! It is one int32 tensor, alike on both devices: the [`records`], the [`Layout`], and where each
//! bucket starts. Its size follows the number of points alone, and building it never waits. No file
//! holds it, so it may change between releases.

mod layout;
mod runs;

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use self::layout::{Layout, MAX_REACH, Scale, bucket_count};
use self::runs::HostCells;
use crate::bucket_sort::{self, cuda::FindStarts, cuda::Sort, cuda::SortKeys};
use crate::cuda::{DevicePtr, Gate, Grid, Program, Stream};
use crate::cuda::{kernel_struct, kernels, shared_constants};
use crate::points::{Cloud, DeviceCloud, Real, with_real};
use crate::torch::{TensorExt, empty};
use crate::walk::records::{self, GROUP, Gather, Records};
use crate::walk::{Ball, Source, cpu, cuda};

const LAYOUT_WORDS: usize = size_of::<Layout>() / 4;

/// Cells that are this many times wider than a search's reach cost more than sorting again.
const MAX_EXCESS_WIDTH: f64 = 2.5;

shared_constants! {
    /// A block that writes the starts of some buckets, and enough others for their mean records.
    const MINGLED_BLOCKS: usize = 4;
}

pub struct Cells<'a> {
    points: &'a Cloud,
    scale: Scale,
    words: Tensor,
    is_untrusted: bool,
}

impl<'a> Cells<'a> {
    /// For searches whose reach is about `cell_width`: see [`Self::suits`].
    pub fn build(points: &'a Cloud, cell_width: f64) -> Result<Self> {
        Self::build_at(points, points, cell_width)
    }

    /// Stores each point in the cell of its place, which is a cloud like the points. A lumped query
    /// finds those whose place is the origin.
    pub fn build_at(points: &'a Cloud, places: &Cloud, cell_width: f64) -> Result<Self> {
        let scale = with_real!(points, Scale::new(cell_width));
        let words = empty(&[word_count(points)], Kind::Int, points.device)?;
        let mut cells = Self { points, scale, words, is_untrusted: false };
        let mut ids = empty(&[points.count], Kind::Int, points.device)?;
        if points.device == Device::Cpu {
            with_real!(points, sort_on_cpu(&mut cells, places, &mut ids))?;
            records::gather(points, &ids, &mut cells.words)?;
        } else {
            cells.build_on_gpu(places, &ids, None)?;
        }
        Ok(cells)
    }

    /// Takes back what [`Self::into_tensor`] gave for the same arguments. Whatever bytes it holds,
    /// a search ends, and stays within its tensors.
    pub fn from_tensor(points: &'a Cloud, cell_width: f64, words: &Tensor) -> Result<Self> {
        let words = records::stored_table("cells", words, points, word_count(points))?;
        Ok(Self {
            points,
            scale: with_real!(points, Scale::new(cell_width)),
            words,
            is_untrusted: true,
        })
    }

    /// Sorts the points into the tensor that these cells were taken from, and copies them, as they
    /// were `given`, to one that is like them. If it fails, it has changed neither.
    pub fn rebuild(&self, cell_width: f64, given: &Tensor, copy: &Tensor) -> Result<()> {
        let points = self.points;
        if points.device != Device::Cpu && copy.f_kind()? == points.kind && !copy.overlaps(given) {
            let ids = empty(&[points.count], Kind::Int, points.device)?;
            return self.build_on_gpu(points, &ids, Some(copy));
        }
        let built = Self::build(points, cell_width)?;
        copy.shallow_clone().f_copy_(given)?;
        Ok(self.words.shallow_clone().f_copy_(&built.words)?)
    }

    pub fn into_tensor(self) -> Tensor {
        self.words
    }

    /// Whether a search of this ball may use these cells.
    pub fn suits(&self, ball: Ball) -> bool {
        let ideal = with_real!(self.points, Scale::new(ball.reach)).cells_per_unit;
        (ideal / MAX_EXCESS_WIDTH..=ideal * MAX_REACH).contains(&self.scale.cells_per_unit)
    }

    /// A little more than a ball's reach, in cells.
    fn cells_in(&self, reach: f64) -> f32 {
        // `max` turns the NaN of an infinite reach in an infinite cell into zero.
        ((reach * self.scale.cells_per_unit).max(0.0) * 1.00001) as f32
    }

    /// `copy` gets the places.
    fn build_on_gpu(&self, points: &Cloud, ids: &Tensor, copy: Option<&Tensor>) -> Result<()> {
        let kernels =
            Stream::current(points.device)?.load(&BUILD_PROGRAM, &[points.real_bits()])?;
        let sort = Sort::new(points.device, points.count, bucket_count(points.count) + 1)?;
        let cells = self.device_cells(0.0);
        sort.clear()?;
        let keys = CellKeys {
            sort: sort.keys(),
            points: points.on_gpu(),
            cells,
            copy: DevicePtr::of_optional(copy),
        };
        kernels.launch_early(cell_keys, sort.keys_grid(), keys)?;
        sort.run(DevicePtr::of(ids))?;
        let (starts, grid) = sort.starts(cells.starts);
        let blocks = MINGLED_BLOCKS * grid.blocks;
        debug_assert!(
            (blocks - grid.blocks) * grid.threads as usize >= points.count + GROUP as usize
        );
        let records = self.records().gathering(Some(ids), Gate::OPEN);
        kernels.launch_early(write_cells, Grid { blocks, ..grid }, WriteCells { starts, records })
    }

    fn device_cells(&self, reach: f64) -> DeviceCells {
        let layout = DevicePtr::<u32>::of(&self.words).offset(records::words(self.points));
        DeviceCells {
            layout,
            starts: layout.offset(1),
            scale: self.scale,
            reach,
            reach_in_cells: self.cells_in(reach),
            bucket_count: bucket_count(self.points.count) as u32,
            dims: self.points.dims as u32,
        }
    }
}

/// `python/spatial_hash/_fakes/search.py` has this formula too.
fn word_count(points: &Cloud) -> usize {
    records::words(points) + LAYOUT_WORDS + bucket_count(points.count) + 2
}

fn sort_on_cpu<T: Real>(cells: &mut Cells, points: &Cloud, ids: &mut Tensor) -> Result<()> {
    let cloud = points.on_cpu::<T>()?;
    let layout = Layout::choose(cloud, points.count, points.dims, cells.scale);
    let buckets = runs::Buckets::new(layout, cells.scale, points.count);
    let workers = bucket_sort::cpu::workers(points.count);
    let keys = bucket_sort::cpu::keys(&workers, points.count, &|indices, keys| {
        for (index, key) in indices.zip(keys) {
            *key = buckets.of_point(cloud.point(index), cloud.item(index));
        }
    })?;
    let words = &mut cells.words.as_mut_slice::<u32>()?[records::words(points)..];
    let (stored_layout, starts) = words.split_at_mut(LAYOUT_WORDS);
    stored_layout.copy_from_slice(bytemuck::cast_slice(&[layout]));
    bucket_sort::cpu::sort(&workers, keys.as_slice()?, ids.as_mut_slice()?, starts)
}

impl Source for Cells<'_> {
    type OnGpu = DeviceCells;

    fn records(&self) -> Records<'_> {
        Records { points: self.points, words: &self.words }
    }

    fn bucket_count(&self) -> usize {
        bucket_count(self.points.count) + 1
    }

    fn on_cpu<T: Real>(&self, ball: Ball) -> Result<Box<dyn cpu::Runs<T> + '_>> {
        let words = &self.words.as_slice::<u32>()?[records::words(self.points)..];
        let (layout, starts) = words.split_at(LAYOUT_WORDS);
        let layout = bytemuck::cast_slice(layout)[0];
        let reach = |axis| T::of(if axis < self.points.dims { ball.reach } else { 0.0 });
        Ok(Box::new(HostCells {
            buckets: runs::Buckets::new(layout, self.scale, self.points.count),
            starts,
            metric: ball.metric,
            reach: [0, 1, 2].map(reach),
            reach_in_cells: self.cells_in(ball.reach),
        }))
    }

    fn on_gpu(&self, ball: Ball) -> DeviceCells {
        self.device_cells(ball.reach)
    }

    fn is_untrusted(&self) -> bool {
        self.is_untrusted
    }
}

kernel_struct! {
    pub struct DeviceCells: layout::constants {
        layout: DevicePtr<Layout>,
        starts: DevicePtr<u32>,
        scale: Scale,
        reach: f64,
        reach_in_cells: f32,
        bucket_count: u32,
        dims: u32,
    }
}

impl cuda::Part for DeviceCells {
    const FILE: &str = "cells/runs.cuh";
}

kernel_struct! {
    struct CellKeys {
        sort: SortKeys,
        points: DeviceCloud,
        cells: DeviceCells,
        /// If not null, it gets the coordinates.
        copy: DevicePtr<u8>,
    }
}

kernel_struct! {
    struct WriteCells: constants {
        starts: FindStarts,
        records: Gather,
    }
}

kernels! {
    cell_keys(CellKeys);
    write_cells(WriteCells);
}

pub static BUILD_PROGRAM: Program = Program {
    files: &["cells/build.cu"],
    settings: &["REAL_BITS"],
    samples: &[&[32], &[64]],
    declares: &[kernels],
};
