// Finding the first occurrence of each key, and its rank among the first occurrences.
//
// A key that takes the lead toggles its bit, and whoever displaces it toggles that bit again.
// Toggles commute, so the bits left are the winners', and no slot is read a second time.

// What the threads of one call share. It starts as zeros.
struct Control {
  // Written by the ranking, for the commit.
  Heap heap;
  u32 winner_count;
  u32 blocks_ranked;
  // Set once a key has found no room anywhere, so that no other key looks.
  u32 full;
  // The flat backend's count of claimed slots.
  u32 claims;
  // The slab allocator's.
  u32 attempts_begun, attempts_ended;
};
static_assert(sizeof(Control) <= 4 * CONTROL_WORDS);

DEVICE Control* control(const Job& job) { return (Control*)job.control; }

// Reads a word that other blocks change during this kernel.
DEVICE u32 read_latest(const u32* word) { return *(const volatile u32*)word; }

enum class Pass { Find, Insert, Erase };

// What became of a key's bid for its slot.
struct Outcome {
  // As in src/hashmap/scratch.rs: a present key's row, NO_SLOT, REPEAT, or HOLDER plus the slot.
  u32 record;
  // For a repeat, the position that it found in the slot. For the holder in an erase, the row.
  u32 rival;

  static DEVICE Outcome no_slot() { return {NO_SLOT, 0}; }
  static DEVICE Outcome present(u32 row) { return {row, 0}; }
  static DEVICE Outcome holder(u32 slot, u32 row = 0) { return {HOLDER + slot, row}; }
  static DEVICE Outcome repeat(u32 position) { return {REPEAT, position}; }
};

// A tile is the keys of one block in the first or last pass: `ROUNDS` for each thread.
constexpr u32 TILE = ROUNDS * THREADS;
static_assert(TILE <= MAX_TILE);

DEVICE u32 tile_start() { return blockIdx.x * TILE; }
DEVICE u32 tile_offset(u32 round) { return round * THREADS + threadIdx.x; }

// Links a repeat to its rival, or the rival to it. Returns whether the key is now in the lead.
DEVICE bool enter(const Job& job, u32 position, Outcome outcome) {
  if (outcome.record != REPEAT) return outcome.record >= HOLDER;
  if (outcome.rival <= position) {
    job.links[position] = outcome.rival;
    return false;
  }
  if (outcome.rival < job.count) {
    job.links[outcome.rival] = position;
    atomicXor(&job.ranks[2 * (outcome.rival / 32)], 1u << outcome.rival % 32);
  }
  return true;
}

// For each of this thread's keys, the offset in the tile of the occurrence that bids for it: an
// earlier one or itself. A scan repeats each key many times in a tile, and those would all contend
// for one slot. The filter may miss a repeat, which then just bids too.
DEVICE void choose_bidders(const Job& job, u32 (&cells)[2 * TILE], u32 (&bidders)[ROUNDS]) {
  constexpr u32 PRINT_BITS = 20, PRINT_MASK = (1u << PRINT_BITS) - 1;
  static_assert(TILE <= 1u << (32 - PRINT_BITS));
  u32 prints[ROUNDS];
#pragma unroll
  for (u32 round = 0; round < ROUNDS; ++round) {
    prints[round] = probe_at(job, tile_start() + tile_offset(round)).tag * MIX_FINGERPRINT;
    cells[tile_offset(round)] = cells[TILE + tile_offset(round)] = ~0u;
  }
  __syncthreads();
#pragma unroll
  for (u32 round = 0; round < ROUNDS; ++round) {
    const u32 print = prints[round];
    atomicMin(&cells[__umulhi(print, 2 * TILE)], tile_offset(round) << PRINT_BITS | (print & PRINT_MASK));
  }
  __syncthreads();
#pragma unroll
  for (u32 round = 0; round < ROUNDS; ++round) {
    const u32 cell = cells[__umulhi(prints[round], 2 * TILE)];
    const u32 own = tile_start() + tile_offset(round), first = tile_start() + (cell >> PRINT_BITS);
    const bool repeats = first < own && own < job.count && !((cell ^ prints[round]) & PRINT_MASK) &&
                         Key::load(job.keys, own) == Key::load(job.keys, first);
    bidders[round] = (repeats ? first : own) - tile_start();
  }
}

