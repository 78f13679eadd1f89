"""Learns a pair potential from the forces on atoms in periodic boxes."""

import matplotlib.pyplot as plt
import torch
from torch import Tensor
from tqdm import trange

import common
from spatial_hash import NeighborReduce

CUTOFF, SPACING, SIDE, BUMPS = 2.5, 1.2, 4, 12


def fade(length: Tensor) -> Tensor:
    return (1 + torch.cos(torch.pi * length / CUTOFF)) / 2


def morse(offset: Tensor) -> Tensor:
    """What the forces come from."""
    decay = torch.exp(-2 * (offset.norm() - 1.2))
    return (decay * decay - 2 * decay) * fade(offset.norm())


def learned(offset: Tensor, heights: Tensor) -> Tensor:
    bumps = torch.exp(-((4 * (offset.norm() - torch.linspace(0.4, CUTOFF, BUMPS))) ** 2))
    return heights @ bumps * fade(offset.norm())


def main() -> None:
    parser = common.parser(__doc__, "fit_potential")
    parser.add_argument("--boxes", type=int, default=16)
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    torch.manual_seed(0)

    sites = torch.cartesian_prod(*[torch.arange(SIDE)] * 3).repeat(options.boxes, 1)
    atoms = (SPACING * (sites + 0.5 * torch.rand(sites.shape))).to(options.device).requires_grad_()
    batch = torch.arange(len(atoms), device=options.device) // SIDE**3
    cell = SPACING * SIDE * torch.eye(3, device=options.device)

    def forces(potential: NeighborReduce, *params: Tensor) -> Tensor:
        energies = potential(
            atoms, CUTOFF, params=list(params), batch=batch, cell=cell, exclude_self=True
        )
        return -torch.autograd.grad(energies.sum() / 2, atoms, create_graph=True)[0]

    target, model = forces(NeighborReduce(morse)).detach(), NeighborReduce(learned)
    heights = torch.zeros(BUMPS, device=options.device, requires_grad=True)
    optimizer = torch.optim.LBFGS([heights], line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        error = (forces(model, heights) - target).square().sum() / target.square().sum()
        (heights.grad,) = torch.autograd.grad(error, heights)
        return error.detach()

    for _ in trange(options.steps, disable=None):
        optimizer.step(loss)
    summary = f"{len(atoms):,} atoms; forces are off by {100 * loss().sqrt():.2f}%"
    print(summary)

    lengths = torch.linspace(0.7, CUTOFF, 200)[:, None]
    figure, panel = plt.subplots(figsize=(8, 5), layout="constrained")
    panel.plot(lengths, torch.vmap(morse)(lengths), linewidth=5, alpha=0.5, label="true")
    panel.plot(
        lengths, torch.vmap(learned, (0, None))(lengths, heights.detach().cpu()), label="learned"
    )
    panel.set(title=summary, xlabel="distance", ylabel="energy of a pair")
    panel.legend()
    common.save(figure, options.out)


if __name__ == "__main__":
    main()
