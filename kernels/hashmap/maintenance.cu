// The passes over a map's rows.

#include "hashmap/table.cuh"

// A rebuild inserts the key buffer into empty slots, as a batch in which each position is its own
// row. It needs no election, so the links hold its records.
KERNEL(THREADS) rebuild_claim(const Job job) {
  const u32 row = thread_id();
  const bool live = row < job.count && job.mask[row];
  const Table<Pass::Insert> table{job};
  const Outcome outcome = table.claim(live, probe_at(job, row, live), row);
  if (row < job.count) job.links[row] = outcome.record;
}

KERNEL(THREADS) rebuild_settle(const Job job) {
  const u32 row = thread_id();
  if (row >= job.count || job.links[row] < HOLDER) return;
  Table<Pass::Insert>{job}.settle(job.links[row] - HOLDER, probe_at(job, row), row, row, false);
}

KERNEL(THREADS) mark_used_rows(const Job job) {
  const u32 row = thread_id();
  if (row < job.count) job.mask[row] = row < Heap::read(job).high_water;
}

KERNEL(THREADS) unmark_free_rows(const Job job) {
  if (thread_id() >= Heap::read(job).free_count) return;
  const u32 row = free_rows(job)[thread_id()];
  if (row < job.count) job.mask[row] = false;
}

KERNEL(THREADS) count_homes(const Job job) {
  const u32 row = thread_id();
  if (row >= job.count || !job.mask[row]) return;
  atomicAdd(&job.bucket_sizes[probe_at(job, row).home(job)], 1ull);
}
