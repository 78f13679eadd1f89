// Copies values, or zeros, to rows of a buffer, a thread for each unit of up to 16 bytes.

template <class Unit>
DEVICE void store_unit(const StoreRows& job, u64 target, u64 source) {
  ((Unit*)job.buffer)[target] = job.values ? ((const Unit*)job.values)[source] : Unit{};
}

KERNEL(256) store_rows(const StoreRows job) {
  const u64 source = thread_id();
  if (source >= job.unit_count) return;
  const u64 position = source / job.row_units;
  if (!job.mask[position]) return;
  const u32 row = job.indices[position];
  if (row >= job.capacity || (i32)row < 0) return;
  const u64 target = row * job.row_units + (source - position * job.row_units);
  switch (job.unit_bytes) {
    case 16: return store_unit<uint4>(job, target, source);
    case 8: return store_unit<u64>(job, target, source);
    case 4: return store_unit<u32>(job, target, source);
    case 2: return store_unit<u16>(job, target, source);
    default: return store_unit<u8>(job, target, source);
  }
}
