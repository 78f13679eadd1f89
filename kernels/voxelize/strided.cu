// A position is an input with one of the taps that may read it. The election numbers their outputs.
// src/voxelize/kernel_map/window.rs has the same arithmetic.

constexpr bool COUNTS_POSITIONS = false;

#include "voxelize/election.cuh"
#include "voxelize/kernel_map.cuh"

// On each axis, the first tap that reads an input and its output. The tap is the size if none does.
struct alignas(32) Reach {
  Key output;
  u32 taps[3];
};

KERNEL(THREADS) enter_inputs(KernelMap job) {
  admit_next_kernel();
  const u32 row = thread_id();
  if (row >= job.input.count) return;
  const Key key = load_key(job, row);
  Reach reach = {key};
  bool is_read = true, fits = true;
#pragma unroll
  for (u32 i = 0; i < 3; ++i) {
    const Axis& axis = job.window.axes[i];
    const i64 place = (i64)key.axes[i] + axis.padding;
    const u32 rest = place - floor_divided(place, axis.stride) * axis.stride;
    const u32 tap = (u64)(rest / axis.divisor) * axis.inverse % axis.tap_step;
    const bool has_tap = rest % axis.divisor == 0 && tap < axis.size;
    const i64 first = floor_divided(place - (i64)tap * axis.dilation, axis.stride);
    const i64 last =
        first - (i64)(has_tap ? (axis.size - 1 - tap) / axis.tap_step : 0) * axis.output_step;
    reach.taps[i] = has_tap ? tap : axis.size;
    reach.output.axes[i] = first;
    is_read &= has_tap;
    fits &= first == (i32)first && last == (i32)last;
  }
  if (is_read && !fits) report_fault(job, OUTPUT_BEYOND, row);
  ((Reach*)job.records)[row] = reach;
  enter_input(job, key, row);
}

// Returns whether a position is a pair.
DEVICE bool pair_at(const KernelMap& job, u32 position, Key& output, u32& tap) {
  const Reach reach = ((const Reach*)job.records)[position / job.fan_out];
  u32 rest = position % job.fan_out, weight = 1;
  bool exists = true;
  output = reach.output;
  tap = 0;
#pragma unroll
  for (i32 i = 2; i >= 0; --i) {
    const Axis& axis = job.window.axes[i];
    const u32 step = i > 0 ? rest % axis.fan_out : rest, own = reach.taps[i] + step * axis.tap_step;
    rest /= axis.fan_out;
    exists &= own < axis.size;
    output.axes[i] = (u32)output.axes[i] - step * axis.output_step;
    tap += own * weight;
    weight *= axis.size;
  }
  return exists;
}

KERNEL(THREADS) elect_outputs(KernelMap job) {
  __shared__ TapCounts counts;
  counts.clear();
  admit_next_kernel();
  await_previous_kernel();
  for (u32 round = 0; round < ROUNDS; ++round) {
    const u32 position = blockIdx.x * TILE + round * THREADS + threadIdx.x;
    Key output;
    u32 tap;
    if (position < job.election.count && pair_at(job, position, output, tap)) {
      counts.add(job, tap, 1);
    }
  }
  counts.publish(job);
  elect(job.election, job.found, [&](u32 position, Key& output) {
    u32 tap;
    return pair_at(job, position, output, tap);
  });
}

KERNEL(RANK_BLOCK) rank_outputs(KernelMap job) {
  await_previous_kernel();
  u32 outputs;
  if (rank_bits(job.election.firsts, outputs)) job.report[OUTPUT_COUNT] = outputs;
}

KERNEL(THREADS) mark_pairs(KernelMap job) {
  admit_next_kernel();
  const u32 position = thread_id();
  const u32 slot = position < job.election.count ? job.found[position] : NONE;
  if (slot == NONE) return;
  const u32 first = bidder(job.election, *slot_at(job.election, slot));
  Key key;
  u32 tap;
  pair_at(job, position, key, tap);
  const u32 output = job.found[position] = Ranked::at(job.election.firsts, first).rank;
  toggle(pairs_of(job, tap), output);
  if (first == position) key.store(job.coords, job.batch, job.input.dims, output);
}

KERNEL(THREADS) write_pairs(KernelMap job) {
  await_previous_kernel();
  const u32 position = thread_id();
  const u32 output = position < job.election.count ? job.found[position] : NONE;
  if (output == NONE) return;
  Key key;
  u32 tap;
  pair_at(job, position, key, tap);
  write_pair(job, Ranked::at(pairs_of(job, tap), output).rank, position / job.fan_out, output);
}
