//! `neighbor_list` and `neighbor_matrix`: the pairs of a walk in [`Periodic`] space, with their shifts
//! and vectors.

mod arguments;
mod cpu;
pub mod cuda;
mod faults;
mod lattice;
mod space;
pub mod wrap;

use anyhow::{Result, bail, ensure};
use tch::{Device, Kind, Tensor};

use self::arguments::Types;
use self::space::OF_ATOMS;
use crate::points::{Cloud, ensure_length};
use crate::search::row_length;
use crate::torch::{Call, Operator, ensure_on};
use crate::walk::{Counting, Exclude, Order, PairLimit, result};

pub use space::{OF_POINTS, Periodic, flagged};

// `pbc_tensor`, if given, stands for `pbc`. A list waits only without `max_pairs`. The tag cannot
// tell, but a compiler sees that the shapes depend on the data then.
pub const OPERATORS: &[Operator] = &[
    Operator {
        // Saved models call this, and add its gradient themselves.
        schema: "_neighbor_list(Tensor positions, float cutoff, Tensor? cell, int[] pbc, \
                 Tensor? pbc_tensor, Tensor? batch, bool half, SymInt? max_pairs) \
                 -> (Tensor i, Tensor j, Tensor shifts, Tensor vectors, Tensor count)",
        waits: false,
        run: |call| neighbor_list(call, &positions(call)?, None, None, None),
    },
    Operator {
        schema: "_neighbor_list_v2(Tensor positions, float cutoff, Tensor? cell, int[] pbc, \
                 Tensor? pbc_tensor, Tensor? batch, bool half, SymInt? max_pairs, Tensor? queries, \
                 Tensor? query_batch, str? sort, Tensor? types, Tensor? type_cutoffs) \
                 -> (Tensor i, Tensor j, Tensor shifts, Tensor vectors, Tensor count)",
        waits: false,
        run: |call| {
            let positions = positions(call)?;
            let (queries, types) = (positions.queries_of(call)?, Types::new(call, &positions)?);
            neighbor_list(call, &positions, queries.as_ref(), call.get("sort")?, types)
        },
    },
    Operator {
        schema: "_neighbor_matrix(Tensor positions, float cutoff, int k, Tensor? cell, int[] pbc, \
                 Tensor? pbc_tensor, Tensor? batch, Tensor? queries, Tensor? query_batch) \
                 -> (Tensor index, Tensor shifts, Tensor vectors, Tensor counts, Tensor truncated)",
        waits: false,
        run: neighbor_matrix,
    },
];

/// The most pairs of one list or matrix. Counting stops soon after this many.
const MAX_PAIRS: u64 = 1 << 32;

fn positions(call: &Call) -> Result<Cloud> {
    ensure_length("cutoff", call.get("cutoff")?)?;
    let (positions, batch) =
        (Cloud::new("positions", call.get("positions")?)?, call.get::<Option<&Tensor>>("batch")?);
    batch.map_or(Ok(()), |batch| ensure_on(positions.device, "positions", "batch", batch))?;
    positions.with_batch("batch", batch)
}

/// How a walk's hits become a list.
#[derive(Clone, Copy)]
struct Plan {
    counting: Counting,
    /// Of each row.
    order: Option<Order>,
    /// Whether the walk finds one of each pair and its mirror, and either way round.
    orients: bool,
    /// The pairs that each one found stands for: itself, and perhaps its mirror.
    copies: usize,
    max_pairs: Option<usize>,
}

/// Of a list, or of a matrix, whose `j` is int32 and whose `i` is empty.
struct Pairs {
    i: Tensor,
    j: Tensor,
    shifts: Tensor,
    vectors: Tensor,
}

