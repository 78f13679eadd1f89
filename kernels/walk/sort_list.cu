// One step of sorting a whole list with the bucket sort, a word of the key at a time.

#include "bucket_sort/keys.cuh"
#include "segments/rows.cuh"
#include "walk/unsorted.cuh"

KERNEL(SORT_THREADS) next_list_keys(Launch launch) {
  const SortList& step = launch.sink;
  const auto pair_at = [&](u32 place) {
    const u32 moved = step.moves ? step.moves[place] : place;
    return step.order ? step.order[moved] : moved;
  };
  const auto neighbor_of = [&](u32 pair, u32 row) {
    return unsorted_neighbor(launch, step.unsorted, row, load_point(launch.walk.queries, row),
                             pair);
  };
  if (step.word == NO_MORE_WORDS) {
    for (u32 place = thread_id(); place < step.sort.count; place += thread_count()) {
      const u32 pair = pair_at(place);
      store_neighbor(step.sorted, place, neighbor_of(pair, row_of(step.rows, pair)));
    }
    return;
  }
  write_keys(step.sort, [&](u32 place) -> u32 {
    const u32 pair = pair_at(place), row = row_of(step.rows, pair);
    step.next_order[place] = pair;
    if (step.word == ROW_WORD) return row;
    const Neighbor neighbor = neighbor_of(pair, row);
    if (step.word == INDEX_WORD) return neighbor.entry;
    if (step.word >= MEASURE_WORDS)
      return (u64)bits_of(neighbor.measure) >> 32 * (step.word - MEASURE_WORDS);
    return Views(launch.space, row).shift((u64)neighbor.entry >> 32, step.word) ^ 1u << 31;
  });
}
