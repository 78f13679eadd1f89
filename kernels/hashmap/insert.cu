// Insert: elect, rank, commit. src/hashmap/mod.rs describes the passes.

// Room for more blocks on a multiprocessor spills registers, and measured slower.
extern "C" __global__ void __launch_bounds__(THREADS, ROUNDS < 4 ? 5 : 4) insert_elect(const Job job) {
  const Table<Pass::Insert> table{job, Heap::read(job)};
  elect(job, [&](bool active, const Probe& probe, u32 position) {
    return table.claim(active, probe, position);
  });
}

KERNEL(RANK_BLOCK) insert_rank(const Job job) {
  if (rank_winners(job)) control(job)->heap.take(job, control(job)->winner_count);
}

// A thread's part of a tile in the last pass, loaded at once so that the loads overlap.
struct Entrants {
  u32 records[ROUNDS];
  // Only of the keys that bid for a slot.
  Key keys[ROUNDS];

  DEVICE explicit Entrants(const Job& job) {
#pragma unroll
    for (u32 round = 0; round < ROUNDS; ++round) {
      const u32 position = tile_start() + tile_offset(round);
      records[round] = position < job.count ? __ldcs(&job.indices[position]) : NO_SLOT;
    }
#pragma unroll
    for (u32 round = 0; round < ROUNDS; ++round) {
      const u32 position = tile_start() + tile_offset(round), record = records[round];
      const bool needed = record >= HOLDER || (record == REPEAT && won(job, position));
      keys[round] = needed ? Key::load_once(job.keys, position) : Key{};
    }
  }
};

DEVICE void refuse(const Job& job, const Table<Pass::Insert>& table, bool swept) {
#pragma unroll 1
  for (u32 round = 0; round < ROUNDS; ++round) {
    const u32 position = tile_start() + tile_offset(round);
    const u32 record = position < job.count ? job.indices[position] : NO_SLOT;
    const bool holds = record >= HOLDER;
    table.remove(holds, record - HOLDER, probe_at(job, position, holds), swept);
    if (position >= job.count) continue;
    if (record >= NO_SLOT) job.indices[position] = NO_ROW;
    job.mask[position] = false;
  }
  if (swept) table.remove_all();
}

KERNEL(THREADS) insert_commit(const Job job) {
  const Heap heap = control(job)->heap;
  const u32 winner_count = control(job)->winner_count;
  const Table<Pass::Insert> table{job, heap};
  if (winner_count > heap.room(job)) return refuse(job, table, table.sweeps(winner_count));

  const bool bids_stand = table.BIDS_ARE_ROWS && winner_count == job.count && !heap.free_count;
  const bool swept = !bids_stand && table.sweeps(winner_count);
  const Entrants entrants(job);
#pragma unroll
  for (u32 round = 0; round < ROUNDS; ++round) {
    const u32 position = tile_start() + tile_offset(round), record = entrants.records[round];
    if (position >= job.count) break;
    const bool holds = record >= HOLDER;
    const u32 bidder = record <= NO_SLOT ? NO_ROW : holds ? position : position - (record - REPEAT);
    const Winner winner = Winner::of(job, bidder);
    const u32 row = winner.exists() ? heap.row_for(job, winner.rank) : NO_ROW;
    if (record >= NO_SLOT) __stcs(&job.indices[position], row);
    __stcs((u8*)&job.mask[position], winner.position == position);
    if (winner.position == position) entrants.keys[round].store(job.key_buffer, row);
    if (holds && winner.exists()) {
      table.settle(record - HOLDER, Probe(entrants.keys[round]), winner.position, row, swept);
    }
  }
  if (swept) {
    table.settle_all([&](u32 bidder) { return heap.row_for(job, Winner::of(job, bidder).rank); });
  }
}
