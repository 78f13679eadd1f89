//! `voxelize`: numbering the voxels. `scatter` reduces their features.

pub mod assign;
mod features;

use crate::torch::Operator;

pub const OPERATORS: &[Operator] = &[
    Operator {
        schema: "_voxelize(Tensor points, float[] voxel_size, Tensor? batch) \
                 -> (Tensor coords, Tensor batch, Tensor inverse, Tensor counts)",
        waits: true,
        run: assign::run,
    },
    Operator {
        // "sum" and "mean" give values. The others give the point that each value comes from.
        schema: "_voxelize_features(Tensor features, Tensor inverse, SymInt voxels, str reduce) \
                 -> Tensor",
        waits: false,
        run: features::run,
    },
];
