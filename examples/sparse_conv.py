"""A sparse U-Net, down one level and up again, trained to tell a scan's surfaces apart."""

import torch
from torch import Tensor
from tqdm import trange

import common
import lidar
from spatial_hash import KernelMap, gather, kernel_map, scatter, voxelize


def convolve(features: Tensor, weight: Tensor, pairs: KernelMap) -> Tensor:
    """`weight` is `[tap, input channel, output channel]`."""
    taps = gather(features, pairs.inputs).split(pairs.offset_splits.diff().tolist())
    products = [rows @ matrix for rows, matrix in zip(taps, weight, strict=True)]
    return scatter(torch.cat(products), pairs.outputs, len(pairs.coords))


def kernel_maps(coords: Tensor) -> list[KernelMap]:
    """Of each layer: within the fine level, down, within the coarse one, up, and fine again."""
    fine, down = kernel_map(coords, 3, submanifold=True), kernel_map(coords, 2, stride=2)
    up = down._replace(coords=coords, inputs=down.outputs, outputs=down.inputs)
    return [fine, down, kernel_map(down.coords, 3, submanifold=True), up, fine]


def segment(weights: list[Tensor], maps: list[KernelMap]) -> Tensor:
    """It sees only which voxels are occupied."""
    occupied = weights[0].new_ones(len(maps[0].coords), 1)
    features = skip = convolve(occupied, weights[0], maps[0]).relu()
    for weight, pairs in zip(weights[1:-1], maps[1:-1], strict=True):
        features = convolve(features, weight, pairs).relu()
    return convolve(features + skip, weights[-1], maps[-1])


def labelled_scan(x: float, beams: int, device: str) -> tuple[list[KernelMap], Tensor]:
    """A scan's maps, and a class for each voxel: ground, building, or tree or car."""
    points = lidar.scan(x, beams).to(device)
    labels = torch.where(points[:, 2] < 0.19, 0, torch.where(points[:, 1].abs() > 13, 1, 2))
    voxels = voxelize(points, 0.4, features=labels, reduce="first")
    return kernel_maps(voxels.coords), voxels.features


def main() -> None:
    parser = common.parser(__doc__, "sparse_conv")
    parser.add_argument("--beams", type=int, default=96, help="of the simulated scans")
    parser.add_argument("--steps", type=int, default=150)
    options = parser.parse_args()
    torch.manual_seed(0)

    maps, labels = labelled_scan(0, options.beams, options.device)
    shapes = [(27, 1, 8), (8, 8, 8), (27, 8, 8), (8, 8, 8), (27, 8, 3)]
    weights = [(0.1 * torch.randn(it, device=options.device)).requires_grad_() for it in shapes]
    optimizer = torch.optim.Adam(weights, lr=0.02)
    for _ in trange(options.steps, desc="training"):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(segment(weights, maps), labels).backward()
        optimizer.step()

    maps, labels = labelled_scan(200, options.beams, options.device)
    guesses = segment(weights, maps).argmax(dim=1)
    accuracy = (guesses == labels).float().mean()
    summary = f"{len(labels):,} voxels of an unseen scan, {accuracy:.1%} labelled correctly"
    print(summary)
    common.save_labelled(maps[0].coords, guesses, summary, options.out)


if __name__ == "__main__":
    main()
