#include "clusters/forest.cuh"
#include "walk/visit.cuh"

WALK_KERNEL(8) unite_cores(Launch launch) {
  if (fault_of(launch)) return;
  u32* parents = launch.sink.parents;
  Task task(launch);
  task.query.is_active = task.query.is_active && parents[task.query.position] != NONE;
  visit_hits(launch, task, [&](const Query& query, u32 slot) {
    // These loads may be stale, but a former parent is still in the same tree.
    const u32 theirs = parents[slot];
    if (theirs != NONE && theirs != parents[query.position]) unite(parents, query.position, slot);
  });
}
