import pytest
import torch

from segments.cases import (
    assert_equal,
    each_index_dtype,
    each_layout,
    padded_index,
    shuffled_index,
    uneven_lengths,
)
from spatial_hash import group_indices


def expected_groups(index, size, k):
    rows = [[] for _ in range(size)]
    for position, row in enumerate(index.tolist()):
        if row >= 0:
            rows[row].append(position)
    return torch.tensor([(row + [-1] * k)[:k] for row in rows], dtype=torch.int32).view(size, k)


@each_index_dtype
@pytest.mark.parametrize("k", [1, 5, 260])
def test_rows_of_every_length(device, k, index_dtype):
    lengths = uneven_lengths(200)
    index = shuffled_index(lengths).to(index_dtype)
    found = group_indices(index.to(device), len(lengths), k)
    assert_equal(found, expected_groups(index, len(lengths), k))


@pytest.mark.parametrize(
    ("length", "size", "k"), [(150_000, 30_000, 4), (70_000, 2, 50_000), (300, 70_000, 2)]
)
def test_many_tiles(device, length, size, k):
    index = padded_index([length], size)
    assert_equal(group_indices(index.to(device), size, k), expected_groups(index, size, k))


@each_layout
def test_views(device, layout):
    index = padded_index([500], 40).int()
    assert_equal(group_indices(layout(index.to(device)), 40, 9), expected_groups(index, 40, 9))


@pytest.mark.parametrize("k", [0, 3])
@pytest.mark.parametrize("size", [0, 4])
@pytest.mark.parametrize("length", [0, 5])
def test_nothing_to_group(device, length, size, k):
    found = group_indices(torch.full([length], -1, device=device), size, k)
    assert_equal(found, torch.full([size, k], -1, dtype=torch.int32))
