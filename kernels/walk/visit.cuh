// The walk that every search shares. A program is a source, a space and a sink, in that order.
//
// The source says where candidates come from:
//
//   Runs(launch, query).next(run)   gives each run of slots once, and then false and empty runs
//   bucket_of_query(source, query)  equal or close for queries that read the same runs
//   fault_of(source)                not zero if the table was found to be damaged
//
// The space says where a query looks from, and may add to the test:
//
//   Views(space, query's index)     `count()` of them; `look(view, query)` moves a query there
//     .measure_to(index, view)      what orders the neighbours, if there are views
//     .shift_to(index, view)        the box's vectors between the two, as they were given
//     .shift(view, axis)            what orders the views
//   confirm(walk, space, query, record)   decides on a hit whose measure is above `walk.certain`
//   fault_of(space)                 not zero if its arguments were bad
//
// A lane owns a task and tests short runs alone, 32 slots to a mask of hits. The whole warp tests
// a long run, so one crowded place does not hold up the lanes beside it.

#pragma once

#include "walk/task.cuh"

constexpr u32 LONG_RUN = 128;

// `blocks` should fit on a multiprocessor at once. Float64 needs more registers.
#define WALK_KERNEL_OF(blocks, float64_blocks) \
  extern "C" __global__ void                   \
  __launch_bounds__(WALK_THREADS, REAL_BITS == 32 ? blocks : float64_blocks)
#define WALK_KERNEL(blocks) WALK_KERNEL_OF(blocks, (HAS_VIEWS ? 5 : 4))

// Leaves `own_slot` and `confirm` to the caller, who may want no measure above `most`.
DEVICE bool is_candidate(const DeviceWalk& walk, const Query& query, u64 slot,
                         const Record& record, Real most = infinity()) {
  const Point point = record.point, centre = query.point;
  const auto own_radius = [&] { return ((const Real*)walk.point_radii)[record.index]; };
  const Real limit = limit_of(walk, query, own_radius);
  bool hit = measure(point, centre) <= (most < limit ? most : limit);
  if (BATCHED) hit &= __ldg(walk.records.items + slot) == query.item;
  if (EXCLUDE == EXCLUDE_COINCIDENT)
    hit &= point.x != centre.x | point.y != centre.y | point.z != centre.z;
  if (EXCLUDE == EXCLUDE_SAME_INDEX) hit &= (u32)record.index != query.index;
  if (EXCLUDE == EXCLUDE_LOWER_INDEX) hit &= (u32)record.index >= query.least_index;
  return hit;
}

DEVICE bool is_doubtful(const DeviceWalk& walk, const Query& query, const Record& record) {
  return CONFIRMS && measure(record.point, query.point) > (Real)walk.certain;
}

// Of a candidate.
DEVICE bool is_confirmed(const Launch& launch, const Query& query, const Record& record) {
  const DeviceWalk& walk = launch.walk;
  return !is_doubtful(walk, query, record) || confirm(walk, launch.space, query, record);
}

// All of the test, for a slot that may be past the end of its run.
DEVICE bool is_neighbor(const Launch& launch, const Query& query, u32 slot, const Record& record,
                        bool is_in_run) {
  const DeviceWalk& walk = launch.walk;
  const bool hit = is_candidate(walk, query, slot, record) & is_in_run & slot != query.own_slot;
  return hit && is_confirmed(launch, query, record);
}

// A funnel shift gives zero for counts of 32 and more.
DEVICE u32 lowest_bits(u32 count) { return ~__funnelshift_lc(0, ~0u, count); }
DEVICE u32 only_bit(u32 position) { return __funnelshift_lc(0, 1, position); }

// A bit for each neighbour among `length` slots, at most 32.
DEVICE u32 test_slots(const Launch& launch, const Query& query, u32 begin, u32 length) {
  constexpr u32 STEP = 4;
  static_assert(STEP <= GROUP, "a step may read only the spare records");
  const DeviceWalk& walk = launch.walk;
  u32 hits = 0, doubts = 0;
#pragma unroll
  for (u32 step = 0; step < 32; step += STEP) {
    if (step >= length) break;
#pragma unroll
    for (u32 i = step; i < step + STEP; ++i) {
      const Record record = load_record(walk.records, (u64)begin + i);
      if (is_candidate(walk, query, (u64)begin + i, record)) hits |= 1u << i;
      if (is_doubtful(walk, query, record)) doubts |= 1u << i;
    }
  }
  hits &= lowest_bits(length) & ~only_bit(query.own_slot - begin);
  for (doubts &= hits; doubts; doubts &= doubts - 1) {
    const Record record = load_record(walk.records, begin - 1 + __ffs(doubts));
    if (!confirm(walk, launch.space, query, record)) hits ^= doubts & -doubts;
  }
  return hits;
}

// The whole warp tests a run for one query, and calls `take(hit, slot, record)` for every 32 slots.
// Each lane has STEP loads in flight.
template <u32 STEP, class Take>
DEVICE void test_together(const Launch& launch, const Query& query, Run run, Take take) {
  const DeviceWalk& walk = launch.walk;
  for (u32 first = run.begin; first < run.end; first += STEP * WARP_SIZE) {
    Record records[STEP];
#pragma unroll
    for (u32 i = 0; i < STEP; ++i) {
      records[i] = load_record(walk.records, min(first + i * WARP_SIZE + lane_id(), run.end));
    }
#pragma unroll
    for (u32 i = 0; i < STEP; ++i) {
      const u32 slot = first + i * WARP_SIZE + lane_id();
      take(is_neighbor(launch, query, min(slot, run.end), records[i], slot < run.end), slot,
           records[i]);
    }
  }
}

