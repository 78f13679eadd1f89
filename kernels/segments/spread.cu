// The backward pass of a mean or an extreme: each position's share of its row's gradient.

#include "segments/index.cuh"
#include "segments/values.cuh"

KERNEL(THREADS) spread_rows(Spread job) {
  IndexReader index{job.index};
  const u64 first = (u64)blockIdx.x * THREADS * ITEMS + threadIdx.x;
  Channels<Value> shares[ITEMS] = {};
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) {
    const u64 target = first + i * THREADS, position = target / job.units, row = index[position];
    if (row == NO_ROW) continue;
    const u64 unit = row * job.units + (target - position * job.units);
    shares[i] = load_channels<Value>(job.values, unit);
    if (job.is_mean) {
      const Value count = __ldg(job.detail + row);
#pragma unroll
      for (u32 c = 0; c < WIDTH; ++c) shares[i][c] /= count;
    } else {
      const Channels<i32> sources = load_channels<i32>(job.detail, unit);
#pragma unroll
      for (u32 c = 0; c < WIDTH; ++c) shares[i][c] = sources[c] == (i32)position ? shares[i][c] : 0;
    }
  }
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) {
    const u64 target = first + i * THREADS;
    if (target < job.index.length * job.units) ((Channels<Value>*)job.result)[target] = shares[i];
  }
}
