// Sorts each row of a list. A warp sorts a short row in shared memory. The block sorts a longer one
// there too, and the longest in place.

#pragma once

#include "sort_network.cuh"
#include "walk/rank.cuh"
#include "walk/unsorted.cuh"

constexpr u32 ROW_WARPS = ROW_SORT_THREADS / WARP_SIZE;
constexpr u32 WARP_ROW = LONGEST_SHORT_ROW / ROW_WARPS;

// The program defines both. A whole warp writes `count` neighbours, one from each lane, from
// `place`.
DEVICE const DeviceLists& lists_of(const Launch& launch);
DEVICE void write_sorted(const Launch& launch, u32 query, u64 place, u32 count, Neighbor neighbor);

struct Row {
  Point centre;
  u64 start;
  u32 length, query;

  DEVICE Neighbor neighbor(const Launch& launch, u32 i) const {
    return unsorted_neighbor(launch, lists_of(launch), query, centre, start + i);
  }

  template <u32 THREADS, class NeighborAt>
  DEVICE void write(const Launch& launch, NeighborAt neighbor_at) const {
    for (u32 first = threadIdx.x % THREADS - lane_id(); first < length; first += THREADS) {
      const Neighbor own = neighbor_at(min(first + lane_id(), length - 1));
      __syncwarp();
      write_sorted(launch, query, start + first, min(length - first, WARP_SIZE), own);
    }
  }
};

template <u32 THREADS>
DEVICE void sort_in_shared(const Launch& launch, const Row& row, Neighbor* copy) {
  const u32 first = threadIdx.x % THREADS;
  __syncwarp();
  for (u32 i = first; i < row.length; i += THREADS) copy[i] = row.neighbor(launch, i);
  const Views views(launch.space, row.query);
  sort_network<THREADS>(row.length, [&](u32 low, u32 high) {
    const Neighbor a = copy[low], b = copy[high];
    if (precedes(views, b, a)) copy[low] = b, copy[high] = a;
  });
}

DEVICE void sort_in_place(const Launch& launch, const Row& row) {
  const DeviceLists& lists = lists_of(launch);
  const auto is_reversed = [&](u32 low, u32 high) {
    return precedes(Views(launch.space, row.query), row.neighbor(launch, high),
                    row.neighbor(launch, low));
  };
  // Such a row is often one spot of coincident points, which come in order.
  bool unsorted = false;
  for (u32 i = threadIdx.x + 1; i < row.length; i += ROW_SORT_THREADS)
    unsorted |= is_reversed(i - 1, i);
  if (__syncthreads_or(unsorted)) {
    sort_network<ROW_SORT_THREADS>(row.length, [&](u32 low, u32 high) {
      if (!is_reversed(low, high)) return;
      const u64 first = load_entry(lists, row.start + low),
                second = load_entry(lists, row.start + high);
      store_entry(lists, row.start + low, second, second >> 32);
      store_entry(lists, row.start + high, first, first >> 32);
    });
  }
}

#define ROW_SORT_KERNEL \
  extern "C" __global__ void __launch_bounds__(ROW_SORT_THREADS, HAS_VIEWS ? 4 : 6)

DEVICE void sort_each_row(const Launch& launch) {
  alignas(16) __shared__ Neighbor copies[LONGEST_SHORT_ROW];
  __shared__ Row rows[ROW_WARPS];
  const DeviceLists& lists = lists_of(launch);
  if (HAS_VIEWS && is_refused(lists.outcome)) return;
  const u32 warp = threadIdx.x / WARP_SIZE;
  const Query query = query_at(launch.walk, thread_id() / WARP_SIZE);
  Row own = {query.point, 0, 0, query.index};
  if (query.exists) {
    own.start = min(lists.row_splits[query.index], lists.length);
    own.length = min(lists.row_splits[query.index + 1], lists.length) - own.start;
  }
  if (lane_id() == 0) rows[warp] = own;
  Neighbor* copy = copies + warp * WARP_ROW;
  const auto neighbor_at = [&](u32 i) { return own.neighbor(launch, i); };
  const auto put = [&](u32 i, Neighbor neighbor) { copy[i] = neighbor; };
  if (own.length > 0 && own.length <= WARP_ROW) {
    // The keys take the half of the copy that so short a row leaves free.
    const bool is_ranked = own.length <= WARP_ROW / 2 &&
                           write_by_rank<WARP_ROW / 2 / WARP_SIZE>(
                               own.length, (u32*)(copy + WARP_ROW / 2), neighbor_at, put);
    if (!is_ranked) sort_in_shared<WARP_SIZE>(launch, own, copy);
    __syncwarp();
    own.write<WARP_SIZE>(launch, [&](u32 i) { return copy[i]; });
  }
  if (!__syncthreads_or(own.length > WARP_ROW)) return;

  for (const Row& row : rows) {
    if (row.length <= WARP_ROW) continue;
    const bool fits = row.length <= LONGEST_SHORT_ROW;
    if (fits) sort_in_shared<ROW_SORT_THREADS>(launch, row, copies);
    else sort_in_place(launch, row);
    row.write<ROW_SORT_THREADS>(launch,
                                [&](u32 i) { return fits ? copies[i] : row.neighbor(launch, i); });
    __syncthreads();
  }
}
