// Turns a walk's entries into pairs, with their shifts and vectors.

#include "periodic/atom.cuh"
#include "segments/rows.cuh"
#include "walk/outcome.cuh"

// Stores each thread's row and, if it stands for two, its negative. They pass through shared memory,
// so that a warp writes whole cache lines.
template <class T>
DEVICE void store_rows(const WritePairs& job, T* rows, Array<T, 3> row, bool negates) {
  __shared__ T staged[2 * 3 * THREADS];
  const u32 dims = job.dims, copies = job.copies;
  T* own = staged + threadIdx.x * copies * dims;
#pragma unroll
  for (u32 axis = 0; axis < 3; ++axis) {
    if (axis == dims) break;
    // Neither gives -0.
    const T plus = T(0) + row[axis], minus = T(0) - row[axis];
    own[axis] = negates ? minus : plus;
    if (copies == 2) own[dims + axis] = negates ? plus : minus;
  }
  __syncthreads();
  const u64 first = (u64)blockIdx.x * THREADS * copies;
  const u32 count = min(job.length - first, (u64)THREADS * copies) * dims;
  for (u32 k = threadIdx.x; k < count; k += THREADS) rows[first * dims + k] = staged[k];
}

// The row of this thread's entry, which is one of `entries`.
DEVICE u32 own_row(const WritePairs& job, u64 entries) {
  if (!job.tile_rows) return row_of(job.rows, thread_id());
  const bool is_last = (u64)(blockIdx.x + 1) * THREADS >= entries;
  u32 found[1];
  partition_points(job.tile_rows[blockIdx.x], is_last ? job.rows.count - 1 : job.tile_rows[blockIdx.x + 1], found,
                   [&](u32 row, u32) { return ends_before(job.rows, row, thread_id()); });
  return found[0];
}

// A thread for each entry, or for its share of the padding. A matrix has no `i` and no count.
extern "C" __global__ void __launch_bounds__(THREADS, 5) write_pairs(WritePairs job) {
  const u64 pair = thread_id() * job.copies;
  u64 entries = job.rows.pairs;
  const u64 entry = thread_id() < entries ? job.entries[thread_id()] : ~0ull;
  if (job.count) {
    const bool refused = is_refused(job.outcome);
    if (pair == 0) *job.count = refused ? -1 : job.outcome.status->pairs * job.copies;
    entries = refused ? 0 : min(entries, job.outcome.status->pairs);
  }

  i64 i = -1, j = -1;
  Separation apart = {};
  if (thread_id() < entries && (job.count || entry != ~0ull)) {
    const u32 row = own_row(job, entries);
    i = job.owners ? job.owners[row] : row, j = (u32)entry;
    apart = towards(job.space.queries + i, job.space.atoms + j, job.space.lattices, entry >> 32);
  }
  const bool negates = job.orients && (j < i || (j == i && !is_positive(apart.shift)));
  if (negates) {
    const i64 first = i;
    i = j, j = first;
  }
  if (job.copies == 2 && pair + 1 < job.length) {
    *(longlong2*)(job.i + pair) = {i, j};
    *(longlong2*)(job.j + pair) = {j, i};
  } else if (pair < job.length) {
    if (job.i) job.i[pair] = i, job.j[pair] = j;
    else ((i32*)job.j)[pair] = j;
  }
  const Vector v = apart.vector;
  store_rows<i32>(job, job.shifts, apart.shift, negates);
  if (job.is_double) store_rows<f64>(job, (f64*)job.vectors, v, negates);
  else store_rows<f32>(job, (f32*)job.vectors, {(f32)v[0], (f32)v[1], (f32)v[2]}, negates);
}
