// Queries, and the test that makes a point a neighbour. The settings are in src/search/cuda.rs.

#pragma once

#include "search/records.cuh"

struct Query {
  Point point;
  i64 item;
  // Its row of the result.
  u32 index;
  // The slot that `exclude_self` drops, or NO_SLOT.
  u32 own_slot;
  bool exists, is_finite;
};

// A range of slots.
struct Run {
  u32 begin, end;
};

constexpr u32 NO_SLOT = 1u << 31;

DEVICE Query given_query(const DeviceSearch& search, u32 index) {
  const Point point = load_point(search.queries, index);
  return {point,           BATCHED ? load_item(search.queries, index) : 0, index, NO_SLOT, true,
          is_finite(point)};
}

// Queries are taken in bucket order, so that a warp's lanes read the same records.
DEVICE Query query_at(const DeviceSearch& search, u64 position) {
  if (position >= search.query_count) return {{}, 0, 0, NO_SLOT, false, false};
  if (!search.queries_are_points) {
    return given_query(search, search.query_order ? search.query_order[position] : position);
  }
  const Record record = load_record(search.records, position);
  // The bound is for damaged records.
  const u32 index = min((u32)record.index, search.query_count - 1);
  const i64 item = BATCHED ? search.records.items[position] : 0;
  const u32 own_slot = search.exclude_self ? position : NO_SLOT;
  return {record.point, item, index, own_slot, true, is_finite(record.point)};
}

template <class T>
DEVICE T of_lane(T value, u32 lane) {
  return __shfl_sync(FULL_WARP, value, lane);
}

DEVICE Point of_lane(Point point, u32 lane) {
  return {of_lane(point.x, lane), of_lane(point.y, lane), of_lane(point.z, lane)};
}

DEVICE Query of_lane(const Query& query, u32 lane) {
  return {of_lane(query.point, lane), BATCHED ? of_lane(query.item, lane) : 0,
          of_lane(query.index, lane), of_lane(query.own_slot, lane), true, true};
}

// The distance, or for L2 its square. The order of the sums is part of the contract.
DEVICE Real measure(Point point, Point query) {
  const Real x = point.x - query.x, y = point.y - query.y, z = point.z - query.z;
  if (METRIC == METRIC_L2) return x * x + (y * y + z * z);
  if (METRIC == METRIC_L1) return fabs(x) + (fabs(y) + fabs(z));
  return fmax(fabs(x), fmax(fabs(y), fabs(z)));
}

DEVICE Real reported(u32 report, Real value) {
  if (report == REPORT_ROOT) return sqrt(value);
  return report == REPORT_SQUARE ? value * value : value;
}

// Leaves `own_slot` to the caller.
DEVICE bool is_neighbor(const DeviceSearch& search, const Query& query, u64 slot, Point point) {
  const Point centre = query.point;
  bool hit = measure(point, centre) <= (Real)search.limit;
  if (BATCHED) hit &= __ldg(search.records.items + slot) == query.item;
  if (EXCLUDE_COINCIDENT) hit &= point.x != centre.x | point.y != centre.y | point.z != centre.z;
  return hit;
}

// Orders neighbours by measure and then index or, with BY_INDEX, by index alone.
struct Neighbor {
  Real measure;
  u32 index;

  // One that comes after every real neighbour.
  DEVICE static Neighbor none() { return {infinity(), ~0u}; }

  DEVICE bool precedes(Neighbor other) const {
    return BY_INDEX || measure == other.measure ? index < other.index : measure < other.measure;
  }
};

DEVICE Neighbor of_lane(Neighbor neighbor, u32 lane) {
  return {of_lane(neighbor.measure, lane), of_lane(neighbor.index, lane)};
}

DEVICE void store_index(const DeviceLists& lists, u64 position, u32 index) {
  if (lists.is_int64) ((u64*)lists.index)[position] = index;
  else lists.index[position] = index;
}
