// The best k neighbours of each query, in one walk. A query's row of the result stays sorted while
// the warp merges hits into it, up to 32 at a time. Until the end it holds measures, not distances.

#include "walk/kept_row.cuh"
#include "walk/rank.cuh"
#include "walk/registers.cuh"
#include "walk/visit.cuh"

// How many of the lanes' `sorted` neighbours precede this lane's `wanted`.
DEVICE u32 count_preceding(const Views& views, Neighbor sorted, Neighbor wanted) {
  u32 count = 0;
#pragma unroll
  for (u32 step = WARP_SIZE / 2; step > 0; step /= 2) {
    if (precedes(views, of_lane(sorted, count + step - 1), wanted)) count += step;
  }
  return count + precedes(views, of_lane(sorted, count), wanted);
}

// Merges the lanes' neighbours into a row that holds `kept`. Lanes without one pass `none()`.
__device__ __noinline__ void merge(Row row, u32 kept, u32 k, Neighbor fresh) {
  const Neighbor none = Neighbor::none();
  if (kept == k && !precedes(row.views, fresh, row.get(k - 1))) fresh = none;
  if (__all_sync(FULL_WARP, !fresh.exists())) return;
  fresh = sort_lanes(row.views, fresh);

  // From the end, each old neighbour moves up by the number of fresh ones before it.
  u32 position = lane_id();
  for (u32 end = kept; end > 0;) {
    const u32 first = (end - 1) / WARP_SIZE * WARP_SIZE, i = first + lane_id();
    const Neighbor old = i < end ? row.get(i) : none;
    const u32 shift = count_preceding(row.views, fresh, old);
    position += count_preceding(row.views, old, fresh);
    __syncwarp();
    if (i < end && shift > 0 && i + shift < k) row.set(i + shift, old);
    end = first;
    if (of_lane(shift, 0) == 0) {
      position += first;
      break;
    }
  }
  if (fresh.exists() && position < k) row.set(position, fresh);
  __syncwarp();
}

// The hits that a lane holds. Float64 leaves room for more, since fewer of its blocks fit anyway.
constexpr u32 HELD = REAL_BITS == 64 ? 80 : WARP_SIZE, ITEMS = (HELD + WARP_SIZE - 1) / WARP_SIZE;

constexpr u32 SLOT_BITS = 25;

struct Keeper {
  const Launch& launch;
  const KeptRows& pass;
  const Query& query;
  // Whether a held slot has its view above it, so that the lane need not merge before it moves.
  bool packs;
  Stage<HELD + 1> stage;
  // Not counting what the stage holds.
  u32 found = 0;

  DEVICE void short_run(u32 begin, u32 length) {
    const u32 hits = test_slots(launch, query, begin, length);
    if (!stage.has_room(hits, HELD)) flush(stage.held + __popc(hits) > HELD);
    stage.add(packs ? query.view << SLOT_BITS | begin : begin, hits);
  }

  DEVICE bool long_run(u32 owner, const Query& owners, Run run) {
    const Row row(launch, owners.index);
    u32 so_far = of_lane(found, owner);
    Neighbor worst = so_far >= pass.k ? row.get(pass.k - 1) : Neighbor::none();
    test_together<4>(launch, owners, run, [&](bool hit, u32, const Record& record) {
      const Neighbor fresh =
          !HAS_VIEWS || hit ? Neighbor::of(row.views, owners, record) : Neighbor::none();
      const u32 kept = min(so_far, pass.k);
      so_far += __popc(__ballot_sync(FULL_WARP, hit));
      if (!__any_sync(FULL_WARP, hit && precedes(row.views, fresh, worst))) return;
      merge(row, kept, pass.k, hit ? fresh : Neighbor::none());
      if (so_far >= pass.k) worst = row.get(pass.k - 1);
    });
    if (lane_id() == owner) found = so_far;
    return true;
  }

  DEVICE bool leave_view(bool moves) {
    flush(moves && !packs && stage.held > 0);
    // Enough to tell a truncated row, and it cannot overflow.
    found = min(found, pass.k + 1);
    return true;
  }

  // Merges what the stage holds for the lanes that ask.
  DEVICE void flush(bool asks) {
    __syncwarp();
    for (u32 lanes = __ballot_sync(FULL_WARP, asks); lanes; lanes &= lanes - 1) {
      merge_held(__ffs(lanes) - 1);
    }
    __syncwarp();
    if (asks) found += stage.held, stage.held = 0;
  }

