//! The working memory of one insert or erase on CUDA: at most 12.3 bytes a key, and a few hundred more.

use std::ops::Range;

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use crate::cuda::shared_constants;
use crate::ranking::Ranking;
use crate::torch::empty;

shared_constants! {
    /// The first pass leaves a record for each key. One below this is the row of a present key.
    /// This one is a key with no slot: absent in an erase, given up in a refused insert.
    pub const NO_SLOT: u32 = 1 << 30;
    /// A key whose slot another occurrence reached first. A key that never led may add the
    /// distance back to an earlier occurrence, in place of a link.
    pub const REPEAT: u32 = NO_SLOT + 1;
    /// Plus a slot's number: the occurrence that reached the slot first, and so commits it.
    pub const HOLDER: u32 = REPEAT + (1 << 29);
    /// Room for the kernels' `Control`, which comes first.
    pub const CONTROL_WORDS: usize = 32;
}

/// Sections of one tensor, in words.
pub struct Scratch {
    pub tensor: Tensor,
    /// A `Ranking` of the winners.
    pub ranks: Range<usize>,
    /// For a key that lost, an earlier position of the same key.
    pub links: Range<usize>,
    /// An insert keeps its records in `indices`, so only an erase has these.
    pub records: Range<usize>,
    /// In an erase, each holder's row.
    pub rows: Range<usize>,
}

impl Scratch {
    pub fn for_insert(count: usize, device: Device) -> Result<Self> {
        Self::new(count, 0, device)
    }

    pub fn for_erase(count: usize, device: Device) -> Result<Self> {
        Self::new(count, count, device)
    }

    fn new(count: usize, record_count: usize, device: Device) -> Result<Self> {
        let mut end = CONTROL_WORDS;
        let mut take = |words: usize| {
            let section = end..end + words;
            // Whole cache lines, so that a warp's accesses do not straddle them.
            end = section.end.next_multiple_of(32);
            section
        };
        let ranks = take(Ranking::length(count));
        let (links, records, rows) = (take(count), take(record_count), take(record_count));
        let tensor = empty(&[end], Kind::Int, device)?;
        Ok(Self { tensor, ranks, links, records, rows })
    }
}
