//! Reducing a batch's values into their rows, with the stored value as each row's first term.

use anyhow::{Result, bail, ensure};
use tch::{Device, Kind, Tensor};

use super::batch_rows::{Batch, BatchRows};
use crate::hashmap::map::apart_from;
use crate::hashmap::values::Store;
use crate::segments::fixed_point::{self, Stored};
use crate::segments::reduce::{MEAN, SUM, parse_reduction};
use crate::segments::{Index, Values, gather::gather, scatter::scatter};
use crate::torch::{Call, Operator, TensorExt, Value, empty_as, ensure_on, number};

/// After an insert that gave `indices` and `inserted`. If that was refused, this changes nothing.
pub const ACCUMULATE: Operator = Operator {
    schema: "_hashmap_accumulate(Tensor(a!) value_buffer, Tensor indices, Tensor inserted, \
             Tensor values, str reduce, Tensor? mask) -> ()",
    waits: false,
    run: |call| accumulate(call).map(|()| vec![]),
};

fn accumulate(call: &Call) -> Result<()> {
    let (buffer, values): (&Tensor, &Tensor) = (call.get("value_buffer")?, call.get("values")?);
    let (device, dtype, name) = (buffer.place(), buffer.dtype_name(), call.get("reduce")?);
    let reduction = match parse_reduction(name) {
        Ok(reduction) if reduction != MEAN => reduction,
        _ => bail!("reduce must be \"sum\", \"max\" or \"min\", got {name:?}"),
    };
    ensure!(!dtype.contains("complex"), "values must be real, got {dtype}");
    let capacity = buffer.shape().first().map_or(0, |&rows| rows as usize);
    let batch = Batch::new(call, device, "value_buffer", capacity.min(i32::MAX as usize))?;
    Store::new(buffer, Some(values), batch.count, &[])?;
    let inserted: &Tensor = call.get("inserted")?;
    ensure_on(device, "value_buffer", "inserted", inserted)?;
    ensure!(
        inserted.dtype_name() == "bool" && inserted.shape() == batch.indices.shape(),
        "inserted must be bool [{}], got {} {:?}",
        batch.count,
        inserted.dtype_name(),
        inserted.shape()
    );
    if batch.count == 0 || buffer.numel() == 0 {
        return Ok(());
    }

    let BatchRows { numbers, rows, old_rows } = batch.number_rows(Some(&inserted.packed()?))?;
    let (values, row_count) = (apart_from(values.packed()?, &[buffer])?, rows.numel());
    if row_count == 0 {
        return Ok(());
    }
    let floats =
        (dtype == "float32").then(|| Values::new("values", &values, &[batch.count as i64]));
    let results = match floats.transpose()?.filter(|it| fixed_point::suits(it, reduction)) {
        Some(floats) => {
            let index = Index::new("indices", &numbers, row_count)?;
            let stored = Stored { buffer, rows: &rows, sources: &old_rows };
            if device != Device::Cpu {
                return fixed_point::add_on_gpu(&floats, &index, &stored);
            }
            fixed_point::add_on_cpu(&floats, &index, &stored)?
        }
        None => reduce_any(buffer, &old_rows, &values, &numbers, reduction)?,
    };
    Store::new(buffer, Some(&results), row_count, &[])?.run(&rows, &rows.f_ge_tensor(&number(0)?)?)
}

/// A `scatter` of the stored rows followed by the values, widened as in Python's.
fn reduce_any(
    buffer: &Tensor,
    old_rows: &Tensor,
    values: &Tensor,
    numbers: &Tensor,
    reduction: u32,
) -> Result<Tensor> {
    let (dtype, row_count, device) = (buffer.dtype_name(), old_rows.numel(), buffer.place());
    let kind = match dtype {
        "float64" => Kind::Double,
        _ if dtype.contains("float") => Kind::Float,
        _ => Kind::Int64,
    };
    let sources = Index::new("indices", old_rows, buffer.shape()[0] as usize)?;
    let stored = gather(buffer, &sources, &Value::Int(0))?;
    let flat = |rows: &Tensor| rows.f_to_kind(kind)?.f_view([rows.shape()[0], -1]);
    let mut terms = Tensor::f_cat(&[flat(&stored)?, flat(values)?], 0)?;
    // As int64, the upper half of uint64 would rank lowest.
    let sign = (dtype == "uint64" && reduction != SUM).then(|| number(i64::MIN)).transpose()?;
    if let Some(sign) = &sign {
        terms = terms.f_bitwise_xor_tensor(sign)?;
    }
    // Each row's own number where it has a stored value, and otherwise -1.
    let own = Tensor::f_arange(row_count as i64, (Kind::Int, device))?;
    let own = own.f_where_self(&old_rows.f_ge_tensor(&number(0)?)?, old_rows)?;
    let index = Index::new("indices", &Tensor::f_cat(&[&own, numbers], 0)?, row_count)?;
    let [mut wide, _] = scatter(&Values::new("values", &terms, index.shape())?, &index, reduction)?;
    if let Some(sign) = &sign {
        wide = wide.f_bitwise_xor_tensor(sign)?;
    }
    let wide = wide.f_view(stored.shape())?;
    if wide.has_dtype_of(buffer) {
        return Ok(wide);
    }
    let shape: Vec<_> = stored.shape().iter().map(|&extent| extent as usize).collect();
    let mut results = empty_as(&shape, buffer, device)?;
    results.f_copy_(&wide)?;
    Ok(results)
}
