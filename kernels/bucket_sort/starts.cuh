// Where each bucket starts among the sorted keys. A search costs the same for any spread of keys,
// whereas filling the gaps between keys would leave a long gap to one thread.

#pragma once

#include "bisect.cuh"

// By a block of STARTS_THREADS threads, which has this number.
DEVICE void write_starts(const FindStarts& find, u32 block) {
  constexpr u32 ITEMS = STARTS_PER_BLOCK / STARTS_THREADS;
  __shared__ u32 bounds[2];
  const u32 first = block * STARTS_PER_BLOCK, warp = threadIdx.x / WARP_SIZE;
  if (warp < 2) {
    const u32 bound = warp_partition_point(find.count, [&](u32 place) {
      return find.sorted_keys[place] < first + warp * STARTS_PER_BLOCK;
    });
    if (lane_id() == 0) bounds[warp] = bound;
  }
  __syncthreads();

  const u32 own = first + threadIdx.x;
  u32 starts[ITEMS];
  partition_points(bounds[0], bounds[1], starts, [&](u32 place, u32 i) {
    return find.sorted_keys[place] < own + i * STARTS_THREADS;
  });
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) {
    const u32 bucket = own + i * STARTS_THREADS;
    if (bucket < find.start_count) find.starts[bucket] = starts[i];
  }
}
