//! Periodic boxes as the space of a walk.
//!
//! Atoms are wrapped into their box and sorted once. A query then has a view from every image of
//! itself that can reach the box. No ghost atoms are made, so all memory follows from the arguments'
//! shapes, and the host need not see the lattice.
//!
//! Wrapping rounds. So the walk reaches a little past the cutoff, and a pair close to it is decided
//! on the positions as given, by a formula that gives its mirror the same length.

use anyhow::Result;
use tch::{Kind, Tensor};

use super::arguments::{Boxes, Types};
use super::lattice::{Atom, Lattice, difference, dot, offset};
use super::{faults, wrap};
use crate::cells::Cells;
use crate::cpu::prefetch;
use crate::cuda::{DevicePtr, kernel_struct};
use crate::points::{Cloud, Real};
use crate::torch::{Call, TensorExt, empty};
use crate::walk::cpu::{Coordinate, HostSpace, NO_SLOT, Query};
use crate::walk::{self, Ball, Exclude, Metric, Space, Walk};

/// The share of the cutoff that wrapping may be off by. `lattice::MAX_CUTOFFS` keeps it so.
const SLACK: f64 = 1.0 / 4096.0;

/// What a call names its points, one of them, and its length.
#[derive(Clone, Copy)]
pub struct Names {
    pub positions: &'static str,
    pub atom: &'static str,
    pub cutoff: &'static str,
}

pub const OF_ATOMS: Names = Names { positions: "positions", atom: "atom", cutoff: "cutoff" };
pub const OF_POINTS: Names = Names { positions: "points", atom: "point", cutoff: "radius" };

/// A cloud in its boxes.
pub struct Wrapped {
    /// An [`Atom`] for each position.
    pub atoms: Tensor,
    pub wrapped: Cloud,
    /// Where the cells store each. Queries have none.
    pub places: Option<Cloud>,
}

pub struct Periodic {
    pub(super) names: Names,
    pub(super) boxes: Boxes,
    pub(super) types: Option<Types>,
    pub(super) cutoff: f64,
    /// The neighbourhood that is searched.
    pub(super) ball: Ball,
    /// A [`Lattice`] for each box, and then a word for a GPU's fault.
    pub(super) lattices: Tensor,
    pub(super) points: Wrapped,
    pub(super) queries: Option<Wrapped>,
}

impl Periodic {
    /// Reads `cell` and `pbc`. The length is checked already.
    pub fn new(call: &Call, names: Names, points: &Cloud, queries: Option<&Cloud>) -> Result<Self> {
        Self::with_types(call, names, (points, queries), None)
    }

    pub(super) fn with_types(
        call: &Call,
        names: Names,
        (points, queries): (&Cloud, Option<&Cloud>),
        types: Option<Types>,
    ) -> Result<Self> {
        let (cutoff, boxes): (f64, _) =
            (call.get(names.cutoff)?, Boxes::new(call, names.positions, points)?);
        let ball = Ball::new::<f64>((cutoff * (1.0 + SLACK)).min(f64::MAX), Metric::L2, true);
        let mut lattices =
            empty(&[boxes.count * size_of::<Lattice>() / 8 + 1], Kind::Int64, points.device)?;
        wrap::reduce_lattices(&boxes, points.dims, ball.reach, &mut lattices)?;
        let wrapping = wrap::Wrapping { boxes: &boxes, lattices: &lattices, types: types.as_ref() };
        let (points, fault) = wrapping.wrap(points, false)?;
        let queries = queries.map(|queries| wrapping.wrap(queries, true)).transpose()?;
        let fault = queries.as_ref().map_or(fault, |queries| fault.max(queries.1));
        let queries = queries.map(|queries| queries.0);
        let space = Self { names, boxes, types, cutoff, ball, lattices, points, queries };
        anyhow::ensure!(fault == 0, faults::describe(fault, &space));
        Ok(space)
    }

    pub fn walk<R>(
        &self,
        exclude: Exclude,
        sink: impl FnOnce(&Walk<Cells, Self>) -> Result<R>,
    ) -> Result<R> {
        let Wrapped { wrapped, places, .. } = &self.points;
        let cells = Cells::build_at(wrapped, places.as_ref().unwrap_or(wrapped), self.ball.reach)?;
        let queries = self.queries.as_ref().map(|queries| &queries.wrapped);
        sink(&Walk::new((&cells, self), queries, self.ball, exclude)?)
    }

    fn query_atoms(&self) -> &Tensor {
        &self.queries.as_ref().unwrap_or(&self.points).atoms
    }

    pub(super) fn as_slices(&self) -> Result<HostPeriodic<'_>> {
        Ok(HostPeriodic {
            atoms: self.points.atoms.as_slice()?,
            queries: self.query_atoms().as_slice()?,
            lattices: wrap::host_lattices(&self.lattices)?,
            type_cutoffs: self
                .types
                .as_ref()
                .map_or(Ok(&[][..]), |types| types.cutoffs.as_slice())?,
            type_count: self.types.as_ref().map_or(0, |types| types.count),
            cutoff: self.cutoff,
        })
    }
}

