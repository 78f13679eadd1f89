// A space of more than three axes. See walk/visit.cuh, and src/compat/first_within.rs.

#pragma once

#include "walk/one_view.cuh"

DEVICE bool confirm(const DeviceWalk& walk, const Space& columns, const Query& query,
                    const Record& record) {
  const Real* ours = (const Real*)columns.of_queries + query.index * columns.width;
  const Real* theirs = (const Real*)columns.of_points + (u32)record.index * columns.width;
  Real squared = measure(record.point, query.point);
  for (u64 axis = 0; axis < columns.width && squared <= (Real)walk.limit; ++axis) {
    const Real apart = theirs[axis] - ours[axis];
    squared += apart * apart;
  }
  return squared <= (Real)walk.limit;
}
