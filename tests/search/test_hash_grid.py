import copy
import io
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from neighbor_reference import brute_force
from spatial_hash import HashGrid, radius_knn, radius_search
from support import assert_same, no_waiting


def warp_arrays(grid):
    return [grid.point_ids, grid.point_cells, grid.cell_starts, grid.cell_ends]


def listed(grid, radius, **options):
    return grid.search(radius, return_distances=True, sort="index", **options)


def test_warps_worked_example(device):
    eighths = [[2, 2, 2], [-2, 2, 2], [6, -2, 2], [12, 0, 0], [-6, -2, -2], [1, 3, 0]]
    grid = HashGrid((3, 2, 2))
    grid.build(torch.tensor(eighths, device=device) / 8, 0.5)
    assert [array.tolist() for array in warp_arrays(grid)] == [
        [0, 3, 5, 1, 2, 4],
        [0, 0, 0, 2, 4, 10],
        [0, 0, 3, 0, 4, 0, 0, 0, 0, 0, 5, 0],
        [3, 0, 4, 0, 5, 0, 0, 0, 0, 0, 6, 0],
    ]
    assert all(array.dtype == torch.int32 for array in warp_arrays(grid))
    assert listed(grid, 100.0).index.tolist() == [0, 1, 2, 3, 4, 5] * 6


