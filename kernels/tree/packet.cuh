// A warp's queries, which go through the tree together. Each lane tests one child of a node against
// their hull. A box that passes is then offered to all, and each decides for itself.

#pragma once

#include "tree/box.cuh"

// `RANK(box)` orders the boxes of a node. Every lane calls each method together.
template <u32 (*RANK)(const Box&)>
class Packet {
 public:
  Cursor at;
  // The box on offer.
  u32 child;

  DEVICE Packet(const Launch& launch, const Query& query)
      : at(launch.source), walk(launch.walk), tree(launch.source) {
    const bool counts = query.is_active;
    const auto least = [&](Real own) { return warp_least(counts ? own : infinity()); };
    const auto greatest = [&](Real own) { return warp_greatest(counts ? own : -infinity()); };
    const Point point = query.point;
    hull = {{least(point.x), least(point.y), least(point.z)},
            {greatest(point.x), greatest(point.y), greatest(point.z)}};
    if (BATCHED) {
      hull.first_item = warp_least(counts ? folded(query.item) : ~0u);
      hull.last_item = warp_greatest(counts ? folded(query.item) : 0u);
    }
    if (RADII) widest.radius = greatest(query.radius), widest.limit = greatest(query.limit);
    rank = __any_sync(FULL_WARP, counts) ? own_rank() : GONE;
  }

  // Offers another box of at most this rank, or returns false for good.
  DEVICE bool next(u32 highest_rank) {
    while ((child = least_lane(rank <= highest_rank, rank)) == NO_LANE) {
      if (at.level == tree.top_level) return false;
      at.up(tree);
      rank = waiting();
    }
    if (lane_id() == child) rank = GONE;
    return true;
  }

  DEVICE Box offered_to(const Query& query) const { return {walk, query, at.node(tree), child}; }

  // The children of the box on offer come next.
  DEVICE void enter() {
    waiting() = rank;
    at.down(tree, child);
    rank = own_rank();
  }

 private:
  static constexpr u32 GONE = ~0u;

  DEVICE u32 own_rank() const {
    const Box box(walk, hull, widest, at.node(tree), lane_id());
    return box.may_hold_neighbors ? RANK(box) : GONE;
  }

  DEVICE u32& waiting() const {
    __shared__ u32 all[MAX_LEVELS][WALK_THREADS];
    return all[at.level][threadIdx.x];
  }

  const DeviceWalk& walk;
  const Source& tree;
  Hull hull;
  Query widest;
  // That of this lane's child of the node.
  u32 rank;
};
