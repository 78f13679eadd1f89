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

// A point and the bits of its distance, which are ordered as the distances are.
struct alignas(2 * sizeof(Real)) Candidate {
  RealBits distance;
  u32 index;

  // The farthest of the warp's, and of those the lowest index.
  DEVICE Candidate farthest() const {
    const RealBits most = warp_greatest(distance);
    return {most, warp_least(distance == most ? index : NO_POINT)};
  }
};
