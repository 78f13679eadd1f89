// A large item's points in the order of a curve, under three levels of boxes: leaves, groups and
// regions. Each box knows its farthest point. Distances only fall.

#pragma once

#include "sampling/ranks.cuh"

static_assert(FAN == WARP_SIZE, "a lane takes each child");

// A point that is picked, not finite or absent has the distance 0.
struct alignas(16) Record {
  Point point;
  Real distance;
};

struct Node {
  Record farthest;
  Point low;
  u32 index;
  alignas(4 * sizeof(Real)) Point high;

  // Rounding keeps order, so no point of the box has a lower squared distance from `p`.
  DEVICE Real gap(Point p) const {
    const auto along = [](Real low, Real high, Real p) {
      return max(max(low - p, p - high), (Real)0);
    };
    return squared_length(along(low.x, high.x, p.x), along(low.y, high.y, p.y),
                          along(low.z, high.z, p.z));
  }

  DEVICE bool reaches(Point p) const { return gap(p) < farthest.distance; }

  // Becomes the box around the warp's boxes.
  DEVICE void enclose() {
    low = {warp_least(low.x), warp_least(low.y), warp_least(low.z)};
    high = {warp_greatest(high.x), warp_greatest(high.y), warp_greatest(high.z)};
  }

  static DEVICE Node empty() {
    const Real far = infinity();
    return {{{0, 0, 0}, 0}, {far, far, far}, NO_POINT, {-far, -far, -far}};
  }
};

static_assert(sizeof(Node) == 3 * sizeof(Record), "as the host allocates");

// Stores the farthest of the warp's points in their node.
DEVICE RealBits store_farthest(Node& node, Record record, u32 index) {
  const Candidate best = Candidate{bits_of(record.distance), index}.farthest();
  const u32 holders =
      __ballot_sync(FULL_WARP, bits_of(record.distance) == best.distance && index == best.index);
  if (lane_id() == __ffs(holders) - 1) node.farthest = record, node.index = index;
  return best.distance;
}

struct Tree {
  const Rounds& job;
  u32 first, count, first_group;

  DEVICE Tree(const Rounds& job, const Team& team)
      : job(job),
        first(team.first),
        count(team.count),
        first_group(team.first / GROUP + team.first / job.roster.small) {}

  DEVICE u32 groups() const { return (count + GROUP - 1) / GROUP; }
  DEVICE u32 regions() const { return (groups() + FAN - 1) / FAN; }
  // The last group has all its leaves, though some may be empty.
  DEVICE u32 leaves() const { return groups() * FAN; }

  DEVICE Node& leaf(u32 number) const { return ((Node*)job.leaves)[first_group * FAN + number]; }
  DEVICE Node& group(u32 number) const { return ((Node*)job.groups)[first_group + number]; }
  DEVICE Node& region(u32 number) const { return ((Node*)job.regions)[first_group + number]; }
  DEVICE Record& record(u32 place) const { return ((Record*)job.records)[first + place]; }
  DEVICE Record& fresh(u32 pick) const {
    return ((Record*)job.fresh)[first_group * FAN + pick % leaves()];
  }
  DEVICE Rank& rank(u32 index) const { return ((Rank*)job.ranks)[index]; }

  DEVICE u32 index_at(u32 place) const { return place < count ? job.ids[first + place] : NO_POINT; }
  DEVICE Record record_at(u32 place) const { return place < count ? record(place) : Record{}; }
  DEVICE Node group_at(u32 number) const {
    return number < groups() ? group(number) : Node::empty();
  }

  // For a warp. Every finite point starts infinitely far.
  DEVICE void build_leaf(u32 number, u32 start) const {
    const u32 place = number * FAN + lane_id(), index = index_at(place);
    Node own = Node::empty();
    if (place < count) {
      const Point point = load_point(job.points, index);
      if (is_finite(point)) own = {{point, infinity()}, point, index, point};
      record(place) = own.farthest;
      if (is_finite(point) && index != start) rank(index) = UNPICKED;
    }
    build(leaf(number), own);
  }

  // For a warp, with a child in each lane.
  static DEVICE void build(Node& parent, Node child) {
    child.enclose();
    if (lane_id() == 0) parent.low = child.low, parent.high = child.high;
    store_farthest(parent, child.farthest, child.index);
  }
};
