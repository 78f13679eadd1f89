// Open3D's table as the source of a search: see walk/visit.cuh. `HostTable` in
// src/compat/spatial_table/search.rs is the same on the CPU, and explains it.

#pragma once

#include "walk/query.cuh"
#include "compat/spatial_table/layout.cuh"

DEVICE u32 fault_of(const Source& table) {
  return table.findings[0] | (table.findings[1] ? BAD_INDEX : 0);
}

DEVICE u32 bucket_of_query(const Source& table, const Query& query) {
  const Real reach = table.reach;
  const Point corner = {query.point.x - reach, query.point.y - reach, query.point.z - reach};
  return buckets_of(table.items, query.index).of_point(corner, table.cells_per_unit);
}

// The cells that a ball touches along one axis.
struct Span {
  Real first, last;

  DEVICE Span(const Source& table, Real coordinate) {
    const Real edge = 2147483648.0, reach = table.reach, cells_per_unit = table.cells_per_unit;
    first = floor(fmin(fmax((coordinate - reach) * cells_per_unit, -edge), edge));
    last = fmin(fmax((coordinate + reach) * cells_per_unit, first), edge);
  }

  DEVICE static Real after(Real cell) { return fmax(cell + 1, nextafter(cell, infinity())); }

  DEVICE bool is_short() const {
    Real cell = first;
    for (u32 i = 0; i < MAX_CELLS; ++i) cell = after(cell);
    return cell > last;
  }
};

class Runs {
 public:
  DEVICE Runs(const Launch& launch, const Query& query) : cell_splits(launch.source.cell_splits) {
    const Source& table = launch.source;
    if (!query.is_active) return;
    const Buckets own = buckets_of(table.items, query.index);
    const Span x(table, query.point.x), y(table, query.point.y), z(table, query.point.z);
    if (!(isfinite(table.reach) && x.is_short() && y.is_short() && z.is_short())) {
      buckets[count++] = own.first;
      width = own.count;
      return;
    }
    for (Real cz = z.first; cz <= z.last; cz = Span::after(cz)) {
      for (Real cy = y.first; cy <= y.last; cy = Span::after(cy)) {
        for (Real cx = x.first; cx <= x.last; cx = Span::after(cx)) {
          const u32 bucket = own.of_cell(cell_of(cx), cell_of(cy), cell_of(cz));
          bool is_new = true;
          for (u32 i = 0; i < count; ++i) is_new &= buckets[i] != bucket;
          if (is_new) buckets[count++] = bucket;
        }
      }
    }
  }

  DEVICE bool next(Run& run) {
    run = {0, 0};
    if (taken == count) return false;
    const u32 bucket = buckets[taken++];
    run = {__ldg(cell_splits + bucket), __ldg(cell_splits + bucket + width)};
    return true;
  }

 private:
  const u32* cell_splits;
  u32 buckets[MAX_CELLS * MAX_CELLS * MAX_CELLS];
  // Each entry stands for `width` buckets.
  u32 count = 0, taken = 0, width = 1;
};
