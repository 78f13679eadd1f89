import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from neighbor_reference import OPEN3D_CASES, load_open3d_case, splits_of
from support import threads

build = torch.ops.spatial_hash.build_spatial_hash_table


def numpy_table(points, radius, row_splits, factor, most=2**25):
    points, lengths = points.cpu().numpy(), np.diff(row_splits.numpy())
    sizes = np.clip((factor * lengths).astype(np.int64), 1, most)
    splits = np.concatenate([[0], np.cumsum(sizes)])
    real = points.dtype.type
    with np.errstate(all="ignore"):
        cells = np.floor(points * (real(1) / (real(2) * real(radius))))
        cells = np.where(np.abs(cells) < 2**31, cells, -(2**31)).astype(np.int32)
    hashes = np.bitwise_xor.reduce(cells * np.int32([73856096, 193649663, 83492791]), axis=1)
    within = hashes.astype(np.int64).view(np.uint64) % sizes.repeat(lengths).astype(np.uint64)
    buckets = splits[:-1].repeat(lengths) + within.astype(np.int64)
    cell_splits = np.concatenate([[0], np.bincount(buckets, minlength=splits[-1]).cumsum()])
    return np.argsort(buckets, kind="stable"), cell_splits, splits


def assert_table_is_right(points, *arguments):
    table = build(points, *arguments)
    assert [part.dtype for part in table] == [torch.int32] * 3
    assert [part.device.type for part in table] == [points.device.type] * 2 + ["cpu"]
    for ours, expected in zip(table, numpy_table(points, *arguments), strict=True):
        np.testing.assert_array_equal(ours.cpu().numpy(), expected)


@pytest.mark.parametrize("name", OPEN3D_CASES)
def test_table_is_open3ds(device, data, name):
    case = load_open3d_case(data, name, device)
    table = build(
        case.points,
        case.radius,
        case.points_row_splits,
        case.hash_table_size_factor,
        case.max_hash_table_size,
    )
    # Open3D wrote these on one thread, which lists each bucket in ascending order too.
    theirs = (case.hash_table_index, case.hash_table_cell_splits, case.hash_table_splits)
    for part, expected in zip(table, theirs, strict=True):
        assert torch.equal(part.cpu(), expected.cpu())


@given(
    lengths=st.lists(st.integers(0, 1500), max_size=6),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    radius=st.sampled_from([1e-60, 1e-12, 0.01, 0.1, 7.0, 1e60]),
    factor=st.sampled_from([0.0, 1 / 64, 1.0, 300.0]),
    most=st.sampled_from([1, 7, 512, 2**25]),
)
def test_random_batches(device, lengths, dtype, radius, factor, most):
    points = torch.randn(sum(lengths), 3, dtype=dtype)
    points[::97, 0], points[5::89, 1], points[7::83, 2] = math.nan, math.inf, -1e30
    assert_table_is_right(points.to(device), radius, splits_of(lengths), factor, most)


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize(("spread", "factor"), [(1, 1 / 64), (1, 2.0), (0, 1.0)])
def test_large_clouds(device, thread_count, spread, factor):
    points = spread * torch.randn(400_001, 3, device=device)
    with threads(thread_count):
        assert_table_is_right(points, 0.01, splits_of([100_000, 0, 300_001]), factor)


def test_strides_and_the_device_of_the_splits_do_not_matter(device):
    points = torch.randn(6, 200, device=device)[::2].T
    strided_splits = torch.tensor([0, -1, 50, -1, 200], device=device)[::2]
    expected = build(points.contiguous(), 0.1, splits_of([50, 150]), 0.5)
    assert all(map(torch.equal, build(points, 0.1, strided_splits, 0.5), expected))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"points": torch.zeros(4, 2)}, r"points must have shape \[N, 3\], got \[4, 2\]"),
        ({"points": torch.zeros(4, 3).half()}, "points must be float32 or float64, got float16"),
        ({"points": torch.zeros(4, 3, dtype=torch.uint32)}, "points must be .* got uint32"),
        *[({"radius": r}, "radius must be positive") for r in (0, -1, math.nan, math.inf)],
        *[
            ({"points_row_splits": torch.tensor(splits)}, "points_row_splits must rise from 0")
            for splits in ([0, 8], [0, 2], [0, 3, 1, 4], [-(10**7), 4], [0, 2**32 + 1, 4], [0])
        ],
        ({"points_row_splits": torch.tensor([0, 4]).int()}, "row_splits must be int64, got int32"),
        ({"points_row_splits": torch.tensor([[0, 4]])}, "points_row_splits must have shape"),
        ({"points_row_splits": torch.zeros(0).long()}, "points_row_splits must have shape"),
        *[({"hash_table_size_factor": f}, "size_factor must be") for f in (-1, math.nan, math.inf)],
        *[({"max_hash_table_size": m}, "max_hash_table_size must be at least 1") for m in (0, -1)],
        ({"hash_table_size_factor": 1e30, "max_hash_table_size": 2**62}, "at most 1073741824"),
    ],
)
def test_bad_input_is_named(device, change, message):
    arguments = {
        "points": torch.zeros(4, 3),
        "radius": 1.0,
        "points_row_splits": torch.tensor([0, 4]),
        "hash_table_size_factor": 1.0,
    } | change
    with pytest.raises(RuntimeError, match=message):
        build(**arguments | {"points": arguments["points"].to(device)})


def test_too_many_points_are_refused_before_they_are_copied(device):
    points = torch.zeros(1, 3, device=device).expand(2**40, 3)
    with pytest.raises(RuntimeError, match="points must have at most 1073741824 rows"):
        build(points, 1.0, splits_of([2**40]), 1.0)
