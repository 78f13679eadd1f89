// For a space in which a query looks only from where it is. See walk/visit.cuh.

#pragma once

#include "walk/query.cuh"

DEVICE u64 fault_of(const Space&) { return 0; }

struct Views {
  DEVICE Views(const Space&, u32) {}
  DEVICE u32 count() const { return 1; }
  DEVICE void look(u32, Query&) const {}
  DEVICE Real measure_to(u32, u32) const { return 0; }
  DEVICE Array<i32, 3> shift_to(u32, u32) const { return {}; }
  DEVICE i32 shift(u32, u32) const { return 0; }
};