// The first pass for one tile. Whole warps call `bid(active, probe, position)`.
template <class Bid>
DEVICE void elect(const Job& job, Bid bid) {
  // The filter's cells, then each bidder's record and whether it leads.
  __shared__ u32 cells[2 * TILE];
  __shared__ u16 queue[TILE];
  __shared__ u32 queue_length;
  if (threadIdx.x == 0) queue_length = 0;
  u32 bidders[ROUNDS];
  choose_bidders(job, cells, bidders);

  // The bidders are packed, so that each warp waits for memory with all its lanes.
#pragma unroll
  for (u32 round = 0; round < ROUNDS; ++round) {
    const u32 offset = tile_offset(round);
    const bool bids = bidders[round] == offset && tile_start() + offset < job.count;
    const u32 lanes = __ballot_sync(FULL_WARP, bids);
    u32 start = 0;
    if (lane_id() == 0) start = atomicAdd(&queue_length, __popc(lanes));
    start = __shfl_sync(FULL_WARP, start, 0);
    if (bids) queue[start + __popc(lanes & lanes_below())] = offset;
  }
  __syncthreads();
#pragma unroll 1
  for (u32 place = threadIdx.x; place - lane_id() < queue_length; place += THREADS) {
    const bool active = place < queue_length;
    const u32 offset = active ? queue[place] : 0, position = tile_start() + offset;
    const Outcome outcome = bid(active, probe_at(job, position), position);
    if (active) {
      cells[offset] = outcome.record;
      cells[TILE + offset] = enter(job, position, outcome);
    }
  }
  __syncthreads();

#pragma unroll
  for (u32 round = 0; round < ROUNDS; ++round) {
    const u32 offset = tile_offset(round), position = tile_start() + offset;
    const u32 distance = offset - bidders[round];
    const bool in_range = position < job.count;
    const u32 leads = __ballot_sync(FULL_WARP, in_range && !distance && cells[TILE + offset]);
    if (lane_id() == 0 && leads) atomicXor(&job.ranks[2 * (position / 32)], leads);
    if (!in_range) continue;
    const u32 record = cells[bidders[round]];
    job.indices[position] = distance && record > NO_SLOT ? REPEAT + distance : record;
  }
}

// The second pass: each block ranks its own words, and the last to finish sums the blocks.
// Returns true in one thread, once `winner_count` and `heap` are written.
DEVICE bool rank_winners(const Job& job) {
  const u32 word = thread_id();
  const bool in_range = word < (job.count + 31) / 32;
  u32 block_total;
  const u32 before =
      block_exclusive_sum<u32>(in_range ? __popc(job.ranks[2 * word]) : 0, block_total);
  if (in_range) job.ranks[2 * word + 1] = before;

  bool is_last = false;
  if (threadIdx.x == 0) {
    job.block_ranks[blockIdx.x] = block_total;
    __threadfence();
    is_last = atomicAdd(&control(job)->blocks_ranked, 1) == gridDim.x - 1;
    __threadfence();
  }
  if (!__syncthreads_or(is_last)) return false;

  u32 total = 0;
  for (u32 start = 0; start < gridDim.x; start += RANK_BLOCK) {
    const u32 block = start + threadIdx.x;
    const u32 count = block < gridDim.x ? read_latest(&job.block_ranks[block]) : 0;
    u32 added;
    const u32 earlier = block_exclusive_sum(count, added);
    if (block < gridDim.x) job.block_ranks[block] = total + earlier;
    total += added;
  }
  if (threadIdx.x != 0) return false;
  control(job)->winner_count = total;
  control(job)->heap = Heap::read(job);
  return true;
}

DEVICE bool won(const Job& job, u32 position) {
  return __ldg(&job.ranks[2 * (position / 32)]) >> position % 32 & 1;
}

// The first occurrence of a key. Its position is NO_ROW if a damaged slot broke the links to it.
struct Winner {
  u32 position, rank;

  static DEVICE Winner of(const Job& job, u32 position) {
    while (position < job.count) {
      const uint2 word = __ldg((const uint2*)job.ranks + position / 32);
      const u32 up_to_own = word.x << (31 - position % 32);
      if (up_to_own >> 31) {
        const u32 before = __ldg(&job.block_ranks[position / (32 * RANK_BLOCK)]) + word.y;
        return {position, before + __popc(up_to_own) - 1};
      }
      const u32 earlier = __ldg(&job.links[position]);
      position = earlier < position ? earlier : NO_ROW;
    }
    return {NO_ROW, 0};
  }

  DEVICE bool exists() const { return position != NO_ROW; }
};
