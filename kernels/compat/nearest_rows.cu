// A block takes some queries through their items' points, a tile at a time. A warp keeps each of
// its queries' nearest in registers, SLOTS in a lane; a larger k takes further passes.

#include "compat/row_distance.cuh"

constexpr u32 QUERIES = THREADS / WARP_SIZE * QUERIES_PER_WARP;
constexpr u32 POINTS_PER_LANE = 4, TILE = POINTS_PER_LANE * WARP_SIZE, COLUMNS = 32;

// The warp's list, ascending by lane and then by slot.
struct Kept {
  Key keys[SLOTS], bound;
  i32 indices[SLOTS];

  DEVICE void clear() {
    bound = NO_KEY;
#pragma unroll
    for (u32 slot = 0; slot < SLOTS; ++slot) keys[slot] = NO_KEY, indices[slot] = -1;
  }

  // Points come by index, so this one goes after its equals. The list matters up to `last_lane`.
  DEVICE void insert(Key key, i32 index, u32 last_lane) {
    const Key from_below = __shfl_up_sync(FULL_WARP, keys[SLOTS - 1], 1);
    const i32 index_below = __shfl_up_sync(FULL_WARP, indices[SLOTS - 1], 1);
#pragma unroll
    for (i32 slot = SLOTS - 1; slot >= 0; --slot) {
      const Key before = slot > 0 ? keys[max(slot - 1, 0)] : lane_id() > 0 ? from_below : 0;
      if (key < before) {
        keys[slot] = before, indices[slot] = slot > 0 ? indices[max(slot - 1, 0)] : index_below;
      } else if (key < keys[slot]) {
        keys[slot] = key, indices[slot] = index;
      }
    }
    bound = __shfl_sync(FULL_WARP, keys[SLOTS - 1], last_lane);
  }
};

// Copies some columns of the rows at the places from `first`, and the last row for those past it.
template <u32 ROWS, u32 PITCH>
DEVICE void stage(Real (&tile)[COLUMNS][PITCH], const DeviceMatrix& matrix, const i64* order,
                  u32 first, u32 first_column, u32 columns) {
  const u32 shift = 32 - __clz(columns - 1), column = threadIdx.x & ((1 << shift) - 1);
  if (column >= columns) return;
#pragma unroll 4
  for (u32 row = threadIdx.x >> shift; row < ROWS; row += THREADS >> shift) {
    const u32 place = min(first + row, matrix.count - 1);
    tile[column][row] =
        __ldg(row_of(matrix, order ? __ldg(order + place) : place) + first_column + column);
  }
}

// Between the warp's queries and the lane's points.
DEVICE void measure(const NearestRows& job, u32 first_point,
                    Real (&sums)[QUERIES_PER_WARP][POINTS_PER_LANE]) {
  __shared__ Real points[COLUMNS][TILE + 1];
  __shared__ __align__(16) Real queries[COLUMNS][QUERIES + 4];
  for (u32 base = 0; base < job.points.width; base += COLUMNS) {
    const u32 columns = min(COLUMNS, job.points.width - base);
    __syncthreads();
    stage<TILE>(points, job.points, job.point_order, first_point, base, columns);
    stage<QUERIES>(queries, job.queries, job.query_order, blockIdx.x * QUERIES, base, columns);
    __syncthreads();
#pragma unroll 4
    for (u32 column = 0; column < columns; ++column) {
#pragma unroll
      for (u32 q = 0; q < QUERIES_PER_WARP; ++q) {
        const Real centre = queries[column][threadIdx.x / WARP_SIZE * QUERIES_PER_WARP + q];
#pragma unroll
        for (u32 p = 0; p < POINTS_PER_LANE; ++p) {
          const Real offset = points[column][p * WARP_SIZE + lane_id()] - centre;
          sums[q][p] += term(offset);
        }
      }
    }
  }
}

// Rarely called, from many places.
__device__ __noinline__ bool is_finite_row(DeviceMatrix matrix, u32 index) {
  return is_finite(matrix, index);
}

