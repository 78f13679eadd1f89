// Open3D's table. src/compat/spatial_table/layout.rs is the same on the CPU, and explains it.

#pragma once

#include "points.cuh"

constexpr i32 LOWEST_CELL = -2147483647 - 1;

DEVICE i32 cell_of(Real scaled) {
  return fabs(scaled) < Real(2147483648.0) ? (i32)floor(scaled) : LOWEST_CELL;
}

struct Buckets {
  u32 first, count;

  DEVICE u32 of_cell(i32 x, i32 y, i32 z) const {
    const i32 hash = (u32)x * HASH_X ^ (u32)y * HASH_Y ^ (u32)z * HASH_Z;
    return first + (u64)(i64)hash % count;
  }

  DEVICE u32 of_point(Point point, Real cells_per_unit) const {
    return of_cell(cell_of(point.x * cells_per_unit), cell_of(point.y * cells_per_unit),
                   cell_of(point.z * cells_per_unit));
  }
};

DEVICE Buckets buckets_of(const DeviceItems& items, u32 row) {
  if (!items.splits) return {0, items.bucket_count};
  u32 item = 0;
  for (u32 past = items.count; past - item > 1;) {
    const u32 middle = (item + past) / 2;
    if (items.splits[middle] <= row) item = middle; else past = middle;
  }
  const u32* buckets = items.splits + items.count + 1 + item;
  return {buckets[0], buckets[1] - buckets[0]};
}