@given(
    dims=st.none() | st.tuples(*[st.sampled_from([1, 3, 16, 50])] * 3),
    count=st.sampled_from([0, 1, 500, 40_000]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    grouped=st.booleans(),
)
def test_arrays_follow_warps_formula(device, dims, count, dtype, grouped):
    points = (torch.randn(count, 3) * 30).round().to(dtype) / 10
    points[::9, 0], points[1::9, 1], points[2::19, 2] = math.nan, math.inf, -1e20
    groups = torch.randint(-2, 2, (count,), dtype=torch.int32) * grouped
    grid = HashGrid(dims)
    grid.build(points.to(device), 0.1, groups.to(device) if grouped else None)

    real = points.numpy().dtype.type
    cells = np.floor(points.numpy() * (real(1) / real(0.1))).astype(np.float64)
    x, y, z = (np.nan_to_num(cells).clip(-(2**31), 2**31 - 2).astype(np.int64) % grid.dims).T
    buckets = x + grid.dims[0] * (y + grid.dims[1] * z)
    ids = np.lexsort((groups.numpy().view(np.uint32), buckets))
    sizes = np.bincount(buckets, minlength=math.prod(grid.dims))
    ends = sizes.cumsum() * (sizes > 0)
    assert_same(warp_arrays(grid), map(torch.from_numpy, (ids, buckets[ids], ends - sizes, ends)))


@pytest.mark.parametrize("dims", [None, (2, 1, 3)])
def test_rebuilds_with_other_points_and_searches_any_radius(device, dims):
    grid = HashGrid(dims)
    for count, axes, dtype in [(300, 3, torch.float32), (0, 3, torch.half), (500, 2, torch.double)]:
        points, queries = (torch.rand(n, axes, device=device).to(dtype) for n in (count, 50))
        batch, query_batch = (torch.randint(2, (n,), device=device) for n in (count, 50))
        grid.build(points, 0.1, batch)
        for radius in (0.01, 0.05, 0.1, 0.2, 5.0):
            found = listed(grid, radius, queries=queries, query_batch=query_batch)
            assert_same(found, brute_force(points, radius, queries, batch, query_batch))
            expected = radius_knn(points, radius, 4, batch=batch, exclude_self=True)
            assert_same(grid.knn(radius, 4, exclude_self=True), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("batch_dtype", [torch.int32, torch.uint8], ids=str)
def test_queries_in_a_grid_whose_points_or_batch_need_converting(device, dtype, batch_dtype):
    points, queries = (torch.rand(3, n, device=device).to(dtype).T for n in (600, 50))
    batch, query_batch = (torch.randint(3, (n,)).to(device, batch_dtype) for n in (600, 50))
    points[3, 1] = math.nan
    grid, options = HashGrid(), {"queries": queries.requires_grad_(), "query_batch": query_batch}
    grid.build(points.requires_grad_(), 0.2, batch)
    # The last two radii sort the points again.
    for radius in (0.2, 0.3, 0.05, 0.6):
        for sort in ("index", "distance"):
            found = grid.search(radius, return_distances=True, sort=sort, **options)
            assert_same(found, brute_force(points, radius, batch=batch, sort=sort, **options))
        nearest = (
            grid.knn(radius, 40, **options),
            radius_knn(points, radius, 40, batch=batch, **options),
        )
        assert_same(*nearest)
        losses = [each.distances.clamp(max=9).sum() for each in nearest]
        torch.testing.assert_close(*(torch.autograd.grad(it, [points, queries]) for it in losses))


def test_build_takes_a_snapshot_and_a_failed_one_changes_nothing(device):
    points, batch = torch.rand(200, 3, device=device), torch.randint(2, (200,), device=device)
    expected = brute_force(points, 0.2, batch=batch), brute_force(points, 0.9, batch=batch)
    grid = HashGrid()
    grid.build(points, 0.2, batch)
    points.zero_(), batch.zero_()
    with pytest.raises(RuntimeError, match="cell_width must be positive and finite, got NaN"):
        grid.build(points, math.nan)
    assert_same(listed(grid, 0.2), expected[0])
    assert_same(listed(grid, 0.9), expected[1])


def test_reserved_memory_is_reused(device):
    grid = HashGrid((4, 4, 4))
    grid.reserve(5000)
    addresses = set()
    for count in (1, 5000, 300):
        points = torch.rand(count, 3, device=device, dtype=torch.float64)
        grid.build(points, 0.1, torch.zeros(count, dtype=torch.long, device=device))
        addresses.add(tuple(tensor.data_ptr() for tensor in [grid._table, *warp_arrays(grid)]))
    assert len(addresses) == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_points_that_only_move_are_rebuilt_where_they_were(device, dtype, axes):
    grid, addresses = HashGrid(), set()
    for step in range(4):
        points = torch.rand(axes, 300, device=device).to(dtype).T
        points = points.contiguous() if step % 2 else points
        points[step] = math.nan
        given = points.clone()
        # The last build is of the grid's own copy.
        for source in (points, grid._points)[: 1 + (step == 3)]:
            grid.build(source, 0.1)
        points.zero_()
        with pytest.raises(RuntimeError, match="points must have shape"):
            grid.build(points[0], 0.1)
        torch.testing.assert_close(grid.state_dict()["points"], given, equal_nan=True)
        assert_same(listed(grid, 0.1), brute_force(given, 0.1))
        addresses.add((grid._table.data_ptr(), grid._points.data_ptr()))
    assert len(addresses) == 1


def test_a_rebuild_refuses_tensors_that_it_cannot_write(device):
    points = torch.rand(50, 3, device=device)
    cells, copy = torch.ops.spatial_hash._hash_grid_build(points, 0.1, None), points.clone()
    for arguments, message in [
        ((cells[:-1], copy), "cells must be int32 of shape"),
        ((cells.repeat(2)[::2], copy), "must be contiguous"),
        ((cells, copy.T.contiguous().T), "must be contiguous"),
        ((cells, copy.double()), "copy must have the shape and dtype"),
        ((cells, copy[1:]), "copy must have the shape and dtype"),
        ((cells, cells[:150].view(torch.float32).view(50, 3)), "must share no memory"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            torch.ops.spatial_hash._hash_grid_rebuild(points / 2, 0.1, *arguments)
    assert torch.equal(copy, points)
    assert torch.equal(cells, torch.ops.spatial_hash._hash_grid_build(points, 0.1, None))


def test_builds_inside_and_outside_inference_mode(device):
    grid, points = HashGrid(), torch.rand(100, 3, device=device)
    with torch.inference_mode():
        grid.build(points, 0.2)
    grid.build(points / 2, 0.2)
    assert_same(listed(grid, 0.2), brute_force(points / 2, 0.2))


def test_builds_within_and_after_a_function_transform(device):
    grid, points = HashGrid(), torch.rand(100, 3, device=device)

    def total(moving):
        for cloud in (points, points, moving):
            grid.build(cloud, 0.2)
        return grid.search(0.2, return_distances=True, squared=True).distances.sum()

    torch.func.grad(total)(points)
    for scale in (0.5, 0.7, 0.9):
        grid.build(points * scale, 0.2)
        assert_same(listed(grid, 0.2), brute_force(points * scale, 0.2))


def through_state_dict(model, device):
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    other = torch.nn.ModuleList([HashGrid((3, 4, 5))]).to(device)
    other[0].build(torch.rand(7, 3, device=device), 1.0)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return other


def through_pickle(model, device):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), map_location=device, weights_only=False)


def through_deepcopy_and_cast(model, device):
    return copy.deepcopy(model).half().to(device)


@pytest.mark.parametrize("move", [through_state_dict, through_pickle, through_deepcopy_and_cast])
@pytest.mark.parametrize("outward", [True, False])
def test_copies_search_alike_on_any_device(device, move, outward):
    source, target = ("cpu", device) if outward else (device, "cpu")
    model = torch.nn.ModuleList([HashGrid((3, 4, 5))])
    with pytest.raises(RuntimeError, match="call build first"):
        move(model, target)[0].search(0.2)
    points = torch.rand(300, 3, device=source, requires_grad=True) * 2
    model[0].build(points, 0.2, torch.randint(3, (300,), device=source))
    moved = move(model, target)[0]
    assert listed(moved, 0.2).index.device.type == moved.point_ids.device.type == target
    with torch.no_grad():
        assert_same(listed(moved, 0.2), listed(model[0], 0.2))
    assert_same(warp_arrays(moved), warp_arrays(model[0]))


def test_the_state_dict_of_the_first_release_loads():
    state = {
        "points": torch.tensor([[0.0], [0.5], [0.75]]),
        "cell_width": torch.tensor(1.0, dtype=torch.float64),
        "batch": torch.tensor([7, 7, 3]),
    }
    grid = HashGrid()
    grid.load_state_dict(state)
    assert listed(grid, 1.0).index.tolist() == [0, 1, 0, 1, 2]
    torch.testing.assert_close(dict(grid.state_dict()), state)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"points": torch.zeros(3, 9)}, "points must have shape"),
        ({"batch": torch.zeros(2).long()}, r"batch must have shape \[3\]"),
        ({"cell_width": torch.tensor(-1.0)}, "cell_width must be positive"),
        ({"cell_width": None}, "Missing key.*cell_width"),
        ({"cells": torch.zeros(1)}, "Unexpected key.*cells"),
    ],
)
def test_loading_names_the_fault(state, message):
    state = {"points": torch.zeros(3, 3), "cell_width": torch.tensor(1.0)} | state
    with pytest.raises(RuntimeError, match=message):
        HashGrid().load_state_dict(state)


