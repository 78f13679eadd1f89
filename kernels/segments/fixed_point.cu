// src/segments/fixed_point/mod.rs explains the arithmetic.

#include "segments/index.cuh"

constexpr u32 TILE = RUN * THREADS;
constexpr u32 NONE = (u32)NO_ROW;

DEVICE f64 power_of_two(i32 exponent) { return __hiloint2double((exponent + 1023) << 20, 0); }

DEVICE u32* scales_of(const Sums& job, u32 row) { return job.scales + (u64)row * (CHANNELS + 1); }

struct Scale {
  u32 peak, count;

  static DEVICE Scale of(const Sums& job, u32 row, u32 channel) {
    return {scales_of(job, row)[channel], scales_of(job, row)[CHANNELS]};
  }

  DEVICE i32 term_bits() const { return 31 + __clz(max(count, 1u) - 1); }
  DEVICE i32 exponent() const { return (i32)(peak >> 23) - 126 - term_bits(); }

  DEVICE void add_term(f32 value, i64& total, i64& fractions) const {
    if (peak < INFINITY_BITS) {
      const f64 units = value * power_of_two(-exponent());
      const i64 whole = units;
      total += whole;
      if (units != whole) fractions += (i64)((units - whole) * power_of_two(term_bits()));
      return;
    }
    const f32 infinity = __uint_as_float(INFINITY_BITS);
    total += !(value < infinity) + ((i64) !(value > -infinity) << 32);
  }

  DEVICE f32 result(i64 total, i64 fractions, bool is_mean) const {
    if (peak < INFINITY_BITS) {
      const f64 units = total + fractions * power_of_two(-term_bits());
      return units * power_of_two(exponent()) / (is_mean ? max(count, 1u) : 1);
    }
    const u32 bits = !(total >> 32) ? INFINITY_BITS
                     : !(u32)total  ? INFINITY_BITS | 1u << 31
                                    : NAN_BITS;
    return __uint_as_float(bits);
  }
};

// `RUN` terms of a tile, in an order that puts a row's terms together. A scan has few voxels
// in a tile, so that saves most atomics. It need not be exact, and varies between runs.
struct Run {
  u32 rows[RUN];
  f32 values[RUN];

  // Whether this is the last of the consecutive terms of a row.
  DEVICE bool ends_at(u32 i) const {
    return rows[i] != NONE && (i == RUN - 1 || rows[i + 1] != rows[i]);
  }
};

// Calls `visit(run, channel)` so as to cover this block's tile. It reads only the call's inputs.
template <class Visit>
DEVICE void visit_runs(const Sums& job, Visit visit) {
  // A counting sort by the row's lowest bits.
  __shared__ u32 starts[TILE], sorted_rows[TILE];
  __shared__ u16 sorted_offsets[TILE];
  const u32 start = blockIdx.x / job.blocks_per_tile * TILE;
  IndexReader index{job.index};
  u32 rows[RUN], places[RUN];
  index.read(rows, [&](u32 i) { return start + i * THREADS + threadIdx.x; });
#pragma unroll
  for (u32 i = 0; i < RUN; ++i) {
    const u32 offset = i * THREADS + threadIdx.x;
    starts[offset] = 0;
    sorted_rows[offset] = NONE;
    sorted_offsets[offset] = 0;
  }
  __syncthreads();
#pragma unroll
  for (u32 i = 0; i < RUN; ++i) {
    if (rows[i] != NONE) places[i] = atomicAdd(&starts[rows[i] % TILE], 1);
  }
  __syncthreads();
  u32* const own = starts + RUN * threadIdx.x;
  u32 counts[RUN], sum = 0, unused;
#pragma unroll
  for (u32 i = 0; i < RUN; ++i) sum += counts[i] = own[i];
  sum = block_exclusive_sum(sum, unused);
#pragma unroll
  for (u32 i = 0; i < RUN; sum += counts[i++]) own[i] = sum;
  __syncthreads();
#pragma unroll
  for (u32 i = 0; i < RUN; ++i) {
    if (rows[i] == NONE) continue;
    const u32 place = starts[rows[i] % TILE] + places[i];
    sorted_rows[place] = rows[i];
    sorted_offsets[place] = i * THREADS + threadIdx.x;
  }
  __syncthreads();

  // Neighbouring lanes take a run's channels, whose atomics then share a sector.
  const bool takes_all = job.blocks_per_tile == 1;
#pragma unroll 1
  for (u32 item = threadIdx.x; item < (takes_all ? CHANNELS : 1) * THREADS; item += THREADS) {
    const u32 first = (takes_all ? item / CHANNELS : item) * RUN;
    const u32 channel = (takes_all ? item : blockIdx.x) % CHANNELS;
    Run run;
#pragma unroll
    for (u32 i = 0; i < RUN; ++i) {
      run.rows[i] = sorted_rows[first + i];
      run.values[i] = job.values[(u64)(start + sorted_offsets[first + i]) * CHANNELS + channel];
    }
    visit(run, channel);
  }
}

