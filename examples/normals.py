"""Downsamples a scan to its voxels' centroids, and estimates a normal at each."""

import matplotlib.pyplot as plt
import torch
from torch import Tensor

import common
from spatial_hash import gather, radius_knn, voxelize


def estimate_normals(points: Tensor, radius: float) -> tuple[Tensor, Tensor]:
    """Each point's direction of least spread, and whether enough neighbours fix it."""
    near = radius_knn(points, radius, k=24)
    is_neighbor = (near.index >= 0)[:, :, None]
    offsets = (gather(points, near.index) - points[:, None]) * is_neighbor
    offsets = (
        offsets - offsets.sum(dim=1, keepdim=True) / near.counts[:, None, None]
    ) * is_neighbor
    # The CPU solves many tiny problems well, and takes any number of them.
    normals = torch.linalg.eigh((offsets.mT @ offsets).cpu()).eigenvectors[:, :, 0]
    return normals.to(points.device), near.counts >= 5


def main() -> None:
    parser = common.parser(__doc__, "normals")
    common.add_scan_options(parser)
    options = parser.parse_args()

    points = common.load_scan(options)
    size = common.voxel_size_for(points) if options.voxel_size is None else options.voxel_size
    print(f"using --voxel-size {size:g}")
    centroids = voxelize(points, size, features=points).features
    normals, is_sound = estimate_normals(centroids, radius=5 * size)
    summary = f"{len(points):,} points, {len(centroids):,} voxels, {is_sound.sum():,} normals"
    print(summary)

    figure, panel = plt.subplots(figsize=(12, 7), layout="constrained")
    colours = (0.25 + 0.75 * normals[is_sound].abs()).clamp(max=1)
    common.draw_cloud(panel, centroids[is_sound], colours, summary)
    common.save(figure, options.out)


if __name__ == "__main__":
    main()
