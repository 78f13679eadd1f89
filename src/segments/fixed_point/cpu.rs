//! Where a row's terms are near enough in magnitude, their sum in float64 is exact, and so equals the one
//! in fixed point. The first pass takes that sum, and leaves only the other rows to the second.

use std::array::from_fn;
use std::ops::Range;

use anyhow::Result;

use super::{INFINITY_BITS, MAX_CHANNELS, Scale, Stored};
use crate::cpu::{
    LANES, Vectors, Workers, filled, make_room, prefetch, prefetch_row, with_vectors,
};
use crate::segments::{HostIndex, Index, Values};
use crate::torch::TensorExt;

/// A thread takes several turns, so that its tallies stay in the cache, but each reads the index again.
const CACHED_ROWS: usize = 1 << 16;
const MAX_TURNS: usize = 8;
/// The terms that are selected at once.
const BLOCK: usize = 2048;
/// Their rows, and their places in the block.
type Selected = [[u32; BLOCK + LANES]; 2];

/// A row after the first pass.
#[derive(Clone, Copy)]
struct Tally<const CHANNELS: usize> {
    sums: [f64; CHANNELS],
    peaks: [u32; CHANNELS],
    /// One less than the bits of the smallest magnitude, so that zeros rank last.
    troughs: [u32; CHANNELS],
    count: u32,
}

impl<const CHANNELS: usize> Tally<CHANNELS> {
    const EMPTY: Self = Self { sums: [0.0; _], peaks: [0; _], troughs: [u32::MAX; _], count: 0 };

    #[inline(always)]
    fn add(&mut self, values: &[f32; CHANNELS]) {
        let bits = values.map(|value| value.abs().to_bits());
        self.sums = from_fn(|i| self.sums[i] + f64::from(values[i]));
        self.peaks = from_fn(|i| self.peaks[i].max(bits[i]));
        self.troughs = from_fn(|i| self.troughs[i].min(bits[i].wrapping_sub(1)));
        self.count += 1;
    }

    /// Whether every partial sum had room for all bits of its terms.
    fn is_exact(&self) -> bool {
        let growth = u32::BITS - self.count.saturating_sub(1).leading_zeros();
        self.peaks.iter().zip(self.troughs).all(|(&peak, trough)| {
            let spread = (peak >> 23).saturating_sub(trough >> 23);
            peak < INFINITY_BITS && f32::MANTISSA_DIGITS + spread + growth <= f64::MANTISSA_DIGITS
        })
    }

    fn scale(&self, channel: usize) -> Scale {
        Scale { peak: self.peaks[channel], count: self.count }
    }
}

pub fn sum(
    values: &Values,
    index: &Index,
    result: &mut [f32],
    counts: Option<&mut [u32]>,
    stored: Option<&Stored>,
) -> Result<()> {
    type Sum = fn(&[f32], &Index, &mut [f32], Option<&mut [u32]>, Option<&Stored>) -> Result<()>;
    let by_channels: [Sum; MAX_CHANNELS] = [
        sum_shares::<1>,
        sum_shares::<2>,
        sum_shares::<3>,
        sum_shares::<4>,
        sum_shares::<5>,
        sum_shares::<6>,
    ];
    by_channels[values.channels - 1](values.tensor.as_slice()?, index, result, counts, stored)
}

/// A task reads all of the index and sums its own share of the rows.
fn sum_shares<const CHANNELS: usize>(
    values: &[f32],
    index: &Index,
    result: &mut [f32],
    counts: Option<&mut [u32]>,
    stored: Option<&Stored>,
) -> Result<()> {
    let workers = Workers::new(index.length > 1 << 14);
    let turns = index.limit.div_ceil(workers.count() * CACHED_ROWS).min(MAX_TURNS);
    let share = index.limit.div_ceil(workers.count() * turns);
    let (buffer, sources) = match stored {
        Some(stored) => (stored.buffer.as_slice::<f32>()?, stored.sources.as_slice()?),
        None => (&[][..], &[][..]),
    };
    let terms = Terms::<CHANNELS> {
        values: values.as_chunks().0,
        index: index.on_cpu()?,
        buffer: buffer.as_chunks().0,
        sources,
    };
    let mut counts = counts.map(|counts| counts.chunks_mut(share));
    let shares = result.as_chunks_mut().0.chunks_mut(share).zip((0..).step_by(share));
    let shares = shares.map(|share| (share, counts.as_mut().and_then(Iterator::next)));
    workers.for_each_with(shares, Vec::new, |tallies, ((result, first), counts)| {
        with_vectors(
            #[inline(always)]
            |vectors| terms.sum(vectors, first, tallies, result, counts),
        );
    });
    Ok(())
}

struct Terms<'a, const CHANNELS: usize> {
    values: &'a [[f32; CHANNELS]],
    index: HostIndex<'a>,
    /// As in `Stored`, or empty.
    buffer: &'a [[f32; CHANNELS]],
    sources: &'a [u32],
}

