// The running sum of the views that each query has beyond its first, in the order of the walk.

#include "walk/query.cuh"
#include "walk/scan.cuh"

KERNEL(SCAN_THREADS) sum_further_views(Launch launch) {
  const DeviceWalk& walk = launch.walk;
  // Where the queries' indices are, and how many words apart.
  const u32* indices = walk.queries_are_points
                           ? (const u32*)&((const Record*)walk.records.records)->index
                           : walk.query_order;
  const u64 stride = walk.queries_are_points ? sizeof(Record) / 4 : 1;
  scan_lengths(launch.sink.scan, [&](u32 position) {
    return max(Views(launch.space, indices ? __ldg(indices + position * stride) : position).count(),
               1u) -
           1;
  });
}
