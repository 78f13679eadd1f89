#pragma once

constexpr u64 NO_ROW = ~0ull;

// Reads an index. A strict one's assertion comes at the end, so that no load waits for another.
struct IndexReader {
  const DeviceIndex& index;
  bool saw_bad = false;

  // The row at `position_of(i)` for each `i`, or NO_ROW for padding, a bad entry and a position
  // past the end. The loads are in flight together.
  template <class Row, u32 N, class PositionOf>
  DEVICE void read(Row (&rows)[N], PositionOf position_of) {
    if (index.is_wide) read_as<i64>(rows, position_of);
    else read_as<i32>(rows, position_of);
  }

  DEVICE u64 operator[](u64 position) {
    u64 row[1];
    read(row, [&](u32) { return position; });
    return row[0];
  }

  template <class Entry, class Row, u32 N, class PositionOf>
  DEVICE void read_as(Row (&rows)[N], PositionOf position_of) {
    Entry entries[N];
#pragma unroll
    for (u32 i = 0; i < N; ++i) {
      const u64 position = position_of(i);
      entries[i] = position < index.length ? __ldg((const Entry*)index.entries + position) : -1;
    }
#pragma unroll
    for (u32 i = 0; i < N; ++i) {
      const u64 row = (i64)entries[i];
      saw_bad |= row + 1 > index.limit;
      rows[i] = row < index.limit ? row : NO_ROW;
    }
  }

  DEVICE ~IndexReader() {
    if (saw_bad && index.is_strict) fail("index must be -1 or a row that exists");
  }
};
