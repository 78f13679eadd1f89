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

// Enters a warp's outcomes.
DEVICE void enter(const Job& job, u32 position, Outcome outcome) {
  const bool displaces = outcome.record == REPEAT && outcome.rival > position;
  const u32 leads = __ballot_sync(FULL_WARP, displaces || outcome.record >= HOLDER);
  if (lane_id() == 0 && leads) atomicXor(&job.ranks[2 * (position / 32)], leads);
  if (position >= job.count) return;
  job.indices[position] = outcome.record;
  if (outcome.record != REPEAT) return;
  if (!displaces) {
    job.links[position] = outcome.rival;
  } else if (outcome.rival < job.count) {
    job.links[outcome.rival] = position;
    atomicXor(&job.ranks[2 * (outcome.rival / 32)], 1u << outcome.rival % 32);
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
