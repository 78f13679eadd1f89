//! `neighbor_list`: pairs in periodic boxes, on the search's [`Cells`].
//!
//! Atoms are wrapped into their cell and sorted once. Each then searches from every image of itself
//! that can reach the cell. No ghost atoms are made, so all memory follows from the arguments'
//! shapes, and the host need not see the lattice.
//!
//! Only one of a pair and its mirror is searched for: the one in a lexicographically positive image
//! or, within the cell, the one that leads to a later slot.
//!
//! Wrapping rounds. So the search reaches a little past the cutoff, and a pair close to it is
//! decided on the positions as given, by a formula that gives its mirror the same length.

mod cpu;
pub mod cuda;
mod lattice;

use anyhow::{Result, bail, ensure};
use tch::{Device, Kind, Tensor};

use self::lattice::{Atom, Lattices, describe_fault};
use crate::points::{Cloud, ensure_length, with_real};
use crate::search::{Ball, Cells, Metric, PairLimit};
use crate::torch::{Call, Operator, empty, ensure_on};

// `pbc_tensor`, if given, stands for `pbc`. They wait only without `max_pairs`. The tag cannot tell,
// but a compiler sees that the shapes depend on the data then.
pub const OPERATORS: &[Operator] = &[
    Operator {
        schema: "_neighbor_list(Tensor positions, float cutoff, Tensor? cell, int[] pbc, \
                 Tensor? pbc_tensor, Tensor? batch, bool half, SymInt? max_pairs) \
                 -> (Tensor i, Tensor j, Tensor shifts, Tensor vectors, Tensor count)",
        waits: false,
        run: neighbor_list,
    },
    // The same with gradients, which saved models add to the first themselves.
    Operator {
        schema: "_neighbor_list_v2(Tensor positions, float cutoff, Tensor? cell, int[] pbc, \
                 Tensor? pbc_tensor, Tensor? batch, bool half, SymInt? max_pairs) \
                 -> (Tensor i, Tensor j, Tensor shifts, Tensor vectors, Tensor count)",
        waits: false,
        run: neighbor_list,
    },
];

/// The most pairs of one list. Counting stops soon after this many.
const MAX_PAIRS: u64 = 1 << 32;
/// The share of the cutoff that wrapping may be off by. `lattice::MAX_CUTOFFS` keeps it so.
const SLACK: f64 = 1.0 / 4096.0;

/// The checked arguments, and the atoms' memory.
struct Job {
    positions: Cloud,
    lattices: Lattices,
    cutoff: f64,
    /// The neighbourhood that is searched.
    ball: Ball,
    /// The pairs that each one found stands for: itself, and in a full list its mirror.
    copies: usize,
    /// An [`Atom`] for each position.
    atoms: Tensor,
    /// Counting may stop beyond this.
    limit: PairLimit,
}

impl Job {
    /// Squared distances: what is searched, what needs no second look, and the cutoff.
    fn limits(&self) -> [f64; 3] {
        [self.ball.limit, (self.cutoff * (1.0 - SLACK)).powi(2), self.cutoff * self.cutoff]
    }
}

struct Pairs {
    i: Tensor,
    j: Tensor,
    shifts: Tensor,
    vectors: Tensor,
    count: Tensor,
}

impl Pairs {
    fn new(positions: &Cloud, length: usize) -> Result<Self> {
        let Cloud { dims, kind, device, .. } = *positions;
        Ok(Self {
            vectors: empty(&[length, dims], kind, device)?,
            shifts: empty(&[length, dims], Kind::Int, device)?,
            i: empty(&[length], Kind::Int64, device)?,
            j: empty(&[length], Kind::Int64, device)?,
            count: empty(&[], Kind::Int64, device)?,
        })
    }
}

fn neighbor_list(call: &Call) -> Result<Vec<Tensor>> {
    let (cutoff, batch): (f64, Option<&Tensor>) = (call.get("cutoff")?, call.get("batch")?);
    ensure_length("cutoff", cutoff)?;
    let positions = Cloud::new("positions", call.get("positions")?)?;
    let Cloud { count, dims, kind, device, .. } = positions;
    batch.map_or(Ok(()), |batch| ensure_on(device, "positions", "batch", batch))?;
    let positions = positions.with_batch("batch", batch)?;
    let max_pairs = match call.get::<Option<i64>>("max_pairs")? {
        Some(most) if most as u64 > MAX_PAIRS => {
            bail!("max_pairs must be from 0 to {MAX_PAIRS}, got {most}")
        }
        most => most.map(|most| most as usize),
    };
    let mut limit = PairLimit::new(MAX_PAIRS, 16 + dims * (4 + kind.elt_size_in_bytes()), device);
    if let Some(length) = max_pairs {
        limit.check(length as u64)?;
        limit = PairLimit::of_count(MAX_PAIRS);
    }
    let mut job = Job {
        lattices: Lattices::new(call, &positions)?,
        positions,
        cutoff,
        ball: Ball::new::<f64>((cutoff * (1.0 + SLACK)).min(f64::MAX), Metric::L2, true),
        copies: if call.get("half")? { 1 } else { 2 },
        atoms: empty(&[count, size_of::<Atom>() / 8], Kind::Double, device)?,
        limit,
    };

    let mut wrapped = empty(&[count, dims], Kind::Double, device)?;
    let launches = if device == Device::Cpu {
        let fault = with_real!(job.positions, cpu::wrap(&mut job, &mut wrapped))?;
        ensure!(fault == 0, describe_fault(fault, &job));
        None
    } else {
        Some(cuda::wrap(&job, &wrapped)?)
    };
    let wrapped = Cloud::new("positions", &wrapped)?.with_batch("batch", batch)?;
    let cells = Cells::build(&wrapped, job.ball.reach)?;
    let pairs = match launches {
        Some(launches) => launches.list(&job, &cells, max_pairs)?,
        None => cpu::list(&job, &cells, max_pairs)?,
    };
    Ok(vec![pairs.i, pairs.j, pairs.shifts, pairs.vectors, pairs.count])
}
