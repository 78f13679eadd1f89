// Turns a walk's entries into pairs, with their shifts and vectors.

#include "periodic/store.cuh"
#include "segments/rows.cuh"
#include "walk/outcome.cuh"

// The row of this thread's entry, which is one of `entries`.
DEVICE u32 own_row(const WritePairs& job, u64 entries) {
  if (!job.tile_rows) return row_of(job.rows, thread_id());
  const bool is_last = (u64)(blockIdx.x + 1) * THREADS >= entries;
  u32 found[1];
  partition_points(job.tile_rows[blockIdx.x],
                   is_last ? job.rows.count - 1 : job.tile_rows[blockIdx.x + 1], found,
                   [&](u32 row, u32) { return ends_before(job.rows, row, thread_id()); });
  return found[0];
}

// A thread for each entry, or for its share of the padding. A matrix has no `i` and no count.
extern "C" __global__ void __launch_bounds__(THREADS, 6) write_pairs(WritePairs job) {
  await_previous_kernel();
  const u64 pair = thread_id() * COPIES;
  u64 entries = job.rows.pairs;
  const u64 entry = thread_id() < entries ? job.entries[thread_id()] : ~0ull;
  if (job.count) {
    const bool refused = is_refused(job.outcome);
    if (pair == 0) *job.count = refused ? -1 : (i64)job.outcome.status->pairs * COPIES;
    entries = refused ? 0 : min(entries, job.outcome.status->pairs);
  }
  if (job.only_pads && (u64)(blockIdx.x + 1) * THREADS <= entries) return;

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
  if (COPIES == 2 && pair + 1 < job.length) {
    *(longlong2*)(job.results.i + pair) = {i, j};
    *(longlong2*)(job.results.j + pair) = {j, i};
  } else if (pair < job.length) {
    if (job.results.i) job.results.i[pair] = i, job.results.j[pair] = j;
    else ((i32*)job.results.j)[pair] = j;
  }
  const u64 first = pair - lane_id() * COPIES;
  const u32 count = min(job.length - min(first, job.length), (u64)WARP_SIZE * COPIES);
  store_separations<COPIES>(job.results, first, count, apart, negates);
}
