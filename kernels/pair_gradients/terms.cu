// Each pair's term, as src/pair_gradients/cpu.rs has it.

#include "pair_gradients/totals.cuh"
#include "points.cuh"
#include "segments/index.cuh"
#include "segments/rows.cuh"

using Term = Vector<Real>;

struct alignas(4 * sizeof(Real)) PaddedPoint {
  Real x, y, z, unused;
};

DEVICE Term minus(const Term& first, const Term& second) {
  return {first[0] - second[0], first[1] - second[1], first[2] - second[2]};
}

template <class T>
DEVICE Vector<T> vector_at(const void* rows, u32 dims, u64 row) {
  const T* given = (const T*)rows + row * dims;
  return {__ldg(given), dims > 1 ? __ldg(given + 1) : 0, dims > 2 ? __ldg(given + 2) : 0};
}

// By a whole warp. The term of a pair that does not exist is zero.
DEVICE void add_pair(const Totals& totals, u32 from, u32 to, const Term& term) {
  add_by_warp(totals, to, term);
  add_by_runs(totals, from, minus({}, term));
}

DEVICE Term slope(const DistanceTerms& job, const Term& offset, Real scale) {
  const Real x = offset[0], y = offset[1], z = offset[2];
  if (job.metric == L2) {
    const Real measure = x * x + (y * y + z * z);
    if (!job.squared && measure == 0) return {};
    const Real factor = job.squared ? 2 : rsqrt(measure);
    return {x * factor * scale, y * factor * scale, z * factor * scale};
  }
  const Real measure = job.metric == L1 ? abs(x) + (abs(y) + abs(z)) : max(abs(x), max(abs(y), abs(z)));
  const auto counts = [&](Real axis) { return axis != 0 && (job.metric == L1 || abs(axis) == measure); };
  if (job.squared) scale *= 2 * measure;
  if (job.metric != L1) scale /= counts(x) + counts(y) + counts(z);
  const auto share = [&](Real axis) { return !counts(axis) ? 0 : axis > 0 ? scale : -scale; };
  return {share(x), share(y), share(z)};
}

KERNEL(THREADS) pad_points(DistanceTerms job) {
  if (thread_id() >= job.cloud.count) return;
  const Point point = load_point(job.cloud, thread_id());
  ((PaddedPoint*)job.padded)[thread_id()] = {point.x, point.y, point.z, 0};
}

KERNEL(THREADS) add_distance_terms(DistanceTerms job) {
  constexpr u32 ITEMS = DISTANCE_ITEMS;
  IndexReader index{job.index};
  const u64 first = (u64)blockIdx.x * ITEMS * THREADS;
  const PaddedPoint* padded = (const PaddedPoint*)job.padded;
  u32 points[ITEMS], rows[ITEMS];
  Real scales[ITEMS];
  PaddedPoint places[ITEMS];
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) points[i] = index[first + i * THREADS + threadIdx.x];
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) {
    if (points[i] == NO_POINT) continue;
    scales[i] = __ldg((const Real*)job.gradient + first + i * THREADS + threadIdx.x);
    places[i] = padded[points[i]];
  }
  find_rows(job.rows, first, ITEMS * THREADS, rows);
  Term terms[ITEMS] = {};
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) {
    rows[i] += job.cloud.count - job.rows.count;
    if (points[i] == NO_POINT) continue;
    const PaddedPoint point = places[i], query = padded[rows[i]];
    terms[i] = slope(job, {point.x - query.x, point.y - query.y, point.z - query.z}, scales[i]);
  }
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) add_pair(job.totals, rows[i], points[i], terms[i]);
}

// A thread takes two pairs at a time, which in a full list are each other's mirrors.
KERNEL(THREADS) add_vector_terms(VectorTerms job) {
  IndexReader i{job.i}, j{job.j};
  const u64 first = (u64)blockIdx.x * VECTOR_ITEMS * THREADS + threadIdx.x;
  u32 from[VECTOR_ITEMS][2], to[VECTOR_ITEMS][2];
  Term terms[VECTOR_ITEMS][2] = {};
#pragma unroll
  for (u32 item = 0; item < VECTOR_ITEMS; ++item) {
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
      const u64 pair = 2 * (first + item * THREADS) + half;
      from[item][half] = i[pair], to[item][half] = j[pair];
      if (pair < job.i.length) terms[item][half] = vector_at<Real>(job.gradient, job.totals.dims, pair);
    }
  }
#pragma unroll
  for (u32 item = 0; item < VECTOR_ITEMS; ++item) {
    if (from[item][0] == to[item][1] && from[item][1] == to[item][0]) {
      terms[item][0] = minus(terms[item][0], terms[item][1]);
      to[item][1] = NO_POINT;
    }
#pragma unroll
    for (u32 half = 0; half < 2; ++half) {
      const bool exists = max(from[item][half], to[item][half]) != NO_POINT;
      if (!__any_sync(FULL_WARP, exists)) continue;
      add_pair(job.totals, exists ? from[item][half] : NO_POINT, exists ? to[item][half] : NO_POINT,
               terms[item][half]);
    }
  }
}

// A thread sums its pairs for as long as they have one cell. Most have no shift, and add nothing.
KERNEL(THREADS) add_strain_terms(StrainTerms job) {
  IndexReader i{job.i}, batch{job.batch};
  const u32 dims = job.totals.dims;
  const u64 first = (u64)blockIdx.x * STRAIN_ITEMS * THREADS + threadIdx.x;
  u32 shifted = 0;
#pragma unroll
  for (u32 item = 0; item < STRAIN_ITEMS; ++item) {
    if (first + item * THREADS >= job.i.length) break;
    const Vector<i32> shift = vector_at<i32>(job.shifts, dims, first + item * THREADS);
    shifted |= ((shift[0] | shift[1] | shift[2]) != 0) << item;
  }

  u32 own_cell = NO_POINT;
  Vector<f64> sums[3] = {};
  const auto row_of_cell = [&](u32 cell, u32 axis) {
    return cell != NO_POINT && axis < dims && cell * dims < job.totals.count ? cell * dims + axis : NO_POINT;
  };
  for (; shifted; shifted &= shifted - 1) {
    const u64 pair = first + (__ffs(shifted) - 1) * THREADS;
    const u32 cell = job.batch.entries ? batch[i[pair]] : 0;
    const Vector<i32> shift = vector_at<i32>(job.shifts, dims, pair);
    const Term term = vector_at<Real>(job.gradient, dims, pair);
#pragma unroll
    for (u32 axis = 0; axis < 3; ++axis) {
      if (cell != own_cell) {
        add(job.totals, row_of_cell(own_cell, axis), sums[axis]);
        sums[axis] = {};
      }
#pragma unroll
      for (u32 column = 0; column < 3; ++column) sums[axis][column] += (f64)shift[axis] * term[column];
    }
    own_cell = cell;
  }
  // A lane with nothing takes another's cell, so as not to end a run.
  const u32 busy = __ballot_sync(FULL_WARP, own_cell != NO_POINT);
  if (!busy) return;
  const u32 some_cell = __shfl_sync(FULL_WARP, own_cell, __ffs(busy) - 1);
#pragma unroll
  for (u32 axis = 0; axis < 3; ++axis) {
    if (own_cell == NO_POINT) sums[axis] = {};
    add_by_runs(job.totals, row_of_cell(own_cell == NO_POINT ? some_cell : own_cell, axis), sums[axis]);
  }
}

KERNEL(THREADS) write_totals(Totals totals) { write_own_total<Real>(totals); }

KERNEL(THREADS) write_wide_totals(Totals totals) { write_own_total<f64>(totals); }
