//! The form of `scatter` that saved models call. They add its gradient themselves.

use anyhow::{Result, ensure};
use tch::{Kind, Tensor};

use crate::segments::groups::first_positions;
use crate::segments::reduce::{MEAN, parse_reduction};
use crate::segments::{Index, Values, scatter::scatter};
use crate::torch::{Call, TensorExt, ensure_on};

pub fn run(call: &Call) -> Result<Vec<Tensor>> {
    let (features, inverse): (&Tensor, &Tensor) = (call.get("features")?, call.get("inverse")?);
    let (name, voxels): (&str, i64) = (call.get("reduce")?, call.get("voxels")?);
    ensure!(
        inverse.dtype_name() == "int32" && inverse.dim() == 1,
        "inverse must be int32 of shape [N], got {} of shape {:?}",
        inverse.dtype_name(),
        inverse.size()
    );
    let points = inverse.shape()[0];
    ensure!((0..=points).contains(&voxels), "voxels must be from 0 to {points}, got {voxels}");
    ensure_on(inverse.place(), "points", "features", features)?;
    ensure!(
        matches!(*features.shape(), [rows, _] if rows == points),
        "features must have shape [{points}, C], got {:?}",
        features.shape()
    );
    let index = Index::new("inverse", inverse, voxels as usize)?;
    let values = Values::new("features", features, &[points])?;
    let sources = if name == "first" {
        first_positions(&index, 1)?.f_repeat([1, values.channels as i64])?
    } else {
        let reduction = parse_reduction(name)?;
        let [result, sources] = scatter(&values, &index, reduction)?;
        if reduction <= MEAN {
            return Ok(vec![result]);
        }
        sources
    };
    Ok(vec![sources.f_to_kind(Kind::Int64)?])
}
