#include "clusters/forest.cuh"
#include "walk/visit.cuh"

WALK_KERNEL(8) label_borders(Launch launch) {
  if (fault_of(launch)) return;
  const Borders& sink = launch.sink;
  Task task(launch);
  task.query.is_active = task.query.is_active && sink.clusters[task.query.position] == NONE;
  visit_hits(launch, task, [&](const Query& query, u32 slot) {
    if (sink.clusters[slot] < sink.labels[query.index])
      atomicMin(sink.labels + query.index, sink.clusters[slot]);
  });
}
