// The backward pass of a mean or an extreme: each position's share of its row's gradient.

#include "segments/index.cuh"
#include "segments/values.cuh"

KERNEL(THREADS) spread_rows(Spread job) {
  IndexReader index{job.index};
  const u64 first = (u64)blockIdx.x * THREADS * ITEMS + threadIdx.x;
  u64 positions[ITEMS], rows[ITEMS];
  Channels<Value> shares[ITEMS] = {};
  Channels<i32> details[ITEMS] = {};
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) positions[i] = (first + i * THREADS) / job.units;
  index.read(rows, [&](u32 i) { return positions[i]; });
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) {
    if (rows[i] == NO_ROW) continue;
    const u64 unit = rows[i] * job.units + (first + i * THREADS - positions[i] * job.units);
    shares[i] = load_channels<Value>(job.values, unit);
    if (job.is_mean) details[i][0] = __ldg(job.detail + rows[i]);
    else details[i] = load_channels<i32>(job.detail, unit);
  }
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) {
#pragma unroll
    for (u32 c = 0; c < WIDTH; ++c) {
      if (job.is_mean) shares[i][c] /= max(details[i][0], 1);
      else if (details[i][c] != (i32)positions[i]) shares[i][c] = 0;
    }
    if (positions[i] < job.index.length)
      ((Channels<Value>*)job.result)[first + i * THREADS] = shares[i];
  }
}
