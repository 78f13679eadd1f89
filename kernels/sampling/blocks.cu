// A block for each item. It checks the item, and either samples it or hands it to a team.

#include "sampling/farthest.cuh"

struct alignas(16) Member {
  Point point;
  u32 index;
};

// An entry of a seed's SplitMix64 sequence.
DEVICE u64 mixed(u64 seed, u64 number) {
  u64 bits = seed + number * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  return (bits ^ bits >> 27) * 0x94d049bb133111eb;
}

struct Item {
  const Items& job;
  u32 first, count, wanted;
  u64 output;

  DEVICE explicit Item(const Items& job) : job(job), first(0), count(0), wanted(0), output(0) {
    const u32 item = blockIdx.x, all = job.points.matrix.count;
    const u32* starts = job.groups.starts;
    if (thread_id() == 0 && starts && starts[job.items] != all) {
      fail("batch must be from 0 to batch_size - 1");
    }
    if (item >= job.items) return;
    first = starts ? starts[item] : 0;
    count = starts ? starts[item + 1] - first : all;
    output = job.splits ? job.splits[item] : item * job.share;
    const u64 end = job.splits ? job.splits[item + 1] : output + job.share;
    if (output <= end && end <= job.total) {
      wanted = min(end - output, (u64)count);
    } else if (threadIdx.x == 0) {
      fail("splits must rise from 0 to at most total");
    }
  }

  // Members ascend.
  DEVICE u32 member(u32 place) const {
    return job.groups.ids ? job.groups.ids[first + place] : place;
  }

  // The first sample, or NO_POINT. Every thread must call it.
  DEVICE u32 start() const {
    if (blockIdx.x >= job.items) return NO_POINT;
    const DeviceMatrix& matrix = job.points.matrix;
    const i64 given = job.start ? job.start[job.has_one_start ? 0 : blockIdx.x] : -1;
    if (given != -1) {
      const bool is_own =
          (u64)given < matrix.count && (!job.batch || job.batch[given] == blockIdx.x);
      if (is_own && is_finite(matrix, given)) return given;
      if (threadIdx.x == 0) fail("start must be -1 or the index of a finite point of its item");
      return NO_POINT;
    }
    // The first finite point among some random places, and then among all in order. With two
    // finite points or more, the chance that every draw misses is below 1e-13.
    const u64 draws = job.seed ? 16ull * count : 0;
    const auto attempt = [&](u64 number) {
      if (number >= draws) return (u32)(number - draws);
      return __umulhi(mixed(mixed(*job.seed, blockIdx.x), number) >> 32, count);
    };
    __shared__ u32 finder;
    if (threadIdx.x == 0) finder = NO_POINT;
    __syncthreads();
    for (u64 base = 0; base < draws + count; base += blockDim.x) {
      const u32 place = attempt(base + threadIdx.x);
      const bool found = place < count && is_finite(matrix, member(place));
      const u32 finders = __ballot_sync(FULL_WARP, found);
      if (found && (finders & lanes_below()) == 0) atomicMin(&finder, threadIdx.x);
      if (__syncthreads_or(found)) return member(attempt(base + finder));
    }
    return NO_POINT;
  }
};

// Samples an item of at most HELD points for each thread, which holds consecutive ones in
// registers. A step's time is its latency, so it has one barrier and reads no global memory.
template <u32 HELD>
DEVICE void sample_held(const Item& item, u32 start, Member* members) {
  constexpr u32 WARPS = BLOCK_THREADS / WARP_SIZE;
  // In turns, with places for indices.
  __shared__ __align__(16) Candidate of_warps[2][WARPS];
  __shared__ u32 place_of_start;
#pragma unroll
  for (u32 i = 0; i < HELD; ++i) {
    const u32 place = i * BLOCK_THREADS + threadIdx.x,
              index = item.member(min(place, item.count - 1));
    members[place] = {load_point(item.job.points, index), index};
    if (index == start && place < item.count) place_of_start = place;
  }
  __syncthreads();
  const u32 first = threadIdx.x * HELD;
  Point points[HELD];
  Real distances[HELD];
  u32 unpicked = 0;
#pragma unroll
  for (u32 i = 0; i < HELD; ++i) {
    points[i] = members[first + i].point;
    const bool counts = first + i < item.count && is_finite(points[i]);
    distances[i] = counts ? infinity() : 0;
    unpicked |= counts << i;
  }

  u32* const result = item.job.result + item.output;
  u32 done = 0;
  for (u32 place = place_of_start;;) {
    const Member sample = members[place];
    if (threadIdx.x == BLOCK_THREADS - 1) result[done] = sample.index;
    if (++done == item.wanted) return;
    if (place - first < HELD) unpicked &= ~(1u << (place - first));
    Real most[HELD];
#pragma unroll
    for (u32 i = 0; i < HELD; ++i) {
      most[i] = distances[i] = min(distances[i], squared_distance(points[i], sample.point));
    }
#pragma unroll
    for (u32 i = 0; i + 1 < HELD; ++i) {
      // A tournament: entry `i` becomes the greater of the next two that are left.
      most[i] = max(most[2 * i % HELD], most[(2 * i + 1) % HELD]);
    }
    const RealBits own = bits_of(most[HELD > 1 ? HELD - 2 : 0]), of_warp = warp_greatest(own);
    u32 holder = 0;
#pragma unroll
    for (i32 i = HELD - 1; i >= 0; --i) holder = bits_of(distances[i]) == own ? i : holder;
    const u32 holders = __ballot_sync(FULL_WARP, own == of_warp);
    if (own == of_warp && (holders & lanes_below()) == 0) {
      of_warps[done % 2][threadIdx.x / WARP_SIZE] = {own, first + holder};
    }
    __syncthreads();
    Candidate best = of_warps[done % 2][0];
#pragma unroll
    for (u32 warp = 1; warp < WARPS; ++warp) {
      const Candidate other = of_warps[done % 2][warp];
      best = other.distance > best.distance ? other : best;
    }
    if (best.distance == 0) break;
    place = best.index;
  }

  // Only copies of samples are left, and those come by index.
  u32 total;
  done += block_exclusive_sum<u32>(__popc(unpicked), total);
  for (; unpicked && done < item.wanted; unpicked &= unpicked - 1) {
    result[done++] = members[first + __ffs(unpicked) - 1].index;
  }
}

