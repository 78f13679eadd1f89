//! A range of a table's buckets, which one thread has to itself.

use std::ops::Range;

use anyhow::Result;

use super::slab_pool::Pool;
use crate::hashmap::layout::{Backend, Layout};
use crate::hashmap::map::Map;
use crate::torch::TensorExt;

/// `Words` is a shared or a unique borrow.
pub struct Part<'a, Words> {
    pub layout: &'a Layout,
    /// The buckets or head slabs, from `first_bucket` on.
    pub homes: Words,
    /// For each of a flat table's, how many keys passed it.
    pub passes: Words,
    pub pool: Pool<'a>,
    pub first_bucket: usize,
    pub is_whole: bool,
    /// The numbers that stand for the keys of a window; see `Owners`.
    pub pending: Range<u32>,
}

pub type PartMut<'a> = Part<'a, &'a mut [u32]>;

impl<'a> Part<'a, &'a [u32]> {
    pub fn to_read(map: &'a Map) -> Result<Self> {
        let words = map.table.as_slice::<u32>()?;
        Self::whole(map, |section| Ok(&words[section]))
    }
}

impl<'a, Words> Part<'a, Words> {
    fn whole(map: &'a Map, view: impl Fn(Range<usize>) -> Result<Words>) -> Result<Self> {
        let (layout, extra) = (&map.layout, &map.layout.extra);
        let passes = if layout.backend == Backend::Flat { extra.clone() } else { 0..0 };
        Ok(Self {
            layout,
            homes: view(layout.homes())?,
            passes: view(passes)?,
            pool: Pool::new(map)?,
            first_bucket: 0,
            is_whole: true,
            pending: layout.capacity as u32..layout.capacity as u32,
        })
    }
}

impl<'a> PartMut<'a> {
    /// # Safety
    /// The caller holds the map's lock to write, and has no other view of the slots.
    pub unsafe fn to_write(map: &'a Map) -> Result<Self> {
        // SAFETY: the caller has these words to itself, and the sections are apart.
        Self::whole(map, |section| unsafe { map.table.in_place(section) })
    }

    /// Whether a pending slot is as it would be settled, should its number be its row.
    pub fn numbers_rows(&self) -> bool {
        self.layout.backend == Backend::Flat
    }

    pub fn split(&mut self, division: Division) -> impl Iterator<Item = PartMut<'_>> + Send {
        let (layout, pool, pending) = (self.layout, self.pool, &self.pending);
        let (mut homes, mut passes) = (&mut *self.homes, &mut *self.passes);
        (0..division.count).map(move |part| {
            let first_bucket = division.first_bucket(part);
            let count = division.first_bucket(part + 1) - first_bucket;
            Part {
                layout,
                homes: homes.split_off_mut(..count * layout.bucket_words()).unwrap_or_default(),
                passes: passes.split_off_mut(..count).unwrap_or_default(),
                pool,
                first_bucket,
                is_whole: false,
                pending: pending.clone(),
            }
        })
    }
}

/// A table's buckets, in `count` ranges of about one length.
#[derive(Clone, Copy)]
pub struct Division {
    pub count: usize,
    bucket_count: usize,
    /// The parts for each bucket, with 32 bits of fraction.
    scale: u64,
}

impl Division {
    pub fn new(layout: &Layout, count: usize) -> Self {
        let bucket_count = layout.bucket_count;
        Self { count, bucket_count, scale: ((count as u64) << 32) / bucket_count as u64 }
    }

    #[inline(always)]
    pub fn part_of(self, bucket: usize) -> usize {
        ((bucket as u64 * self.scale) >> 32) as usize
    }

    fn first_bucket(self, part: usize) -> usize {
        (((part as u64) << 32).div_ceil(self.scale) as usize).min(self.bucket_count)
    }
}