struct Query {
  u32 index, first, end;
  // The last neighbour that an earlier pass wrote.
  Key last_key;
  i32 last_index;
};

KERNEL(THREADS) find_nearest_rows(NearestRows job) {
  const auto first_of = [&](u32 place) {
    return job.firsts ? (u32)job.firsts[place] : place / job.clouds.queries * job.clouds.points;
  };
  const auto end_of = [&](u32 place) {
    return job.ends ? (u32)job.ends[place] : first_of(place) + job.clouds.points;
  };
  const u32 first_place = blockIdx.x * QUERIES + threadIdx.x / WARP_SIZE * QUERIES_PER_WARP;
  const u32 first = first_of(blockIdx.x * QUERIES);
  const u32 end = end_of(min((blockIdx.x + 1) * QUERIES, job.queries.count) - 1);
  Query queries[QUERIES_PER_WARP] = {};
#pragma unroll
  for (u32 q = 0; q < QUERIES_PER_WARP; ++q) {
    if (const u32 place = first_place + q; place < job.queries.count) {
      const u32 index = job.query_order ? job.query_order[place] : place;
      queries[q] = {index, first_of(place), end_of(place), 0, -1};
    }
  }

  for (u32 done = 0; done < job.k; done += SLOTS * WARP_SIZE) {
    const u32 last_lane = min((job.k - done - 1) / SLOTS, WARP_SIZE - 1);
    Kept kept[QUERIES_PER_WARP];
#pragma unroll
    for (u32 q = 0; q < QUERIES_PER_WARP; ++q) kept[q].clear();
    for (u32 tile = first; tile < end && done < end - first; tile += TILE) {
      Real sums[QUERIES_PER_WARP][POINTS_PER_LANE] = {};
      measure(job, tile, sums);
#pragma unroll
      for (u32 p = 0; p < POINTS_PER_LANE; ++p) {
        const u32 place = tile + p * WARP_SIZE + lane_id();
        const i32 index = job.point_order ? job.point_order[min(place, end - 1)] : place;
#pragma unroll
        for (u32 q = 0; q < QUERIES_PER_WARP; ++q) {
          const Query& query = queries[q];
          const Key key = bits_of(sums[q][p]);
          if (!__any_sync(FULL_WARP, key < kept[q].bound)) continue;
          bool counts =
              key < kept[q].bound && place >= query.first && place < query.end &&
              (key > query.last_key || (key == query.last_key && index > query.last_index)) &&
              !(job.skips_same_index && index == query.index);
          // A sum of finite rows may overflow, and still counts.
          if (counts && !isfinite(sums[q][p])) {
            counts = !isnan(sums[q][p]) && is_finite_row(job.points, index) &&
                     is_finite_row(job.queries, query.index);
          }
          for (u32 lanes = __ballot_sync(FULL_WARP, counts); lanes;) {
            const u32 lane = __ffs(lanes) - 1;
            kept[q].insert(__shfl_sync(FULL_WARP, key, lane), __shfl_sync(FULL_WARP, index, lane),
                           last_lane);
            lanes &= (lanes - 1) & __ballot_sync(FULL_WARP, key < kept[q].bound);
          }
        }
      }
    }

#pragma unroll
    for (u32 q = 0; q < QUERIES_PER_WARP; ++q) {
      queries[q].last_key = __shfl_sync(FULL_WARP, kept[q].keys[SLOTS - 1], WARP_SIZE - 1);
      queries[q].last_index = __shfl_sync(FULL_WARP, kept[q].indices[SLOTS - 1], WARP_SIZE - 1);
#pragma unroll
      for (u32 slot = 0; slot < SLOTS; ++slot) {
        const u32 column = done + lane_id() * SLOTS + slot;
        if (first_place + q >= job.queries.count || column >= job.k) break;
        const u64 at = (u64)queries[q].index * job.k + column;
        job.index[at] = kept[q].indices[slot];
        ((Key*)job.distances)[at] = kept[q].indices[slot] >= 0
                                        ? kept[q].keys[slot]
                                        : padding(is_finite_row(job.queries, queries[q].index));
      }
    }
  }
}
