//! A forest of slots that threads join without locks. `kernels/clusters/forest.cuh` is the same on
//! the GPU.
//!
//! A parent is never above its child, so there are no cycles, and a root changes only by a
//! compare-and-swap. Any other slot may be given any of its ancestors. Which slots share a tree in
//! the end does not depend on the order of the joins.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// The parent of a slot that is in no tree.
pub const NONE: u32 = u32::MAX;

#[derive(Clone, Copy)]
pub struct Forest<'a>(pub &'a [AtomicU32]);

impl Forest<'_> {
    #[inline(always)]
    pub fn parent(self, slot: u32) -> u32 {
        self.0[slot as usize].load(Relaxed)
    }

    /// It halves the path on the way.
    pub fn root(self, mut slot: u32) -> u32 {
        let mut parent = self.parent(slot);
        loop {
            let above = self.parent(parent);
            if above == parent {
                return parent;
            }
            self.0[slot as usize].store(above, Relaxed);
            (slot, parent) = (parent, above);
        }
    }

    pub fn unite(self, first: u32, second: u32) {
        let mut roots = [first, second].map(|slot| self.root(slot));
        while roots[0] != roots[1] {
            let (low, high) = (roots[0].min(roots[1]), roots[0].max(roots[1]));
            match self.0[high as usize].compare_exchange(high, low, Relaxed, Relaxed) {
                Ok(_) => return,
                Err(found) => roots = [low, self.root(found)],
            }
        }
    }
}
