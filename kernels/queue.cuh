#pragma once

// Those of a tile's items that have to wait for memory, packed so that each warp waits with all
// its lanes. It lives in shared memory; a barrier separates clearing, pushing and reading.
template <u32 CAPACITY>
struct Queue {
  u32 length;
  u16 items[CAPACITY];

  DEVICE void clear() {
    if (threadIdx.x == 0) length = 0;
  }

  // Pushes `item_of(i)` where `wanted[i]`. Every lane of the warp must call it.
  template <u32 N, class ItemOf>
  DEVICE void push(const bool (&wanted)[N], ItemOf item_of) {
    u32 places[N], count = 0, start = 0;
#pragma unroll
    for (u32 i = 0; i < N; ++i) {
      const u32 lanes = __ballot_sync(FULL_WARP, wanted[i]);
      places[i] = count + __popc(lanes & lanes_below());
      count += __popc(lanes);
    }
    if (lane_id() == 0) start = atomicAdd(&length, count);
    start = __shfl_sync(FULL_WARP, start, 0);
#pragma unroll
    for (u32 i = 0; i < N; ++i) {
      if (wanted[i]) items[start + places[i]] = item_of(i);
    }
  }
};
