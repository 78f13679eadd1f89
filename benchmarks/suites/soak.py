"""That 100,000 calls leak nothing, and that ten times the items cost no more for each.

The peer of a scaling row is the same call at the usual size, so its ratio should be at most 2.
"""

import ctypes
import gc
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import spatial_hash

from ..harness import Row, median_ms
from ..search_inputs import uniform_cloud

CALLS = 100_000
SOAK_SIZE = 64
# Both exceed the caches, which would otherwise favour the smaller size.
USUAL_SIZES = {"cpu": 10**6, "cuda": 10**7}

ops = torch.ops.spatial_hash
Job = Callable[[], object]


def map_round(backend: str) -> Callable[[int, str], Job]:
    def prepare(size: int, device: str) -> Job:
        keys = torch.randint(-(2**30), 2**30, (size, 3), dtype=torch.int32, device=device)
        values = torch.rand(size, device=device)

        def job() -> None:
            map_ = spatial_hash.HashMap(
                size, torch.int32, 3, torch.float32, (), device, backend=backend
            )
            map_.insert(keys, values)
            map_.lookup(keys)
            map_.erase(keys)

        return job

    return prepare


def on_cloud(call: Callable[[torch.Tensor, float], object]) -> Callable[[int, str], Job]:
    def prepare(size: int, device: str) -> Job:
        points, radius = uniform_cloud(size, device)
        # About 7 neighbours each, so that the larger size fits a laptop.
        return lambda: call(points, 0.6 * radius)

    return prepare


def table_search(points: torch.Tensor, radius: float) -> object:
    splits = torch.tensor([0, len(points)])
    index, cell_splits, table_splits = ops.build_spatial_hash_table(points, radius, splits, 1 / 4)
    return ops.fixed_radius_search(
        points, points, radius, splits, splits, table_splits, index, cell_splits
    )


def periodic_pairs(points: torch.Tensor, cutoff: float) -> object:
    cell = torch.eye(3, device=points.device)
    return spatial_hash.neighbor_list(points, cutoff, cell, half=True)


JOBS = {
    "flat map": map_round("flat"),
    "slab map": map_round("slab"),
    "radius_search": on_cloud(spatial_hash.radius_search),
    "radius_knn": on_cloud(lambda points, radius: spatial_hash.radius_knn(points, radius, 8)),
    "fixed_radius_search": on_cloud(table_search),
    "voxelize": on_cloud(lambda points, size: spatial_hash.voxelize(points, size, features=points)),
    "neighbor_list": on_cloud(periodic_pairs),
}


def refusal(device: str) -> Job:
    state = ops.hashmap_create(4, 3, torch.int32, torch.device(device))
    keys = torch.zeros(SOAK_SIZE, 2, device=device)

    def job() -> None:
        try:
            ops.hashmap_insert(*state, keys)
        except RuntimeError:
            return
        raise AssertionError("bad keys were taken")

    return job


def resident_bytes(field: str = "VmRSS") -> int:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(status[field].split()[0])


def held_bytes(device: str) -> int:
    """What the process holds on the host and in torch's allocator on the device."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    if device == "cpu":
        return resident_bytes()
    torch.cuda.synchronize()
    return resident_bytes() + torch.cuda.memory_allocated()


def peak_bytes(job: Job, device: str) -> int:
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        job()
        return torch.cuda.max_memory_allocated() - before
    before = held_bytes(device)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    job()
    return resident_bytes("VmHWM") - before


def soak(name: str, job: Job, device: str) -> Row:
    for _ in range(CALLS // 50):
        job()
    before = held_bytes(device)
    for _ in range(CALLS):
        job()
    growth = (held_bytes(device) - before) / CALLS
    # The least that a call can leak is malloc's smallest block, of 32 bytes.
    assert growth < 16, f"{name} leaks {growth:.0f} bytes a call"
    return Row(f"{name}: growth over {CALLS:,} calls", SOAK_SIZE, growth, unit="B/call")


def per_item(job: Job, size: int, device: str) -> tuple[float, float]:
    return 1e6 * median_ms(job, device) / size, peak_bytes(job, device) / size


def run(device: str, sizes: list[int] | None) -> Iterator[Row]:
    yield soak("refused call", refusal(device), device)
    for name, prepare in JOBS.items():
        yield soak(name, prepare(SOAK_SIZE, device), device)
    for usual in sizes or [USUAL_SIZES[device]]:
        for name, prepare in JOBS.items():
            small, large = (per_item(prepare(n, device), n, device) for n in (usual, 10 * usual))
            peer = f"itself at {usual:,}"
            yield Row(f"{name}: time per item", 10 * usual, large[0], peer, small[0], "ns")
            yield Row(f"{name}: memory per item", 10 * usual, large[1], peer, small[1], "B")
