"""`knn`, and every way in which a capped search is answered."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import cKDTree

from neighbor_reference import within_radius
from search.scenes import SCENES, assert_rows, scene
from spatial_hash import HashGrid, knn, radius_knn
from spatial_hash.compat import pytorch3d, torch_cluster
from support import assert_identical, needs_torchscript, no_waiting, threads

# Three levels of boxes, and too many pairs for a GPU to leave to the cells.
LARGE = 40_000


def test_self_is_dropped_by_index(device):
    found = knn(torch.ones(4, 3, device=device), 2, exclude_self=True)
    assert found.index.tolist() == [[1, 2], [0, 2], [0, 1], [0, 1]]


def test_ties_go_to_the_lowest_index(device):
    points = torch.tensor([[1.0, 0], [0, 1], [-1, 0], [0, -1]], device=device)
    assert knn(points, 2, points.new_zeros(1, 2)).index.tolist() == [[0, 1]]


def test_k_beyond_any_buffer_and_beyond_the_cloud(device):
    line = torch.arange(3000.0, device=device)[:, None]
    assert knn(line, 2049, line[:1] - 1).index.tolist() == [list(range(2049))]
    found = knn(line[[3, 1]], 4, line[:1])
    assert (found.index.tolist(), found.counts.tolist()) == ([[1, 0, -1, -1]], [2])
    assert knn(line, 65536, line[-1:]).index[0, :3001].tolist() == list(range(2999, -2, -1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("inclusive", [True, False])
def test_a_distance_that_overflows_is_still_a_neighbours(device, dtype, inclusive):
    points = torch.tensor([[1], [0], [-1], [math.nan]], dtype=dtype, device=device)
    points = points * torch.finfo(dtype).max
    for found in (knn(points, 4), radius_knn(points, math.inf, 4, inclusive=inclusive)):
        assert found.index.tolist() == [[0, 1, 2, -1], [1, 0, 2, -1], [2, 0, 1, -1], [-1] * 4]
        assert found.distances[:3].tolist() == [[0, math.inf, math.inf, math.inf]] * 3


@given(
    name=st.sampled_from(list(SCENES)),
    count=st.sampled_from([0, 1, 31, 32, 33, 500, 1024, 1025, 2500]),
    k=st.sampled_from([1, 3, 4, 5, 20, 32, 33, 100, 300]),
    dims=st.integers(1, 3),
    seed=st.integers(0, 999),
)
@pytest.mark.parametrize(
    ("dtype", "metric", "batched", "index_dtype"),
    [
        (torch.float32, "L2", False, torch.int32),
        (torch.float32, "Linf", True, torch.int64),
        (torch.float64, "L1", True, torch.int32),
    ],
    ids=str,
)
def test_knn_equals_brute_force(
    device, dtype, metric, batched, index_dtype, name, count, k, dims, seed
):
    torch.manual_seed(seed)
    points, options = scene(name, count, device, dims, dtype), {"squared": seed % 5 == 0}
    # Two of the items are the same to a box.
    items = torch.tensor([-7, 0x9E3779B9, 1 << 32, 1 << 62], device=device)
    if batched:
        options["batch"] = items[torch.randint(3, (count,))]
    if seed % 2:
        options["queries"] = scene(name, 70, device, dims, dtype) * (1 + seed % 3) - seed % 3
        options["query_batch"] = items[torch.randint(4, (70,))] if batched else None
    else:
        options["exclude_self"] = seed % 4 == 0
    found = knn(points, k, metric=metric, index_dtype=index_dtype, **options)
    assert found.index.dtype == index_dtype
    assert_rows(found, points, math.inf, k, 60, metric=metric, **options)


@pytest.mark.parametrize("name", SCENES)
def test_large_clouds(device, name):
    points, queries = scene(name, LARGE, device), 3 * scene(name, 20_000, device) - 1
    for k, options in [(16, {"exclude_self": True}), (2, {"queries": queries})]:
        assert_rows(knn(points, k, **options), points, math.inf, k, 20, **options)


def test_queries_far_outside_the_cloud(device):
    points, queries = scene("uniform", 130_000, device), 30 * torch.randn(17_000, 3, device=device)
    # Those that face a side, and so have neighbours far apart.
    queries[::4, :2] = torch.rand(4250, 2, device=device)
    assert_rows(knn(points, 16, queries), points, math.inf, 16, 30, queries=queries)


@pytest.mark.parametrize(
    ("k", "dtype"),
    [*((k, torch.float32) for k in (1, 7, 32, 50, 65)), (20, torch.float64)],
    ids=str,
)
def test_many_queries_with_rows_of_each_length(device, k, dtype):
    points = scene("half not finite", 17_000, device, dtype=dtype).round(decimals=1)
    batch = (500 * torch.rand(17_000, device=device) ** 4).long()
    for options in [{}, {"queries": points.flip(0) + 0.05, "query_batch": batch}]:
        found = knn(points, k, batch=batch, index_dtype=torch.int64, **options)
        assert_rows(found, points, math.inf, k, 60, batch=batch, **options)


@pytest.mark.parametrize("name", ["uniform", "a third at the origin", "sorted", "half not finite"])
@pytest.mark.parametrize("keep", ["nearest", "first"])
def test_a_capped_search_is_the_same_from_any_source(device, name, keep):
    points = scene(name, LARGE, device) ** 3
    batch = torch.randint(2, (LARGE,), device=device)
    for radius, k, options in [
        (0.02, 8, {}),
        (0.3, 40, {"exclude_self": True}),
        (math.inf, 3, {"batch": batch}),
        (torch.rand(LARGE, device=device) ** 4 - 0.01, 5, {"inclusive": False}),
    ]:
        found = radius_knn(points, radius, k, keep=keep, **options)
        assert_rows(found, points, radius, k, 15, keep=keep, **options)


@pytest.mark.parametrize("name", ["lattice", "two scales", "half not finite"])
@pytest.mark.parametrize(
    ("k", "dtype", "options"),
    [
        (1, torch.float32, {"exclude_self": True}),
        (21, torch.float32, {"exclude_self": True, "squared": True}),
        (32, torch.float32, {"inclusive": False}),
        (32, torch.float32, {"keep": "first"}),
        (7, torch.float64, {"metric": "L1"}),
    ],
    ids=str,
)
def test_many_capped_rows_in_cells_of_any_width(device, name, k, dtype, options):
    points, grid = scene(name, 17_001, device, dtype=dtype), HashGrid()
    for radius, cell_width in [(0.06, 0.06), (0.125, 0.125), (0.13, 0.066)]:
        grid.build(points, cell_width)
        assert_rows(grid.knn(radius, k, **options), points, radius, k, 70, **options)


def test_distances_are_rounded_exactly_at_every_scale(device):
    # Their squares run from zero, through the subnormal numbers, to infinity.
    queries = (2 ** torch.linspace(-80, 65, 200_000, dtype=torch.float64)).float()[:, None]
    queries = queries.to(device) * torch.tensor([1, 0.7], device=device)
    points = queries.new_zeros(1, 2)
    assert_rows(knn(points, 1, queries), points, math.inf, 1, queries=queries)


def test_a_grid_answers_crowded_and_infinite_balls(device):
    points, grid = scene("a third at the origin", LARGE, device), HashGrid()
    grid.build(points.half(), 0.05)
    for radius, queries in [(0.05, None), (0.05, points[:9].half()), (math.inf, points[:9].half())]:
        assert_identical(
            grid.knn(radius, 4, queries), radius_knn(points.half(), radius, 4, queries)
        )
        assert_rows(grid.knn(radius, 4, queries), points.half(), radius, 4, 10, queries=queries)


@pytest.mark.parametrize("width", [2, 4])
@pytest.mark.parametrize("cap", [3, 300])
@pytest.mark.parametrize("batched", [False, True])
def test_the_drop_ins_keep_the_lowest_of_crowded_balls(device, width, cap, batched):
    # Sums of these squares are exact in any order.
    points = (scene("a third at the origin", LARGE, device, width) ** 2 * 64).floor()
    queries, batch = points[::10], (torch.arange(LARGE, device=device) >= 1000).long()
    batches = (batch, batch[::10]) if batched else (None, None)
    rows, index = torch_cluster.radius(points, queries, 3.5, *batches, max_num_neighbors=cap)
    for row in range(0, len(queries), 97):
        within = (points - queries[row]).square().sum(1) < 3.5**2
        within &= (batch == batch[10 * row]) | (not batched)
        assert index[rows == row].tolist() == within.nonzero()[:cap, 0].tolist()


def test_a_drop_in_counts_short_rows_beside_a_crowd(device):
    points = 1e-3 * torch.rand(LARGE, 3, device=device)
    points[20:] += torch.tensor([0.08, 0.08, 0], device=device)
    neighbors, centres = torch_cluster.radius_graph(points, 0.1, max_num_neighbors=30)
    assert centres.bincount().tolist() == [19] * 20 + [30] * (LARGE - 20)
    assert neighbors[-30:].tolist() == list(range(20, 50))


@pytest.mark.parametrize(("clouds", "count"), [(1, LARGE), (3, 10_000), (5, 700), (4, 1)])
@pytest.mark.parametrize("radius", [0.05, 0.6])
def test_ball_query_at_every_size(device, clouds, count, radius):
    points = (torch.rand(clouds, count, 3, device=device) ** 2 * 256).floor() / 256
    found = pytorch3d.ball_query(points, points, K=6, radius=radius)
    for cloud, index in zip(points, found.idx, strict=True):
        rows = slice(None, None, count // 10 + 1)
        _, within = within_radius(cloud, radius, inclusive=False, rows=rows)
        expected = [(row.nonzero()[:, 0].tolist() + [-1] * 6)[:6] for row in within]
        assert index[rows].tolist() == expected


@pytest.mark.parametrize("name", ["lidar_sweep", "indoor_depth_frame"])
def test_distances_agree_with_scipy_on_real_scans(device, data, name):
    points = torch.from_numpy(np.load(data / "clouds" / f"{name}.npy"))
    finite = points.isfinite().all(1)
    expected, _ = cKDTree(points[finite].double()).query(points[finite][::7].double(), 8)
    found = knn(points.to(device), 8).distances.cpu()[finite][::7]
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_any_number_of_threads():
    points = scene("lattice", 9000, "cpu")
    with threads(1):
        expected = knn(points, 40)
    with threads(5):
        assert_identical(knn(points, 40), expected)


@pytest.mark.parametrize("metric", ["L2", "L1"])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_first_and_second_derivatives(device, metric, index_dtype):
    clouds = [
        torch.rand(n, 3, dtype=torch.float64, device=device, requires_grad=True) for n in (9, 4)
    ]

    def distances(points, queries):
        return knn(points, 3, queries, metric=metric, index_dtype=index_dtype).distances

    assert torch.autograd.gradcheck(distances, clouds, check_forward_ad=True, nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(distances, clouds, nondet_tol=1e-12, fast_mode=True)


@pytest.mark.caching_allocator
def test_a_graph_follows_the_points_from_cells_to_the_tree(cuda):
    points = scene("uniform", LARGE, cuda)

    def search():
        return [
            knn(points, 4),
            *(radius_knn(points, 0.03, 4, keep=it) for it in ("nearest", "first")),
        ]

    search()
    with no_waiting():
        search()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        anywhere, nearest, first = search()
    for name in ["two scales", "uniform", "a third at the origin"]:
        points.copy_(scene(name, LARGE, cuda))
        graph.replay()
        assert_rows(anywhere, points, math.inf, 4, 20)
        assert_rows(nearest, points, 0.03, 4, 20)
        assert_rows(first, points, 0.03, 4, 20, keep="first")


@pytest.mark.caching_allocator
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_call_takes_at_most_64_bytes_a_point(cuda, dtype):
    points = scene("a third at the origin", 10**6, cuda, dtype=dtype)
    batch, radii = torch.randint(3, (10**6,), device=cuda), torch.full_like(points[:, 0], 0.01)
    for search in [
        lambda: knn(points, 40, batch=batch, index_dtype=torch.int64),
        lambda: radius_knn(points, 0.02, 8, batch=batch),
        lambda: radius_knn(points, radii, 8, keep="first"),
    ]:
        torch.cuda.reset_peak_memory_stats()
        found = search()
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 64 * 10**6
        del found


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": 0}, "k must be from 1 to 65536, got 0"),
        ({"k": 65537}, "k must be from 1 to 65536"),
        ({"k": 2.0}, "k must be an int"),
        ({"metric": "cosine"}, "metric must be"),
        ({"index_dtype": torch.int16}, "index_dtype must be int32 or int64, got int16"),
        ({"points": torch.zeros(5, 4)}, "points must have shape"),
        ({"queries": torch.zeros(5, 2)}, "queries must have shape"),
        ({"queries": torch.zeros(5, 3), "exclude_self": True}, "exclude_self must be False"),
        ({"queries": torch.zeros(5, 3), "batch": torch.zeros(5).long()}, "both be given"),
        ({"batch": torch.zeros(4).long()}, "batch must have shape"),
    ],
)
def test_bad_input_is_named(device, change, message):
    arguments = {"points": torch.zeros(5, 3), "k": 2} | change
    moved = {name: it.to(device) if torch.is_tensor(it) else it for name, it in arguments.items()}
    with pytest.raises(RuntimeError, match=message):
        knn(**moved)


@needs_torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_recorded_ball_query_serves_other_sizes(device):
    class Query(torch.nn.Module):
        def forward(self, queries, points):
            return pytorch3d.ball_query(queries, points, K=4, radius=0.4).idx

    def inputs(clouds, count):
        return torch.rand(clouds, 20, 3, device=device), torch.rand(clouds, count, 3, device=device)

    any_size = torch.export.Dim.DYNAMIC
    exported = torch.export.export(
        Query(), inputs(2, 30), dynamic_shapes=[{0: any_size}, {0: any_size, 1: any_size}]
    )
    for recorded in (torch.jit.trace(Query(), inputs(2, 30)), exported.module()):
        for clouds in (inputs(4, 30), inputs(1, 7), inputs(3, 1), inputs(2, 0), inputs(0, 5)):
            assert torch.equal(recorded(*clouds), Query()(*clouds))
