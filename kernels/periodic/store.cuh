// The program sets VECTOR_BITS, DIMS and THREADS.

#pragma once

#include "periodic/atom.cuh"

// A whole warp stores `count` rows from `first`: each lane's and, if there are two for a lane, its
// negative. They pass through shared memory, so that the warp writes whole cache lines.
template <u32 PER_LANE, class T>
DEVICE void store_rows(T* rows, u64 first, u32 count, Array<T, 3> row, bool negates) {
  constexpr u32 EACH = PER_LANE * DIMS;
  __shared__ T staged[EACH * THREADS];
  T* of_warp = staged + EACH * (threadIdx.x - lane_id());
  __syncwarp();
#pragma unroll
  for (u32 axis = 0; axis < DIMS; ++axis) {
    // Neither gives -0.
    const T plus = T(0) + row[axis], minus = T(0) - row[axis];
    of_warp[EACH * lane_id() + axis] = negates ? minus : plus;
    if (PER_LANE == 2) of_warp[EACH * lane_id() + DIMS + axis] = negates ? plus : minus;
  }
  __syncwarp();
  T* own = rows + first * DIMS + lane_id();
#pragma unroll
  for (u32 k = 0; k < EACH * WARP_SIZE; k += WARP_SIZE) {
    if (k + lane_id() < count * DIMS) own[k] = of_warp[k + lane_id()];
  }
}

template <u32 PER_LANE>
DEVICE void store_separations(const PairResults& results, u64 first, u32 count, Separation apart,
                              bool negates) {
  using Part = Pick<VECTOR_BITS == 64, f64, f32>::Type;
  const Vector v = apart.vector;
  store_rows<PER_LANE, i32>(results.shifts, first, count, apart.shift, negates);
  store_rows<PER_LANE, Part>((Part*)results.vectors, first, count,
                             {(Part)v[0], (Part)v[1], (Part)v[2]}, negates);
}
