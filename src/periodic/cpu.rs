//! The passes on the CPU. A task takes consecutive slots, and fills one stretch of the list.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use super::lattice::{Atom, Cell, Lattice, NO_CELL, difference, dot, fault_at, offset};
use super::{Job, Pairs};
use crate::cpu::Workers;
use crate::points::{Real, is_finite, with_real};
use crate::search::cpu::{Query, REPORT_PAIRS, Run, Runs, Scanner, Test};
use crate::search::records::{HostRecords, index_of, point_of};
use crate::search::{Cells, Metric, PairLimit, Source};
use crate::torch::{TensorExt, empty};

/// Fills the job's atoms and `wrapped`, and returns the fault or zero.
pub(super) fn wrap<T: Real>(job: &mut Job, wrapped: &mut Tensor) -> Result<u64> {
    const TASK: usize = 4096;
    let Job { positions, lattices, atoms, ball, .. } = job;
    let (cloud, dims, is_per_item) =
        (positions.on_cpu::<T>()?, positions.dims, lattices.is_per_item);
    let (cells, axes): (&[Cell], _) = (lattices.cells.as_slice()?, lattices.axes);
    let flags: &[[u8; 3]] = lattices.flags.as_ref().map_or(Ok(&[][..]), TensorExt::as_slice)?;
    let lattice = |number: usize| {
        let periodic = flags.get(number).copied().unwrap_or([1, 2, 4].map(|bit| axes as u8 & bit));
        Lattice::new(cells[number], periodic.map(|flag| flag != 0), ball.reach)
    };
    let faults =
        (0..cells.len()).filter_map(|number| Some(fault_at(lattice(number).err()?, number)));
    if let Some(fault) = faults.max() {
        return Ok(fault);
    }

    let fault = AtomicU64::new(0);
    let tasks = atoms
        .as_mut_slice::<Atom>()?
        .chunks_mut(TASK)
        .zip(wrapped.as_mut_slice::<f64>()?.chunks_mut(TASK * dims));
    Workers::new(positions.count > 2 * TASK)?.for_each(
        tasks.enumerate(),
        |(task, (atoms, wrapped))| {
            let mut latest = (usize::MAX, Err(NO_CELL));
            for ((index, atom), wrapped) in (task * TASK..).zip(atoms).zip(wrapped.chunks_mut(dims))
            {
                let position = cloud.point(index).map(T::widened);
                let number = if is_per_item { cloud.item(index) as usize } else { 0 };
                if number != latest.0 {
                    latest =
                        (number, if number < cells.len() { lattice(number) } else { Err(NO_CELL) });
                }
                let nowhere = (Atom::default(), [f64::NAN; 3]);
                let placed = match &latest.1 {
                    Ok(lattice) if is_finite(position) => lattice.wrap(position, number as u32),
                    Ok(_) => Ok(nowhere),
                    Err(kind) => Err(*kind),
                };
                let (placed, point) = placed.unwrap_or_else(|kind| {
                    fault.fetch_max(fault_at(kind, index), Relaxed);
                    nowhere
                });
                *atom = placed;
                wrapped.copy_from_slice(&point[..dims]);
            }
        },
    );
    Ok(fault.into_inner())
}

/// The most words that the count may keep for the fill. Tasks beyond them search again.
const MAX_NOTED: usize = 1 << 25;

struct Walk<'a> {
    /// In the order of their slots.
    atoms: &'a [Atom],
    cells: &'a [Cell],
    records: HostRecords<'a, f64>,
    source: Box<dyn Runs<f64> + 'a>,
    /// Squared: what is scanned, what is certainly a pair, and the cutoff.
    limits: [f64; 3],
    /// The pairs that each one found stands for.
    copies: usize,
    workers: Workers,
    task: usize,
}

/// What the count found for one task.
#[derive(Clone, Default)]
struct Found {
    pairs: usize,
    /// For each call of `take`: the slot, the image, the number of other slots, and those.
    notes: Option<Vec<u32>>,
}

/// Is given a slot, the number of an image and the other slots. It returns whether to go on.
type Take<'a> = dyn FnMut(usize, u32, &[u32]) -> bool + 'a;

