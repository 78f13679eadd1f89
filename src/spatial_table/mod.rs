//! Open3D's spatial hash table, with its schemas and its format.

mod build;
mod layout;

use crate::torch::Operator;

pub use build::PROGRAM as BUILD_PROGRAM;

pub const OPERATORS: &[Operator] = &[Operator {
    schema: "build_spatial_hash_table(Tensor points, float radius, Tensor points_row_splits, \
             float hash_table_size_factor, int max_hash_table_size=33554432) \
             -> (Tensor hash_table_index, Tensor hash_table_cell_splits, Tensor hash_table_splits)",
    // It reads the row splits on the host.
    waits: true,
    run: build::run,
}];
