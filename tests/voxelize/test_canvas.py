"""`voxelize` with `bounds`, `max_voxels` and integer points."""

import math

import numpy as np
import pytest
import torch

from spatial_hash import gather, voxelize
from support import assert_identical, needs_torchscript, no_waiting

REDUCTIONS = ["mean", "sum", "max", "min", "first"]


def check(voxels, keys, most=None):
    """`keys` has each point's coordinates and item, or None."""
    numbers = {}
    inverse = [-1 if key is None else numbers.setdefault(key, len(numbers)) for key in keys]
    rows = len(numbers) if most is None else most
    inverse = [number if number < rows else -1 for number in inverse]
    kept = [*numbers, *[(0,) * (voxels.coords.shape[1] + 1)] * rows][:rows]
    assert voxels.inverse.tolist() == inverse
    assert voxels.coords.tolist() == [list(key[:-1]) for key in kept]
    assert voxels.batch.tolist() == [key[-1] for key in kept]
    assert voxels.counts.tolist() == np.bincount(np.add(inverse, 1), None, rows + 1)[1:].tolist()


@pytest.mark.parametrize("most", [None, 0, 7, 5000])
@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_bounds_equal_the_formula(device, dtype, dims, most):
    low, high, size = [-1.1, 0.3, -2][:dims], [1.3, 2.0, 0][:dims], [0.2, 0.5, 3][:dims]
    points, batch = torch.randn(2000, dims, dtype=dtype), torch.randint(-1, 2, (2000,))
    start, end, step = (torch.tensor(each, dtype=dtype) for each in (low, high, size))
    points[0], points[1], points[2], points[3] = math.nan, start, end, end.nextafter(start)
    cells = ((points - start) / step).floor().minimum(torch.tensor([11, 3, 0][:dims]))
    inside = ((start <= points) & (points < end)).all(dim=1).tolist()
    rows = zip(cells.tolist(), batch.tolist(), inside, strict=True)
    keys = [(*cell, item) if is_in else None for cell, item, is_in in rows]
    found = voxelize(points.to(device), size, batch.to(device), None, "sum", (low, high), most)
    check(found, keys, most)


def test_rounding_makes_no_further_pillar(device):
    edge = torch.tensor([[39.68]], device=device).nextafter(torch.zeros(1, device=device))
    assert voxelize(edge, 0.16, bounds=([-39.68], [39.68])).coords.tolist() == [[495]]
    assert voxelize(edge, 0.16, bounds=([-39.68], [39.69])).coords.tolist() == [[496]]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"])
@pytest.mark.parametrize("bounded", [False, True])
def test_integers_are_divided_exactly(device, dtype, bounded):
    limits = np.iinfo(dtype)
    points = np.random.default_rng(0).integers(limits.min, limits.max, (500, 2), dtype, True)
    points[:2] = [[limits.min], [limits.max]]
    points[2:200] //= max(limits.max >> 45, 1)
    size, batch = [3, 7] if limits.bits < 64 else [2**33 + 1, 2**45 + 1], [0, 1] * 250
    low, high = [-100, 5], [min(limits.max, 2**52)] * 2
    keys = [
        (*[(p - bounded * a) // s for p, a, s in zip(point, low, size, strict=True)], item)
        if not bounded or all(a <= p < b for p, a, b in zip(point, low, high, strict=True))
        else None
        for point, item in zip(points.tolist(), batch, strict=True)
    ]
    given = torch.from_numpy(points).to(device), size, torch.tensor(batch, device=device)
    check(voxelize(*given, bounds=(low, high) if bounded else None), keys)


def test_integers_beyond_float_precision(device):
    points = torch.tensor([[2**60 - 1], [2**60], [-(2**60) - 1]], device=device)
    assert voxelize(points, 2**30).coords.tolist() == [[2**30 - 1], [2**30], [-(2**30) - 1]]
    with pytest.raises(RuntimeError, match=rf"within int32, got point 0 at \[{2**60 - 1}\]"):
        voxelize(points, 1)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int16])
def test_max_voxels_cuts_or_pads_the_features(device, reduce, dtype):
    points = torch.rand(300, 3, device=device)
    features = (torch.randn(300, 2, device=device) * 9).to(dtype)
    whole = voxelize(points, 0.4, None, features, reduce).features
    for most in (10, 400):
        cut = voxelize(points, 0.4, None, features, reduce, max_voxels=most).features
        assert_identical(cut, torch.cat([whole, whole.new_zeros(400, 2)])[:most])


def test_max_voxels_leaves_out_what_is_beyond_int32(device):
    points = torch.tensor([[3e9], [1], [2], [-3e38], [1]], device=device)
    batch = torch.tensor([0, 0, 2**31, 0, 0], device=device)
    check(voxelize(points, 1, batch, max_voxels=3), [None, (1, 0), None, None, (1, 0)], 3)
    empty = voxelize(points[:0], 1, batch[:0], points[:0], max_voxels=2)
    assert empty.counts.tolist() == [0, 0] and empty.features.tolist() == [[0], [0]]


