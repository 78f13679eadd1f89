// The index heap: a high-water mark, and a stack of the rows freed below it.

#pragma once

constexpr u32 NO_ROW = 0xffffffffu;
// In place of a row: the lookup is not finished.
constexpr u32 DEFERRED = NO_ROW - 1;

DEVICE u32* free_rows(const Job& job) { return job.header + HEADER_WORDS; }

// The heap as the call found it, with its counts clamped in case the table is damaged.
struct Heap {
  u32 high_water, free_count, marks;

  static DEVICE Heap read(const Job& job) {
    const u32 high_water = min(job.header[HIGH_WATER], job.capacity);
    return {high_water, min(job.header[FREE_COUNT], high_water), min(job.header[MARKS], MAX_MARKS)};
  }

  // How many more keys fit.
  DEVICE u32 room(const Job& job) const { return job.capacity - high_water + free_count; }

  // The row of a batch's `rank`-th new key: freed rows first, the last freed on top.
  DEVICE u32 row_for(const Job& job, u32 rank) const {
    if (rank >= free_count) return high_water + (rank - free_count);
    return min(free_rows(job)[free_count - 1 - rank], high_water - 1);
  }

  // Takes rows for `count` new keys, or counts a refusal.
  DEVICE void take(const Job& job, u32 count) const {
    if (count > room(job)) {
      job.header[REFUSALS] = min(job.header[REFUSALS], 0x7ffffffeu) + 1;
      return;
    }
    const u32 reused = min(count, free_count);
    job.header[FREE_COUNT] = free_count - reused;
    job.header[HIGH_WATER] = high_water + count - reused;
  }

  DEVICE bool runs_out_of_marks(const Job& job) const { return marks + job.count > MAX_MARKS; }

  // Makes room on the stack for `count` rows, which `push` then writes.
  DEVICE void give_back(const Job& job, u32 count) const {
    job.header[FREE_COUNT] = min(free_count + count, high_water);
    job.header[MARKS] = runs_out_of_marks(job) ? 0 : marks + job.count;
  }

  DEVICE void push(const Job& job, u32 rank, u32 row) const {
    if (free_count + rank < job.capacity) free_rows(job)[free_count + rank] = row;
  }
};
