import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from spatial_hash import voxelize
from support import threads

REDUCTIONS = ["mean", "sum", "max", "min", "first"]
NAN, INF = math.nan, math.inf


def members_by_dict(points, size, batch=None):
    """Each voxel's key and points, in order of first appearance."""
    points = points.cpu() if points.dtype == torch.float64 else points.float().cpu()
    cells = (points / torch.tensor(size, dtype=points.dtype)).floor()
    items = [0] * len(points) if batch is None else batch.tolist()
    members = {}
    for row, (point, cell) in enumerate(zip(points.tolist(), cells.tolist(), strict=True)):
        if all(map(math.isfinite, point)):
            members.setdefault((*cell, items[row]), []).append(row)
    return members


def check(points, size, batch=None, features=None, reduce="mean"):
    voxels = voxelize(points, size, batch, features, reduce)
    members = members_by_dict(points, size, batch)
    assert all(field.dtype == torch.int32 for field in voxels[:4])
    assert all(field.device == points.device for field in voxels)
    assert voxels.coords.shape == (len(members), points.shape[1])
    assert voxels.coords.tolist() == [list(key[:-1]) for key in members]
    assert voxels.batch.tolist() == ([] if batch is None else [key[-1] for key in members])
    assert voxels.counts.tolist() == [len(rows) for rows in members.values()]
    voxel_of = {row: voxel for voxel, rows in enumerate(members.values()) for row in rows}
    assert voxels.inverse.tolist() == [voxel_of.get(row, -1) for row in range(len(points))]
    if features is None:
        assert voxels.features.numel() == 0
        return
    assert voxels.features.shape == (len(members), *features.shape[1:])
    method = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    groups = [features.cpu().double()[rows] for rows in members.values()]
    expected = [group[0] if reduce == "first" else getattr(group, method)(0) for group in groups]
    if expected:
        expected = torch.stack(expected).to(voxels.features)
        torch.testing.assert_close(voxels.features, expected, equal_nan=True)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_equals_a_dict(device, reduce, dims, dtype):
    points = torch.randn(3000, dims, dtype=dtype, device=device) ** 3
    points[:2] = NAN
    points[5::97, -1] = -INF
    batch = torch.randint(-1, 2, (3000,), device=device) * 7
    features = torch.randn(3000, 5, dtype=dtype, device=device)
    check(points, 0.3, None, features, reduce)
    check(points, [0.7, 0.1, 2.0][:dims], batch, features, reduce)


@pytest.mark.parametrize("name", ["lidar_sweep", "indoor_depth_frame", "object_milk_carton"])
def test_real_clouds_give_their_reference_counts(device, data, name):
    reference = json.loads((data / "clouds/reference.json").read_text())[name]
    points = torch.from_numpy(np.load(data / f"clouds/{name}.npy")).to(device)
    voxels = voxelize(points, reference["voxel"])
    assert len(voxels.coords) == reference["voxels"]
    assert voxels.counts.sum() == reference["finite_points"]

    ops = torch.ops.spatial_hash
    table, keys = ops.hashmap_create(len(voxels.coords), 3, torch.int32, points.device)
    ops.hashmap_insert(table, keys, voxels.coords)
    offsets = torch.cartesian_prod(*[torch.arange(-1, 2, device=device)] * 3)
    rows = ops.hashmap_find_neighbors(table, keys, voxels.coords, offsets)
    assert (rows >= 0).sum() == reference["kernel_map_pairs"]


