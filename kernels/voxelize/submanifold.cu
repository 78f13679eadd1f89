// A thread takes one voxel, and looks up the taps before the centre. Each of their pairs, swapped,
// is one of the opposite tap. src/voxelize/kernel_map/mod.rs explains the filter.

#include "voxelize/kernel_map.cuh"

constexpr u32 MISSING = ~0u;

DEVICE u32 filter_word(const KernelMap& job, const Key& key) {
  const Key block = {{key.axes[0] >> 2, key.axes[1] >> 2, key.axes[2] >> 2}, key.item};
  const u32 hash = block.short_hash();
  return __umulhi((hash ^ hash >> 15) * 0x2c1b3c6du, job.input.count);
}

DEVICE u32 filter_bit(const Key& key) {
  return (key.axes[0] & 3) << 4 | (key.axes[1] & 3) << 2 | (key.axes[2] & 3);
}

KERNEL(THREADS) enter_voxels(KernelMap job) {
  admit_next_kernel();
  const u32 row = thread_id();
  if (row >= job.input.count) return;
  const Key key = ((Key*)job.records)[row] = load_key(job, row);
  key.store(job.coords, job.batch, job.input.dims, row);
  atomicOr(job.filter + filter_word(job, key), 1ull << filter_bit(key));
  enter_input(job, key, row);
}

DEVICE u32 find_row(const KernelMap& job, const Key& key) {
  for (InputProbe probe(job, key);; probe.advance()) {
    const u32 held = job.slots[probe.slot], row = probe.row_in(held);
    if (held == 0) return MISSING;
    if (probe.may_match(held) && ((const Key*)job.records)[row] == key) return row;
  }
}

// The offsets of 32 taps, in shared memory.
struct Offsets {
  i64 axes[WARP_SIZE][3];

  // All threads call it.
  DEVICE void set(const Window& window, u32 first_tap) {
    __syncthreads();
    u32 rest = first_tap + threadIdx.x;
#pragma unroll
    for (i32 axis = 2; axis >= 0 && threadIdx.x < WARP_SIZE; --axis) {
      const Axis& own = window.axes[axis];
      axes[threadIdx.x][axis] = ((i64)(rest % own.size) - own.size / 2) * own.dilation;
      rest /= own.size;
    }
    __syncthreads();
  }

  // Returns whether the sum is within int32.
  DEVICE bool apply(u32 i, Key& key) const {
    bool fits = true;
#pragma unroll
    for (u32 axis = 0; axis < 3; ++axis) {
      const i64 sum = key.axes[axis] + axes[i][axis];
      key.axes[axis] = sum;
      fits &= key.axes[axis] == sum;
    }
    return fits;
  }
};

KERNEL(THREADS) find_neighbors(KernelMap job) {
  __shared__ Offsets offsets;
  __shared__ TapCounts counts;
  counts.clear();
  await_previous_kernel();
  const u32 row = thread_id(), taps = tap_count(job), half = taps / 2;
  const bool active = row < job.input.count;
  const Key own = active ? ((const Key*)job.records)[row] : Key{};
  u32* found = job.found + row;
  for (u32 first = 0; first < half; first += WARP_SIZE) {
    const u32 length = min(half - first, WARP_SIZE);
    offsets.set(job.window, first);
    u32 passed = 0, hits = 0;
#pragma unroll 4
    for (u32 i = 0; i < length; ++i) {
      Key key = own;
      const bool fits = offsets.apply(i, key);
      passed |= (u32)(job.filter[filter_word(job, key)] >> filter_bit(key) & (fits && active)) << i;
    }
    for (; passed; passed &= passed - 1) {
      const u32 i = __ffs(passed) - 1;
      Key key = own;
      offsets.apply(i, key);
      const u32 input = find_row(job, key);
      if (input == MISSING) continue;
      hits |= 1u << i;
      *found = input;
      found += job.input.count;
      toggle(pairs_of(job, taps - 1 - first - i), input);
    }
    // Lane `i` writes the warp's word of tap `i`.
    u32 word = 0;
    for (u32 i = 0; i < length; ++i) {
      const u32 lanes = __ballot_sync(FULL_WARP, hits >> i & 1);
      if (lane_id() == i) word = lanes;
    }
    if (word) {
      pairs_of(job, first + lane_id()).words[2 * (row / 32)] = word;
      counts.add(job, first + lane_id(), __popc(word));
    }
  }
  const u32 centres = __ballot_sync(FULL_WARP, active);
  if (active && lane_id() == 0) pairs_of(job, half).words[2 * (row / 32)] = centres;
  counts.publish(job);
}

KERNEL(THREADS) write_neighbors(KernelMap job) {
  await_previous_kernel();
  const u32 row = thread_id(), taps = tap_count(job), half = taps / 2;
  if (row >= job.input.count) return;
  write_pair(job, Ranked::at(pairs_of(job, half), row).rank, row, row);
  const u32* found = job.found + row;
  // A warp takes each tap together, so that its pairs lie side by side.
  constexpr u32 IN_FLIGHT = 4;
  for (u32 first = 0; first < half; first += IN_FLIGHT) {
    Ranked own[IN_FLIGHT];
    u32 inputs[IN_FLIGHT], opposites[IN_FLIGHT];
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; ++i) {
      own[i] = first + i < half ? Ranked::at(pairs_of(job, first + i), row) : Ranked{};
    }
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; ++i) {
      inputs[i] = own[i].is_set ? *found : 0;
      found += own[i].is_set ? job.input.count : 0;
    }
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; ++i) {
      const Ranking opposite = pairs_of(job, taps - 1 - first - i);
      opposites[i] = own[i].is_set ? Ranked::at(opposite, inputs[i]).rank : 0;
    }
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; ++i) {
      if (!own[i].is_set) continue;
      write_pair(job, own[i].rank, inputs[i], row);
      write_pair(job, opposites[i], row, inputs[i]);
    }
  }
}
