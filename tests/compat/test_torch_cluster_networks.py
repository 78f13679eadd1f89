"""torch_cluster's `knn`, `knn_graph`, `nearest`, `fps` and `grid_cluster`."""

import math

import pytest
import torch

from sampling_reference import nearest_rows, samples_by_item, sequential_samples
from spatial_hash.compat.torch_cluster import fps, grid_cluster, knn, knn_graph, nearest


def pairs_of(rows):
    """Queries in row 0."""
    pairs = [[query, point] for query, (row, _) in enumerate(rows) for point in row]
    return [list(ends) for ends in zip(*pairs, strict=True)]


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    ("width", "k", "dtype"),
    [(1, 2, torch.int64), (2, 150, torch.half), (3, 8, torch.float32), (6, 5, torch.float64)],
)
def test_neighbours_equal_brute_force(device, width, k, dtype, batched):
    # Tenths tie or not by the order of summing.
    x = (torch.randint(-20, 20, (300, width)) * (0.1 if dtype.is_floating_point else 1)).to(
        device, dtype
    )
    if dtype.is_floating_point:
        x[7, 0], x[9, -1] = math.nan, math.inf
    exact, y = x if dtype.is_floating_point else x.double(), x.flip(0)[:50]
    batch = torch.randint(3, (300,), device=device) if batched else None
    batch_y = batch[:50] if batched else None
    expected = pairs_of(nearest_rows(exact, exact.flip(0)[:50], k, batch, batch_y))
    assert knn(x, y, k, batch, batch_y).tolist() == expected
    for loop in (False, True):
        expected = pairs_of(nearest_rows(exact, exact, k, batch, batch, exclude_self=not loop))
        assert knn_graph(x, k, batch, loop, "target_to_source").tolist() == expected
        assert knn_graph(x, k, batch, loop).tolist() == expected[::-1]


def test_a_point_among_duplicates_keeps_k_others(device):
    edges = knn_graph(torch.ones(4, device=device), 2)
    assert edges.dtype == torch.int64 and edges[0].tolist() == [1, 2, 0, 2, 0, 1, 0, 1]


def test_few_rows_or_none(device):
    x = torch.tensor([3.0, 1], device=device)
    assert knn(x, x[:1] * 0, 10**6).tolist() == [[0, 0], [1, 0]]
    for edges in (knn(x[:0], x, 2), knn(x, x[:0], 2), knn(x, x, 0), knn_graph(x[:1], 2)):
        assert edges.shape == (2, 0)
    assert nearest(x, x[:0]).tolist() == [-1, -1]
    for result in (
        nearest(x[:0], x),
        fps(x[:0]),
        fps(x[:0], x[:0].long()),
        grid_cluster(x[:0], x[:1]),
    ):
        assert result.shape == (0,) and result.dtype == torch.int64


@pytest.mark.parametrize("width", [2, 9])
def test_cosine(device, width):
    x, y = torch.randn(60, width, dtype=torch.float64), torch.randn(20, width, dtype=torch.float64)
    cosines = torch.cosine_similarity(y[1:, None], x[1:], dim=2)
    x[0], y[0], x[1], x[2] = 0, 0, x[1] * 1e200, x[2] * 1e-200
    edges = knn(x.to(device), y.to(device), 4, cosine=True).cpu()
    assert edges[0].equal(torch.arange(1, 20).repeat_interleave(4))
    assert edges[1].equal(cosines.topk(4).indices.flatten() + 1)


