// src/hashmap/containers/random_rows.rs draws the same numbers.

DEVICE u64 mix(u64 hash, u64 part) {
  hash = (hash ^ part) + STEP;
  hash = (hash ^ hash >> 30) * MIX_FIRST;
  hash = (hash ^ hash >> 27) * MIX_SECOND;
  return hash ^ hash >> 31;
}

DEVICE f64 normal(u64 key_hash, u64 column) {
  const auto uniform = [&](u64 part) { return ((mix(key_hash, part) >> 11) + 1) * 0x1p-53; };
  return sqrt(-2 * log(uniform(2 * column))) * cospi(2 * uniform(2 * column + 1));
}

DEVICE u64 hash_of_key(const RandomRows& job, u64 row) {
  u64 hash = mix(0, job.seed);
  for (u64 i = row * job.key_dim; i < (row + 1) * job.key_dim; ++i) {
    hash = mix(hash, job.element_bytes == 2   ? ((const i16*)job.keys)[i]
                     : job.element_bytes == 4 ? ((const i32*)job.keys)[i]
                                              : ((const i64*)job.keys)[i]);
  }
  return hash;
}

// Half types are rounded through float32, as torch does.
DEVICE void store(const RandomRows& job, u64 element, f64 value) {
  const u32 bits = __float_as_uint(value);
  u16 half = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  if (job.dtype == 2) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"((f32)value));
  if (job.dtype == 0)
    ((f32*)job.weight)[element] = value;
  else if (job.dtype == 1)
    ((f64*)job.weight)[element] = value;
  else
    ((u16*)job.weight)[element] = half;
}

// Few keys are new, so a block lists its own and then shares out their columns.
KERNEL(THREADS) draw_rows(const RandomRows job) {
  __shared__ u64 hashes[THREADS];
  __shared__ u32 rows[THREADS];
  const u32 position = thread_id();
  const u64 row = position < job.count && job.inserted[position] ? job.indices[position] : -1;
  u32 count;
  const u32 place = block_exclusive_sum<u32>(row < job.capacity, count);
  if (row < job.capacity) {
    rows[place] = row;
    hashes[place] = hash_of_key(job, row);
  }
  __syncthreads();
  for (u64 item = threadIdx.x; item < count * job.columns; item += THREADS) {
    const u64 key = item / job.columns, column = item - key * job.columns;
    store(job, rows[key] * job.columns + column, job.std * normal(hashes[key], column));
  }
}
