// Neighbour lists in two walks: one counts, and one fills the rows. The first saves as many of its
// masks of hits as memory allows, which spares the second most of its tests.

DEVICE u32* saved_mask(const DeviceSearch& search, const Masks& masks, u32 number) {
  return masks.words + (u64)number * search.query_count + query_position(search);
}

struct Counter {
  const Launch<CountPass>& launch;
  const Query& query;
  u32 found = 0, masks = 0;

  DEVICE void short_run(u32 begin, u32 length) {
    const u32 hits = test_slots(launch.search, query, begin, length);
    found += __popc(hits);
    if (query.exists && masks < launch.pass.masks.per_query) {
      *saved_mask(launch.search, launch.pass.masks, masks++) = hits;
    }
  }

  DEVICE bool long_run(u32 owner, const Query& owners, Run run) {
    u32 hits = 0;
    test_together(launch.search, owners, run, [&](bool hit, u32, const Record&) { hits += hit; });
    hits = of_lane(warp_inclusive_sum(hits), WARP_SIZE - 1);
    if (lane_id() == owner) found += hits;
    // Only very long rows can add up to a result that must be refused, so only they report.
    if (hits < 4096) return true;
    u64 so_far = 0;
    if (lane_id() == 0) so_far = atomicAdd(&launch.pass.status->pairs_so_far, (u64)hits);
    return of_lane(so_far, 0) <= launch.pass.most_pairs;
  }
};

KERNEL(SEARCH_THREADS) count_neighbors(Launch<CountPass> launch) {
  if (const u32 fault = fault_of(launch.source)) {
    if (thread_id() == 0) launch.pass.status->fault = fault;
    return;
  }
  const Query query = query_at(launch.search, query_position(launch.search));
  Counter counter = {launch, query};
  visit(launch.search, launch.source, query, counter);
  if (query.exists) launch.pass.counts[query.index] = counter.found;
}

template <bool WITH_DISTANCES>
class Filler {
 public:
  // Where this lane's row goes on, and how much of it is left.
  u64 cursor = 0;
  u32 room = 0;

  DEVICE Filler(const Launch<FillPass>& launch, const Query& query)
      : search(launch.search), pass(launch.pass), query(query) {
    if (!query.exists) return;
    const DeviceLists& lists = pass.lists;
    cursor = min(lists.row_splits[query.index], lists.length);
    room = min(lists.row_splits[query.index + 1], lists.length) - cursor;
    if (pass.masks.per_query > 0) upcoming = *saved_mask(search, pass.masks, 0);
  }

  DEVICE void short_run(u32 begin, u32 length) {
    u32 hits = upcoming;
    if (masks >= pass.masks.per_query) hits = test_slots(search, query, begin, length);
    if (++masks < pass.masks.per_query && query.exists) upcoming = *saved_mask(search, pass.masks, masks);
    hits &= lowest_bits(length);
    if (!stage.has_room(hits)) flush();
    stage.add(begin, hits);
  }

  DEVICE bool long_run(u32 owner, const Query& owners, Run run) {
    const u32 space = of_lane(room, owner);
    if (space == 0) return true;
    // What the owner holds comes first in its row.
    if (of_lane(stage.held, owner) > 0) flush();
    const u64 start = of_lane(cursor, owner);
    const u32 left = of_lane(room, owner);
    u32 written = 0;
    test_together(search, owners, run, [&](bool hit, u32 slot, const Record& record) {
      const u32 hits = __ballot_sync(FULL_WARP, hit), rank = written + __popc(hits & lanes_below());
      if (hit && rank < left) write(start + rank, slot, record, owners.point);
      written += __popc(hits);
    });
    if (lane_id() == owner) advance(min(written, room));
    return true;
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
        if (!writes[i]) continue;
        if (WITH_DISTANCES) records[i] = load_record(search.records, slots[i]);
        else records[i].index = load_index(search.records, slots[i]);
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

 private:
  DEVICE void advance(u32 length) {
    cursor += length;
    room -= length;
  }

  DEVICE void write(u64 position, u32 slot, const Record& record, Point centre) const {
    store_index(pass.lists, position, !WITH_DISTANCES && pass.writes_slots ? slot : record.index);
    if (WITH_DISTANCES) {
      ((Real*)pass.lists.distances)[position] = reported(pass.lists.report, measure(record.point, centre));
    }
  }

  const DeviceSearch& search;
  const FillPass& pass;
  const Query& query;
  Stage stage;
  u32 masks = 0, upcoming = 0;
};

template <bool WITH_DISTANCES>
DEVICE void fill(const Launch<FillPass>& launch) {
  const Query query = query_at(launch.search, query_position(launch.search));
  Filler<WITH_DISTANCES> filler(launch, query);
  if (__all_sync(FULL_WARP, filler.room == 0)) return;
  visit(launch.search, launch.source, query, filler);
  filler.flush();
}

KERNEL(SEARCH_THREADS) fill_indices(Launch<FillPass> launch) { fill<false>(launch); }

KERNEL(SEARCH_THREADS) fill_with_distances(Launch<FillPass> launch) { fill<true>(launch); }
