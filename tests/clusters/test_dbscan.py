import math

import numpy as np
import pytest
import torch

from neighbor_reference import brute_force
from periodic_reference import SCENES, brute_labels, brute_pairs, on, scene
from spatial_hash import dbscan
from support import assert_identical, threads


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    ("dims", "side", "dtype"),
    [(1, 900, torch.float32), (2, 64, torch.half), (3, 20, torch.float32), (3, 9, torch.float64)],
)
def test_equals_brute_force(device, dims, side, dtype, batched):
    # Many are exactly at the radius, and some coincide.
    points = (torch.randint(2 * side, (1500, dims)) / 2).to(device, dtype)
    points[0, 0], points[40, -1], points[41, -1] = math.nan, math.inf, math.inf
    batch = torch.randint(-1, 1, (1500,), device=device) * 10**10 if batched else None
    j, splits, _ = brute_force(points, 1.0, batch=batch)
    for min_points in (1, 2, 3, 5, 9, 2000):
        expected = brute_labels(torch.repeat_interleave(splits.diff()), j, 1500, min_points)
        assert_identical(dbscan(points, 1.0, min_points, batch), expected.int().to(device))


@pytest.mark.parametrize("name", [name for name in SCENES if name != "no cell"])
def test_equals_brute_force_in_a_cell(device, name):
    system = {**scene(name)[0]}
    system["cutoff"] *= 0.5
    i, j, _, _ = brute_pairs(**system, own=True)
    system = on(device, system)
    points, radius = system.pop("positions"), system.pop("cutoff")
    typical = int(i.bincount().median())
    for min_points in (1, 2, typical, typical + 2):
        expected = brute_labels(i, j, len(points), min_points).int().to(device)
        assert_identical(dbscan(points, radius, min_points, **system), expected)


def test_a_border_point_joins_the_lowest_cluster_and_links_none(device):
    points = torch.tensor([0, 9, 1, 1.5, 1.75, 2, -1, -1.5, -1.75, -2], device=device)[:, None]
    assert dbscan(points, 1.0, 4).tolist() == [0, -1, 0, 0, 0, 0, 1, 1, 1, 1]
    assert dbscan(points.flip(0), 1.0, 4).tolist() == [0, 0, 0, 0, 1, 1, 1, 1, -1, 0]


def test_a_cell_joins_across_its_faces_and_is_strict(device):
    points = torch.tensor([[0.25], [9.75], [4], [5]], device=device)
    cell = points.new_full((1, 1), 10)
    assert dbscan(points, 1.0).tolist() == [0, 1, 2, 2]
    assert dbscan(points, 1.0, cell=cell).tolist() == [0, 0, 1, 2]
    assert dbscan(points, 1.0, cell=cell, pbc=False).tolist() == [0, 1, 2, 3]
    assert dbscan(points[:0], 1.0).shape == dbscan(points[:0], 1.0, cell=cell).shape == (0,)


def test_long_shuffled_chains_on_any_number_of_threads(device):
    place = torch.randperm(120_000)
    chain = place // 40_000
    points = (place + chain).float()[:, None].to(device)
    firsts = torch.stack([(chain == number).nonzero()[0, 0] for number in range(3)])
    expected = firsts.argsort().argsort()[chain].int().to(device)
    for count in (1, 3):
        with threads(count):
            assert_identical(dbscan(points, 1.0), expected)


def test_one_dense_clump(device):
    points = torch.rand(6000, 3, device=device) / 4
    points[17] = 5
    assert dbscan(points, 1.0, 5999).tolist() == [0] * 17 + [-1] + [0] * 5982
    assert (dbscan(points, 1.0, 6000) == -1).all()


@pytest.mark.parametrize(
    ("name", "radius", "min_points"),
    [
        ("lidar_sweep", 0.04, 8),
        ("indoor_depth_frame", 0.008, 5),
        ("object_milk_carton", 0.002, 4),
        ("object_milk_carton", 0.0015, 1),
    ],
)
def test_equals_scikit_learn_on_real_clouds(device, data, name, radius, min_points):
    cluster = pytest.importorskip("sklearn.cluster")
    points = np.load(data / f"clouds/{name}.npy")[:120_000].astype(np.float64)
    finite, expected = np.isfinite(points).all(1), np.full(len(points), -1)
    expected[finite] = cluster.DBSCAN(radius, min_samples=min_points).fit_predict(points[finite])
    assert expected.max() > 5
    found = dbscan(torch.from_numpy(points).to(device), radius, min_points)
    assert np.array_equal(found.cpu(), expected)


def test_equals_scikit_learn_on_the_water_box(device, data):
    cluster = pytest.importorskip("sklearn.cluster")
    points, cell = (np.load(data / f"clouds/water_box{part}.npy") for part in ("", ".cell"))
    sides = cell.diagonal()
    assert np.array_equal(cell, np.diag(sides))
    apart = (points[:, None, axis] - points[:, axis] for axis in range(3))
    distances = np.sqrt(
        sum((d - s * np.rint(d / s)) ** 2 for d, s in zip(apart, sides, strict=True))
    )
    for radius, min_points in [(1.2, 1), (1.75, 4), (1.9, 5)]:
        theirs = cluster.DBSCAN(radius, min_samples=min_points, metric="precomputed")
        given = on(device, {"points": torch.from_numpy(points), "cell": torch.from_numpy(cell)})
        found = dbscan(radius=radius, min_points=min_points, **given)
        assert np.array_equal(found.cpu(), theirs.fit_predict(distances))
