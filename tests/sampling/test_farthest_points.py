import math

import numpy as np
import pytest
import torch

from sampling_reference import padded, samples_by_item, sequential_samples
from spatial_hash import farthest_points
from support import assert_identical, no_waiting, run_in_forked_worker, run_python, threads

ops = torch.ops.spatial_hash


def lattice(size, dims):
    side = torch.arange(math.ceil(size ** (1 / dims))).float()
    return torch.cartesian_prod(*[side] * dims).view(-1, dims)[:size]


def with_holes(size):
    points = torch.rand(size, 3)
    points[: size // 3, 1], points[::7, 0], points[5::11, 2] = math.nan, math.inf, -math.inf
    return points


CLOUDS = {
    "uniform": lambda size: torch.rand(size, 3),
    "double": lambda size: torch.randn(size, 3, dtype=torch.float64),
    "half, strided": lambda size: torch.randn(2, size).half().T,
    "lattice": lambda size: lattice(size, 3),
    "shuffled lattice": lambda size: lattice(size, 3)[torch.randperm(size)].double(),
    "flat lattice": lambda size: lattice(size, 2),
    "sorted line": lambda size: lattice(size, 1),
    "few places": lambda size: torch.rand(50, 3)[torch.randint(50, (size,))],
    "one place": lambda size: torch.ones(size, 3),
    "not finite": with_holes,
    "all scales": lambda size: torch.randn(size, 3) * 10 ** (60 * torch.rand(size, 1) - 30),
    "overflowing": lambda size: (2 * torch.rand(size, 3) - 1) * 3e38,
    "underflowing": lambda size: torch.rand(size, 3) * 3e-22,
}


@pytest.mark.parametrize(("size", "count"), [(70, 80), (700, 700), (3000, 400), (9001, 900)])
@pytest.mark.parametrize("name", CLOUDS)
def test_equals_the_sequential_method(device, name, size, count):
    points = CLOUDS[name](size)
    expected = padded(sequential_samples(points, count), count)
    for wanted in (count, 20, 2, 1, 0):
        found = farthest_points(points.to(device), wanted)
        assert found.dtype == torch.int32 and found.tolist() == expected[:wanted]


@pytest.mark.parametrize("name", ["uniform", "not finite", "lattice"])
def test_every_point_of_a_large_cloud(device, name):
    points = CLOUDS[name](8500)
    expected = padded(sequential_samples(points, 8600), 8600)
    assert farthest_points(points.to(device), 8600).tolist() == expected


@pytest.mark.parametrize("name", ["lidar_sweep", "indoor_depth_frame", "object_milk_carton"])
def test_real_scans(device, data, name):
    points = torch.from_numpy(np.load(data / f"clouds/{name}.npy"))
    count = min(len(points), 80_000_000 // len(points))
    assert farthest_points(points.to(device), count).tolist() == sequential_samples(points, count)
    if device != "cpu":
        expected = farthest_points(points, len(points))
        assert farthest_points(points.to(device), len(points)).cpu().equal(expected)


@pytest.mark.parametrize("name", CLOUDS)
def test_devices_agree_on_large_clouds(cuda, name):
    points = CLOUDS[name](150_000)
    assert farthest_points(points.to(cuda), 9000).cpu().equal(farthest_points(points, 9000))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "sizes",
    [[0, 9000, 1, 40, 0, 8193, 8192, 300, 0], [2049, 5, 1025, 2100, *[3] * 40], [1024] * 3],
    ids=["large", "mostly tiny", "even"],
)
def test_items_of_any_size_in_any_order(device, sizes, dtype):
    batch = torch.repeat_interleave(torch.tensor(sizes))[torch.randperm(sum(sizes))]
    points = torch.randint(40, (len(batch), 3)).to(dtype)
    points[::9], points[batch == 3] = math.nan, math.nan
    starts = [-1] * len(sizes)
    for index in range(1, 9):
        starts[batch[index]] = index if batch[index] != 3 else -1
    rows = samples_by_item(points, [200] * len(sizes), batch, starts)
    expected = torch.tensor([padded(row, 200) for row in rows], dtype=torch.int32, device=device)
    points, batch = points.to(device), batch.to(device, torch.int16)
    start = torch.tensor(starts, device=device)
    for count in (1, 3):
        with threads(count):
            assert_identical(farthest_points(points, 200, batch, len(sizes), start), expected)
    items = int(batch.max()) + 1
    assert_identical(farthest_points(points, 200, batch, start=start[:items]), expected[:items])


def test_threads_share_the_tree_of_one_cloud():
    points = torch.rand(20_000, 3)
    with threads(3):
        assert farthest_points(points, 150).tolist() == sequential_samples(points, 150)
    assert run_in_forked_worker(lambda: farthest_points(points, 150)).equal(
        farthest_points(points, 150)
    )


def test_the_first_sample_can_be_chosen(device):
    points = torch.tensor([[0.0], [1], [4], [10]], device=device)
    assert farthest_points(points, 3).tolist() == [0, 3, 2]
    for start, expected in [(2, [2, 3, 0]), (-1, [0, 3, 2])]:
        given = torch.tensor([start], dtype=torch.int32, device=device)
        assert farthest_points(points, 3, start=given).tolist() == expected


@pytest.mark.parametrize("size", [13, 25])
def test_the_count_goes_through_no_ratio(device, size):
    assert len(set(farthest_points(torch.rand(size, 3, device=device), 7).tolist())) == 7


def test_nothing_to_sample(device):
    points, batch = torch.zeros(0, 3, device=device), torch.zeros(0, device=device).long()
    assert farthest_points(points, 2).tolist() == [-1, -1]
    assert farthest_points(points, 2, batch).shape == (0, 2)
    assert farthest_points(points, 2, batch, 0).shape == (0, 2)
    assert farthest_points(points, 1, batch, 2).tolist() == [[-1], [-1]]
    assert farthest_points(torch.full((9000, 2), math.nan, device=device), 1).tolist() == [-1]


def test_bad_arguments_are_named(device):
    points, batch = torch.rand(4, 3, device=device), torch.tensor([0, 0, 1, 1], device=device)
    for name, wrong in [
        ("points", points[0]),
        ("points", points.repeat(1, 2)),
        ("points", points.long()),
        ("count", -1),
        ("count", 2**62),
        ("batch", batch[:3]),
        ("batch", batch.float()),
        ("batch_size", -1),
        ("batch_size", 2**62),
        ("start", batch),
        ("start", batch[0]),
        ("start", batch[:2].float()),
        ("start", batch[:2].bool()),
        *[("start", batch[:2].cpu()), ("batch", batch.cpu())] * (device != "cpu"),
    ]:
        with pytest.raises(RuntimeError, match=f": {name} must"):
            farthest_points(**{"points": points, "count": 2, "batch": batch, name: wrong})
    with pytest.raises(RuntimeError, match="batch_size must be 1 without batch"):
        farthest_points(points, 2, batch_size=2)
    with pytest.raises(torch.OutOfMemoryError):
        farthest_points(points, 2**30, batch, 2**20)
    with pytest.raises(RuntimeError, match="splits must be int64"):
        ops._farthest_rows(points, None, batch, 2, None)


BAD_INDICES = {
    "start must": ["start=t([4, 2])", "start=t([-2, 2])", "start=t([2, 2])", "start=t([0, 3])"],
    "batch must": ["batch_size=1", "batch=t([0, -1, 1, 1])"],
}
BAD_CALL = """
import torch, spatial_hash
t = lambda values: torch.tensor(values, device="{}")
given = dict(points=t([[0.0], [1], [2], [torch.nan]]), count=2, batch=t([0, 0, 1, 1]))
try:
    spatial_hash.farthest_points(**given | dict({})).tolist()
except RuntimeError as error:
    print(error)
"""


@pytest.mark.parametrize("message", BAD_INDICES)
def test_a_bad_index_is_refused(device, message, capsys):
    if device == "cpu":
        for wrong in BAD_INDICES[message]:
            exec(BAD_CALL.format(device, wrong), {})
            assert message in capsys.readouterr().out
    else:
        # An assertion ends the process's use of the GPU.
        wrong = BAD_INDICES[message][-1]
        assert "device-side assert" in run_python("-c", BAD_CALL.format(device, wrong))


def test_splits_that_do_not_rise_are_refused():
    points, batch = torch.rand(4, 5), torch.tensor([0, 0, 1, 1])
    for splits in ([0, 3, 2], [0, 1, 3], [-1, 1, 2]):
        with pytest.raises(RuntimeError, match="splits must rise"):
            ops._farthest_rows(points, batch, torch.tensor(splits), 2, None)


@pytest.mark.caching_allocator
def test_a_graph_replays_on_items_of_other_sizes(cuda):
    points, batch = torch.rand(30_000, 3, device=cuda), torch.arange(30_000, device=cuda) % 8
    with no_waiting():
        farthest_points(points, 300, batch, 8)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        samples = farthest_points(points, 300, batch, 8)
    for items in (2, 8, 1):
        points.normal_(), batch.random_(items)
        graph.replay()
        assert samples.cpu().equal(farthest_points(points.cpu(), 300, batch.cpu(), 8))


@pytest.mark.caching_allocator
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_memory_is_at_most_64_bytes_a_point(cuda, dtype):
    points = torch.rand(1_000_000, 3, dtype=dtype, device=cuda)
    batch = torch.randint(4, (len(points),), device=cuda)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    farthest_points(points, 4000, batch, 4)
    assert torch.cuda.max_memory_allocated() - before <= 64 * len(points)
