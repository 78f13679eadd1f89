//! Open3D's row splits as batch vectors, for its searches that have no table.

use anyhow::{Result, ensure};
use tch::{Kind, Tensor};

use super::layout::read_splits;
use crate::points::Cloud;
use crate::torch::Call;

pub fn run(call: &Call) -> Result<Vec<Tensor>> {
    let points = Cloud::in_3d("points", call.get("points")?)?;
    let queries = Cloud::in_3d("queries", call.get("queries")?)?;
    queries.ensure_matches(&points)?;
    let items = |name, cloud: &Cloud, what| {
        let splits: &Tensor = call.get(name)?;
        let length = read_splits(name, splits, Kind::Int64, cloud.count, what)?.len();
        let ends = splits.f_narrow(0, 1, length as i64 - 1)?.f_to_device(cloud.device)?;
        let rows = Tensor::f_arange(cloud.count as i64, (Kind::Int64, cloud.device))?;
        anyhow::Ok((rows.f_bucketize(&ends.f_contiguous()?, false, true)?, length))
    };
    let (batch, expected) = items("points_row_splits", &points, "points")?;
    let (query_batch, length) = items("queries_row_splits", &queries, "queries")?;
    ensure!(
        length == expected,
        "queries_row_splits must be as long as points_row_splits, {expected}, got {length}"
    );
    Ok(vec![batch, query_batch])
}