@pytest.mark.parametrize("width", [3, 5])
def test_nearest(device, width):
    x, y = torch.randn(90, width, device=device), torch.randn(30, width, device=device)
    x[4] = math.nan
    of_x, of_y = (torch.arange(len(it), device=device) * 3 // len(it) * 2 for it in (x, y))
    for batches in [(None, None), (of_x, of_y), (of_x * 0, None)]:
        rows = nearest_rows(y, x, 1, *([] if batches[1] is None else batches[::-1]))
        assert nearest(x, y, *batches).tolist() == [[*row, -1][0] for row, _ in rows]
    for batches, message in [
        ((of_x.flip(0), of_y), "batch_x must be sorted"),
        ((of_x, of_y.flip(0)), "batch_y must be sorted"),
        ((of_x, of_y // 2), "same examples"),
        ((of_x, None), "same examples"),
        ((of_x[1:], of_y), "batch_x must have shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            nearest(x, y, *batches)


@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
def test_fps_is_sequential_for_each_example(device, shape):
    src = (torch.randint(30, (2350, *shape)) * 0.1).to(device)
    rows, ptr = src.view(len(src), -1), [0, 50, 50, 2250, 2350]
    batch = torch.repeat_interleave(torch.tensor(ptr).diff()).to(device)
    src[2260:] = math.nan
    ratios = torch.tensor([0.3, 1, 0.01, 0.5], dtype=torch.float64)
    # 50 rows at 0.3 give 16 in float32.
    for ratio, counts in [
        (0.3, [16, 0, 660, 31]),
        (ratios, [16, 0, 22, 50]),
        (None, [25, 0, 1100, 50]),
    ]:
        expected = [i for row in samples_by_item(rows, counts, batch, from_left=True) for i in row]
        for examples in [
            {"batch": batch},
            {"ptr": ptr},
            {"ptr": torch.tensor(ptr), "batch": batch * 0},
        ]:
            assert fps(src, ratio=ratio, random_start=False, **examples).tolist() == expected
    shuffled = batch[torch.randperm(len(batch))]
    expected = samples_by_item(rows, [1, 0, 22, 1], shuffled, from_left=True)
    assert fps(src, shuffled, 0.01, False).tolist() == [i for row in expected for i in row]
    alone = sequential_samples(rows, 24, from_left=True)
    assert fps(src, None, 0.01, False).tolist() == fps(src, batch, 0.01, False, 1).tolist() == alone
    assert fps(src, None, 1, False, ptr=[3, 4]).tolist() == [3]


def test_a_random_start_is_uniform_over_finite_rows_and_follows_the_seed(device):
    src = torch.tensor([0, math.nan, math.nan, 1, 4, 10], device=device).repeat(2000)
    batch, results = torch.arange(len(src), device=device) // 6, []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append((fps(src, batch) % 6).view(-1, 3))
    assert results[0].equal(results[1]) and not results[0].equal(results[2])
    rows, counts = results[0].unique(dim=0, return_counts=True)
    assert rows.tolist() == [[0, 5, 4], [3, 5, 4], [4, 5, 0], [5, 0, 4]]
    assert counts.min() > 420


def test_grid_cluster(device):
    pos = torch.tensor([[0, 0], [11, 9], [2, 8], [2, 2], [8, 3], [math.nan, 99]], device=device)
    size, start, end = pos.new_tensor([[5, 5], [-1, -1], [19, 19]])
    assert grid_cluster(pos, size).tolist() == [0, 5, 3, 0, 1, -1]
    assert grid_cluster(pos.half()[:, None], size, start).tolist() == [0, 8, 3, 0, 1, -1]
    assert grid_cluster(pos[:5].long(), size.long(), None, end).tolist() == [0, 6, 4, 0, 1]
    assert grid_cluster(pos[:5, 0], size[:1], size[:1] + 1).tolist() == [-1, 1, 0, 0, 0]


def test_bad_arguments_are_named(device):
    x, batch = torch.rand(4, 2, device=device), torch.tensor([0, 0, 1, 1], device=device)
    for name, call in [
        *[("ratio", lambda it=it: fps(x, ratio=it)) for it in (0, -0.5, 1.5, math.nan, x[0] + 1)],
        ("ratio", lambda: fps(x, ratio=x[0])),
        ("ratio", lambda: fps(x, batch, x[:3, 0])),
        ("ratio", lambda: fps(x, None, x[:3, 0], ptr=[0, 2, 4])),
        ("batch", lambda: fps(x, batch - 1, x[0])),
        ("batch", lambda: fps(x, batch[1:])),
        *[("ptr", lambda it=it: fps(x, ptr=it)) for it in ([], [0, 5], [0, 3, 2], [-1, 4], x[0])],
        ("src", lambda: fps(x[0, 0])),
        ("k", lambda: knn(x, x, -1)),
        ("y", lambda: knn(x, x[:, :1], 1)),
        ("y", lambda: nearest(x, x.double())),
        ("x", lambda: knn_graph(x[None], 1)),
        ("batch_y", lambda: knn(x, x, 1, batch)),
        ("batch_y", lambda: knn(x, x, 1, batch, batch[1:])),
        ("flow", lambda: knn_graph(x, 1, flow="up")),
        ("size", lambda: grid_cluster(x, x[0, :1])),
        ("size", lambda: grid_cluster(x, torch.zeros(2))),
        ("start", lambda: grid_cluster(x, x[0], x[0, :1])),
    ]:
        with pytest.raises(Exception, match=rf"\b{name} must"):
            call()
