"""`radius_search` and `radius_knn` against brute force."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import cKDTree

from neighbor_reference import OPEN3D_CASES, brute_force, by_index, load_open3d_case
from spatial_hash import HashGrid, edge_index, gather, radius_knn, radius_search
from support import assert_same, threads


def first_k(lists, k):
    index, row_splits, distances = lists
    lengths = row_splits.diff()
    positions = (row_splits[:-1, None] + torch.arange(k)).masked_fill(
        torch.arange(k) >= lengths[:, None], -1
    )
    padded_index = torch.cat([index, torch.tensor([-1])])[positions]
    padded_distances = torch.cat([distances, distances.new_tensor([math.inf])])[positions]
    return padded_index, lengths.clamp(max=k), padded_distances, lengths > k


def check(points, radius, k=5, **options):
    """Compares every form of the search with brute force."""
    ascending = brute_force(points, radius, **options)
    nearest = brute_force(points, radius, sort="distance", **options)
    plain = radius_search(points, radius, **options)
    assert plain.distances.shape == (0,)
    assert_same(by_index(*plain)[:2], ascending[:2])
    options["return_distances"] = True
    wide = radius_search(points, radius, index_dtype=torch.int64, **options)
    assert [part.dtype for part in wide] == [torch.int64, torch.int64, ascending[2].dtype]
    assert plain.index.dtype == torch.int32 and torch.equal(plain.index, wide.index.int())
    assert_same(by_index(*wide), ascending)
    assert_same(radius_search(points, radius, sort="index", **options), ascending)
    assert_same(
        radius_search(points, radius, sort="distance", index_dtype=torch.int64, **options), nearest
    )
    del options["return_distances"]
    assert_same(radius_knn(points, radius, k, **options), first_k(nearest, k))
    assert_same(radius_knn(points, radius, k, keep="first", **options), first_k(ascending, k))


def make_cloud(shape, count, dims):
    if shape == "uniform":
        return 10 * torch.rand(count, dims, dtype=torch.float64) - 5
    if shape == "lattice":
        return torch.randint(-4, 5, (count, dims)).double()
    if shape == "clumps":
        return torch.randn(count, dims).double() * 10 ** torch.randint(-3, 3, (count, 1)).double()
    points = 4 * torch.randn(count, dims, dtype=torch.float64)
    points[::7, -1], points[1::11, 0], points[2::13, 0], points[3::17] = math.nan, math.inf, -1e9, 0
    return points


@pytest.mark.parametrize("metric", ["L2", "L1", "Linf"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@settings(max_examples=60)
@given(
    shape=st.sampled_from(["uniform", "lattice", "clumps", "dirty"]),
    count=st.sampled_from([0, 1, 33, 300, 700]),
    dims=st.integers(1, 3),
    scale=st.sampled_from([1, 0.1, 1e-22, 1e-43, 1e18, 1e37]),
    offset=st.sampled_from([0, 0, -3e4, 2**20, -(2**23), 2**24, 1e9, 2**52]),
    radius=st.sampled_from([1, 1, 2, 0.3, 1e-9, 30]),
    query_count=st.none() | st.sampled_from([0, 1, 200]),
    items=st.sampled_from([None, [0, 1, 2], [-(2**63), 5, 5 + 2**32, 2**63 - 1]]),
    flags=st.tuples(*[st.booleans()] * 3),
    k=st.sampled_from([1, 7, 32, 33, 150]),
)
def test_random_clouds(
    device, dtype, metric, shape, count, dims, scale, offset, radius, query_count, items, flags, k
):
    def cloud(count):
        points = ((make_cloud(shape, count, dims) + offset) * scale).to(device, dtype)
        batch = items and torch.tensor(items)[torch.randint(len(items), (count,))].to(device)
        return points, batch

    points, batch = cloud(count)
    options = {"batch": batch, "metric": metric, "inclusive": flags[0], "squared": flags[1]}
    if query_count is None:
        options["exclude_self"] = flags[2]
    else:
        options["queries"], options["query_batch"] = cloud(query_count)
    check(points, radius * scale, k, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("cell_width", [0.4975, 0.7, 1.0, 2.49, 1e-3, 1e3])
def test_any_cell_width_where_floats_are_as_coarse_as_cells(device, dtype, cell_width):
    steps = 1 / torch.finfo(dtype).eps
    for offset in [0, *(sign * steps * 2.0**power for power in range(-5, 3) for sign in (1, -1))]:
        points = (make_cloud("uniform", 300, 3) / 2 + offset * cell_width).to(device, dtype)
        grid = HashGrid()
        grid.build(points, cell_width)
        for metric in ("L2", "Linf"):
            found = grid.search(1.0, metric=metric, return_distances=True, sort="index")
            assert_same(found, brute_force(points, 1.0, metric=metric))


@pytest.mark.parametrize("k", [3, 100, 2700])
def test_rows_of_thousands(device, k):
    points = torch.cat([torch.randn(2400, 3) / 10, torch.zeros(200, 3), torch.randn(600, 3)])
    check(points.to(device), 1.0, k, queries=points[::40].to(device))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_types_are_computed_as_float32(device, dtype):
    check((300 * torch.rand(400, 3)).to(device, dtype), 70.3)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32], ids=str)
def test_strides_and_batch_dtypes_do_not_matter(device, dtype):
    points = torch.rand(7, 301, device=device)[1::2, 1:].T
    batch = torch.randint(3, (600,), device=device).to(dtype)[::2]
    queries = points[:1].expand(20, 3)
    check(points, 0.3, queries=queries, batch=batch, query_batch=batch[:20])


@pytest.mark.parametrize("name", OPEN3D_CASES)
def test_open3d_cases(device, data, name):
    case = load_open3d_case(data, name, device)
    batch, query_batch = (
        torch.repeat_interleave(splits.diff()).to(device)
        for splits in (case.points_row_splits, case.queries_row_splits)
    )
    options = {"batch": batch, "query_batch": query_batch, "metric": case.metric}
    check(case.points, case.radius, queries=case.queries, **options)
    if not case.ignore_query_point:
        found = radius_search(case.points, case.radius, case.queries, sort="index", **options)
        assert_same(found[:2], (case.brute_index, case.brute_row_splits))


@pytest.mark.parametrize("name", ["lidar_sweep", "indoor_depth_frame", "object_milk_carton"])
def test_real_clouds_give_their_reference_counts(device, data, name):
    reference = json.loads((data / "clouds/reference.json").read_text())[name]
    points = torch.from_numpy(np.load(data / f"clouds/{name}.npy")).to(device)
    found = radius_search(points, reference["radius"])
    assert len(found.index) == reference["pairs_float32"]
    # The relation is symmetric, so each point is named as often as its row is long.
    assert torch.equal(found.index.bincount(minlength=len(points)), found.row_splits.diff())
    nearest = radius_knn(points, reference["radius"], 16)
    assert torch.equal(nearest.truncated, found.row_splits.diff() > 16)
    sample = torch.randperm(len(points))[:30]
    expected = brute_force(points, reference["radius"], points[sample], sort="distance")
    assert_same([part[sample] for part in nearest], first_k(expected, 16))


@pytest.mark.parametrize("scene", ["cube", "outliers", "plane", "line", "tiny items"])
def test_large_scenes_match_a_kd_tree_on_any_number_of_threads(device, scene):
    count, batch = 150_000, None
    points = torch.rand(count, 3, dtype=torch.float64) * 40
    if scene == "outliers":
        points[::50] *= 1e9
    elif scene == "plane":
        points *= torch.tensor([0, 8, 8])
    elif scene == "line":
        points *= torch.tensor([0, 0, 2000])
    elif scene == "tiny items":
        points, batch = points / 25, torch.randint(10_000, (count,))
    apart = points if batch is None else points + 10 * batch[:, None]
    pairs = torch.from_numpy(cKDTree(apart).query_pairs(1.0, output_type="ndarray"))
    expected = torch.cat([pairs, pairs.flip(1), torch.arange(count)[:, None].expand(-1, 2)])
    expected = (expected[:, 1] * count + expected[:, 0]).sort().values

    points, batch = points.to(device), None if batch is None else batch.to(device)
    with threads(3):
        found = radius_search(points, 1.0, batch=batch)
    neighbor, query = edge_index(found).cpu()
    assert torch.equal((query * count + neighbor).sort().values, expected)
    with threads(1):
        assert_same(radius_search(points, 1.0, points, batch, batch), found)


@pytest.mark.parametrize("cell_width", [0.5, 1, 2.4])
@pytest.mark.parametrize("dims", [1, 2, 3])
def test_a_rows_order_does_not_depend_on_the_other_queries(dims, cell_width):
    """Queries that lie close together share their candidates, and lone ones do not."""
    points, batch = torch.rand(6000, dims) * 600 ** (1 / dims) / 2, torch.randint(2, (6000,))
    grid = HashGrid()
    grid.build(points, cell_width, batch)
    whole, others = grid.search(1.0), grid.search(1.0, exclude_self=True)
    for query in range(0, 6000, 97):
        own = slice(query, query + 1)
        alone = grid.search(1.0, points[own], batch[own]).index
        assert torch.equal(whole.index[slice(*whole.row_splits[query : query + 2])], alone)
        row = others.index[slice(*others.row_splits[query : query + 2])]
        assert torch.equal(row, alone[alone != query])


def test_cuda_agrees_with_the_cpu(cuda):
    points, queries = torch.rand(300_000, 3), torch.rand(100_000, 3)
    for search in (
        lambda p, q: radius_search(p, 0.03, return_distances=True, sort="index"),
        lambda p, q: radius_search(p, 0.05, q, return_distances=True, sort="distance"),
        lambda p, q: radius_knn(p, 0.03, 32),
        lambda p, q: radius_knn(p, 0.05, 70, q, keep="first"),
    ):
        assert_same(search(points.to(cuda), queries.to(cuda)), search(points, queries))


def on_x_axis(values, device):
    return torch.tensor([[x, 0.0, 0.0] for x in values], device=device)


def test_neighbours_across_zero(device):
    found = radius_search(on_x_axis([-0.3, 0.2], device), 0.6, sort="index")
    assert found.index.tolist() == [0, 1, 0, 1]


def test_the_cap_does_not_count_the_point_itself(device):
    found = radius_knn(on_x_axis([0, 1, 2, 3], device), 9, 1, exclude_self=True)
    assert found.index.tolist() == [[1], [0], [1], [2]]


def test_which_neighbours_a_cap_keeps(device):
    points, query = on_x_axis([0.9, -0.8, 0.1, -0.2], device), on_x_axis([0], device)
    assert radius_knn(points, 1, 2, query).index.tolist() == [[2, 3]]
    assert radius_knn(points, 1, 2, query, keep="first").index.tolist() == [[0, 1]]


def test_batch_ids_need_no_order(device):
    points, batch = on_x_axis([0, 1, 10, 11], device), torch.tensor([0, 1, 0, 1], device=device)
    assert radius_search(points, 5, batch=batch, exclude_self=True).row_splits.tolist() == [0] * 5


def test_padding_is_not_an_index(device):
    points = on_x_axis([0.5, 3], device).requires_grad_()
    found = radius_knn(points, 1, 3, on_x_axis([0, 10], device))
    assert found.index.tolist() == [[0, -1, -1], [-1, -1, -1]]
    assert found.counts.tolist() == [1, 0]
    gathered = gather(points, found.index)
    assert gathered[..., 0].tolist() == [[0.5, 0, 0], [0, 0, 0]]
    (gathered.sum() + found.distances.sum()).backward()
    assert points.grad.tolist() == [[2, 1, 1], [0, 0, 0]]


def test_counts_beyond_float32(device):
    found = radius_search(torch.ones(4097, 3, device=device), 1)
    assert found.row_splits.tolist() == [4097 * i for i in range(4098)]


def test_flat_cloud_at_negative_coordinates(device):
    points = on_x_axis([-10, -10.5, -11.25, -40], device) - torch.tensor([0, 20, 30], device=device)
    found = radius_search(points, 1, exclude_self=True, return_distances=True, sort="index")
    assert edge_index(found).tolist() == [[1, 0, 2, 1], [0, 1, 1, 2]]
    assert found.distances.tolist() == [0.5, 0.5, 0.75, 0.75]


def test_gather_from_no_values_takes_only_padding():
    assert gather(torch.empty(0, 2), torch.tensor([-1])).tolist() == [[0, 0]]
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        gather(torch.empty(0, 2), torch.tensor([0]))