// The slots that a query with one view would test.
DEVICE u32 candidates_of(const Launch& launch, const Query& query) {
  Runs runs(launch, query);
  u32 candidates = 0;
  for (Run run; runs.next(run);) candidates += run.end - run.begin;
  return candidates;
}

// What of a run is this task's.
DEVICE Run own_part(const DeviceWalk& walk, const Task& task, Run run) {
  // These bounds are for a damaged table.
  const u32 end = min(run.end, walk.records.count);
  const u32 begin =
      min(EXCLUDE == EXCLUDE_MIRRORS ? max(run.begin, task.query.first_slot) : run.begin, end);
  if (!SPLIT || walk.parts == 1) return {begin, end};
  const u32 length = (end - begin + walk.parts - 1) / walk.parts;
  return {min(begin + task.part * length, end), min(begin + (task.part + 1) * length, end)};
}

enum class LongRuns { TOGETHER, ALONE };

template <LongRuns LONG_RUNS, class Sink>
DEVICE bool visit_view(const Launch& launch, const Task& task, Sink& sink) {
  Runs runs(launch, task.query);
  // The next run's bounds load while this one is tested.
  Run upcoming;
  bool more = runs.next(upcoming);
  while (__any_sync(FULL_WARP, more)) {
    auto [begin, end] = own_part(launch.walk, task, upcoming);
    more = runs.next(upcoming);

    if constexpr (LONG_RUNS == LongRuns::TOGETHER) {
      const bool is_long = end - begin >= LONG_RUN;
      for (u32 lanes = __ballot_sync(FULL_WARP, is_long); lanes; lanes &= lanes - 1) {
        const u32 owner = __ffs(lanes) - 1;
        const Run run = {of_lane(begin, owner), of_lane(end, owner)};
        if (!sink.long_run(owner, of_lane(task.query, owner), run)) return false;
      }
      if (is_long) begin = end;
    }
    while (__any_sync(FULL_WARP, begin < end)) {
      const u32 length = min(end - begin, 32u);
      sink.short_run(begin, length);
      begin += length;
    }
  }
  return true;
}

// Every lane of the warp calls the sink together, in an order that depends on the input alone:
//
//   sink.short_run(begin, length)       each lane for its own `task.query`; `length` is 0 to 32
//   sink.long_run(owner, query, run)    for the query of the lane `owner`; false ends the walk
//   sink.leave_view(moves)              before some queries move, and whether this lane's does;
//                                       false ends the walk
template <LongRuns LONG_RUNS = LongRuns::TOGETHER, class Sink>
DEVICE void visit(const Launch& launch, Task& task, Sink& sink) {
  if (!HAS_VIEWS) return (void)visit_view<LONG_RUNS>(launch, task, sink);
  const Query home = task.query;
  for (u32 view = task.first_view;; ++view) {
    task.query = home;
    task.query.is_active &= view < task.end_view;
    if (task.query.is_active) Views(launch.space, home.index).look(view, task.query);
    if (!visit_view<LONG_RUNS>(launch, task, sink)) return;
    const bool has_more = home.is_active && view + 1 < task.end_view;
    if (!__any_sync(FULL_WARP, has_more) || !sink.leave_view(has_more || view > 0)) return;
  }
}

// The simplest sink: some lane calls `take(query, slot)` for each neighbour, in no order.
template <class Take>
DEVICE void visit_hits(const Launch& launch, Task& task, Take take) {
  struct {
    const Launch& launch;
    const Query& query;
    Take take;

    DEVICE void short_run(u32 begin, u32 length) {
      for (u32 hits = test_slots(launch, query, begin, length); hits; hits &= hits - 1) {
        take(query, begin - 1 + __ffs(hits));
      }
    }

    DEVICE bool long_run(u32, const Query& owners, Run run) {
      test_together<2>(launch, owners, run, [&](bool hit, u32 slot, const Record&) {
        if (hit) take(owners, slot);
      });
      return true;
    }

    DEVICE bool leave_view(bool) { return true; }
  } sink = {launch, task.query, take};
  visit(launch, task, sink);
}

// Writes `begin` plus the position of each bit. Trying every bit costs less than finding each.
DEVICE void list_hits(u32* list, u32 begin, u32 hits) {
#pragma unroll
  for (u32 step = 0; step < 32; step += 8) {
    if (!(hits >> step)) break;
#pragma unroll
    for (u32 i = step; i < step + 8; ++i) {
      if (hits & 1u << i) *list++ = begin + i;
    }
  }
}

// The slots of each lane's latest hits, held until the warp handles them a query at a time.
template <u32 WORDS_PER_LANE>
class Stage {
  static_assert(WORDS_PER_LANE > WARP_SIZE && WORDS_PER_LANE % 2 == 1, "odd, to use every bank");

 public:
  u32 held = 0;

  DEVICE Stage() {
    __shared__ u32 all[WALK_THREADS][WORDS_PER_LANE];
    rows = all + threadIdx.x / WARP_SIZE * WARP_SIZE;
  }

  DEVICE bool has_room(u32 hits, u32 capacity = WARP_SIZE) const {
    return __all_sync(FULL_WARP, held + __popc(hits) <= capacity);
  }

  DEVICE void add(u32 begin, u32 hits) {
    list_hits(&rows[lane_id()][held], begin, hits);
    held += __popc(hits);
  }

  // One of the hits of `owner`. `__syncwarp` must come between this and `add`.
  DEVICE u32 slot(u32 owner, u32 number = lane_id()) const { return rows[owner][number]; }

  // All of the warp's words, for a sink that shares them out in its own way.
  DEVICE u32* pool() const { return rows[0]; }

 private:
  u32 (*rows)[WORDS_PER_LANE];
};
