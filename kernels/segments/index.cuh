#pragma once

constexpr u64 NO_ROW = ~0ull;

// Reads an index. A strict one's assertion comes at the end, so that no load waits for another.
struct IndexReader {
  const DeviceIndex& index;
  bool saw_bad = false;

  // The row at a position, or NO_ROW for padding, a bad entry and a position past the end.
  DEVICE u64 operator[](u64 position) {
    i64 row = -1;
    if (position < index.length) {
      row = index.is_wide ? __ldg((const i64*)index.entries + position)
                          : __ldg((const i32*)index.entries + position);
    }
    saw_bad |= (u64)row + 1 > index.limit;
    return (u64)row < index.limit ? row : NO_ROW;
  }

  DEVICE ~IndexReader() {
    if (saw_bad && index.is_strict) fail("index must be -1 or a row that exists");
  }
};
