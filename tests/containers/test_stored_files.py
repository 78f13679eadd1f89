"""Files that released versions wrote, with write_stored.py and stored_jobs.py."""

import pytest
import torch

from containers.helpers import contents, keys_of, used_map
from containers.stored_jobs import LINE, Jobs, filled_jobs
from containers.write_stored import STORED, Model, Scene
from spatial_hash import HashMap
from support import needs_torchscript


@pytest.fixture(params=sorted(STORED.iterdir()), ids=lambda folder: folder.name)
def release(request):
    return request.param


def assert_goes_on(model, device):
    """Two keys that are present, then enough new ones to use the free rows and to grow."""
    rows, numbers, set_rows, vectors = model(keys_of([1, 3, *range(100, 140)], device))
    assert rows.tolist() == [1, 3, 29, 8, 23, 0, 11, 38, 5, 17, 2, 31, *range(40, 70)]
    assert numbers.tolist() == [3, 9] + [-1] * 40
    assert set_rows.tolist() == [1, 0, *range(2, 42)]
    assert vectors.tolist() == [[1, 1], [3, 3]] + [[0, 0]] * 40


def test_npz(release, device):
    loaded = HashMap.load(release / "map.npz", device)
    assert contents(loaded, with_rows=False) == contents(used_map(), with_rows=False)


def test_state_dict(release, device):
    model = Model().to(device)
    model.map.clear()
    model.load_state_dict(torch.load(release / "state_dict.pt", weights_only=True))
    assert_goes_on(model, device)


def test_whole_modules(release, device):
    model = Model()
    for name, module in torch.load(release / "modules.pt", device, weights_only=True).items():
        setattr(model, name, module)
    assert_goes_on(model, device)


@needs_torchscript
def test_scripted_model(release, device):
    assert_goes_on(torch.jit.load(release / "scripted.pt", device), device)


@pytest.mark.parametrize("form", ["state_dict", pytest.param("scripted", marks=needs_torchscript)])
def test_grid_and_jobs(release, device, form):
    if form == "scripted":
        scene = torch.jit.load(release / "scene_scripted.pt", device)
    else:
        scene = Scene().to(device)
        scene.load_state_dict(
            torch.load(release / "scene_state_dict.pt", device, weights_only=True)
        )
    queries = [[0.75, 0, 0], [2.5, 0, 0]]
    results = scene(torch.tensor(queries, device=device))
    assert [result.tolist() for result in results] == [[0, 1, 2], [[1], [2]], queries, 2]


@pytest.mark.parametrize(
    "form", ["state_dict", "modules", pytest.param("scripted", marks=needs_torchscript)]
)
def test_tree_function_and_later_jobs(release, device, form):
    path = release / f"jobs_{form}.pt"
    if form == "scripted":
        jobs = torch.jit.load(path, device)
    elif form == "state_dict":
        jobs = Jobs().to(device)
        jobs.load_state_dict(torch.load(path, device, weights_only=True))
    else:
        jobs = filled_jobs().to(device)
        for name, module in torch.load(path, device, weights_only=False).items():
            setattr(jobs, name, module)
    points = LINE.to(device, copy=True).requires_grad_()
    results = jobs(points)
    assert {name: result.tolist() for name, result in results.items()} == {
        "tree": [[0, 1], [1, 0], [2, -1]],
        "springs": [1, 41, 4],
        "interpolate": [0, 2, 6],
        "accumulate": [2, 6],
        "knn": [[1], [0], [1]],
        "radius_count": [2, 2, 1],
        "dbscan": [0, 0, -1],
        "farthest_points": [0, 2],
        "neighbor_matrix": [[1, 2], [0, -1], [0, -1]],
        "kernel_map": [0, 0, 1, 1],
        "scatter": [1, 3],
        "gather_sum": [1, 1, 3],
        "group_indices": [[0, 1], [2, -1]],
    }
    (slopes,) = torch.autograd.grad(results["springs"].sum(), points, create_graph=True)
    assert slopes[:, 0].tolist() == [-4, -40, 44]
    assert torch.autograd.grad(slopes[2, 0], jobs.stiffness)[0].tolist() == [4, 4]


def test_a_stored_embedding_starts_new_keys_as_its_release_did(release, device):
    features = torch.load(release / "jobs_modules.pt", device, weights_only=False)["features"]
    assert features(keys_of([9], device)).item() == pytest.approx(-0.978085, abs=1e-5)
