// Queries, and the measure of a pair. The settings are in src/walk/cuda/mod.rs.

#pragma once

#include "walk/records.cuh"

// As it looks from one of its views. src/walk/cpu/mod.rs explains the fields.
struct Query {
  Point point;
  i64 item;
  u32 index, position, view;
  u32 own_slot, first_slot, least_index;
  // One that exists but is not active has no neighbours.
  bool exists, is_active, is_lumped;
  // Only with RADII.
  Real radius, limit;
};

// A range of slots.
struct Run {
  u32 begin, end;
};

constexpr u32 NO_SLOT = 1u << 31;

// As `Ball::limit_of`.
DEVICE Real limit_of(const DeviceWalk& walk, Real radius) {
  const Real limit = METRIC == METRIC_L2 ? radius * radius : radius;
  if (!(radius >= 0)) return -1;
  if (walk.inclusive || radius == infinity()) return limit;
  return limit == 0 ? -1 : real_of(bits_of(limit) - 1);
}

// The greatest measure of a query's neighbour, whose own radius is asked for only if it has one.
template <class OwnRadius>
DEVICE Real limit_of(const DeviceWalk& walk, const Query& query, OwnRadius own_radius) {
  if (RADII == 2) return limit_of(walk, query.radius + own_radius());
  return RADII ? query.limit : (Real)walk.limit;
}

DEVICE Query make_query(const DeviceWalk& walk, Point point, i64 item, u32 index, u32 position,
                        bool excludes_own) {
  const u32 own_slot = excludes_own ? position : NO_SLOT;
  Query query = {point,        item,      index, position,         0,    own_slot,
                 position + 1, index + 1, true,  is_finite(point), false};
  if (RADII) {
    query.radius = walk.query_radii ? ((const Real*)walk.query_radii)[index] : (Real)walk.radius;
    query.limit = limit_of(walk, query.radius);
  }
  return query;
}

DEVICE Query given_query(const DeviceWalk& walk, u32 index, u32 position = 0) {
  const i64 item = BATCHED ? load_item(walk.queries, index) : 0;
  return make_query(walk, load_point(walk.queries, index), item, index, position, false);
}

// Queries are taken in bucket order, so that a warp's lanes read the same records.
DEVICE Query query_at(const DeviceWalk& walk, u64 position) {
  if (position >= walk.query_count) return {{}, 0, 0, 0, 0, NO_SLOT};
  if (!walk.queries_are_points) {
    return given_query(walk, walk.query_order ? walk.query_order[position] : position, position);
  }
  const Record record = load_record(walk.records, position);
  // The bound is for damaged records.
  const u32 index = min((u32)record.index, walk.query_count - 1);
  const i64 item = BATCHED ? walk.records.items[position] : 0;
  return make_query(walk, record.point, item, index, position, walk.excludes_own);
}

template <class T>
DEVICE T of_lane(T value, u32 lane) {
  return __shfl_sync(FULL_WARP, value, lane);
}

DEVICE Point of_lane(Point point, u32 lane) {
  return {of_lane(point.x, lane), of_lane(point.y, lane), of_lane(point.z, lane)};
}

// Only the fields that this program reads, since no shuffle is optimized away.
DEVICE Query of_lane(const Query& query, u32 lane) {
  Query other = {of_lane(query.point, lane), BATCHED ? of_lane(query.item, lane) : 0,
                 of_lane(query.index, lane)};
  if (EXCLUDE == EXCLUDE_MIRRORS) other.position = of_lane(query.position, lane);
  if (EXCLUDE == EXCLUDE_LOWER_INDEX) other.least_index = of_lane(query.least_index, lane);
  if (HAS_VIEWS) other.view = of_lane(query.view, lane);
  if (RADII == 1) other.limit = of_lane(query.limit, lane);
  if (RADII == 2) other.radius = of_lane(query.radius, lane);
  other.own_slot = of_lane(query.own_slot, lane);
  other.exists = other.is_active = true;
  return other;
}

// The distance, or for L2 its square. The order of the sums is part of the contract.
DEVICE Real measure(Real x, Real y, Real z) {
  if (METRIC == METRIC_L2) return x * x + (y * y + z * z);
  if (METRIC == METRIC_L1) return fabs(x) + (fabs(y) + fabs(z));
  return fmax(fabs(x), fmax(fabs(y), fabs(z)));
}

DEVICE Real measure(Point point, Point query) {
  return measure(point.x - query.x, point.y - query.y, point.z - query.z);
}

DEVICE f64 root_of(f64 value) { return sqrt(value); }

// The steps of `sqrt`, and so rounded as exactly, but with no branch for zero and infinity. Most
// rows hold one of those, which would hold up the whole warp.
DEVICE f32 root_of(f32 value) {
  const bool is_tiny = value < 0x1p-100f;
  const f32 scaled = is_tiny ? value * 0x1p64f : value;
  f32 inverse;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(scaled));
  const f32 rough = scaled * inverse;
  const f32 root = fmaf(fmaf(-rough, rough, scaled), inverse * 0.5f, rough);
  return isnan(root) ? value : is_tiny ? root * 0x1p-32f : root;
}

DEVICE Real reported(u32 report, Real value) {
  if (report == REPORT_ROOT) return root_of(value);
  return report == REPORT_SQUARE ? value * value : value;
}
