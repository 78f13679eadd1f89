// The best k neighbours of each query, in one walk. A query's row of the result stays sorted while
// the warp merges hits into it, up to 32 at a time. Until the end it holds measures, not distances.

#include "walk/neighbor.cuh"
#include "walk/visit.cuh"

// Sorts one neighbour from each lane.
DEVICE Neighbor sort_lanes(const Views& views, Neighbor own) {
#pragma unroll
  for (u32 half = 1; half < WARP_SIZE; half *= 2) {
#pragma unroll
    for (u32 stride = half; stride > 0; stride /= 2) {
      const u32 partner = stride == half ? 2 * half - 1 : stride;
      const Neighbor other = {__shfl_xor_sync(FULL_WARP, own.measure, partner),
                              __shfl_xor_sync(FULL_WARP, own.entry, partner)};
      if (precedes(views, other, own) == !(lane_id() & stride)) own = other;
    }
  }
  return own;
}

// How many of the lanes' `sorted` neighbours precede this lane's `wanted`.
DEVICE u32 count_preceding(const Views& views, Neighbor sorted, Neighbor wanted) {
  u32 count = 0;
#pragma unroll
  for (u32 step = WARP_SIZE / 2; step > 0; step /= 2) {
    if (precedes(views, of_lane(sorted, count + step - 1), wanted)) count += step;
  }
  return count + precedes(views, of_lane(sorted, count), wanted);
}

struct Row {
  Entry* entries;
  Real* measures;
  Views views;

  DEVICE Row(const Launch& launch, u32 query) : views(launch.space, query) {
    const Keep& keep = launch.sink;
    const u64 start = keep.row_splits ? keep.row_splits[query] : (u64)query * keep.k;
    entries = (Entry*)keep.entries + start;
    measures = BY_INDEX && !keep.distances ? nullptr : (Real*)keep.distances + start;
  }

  DEVICE Neighbor get(u32 i) const { return {BY_INDEX && !measures ? 0 : measures[i], entries[i]}; }

  DEVICE void set(u32 i, Neighbor neighbor) const {
    if (!BY_INDEX || measures) measures[i] = neighbor.measure;
    entries[i] = neighbor.entry;
  }
};

// Merges the lanes' neighbours into a row that holds `kept`. Lanes without one pass `none()`.
__device__ __noinline__ void merge(Row row, u32 kept, u32 k, Neighbor fresh) {
  const Neighbor none = Neighbor::none();
  if (kept == k && !precedes(row.views, fresh, row.get(k - 1))) fresh = none;
  if (__all_sync(FULL_WARP, !fresh.exists())) return;
  fresh = sort_lanes(row.views, fresh);

  // From the end, each old neighbour moves up by the number of fresh ones before it.
  u32 position = lane_id();
  for (u32 end = kept; end > 0;) {
    const u32 first = (end - 1) / WARP_SIZE * WARP_SIZE, i = first + lane_id();
    const Neighbor old = i < end ? row.get(i) : none;
    const u32 shift = count_preceding(row.views, fresh, old);
    position += count_preceding(row.views, old, fresh);
    __syncwarp();
    if (i < end && shift > 0 && i + shift < k) row.set(i + shift, old);
    end = first;
    if (of_lane(shift, 0) == 0) {
      position += first;
      break;
    }
  }
  if (fresh.exists() && position < k) row.set(position, fresh);
  __syncwarp();
}

struct Keeper {
  const Launch& launch;
  const Keep& pass;
  const Query& query;
  Stage<WARP_SIZE + 1> stage;
  // Not counting what the stage holds.
  u32 found = 0;

  DEVICE void short_run(u32 begin, u32 length) {
    const u32 hits = test_slots(launch, query, begin, length);
    if (!stage.has_room(hits)) flush(stage.held + __popc(hits) > WARP_SIZE);
    stage.add(begin, hits);
  }

  DEVICE bool long_run(u32 owner, const Query& owners, Run run) {
    const Row row(launch, owners.index);
    u32 so_far = of_lane(found, owner);
    Neighbor worst = so_far >= pass.k ? row.get(pass.k - 1) : Neighbor::none();
    test_together<4>(launch, owners, run, [&](bool hit, u32, const Record& record) {
      const Neighbor fresh = !HAS_VIEWS || hit ? Neighbor::of(row.views, owners, record) : Neighbor::none();
      const u32 kept = min(so_far, pass.k);
      so_far += __popc(__ballot_sync(FULL_WARP, hit));
      if (!__any_sync(FULL_WARP, hit && precedes(row.views, fresh, worst))) return;
      merge(row, kept, pass.k, hit ? fresh : Neighbor::none());
      if (so_far >= pass.k) worst = row.get(pass.k - 1);
    });
    if (lane_id() == owner) found = so_far;
    return true;
  }

  DEVICE bool leave_view() {
    flush(stage.held > 0);
    // Enough to tell a truncated row, and it cannot overflow.
    found = min(found, pass.k + 1);
    return true;
  }

  // Merges what the stage holds for the lanes that ask.
  DEVICE void flush(bool asks) {
    __syncwarp();
    for (u32 lanes = __ballot_sync(FULL_WARP, asks); lanes; lanes &= lanes - 1) {
      merge_held(__ffs(lanes) - 1);
    }
    __syncwarp();
    if (asks) found += stage.held, stage.held = 0;
  }

  DEVICE Neighbor held_by(u32 owner, const Row& row) const {
    Query owners = {HAS_VIEWS ? Point{} : of_lane(query.point, owner)};
    if (HAS_VIEWS) owners.view = of_lane(query.view, owner);
    if (lane_id() >= of_lane(stage.held, owner)) return Neighbor::none();
    return Neighbor::of(row.views, owners, load_record(launch.walk.records, stage.slot(owner)));
  }

  DEVICE void merge_held(u32 owner) const {
    const Row row(launch, of_lane(query.index, owner));
    merge(row, min(of_lane(found, owner), pass.k), pass.k, held_by(owner, row));
  }

  DEVICE void finish() {
    __syncwarp();
    const u32 total = found + stage.held, k = pass.k;
    for (u32 lanes = __ballot_sync(FULL_WARP, query.exists); lanes; lanes &= lanes - 1) {
      const u32 owner = __ffs(lanes) - 1, kept = min(of_lane(total, owner), k);
      // A row that no merge has touched is written once.
      const bool is_untouched = of_lane(found, owner) == 0;
      const Row row(launch, of_lane(query.index, owner));
      Neighbor neighbor = Neighbor::none();
      if (!is_untouched) merge_held(owner);
      else if (kept > 0) neighbor = sort_lanes(row.views, held_by(owner, row));
      for (u32 i = lane_id(); i < (pass.row_splits ? kept : k); i += WARP_SIZE) {
        if (i >= kept) neighbor = Neighbor::none();
        else if (!is_untouched) neighbor = row.get(i);
        row.set(i, {reported(pass.report, neighbor.measure), neighbor.entry});
      }
    }
    if (!query.exists || pass.row_splits) return;
    pass.counts[query.index] = HAS_VIEWS && fault_of(launch) ? -1 : min(total, k);
    pass.truncated[query.index] = total > k;
  }
};

WALK_KERNEL(8) keep_nearest(Launch launch) {
  Task task(launch);
  Keeper keeper = {launch, launch.sink, task.query};
  if (!HAS_VIEWS || !fault_of(launch)) visit(launch, task, keeper);
  keeper.finish();
}
