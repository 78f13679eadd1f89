// The best k neighbours of each query, in one walk. A query's row of the result stays sorted while
// the warp merges hits into it, up to 32 at a time. Until the end it holds measures, not distances.

#include "search/cell_runs.cuh"
#include "search/visit.cuh"

// Sorts one neighbour from each lane.
DEVICE Neighbor sort_lanes(Neighbor own) {
#pragma unroll
  for (u32 half = 1; half < WARP_SIZE; half *= 2) {
#pragma unroll
    for (u32 stride = half; stride > 0; stride /= 2) {
      const u32 partner = stride == half ? 2 * half - 1 : stride;
      const Neighbor other = {__shfl_xor_sync(FULL_WARP, own.measure, partner),
                              __shfl_xor_sync(FULL_WARP, own.index, partner)};
      if (other.precedes(own) == !(lane_id() & stride)) own = other;
    }
  }
  return own;
}

// How many of the lanes' `sorted` neighbours precede this lane's `wanted`.
DEVICE u32 count_preceding(Neighbor sorted, Neighbor wanted) {
  u32 count = 0;
#pragma unroll
  for (u32 step = WARP_SIZE / 2; step > 0; step /= 2) {
    if (of_lane(sorted, count + step - 1).precedes(wanted)) count += step;
  }
  return count + of_lane(sorted, count).precedes(wanted);
}

struct Row {
  u32* index;
  Real* measures;

  DEVICE Row(const NearestPass& pass, u32 query)
      : index(pass.index + (u64)query * pass.k),
        measures((Real*)pass.distances + (u64)query * pass.k) {}

  DEVICE Neighbor get(u32 i) const { return {measures[i], index[i]}; }

  DEVICE void set(u32 i, Neighbor neighbor) const {
    measures[i] = neighbor.measure;
    index[i] = neighbor.index;
  }
};

// Merges the lanes' neighbours into a row that holds `kept`. Lanes without one pass `none()`.
__device__ __noinline__ void merge(Row row, u32 kept, u32 k, Neighbor fresh) {
  const Neighbor none = Neighbor::none();
  if (kept == k && !fresh.precedes(row.get(k - 1))) fresh = none;
  if (__all_sync(FULL_WARP, fresh.index == none.index)) return;
  fresh = sort_lanes(fresh);

  // From the end, each old neighbour moves up by the number of fresh ones before it.
  u32 position = lane_id();
  for (u32 end = kept; end > 0;) {
    const u32 first = (end - 1) / WARP_SIZE * WARP_SIZE, i = first + lane_id();
    const Neighbor old = i < end ? row.get(i) : none;
    const u32 shift = count_preceding(fresh, old);
    position += count_preceding(old, fresh);
    __syncwarp();
    if (i < end && shift > 0 && i + shift < k) row.set(i + shift, old);
    end = first;
    if (of_lane(shift, 0) == 0) {
      position += first;
      break;
    }
  }
  if (fresh.index != none.index && position < k) row.set(position, fresh);
  __syncwarp();
}

struct Keeper {
  const DeviceSearch& search;
  const NearestPass& pass;
  const Query& query;
  Stage<WARP_SIZE + 1> stage;
  // Not counting what the stage holds.
  u32 found = 0;

  DEVICE void short_run(u32 begin, u32 length) {
    const u32 hits = test_slots(search, query, begin, length);
    if (!stage.has_room(hits)) flush(stage.held + __popc(hits) > WARP_SIZE);
    stage.add(begin, hits);
  }

  DEVICE bool long_run(u32 owner, const Query& owners, Run run) {
    const Row row(pass, owners.index);
    u32 so_far = of_lane(found, owner);
    Neighbor worst = so_far >= pass.k ? row.get(pass.k - 1) : Neighbor::none();
    test_together<4>(search, owners, run, [&](bool hit, u32, const Record& record) {
      const Neighbor fresh = {measure(record.point, owners.point), (u32)record.index};
      const u32 kept = min(so_far, pass.k);
      so_far += __popc(__ballot_sync(FULL_WARP, hit));
      if (!__any_sync(FULL_WARP, hit && fresh.precedes(worst))) return;
      merge(row, kept, pass.k, hit ? fresh : Neighbor::none());
      if (so_far >= pass.k) worst = row.get(pass.k - 1);
    });
    if (lane_id() == owner) found = so_far;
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

  DEVICE Neighbor held_by(u32 owner) const {
    const Point centre = of_lane(query.point, owner);
    if (lane_id() >= of_lane(stage.held, owner)) return Neighbor::none();
    const Record record = load_record(search.records, stage.slot(owner));
    return {measure(record.point, centre), (u32)record.index};
  }

  DEVICE void merge_held(u32 owner) const {
    const Row row(pass, of_lane(query.index, owner));
    merge(row, min(of_lane(found, owner), pass.k), pass.k, held_by(owner));
  }

  DEVICE void finish() {
    __syncwarp();
    const u32 total = found + stage.held, k = pass.k;
    for (u32 lanes = __ballot_sync(FULL_WARP, query.exists); lanes; lanes &= lanes - 1) {
      const u32 owner = __ffs(lanes) - 1, kept = min(of_lane(total, owner), k);
      // A row that no merge has touched is written once.
      const bool is_untouched = of_lane(found, owner) == 0;
      Neighbor neighbor = Neighbor::none();
      if (!is_untouched) merge_held(owner);
      else if (kept > 0) neighbor = sort_lanes(held_by(owner));
      const Row row(pass, of_lane(query.index, owner));
      for (u32 i = lane_id(); i < k; i += WARP_SIZE) {
        if (i >= kept) neighbor = Neighbor::none();
        else if (!is_untouched) neighbor = row.get(i);
        row.set(i, {reported(pass.report, neighbor.measure), neighbor.index});
      }
    }
    if (!query.exists) return;
    pass.counts[query.index] = min(total, k);
    pass.truncated[query.index] = total > k;
  }
};

WALK_KERNEL(8) keep_nearest(Launch<NearestPass> launch) {
  const Query query = query_at(launch.search, query_position(launch.search));
  Keeper keeper = {launch.search, launch.pass, query};
  visit(launch.search, launch.source, query, keeper);
  keeper.finish();
}
