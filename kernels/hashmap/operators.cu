// The map's kernels, over either backend's `Table`. A thread serves a key, and no thread leaves
// early: a backend may need its whole warp. src/hashmap/mod.rs describes the passes.

DEVICE Probe probe_at(const Job& job, u32 position, bool wanted = true) {
  return Probe(wanted && position < job.count ? Key::load(job.keys, position) : Key{});
}

KERNEL(THREADS) find(const Job job) {
  const u32 position = thread_id();
  const bool active = position < job.count;
  const u32 row = Table<Pass::Find>{job}.find(active, probe_at(job, position));
  if (!active) return;
  job.indices[position] = row;
  job.mask[position] = row != NO_ROW;
}

KERNEL(THREADS) find_neighbors(const Job job) {
  const u64 pair = thread_id();
  const bool in_range = pair < (u64)job.count * job.offset_count;
  bool active = in_range;
  Key key = {};
  if (in_range) {
    const u32 position = pair / job.offset_count;
    const i64* offset = job.offsets + (pair - (u64)position * job.offset_count) * KEY_DIM;
    key = Key::load(job.keys, position);
#pragma unroll
    for (int axis = 0; axis < KEY_DIM; ++axis) {
      const i64 base = key.axes[axis], step = __ldg(offset + axis), sum = (u64)base + (u64)step;
      key.axes[axis] = (Element)sum;
      active &= ELEMENT_BYTES == 8 ? (sum < base) == (step < 0) : sum == key.axes[axis];
    }
  }
  const u32 row = Table<Pass::Find>{job}.find(active, Probe(key));
  if (in_range) job.indices[pair] = row;
}

// The first pass. Of a run of equal keys in a warp, as scans have, only the first bids.
template <class Bid>
DEVICE Outcome elect(const Job& job, Bid bid) {
  const u32 position = thread_id();
  const bool in_range = position < job.count;
  const Probe probe = probe_at(job, position);
  const bool repeats = probe.key == probe.key.of_previous_lane() && lane_id() > 0 && in_range;
  Outcome outcome = bid(in_range && !repeats, probe, position);

  const u32 firsts = __ballot_sync(FULL_WARP, !repeats);
  if (firsts != FULL_WARP) {
    const u32 first = 31 - __clz(firsts & lanes_below());
    const u32 record = __shfl_sync(FULL_WARP, outcome.record, first);
    if (repeats) {
      outcome = record <= NO_SLOT ? Outcome{record} : Outcome::repeat(position - lane_id() + first);
    }
  }
  enter(job, position, outcome);
  return outcome;
}

KERNEL(THREADS) insert_elect(const Job job) {
  const Heap heap = Heap::read(job);
  const Table<Pass::Insert> table{job, heap.high_water};
  elect(job, [&](bool active, const Probe& probe, u32 position) {
    return table.claim(active, probe, position, heap.room(job));
  });
}

KERNEL(RANK_BLOCK) insert_rank(const Job job) {
  if (rank_winners(job)) control(job)->heap.take(job, control(job)->winner_count);
}

KERNEL(THREADS) insert_commit(const Job job) {
  const u32 position = thread_id();
  const bool in_range = position < job.count;
  const u32 record = in_range ? job.indices[position] : NO_SLOT;
  const Heap heap = control(job)->heap;
  const u32 winner_count = control(job)->winner_count;
  const Table<Pass::Insert> table{job, heap.high_water};
  const bool holds = record >= HOLDER;

  u32 row = record < NO_SLOT ? record : NO_ROW;
  bool inserted = false;
  if (winner_count > heap.room(job)) {
    const bool swept = table.is_worth_a_sweep(winner_count);
    table.remove(holds, record - HOLDER, probe_at(job, position, holds), swept);
    if (swept) table.remove_all();
  } else {
    const bool bids_stand = table.BIDS_ARE_ROWS && winner_count == job.count && !heap.free_count;
    const bool swept = !bids_stand && table.is_worth_a_sweep(winner_count);
    const Probe probe = probe_at(job, position, record > NO_SLOT && (holds || won(job, position)));
    const Winner winner = Winner::of(job, record > NO_SLOT ? position : NO_ROW);
    if (winner.exists()) {
      row = heap.row_for(job, winner.rank);
      inserted = winner.position == position;
      if (inserted) probe.key.store(job.key_buffer, row);
      if (holds) table.settle(record - HOLDER, probe, winner.position, row, swept);
    }
    if (swept) {
      table.settle_all([&](u32 bidder) { return heap.row_for(job, Winner::of(job, bidder).rank); });
    }
  }
  if (!in_range) return;
  if (row != record) job.indices[position] = row;
  job.mask[position] = inserted;
}

KERNEL(THREADS) erase_elect(const Job job) {
  const Table<Pass::Erase> table{job};
  const Outcome outcome = elect(job, [&](bool active, const Probe& probe, u32 position) {
    return table.mark(active, probe, position);
  });
  if (outcome.record >= HOLDER) job.rows[thread_id()] = outcome.rival;
}

KERNEL(RANK_BLOCK) erase_rank(const Job job) {
  if (rank_winners(job)) control(job)->heap.give_back(job, control(job)->winner_count);
}

KERNEL(THREADS) erase_commit(const Job job) {
  const u32 position = thread_id();
  const bool in_range = position < job.count;
  const u32 record = in_range ? job.indices[position] : NO_SLOT;
  const bool holds = record >= HOLDER;
  const Probe probe = probe_at(job, position, holds);
  const Table<Pass::Erase> table{job};
  const bool swept = table.is_worth_a_sweep(control(job)->winner_count);
  if (in_range) job.mask[position] = won(job, position);
  if (holds) {
    const Winner winner = Winner::of(job, position);
    if (winner.exists()) control(job)->heap.push(job, winner.rank, job.rows[position]);
  }
  table.remove(holds, record - HOLDER, probe, swept);
  if (swept) table.remove_all();
}

// A rebuild inserts the key buffer into empty slots, as a batch in which each position is its own
// row. It needs no election, so the links hold its records.
KERNEL(THREADS) rebuild_claim(const Job job) {
  const u32 row = thread_id();
  const bool live = row < job.count && job.mask[row];
  const Table<Pass::Insert> table{job, 0};
  const Outcome outcome = table.claim(live, probe_at(job, row, live), row, job.capacity);
  if (row < job.count) job.links[row] = outcome.record;
}

KERNEL(THREADS) rebuild_settle(const Job job) {
  const u32 row = thread_id();
  if (row >= job.count || job.links[row] < HOLDER) return;
  Table<Pass::Insert>{job, 0}.settle(job.links[row] - HOLDER, probe_at(job, row), row, row, false);
}

KERNEL(THREADS) mark_used_rows(const Job job) {
  const u32 row = thread_id();
  if (row < job.count) job.mask[row] = row < Heap::read(job).high_water;
}

KERNEL(THREADS) unmark_free_rows(const Job job) {
  if (thread_id() >= Heap::read(job).free_count) return;
  const u32 row = free_rows(job)[thread_id()];
  if (row < job.count) job.mask[row] = false;
}

KERNEL(THREADS) count_by_home(const Job job) {
  const u32 row = thread_id();
  if (row >= job.count || !job.mask[row]) return;
  atomicAdd(&job.bucket_sizes[Table<Pass::Find>{job}.home(probe_at(job, row))], 1ull);
}
