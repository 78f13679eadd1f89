// One stable pass of the radix sort. A block ranks a tile of keys by digit, learns from the earlier
// tiles where each digit's run goes, and writes the runs from shared memory.

#include "bucket_sort/starts.cuh"

constexpr u32 SORT_WARPS = SORT_THREADS / WARP_SIZE;

// A word of `progress` is zero until written. Then it is one more than the digit's count in that
// tile alone or, with this bit, in all tiles up to it.
constexpr u32 CUMULATIVE = 1u << 31;

// The lanes whose digit is this lane's. Ballots beat `__match_any_sync` when most digits differ.
DEVICE u32 lanes_with(u32 digit, u32 bits) {
  u32 lanes = FULL_WARP;
#pragma unroll
  for (u32 bit = 0; bit < MAX_DIGIT_BITS; ++bit) {
    // Few digits are narrower than this, so the lower bits are not worth a branch.
    if (bit >= MAX_DIGIT_BITS - 2 && bit >= bits) break;
    const bool set = digit >> bit & 1;
    const u32 voted = __ballot_sync(FULL_WARP, set);
    lanes &= set ? voted : ~voted;
  }
  return lanes;
}

// How often a digit occurs before `tile`. Tiles are numbered as their blocks start, and publish
// their own counts before they wait, so the wait ends.
DEVICE u32 count_before(const volatile u32* progress, u32 digits, i32 tile) {
  constexpr i32 WINDOW = 8;
  u32 sum = 0;
  while (true) {
    u32 words[WINDOW];
#pragma unroll
    for (i32 i = 0; i < WINDOW; ++i) {
      words[i] = tile > i ? progress[(u64)(tile - 1 - i) * digits] : CUMULATIVE + 1;
    }
#pragma unroll
    for (i32 i = 0; i < WINDOW; ++i) {
      if (words[i] == 0) break;
      sum += (words[i] & ~CUMULATIVE) - 1;
      if (words[i] & CUMULATIVE) return sum;
      --tile;
    }
  }
}

template <u32 TILE>
DEVICE void sort_tile(const SortPass& pass) {
  await_previous_kernel();
  if (is_shut(pass.gate)) return;
  constexpr u32 ITEMS = TILE / SORT_THREADS;
  __shared__ union {
    u16 counts[SORT_WARPS][SORT_THREADS];
    uint2 ranked[TILE];
  } shared;
  __shared__ u32 destinations[SORT_THREADS];
  __shared__ u32 tile;

  const u32 digits = 1u << pass.digit_bits;
  const auto digit_of = [&](u32 key) { return key >> pass.shift & (digits - 1); };
  const u32 warp = threadIdx.x / WARP_SIZE, own_digit = threadIdx.x;
  if (threadIdx.x == 0) tile = atomicAdd(pass.next_tile, 1);
  const u32 overall_count = pass.histogram[own_digit];
#pragma unroll
  for (u32 w = 0; w < SORT_WARPS; ++w) shared.counts[w][own_digit] = 0;
  __syncthreads();

  // The last tile is padded with keys that rank last.
  u32 keys[ITEMS], ids[ITEMS], ranks[ITEMS];
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) {
    const u32 item = tile * TILE + (warp * ITEMS + i) * WARP_SIZE + lane_id();
    keys[i] = item < pass.count ? pass.keys[item] : ~0u;
    ids[i] = item < pass.count && pass.ids ? pass.ids[item] : item;
  }
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) {
    const u32 digit = digit_of(keys[i]), peers = lanes_with(digit, pass.digit_bits);
    ranks[i] = shared.counts[warp][digit] + __popc(peers & lanes_below());
    __syncwarp();
    if (peers >> lane_id() == 1) shared.counts[warp][digit] = ranks[i] + 1;
    __syncwarp();
  }
  __syncthreads();

  u32 count = 0;
#pragma unroll
  for (u32 w = 0; w < SORT_WARPS; ++w) count += shared.counts[w][own_digit];
  volatile u32* progress = pass.progress + own_digit;
  if (own_digit < digits) progress[(u64)tile * digits] = count + 1;

  // One scan gives the digit's start in the whole array and in this tile.
  u64 unused;
  const u64 starts = block_exclusive_sum((u64)overall_count << 32 | count, unused);
  u32 cursor = (u32)starts;
#pragma unroll
  for (u32 w = 0; w < SORT_WARPS; ++w) {
    const u32 in_warp = shared.counts[w][own_digit];
    shared.counts[w][own_digit] = cursor;
    cursor += in_warp;
  }
  __syncthreads();
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) ranks[i] += shared.counts[warp][digit_of(keys[i])];
  __syncthreads();
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) shared.ranked[ranks[i]] = {keys[i], ids[i]};

  if (own_digit < digits) {
    const u32 before = count_before(progress, digits, tile);
    progress[(u64)tile * digits] = CUMULATIVE + before + count + 1;
    destinations[own_digit] = (u32)(starts >> 32) + before - (u32)starts;
  }
  __syncthreads();

#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) {
    const u32 rank = i * SORT_THREADS + threadIdx.x;
    if (tile * TILE + rank >= pass.count) break;
    const uint2 item = shared.ranked[rank];
    const u32 position = destinations[digit_of(item.x)] + rank;
    pass.sorted_keys[position] = item.x;
    pass.sorted_ids[position] = item.y;
  }
}

KERNEL(SORT_THREADS) sort_small_tiles(SortPass pass) { sort_tile<SMALL_TILE>(pass); }

extern "C" __global__ void __launch_bounds__(SORT_THREADS, 2) sort_large_tiles(SortPass pass) {
  sort_tile<LARGE_TILE>(pass);
}

KERNEL(STARTS_THREADS) find_starts(FindStarts find) {
  await_previous_kernel();
  write_starts(find, blockIdx.x);
}
