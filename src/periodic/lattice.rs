//! Lattices, and where an atom lies in one. `kernels/periodic/lattice.cuh` is the same on the GPU.

use anyhow::{Result, bail, ensure};
use bytemuck::{Pod, Zeroable};
use tch::{Device, Kind, Tensor};

use super::Job;
use crate::cuda::{kernel_struct, shared_constants};
use crate::points::{Cloud, MAX_POINTS, is_finite};
use crate::torch::{Call, TensorExt, ensure_on};

shared_constants! {
    /// The most images of a cell that may lie within the cutoff of it.
    const MAX_IMAGES: u32 = 1 << 20;
    /// The most cells between an atom and the origin, which keeps every shift within int32.
    const MAX_WRAPS: u32 = 1_000_000_000;
    /// The largest length, in cutoffs, that wrapping may meet.
    const MAX_CUTOFFS: u64 = 1 << 36;
    /// Rows are dependent if their directions span less than the inverse of this volume.
    const MAX_SKEW: u64 = 1 << 40;

    /// A fault is one of these, plus the complement of the atom's or cell's 32-bit number. The
    /// greatest is reported, so it is the same on every run.
    const FAR_ATOM: u64 = 1 << 32;
    pub const NO_CELL: u64 = 2 << 32;
    const WIDE_CELL: u64 = 3 << 32;
    const THIN_CELL: u64 = 4 << 32;
    const SINGULAR_CELL: u64 = 5 << 32;
    const CELL_NOT_FINITE: u64 = 6 << 32;
}

pub fn fault_at(kind: u64, number: usize) -> u64 {
    kind | u64::from(!(number as u32))
}

pub(super) fn describe_fault(fault: u64, job: &Job) -> String {
    let (number, cutoff, dims) = (!(fault as u32), job.cutoff, job.positions.dims as i64);
    let cell = || {
        let rows =
            job.lattices.cells.f_get(number.into())?.f_narrow(0, 0, dims)?.f_narrow(1, 0, dims)?;
        let item =
            if job.lattices.is_per_item { format!(" for item {number}") } else { String::new() };
        anyhow::Ok(format!("{:?}{item}", Vec::<Vec<f64>>::try_from(rows.f_contiguous()?)?))
    };
    let cell = || cell().unwrap_or_default();
    match fault >> 32 << 32 {
        FAR_ATOM => format!(
            "positions must lie within {MAX_WRAPS} cells of the origin, and they and cell within \
             {MAX_CUTOFFS} cutoffs (fewer if it is skewed), got atom {number} beyond that"
        ),
        NO_CELL => format!(
            "batch must be at least 0 and below the number of cells, {}, got another item for atom {number}",
            job.lattices.count
        ),
        WIDE_CELL => format!(
            "cell must have edges within {MAX_CUTOFFS} times the cutoff, {cutoff:e} (fewer if it \
             is skewed), got {}",
            cell()
        ),
        THIN_CELL => format!(
            "cell must have at most {MAX_IMAGES} periodic images within the cutoff, {cutoff}, got \
             one that is too small or nearly singular: {}",
            cell()
        ),
        SINGULAR_CELL => {
            format!("cell must not be singular along its periodic axes, got {}", cell())
        }
        _ => format!("cell must be finite, got {}", cell()),
    }
}

/// The arguments `cell` and `pbc`, in three dimensions.
pub struct Lattices {
    /// Float64 `[count, 3, 3]`.
    pub cells: Tensor,
    /// Bool `[count, 3]`, if the flags came as a tensor.
    pub flags: Option<Tensor>,
    /// Otherwise a bit for each periodic axis.
    pub axes: u32,
    pub count: usize,
    /// Whether an atom's batch item selects its lattice.
    pub is_per_item: bool,
}

