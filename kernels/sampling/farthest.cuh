// Distances, and the choice of the farthest point.

#pragma once

#include "matrix.cuh"
#include "warp_extremes.cuh"

constexpr u32 NO_POINT = ~0u;

// Of up to three columns, in the order of summing.
DEVICE Point load_point(const Points& points, u32 index) {
  const u32 width = points.matrix.width;
  const Real* row = row_of(points.matrix, index);
  const Real x = __ldg(row), y = width > 1 ? __ldg(row + 1) : 0, z = width > 2 ? __ldg(row + 2) : 0;
  return points.is_reversed ? Point{z, y, x} : Point{x, y, z};
}

DEVICE Real squared_length(Real x, Real y, Real z) { return x * x + y * y + z * z; }

DEVICE Real squared_distance(Point a, Point b) {
  return squared_length(a.x - b.x, a.y - b.y, a.z - b.z);
}

DEVICE i32 warp_max(i32 value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(FULL_WARP, value);
#else
  return warp_greatest(value);
#endif
}

DEVICE i64 warp_max(i64 value) {
  const i32 high = warp_max((i32)(value >> 32));
  return (i64)((u64)high << 32 | warp_greatest(value >> 32 == high ? (u32)value : 0u));
}

// A point and the bits of its distance, which are ordered as the distances are.
struct alignas(2 * sizeof(Real)) Candidate {
  RealBits distance;
  u32 index;

  // The farthest of the warp's, and of those the lowest index.
  DEVICE Candidate farthest() const {
    const RealBits most = warp_max(distance);
    return {most, warp_least(distance == most ? index : NO_POINT)};
  }
};
