//! Hash maps and spatial-hash neighbour search as PyTorch operators.
//!
//! Loading this library registers the operators; `docs/architecture.md` is the map of the code.

mod bucket_sort;
mod cells;
mod clusters;
mod compat;
mod cpu;
mod cuda;
#[cfg(fuzzing)]
pub mod fuzzing;
mod hashmap;
mod pair_function;
mod pair_gradients;
mod periodic;
mod points;
#[cfg(feature = "python")]
mod python;
mod ranking;
mod sampling;
mod search;
mod segments;
mod torch;
mod tree;
mod voxelize;
mod walk;

/// Every structure's operators.
const OPERATORS: &[&[torch::Operator]] = &[
    hashmap::OPERATORS,
    hashmap::containers::OPERATORS,
    search::OPERATORS,
    compat::spatial_table::OPERATORS,
    voxelize::OPERATORS,
    periodic::OPERATORS,
    clusters::OPERATORS,
    compat::first_within::OPERATORS,
    compat::nearest_rows::OPERATORS,
    segments::OPERATORS,
    pair_gradients::OPERATORS,
    pair_function::OPERATORS,
    sampling::OPERATORS,
];

torch::export_operators!(OPERATORS);

/// Every CUDA program, so that a machine with no GPU can still compile them all.
#[cfg_attr(not(feature = "python"), expect(dead_code))]
fn programs() -> impl Iterator<Item = cuda::Program> {
    use {cells::Cells, periodic::Periodic, walk::Open};
    (PROGRAMS.iter().copied().copied())
        .chain(walk::cuda::programs::<Cells, Open>())
        .chain([walk::cuda::fill_options::<Cells, Open>()])
        .chain(walk::cuda::programs::<Cells, Periodic>())
        .chain(walk::cuda::list_programs::<tree::Tree, Open>())
        .chain(search::capped::programs::<Open>())
        .chain([periodic::cuda::walk_program()])
        .chain(clusters::cuda::walk_programs::<Open>())
        .chain(clusters::cuda::walk_programs::<Periodic>())
        .chain(compat::first_within::walk_programs())
        .chain(compat::spatial_table::walk_programs())
}

/// Those that are no walks.
const PROGRAMS: &[&cuda::Program] = &[
    &bucket_sort::cuda::PROGRAM,
    &cuda::clear::PROGRAM,
    &hashmap::containers::PROGRAM,
    &hashmap::containers::corners::PROGRAM,
    &hashmap::containers::random_rows::PROGRAM,
    &hashmap::cuda::INSERT,
    &hashmap::cuda::ERASE,
    &hashmap::cuda::LOOKUP,
    &hashmap::cuda::MAINTENANCE,
    &hashmap::values::PROGRAM,
    &cells::BUILD_PROGRAM,
    &tree::BUILD_PROGRAM,
    &walk::cuda::SCAN_PROGRAM,
    &walk::records::PROGRAM,
    &clusters::cuda::PROGRAM,
    &compat::nearest_rows::PROGRAM,
    &compat::nearest_rows::POINT_PROGRAM,
    &compat::warp_grid::PROGRAM,
    &compat::spatial_table::BUILD_PROGRAM,
    &compat::spatial_table::CHECK_PROGRAM,
    &voxelize::assign::cuda::PROGRAM,
    &voxelize::kernel_map::cuda::SUBMANIFOLD,
    &voxelize::kernel_map::cuda::STRIDED,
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
    &periodic::wrap::PROGRAM,
    &sampling::cuda::BLOCKS_PROGRAM,
    &sampling::cuda::ROUNDS_PROGRAM,
];
