"""Voxelizes a scan through the hash map, bins it in a spatial hash table, and searches it."""

import sys
import time
from collections.abc import Callable
from typing import TypeVar

import matplotlib.pyplot as plt
import torch
from matplotlib.colors import LogNorm

import common
import spatial_hash

T = TypeVar("T")


def timed(step: Callable[[], T], device: torch.device) -> tuple[T, str]:
    """Times a second run, since the first compiles kernels and starts threads."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda _: None
    step()
    wait(device)
    start = time.perf_counter()
    result = step()
    wait(device)
    return result, f"{1e3 * (time.perf_counter() - start):9.2f} ms"


def main() -> None:
    parser = common.parser(__doc__, "demo")
    common.add_scan_options(parser)
    parser.add_argument("--radius", type=float, help="of the search; default: two voxels")
    options = parser.parse_args()

    points = common.load_scan(options)
    size = common.voxel_size_for(points) if options.voxel_size is None else options.voxel_size
    radius = 2 * size if options.radius is None else options.radius
    device, finite = points.device, points.isfinite().all(dim=1)
    where = torch.cuda.get_device_name(device) if points.is_cuda else "the CPU"
    print(f"{options.file or 'a simulated LiDAR scan'}, on {where}")
    lost = len(points) - int(finite.sum())
    print(f"{len(points):,} points" + (f", {lost:,} of them not finite" if lost else ""))
    print(f"using --voxel-size {size:g} --radius {radius:g}")

    voxels, took = timed(lambda: spatial_hash.voxelize(points, size, features=points), device)
    print(f"voxelize {took}   {len(voxels.coords):,} voxels of size {size:g}")

    build, splits = torch.ops.spatial_hash.build_spatial_hash_table, torch.tensor([0, len(points)])
    (_, starts, _), took = timed(lambda: build(points, radius, splits, 1 / 64), device)
    print(
        f"bin      {took}   {len(starts) - 1:,} buckets, the fullest holds {starts.diff().max():,}"
    )

    try:
        found, took = timed(lambda: spatial_hash.radius_search(points, radius), device)
    except torch.OutOfMemoryError as error:
        sys.exit(f"{error}\nPass a smaller --radius than {radius:g}.")
    print(f"search   {took}   {len(found.index):,} pairs within {radius:g}")

    figure, (left, right) = plt.subplots(1, 2, figsize=(16, 6), layout="constrained")
    title = f"{len(voxels.coords):,} voxels of size {size:g}"
    heights = common.draw_cloud(
        left, voxels.features, voxels.features[:, 2], title, cmap=common.HEIGHTS
    )
    counts = found.row_splits.diff()[finite]
    title = f"{len(counts):,} points, {len(found.index):,} pairs within {radius:g}"
    crowds = common.draw_cloud(
        right, points[finite], counts, title, cmap=common.HEAT, norm=LogNorm(1)
    )
    if len(counts) > 0:
        figure.colorbar(heights, label="z", location="bottom", shrink=0.5, aspect=40)
        figure.colorbar(crowds, label="neighbours", location="bottom", shrink=0.5, aspect=40)
    common.save(figure, options.out)


if __name__ == "__main__":
    try:
        main()
    except RuntimeError as error:
        sys.exit(str(error))
