"""Pillars, fusion and feature grids, each in its one call beside glue that does the same."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from spatial_hash import HashEmbedding, HashMap, voxelize

from ..harness import Row, load_cloud, median_ms, peak_mib, tile
from ..map_inputs import SCANS, random_keys

CORNERS = list(itertools.product((0, 1), repeat=3))
# With more points, the blends by torch take many seconds on a CPU.
MOST_BLENDED_ON_CPU = 10**5


def pillar_rows(sweep: Tensor) -> Iterator[Row]:
    for case, features in [("", None), (", with centroids", sweep)]:
        eager = partial(voxelize, sweep, SCANS["lidar_sweep"], features=features)
        expected = eager()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = eager(max_voxels=16_000)
        graph.replay()
        for ours, theirs in zip(found, expected, strict=True):
            assert torch.equal(ours[: len(theirs)], theirs)
        times = median_ms(graph.replay, "cuda"), median_ms(eager, "cuda")
        yield Row(f"max_voxels in a graph{case}", len(sweep), times[0], "eager voxelize", times[1])


def accumulate_rows(name: str, points: Tensor) -> Iterator[Row]:
    keys, device = points.floor().int(), points.device.type
    values = torch.nn.functional.pad(points, (0, 1), value=1)
    world = HashMap(len(points), torch.int32, 3, torch.float32, 4, device, grow=False)

    def by_index_add() -> None:
        world.value_tensor().index_add_(0, world.activate(keys)[0].long(), values)

    calls, sums = (partial(world.accumulate, keys, values), by_index_add), []
    for call in calls:
        world.clear()
        call()
        sums.append(world.items()[1])
    torch.testing.assert_close(*sums, rtol=1e-3, atol=1e-3)
    for case, prepare in [("new", world.clear), ("present", lambda: None)]:
        ours, theirs = (median_ms(call, device, prepare, budget_s=0.5) for call in calls)
        yield Row(
            f"accumulate, {case} keys, {name}", len(keys), ours, "insert + index_add_", theirs
        )


def by_eight_lookups(grid: HashEmbedding, corners: Tensor, points: Tensor) -> Tensor:
    floors = points.detach().floor()
    above, keys = (points - floors).T, floors.int()
    shares, total = [(1 - above).unbind(), above.unbind()], 0
    for (x, y, z), corner in zip(CORNERS, corners, strict=True):
        total = total + (shares[x][0] * shares[y][1] * shares[z][2])[:, None] * grid(keys + corner)
    return total


def by_one_lookup(grid: HashEmbedding, corners: Tensor, points: Tensor) -> Tensor:
    floors = points.detach().floor()
    x, y, z = torch.stack([1 - (points - floors), points - floors], dim=2).unbind(1)
    shares = x[:, :, None, None] * y[:, None, :, None] * z[:, None, None]
    return (shares.view(-1, 8, 1) * grid(floors.int()[:, None] + corners)).sum(dim=1)


def interpolate_rows(name: str, points: Tensor) -> Iterator[Row]:
    device = points.device.type
    grid = HashEmbedding(8, 3, device=device, init_std=1.0)
    corners = torch.tensor(CORNERS, dtype=torch.int32, device=device)
    upstream = torch.randn_like(grid.interpolate(points))
    peers = {"8 lookups + blend": by_eight_lookups, "one lookup + blend": by_one_lookup}
    for case, given in [("weight", points), ("weight and points", points.clone().requires_grad_())]:
        leaves = [grid.weight, given][: 1 + given.requires_grad]

        def step(blend, given: Tensor = given, leaves: list = leaves) -> tuple[Tensor, ...]:
            return torch.autograd.grad(blend(given), leaves, upstream)

        ours = partial(step, grid.interpolate)
        time = median_ms(ours, device)
        for peer, blend in peers.items():
            theirs = partial(step, partial(blend, grid, corners))
            for found, expected in zip(ours(), theirs(), strict=True):
                assert (found - expected).norm() <= 1e-4 * expected.norm()
            label = f"interpolate step in {case}, {name}"
            yield Row(label, len(points), time, peer, median_ms(theirs, device))


def small_batch_rows(device: str) -> Iterator[Row]:
    """16 keys, in a large container beside a small one."""
    keys, large = random_keys(16, device), 10**8 if device == "cuda" else 10**7

    def measure(capacity: int) -> dict[str, tuple[float, float]]:
        world = HashMap(capacity, torch.int32, 3, torch.float32, 3, device, grow=False)
        grid = HashEmbedding(4, 3, capacity=capacity, sparse=True, device=device)
        optimizer = torch.optim.SparseAdam(grid.parameters())

        def evict_and_step() -> None:
            optimizer.zero_grad()
            grid(keys).sum().backward()
            grid.erase(keys[:8])
            optimizer.step()

        calls = {
            "assign": partial(world.assign, keys, keys.float()),
            "accumulate": partial(world.accumulate, keys, keys.float()),
            "erase and SparseAdam": evict_and_step,
        }
        return {name: (median_ms(it, device), peak_mib(it, device)) for name, it in calls.items()}

    small = measure(1000)
    for name, (time, memory) in measure(large).items():
        yield Row(f"{name}, 16 keys", large, time, "1,000 rows", small[name][0])
        if device == "cuda":
            yield Row(f"{name}, 16 keys, memory", large, 1024 * memory, unit="KiB")


def run(device: str, sizes: list[int] | None) -> Iterator[Row]:
    for name, voxel_size in SCANS.items():
        if (cloud := load_cloud(name)) is None:
            continue
        cloud, short = cloud[cloud.isfinite().all(dim=1)].to(device), name.split("_")[0]
        if device == "cuda" and short == "lidar":
            yield from pillar_rows(cloud)
        for size in sizes or [10**6]:
            points = tile(cloud, size) / voxel_size
            yield from accumulate_rows(short, points)
            yield from interpolate_rows(
                short, points[: size if device == "cuda" else MOST_BLENDED_ON_CPU]
            )
    if sizes is None:
        yield from small_batch_rows(device)
