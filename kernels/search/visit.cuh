// The walk that every search shares. The program first defines where candidates come from:
//
//   Source                          the kernel's argument that describes the table
//   Runs(source, query).next(run)   gives each run of slots once, and then false and empty runs
//   bucket_of_query(source, query)  equal or close for queries that read the same runs
//   fault_of(source)                not zero if the table was found to be damaged
//
// A lane owns a query and tests short runs alone, 32 slots to a mask of hits. The whole warp tests
// a long run, so one crowded place does not hold up the lanes beside it.

#pragma once

#include "bucket_sort/keys.cuh"
#include "search/query.cuh"

constexpr u32 LONG_RUN = 128;

// `blocks` should fit on a multiprocessor at once. Float64 needs more registers.
#define WALK_KERNEL(blocks) \
  extern "C" __global__ void __launch_bounds__(SEARCH_THREADS, REAL_BITS == 32 ? blocks : 4)

#if !FILL
KERNEL(SORT_THREADS) query_keys(Launch<QueryKeys> launch) {
  write_keys(launch.pass.sort, [&](u32 index) {
    return bucket_of_query(launch.source, given_query(launch.search, index)) >> launch.pass.shift;
  });
}
#endif

// Where this lane's query is in the order of the walk. Spare lanes are past the end.
DEVICE u64 query_position(const DeviceSearch& search) {
  if (lane_id() >= search.queries_per_warp) return search.query_count;
  return thread_id() / WARP_SIZE * search.queries_per_warp + lane_id();
}

// A funnel shift gives zero for counts of 32 and more.
DEVICE u32 lowest_bits(u32 count) { return ~__funnelshift_lc(0, ~0u, count); }
DEVICE u32 only_bit(u32 position) { return __funnelshift_lc(0, 1, position); }

// A bit for each neighbour among `length` slots, at most 32.
DEVICE u32 test_slots(const DeviceSearch& search, const Query& query, u32 begin, u32 length) {
  constexpr u32 STEP = 4;
  static_assert(STEP <= GROUP, "a step may read only the spare records");
  u32 hits = 0;
#pragma unroll
  for (u32 step = 0; step < 32; step += STEP) {
    if (step >= length) break;
#pragma unroll
    for (u32 i = step; i < step + STEP; ++i) {
      const u64 slot = (u64)begin + i;
      if (is_neighbor(search, query, slot, load_record(search.records, slot).point))
        hits |= 1u << i;
    }
  }
  return hits & lowest_bits(length) & ~only_bit(query.own_slot - begin);
}

// The whole warp tests a run for one query, and calls `take(hit, slot, record)` for every 32 slots.
// Each lane has STEP loads in flight.
template <u32 STEP, class Take>
DEVICE void test_together(const DeviceSearch& search, const Query& query, Run run, Take take) {
  for (u32 first = run.begin; first < run.end; first += STEP * WARP_SIZE) {
    Record records[STEP];
#pragma unroll
    for (u32 i = 0; i < STEP; ++i) {
      records[i] = load_record(search.records, min(first + i * WARP_SIZE + lane_id(), run.end));
    }
#pragma unroll
    for (u32 i = 0; i < STEP; ++i) {
      const u32 slot = first + i * WARP_SIZE + lane_id();
      const bool hit = is_neighbor(search, query, min(slot, run.end), records[i].point);
      take(hit & slot < run.end & slot != query.own_slot, slot, records[i]);
    }
  }
}

// Every lane of the warp calls the sink together, in an order that depends on the input alone:
//
//   sink.short_run(begin, length)       each lane for its own query; `length` is 0 to 32
//   sink.long_run(owner, query, run)    for the query of the lane `owner`; false ends the walk
template <class Sink>
DEVICE void visit(const DeviceSearch& search, const Source& source, const Query& query,
                  Sink& sink) {
  Runs runs(source, query);
  // The next run's bounds load while this one is tested.
  Run upcoming;
  bool more = runs.next(upcoming);
  while (__any_sync(FULL_WARP, more)) {
    // These bounds are for a damaged table.
    const u32 end = min(upcoming.end, search.records.count);
    u32 begin = min(upcoming.begin, end);
    more = runs.next(upcoming);

    const bool is_long = end - begin >= LONG_RUN;
    for (u32 lanes = __ballot_sync(FULL_WARP, is_long); lanes; lanes &= lanes - 1) {
      const u32 owner = __ffs(lanes) - 1;
      const Run run = {of_lane(begin, owner), of_lane(end, owner)};
      if (!sink.long_run(owner, of_lane(query, owner), run)) return;
    }
    if (is_long) begin = end;
    while (__any_sync(FULL_WARP, begin < end)) {
      const u32 length = min(end - begin, 32u);
      sink.short_run(begin, length);
      begin += length;
    }
  }
}

// Writes `begin` plus the position of each bit.
DEVICE void list_hits(u32* list, u32 begin, u32 hits) {
  for (; hits; hits &= hits - 1) *list++ = begin - 1 + __ffs(hits);
}

// The slots of each lane's latest hits, held until the warp handles them a query at a time.
template <u32 WORDS_PER_LANE>
class Stage {
  static_assert(WORDS_PER_LANE > WARP_SIZE && WORDS_PER_LANE % 2 == 1, "odd, to use every bank");

 public:
  u32 held = 0;

  DEVICE Stage() {
    __shared__ u32 all[SEARCH_THREADS][WORDS_PER_LANE];
    rows = all + threadIdx.x / WARP_SIZE * WARP_SIZE;
  }

  DEVICE bool has_room(u32 hits) const {
    return __all_sync(FULL_WARP, held + __popc(hits) <= WARP_SIZE);
  }

  DEVICE void add(u32 begin, u32 hits) {
    list_hits(&rows[lane_id()][held], begin, hits);
    held += __popc(hits);
  }

  // This lane's share of the hits of `owner`. `__syncwarp` must come between this and `add`.
  DEVICE u32 slot(u32 owner) const { return rows[owner][lane_id()]; }

  // All of the warp's words, for a sink that shares them out in its own way.
  DEVICE u32* pool() const { return rows[0]; }

 private:
  u32 (*rows)[WORDS_PER_LANE];
};