  // As much of a lane's query as `Neighbor::of` reads. Packed views are left open.
  DEVICE Query query_of(u32 owner) const {
    Query owners = {HAS_VIEWS ? Point{} : of_lane(query.point, owner)};
    if (HAS_VIEWS) owners.view = of_lane(packs ? ~0u : query.view, owner);
    return owners;
  }

  DEVICE Neighbor held_by(u32 owner, Query owners, const Row& row, u32 number) const {
    u32 slot = stage.slot(owner, number);
    if (HAS_VIEWS && owners.view == ~0u)
      owners.view = slot >> SLOT_BITS, slot &= (1u << SLOT_BITS) - 1;
    return Neighbor::of(row.views, owners, load_record(launch.walk.records, slot));
  }

  DEVICE void merge_held(u32 owner) const {
    const Row row(launch, of_lane(query.index, owner));
    const Query owners = query_of(owner);
    const u32 before = of_lane(found, owner), held = of_lane(stage.held, owner);
#pragma unroll 1
    for (u32 first = 0; first < (ITEMS == 1 ? 1 : held); first += WARP_SIZE) {
      const u32 number = first + lane_id();
      merge(row, min(before + first, pass.k), pass.k,
            number < held ? held_by(owner, owners, row, number) : Neighbor::none());
    }
  }

  // For a row that no merge has touched, which is then written once. With one item for each lane,
  // that includes the padding of its first 32 places.
  DEVICE bool write_held(u32 owner, const Row& row, u32 held) const {
    const Query owners = query_of(owner);
    const auto neighbor_at = [&](u32 number) { return held_by(owner, owners, row, number); };
    const auto write = [&](u32 rank, Neighbor neighbor) {
      if (rank < pass.k) row.report(pass, rank, neighbor);
    };
    if constexpr (ITEMS > 1) {
      alignas(16) __shared__ u32 keys[ITEMS * WALK_THREADS];
      return write_by_rank<ITEMS>(held, keys + ITEMS * (threadIdx.x - lane_id()), neighbor_at,
                                  write);
    }
    const Neighbor own =
        sort_lanes(row.views, lane_id() < held ? neighbor_at(lane_id()) : Neighbor::none());
    if (!RAGGED || lane_id() < held) write(lane_id(), own);
    return true;
  }

  DEVICE void finish() {
    __syncwarp();
    const u32 total = found + stage.held, k = pass.k;
    for (u32 lanes = __ballot_sync(FULL_WARP, query.exists); lanes; lanes &= lanes - 1) {
      const u32 owner = __ffs(lanes) - 1, all = of_lane(total, owner), kept = min(all, k);
      const Row row(launch, of_lane(query.index, owner));
      u32 written = kept;
      if (all > 0 && of_lane(found, owner) == 0 && write_held(owner, row, all)) {
        if (ITEMS == 1) written = WARP_SIZE;
      } else if (all > 0) {
        merge_held(owner);
        for (u32 i = lane_id(); i < kept && !RAGGED; i += WARP_SIZE) {
          row.measures[i] = reported(pass.report, row.measures[i]);
        }
      }
      for (u32 i = written + lane_id(); i < k && !RAGGED; i += WARP_SIZE)
        row.set(i, Neighbor::none());
    }
    if (!query.exists) return;
    close_row(pass, query.index, total);
    if (HAS_VIEWS && fault_of(launch)) pass.counts[query.index] = -1;
  }
};

WALK_KERNEL_OF(8, 4) keep_nearest(Launch launch) {
  const KeptRows& rows = launch.sink.rows;
  if (!HAS_VIEWS && is_shut(rows.gate)) return;
  Task task(launch);
  if (!HAS_VIEWS) {
    skip_unless_open(rows, task.query);
    if (rows.is_any_open && candidates_of(launch, task.query) > launch.sink.budget) {
      leave_open(rows, task.query);
    }
  }
  const bool packs = HAS_VIEWS && task.end_view <= 1u << (32 - SLOT_BITS) &&
                     launch.walk.records.count < 1u << SLOT_BITS;
  Keeper keeper = {launch, rows, task.query, packs};
  if (!HAS_VIEWS || !fault_of(launch)) visit(launch, task, keeper);
  keeper.finish();
}
