// Neighbour lists in two walks: one counts, and one fills the rows. The first saves as many of its
// masks of hits as memory allows, which spares the second most of its tests.

#include "search/visit.cuh"

DEVICE u32* saved_mask(const DeviceSearch& search, const Masks& masks, u32 number) {
  return masks.words + (u64)number * search.query_count + query_position(search);
}

struct Counter {
  const Launch<CountPass>& launch;
  const Query& query;
  u32 found = 0, masks = 0;

  DEVICE void save(u32 hits) {
    if (query.exists && masks < launch.pass.masks.per_query) {
      *saved_mask(launch.search, launch.pass.masks, masks++) = hits;
    }
  }

  DEVICE void short_run(u32 begin, u32 length) {
    const u32 hits = test_slots(launch.search, query, begin, length);
    found += __popc(hits);
    save(hits);
  }

  DEVICE bool long_run(u32 owner, const Query& owners, Run run) {
    u32 hits = 0;
    test_together<256 / REAL_BITS>(launch.search, owners, run,
                                   [&](bool hit, u32, const Record&) { hits += hit; });
    hits = of_lane(warp_inclusive_sum(hits), WARP_SIZE - 1);
    if (lane_id() == owner) found += hits;
    // Short runs would contend for the total, and even too many of them are counted quickly.
    if (hits < 4096) return true;
    u64 so_far = 0;
    if (lane_id() == 0) so_far = atomicAdd(&launch.pass.status->pairs_so_far, (u64)hits);
    return of_lane(so_far, 0) <= launch.pass.most_pairs;
  }
};

#if !FILL
WALK_KERNEL(8) count_neighbors(Launch<CountPass> launch) {
  if (const u32 fault = fault_of(launch.source)) {
    if (thread_id() == 0) launch.pass.status->fault = fault;
    return;
  }
  const Query query = query_at(launch.search, query_position(launch.search));
  Counter counter = {launch, query};
  visit(launch.search, launch.source, query, counter);
  // The fill loads one mask ahead, and so one past the last.
  counter.save(0);
  if (query.exists) launch.pass.counts[query.index] = counter.found;
}
#endif

// Gathers hits in shared memory, so that the warp can write rows side by side. If all its rows fit
// there they are *pooled*, end to end, and written once with no idle lane. Otherwise each lane
// holds up to 32 hits at a time.
class Filler {
  static constexpr u32 WORDS_PER_LANE = 45, POOL = WORDS_PER_LANE * WARP_SIZE;
  // A pooled slot has its lane above it.
  static constexpr u32 SLOT_BITS = 27;

 public:
  // Where this lane's row goes on, and how much of it is left.
  u64 cursor = 0;
  u32 room = 0;

  DEVICE Filler(const Launch<FillPass>& launch, const Query& query)
      : search(launch.search), pass(launch.pass), query(query) {
    u64 end = 0;
    if (query.exists) {
      const DeviceLists& lists = pass.lists;
      end = lists.row_splits[query.index + 1];
      cursor = min(lists.row_splits[query.index], lists.length);
      room = min(end, lists.length) - cursor;
      if (pass.masks.per_query > 0) upcoming = *saved_mask(search, pass.masks, 0);
    }
    const u32 wanted = end > pass.lists.length ? POOL + 1 : min(room, POOL + 1);
    const u32 pool_end = warp_inclusive_sum(wanted);
    pool_start = pool_end - wanted;
    pool_length = of_lane(pool_end, WARP_SIZE - 1);
    is_pooled = pool_length <= POOL && search.records.count < 1u << SLOT_BITS;
  }

  DEVICE void short_run(u32 begin, u32 length) {
    u32 hits = upcoming;
    if (masks >= pass.masks.per_query) hits = test_slots(search, query, begin, length);
    if (++masks < pass.masks.per_query && query.exists) {
      upcoming = *saved_mask(search, pass.masks, masks);
    }
    hits &= lowest_bits(length);
    if (is_pooled) {
      u32* const list = stage.pool() + pool_start + stage.held;
      stage.held += __popc(hits);
      if (stage.held <= room) list_hits(list, lane_id() << SLOT_BITS | begin, hits);
      return;
    }
    if (!stage.has_room(hits)) flush();
    stage.add(begin, hits);
  }

