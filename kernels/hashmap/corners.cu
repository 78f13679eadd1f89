// src/hashmap/containers/corners.rs has the same arithmetic.

using Real = Pick<VALUE == 0, f32, f64>::Type;
using Element = Pick<ELEMENT_BYTES == 2, i16, Pick<ELEMENT_BYTES == 4, i32, i64>::Type>::Type;

constexpr u32 CORNERS = 1 << KEY_DIM;

DEVICE u32 side_of(u32 corner, u32 axis) { return corner >> (KEY_DIM - 1 - axis) & 1; }

struct Cell {
  Real floors[KEY_DIM], fractions[KEY_DIM];

  DEVICE Cell(const u8* points, u64 index) {
#pragma unroll
    for (u32 axis = 0; axis < KEY_DIM; ++axis) {
      const Real value = __ldg((const Real*)points + index * KEY_DIM + axis);
      floors[axis] = floor(value);
      fractions[axis] = isfinite(value) ? value - floors[axis] : 0;
    }
  }

  DEVICE Real share(u32 corner, u32 axis) const {
    return side_of(corner, axis) ? fractions[axis] : 1 - fractions[axis];
  }

  DEVICE bool fits() const {
    constexpr i64 HIGHEST = ~0ull >> (65 - 8 * ELEMENT_BYTES);
    bool all = true;
#pragma unroll
    for (const Real floor : floors) all &= floor >= (Real)(-HIGHEST - 1) && floor < (Real)HIGHEST;
    return all;
  }
};

KERNEL(THREADS) write_corners(Corners job) {
  // Keys go through shared memory, so that a warp writes whole sectors.
  __shared__ Element keys[THREADS * KEY_DIM];
  const u64 position = thread_id(), total = job.count * CORNERS;
  if (position < total) {
    const Cell cell(job.points, position / CORNERS);
    const bool fits = cell.fits();
    Real weight = 1;
#pragma unroll
    for (u32 axis = 0; axis < KEY_DIM; ++axis) {
      const Element part = (Element)cell.floors[axis] + side_of(position, axis);
      keys[threadIdx.x * KEY_DIM + axis] = fits ? part : 0;
      weight *= cell.share(position, axis);
    }
    job.mask[position] = fits;
    ((Real*)job.weights)[position] = weight;
  }
  __syncthreads();
#pragma unroll
  for (u32 i = 0; i < KEY_DIM; ++i) {
    const u32 place = i * THREADS + threadIdx.x;
    const u64 element = (u64)blockIdx.x * THREADS * KEY_DIM + place;
    if (element < total * KEY_DIM) ((Element*)job.keys)[element] = keys[place];
  }
}

KERNEL(THREADS) write_slopes(Slopes job) {
  const u64 index = thread_id();
  if (index >= job.count) return;
  const Cell cell(job.points, index);
  Real slopes[KEY_DIM] = {};
#pragma unroll 8
  for (u32 corner = 0; corner < CORNERS; ++corner) {
    const Real gradient = __ldg((const Real*)job.gradient + index * CORNERS + corner);
#pragma unroll
    for (u32 axis = 0; axis < KEY_DIM; ++axis) {
      Real term = gradient;
#pragma unroll
      for (u32 other = 0; other < KEY_DIM; ++other) {
        term *= other != axis ? cell.share(corner, other) : side_of(corner, axis) ? 1 : -1;
      }
      slopes[axis] += term;
    }
  }
#pragma unroll
  for (u32 axis = 0; axis < KEY_DIM; ++axis) {
    ((Real*)job.result)[index * KEY_DIM + axis] = slopes[axis];
  }
}
