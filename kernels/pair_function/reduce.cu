// The sink that runs a user's function. src/pair_function/cuda writes `run_job` and `Number`,
// and a lane calls it for its own query.

#include "walk/visit.cuh"

DEVICE i64 checked(i64 index, i64 size) {
  if (0 <= index && index < size) return index;
  fail("the function's indices must be in range, and its integer divisors not 0");
  return 0;
}

struct Job {
  const Launch& launch;
  Task task;
  const bool is_faulty;

  struct Pair {
    const Launch& launch;
    const Query& query;
    const Record record;

    DEVICE u64 other() const { return (u32)record.index; }

    DEVICE Number offset(u32 axis) const {
      const Point to = record.point, from = query.point;
      return axis == 0 ? to.x - from.x : axis == 1 ? to.y - from.y : to.z - from.z;
    }

    DEVICE i32 shift(u32 axis) const {
      return Views(launch.space, query.index).shift_to(record.index, query.view)[axis];
    }
  };

  DEVICE u64 own() const { return task.query.index; }

  template <class T>
  DEVICE T read(u32 table, u64 position) const {
    return __ldg((const T*)launch.sink.inputs[table] + position);
  }

  DEVICE uint4 instruction(u32 number) const {
    return __ldg((const uint4*)launch.sink.instructions + number);
  }

  // One of an interpreter's registers. Each holds either type in its turn.
  template <class T>
  DEVICE volatile T& held(u32 number) const {
    return *(T*)(launch.sink.registers + number * thread_count() + thread_id());
  }

  template <class Take>
  struct Sink {
    const Launch& launch;
    const Query& query;
    Take take;

    DEVICE void short_run(u32 begin, u32 length) {
      for (u32 hits = test_slots(launch, query, begin, length); hits; hits &= hits - 1) {
        take(Pair{launch, query, load_record(launch.walk.records, begin - 1 + __ffs(hits))});
      }
    }

    DEVICE bool leave_view(bool) { return true; }
  };

  template <class Take>
  DEVICE void for_each_pair(Take take) {
    Sink<Take> sink = {launch, task.query, take};
    // The sums are in the lane's own registers.
    if (!is_faulty) visit<LongRuns::ALONE>(launch, task, sink);
  }

  template <class T>
  DEVICE T flagged(T value) const {
    return !is_faulty ? value : T(0.5) == 0 ? T(-1) : T(__int_as_float(0x7fc00000));
  }

  template <class T>
  DEVICE void write(u32 table, u64 position, T value, bool adds) const {
    if (!task.query.exists || launch.sink.summing == FIND_LARGEST) return;
    T& result = ((T*)launch.sink.results[table])[position];
    result = flagged(adds ? result + value : value);
  }

  DEVICE void add_to_param(u64 position, f64 term) const {
    if (term != 0) add_nonzero(launch.sink.param_sums, launch.sink.summing, position, term);
  }

  DEVICE void add_lanes_to_param(u64 position, Number term) const {
    const Number sum = warp_inclusive_sum(term);
    if (lane_id() == WARP_SIZE - 1) add_to_param(position, flagged(sum));
  }

 private:
  __device__ __noinline__ static void add_nonzero(u64* sums, u32 summing, u64 position, f64 term) {
    if (summing == SUM_FLOATS) return (void)atomicAdd((f64*)sums + position, term);
    u64* const words = sums + 3 * position;
    // Magnitudes are in the order of their bits, with NaN last.
    if (summing == FIND_LARGEST)
      return (void)atomicMax(words, (u64)__double_as_longlong(term) << 1 >> 1);
    const f64 steps = term / __longlong_as_double(words[0]) * (1 << FIXED_POINT_BITS),
              whole = rint(steps);
    if (steps != steps) return;
    atomicAdd(words + 1, (u64)(i64)whole);
    atomicAdd(words + 2, (u64)(i64)rint((steps - whole) * (1 << FIXED_POINT_BITS)));
  }
};

WALK_KERNEL_OF((IS_LONG ? 2 : 8), (IS_LONG ? 2 : 4)) reduce_pairs(Launch launch) {
  Job job = {launch, Task(launch), fault_of(launch) != 0};
  run_job(job);
}