impl Lattices {
    pub fn new(call: &Call, positions: &Cloud) -> Result<Self> {
        let (dims, device) = (positions.dims as i64, positions.device);
        let (mut pbc, mut flags): (Vec<i64>, Option<&Tensor>) =
            (call.get::<&[i64]>("pbc")?.into(), call.get("pbc_tensor")?);
        if let Some(given) = flags {
            let shape = given.size();
            ensure!(given.dtype_name() == "bool", "pbc must be bool, got {}", given.dtype_name());
            ensure!(
                shape.len() <= 2 && shape.last().is_none_or(|&width| width == dims),
                "pbc must have shape [], [{dims}] or [B, {dims}], got {shape:?}"
            );
            if given.device() == Device::Cpu && shape.len() < 2 {
                (pbc, flags) = (given.f_reshape([-1])?.f_to_kind(Kind::Int64)?.try_into()?, None);
            } else {
                ensure_on(device, "positions", "pbc", given)?;
            }
        }
        ensure!(
            pbc.len() == 1 || pbc.len() == dims as usize,
            "pbc must be one flag or {dims}, got {}",
            pbc.len()
        );
        let Some(cell) = call.get::<Option<&Tensor>>("cell")? else {
            let cells = Tensor::f_zeros([1, 3, 3], (Kind::Double, device))?;
            return Ok(Self { cells, flags: None, axes: 0, count: 1, is_per_item: false });
        };
        let axes =
            (0..positions.dims).map(|axis| u32::from(pbc[axis % pbc.len()] != 0) << axis).sum();

        ensure_on(device, "positions", "cell", cell)?;
        ensure!(
            matches!(
                cell.f_kind(),
                Ok(Kind::Double
                    | Kind::Float
                    | Kind::Half
                    | Kind::BFloat16
                    | Kind::Int
                    | Kind::Int64)
            ),
            "cell must hold floats, int32 or int64, got {}",
            cell.dtype_name()
        );
        let cell_count = match cell.size()[..] {
            [rows, columns] if [rows, columns] == [dims; 2] => None,
            [count, rows, columns] if [rows, columns] == [dims; 2] => Some(count),
            _ => bail!(
                "cell must have shape [{dims}, {dims}] or [B, {dims}, {dims}], got {:?}",
                cell.size()
            ),
        };
        let flag_count = flags.filter(|flags| flags.dim() == 2).map(|flags| flags.size()[0]);
        let count = cell_count.or(flag_count).unwrap_or(1);
        ensure!(
            count as usize <= MAX_POINTS,
            "cell must have at most {MAX_POINTS} items, got {count}"
        );
        if let Some(rows) = flag_count {
            ensure!(rows == count, "pbc must have a row for each of the {count} cells, got {rows}");
        }
        ensure!(
            count == 1 || positions.is_batched(),
            "batch must be given with {count} cells, got None"
        );

        let in_3d = |tensor: Tensor, padding: &[i64]| match dims {
            3 => tensor.packed(),
            _ => tensor.f_constant_pad_nd(padding)?.packed(),
        };
        let cells = cell.f_to_kind(Kind::Double)?.f_expand([count, dims, dims], false)?;
        let flags = flags.map(|flags| in_3d(flags.f_expand([count, dims], false)?, &[0, 3 - dims]));
        Ok(Self {
            cells: in_3d(cells, &[0, 3 - dims, 0, 3 - dims])?,
            flags: flags.transpose()?,
            axes,
            count: count as usize,
            is_per_item: cell_count.or(flag_count).is_some(),
        })
    }
}

pub type Vector = [f64; 3];
/// One lattice vector in each row.
pub type Cell = [Vector; 3];

#[inline(always)]
pub fn dot(a: Vector, b: Vector) -> f64 {
    a[0] * b[0] + (a[1] * b[1] + a[2] * b[2])
}

#[inline(always)]
pub fn difference(a: Vector, b: Vector) -> Vector {
    [a[0] - b[0], a[1] - b[1], a[2] - b[2]]
}

fn cross(a: Vector, b: Vector) -> Vector {
    [(1, 2), (2, 0), (0, 1)].map(|(m, n)| a[m] * b[n] - a[n] * b[m])
}

fn norm(a: Vector) -> f64 {
    dot(a, a).sqrt()
}

/// `shift @ cell`.
#[inline(always)]
pub fn offset(cell: &Cell, shift: [i32; 3]) -> Vector {
    let shift = [shift[0].into(), shift[1].into(), shift[2].into()];
    let along = |axis: usize| dot(shift, [cell[0][axis], cell[1][axis], cell[2][axis]]);
    [along(0), along(1), along(2)]
}

kernel_struct! {
    #[derive(Default)]
    pub struct Atom {
        /// As given.
        pub position: [f64; 3],
        /// The whole cells that wrapping took away.
        pub wraps: [i32; 3],
        pub lattice: u32,
        /// Along each lattice vector, how many images of the cell it can reach, and the highest.
        /// An atom that is not finite reaches none.
        pub images: [u32; 3],
        pub last_image: [i32; 3],
    }
}

// SAFETY: it is numbers with no padding.
unsafe impl Zeroable for Atom {}
// SAFETY: as above.
unsafe impl Pod for Atom {}

impl Atom {
    pub fn image_count(&self) -> u32 {
        self.images.iter().product()
    }

