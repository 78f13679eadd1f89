"""A submanifold sparse convolution from a hash set, trained to tell a scan's surfaces apart."""

import torch
from torch import Tensor
from tqdm import trange

import common
import lidar
from spatial_hash import HashSet, gather, voxelize


def kernel_map(coords: Tensor) -> Tensor:
    """`[V, 27]`: the rows of each voxel's neighbours, or -1. Distinct keys keep their order."""
    voxels = HashSet(len(coords), torch.int32, 3, coords.device, grow=False)
    voxels.insert(coords)
    steps = torch.arange(-1, 2, device=coords.device)
    return voxels.find_neighbors(coords, torch.cartesian_prod(steps, steps, steps))


class SubmanifoldConv3d(torch.nn.Conv3d):
    """A 3 x 3 x 3 `Conv3d` that is evaluated only at occupied voxels."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, kernel_size=3, padding=1)

    def forward(self, features: Tensor, neighbors: Tensor) -> Tensor:
        weight = self.weight.flatten(2).mT.flatten(1)  # [output, offset and input]
        return torch.nn.functional.linear(gather(features, neighbors).flatten(1), weight, self.bias)


class Segmenter(torch.nn.Module):
    def __init__(self, width: int = 8, classes: int = 3) -> None:
        super().__init__()
        sizes = [(1, width), (width, width), (width, classes)]
        self.layers = torch.nn.ModuleList(SubmanifoldConv3d(*size) for size in sizes)

    def forward(self, neighbors: Tensor) -> Tensor:
        """It sees only which voxels are occupied."""
        features = torch.ones(len(neighbors), 1, device=neighbors.device)
        for layer in self.layers[:-1]:
            features = layer(features, neighbors).relu()
        return self.layers[-1](features, neighbors)


def labelled_scan(x: float, beams: int, device: str) -> tuple[Tensor, Tensor, Tensor]:
    """Voxels, their kernel map, and a class for each: ground, building, or tree or car."""
    points = lidar.scan(x, beams).to(device)
    labels = torch.where(points[:, 2] < 0.19, 0, torch.where(points[:, 1].abs() > 13, 1, 2))
    voxels = voxelize(points, 0.4, features=labels, reduce="first")
    return voxels.coords, kernel_map(voxels.coords), voxels.features


def main() -> None:
    parser = common.parser(__doc__, "sparse_conv")
    parser.add_argument("--beams", type=int, default=96, help="of the simulated scans")
    parser.add_argument("--steps", type=int, default=150)
    options = parser.parse_args()
    torch.manual_seed(0)

    _, neighbors, labels = labelled_scan(0, options.beams, options.device)
    model = Segmenter().to(options.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in trange(options.steps, desc="training"):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(neighbors), labels).backward()
        optimizer.step()

    coords, neighbors, labels = labelled_scan(200, options.beams, options.device)
    guesses = model(neighbors).argmax(dim=1)
    accuracy = (guesses == labels).float().mean()
    summary = f"{len(coords):,} voxels of an unseen scan, {accuracy:.1%} labelled correctly"
    print(summary)
    common.save_labelled(coords, guesses, summary, options.out)


if __name__ == "__main__":
    main()
