// Many samples in each round, and still those of the sequential method.
//
// A point outranks another if it is farther from the samples or, as far, has the lower index. Its
// ball has its own distance as radius. A point that lies in the ball of no point that outranks it
// will be picked with its present distance, and picking it now changes no earlier pick. So a round
// tests each leaf's farthest point, picks all that pass, and lowers the distances. The farthest of
// all always passes. Rounds end once enough picks are farther than every point that is left.

#include "sampling/tree.cuh"

constexpr u32 TEAM_WARPS = TEAM_THREADS / WARP_SIZE;

// The warp's test of one point.
struct Trial {
  const Tree& tree;
  Record own;
  u32 index;

  DEVICE bool yields_to(Real distance, u32 other) const {
    return distance > own.distance || (distance == own.distance && other < index);
  }

  // By the point of any lane.
  DEVICE bool is_blocked_by(Record record, u32 other) const {
    const bool is_inside = squared_distance(own.point, record.point) < record.distance;
    return __any_sync(FULL_WARP, is_inside && yields_to(record.distance, other));
  }

  // By a point under the node of any lane. `is_blocked_in(lane)` searches that lane's.
  template <class Search>
  DEVICE bool is_blocked_under(const Node& node, Search is_blocked_in) const {
    if (is_blocked_by(node.farthest, node.index)) return true;
    const bool may_block = yields_to(node.farthest.distance, node.index) && node.reaches(own.point);
    for (u32 lanes = __ballot_sync(FULL_WARP, may_block); lanes; lanes &= lanes - 1) {
      if (is_blocked_in(__ffs(lanes) - 1)) return true;
    }
    return false;
  }

  DEVICE bool is_blocked_in_region(u32 region) const {
    return is_blocked_under(tree.group_at(region * FAN + lane_id()), [&](u32 lane) {
      const u32 first_leaf = (region * FAN + lane) * FAN;
      return is_blocked_under(Node(tree.leaf(first_leaf + lane_id())), [&](u32 lane) {
        const u32 place = (first_leaf + lane) * FAN + lane_id();
        return is_blocked_by(tree.record_at(place), tree.index_at(place));
      });
    });
  }
};

DEVICE bool passes(const Trial& trial, u32 leaf) {
  const Tree& tree = trial.tree;
  const u32 own_region = leaf / (FAN * FAN);
  if (trial.is_blocked_in_region(own_region)) return false;
  for (u32 base = 0; base < tree.regions(); base += WARP_SIZE) {
    bool may_block = false;
    if (const u32 number = base + lane_id(); number < tree.regions() && number != own_region) {
      const Node region = tree.region(number);
      may_block = region.farthest.distance >= trial.own.distance && region.reaches(trial.own.point);
    }
    for (u32 lanes = __ballot_sync(FULL_WARP, may_block); lanes; lanes &= lanes - 1) {
      if (trial.is_blocked_in_region(base + __ffs(lanes) - 1)) return false;
    }
  }
  return true;
}

// One block's share of a phase.
struct Part {
  const Tree& tree;
  Team& team;
  u32 number, parts;

  // Neighbouring numbers go to different blocks.
  DEVICE u32 warp() const { return threadIdx.x / WARP_SIZE * parts + number; }
  DEVICE u32 warps() const { return TEAM_WARPS * parts; }

  DEVICE void add_pick(Record record, u32 index, Rank rank) const {
    const u32 pick = atomicAdd(&team.picked, 1);
    tree.fresh(pick) = record;
    tree.job.picks[tree.first + pick] = index;
    tree.rank(index) = rank;
  }

  DEVICE void build() const {
    if (number == 0 && threadIdx.x == 0) {
      add_pick({load_point(tree.job.points, team.start), 0}, team.start, FIRST_SAMPLE);
    }
    for (u32 group = number; group < tree.groups(); group += parts) {
      for (u32 leaf = threadIdx.x / WARP_SIZE; leaf < FAN; leaf += TEAM_WARPS) {
        tree.build_leaf(group * FAN + leaf, team.start);
      }
      __syncthreads();
      if (threadIdx.x < FAN) Tree::build(tree.group(group), tree.leaf(group * FAN + lane_id()));
    }
  }

  DEVICE void build_regions() const {
    for (u32 region = warp(); region < tree.regions(); region += warps()) {
      Tree::build(tree.region(region), tree.group_at(region * FAN + lane_id()));
    }
  }

  // Lowers the distances of a group's leaves by some picks.
  DEVICE void lower_leaves(u32 group, const Point* picks, u32 count) const {
#pragma unroll
    for (u32 turn = 0; turn < FAN / TEAM_WARPS; ++turn) {
      const u32 leaf = group * FAN + turn * TEAM_WARPS + threadIdx.x / WARP_SIZE;
      const u32 place = leaf * FAN + lane_id(), index = tree.index_at(place);
      const Node box = tree.leaf(leaf);
      Record record = tree.record_at(place);
      const Real before = record.distance;
      for (u32 base = 0; base < count; base += WARP_SIZE) {
        const bool is_near = base + lane_id() < count && box.reaches(picks[base + lane_id()]);
        for (u32 lanes = __ballot_sync(FULL_WARP, is_near); lanes; lanes &= lanes - 1) {
          const Point pick = picks[base + __ffs(lanes) - 1];
          record.distance = min(record.distance, squared_distance(record.point, pick));
        }
      }
      const bool fell = record.distance < before;
      if (fell) tree.record(place).distance = record.distance;
      if (__any_sync(FULL_WARP, fell && index == box.index)) {
        store_farthest(tree.leaf(leaf), record, index);
      }
    }
  }

