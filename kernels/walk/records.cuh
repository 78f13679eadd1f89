// The points in bucket order. src/walk/records.rs explains the layout.

#pragma once

#include "points.cuh"

struct alignas(16) Record {
  Point point;
  RealBits index;
};

DEVICE Record load_record(const DeviceRecords& records, u64 slot) {
#if REAL_BITS == 32
  const float4 all = __ldg((const float4*)records.records + slot);
  return {{all.x, all.y, all.z}, bits_of(all.w)};
#else
  const double2* halves = (const double2*)records.records + 2 * slot;
  const double2 low = __ldg(halves), high = __ldg(halves + 1);
  return {{low.x, low.y, high.x}, bits_of(high.y)};
#endif
}

DEVICE u32 load_index(const DeviceRecords& records, u32 slot) {
  return __ldg((const u32*)&((const Record*)records.records)[slot].index);
}
