"""Which line of which table a result counts in."""

import re
from collections import defaultdict

from .results import Result

# For each job, the lines of its table, and the pattern of the "suite: case" that each sums up.
# A result counts in the first line that matches.
JOBS = {
    "Hash map": {
        "insert random keys": r"hashmap: insert, .*distinct",
        "insert a scan's voxels": r"hashmap: insert",
        "find": r"hashmap: find",
        "find 27 neighbours": r"hashmap: 27",
        "erase": r"hashmap: erase",
        "the slab backend": r"hashmap_backends:",
    },
    "Radius search": {
        "`radius_search`, uniform": r"search: radius_search.*uniform",
        "`radius_search`, scans": r"search: radius_search",
        "`HashGrid`": r"search: HashGrid",
        "`radius_knn`": r"search: radius_knn",
        "Open3D's table, build": r"spatial_table: build",
        "Open3D's table, search": r"spatial_table:",
        "`ball_query`": r"knn: ball_query",
        "a radius for each query": r"knn: radius_search",
    },
    "Nearest neighbours": {
        "`knn`": r"knn: (?!.*32 clouds)",
        "`knn`, 32 small clouds": r"knn:",
        "`knn_graph`, 3 and 64 columns": r"point_networks: knn_graph",
        "`chamfer_distance` step": r"point_networks:",
    },
    "Periodic lists and clusters": {
        "`neighbor_list`, half": r"periodic: .*half",
        "`neighbor_list`, full": r"periodic:",
        "`neighbor_list`, 256 small cells": r"periodic_jobs: neighbor_list",
        "`dbscan`": r"periodic_jobs: dbscan",
    },
    "A function over neighbours": {
        "`NeighborReduce`": r"pair_function: .*neighbours$",
        "`NeighborReduce` step": r"pair_function: .*with backward",
        "`NeighborReduce`, a loss on forces": r"pair_function: .*forces",
    },
    "Sampling": {
        "`farthest_points`": r"sampling: (?!32 clouds)",
        "`farthest_points`, 32 clouds": r"sampling:",
    },
    "Voxels and kernel maps": {
        "`voxelize`": r"voxelize:",
        "`voxelize` step": r"indexing: voxelize",
        "`kernel_map`, submanifold": r"kernel_maps: submanifold",
        "`kernel_map`, strided": r"kernel_maps: kernel",
        "a whole convolution": r"kernel_maps:",
    },
    "Values in a map": {
        "`lookup`": r"containers: lookup",
        "`assign`": r"containers: assign",
        "`accumulate`": r"voxel_jobs: accumulate",
        "`HashEmbedding` step": r"containers: HashEmbedding",
        "`interpolate` step": r"voxel_jobs: interpolate",
    },
    "Gradients and indexing": {
        "a search's step": r"training:",
        "`gather`": r"indexing: gather,",
        "`gather` step": r"indexing: gather step",
        "`gather_sum` step": r"indexing: gather_sum",
        "`scatter`": r"indexing: scatter",
        "`group_indices`": r"indexing: group_indices",
    },
}

# The same for rows that have no rival, but show what an option or an awkward input costs.
COSTS = {
    "map: keys of over 12 bytes": r"hashmap_patterns: .* x \d",
    "map: lattices, planes, lines, one key": r"hashmap_patterns: .*(lattice|multi|one|plane|line)",
    "map: full, refusing or churned": r"hashmap_patterns:|containers: churn",
    "map: growth from 1,000 rows": r"containers: growth",
    "map: a method, over its operator": r"containers:",
    "map: 100 keys, over torch's `add`": r"overhead:",
    "map: 16 keys in a huge map, over a small one": r"voxel_jobs: .*16 keys",
    'map: memory of `"flat"`, over Open3D\'s': r"hashmap_backends: flat: memory",
    '`"slab"`: memory, over `"flat"` or Open3D\'s': r"hashmap_backends: .*memory",
    '`"slab"`: time, over `"flat"`': r"hashmap_backends:",
    "a shard's memory, over the whole map's": r"sharded:",
    "`radius_search`: sorted, or float64": r"search: .*(sorted|float64)",
    "`radius_search`: awkward scenes": r"search:",
    "`radius_search`: radii that vary": r"knn: radius_search",
    "`knn`: awkward scenes, float64, long rows": r"knn: knn",
    "capped searches: crowded balls": r"knn:",
    "`neighbor_list`, over an open search": r"periodic:",
    "`neighbor_list`: sorted, or a matrix": r"periodic_jobs: neighbor_",
    "`radius_count`, over `radius_search`": r"periodic_jobs: radius_count",
    "`dbscan`, over `radius_count`": r"periodic_jobs: dbscan",
    "a pair of a few huge rows or tiny cells": r"periodic_jobs:",
    "`NeighborReduce`: a step, over its forward pass": r"pair_function: .*backward",
    "`NeighborReduce`, over `radius_search`": r"pair_function:",
    "`farthest_points`: awkward clouds": r"sampling:",
    "`voxelize`: a graph's replay, over an eager call": r"voxel_jobs:",
    "gradients under deterministic algorithms": r"(training|indexing): .*deterministic",
    "a search's step: memory, over its forward pass": r"training: .*memory",
    "a search's step: time, over its forward pass": r"training:",
    "`edge_index`, over a copy": r"indexing:",
    "ten times the size: time for each item": r"scaling: .*time",
    "ten times the size: memory for each item": r"scaling:",
}
THREADS = "a search, over the same on one thread"

# Peers that are another call of ours, or a floor.
NO_RIVAL = re.compile(
    r"our|itself|its operator|no gradient|(the )?usual|random keys|half-full|accepted|before it"
    r"|a map of|flat$|the first|a reserved|unsorted|radius_|eager|1,000 rows|32 times|a copy|\d x "
)


def _line_of(row: Result, lines: dict[str, str]) -> str | None:
    text = f"{row.suite}: {row.case}"
    return next((line for line, pattern in lines.items() if re.match(pattern, text)), None)


def _has_rival(row: Result) -> bool:
    return row.unit == "ms" and not NO_RIVAL.match(row.peer)


def beside_rivals(rows: list[Result]) -> dict[str, list[Result]]:
    """By line, each case and size beside its fastest rival, so that no lost row is left out."""
    hardest = {}
    for row in sorted(
        (row for row in rows if row.ours_over_peer), key=lambda it: it.ours_over_peer
    ):
        if _has_rival(row):
            hardest[row.suite, row.case, row.size] = row
    lines = {line: pattern for job in JOBS.values() for line, pattern in job.items()}
    return _grouped(list(hardest.values()), lines)


def beside_ourselves(rows: list[Result]) -> dict[str, list[Result]]:
    rows = [row for row in rows if row.ours_over_peer and not _has_rival(row)]
    threaded = [row for row in rows if row.peer == "ours on 1 thread"]
    return _grouped([row for row in rows if row not in threaded], COSTS) | {THREADS: threaded}


def _grouped(rows: list[Result], lines: dict[str, str]) -> dict[str, list[Result]]:
    groups = defaultdict(list)
    for row in rows:
        if (line := _line_of(row, lines)) is None:
            raise ValueError(f"no line of {__name__} takes {row}")
        groups[line].append(row)
    return groups
