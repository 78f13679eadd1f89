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
DEVICE void add_pair(const Totals& totals, Target from, Target to, const Term& term) {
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
  const Real measure =
      job.metric == L1 ? abs(x) + (abs(y) + abs(z)) : max(abs(x), max(abs(y), abs(z)));
  const auto counts = [&](Real axis) {
    return axis != 0 && (job.metric == L1 || abs(axis) == measure);
  };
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
  Real scales[ITEMS] = {};
  PaddedPoint places[ITEMS] = {};
  Target from[ITEMS], to[ITEMS];
  index.read(points, [&](u32 i) { return first + i * THREADS + threadIdx.x; });
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) {
    to[i] = Target::of(job.totals, points[i]);
    if (points[i] == NO_POINT) continue;
    scales[i] = __ldcs((const Real*)job.gradient + first + i * THREADS + threadIdx.x);
    places[i] = padded[points[i]];
  }
  find_rows(job.rows, first, ITEMS * THREADS, rows);
  PaddedPoint queries[ITEMS];
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) {
    from[i] = Target::of(job.totals, rows[i] + job.cloud.count - job.rows.count);
    queries[i] = padded[from[i].point];
  }
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) {
    const PaddedPoint point = places[i], query = queries[i];
    const Term offset = {point.x - query.x, point.y - query.y, point.z - query.z};
    add_pair(job.totals, from[i], to[i],
             points[i] == NO_POINT ? Term{} : slope(job, offset, scales[i]));
  }
}

// A thread takes two pairs at a time, which in a full list are each other's mirrors.
KERNEL(THREADS) add_vector_terms(VectorTerms job) {
  constexpr u32 PAIRS = 2 * VECTOR_ITEMS;
  const u64 first = (u64)blockIdx.x * VECTOR_ITEMS * THREADS + threadIdx.x;
  const auto pair_of = [&](u32 k) { return 2 * (first + k / 2 * THREADS) + k % 2; };
  Term terms[PAIRS];
#pragma unroll
  for (u32 k = 0; k < PAIRS; ++k) {
    terms[k] = vector_at<Real>(job.gradient, job.totals.dims, min(pair_of(k), job.i.length - 1));
  }
  u32 i[PAIRS], j[PAIRS];
  IndexReader{job.i}.read(i, pair_of);
  IndexReader{job.j}.read(j, pair_of);
  Target from[PAIRS], to[PAIRS];
#pragma unroll
  for (u32 k = 0; k < PAIRS; ++k) {
    if (k % 2 == 0 && i[k] == j[k + 1] && j[k] == i[k + 1]) {
      terms[k] = minus(terms[k], terms[k + 1]);
      j[k + 1] = NO_POINT;
    }
    const bool exists = max(i[k], j[k]) != NO_POINT;
    from[k] = Target::of(job.totals, exists ? i[k] : NO_POINT);
    to[k] = Target::of(job.totals, exists ? j[k] : NO_POINT);
  }
#pragma unroll
  for (u32 k = 0; k < PAIRS; ++k) {
    if (__any_sync(FULL_WARP, to[k].point != NO_POINT))
      add_pair(job.totals, from[k], to[k], terms[k]);
  }
}

// A thread sums its pairs for as long as they have one lattice. Most have no shift, and add
// nothing.
KERNEL(THREADS) add_strain_terms(StrainTerms job) {
  IndexReader i{job.i}, batch{job.batch};
  const u32 dims = job.totals.dims;
  const u64 first = (u64)blockIdx.x * STRAIN_ITEMS * THREADS + threadIdx.x;
  u32 shifted = 0;
#pragma unroll
  for (u32 item = 0; item < STRAIN_ITEMS; ++item) {
    const u64 pair = first + item * THREADS;
    const Vector<i32> shift = vector_at<i32>(job.shifts, dims, min(pair, job.i.length - 1));
    shifted |= (pair < job.i.length & (shift[0] | shift[1] | shift[2]) != 0) << item;
  }

  u32 own_lattice = NO_POINT;
  Vector<f64> sums[3] = {};
  const auto row_of_lattice = [&](u32 lattice, u32 axis) {
    const bool exists = lattice < job.totals.count / dims && axis < dims;
    return Target::of(job.totals, exists ? lattice * dims + axis : NO_POINT);
  };
  for (; shifted; shifted &= shifted - 1) {
    const u64 pair = first + (__ffs(shifted) - 1) * THREADS;
    const u32 lattice = job.batch.entries ? batch[i[pair]] : 0;
    const Vector<i32> shift = vector_at<i32>(job.shifts, dims, pair);
    const Term term = vector_at<Real>(job.gradient, dims, pair);
#pragma unroll
    for (u32 axis = 0; axis < 3; ++axis) {
      if (lattice != own_lattice) {
        add(job.totals, row_of_lattice(own_lattice, axis), sums[axis]);
        sums[axis] = {};
      }
#pragma unroll
      for (u32 column = 0; column < 3; ++column)
        sums[axis][column] += (f64)shift[axis] * term[column];
    }
    own_lattice = lattice;
  }
  // A lane with nothing takes another's lattice, so as not to end a run.
  const u32 busy = __ballot_sync(FULL_WARP, own_lattice != NO_POINT);
  if (!busy) return;
  const u32 some_lattice = __shfl_sync(FULL_WARP, own_lattice, __ffs(busy) - 1);
#pragma unroll
  for (u32 axis = 0; axis < 3; ++axis) {
    if (own_lattice == NO_POINT) sums[axis] = {};
    add_by_runs(job.totals,
                row_of_lattice(own_lattice == NO_POINT ? some_lattice : own_lattice, axis),
                sums[axis]);
  }
}

KERNEL(THREADS) write_totals(Totals totals) { write_own_total<Real>(totals); }

KERNEL(THREADS) write_wide_totals(Totals totals) { write_own_total<f64>(totals); }