def test_bad_dims_and_reservations():
    for dims in [(0, 1, 1), (2, 2), (2**11, 2**10, 2**10)]:
        with pytest.raises(ValueError, match="dims must be three positive integers"):
            HashGrid(dims)
    for dims in [(1.5, 1, 1), 8]:
        with pytest.raises(TypeError, match="dims must be three integers"):
            HashGrid(dims)
    with pytest.raises(ValueError, match="num_points must be from 0"):
        HashGrid().reserve(-1)


@pytest.mark.parametrize("warmed_up", [True, False])
@pytest.mark.caching_allocator
def test_two_grids_replay_in_one_graph_while_the_points_move(cuda, warmed_up):
    clouds = [torch.rand(count, 3, device=cuda) for count in (30_000, 2_000)]
    batch = torch.randint(2, (2_000,), device=cuda)
    grids = HashGrid(), HashGrid((8, 8, 8))

    def step():
        grids[0].build(clouds[0], 0.05)
        grids[1].build(clouds[1], 0.1, batch)
        return grids[0].knn(0.05, 8, 1 - clouds[0]), grids[1].knn(0.3, 8), grids[1].point_ids

    for grid in grids:
        grid.reserve(30_000)
    if warmed_up:
        with no_waiting():
            step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        first, second, point_ids = step()
    for shift in (0.0, 16.0):
        for cloud in clouds:
            cloud.uniform_(-shift / 16, 1 + shift / 16)
        graph.replay()
        assert_same(first, radius_knn(clouds[0], 0.05, 8, 1 - clouds[0]))
        assert_same(second, radius_knn(clouds[1], 0.3, 8, batch=batch))
        fresh = HashGrid((8, 8, 8))
        fresh.build(clouds[1], 0.1, batch)
        assert torch.equal(point_ids, fresh.point_ids)
        assert_same(
            grids[0].search(0.05, sort="index"), radius_search(clouds[0], 0.05, sort="index")
        )


@pytest.mark.caching_allocator
def test_a_captured_query_sees_later_builds(cuda):
    grid, points = HashGrid(), torch.rand(1000, 3, device=cuda)
    grid.build(points, 0.1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = grid.knn(0.1, 8)
    grid.build(points * 2, 0.1)
    graph.replay()
    assert_same(found, radius_knn(points * 2, 0.1, 8))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.caching_allocator
def test_a_search_that_must_wait_cannot_be_captured(cuda):
    points = torch.rand(1000, 3, device=cuda)
    expected = radius_search(points, 0.1)
    with pytest.raises(RuntimeError, match="capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        radius_search(points, 0.1)
    assert_same(radius_search(points, 0.1), expected)
