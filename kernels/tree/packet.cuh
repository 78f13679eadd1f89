// A warp's queries, which go through the tree together. Each lane tests one child of a node against
// their hull. A box that passes is then offered to all, and each decides for itself.

#pragma once

#include "tree/box.cuh"

enum class Offering { AS_STORED, LOWEST_FIRST, NEAREST_FIRST };

// Every lane calls each method together.
template <Offering OFFERING>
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
  }

  // `neediest` is the query that has the most to gain. It leads where the hull is no guide, as when
  // the curve jumps between the queries.
  DEVICE void start(Point neediest = {}) { own = own_child(neediest); }

  // Offers another box, or returns false for good. The rank is that of its measure, or of its
  // lowest index.
  DEVICE bool next(u32 highest_rank) {
    while ((child = least_lane(own.rank <= highest_rank, own.turn)) == NO_LANE) {
      if (at.level == tree.top_level) return false;
      at.up(tree);
      own = waiting();
    }
    if (lane_id() == child) own.rank = GONE;
    return true;
  }

  DEVICE Box offered_to(const Query& query) const { return {walk, query, at.node(tree), child}; }

  // The children of the box on offer come next.
  DEVICE void enter(Point neediest = {}) {
    waiting() = own;
    at.down(tree, child);
    start(neediest);
  }

 private:
  static constexpr u32 GONE = ~0u;

  struct alignas(8) Child {
    u32 rank, turn;
  };

  DEVICE Child own_child(Point neediest) const {
    const Node& node = at.node(tree);
    const Box box(walk, hull, widest, node, lane_id());
    if (!box.may_hold_neighbors) return {GONE, 0};
    if (OFFERING == Offering::AS_STORED) return {0, 0};
    if (OFFERING == Offering::LOWEST_FIRST)
      return {rank_of_index(box.lowest), rank_of_index(box.lowest)};
    const Real apart = Box(walk, {neediest, neediest}, widest, node, lane_id()).measure;
    return {rank_of_measure(box.measure), rank_of_measure(box.measure + apart / 16)};
  }

  DEVICE Child& waiting() const {
    __shared__ Child all[MAX_LEVELS][WALK_THREADS];
    return all[at.level][threadIdx.x];
  }

  const DeviceWalk& walk;
  const Source& tree;
  Hull hull;
  Query widest;
  // This lane's child of the node.
  Child own;
};
