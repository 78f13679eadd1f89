"""PyTorch3D's `knn_points`, `knn_gather`, `sample_farthest_points` and `chamfer_distance`."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch

from sampling_reference import nearest_rows, padded, sequential_samples
from spatial_hash.compat.pytorch3d import (
    chamfer_distance,
    knn_gather,
    knn_points,
    sample_farthest_points,
)
from support import assert_identical, no_waiting


@pytest.mark.parametrize("norm", [1, 2])
@pytest.mark.parametrize(
    ("rows", "width", "K", "dtype"),
    [
        (70, 3, 5, torch.float32),
        (4200, 3, 1, torch.float32),
        (70, 2, 80, torch.half),
        (70, 8, 3, torch.float64),
    ],
)
def test_knn_points_equals_brute_force(device, rows, width, K, dtype, norm):
    p1, p2 = ((torch.randint(20, (4, size, width)) * 0.1).to(device, dtype) for size in (21, rows))
    p2[0, 3] = math.inf
    lengths1, lengths2 = torch.tensor([[21, 0, 9, 21], [rows, rows, 2, 0]], device=device)
    dists, idx, knn = knn_points(p1, p2, lengths1, lengths2, norm, K, return_nn=True)
    assert idx.dtype == torch.int64 and dists.shape == idx.shape == (4, 21, K)
    for n in range(4):
        expected = nearest_rows(p2[n, : lengths2[n]], p1[n, : lengths1[n]], K, norm=norm)
        expected += [([], [])] * (21 - len(expected))
        for found, field in [(idx, 0), (dists, 1)]:
            assert found[n].tolist() == [row[field] + [0] * (K - len(row[0])) for row in expected]
        assert knn[n, :, : lengths2[n]].equal(p2[n][idx[n, :, : lengths2[n]]])
        assert not knn[n, :, lengths2[n] :].any()


@pytest.mark.parametrize("width", [3, 4])
def test_a_query_that_is_not_finite_shows_in_the_loss(device, width):
    p1, p2 = torch.rand(2, 1, 3, width, device=device)
    p1[0, 1:, 0] = math.inf
    dists, idx, _ = knn_points(p1, p2, torch.tensor([2], device=device), K=2)
    assert dists[0].isnan().all(1).tolist() == [False, True, False] and not idx[0, 1:].any()
    assert chamfer_distance(p1, p2)[0].isnan()


@pytest.mark.parametrize("norm", [1, 2])
@pytest.mark.parametrize("width", [2, 4])
def test_knn_points_is_twice_differentiable(device, width, norm):
    p1, p2 = (
        torch.randn(2, 3, width, dtype=torch.float64, device=device).requires_grad_() for _ in "12"
    )
    lengths = torch.tensor([3, 1], device=device)

    def call(p1, p2):
        return knn_points(p1, p2, lengths, lengths, norm, K=2, return_nn=True)[::2]

    assert torch.autograd.gradcheck(call, (p1, p2), check_forward_ad=True, nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(call, (p1, p2), nondet_tol=1e-12, fast_mode=True)
    (gradient,) = torch.autograd.grad(knn_points(p1, p1, norm=norm).dists.sum(), p1)
    assert not gradient.any()


@pytest.mark.parametrize("width", [3, 4])
@pytest.mark.parametrize(
    ("clouds", "P1", "P2", "K"), [(0, 2, 2, 1), (2, 0, 2, 1), (2, 2, 0, 3), (2, 2, 2, 0)]
)
def test_empty_shapes(device, clouds, P1, P2, K, width):
    p1, p2 = (
        torch.rand(clouds, rows, width, device=device, requires_grad=True) for rows in (P1, P2)
    )
    dists, idx, knn = knn_points(p1, p2, K=K, return_nn=True)
    assert knn.shape == (*dists.shape, width) == (clouds, P1, K, width)
    assert not (dists.any() or idx.any() or knn.any())
    (dists.sum() + knn.sum()).backward()
    assert not p1.grad.any() and not p2.grad.any()
    samples, idx = sample_farthest_points(p2, K=K)
    assert samples.shape == (clouds, K, width) and (P2 > 0 or (idx == -1).all())
    for reduction in ("mean", "max"):
        assert K == 0 or chamfer_distance(p1, p2, point_reduction=reduction)[0] == 0


def test_knn_gather_reads_a_padded_row_and_refuses_a_wild_index(device):
    x, idx = torch.tensor([[[1.0], [2]]], device=device), torch.tensor([[[1, 0, 0]]], device=device)
    assert knn_gather(x, idx).flatten().tolist() == [2, 1, 0]
    assert knn_gather(x, idx, idx[0, 0, :1]).flatten().tolist() == [2, 0, 0]
    with pytest.raises(RuntimeError, match="index"):
        knn_gather(x.cpu(), idx.cpu() + 1)


@pytest.mark.parametrize(
    ("width", "dtype"), [(3, torch.float32), (2, torch.half), (5, torch.float64)]
)
@pytest.mark.parametrize("K", [40, (7, 40, 3, 0), torch.tensor([7, 40, 3, 0])], ids=type)
def test_sample_farthest_points(device, K, width, dtype):
    points = (torch.randint(9, (4, 2100, width)) * 0.1).to(device, dtype).requires_grad_()
    lengths, counts = [2100, 30, 0, 9], torch.as_tensor(K).expand(4).tolist()
    samples, idx = sample_farthest_points(points, torch.tensor(lengths, device=device), K)
    assert samples.dtype == torch.promote_types(dtype, torch.float32) and idx.dtype == torch.int64
    samples.sum().backward()
    for n in range(4):
        row = sequential_samples(points[n, : lengths[n]], counts[n], from_left=True)
        assert idx[n].tolist() == padded(row, 40)
        assert (samples[n, : len(row)] == points[n, row]).all() and not samples[n, len(row) :].any()
        assert points.grad[n, :, 0].nonzero().flatten().tolist() == sorted(row)


def test_random_starts_stay_within_the_lengths(device):
    points, lengths = torch.rand(200, 50, 3, device=device), torch.full((200,), 3, device=device)
    idx = sample_farthest_points(points, lengths, 1, random_start_point=True)[1]
    assert idx.unique().tolist() == [0, 1, 2]


def one_way(x, y, x_normals, y_normals, norm, abs_cosine):
    distances, nearest = (x[:, None] - y).abs().pow(norm).sum(2).min(1)
    cosines = torch.cosine_similarity(x_normals, y_normals[nearest], eps=1e-6)
    return distances, 1 - (cosines.abs() if abs_cosine else cosines)


@pytest.mark.parametrize("single", [False, True])
@pytest.mark.parametrize(
    ("of_clouds", "of_points"),
    [*itertools.product(["mean", "sum", None], ["mean", "sum", "max"]), (None, None)],
)
def test_chamfer_distance_equals_a_loop(device, of_clouds, of_points, single):
    x, x_normals, y, y_normals = inputs = [
        torch.randn(3, rows, 3, dtype=torch.float64, device=device, requires_grad=True)
        for rows in (9, 9, 12, 12)
    ]
    given = torch.tensor([[9, 4, 1], [5, 12, 2]], device=device)
    weighted = x.new_tensor([0.5, 2, 0])
    for lengths, weights, norm in [([None] * 2, None, 2), (given, weighted, 1)]:
        x_lengths, y_lengths = ([9] * 3, [12] * 3) if weights is None else lengths
        sides = [(x, x_normals, x_lengths), (y, y_normals, y_lengths)]
        expected = []
        for field in range(1 if of_points == "max" else 2):
            ways = []
            for (a, of_a, in_a), (b, of_b, in_b) in [sides, sides[::-1]][: 2 - single]:
                rows = []
                for n in range(3):
                    i, j = slice(in_a[n]), slice(in_b[n])
                    row = one_way(a[n, i], b[n, j], of_a[n, i], of_b[n, j], norm, norm == 2)[field]
                    row = row * (1 if weights is None else weights[n])
                    whole = torch.nn.functional.pad(row, [0, a.shape[1] - len(row)])
                    rows.append(getattr(row, of_points)() if of_points else whole)
                ways.append(torch.stack(rows))
            if of_points is None:
                expected.append(ways[0] if single else tuple(ways))
                continue
            loss = torch.stack(ways).amax(0) if of_points == "max" else sum(ways)
            divisor = 1 if of_clouds == "sum" else 3 if weights is None else 2.5
            expected.append(loss.sum() / divisor if of_clouds else loss)
        normals = [None] * 2 if of_points == "max" else [x_normals, y_normals]
        found = chamfer_distance(
            x, y, *lengths, *normals, weights, of_clouds, of_points, norm, single, norm == 2
        )
        torch.testing.assert_close(found, (*expected, None)[:2])
        if of_points == "mean":
            gradients = [torch.autograd.grad(sum(it).sum(), inputs) for it in (found, expected)]
            torch.testing.assert_close(*gradients)


def test_chamfer_distance_of_objects_and_of_no_weight(device):
    x, y, lengths = *torch.rand(2, 2, 5, 3, device=device), torch.tensor([2, 5], device=device)
    clouds = SimpleNamespace(
        points_padded=lambda: x, num_points_per_cloud=lambda: lengths, normals_padded=lambda: y
    )
    assert_identical(
        chamfer_distance(clouds, y, y_normals=x), chamfer_distance(x, y, lengths, None, y, x)
    )
    assert chamfer_distance(x, y, weights=x.new_zeros(2))[0] == 0


@pytest.mark.caching_allocator
@pytest.mark.parametrize(("rows", "width"), [(100, 3), (5000, 3), (100, 5)])
def test_a_step_replays_in_a_graph(cuda, rows, width):
    x, lengths = torch.rand(2, rows, width, device=cuda), torch.tensor([rows, 50], device=cuda)

    def step():
        samples, idx = sample_farthest_points(x, lengths, 60)
        return [idx, *knn_points(samples, x, K=3)[:2], chamfer_distance(x, samples, lengths)[0]]

    with no_waiting():
        step()
        sample_farthest_points(x, lengths, [3, 4], random_start_point=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    x.normal_()
    graph.replay()
    assert_identical(results, step())


def test_bad_arguments_are_value_errors_in_the_originals_words():
    x, two = torch.rand(2, 5, 3), torch.tensor([2, 2])
    for message, wrong in [
        ("Support for 1 or 2 norm.", {"norm": 3}),
        ("batch_reduction must be one of", {"batch_reduction": "max"}),
        ("point_reduction must be one of", {"point_reduction": "min"}),
        ("batch_reduction must be None", {"point_reduction": None}),
        ("Expected points to be of shape", {"y": x[0]}),
        ("Expected lengths to be of shape", {"x_lengths": two[:1]}),
        ("y_lengths must be at most 5", {"y_lengths": two * 3}),
        ("Expected normals to be of shape", {"x_normals": x[0]}),
        ("with normals", {"x_normals": x, "y_normals": x, "point_reduction": "max"}),
        ("Pointclouds objects or torch.Tensor", {"y": [1]}),
        ("weights must not be negative", {"weights": -two}),
        ("weights must be of shape", {"weights": two[:1]}),
    ]:
        with pytest.raises(ValueError, match=message):
            chamfer_distance(**{"x": x, "y": x, **wrong})
    for name, call in [
        *[
            ("K", lambda K=K: sample_farthest_points(x, K=K))
            for K in (-1, [1], [1, -1], -two, two / 2)
        ],
        ("lengths", lambda: sample_farthest_points(x, two * 3)),
        ("points", lambda: sample_farthest_points(x[0])),
        *[("K", lambda K=K: knn_points(x, x, K=K)) for K in (-1, 65537)],
        ("p2", lambda: knn_points(x, x[:1])),
        ("p2", lambda: knn_points(x, x.double())),
        ("p1", lambda: knn_points(x.long(), x)),
        ("lengths2", lambda: knn_points(x, x, None, two[:1])),
        ("idx", lambda: knn_gather(x, two)),
    ]:
        with pytest.raises(ValueError, match=rf"\b{name} must"):
            call()
