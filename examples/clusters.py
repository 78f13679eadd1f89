"""Takes the ground out of a scan whose z is up, and clusters the rest into objects."""

import matplotlib.pyplot as plt
import torch
from torch import Tensor

import common
from spatial_hash import dbscan, gather, radius_knn, voxelize

SLOPE = 0.2


def find_ground(points: Tensor, size: float) -> Tensor:
    """Which points rise above none nearby by more than `size` and a gentle slope."""
    columns = voxelize(points[:, :2], 2 * size, features=points[:, 2:], reduce="min")
    # A column may hold only a car's roof or a tree's crown, so it looks to those around it.
    near = radius_knn(columns.coords.double(), 5.0, k=81)
    rises = SLOPE * 2 * size * near.distances
    floors = (gather(columns.features[:, 0], near.index) + rises).amin(dim=1)
    return points[:, 2] < gather(floors, columns.inverse) + size


def main() -> None:
    parser = common.parser(__doc__, "clusters")
    common.add_scan_options(parser)
    parser.add_argument("--min-points", type=int, default=8, help="around a cluster's core voxel")
    options = parser.parse_args()

    points = common.load_scan(options)
    size = common.voxel_size_for(points) if options.voxel_size is None else options.voxel_size
    print(f"using --voxel-size {size:g}")
    # Voxels even out the density, which falls with the distance from the sensor.
    centroids = voxelize(points, size, features=points).features
    is_ground = find_ground(centroids, size)
    labels = dbscan(centroids[~is_ground], 3 * size, options.min_points).long()
    summary = (
        f"{len(centroids):,} voxels, {is_ground.sum():,} of them ground, "
        f"{len(labels[labels >= 0].unique()):,} clusters, {(labels < 0).sum():,} left as noise"
    )
    print(summary)

    # Steps of the golden ratio give each cluster a hue far from those of the next few.
    hues = torch.from_numpy(plt.cm.hsv(labels.cpu().numpy() * 0.618 % 1)[:, :3]).float()
    colours = torch.full((len(centroids), 3), 0.25)
    colours[~is_ground.cpu()] = (0.25 + 0.75 * hues).where(labels.cpu()[:, None] >= 0, 0.8)
    figure, panel = plt.subplots(figsize=(12, 7), layout="constrained")
    common.draw_cloud(panel, centroids, colours, summary)
    common.save(figure, options.out)


if __name__ == "__main__":
    main()