impl<const CHANNELS: usize> Terms<'_, CHANNELS> {
    /// Lists the terms of a block whose rows are among the `rows` from `first`, and returns their number.
    #[inline(always)]
    fn select(
        &self,
        vectors: Vectors,
        block: Range<usize>,
        rows: &Range<usize>,
        own: &mut Selected,
    ) -> usize {
        let mut entries = [u32::MAX; BLOCK];
        self.index.narrowed(block.clone(), &mut entries);
        let mut count = 0;
        for (entries, start) in entries.as_chunks::<LANES>().0.iter().zip((0..).step_by(LANES)) {
            let mask = !vectors.outside(entries, rows.start as u32, rows.len() as u32) as u16;
            let columns = [
                entries.map(|row| row.wrapping_sub(rows.start as u32)),
                from_fn(|lane| start + lane as u32),
            ];
            for (column, list) in columns.iter().zip(&mut *own) {
                vectors.compress(
                    column,
                    mask,
                    list[count..].first_chunk_mut().expect("spare room"),
                );
            }
            count += mask.count_ones() as usize;
        }
        count
    }

    /// Calls `add` with each term of some rows, which it numbers from 0, and `prepare` with a later row.
    #[inline(always)]
    fn visit<S: ?Sized>(
        &self,
        (vectors, rows): (Vectors, &Range<usize>),
        state: &mut S,
        prepare: impl Fn(&S, usize),
        add: impl Fn(&mut S, usize, &[f32; CHANNELS]),
    ) {
        for (row, &source) in self.sources.iter().skip(rows.start).take(rows.len()).enumerate() {
            if let Some(values) = self.buffer.get(source as usize) {
                add(state, row, values);
            }
        }
        // Listed first, since a branch on each term would often be mispredicted.
        let mut own = [[0; BLOCK + LANES]; 2];
        for (values, start) in self.values.chunks(BLOCK).zip((0..).step_by(BLOCK)) {
            let count = self.select(vectors, start..start + values.len(), rows, &mut own);
            let [own_rows, offsets] = &own;
            if count < BLOCK / 2 {
                offsets[..count].iter().for_each(|&offset| prefetch(values, offset as usize));
            }
            for ((&row, &offset), &later) in
                own_rows[..count].iter().zip(offsets).zip(&own_rows[LANES..])
            {
                prepare(state, later as usize);
                add(state, row as usize, &values[offset as usize]);
            }
        }
    }

    #[inline(always)]
    fn sum(
        &self,
        vectors: Vectors,
        first: usize,
        tallies: &mut Vec<Tally<CHANNELS>>,
        result: &mut [[f32; CHANNELS]],
        counts: Option<&mut [u32]>,
    ) {
        let (rows, is_mean) = (first..first + result.len(), counts.is_some());
        tallies.clear();
        make_room(tallies, rows.len());
        tallies.resize(rows.len(), Tally::EMPTY);
        self.visit(
            (vectors, &rows),
            &mut tallies[..],
            #[inline(always)]
            |tallies, row| prefetch_row(tallies, row, 1),
            #[inline(always)]
            |tallies, row, values| tallies[row].add(values),
        );
        let mut inexact = Vec::new();
        for (row, (tally, result)) in tallies.iter().zip(&mut *result).enumerate() {
            let divisor = if is_mean { f64::from(tally.count.max(1)) } else { 1.0 };
            *result = tally.sums.map(|sum| (sum / divisor) as f32);
            if !tally.is_exact() {
                make_room(&mut inexact, 1);
                inexact.push(row);
            }
        }
        counts.into_iter().flatten().zip(&*tallies).for_each(|(count, tally)| *count = tally.count);
        if let [lowest, .., highest] | [lowest @ highest] = inexact[..] {
            let rows = first + lowest..first + highest + 1;
            inexact.iter_mut().for_each(|row| *row -= lowest);
            self.sum_again(
                (vectors, &rows),
                &inexact,
                &tallies[lowest..],
                &mut result[lowest..],
                is_mean,
            );
        }
    }

    /// Sums the `inexact` ones of some rows in fixed point.
    #[inline(always)]
    fn sum_again(
        &self,
        (vectors, rows): (Vectors, &Range<usize>),
        inexact: &[usize],
        tallies: &[Tally<CHANNELS>],
        result: &mut [[f32; CHANNELS]],
        is_mean: bool,
    ) {
        let (mut places, mut totals) =
            (filled(rows.len(), u32::MAX), filled(inexact.len(), [[0i64; 2]; CHANNELS]));
        inexact.iter().zip(0..).for_each(|(&row, place)| places[row] = place);
        self.visit(
            (vectors, rows),
            &mut totals[..],
            |_, _| {},
            #[inline(always)]
            |totals, row, values| {
                let Some(totals) = totals.get_mut(places[row] as usize) else { return };
                for (channel, total) in totals.iter_mut().enumerate() {
                    let [whole, fraction] = tallies[row].scale(channel).term(values[channel]);
                    *total = [total[0] + whole, total[1] + fraction];
                }
            },
        );
        for (&row, totals) in inexact.iter().zip(totals) {
            result[row] = from_fn(|i| tallies[row].scale(i).result(totals[i], is_mean));
        }
    }
}
