// Ordering a short row by counting, for each neighbour, the lesser keys. That takes fewer steps
// than a sorting network, but fails if two keys are equal.

#pragma once

#include "walk/neighbor.cuh"

// A whole warp ranks `length` neighbours. A lane has those numbered `i * WARP_SIZE + lane_id()`,
// and `keys` is shared memory for all of them, aligned to 16 bytes.
template <u32 ITEMS>
DEVICE bool rank_neighbors(const Neighbor (&own)[ITEMS], u32 length, u32* keys,
                           u32 (&ranks)[ITEMS]) {
  u32 own_keys[ITEMS], sum = 0;
  __syncwarp();
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) {
    // Rounding keeps the order, or makes a tie. A measure's bits are in its own order.
    const u32 key = BY_INDEX ? (u32)own[i].entry : __float_as_uint(own[i].measure);
    keys[i * WARP_SIZE + lane_id()] = own_keys[i] = i * WARP_SIZE + lane_id() < length ? key : ~0u;
    ranks[i] = 0;
  }
  __syncwarp();
#pragma unroll 2
  for (u32 first = 0; first < length; first += 4) {
    const uint4 four = *(const uint4*)(keys + first);
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
      ranks[i] += (four.x < own_keys[i]) + (four.y < own_keys[i]) + (four.z < own_keys[i]) +
                  (four.w < own_keys[i]);
    }
  }
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) sum += i * WARP_SIZE + lane_id() < length ? ranks[i] : 0;
  return 2 * of_lane(warp_inclusive_sum(sum), WARP_SIZE - 1) == length * (length - 1);
}

// Calls `write(rank, neighbor)` for each of `length` neighbours, which `neighbor_at` gives, or else
// returns false. There is at least one.
template <u32 ITEMS, class NeighborAt, class Write>
DEVICE bool write_by_rank(u32 length, u32* keys, NeighborAt neighbor_at, Write write) {
  if constexpr (ITEMS > 1) {
    constexpr u32 FEWER = (ITEMS + 1) / 2;
    if (length <= FEWER * WARP_SIZE) return write_by_rank<FEWER>(length, keys, neighbor_at, write);
  }
  Neighbor own[ITEMS];
  u32 ranks[ITEMS];
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) own[i] = neighbor_at(min(i * WARP_SIZE + lane_id(), length - 1));
  if (!rank_neighbors(own, length, keys, ranks)) return false;
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) {
    if (i * WARP_SIZE + lane_id() < length) write(ranks[i], own[i]);
  }
  return true;
}
