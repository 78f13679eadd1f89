// Kernels in which a few lanes take the channels of one pair.

#include "segments/index.cuh"
#include "segments/rows.cuh"
#include "segments/values.cuh"

constexpr u32 ITEMS = MAX_TILE / THREADS;
// The pairs whose loads are in flight together.
constexpr u32 BATCH = 4;

// A block's pairs. Places past its end name no row.
struct Tile {
  u64 named[MAX_TILE];
  u32 rows[MAX_TILE];
  Value numbers[MAX_TILE];

  // The caller synchronizes.
  DEVICE void load(const EachPair& job, u64 first) {
    IndexReader index{job.index};
    u64 entries[ITEMS];
    u32 found[ITEMS];
    index.read(entries, [&](u32 i) {
      const u32 place = i * THREADS + threadIdx.x;
      return place < job.tile ? first + place : NO_ROW;
    });
    find_rows(job.rows, first, job.tile, found);
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
      named[i * THREADS + threadIdx.x] = entries[i];
      rows[i * THREADS + threadIdx.x] = found[i];
    }
  }
};

KERNEL(THREADS) add_to_named_rows(EachPair job) {
  __shared__ Tile tile;
  const u64 first = (u64)blockIdx.x * job.tile;
  for (u32 place = threadIdx.x; place < job.tile && first + place < job.index.length;
       place += THREADS) {
    tile.numbers[place] = job.numbers ? __ldg((const Value*)job.numbers + first + place) : 1;
  }
  tile.load(job, first);
  __syncthreads();

  const u32 step = THREADS / job.lanes;
  for (u64 unit = threadIdx.x % job.lanes; unit < job.units; unit += job.lanes) {
    // A scan's nearby pairs name the same rows, so a thread's terms wait until its row changes.
    u64 row = NO_ROW;
    Channels<Value> sums = {};
    const auto move_to = [&](u64 next) {
      if (next == row) return;
#pragma unroll
      for (u32 c = 0; c < WIDTH; ++c) {
        if (row != NO_ROW)
          atomicAdd((Value*)job.named + (row * job.units + unit) * WIDTH + c, sums[c]);
        sums[c] = 0;
      }
      row = next;
    };
    for (u32 start = threadIdx.x / job.lanes; start < job.tile; start += BATCH * step) {
      Channels<Value> values[BATCH];
#pragma unroll
      for (u32 i = 0; i < BATCH; ++i) {
        values[i] =
            load_channels<Value>(job.row_values, tile.rows[start + i * step] * job.units + unit);
      }
#pragma unroll
      for (u32 i = 0; i < BATCH; ++i) {
        const u32 place = start + i * step;
        if (tile.named[place] == NO_ROW) continue;
        move_to(tile.named[place]);
#pragma unroll
        for (u32 c = 0; c < WIDTH; ++c) sums[c] += tile.numbers[place] * values[i][c];
      }
    }
    move_to(NO_ROW);
  }
}

KERNEL(THREADS) write_dots(EachPair job) {
  __shared__ Tile tile;
  const u64 first = (u64)blockIdx.x * job.tile;
  tile.load(job, first);
  __syncthreads();

  const u32 step = THREADS / job.lanes, lane = threadIdx.x % job.lanes;
  for (u32 start = threadIdx.x / job.lanes; start < job.tile; start += BATCH * step) {
    Value sums[BATCH] = {};
    for (u64 unit = lane; unit < job.units; unit += job.lanes) {
      Channels<Value> named[BATCH] = {}, own[BATCH] = {};
#pragma unroll
      for (u32 i = 0; i < BATCH; ++i) {
        const u32 place = start + i * step;
        if (tile.named[place] == NO_ROW) continue;
        named[i] = load_channels<Value>(job.named, tile.named[place] * job.units + unit);
        own[i] = load_channels<Value>(job.row_values, tile.rows[place] * job.units + unit);
      }
#pragma unroll
      for (u32 i = 0; i < BATCH; ++i) {
#pragma unroll
        for (u32 c = 0; c < WIDTH; ++c) sums[i] += named[i][c] * own[i][c];
      }
    }
    for (u32 distance = job.lanes / 2; distance > 0; distance /= 2) {
#pragma unroll
      for (u32 i = 0; i < BATCH; ++i) sums[i] += __shfl_xor_sync(FULL_WARP, sums[i], distance);
    }
#pragma unroll
    for (u32 i = 0; i < BATCH; ++i) {
      if (lane == 0) tile.numbers[start + i * step] = sums[i];
    }
  }
  __syncthreads();
  for (u32 place = threadIdx.x; place < job.tile && first + place < job.index.length;
       place += THREADS) {
    ((Value*)job.numbers)[first + place] = tile.numbers[place];
  }
}
