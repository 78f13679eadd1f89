//! The operators behind `NeighborReduce`: a user's function of a pair, reduced over each query's
//! neighbours, and its derivatives. No pair is stored.
//!
//! Python traces the function into a [`stored`] program. That is checked into a [`graph`], which
//! [`derive`] differentiates, and [`plan`] turns into walks for the [`cpu`] or for [`cuda`].

mod cpu;
pub mod cuda;
mod derive;
mod graph;
mod ops;
mod plan;
mod stored;
mod tables;

use anyhow::{Result, bail, ensure};
use tch::{Device, Tensor};

use self::graph::{CELLS, FIELDS, POINTS, QUERIES, RESULT, WINNERS};
#[cfg(fuzzing)]
pub use self::ops::{Op, Type};
use self::plan::{Pass, Prepared, Reduce, Task};
use self::tables::Tables;
use crate::periodic::{self, Periodic};
use crate::search::capped::Search;
use crate::search::request::Request;
use crate::search::whole::with_source;
use crate::torch::{Call, Operator};
use crate::walk::{Ball, Open, Radii, Source, Space, Walk};

/// `query_cells` is never read. It stands for each query's box, and gets the gradient.
macro_rules! schema {
    ($name:literal, $rest:literal) => {
        concat!(
            $name,
            "(Tensor points, float radius, Tensor? radii, Tensor? queries, Tensor? batch, \
             Tensor? query_batch, bool exclude_self, Tensor? cell, int[] pbc, Tensor? pbc_tensor, \
             str program, str reduce, Tensor? values, Tensor? query_values, Tensor? params, \
             Tensor? query_cells, Tensor? integers, Tensor? query_integers, Tensor? integer_params",
            $rest
        )
    };
}

pub const OPERATORS: &[Operator] = &[
    Operator {
        schema: schema!(
            "_neighbor_reduce",
            ") -> (Tensor result, Tensor integer_result, Tensor winners)"
        ),
        waits: false,
        run: |call| {
            let Tables { floats, integers, winners, .. } = run(call, [None; 2])?;
            Ok(vec![floats, integers, winners])
        },
    },
    // `wanted` has a 0 or a 1 for each field, and the result is their gradients, end to end. With a
    // `tangent` that is laid out like it, the result is instead its own gradients, in `wanted_again`.
    Operator {
        schema: schema!(
            "_neighbor_reduce_backward",
            ", Tensor winners, Tensor upstream, str wanted, Tensor? tangent=None, str? wanted_again=None) -> Tensor"
        ),
        waits: false,
        run: |call| {
            Ok(vec![run(call, [fields(call, "wanted")?, fields(call, "wanted_again")?])?.floats])
        },
    },
];

fn fields(call: &Call, name: &str) -> Result<Option<[bool; FIELDS]>> {
    let Some(flags) = call.get::<Option<&str>>(name)? else { return Ok(None) };
    ensure!(
        flags.len() == FIELDS && flags.bytes().all(|flag| b"01".contains(&flag)),
        "{name} must be {FIELDS} binary digits, got {flags:.20?}"
    );
    Ok(Some(std::array::from_fn(|field| flags.as_bytes()[field] == b'1')))
}

