// The first neighbours of each query, without reading its whole ball. A warp takes one query at a
// time: a lane for each child of a node, and then for each point of a leaf. It enters the most
// promising box first, and none that cannot improve the row.

#include "tree/best.cuh"
#include "tree/runs.cuh"
#include "walk/visit.cuh"

constexpr u32 NO_LEAF = ~0u;

// Where the query would be stored. Its points give a close bound before any box is tested.
DEVICE u32 home_leaf(const Launch& launch, const Query& query) {
  if (BY_INDEX || !query.is_active || launch.walk.records.count == 0) return NO_LEAF;
  if (launch.walk.queries_are_points) return query.position / FAN_OUT;
  const u32 key = bucket_of_query(launch.source, query);
  u32 after[1];
  partition_points(1, launch.source.last_leaf + 1, after,
                   [&](u32 leaf, u32) { return __ldg(launch.source.leaf_keys + leaf) <= key; });
  return after[0] - 1;
}

// Returns the number of neighbours, or a lower bound that is enough for the row.
template <class Best>
DEVICE u32 descend(const Launch& launch, const Query& query, u32 home, Best& best) {
  const DeviceWalk& walk = launch.walk;
  const Source& tree = launch.source;
  const u32 needed = needed_for(best.length);
  // For each level above, the boxes that have not been entered.
  __shared__ Neighbor waiting[MAX_LEVELS][WALK_THREADS];
  Cursor at(tree);
  u32 node = 0, found = 0;
  const auto own_box = [&] {
    const Box box(walk, query, at.node(tree, node), lane_id());
    const bool is_home = at.level == 0 && node * FAN_OUT + lane_id() == home;
    return box.may_hold_neighbors && !is_home ? Neighbor{box.measure, box.lowest} : Neighbor::none();
  };

  Neighbor box = own_box();
  for (u32 leaf = home;;) {
    if (leaf != NO_LEAF) {
      const u32 slot = min(leaf * FAN_OUT + lane_id(), walk.records.count);
      const Record record = load_record(walk.records, slot);
      bool hit = is_candidate(walk, query, slot, record) & slot < walk.records.count &
                 slot != query.own_slot;
      if (hit && is_doubtful(walk, query, record)) hit = confirm(walk, launch.space, query, record);
      if (found < needed) found += __popc(__ballot_sync(FULL_WARP, hit));
      best.take(hit, Neighbor::of(best.row.views, query, record));
    }
    const Neighbor bound = found < needed ? Neighbor::none() : best.worst;
    while (true) {
      const u32 child = leading_lane(precedes(best.row.views, box, bound), box);
      if (child == NO_LANE) {
        if (at.level == tree.top_level) return found;
        at.up(tree), node /= FAN_OUT;
        box = waiting[at.level][threadIdx.x];
        continue;
      }
      if (lane_id() == child) box = Neighbor::none();
      leaf = node * FAN_OUT + child;
      if (at.level == 0) break;
      waiting[at.level][threadIdx.x] = box;
      at.down(tree), node = leaf;
      box = own_box();
    }
  }
}

WALK_KERNEL_OF((OPTION & OPTION_LONG_ROWS ? 8 : 10), 6) descend_tree(Launch launch) {
  const KeptRows& rows = launch.sink.rows;
  if (is_shut(rows.gate)) return;
  Task task(launch);
  Query& own = task.query;
  skip_unless_open(rows, own);
  const u32 home = home_leaf(launch, own), active = __ballot_sync(FULL_WARP, own.is_active);
  u32 own_found = 0;
  for (u32 lanes = __ballot_sync(FULL_WARP, own.exists); lanes; lanes &= lanes - 1) {
    const u32 owner = __ffs(lanes) - 1;
    const Query query = of_lane(own, owner);
    const Row row(launch, query.index);
    Pick<bool(OPTION & OPTION_LONG_ROWS), BestInRow, BestInLanes>::Type best = {
        row, row_length(rows, query.index)};
    if (active >> owner & 1 && best.length > 0) {
      const u32 found = descend(launch, query, of_lane(home, owner), best);
      if (lane_id() == owner) own_found = found;
    }
    best.finish(rows);
  }
  if (own.exists) close_row(rows, own.index, own_found);
}
