"""Lists of real data, against vesin and ASE."""

import numpy as np
import pytest
import torch

from periodic_reference import assert_list, assert_matrix, halved, in_order, select
from spatial_hash import neighbor_list, neighbor_matrix, radius_count
from support import assert_same


def pairs_of(peer, positions, cutoff, cell, pbc):
    module, ase = pytest.importorskip(peer), pytest.importorskip("ase")
    theirs = module.ase_neighbor_list if peer == "vesin" else module.neighbor_list
    found = theirs("ijSD", ase.Atoms(positions=positions, cell=cell, pbc=pbc), cutoff)
    i, j, shifts = (torch.from_numpy(part.astype(np.int64)) for part in found[:3])
    return in_order([i, j, shifts, torch.from_numpy(found[3])], "index")


def water(data):
    return (np.load(data / f"clouds/water_box{part}.npy") for part in ("", ".cell"))


@pytest.mark.parametrize(
    ("peer", "pbc"), [("vesin", True), ("vesin", [True, False, True]), ("ase.neighborlist", True)]
)
def test_water_box(device, data, peer, pbc):
    positions, cell = water(data)
    pairs = pairs_of(peer, positions, 4.0, cell, pbc)
    positions, cell = (torch.from_numpy(it).to(device) for it in (positions, cell))
    for sort in (None, "i", "index"):
        assert_list(neighbor_list(positions, 4.0, cell, pbc, sort=sort), pairs, sort)
    assert_list(neighbor_list(positions, 4.0, cell, pbc, half=True), halved(pairs), None)
    counts = radius_count(positions, 4.0, exclude_self=True, cell=cell, pbc=pbc)
    assert_same([counts], [pairs[0].bincount()])

    # Bonds are of one length but for rounding, so the peer's lengths cannot settle their order.
    found = neighbor_list(positions, 4.0, cell, pbc, sort="distance")
    assert_list(found, pairs, "i")
    lengths = in_order(pairs, "distance")[3].norm(dim=1)
    torch.testing.assert_close(found.vectors.norm(dim=1).cpu(), lengths, rtol=1e-12, atol=0)


def test_many_water_boxes_in_one_cell(device, data):
    positions, cell = water(data)
    corners = np.indices((2, 2, 2)).reshape(3, -1).T @ cell
    positions = (positions + corners[:, None]).reshape(-1, 3)
    positions += np.random.default_rng(0).normal(0, 0.01, positions.shape)
    cell = 2 * cell
    pairs = pairs_of("vesin", positions, 3.0, cell, True)
    positions, cell = (torch.from_numpy(it).to(device) for it in (positions, cell))
    for sort in (None, "distance"):
        assert_list(neighbor_list(positions, 3.0, cell, sort=sort), pairs, sort)
    assert_matrix(neighbor_matrix(positions, 3.0, 12, cell), pairs, len(positions), 12)
    found = neighbor_list(positions, 3.0, cell, queries=positions[:20_000], sort="index")
    others = select(found[:4], found.i != found.j)
    assert_same(others[:3], select(pairs, pairs[0] < 20_000)[:3])
    assert found.count == len(others[0]) + 20_000


@pytest.mark.parametrize(
    ("name", "cutoff"),
    [("lidar_sweep", 0.03), ("indoor_depth_frame", 0.006), ("object_milk_carton", 0.004)],
)
def test_clouds(device, data, name, cutoff):
    points = np.load(data / f"clouds/{name}.npy")
    points = points[np.isfinite(points).all(1)][-20_000:]
    pairs = pairs_of("vesin", points, cutoff, None, False)
    found = neighbor_list(torch.from_numpy(points).to(device), cutoff, sort="index")
    assert found.count > 10_000
    assert_list(found, pairs, "index")
