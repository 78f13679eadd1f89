// The first neighbours of one query so far, which a whole warp keeps. Every lane calls `take`
// together, and then holds the same `worst`: only a neighbour that precedes it can still be kept.

#pragma once

#include "bisect.cuh"
#include "tree/box.cuh"
#include "walk/kept_row.cuh"
#include "walk/registers.cuh"

// Of the lanes that want to, one whose neighbour is about the first, or NO_LANE.
DEVICE u32 leading_lane(bool wants, Neighbor own) {
  return least_lane(wants, BY_INDEX ? rank_of_index(own.entry) : rank_of_measure(own.measure));
}

// For rows of up to 32: each lane holds one place.
struct BestInLanes {
  // Beyond this many, sorting the newcomers costs less than inserting each.
  static constexpr u32 MOST_INSERTED = 8;

  const Row& row;
  u32 length;
  Neighbor own = Neighbor::none(), worst = Neighbor::none();

  DEVICE void take(bool hit, Neighbor fresh) {
    const Views& views = row.views;
    hit &= precedes(views, fresh, worst);
    u32 lanes = __ballot_sync(FULL_WARP, hit);
    if (!lanes) return;
    if (length <= MOST_INSERTED / 2) {
      // The first go in first, so few others do.
      for (u32 lane; (lane = leading_lane(hit, fresh)) != NO_LANE;) {
        insert(of_lane(fresh, lane));
        worst = of_lane(own, length - 1);
        hit &= lane_id() != lane && precedes(views, fresh, worst);
      }
      return;
    }
    if (__popc(lanes) <= MOST_INSERTED) {
      for (; lanes; lanes &= lanes - 1) insert(of_lane(fresh, __ffs(lanes) - 1));
    } else {
      fresh = sort_lanes(views, hit ? fresh : Neighbor::none());
      if (__any_sync(FULL_WARP, own.exists())) {
        Neighbor lesser[] = {of_lane(fresh, WARP_SIZE - 1 - lane_id())};
        if (precedes(views, own, lesser[0])) lesser[0] = own;
        merge_lanes(views, lesser, WARP_SIZE / 2, false);
        fresh = lesser[0];
      }
      own = fresh;
    }
    worst = of_lane(own, length - 1);
  }

  DEVICE void finish(const KeptRows& rows) const {
    if (lane_id() < length) row.report(rows, lane_id(), own);
  }

 private:
  DEVICE void insert(Neighbor fresh) {
    const Neighbor before = {__shfl_up_sync(FULL_WARP, own.measure, 1),
                             __shfl_up_sync(FULL_WARP, own.entry, 1)};
    if (precedes(row.views, fresh, own)) {
      own = lane_id() > 0 && precedes(row.views, fresh, before) ? before : fresh;
    }
  }
};

// For longer rows: newcomers gather in shared memory, and are merged into the row in batches. Until
// the end it holds measures, not distances.
struct BestInRow {
  static constexpr u32 BATCH = 256;

  const Row& row;
  u32 length, kept = 0, held = 0;
  Neighbor worst = Neighbor::none();

  DEVICE void take(bool hit, Neighbor fresh) {
    hit &= precedes(row.views, fresh, worst);
    const u32 lanes = __ballot_sync(FULL_WARP, hit);
    if (hit) batch()[held + __popc(lanes & lanes_below())] = fresh;
    held += __popc(lanes);
    const u32 room = length <= BATCH && kept == length ? BATCH / 4 : BATCH;
    if (held > room - WARP_SIZE || (kept < length && kept + held >= length)) merge();
  }

  DEVICE void finish(const KeptRows& rows) {
    if (held > 0) merge();
    for (u32 i = lane_id(); i < length && !RAGGED; i += WARP_SIZE) {
      row.report(rows, i, i < kept ? row.get(i) : Neighbor::none());
    }
  }

 private:
  DEVICE static Neighbor* batch() {
    __shared__ Neighbor all[WALK_THREADS / WARP_SIZE][BATCH];
    return all[threadIdx.x / WARP_SIZE];
  }

  DEVICE void merge() {
    if (held <= BATCH / 4)
      merge<BATCH / 4 / WARP_SIZE>(row, length, kept, held);
    else
      merge<BATCH / WARP_SIZE>(row, length, kept, held);
    kept = min(kept + held, length), held = 0;
    if (kept == length) worst = row.get(length - 1);
  }

  template <u32 ITEMS>
  __device__ __noinline__ static void merge(Row row, u32 length, u32 kept, u32 held) {
    Neighbor fresh[ITEMS];
    __syncwarp();
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
      const u32 number = i * WARP_SIZE + lane_id();
      fresh[i] = number < held ? batch()[number] : Neighbor::none();
    }
    sort_lanes(row.views, fresh);
    u32 places[ITEMS], entering = 0, *const all_places = (u32*)batch();
    partition_points(0, kept, places,
                     [&](u32 at, u32 i) { return precedes(row.views, row.get(at), fresh[i]); });
    const u32 total = min(kept + held, length);
    __syncwarp();
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
      all_places[lane_id() * ITEMS + i] = places[i] += lane_id() * ITEMS + i;
      entering += __popc(__ballot_sync(FULL_WARP, places[i] < total));
    }
    __syncwarp();
    make_way(row, total, all_places, entering);
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
      if (places[i] < total) row.set(places[i], fresh[i]);
    }
    __syncwarp();
  }

  // From the end, each old neighbour moves up by the number of `places` before it.
  DEVICE static void make_way(const Row& row, u32 total, const u32* places, u32 count) {
    constexpr i32 STEP = 4;
    for (i32 end = total; end > 0 && count > 0; end -= STEP * WARP_SIZE) {
      Neighbor moved[STEP];
      bool moves[STEP];
#pragma unroll
      for (i32 i = 0; i < STEP; ++i) {
        const i32 first = end - (i + 1) * (i32)WARP_SIZE;
        const u32 offset = lane_id() < count ? places[count - 1 - lane_id()] - first : WARP_SIZE;
        const u32 taken = warp_union(offset < WARP_SIZE ? 1u << offset : 0);
        count -= __popc(taken);
        const i32 shift = count + __popc(taken & lanes_below()), from = first + lane_id() - shift;
        moves[i] = !(taken >> lane_id() & 1) && shift > 0 && from >= 0;
        if (moves[i]) moved[i] = row.get(from);
      }
      __syncwarp();
#pragma unroll
      for (i32 i = 0; i < STEP; ++i) {
        if (moves[i]) row.set(end - (i + 1) * WARP_SIZE + lane_id(), moved[i]);
      }
    }
    __syncwarp();
  }
};
