"""Aligns two scans of a street by point-to-plane ICP."""

import matplotlib.pyplot as plt
import torch
from torch import Tensor

import common
import lidar
from normals import estimate_normals
from spatial_hash import PointTree, voxelize


def motion(twist: Tensor) -> Tensor:
    """The 4 x 4 matrix of a turn about each axis and a step along each."""
    generator = twist.new_zeros(4, 4)
    generator[[2, 0, 1], [1, 2, 0]] = twist[:3]
    generator = generator - generator.T
    generator[:3, 3] = twist[3:]
    return torch.linalg.matrix_exp(generator)


def moved(points: Tensor, pose: Tensor) -> Tensor:
    return points @ pose[:3, :3].T + pose[:3, 3]


def align(source: Tensor, target: Tensor, steps: int) -> Tensor:
    """The pose that puts `source` on `target`."""
    tree, normals = PointTree(), estimate_normals(target)
    tree.build(target)
    pose = torch.eye(4, device=source.device)
    for step in range(steps):
        points = moved(source, pose)
        nearest = tree.knn(1, points)
        match, apart = nearest.index[:, 0], nearest.distances[:, 0]
        normal = normals[match]
        errors = ((target[match] - points) * normal).sum(dim=1)
        # Far matches lead at first. Later they are what only one scan sees.
        weights = 1 / (1 + (apart / (3 * 0.85**step + 0.1)) ** 2) ** 2
        slopes = torch.cat([points.cross(normal, dim=1), normal], dim=1)
        weighted = slopes.T * weights
        pose = motion(torch.linalg.solve(weighted @ slopes, weighted @ errors)) @ pose
    return pose


def main() -> None:
    parser = common.parser(__doc__, "icp")
    parser.add_argument("--beams", type=int, default=64, help="of the simulated scans")
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()

    scans = (lidar.scan(x, options.beams).to(options.device) for x in (0.0, 1.0))
    target, source = (voxelize(scan, 0.2, features=scan).features for scan in scans)
    lost = motion(torch.tensor([0.02, -0.01, 0.12, 1.2, 0.8, 0.1], device=options.device))
    source = moved(source, lost)
    pose = align(source, target, options.steps)

    figure, panels = plt.subplots(1, 2, figsize=(14, 5), layout="constrained")
    palette = torch.tensor([[0.35, 0.6, 1.0], [1.0, 0.6, 0.2]])
    colours = palette.repeat_interleave(torch.tensor([len(target), len(source)]), dim=0)
    truth = moved(source, lost.inverse())
    for panel, name, points in zip(
        panels, ["before", "after"], [source, moved(source, pose)], strict=True
    ):
        summary = f"{name}: points are {100 * (points - truth).norm(dim=1).mean():.1f} cm off"
        print(summary)
        common.draw_cloud(panel, torch.cat([target, points]), colours, summary, s=0.8)
    common.save(figure, options.out)


if __name__ == "__main__":
    main()
