// A point's key. src/tree/curve.rs is the same on the CPU, and explains it.

#pragma once

#include "points.cuh"

DEVICE u32 folded(i64 item) { return (u32)item + (u32)(item >> 32) * GOLDEN_WORD; }

DEVICE u32 step_on_axis(f64 offset) {
  const f64 size = fabs(offset);
  const u64 beyond = (u64)(__double_as_longlong(size) - __double_as_longlong(1.0)) >> 32;
  const u32 steps = size < 1 ? (u32)(size * LINEAR_STEPS)
                             : LINEAR_STEPS + (u32)min(beyond, (u64)LINEAR_STEPS / 2);
  return offset < 0 ? ANCHOR_STEP - steps : ANCHOR_STEP + steps;
}

DEVICE u128 place_of(const Frame& frame, const u16* turns, Point point, i64 item) {
  const u32 x = step_on_axis((point.x - frame.x) * frame.scale);
  const u32 y = step_on_axis((point.y - frame.y) * frame.scale);
  const u32 z = step_on_axis((point.z - frame.z) * frame.scale);
  u128 place = folded(item);
  u32 turn = 0;
#pragma unroll
  for (i32 shift = AXIS_BITS - 2; shift >= 0; shift -= 2) {
    turn = turns[turn & ~63u | (x >> shift & 3) << 4 | (y >> shift & 3) << 2 | z >> shift & 3];
    place = place << 6 | turn & 63;
  }
  return place;
}

DEVICE u32 key_of_place(const u128* splitters, u32 key_bits, u128 place) {
  u32 interval = 0;
#pragma unroll
  for (u32 step = SPLITTERS / 2; step > 0; step /= 2) {
    if (splitters[interval + step] <= place) interval += step;
  }
  const u128 low = splitters[interval], item_end = ((low >> 3 * AXIS_BITS) + 1) << 3 * AXIS_BITS;
  const u128 width = (interval + 1 < SPLITTERS ? splitters[interval + 1] : item_end) - low;
  const i32 fine_bits = key_bits - SPLITTER_BITS;
  const i32 width_bits = width >> 64 ? 128 - __clzll(width >> 64) : 64 - __clzll(width);
  const u128 fine = (place - low) >> max(width_bits - fine_bits, 0);
  const u32 most = (1u << fine_bits) - 2;
  return interval << fine_bits | (fine < most ? (u32)fine : most);
}

DEVICE u32 key_of(const DeviceTree& tree, Point point, i64 item) {
  if (!is_finite(point)) return ~0u >> (32 - tree.key_bits);
  const u128 place = place_of(*tree.frame, HILBERT_TURNS, point, item);
  return key_of_place((const u128*)tree.splitters, tree.key_bits, place);
}
