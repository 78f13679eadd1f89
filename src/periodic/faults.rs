//! What is wrong with a box, an atom or a type. A GPU reports it as one number.

use super::Periodic;
use super::lattice::*;

pub fn fault_at(kind: u64, number: usize) -> u64 {
    kind | u64::from(!(number as u32))
}

pub fn describe(fault: u64, space: &Periodic) -> String {
    let Periodic { names, boxes, cutoff, .. } = space;
    let (number, dims, length) = (!(fault as u32), space.points.wrapped.dims as i64, names.cutoff);
    let (positions, batch, atom) = match fault & OF_QUERIES {
        0 => (names.positions, "batch", names.atom),
        _ => ("queries", "query_batch", "query"),
    };
    let basis = || {
        let rows = boxes.bases.as_ref()?.f_get(number.into()).ok()?.f_narrow(0, 0, dims).ok()?;
        let rows = rows.f_narrow(1, 0, dims).ok()?.f_to_kind(tch::Kind::Double).ok()?;
        let item = if boxes.is_per_item { format!(" for item {number}") } else { String::new() };
        Some(format!("{:?}{item}", Vec::<Vec<f64>>::try_from(rows.f_contiguous().ok()?).ok()?))
    };
    let (basis, types) = (|| basis().unwrap_or_default(), space.types.as_ref());
    let type_count = types.map_or(0, |types| types.count as i64);
    match fault >> 33 << 33 {
        FAR_ATOM => format!(
            "{positions} must lie within {MAX_WRAPS} cells of the origin, and they and cell within \
             {MAX_CUTOFFS} times the {length} (fewer if it is skewed), got {atom} {number} beyond \
             that: wrap it, or give cell in a less skewed basis"
        ),
        BAD_TYPE => {
            let kind = types.and_then(|types| types.of_atoms.f_int64_value(&[number.into()]).ok());
            let (last, kind) = (type_count - 1, kind.unwrap_or_default());
            format!(
                "types must be from 0 to {last}, as type_cutoffs has rows, got {kind} for atom {number}"
            )
        }
        NO_LATTICE => format!(
            "{batch} must be at least 0 and below the number of cells, {}, got another item for \
             {atom} {number}",
            boxes.count
        ),
        BAD_TYPE_CUTOFF => {
            let (row, column) = (i64::from(number) / type_count, i64::from(number) % type_count);
            let [ours, mirrored] = [[row, column], [column, row]].map(|at| {
                types.and_then(|types| types.cutoffs.f_double_value(&at).ok()).unwrap_or_default()
            });
            format!(
                "type_cutoffs must be symmetric, and not negative or NaN, got {ours} at \
                 [{row}, {column}] and {mirrored} at [{column}, {row}]"
            )
        }
        WIDE_BOX => format!(
            "cell must have edges within {MAX_CUTOFFS} times the {length}, {cutoff:e} (fewer if it \
             is skewed), got {}",
            basis()
        ),
        SKEWED_BASIS => format!(
            "cell must reach the images within the {length} in at most {MAX_IMAGE_SHIFT} of each \
             row, for shifts to fit int32, got one that is nearly singular: {}",
            basis()
        ),
        THIN_BOX => format!(
            "cell must have at most {MAX_IMAGES} periodic images within the {length}, {cutoff}, got \
             one that is too small, too skewed or nearly singular: {}",
            basis()
        ),
        SINGULAR_BASIS => {
            format!("cell must not be singular along its periodic axes, got {}", basis())
        }
        _ => format!("cell must be finite, got {}", basis()),
    }
}
