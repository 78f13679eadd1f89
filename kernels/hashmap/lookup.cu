// Finding keys, and the neighbours of keys.

#include "hashmap/table.cuh"

KERNEL(THREADS) find_keys(const Job job) {
  const u32 position = thread_id();
  const bool active = position < job.count;
  const Probe probe(active ? Key::load_once(job.keys, position) : Key{});
  const u32 row = Table<Pass::Find>{job}.find(active, probe);
  if (!active) return;
  __stcs(&job.indices[position], row);
  __stcs((u8*)&job.mask[position], row != NO_ROW);
}

// An offset, and the keys whose sum with it stays within the dtype.
struct Shift {
  Key step, low, high;
  bool reachable = true;

  DEVICE explicit Shift(const i64* offset) {
    constexpr i64 HIGHEST = ~0ull >> (65 - 8 * ELEMENT_BYTES), LOWEST = -HIGHEST - 1;
#pragma unroll
    for (int axis = 0; axis < KEY_DIM; ++axis) {
      const i64 lowest = LOWEST - min(offset[axis], 0ll), highest = HIGHEST - max(offset[axis], 0ll);
      reachable &= lowest <= highest;
      step.axes[axis] = offset[axis];
      low.axes[axis] = lowest;
      high.axes[axis] = highest;
    }
  }

  // Returns whether the sum is in range.
  DEVICE bool apply(Key& key) const {
    bool in_range = reachable;
#pragma unroll
    for (int axis = 0; axis < KEY_DIM; ++axis) {
      in_range &= (key.axes[axis] >= low.axes[axis]) & (key.axes[axis] <= high.axes[axis]);
      key.axes[axis] = (u64)key.axes[axis] + (u64)step.axes[axis];
    }
    return in_range;
  }
};

// A thread adds one offset to a short run of keys. Consecutive voxels share most of their
// neighbours, so the warp finds those buckets in L1.
extern "C" __global__ void __launch_bounds__(THREADS, KEY_IS_INLINE ? 4 : 2)
    find_offset_keys(const Job job) {
  constexpr u32 IN_FLIGHT = 2;
  const Table<Pass::Find> table{job};
  // One load of `answer_together` serves every fourth lane. Those take successive offsets, whose
  // buckets share cache lines.
  const u64 task = thread_id() - lane_id() + lane_id() % 4 * 8 + lane_id() / 4;
  const u64 run = task / job.offset_count;
  const u32 column = task - run * job.offset_count;
  const Shift shift(job.offsets + (u64)column * KEY_DIM);
  const u32 first = min(run * job.run_length, (u64)job.count);
  const u32 length = min(job.run_length, job.count - first);
  u32* const rows = job.indices + (u64)first * job.offset_count + column;
  const auto key_at = [&](u32 i) { return Key::load(job.keys, min(first + i, job.count - 1)); };

  u32 deferred = 0;
#pragma unroll 1
  for (u32 start = 0; start < job.run_length; start += IN_FLIGHT) {
    u32 found[IN_FLIGHT];
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; ++i) {
      Key key = key_at(start + i);
      const bool in_range = shift.apply(key);
      found[i] = table.find_or_defer(in_range && start + i < length, Probe(key));
    }
#pragma unroll
    for (u32 i = 0; i < IN_FLIGHT; ++i) {
      deferred |= (u32)(found[i] == DEFERRED) << (start + i);
      if (start + i < length) rows[(u64)(start + i) * job.offset_count] = found[i];
    }
  }
  for (; deferred; deferred &= deferred - 1) {
    const u32 i = __ffs(deferred) - 1;
    Key key = key_at(i);
    shift.apply(key);
    rows[(u64)i * job.offset_count] = table.finish_find(Probe(key));
  }
}
