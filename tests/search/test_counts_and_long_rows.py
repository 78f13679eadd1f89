"""`radius_count`, and searches whose rows are few or long, which a GPU shares out differently."""

import math

import pytest
import torch
from scipy.spatial import cKDTree

from neighbor_reference import brute_force, by_index
from spatial_hash import radius_count, radius_search
from spatial_hash.compat import torch_cluster
from support import assert_identical, assert_same, no_waiting


def lattice(count, dims, device, dtype=torch.float32, steps=32):
    """Points in the unit cube, with exact distances of which many are equal."""
    return (torch.randint(steps, (count, dims)) / steps).to(device, dtype)


def check(points, radius, **options):
    for sort in (None, "index", "distance"):
        expected = brute_force(points, radius, sort=sort, **options)
        found = radius_search(points, radius, return_distances=True, sort=sort, **options)
        assert_same(found if sort else by_index(*found), expected)
        if sort:
            wide = radius_search(points, radius, sort=sort, index_dtype=torch.long, **options)
            assert_same(wide[:2], expected[:2])
    assert_same([radius_count(points, radius, **options)], [expected[1].diff()])
    return expected[1].diff()


@pytest.mark.parametrize(
    ("metric", "dims", "dtype"),
    [
        ("L2", 3, torch.float32),
        ("L2", 2, torch.float64),
        ("L1", 3, torch.half),
        ("Linf", 1, torch.float32),
    ],
)
def test_counts_equal_brute_force(device, metric, dims, dtype):
    points, queries = (lattice(count, dims, device, dtype, 16) for count in (700, 90))
    points[3, 0], points[9, -1], queries[5, 0] = math.nan, math.inf, -math.inf
    batch, query_batch = (torch.randint(-1, 2, (n,), device=device) * 10**10 for n in (700, 90))
    for options in [
        {},
        {"inclusive": False, "exclude_self": True},
        {"batch": batch, "exclude_self": True},
        {"queries": queries, "inclusive": False},
        {"queries": queries, "batch": batch, "query_batch": query_batch},
    ]:
        expected = brute_force(points, 0.25, metric=metric, **options)[1].diff().int().to(device)
        assert_identical(radius_count(points, 0.25, metric=metric, **options), expected)


def test_counts_of_nothing(device):
    points = torch.zeros(3, 2, device=device)
    assert radius_count(points[:0], 1.0, points).tolist() == [0, 0, 0]
    assert (
        radius_count(points, 1.0, points[:0]).shape == radius_count(points[:0], 1.0).shape == (0,)
    )


@pytest.mark.parametrize(
    ("count", "radius", "dtype", "batched"),
    [
        (1, 2.0, torch.float32, False),
        (8, 0.5, torch.float64, False),
        (37, 0.375, torch.float32, True),
        (512, 0.125, torch.float32, False),
    ],
)
def test_a_few_queries_in_a_large_cloud(device, count, radius, dtype, batched):
    points, queries = (lattice(n, 3, device, dtype) for n in (33_000, count))
    points[7, 1], queries[2:3], queries[4:5] = math.nan, math.nan, 50
    options = {"queries": queries}
    if batched:
        options["batch"] = torch.randint(2, (len(points),), device=device)
        options["query_batch"] = torch.randint(3, (count,), device=device)
    assert check(points, radius, **options).max() > (2048 if count < 512 else 256)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("longest", [32, 64, 128, 256, 2048, 2600])
def test_sorted_rows_of_every_length(device, longest, dtype):
    """Rows this long are sorted one by one only in a list that is over 1,024 times as long."""
    lengths = torch.tensor([longest, longest - 1, longest // 2 + 1, 1, 0, 2])
    batch = torch.repeat_interleave(lengths)[torch.randperm(int(lengths.sum()))].to(device)
    points, queries = lattice(len(batch), 3, device, dtype, 4), lattice(6, 3, device, dtype, 4)
    items = torch.arange(6, device=device)
    assert_same([check(points, 2.0, queries=queries, batch=batch, query_batch=items)], [lengths])
    for sort in ("index", "distance"):
        index, _, distances = brute_force(points, 2.0, queries, batch, items, sort=sort)
        found = radius_search(
            points, 2.0, queries.repeat(420, 1), batch, items.repeat(420),
            return_distances=True, sort=sort,
        )  # fmt: skip
        assert torch.equal(found.index, index.to(found.index).repeat(420))
        assert torch.equal(found.distances, distances.to(device).repeat(420))


@pytest.mark.parametrize("neighbors", [20, 55, 130])
def test_full_warps_with_rows_of_each_length(device, neighbors):
    # Denser along x, so that rows within a search differ too.
    points = torch.rand(70_000, 3, device=device) ** torch.tensor([1.3, 1, 1], device=device)
    radius = (neighbors / (len(points) * 4 / 3 * math.pi)) ** (1 / 3)
    index, row_splits, _ = by_index(*radius_search(points, radius))
    expected = cKDTree(points.cpu().double()).query_ball_point(points.cpu()[::9], radius)
    rows = index.tensor_split(row_splits[1:-1].cpu())[::9]
    assert sum(row.tolist() != theirs for row, theirs in zip(rows, expected, strict=True)) <= 2


def test_a_search_tells_torch_of_its_wait_and_may_wait_long(cuda):
    points = torch.rand(1000, 3, device=cuda)
    expected = radius_search(points, 0.1)
    with pytest.raises(RuntimeError, match="synchronizing"), no_waiting():
        radius_search(points, 0.1)
    # Behind work that outlasts the host's polling.
    torch.cuda._sleep(10**8)
    assert_identical(radius_search(points, 0.1), expected)


def test_many_queries_of_which_a_few_have_long_rows(device):
    points = torch.cat([lattice(300, 2, device, steps=256) * 16, lattice(2100, 2, device) / 8 - 3])
    queries = lattice(16_500, 2, device, steps=256) * 16
    queries[::4000] = -3
    expected = brute_force(points[:300], 1.0, queries)[1].diff()
    expected[::4000] = 2100
    assert_same([radius_count(points, 1.0, queries)], [expected])
    expected = brute_force(points, 1.0, queries, sort="distance")
    assert_same(
        radius_search(points, 1.0, queries, return_distances=True, sort="distance"), expected
    )


@pytest.mark.parametrize("width", [3, 5])
@pytest.mark.parametrize("count", [8, 200])
def test_the_drop_in_with_a_few_queries_in_a_large_cloud(device, count, width):
    x = lattice(33_000, width, device)
    y, r = x[:count].clone(), 0.625 if count == 8 else 0.375
    y[2] = 50
    batch = torch.randint(2, (len(x),), device=device)
    near = sum((y[:, None, axis] - x[:, axis]).square() for axis in range(width)) < r * r
    for skip, batches in [
        (False, (None, None)),
        (True, (None, None)),
        (True, (batch, batch[:count])),
    ]:
        within = near.clone() if batches[0] is None else near & (batches[1][:, None] == batch)
        if skip:
            within.diagonal().fill_(False)
        pairs = within.nonzero().T
        column = torch.arange(pairs.shape[1], device=device) - torch.searchsorted(
            *[pairs[0].contiguous()] * 2
        )
        assert column.max() > 300
        for most in (32, 300, None):
            found = torch_cluster.radius(x, y, r, *batches, most, ignore_same_index=skip)
            assert torch.equal(found, pairs[:, column < (most or len(x))])