impl Space for Periodic {
    type OnGpu = DevicePeriodic;

    fn on_cpu<T: Coordinate>(&self) -> Result<Option<Box<dyn HostSpace<T> + '_>>> {
        Ok(Some(Box::new(self.as_slices()?)))
    }

    fn on_gpu(&self) -> DevicePeriodic {
        let lattices = DevicePtr::<Lattice>::of(&self.lattices);
        DevicePeriodic {
            atoms: DevicePtr::of(&self.points.atoms),
            queries: DevicePtr::of(self.query_atoms()),
            lattices,
            fault: lattices.offset(self.boxes.count),
            type_cutoffs: DevicePtr::of_optional(self.types.as_ref().map(|types| &types.cutoffs)),
            cutoff: self.cutoff,
            slack: self.cutoff * SLACK,
            type_count: self.types.as_ref().map_or(0, |types| types.count as u32),
        }
    }

    fn certain(&self) -> f64 {
        // Below the square, which may have underflowed or overflowed.
        if self.types.is_some() { -1.0 } else { (self.cutoff * (1.0 - SLACK)).powi(2).next_down() }
    }

    fn describe_fault(&self, fault: u64) -> Option<String> {
        Some(faults::describe(fault, self))
    }
}

pub struct HostPeriodic<'a> {
    pub atoms: &'a [Atom],
    pub queries: &'a [Atom],
    pub lattices: &'a [Lattice],
    type_cutoffs: &'a [f64],
    type_count: usize,
    cutoff: f64,
}

impl<T: Real> HostSpace<T> for HostPeriodic<'_> {
    fn views(&self, query: &Query<T>, halves: bool) -> u32 {
        // Of a pair and its mirror, one lies in a positive image or leads to a later slot.
        let atom = &self.queries[query.index];
        atom.image_count() - if halves { atom.home } else { 0 }
    }

    fn prepare(&self, index: usize) {
        prefetch(self.queries, index);
    }

    fn look(&self, view: u32, query: &mut Query<T>) {
        let atom = &self.queries[query.index];
        query.is_lumped = atom.is_lumped != 0;
        if view > 0 {
            let lattice = &self.lattices[atom.lattice as usize];
            let image = atom.image(lattice, view);
            query.point =
                difference(query.point.map(T::widened), offset(&lattice.basis, image)).map(T::of);
            (query.view, query.own_slot, query.first_slot) = (view, NO_SLOT, 0);
            query.least_index -= u32::from(image > [0; 3]);
        }
    }

    fn shift_to(&self, query: &Query<T>, index: usize) -> [i32; 3] {
        let atom = &self.queries[query.index];
        let lattice = &self.lattices[atom.lattice as usize];
        atom.towards(
            &self.atoms[index].as_neighbor(index),
            atom.image(lattice, query.view),
            &lattice.basis,
        )
        .0
    }

    fn confirm(&self, query: &Query<T>, _: T, index: usize) -> bool {
        let (atom, other) = (&self.queries[query.index], &self.atoms[index]);
        let lattice = &self.lattices[atom.lattice as usize];
        let of_types =
            self.type_cutoffs.get(atom.kind as usize * self.type_count + other.kind as usize);
        let cutoff = of_types.map_or(self.cutoff, |cutoff| cutoff.min(self.cutoff));
        let (_, vector) = atom.towards(
            &other.as_neighbor(index),
            atom.image(lattice, query.view),
            &lattice.basis,
        );
        dot(vector, vector) < cutoff * cutoff
    }
}

kernel_struct! {
    pub struct DevicePeriodic {
        atoms: DevicePtr<Atom>,
        queries: DevicePtr<Atom>,
        lattices: DevicePtr<Lattice>,
        fault: DevicePtr<u64>,
        /// Null without types.
        type_cutoffs: DevicePtr<f64>,
        cutoff: f64,
        slack: f64,
        type_count: u32,
    }
}

impl walk::cuda::Part for DevicePeriodic {
    const FILE: &str = "periodic/space.cuh";
}

impl walk::cuda::SpaceOnGpu for DevicePeriodic {
    const HAS_VIEWS: bool = true;
    const SAMPLES: &[&[u32]] = &[&[64, Metric::L2 as u32, 1, Exclude::Mirrors as u32, 1, 0, 0]];
}

/// A call that never waits cannot raise on a GPU, so there a fault gives `flag` everywhere.
pub fn flagged((result, is_faulty): (Tensor, Option<Tensor>), flag: i64) -> Result<Tensor> {
    let Some(is_faulty) = is_faulty else { return Ok(result) };
    Ok(result.f_masked_fill_tensor(&is_faulty, &crate::torch::number(flag)?)?)
}
