// A thread copies a few units of up to 16 bytes.

#include "segments/index.cuh"

#if UNIT_BYTES == 16
using Unit = ulonglong2;
#elif UNIT_BYTES == 8
using Unit = u64;
#elif UNIT_BYTES == 4
using Unit = u32;
#elif UNIT_BYTES == 2
using Unit = u16;
#else
using Unit = u8;
#endif

// The same for all units of a thread, which lie a multiple of 16 bytes apart.
DEVICE Unit own_fill(const Gather& job) {
#if UNIT_BYTES == 16
  return {job.pattern[0], job.pattern[1]};
#else
  const u32 byte = threadIdx.x * UNIT_BYTES % 16;
  return (byte < 8 ? job.pattern[0] : job.pattern[1]) >> byte % 8 * 8;
#endif
}

KERNEL(THREADS) gather_rows(Gather job) {
  IndexReader index{job.index};
  const u64 first = (u64)blockIdx.x * THREADS * ITEMS + threadIdx.x;
  u64 rows[ITEMS], columns[ITEMS];
  Unit units[ITEMS];
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) {
    rows[i] = (first + i * THREADS) / job.row_units;
    columns[i] = first + i * THREADS - rows[i] * job.row_units;
  }
  index.read(rows, [&](u32 i) { return rows[i]; });
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) {
    units[i] = own_fill(job);
    if (rows[i] != NO_ROW)
      units[i] = __ldg((const Unit*)job.values + rows[i] * job.stride_units + columns[i]);
  }
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) {
    const u64 target = first + i * THREADS;
    if (target < job.index.length * job.row_units) ((Unit*)job.result)[target] = units[i];
  }
}
