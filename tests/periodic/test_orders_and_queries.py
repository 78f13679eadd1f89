"""Sorted lists, queries, types, matrices and counts, against brute force."""

import pytest
import torch

from periodic_reference import (
    SCENES,
    assert_list,
    assert_matrix,
    brute_pairs,
    crystals,
    halved,
    in_order,
    on,
    scene,
    select,
    single,
)
from spatial_hash import neighbor_list, neighbor_matrix, radius_count
from support import assert_identical, assert_same, threads

SORTS = [None, "i", "index", "distance"]
FEW_SCENES = ["one small cell", "small and large cells", "rows of every length"]


@pytest.mark.parametrize("sort", SORTS)
@pytest.mark.parametrize("name", SCENES)
def test_lists(device, name, sort):
    system, queries, pairs, query_pairs = scene(name)
    system, queries = on(device, system), on(device, queries)
    assert len(pairs[0]) and len(query_pairs[0])
    assert_list(neighbor_list(**system, sort=sort), pairs, sort)
    assert_list(neighbor_list(**system, sort=sort, half=True), halved(pairs), sort)
    assert_list(neighbor_list(**system, **queries, sort=sort), query_pairs, sort)


@pytest.mark.parametrize("name", SCENES)
def test_matrices(device, name):
    system, queries, pairs, query_pairs = scene(name)
    system, queries = on(device, system), on(device, queries)
    for k in (33,) if name == "many atoms" else (1, 32, 33, 100):
        found = neighbor_matrix(**system, k=k)
        assert_matrix(found, pairs, len(system["positions"]), k)
        found = neighbor_matrix(**system, **queries, k=k)
        assert_matrix(found, query_pairs, len(queries["queries"]), k)
    dtypes = [torch.int32, torch.int32, system["positions"].dtype, torch.int32, torch.bool]
    assert [part.dtype for part in found] == dtypes


def test_a_matrix_wider_than_its_longest_row(device):
    system, _, pairs, _ = scene("rows of every length")
    found = neighbor_matrix(**on(device, system), k=5000)
    assert_matrix(found, pairs, len(system["positions"]), 5000)
    assert found.counts.max() > 2048 and not found.truncated.any()


@pytest.mark.parametrize("name", [name for name in SCENES if name != "no cell"])
def test_counts(device, name):
    system, queries, pairs, query_pairs = scene(name)
    system, queries = on(device, system), on(device, queries)
    points, radius = system.pop("positions"), system.pop("cutoff")
    others = pairs[0].bincount(minlength=len(points)).int().to(device)
    assert_identical(radius_count(points, radius, exclude_self=True, **system), others)
    for inclusive in (False, True):
        counts = radius_count(points, radius, inclusive=inclusive, **system)
        assert_identical(counts, others + points.isfinite().all(1))
    counts = radius_count(points, radius, **system, **queries)
    assert_same([counts], [query_pairs[0].bincount(minlength=len(queries["queries"]))])


@pytest.mark.parametrize("name", [*FEW_SCENES, "cubic lattice", "no cell", "two dimensions"])
def test_types(device, name):
    system, _, pairs, _ = scene(name)
    types = torch.randint(4, (len(system["positions"]),))
    # Some are 0, some beyond the cutoff, and some exactly a pair's length.
    table = torch.tensor(
        [[0, 0.5, 1, 0.75], [0.5, 9, 0.25, 1], [1, 0.25, torch.inf, 0], [0.75, 1, 0, 0.9]]
    )
    limits = table.double()[types[pairs[0]], types[pairs[1]]]
    expected = select(pairs, pairs[3].square().sum(1) < limits**2)
    assert 0 < len(expected[0]) < len(pairs[0])
    for sort, dtype in zip(SORTS, [torch.long, torch.int, torch.uint8, torch.short], strict=True):
        given = on(device, {**system, "types": types.to(dtype), "type_cutoffs": table.T})
        assert_list(neighbor_list(**given, sort=sort), expected, sort)
        assert_list(neighbor_list(**given, sort=sort, half=True), halved(expected), sort)