KERNEL(THREADS) find_scales(Sums job) {
  admit_next_kernel();
  visit_runs(job, [&](const Run& run, u32 channel) {
    await_previous_kernel();
    u32 peak = 0, count = 0;
#pragma unroll
    for (u32 i = 0; i < RUN; ++i) {
      peak = max(peak, __float_as_uint(run.values[i]) & ~(1u << 31));
      ++count;
      if (!run.ends_at(i)) continue;
      atomicMax(&scales_of(job, run.rows[i])[channel], peak);
      if (channel == 0) atomicAdd(&scales_of(job, run.rows[i])[CHANNELS], count);
      peak = count = 0;
    }
  });
}

KERNEL(THREADS) add_terms(Sums job) {
  admit_next_kernel();
  visit_runs(job, [&](const Run& run, u32 channel) {
    await_previous_kernel();
    Scale scales[RUN];
#pragma unroll
    for (u32 i = 0; i < RUN; ++i) {
      scales[i] = Scale::of(job, run.rows[i] == NONE ? 0 : run.rows[i], channel);
    }
    i64 total = 0, fractions = 0;
#pragma unroll
    for (u32 i = 0; i < RUN; ++i) {
      if (run.rows[i] != NONE) scales[i].add_term(run.values[i], total, fractions);
      if (!run.ends_at(i)) continue;
      const u64 element = (u64)run.rows[i] * CHANNELS + channel;
      atomicAdd(&job.totals[element], total);
      if (fractions) atomicAdd(&job.fractions[element], fractions);
      total = fractions = 0;
    }
  });
}

KERNEL(THREADS) write_sums(Sums job) {
  await_previous_kernel();
  const u64 element = thread_id(), row = element / CHANNELS;
  if (row >= job.index.limit) return;
  const Scale scale = Scale::of(job, row, element % CHANNELS);
  job.result[element] = scale.result(job.totals[element], job.fractions[element], job.counts);
  if (job.counts && element % CHANNELS == 0) job.counts[row] = scale.count;
}

// A stored value is the first term of its row.

// Calls `visit(element, row, channel)` for the rows that are stored, which come first.
template <class Visit>
DEVICE void visit_stored(const Sums& job, Visit visit) {
  for (u64 element = thread_id();; element += thread_count()) {
    const u64 row = element / CHANNELS;
    if (row >= job.index.limit || job.stored_rows[row] < 0) return;
    visit(element, row, element % CHANNELS);
  }
}

KERNEL(THREADS) start_from_stored(Sums job) {
  await_previous_kernel();
  admit_next_kernel();
  visit_stored(job, [&](u64 element, u32 row, u32 channel) {
    const i64 source = job.stored_sources[row];
    const f32 value = source < 0 ? 0 : job.result[source * CHANNELS + channel];
    scales_of(job, row)[channel] = __float_as_uint(value) & ~(1u << 31);
    job.totals[element] = job.fractions[element] = 0;
    if (channel == 0) scales_of(job, row)[CHANNELS] = source >= 0;
  });
}

KERNEL(THREADS) replace_stored(Sums job) {
  await_previous_kernel();
  visit_stored(job, [&](u64 element, u32 row, u32 channel) {
    f32& stored = job.result[(u64)job.stored_rows[row] * CHANNELS + channel];
    const Scale scale = Scale::of(job, row, channel);
    i64 total = job.totals[element], fractions = job.fractions[element];
    if (job.stored_sources[row] >= 0) scale.add_term(stored, total, fractions);
    stored = scale.result(total, fractions, false);
  });
}
