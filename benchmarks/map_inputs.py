"""Keys for the map benchmarks, and our map behind the interface that its peers have."""

import torch

import spatial_hash  # noqa: F401  Registers the operators.

from .harness import load_cloud, median_ms, tile

ops = torch.ops.spatial_hash

AXIS_BITS = 21
# The voxel size of each scan's reference counts.
SCANS = {"lidar_sweep": 1 / 8, "indoor_depth_frame": 1 / 32}


def random_keys(count: int, device: str) -> torch.Tensor:
    """Distinct int32 x 3 keys that `pack` can hold."""
    number = torch.randperm(count, device=device)
    keys = torch.randint(2**AXIS_BITS, (count, 3), device=device)
    keys[:, 0] = number * 1_000_003 % 2**AXIS_BITS
    keys[:, 1] = keys[:, 1] & ~255 | number >> AXIS_BITS
    return (keys - 2 ** (AXIS_BITS - 1)).int()


def with_repeats(keys: torch.Tensor, distinct_share: float) -> torch.Tensor:
    """As many keys, of which that share are distinct, in random order."""
    distinct = round(len(keys) * distinct_share)
    return keys[torch.randperm(len(keys), device=keys.device) % distinct]


def pack(keys: torch.Tensor, origin: int = 2 ** (AXIS_BITS - 1)) -> torch.Tensor:
    """One int64 for each key, for peers that take no vectors. Offsets pack with an origin of 0."""
    x, y, z = (keys.long() + origin).unbind(dim=1)
    return (x * 2**AXIS_BITS + y) * 2**AXIS_BITS + z


def scan_keys(name: str, count: int, device: str) -> torch.Tensor | None:
    """The voxel of each of `count` points of a tiled scan, in the scanner's order."""
    cloud = load_cloud(name)
    if cloud is None:
        return None
    points = tile(cloud[cloud.isfinite().all(dim=1)].to(device), count)
    return (points / SCANS[name]).floor().int()


def scan_voxels(name: str, count: int, device: str) -> torch.Tensor | None:
    """`count` distinct voxels of a tiled scan, in order of first appearance."""
    cloud = load_cloud(name)
    if cloud is None:
        return None
    voxels = (cloud[cloud.isfinite().all(dim=1)] / SCANS[name]).floor().int()
    firsts = voxels[OurMap(voxels).insert(voxels)]
    return tile(firsts.float().to(device), count).int()


class OurMap:
    """An empty map with a row for each of `keys`."""

    def __init__(self, keys: torch.Tensor, backend: str = "flat", capacity: int | None = None):
        rows, key_dim = keys.shape
        self.state = ops.hashmap_create(capacity or rows, key_dim, keys.dtype, keys.device, backend)

    def clear(self):
        ops.hashmap_clear(*self.state)

    def insert(self, keys):
        return ops.hashmap_insert(*self.state, keys)[1]

    def find(self, keys):
        return ops.hashmap_find(*self.state, keys)[0]

    def find_neighbors(self, keys, offsets):
        return ops.hashmap_find_neighbors(*self.state, keys, offsets)

    def erase(self, keys):
        return ops.hashmap_erase(*self.state, keys)


def time_operation(map_, operation: str, held: torch.Tensor, *arguments: torch.Tensor):
    """The time of a call on a map that holds `held`, and a count by which to compare answers."""

    def refill():
        map_.clear()
        map_.insert(held)

    def call():
        return getattr(map_, operation)(*arguments)

    device = held.device.type
    refill()
    answer = call()
    if operation == "erase":
        answer = map_.find(held)
    count = int(answer.sum() if operation == "insert" else (answer >= 0).sum())
    if operation in ("insert", "erase"):
        return median_ms(call, device, refill, budget_s=0.08), count
    return median_ms(call, device, budget_s=0.08), count