def test_rounds_down_not_toward_zero(device):
    points = torch.tensor([[-0.3, 0, 0], [0.2, -0.0, 0]], device=device)
    assert voxelize(points, 1).coords.tolist() == [[-1, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_divides_rather_than_multiplying_by_the_inverse(device, dtype):
    points = (torch.arange(-2000, 2000, dtype=dtype) * 0.07)[:, None]
    assert not torch.equal((points / 0.07).floor(), (points * (1 / 0.07)).floor())
    check(points.to(device), 0.07)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_no_points_and_no_finite_points(device, reduce):
    for count in (0, 3):
        points = torch.full((count, 3), NAN, device=device, requires_grad=True)
        check(points.detach(), 1.0, torch.zeros(count, dtype=torch.long, device=device))
        voxels = voxelize(points, 1.0, features=points, reduce=reduce)
        assert voxels.features.shape == (0, 3) and voxels.features.dtype == torch.float32
        voxels.features.sum().backward()
        assert not points.grad.any()
    check(torch.ones(1, 3, device=device), 1.0)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize(
    "dtype", [torch.half, torch.bfloat16, torch.uint8, torch.uint32, torch.int32, torch.bool]
)
@pytest.mark.parametrize("shape", [(), (2, 3), (0,)])
def test_features_of_any_dtype_and_shape(device, reduce, dtype, shape):
    points = torch.rand(300, 3, device=device)
    features = (torch.randint(0, 100, (300, *shape), device=device) * 2).to(dtype)
    check(points, 0.4, None, features, reduce)
    promoted = {} if dtype.is_floating_point else {"mean": torch.float32, "sum": torch.int64}
    assert voxelize(points, 0.4, None, features, reduce).features.dtype == promoted.get(
        reduce, dtype
    )


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_nan_and_infinite_features_stay_in_their_voxel(device, reduce):
    points, features = torch.rand(900, 1, device=device), torch.randn(900, 3, device=device)
    features[700, 0], features[3, 1], features[:, 2] = NAN, INF, -INF
    check(points, 0.25, None, features.requires_grad_(), reduce)


@pytest.mark.parametrize("channels", [1, 6, 7])
@pytest.mark.parametrize("scale", [1e-44, 1.0, 3e38])
def test_float32_means_are_the_exact_ones_rounded(device, channels, scale):
    """The largest would overflow a sum in float32, and the smallest are subnormal."""
    points = torch.rand(5000, 1) ** 8
    features = (torch.rand(5000, channels) ** 5 * 1.5 - 0.5) * scale
    features[1::2, 0] = -features[::2, 0]
    means = voxelize(points.to(device), 1e-3, None, features.to(device)).features.cpu()
    expected = [
        [math.fsum(column) / len(rows) for column in features[rows].T.tolist()]
        for rows in members_by_dict(points, 1e-3).values()
    ]
    assert torch.equal(means, torch.tensor(expected, dtype=torch.float64).float())


@pytest.mark.parametrize("channels", [1, 7])
@pytest.mark.parametrize(
    "terms", [[1e30, -1e30, 1], [1e12, -1e12, 1e-8], [1] + [2e-13] * 2**20], ids=range(3)
)
def test_small_terms_count_beside_large_ones(device, channels, terms):
    features = torch.tensor(terms, device=device)[:, None]
    points = torch.zeros_like(features)
    sums = voxelize(points, 1, None, features.expand(-1, channels), "sum").features
    assert sums[0, 0].item() == np.float32(math.fsum(features.flatten().tolist()))


@pytest.mark.parametrize("channels", [1, 7])
def test_sums_with_infinities(device, channels):
    groups = [
        [INF, 1, INF],
        [-INF, -INF, 1],
        [INF, -INF, 1],
        [1, NAN, INF],
        [3e38] * 3,
        [0, 0, -0.0],
    ]
    features = torch.tensor(groups, device=device).view(-1, 1).expand(-1, channels)
    points = torch.arange(18.0, device=device)[:, None]
    sums = voxelize(points, 3, None, features, "sum").features[:, -1].cpu()
    torch.testing.assert_close(sums, torch.tensor([INF, -INF, NAN, NAN, INF, 0]), equal_nan=True)


def test_points_that_are_each_alone_in_a_voxel(device):
    points = (
        torch.randperm(300_000, device=device)[:, None]
        // torch.tensor([1, 70, 4900], device=device)
        % 70
    ).float()
    voxels = voxelize(points.repeat(2, 1), 1.0, None, points.repeat(2, 1))
    assert torch.equal(voxels.coords, points.int()) and torch.equal(voxels.features, points)
    assert torch.equal(voxels.inverse, torch.arange(300_000, device=device).int().repeat(2))
    assert (voxels.counts == 2).all()


def test_extremes_over_the_whole_of_uint64(device):
    features = torch.tensor([5, 2**64 - 1, 0, 2**63], dtype=torch.uint64, device=device)
    points = torch.zeros(4, 1, device=device)
    assert voxelize(points, 1.0, None, features, "max").features.tolist() == [2**64 - 1]
    assert voxelize(points, 1.0, None, features, "min").features.tolist() == [0]


def test_voxel_size_as_users_write_it(device):
    points = torch.randn(100, 3, device=device) * 5
    expected = voxelize(points, 2.0).coords
    for size in (2, (2, 2.0, 2), [2], np.float32(2), np.full(3, 2), np.array(2.0), torch.tensor(2)):
        assert torch.equal(voxelize(points, size).coords, expected)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_same_bits_on_every_device_thread_count_and_batch(device, reduce, dtype):
    points = torch.randn(100_000, 3) ** 5
    features = torch.randn(100_000, 3, dtype=dtype) ** 9
    with threads(1):
        expected = voxelize(points, 0.5, None, features, reduce)
    assert expected.counts.max() > 3000
    batch = torch.arange(200_000, device=device) % 2
    twice = [tensor.repeat_interleave(2, dim=0).to(device) for tensor in (points, features)]
    with threads(3):
        voxels = voxelize(twice[0], 0.5, batch, twice[1], reduce)
    assert torch.equal(voxels.coords[1::2].cpu(), expected.coords)
    assert torch.equal(voxels.features[1::2].cpu(), expected.features)


@pytest.mark.parametrize("size", [0.02, 0.3], ids=["mostly alone", "mostly repeated"])
def test_voxels_that_several_threads_meet(device, size):
    points = torch.randn(50_000, 3, device=device)
    points[::9, 1], points[17_000:27_000] = NAN, NAN
    with threads(6):
        check(points, size, torch.randint(2, (50_000,), device=device))
        whole = voxelize(points, size)
        count = len(whole.counts)
        for most in (0, 100, count // 2, count, count + 5000):
            voxels, kept = voxelize(points, size, max_voxels=most), min(most, count)
            assert torch.equal(voxels.inverse, whole.inverse.where(whole.inverse < most, -1))
            for part, expected in [(voxels.coords, whole.coords), (voxels.counts, whole.counts)]:
                assert torch.equal(part[:kept], expected[:kept]) and not part[kept:].any()


@pytest.mark.parametrize("size", [0.02, 0.3], ids=["mostly alone", "mostly repeated"])
@pytest.mark.parametrize("thread_count", [1, 7])
def test_a_large_cloud_equals_unique(device, size, thread_count):
    points = torch.randn(400_000, 3)
    points[100_000:240_000] = NAN
    with threads(thread_count):
        voxels = voxelize(points.to(device), size)
    is_in = points.isfinite().all(dim=1)
    cells = (points[is_in] / size).floor().int().numpy()
    _, firsts, counts = np.unique(cells, axis=0, return_index=True, return_counts=True)
    coords, inverse = voxels.coords.cpu().numpy(), voxels.inverse.cpu()
    assert np.array_equal(coords, cells[np.sort(firsts)])
    assert np.array_equal(voxels.counts.cpu(), counts[firsts.argsort()])
    assert np.array_equal(coords[inverse[is_in]], cells) and (inverse[~is_in] == -1).all()


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_gradients(device, reduce):
    points = torch.rand(20, 2, device=device)
    points[4] = NAN
    features = torch.randn(20, 2, dtype=torch.float64, device=device, requires_grad=True)

    def reduced(features):
        return voxelize(points, 0.5, None, features, reduce).features

    assert torch.equal(reduced(features), reduced(features.detach()))
    assert torch.autograd.gradcheck(reduced, features)
    assert torch.autograd.gradgradcheck(lambda x: reduced(x) ** 2, features, nondet_tol=1e-12)


def test_the_first_of_equal_extremes_gets_the_gradient(device):
    features = torch.tensor([1.0, 5, 5] * 50, device=device, requires_grad=True)
    voxelize(torch.zeros(150, 3, device=device), 1.0, None, features, "max").features.backward()
    assert features.grad.nonzero().tolist() == [[1]]


def test_the_whole_of_int32_and_no_more(device):
    edges = torch.tensor([[-(2.0**31)], [2.0**31 - 0.5]], dtype=torch.float64, device=device)
    assert voxelize(edges, 1.0).coords.tolist() == [[-(2**31)], [2**31 - 1]]
    for beyond in (edges - 0.5, edges + 0.5, edges.float(), edges * 1e298):
        with pytest.raises(RuntimeError, match="voxel_size must lie within int32"):
            voxelize(beyond, 1.0)


def test_the_error_names_the_first_point_beyond_int32(device):
    points = torch.zeros(100_000, 2, device=device)
    points[0], points[70_001:, 1] = NAN, 1e10
    with pytest.raises(RuntimeError, match="got point 70001 at"):
        voxelize(points, 1.0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"points": torch.zeros(4)}, "points must have shape"),
        ({"points": torch.zeros(4, 3, dtype=torch.bool)}, "points must be float"),
        ({"points": torch.full((4, 3), 1e38), "voxel_size": 1e-9}, "within int32"),
        ({"voxel_size": 0.0}, "voxel_size must be positive"),
        ({"voxel_size": [1.0, NAN, 1.0]}, "voxel_size must be positive"),
        ({"voxel_size": 1e-60}, "in the dtype of points"),
        ({"voxel_size": [1.0, 1.0]}, "one for each of the 3 axes"),
        ({"voxel_size": []}, "one for each of the 3 axes"),
        ({"batch": torch.zeros(3, dtype=torch.int64)}, "batch must have shape"),
        ({"batch": torch.zeros(4)}, "batch must be"),
        ({"batch": torch.tensor([0, 0, 2**31, 0])}, "batch must lie within int32, got 2147483648"),
        ({"features": torch.zeros(5, 2)}, "features must have 4 rows"),
        ({"features": torch.zeros(4, dtype=torch.complex64)}, "features must be real"),
        ({"reduce": "median"}, "reduce must be"),
    ],
)
def test_bad_arguments(device, change, message):
    given = {"points": torch.zeros(4, 3), "voxel_size": 1.0, **change}
    given = {name: it.to(device) if torch.is_tensor(it) else it for name, it in given.items()}
    with pytest.raises((RuntimeError, ValueError, TypeError), match=message):
        voxelize(**given)


