//! The positions of an index, sorted by the row that they name.

use anyhow::{Result, ensure};
use tch::{Device, Kind, Tensor};

use super::{DeviceIndex, Index};
use crate::bucket_sort::{self, cuda::Sort, cuda::SortKeys};
use crate::cpu::Workers;
use crate::cuda::{DevicePtr, Grid, Kernels, Program, Stream};
use crate::cuda::{kernel_struct, kernels, shared_constants};
use crate::points::MAX_POINTS;
use crate::torch::{Call, Operator, TensorExt, empty};

pub const GROUP_INDICES: Operator = Operator {
    schema: "_group_indices(Tensor index, SymInt size, SymInt k) -> Tensor",
    waits: false,
    run: |call| {
        let k = count_argument(call, "k")?;
        let index = Index::new("index", call.get("index")?, count_argument(call, "size")?)?;
        ensure!(index.shape().len() == 1, "index must have shape [N], got {:?}", index.shape());
        Ok(vec![first_positions(&index.strict()?, k)?])
    },
};

/// An argument such as `size`, which counts rows.
pub fn count_argument(call: &Call, name: &str) -> Result<usize> {
    let count: i64 = call.get(name)?;
    ensure!(count as usize <= MAX_POINTS, "{name} must be from 0 to {MAX_POINTS}, got {count}");
    Ok(count as usize)
}

/// Row `r` has the positions `ids[starts[r]..starts[r + 1]]`, ascending. Those with no row follow.
pub struct Groups {
    ids_and_starts: Tensor,
    length: usize,
    sort: Option<Sort>,
}

impl Groups {
    pub fn new(index: &Index) -> Result<Self> {
        let (&Index { length, limit, .. }, device) = (index, index.device());
        ensure!(length <= MAX_POINTS, "index must have at most {MAX_POINTS} entries, got {length}");
        let mut ids_and_starts = empty(&[length + limit + 2], Kind::Int, device)?;
        if device == Device::Cpu {
            let (workers, index) = (bucket_sort::cpu::workers(length), index.on_cpu()?);
            let keys = bucket_sort::cpu::keys(&workers, length, &|positions, keys| {
                keys.iter_mut()
                    .zip(positions)
                    .for_each(|(key, at)| *key = index.at(at).min(limit) as u32);
            })?;
            let (ids, starts) = ids_and_starts.as_mut_slice()?.split_at_mut(length);
            bucket_sort::cpu::sort(&workers, keys.as_slice()?, ids, starts)?;
            return Ok(Self { ids_and_starts, length, sort: None });
        }
        let sort = Sort::new(device, length, limit + 1)?;
        let ids = DevicePtr::<u32>::of(&ids_and_starts);
        sort.clear()?;
        let arguments = RowKeys { sort: sort.keys(), index: index.on_gpu() };
        load(device)?.launch(write_row_keys, sort.keys_grid(), arguments)?;
        sort.run(ids)?;
        sort.write_starts(ids.offset(length))?;
        Ok(Self { ids_and_starts, length, sort: Some(sort) })
    }

    /// The ids and the starts.
    pub fn on_cpu(&self) -> Result<(&[u32], &[u32])> {
        Ok(self.ids_and_starts.as_slice()?.split_at(self.length))
    }

    pub fn on_gpu(&self) -> DeviceGroups {
        let ids = DevicePtr::<u32>::of(&self.ids_and_starts);
        let rows = self.sort.as_ref().map_or(DevicePtr::NULL, Sort::sorted_keys);
        DeviceGroups { ids, starts: ids.offset(self.length), rows }
    }
}

/// Int32 `[limit, k]`: the first positions of each row, and then -1.
pub fn first_positions(index: &Index, k: usize) -> Result<Tensor> {
    let (groups, device, slots) = (Groups::new(index)?, index.device(), index.limit * k);
    let mut result = empty(&[index.limit, k], Kind::Int, device)?;
    if device != Device::Cpu {
        let (groups, result) = (groups.on_gpu(), DevicePtr::of(&result));
        let arguments = FirstPositions { groups, result, slots: slots as u64, k: k as u64 };
        load(device)?.launch(write_first, Grid::covering(slots, THREADS), arguments)?;
    } else if slots > 0 {
        let ((ids, starts), rows) = (groups.on_cpu()?, (1usize << 14).div_ceil(k));
        let tasks = result.as_mut_slice::<u32>()?.chunks_mut(rows * k).zip((0..).step_by(rows));
        Workers::new(slots > 1 << 16).for_each(tasks, |(result, first)| {
            for (row, bounds) in result.chunks_mut(k).zip(starts[first..].windows(2)) {
                let ids = &ids[bounds[0] as usize..bounds[1] as usize];
                row.fill(u32::MAX);
                row.iter_mut().zip(ids).for_each(|(slot, &id)| *slot = id);
            }
        });
    }
    Ok(result)
}

kernel_struct! {
    pub struct DeviceGroups {
        ids: DevicePtr<u32>,
        starts: DevicePtr<u32>,
        /// The row of each of `ids`.
        rows: DevicePtr<u32>,
    }
}

impl DeviceGroups {
    pub const NONE: Self =
        Self { ids: DevicePtr::NULL, starts: DevicePtr::NULL, rows: DevicePtr::NULL };
}

kernel_struct! {
    struct RowKeys {
        sort: SortKeys,
        index: DeviceIndex,
    }
}

kernel_struct! {
    struct FirstPositions {
        groups: DeviceGroups,
        result: DevicePtr<i32>,
        slots: u64,
        k: u64,
    }
}

shared_constants! {
    const THREADS: u32 = 256;
}

kernels! {
    write_row_keys(RowKeys);
    write_first(FirstPositions);
}

pub static PROGRAM: Program = Program {
    files: &["segments/groups.cu"],
    settings: &[],
    samples: &[&[]],
    declares: &[constants, kernels],
};

fn load(device: Device) -> Result<Kernels> {
    Stream::current(device)?.load(&PROGRAM, &[])
}
