// The arrays of Warp's grid. src/compat/warp_grid.rs is the same on the CPU.

#include "bucket_sort/keys.cuh"
#include "points.cuh"

DEVICE u32 wrapped_cell(Real scaled, i32 dim) {
  // The conversion saturates, but what it makes of NaN depends on the type.
  const i32 cell = isnan(scaled) ? 0 : min(__double2int_rd(scaled), LAST_CELL);
  const i32 rest = cell % dim;
  return rest < 0 ? rest + dim : rest;
}

KERNEL(SORT_THREADS) wrapped_keys(WrappedKeys grid) {
  const Real cells_per_unit = grid.cells_per_unit;
  write_keys(grid.sort, [&](u32 position) {
    const Point point = load_point(grid.points, grid.by_group ? grid.by_group[position] : position);
    const u32 x = wrapped_cell(point.x * cells_per_unit, grid.dims[0]);
    const u32 y = wrapped_cell(point.y * cells_per_unit, grid.dims[1]);
    const u32 z = wrapped_cell(point.z * cells_per_unit, grid.dims[2]);
    return x + grid.dims[0] * (y + grid.dims[1] * z);
  });
}

// An empty bucket keeps its zeros.
KERNEL(BOUNDS_THREADS) bucket_bounds(BucketBounds bounds) {
  const u32 slot = thread_id();
  if (slot >= bounds.count) return;
  const u32 bucket = bounds.sorted_keys[slot];
  bounds.point_cells[slot] = bucket;
  if (slot == 0 || bounds.sorted_keys[slot - 1] != bucket) bounds.starts[bucket] = slot;
  if (slot + 1 == bounds.count || bounds.sorted_keys[slot + 1] != bucket)
    bounds.ends[bucket] = slot + 1;
}
