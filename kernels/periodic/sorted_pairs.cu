// Sorts each row and writes its pairs at once, while their atoms are in the cache. Above its lowest
// bit, OPTION has the vectors' axes and bits.

#include "walk/sort_rows.cuh"

constexpr u32 DIMS = OPTION >> 1 & 3, VECTOR_BITS = OPTION >> 3, THREADS = ROW_SORT_THREADS;

#include "periodic/store.cuh"

DEVICE const DeviceLists& lists_of(const Launch& launch) { return launch.sink.sort.lists; }

DEVICE void write_sorted(const Launch& launch, u32 query, u64 place, u32 count, Neighbor neighbor) {
  const PairResults& results = launch.sink.results;
  const Space& space = launch.space;
  const u32 j = neighbor.entry;
  const Separation apart =
      towards(space.queries + query, space.atoms + j, space.lattices, neighbor.entry >> 32);
  if (lane_id() < count) results.i[place + lane_id()] = query, results.j[place + lane_id()] = j;
  store_separations<1>(results, place, count, apart, false);
}

ROW_SORT_KERNEL sort_and_write_pairs(Launch launch) { sort_each_row(launch); }
