//! Open3D's spatial hash table, with its schemas and its format.

mod build;
mod items;
mod layout;
mod search;

use crate::torch::Operator;

pub use build::PROGRAM as BUILD_PROGRAM;
pub use search::{CHECK_PROGRAM, walk_programs};

pub const OPERATORS: &[Operator] = &[
    Operator {
        schema: "build_spatial_hash_table(Tensor points, float radius, Tensor points_row_splits, \
             float hash_table_size_factor, int max_hash_table_size=33554432) \
             -> (Tensor hash_table_index, Tensor hash_table_cell_splits, Tensor hash_table_splits)",
        // It reads the row splits on the host.
        waits: true,
        run: build::run,
    },
    Operator {
        schema: "fixed_radius_search(Tensor points, Tensor queries, float radius, \
             Tensor points_row_splits, Tensor queries_row_splits, Tensor hash_table_splits, \
             Tensor hash_table_index, Tensor hash_table_cell_splits, ScalarType index_dtype=3, \
             str metric=\"L2\", bool ignore_query_point=False, bool return_distances=False) \
             -> (Tensor neighbors_index, Tensor neighbors_row_splits, Tensor neighbors_distance)",
        waits: true,
        run: search::run,
    },
    Operator {
        schema: "_items_of_splits(Tensor points, Tensor queries, Tensor points_row_splits, \
             Tensor queries_row_splits) -> (Tensor batch, Tensor query_batch)",
        waits: true,
        run: items::run,
    },
];
