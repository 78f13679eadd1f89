//! The index heap: a high-water mark, and a stack of the rows freed below it.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use anyhow::Result;

use super::bytes;
use crate::hashmap::layout::{FREE_COUNT, HEADER_WORDS, HIGH_WATER, MARKS, MAX_MARKS, REFUSALS};
use crate::hashmap::map::Map;
use crate::torch::TensorExt;

/// The heap as the call found it, with its counts clamped in case the table is damaged.
pub struct Heap<'a> {
    header: &'a [AtomicU32],
    free_rows: &'a [AtomicU32],
    pub high_water: u32,
    pub free_count: u32,
    pub marks: u32,
}

impl<'a> Heap<'a> {
    pub fn new(map: &Map<'a>) -> Result<Self> {
        // SAFETY: the header and the free rows are viewed only as atomics.
        let words: &[AtomicU32] = unsafe { map.table.atomics(bytes(&map.layout.heap())) }?;
        let (header, free_rows) = words.split_at(HEADER_WORDS);
        let high_water = header[HIGH_WATER].load(Relaxed).min(free_rows.len() as u32);
        let free_count = header[FREE_COUNT].load(Relaxed).min(high_water);
        let marks = header[MARKS].load(Relaxed).min(MAX_MARKS);
        Ok(Self { header, free_rows, high_water, free_count, marks })
    }

    /// How many more keys fit.
    pub fn room(&self) -> u32 {
        self.free_rows.len() as u32 - self.high_water + self.free_count
    }

    pub fn free_rows(&self) -> impl Iterator<Item = u32> {
        self.free_rows[..self.free_count as usize].iter().map(|row| row.load(Relaxed))
    }

    /// The row of a batch's `rank`-th new key: freed rows first, the last freed on top.
    #[inline]
    pub fn row_for(&self, rank: u32) -> u32 {
        match rank.checked_sub(self.free_count) {
            Some(unused) => self.high_water + unused,
            None => {
                let row = self.free_rows[(self.free_count - 1 - rank) as usize].load(Relaxed);
                row.min(self.high_water - 1)
            }
        }
    }

    pub fn refuse(&self) {
        let refusals = self.header[REFUSALS].load(Relaxed).saturating_add(1);
        self.header[REFUSALS].store(refusals.min(i32::MAX as u32), Relaxed);
    }

    /// Takes rows for `count` new keys, or counts a refusal and returns false.
    pub fn take(&self, count: u32) -> bool {
        if count > self.room() {
            self.refuse();
            return false;
        }
        let reused = count.min(self.free_count);
        self.header[FREE_COUNT].store(self.free_count - reused, Relaxed);
        self.header[HIGH_WATER].store(self.high_water + count - reused, Relaxed);
        true
    }

    /// Makes room on the stack for `count` rows, which `push` then writes.
    pub fn give_back(&self, count: u32) {
        self.header[FREE_COUNT].store((self.free_count + count).min(self.high_water), Relaxed);
    }

    /// Counts an erase's marks. If they have run out it starts again, and returns false.
    pub fn use_marks(&self, count: u32) -> bool {
        let suffice = self.marks + count <= MAX_MARKS;
        self.header[MARKS].store(if suffice { self.marks + count } else { 0 }, Relaxed);
        suffice
    }

    #[inline]
    pub fn push(&self, rank: u32, row: u32) {
        if let Some(top) = self.free_rows.get((self.free_count + rank) as usize) {
            top.store(row, Relaxed);
        }
    }
}
