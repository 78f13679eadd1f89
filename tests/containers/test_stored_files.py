"""Files that released versions wrote, with write_stored.py."""

import pytest
import torch

from containers.helpers import contents, keys_of, used_map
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
