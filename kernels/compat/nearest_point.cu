// The one nearest point in clouds of up to three columns, as the chamfer loss needs it. A thread
// takes a query, and a block's queries share a cloud.

#include "compat/row_distance.cuh"

KERNEL(POINT_THREADS) find_nearest_point(NearestRows job) {
  constexpr u32 TILE = 4 * POINT_THREADS, STEP = 8;
  struct alignas(16) Staged {
    Point point;
  };
  __shared__ Staged tile[TILE];
  const auto load = [](const DeviceMatrix& matrix, u32 index) {
    return load_point(DeviceCloud{matrix.values, nullptr, matrix.count, matrix.width}, index);
  };
  const u32 blocks_per_cloud = (job.clouds.queries + POINT_THREADS - 1) / POINT_THREADS;
  const u32 cloud = blockIdx.x / blocks_per_cloud, first = cloud * job.clouds.points;
  const u32 own = blockIdx.x % blocks_per_cloud * POINT_THREADS + threadIdx.x;
  const u32 query = cloud * job.clouds.queries + min(own, job.clouds.queries - 1);
  const Point centre = load(job.queries, query);
  const auto key_of = [&](Point point) -> Key {
    return bits_of(term(point.x - centre.x) + term(point.y - centre.y) + term(point.z - centre.z));
  };

  // An overflow is below this, and NaN above. Only the step that holds the nearest is noted.
  Key least = bits_of(infinity()) + 1;
  u32 best_step = ~0u;
  for (u32 base = 0; base < job.clouds.points; base += TILE) {
    const u32 count = min(TILE, job.clouds.points - base);
    __syncthreads();
    for (u32 slot = threadIdx.x; slot < TILE; slot += POINT_THREADS) {
      const Point point = load(job.points, first + base + min(slot, count - 1));
      tile[slot].point = is_finite(point) ? point : Point{not_a_number()};
    }
    __syncthreads();
#pragma unroll 2
    for (u32 step = 0; step < count; step += STEP) {
      Key key = NO_KEY;
#pragma unroll
      for (u32 i = 0; i < STEP; ++i) key = min(key, key_of(Staged(tile[step + i]).point));
      if (key < least) least = key, best_step = base + step;
    }
  }

  if (own >= job.clouds.queries) return;
  i32 index = -1;
  if (best_step != ~0u && is_finite(centre)) {
#pragma unroll
    for (i32 i = STEP - 1; i >= 0; --i) {
      const u32 row = first + min(best_step + i, job.clouds.points - 1);
      const Point point = load(job.points, row);
      if (is_finite(point) && key_of(point) == least) index = row;
    }
  }
  job.index[query] = index;
  ((Key*)job.distances)[query] = index >= 0 ? least : padding(is_finite(centre));
}