  // Lowers the distances by the picks `from..to`.
  DEVICE void lower(u32 round, u32 from, u32 to) const {
    constexpr u32 BATCH = 1024;
    __shared__ Point near[BATCH];
    // Counts rise through the phase, so that no step has to clear one.
    __shared__ u32 listed;
    if (threadIdx.x == 0) listed = 0;
    __syncthreads();
    u32 used = 0;
    RealBits farthest = 0;
    for (u32 group = number; group < tree.groups(); group += parts) {
      const Node box = tree.group(group);
      const u32 used_before = used;
      for (u32 base = from; base < to; base += BATCH) {
        for (u32 pick = base + threadIdx.x; pick < min(to, base + BATCH); pick += TEAM_THREADS) {
          const Point point = Record(tree.fresh(pick)).point;
          if (box.reaches(point)) near[atomicAdd(&listed, 1) - used] = point;
        }
        __syncthreads();
        const u32 count = listed - used;
        used += count;
        if (count > 0) lower_leaves(group, near, count);
        __syncthreads();
      }
      if (threadIdx.x >= FAN) continue;
      RealBits distance = bits_of(box.farthest.distance);
      if (used != used_before) {
        const Node& leaf = tree.leaf(group * FAN + lane_id());
        distance = store_farthest(tree.group(group), leaf.farthest, leaf.index);
      }
      farthest = max(farthest, distance);
    }
    if (threadIdx.x == 0) atomicMax(&team.farthest[round % 2], (u64)farthest);
  }

  // Counts the picks that are farther than any point left.
  DEVICE void settle(u32 round, u32 picks, Rank farthest) const {
    u32 settled = 0;
    for (u32 pick = number * TEAM_THREADS + threadIdx.x; pick < picks;
         pick += parts * TEAM_THREADS) {
      settled += tree.rank(tree.job.picks[tree.first + pick]) > farthest + 1;
    }
    block_exclusive_sum(u32(settled), settled);
    if (threadIdx.x == 0 && settled > 0) atomicAdd(&team.settled[round % 2], settled);
  }

  DEVICE void pick() const {
    // Other warps may still read a region's last distance, which is a bound too.
    for (u32 region = warps() - 1 - warp(); region < tree.regions(); region += warps()) {
      const Real most = warp_greatest(tree.group_at(region * FAN + lane_id()).farthest.distance);
      if (lane_id() == 0) tree.region(region).farthest.distance = most;
    }
    for (u32 leaf = warp(); leaf < tree.leaves(); leaf += warps()) {
      const Node &own = tree.leaf(leaf), &sibling = tree.leaf(leaf / FAN * FAN + lane_id());
      const Trial trial = {tree, own.farthest, own.index};
      // Most fail by a sibling.
      if (trial.is_blocked_by(sibling.farthest, sibling.index) || trial.own.distance == 0) continue;
      if (passes(trial, leaf) && lane_id() == 0) {
        add_pick(trial.own, trial.index, bits_of(trial.own.distance) + 1);
      }
    }
  }

  // Returns false once the rounds are over. A phase writes only what no part of it reads.
  DEVICE bool run(u32 phase) const {
    if (phase == 0) return build(), true;
    if (phase == 1) return build_regions(), true;
    const u32 round = phase / 2, now = round % 2, other = 1 - now;
    const bool leads = number == 0 && threadIdx.x == 0;
    if (phase % 2 == 0) {
      const u32 from = team.applied[other], to = team.picked;
      if (team.settled[other] >= team.wanted) return false;
      if (leads) team.applied[now] = to;
      return lower(round, from, to), true;
    }
    const u32 picks = team.applied[now];
    const Rank farthest = team.farthest[now];
    if (farthest == 0) return false;
    if (leads) team.farthest[other] = 0, team.settled[other] = 0;
    if (picks >= team.wanted) settle(round, picks, farthest);
    return pick(), true;
  }
};

DEVICE Team* team_of_block(const Roster& roster) {
  const u32 member = roster.members[1 + blockIdx.x];
  return member ? roster.teams + member - 1 : nullptr;
}

// Blocks take the parts of all phases in order, and a part waits for every part of the phase before
// it. So a block waits only for parts that running blocks hold, however few the GPU runs at once.
extern "C" __global__ void __launch_bounds__(TEAM_THREADS, TEAM_BLOCKS_PER_MULTIPROCESSOR)
    sample_in_rounds(Rounds job) {
  constexpr u64 OVER = 1ull << 63;
  __shared__ u32 phase, number;
  __shared__ bool is_over;
  Team* const team = team_of_block(job.roster);
  if (!team) return;
  const Tree tree(job, *team);
  const u32 parts = team->blocks;
  while (true) {
    if (threadIdx.x == 0) {
      const u64 ticket = atomicAdd(&team->taken[0], 1);
      phase = ticket / parts, number = ticket - (u64)phase * parts;
      u64 finished;
      do finished = *(volatile u64*)&team->finished[0];
      while (finished < ticket - number);
      is_over = finished >= OVER;
      __threadfence();
    }
    __syncthreads();
    if (is_over) return;
    const bool goes_on = Part{tree, *team, number, parts}.run(phase);
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence();
      goes_on ? atomicAdd(&team->finished[0], 1) : atomicOr(&team->finished[0], OVER);
    }
    if (!goes_on) return;
  }
}

KERNEL(TEAM_THREADS) write_samples(Samples job) {
  const Team* team = team_of_block(job.roster);
  if (!team) return;
  const u32 own = (blockIdx.x - team->first_block) * TEAM_THREADS + threadIdx.x;
  for (u32 place = own; place < team->wanted; place += team->blocks * TEAM_THREADS) {
    const u32 index = job.ids[team->first + place];
    if (((const Rank*)job.ranks)[index] != NOT_FINITE) job.result[team->output + place] = index;
  }
}
