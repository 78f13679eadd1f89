// The tree as the source of a walk: see walk/visit.cuh.

#pragma once

#include "tree/packet.cuh"

DEVICE u32 fault_of(const Source&) { return 0; }

// The whole warp calls `next` together. It stops at each box that is a run for some lane.
class Runs {
 public:
  DEVICE Runs(const Launch& launch, const Query& query)
      : launch(launch), query(query), packet(launch, query) {
    packet.start();
  }

  DEVICE bool next(Run& run) {
    run = {0, 0};
    while (packet.next(0)) {
      const u32 level = packet.at.level, shift = FAN_OUT_BITS * (level + 1);
      const u32 begin = packet.at.number_of(packet.child) << shift;
      const bool wants =
          query.is_active && begin >= taken && packet.offered_to(query).may_hold_neighbors;
      const bool takes = wants && (level == 0 || is_inside());
      if (takes) run = {begin, taken = begin + (1u << shift)};
      if (__any_sync(FULL_WARP, wants && !takes)) packet.enter();
      if (__any_sync(FULL_WARP, takes)) return true;
    }
    return false;
  }

 private:
  // Whether the boxes within the one on offer are not worth testing. A wrong answer only costs
  // time.
  DEVICE bool is_inside() const {
    const Node& node = packet.at.node(launch.source);
    const u32 child = packet.child;
    const auto span = [&](u32 axis, Real at) {
      return max(at - node.low[axis][child], node.high[axis][child] - at);
    };
    const Real farthest =
        measure(span(0, query.point.x), span(1, query.point.y), span(2, query.point.z));
    return farthest <= limit_of(launch.walk, query, [] { return Real(0); }) &&
           node.first_item[child] == node.last_item[child];
  }

  const Launch& launch;
  const Query& query;
  Packet<Offering::AS_STORED> packet;
  // The end of this lane's last run.
  u32 taken = 0;
};
