// The first neighbours of one query so far, which a whole warp keeps. Every lane calls `take`
// together, and then holds the same `worst`: only a neighbour that precedes it can still be kept.

#pragma once

#include "bisect.cuh"
#include "sort_network.cuh"
#include "walk/kept_row.cuh"

constexpr u32 NO_LANE = ~0u;

// Of the lanes that want to, one whose neighbour is about the first, or NO_LANE.
DEVICE u32 leading_lane(bool wants, Neighbor own) {
  const u32 rank = BY_INDEX ? own.entry << 1 : (u64)bits_of(own.measure) >> (REAL_BITS - 32);
  u32 least = wants ? rank & ~(WARP_SIZE - 1) | lane_id() : NO_LANE;
#if __CUDA_ARCH__ >= 800
  least = __reduce_min_sync(FULL_WARP, least);
#else
  for (u32 distance = 1; distance < WARP_SIZE; distance *= 2) {
    least = min(least, __shfl_xor_sync(FULL_WARP, least, distance));
  }
#endif
  return least == NO_LANE ? NO_LANE : least % WARP_SIZE;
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
        fresh = of_lane(fresh, WARP_SIZE - 1 - lane_id());
        if (precedes(views, own, fresh)) fresh = own;
        fresh = merge_lanes(views, fresh, WARP_SIZE / 2, false);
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
    if (hit) batch().neighbors[held + __popc(lanes & lanes_below())] = fresh;
    held += __popc(lanes);
    const bool is_worth_it = kept < length ? kept + held >= length : 2 * held >= length;
    if (is_worth_it || held > BATCH - WARP_SIZE) merge();
  }

  DEVICE void finish(const KeptRows& rows) {
    if (held > 0) merge();
    for (u32 i = lane_id(); i < length && !RAGGED; i += WARP_SIZE) {
      row.report(rows, i, i < kept ? row.get(i) : Neighbor::none());
    }
  }

 private:
  struct Batch {
    Neighbor neighbors[BATCH];
    // For each, how many of the row precede it.
    u32 ranks[BATCH];
  };

  DEVICE static Batch& batch() {
    __shared__ Batch all[WALK_THREADS / WARP_SIZE];
    return all[threadIdx.x / WARP_SIZE];
  }

  DEVICE void merge() {
    Neighbor* const fresh = batch().neighbors;
    u32* const ranks = batch().ranks;
    sort_network<WARP_SIZE>(held, [&](u32 low, u32 high) {
      const Neighbor a = fresh[low], b = fresh[high];
      if (precedes(row.views, b, a)) fresh[low] = b, fresh[high] = a;
    });
    for (u32 i = lane_id(); i < held; i += WARP_SIZE) {
      const Neighbor own = fresh[i];
      u32 rank[1];
      partition_points(0, kept, rank,
                       [&](u32 at, u32) { return precedes(row.views, row.get(at), own); });
      ranks[i] = rank[0];
    }
    __syncwarp();

    // From the end, each old neighbour moves up by the number of newcomers before it.
    for (i32 end = kept, start = ranks[0]; end > start; end -= WARP_SIZE) {
      const i32 i = end - 1 - lane_id();
      const Neighbor old = row.get(max(i, start));
      u32 shift[1];
      partition_points(0, held, shift, [&](u32 at, u32) { return (i32)ranks[at] <= i; });
      __syncwarp();
      if (i >= start && i + shift[0] < length) row.set(i + shift[0], old);
    }
    __syncwarp();
    for (u32 i = lane_id(); i < held; i += WARP_SIZE) {
      if (ranks[i] + i < length) row.set(ranks[i] + i, fresh[i]);
    }
    __syncwarp();
    kept = min(kept + held, length), held = 0;
    if (kept == length) worst = row.get(length - 1);
  }
};
