// The tree as the source of a walk: see walk/visit.cuh. src/tree/runs.rs is the same on the CPU.

#pragma once

#include "tree/curve.cuh"
#include "tree/node.cuh"
#include "walk/query.cuh"

DEVICE u32 fault_of(const Source&) { return 0; }

DEVICE u32 bucket_of_query(const Source& tree, const Query& query) {
  return key_of(tree, query.point, query.item);
}

// One box, as a query sees it.
struct Box {
  // No point of the box has a lesser measure, or a lesser index.
  Real measure;
  u32 lowest;
  bool may_hold_neighbors;

  DEVICE Box(const DeviceWalk& walk, const Query& query, const Node& node, u32 child) {
    const auto gap = [&](u32 axis, Real at) {
      return max(max(__ldg(node.low[axis] + child) - at, at - __ldg(node.high[axis] + child)),
                 Real(0));
    };
    measure = ::measure(gap(0, query.point.x), gap(1, query.point.y), gap(2, query.point.z));
    lowest = __ldg(node.lowest + child);
    may_hold_neighbors = measure <= limit_of(walk, query, [&] { return node.radius[child]; }) &
                         lowest != NO_INDEX;
    if (BATCHED) {
      const u32 item = folded(query.item);
      may_hold_neighbors &=
          __ldg(node.first_item + child) <= item & item <= __ldg(node.last_item + child);
    }
  }
};

// A place in the tree. The levels are stored from the root down.
struct Cursor {
  u32 level, first_node = 0;

  DEVICE explicit Cursor(const DeviceTree& tree) : level(tree.top_level) {}

  // The bound is for a damaged tree.
  DEVICE const Node& node(const DeviceTree& tree, u32 number) const {
    return ((const Node*)tree.nodes)[min(first_node + number, tree.last_node)];
  }

  DEVICE void down(const DeviceTree& tree) { first_node += nodes_of_level(tree, level--); }
  DEVICE void up(const DeviceTree& tree) { first_node -= nodes_of_level(tree, ++level); }
};

// One lane's walk, box by box. Leaves that follow each other make one run.
class Runs {
 public:
  DEVICE Runs(const Launch& launch, const Query& query)
      : walk(launch.walk), tree(launch.source), query(query), at(tree), is_done(!query.is_active) {}

  DEVICE bool next(Run& run) {
    run = {0, 0};
    while (!is_done) {
      const Node& node = at.node(tree, box / FAN_OUT);
      const bool is_met = Box(walk, query, node, box % FAN_OUT).may_hold_neighbors;
      if (is_met && at.level > 0 && !is_inside(node, box % FAN_OUT)) {
        at.down(tree), box *= FAN_OUT;
        continue;
      }
      const u32 shift = FAN_OUT_BITS * (at.level + 1);
      if (is_met && run.end == 0) run.begin = box << shift;
      if (is_met) run.end = (box + 1) << shift;
      for (++box; box % FAN_OUT == 0 && at.level < tree.top_level; box /= FAN_OUT) at.up(tree);
      is_done = at.level == tree.top_level && box == FAN_OUT;
      if (!is_met && run.end > 0) break;
    }
    return run.end > 0;
  }

 private:
  // Whether its boxes are not worth testing. A wrong answer only costs time.
  DEVICE bool is_inside(const Node& node, u32 child) const {
    const auto span = [&](u32 axis, Real at) {
      return max(at - node.low[axis][child], node.high[axis][child] - at);
    };
    const Real farthest =
        measure(span(0, query.point.x), span(1, query.point.y), span(2, query.point.z));
    return farthest <= limit_of(walk, query, [] { return Real(0); }) &&
           node.first_item[child] == node.last_item[child];
  }

  const DeviceWalk& walk;
  const Source& tree;
  const Query& query;
  Cursor at;
  u32 box = 0;
  bool is_done;
};
