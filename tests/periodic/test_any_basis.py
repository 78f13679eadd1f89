"""A lattice gives the same pairs in every basis."""

import pytest
import torch

from periodic_reference import assert_list, assert_matrix, halved, in_order, on, scene
from spatial_hash import dbscan, neighbor_list, neighbor_matrix, radius_count
from support import assert_identical


def test_a_cubic_lattice_in_a_very_skewed_basis(device):
    cell = torch.tensor([[3.0, 0, 0], [300, 3, 0], [0, 300, 3]], device=device)
    pairs = neighbor_list(cell.new_zeros(1, 3), 4.5, cell, sort="distance")
    assert pairs.vectors.square().sum(1).tolist() == [9] * 6 + [18] * 12
    assert len(pairs.vectors.unique(dim=0)) == 18
    assert_identical(pairs.shifts.double() @ cell.double(), pairs.vectors.double())


def change_of_basis(periodic):
    """A random unimodular matrix that mixes only the periodic rows, and its inverse."""
    change, inverse = (torch.eye(len(periodic), dtype=torch.long) for _ in range(2))
    axes = periodic.nonzero()[:, 0]
    for _ in range(6 if len(axes) > 1 else 0):
        (a, b), times = axes[torch.randperm(len(axes))[:2]], torch.randint(-9, 10, ())
        change[a] += times * change[b]
        inverse[:, b] -= times * inverse[:, a]
    signs = torch.randint(2, (len(periodic),)) * 2 - 1
    return signs[:, None] * change, inverse * signs


@pytest.mark.parametrize(
    "name",
    [
        "cubic lattice",
        "one small cell",
        "small and large cells",
        "each axis open or not",
        "two dimensions",
        "one dimension",
    ],
)
def test_random_changes_of_basis(device, name):
    system, queries, *of_short_basis = scene(name)
    cell, positions, cutoff = system["cell"].double(), system["positions"], system["cutoff"]
    flags = torch.as_tensor(system.get("pbc", True)).expand(cell.shape[:-1])
    for _ in range(2):
        changes = [change_of_basis(row) for row in flags.reshape(-1, positions.shape[1])]
        change, inverse = (torch.stack(part) for part in zip(*changes, strict=True))
        skewed = on(device, {**system, "cell": (change.double() @ cell).view_as(cell)})
        items = torch.zeros(len(positions)).long() if cell.dim() == 2 else system["batch"]
        pairs, query_pairs = (
            in_order([i, j, (shifts[:, None] @ inverse[items[j]])[:, 0], vectors], "index")
            for i, j, shifts, vectors in of_short_basis
        )
        for sort in (None, "index", "distance"):
            assert_list(neighbor_list(**skewed, sort=sort), pairs, sort)
            assert_list(neighbor_list(**skewed, sort=sort, half=True), halved(pairs), sort)
        assert_list(neighbor_list(**skewed, **on(device, queries)), query_pairs, None)
        assert_matrix(neighbor_matrix(**skewed, k=9), pairs, len(positions), 9)
        for call in (radius_count, dbscan):
            short, long = (
                call(positions.to(device), cutoff / 2, **on(device, box(it)))
                for it in (system, skewed)
            )
            assert_identical(long, short)


def box(system):
    return {name: it for name, it in system.items() if name in ("cell", "pbc", "batch")}
