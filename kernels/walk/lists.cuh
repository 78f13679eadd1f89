// The rows of a list. Before they are sorted they hold slots, unless there are views.

#pragma once

#include "walk/outcome.cuh"
#include "walk/query.cuh"

DEVICE void store_entry(const DeviceLists& lists, u64 place, u32 index, u32 view) {
  if (lists.is_int64) ((u64*)lists.index)[place] = (u64)view << 32 | index;
  else lists.index[place] = index;
}

DEVICE u64 load_entry(const DeviceLists& lists, u64 place) {
  return HAS_VIEWS ? ((const u64*)lists.index)[place] : lists.index[place << lists.is_int64];
}