impl Walk<'_> {
    fn search_task(&self, task: usize, take: &mut Take) {
        let slots = task * self.task..self.atoms.len().min((task + 1) * self.task);
        self.search(slots, 0..u32::MAX, take);
    }

    /// From those images of the atoms whose numbers are in `numbers`.
    fn search(&self, slots: Range<usize>, numbers: Range<u32>, take: &mut Take) {
        let (mut scanner, mut runs) = (Scanner::default(), Vec::<Run>::new());
        let ([limit, certain, cutoff], HostRecords { records, items, .. }) =
            (self.limits, &self.records);
        for slot in slots {
            let (atom, item) = (&self.atoms[slot], items.get(slot).copied().unwrap_or(0));
            for number in numbers.start..numbers.end.min(atom.image_count()) {
                let (image, cell) = (atom.image(number), &self.cells[atom.lattice as usize]);
                if image < [0; 3] {
                    continue;
                }
                let centre = difference(point_of(&records[slot]), offset(cell, image));
                let query = Query::new(centre, item, slot);
                runs.clear();
                self.source.list(&query, &mut runs);
                let (first, mut kept) = (if number == 0 { slot as u32 + 1 } else { 0 }, 0);
                for run in 0..runs.len() {
                    runs[kept] = [runs[run][0].max(first), runs[run][1]];
                    kept += usize::from(runs[kept][0] < runs[kept][1]);
                }
                let test = Test { centre, limit, metric: Metric::L2 };
                let found = scanner.scan::<f64, true>(&self.records, &runs[..kept], test);

                let (hits, mut kept) = (&mut scanner.hits[..found], 0);
                for hit in 0..found {
                    let other = hits[hit] as usize;
                    let mut is_pair = items.get(other).is_none_or(|&its| its == item);
                    let apart = difference(point_of(&records[other]), centre);
                    if dot(apart, apart) >= certain && is_pair {
                        let (_, vector) = atom.towards(&self.atoms[other], image, cell);
                        is_pair = dot(vector, vector) < cutoff;
                    }
                    hits[kept] = other as u32;
                    kept += usize::from(is_pair);
                }
                if kept > 0 && !take(slot, number, &hits[..kept]) {
                    return;
                }
            }
        }
    }

    /// A row of the sample is one image of one atom, which bounds its time.
    fn check_sample(&self, limit: PairLimit, all_images: u64) -> Result<()> {
        let (atoms, copies) = (self.atoms.len() as u64, self.copies as u64);
        limit.check_sample(all_images.saturating_mul(atoms * copies), |random| {
            let slot = (random % atoms) as usize;
            let images = u64::from(self.atoms[slot].image_count());
            let (number, mut pairs) = ((random / atoms % images.max(1)) as u32, 0);
            self.search(slot..slot + 1, number..number + 1, &mut |_, _, others| {
                pairs = others.len() as u64 * copies;
                false
            });
            pairs.saturating_mul(atoms * images)
        })
    }

    /// It may give up once there are more than `most` pairs in all.
    fn count(&self, most: u64) -> Vec<Found> {
        let mut all = vec![Found::default(); self.atoms.len().div_ceil(self.task)];
        let (so_far, noted) = (AtomicU64::new(0), AtomicUsize::new(0));
        self.workers.for_each(all.iter_mut().enumerate(), |(task, found)| {
            if so_far.load(Relaxed) > most {
                return;
            }
            let (mut pairs, mut unreported, mut notes) = (0, 0, Some(vec![]));
            self.search_task(task, &mut |slot, image, others| {
                let _ = notes.take_if(|notes| {
                    let length = notes.len() + 3 + others.len();
                    let more = (2 * length).max(1024) - notes.len();
                    length > notes.capacity()
                        && (noted.fetch_add(more, Relaxed) + more > MAX_NOTED
                            || notes.try_reserve_exact(more).is_err())
                });
                if let Some(notes) = &mut notes {
                    notes.extend([slot as u32, image, others.len() as u32]);
                    notes.extend_from_slice(others);
                }
                pairs += others.len() * self.copies;
                unreported += others.len() * self.copies;
                unreported < REPORT_PAIRS
                    || so_far.fetch_add(std::mem::take(&mut unreported) as u64, Relaxed) <= most
            });
            so_far.fetch_add(unreported as u64, Relaxed);
            *found = Found { pairs, notes };
        });
        all
    }

    /// Writes as many pairs as fit, and pads the rest.
    fn fill<T: Real, const D: usize>(&self, all: &[Found], pairs: &mut Pairs) -> Result<()> {
        let mut rest = Stretch::<T, D> {
            i: pairs.i.as_mut_slice()?,
            j: pairs.j.as_mut_slice()?,
            shifts: pairs.shifts.as_mut_slice()?.as_chunks_mut().0,
            vectors: pairs.vectors.as_mut_slice()?.as_chunks_mut().0,
        };
        let stretches = all.iter().map(|found| (found, rest.split_off(found.pairs)));
        self.workers.for_each(stretches.enumerate(), |(task, (found, mut stretch))| {
            let mut write = |slot: usize, number: u32, others: &[u32]| {
                self.write(slot, number, others, stretch.split_off(others.len() * self.copies));
                !stretch.i.is_empty()
            };
            let Some(mut notes) = found.notes.as_deref() else {
                return self.search_task(task, &mut write);
            };
            while let [slot, number, length, later @ ..] = notes {
                let others;
                (others, notes) = later.split_at(*length as usize);
                write(*slot as usize, *number, others);
            }
        });
        rest.i.fill(-1);
        rest.j.fill(-1);
        rest.shifts.fill([0; D]);
        rest.vectors.fill([T::zero(); D]);
        Ok(())
    }

    fn write<T: Real, const D: usize>(
        &self,
        slot: usize,
        number: u32,
        others: &[u32],
        out: Stretch<T, D>,
    ) {
        let (atom, length) = (self.atoms[slot], out.i.len());
        let (image, cell) = (atom.image(number), self.cells[atom.lattice as usize]);
        let index = |slot: usize| i64::from(index_of(&self.records.records[slot]));
        let (i, (firsts, seconds)) = (index(slot), (out.i, &mut out.j[..length]));
        let (shifts, vectors) = (&mut out.shifts[..length], &mut out.vectors[..length]);
        for (pair, &other) in (0..length).step_by(self.copies).zip(others) {
            let (shift, vector) = atom.towards(&self.atoms[other as usize], image, &cell);
            let j = index(other as usize);
            // A product, since a branch on it would be a coin toss. Adding zero turns -0 into 0.
            let sign = 1 - 2 * i32::from(j < i);
            let mut put = |pair: usize, atoms: (i64, i64), sign: i32| {
                (firsts[pair], seconds[pair]) = atoms;
                for axis in 0..D {
                    shifts[pair][axis] = sign * shift[axis];
                    vectors[pair][axis] = T::of(f64::from(sign) * vector[axis] + 0.0);
                }
            };
            put(pair, (i.min(j), i.max(j)), sign);
            if self.copies == 2 && pair + 1 < length {
                put(pair + 1, (i.max(j), i.min(j)), -sign);
            }
        }
    }
}