DEVICE void form_team(const Item& item, u32 start) {
  const Roster& roster = item.job.roster;
  const u32 number = item.first / roster.small, stride = roster.stride;
  const u32 first_block = (item.first + stride - 1) / stride;
  const u32 end_block = (item.first + item.count + stride - 1) / stride;
  const u32 blocks = min(end_block - first_block, roster.most_blocks);
  for (u32 block = threadIdx.x; block < blocks; block += blockDim.x) {
    roster.members[1 + first_block + block] = number + 1;
  }
  if (threadIdx.x > 0) return;
  roster.members[0] = 1;
  Team& team = roster.teams[number];
  team.output = item.output, team.first = item.first, team.count = item.count;
  team.wanted = item.wanted, team.start = start;
  team.first_block = first_block, team.blocks = blocks;
}

KERNEL(BLOCK_THREADS) sample_in_registers(Items job) {
  constexpr u32 MOST = HELD_BYTES / sizeof(Real);
  __shared__ Member members[MOST * BLOCK_THREADS];
  const Item item(job);
  const u32 start = item.start();
  if (start == NO_POINT || item.wanted == 0) return;
  const u32 held = (item.count + BLOCK_THREADS - 1) / BLOCK_THREADS;
  if (held > MOST) return form_team(item, start);
  if (held > MOST / 2) return sample_held<MOST>(item, start, members);
  if (held > MOST / 4) return sample_held<MOST / 2>(item, start, members);
  if (held > 1) return sample_held<MOST / 4>(item, start, members);
  sample_held<1>(item, start, members);
}

// The plain method, for any width and size.
KERNEL(WARP_SIZE* WARP_SIZE) sample_wide(Items job) {
  // In place of the distance of a point that cannot be picked. Its bits are negative too.
  constexpr Real TAKEN = -1;
  __shared__ Candidate of_warps[2][WARP_SIZE];
  const Item item(job);
  u32 sample = item.start();
  if (sample == NO_POINT || item.wanted == 0) return;
  const DeviceMatrix& matrix = job.points.matrix;
  Real* distances = (Real*)job.distances + item.first;
  for (u32 place = threadIdx.x; place < item.count; place += blockDim.x) {
    distances[place] = is_finite(matrix, item.member(place)) ? infinity() : TAKEN;
  }
  for (u32 done = 0;; ++done) {
    if (threadIdx.x == 0) job.result[item.output + done] = sample;
    if (done + 1 == item.wanted) return;
    const Real* centre = row_of(matrix, sample);
    Candidate best = {-1, NO_POINT};
    for (u32 place = threadIdx.x; place < item.count; place += blockDim.x) {
      const u32 index = item.member(place);
      const Real* row = row_of(matrix, index);
      Real sum = 0;
      for (u32 column = 0; column < matrix.width; ++column) {
        const Real offset = __ldg(row + column) - __ldg(centre + column);
        sum += offset * offset;
      }
      const Real distance = index == sample ? TAKEN : min(distances[place], sum);
      distances[place] = distance;
      if (bits_of(distance) > best.distance) best = {bits_of(distance), index};
    }
    best = best.farthest();
    if (lane_id() == 0) of_warps[done % 2][threadIdx.x / WARP_SIZE] = best;
    __syncthreads();
    best = of_warps[done % 2][lane_id()].farthest();
    if (best.distance < 0) return;
    sample = best.index;
  }
}