impl Pairs {
    /// The shape is `[E]` or `[Q, k]`.
    fn new(positions: &Cloud, shape: &[usize]) -> Result<Self> {
        let (&Cloud { dims, kind, device, .. }, is_list) = (positions, shape.len() == 1);
        let of_vectors = [shape, &[dims]].concat();
        Ok(Self {
            vectors: result(&of_vectors, kind, device)?,
            shifts: result(&of_vectors, Kind::Int, device)?,
            i: result(if is_list { shape } else { &[0] }, Kind::Int64, device)?,
            j: result(shape, if is_list { Kind::Int64 } else { Kind::Int }, device)?,
        })
    }

    /// `index_bytes` is what `i` and `j` take for each pair.
    fn limit(positions: &Cloud, index_bytes: usize) -> PairLimit {
        let pair_bytes = index_bytes + positions.dims * (4 + positions.kind.elt_size_in_bytes());
        PairLimit::new(MAX_PAIRS, pair_bytes, positions.device)
    }
}

fn neighbor_list(
    call: &Call,
    positions: &Cloud,
    queries: Option<&Cloud>,
    sort: Option<&str>,
    types: Option<Types>,
) -> Result<Vec<Tensor>> {
    let half: bool = call.get("half")?;
    ensure!(
        !half || queries.is_none(),
        "half must be False with queries, since no pair has a mirror"
    );
    ensure!(
        types.is_none() || queries.is_none(),
        "types must be None with queries, which have none"
    );
    let order = match sort {
        None | Some("i") => None,
        Some("index") => Some(Order::Index),
        Some("distance") => Some(Order::Distance),
        Some(other) => bail!("sort must be None, \"i\", \"index\" or \"distance\", got {other:?}"),
    };
    let max_pairs = match call.get::<Option<i64>>("max_pairs")? {
        Some(most) if most as u64 > MAX_PAIRS => {
            bail!("max_pairs must be from 0 to {MAX_PAIRS}, got {most}")
        }
        most => most.map(|most| most as usize),
    };
    let mut limit = Pairs::limit(positions, 16);
    if let Some(length) = max_pairs {
        limit.check(length as u64)?;
        limit = PairLimit::of_count(MAX_PAIRS);
    }
    let exclude = match (queries, sort, half) {
        (Some(_), ..) => Exclude::Nothing,
        (None, None, _) => Exclude::Mirrors,
        (None, Some(_), false) => Exclude::Own,
        (None, Some(_), true) => Exclude::LowerIndex,
    };
    let orients = exclude == Exclude::Mirrors;
    let copies = if orients && !half { 2 } else { 1 };
    let counting = Counting { limit: limit.counting_one_of(copies), by_query: sort.is_some() };
    let plan = Plan { counting, order, orients, copies, max_pairs };

    let space = Periodic::with_types(call, OF_ATOMS, (positions, queries), types)?;
    let (pairs, count) = space.walk(exclude, |walk| match positions.device {
        Device::Cpu => cpu::list((walk, &space), positions, plan),
        _ => cuda::list((walk, &space), positions, plan),
    })?;
    Ok(vec![pairs.i, pairs.j, pairs.shifts, pairs.vectors, count])
}

fn neighbor_matrix(call: &Call) -> Result<Vec<Tensor>> {
    let (k, positions) = (row_length(call)?, positions(call)?);
    let queries = positions.queries_of(call)?;
    let rows = queries.as_ref().unwrap_or(&positions).count;
    Pairs::limit(&positions, 4).check((rows * k) as u64)?;
    let space = Periodic::new(call, OF_ATOMS, &positions, queries.as_ref())?;
    let mut pairs = Pairs::new(&positions, &[rows, k])?;
    let exclude = if queries.is_some() { Exclude::Nothing } else { Exclude::Own };
    let [counts, truncated] = space.walk(exclude, |walk| match positions.device {
        Device::Cpu => cpu::matrix((walk, &space), &positions, &mut pairs),
        _ => cuda::matrix((walk, &space), &positions, &pairs),
    })?;
    Ok(vec![pairs.j, pairs.shifts, pairs.vectors, counts, truncated])
}
