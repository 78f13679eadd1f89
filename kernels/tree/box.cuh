// Reading the tree: boxes as a query sees them, and the way between its levels.

#pragma once

#include "bisect.cuh"
#include "tree/curve.cuh"
#include "tree/node.cuh"
#include "walk/query.cuh"
#include "warp_extremes.cuh"

constexpr u32 NO_LANE = ~0u, NO_LEAF = ~0u;

// A query outside the cloud goes by the nearest place within it.
DEVICE u32 bucket_of_query(const Source& tree, const Query& query) {
  const Node& whole = *(const Node*)tree.nodes;
  const auto within = [&](u32 axis, Real at) {
    return min(max(at, whole.low[axis][0]), whole.high[axis][0]);
  };
  const Point nearest = {within(0, query.point.x), within(1, query.point.y),
                         within(2, query.point.z)};
  return key_of(tree, query.is_active ? nearest : query.point, query.item);
}

// Where the query would be stored. Its points give a close bound before any box is tested.
DEVICE u32 home_leaf(const Launch& launch, const Query& query) {
  if (!query.is_active || launch.walk.records.count == 0) return NO_LEAF;
  if (launch.walk.queries_are_points) return query.position / FAN_OUT;
  const u32 key = bucket_of_query(launch.source, query);
  u32 after[1];
  partition_points(1, launch.source.last_leaf + 1, after,
                   [&](u32 leaf, u32) { return __ldg(launch.source.leaf_keys + leaf) <= key; });
  return after[0] - 1;
}

// A rank is 31 bits that never fall as a measure or an index rises.
DEVICE u32 rank_of_measure(Real measure) { return (u64)bits_of(measure) >> (REAL_BITS - 32); }
DEVICE u32 rank_of_index(u32 index) { return min(index, 1u << 30) << 1; }

// Of the lanes that want to, one whose rank is about the least, or NO_LANE.
DEVICE u32 least_lane(bool wants, u32 rank) {
  const u32 least = warp_least(wants ? rank & ~(WARP_SIZE - 1) | lane_id() : NO_LANE);
  return least == NO_LANE ? NO_LANE : least % WARP_SIZE;
}

// The queries that a box is tested against: one, or the hull of several.
struct Hull {
  Point low, high;
  u32 first_item, last_item;

  DEVICE static Hull of(const Query& query) {
    return {query.point, query.point, folded(query.item), folded(query.item)};
  }
};

struct Box {
  // No point of the box has a lesser measure, or a lesser index.
  Real measure;
  u32 lowest;
  bool may_hold_neighbors;

  // `widest` has the largest radius of the hull's queries.
  DEVICE Box(const DeviceWalk& walk, const Hull& hull, const Query& widest, const Node& node,
             u32 child) {
    const auto gap = [&](u32 axis, Real low, Real high) {
      return max(max(__ldg(node.low[axis] + child) - high, low - __ldg(node.high[axis] + child)),
                 Real(0));
    };
    measure = ::measure(gap(0, hull.low.x, hull.high.x), gap(1, hull.low.y, hull.high.y),
                        gap(2, hull.low.z, hull.high.z));
    lowest = __ldg(node.lowest + child);
    may_hold_neighbors =
        measure <= limit_of(walk, widest, [&] { return node.radius[child]; }) & lowest != NO_INDEX;
    if (BATCHED) {
      may_hold_neighbors &= __ldg(node.first_item + child) <= hull.last_item &
                            hull.first_item <= __ldg(node.last_item + child);
    }
  }

  DEVICE Box(const DeviceWalk& walk, const Query& query, const Node& node, u32 child)
      : Box(walk, Hull::of(query), query, node, child) {}
};

// A node of the tree. The levels are stored from the top down, after the box of the whole.
struct Cursor {
  u32 level, number = 0, first_of_level = 1;

  DEVICE explicit Cursor(const DeviceTree& tree) : level(tree.top_level) {}

  // The bound is for a damaged tree.
  DEVICE const Node& node(const DeviceTree& tree) const {
    return ((const Node*)tree.nodes)[min(first_of_level + number, tree.last_node)];
  }

  // At level 0, it is a leaf.
  DEVICE u32 number_of(u32 child) const { return number * FAN_OUT + child; }

  DEVICE void down(const DeviceTree& tree, u32 child) {
    first_of_level += nodes_of_level(tree, level--), number = number_of(child);
  }

  DEVICE void up(const DeviceTree& tree) {
    first_of_level -= nodes_of_level(tree, ++level), number /= FAN_OUT;
  }
};
