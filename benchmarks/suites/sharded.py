"""`ShardedHashMap` on a tiled scan: balance, memory and traffic, with 1, 2 and 4 gloo ranks.

These are counts, the same on any device, so the ranks always use the CPU.
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from spatial_hash import ShardedHashMap

from ..harness import Row
from ..map_inputs import scan_keys

GROUP_SIZES = [1, 2, 4]
FRAMES = 8


def run(device: str, sizes: list[int] | None) -> Iterator[Row]:
    for size in sizes or [4_000_000]:
        if (voxels := scan_keys("lidar_sweep", size, "cpu")) is None:
            return
        results = torch.zeros(len(GROUP_SIZES), max(GROUP_SIZES), 4, dtype=torch.int64)
        with tempfile.TemporaryDirectory() as folder:
            arguments = folder, voxels, results.share_memory_()
            torch.multiprocessing.spawn(measure, arguments, nprocs=max(GROUP_SIZES))
        distinct, alone = int(results[0, 0, 0]), float(results[0, 0, 1]) / 2**20
        for ranks, result in zip(GROUP_SIZES[1:], results[1:], strict=True):
            keys, memory, insert_bytes, lookup_bytes = result[:ranks].T.double()
            assert keys.sum() == distinct
            spread = 100 * float(keys.max() / keys.min() - 1)
            yield Row(f"{ranks} ranks: largest shard over smallest", distinct, spread, unit="%")
            largest = float(memory.max()) / 2**20
            yield Row(f"{ranks} ranks: memory per rank", distinct, largest, "1 rank", alone, "MiB")
            for name, sent in [("insert", insert_bytes), ("lookup", lookup_bytes)]:
                per_key = float(sent.sum()) / size
                yield Row(f"{ranks} ranks: sent per key given, {name}", size, per_key, unit="B")


def measure(rank: int, folder: str, voxels: Tensor, results: Tensor) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{folder}/store", rank=rank, world_size=max(GROUP_SIZES)
    )
    for ranks, result in zip(GROUP_SIZES, results, strict=True):
        group = dist.new_group(list(range(ranks)))
        if rank < ranks:
            result[rank] = torch.tensor(fuse(voxels.chunk(ranks)[rank].chunk(FRAMES), group))
    dist.destroy_process_group()


def fuse(frames: list[Tensor], group: dist.ProcessGroup) -> list[int]:
    """This rank's keys, its bytes of memory, and the bytes it sent in inserts and in lookups."""
    fused = ShardedHashMap(1024, torch.int32, 3, torch.float32, 4, group=group)
    inserts = bytes_sent(lambda: [fused.insert(f, torch.ones(len(f), 4)) for f in frames])
    lookups = bytes_sent(lambda: [fused.lookup(frame) for frame in frames])
    assert fused.lookup(frames[0]).all()
    return [fused.shard.size(), sum(b.nbytes for b in fused.shard.buffers()), inserts, lookups]


def bytes_sent(work: Callable[[], object]) -> int:
    """What `work` hands to `all_to_all_single` for other ranks."""
    total, send = 0, dist.all_to_all_single

    def counted(output, data, received=None, sent=None, group=None):
        nonlocal total
        own = sent[dist.get_rank(group)] if sent else data.nbytes // dist.get_world_size(group)
        total += data.nbytes - own
        return send(output, data, received, sent, group)

    with mock.patch.object(dist, "all_to_all_single", counted):
        work()
    return total
