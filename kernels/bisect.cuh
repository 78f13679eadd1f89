// Searches of a range in which `is_before` holds up to some place and fails from there. Whatever it
// answers, they end, and ask only within the range.

#pragma once

// That place in `0..count`. A whole warp searches, 32 ways at each step.
template <class IsBefore>
DEVICE u32 warp_partition_point(u32 count, IsBefore is_before) {
  u32 low = 0, high = count;
  while (low < high) {
    const u32 step = (high - low + WARP_SIZE - 1) / WARP_SIZE;
    const u32 probe = low + (lane_id() + 1) * step - 1;
    low += step * __popc(__ballot_sync(FULL_WARP, probe < high && is_before(probe)));
    high = min(high, low + step - 1);
  }
  return low;
}

// That place in `low..high` for each of a thread's items, by `is_before(place, item)`.
template <u32 ITEMS, class IsBefore>
DEVICE void partition_points(u32 low, u32 high, u32 (&places)[ITEMS], IsBefore is_before) {
#pragma unroll
  for (u32 i = 0; i < ITEMS; ++i) places[i] = low;
  for (u32 length = max(high, low) - low; length > 0; length /= 2) {
    const u32 half = (length + 1) / 2;
#pragma unroll
    for (u32 i = 0; i < ITEMS; ++i) {
      if (is_before(places[i] + half - 1, i)) places[i] += half;
    }
  }
}
