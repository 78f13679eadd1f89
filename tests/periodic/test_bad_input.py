"""Errors of queries, sorts, types, matrices, counts and clusters, and what CUDA gives instead."""

import math

import pytest
import torch

from periodic_reference import on
from spatial_hash import dbscan, neighbor_list, neighbor_matrix, radius_count

NAN = math.nan
POINTS, ITEMS, TABLE = torch.zeros(2, 3), torch.tensor([0, 1]), torch.ones(2, 2)
TYPED = {"types": ITEMS, "type_cutoffs": TABLE}
TWO_CELLS = {"cell": torch.eye(3).expand(2, 3, 3), "batch": ITEMS}


def call(function, device, changes):
    given = on(device, {"points": POINTS, "radius": 1.0, "cell": torch.eye(3), **changes})
    if function is neighbor_matrix:
        given.setdefault("k", 2)
    return function(given.pop("points"), given.pop("radius"), **given)


def assert_raises(function, device, cases):
    for changes, message in cases:
        with pytest.raises(RuntimeError, match=message):
            call(function, device, changes)


OF_BOXES = [
    *[({"radius": bad}, "(cutoff|radius) must be positive") for bad in (0.0, -1.0, NAN, math.inf)],
    ({"points": torch.zeros(2, 4)}, "(positions|points) must have shape"),
    ({"points": POINTS.long()}, "(positions|points) must .* got int64"),
    ({"cell": torch.eye(2)}, r"cell must have shape \[3, 3\]"),
    ({"cell": TWO_CELLS["cell"]}, "batch must be given with 2 cells"),
    ({"pbc": [True, False]}, "pbc must be one flag or 3"),
    ({"batch": ITEMS[:1]}, r"batch must have shape \[2\]"),
    ({"batch": ITEMS.float()}, "batch must .* got float32"),
]
OF_QUERIES = [
    ({"queries": torch.zeros(2, 2)}, "queries must"),
    ({"queries": torch.zeros(3)}, "queries must have shape"),
    ({"queries": POINTS.double()}, "queries must .* got float64"),
    ({"queries": POINTS, "batch": ITEMS}, "query_batch must"),
    ({"queries": POINTS, "query_batch": ITEMS}, "query_batch must"),
    ({"batch": ITEMS, "query_batch": ITEMS}, "query_batch must"),
    ({"queries": POINTS, "batch": ITEMS, "query_batch": ITEMS[:1]}, "query_batch must have shape"),
]
OF_EACH_CALL = {
    neighbor_list: [
        *OF_QUERIES,
        ({"queries": POINTS, "half": True}, "half must be False with queries"),
        ({"queries": POINTS, **TYPED}, "types must be None with queries"),
        ({"sort": "j"}, 'sort must be None, "i", "index" or "distance", got "j"'),
        ({"types": ITEMS}, "types and type_cutoffs must both be given or neither, got only types"),
        ({"type_cutoffs": TABLE}, "got only type_cutoffs"),
        ({**TYPED, "types": ITEMS[:1]}, r"types must have shape \[2\], got \[1\]"),
        ({**TYPED, "types": ITEMS.float()}, "types must be integers, got float32"),
        ({**TYPED, "type_cutoffs": TABLE[:1]}, r"type_cutoffs must have shape \[T, T\]"),
        ({**TYPED, "type_cutoffs": TABLE.long()}, "type_cutoffs must be floats, got int64"),
    ],
    neighbor_matrix: [
        *OF_QUERIES,
        *[({"k": k}, f"k must be from 1 to 65536, got {k}") for k in (0, -1, 65_537)],
        ({"points": torch.zeros(70_000, 3), "k": 65_536}, "4587520000 pairs or more"),
    ],
    radius_count: [
        *OF_QUERIES,
        ({"metric": "L1"}, 'metric must be "L2" with a cell, got "L1"'),
        ({"metric": "L3", "cell": None}, "metric must be"),
        ({"queries": POINTS, "exclude_self": True}, "exclude_self must be False with queries"),
    ],
    dbscan: [({"min_points": n}, f"min_points must be at least 1, got {n}") for n in (0, -5)],
}
each_call = pytest.mark.parametrize("function", OF_EACH_CALL)


@each_call
def test_bad_arguments_are_named(device, function):
    assert_raises(function, device, OF_BOXES + OF_EACH_CALL[function])


