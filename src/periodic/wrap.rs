//! Reducing the lattices and wrapping the atoms, on either device.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use super::arguments::{Boxes, Types};
use super::faults::fault_at;
use super::lattice::{Atom, BAD_TYPE, BAD_TYPE_CUTOFF, Basis, Lattice, NO_LATTICE, OF_QUERIES};
use super::space::Wrapped;
use crate::cpu::{Workers, vectorized};
use crate::cuda::{DevicePtr, Grid, Program, Stream, kernel_struct, kernels, shared_constants};
use crate::points::{Cloud, DeviceCloud, Real, is_finite, with_real};
use crate::torch::{TensorExt, empty};

/// The atoms or lattices of one task on the CPU.
const TASK: usize = 2048;

pub fn host_lattices(words: &Tensor) -> Result<&[Lattice]> {
    let words: &[u64] = words.as_slice()?;
    Ok(bytemuck::cast_slice(&words[..words.len() - 1]))
}

/// Writes a [`Lattice`] for each box to `words`. On a GPU, it also zeroes the fault after them.
pub fn reduce_lattices(boxes: &Boxes, dims: usize, reach: f64, words: &mut Tensor) -> Result<()> {
    if words.place() != Device::Cpu {
        let lattices = DevicePtr::<Lattice>::of(words);
        let job = ReduceLattices {
            bases: DevicePtr::of_optional(boxes.bases.as_ref()),
            flags: DevicePtr::of_optional(boxes.flags.as_ref()),
            lattices,
            fault: lattices.offset(boxes.count),
            reach,
            count: boxes.count as u32,
            dims: dims as u32,
            axes: boxes.axes,
            may_lump: boxes.may_lump,
            is_double: boxes.bases.as_ref().is_some_and(|bases| bases.element_bytes() == 8),
        };
        let grid = Grid::covering(boxes.count.max(1), THREADS);
        return Stream::current(words.place())?.load(&PROGRAM, &[])?.launch(
            reduce_each_lattice,
            grid,
            job,
        );
    }
    let bases = boxes.bases.as_ref().map(|bases| bases.f_to_kind(Kind::Double)).transpose()?;
    let bases: &[Basis] = bases.as_ref().map_or(Ok(&[][..]), TensorExt::as_slice)?;
    let flags: &[[u8; 3]] = boxes.flags.as_ref().map_or(Ok(&[][..]), TensorExt::as_slice)?;
    let (words, axes) = (words.as_mut_slice::<u64>()?, [1, 2, 4].map(|bit| boxes.axes as u8 & bit));
    let may_lump = boxes.may_lump;
    let lattices: &mut [Lattice] =
        bytemuck::cast_slice_mut(words.split_last_mut().map_or(&mut [], |it| it.1));
    Workers::new(boxes.count > TASK).for_each(
        lattices.chunks_mut(TASK).enumerate(),
        |(task, lattices)| {
            for (number, lattice) in (task * TASK..).zip(lattices) {
                let periodic = flags.get(number).unwrap_or(&axes).map(|flag| flag != 0);
                *lattice = Lattice::new(
                    bases.get(number).copied().unwrap_or_default(),
                    periodic,
                    (dims, may_lump),
                    reach,
                );
            }
        },
    );
    Ok(())
}

pub struct Wrapping<'a> {
    pub boxes: &'a Boxes,
    pub lattices: &'a Tensor,
    pub types: Option<&'a Types>,
}

impl Wrapping<'_> {
    /// Also returns the CPU's fault, or zero.
    pub fn wrap(&self, cloud: &Cloud, are_queries: bool) -> Result<(Wrapped, u64)> {
        let Cloud { count, dims, device, .. } = *cloud;
        let mut atoms = empty(&[count, size_of::<Atom>() / 8], Kind::Double, device)?;
        let mut wrapped = empty(&[count, dims], Kind::Double, device)?;
        let may_lump = !are_queries && self.boxes.may_lump;
        let mut places = empty(&[if may_lump { count } else { 0 }, dims], Kind::Double, device)?;
        let of_queries = if are_queries { OF_QUERIES } else { 0 };
        let fault = if device == Device::Cpu {
            let results =
                (atoms.as_mut_slice()?, [wrapped.as_mut_slice()?, places.as_mut_slice()?]);
            with_real!(cloud, on_cpu(self, cloud, of_queries, results))?
        } else {
            let (lattices, type_count) =
                (DevicePtr::<Lattice>::of(self.lattices), self.types.map_or(0, |it| it.count));
            let job = WrapAtoms {
                positions: cloud.on_gpu(),
                lattices,
                fault: lattices.offset(self.boxes.count),
                types: DevicePtr::of_optional(self.types.map(|types| &types.of_atoms)),
                type_cutoffs: DevicePtr::of_optional(self.types.map(|types| &types.cutoffs)),
                atoms: DevicePtr::of(&atoms),
                wrapped: DevicePtr::of(&wrapped),
                places: DevicePtr::of_optional(may_lump.then_some(&places)),
                of_queries,
                lattice_count: self.boxes.count as u32,
                type_count: type_count as u32,
                is_per_item: self.boxes.is_per_item,
                is_double: cloud.is_double(),
            };
            let grid =
                Grid::covering(count.max(self.boxes.count).max(type_count * type_count), THREADS);
            Stream::current(device)?.load(&PROGRAM, &[])?.launch_early(wrap_atoms, grid, job)?;
            0
        };
        let places = may_lump.then(|| cloud.moved_to(places));
        Ok((Wrapped { atoms, wrapped: cloud.moved_to(wrapped), places }, fault))
    }
}

