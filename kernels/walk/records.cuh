// The points in bucket order. src/walk/records.rs explains the layout.

#pragma once

#include "points.cuh"

struct alignas(16) Record {
  Point point;
  RealBits index;
};

DEVICE Record load_record(const DeviceRecords& records, u64 slot) {
#if REAL_BITS == 32
  const float4* const address = (const float4*)records.records + slot;
#if __CUDA_ARCH__ >= 800
  // Records are read in runs, so the cache fetches the following ones too.
  float4 all;
  asm("ld.global.nc.L2::256B.v4.f32 {%0, %1, %2, %3}, [%4];"
      : "=f"(all.x), "=f"(all.y), "=f"(all.z), "=f"(all.w)
      : "l"(address));
#else
  const float4 all = __ldg(address);
#endif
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

// Of 1 to 32 slots.
DEVICE void prefetch_slots(const DeviceRecords& records, u32 begin, u32 length) {
  const Record* const first = (const Record*)records.records + begin;
  prefetch(first), prefetch(first + length / 2), prefetch(first + length - 1);
}
