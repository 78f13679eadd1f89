#include "bucket_sort/keys.cuh"
#include "segments/index.cuh"

KERNEL(SORT_THREADS) write_row_keys(RowKeys job) {
  IndexReader index{job.index};
  write_keys(job.sort, [&](u32 position) { return (u32)min(index[position], job.index.limit); });
}

KERNEL(THREADS) write_first(FirstPositions job) {
  if (thread_id() >= job.slots) return;
  const u64 row = thread_id() / job.k, place = job.groups.starts[row] + (thread_id() - row * job.k);
  job.result[thread_id()] = place < job.groups.starts[row + 1] ? job.groups.ids[place] : -1;
}
