//! The index heap: a high-water mark, and a stack of the rows freed below it.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use anyhow::Result;

use super::slots::NO_ROW;
use crate::hashmap::layout::{FREE_COUNT, HEADER_WORDS, HIGH_WATER, REFUSALS};
use crate::hashmap::map::Map;
use crate::torch::TensorExt;

/// The heap as the call found it, with its counts clamped in case the table is damaged.
#[derive(Clone, Copy)]
pub struct Heap<'a> {
    header: &'a [AtomicU32],
    free_rows: &'a [AtomicU32],
    pub high_water: u32,
    pub free_count: u32,
}

impl<'a> Heap<'a> {
    pub fn new(map: &Map<'a>) -> Result<Self> {
        // SAFETY: the header and the free rows are viewed only as atomics.
        let words: &[AtomicU32] = unsafe { map.table.atomics(0..4 * map.layout.heap().end) }?;
        let (header, free_rows) = words.split_at(HEADER_WORDS);
        let high_water = header[HIGH_WATER].load(Relaxed).min(free_rows.len() as u32);
        let free_count = header[FREE_COUNT].load(Relaxed).min(high_water);
        Ok(Self { header, free_rows, high_water, free_count })
    }

    /// How many more keys fit.
    pub fn room(&self) -> u32 {
        self.free_rows.len() as u32 - self.high_water + self.free_count
    }

    pub fn free_rows(&self) -> impl Iterator<Item = u32> {
        self.free_rows[..self.free_count as usize].iter().map(|row| row.load(Relaxed))
    }

    /// The row of a batch's `rank`-th new key: freed rows first, the last freed on top. Only a
    /// damaged slot leads to a rank that has none.
    #[inline(always)]
    pub fn row_for(&self, rank: u32) -> u32 {
        match rank.checked_sub(self.free_count) {
            Some(unused) if rank < self.room() => self.high_water + unused,
            Some(_) => NO_ROW,
            None => {
                let row = self.free_rows[(self.free_count - 1 - rank) as usize].load(Relaxed);
                row.min(self.high_water - 1)
            }
        }
    }

    /// The first row that is still unused after a batch's first `rank` new keys.
    pub fn first_unused(&self, rank: u32) -> u32 {
        self.high_water + rank.saturating_sub(self.free_count)
    }

    pub fn refuse(&self) {
        let refusals = self.header[REFUSALS].load(Relaxed).saturating_add(1);
        self.header[REFUSALS].store(refusals.min(i32::MAX as u32), Relaxed);
    }

    /// Takes rows for `count` new keys, which fit.
    pub fn take(&self, count: u32) {
        let reused = count.min(self.free_count);
        self.header[FREE_COUNT].store(self.free_count - reused, Relaxed);
        self.header[HIGH_WATER].store(self.high_water + count - reused, Relaxed);
    }

    /// Makes room on the stack for `count` rows, which `push` has written.
    pub fn give_back(&self, count: u32) {
        self.header[FREE_COUNT].store((self.free_count + count).min(self.high_water), Relaxed);
    }

    /// Writes the rows that an erase frees, from its `rank`-th on.
    pub fn push(&self, rank: u32, rows: &[u32]) {
        let tops = self.free_rows.iter().skip((self.free_count + rank) as usize);
        tops.zip(rows).for_each(|(top, &row)| top.store(row, Relaxed));
    }
}
