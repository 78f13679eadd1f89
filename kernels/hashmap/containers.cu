// The kernels of src/hashmap/containers. None depends on the backend or the key format.

// Whether there is a key at a position, and the mask leaves it in.
template <class Job>
DEVICE bool counts(const Job& job, u32 position) {
  return position < job.count && (!job.wanted || job.wanted[position]);
}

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

KERNEL(THREADS) look_for_refused(const CountRefused job) {
  bool any = false;
#pragma unroll 8
  for (u32 position = thread_id(); position < job.count; position += thread_count()) {
    any |= __ldg(job.indices + position) < 0 && counts(job, position);
  }
  if (any) *job.any_refused = 1;
}

KERNEL(THREADS) clear_if_refused(const CountRefused job) {
  if (!*job.any_refused) return;
  for (u32 slot = thread_id(); slot < job.slot_count; slot += thread_count()) job.slots[slot] = 0;
}

KERNEL(THREADS) count_refused(const CountRefused job) {
  if (thread_id() == 0) atomicAdd(job.needed, job.header[HIGH_WATER] - job.header[FREE_COUNT]);
  if (job.any_refused && !*job.any_refused) return;
  u32 own = 0, added;
  for (u32 position = thread_id(); position < job.count; position += thread_count()) {
    own += job.indices[position] < 0 && counts(job, position) && add_position(job, position);
  }
  block_exclusive_sum(own, added);
  if (threadIdx.x != 0 || added == 0) return;
  atomicAdd(job.needed, added);
  const bool first_block = atomicAdd(job.distinct, added) == 0;
  if (first_block && job.header[REFUSALS] > 0) --job.header[REFUSALS];
}

// Numbering the distinct rows of a batch, in two passes.

constexpr u32 NONE = ~0u;

// Returns whether this thread was the one to take the row's slot.
DEVICE bool claim_slot(const NumberRows& job, u32 row, u32& slot) {
  slot = job.slot_count == job.capacity ? row : __umulhi(row * MIX_ROW, job.slot_count);
  for (;; slot = slot + 1 < job.slot_count ? slot + 1 : 0) {
    // A stale zero is harmless, and reading first spares most repeats the atomic.
    u32 held = __ldca(job.slots + slot);
    if (held == 0) held = atomicCAS(job.slots + slot, 0, row + 1);
    if (held == 0 || held == row + 1) return held == 0;
  }
}

KERNEL(THREADS) claim_rows(const NumberRows job) {
  __shared__ u32 first_number;
  admit_next_kernel();
  const u32 position = thread_id();
  u32 row = NONE, slot = NONE;
  const bool is_wanted = counts(job, position);
  if (is_wanted) row = job.indices[position];
  await_previous_kernel();
  if (is_wanted && row >= job.capacity) *job.refused = 1;
  // Of a warp's keys with one row, the first goes for its slot.
  const u32 leader = __ffs(__match_any_sync(FULL_WARP, row)) - 1;
  const bool claims = row < job.capacity && lane_id() == leader && claim_slot(job, row, slot);
  slot = __shfl_sync(FULL_WARP, slot, leader);
  if (position < job.count) job.numbers[position] = slot;

  u32 total;
  const u32 rank = block_exclusive_sum<u32>(claims, total);
  if (threadIdx.x == 0 && total) first_number = atomicAdd(job.used, total);
  __syncthreads();
  if (!claims) return;
  const u32 number = job.slot_numbers[slot] = first_number + rank;
  job.rows[number] = job.old_rows[number] = row;
}

KERNEL(THREADS) number_rows(const NumberRows job) {
  admit_next_kernel();
  await_previous_kernel();
  const u32 position = thread_id();
  if (position >= job.count) return;
  const bool refused = *job.refused;
  if (position < job.capacity && (refused || position >= *job.used)) {
    job.rows[position] = job.old_rows[position] = NONE;
  }
  const u32 slot = job.numbers[position];
  const u32 number = job.numbers[position] =
      refused || slot == NONE ? NONE : job.slot_numbers[slot];
  if (number != NONE && job.inserted && job.inserted[position]) job.old_rows[number] = NONE;
}

// Finding the last occurrence of each row, in three passes.

KERNEL(THREADS) reset_latest(const Occurrences job) {
  const u32 position = thread_id();
  if (!counts(job, position)) return;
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
  if (!counts(job, position)) return;
  u32* latest = job.latest + job.indices[position];
  if (*(volatile u32*)latest < position) atomicMax(latest, position);
}

KERNEL(THREADS) mark_latest(const Occurrences job) {
  const u32 position = thread_id();
  if (position >= job.count) return;
  job.last[position] =
      !*job.refused && counts(job, position) && job.latest[job.indices[position]] == position;
}
