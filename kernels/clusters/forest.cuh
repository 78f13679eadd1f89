// The forest of core points. src/clusters/forest.rs is the same on the CPU, and explains it.

#pragma once

constexpr u32 NONE = ~0u;

DEVICE u32 root_of(volatile u32* parents, u32 slot) {
  u32 parent = parents[slot];
  for (u32 above; (above = parents[parent]) != parent; slot = parent, parent = above)
    parents[slot] = above;
  return parent;
}

DEVICE void unite(u32* parents, u32 first, u32 second) {
  first = root_of(parents, first), second = root_of(parents, second);
  while (first != second) {
    const u32 low = min(first, second), high = max(first, second);
    const u32 found = atomicCAS(parents + high, high, low);
    if (found == high) return;
    first = low, second = root_of(parents, found);
  }
}
