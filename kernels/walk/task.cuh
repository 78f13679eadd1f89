// What each lane of a walk does. src/walk/cuda/mod.rs explains how queries are split into tasks.

#pragma once

#include "bisect.cuh"
#include "walk/query.cuh"

// Spare lanes are past the end.
DEVICE u32 task_number(const DeviceWalk& walk) {
  if (lane_id() >= walk.tasks_per_warp) return walk.task_count;
  return (walk.first_warp + thread_id() / WARP_SIZE) * walk.tasks_per_warp + lane_id();
}

struct Task {
  Query query;
  // The number of its query's first task.
  u32 first_of_query = 0;
  // Its views, and its part of each of their runs.
  u32 first_view = 0, end_view = 1, part = 0;

  // The whole warp must make its tasks together.
  DEVICE explicit Task(const Launch& launch) {
    const DeviceWalk& walk = launch.walk;
    const u32 number = task_number(walk);
    u32 position = SPLIT ? number / walk.parts : number, share = 0, shares = 1;
    if (SPLIT) part = number - position * walk.parts, first_of_query = number - part;
    if (SPLIT && HAS_VIEWS) position = find_share(walk, position, share, shares);
    query = query_at(walk, number < walk.task_count ? position : walk.query_count);
    if (!HAS_VIEWS) return;
    const u64 views = query.is_active ? Views(launch.space, query.index).count() : 0;
    first_view = views * share / shares;
    end_view = views * (share + 1) / shares;
    first_of_query -= share * walk.parts;
  }

 private:
  // The position of the query that has this share of all views, and which of its own shares it is.
  DEVICE static u32 find_share(const DeviceWalk& walk, u32 wanted, u32& share, u32& shares) {
    const u64* further = walk.further_views;
    const u64 per_share =
        max((further[walk.query_count] + walk.spare_shares - 1) / walk.spare_shares, 1ull);
    const auto ends_by = [&](u32 position, u32 number) {
      return position < number && further[position + 1] < (number - position) * per_share;
    };
    const u32 lowest = of_lane(wanted, 0);
    const u32 low =
        warp_partition_point(walk.query_count, [&](u32 it) { return ends_by(it, lowest); });
    u32 found[1];
    partition_points(low, min(low + WARP_SIZE, walk.query_count), found,
                     [&](u32 it, u32) { return ends_by(it, wanted); });
    const u32 position = found[0];
    if (position == walk.query_count) return position;
    const u32 before = further[position] / per_share;
    share = wanted - position - before;
    shares = 1 + further[position + 1] / per_share - before;
    return position;
  }
};

DEVICE u64 fault_of(const Launch& launch) {
  return fault_of(launch.source) | fault_of(launch.space);
}
