// Cells as the source of a walk: see walk/visit.cuh. src/cells/runs.rs is the same on the CPU,
// and explains it.

#pragma once

#include "cells/layout.cuh"
#include "walk/query.cuh"

DEVICE u32 fault_of(const Source&) { return 0; }

DEVICE u32 bucket_of_query(const Source& cells, const Query& query) {
  return bucket_of_point(cells, *cells.layout, query.point, query.item);
}

struct Span {
  Cell first;
  i32 last;
  f32 low, high;

  DEVICE void set(Axis axis, Real coordinate, Real reach) {
    first = axis.cell(max(coordinate - reach, -LARGEST_REAL));
    last = axis.cell(min(coordinate + reach, LARGEST_REAL)) - first;
    const Real scaled = coordinate * axis.cells_per_unit;
    const f32 error = fabs(scaled) * REAL_EPSILON;
    const f32 centre = scaled - (Real)first, slack = 1.5f * error + 1e-4f;
    low = error < 0.5f ? centre - slack : 0.0f;
    high = error < 0.5f ? centre + slack : last + 1.0f;
  }

  DEVICE f32 gap(f32 cell) const { return fmaxf(fmaxf(cell - high, (low - 1) - cell), 0.0f); }
};

class Runs {
 public:
  DEVICE Runs(const Launch& launch, const Query& query) : cells(launch.source) {
    const Layout layout = *cells.layout;
    const u32 x_shift = x_shift_of(layout);
    const Axis across(cells.scale, 0);
    const Point point = query.is_active && !query.is_lumped ? query.point : Point{};
    const Real reach = query.is_lumped ? 0 : cells.reach;
    x.set(Axis(cells.scale, x_shift), point.x, reach);
    y.set(across, point.y, cells.dims > 1 ? reach : 0);
    z.set(across, point.z, cells.dims > 2 ? reach : 0);
    if (!query.is_active) z.last = -1;
    slices = 1 << x_shift;
    x_bucket = along_row(x.first, cells.bucket_count);
    row = layer = row_of(layout, y.first, z.first, query.item);
    y_stride = layout.y_stride;
    z_stride = layout.z_stride;
  }

  DEVICE bool next(Run& run) {
    const u32 count = cells.bucket_count;
    run = {0, 0};
    if (wrapped) {
      run.end = __ldg(cells.starts + wrapped);
      wrapped = 0;
      return true;
    }
    if (z_cell > z.last) return false;

    const f32 half = half_chord(y.gap(y_cell), z.gap(z_cell)) * slices;
    if (half >= 0) {
      const i32 first = max(0, min((i32)(x.low - half), x.last));
      const i32 last = max(first, min((i32)(x.high + half), x.last));
      const u32 begin = wrap(wrap(scale_down(row, count) + x_bucket, count) + first, count);
      const u32 end = begin + (last + 1 - first);
      run = {__ldg(cells.starts + begin), __ldg(cells.starts + min(end, count))};
      wrapped = end - min(end, count);
    }
    row += y_stride;
    if (++y_cell > y.last) y_cell = 0, ++z_cell, row = layer += z_stride;
    return true;
  }

 private:
  DEVICE f32 half_chord(f32 y_gap, f32 z_gap) const {
    const f32 reach = cells.reach_in_cells;
    if (METRIC == METRIC_LINF) return reach;
    if (METRIC == METRIC_L1) return reach - y_gap - z_gap;
    f32 half = fmaf(-y_gap, y_gap, fmaf(-z_gap, z_gap, reach * reach));
    // The spans' slack covers the error of this quick root. It is NaN for a row out of reach.
    asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(half));
    return half;
  }

  const Source& cells;
  Span x, y, z;
  f32 slices;
  u64 row, layer, y_stride, z_stride;
  u32 x_bucket;
  i32 y_cell = 0, z_cell = 0;
  // The buckets of the last run that lie past the table's end, and so at its start.
  u32 wrapped = 0;
};
