// src/voxelize/reduce.rs explains the order of the sums. A thread takes one channel.

#include "bucket_sort/keys.cuh"

#if FEATURE == 0
using Feature = f32;
using Sum = f64;
#elif FEATURE == 1
using Feature = f64;
using Sum = f64;
#else
using Feature = i64;
using Sum = u64;
#endif

constexpr bool ADDS = REDUCTION == SUM || REDUCTION == MEAN;

// A sum, or the best value so far and its point.
struct alignas(16) Partial {
  union {
    Sum sum = 0;
    Feature best;
  };
  i64 source = -1;

  DEVICE void add(const Partial& later) {
    if (ADDS) {
      sum += later.sum;
      return;
    }
    const bool beats = REDUCTION == MAX ? later.best > best : later.best < best;
    const bool is_first_nan = later.best != later.best && best == best;
    if (later.source >= 0 && (source < 0 || beats || is_first_nan)) *this = later;
  }
};

DEVICE Partial reduce_range(const Reduce& job, u32 begin, u32 end, u64 channel) {
  Partial all;
#pragma unroll 8
  for (u32 position = begin; position < end; ++position) {
    Partial one;
    one.source = __ldg(job.ids + position);
    const Feature value = __ldg((const Feature*)job.features + one.source * job.channels + channel);
    if (ADDS) one.sum = value; else one.best = value;
    all.add(one);
  }
  return all;
}

KERNEL(SORT_THREADS) sort_keys(Reduce job) {
  write_keys(job.sort, [&](u32 point) { return min(job.inverse[point], job.voxels); });
}

// A full group holds exactly one position that is GROUP - 1 modulo GROUP, which numbers it.
KERNEL(THREADS) reduce_groups(Reduce job) {
  const u64 group = thread_id() / job.channels;
  if (group >= job.groups) return;
  const u32 position = group * GROUP + GROUP - 1, voxel = job.sorted_voxels[position];
  const u32 begin = position - (position - job.starts[voxel]) % GROUP;
  if (voxel == job.voxels || begin + GROUP > job.starts[voxel + 1]) return;
  const u64 channel = thread_id() - group * job.channels;
  ((Partial*)job.partials)[thread_id()] = reduce_range(job, begin, begin + GROUP, channel);
}

KERNEL(THREADS) reduce_voxels(Reduce job) {
  const u64 voxel = thread_id() / job.channels, channel = thread_id() - voxel * job.channels;
  if (voxel >= job.voxels) return;
  const u32 start = job.starts[voxel];
  const u32 count = min(job.starts[voxel + 1] - start, REDUCTION == FIRST ? 1u : ~0u);
  const Partial* partials = (const Partial*)job.partials + start / GROUP * job.channels + channel;
  Partial all;
#pragma unroll 8
  for (u32 group = 0; group < count / GROUP; ++group) all.add(partials[group * job.channels]);
  all.add(reduce_range(job, start + count / GROUP * GROUP, start + count, channel));
  if (ADDS) ((Feature*)job.result)[thread_id()] = REDUCTION == MEAN ? all.sum / count : all.sum;
  else ((i64*)job.result)[thread_id()] = all.source;
}
