// Sorts each row of a list that was filled with slots, and writes its indices and distances.
// A warp sorts a short row in shared memory. The block sorts a longer one there too, and the
// longest in place.

#include "search/query.cuh"

constexpr u32 ROW_WARPS = ROW_SORT_THREADS / WARP_SIZE;
constexpr u32 WARP_ROW = 256, BLOCK_ROW = ROW_WARPS * WARP_ROW;

template <u32 THREADS>
DEVICE void wait_for_team() {
  if (THREADS == WARP_SIZE) __syncwarp(); else __syncthreads();
}

// A bitonic network whose every step puts the lesser first, so it takes any length.
template <u32 THREADS, class Order>
DEVICE void sort_network(u32 length, Order put_in_order) {
  for (u32 half = 1; half < length; half *= 2) {
    for (u32 stride = half; stride > 0; stride /= 2) {
      wait_for_team<THREADS>();
      const u32 partner = stride == half ? 2 * half - 1 : stride;
      for (u32 pair = threadIdx.x % THREADS;; pair += THREADS) {
        const u32 low = pair + (pair & -stride), high = low ^ partner;
        if (low >= length) break;
        if (high < length) put_in_order(low, high);
      }
    }
  }
  wait_for_team<THREADS>();
}

struct Row {
  Point centre;
  u64 start;
  u32 length;

  DEVICE u32& slot(const SortRows& sort, u32 i) const {
    return sort.lists.index[(start + i) << sort.lists.is_int64];
  }

  DEVICE Neighbor neighbor(const SortRows& sort, u32 i) const {
    // The bound is for a row that damaged records left unwritten.
    const Record record =
        load_record(sort.search.records, min(slot(sort, i), sort.search.records.count));
    return {measure(record.point, centre), (u32)record.index};
  }

  DEVICE void write(const SortRows& sort, u32 i, Neighbor neighbor) const {
    store_index(sort.lists, start + i, neighbor.index);
    if (sort.lists.distances) {
      ((Real*)sort.lists.distances)[start + i] = reported(sort.lists.report, neighbor.measure);
    }
  }
};

template <u32 THREADS>
DEVICE void sort_in_shared(const SortRows& sort, const Row& row, Neighbor* copy) {
  const u32 first = threadIdx.x % THREADS;
  for (u32 i = first; i < row.length; i += THREADS) copy[i] = row.neighbor(sort, i);
  sort_network<THREADS>(row.length, [&](u32 low, u32 high) {
    const Neighbor a = copy[low], b = copy[high];
    if (b.precedes(a)) copy[low] = b, copy[high] = a;
  });
  for (u32 i = first; i < row.length; i += THREADS) row.write(sort, i, copy[i]);
}

DEVICE void sort_in_place(const SortRows& sort, const Row& row) {
  const auto is_reversed = [&](u32 low, u32 high) {
    return row.neighbor(sort, high).precedes(row.neighbor(sort, low));
  };
  // Such a row is often one spot of coincident points, which come in order.
  bool unsorted = false;
  for (u32 i = threadIdx.x + 1; i < row.length; i += ROW_SORT_THREADS)
    unsorted |= is_reversed(i - 1, i);
  if (__syncthreads_or(unsorted)) {
    sort_network<ROW_SORT_THREADS>(row.length, [&](u32 low, u32 high) {
      if (!is_reversed(low, high)) return;
      const u32 slot = row.slot(sort, low);
      row.slot(sort, low) = row.slot(sort, high);
      row.slot(sort, high) = slot;
    });
  }
  for (u32 i = threadIdx.x; i < row.length; i += ROW_SORT_THREADS)
    row.write(sort, i, row.neighbor(sort, i));
}

KERNEL(ROW_SORT_THREADS) sort_rows(SortRows sort) {
  __shared__ Neighbor copies[BLOCK_ROW];
  __shared__ Row rows[ROW_WARPS];
  const u32 warp = threadIdx.x / WARP_SIZE;
  const Query query = query_at(sort.search, thread_id() / WARP_SIZE);
  Row own = {query.point, 0, 0};
  if (query.exists) {
    own.start = min(sort.lists.row_splits[query.index], sort.lists.length);
    own.length = min(sort.lists.row_splits[query.index + 1], sort.lists.length) - own.start;
  }
  if (lane_id() == 0) rows[warp] = own;
  if (own.length <= WARP_ROW) sort_in_shared<WARP_SIZE>(sort, own, copies + warp * WARP_ROW);
  if (!__syncthreads_or(own.length > WARP_ROW)) return;

  for (const Row& row : rows) {
    if (row.length > BLOCK_ROW) sort_in_place(sort, row);
    else if (row.length > WARP_ROW) sort_in_shared<ROW_SORT_THREADS>(sort, row, copies);
    __syncthreads();
  }
}
