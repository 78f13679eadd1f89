"""`farthest_points`, beside fpsample's exact methods on the CPU and a plain kernel on CUDA."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from spatial_hash import farthest_points

from ..harness import Row, load_cloud, median_ms, note_absent, once_ms, peak_mib, tile

COUNTS = {100_000: 25_000, 1_000_000: 16_384}
# The clouds, the points of each, and its samples.
BATCHES = [(32, 1024, 512), (32, 4096, 64), (32, 4096, 1024), (32, 16_384, 4096)]


def kinds(size: int) -> Iterator[tuple[str, Tensor]]:
    yield "uniform", torch.rand(size, 3)
    for name in ("lidar_sweep", "indoor_depth_frame"):
        if (cloud := load_cloud(name)) is not None:
            # The peers cannot skip NaN.
            yield name, tile(cloud[cloud.isfinite().all(dim=1)], size)


def awkward(size: int) -> dict[str, Tensor]:
    points, side = torch.rand(size, 3), torch.arange(round(size ** (1 / 3)) + 1.0)
    edge = torch.arange(round(size**0.5) + 1.0)
    return {
        "sorted by x": points[points[:, 0].argsort()],
        "a sorted line": points[:, :1].sort(0).values * torch.tensor([1.0, 2, 3]),
        "an even line": torch.linspace(0, 1, size)[:, None] * torch.tensor([1.0, 0, 0]),
        "90% at one place": points.where(torch.rand(size, 1) < 0.1, 0.5),
        "20 copies of each": points[torch.randint(size // 20, (size,))],
        "a lattice": torch.cartesian_prod(side, side, side)[:size],
        "a flat lattice": torch.cartesian_prod(edge, edge)[:size],
        "one outlier at 1e9": points.index_fill(0, torch.tensor(size // 2), 1e9),
    }


def beside_fpsample(clouds: Tensor, count: int, ours: Tensor) -> tuple[str, float]:
    """The best of its exact methods. They fix neither the order of summing nor that of ties."""
    import fpsample

    size, arrays = clouds.shape[1], clouds.numpy()
    height = size.bit_length() - 10
    methods: list[Callable] = [fpsample.bucket_fps_kdtree_sampling] + [
        partial(fpsample.bucket_fps_kdline_sampling, h=h)
        for h in range(max(height - 2, 1), height + 3)
    ]
    first = fpsample.fps_sampling(arrays[0], 16, start_idx=0)
    assert clouds[0, first.tolist()].equal(clouds[0, ours[0, :16]])
    times = (
        once_ms(lambda it=it: [it(each, count) for each in arrays], "cpu")[0] for it in methods
    )
    return "fpsample", min(times)


def beside_plain_kernel(clouds: Tensor, count: int, ours: Tensor) -> tuple[str, float]:
    from ..peers.plain_sampling import sample

    sample(clouds, 1)
    time, theirs = once_ms(partial(sample, clouds, count), "cuda")
    assert theirs.equal(ours)
    return "a plain kernel", time if time > 100 else median_ms(
        partial(sample, clouds, count), "cuda", budget_s=0.05
    )


def compare(case: str, clouds: Tensor, count: int) -> Row:
    (items, size, _), device = clouds.shape, clouds.device.type
    batch = torch.arange(items * size, device=device) // size if items > 1 else None
    call = partial(farthest_points, clouds.flatten(0, 1), count, batch, items)
    row = Row(case, size, median_ms(call, device, budget_s=0.1))
    try:
        beside = beside_plain_kernel if device == "cuda" else beside_fpsample
        row.peer, row.theirs = beside(clouds, count, call().view(items, count))
    except ImportError as error:
        note_absent(f"the peer, since {error.name} is not installed")
    return row


def run(device: str, sizes: list[int] | None) -> Iterator[Row]:
    for size in sizes or COUNTS:
        count = COUNTS.get(size, size // 4)
        rows = [compare(name, points[None].to(device), count) for name, points in kinds(size)]
        yield from rows
        for name, points in awkward(size).items():
            call = partial(farthest_points, points.to(device), count)
            yield Row(
                name, size, median_ms(call, device, budget_s=0.05), "ours, uniform", rows[0].ours
            )
        yield Row("peak memory", size, peak_mib(call, device) * 2**20 / size, unit="B/point")
    for items, size, count in [] if sizes else BATCHES:
        for name, points in list(kinds(items * size))[:2]:
            clouds = points[torch.randperm(len(points))].view(items, size, 3).to(device)
            yield compare(f"{items} clouds to {count:,}, {name}", clouds, count)
