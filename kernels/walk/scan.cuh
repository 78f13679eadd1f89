// Turns lengths into splits, in one pass. The lengths may be the upper half of the splits' own
// memory: a tile overwrites only lengths of its own and of earlier tiles, and by then it has their
// sums, so they have been read.

#pragma once

// A word of `progress` is zero until written. Then it has one of these bits, and a sum.
constexpr u64 OF_TILE = 1ull << 62, CUMULATIVE = 1ull << 63, SUM = OF_TILE - 1;

// The sum of all tiles before `tile`, by a whole warp. Tiles are numbered as their blocks start,
// and publish their own sums before they wait, so the wait ends.
DEVICE u64 sum_before(const volatile u64* progress, i32 tile) {
  u64 sum = 0;
  for (i32 earlier = tile - 1 - (i32)lane_id();; earlier -= WARP_SIZE) {
    u64 word = CUMULATIVE;
    if (earlier >= 0) {
      do word = progress[earlier]; while (word == 0);
    }
    const u32 cumulative = __ballot_sync(FULL_WARP, word >= CUMULATIVE);
    if (!(cumulative & lanes_below())) sum += word & SUM;
    if (cumulative) return __shfl_sync(FULL_WARP, warp_inclusive_sum(sum), WARP_SIZE - 1);
  }
}

// For a kernel of SCAN_THREADS threads.
template <class LengthOf>
DEVICE void scan_lengths(const Scan& scan, LengthOf length_of) {
  constexpr u32 ITEMS = SCAN_TILE / SCAN_THREADS;
  __shared__ u32 tile;
  __shared__ u64 tile_start;
  if (threadIdx.x == 0) tile = atomicAdd(scan.progress, 1ull);
  __syncthreads();

  const u32 first = tile * SCAN_TILE + threadIdx.x / WARP_SIZE * ITEMS * WARP_SIZE + lane_id();
  u64 ends[ITEMS], of_warp = 0, of_tile;
  // With no branch between them, the loads are in flight together.
  if (scan.count > 0) {
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) ends[i] = length_of(min(first + i * WARP_SIZE, scan.count - 1));
  }
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) ends[i] = first + i * WARP_SIZE < scan.count ? ends[i] : 0;
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) {
    ends[i] = of_warp + warp_inclusive_sum(ends[i]);
    of_warp = __shfl_sync(FULL_WARP, ends[i], WARP_SIZE - 1);
  }
  const u64 warp_start =
      __shfl_sync(FULL_WARP, block_exclusive_sum(lane_id() ? 0 : of_warp, of_tile), 0);

  if (threadIdx.x < WARP_SIZE) {
    volatile u64* progress = scan.progress + 1;
    if (threadIdx.x == 0) progress[tile] = OF_TILE | of_tile;
    const u64 before = sum_before(progress, tile);
    if (threadIdx.x == 0) {
      progress[tile] = CUMULATIVE | (before + of_tile);
      tile_start = before;
      if (tile == 0) scan.splits[0] = 0;
      if (tile == gridDim.x - 1 && scan.total) *scan.total = before + of_tile;
    }
  }
  __syncthreads();
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) {
    const u32 row = first + i * WARP_SIZE;
    if (row < scan.count) scan.splits[row + 1] = tile_start + warp_start + ends[i];
  }
}
