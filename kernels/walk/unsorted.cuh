// Reading a list that is about to be sorted, and writing it back.

#pragma once

#include "walk/lists.cuh"
#include "walk/neighbor.cuh"

DEVICE Neighbor unsorted_neighbor(const Launch& launch, const DeviceLists& lists, u32 query,
                                  Point centre, u64 place) {
  const u64 entry = load_entry(lists, place);
  if (HAS_VIEWS) return Neighbor::of(Views(launch.space, query), entry);
  // The bound is for a row that damaged records left unwritten.
  const Record record =
      load_record(launch.walk.records, min((u32)entry, launch.walk.records.count));
  return {measure(record.point, centre), (u32)record.index};
}

DEVICE void store_neighbor(const DeviceLists& lists, u64 place, Neighbor neighbor) {
  store_entry(lists, place, neighbor.entry, (u64)neighbor.entry >> 32);
  if (lists.distances) ((Real*)lists.distances)[place] = reported(lists.report, neighbor.measure);
}
