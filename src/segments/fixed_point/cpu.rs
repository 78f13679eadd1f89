//! Where a row's terms are near enough in magnitude, their sum in float64 is exact, and so equals the one
//! in fixed point. The first pass takes that sum, and leaves only the other rows to the second.

use std::array::from_fn;

use anyhow::Result;

use super::{INFINITY_BITS, MAX_CHANNELS, Scale, Stored};
use crate::cpu::{Workers, filled, prefetch_row, vectorized};
use crate::segments::{HostIndex, Index, Values};
use crate::torch::TensorExt;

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

/// Each thread reads all of the index and sums its own share of the rows.
fn sum_shares<const CHANNELS: usize>(
    values: &[f32],
    index: &Index,
    result: &mut [f32],
    counts: Option<&mut [u32]>,
    stored: Option<&Stored>,
) -> Result<()> {
    let workers = Workers::new(index.length > 1 << 16)?;
    let share = index.limit.div_ceil(workers.count());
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
    workers.for_each(shares, |((result, first), counts)| terms.sum(first, result, counts));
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
    /// Calls `add` with each term of the `wanted` rows from `first` on, which it numbers from 0.
    #[inline(always)]
    fn visit<T>(
        &self,
        first: usize,
        totals: &mut [T],
        wanted: impl Fn(usize) -> bool,
        mut add: impl FnMut(&mut [T], usize, &[f32; CHANNELS]),
    ) {
        const BLOCK: usize = 512;
        for (row, &source) in self.sources.iter().skip(first).enumerate() {
            if let Some(values) = self.buffer.get(source as usize).filter(|_| wanted(row)) {
                add(totals, row, values);
            }
        }
        // Listed first, since a branch on each term would often be mispredicted.
        let mut own = [[0u32; 2]; BLOCK];
        for (values, start) in self.values.chunks(BLOCK).zip((0..).step_by(BLOCK)) {
            let mut count = 0;
            for offset in 0..values.len() {
                let row = self.index.at(start + offset).wrapping_sub(first);
                own[count % BLOCK] = [row as u32, offset as u32];
                count += usize::from(wanted(row));
            }
            for (place, &[row, offset]) in own[..count].iter().enumerate() {
                prefetch_row(totals, own[(place + 16) % BLOCK][0] as usize, 1);
                add(totals, row as usize, &values[offset as usize]);
            }
        }
    }

    fn sum(&self, first: usize, result: &mut [[f32; CHANNELS]], mut counts: Option<&mut [u32]>) {
        let (rows, is_mean) = (result.len(), counts.is_some());
        let mut tallies = filled(rows, Tally::<CHANNELS>::EMPTY);
        vectorized(
            #[inline(always)]
            || {
                self.visit(
                    first,
                    &mut tallies,
                    |row| row < rows,
                    #[inline(always)]
                    |tallies, row, values| tallies[row].add(values),
                )
            },
        );
        // The place of each inexact row's totals, and past the last row one more that is none.
        let (mut places, mut inexact) = (filled(rows + 1, u32::MAX), 0);
        for (row, (tally, result)) in tallies.iter().zip(&mut *result).enumerate() {
            let divisor = f64::from(tally.count.max(1));
            *result = tally.sums.map(|sum| if is_mean { sum / divisor } else { sum } as f32);
            if let Some(counts) = &mut counts {
                counts[row] = tally.count;
            }
            if !tally.is_exact() {
                (places[row], inexact) = (inexact, inexact + 1);
            }
        }
        if inexact == 0 {
            return;
        }
        let mut totals = filled(inexact as usize, [[0i64; 2]; CHANNELS]);
        let is_inexact = |row: usize| places[row.min(rows)] != u32::MAX;
        self.visit(first, &mut tallies, is_inexact, |tallies, row, values| {
            for (channel, total) in totals[places[row] as usize].iter_mut().enumerate() {
                let [whole, fraction] = tallies[row].scale(channel).term(values[channel]);
                *total = [total[0] + whole, total[1] + fraction];
            }
        });
        for ((tally, result), &place) in tallies.iter().zip(result).zip(&places) {
            if let Some(totals) = totals.get(place as usize) {
                *result = from_fn(|i| tally.scale(i).result(totals[i], is_mean));
            }
        }
    }
}
