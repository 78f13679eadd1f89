#include "segments/index.cuh"
#include "segments/rows.cuh"

constexpr u32 TILE = ITEMS * THREADS, WARPS = THREADS / WARP_SIZE;

// A thread's pairs of its block's tile. Padding is NO_ROW, which is -1.
struct Pairs {
  u64 entries[ITEMS], owners[ITEMS];

  static DEVICE u64 number(u32 i) { return (u64)blockIdx.x * TILE + i * THREADS + threadIdx.x; }

  DEVICE explicit Pairs(const Edges& job) {
    IndexReader index{job.index}, listed{job.listed};
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) entries[i] = index[number(i)];
    if (job.listed.entries) {
#pragma unroll
      for (u32 i = 0; i < ITEMS; ++i) owners[i] = listed[number(i)];
    } else if (job.owners) {
      u32 rows[ITEMS];
      find_rows(job.rows, (u64)blockIdx.x * TILE, TILE, rows);
#pragma unroll
      for (u32 i = 0; i < ITEMS; ++i) owners[i] = rows[i];
    }
  }
};

KERNEL(THREADS) write_edges(Edges job) {
  assert_splits(job.rows);
  if (job.index.length == 0) return;
  const Pairs pairs(job);
  u32 kept = 0, total;
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) {
    if (Pairs::number(i) >= job.index.length) break;
    if (job.entries) job.entries[Pairs::number(i)] = pairs.entries[i];
    if (job.owners) job.owners[Pairs::number(i)] = pairs.owners[i];
    kept += pairs.entries[i] != NO_ROW;
  }
  if (!job.tile_counts) return;
  block_exclusive_sum(kept, total);
  if (threadIdx.x == 0) job.tile_counts[blockIdx.x] = total;
}

KERNEL(THREADS) write_kept_edges(Edges job) {
  // For each stretch of 32 pairs, its kept ones; then those of the stretches before it.
  __shared__ u32 stretches[ITEMS * WARPS];
  const Pairs pairs(job);
  const u32 warp = threadIdx.x / WARP_SIZE;
  u32 kept[ITEMS], unused;
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) {
    kept[i] = __ballot_sync(FULL_WARP, pairs.entries[i] != NO_ROW);
    if (lane_id() == 0) stretches[i * WARPS + warp] = __popc(kept[i]);
  }
  __syncthreads();
  const bool has_stretch = threadIdx.x < ITEMS * WARPS;
  const u32 before = block_exclusive_sum(has_stretch ? stretches[threadIdx.x] : 0, unused);
  if (has_stretch) stretches[threadIdx.x] = before;
  __syncthreads();
  const u64 start = blockIdx.x > 0 ? job.tile_counts[blockIdx.x - 1] : 0;
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) {
    if (pairs.entries[i] == NO_ROW) continue;
    const u64 place = start + stretches[i * WARPS + warp] + __popc(kept[i] & lanes_below());
    job.entries[place] = pairs.entries[i];
    job.owners[place] = pairs.owners[i];
  }
}
