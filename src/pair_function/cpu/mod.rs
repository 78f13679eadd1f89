//! The sink that interprets a pass: one operation at a time, over a block of pairs.

mod steps;

use std::array::from_fn;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Result, anyhow};
use bytemuck::Pod;

use self::steps::{Action, Step};
use super::graph::*;
use super::ops::{BLOCK, File, Op, Registers, Type};
use super::plan::{Pass, Reduce};
use super::tables::{HostTables, Tables};
use crate::cpu::{LANES, Scattered, Vectors, make_room, prefetch, prefetch_row, with_vectors};
use crate::points::Real;
use crate::torch::IndexError;
use crate::walk::cpu::{Coordinate, Finder, HostWalk, Query};
use crate::walk::{Source, Space, Walk};

pub use steps::Steps;

/// Queries are shared out in at most this many groups, whatever the number of threads. Each has its
/// own sums of the parameters, and all of those hold at most `MAX_GROUP_SUMS` numbers.
const MAX_GROUPS: usize = 256;
const MAX_GROUP_SUMS: usize = 1 << 21;
/// The pairs of a block. The loops over one query's take whole vectors, and so run past them.
const CAPACITY: usize = BLOCK - LANES;

/// `W` is the walk's type, which in a periodic box may be wider than the function's `T`.
pub fn run<W: Coordinate, T: Real>(
    walk: &Walk<impl Source, impl Space>,
    pass: &Pass,
    tables: &mut Tables,
) -> Result<()> {
    let walk = HostWalk::<W>::new(walk)?;
    let (tables, params) = tables.on_cpu::<T>()?;
    let length = if pass.sums_params() { params.len() } else { 0 };
    let groups = (walk.count / 64).min(MAX_GROUP_SUMS / length.max(1)).clamp(1, MAX_GROUPS);
    let mut sums = vec![vec![]; groups];
    let is_bad = AtomicBool::new(false);
    let start = || (Block::new(pass, &tables), walk.finder(0));
    walk.workers.for_each_with(
        sums.iter_mut().enumerate(),
        start,
        |(block, finder), (group, sums)| {
            make_room(&mut block.param_sums, length);
            block.param_sums.resize(length, 0.0);
            block.take_all(
                &walk,
                finder,
                walk.count * group / groups..walk.count * (group + 1) / groups,
            );
            *sums = std::mem::take(&mut block.param_sums);
            is_bad.fetch_or(block.met_bad_index, Relaxed);
        },
    );
    if is_bad.into_inner() {
        return Err(IndexError(anyhow!(
            "the function's indices must be in range, and its integer divisors not 0"
        ))
        .into());
    }
    for (place, param) in params[..length].iter_mut().enumerate() {
        *param = T::of(sums.iter().map(|sums| sums[place]).sum());
    }
    Ok(())
}

/// Gives `take` each eight of the numbers, and the place of the first. The last one fills up the rest.
#[inline(always)]
fn in_eights(numbers: &[u32], mut take: impl FnMut(usize, &[u32; 8])) {
    let (eights, rest) = numbers.as_chunks();
    for (number, eight) in eights.iter().enumerate() {
        take(8 * number, eight);
    }
    if let Some(last) = rest.len().checked_sub(1) {
        take(8 * eights.len(), &from_fn(|i| rest[i.min(last)]));
    }
}

/// The pairs of one query within a block.
struct Segment {
    query: usize,
    pairs: Range<usize>,
    starts_row: bool,
}

/// The two ends of a block's pairs.
#[derive(Clone, Copy)]
struct Pairs<'a> {
    segments: &'a [Segment],
    others: &'a [u32],
}

impl Pairs<'_> {
    /// Gives each pair the value of its query.
    #[inline(always)]
    fn spread<V: Copy>(self, values: &mut [V; BLOCK], of_query: impl Fn(usize) -> V) {
        for Segment { query, pairs, .. } in self.segments {
            let value = of_query(*query);
            pairs.clone().step_by(LANES).for_each(|first| values[first..][..LANES].fill(value));
        }
    }

    /// `places` are those of `At::Computed`.
    #[inline(always)]
    fn read<V: Copy>(
        self,
        (all, width): (&[V], usize),
        at: At,
        places: &[i64],
        values: &mut [V; BLOCK],
    ) {
        match at {
            At::Fixed(place) => values.fill(all[place as usize]),
            At::Row(End::Own, column) => {
                self.spread(values, |query| all[query * width + column as usize])
            }
            At::Row(End::Other, column) => {
                for (value, &other) in values.iter_mut().zip(self.others) {
                    *value = all[other as usize * width + column as usize];
                }
            }
            At::Computed(_) => {
                for (value, &place) in values[..self.others.len()].iter_mut().zip(places) {
                    *value = all[place as usize];
                }
            }
        }
    }
}

/// One thread's pairs that wait for the function.
struct Block<'a, T> {
    pass: &'a Pass,
    steps: &'a Steps,
    tables: &'a HostTables<'a, T>,
    param_sums: Vec<f64>,
    registers: Registers<T>,
    count: usize,
    shifts: [[i32; BLOCK]; 3],
    others: [u32; BLOCK],
    segments: Vec<Segment>,
    met_bad_index: bool,
}

