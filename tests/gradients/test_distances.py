"""The backward pass of distances, at sizes of several tiles."""

import math

import pytest
import torch

from gradients import reference
from gradients.reference import assert_gradients_match, twin
from spatial_hash import HashGrid, NearestNeighbors, radius_knn, radius_search
from spatial_hash.compat.pytorch3d import ball_query
from support import assert_identical

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
each_metric = pytest.mark.parametrize("metric", ["L2", "L1", "Linf"])


def listed(points, radius, queries=None, **options):
    return radius_search(points, radius, queries, return_distances=True, **options)


def nearest(points, radius, queries=None, **options):
    return radius_knn(points, radius, 13, queries, **options)


def listed_in_grid(points, radius, queries=None, **options):
    grid = HashGrid()
    grid.build(points, radius)
    return grid.search(radius, queries, return_distances=True, index_dtype=torch.int64, **options)


def nearest_in_grid(points, radius, queries=None, **options):
    grid = HashGrid()
    grid.build(points, radius)
    return grid.knn(radius, 13, queries, keep="first", **options)


each_search = pytest.mark.parametrize("search", [listed, nearest])


def cloud(count, dims, dtype, device):
    """On a fine lattice, so that offsets and their ties are the same in float32 and float64."""
    return (torch.randint(1 << 14, [count, dims]) / (1 << 14)).to(device, dtype)


def check(search, points, radius, queries=None, metric="L2", squared=False, spoil=None, **options):
    options |= {"metric": metric, "squared": squared}
    without_gradient = search(points, radius, queries, **options)
    leaves = [it.detach().requires_grad_() for it in (points, queries) if it is not None]
    result, twins = search(leaves[0], radius, *leaves[1:], **options), [twin(it) for it in leaves]
    assert_identical(result, without_gradient)
    upstream = torch.randn(result.distances.shape)
    if spoil is not None:
        spoil(upstream.view(-1))
    if isinstance(result, NearestNeighbors):
        upstream[result.index.cpu() < 0] = math.nan
    expected = reference.distances(result, twins[0], twins[-1], metric, squared)
    assert_gradients_match(result.distances, leaves, expected, twins, upstream)


@each_search
@each_dtype
@each_metric
@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize(("dims", "radius"), [(1, 0.004), (2, 0.05), (3, 0.13)])
def test_every_metric(device, algorithms, dims, radius, squared, metric, dtype, search):
    check(search, cloud(1100, dims, dtype, device), radius, None, metric, squared)


@each_dtype
@pytest.mark.parametrize("search", [listed, nearest, listed_in_grid, nearest_in_grid])
@pytest.mark.parametrize(("points", "queries"), [(3000, 2000), (20_000, 9), (4, 9000)])
def test_queries(device, algorithms, points, queries, search, dtype):
    radius = min((20 / points) ** (1 / 3) / 1.6, 0.3)
    check(search, cloud(points, 3, dtype, device), radius, cloud(queries, 3, dtype, device) * 1.25)


@each_search
def test_many_tiles(device, algorithms, search):
    check(search, cloud(25_000, 3, torch.float32, device), 0.05, exclude_self=True)


@each_dtype
def test_long_and_empty_rows(device, algorithms, dtype):
    queries = cloud(6000, 3, dtype, device) + 5
    queries[[0, 1, 2900, 5000]] -= 5
    check(listed, cloud(3000, 3, dtype, device), 1.0, queries, sort="distance")


@each_search
@each_metric
def test_ties_and_coincident_points(device, algorithms, metric, search):
    check(search, torch.randint(6, [400, 3]).float().to(device), 1.9, None, metric)


@each_search
def test_batches_and_points_that_are_not_finite(device, algorithms, search):
    points = cloud(2000, 3, torch.float32, device)
    points[::7, 1], points[3::50] = math.nan, math.inf
    check(search, points, 0.2, batch=torch.randint(3, [2000], device=device))


@each_search
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_types(device, algorithms, dtype, search):
    check(search, cloud(600, 3, dtype, device), 0.2, cloud(300, 3, dtype, device))


@each_search
def test_strided_points(device, search):
    check(search, cloud(600, 5, torch.float32, device)[::2, 1:4], 0.2)
    check(search, cloud(2, 600, torch.float32, device).T, 0.1)


@each_search
@each_dtype
def test_an_upstream_gradient_that_is_not_finite(device, algorithms, dtype, search):
    def spoil(upstream):
        upstream[5::400], upstream[6::500], upstream[7::3000] = math.inf, -math.inf, math.nan

    points, queries = (torch.rand(1000, 3, dtype=dtype).to(device) for _ in range(2))
    check(search, points, 0.14, queries, squared=True, spoil=spoil)


@each_dtype
@pytest.mark.parametrize("power", [-100, 100])
def test_gradients_far_from_one_keep_their_digits(device, algorithms, power, dtype):
    points = cloud(500, 3, dtype, device).requires_grad_()
    distances = listed(points, 0.2).distances
    upstream = torch.randn_like(distances)
    usual, scaled = (
        torch.autograd.grad(distances, points, upstream * scale, retain_graph=True)[0] / scale
        for scale in (1, 2.0**power)
    )
    torch.testing.assert_close(scaled, usual)


@each_search
@pytest.mark.parametrize(("points", "queries"), [(0, 0), (0, 5), (5, 0), (5, 5), (500, 1)])
def test_no_pairs(device, algorithms, points, queries, search):
    points, queries = (cloud(count, 3, torch.float32, device) for count in (points, queries))
    check(search, points, 0.1, queries + 9)


@each_search
@pytest.mark.parametrize("tracked", [0, 1])
def test_only_one_cloud_needs_a_gradient(device, tracked, search):
    clouds = [cloud(count, 3, torch.float32, device) for count in (300, 200)]
    twins = [twin(it) for it in clouds]
    leaf = clouds[tracked].requires_grad_()
    result = search(clouds[0], 0.2, clouds[1])
    expected, upstream = reference.distances(result, *twins), torch.randn(result.distances.shape)
    assert_gradients_match(result.distances, [leaf], expected, [twins[tracked]], upstream)


@each_dtype
@pytest.mark.parametrize("dims", [2, 3, 5])
def test_ball_query(device, algorithms, dims, dtype):
    clouds = [torch.rand(2, count, dims, dtype=dtype).to(device) for count in (300, 400)]
    lengths = torch.tensor([[300, 120], [90, 400]], device=device)
    without_gradient = ball_query(*clouds, *lengths, K=9, radius=0.3)
    result = ball_query(*(it.requires_grad_() for it in clouds), *lengths, K=9, radius=0.3)
    assert_identical(result, without_gradient)
    p1, p2 = twins = [twin(it) for it in clouds]
    index = result.idx.cpu()
    neighbors = p2[torch.arange(2).view(2, 1, 1), index]
    squares = (neighbors - p1.unsqueeze(2)).square().sum(3, keepdim=True)
    expected = torch.cat([squares, neighbors], 3).masked_fill(index.unsqueeze(3) < 0, 0)
    found = torch.cat([result.dists.unsqueeze(3), result.knn], 3)
    upstream = torch.randn(found.shape).masked_fill(index.unsqueeze(3) < 0, math.nan)
    assert_gradients_match(found, clouds, expected, twins, upstream)
