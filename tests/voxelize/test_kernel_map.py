"""`kernel_map`, against a dict and against torch's dense convolutions."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn.functional import conv3d, conv_transpose3d

from containers.helpers import counting_waits
from spatial_hash import kernel_map, voxelize
from support import assert_identical, assert_same, needs_torchscript, threads

LOW, HIGH = -(2**31), 2**31 - 1
# Kernel size, stride, padding and dilation, for three axes.
STRIDED = [
    (2, 2, 0, 1),
    (3, 2, 1, 1),
    (3, 1, 0, 1),
    (1, 3, 0, 1),
    (3, 2, 2, 2),
    ((2, 5, 3), (3, 2, 4), (0, 3, 1), (2, 3, 6)),
    ((7, 7, 6), (3, 5, 6), 2, (2, 3, 1)),
]
CENTRED = [(1, 1), (3, 1), (3, 2), ((5, 1, 3), (1, 4, 7)), (9, 1)]


def on_axes(sizes, dims):
    return [[size] * dims if isinstance(size, int) else list(size[:dims]) for size in sizes]


def by_dict(coords, batch, size, stride, padding, dilation, submanifold=False):
    """The five results, from the definition."""
    coords, taps = coords.cpu().numpy().astype(np.int64), list(itertools.product(*map(range, size)))
    places = coords[:, None] + padding - np.array(taps) * dilation
    keys = [(item, *row) for item, row in zip(batch.tolist(), coords.tolist(), strict=True)]
    outputs = {key: row for row, key in enumerate(keys)} if submanifold else {}
    pairs, cells = [[] for _ in taps], (places // stride).tolist()
    for row, tap in np.argwhere((places % stride == 0).all(axis=2)).tolist():
        key = (keys[row][0], *cells[row][tap])
        if key in outputs or not submanifold:
            pairs[tap].append((outputs.setdefault(key, len(outputs)), row))
    flat = [pair for own in pairs for pair in sorted(own)]
    return [
        [list(key[1:]) for key in outputs],
        [key[0] for key in outputs],
        [row for _, row in flat],
        [row for row, _ in flat],
        [0, *itertools.accumulate(map(len, pairs))],
    ]


def random_voxels(count, dims, span, device):
    points, batch = torch.rand(count, dims) * span - span / 2, torch.randint(-1, 2, (count,)) * 5
    return voxelize(points.to(device), 1, batch.to(device))[:2]


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("sizes", STRIDED, ids=str)
def test_strided_equals_a_dict(device, dims, sizes):
    (coords, batch), sizes = (
        random_voxels(700, dims, 3000 ** (1 / dims), device),
        on_axes(sizes, dims),
    )
    found = kernel_map(coords, *sizes, batch)
    assert [field.tolist() for field in found] == by_dict(coords, batch, *sizes)
    assert [field.dtype for field in found] == [torch.int32] * 4 + [torch.int64]
    assert [field.device.type for field in found] == [device] * 4 + ["cpu"]


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("sizes", CENTRED, ids=str)
def test_submanifold_equals_a_dict(device, dims, sizes):
    coords, batch = random_voxels(300, dims, 400 ** (1 / dims), device)
    size, dilation = on_axes(sizes, dims)
    padding = [(k - 1) // 2 * d for k, d in zip(size, dilation, strict=True)]
    found = kernel_map(coords.long(), size, 1, 0, dilation, batch.long(), submanifold=True)
    assert [it.tolist() for it in found] == by_dict(coords, batch, size, 1, padding, dilation, True)


def convolve(features, weight, inputs, outputs, splits, rows):
    result = features.new_zeros(rows, weight.shape[2])
    for matrix, (a, b) in zip(weight, itertools.pairwise(splits.tolist()), strict=True):
        result.index_add_(0, outputs[a:b], features[inputs[a:b]] @ matrix)
    return result


def dense(coords, features, shape):
    grid = features.new_zeros(features.shape[1], *shape)
    grid[(slice(None), *coords.T)] = features.T
    return grid


@pytest.mark.parametrize("sizes", [*STRIDED[:6], None], ids=str)
def test_convolutions_equal_torchs_dense_ones(device, sizes):
    coords = voxelize(torch.rand(150, 3, device=device) * 7 + 13, 1).coords
    pairs = kernel_map(coords, *sizes) if sizes else kernel_map(coords, 3, submanifold=True)
    size, stride, padding, dilation = on_axes(sizes or (3, 1, 1, 1), 3)
    features = torch.randn(len(coords), 2, dtype=torch.float64, device=device)
    weight = features.new_empty(3, 2, *size).normal_()
    taps = weight.flatten(2).permute(2, 1, 0)

    found = convolve(features, taps, *pairs[2:], len(pairs.coords))
    expected = conv3d(dense(coords, features, [36] * 3), weight, None, stride, padding, dilation)
    if sizes is None:
        expected = expected * dense(coords, torch.ones_like(found), [36] * 3)
    torch.testing.assert_close(dense(pairs.coords, found, expected.shape[1:]), expected)

    back = convolve(found, taps.mT, pairs.outputs, pairs.inputs, pairs.offset_splits, len(coords))
    expected = conv_transpose3d(expected, weight, None, stride, padding, dilation=dilation)
    torch.testing.assert_close(back, expected[(slice(None), *coords.T)].T)


def test_real_scans_have_the_reference_counts(device, data):
    for name, size, count in [
        ("lidar_sweep", 1 / 8, 78_580),
        ("indoor_depth_frame", 1 / 32, 178_560),
    ]:
        points = torch.from_numpy(np.load(data / f"clouds/{name}.npy")).to(device)
        pairs = kernel_map(voxelize(points, size).coords, 3, submanifold=True)
        assert len(pairs.inputs) == count and len(pairs.batch) == 0


@pytest.mark.parametrize("options", [{"submanifold": True}, {"stride": 2, "padding": 1}], ids=str)
def test_many_voxels_on_any_device_and_threads(device, options):
    coords, batch = random_voxels(60_000, 3, 40, "cpu")
    with threads(1):
        expected = kernel_map(coords, 3, batch=batch, **options)
    strided = coords.to(device).T.contiguous().T
    assert_same(kernel_map(strided, 3, batch=batch.to(device), **options), expected)
    moves = coords[expected.inputs] - expected.coords[expected.outputs] * options.get("stride", 1)
    taps = torch.arange(27).repeat_interleave(expected.offset_splits.diff())
    assert torch.equal((moves + 1).long() @ torch.tensor([9, 3, 1]), taps)


def test_nothing_wraps_at_the_ends_of_int32(device):
    coords = torch.tensor([[HIGH], [LOW], [HIGH - 1]], device=device)
    batch = torch.tensor([LOW] * 3, device=device)
    for dilation in (1, HIGH):
        found = kernel_map(coords, 5, 1, 0, dilation, batch, submanifold=True)
        expected = by_dict(coords, batch, [5], 1, 2 * dilation, dilation, True)
        assert [field.tolist() for field in found] == expected
    for sizes in [(2, 2, 0, 1), (3, HIGH, HIGH, HIGH), (4, 7, HIGH, HIGH - 1)]:
        found = kernel_map(coords, *sizes, batch)
        assert [it.tolist() for it in found] == by_dict(coords, batch, *on_axes(sizes, 1))
    for row, padding in enumerate([1, 0]):
        with pytest.raises(
            RuntimeError, match=f"coords must give outputs within int32.* row {row}"
        ):
            kernel_map(coords, 2, padding=padding)


@pytest.mark.parametrize("submanifold", [False, True])
def test_no_voxels_and_no_pairs(device, submanifold):
    coords = torch.ones(1, 2, dtype=torch.int16, device=device)
    found = kernel_map(coords[:0], 3, submanifold=submanifold)
    assert found.coords.shape == (0, 2) and found.offset_splits.tolist() == [0] * 10
    assert [it.tolist() for it in kernel_map(coords, 1, 2)] == [[], [], [], [], [0, 0]]


@pytest.mark.parametrize("options", [{"submanifold": True}, {"stride": 2}], ids=str)
def test_the_first_repeat_is_named_even_if_no_tap_reads_it(device, options):
    coords = torch.arange(9000, device=device)[:, None] * 2 + 1
    coords[5000:] = 7
    with pytest.raises(RuntimeError, match=r"coords must be distinct .* row 5000 at \[7\] repeats"):
        kernel_map(coords, 1, **options)
    kernel_map(coords, 1, batch=torch.arange(9000, device=device), **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"coords": torch.zeros(1, 3)}, "coords must be integers"),
        ({"coords": torch.zeros(1, 4).int()}, "coords must have shape"),
        ({"coords": torch.tensor([[0], [2**32]])}, "coords must lie within int32, got row 1"),
        ({"batch": torch.tensor([2**31])}, "batch must lie within int32"),
        ({"batch": torch.tensor([0, 0])}, r"batch must have shape \[1\]"),
        ({"kernel_size": 0}, "kernel_size must be from 1"),
        ({"kernel_size": [3, 3]}, "kernel_size must be an int or one for each of the 3 axes"),
        ({"kernel_size": []}, "kernel_size must be an int or one"),
        ({"kernel_size": HIGH}, "kernel_size must give at most"),
        ({"stride": (1, 0, 1)}, "stride must be from 1"),
        ({"padding": -1}, "padding must be from 0"),
        ({"dilation": 2**31}, "dilation must be from 1"),
        ({"submanifold": True, "kernel_size": 2}, "kernel_size must be odd"),
        ({"submanifold": True, "stride": 2}, "stride must be 1 with submanifold"),
        ({"submanifold": True, "padding": 1}, "padding must be 0 with submanifold"),
    ],
)
def test_bad_arguments(device, change, message):
    given = {"coords": torch.zeros(1, 3).int(), "kernel_size": 3, **change}
    with pytest.raises(RuntimeError, match=message):
        kernel_map(
            **{name: it.to(device) if torch.is_tensor(it) else it for name, it in given.items()}
        )


def two_levels(coords: torch.Tensor, batch: torch.Tensor) -> list[torch.Tensor]:
    down = kernel_map(coords, (2, 2, 3), [2, 2, 1], batch=batch)
    within = kernel_map(down.coords, 3, batch=down.batch, submanifold=True)
    return [down.inputs, down.offset_splits, within.coords, within.outputs, within.offset_splits]


@pytest.mark.parametrize("way", ["compile", pytest.param("script", marks=needs_torchscript)])
def test_compilers(device, way):
    compiled = torch.compile(two_levels, fullgraph=True, backend="aot_eager")
    compiled = compiled if way == "compile" else torch.jit.script(two_levels)
    for count in (50, 90):
        given = random_voxels(count, 3, 6, device)
        assert_identical(compiled(*given), two_levels(*given))


def test_each_call_waits_once(cuda, capfd):
    given = random_voxels(500, 3, 9, cuda)
    with counting_waits() as waits:
        two_levels(*given)
    # Inside an operator, torch may print its warning instead.
    assert len(waits) + capfd.readouterr().err.count("synchronizing") == 2
