//! Memory that several threads write, each in its own places.

use std::marker::PhantomData;
use std::ops::Range;

use anyhow::Result;
use bytemuck::Pod;
use tch::Tensor;

use super::Workers;
use super::memory::{prefetch_address, prefetch_row_at};
use crate::torch::TensorExt;

/// A result whose rows are written by different threads, in no order.
pub struct Scattered<'a, T> {
    all: *mut [T],
    tensor: PhantomData<&'a mut [T]>,
}

// SAFETY: threads reach the elements only through `row`, whose callers keep them apart.
unsafe impl<T: Send> Sync for Scattered<'_, T> {}

impl<'a, T: Pod> Scattered<'a, T> {
    pub fn new(tensor: &'a mut Tensor) -> Result<Self> {
        tensor.as_mut_slice().map(Self::of_slice)
    }

    /// For a result that is yet to be written. Each thread first takes the faults of pages of its own,
    /// since threads that write neighbouring rows would all wait for the same page.
    pub fn unwritten(tensor: &'a mut Tensor, workers: &Workers) -> Result<Self> {
        const SHARE: usize = 2 << 20;
        let all: &mut [T] = tensor.as_mut_slice()?;
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(all);
        if workers.count() > 1 && bytes.len() > 4 * SHARE {
            let (head, rest) = bytes.split_at_mut(bytes.as_ptr().align_offset(SHARE));
            workers.for_each(std::iter::once(head).chain(rest.chunks_mut(SHARE)), |share| {
                share.iter_mut().step_by(4096).for_each(|byte| *byte = 0);
            });
        }
        Ok(Self::of_slice(all))
    }

    pub fn of_slice(all: &'a mut [T]) -> Self {
        Self { all, tensor: PhantomData }
    }

    /// As `prefetch`, for rows that all have one length, which then decides the number of lines.
    #[inline(always)]
    pub fn prefetch_row(&self, range: Range<usize>) {
        prefetch_row_at(self.all.cast::<T>().wrapping_add(range.start), range.end - range.start);
    }

    /// # Safety
    /// No other row that overlaps this one may be in use.
    #[expect(clippy::mut_from_ref)]
    #[inline(always)]
    pub unsafe fn row(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.all.len());
        // SAFETY: the range is within the slice, and the caller has it to itself.
        unsafe {
            std::slice::from_raw_parts_mut(self.all.cast::<T>().add(range.start), range.len())
        }
    }

    #[inline(always)]
    pub fn prefetch(&self, range: Range<usize>) {
        let per_line = 64 / size_of::<T>();
        if self.all.len() > 0 {
            for line in 0..4 {
                let element = range.end.min(range.start + line * per_line);
                prefetch_address(self.all.cast::<T>().wrapping_add(element));
            }
        }
    }
}
