#include "segments/index.cuh"
#include "segments/rows.cuh"

constexpr u32 TILE = ITEMS * THREADS, WARPS = THREADS / WARP_SIZE;

// A thread's pairs of its block's tile. Padding is NO_ROW, which is -1.
using Column = u64[ITEMS];

DEVICE u64 own_pair(u32 i) { return (u64)blockIdx.x * TILE + i * THREADS + threadIdx.x; }

DEVICE void read_owners(const Edges& job, Column& owners) {
  if (job.listed.entries)
    return IndexReader{job.listed}.read(owners, [](u32 i) { return own_pair(i); });
  u32 rows[ITEMS];
  find_rows(job.rows, (u64)blockIdx.x * TILE, TILE, rows);
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) owners[i] = rows[i];
}

// `place_of(i)` is NO_ROW for a pair that is left out.
template <class PlaceOf>
DEVICE void write(i64* result, const Column& column, PlaceOf place_of) {
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) {
    if (place_of(i) != NO_ROW) result[place_of(i)] = column[i];
  }
}

KERNEL(THREADS) write_edges(Edges job) {
  const auto place_of = [&](u32 i) {
    return own_pair(i) < job.index.length ? own_pair(i) : NO_ROW;
  };
  Column column;
  IndexReader{job.index}.read(column, [](u32 i) { return own_pair(i); });
  u32 kept = 0, total;
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) kept += column[i] != NO_ROW;
  if (job.entries) write(job.entries, column, place_of);
  if (job.owners && job.index.length > 0) {
    read_owners(job, column);
    write(job.owners, column, place_of);
  }
  assert_splits(job.rows);
  if (!job.tile_counts) return;
  block_exclusive_sum(kept, total);
  if (threadIdx.x == 0) job.tile_counts[blockIdx.x] = total;
}

KERNEL(THREADS) write_kept_edges(Edges job) {
  // For each stretch of 32 pairs, its kept ones; then those of the stretches before it.
  __shared__ u32 stretches[ITEMS * WARPS];
  Column column;
  IndexReader{job.index}.read(column, [](u32 i) { return own_pair(i); });
  const u32 warp = threadIdx.x / WARP_SIZE;
  const u64 start = blockIdx.x > 0 ? job.tile_counts[blockIdx.x - 1] : 0;
  u32 kept[ITEMS], unused;
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) {
    kept[i] = __ballot_sync(FULL_WARP, column[i] != NO_ROW);
    if (lane_id() == 0) stretches[i * WARPS + warp] = __popc(kept[i]);
  }
  __syncthreads();
  const bool has_stretch = threadIdx.x < ITEMS * WARPS;
  const u32 before = block_exclusive_sum(has_stretch ? stretches[threadIdx.x] : 0, unused);
  if (has_stretch) stretches[threadIdx.x] = before;
  __syncthreads();
  const auto place_of = [&](u32 i) {
    if (!(kept[i] >> lane_id() & 1)) return NO_ROW;
    return start + (stretches[i * WARPS + warp] + __popc(kept[i] & lanes_below()));
  };
  write(job.entries, column, place_of);
  read_owners(job, column);
  write(job.owners, column, place_of);
}
