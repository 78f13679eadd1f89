// The kernels of src/hashmap/containers. None depends on the backend or the key format.

// Counting the distinct keys of a refused batch, as `PositionSet` does in growth.rs.

DEVICE bool add_position(const CountRefused& job, u32 position) {
  const u16* key = job.pieces + (u64)position * job.key_pieces;
  u64 hash = MIX_PIECE;
  for (u32 i = 0; i < job.key_pieces; ++i) hash = (hash ^ (hash >> 32) ^ key[i]) * MIX_PIECE;
  // There are twice as many slots as keys, so the probe ends.
  for (u32 slot = __umulhi(hash >> 32, job.slot_count);; slot = (slot + 1) % job.slot_count) {
    // Reading first spares copies of one key their queue at the atomic.
    u32 held = ((volatile u32*)job.slots)[slot];
    if (held == 0) held = atomicCAS(job.slots + slot, 0, position + 1);
    if (held == 0) return true;
    const u16* other = job.pieces + (u64)(held - 1) * job.key_pieces;
    bool equal = true;
    for (u32 i = 0; i < job.key_pieces; ++i) equal &= key[i] == other[i];
    if (equal) return false;
  }
}

KERNEL(THREADS) count_refused(const CountRefused job) {
  const u32 position = thread_id();
  if (position == 0) atomicAdd(job.needed, job.header[HIGH_WATER] - job.header[FREE_COUNT]);
  const bool refused = position < job.count && job.indices[position] < 0;
  const u32 added = __syncthreads_count(refused && add_position(job, position));
  if (threadIdx.x != 0 || added == 0) return;
  atomicAdd(job.needed, added);
  const bool first_block = atomicAdd(job.distinct, added) == 0;
  if (first_block && job.header[REFUSALS] > 0) --job.header[REFUSALS];
}

// Finding the last occurrence of each row, in three passes.

KERNEL(THREADS) reset_latest(const Occurrences job) {
  const u32 position = thread_id();
  if (position >= job.count) return;
  const u32 row = job.indices[position];
  if (row < job.capacity) {
    job.latest[row] = 0;
  } else {
    *job.refused = 1;
  }
}

KERNEL(THREADS) raise_latest(const Occurrences job) {
  if (thread_id() >= job.count || *job.refused) return;
  // From the end, so that most repeats see a later position and need no atomic.
  const u32 position = job.count - 1 - thread_id();
  u32* latest = job.latest + job.indices[position];
  if (*(volatile u32*)latest < position) atomicMax(latest, position);
}

KERNEL(THREADS) mark_latest(const Occurrences job) {
  const u32 position = thread_id();
  if (position >= job.count) return;
  job.last[position] = !*job.refused && job.latest[job.indices[position]] == position;
}
