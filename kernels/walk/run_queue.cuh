// Several runs of each lane, which it goes through at its own pace. A warp then takes as long as
// its busiest lane, and not as long as the longest of each run. But its loads spread over more
// cache lines, so this serves only a sink that is not bound by those.

#pragma once

#include "walk/visit.cuh"

class RunQueue {
 public:
  // The slots of all the runs so far.
  u32 candidates = 0;

  DEVICE RunQueue(const Launch& launch, const Task& task)
      : walk(launch.walk), task(task), runs(launch, task.query) {}

  // Replaces the runs with further ones, or returns false. Every lane calls it together.
  DEVICE bool refill() {
    if (!__any_sync(FULL_WARP, more)) return false;
    clear();
#pragma unroll 1
    for (u32 first = 0; first < CAPACITY; first += IN_FLIGHT) {
      Run some[IN_FLIGHT];
#pragma unroll
      for (Run& run : some) more = runs.next(run);
#pragma unroll
      for (const Run& whole : some) {
        const Run run = own_part(walk, task, whole);
        candidates += run.end - run.begin;
        if (run.begin < run.end) at(last) = {run.begin, run.end}, last += STRIDE;
      }
    }
    return true;
  }

  DEVICE void clear() { next = last = bottom(); }

  // The lane's next slots, from 1 to `most` of them, or else none.
  DEVICE Run pop(u32 most) {
    if (rest.x == rest.y && next < last) rest = at(next), next += STRIDE;
    const u32 begin = rest.x;
    rest.x = min(begin + most, rest.y);
    return {begin, rest.x};
  }

 private:
  // A ball that is as wide as three cells has nine runs, and one more call learns that.
  static constexpr u32 CAPACITY = 10, IN_FLIGHT = 5, STRIDE = WALK_THREADS * sizeof(uint2);

  DEVICE static u32 bottom() {
    __shared__ uint2 all[CAPACITY][WALK_THREADS];
    return __cvta_generic_to_shared(&all[0][threadIdx.x]);
  }

  DEVICE static uint2& at(u32 address) { return *(uint2*)__cvta_shared_to_generic(address); }

  const DeviceWalk& walk;
  const Task& task;
  Runs runs;
  bool more = true;
  // Addresses in shared memory.
  u32 next, last;
  uint2 rest = {0, 0};
};
