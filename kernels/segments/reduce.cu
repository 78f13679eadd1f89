// src/segments/reduce.rs explains the order of the sums. A thread takes WIDTH channels of a row.

#include "segments/index.cuh"
#include "segments/rows.cuh"
#include "segments/values.cuh"

constexpr bool IS_WEIGHTED = REDUCTION == WEIGHTED,
               IS_EXTREME = REDUCTION == MAX || REDUCTION == MIN;
// The terms whose loads are in flight together.
constexpr u32 BATCH = WIDTH == 1 || IS_WEIGHTED ? 8 : 4;

template <class Sum>
struct Total {
  Sum value = 0;

  DEVICE void add(Value term, u32) { value += term; }
  DEVICE void add(const Total& later) { value += later.value; }
  DEVICE i32 source() const { return 0; }
};

struct Extreme {
  Value value = 0;
  i32 from = -1;

  DEVICE void add(Value term, u32 source) {
    const bool beats = REDUCTION == MAX ? term > value : term < value;
    if (from < 0 || beats || (term != term && value == value)) value = term, from = source;
  }

  DEVICE void add(const Extreme& later) {
    if (later.from >= 0) add(later.value, later.from);
  }

  DEVICE i32 source() const { return from; }
};

using Sum = Pick<IS_WEIGHTED, Value, Wide>::Type;
using Partial = Array<Pick<IS_EXTREME, Extreme, Total<Sum>>::Type, WIDTH>;

DEVICE bool is_sorted(const DeviceTerms& terms) { return !IS_WEIGHTED || terms.groups.ids; }

DEVICE Range positions_of(const DeviceTerms& terms, u32 row) {
  if (!is_sorted(terms)) return pairs_of(terms.rows, row);
  return {terms.groups.starts[row], terms.groups.starts[row + 1]};
}

DEVICE Partial reduce_range(const Reduce& job, u64 begin, u32 length, u64 unit) {
  const DeviceTerms& terms = job.terms;
  IndexReader index{terms.index};
  Partial all;
  for (u32 done = 0; done < length; done += BATCH) {
    u64 sources[BATCH];
    Value weights[BATCH];
    Channels<Value> values[BATCH];
#pragma unroll
    for (u32 i = 0; i < BATCH; ++i) {
      const u64 position = begin + min(done + i, length - 1);
      sources[i] = is_sorted(terms) ? __ldg(terms.groups.ids + position) : position;
    }
#pragma unroll
    for (u32 i = 0; i < BATCH; ++i) {
      weights[i] =
          IS_WEIGHTED && terms.weights ? __ldg((const Value*)terms.weights + sources[i]) : 1;
    }
    if (IS_WEIGHTED && terms.index.entries) {
      index.read(sources, [&](u32 i) { return sources[i]; });
    } else if (IS_WEIGHTED) {
#pragma unroll
      for (u32 i = 0; i < BATCH; ++i) sources[i] = (u32)sources[i] / terms.pairs_per_source;
    }
#pragma unroll
    for (u32 i = 0; i < BATCH; ++i) {
      if (done + i >= length) sources[i] = NO_ROW;
      if (sources[i] != NO_ROW)
        values[i] = load_channels<Value>(job.values, sources[i] * job.units + unit);
    }
#pragma unroll
    for (u32 i = 0; i < BATCH; ++i) {
      if (sources[i] == NO_ROW) continue;
#pragma unroll
      for (u32 c = 0; c < WIDTH; ++c) {
        all[c].add(IS_WEIGHTED ? weights[i] * values[i][c] : values[i][c], sources[i]);
      }
    }
  }
  return all;
}

// A full group holds exactly one position that is GROUP - 1 modulo GROUP, which numbers it.
KERNEL(THREADS) reduce_groups(Reduce job) {
  const u64 group = thread_id() / job.units, position = group * GROUP + GROUP - 1;
  if (group >= job.groups) return;
  const DeviceTerms& terms = job.terms;
  const u32 row = is_sorted(terms) ? terms.groups.rows[position] : row_of(terms.rows, position);
  if (row == terms.rows.count) return;
  const Range range = positions_of(terms, row);
  const u64 begin = position - (position - range.begin) % GROUP;
  if (position < range.begin || begin + GROUP > range.end) return;
  ((Partial*)job.partials)[thread_id()] =
      reduce_range(job, begin, GROUP, thread_id() - group * job.units);
}

KERNEL(THREADS) reduce_rows(Reduce job) {
  if (IS_WEIGHTED) assert_splits(job.terms.rows);
  const u64 row = thread_id() / job.units, unit = thread_id() - row * job.units;
  if (row >= job.terms.rows.count) return;
  const Range range = positions_of(job.terms, row);
  const u64 count = range.end - range.begin;
  const Partial rest = reduce_range(job, range.end - count % GROUP, count % GROUP, unit);
  const Partial* partials = (const Partial*)job.partials + range.begin / GROUP * job.units + unit;
  Partial all;
#pragma unroll 4
  for (u64 group = 0; group < count / GROUP; ++group) {
#pragma unroll
    for (u32 c = 0; c < WIDTH; ++c) all[c].add(partials[group * job.units][c]);
  }

  Channels<Value> result;
  Channels<i32> sources;
#pragma unroll
  for (u32 c = 0; c < WIDTH; ++c) {
    all[c].add(rest[c]);
    if (REDUCTION == MEAN) all[c].value /= max(count, 1ull);
    result[c] = all[c].value;
    sources[c] = all[c].source();
  }
  ((Channels<Value>*)job.result)[thread_id()] = result;
  if (IS_EXTREME) ((Channels<i32>*)job.detail)[thread_id()] = sources;
  if (REDUCTION == MEAN && unit == 0) job.detail[row] = count;
}
