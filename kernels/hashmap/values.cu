// Copies values, or zeros, to rows of a buffer, in units of up to 16 bytes.

template <class Unit>
DEVICE void store_row(const StoreRows& job, u64 row, u64 position, u64 unit) {
  Unit* const target = (Unit*)job.buffer + row * job.row_units;
  const Unit* const source = (const Unit*)job.values + position * job.row_units;
  for (; unit < job.row_units; unit += job.row_threads) {
    target[unit] = job.values ? source[unit] : Unit{};
  }
}

KERNEL(256) store_rows(const StoreRows job) {
  const u64 position = thread_id() / job.row_threads;
  if (position >= job.count || !job.mask[position]) return;
  const u32 row = job.indices[position];
  if (row >= job.capacity || (i32)row < 0) return;
  const u64 unit = thread_id() - position * job.row_threads;
  switch (job.unit_bytes) {
    case 16: return store_row<uint4>(job, row, position, unit);
    case 8: return store_row<u64>(job, row, position, unit);
    case 4: return store_row<u32>(job, row, position, unit);
    case 2: return store_row<u16>(job, row, position, unit);
    default: return store_row<u8>(job, row, position, unit);
  }
}