@each_call
def test_mixed_devices(cuda, function):
    others = {"cell": torch.eye(3), "batch": ITEMS}
    if function is not dbscan:
        others |= {"queries": POINTS, "query_batch": ITEMS}
    cases = [others, TYPED] if function is neighbor_list else [others]
    for arguments in cases:
        for name, tensor in arguments.items():
            given = {**on(cuda, arguments), name: tensor}
            with pytest.raises(RuntimeError, match=f"{name} must be on the device of"):
                function(POINTS.to(cuda), 1.0, *[2] * (function is neighbor_matrix), **given)


BAD_BOXES = [
    ({"cell": torch.ones(3, 3)}, "cell must not be singular"),
    ({"cell": torch.eye(3) * NAN}, "cell must be finite"),
    ({"cell": torch.eye(3) / 100}, "cell must have at most 1048576 periodic images"),
    ({"cell": torch.eye(3) * 1e12}, "cell must have edges within"),
    ({"cell": torch.tensor([[1, 0, 0], [1e5, 1, 0], [0, 1e5, 1]])}, "cell must"),
    ({**TWO_CELLS, "cell": torch.eye(3) * ITEMS.flip(0).view(2, 1, 1)}, "singular.* for item 1"),
    ({**TWO_CELLS, "batch": ITEMS + 1}, "batch must be at least 0 and below the number of cells"),
    ({**TWO_CELLS, "batch": ITEMS - 2**40}, "batch must be at least 0"),
    ({"points": POINTS + 1e10 * ITEMS[:, None]}, "(positions|points) must lie within .* 1 beyond"),
]
BAD_QUERIES = [
    ({"queries": POINTS + 1e10}, "queries must lie within .* query 0 beyond"),
    ({**TWO_CELLS, "queries": POINTS, "query_batch": ITEMS * 2}, "query_batch must .* for query 1"),
]
BAD_TYPES = [
    ({**TYPED, "types": ITEMS * 2}, "types must be from 0 to 1, .* got 2 for atom 1"),
    ({**TYPED, "types": ITEMS - 1}, "types must be from 0 to 1, .* got -1 for atom 0"),
    ({**TYPED, "types": ITEMS << 32}, "types must be from 0 to 1, .* got 4294967296 for atom 1"),
    ({**TYPED, "types": ITEMS * 2, "cell": None}, "types must be from 0 to 1"),
    ({**TYPED, "type_cutoffs": TABLE[:0, :0]}, "types must be from 0"),
    ({**TYPED, "type_cutoffs": TABLE.triu()}, r"type_cutoffs must be symmetric.* 1 at \[0, 1\]"),
    ({**TYPED, "type_cutoffs": -TABLE}, "type_cutoffs must .* not negative or NaN, got -1"),
    ({**TYPED, "type_cutoffs": TABLE * NAN}, "type_cutoffs must .* got NaN"),
]


@pytest.mark.parametrize("sort", [None, "distance"])
def test_bad_values_in_a_list(device, sort):
    for changes, message in BAD_BOXES + BAD_QUERIES + BAD_TYPES:
        assert_raises(neighbor_list, device, [({**changes, "sort": sort}, message)])
        fixed = {**changes, "sort": sort, "max_pairs": 5}
        if device == "cpu":
            assert_raises(neighbor_list, device, [(fixed, message)])
        else:
            pairs = call(neighbor_list, device, fixed)
            assert pairs.count == -1 and pairs.i.tolist() == pairs.j.tolist() == [-1] * 5, message
            assert not pairs.shifts.any() and not pairs.vectors.any()


@pytest.mark.parametrize("function", [neighbor_matrix, radius_count, dbscan])
def test_bad_values_in_a_call_that_never_waits(device, function):
    cases = BAD_BOXES if function is dbscan else BAD_BOXES + BAD_QUERIES
    if device == "cpu":
        assert_raises(function, device, cases)
        return
    for changes, message in cases:
        found = call(function, device, changes)
        if function is neighbor_matrix:
            assert (found.index == -1).all(), message
            assert not any(part.any() for part in (found.shifts, found.vectors, found.truncated))
            found = found.counts
        assert found.tolist() == [-2 if function is dbscan else -1] * 2, message


def test_a_huge_min_points_leaves_only_noise(device):
    for min_points in (2**31, 2**32 + 1, 2**63 - 1):
        assert call(dbscan, device, {"min_points": min_points}).tolist() == [-1, -1]
