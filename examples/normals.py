"""Downsamples a scan to its voxels' centroids, and estimates a normal at each."""

import matplotlib.pyplot as plt
import torch
from torch import Tensor

import common
from spatial_hash import gather, knn, voxelize


def estimate_normals(points: Tensor, k: int = 16) -> Tensor:
    """Each point's direction of least spread among its `k` nearest."""
    near = gather(points, knn(points, max(min(k, len(points)), 1)).index)
    offsets = near - near.mean(dim=1, keepdim=True)
    # The CPU solves many tiny problems well, and takes any number of them.
    return torch.linalg.eigh((offsets.mT @ offsets).cpu()).eigenvectors[:, :, 0].to(points.device)


def main() -> None:
    parser = common.parser(__doc__, "normals")
    common.add_scan_options(parser)
    options = parser.parse_args()

    points = common.load_scan(options)
    size = common.voxel_size_for(points) if options.voxel_size is None else options.voxel_size
    print(f"using --voxel-size {size:g}")
    centroids = voxelize(points, size, features=points).features
    normals = estimate_normals(centroids)
    summary = f"{len(points):,} points, {len(centroids):,} voxels with normals"
    print(summary)

    figure, panel = plt.subplots(figsize=(12, 7), layout="constrained")
    colours = (0.25 + 0.75 * normals.abs()).clamp(max=1)
    common.draw_cloud(panel, centroids, colours, summary)
    common.save(figure, options.out)


if __name__ == "__main__":
    main()