/// Consecutive pairs of the list.
struct Stretch<'a, T, const D: usize> {
    i: &'a mut [i64],
    j: &'a mut [i64],
    shifts: &'a mut [[i32; D]],
    vectors: &'a mut [[T; D]],
}

impl<T, const D: usize> Stretch<'_, T, D> {
    /// Takes away the first `length` pairs, or all that are left.
    fn split_off(&mut self, length: usize) -> Self {
        let first = ..length.min(self.i.len());
        Self {
            i: self.i.split_off_mut(first).unwrap_or_default(),
            j: self.j.split_off_mut(first).unwrap_or_default(),
            shifts: self.shifts.split_off_mut(first).unwrap_or_default(),
            vectors: self.vectors.split_off_mut(first).unwrap_or_default(),
        }
    }
}

pub(super) fn list(job: &Job, cells: &Cells, max_pairs: Option<usize>) -> Result<Pairs> {
    let (given, records): (&[Atom], _) = (job.atoms.as_slice()?, cells.records().on_cpu::<f64>()?);
    let images: u64 = given.iter().map(|atom| u64::from(atom.image_count())).sum();
    let workers = Workers::new(given.len() > 512 || images > 1024)?;
    let mut atoms = empty(&[given.len(), size_of::<Atom>() / 8], Kind::Double, Device::Cpu)?;
    let atoms: &mut [Atom] = atoms.as_mut_slice()?;
    workers.for_each(
        atoms.chunks_mut(4096).zip(records.records.chunks(4096)),
        |(atoms, records)| {
            atoms
                .iter_mut()
                .zip(records)
                .for_each(|(atom, record)| *atom = given[index_of(record) as usize]);
        },
    );
    let walk = Walk {
        atoms,
        cells: job.lattices.cells.as_slice()?,
        records,
        source: cells.on_cpu(job.ball)?,
        limits: job.limits(),
        copies: job.copies,
        task: (atoms.len() / (16 * workers.count())).clamp(1, 2048),
        workers,
    };
    walk.check_sample(job.limit, images)?;
    let found = walk.count(job.limit.most);
    let count = job.limit.check(found.iter().map(|found| found.pairs as u64).sum())?;

    let mut pairs = Pairs::new(&job.positions, max_pairs.unwrap_or(count))?;
    with_real!(job.positions, fill(&walk, &found, job.positions.dims, &mut pairs))?;
    pairs.count.as_mut_slice()?[0] = count;
    Ok(pairs)
}

fn fill<T: Real>(walk: &Walk, found: &[Found], dims: usize, pairs: &mut Pairs) -> Result<()> {
    match dims {
        1 => walk.fill::<T, 1>(found, pairs),
        2 => walk.fill::<T, 2>(found, pairs),
        _ => walk.fill::<T, 3>(found, pairs),
    }
}
