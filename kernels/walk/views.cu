// The running sum of the views that each query has beyond its first, in the order of the walk.

#include "walk/query.cuh"
#include "walk/scan.cuh"

KERNEL(SCAN_THREADS) sum_further_views(Launch launch) {
  scan_lengths(launch.sink.scan, [&](u32 position) {
    return max(Views(launch.space, query_at(launch.walk, position).index).count(), 1u) - 1;
  });
}
