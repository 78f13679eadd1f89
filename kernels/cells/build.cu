// The bucket of each point. Every block first chooses the layout for itself, from the same sample,
// which costs less than another launch. `Layout::choose` is the same on the CPU.

#include "bucket_sort/keys.cuh"
#include "bucket_sort/starts.cuh"
#include "cells/layout.cuh"
#include "walk/gather.cuh"

static_assert(SAMPLES == SORT_THREADS, "each thread takes one sample");

template <class T>
struct Interval {
  T low, high;

  // Over the warp.
  DEVICE Interval widest() const {
    Interval all = *this;
    for (u32 distance = 1; distance < WARP_SIZE; distance *= 2) {
      all.low = min(all.low, __shfl_xor_sync(FULL_WARP, all.low, distance));
      all.high = max(all.high, __shfl_xor_sync(FULL_WARP, all.high, distance));
    }
    return all;
  }
};

struct Bounds {
  Interval<Real> x, y, z;
  Interval<i64> items;

  DEVICE Bounds widest() const { return {x.widest(), y.widest(), z.widest(), items.widest()}; }
};

DEVICE f64 extent(Scale scale, Interval<Real> interval, u32 shift) {
  const Axis axis(scale, shift);
  const u64 cells = (u64)(i64)axis.cell(interval.high) - (u64)(i64)axis.cell(interval.low);
  return floor(cells * (1.0 + 1.0 / 64.0)) + (2 << shift);
}

// Leaves `layout` alone if no dense grid fits.
DEVICE void try_dense(const DeviceCells& cells, const Bounds& bounds, Layout& layout) {
  const f64 rows = MAX_ROWS;
  const f64 ny = cells.dims > 1 ? max(extent(cells.scale, bounds.y, 0), rows) : 1.0;
  const f64 nz = cells.dims > 2 ? extent(cells.scale, bounds.z, 0) : 1.0;
  const f64 items = ((u64)bounds.items.high - (u64)bounds.items.low) + 1.0;
  const f64 layers = max(nz * items, cells.dims > 2 ? rows : 1.0);
  for (i32 x_shift = MAX_X_SHIFT; x_shift >= 0; --x_shift) {
    const f64 run = (MAX_CELLS_IN_ROW << x_shift) + 4 + 2;
    const f64 nx = max(extent(cells.scale, bounds.x, x_shift), run);
    if (nx * ny * layers <= cells.bucket_count) {
      const u64 y_stride = ~0ull / cells.bucket_count * (u64)nx, z_stride = y_stride * (u64)ny;
      layout = {y_stride, z_stride, z_stride * (u64)nz, (u64)x_shift};
      return;
    }
  }
}

DEVICE Layout choose_layout(const DeviceCells& cells, const DeviceCloud& points) {
  constexpr u32 WARPS = SAMPLES / WARP_SIZE;
  constexpr i64 LARGEST_ITEM = 0x7fffffffffffffff;
  __shared__ Bounds of_warps[WARPS];
  __shared__ Layout layout;

  const Interval<Real> none = {infinity(), -infinity()};
  Bounds bounds = {none, none, none, {LARGEST_ITEM, -LARGEST_ITEM - 1}};
  bool finite = false;
  if (points.count > 0) {
    const u32 index = scale_down(GOLDEN * threadIdx.x, points.count);
    const Point p = load_point(points, index);
    const i64 item = load_item(points, index);
    finite = is_finite(p);
    if (finite) bounds = {{p.x, p.x}, {p.y, p.y}, {p.z, p.z}, {item, item}};
  }
  bounds = bounds.widest();
  if (lane_id() == 0) of_warps[threadIdx.x / WARP_SIZE] = bounds;
  const u32 finite_samples = __syncthreads_count(finite);
  if (threadIdx.x < WARP_SIZE) bounds = of_warps[threadIdx.x % WARPS].widest();
  if (threadIdx.x == 0) {
    layout = {SCATTERED_Y, SCATTERED_Z, GOLDEN, SCATTERED_X_SHIFT};
    if (finite_samples >= MIN_FINITE_SAMPLES) try_dense(cells, bounds, layout);
  }
  __syncthreads();
  return layout;
}

// All the blocks of `Sort::keys_grid` fit at once.
extern "C" __global__ void __launch_bounds__(SORT_THREADS, 4) cell_keys(CellKeys keys) {
  const Layout layout = choose_layout(keys.cells, keys.points);
  await_previous_kernel();
  if (thread_id() == 0) *keys.cells.layout = layout;
  write_keys(keys.sort, [&](u32 index) {
    const Point point = load_point(keys.points, index);
    if (keys.copy) {
      Real* const copy = (Real*)keys.copy + (u64)index * keys.points.dims;
      copy[0] = point.x;
      if (keys.points.dims > 1) copy[1] = point.y;
      if (keys.points.dims > 2) copy[2] = point.z;
    }
    return bucket_of_point(keys.cells, layout, point, load_item(keys.points, index));
  });
}

// After the sort. The starts wait on latency and the records on bandwidth, so their blocks mingle.
KERNEL(STARTS_THREADS) write_cells(WriteCells job) {
  await_previous_kernel();
  const u32 group = blockIdx.x / MINGLED_BLOCKS, member = blockIdx.x % MINGLED_BLOCKS;
  if (member == 0) return write_starts(job.starts, group);
  write_record(job.records, (blockIdx.x - group - 1) * STARTS_THREADS + threadIdx.x);
}
