// The first neighbours by index, from a scan of the cloud that ends once the row is known. A warp
// takes one query at a time. See src/search/in_order.rs.

#include "walk/kept_row.cuh"
#include "walk/visit.cuh"

WALK_KERNEL(8) scan_in_order(Launch launch) {
  const KeptRows& rows = launch.sink.rows;
  Task task(launch);
  Query& own = task.query;
  Run own_run;
  Runs(launch, own).next(own_run);
  for (u32 lanes = __ballot_sync(FULL_WARP, own.exists); lanes; lanes &= lanes - 1) {
    const u32 owner = __ffs(lanes) - 1;
    const Query query = of_lane(own, owner);
    const Row row(launch, query.index);
    const u32 begin = of_lane(own_run.begin, owner), end = of_lane(own_run.end, owner);
    const u32 length = row_length(rows, query.index), needed = needed_for(rows, length);
    u32 found = 0;
    bool gives_up = false;
    for (u32 first = begin; first < end && found < needed && !gives_up; first += SCAN_PIECE) {
      const Run piece = {first, min(first + SCAN_PIECE, end)};
      test_together<SCAN_PIECE / WARP_SIZE>(
          launch, query, piece, [&](bool hit, u32, const Record& record) {
            const u32 hits = __ballot_sync(FULL_WARP, hit);
            const u32 place = found + __popc(hits & lanes_below());
            if (hit && place < length) {
              row.report(rows, place, Neighbor::of(row.views, query, record));
            }
            found += __popc(hits);
          });
      gives_up = rows.is_any_open && (piece.end - begin) / SCAN_PIECE > found;
    }
    for (u32 i = found + lane_id(); i < length && !gives_up; i += WARP_SIZE) {
      row.set(i, Neighbor::none());
    }
    if (lane_id() != owner) continue;
    if (gives_up)
      leave_open(rows, own);
    else
      close_row(rows, own.index, found);
  }
}
