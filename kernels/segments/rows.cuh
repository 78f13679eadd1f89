// Whatever the splits hold, these give rows and pairs that exist.

#pragma once

#include "bisect.cuh"

struct Range {
  u64 begin, end;
};

DEVICE Range pairs_of(const DeviceRows& rows, u32 row) {
  if (!rows.splits) return {row * rows.width, (row + 1) * rows.width};
  const u64 begin = __ldg(rows.splits + row), end = __ldg(rows.splits + row + 1);
  return begin <= end && end <= rows.pairs ? Range{begin, end} : Range{0, 0};
}

// The grid's threads share the work.
DEVICE void assert_splits(const DeviceRows& rows) {
  if (!rows.splits) return;
  bool is_bad = thread_id() == 0 && (rows.splits[0] != 0 || rows.splits[rows.count] != rows.pairs);
  for (u64 row = thread_id(); row < rows.count; row += thread_count()) {
    is_bad |= rows.splits[row] > rows.splits[row + 1];
  }
  if (is_bad) fail("row_splits must rise from 0 to the length of index");
}

DEVICE bool ends_before(const DeviceRows& rows, u32 row, u64 pair) {
  return __ldg(rows.splits + row + 1) <= (i64)pair;
}

// The search of one thread. There is a row.
DEVICE u32 row_of(const DeviceRows& rows, u64 pair) {
  if (!rows.splits) return min(pair / rows.width, (u64)rows.count - 1);
  u32 found[1];
  partition_points(0, rows.count - 1, found,
                   [&](u32 row, u32) { return ends_before(rows, row, pair); });
  return found[0];
}

// The rows of a block's `length` pairs from `first`. A thread gets those of the pairs
// `first + i * blockDim.x + threadIdx.x`. Every thread must call it, once, and there is a row.
template <u32 ITEMS>
DEVICE void find_rows(const DeviceRows& rows, u64 first, u32 length, u32 (&found)[ITEMS]) {
  const u64 own = first + threadIdx.x;
  if (!rows.splits) {
    // One division in 64 bits serves all.
    const u64 row = own / rows.width;
    const u32 width = min(rows.width, 1ull << 31);
    const u32 column = width - min((row + 1) * rows.width - own, (u64)width);
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
      found[i] = min(row + (column + i * blockDim.x) / width, (u64)rows.count - 1);
    }
    return;
  }
  __shared__ u32 bounds[2];
  const u32 warp = threadIdx.x / WARP_SIZE;
  if (warp < 2) {
    const u32 bound = warp_partition_point(rows.count - 1, [&](u32 row) {
      return ends_before(rows, row, first + warp * (length - 1));
    });
    if (lane_id() == 0) bounds[warp] = bound;
  }
  __syncthreads();
  partition_points(bounds[0], bounds[1], found,
                   [&](u32 row, u32 i) { return ends_before(rows, row, own + i * blockDim.x); });
}