fn run(call: &Call, wanted: [Option<[bool; FIELDS]>; 2]) -> Result<Tables> {
    let reduce = match call.get("reduce")? {
        "sum" => Reduce::Sum,
        "max" => Reduce::Max,
        "min" => Reduce::Min,
        other => bail!("reduce must be \"sum\", \"max\" or \"min\", got {other:?}"),
    };
    let (prepared, request) = (Prepared::of(call.get("program")?)?, Request::by_length(call)?);
    let (points, widths) = (request.points.converted()?, prepared.function.widths);
    let search = Search { points: &points, ..request.search() };
    let task = Task {
        reduce,
        wanted,
        has_queries: search.queries.is_some(),
        has_radii: search.radii.vary(),
        is_periodic: call.get::<Option<&Tensor>>("cell")?.is_some(),
        is_double: points.is_double(),
    };
    let dims = widths[POINTS];
    ensure!(
        points.dims == dims,
        "points must have {dims} axes for this program, got {}",
        points.dims
    );
    let is_wanted = |field: usize| wanted.iter().flatten().any(|fields| fields[field]);
    ensure!(
        (task.has_queries || !is_wanted(QUERIES)) && (task.is_periodic || !is_wanted(CELLS)),
        "wanted must name only fields that are given"
    );

    let mut tables = Tables::new(call, widths, &points, search.query_count())?;
    if let [Some(first), second] = wanted {
        tables.read(call, "upstream", RESULT)?;
        if reduce != Reduce::Sum {
            tables.read(call, "winners", WINNERS)?;
        }
        if second.is_some() {
            tables.read_tangent(call, first)?;
        }
        tables.make_gradients(second.unwrap_or(first))?;
    } else {
        tables.make_results(search.query_count(), widths, reduce)?;
    }
    for pass in prepared.plan(task).iter() {
        let search = if pass.is_transposed { transposed(&search) } else { Search { ..search } };
        if task.is_periodic {
            let space = Periodic::new(call, periodic::OF_POINTS, search.points, search.queries)?;
            space.walk(search.exclude, |walk| walk_with(walk, pass, &mut tables))?;
        } else {
            with_source!(search.table()?, |it| walk_with(&search.walk(it)?, pass, &mut tables))?;
        }
    }
    Ok(tables)
}

/// The same pairs, from their other ends.
fn transposed<'a>(search: &Search<'a, Open>) -> Search<'a, Open> {
    let radii = Radii { of_queries: None, of_points: search.radii.of_queries };
    Search {
        points: search.queries.unwrap_or(search.points),
        queries: search.queries.map(|_| search.points),
        ball: if radii.vary() { Ball { radius: 0.0, ..search.ball } } else { search.ball },
        radii,
        ..*search
    }
}

fn walk_with(walk: &Walk<impl Source, impl Space>, pass: &Pass, tables: &mut Tables) -> Result<()> {
    match (walk.points().device, walk.points().is_double(), pass.is_double) {
        (Device::Cpu, false, _) => cpu::run::<f32, f32>(walk, pass, tables),
        (Device::Cpu, true, false) => cpu::run::<f64, f32>(walk, pass, tables),
        (Device::Cpu, true, true) => cpu::run::<f64, f64>(walk, pass, tables),
        _ => cuda::run(walk, pass, tables),
    }
}

#[cfg(feature = "python")]
pub fn outputs(program: &str) -> Result<(usize, usize)> {
    let widths = Prepared::of(program)?.function.widths;
    Ok((widths[RESULT], widths[graph::INTEGER_RESULT]))
}

/// The machine code of a program's passes up to a derivative in all fields. It needs no GPU.
#[cfg(feature = "python")]
pub fn compile(
    program: &str,
    reduce: &str,
    order: usize,
    is_periodic: bool,
    architecture: u32,
) -> Result<Vec<Vec<u8>>> {
    use crate::cells::Cells;
    use crate::walk::cuda::program as of_walk;
    let fields = std::array::from_fn(|field| field != QUERIES && (field != CELLS || is_periodic));
    let task = Task {
        reduce: if reduce == "sum" { Reduce::Sum } else { Reduce::Max },
        wanted: [0, 1].map(|number| (number < order).then_some(fields)),
        has_queries: false,
        has_radii: false,
        is_periodic,
        is_double: is_periodic,
    };
    let walk = match is_periodic {
        true => of_walk::<Cells, Periodic, cuda::ReducePairs>(),
        false => of_walk::<Cells, Open, cuda::ReducePairs>(),
    };
    let variant = [if is_periodic { 64 } else { 32 }, 2, 0, 0, 0, 0, 0];
    let plan = Prepared::of(program)?.plan(task);
    plan.iter()
        .map(|pass| walk.compile(&variant, Some(&pass.on_gpu().generated), architecture))
        .collect()
}