impl<'a, T: Real> Block<'a, T> {
    fn new(pass: &'a Pass, tables: &'a HostTables<T>) -> Self {
        let steps = pass.on_cpu();
        let [reals, integers] = steps.counts;
        let mut block = Self {
            pass,
            steps,
            tables,
            param_sums: vec![],
            registers: Registers { reals: File::new(reals), integers: File::new(integers) },
            count: 0,
            shifts: [[0; BLOCK]; 3],
            others: [0; BLOCK],
            segments: vec![],
            met_bad_index: false,
        };
        block.run(&steps.once);
        block
    }

    fn take_all<W: Coordinate>(
        &mut self,
        walk: &HostWalk<W>,
        finder: &mut Finder<W>,
        positions: Range<usize>,
    ) {
        let needs_shifts = self.pass.nodes.iter().any(|node| matches!(node, Node::Shift(_)));
        finder.restart(positions.end);
        for position in positions {
            let (query, mut starts_row) = (walk.query_at(position), true);
            finder.visit(&query, |view, mut slots| {
                let query = walk.looking_from(&query, view);
                while let Some(some) = slots
                    .split_off(..slots.len().min(CAPACITY - self.count))
                    .filter(|it| !it.is_empty())
                {
                    let pairs = self.count..self.count + some.len();
                    with_vectors(
                        #[inline(always)]
                        |vectors| self.gather(vectors, walk, &query, some, needs_shifts),
                    );
                    self.segments.push(Segment { query: query.index, pairs, starts_row });
                    starts_row = false;
                    if self.count == CAPACITY {
                        self.flush();
                    }
                }
                true
            });
        }
        self.flush();
    }

    #[inline(always)]
    fn gather<W: Coordinate>(
        &mut self,
        vectors: Vectors,
        walk: &HostWalk<W>,
        query: &Query<W>,
        slots: &[u32],
        needs_shifts: bool,
    ) {
        let pairs = self.count..self.count + slots.len();
        let (records, centre) = (walk.records.records, query.point);
        let [x, y, z] = self.registers.reals.three_from(0);
        let others = &mut self.others;
        in_eights(
            slots,
            #[inline(always)]
            |first, slots| {
                let rows = from_fn(|i| &records[slots[i] as usize]);
                let ((offsets, indices), place) =
                    (vectors.unpack(rows, centre), pairs.start + first);
                // The compiler would take a conversion to the same type apart into single numbers.
                let offsets: [[T; 8]; 3] = bytemuck::try_cast(offsets)
                    .unwrap_or_else(|_| offsets.map(|it| it.map(|it| T::of(it.widened()))));
                x[place..][..8].copy_from_slice(&offsets[0]);
                y[place..][..8].copy_from_slice(&offsets[1]);
                z[place..][..8].copy_from_slice(&offsets[2]);
                others[place..][..8].copy_from_slice(&indices);
            },
        );
        // Rows are in the caller's order, so each is at a random place.
        for &table in &self.steps.gathered {
            let (all, width) = (self.tables.reals[table], self.pass.widths[table]);
            self.others[pairs.clone()]
                .iter()
                .for_each(|&other| prefetch(all, other as usize * width));
        }
        for &table in &self.steps.own {
            let width = self.pass.widths[table];
            prefetch_row(self.tables.reals[table], query.index * width, width);
        }
        for &table in &self.steps.written {
            let width = self.pass.widths[table];
            self.tables.results[table].prefetch_row(query.index * width..(query.index + 1) * width);
        }
        for pair in pairs.filter(|_| needs_shifts) {
            let shift = walk.shift_to(query, self.others[pair] as usize);
            (0..3).for_each(|axis| self.shifts[axis][pair] = shift[axis]);
        }
        self.count += slots.len();
    }

    #[inline(never)]
    fn run(&mut self, steps: &[Step]) {
        with_vectors(
            #[inline(always)]
            |vectors| {
                for &Step { action, from, to } in steps {
                    match action {
                        Action::Evaluate(node) => self.evaluate(node, from, to),
                        Action::ReadThree(table, column) => {
                            self.read_three(vectors, (table, column), to)
                        }
                        Action::Fused(first, then) => {
                            first.run(then, &mut self.registers.reals, from, to)
                        }
                    }
                }
            },
        );
    }

    #[inline(never)]
    fn flush(&mut self) {
        self.run(&self.steps.for_each_block);
        with_vectors(
            #[inline(always)]
            |vectors| {
                for &(place, id) in &self.pass.outputs {
                    self.reduce(vectors, place, self.steps.registers[id as usize]);
                }
            },
        );
        self.segments.clear();
        self.count = 0;
    }