    /// Image 0 is the cell itself, so that a warp's lanes do their largest search together.
    pub fn image(&self, mut number: u32) -> [i32; 3] {
        if number == 0 {
            return [0; 3];
        }
        [0, 1, 2].map(|axis| {
            let step = (number % self.images[axis]) as i32;
            number /= self.images[axis];
            if step > self.last_image[axis] { step - self.images[axis] as i32 } else { step }
        })
    }

    /// The shift and the vector to `other` in that image.
    #[inline(always)]
    pub fn towards(&self, other: &Self, image: [i32; 3], cell: &Cell) -> ([i32; 3], Vector) {
        let along = |axis: usize| image[axis] + self.wraps[axis] - other.wraps[axis];
        let shift = [along(0), along(1), along(2)];
        let apart = difference(other.position, self.position);
        if shift[0] | shift[1] | shift[2] == 0 {
            return (shift, apart);
        }
        let offset = offset(cell, shift);
        (shift, [apart[0] + offset[0], apart[1] + offset[1], apart[2] + offset[2]])
    }
}

pub struct Lattice {
    cell: Cell,
    /// A position's product with one of these is its fraction of that row. Zero on an open axis.
    duals: Cell,
    /// The periodic rows' lengths, and the search's reach as a fraction of each.
    lengths: Vector,
    reaches: Vector,
    longest: f64,
}

impl Lattice {
    /// An error is a kind of fault.
    pub fn new(cell: Cell, periodic: [bool; 3], reach: f64) -> Result<Self, u64> {
        if !cell.into_iter().all(is_finite) {
            return Err(CELL_NOT_FINITE);
        }
        let lengths = [0, 1, 2].map(|axis| if periodic[axis] { norm(cell[axis]) } else { 0.0 });
        let mut units = [0, 1, 2].map(|axis| cell[axis].map(|part| part / lengths[axis]));
        let (mut duals, mut volume) = (units, 1.0);
        if periodic.iter().filter(|&&flag| flag).count() > 1 {
            let normal =
                |units: &Cell, axis: usize| cross(units[(axis + 1) % 3], units[(axis + 2) % 3]);
            if let Some(open) = periodic.iter().position(|&flag| !flag) {
                let normal = normal(&units, open);
                units[open] = normal.map(|part| part / norm(normal));
            }
            duals = [0, 1, 2].map(|axis| normal(&units, axis));
            volume = dot(units[0], duals[0]);
        }
        let duals = [0, 1, 2].map(|axis| {
            duals[axis]
                .map(|part| if periodic[axis] { part / (volume * lengths[axis]) } else { 0.0 })
        });
        if !(volume.abs() * MAX_SKEW as f64 > 1.0 && duals.into_iter().all(is_finite)) {
            return Err(SINGULAR_CELL);
        }
        let reaches =
            [0, 1, 2].map(|axis| if periodic[axis] { norm(duals[axis]) * reach } else { 0.0 });
        if reaches.iter().map(|reach| 2.0 * reach.ceil() + 1.0).product::<f64>() > MAX_IMAGES.into()
        {
            return Err(THIN_CELL);
        }
        let longest = reach * volume.abs() * MAX_CUTOFFS as f64;
        if (0..3).any(|axis| (reaches[axis] + 1.0) * lengths[axis] > longest) {
            return Err(WIDE_CELL);
        }
        Ok(Self { cell, duals, lengths, reaches, longest })
    }

    /// The atom at a finite position, and its wrapped position.
    pub fn wrap(&self, position: Vector, lattice: u32) -> Result<(Atom, Vector), u64> {
        let mut atom = Atom { position, lattice, images: [1; 3], ..Atom::default() };
        for axis in (0..3).filter(|&axis| self.lengths[axis] > 0.0) {
            let (fraction, reach) = (dot(position, self.duals[axis]), self.reaches[axis]);
            let wraps = fraction.floor();
            let length = norm(position) + (wraps.abs() + reach + 1.0) * self.lengths[axis];
            if !(wraps.abs() <= MAX_WRAPS.into() && length <= self.longest) {
                return Err(FAR_ATOM);
            }
            // The other atoms' fractions are from 0 to 1.
            let first = (fraction - wraps - reach - 1.0).ceil().min(0.0) as i32;
            let last = (fraction - wraps + reach).floor() as i32;
            (atom.wraps[axis], atom.last_image[axis]) = (wraps as i32, last);
            atom.images[axis] = (last - first + 1) as u32;
        }
        Ok((atom, difference(position, offset(&self.cell, atom.wraps))))
    }
}
