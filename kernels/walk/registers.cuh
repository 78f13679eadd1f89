// Sorting networks for neighbours in registers: within a lane, and across a warp.

#pragma once

#include "walk/neighbor.cuh"

// Field by field, or float64 ones would be kept in memory.
DEVICE Neighbor either(bool first, Neighbor a, Neighbor b) {
  return {first ? a.measure : b.measure, first ? a.entry : b.entry};
}

DEVICE void put_in_order(const Views& views, Neighbor& low, Neighbor& high) {
  const Neighbor a = low, b = high;
  const bool swaps = precedes(views, b, a);
  low = either(swaps, b, a);
#if REAL_BITS == 32
  if constexpr (!HAS_VIEWS) {
    // Selections queue for the unit that compares. These two copies, by exact arithmetic with a 1
    // that the compiler cannot see, take other units.
    asm("{.reg .pred p; setp.ne.u32 p, %4, 0;"
        "@p add.f32 %0, %2, 0f80000000; @p mul.lo.u32 %1, %3, %5;}"
        : "+f"(high.measure), "+r"((u32&)high.entry)
        : "f"(a.measure), "r"((u32)a.entry), "r"((u32)swaps), "r"(blockDim.y));
    return;
  }
#endif
  high = either(swaps, a, b);
}

// Sorts a lane's neighbours, which rise and then fall.
template <u32 ITEMS, u32 STRIDE = ITEMS / 2>
DEVICE void merge_items(const Views& views, Neighbor (&own)[ITEMS]) {
  if constexpr (STRIDE > 0) {
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
      if (!(i & STRIDE)) put_in_order(views, own[i], own[i | STRIDE]);
    }
    merge_items<ITEMS, STRIDE / 2>(views, own);
  }
}

// Batcher's odd-even merge sort, which compares less often than a bitonic one.
template <u32 ITEMS, u32 HALF = 1, u32 STRIDE = 1>
DEVICE void sort_items(const Views& views, Neighbor (&own)[ITEMS]) {
  if constexpr (HALF < ITEMS) {
#pragma unroll
    for (u32 i = 0; i + STRIDE < ITEMS; ++i) {
      const bool is_low = bool(i & STRIDE) == (STRIDE < HALF);
      if (is_low && (i ^ (i + STRIDE)) < 2 * HALF) put_in_order(views, own[i], own[i + STRIDE]);
    }
    sort_items<ITEMS, STRIDE == 1 ? 2 * HALF : HALF, STRIDE == 1 ? 2 * HALF : STRIDE / 2>(views,
                                                                                          own);
  }
}

// Sorts groups of `2 * half` lanes that rise and then fall or, with `starts_mirrored`, whose halves
// each rise. A lane's items follow each other.
template <u32 ITEMS>
DEVICE void merge_lanes(const Views& views, Neighbor (&own)[ITEMS], u32 half,
                        bool starts_mirrored) {
#pragma unroll
  for (u32 stride = half; stride > 0; stride /= 2) {
    const bool mirrors = starts_mirrored && stride == half;
    const u32 partner = mirrors ? 2 * half - 1 : stride;
    Neighbor others[ITEMS];
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
      const Neighbor given = mirrors ? own[ITEMS - 1 - i] : own[i];
      others[i] = {__shfl_xor_sync(FULL_WARP, given.measure, partner),
                   __shfl_xor_sync(FULL_WARP, given.entry, partner)};
    }
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
      own[i] =
          either(precedes(views, others[i], own[i]) == !(lane_id() & stride), others[i], own[i]);
    }
  }
  merge_items(views, own);
}

template <u32 ITEMS>
DEVICE void sort_lanes(const Views& views, Neighbor (&own)[ITEMS]) {
  sort_items(views, own);
#pragma unroll
  for (u32 half = 1; half < WARP_SIZE; half *= 2) merge_lanes(views, own, half, true);
}

DEVICE Neighbor sort_lanes(const Views& views, Neighbor only) {
  Neighbor own[] = {only};
  sort_lanes(views, own);
  return own[0];
}
