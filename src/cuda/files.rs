//! The files of `kernels/`, embedded under the names that `#include` gives them.

macro_rules! embed {
    ($($path:literal,)*) => {
        &[$(($path, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/", $path)))),*]
    };
}

pub const FILES: &[(&str, &str)] = embed![
    "bucket_sort/keys.cuh",
    "bucket_sort/passes.cu",
    "bucket_sort/starts.cu",
    "first_within/rows.cu",
    "hashmap/containers.cu",
    "hashmap/election.cuh",
    "hashmap/erase.cu",
    "hashmap/flat.cuh",
    "hashmap/heap.cuh",
    "hashmap/insert.cu",
    "hashmap/key.cuh",
    "hashmap/lookup.cu",
    "hashmap/maintenance.cu",
    "hashmap/slab.cuh",
    "hashmap/slab_pool.cuh",
    "hashmap/table.cuh",
    "hashmap/values.cu",
    "periodic/lattice.cuh",
    "periodic/pairs.cu",
    "points.cuh",
    "prelude.cuh",
    "queue.cuh",
    "ranking.cuh",
    "search/build.cu",
    "search/cell_lists.cu",
    "search/cell_runs.cuh",
    "search/cells.cuh",
    "search/gather.cu",
    "search/lists.cu",
    "search/nearest.cu",
    "search/query.cuh",
    "search/records.cuh",
    "search/row_splits.cu",
    "search/sort_rows.cu",
    "search/visit.cuh",
    "search/warp_grid.cu",
    "spatial_table/build.cu",
    "spatial_table/check.cu",
    "spatial_table/layout.cuh",
    "spatial_table/lists.cu",
    "spatial_table/runs.cuh",
    "voxelize/assign.cu",
    "voxelize/fixed_point.cu",
    "voxelize/reduce.cu",
];
