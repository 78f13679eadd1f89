//! The arguments that describe periodic boxes and types.

use anyhow::{Result, bail, ensure};
use tch::{Device, Kind, Tensor};

use crate::points::{Cloud, MAX_POINTS};
use crate::torch::{Call, TensorExt, ensure_on};

const FEW_ATOMS: usize = 256;
/// A table of this many types has 2^30 cutoffs.
const MAX_TYPES: i64 = 1 << 15;

/// The arguments `cell` and `pbc`, in three dimensions.
pub struct Boxes {
    /// Float32 or float64 `[count, 3, 3]`, or none if all axes are open.
    pub bases: Option<Tensor>,
    /// Bool `[count, 3]`, if the flags came as a tensor.
    pub flags: Option<Tensor>,
    /// Otherwise a bit for each periodic axis.
    pub axes: u32,
    pub count: usize,
    /// Whether an atom's batch item selects its lattice.
    pub is_per_item: bool,
    /// Whether the boxes have few enough atoms, on average, to lump the small ones.
    pub may_lump: bool,
}

impl Boxes {
    pub fn new(call: &Call, name: &str, positions: &Cloud) -> Result<Self> {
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
                ensure_on(device, name, "pbc", given)?;
            }
        }
        ensure!(
            pbc.len() == 1 || pbc.len() == dims as usize,
            "pbc must be one flag or {dims}, got {}",
            pbc.len()
        );
        let Some(cell) = call.get::<Option<&Tensor>>("cell")? else {
            return Ok(Self {
                bases: None,
                flags: None,
                axes: 0,
                count: 1,
                is_per_item: false,
                may_lump: false,
            });
        };
        let axes =
            (0..positions.dims).map(|axis| u32::from(pbc[axis % pbc.len()] != 0) << axis).sum();

        ensure_on(device, name, "cell", cell)?;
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
        let given_count = match cell.size()[..] {
            [rows, columns] if [rows, columns] == [dims; 2] => None,
            [count, rows, columns] if [rows, columns] == [dims; 2] => Some(count),
            _ => bail!(
                "cell must have shape [{dims}, {dims}] or [B, {dims}, {dims}], got {:?}",
                cell.size()
            ),
        };
        let flag_count = flags.filter(|flags| flags.dim() == 2).map(|flags| flags.size()[0]);
        let count = given_count.or(flag_count).unwrap_or(1);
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
        let kind = if cell.kind() == Kind::Float { Kind::Float } else { Kind::Double };
        let bases = cell.f_to_kind(kind)?.f_expand([count, dims, dims], false)?;
        let flags = flags.map(|flags| in_3d(flags.f_expand([count, dims], false)?, &[0, 3 - dims]));
        Ok(Self {
            bases: Some(in_3d(bases, &[0, 3 - dims, 0, 3 - dims])?),
            flags: flags.transpose()?,
            axes,
            count: count as usize,
            may_lump: positions.count <= FEW_ATOMS * count as usize,
            is_per_item: given_count.or(flag_count).is_some() && positions.is_batched(),
        })
    }
}

/// The arguments `types` and `type_cutoffs`. Their values are checked as the atoms are wrapped.
pub struct Types {
    /// Int64 `[N]`.
    pub of_atoms: Tensor,
    /// Float64 `[count, count]`.
    pub cutoffs: Tensor,
    pub count: usize,
}

impl Types {
    pub fn new(call: &Call, positions: &Cloud) -> Result<Option<Self>> {
        let (types, cutoffs): (&Tensor, &Tensor) =
            match (call.get("types")?, call.get("type_cutoffs")?) {
                (None, None) => return Ok(None),
                (Some(types), Some(cutoffs)) => (types, cutoffs),
                (types, _) => bail!(
                    "types and type_cutoffs must both be given or neither, got only {}",
                    if types.is_some() { "types" } else { "type_cutoffs" }
                ),
            };
        ensure_on(positions.device, "positions", "types", types)?;
        ensure_on(positions.device, "positions", "type_cutoffs", cutoffs)?;
        let (atoms, dtype) = (positions.count as i64, types.dtype_name());
        ensure!(
            types.shape() == [atoms],
            "types must have shape [{atoms}], got {:?}",
            types.shape()
        );
        ensure!(
            matches!(dtype, "uint8" | "int8" | "int16" | "int32" | "int64"),
            "types must be integers, got {dtype}"
        );
        let count = match *cutoffs.shape() {
            [rows @ 0..=MAX_TYPES, columns] if rows == columns => rows as usize,
            _ => bail!(
                "type_cutoffs must have shape [T, T] with T at most {MAX_TYPES}, got {:?}",
                cutoffs.shape()
            ),
        };
        let dtype = cutoffs.dtype_name();
        ensure!(
            matches!(dtype, "float16" | "bfloat16" | "float32" | "float64"),
            "type_cutoffs must be floats, got {dtype}"
        );
        Ok(Some(Self {
            of_atoms: types.f_to_kind(Kind::Int64)?.packed()?,
            cutoffs: cutoffs.f_to_kind(Kind::Double)?.packed()?,
            count,
        }))
    }
}
