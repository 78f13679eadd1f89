//! The sink that interprets a pass: one operation at a time, over a block of pairs.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Result, anyhow};
use bytemuck::Pod;

use super::graph::*;
use super::ops::{BLOCK, File, Op, Registers, Type};
use super::plan::{Pass, Reduce};
use super::tables::{HostTables, Tables};
use crate::cpu::{LANES, Scattered, Vectors, make_room, prefetch, prefetch_row, with_vectors};
use crate::points::Real;
use crate::torch::IndexError;
use crate::walk::cpu::{Coordinate, HostWalk, Query};
use crate::walk::{Source, Space, Walk};

/// Queries are shared out in at most this many groups, whatever the number of threads. Each has its
/// own sums of the parameters, and all of those hold at most `MAX_GROUP_SUMS` numbers.
const MAX_GROUPS: usize = 256;
const MAX_GROUP_SUMS: usize = 1 << 21;
/// The pairs of a block. The loops over one query's take whole vectors, and so run past them.
const CAPACITY: usize = BLOCK - LANES;

/// A pass with a register for each node.
pub struct Steps {
    registers: Vec<usize>,
    /// Of reals, and of integers.
    counts: [usize; 2],
    /// The tables of reals whose rows are read for the other end and for the query, and those that are written.
    gathered: Vec<Table>,
    own: Vec<Table>,
    written: Vec<Table>,
}

impl Steps {
    pub fn of(pass: &Pass) -> Self {
        let mut last_use: Vec<usize> = (0..pass.nodes.len()).collect();
        for (id, node) in pass.nodes.iter().enumerate() {
            node.inputs().iter().for_each(|&input| last_use[input as usize] = id);
        }
        let addresses = pass
            .outputs
            .iter()
            .filter_map(|it| if let (_, At::Computed(id)) = it.0 { Some(id) } else { None });
        for kept in pass.outputs.iter().map(|it| it.1).chain(addresses).chain(pass.pair_id) {
            last_use[kept as usize] = usize::MAX;
        }
        let (mut registers, mut counts, mut free) = (vec![], [0; 2], [vec![], vec![]]);
        for (id, node) in pass.nodes.iter().enumerate() {
            let file = node.gives() as usize;
            registers.push(free[file].pop().unwrap_or_else(|| {
                counts[file] += 1;
                counts[file] - 1
            }));
            for input in node.inputs().iter().map(|&input| input as usize) {
                if last_use[input] == id {
                    last_use[input] = usize::MAX;
                    free[pass.nodes[input].gives() as usize].push(registers[input]);
                }
            }
        }
        let read_for = |end: End| {
            let reads = |table, node: &Node| matches!(*node, Node::Read((of, At::Row(at, _))) if of == table && at == end);
            (0..INTEGERS).filter(|&table| pass.nodes.iter().any(|it| reads(table, it))).collect()
        };
        let is_written =
            |table| pass.outputs.iter().any(|it| matches!(it.0, (of, At::Row(..)) if of == table));
        Self {
            registers,
            counts,
            gathered: read_for(End::Other),
            own: read_for(End::Own),
            written: (0..FIELDS).filter(|&table| is_written(table)).collect(),
        }
    }
}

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
    walk.workers.for_each(sums.iter_mut().enumerate(), |(group, sums)| {
        make_room(sums, length);
        sums.resize(length, 0.0);
        let mut block = Block::new(pass, &tables, sums);
        let positions = walk.count * group / groups..walk.count * (group + 1) / groups;
        block.take_all(&walk, positions);
        is_bad.fetch_or(block.met_bad_index, Relaxed);
    });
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
    param_sums: &'a mut [f64],
    registers: Registers<T>,
    count: usize,
    offsets: [[T; BLOCK]; 3],
    shifts: [[i32; BLOCK]; 3],
    others: [u32; BLOCK],
    segments: Vec<Segment>,
    met_bad_index: bool,
}

impl<'a, T: Real> Block<'a, T> {
    fn new(pass: &'a Pass, tables: &'a HostTables<T>, param_sums: &'a mut [f64]) -> Self {
        let steps = pass.on_cpu();
        let [reals, integers] = steps.counts;
        Self {
            pass,
            steps,
            tables,
            param_sums,
            registers: Registers { reals: File::new(reals), integers: File::new(integers) },
            count: 0,
            offsets: [[T::zero(); BLOCK]; 3],
            shifts: [[0; BLOCK]; 3],
            others: [0; BLOCK],
            segments: vec![],
            met_bad_index: false,
        }
    }

    fn take_all<W: Coordinate>(&mut self, walk: &HostWalk<W>, positions: Range<usize>) {
        let needs_shifts = self.pass.nodes.iter().any(|node| matches!(node, Node::Shift(_)));
        let mut finder = walk.finder(positions.end);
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
        let (records, centre, last) = (walk.records.records, query.point, slots.len() - 1);
        for first in (0..slots.len()).step_by(8) {
            let rows = std::array::from_fn(|i| &records[slots[last.min(first + i)] as usize]);
            let ((offsets, others), place) = (vectors.unpack(rows, centre), pairs.start + first);
            // The compiler would take a conversion to the same type apart into single numbers.
            let offsets: [[T; 8]; 3] = bytemuck::try_cast(offsets)
                .unwrap_or_else(|_| offsets.map(|it| it.map(|it| T::of(it.widened()))));
            self.offsets[0][place..][..8].copy_from_slice(&offsets[0]);
            self.offsets[1][place..][..8].copy_from_slice(&offsets[1]);
            self.offsets[2][place..][..8].copy_from_slice(&offsets[2]);
            self.others[place..][..8].copy_from_slice(&others);
        }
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
    fn flush(&mut self) {
        with_vectors(
            #[inline(always)]
            |vectors| {
                for (&node, &to) in self.pass.nodes.iter().zip(&self.steps.registers) {
                    self.evaluate(node, to);
                }
                for &(place, id) in &self.pass.outputs {
                    self.reduce(vectors, place, self.steps.registers[id as usize]);
                }
            },
        );
        self.segments.clear();
        self.count = 0;
    }

    #[inline(always)]
    fn evaluate(&mut self, node: Node, to: usize) {
        let (count, register) = (self.count, |id: Id| self.steps.registers[id as usize]);
        let Registers { reals, integers } = &mut self.registers;
        let pairs = Pairs { segments: &self.segments, others: &self.others[..count] };
        match node {
            Node::Number(bits) => reals[to].fill(T::of(f64::from_bits(bits))),
            Node::Integer(value) => integers[to].fill(value),
            Node::Offset(axis) => reals[to].copy_from_slice(&self.offsets[axis as usize]),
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
                let address = if let At::Computed(id) = at { Some(register(id)) } else { None };
                if node.gives() == Type::Real {
                    let places = address.map_or(&[][..], |it| &integers[it]);
                    pairs.read((self.tables.reals[table], width), at, places, &mut reals[to]);
                } else {
                    let places = address.map(|it| integers[it]);
                    let places = places.as_ref().map_or(&[][..], |it| it);
                    pairs.read((self.tables.integers[table], width), at, places, &mut integers[to]);
                }
            }
            Node::Apply(op, arguments) => {
                let from = [register(arguments[0]), register(arguments[1]), register(arguments[2])];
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
