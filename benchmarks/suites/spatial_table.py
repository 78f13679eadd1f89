"""Open3D's two operators, on uniform points with about 32 neighbours each."""

from collections.abc import Iterator
from functools import partial

import torch

import spatial_hash  # noqa: F401  Registers the operators.

from ..harness import Row, median_ms
from ..search_inputs import H100_BYTES_PER_MS, is_h100, uniform_cloud

# Open3D's torch operators need another torch than ours, so its times are recorded ones, in ms:
# version 0.20 on an H100 and on two cores of an AMD EPYC.
RECORDED_BUILD = {"cuda": {10**5: 0.047, 10**6: 0.087, 10**7: 0.56}, "cpu": {10**6: 15.6}}
DEFAULT_SIZE_FACTOR = 1 / 64

ops = torch.ops.spatial_hash


def run(device: str, sizes: list[int] | None) -> Iterator[Row]:
    comparable = is_h100(device) or (device == "cpu" and torch.get_num_threads() == 2)
    for size in sizes or [10**4, 10**5, 10**6] + [10**7] * (device == "cuda"):
        points, radius = uniform_cloud(size, device)
        splits = torch.tensor([0, size])
        build = partial(ops.build_spatial_hash_table, points, radius, splits, DEFAULT_SIZE_FACTOR)
        index, cell_splits, _ = build()
        assert cell_splits[-1] == size and index.long().bincount().eq(1).all()
        theirs = RECORDED_BUILD[device].get(size) if comparable else None
        yield Row(
            "build_spatial_hash_table",
            size,
            median_ms(build, device),
            "Open3D (recorded)" if theirs else "",
            theirs,
            floor=(points.nbytes + index.nbytes) / H100_BYTES_PER_MS if is_h100(device) else None,
        )
