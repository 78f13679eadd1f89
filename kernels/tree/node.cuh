// The boxes of a node's children. src/tree/node.rs explains the layout.

#pragma once

#include "points.cuh"

static_assert(FAN_OUT == WARP_SIZE, "a lane takes a child");

struct Node {
  Real low[3][FAN_OUT], high[3][FAN_OUT], radius[FAN_OUT];
  u32 lowest[FAN_OUT], first_item[FAN_OUT], last_item[FAN_OUT];
};

// The boxes of level 0 are the leaves'.
DEVICE u32 nodes_of_level(const DeviceTree& tree, u32 level) {
  return (tree.last_leaf >> FAN_OUT_BITS * (level + 1)) + 1;
}
