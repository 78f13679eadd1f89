#include "walk/sort_rows.cuh"

DEVICE const DeviceLists& lists_of(const Launch& launch) { return launch.sink.lists; }

DEVICE void write_sorted(const Launch& launch, u32, u64 place, u32 count, Neighbor neighbor) {
  if (lane_id() < count) store_neighbor(launch.sink.lists, place + lane_id(), neighbor);
}

ROW_SORT_KERNEL sort_rows(Launch launch) { sort_each_row(launch); }