def pillars(points: torch.Tensor, features: torch.Tensor) -> list[torch.Tensor]:
    bounds = ([0.1, 0.0, 0.0], [0.9, 1.0, 1.0])
    voxels = voxelize(points, [0.2, 0.2, 1.0], None, features, "max", bounds, 16)
    whole = voxelize((points * 9).int(), 2, bounds=([1, 0, 0], [9, 8, 7]), max_voxels=50)
    tuples = voxelize(points, 0.5, bounds=((0.0, 0.0, 0.0), (1.0, 1.0, 1.0)), max_voxels=9)
    return [voxels.features, voxels.coords, voxels.counts, whole.inverse, tuples.counts]


@pytest.mark.parametrize("way", ["compile", pytest.param("script", marks=needs_torchscript)])
def test_compilers(device, way):
    compiled = torch.compile(pillars, fullgraph=True, backend="aot_eager")
    compiled = compiled if way == "compile" else torch.jit.script(pillars)
    given = torch.rand(99, 3, device=device), torch.randn(99, 2, device=device).requires_grad_()
    found, expected = compiled(*given), pillars(*given)
    assert_identical(found, expected)
    assert_identical(*(torch.autograd.grad(it[0].sum(), given[1]) for it in (found, expected)))


@pytest.mark.parametrize("most", [None, 5])
@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_derivatives_and_vmap(device, most, reduce):
    points = torch.rand(12, 2, device=device)
    features = torch.randn(3, 12, 2, dtype=torch.float64, device=device)

    def reduced(features):
        return voxelize(points, 0.3, None, features, reduce, ([0, 0], [0.8, 1]), most).features

    assert torch.autograd.gradcheck(reduced, features[0].requires_grad_(), check_forward_ad=True)
    assert_identical(torch.vmap(reduced)(features), torch.stack([*map(reduced, features)]))


def test_an_index_may_change_before_the_backward_pass(device):
    values = torch.ones(3, 1, device=device, requires_grad=True)
    index = torch.tensor([0, 0, -1, 2], device=device)
    voxels = voxelize(torch.tensor([[0.0], [0], [5]], device=device), 1, features=values)
    total = gather(values, index).sum() + voxels.features.sum()
    index.fill_(1), voxels.inverse.fill_(-1)
    assert torch.autograd.grad(total, values)[0].flatten().tolist() == [2.5, 0.5, 2]


@pytest.mark.caching_allocator
def test_max_voxels_replays_in_a_graph(cuda):
    given = torch.rand(5000, 3, device=cuda), torch.randn(5000, 2, device=cuda)
    with no_waiting():
        pillars(*given)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = pillars(*given)
    for scale in (0.3, 2):
        given[0].uniform_(0, scale)
        graph.replay()
        assert_identical(found, pillars(*given))


@pytest.mark.parametrize("kind", [tuple, np.array, torch.tensor])
def test_bounds_of_any_kind(device, kind):
    points = torch.tensor([[0.5, 1.5], [2.5, 0]], device=device)
    assert voxelize(points, 1, bounds=kind([(-1, 0), (2, 2.0)])).inverse.tolist() == [0, -1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bounds": ([0, 0], [1, 0])}, "bounds must be finite, with low below high"),
        ({"bounds": ([0, 1], [1, 1 + 1e-12])}, "bounds must .* in the dtype of points"),
        ({"bounds": ([0, math.nan], [1, 1])}, "bounds must be finite"),
        ({"bounds": ([-math.inf, 0], [1, 1])}, "bounds must be finite"),
        ({"bounds": ([0], [1])}, "bounds must be .* each of 2 numbers"),
        ({"bounds": (0, 1)}, "bounds must be"),
        ({"bounds": [0, 0, 1, 1]}, "bounds must be"),
        ({"bounds": ()}, r"bounds must be \(low, high\)"),
        ({"max_voxels": -1}, "max_voxels must be from 0"),
        ({"max_voxels": 2**40}, "max_voxels must be from 0"),
        ({"dtype": torch.int32, "voxel_size": 0.5}, "voxel_size must be whole"),
        ({"dtype": torch.int64, "voxel_size": 2**53 + 1}, "voxel_size must be whole and below"),
        ({"dtype": torch.int32, "bounds": ([0, 0.5], [1, 1])}, "bounds must be whole"),
        ({"dtype": torch.uint64}, "points must be .* integers that fit int64"),
    ],
)
def test_bad_arguments(device, change, message):
    given = {"voxel_size": 1, "dtype": torch.float32, **change}
    with pytest.raises((RuntimeError, ValueError), match=message):
        voxelize(torch.zeros(4, 2, dtype=given.pop("dtype"), device=device), **given)
