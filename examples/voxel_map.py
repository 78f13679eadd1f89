"""Fuses a drive's scans into a growing voxel map, and evicts what is left behind."""

import matplotlib.pyplot as plt
import torch
from torch import Tensor
from tqdm import trange

import common
import lidar
from spatial_hash import HashMap, gather, voxelize


def fuse(world: HashMap, points: Tensor, voxel_size: float) -> None:
    """Adds the points to their voxels' sums of x, y, z and 1."""
    terms = torch.nn.functional.pad(points, (0, 1), value=1)
    frame = voxelize(points, voxel_size, features=terms, reduce="sum")
    rows, _ = world.activate(frame.coords)
    # Growth replaces the buffer, so it is fetched after `activate`.
    world.value_tensor().index_add_(0, rows, frame.features)


def evict_behind(world: HashMap, x: float, voxel_size: float) -> int:
    keys = gather(world.key_tensor(), world.active_buf_indices())
    return int(world.erase(keys[keys[:, 0] < x / voxel_size]).sum())


def main() -> None:
    parser = common.parser(__doc__, "voxel_map")
    parser.add_argument("--frames", type=int, default=60, help="two metres apart")
    parser.add_argument("--beams", type=int, default=48, help="of each simulated scan")
    parser.add_argument("--voxel-size", type=float, default=0.2)
    parser.add_argument("--keep", type=float, default=50, help="metres kept behind the sensor")
    options = parser.parse_args()

    world = HashMap(1024, torch.int32, 3, torch.float32, 4, options.device)
    evicted, history = 0, []
    for frame in trange(options.frames, desc="driving"):
        x = 2.0 * frame
        fuse(world, lidar.scan(x, options.beams, 1024).to(options.device), options.voxel_size)
        evicted += evict_behind(world, x - options.keep, options.voxel_size)
        history.append([world.capacity(), len(world), evicted])
    summary = f"{options.frames} scans fused into {len(world):,} voxels, {evicted:,} evicted"
    print(summary)

    sums = gather(world.value_tensor(), world.active_buf_indices())
    centroids = sums[:, :3] / sums[:, 3:]
    figure, (scene, chart) = plt.subplots(
        2, figsize=(12, 9), height_ratios=[6, 1], layout="constrained"
    )
    common.draw_cloud(
        scene, centroids, centroids[:, 2], summary, cmap=common.HEIGHTS, vmin=0, vmax=11
    )
    chart.plot(history, label=["capacity", "in the map", "evicted"])
    chart.set(xlabel="scan", ylabel="voxels")
    chart.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    common.save(figure, options.out)


if __name__ == "__main__":
    main()
