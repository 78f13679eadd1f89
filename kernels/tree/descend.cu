// The first neighbours of each query, without reading its whole ball. A warp takes one query at a
// time: a lane for each child of a node, and then for each point of a leaf. It enters the most
// promising box first, and none that cannot improve the row.

#include "tree/best.cuh"
#include "tree/runs.cuh"
#include "walk/visit.cuh"

// Whether a row has more places than a warp has lanes.
constexpr bool LONG_ROWS = OPTION & OWN_OPTIONS;

// Returns the number of neighbours, or a lower bound that is enough for the row.
template <class Best>
DEVICE u32 descend(const Launch& launch, const Query& query, u32 home, Best& best) {
  const DeviceWalk& walk = launch.walk;
  const Source& tree = launch.source;
  const u32 needed = needed_for(launch.sink.rows, best.length);
  // For each level above, the boxes that have not been entered.
  __shared__ Neighbor waiting[MAX_LEVELS][WALK_THREADS];
  Cursor at(tree);
  u32 found = 0;
  const auto own_box = [&] {
    const Box box(walk, query, at.node(tree), lane_id());
    const bool is_home = at.level == 0 && at.number_of(lane_id()) == home;
    return box.may_hold_neighbors && !is_home ? Neighbor{box.measure, box.lowest}
                                              : Neighbor::none();
  };

  Neighbor box = own_box();
  for (u32 leaf = home;;) {
    if (leaf != NO_LEAF) {
      const u32 slot = min(leaf * FAN_OUT + lane_id(), walk.records.count);
      const Record record = load_record(walk.records, slot);
      const bool hit = is_neighbor(launch, query, slot, record, slot < walk.records.count);
      if (found < needed) found += __popc(__ballot_sync(FULL_WARP, hit));
      best.take(hit, Neighbor::of(best.row.views, query, record));
    }
    const Neighbor bound = found < needed ? Neighbor::none() : best.worst;
    while (true) {
      const u32 child = leading_lane(precedes(best.row.views, box, bound), box);
      if (child == NO_LANE) {
        if (at.level == tree.top_level) return found;
        at.up(tree);
        box = waiting[at.level][threadIdx.x];
        continue;
      }
      if (lane_id() == child) box = Neighbor::none();
      leaf = at.number_of(child);
      if (at.level == 0) break;
      waiting[at.level][threadIdx.x] = box;
      at.down(tree, child);
      box = own_box();
    }
  }
}

WALK_KERNEL_OF((LONG_ROWS ? 6 : 10), 4) descend_tree(Launch launch) {
  const KeptRows& rows = launch.sink.rows;
  if (is_shut(rows.gate)) return;
  Task task(launch);
  Query& own = task.query;
  skip_unless_open(rows, own);
  const u32 home = BY_INDEX ? NO_LEAF : home_leaf(launch, own);
  const u32 active = __ballot_sync(FULL_WARP, own.is_active);
  u32 own_found = 0;
  for (u32 lanes = __ballot_sync(FULL_WARP, own.exists); lanes; lanes &= lanes - 1) {
    const u32 owner = __ffs(lanes) - 1;
    const Query query = of_lane(own, owner);
    const Row row(launch, query.index);
    Pick<LONG_ROWS, BestInRow, BestInLanes>::Type best = {row, row_length(rows, query.index)};
    if (active >> owner & 1 && best.length > 0) {
      const u32 found = descend(launch, query, of_lane(home, owner), best);
      if (lane_id() == owner) own_found = found;
    }
    best.finish(rows);
  }
  if (own.exists) close_row(rows, own.index, own_found);
}
