//! Comparing a key with the one that a slot stands for, where the slot holds only a fingerprint.

use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use anyhow::Result;

use crate::cpu::prefetch;
use crate::hashmap::map::Map;
use crate::torch::TensorExt;

/// The keys of a window, and those of the map.
///
/// A slot names its owner by a *number*. Below `first_pending` that is a row. From there on it is an
/// offset in the window: a new key whose row is not yet known.
#[derive(Clone, Copy)]
pub struct Owners<'a> {
    window: &'a [u8],
    /// The keys that are looked for: the window, or its end.
    own: &'a [u8],
    key_buffer: &'a [u8],
    key_bytes: usize,
    first_pending: usize,
    /// If there is one, pending numbers count its offsets instead.
    list: Option<&'a [AtomicU16]>,
}

impl<'a> Owners<'a> {
    /// With nothing pending.
    #[inline(always)]
    pub fn new(key_buffer: &'a [u8], key_bytes: usize, window: &'a [u8]) -> Self {
        Self { window, own: window, key_buffer, key_bytes, first_pending: usize::MAX, list: None }
    }

    pub fn of_map(map: &Map<'a>, window: &'a [u8]) -> Result<Self> {
        Ok(Self::new(map.key_buffer.as_slice()?, map.layout.format.bytes(), window))
    }

    pub fn pending_from(self, first: u32) -> Self {
        Self { first_pending: first as usize, ..self }
    }

    pub fn listed_in(self, list: &'a [AtomicU16]) -> Self {
        Self { list: Some(list), ..self }
    }

    /// Offsets then count from the window's key `count`. Pending numbers stay as they are.
    pub fn skip(self, count: usize) -> Self {
        Self { own: &self.own[count * self.key_bytes..], ..self }
    }

    /// The keys among which an owner's lies, and its first byte there.
    #[inline(always)]
    fn locate(&self, number: u32) -> (&[u8], usize) {
        let (source, index) = match (number as usize).checked_sub(self.first_pending) {
            None => (self.key_buffer, number as usize),
            Some(pending) => {
                let listed = self.list.and_then(|list| list.get(pending));
                (self.window, listed.map_or(pending, |offset| offset.load(Relaxed).into()))
            }
        };
        (source, index * self.key_bytes)
    }

    /// Whether they are so few that prefetching costs more than it saves.
    #[inline(always)]
    pub fn are_cached(&self) -> bool {
        self.key_buffer.len() <= 1 << 20
    }

    #[inline(always)]
    pub fn prefetch(&self, number: u32, offset: usize) {
        let (source, start) = self.locate(number);
        prefetch(source, start);
        prefetch(source, start + self.key_bytes - 1);
        prefetch(self.own, offset * self.key_bytes);
    }

    /// Whether an owner has the window's key at `offset`. A damaged slot may name one that does not
    /// exist.
    #[inline(always)]
    pub fn has_key(&self, number: u32, offset: usize) -> bool {
        let length = self.key_bytes;
        let own = &self.own[offset * length..][..length];
        let (source, start) = self.locate(number);
        // In pieces that may overlap, since calling `memcmp` costs more than so short a comparison.
        source.get(start..start + length).is_some_and(|theirs| match length {
            8..16 => same_ends::<8>(own, theirs),
            16..=32 => same_ends::<16>(own, theirs),
            33.. => same_ends::<16>(own, theirs) & same_ends::<16>(&own[16..], &theirs[16..]),
            4..8 => same_ends::<4>(own, theirs),
            _ => same_ends::<2>(own, theirs),
        })
    }
}

#[inline(always)]
fn same_ends<const BYTES: usize>(a: &[u8], b: &[u8]) -> bool {
    (a.first_chunk::<BYTES>() == b.first_chunk()) & (a.last_chunk::<BYTES>() == b.last_chunk())
}
