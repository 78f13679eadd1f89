// From coordinates to cells, and from cells to buckets. src/cells/layout.rs is the same on
// the CPU, and explains it.

#pragma once

#include "points.cuh"

using Cell = RealBits;

struct Axis {
  Real cells_per_unit, far;

  DEVICE Axis(Scale scale, u32 shift)
      : cells_per_unit(Real(scale.cells_per_unit) * Real(1 << shift)),
        far(Real(scale.far) * __int_as_float((127 - shift) << 23)) {}

  DEVICE Cell cell(Real coordinate) const {
    constexpr Cell FIRST_FAR = 1 / REAL_EPSILON;
    if (fabs(coordinate) < far) {
      return max(-FIRST_FAR, min((Cell)floor(coordinate * cells_per_unit), FIRST_FAR));
    }
    const Cell outward = FIRST_FAR + (bits_of(fabs(coordinate)) - bits_of(far));
    return coordinate < 0 ? -outward : outward;
  }
};

DEVICE u32 x_shift_of(const Layout& layout) { return min(layout.x_shift, (u64)MAX_X_SHIFT); }

DEVICE u64 row_of(const Layout& layout, i64 y, i64 z, i64 item) {
  return y * layout.y_stride + z * layout.z_stride + item * layout.item_stride;
}

DEVICE u32 scale_down(u64 fraction, u32 count) { return __umulhi(fraction >> 32, count); }

DEVICE u32 wrap(u32 bucket, u32 buckets) { return min(bucket, bucket - buckets); }

DEVICE u32 along_row(Cell slice, u32 buckets) {
  const bool is_near = slice >= -(Cell)buckets && slice < (Cell)buckets;
  if (is_near) return slice < 0 ? slice + (Cell)buckets : slice;
  const Cell rest = slice % (Cell)buckets;
  return rest < 0 ? rest + (Cell)buckets : rest;
}

DEVICE u32 bucket_of_point(const DeviceCells& cells, const Layout& layout, Point point, i64 item) {
  const u32 count = cells.bucket_count;
  if (!is_finite(point)) return count;
  const Axis x(cells.scale, x_shift_of(layout)), across(cells.scale, 0);
  const u64 row = row_of(layout, across.cell(point.y), across.cell(point.z), item);
  return wrap(scale_down(row, count) + along_row(x.cell(point.x), count), count);
}
