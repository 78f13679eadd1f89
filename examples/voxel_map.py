"""Fuses a drive's scans into a voxel map and evicts far voxels: on CUDA, in one graph replay."""

from functools import partial

import matplotlib.pyplot as plt
import torch
from torch import Tensor
from torch.nn.functional import pad
from tqdm import trange

import common
import lidar
from spatial_hash import HashMap


def fuse(world: HashMap, points: Tensor, sensor: Tensor, voxel_size: float, reach: float) -> None:
    """Adds the finite points to their voxels' sums of x, y, z and 1, and drops far voxels."""
    keys = (points / voxel_size).floor().int()
    world.accumulate(keys, pad(points, (0, 1), value=1), mask=points.isfinite().all(dim=1))
    is_far = (world.key_tensor() * voxel_size - sensor).norm(dim=1) > reach
    world.erase(world.key_tensor(), world.active_mask() & is_far)


def main() -> None:
    parser = common.parser(__doc__, "voxel_map")
    parser.add_argument("--frames", type=int, default=60, help="two metres apart")
    parser.add_argument("--beams", type=int, default=48, help="of each simulated scan")
    parser.add_argument("--voxel-size", type=float, default=0.2)
    parser.add_argument("--keep", type=float, default=55, help="metres kept around the sensor")
    parser.add_argument("--capacity", type=int, default=2**19, help="voxels")
    options = parser.parse_args()

    world = HashMap(options.capacity, torch.int32, 3, torch.float32, 4, options.device, grow=False)
    points = torch.full((options.beams * 1024, 3), torch.nan, device=options.device)
    sensor = points.new_zeros(3)
    step = partial(fuse, world, points, sensor, options.voxel_size, options.keep)
    if points.is_cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        step = graph.replay
    for frame in trange(options.frames, desc="driving"):
        scan, sensor[0] = lidar.scan(2.0 * frame, options.beams, 1024), 2.0 * frame
        points.fill_(torch.nan)[: len(scan)] = scan
        step()
    fused = options.frames - world.refused_inserts()
    print(summary := f"{fused} of {options.frames} scans fused into {len(world):,} voxels")

    _, sums = world.items()
    means = sums[:, :3] / sums[:, 3:]
    figure, panel = plt.subplots(figsize=(12, 8), layout="constrained")
    common.draw_cloud(panel, means, means[:, 2], summary, cmap=common.HEIGHTS, vmin=0, vmax=11)
    common.save(figure, options.out)


if __name__ == "__main__":
    main()
