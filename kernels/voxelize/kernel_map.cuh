// What both kinds of kernel map share: the table of inputs, the counts and the bitmap of pairs.

#pragma once

#include "ranking.cuh"
#include "voxelize/input.cuh"

DEVICE void report_fault(const KernelMap& job, u32 fault, u32 row) {
  atomicMax(job.report + fault, ~row);
}

DEVICE u32 tap_count(const KernelMap& job) {
  return job.window.axes[0].size * job.window.axes[1].size * job.window.axes[2].size;
}

// Reports a key that does not fit, after which no result is read.
DEVICE Key load_key(const KernelMap& job, u32 row) {
  const i64 item = load_item(job.input, row);
  Key key = {{}, (i32)item};
  bool fits = item == key.item;
#pragma unroll
  for (u32 axis = 0; axis < 3; ++axis) {
    const Coordinate coordinate = load_coordinate(job.input, row, axis);
    key.axes[axis] = coordinate;
    fits &= key.axes[axis] == coordinate;
  }
  if (!fits) report_fault(job, INPUT_BEYOND, row);
  return key;
}

// The slots that a key tries, and what it leaves in one: its row above a fingerprint.
struct InputProbe {
  const KernelMap& job;
  u32 slot, print;

  DEVICE InputProbe(const KernelMap& job, const Key& key) : job(job) {
    const u64 hash = key.hash();
    slot = __umulhi(hash >> 32, job.slot_count);
    print = (u32)hash & ((1u << job.print_bits) - 1);
  }

  DEVICE void advance() { slot = slot + 1 < job.slot_count ? slot + 1 : 0; }
  DEVICE u32 entry(u32 row) const { return (row + 1) << job.print_bits | print; }
  DEVICE u32 row_in(u32 held) const { return (held >> job.print_bits) - 1; }
  DEVICE bool may_match(u32 held) const { return held == entry(row_in(held)); }
};

// Of equal keys the lowest row stays, so the next lowest is the first that is reported.
DEVICE void enter_input(const KernelMap& job, const Key& key, u32 row) {
  for (InputProbe probe(job, key);; probe.advance()) {
    const u32 held = atomicCAS(job.slots + probe.slot, 0, probe.entry(row));
    if (held == 0) return;
    if (probe.may_match(held) && load_key(job, probe.row_in(held)) == key) {
      const u32 rival = probe.row_in(atomicMin(job.slots + probe.slot, probe.entry(row)));
      return report_fault(job, REPEATED, max(rival, row));
    }
  }
}

// A block's counts of pairs, in shared memory. All threads call `clear` and `publish`.
struct TapCounts {
  static constexpr u32 HELD = THREADS;
  u32 counts[HELD];

  DEVICE void clear() {
    counts[threadIdx.x] = 0;
    __syncthreads();
  }

  DEVICE void add(const KernelMap& job, u32 tap, u32 count) {
    if (tap < HELD)
      atomicAdd(counts + tap, count);
    else
      atomicAdd(job.report + COUNTS + tap, count);
  }

  DEVICE void publish(const KernelMap& job) {
    __syncthreads();
    if (counts[threadIdx.x]) atomicAdd(job.report + COUNTS + threadIdx.x, counts[threadIdx.x]);
  }
};

// One tap's part of the bitmap. Its ranks count the pairs of earlier taps too.
DEVICE Ranking pairs_of(const KernelMap& job, u32 tap) {
  return {job.pairs.words + 2 * (u64)tap * job.tap_words};
}

DEVICE void write_pair(const KernelMap& job, u32 place, u32 input, u32 output) {
  job.inputs[place] = input;
  job.outputs[place] = output;
}

KERNEL(RANK_BLOCK) rank_pairs(KernelMap job) {
  admit_next_kernel();
  await_previous_kernel();
  u32 total;
  rank_bits(job.pairs, total);
}