  DEVICE bool long_run(u32 owner, const Query& owners, Run run) {
    if (of_lane(room, owner) == 0) return true;
    // What the owner holds comes first in its row.
    if (!is_pooled && of_lane(stage.held, owner) > 0) flush();
    const u64 start = of_lane(is_pooled ? pool_start : cursor, owner);
    const u32 left = of_lane(room, owner);
    u32 taken = of_lane(stage.held, owner);
    test_together<4>(search, owners, run, [&](bool hit, u32 slot, const Record& record) {
      const u32 hits = __ballot_sync(FULL_WARP, hit), rank = taken + __popc(hits & lanes_below());
      taken += __popc(hits);
      if (!hit || rank >= left) return;
      if (is_pooled) stage.pool()[start + rank] = owner << SLOT_BITS | slot;
      else write(start + rank, slot, record, owners.point);
    });
    if (lane_id() == owner) {
      if (is_pooled) stage.held = taken;
      else advance(min(taken, room));
    }
    return true;
  }

  DEVICE void finish() {
    if (!is_pooled) flush();
    // Only damaged records make the count and the fill disagree.
    else if (__all_sync(FULL_WARP, stage.held == room)) write_pool();
  }

 private:
  DEVICE void write_pool() const {
    constexpr u32 STEP = 4, SLOT = (1u << SLOT_BITS) - 1;
    __syncwarp();
    for (u32 first = 0; first < pool_length; first += STEP * WARP_SIZE) {
      u32 entries[STEP];
      Record records[STEP];
#pragma unroll
      for (u32 i = 0; i < STEP; ++i) {
        entries[i] = stage.pool()[min(first + i * WARP_SIZE + lane_id(), pool_length - 1)];
        records[i] = fetch(entries[i] & SLOT);
      }
#pragma unroll
      for (u32 i = 0; i < STEP; ++i) {
        const u32 entry = first + i * WARP_SIZE + lane_id(), owner = entries[i] >> SLOT_BITS;
        const u64 position = of_lane(cursor - pool_start, owner) + entry;
        const Point centre = WITH_DISTANCES ? of_lane(query.point, owner) : Point{};
        if (entry < pool_length) write(position, entries[i] & SLOT, records[i], centre);
      }
    }
  }

  // As much of a record as `write` needs.
  DEVICE Record fetch(u32 slot) const {
    if (WITH_DISTANCES) return load_record(search.records, slot);
    return {{}, (RealBits)load_index(search.records, slot)};
  }

  // The warp writes each query's hits side by side, a few queries at once to overlap their loads.
  DEVICE void flush() {
    const u32 length = min(stage.held, room);
    __syncwarp();
    for (u32 first = 0; first < search.queries_per_warp; first += MIN_QUERIES_PER_WARP) {
      bool writes[MIN_QUERIES_PER_WARP];
      u32 slots[MIN_QUERIES_PER_WARP];
      Record records[MIN_QUERIES_PER_WARP];
#pragma unroll
      for (u32 i = 0; i < MIN_QUERIES_PER_WARP; ++i) {
        writes[i] = lane_id() < of_lane(length, first + i);
        slots[i] = stage.slot(first + i);
        if (writes[i]) records[i] = fetch(slots[i]);
      }
#pragma unroll
      for (u32 i = 0; i < MIN_QUERIES_PER_WARP; ++i) {
        const u64 position = of_lane(cursor, first + i) + lane_id();
        const Point centre = WITH_DISTANCES ? of_lane(query.point, first + i) : Point{};
        if (writes[i]) write(position, slots[i], records[i], centre);
      }
    }
    __syncwarp();
    advance(length);
    stage.held = 0;
  }

  DEVICE void advance(u32 length) {
    cursor += length;
    room -= length;
  }

  DEVICE void write(u64 position, u32 slot, const Record& record, Point centre) const {
    store_index(pass.lists, position, !WITH_DISTANCES && pass.writes_slots ? slot : record.index);
    if (WITH_DISTANCES) {
      ((Real*)pass.lists.distances)[position] =
          reported(pass.lists.report, measure(record.point, centre));
    }
  }

  const DeviceSearch& search;
  const FillPass& pass;
  const Query& query;
  Stage<WORDS_PER_LANE> stage;
  u32 masks = 0, upcoming = 0;
  u32 pool_start, pool_length;
  bool is_pooled;
};

#if FILL
WALK_KERNEL(6) fill_rows(Launch<FillPass> launch) {
  const Query query = query_at(launch.search, query_position(launch.search));
  Filler filler(launch, query);
  if (__all_sync(FULL_WARP, filler.room == 0)) return;
  visit(launch.search, launch.source, query, filler);
  filler.finish();
}
#endif
