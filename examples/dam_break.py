"""A column of water collapses in a tank, by smoothed particle hydrodynamics in two dimensions."""

import math

import matplotlib.pyplot as plt
import torch
from torch import Tensor
from tqdm import trange

import common
from spatial_hash import NeighborReduce

TANK, COLUMN, GRAVITY, SOUND, VISCOSITY = 3.2, (0.8, 1.2), 9.81, 30.0, 0.1


def slope(offset: Tensor, reach: Tensor) -> Tensor:
    """The gradient of Wendland's kernel in the query's place."""
    return 140 / (math.pi * reach**4) * (1 - offset.norm() / reach) ** 3 * offset


def rates(offset, own_velocity, own_density, velocity, density, reach, mass):
    """What a neighbour adds to a particle's acceleration, and to the growth of its density."""
    closing = (own_velocity - velocity) @ offset
    pressures = sum(SOUND**2 * (each - 1).relu() / each**2 for each in (own_density, density))
    damping = VISCOSITY * SOUND * reach * closing.relu() / (offset @ offset + 0.01 * reach**2)
    towards = mass * slope(offset, reach)
    return -(pressures + damping) * towards, (own_velocity - velocity) @ towards


def main() -> None:
    parser = common.parser(__doc__, "dam_break")
    parser.add_argument("--spacing", type=float, default=0.025, help="of the particles, in metres")
    parser.add_argument("--seconds", type=float, default=1.2)
    options = parser.parse_args()
    torch.manual_seed(0)

    spacing, device = options.spacing, options.device
    points = torch.cartesian_prod(*(torch.arange(spacing / 2, it, spacing) for it in COLUMN))
    points = (points + 0.01 * spacing * torch.randn_like(points)).to(device)
    velocities, densities = torch.zeros_like(points), torch.ones_like(points[:, 0])
    reach, time_step = 2.6 * spacing, 0.3 * spacing / SOUND
    params = [points.new_tensor(reach), points.new_tensor(spacing**2)]
    low, high = points.new_tensor([spacing / 2] * 2), points.new_tensor([TANK, math.inf])
    gravity, sums = points.new_tensor([0, -GRAVITY]), NeighborReduce(rates)

    steps = max(round(options.seconds / time_step), 4)
    figure, panels = plt.subplots(2, 2, figsize=(12, 7), layout="constrained")
    pictured = dict(
        zip((steps * quarter // 4 for quarter in range(1, 5)), panels.flat, strict=True)
    )
    for step in trange(1, steps + 1, disable=None):
        state = [velocities, densities]
        pushes, _ = sums(points, reach, None, state, state, params, exclude_self=True)
        walls = 0.5 * (SOUND / spacing) ** 2 * (points.clamp(low, high) - points)
        velocities = velocities + time_step * (pushes + walls + gravity)
        points = points + time_step * velocities
        # With the new velocities, which keeps sound waves from growing.
        state = [velocities, densities]
        _, growth = sums(points, reach, None, state, state, params, exclude_self=True)
        densities = (densities + time_step * growth).clamp(min=1)
        if step in pictured:
            style = {"s": 300 * spacing, "cmap": common.HEAT, "vmin": 0, "vmax": 5, "linewidths": 0}
            pictured[step].scatter(*points.T.cpu(), c=velocities.norm(dim=1).cpu(), **style)
            pictured[step].set(xlim=(0, TANK), ylim=(0, 1.6), aspect="equal")
            pictured[step].set_title(f"{step * time_step:.2f} s, coloured by speed")
    front, squeeze = points[:, 0].max(), 100 * (densities.mean() - 1)
    print(f"{len(points):,} particles; the front is at {front:.2f} m; compressed by {squeeze:.1f}%")
    common.save(figure, options.out)


if __name__ == "__main__":
    main()