def test_too_many_points_are_refused_before_any_copy(device):
    with pytest.raises(RuntimeError, match="at most 1000000000 rows"):
        voxelize(torch.zeros(1, 3, device=device).expand(10**9 + 1, 3), 1.0)


@pytest.mark.parametrize("reduce", ["mean", "first"])
def test_mixed_devices(cuda, reduce):
    points = torch.rand(4, 3, device=cuda)
    with pytest.raises((RuntimeError, ValueError), match="features must be on"):
        voxelize(points, 1.0, None, points.cpu(), reduce)
    with pytest.raises(RuntimeError, match="batch must be on"):
        voxelize(points, 1.0, torch.arange(4), None, reduce)


@given(st.data())
def test_hostile_arguments_are_right_or_refused(device, data):
    dtype = data.draw(st.sampled_from([torch.half, torch.float32, torch.float64]))
    numbers = st.floats(-4, 4) | st.sampled_from([NAN, INF, -0.0, 1e-40, -1e-300, 6e4, 2.0**31])
    pool = torch.tensor(data.draw(st.lists(numbers, min_size=40, max_size=40)), dtype=dtype)
    shape = data.draw(st.integers(0, 12)), data.draw(st.integers(1, 3))
    strides = data.draw(st.integers(0, 2)), data.draw(st.integers(0, 5))
    points = pool.to(device).as_strided(shape, strides, 1)
    size = data.draw(st.sampled_from([1e-30, 1e-3, 1.0, 3.0, 1e30]))
    batch = data.draw(st.sampled_from([None, torch.arange(24, device=device).byte()[::2] % 3]))
    batch = None if batch is None else batch[: len(points)]
    members = members_by_dict(points, size, batch)
    if all(-(2**31) <= part < 2**31 for key in members for part in key):
        check(points, size, batch, points, data.draw(st.sampled_from(REDUCTIONS)))
    else:
        with pytest.raises(RuntimeError, match="within int32"):
            voxelize(points, size, batch)


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_the_reduction_ignores_voxels_out_of_range(device, reduce):
    inverse = torch.randint(-(2**31), 2**31, (500,), device=device).int()
    inverse[7] = 1
    features = torch.full((500, 1), 7.0, device=device)
    result = torch.ops.spatial_hash._voxelize_features(features, inverse, 3, reduce)
    assert result.flatten().tolist() == ([0, 7, 0] if reduce == "sum" else [-1, 7, -1])