    #[inline(always)]
    fn read_three(&mut self, vectors: Vectors, (table, column): (Table, u32), to: usize) {
        let (all, width) = (self.tables.reals[table], self.pass.widths[table]);
        let Some(&[a, b, c]) = all.last_chunk() else { return };
        // Loads take four numbers, of which the table's very last three lack one.
        let (end, all) = ([a, b, c, c], &all[column as usize..]);
        let [x, y, z] = self.registers.reals.three_from(to);
        in_eights(
            &self.others[..self.count],
            #[inline(always)]
            |first, others| {
                let rows = from_fn(|i| {
                    let start = others[i] as usize * width;
                    all.get(start..start + 4).and_then(<[T]>::first_chunk).unwrap_or(&end)
                });
                let (columns, _) = vectors.unpack(rows, [T::zero(); 3]);
                x[first..][..8].copy_from_slice(&columns[0]);
                y[first..][..8].copy_from_slice(&columns[1]);
                z[first..][..8].copy_from_slice(&columns[2]);
            },
        );
    }

    #[inline(always)]
    fn evaluate(&mut self, node: Node, from: [usize; 3], to: usize) {
        let (count, Registers { reals, integers }) = (self.count, &mut self.registers);
        let pairs = Pairs { segments: &self.segments, others: &self.others[..count] };
        match node {
            Node::Number(bits) => reals[to].fill(T::of(f64::from_bits(bits))),
            Node::Integer(value) => integers[to].fill(value),
            Node::Offset(_) => unreachable!("offsets are gathered into their registers"),
            Node::Shift(axis) => integers[to]
                .iter_mut()
                .zip(self.shifts[axis as usize])
                .for_each(|(to, it)| *to = it.into()),
            Node::Index(End::Other) => {
                integers[to].iter_mut().zip(self.others).for_each(|(to, it)| *to = it.into())
            }
            Node::Index(End::Own) => pairs.spread(&mut integers[to], |query| query as i64),
            Node::Read(place @ (table, _)) => {
                let (width, at) = (self.pass.widths[table], place.1);
                let address = matches!(at, At::Computed(_)).then_some(from[0]);
                if node.gives() == Type::Real {
                    let places = address.map_or(&[][..], |it| &integers[it]);
                    pairs.read((self.tables.reals[table], width), at, places, &mut reals[to]);
                } else {
                    let places = address.map(|it| integers[it]);
                    let places = places.as_ref().map_or(&[][..], |it| it);
                    pairs.read((self.tables.integers[table], width), at, places, &mut integers[to]);
                }
            }
            Node::Apply(op, _) => {
                if op == Op::Checked {
                    let mut both = integers[from[0]][..count].iter().zip(&integers[from[1]]);
                    self.met_bad_index |= both.any(|(index, &size)| !(0..size).contains(index));
                }
                op.run(&mut self.registers, from, to);
            }
        }
    }

    #[inline(always)]
    fn reduce(&mut self, vectors: Vectors, (table, at): Place, from: usize) {
        let Registers { reals, integers } = &self.registers;
        match at {
            At::Fixed(place) => {
                self.param_sums[place as usize] += vectors.sum(&reals[from], self.count).widened()
            }
            At::Computed(address) => {
                let places = &integers[self.steps.registers[address as usize]][..self.count];
                for (&place, value) in places.iter().zip(&reals[from]) {
                    self.param_sums[place as usize] += value.widened();
                }
            }
            At::Row(_, column) if table == INTEGER_RESULT => {
                let add = |sum: i64, terms: &[i64; BLOCK], pairs: Range<usize>| {
                    terms[pairs].iter().fold(sum, |sum, &it| sum.wrapping_add(it))
                };
                self.reduce_rows(
                    &self.tables.integer_result,
                    (table, column),
                    &integers[from],
                    add,
                );
            }
            At::Row(_, column) => {
                self.reduce_rows(
                    &self.tables.results[table],
                    (table, column),
                    &reals[from],
                    #[inline(always)]
                    |sum, terms, pairs| sum + vectors.sum(&terms[pairs.start..], pairs.len()),
                );
            }
        }
    }

    /// The rows start as zeros.
    #[inline(always)]
    fn reduce_rows<V: Pod + PartialOrd>(
        &self,
        all: &Scattered<V>,
        (table, column): (Table, u32),
        values: &[V; BLOCK],
        add: impl Fn(V, &[V; BLOCK], Range<usize>) -> V,
    ) {
        for Segment { query, pairs, starts_row } in &self.segments {
            let place = query * self.pass.widths[table] + column as usize;
            // SAFETY: one thread has all of a query's pairs, and each query has an index of its own.
            let result = unsafe { &mut all.row(place..place + 1)[0] };
            let Some(ids) = self.pass.pair_id else {
                *result = add(*result, values, pairs.clone());
                continue;
            };
            let mut winner = starts_row.then_some(pairs.start);
            let mut best = winner.map_or(*result, |pair| values[pair]);
            for pair in pairs.clone() {
                let value = values[pair];
                let beats =
                    if self.pass.reduce == Reduce::Max { value > best } else { value < best };
                // NaN beats any number.
                if beats || value.partial_cmp(&value).is_none() {
                    (winner, best) = (Some(pair), value);
                }
            }
            *result = best;
            if let Some(pair) = winner.filter(|_| table == RESULT) {
                let id = self.registers.integers[self.steps.registers[ids as usize]][pair];
                // SAFETY: as above.
                unsafe { self.tables.winners.row(place..place + 1)[0] = id };
            }
        }
    }
}
