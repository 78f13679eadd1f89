"""Melts a Lennard-Jones crystal in a periodic box. On CUDA, each step is one graph replay."""

import sys
import time
from collections.abc import Callable

import matplotlib.pyplot as plt
import torch
from torch import Tensor
from tqdm import trange

import common
from spatial_hash import neighbor_list

CUTOFF, TIME_STEP, DENSITY, TEMPERATURE = 2.5, 0.004, 0.8, 2.0


class Simulation:
    """All state is changed in place and no shape depends on the data, as a graph requires."""

    def __init__(self, cells: int, device: str) -> None:
        corners = torch.cartesian_prod(*[torch.arange(cells)] * 3)
        faces = torch.tensor([[0, 0, 0], [0, 0.5, 0.5], [0.5, 0, 0.5], [0.5, 0.5, 0]])
        spacing = (4 / DENSITY) ** (1 / 3)
        self.positions = ((corners[:, None] + faces).view(-1, 3) * spacing).to(device)
        self.cell = torch.eye(3, device=device) * cells * spacing
        self.velocities = torch.randn_like(self.positions) * TEMPERATURE**0.5
        self.velocities -= self.velocities.mean(dim=0)
        self.forces = torch.zeros_like(self.positions)
        self.potential = torch.zeros((), device=device)
        self.max_pairs = 32 * len(self.positions)
        self.failed = torch.zeros((), dtype=torch.bool, device=device)
        self.update_forces()

    def update_forces(self) -> None:
        pairs = neighbor_list(
            self.positions, CUTOFF, self.cell, half=True, max_pairs=self.max_pairs
        )
        self.failed |= (pairs.count < 0) | (pairs.count > self.max_pairs)
        is_pair = pairs.i >= 0
        inverse = torch.where(is_pair, pairs.vectors.square().sum(dim=1).reciprocal(), 0)
        sixth = inverse**3
        push = (24 * inverse * sixth * (2 * sixth - 1))[:, None] * pairs.vectors
        # Padding pushes with zero force, on whichever atom.
        anyone = torch.arange(self.max_pairs, device=push.device) % len(self.positions)
        self.forces.zero_()
        self.forces.index_add_(0, pairs.j.where(is_pair, anyone), push)
        self.forces.index_add_(0, pairs.i.where(is_pair, anyone), -push)
        at_cutoff = CUTOFF**-12 - CUTOFF**-6
        self.potential.copy_(4 * (sixth * (sixth - 1) - at_cutoff * is_pair).sum())

    def step(self) -> None:
        """Velocity Verlet. Atoms may leave the box: the list wraps them."""
        self.velocities += TIME_STEP / 2 * self.forces
        self.positions += TIME_STEP * self.velocities
        self.update_forces()
        self.velocities += TIME_STEP / 2 * self.forces

    def energies(self) -> Tensor:
        """Kinetic, potential and total, for each atom."""
        kinetic = self.velocities.square().sum() / 2
        return torch.stack([kinetic, self.potential, kinetic + self.potential]) / len(
            self.positions
        )


def as_graph(step: Callable[[], None]) -> Callable[[], None]:
    step()  # Kernels load outside the capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def main() -> None:
    parser = common.parser(__doc__, "periodic_md")
    parser.add_argument("--cells", type=int, default=10, help="along each side, of 4 atoms each")
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    torch.manual_seed(0)

    box = Simulation(options.cells, options.device)
    step = as_graph(box.step) if box.positions.is_cuda else box.step
    history, start = [], time.perf_counter()
    for _ in trange(options.steps, desc="stepping"):
        step()
        history.append(box.energies())
    history = torch.stack(history).cpu()
    each = 1e3 * (time.perf_counter() - start) / options.steps
    if box.failed:
        sys.exit("a neighbour list did not fit in max_pairs, or the atoms flew apart")
    drift = (history[:, 2] - history[0, 2]).abs().max()
    print(f"{len(box.positions):,} atoms, {each:.3f} ms a step, energy drift {drift:.4f} an atom")

    figure, (atoms, chart) = plt.subplots(1, 2, figsize=(12, 5.5), layout="constrained")
    inside, speeds = box.positions % box.cell.diagonal(), box.velocities.norm(dim=1)
    title = f"{len(inside):,} atoms, by speed"
    common.draw_cloud(atoms, inside, speeds, title, cmap=common.HEAT, s=9000 / options.cells**2)
    atoms.autoscale()
    chart.plot(history, label=["kinetic", "potential", "total"])
    chart.set(xlabel="step", ylabel="energy of an atom")
    chart.legend(frameon=False)
    common.save(figure, options.out)


if __name__ == "__main__":
    main()