@pytest.mark.parametrize(
    ("name", "sort"),
    [
        *[("one small cell", sort) for sort in SORTS],
        *[("small and large cells", sort) for sort in (None, "index")],
        ("rows of every length", "distance"),
    ],
)
def test_max_pairs_pads_a_list_or_keeps_a_sorted_subset(device, name, sort):
    system, queries, pairs, query_pairs = scene(name)
    for options, whole in [({}, pairs), ({"half": True}, halved(pairs)), (queries, query_pairs)]:
        given, count = on(device, {**system, **options, "sort": sort}), len(whole[0])
        padded = neighbor_list(**given, max_pairs=count + 70)
        assert_list(padded._make([*select(padded[:4], slice(count)), padded.count]), whole, sort)
        for part, padding in zip(padded[:4], [-1, -1, 0, 0], strict=True):
            assert len(part) == count + 70 and (part[count:] == padding).all()
        for length in (1, count // 2 | 1, count - 1):
            cut = neighbor_list(**given, max_pairs=length)
            assert_identical(cut, neighbor_list(**given, max_pairs=length))
            assert cut.count == count and len(cut.i) == length
            kept = select(whole, torch.isin(keys(whole), keys(cut)))
            assert_list(cut._replace(count=length), kept, sort)
        assert neighbor_list(**given, max_pairs=0).count == count


def keys(pairs):
    """One number for each pair of a small system."""
    i, j, shifts = (part.cpu().long() for part in pairs[:3])
    return (i << 45) + (j << 30) + ((shifts + 512) << torch.tensor([0, 10, 20])).sum(1)


@pytest.mark.parametrize("side", [4.0, 2.25])
def test_a_few_queries_with_very_long_rows(device, side):
    system, queries = single(*crystals([(40_000, side)], step=1 / 32, query_count=7))
    pairs = brute_pairs(**system, **queries)
    assert pairs[0].bincount().max() > 2048
    given = on(device, {**system, **queries})
    for sort in SORTS:
        assert_list(neighbor_list(**given, sort=sort), pairs, sort)
    fixed = neighbor_list(**given, sort="distance", max_pairs=len(pairs[0]))
    assert_list(fixed, pairs, "distance")
    for k in (32, 300):
        assert_matrix(neighbor_matrix(**given, k=k), pairs, 7, k)
    counts = radius_count(given["positions"], 1.0, given["queries"], cell=given["cell"])
    assert_same([counts], [pairs[0].bincount(minlength=7)])


def test_lengths_are_ordered_in_float64(device):
    """In float32 the three are equally far."""
    positions = torch.tensor([[1, 2e-5], [1, 1e-5], [1, 0]], device=device)
    given = {"cell": 9 * torch.eye(2, device=device), "queries": positions.new_zeros(1, 2)}
    assert neighbor_list(positions, 2.0, sort="distance", **given).j.tolist() == [2, 1, 0]
    assert neighbor_matrix(positions, 2.0, 2, **given).index.tolist() == [[2, 1]]


def test_results_do_not_depend_on_the_threads(device):
    system, queries, pairs, _ = scene("many atoms")
    system, queries = on(device, system), on(device, queries)

    def results():
        cut = neighbor_list(**system, sort="distance", max_pairs=len(pairs[0]) // 2)
        return cut, neighbor_list(**system, **queries), neighbor_list(**system, sort="i")

    with threads(1):
        expected = results()
    with threads(3):
        assert_identical(results(), expected)
    assert_same(in_order(expected[2], "index")[:3], pairs[:3])


@pytest.mark.parametrize(("atoms", "rows"), [(0, 0), (0, 3), (3, 0)])
def test_no_atoms_or_no_queries(device, atoms, rows):
    positions, queries = (torch.zeros(count, 2, device=device) for count in (atoms, rows))
    given = {"cell": torch.eye(2, device=device), "queries": queries}
    for sort in SORTS:
        assert neighbor_list(positions, 1.0, sort=sort, **given).vectors.shape == (0, 2)
        padded = neighbor_list(positions, 1.0, sort=sort, max_pairs=2, **given)
        assert padded.count == 0 and padded.i.tolist() == [-1, -1]
    matrix = neighbor_matrix(positions, 1.0, 2, **given)
    assert matrix.index.tolist() == [[-1, -1]] * rows and matrix.shifts.shape == (rows, 2, 2)
    assert not any(part.any() for part in matrix[1:])
    assert radius_count(positions, 1.0, **given).tolist() == [0] * rows
