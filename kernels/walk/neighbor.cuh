// Neighbours as lists hold them, and their order. The lowest bit of OPTION orders by index alone.

#pragma once

#include "walk/query.cuh"

constexpr bool BY_INDEX = OPTION & 1;

// A point's index, below the number of the view that found it.
using Entry = Pick<HAS_VIEWS, u64, u32>::Type;

struct alignas(8) Neighbor {
  Real measure;
  Entry entry;

  // One that comes after every real neighbour.
  DEVICE static Neighbor none() { return {infinity(), ~Entry(0)}; }

  DEVICE static Neighbor of(const Views& views, const Query& query, const Record& record) {
    if (!HAS_VIEWS) return {::measure(record.point, query.point), (u32)record.index};
    return of(views, (Entry)((u64)query.view << 32 | (u32)record.index));
  }

  // Where there are views.
  DEVICE static Neighbor of(const Views& views, Entry entry) {
    return {BY_INDEX ? 0 : views.measure_to(entry, (u64)entry >> 32), entry};
  }

  DEVICE bool exists() const { return entry != ~Entry(0); }
};

__device__ __noinline__ bool view_precedes(Views views, u32 first, u32 second) {
  for (u32 axis = 0; axis < 3; ++axis) {
    const i32 ours = views.shift(first, axis), theirs = views.shift(second, axis);
    if (ours != theirs) return ours < theirs;
  }
  return false;
}

// By measure, then index, then the view's shift.
DEVICE bool precedes(const Views& views, Neighbor a, Neighbor b) {
  if (HAS_VIEWS && (BY_INDEX || a.measure == b.measure) && (u32)a.entry == (u32)b.entry) {
    return a.entry != b.entry && view_precedes(views, (u64)a.entry >> 32, (u64)b.entry >> 32);
  }
  if (!BY_INDEX && !HAS_VIEWS && REAL_BITS == 32) {
    // A measure's bits are in its own order, so one comparison does.
    return ((u64)bits_of(a.measure) << 32 | a.entry) < ((u64)bits_of(b.measure) << 32 | b.entry);
  }
  const bool by_index = (u32)a.entry < (u32)b.entry;
  return BY_INDEX ? by_index : a.measure < b.measure | a.measure == b.measure & by_index;
}

DEVICE Neighbor of_lane(Neighbor neighbor, u32 lane) {
  return {BY_INDEX && HAS_VIEWS ? 0 : of_lane(neighbor.measure, lane),
          of_lane(neighbor.entry, lane)};
}
