// The steps between the walks of `dbscan`, each with a thread for a slot.

#include "clusters/forest.cuh"
#include "walk/records.cuh"

KERNEL(THREADS) plant_cores(Forest job) {
  const u32 slot = thread_id();
  if (slot >= job.records.count) return;
  const Record record = load_record(job.records, slot);
  const bool is_core =
      job.counts ? job.counts[record.index] >= job.min_points : is_finite(record.point);
  job.parents[slot] = is_core ? slot : NONE;
  job.lowest[slot] = NONE;
  job.ranks[slot] = 0;
}

// Another thread may still move a parent, so the roots go elsewhere.
KERNEL(THREADS) find_lowest(Forest job) {
  const u32 slot = thread_id();
  const bool is_core = slot < job.records.count && job.parents[slot] != NONE;
  const u32 root = is_core ? root_of(job.parents, slot) : NONE;
  if (slot < job.records.count) job.clusters[slot] = root;
  // Most of a warp has one root, and one atomic serves those lanes.
  const u32 usual = __shfl_sync(FULL_WARP, root, 0);
  const u32 own = is_core ? load_index(job.records, slot) : NONE;
  u32 least = root == usual ? own : NONE;
  for (u32 distance = 1; distance < WARP_SIZE; distance *= 2)
    least = min(least, __shfl_xor_sync(FULL_WARP, least, distance));
  if (is_core && (root != usual || own == least) && own < job.lowest[root])
    atomicMin(job.lowest + root, own);
}

KERNEL(THREADS) mark_lowest(Forest job) {
  if (thread_id() < job.records.count && job.lowest[thread_id()] != NONE)
    job.ranks[job.lowest[thread_id()]] = 1;
}

// `ranks` now has the running sums of the marks.
KERNEL(THREADS) label_cores(Forest job) {
  const u32 slot = thread_id();
  if (slot >= job.records.count) return;
  const u32 root = job.clusters[slot],
            cluster = root == NONE ? NONE : job.ranks[job.lowest[root]] - 1;
  job.clusters[slot] = job.labels[load_index(job.records, slot)] = cluster;
}