fn on_cpu<T: Real>(
    wrapping: &Wrapping,
    cloud: &Cloud,
    of_queries: u64,
    (atoms, [wrapped, places]): (&mut [Atom], [&mut [f64]; 2]),
) -> Result<u64> {
    let (lattices, is_per_item) = (host_lattices(wrapping.lattices)?, wrapping.boxes.is_per_item);
    let (types, cutoffs, type_count): (&[u64], &[f64], _) = match wrapping.types {
        Some(types) => (types.of_atoms.as_slice()?, types.cutoffs.as_slice()?, types.count),
        None => (&[], &[], 1),
    };
    let mirrored = |entry: usize| cutoffs[entry % type_count * type_count + entry / type_count];
    let bad_cutoff =
        (0..cutoffs.len()).find(|&it| !(cutoffs[it] >= 0.0 && cutoffs[it] == mirrored(it)));
    let faults = lattices.iter().enumerate().filter(|(_, lattice)| lattice.fault != 0);
    let faults = faults.map(|(number, lattice)| fault_at(lattice.fault, number));
    if let Some(fault) =
        faults.chain(bad_cutoff.map(|entry| fault_at(BAD_TYPE_CUTOFF, entry))).max()
    {
        return Ok(fault);
    }

    let (dims, cloud, fault) = (cloud.dims, cloud.on_cpu::<T>()?, AtomicU64::new(0));
    let nowhere = (Atom::default(), [f64::NAN; 3]);
    let place = |index: usize| {
        let (position, number) =
            (cloud.point(index).map(T::widened), if is_per_item { cloud.item(index) } else { 0 });
        let lattice = lattices.get(number as usize).ok_or(NO_LATTICE)?;
        let kind = Some(types.get(index).copied().unwrap_or(0))
            .filter(|&it| it < type_count as u64)
            .ok_or(BAD_TYPE)?;
        if !is_finite(position) {
            return Ok(nowhere);
        }
        let (mut atom, point) = lattice.wrap(position)?;
        (atom.lattice, atom.kind) = (number as u32, kind as u32);
        Ok((atom, point))
    };
    let workers = Workers::new(atoms.len() > 2 * TASK);
    let places = places.chunks_mut(TASK * dims).chain(std::iter::repeat_with(Default::default));
    let tasks = atoms.chunks_mut(TASK).zip(wrapped.chunks_mut(TASK * dims)).zip(places);
    workers.for_each(tasks.enumerate(), |(task, ((atoms, wrapped), places))| {
        let mut places = places.chunks_mut(dims);
        let rows = (task * TASK..).zip(atoms).zip(wrapped.chunks_mut(dims));
        // The baseline has no instruction that rounds.
        vectorized(
            #[inline(always)]
            || {
                for ((index, atom), wrapped) in rows {
                    let (placed, point) = place(index).unwrap_or_else(|kind: u64| {
                        fault.fetch_max(fault_at(kind | of_queries, index), Relaxed);
                        nowhere
                    });
                    *atom = placed;
                    write_axes(wrapped, point);
                    let place = places.next().unwrap_or_default();
                    write_axes(place, if placed.is_lumped == 0 { point } else { [0.0; 3] });
                }
            },
        );
    });
    Ok(fault.into_inner())
}

/// A copy of an unknown length would be a call.
#[inline(always)]
fn write_axes(to: &mut [f64], point: [f64; 3]) {
    for (axis, value) in point.into_iter().enumerate() {
        if let Some(to) = to.get_mut(axis) {
            *to = value;
        }
    }
}

kernel_struct! {
    struct ReduceLattices {
        /// Either may be null.
        bases: DevicePtr<u8>,
        flags: DevicePtr<u8>,
        lattices: DevicePtr<Lattice>,
        fault: DevicePtr<u64>,
        reach: f64,
        count: u32,
        dims: u32,
        axes: u32,
        may_lump: bool,
        is_double: bool,
    }
}

kernel_struct! {
    struct WrapAtoms {
        positions: DeviceCloud,
        lattices: DevicePtr<Lattice>,
        fault: DevicePtr<u64>,
        /// Null without types.
        types: DevicePtr<i64>,
        type_cutoffs: DevicePtr<f64>,
        atoms: DevicePtr<Atom>,
        wrapped: DevicePtr<f64>,
        /// May be null.
        places: DevicePtr<f64>,
        of_queries: u64,
        lattice_count: u32,
        type_count: u32,
        is_per_item: bool,
        is_double: bool,
    }
}

shared_constants! {
    const THREADS: u32 = 64;
}

kernels! {
    reduce_each_lattice(ReduceLattices);
    wrap_atoms(WrapAtoms);
}

pub static PROGRAM: Program = Program {
    files: &["periodic/wrap.cu"],
    settings: &[],
    samples: &[&[]],
    declares: &[constants, kernels],
};
