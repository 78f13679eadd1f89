"""A simulated spinning LiDAR in an endless street along x. Units are metres, and z is up."""

import math

import torch
from torch import Tensor

BLOCK, RANGE, HEIGHT = 12.0, 60.0, 2.4


def scan(x: float = 0.0, beams: int = 96, columns: int = 2048) -> Tensor:
    """The points that a sensor above (x, 0) sees, in the street's own frame."""
    noise = torch.Generator().manual_seed(round(x * 100))
    up = torch.linspace(math.radians(-25), math.radians(22), beams)[:, None]
    around = (torch.arange(columns) + torch.rand(1, generator=noise)) * (2 * math.pi / columns)
    rays = [up.cos() * around.cos(), up.cos() * around.sin(), up.sin().expand(-1, columns)]
    rays, sensor = torch.stack(rays, dim=-1).view(-1, 3), torch.tensor([x, 0, HEIGHT])

    depth = torch.where(rays[:, 2] < 0, -HEIGHT / rays[:, 2], math.inf)
    for block in range(int((x - RANGE) // BLOCK), int((x + RANGE) // BLOCK) + 1):
        boxes, crowns = _scenery(block)
        for centre, size in boxes:
            faces = [(centre - sensor + side * size / 2) / rays for side in (-1, 1)]
            near, far = torch.minimum(*faces).amax(dim=1), torch.maximum(*faces).amin(dim=1)
            depth = torch.where((near > 0) & (near < far), depth.minimum(near), depth)
        for centre, radius in crowns:
            along = rays @ (centre - sensor)
            half = (radius**2 - (centre - sensor).square().sum() + along**2).sqrt()
            # A ray goes some way into the leaves, or through them.
            leaf = along - half + torch.empty_like(half).exponential_(1.5, generator=noise)
            depth = torch.where((along > 0) & (leaf < along + half), depth.minimum(leaf), depth)
    depth += 0.01 * torch.randn(len(depth), generator=noise)
    return (sensor + rays * depth[:, None])[depth < RANGE]


def _scenery(block: int) -> tuple[Tensor, list[tuple[Tensor, float]]]:
    """Boxes as centres and sizes, and tree crowns as centres and radii."""
    chance = torch.Generator().manual_seed(1000 + block)
    x, boxes, crowns = block * BLOCK, [], []
    for side in (-1, 1):
        a, b, c, d = torch.rand(4, generator=chance).tolist()
        tall, car, tree = 5 + 7 * a, x + 2 + 5 * b, x + 3 + 6 * c
        boxes += [
            [[x + 6, side * (19 + 4 * d), tall / 2], [9 + 2 * b, 10, tall]],
            [[x + 6, side * 11, 0.07], [BLOCK, 8, 0.14]],
            [[car, side * 5.5, 0.55], [4.3, 1.8, 0.7]],
            [[car - 0.2, side * 5.5, 1.2], [2.3, 1.6, 0.6]],
            [[tree, side * 9.5, 1.6], [0.35, 0.35, 3.2]],
        ]
        crowns.append((torch.tensor([tree, side * 9.5, 4.4]), 1.4 + 0.7 * d))
    return torch.tensor(boxes), crowns
