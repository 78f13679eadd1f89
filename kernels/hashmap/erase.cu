// Erase: elect, rank, commit. src/hashmap/mod.rs describes the passes.

#include "hashmap/table.cuh"

// Beside a holder's row: the last pass needs its key again.
constexpr u32 NEEDS_KEY = 1u << 31;

KERNEL(THREADS) erase_elect(const Job job) {
  elect(job, [&](const Heap& heap, bool active, const Probe& probe, u32 position) {
    const Table<Pass::Erase> table{job, heap};
    const Outcome outcome = table.mark(active, probe, position);
    if (outcome.record >= HOLDER) {
      const bool needs_key = table.has_to_remove(outcome.record - HOLDER, probe);
      job.rows[position] = outcome.rival | (needs_key ? NEEDS_KEY : 0);
    }
    return outcome;
  });
}

KERNEL(RANK_BLOCK) erase_rank(const Job job) {
  rank_winners(job, [&](const Heap& heap, u32 count) { heap.give_back(job, count); });
}

KERNEL(THREADS) erase_commit(const Job job) {
  await_previous_kernel();
  const u32 position = thread_id();
  const bool in_range = position < job.count;
  const u32 record = in_range ? __ldcs(&job.indices[position]) : NO_SLOT;
  const bool holds = record >= HOLDER;
  const u32 row = holds ? __ldcs(&job.rows[position]) : 0;
  const Table<Pass::Erase> table{job, control(job)->heap};
  const bool swept = table.sweeps(control(job)->winner_count);

  if (in_range) job.mask[position] = won(job, position);
  const Winner winner = Winner::of(job, holds ? position : NO_ROW);
  if (winner.exists()) table.heap.push(job, winner.rank, row & ~NEEDS_KEY);
  const bool removes = row & NEEDS_KEY;
  table.remove(removes, record - HOLDER, probe_at(job, position, removes), swept);
  if (swept) table.remove_all();
}
