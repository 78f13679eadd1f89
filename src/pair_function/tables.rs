//! The tensors that a function reads and writes, checked against its widths.

use std::array::from_fn;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use tch::{Device, Kind, Tensor};

use super::graph::*;
use super::plan::Reduce;
use super::stored::NAMES;
use crate::cpu::Scattered;
use crate::points::{Cloud, Real};
use crate::torch::{Call, TensorExt, empty, ensure_on};

/// The elements of each field within a tensor that holds some of them, end to end.
pub type Layout = [Range<usize>; FIELDS];

pub struct Tables {
    /// Packed, and in the points' dtype or int64.
    pub inputs: [Option<Tensor>; TABLES],
    lengths: [usize; TABLES],
    /// The result, or the gradients. All three start as zeros.
    pub floats: Tensor,
    pub layout: Layout,
    pub integers: Tensor,
    pub winners: Tensor,
    kind: Kind,
    device: Device,
}

pub struct HostTables<'a, T> {
    /// Those of the other type are empty.
    pub reals: [&'a [T]; TABLES],
    pub integers: [&'a [i64]; TABLES],
    pub results: [Scattered<'a, T>; FIELDS],
    pub integer_result: Scattered<'a, i64>,
    pub winners: Scattered<'a, i64>,
}

impl Tables {
    /// It has no results yet.
    pub fn new(
        call: &Call,
        widths: [usize; TABLES],
        points: &Cloud,
        queries: usize,
    ) -> Result<Self> {
        let lengths = from_fn(|table| {
            widths[table]
                * match if table < INTEGERS { table % FIELDS } else { table } {
                    POINTS | VALUES | INTEGERS => points.count,
                    PARAMS | INTEGER_PARAMS => 1,
                    _ => queries,
                }
        });
        let Cloud { kind, device, .. } = *points;
        let none = |kind| empty(&[0], kind, device);
        let (floats, integers, winners) = (none(kind)?, none(Kind::Int64)?, none(Kind::Int64)?);
        let (inputs, layout) = Default::default();
        let mut tables = Self { inputs, lengths, floats, layout, integers, winners, kind, device };
        for (name, table) in NAMES.into_iter().filter(|it| widths[it.1] > 0) {
            tables.read(call, name, table)?;
        }
        Ok(tables)
    }

    fn checked(&self, call: &Call, name: &str, length: usize, kind: Kind) -> Result<Tensor> {
        let given: &Tensor = call
            .get(name)
            .ok()
            .with_context(|| format!("{name} must be given for this program"))?;
        ensure_on(self.device, "points", name, given)?;
        let (shape, dtype) = (given.size(), given.dtype_name());
        ensure!(
            given.numel() == length,
            "{name} must have {length} elements for this program, got shape {shape:?}"
        );
        ensure!(
            dtype.contains("float") == (kind != Kind::Int64) && !dtype.contains("complex"),
            "{name} must hold {}, got {dtype}",
            if kind == Kind::Int64 { "integers" } else { "floats" }
        );
        given.f_to_kind(kind)?.packed()
    }

    pub fn read(&mut self, call: &Call, name: &str, table: Table) -> Result<()> {
        let kind = if table < INTEGERS { self.kind } else { Kind::Int64 };
        self.inputs[table] = Some(self.checked(call, name, self.lengths[table], kind)?);
        Ok(())
    }

    fn layout_of(&self, fields: [bool; FIELDS]) -> Layout {
        let mut end = 0;
        from_fn(|field| {
            let start = end;
            end += usize::from(fields[field]) * self.lengths[field];
            start..end
        })
    }

    /// It is laid out as the gradients in these fields are.
    pub fn read_tangent(&mut self, call: &Call, fields: [bool; FIELDS]) -> Result<()> {
        let layout = self.layout_of(fields);
        let all = self.checked(call, "tangent", layout[RESULT].end, self.kind)?.f_view([-1])?;
        for (field, own) in layout.into_iter().enumerate() {
            self.inputs[TANGENT + field] =
                Some(all.f_narrow(0, own.start as i64, own.len() as i64)?);
        }
        Ok(())
    }

    fn zeros(&self, shape: &[usize], kind: Kind) -> Result<Tensor> {
        let mut zeros = crate::walk::result(shape, kind, self.device)?;
        let _ = zeros.f_zero_()?;
        Ok(zeros)
    }

    pub fn make_results(
        &mut self,
        queries: usize,
        widths: [usize; TABLES],
        reduce: Reduce,
    ) -> Result<()> {
        self.layout = self.layout_of(from_fn(|field| field == RESULT));
        self.floats = self.zeros(&[queries, widths[RESULT]], self.kind)?;
        self.integers = self.zeros(&[queries, widths[INTEGER_RESULT]], Kind::Int64)?;
        self.winners = self.zeros(
            &[queries, if reduce == Reduce::Sum { 0 } else { widths[WINNERS] }],
            Kind::Int64,
        )?;
        Ok(())
    }

    pub fn make_gradients(&mut self, fields: [bool; FIELDS]) -> Result<()> {
        self.layout = self.layout_of(fields);
        self.floats = self.zeros(&[self.layout[RESULT].end], self.kind)?;
        Ok(())
    }

    /// Also the gradient of the parameters, which is not among the results.
    pub fn on_cpu<T: Real>(&mut self) -> Result<(HostTables<'_, T>, &mut [T])> {
        let (mut reals, mut integers) = ([&[][..]; TABLES], [&[][..]; TABLES]);
        for (table, input) in self.inputs.iter().enumerate() {
            match input {
                Some(input) if table < INTEGERS => reals[table] = input.as_slice()?,
                Some(input) => integers[table] = input.as_slice()?,
                None => {}
            }
        }
        let mut rest = self.floats.as_mut_slice::<T>()?;
        let mut fields =
            self.layout.each_ref().map(|own| rest.split_off_mut(..own.len()).unwrap_or_default());
        let params = std::mem::take(&mut fields[PARAMS]);
        let (integer_result, winners) =
            (Scattered::new(&mut self.integers)?, Scattered::new(&mut self.winners)?);
        Ok((
            HostTables {
                reals,
                integers,
                results: fields.map(Scattered::of_slice),
                integer_result,
                winners,
            },
            params,
        ))
    }
}
