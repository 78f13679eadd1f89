"""`voxelize` with mean features, on real scans tiled to size, beside torch's own operators."""

from collections.abc import Iterator
from functools import partial

import torch

from spatial_hash import voxelize

from ..harness import Row, load_cloud, median_ms, tile
from ..map_inputs import SCANS


def mean_by_scatter(
    points: torch.Tensor, inverse: torch.Tensor, counts: torch.Tensor
) -> torch.Tensor:
    sums = points.new_zeros(len(counts), 3).scatter_add_(0, inverse[:, None].expand(-1, 3), points)
    return sums / counts[:, None]


def by_rows(points: torch.Tensor, size: float) -> tuple[torch.Tensor, torch.Tensor]:
    _, inverse, counts = (
        (points / size).floor().int().unique(dim=0, return_inverse=True, return_counts=True)
    )
    return inverse, mean_by_scatter(points, inverse, counts)


def packed_unique(points: torch.Tensor, size: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Each point's voxel, and their counts. Only right for coordinates within 21 bits."""
    x, y, z = (points / size).floor().long().unbind(1)
    keys = z.add(y, alpha=1 << 21).add(x, alpha=1 << 42)
    _, inverse, counts = keys.unique(return_inverse=True, return_counts=True)
    return inverse, counts


def by_packed_keys(points: torch.Tensor, size: float) -> tuple[torch.Tensor, torch.Tensor]:
    inverse, counts = packed_unique(points, size)
    return inverse, mean_by_scatter(points, inverse, counts)


def run(device: str, sizes: list[int] | None) -> Iterator[Row]:
    for name, voxel_size in SCANS.items():
        cloud = load_cloud(name)
        if cloud is None:
            continue
        # The peers cannot skip NaN.
        cloud = cloud[cloud.isfinite().all(dim=1)].to(device)
        for size in sizes or [10**6] + [10**5, 10**7] * (device == "cuda"):
            points = tile(cloud, size)
            call = partial(voxelize, points, voxel_size, features=points)
            voxels, ours = call(), median_ms(call, device)
            for label, peer in [
                ("unique(dim=0) + scatter", by_rows),
                ("packed unique + scatter", by_packed_keys),
            ]:
                inverse, means = peer(points, voxel_size)
                assert len(means) == len(voxels.coords)
                torch.testing.assert_close(
                    voxels.features[voxels.inverse], means[inverse], rtol=1e-3, atol=1e-3
                )
                theirs = median_ms(partial(peer, points, voxel_size), device)
                yield Row(f"voxelize, {name}", size, ours, label, theirs)
