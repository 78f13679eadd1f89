// The curve, each point's key on it, and the boxes. src/tree/curve.rs and node.rs do the same on
// the CPU.

#include "bucket_sort/keys.cuh"
#include "sort_network.cuh"
#include "tree/curve.cuh"
#include "tree/node.cuh"
#include "warp_extremes.cuh"

template <class T>
DEVICE T block_least(T value) {
  constexpr u32 WARPS = SPLITTERS / WARP_SIZE;
  __shared__ T of_warps[WARPS];
  value = warp_least(value);
  __syncthreads();
  if (lane_id() == 0) of_warps[threadIdx.x / WARP_SIZE] = value;
  __syncthreads();
  return warp_least(of_warps[threadIdx.x % WARPS]);
}

DEVICE u32 sampled(u32 number, u32 count) {
  u32 mixed = (number + 1) * GOLDEN_WORD;
  mixed = (mixed ^ mixed >> 15) * GOLDEN_WORD;
  return __umulhi(mixed, count);
}

DEVICE f64 apart(Point a, Point b) {
  return fmax(fabs((f64)a.x - b.x), fmax(fabs((f64)a.y - b.y), fabs((f64)a.z - b.z)));
}

KERNEL(SPLITTERS) fit_curve(TreeKeys keys) {
  if (is_shut(keys.sort.gate)) return;
  __shared__ u128 places[SPLITTERS];
  const DeviceCloud& cloud = keys.points;
  const u32 own = threadIdx.x;
  const auto sample = [&](u32 number) {
    return cloud.count ? load_point(cloud, sampled(number, cloud.count)) : Point{infinity()};
  };
  const Point point = sample(own), next = sample(own + 1);
  const bool finite = is_finite(point);
  const f64 none = infinity(), step = finite && is_finite(next) ? apart(point, next) : 0;
  const f64 gap = step > 0 ? step : none, least_gap = block_least(gap);
  const u32 chosen = block_least(finite && gap == least_gap ? own : SPLITTERS);
  const Point anchor = chosen < SPLITTERS ? sample(chosen) : Point{};
  const f64 farthest = -block_least(finite ? -apart(point, anchor) : 0.0);
  const f64 scale = 1 / fmin(farthest, least_gap * MAX_GAPS);
  const Frame frame = {anchor.x, anchor.y, anchor.z, scale > 0 && scale < none ? scale : 1};

  places[own] = 0;
  if (finite && own > 0) {
    places[own] =
        place_of(frame, HILBERT_TURNS, point, load_item(cloud, sampled(own, cloud.count)));
  }
  sort_network<SPLITTERS>(SPLITTERS, [&](u32 low, u32 high) {
    const u128 a = places[low], b = places[high];
    if (b < a) places[low] = b, places[high] = a;
  });
  ((u128*)keys.tree.splitters)[own] = places[own];
  if (own == 0) *keys.tree.frame = frame;
}

KERNEL(SORT_THREADS) tree_keys(TreeKeys keys) {
  static_assert(SPLITTERS == SORT_THREADS, "each thread copies one");
  __shared__ u128 splitters[SPLITTERS];
  __shared__ u16 turns[TURN_COUNT];
  for (u32 i = threadIdx.x; i < TURN_COUNT; i += SORT_THREADS) turns[i] = HILBERT_TURNS[i];
  await_previous_kernel();
  if (is_shut(keys.sort.gate)) return;
  splitters[threadIdx.x] = ((const u128*)keys.tree.splitters)[threadIdx.x];
  const Frame frame = *keys.tree.frame;
  const u32 bits = keys.tree.key_bits;
  // It starts with a barrier.
  write_keys(keys.sort, [&](u32 index) {
    const Point point = load_point(keys.points, index);
    if (!is_finite(point)) return ~0u >> (32 - bits);
    return key_of_place(splitters, bits,
                        place_of(frame, turns, point, load_item(keys.points, index)));
  });
}

// A warp for each box of one level. A lane reads one of its points, or of its children's boxes.
KERNEL(BOX_THREADS) fit_boxes(FitBoxes fit) {
  await_previous_kernel();
  const u32 box = thread_id() / WARP_SIZE, lane = lane_id();
  if (is_shut(fit.gate) || box >= fit.box_count) return;
  Real low[3] = {infinity(), infinity(), infinity()};
  Real high[3] = {-infinity(), -infinity(), -infinity()}, radius = -infinity();
  u32 lowest = NO_INDEX, first_item = ~0u, last_item = 0;
  if (fit.children && box < fit.child_count) {
    const Node& node = ((const Node*)fit.children)[box];
#pragma unroll
    for (u32 axis = 0; axis < 3; ++axis) {
      low[axis] = node.low[axis][lane], high[axis] = node.high[axis][lane];
    }
    radius = node.radius[lane], lowest = node.lowest[lane];
    first_item = node.first_item[lane], last_item = node.last_item[lane];
  } else if (const u32 slot = thread_id(); !fit.children && slot < fit.records.count) {
    // Not through `__ldg`, since the previous kernel wrote it.
    const Real* record = (const Real*)fit.records.records + 4 * (u64)slot;
    if (isfinite(record[0])) {
#pragma unroll
      for (u32 axis = 0; axis < 3; ++axis) low[axis] = high[axis] = record[axis];
      lowest = bits_of(record[3]);
      if (fit.point_radii) radius = max(radius, ((const Real*)fit.point_radii)[lowest]);
      first_item = last_item = fit.records.items ? folded(fit.records.items[slot]) : 0;
    }
  }

  if (const u32 slot = thread_id(); !fit.children && lane == 0 && slot < fit.records.count) {
    fit.leaf_keys[box] = fit.sorted_keys[slot];
  }
  if (!fit.children && thread_id() == 0 && fit.records.count % FAN_OUT == 0) {
    fit.leaf_keys[fit.records.count / FAN_OUT] = 0;
  }

  Node& node = ((Node*)fit.nodes)[box / FAN_OUT];
  const u32 child = box % FAN_OUT;
#pragma unroll
  for (u32 axis = 0; axis < 3; ++axis) {
    low[axis] = warp_least(low[axis]), high[axis] = warp_greatest(high[axis]);
    if (lane == 0) node.low[axis][child] = low[axis], node.high[axis][child] = high[axis];
  }
  radius = fit.point_radii ? warp_greatest(radius) : radius, lowest = warp_least(lowest);
  first_item = warp_least(first_item), last_item = warp_greatest(last_item);
  if (lane > 0) return;
  node.radius[child] = radius, node.lowest[child] = lowest;
  node.first_item[child] = first_item, node.last_item[child] = last_item;
}
