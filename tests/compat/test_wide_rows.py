"""The scans that serve the drop-ins past three columns."""

import math

import pytest
import torch

from sampling_reference import nearest_rows, padded, samples_by_item
from support import threads

ops = torch.ops.spatial_hash


def cloud(rows, width, dtype, has_ties):
    points = (torch.randint(3, (rows, width)) if has_ties else torch.randn(rows, width)).to(dtype)
    points[3::50, 0], points[4::50, -1] = math.nan, math.inf
    points[5::50] = torch.finfo(dtype).max
    return points


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    ("width", "k", "dtype", "norm", "has_ties"),
    [
        (1, 3, torch.float32, 2, True),
        (4, 1, torch.float32, 2, False),
        (5, 32, torch.float32, 2, True),
        (33, 40, torch.float64, 1, False),
        (64, 20, torch.bfloat16, 2, False),
        (7, 600, torch.float32, 2, True),
    ],
)
def test_nearest_rows_equal_brute_force(device, width, k, dtype, norm, has_ties, batched):
    points = cloud(900, width, dtype, has_ties)
    batch = torch.randint(-1, 2, (900,)) * 10**10 if batched else None
    queries, query_batch = (
        points[:70],
        batch[:70].where(torch.arange(70) != 9, 7) if batched else None,
    )
    for skips in (False, True):
        rows = nearest_rows(points, queries, k, batch, query_batch, norm, skips)
        batches = [batch.to(device), query_batch.to(device)] if batched else [None, None]
        with threads(1 + 2 * skips):
            index, distances = ops._nearest_rows(
                points.to(device), queries.to(device), k, *batches, 1, f"L{norm}", skips
            )
        assert index.tolist() == [padded(row, k) for row, _ in rows]
        expected = [row + [0] * (k - len(row)) for _, row in rows]
        is_finite = queries.isfinite().all(1)
        assert distances.cpu()[~is_finite].isnan().all()
        assert distances.where(is_finite.to(device)[:, None], 0).tolist() == expected


@pytest.mark.parametrize("k", [1, 2])
@pytest.mark.parametrize(
    ("rows", "width", "dtype", "norm", "has_ties"),
    [
        (1027, 3, torch.float32, 2, False),
        (512, 3, torch.float64, 1, True),
        (6, 2, torch.float32, 2, True),
    ],
)
def test_clouds_of_one_size(device, rows, width, dtype, norm, has_ties, k):
    points, queries = (cloud(3 * size, width, dtype, has_ties) for size in (rows, 131))
    points[-rows:-1], queries[6::50] = math.inf, -torch.finfo(dtype).max
    items = [torch.arange(len(each)) * 3 // len(each) for each in (points, queries)]
    expected = nearest_rows(points, queries, k, *items, norm)
    index, distances = ops._nearest_rows(
        points.to(device), queries.to(device), k, None, None, 3, f"L{norm}", False
    )
    assert index.tolist() == [padded(row, k) for row, _ in expected]
    assert distances[index >= 0].tolist() == [each for _, row in expected for each in row]


def test_no_rows(device):
    some, none = torch.rand(2, 5, device=device), torch.rand(0, 5, device=device)
    items = torch.zeros(2, dtype=torch.int64, device=device)
    assert (
        ops._nearest_rows(none, some, 1, items[:0], items, 1, "L2", False)[0].tolist() == [[-1]] * 2
    )
    assert ops._nearest_rows(none, some, 1, None, None, 1, "L2", False)[0].tolist() == [[-1]] * 2
    assert ops._nearest_rows(some, none, 3, items, items[:0], 1, "L2", False)[0].shape == (0, 3)


def test_bad_arguments_are_named(device):
    points, batch = torch.rand(4, 5, device=device), torch.arange(4, device=device)
    good = {"points": points, "queries": points, "k": 2, "batch": batch, "query_batch": batch}
    good |= {"clouds": 1, "metric": "L2", "skip_same_index": False}
    for name, wrongs in {
        "points": [points[0], points[:, :0], points.long()],
        "queries": [points[:, :4], points.double(), *[points.cpu()] * (device != "cpu")],
        "k": [0, 65537],
        "batch": [batch[:3], batch.float(), None],
        "query_batch": [batch[:3]],
        "clouds": [0, 2],
        "metric": ["Linf"],
    }.items():
        for wrong in wrongs:
            with pytest.raises(RuntimeError, match=f": {name} "):
                ops._nearest_rows(**good | {name: wrong})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("width", "has_ties"), [(3, False), (4, True), (37, False)])
def test_samples_are_the_sequential_ones(device, width, has_ties, dtype):
    sizes, counts = torch.tensor([1500, 0, 30, 9000, 5]), [150, 2, 40, 7, 0]
    batch = torch.repeat_interleave(sizes)[torch.randperm(10_535)]
    points, splits = cloud(len(batch), width, dtype, has_ties), torch.tensor([0, *counts]).cumsum(0)
    rows = samples_by_item(points, counts, batch, from_left=True)
    found = ops._farthest_rows(points.to(device), batch.to(device), splits.to(device), 199, None)
    assert [row.tolist() for row in found.split(counts)] == list(map(padded, rows, counts))
