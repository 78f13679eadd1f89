"""The calls that never wait replay while the atoms, the cells and their bases change."""

import pytest
import torch

from periodic_reference import assert_matrix, brute_pairs, crystals, on
from spatial_hash import dbscan, neighbor_list, neighbor_matrix, radius_count
from support import assert_identical, no_waiting


def step(positions, cell, batch, queries, query_batch, types, type_cutoffs):
    box, probes = {"cell": cell, "batch": batch}, {"queries": queries, "query_batch": query_batch}
    fixed = {"max_pairs": 100_000, **box}
    return {
        "probed": neighbor_list(positions, 1.0, sort="index", **fixed, **probes),
        "typed": neighbor_list(positions, 1.0, types=types, type_cutoffs=type_cutoffs, **fixed),
        "sorted": neighbor_list(positions, 1.0, sort="distance", **fixed),
        "matrix": neighbor_matrix(positions, 1.0, 33, **box),
        "counts": radius_count(positions, 1.0, **box, **probes),
        "labels": dbscan(positions, 0.4, 3, **box),
        "open counts": radius_count(positions, 1.0),
        "open labels": dbscan(positions, 1.0, 3),
    }


def arguments(sides, skew):
    system, queries = crystals([(100, side) for side in sides], step=0.125)
    pairs = brute_pairs(**system)
    change = torch.tensor([[1, 0, 0], [skew, 1, 0], [0, -skew, 1]]).double()
    pairs[2] = (pairs[2].double() @ change.inverse()).round().long()
    del system["cutoff"]
    types = {"types": torch.randint(2, (300,)), "type_cutoffs": torch.eye(2) + torch.rand(())}
    return {**system, **queries, **types, "cell": change @ system["cell"]}, pairs


@pytest.mark.caching_allocator
def test_replays(cuda):
    given, graph = on(cuda, arguments([3.0, 4.0, 5.0], 0)[0]), torch.cuda.CUDAGraph()
    with no_waiting():
        step(**given)
    with torch.cuda.graph(graph):
        replayed = step(**given)
    for sides, skew in [([2.0, 4.0, 1.5], 0), ([5.0, 1.25, 3.0], 300), ([3.0, 3.0, 3.0], -7)]:
        new, pairs = arguments(sides, skew)
        for name, tensor in new.items():
            given[name].copy_(tensor)
        graph.replay()
        assert_identical(replayed, step(**given))
        assert_matrix(replayed["matrix"], pairs, 300, 33)

        # The next replay must show no trace of this one.
        given["cell"][1] = 0
        graph.replay()
        assert [int(replayed[name].count) for name in ("probed", "typed", "sorted")] == [-1] * 3
        assert (replayed["matrix"].counts == -1).all() and (replayed["counts"] == -1).all()
        assert (replayed["labels"] == -2).all()
