"""Open3D's `KNNSearch` and `RadiusSearch`."""

import math

import pytest
import torch

from spatial_hash.compat.open3d import KNNSearch, RadiusSearch

POINT_SPLITS, QUERY_SPLITS = torch.tensor([[0, 200, 200, 203, 300], [0, 20, 25, 40, 40]])


def scene(device, dtype, metric):
    """Points, queries, and what lies between each pair: NaN if they may not meet."""
    points, queries = ((torch.randint(6, (rows, 3)) * 0.1).to(dtype) for rows in (300, 40))
    points[5], queries[6] = math.nan, math.inf
    offsets = (queries[:, None] - points).abs()
    powers = offsets.square() if metric == "L2" else offsets
    measures = offsets.amax(2) if metric == "Linf" else sum(powers.unbind(2))
    items = [torch.repeat_interleave(splits.diff()) for splits in (POINT_SPLITS, QUERY_SPLITS)]
    meets = (items[1][:, None] == items[0]) & measures.isfinite()
    return points.to(device), queries.to(device), measures.where(meets, math.nan)


def rows_of(result):
    lengths = result.neighbors_row_splits.diff().tolist()
    return zip(
        result.neighbors_index.cpu().split(lengths),
        result.neighbors_distance.cpu().split(lengths),
        strict=True,
    )


CASES = pytest.mark.parametrize(
    ("metric", "dtype", "index_dtype"),
    [
        ("L2", torch.float32, torch.int32),
        ("L1", torch.float64, torch.int64),
        ("Linf", torch.float32, torch.int64),
    ],
)


@CASES
@pytest.mark.parametrize("ignores", [False, True])
def test_knn_equals_brute_force(device, metric, dtype, index_dtype, ignores):
    points, queries, measures = scene(device, dtype, metric)
    search = KNNSearch(metric, ignores, True, index_dtype)
    result = search(points.requires_grad_(), queries, 7, POINT_SPLITS, QUERY_SPLITS)
    assert (
        result.neighbors_index.dtype == index_dtype and not result.neighbors_distance.requires_grad
    )
    for row, (index, distances) in zip(measures, rows_of(result), strict=True):
        nearest = row.argsort(stable=True)[:7]
        nearest = nearest[row[nearest] > 0 if ignores else row[nearest] >= 0]
        assert index.tolist() == nearest.tolist() and distances.equal(row[nearest])


@CASES
@pytest.mark.parametrize(("ignores", "normalizes"), [(False, False), (True, True)])
def test_radii_equal_brute_force(device, metric, dtype, index_dtype, ignores, normalizes):
    points, queries, measures = scene(device, dtype, metric)
    radii = (torch.randint(-1, 4, (40,)) * 0.1).to(dtype)
    search = RadiusSearch(metric, ignores, True, normalizes, index_dtype)
    result = search(points, queries, radii.to(device), POINT_SPLITS, QUERY_SPLITS)
    assert result.neighbors_index.dtype == index_dtype
    bounds = radii * radii.abs() if metric == "L2" else radii
    for row, bound, (index, distances) in zip(measures, bounds, rows_of(result), strict=True):
        within = (row < bound) & (row > 0 if ignores else True)
        assert sorted(index.tolist()) == within.nonzero().flatten().tolist()
        assert distances.equal(row[index] / (bound if normalizes else 1))


@pytest.mark.parametrize("ignores", [False, True])
def test_one_query_or_none(device, ignores):
    points = torch.eye(3, device=device)
    for rows, queries in [(3, 1), (0, 1), (3, 0)]:
        given = points[:rows], points[:queries] * 2
        for result in (
            KNNSearch(ignore_query_point=ignores)(*given, 10**6),
            RadiusSearch(ignore_query_point=ignores)(*given, points[:queries, 0] * 9),
        ):
            assert result.neighbors_row_splits.tolist() == [0, rows][: queries + 1]
            assert result.neighbors_distance.shape == (0,)


def test_bad_arguments_are_named(device):
    points, splits = torch.rand(4, 3, device=device), torch.tensor([0, 1, 4])
    knn, within = KNNSearch(), RadiusSearch()
    for name, call in [
        ("k", lambda: knn(points, points, 0)),
        ("points", lambda: knn(points[:, :2], points, 1)),
        ("queries", lambda: knn(points, points.double(), 1)),
        ("points_row_splits", lambda: knn(points, points, 1, splits[:2])),
        ("queries_row_splits", lambda: knn(points, points, 1, splits)),
        ("queries_row_splits", lambda: within(points, points, points[:, 0], splits, splits.int())),
        ("radii", lambda: within(points, points, points[0])),
        ("radii", lambda: within(points, points, points[:, 0].double())),
        ("metric", lambda: KNNSearch("L3")(points, points, 1)),
    ]:
        with pytest.raises(RuntimeError, match=rf"\b{name} must"):
            call()
    with pytest.raises(AssertionError, match="index_dtype"):
        RadiusSearch(index_dtype=torch.int16)
