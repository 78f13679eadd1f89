"""Saves a TorchScript model that holds a map and a search: python save_model.py MODEL"""

import sys

import torch
from torch import Tensor

from spatial_hash import HashMap, gather, radius_search, voxelize


class Scene(torch.nn.Module):
    """Gives each point its voxel's label, or -1, and its number of neighbours."""

    def __init__(self, voxels: Tensor, labels: Tensor, radius: float) -> None:
        super().__init__()
        self.radius = radius
        self.labels = HashMap(len(voxels), torch.int32, 3, torch.int64, ())
        self.labels.insert(voxels, labels)

    def forward(self, points: Tensor) -> tuple[Tensor, Tensor]:
        neighbors = radius_search(points, self.radius, exclude_self=True)
        voxels = voxelize(points, 1.0)
        labels = gather(self.labels.lookup(voxels.coords, -1), voxels.inverse, -1)
        return labels, neighbors.row_splits.diff()

    @torch.jit.export
    def energy(self, points: Tensor) -> Tensor:
        """Of springs that push neighbours apart. It is differentiable in the points."""
        neighbors = radius_search(points, self.radius, exclude_self=True, return_distances=True)
        return (self.radius - neighbors.distances).square().sum() / 2


if __name__ == "__main__":
    # A cube of 10 x 10 x 10 unit voxels, in which (x, y, z) has the label 100 x + 10 y + z.
    cube = torch.cartesian_prod(*[torch.arange(10, dtype=torch.int32)] * 3)
    torch.jit.script(Scene(cube, torch.arange(1000), radius=1.0)).save(sys.argv[1])
