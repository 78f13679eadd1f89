// src/first_within/mod.rs has the rules.

#include "search/cell_runs.cuh"

// Calls `take(index)` for each neighbour of this thread's query whose index is below `bound`, which
// `take` may lower.
template <class Take>
DEVICE void walk(const FirstWithin& job, const u32& bound, Take take) {
  Query query = {};
  query.index = thread_id();
  query.point = load_point(job.queries, query.index);
  query.item = load_item(job.queries, query.index);
  query.is_finite = is_finite(query.point);
  const Real* own = (const Real*)job.query_tails + query.index * job.tail_width;
  const Real limit = job.limit;
  Runs runs(job.source, query);
  for (Run run; runs.next(run);) {
    for (u32 slot = run.begin; slot < run.end && bound > 0; ++slot) {
      const Record record = load_record(job.records, slot);
      const u32 index = record.index;
      if (index >= bound || (job.skip_same_index && index == query.index)) continue;
      if (BATCHED && job.records.items[slot] != query.item) continue;
      const Real* tail = (const Real*)job.tails + index * job.tail_width;
      Real squared = measure(record.point, query.point);
      for (u64 axis = 0; axis < job.tail_width && squared <= limit; ++axis) {
        const Real apart = tail[axis] - own[axis];
        squared += apart * apart;
      }
      if (squared <= limit) take(index);
    }
  }
}

KERNEL(QUERY_THREADS) count_rows(FirstWithin job) {
  u64* so_far = job.row_splits + job.queries.count + 1;
  if (thread_id() >= job.queries.count || *(volatile u64*)so_far > job.most_pairs) return;
  u32 found = 0, bound = ~0u;
  walk(job, bound, [&](u32) {
    if (++found == job.most) bound = 0;
  });
  job.row_splits[thread_id() + 1] = found;
  // Only very long rows can add up to a result that must be refused, so only they report.
  if (found >= 4096) atomicAdd(so_far, (u64)found);
}

// Puts `value` at `parent` of a heap with the greatest on top, or further down.
DEVICE void sift_down(i64* heap, u32 length, u32 parent, i64 value) {
  for (u32 child; (child = 2 * parent + 1) < length; parent = child) {
    child += child + 1 < length && heap[child + 1] > heap[child];
    if (heap[child] < value) break;
    heap[parent] = heap[child];
  }
  heap[parent] = value;
}

// Once a row is full it is a heap of the lowest indices so far, and at the end it is sorted.
KERNEL(QUERY_THREADS) fill_rows(FirstWithin job) {
  if (thread_id() >= job.queries.count) return;
  const u64 start = job.row_splits[thread_id()];
  const u32 length = job.row_splits[thread_id() + 1] - start;
  i64* row = job.result + job.row_splits[job.queries.count] + start;
  u32 held = 0, bound = length > 0 ? ~0u : 0;
  walk(job, bound, [&](u32 index) {
    if (held == length) {
      sift_down(row, length, 0, index);
    } else {
      row[held++] = index;
      if (held < length) return;
      for (u32 parent = length / 2; parent-- > 0;) sift_down(row, length, parent, row[parent]);
    }
    bound = row[0];
  });
  for (u32 last = length; last-- > 0;) {
    const i64 greatest = row[0];
    sift_down(row, last, 0, row[last]);
    row[last] = greatest;
    job.result[start + last] = thread_id();
  }
}
