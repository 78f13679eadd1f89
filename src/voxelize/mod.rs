//! Voxels: numbering those of some points, and the pairs of a convolution over them.

pub mod assign;
mod election;
mod features;
mod input;
pub mod kernel_map;
mod numbering;

use crate::torch::Operator;

pub const OPERATORS: &[Operator] = &[
    // `result` and `detail` are those of `_scatter`. `index` is a copy of `inverse` for the backward
    // pass, since callers may change theirs. All three are empty without `features`.
    Operator {
        schema: "_voxelize_v2(Tensor points, float[] voxel_size, Tensor? batch, float[]? low, \
                 float[]? high, Tensor? features, str reduce) -> (Tensor coords, Tensor batch, \
                 Tensor inverse, Tensor counts, Tensor result, Tensor detail, Tensor index)",
        waits: true,
        run: |call| assign::run(call, false),
    },
    Operator {
        schema: "_voxelize_fixed(Tensor points, float[] voxel_size, Tensor? batch, float[]? low, \
                 float[]? high, Tensor? features, str reduce, SymInt max_voxels) \
                 -> (Tensor coords, Tensor batch, Tensor inverse, Tensor counts, Tensor result, \
                 Tensor detail, Tensor index)",
        waits: false,
        run: |call| assign::run(call, true),
    },
    kernel_map::KERNEL_MAP,
    // Saved models call these two.
    Operator {
        schema: "_voxelize(Tensor points, float[] voxel_size, Tensor? batch) \
                 -> (Tensor coords, Tensor batch, Tensor inverse, Tensor counts)",
        waits: true,
        run: assign::run_released,
    },
    Operator {
        // "sum" and "mean" give values. The others give the point that each value comes from.
        schema: "_voxelize_features(Tensor features, Tensor inverse, SymInt voxels, str reduce) \
                 -> Tensor",
        waits: false,
        run: features::run,
    },
];
