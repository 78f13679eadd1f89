// The points in their own order, as the source of search/scan.cu. See src/search/in_order.rs.

#pragma once

#include "walk/query.cuh"

DEVICE u32 fault_of(const Source&) { return 0; }

class Runs {
 public:
  DEVICE Runs(const Launch& launch, const Query& query) {
    const u32 length = launch.source.points_per_cloud;
    const u32 first = query.index / launch.source.queries_per_cloud * length;
    if (query.is_active) only = {first, first + length};
  }

  DEVICE bool next(Run& run) {
    run = only, only = {0, 0};
    return run.begin < run.end;
  }

 private:
  Run only = {0, 0};
};
