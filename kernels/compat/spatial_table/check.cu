// Checks a table against its points. `check_on_cpu` in src/compat/spatial_table/search.rs is the
// same.

#include "walk/records.cuh"
#include "compat/spatial_table/layout.cuh"

DEVICE u64 fingerprint(u32 index) {
  const u64 spread = index * 0x9e3779b97f4a7c15ull;
  return (spread ^ spread >> 29) * (spread | 1);
}

KERNEL(CHECK_THREADS) check_table(CheckTable check) {
  const DeviceTable& table = check.table;
  const u32 count = check.records.count, buckets = table.items.bucket_count;
  const u32* splits = table.cell_splits;
  u64 faults = 0, balance = 0;
  for (u32 k = thread_id(); k <= buckets; k += thread_count()) {
    const bool rises = k == 0 ? splits[k] == 0 : splits[k - 1] <= splits[k];
    if (!rises || (k == buckets && splits[k] != count)) faults |= BAD_SPLITS;
  }
  for (u32 slot = thread_id(); slot < count; slot += thread_count()) {
    const Record record = load_record(check.records, slot);
    const u32 index = record.index;
    balance += fingerprint(index) - fingerprint(slot);
    if (index >= count) {
      faults |= BAD_INDEX;
    } else if (is_finite(record.point)) {
      const u32 bucket =
          buckets_of(table.items, index).of_point(record.point, table.cells_per_unit);
      if (slot < splits[bucket] || slot >= splits[bucket + 1]) faults |= MISPLACED;
    }
  }
  if (faults) atomicOr(&table.findings[0], faults);
  u64 of_block;
  block_exclusive_sum(balance, of_block);
  if (threadIdx.x == 0) atomicAdd(&table.findings[1], of_block);
}
