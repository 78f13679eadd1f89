"""The slab backend beside the flat one, and the memory of both."""

import torch

from ..harness import Row
from ..map_inputs import SCANS, OurMap, random_keys, scan_keys, time_operation, with_repeats

# Open3D's Slab backend on an H100, in ms for 16M int32 x 3 keys. It was not timed in this run.
OPEN3D_SLAB = {
    "insert, all distinct": 2.94,
    "insert, 10% distinct": 3.21,
    "find, hits": 2.88,
    "find, misses": 2.34,
    "erase": 5.31,
}
SIZES = {"cpu": [70_000, 1_000_000], "cuda": [1_000_000, 16_000_000]}
OPEN3D_BYTES = {"flat": 64, "slab": 278}


def cases(keys, absent):
    yield "insert, all distinct", "insert", keys[:0], keys
    yield "insert, 10% distinct", "insert", keys[:0], with_repeats(keys, 0.1)
    yield "find, hits", "find", keys, with_repeats(keys, 1)
    yield "find, misses", "find", keys, absent
    yield "erase", "erase", keys, with_repeats(keys, 1)
    for name in SCANS:
        if (points := scan_keys(name, len(keys), keys.device)) is not None:
            yield f"insert, voxel keys of {name}", "insert", keys[:0], points.to(keys.dtype)


def bytes_per_key(keys, backend):
    return sum(tensor.nbytes for tensor in OurMap(keys, backend).state) / len(keys)


def scratch_per_key(map_, operation, keys):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    getattr(map_, operation)(keys)
    outputs = {"insert": 5, "erase": 1}[operation]
    return (torch.cuda.max_memory_allocated() - before) / len(keys) - outputs


def run(device, sizes):
    for size in sizes or SIZES[device]:
        narrow = random_keys(2 * size, device)
        recorded = (
            device == "cuda" and size == 16_000_000 and "H100" in torch.cuda.get_device_name()
        )
        for width, both in [("int32 x 3", narrow), ("int64 x 3", narrow.long())]:
            keys, absent = both.split(size)
            for name, operation, held, batch in cases(keys, absent):
                (slab, count), (flat, flat_count) = (
                    time_operation(OurMap(keys, backend), operation, held, batch)
                    for backend in ("slab", "flat")
                )
                assert count == flat_count, name
                yield Row(f"slab: {name}, {width}", size, slab, "flat", flat)
                if recorded and both is narrow and name in OPEN3D_SLAB:
                    peer = "Open3D Slab (recorded)"
                    yield Row(f"slab: {name}, {width}", size, slab, peer, OPEN3D_SLAB[name])
            slab, flat = bytes_per_key(keys, "slab"), bytes_per_key(keys, "flat")
            yield Row(f"slab: memory, {width}", size, slab, "flat", flat, "B/key")

        keys = narrow[:size]
        for backend, theirs in OPEN3D_BYTES.items():
            ours = bytes_per_key(keys, backend)
            yield Row(
                f"{backend}: memory, int32 x 3", size, ours, "Open3D (recorded)", theirs, "B/key"
            )
        if device == "cuda":
            map_ = OurMap(keys)
            for operation in ("insert", "erase"):
                scratch = scratch_per_key(map_, operation, keys)
                yield Row(f"scratch of {operation}", size, scratch, unit="B/key")
