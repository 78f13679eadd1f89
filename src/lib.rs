//! Hash maps and spatial-hash neighbour search as PyTorch operators.
//!
//! Loading this library registers the operators; `docs/architecture.md` is the map of the code.

mod bucket_sort;
mod cpu;
mod cuda;
mod first_within;
#[cfg(fuzzing)]
pub mod fuzzing;
mod hashmap;
mod pair_gradients;
mod periodic;
mod points;
#[cfg(feature = "python")]
mod python;
mod ranking;
mod search;
mod segments;
mod spatial_table;
mod torch;
mod voxelize;

/// Every structure's operators.
const OPERATORS: &[&[torch::Operator]] = &[
    hashmap::OPERATORS,
    hashmap::containers::OPERATORS,
    search::OPERATORS,
    spatial_table::OPERATORS,
    voxelize::OPERATORS,
    periodic::OPERATORS,
    first_within::OPERATORS,
    segments::OPERATORS,
    pair_gradients::OPERATORS,
];

torch::export_operators!(OPERATORS);

/// Every CUDA program, so that a machine with no GPU can still compile them all.
#[cfg_attr(not(feature = "python"), expect(dead_code))]
const PROGRAMS: &[&cuda::Program] = &[
    &bucket_sort::cuda::PROGRAM,
    &hashmap::containers::PROGRAM,
    &hashmap::cuda::INSERT,
    &hashmap::cuda::ERASE,
    &hashmap::cuda::LOOKUP,
    &hashmap::cuda::MAINTENANCE,
    &hashmap::values::PROGRAM,
    &search::cells::BUILD_PROGRAM,
    &search::cells::LISTS_PROGRAM,
    &search::cells::NEAREST_PROGRAM,
    &search::cuda::ROW_SPLITS_PROGRAM,
    &search::cuda::SORT_ROWS_PROGRAM,
    &search::records::PROGRAM,
    &search::warp_grid::PROGRAM,
    &spatial_table::BUILD_PROGRAM,
    &spatial_table::CHECK_PROGRAM,
    &spatial_table::SEARCH_PROGRAM,
    &voxelize::assign::cuda::PROGRAM,
    &segments::edges::PROGRAM,
    &segments::fixed_point::PROGRAM,
    &segments::gather::PROGRAM,
    &segments::gather_sum::PROGRAM,
    &segments::groups::PROGRAM,
    &segments::index::PROGRAM,
    &segments::reduce::PROGRAM,
    &segments::scatter::PROGRAM,
    &pair_gradients::cuda::PROGRAM,
    &periodic::cuda::PROGRAM,
    &first_within::cuda::PROGRAM,
];
