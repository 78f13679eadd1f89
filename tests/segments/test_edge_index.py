from types import SimpleNamespace

import pytest
import torch

from segments.cases import (
    assert_equal,
    each_index_dtype,
    each_layout,
    padded_index,
    splits_of,
    uneven_lengths,
)
from spatial_hash import (
    HashGrid,
    NearestNeighbors,
    NeighborList,
    Neighbors,
    edge_index,
    neighbor_list,
    radius_knn,
    radius_search,
)
from spatial_hash.compat.open3d import FixedRadiusSearch


def expected_edges(result):
    first, second = result[0].cpu(), result[1].cpu()
    if isinstance(result, NeighborList):
        return torch.stack([second, first])[:, first >= 0]
    if isinstance(result, NearestNeighbors):
        return torch.stack([first[first >= 0].long(), (first >= 0).nonzero()[:, 0]])
    return torch.stack([first.long(), torch.repeat_interleave(second.diff())])


def check(result):
    found = edge_index(result)
    assert found.device == result[0].device
    assert_equal(found, expected_edges(result))


@pytest.mark.parametrize("count", [0, 1, 3000])
def test_the_result_of_every_search(device, count):
    points, queries = torch.rand(count, 3, device=device), torch.rand(70, 3, device=device) * 2
    cell, grid = torch.eye(3, device=device), HashGrid()
    grid.build(points, 0.1)
    check(radius_search(points, 0.1))
    check(radius_search(points, 0.1, queries, index_dtype=torch.int64))
    check(radius_knn(points, 0.1, 12, exclude_self=True))
    check(grid.search(0.1, queries))
    check(grid.knn(0.1, 3, queries))
    check(FixedRadiusSearch()(points, queries, 0.1))
    check(neighbor_list(points, 0.1, cell))
    for max_pairs in (100, 60_000):
        check(neighbor_list(points, 0.1, cell, half=True, max_pairs=max_pairs))


def test_a_result_in_another_container(device):
    found = radius_search(torch.rand(50, 3, device=device), 0.3)
    for other in (tuple(found), list(found), SimpleNamespace(**found._asdict())):
        assert_equal(edge_index(other), expected_edges(found))


@each_index_dtype
@pytest.mark.parametrize("short_rows", [0, 20_000])
def test_rows_of_every_length(device, short_rows, index_dtype):
    row_splits = splits_of(uneven_lengths(short_rows))
    index = torch.randint(2**31 - 1, [int(row_splits[-1])], dtype=index_dtype)
    check(Neighbors(index.to(device), row_splits.to(device), torch.empty(0)))


@pytest.mark.parametrize("length", [1, 2047, 2048, 2049, 100_000])
@pytest.mark.parametrize("padding", [0, 0.3, 0.999, 1])
def test_padding_anywhere(device, length, padding):
    i, j = torch.randint(1 << 40, [2, length]).masked_fill(torch.rand(length) < padding, -1)
    unused = torch.empty(0)
    check(NeighborList(i.to(device), j.to(device), unused, unused, unused))
    for width in {1, length // 1000 or 1, length}:
        index = j[: length // width * width].clamp(max=99).int().view(-1, width)
        check(NearestNeighbors(index.to(device), unused, unused, unused))


@each_layout
def test_views(device, layout):
    index, unused = padded_index([60, 5], 40).int().to(device), torch.empty(0)
    check(NearestNeighbors(layout(index), unused, unused, unused))
    row_splits = torch.arange(0, 301, 30, device=device)
    check(Neighbors(layout(index.flatten().abs()), layout(row_splits), unused))
