// Points of any width. The program declares DeviceMatrix.

#pragma once

#include "points.cuh"

DEVICE const Real* row_of(const DeviceMatrix& matrix, u32 index) {
  return (const Real*)matrix.values + (u64)index * matrix.width;
}

DEVICE bool is_finite(const DeviceMatrix& matrix, u32 index) {
  const Real* row = row_of(matrix, index);
  bool all = true;
  for (u32 column = 0; column < matrix.width; ++column) all &= isfinite(__ldg(row + column));
  return all;
}
