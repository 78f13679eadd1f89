"""The flat map beside cuCollections on CUDA, and beside torch.unique and Open3D on the CPU."""

import importlib.util

import torch

from ..harness import H100_BYTES_PER_MS, Row, is_h100, median_ms, note_absent
from ..map_inputs import (
    SCANS,
    OurMap,
    pack,
    random_keys,
    scan_keys,
    scan_voxels,
    time_operation,
    with_repeats,
)
from ..peers import cuco

SIZES = {"cpu": [10_000, 70_000, 1_000_000], "cuda": [10_000, 100_000, 1_000_000, 16_000_000]}
# An H100 in a millisecond: its random accesses within L2 and beyond it.
L2_BYTES, L2_RATE = 50e6, 99e6
MEMORY_RATES = {"insert": 12.7e6, "erase": 14e6, "find": 33e6, "find_neighbors": 33e6}
# A key, and what the call returns for it.
STREAMED_BYTES = {"insert": 17, "erase": 13, "find": 17, "find_neighbors": 120}


def h100_floor(operation, keys):
    """The longer of streaming the inputs and results, and one random access per distinct key."""
    distinct = len(pack(keys).unique())
    fits_l2 = min(32 * len(keys), 64 * distinct) <= L2_BYTES
    rate = L2_RATE if fits_l2 else MEMORY_RATES[operation]
    return max(len(keys) * STREAMED_BYTES[operation] / H100_BYTES_PER_MS, distinct / rate)


def cases(size, device):
    """Each is a name, an operation, the keys that the map holds, and the call's arguments."""
    keys, absent = random_keys(2 * size, device).split(size)
    none = keys[:0]
    yield "insert, all distinct", "insert", none, [keys]
    yield "insert, 99% distinct", "insert", none, [with_repeats(keys, 0.99)]
    yield "insert, 10% distinct", "insert", none, [with_repeats(keys, 0.1)]
    yield "find, hits", "find", keys, [with_repeats(keys, 1)]
    yield "find, misses", "find", keys, [absent]
    yield "erase", "erase", keys, [with_repeats(keys, 1)]
    steps = torch.tensor([-1, 0, 1], device=device)
    for name in SCANS:
        if (points := scan_keys(name, size, device)) is not None:
            yield f"insert, voxel keys of {name}", "insert", none, [points]
            voxels = scan_voxels(name, size, device)
            offsets = torch.cartesian_prod(steps, steps, steps)
            yield f"27 neighbours, voxels of {name}", "find_neighbors", voxels, [voxels, offsets]


def time_cuco(operation, held, keys, *offsets):
    arguments = pack(held), pack(keys), *(pack(vectors, origin=0) for vectors in offsets)
    return min(
        time_operation(
            cuco.StaticMap(scheme, len(keys), operation == "erase"), operation, *arguments
        )
        for scheme in cuco.SCHEMES
    )


def time_unique(keys, **options):
    def call():
        return torch.unique(keys, return_inverse=True, **options)

    return median_ms(call, keys.device.type), len(call()[0])


def time_peers(name, operation, held, arguments, present):
    """Each is a peer's name, its time and its count."""
    keys = arguments[0]
    if "cuCollections" in present:
        yield "cuCollections", *time_cuco(operation, held, *arguments)
    elif operation == "insert":
        yield "torch.unique, packed keys", *time_unique(pack(keys))
    if "Open3D" in present and operation != "find_neighbors":
        from ..peers.open3d_map import Open3DSet

        yield "Open3D", *time_operation(Open3DSet(len(keys)), operation, held, keys)
    # On the CPU it takes fifty times as long as with packed keys.
    if name == "insert, all distinct" and keys.is_cuda:
        yield "torch.unique(dim=0)", *time_unique(keys, dim=0)


def run(device, sizes):
    peer = "cuCollections" if device == "cuda" else "Open3D"
    found = cuco.LIBRARY.exists() if device == "cuda" else importlib.util.find_spec("open3d")
    if not found:
        note_absent(f"{peer}, which is not installed")
    on_h100 = is_h100(device)
    for size in sizes or SIZES[device]:
        for name, operation, held, arguments in cases(size, device):
            ours, count = time_operation(OurMap(arguments[0]), operation, held, *arguments)
            floor = h100_floor(operation, arguments[0]) if on_h100 else None
            peers = list(time_peers(name, operation, held, arguments, [peer] if found else []))
            for peer_name, theirs, their_count in peers or [("", None, count)]:
                assert count == their_count, f"{name}: we count {count}, {peer_name} {their_count}"
                yield Row(name, size, ours, peer_name, theirs, floor=floor)
